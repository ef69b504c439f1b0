"""A gradient check that says what is wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpool._inspect.hooks import check_callable, float_part
from jaxpool._windows import arguments

_MOST_ELEMENTS = 256
_TOLERANCE = 0.01


class _Miss(NamedTuple):
    excess: float
    analytic: float
    numeric: float


class _Probe:
    """`fn` as a flat float64 function, and the gradient of a random weighting of its outputs."""

    def __init__(self, fn: Callable[..., Any], x: np.ndarray, rng: np.random.Generator) -> None:
        self._fn, self.dtype = fn, x.dtype
        outputs = self._outputs(x)
        if not outputs:
            raise AssertionError(
                "The gradient is zero, because fn returns no floats. Integers carry no gradient."
            )
        # Uneven weights tell outputs apart; positive ones do not cancel.
        self._cotangents = [rng.uniform(0.5, 1.5, y.shape).astype(y.dtype) for y in outputs]
        self.weights = _flat(self._cotangents)
        self.eps = max(float(jnp.finfo(a.dtype).eps) for a in (x, *outputs))

    def _outputs(self, x: Any) -> list[Any]:
        return jax.tree.leaves(float_part(self._fn(jnp.asarray(x, self.dtype))))

    def value(self, x: np.ndarray) -> np.ndarray:
        return _flat(self._outputs(x))

    def gradient(self, x: np.ndarray) -> np.ndarray:
        _, pullback = jax.vjp(self._outputs, jnp.asarray(x, self.dtype))
        return np.asarray(pullback(self._cotangents)[0], float)


def _flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(a, float).ravel() for a in arrays])


def _miss(
    probe: _Probe, x: np.ndarray, y: np.ndarray, move: np.ndarray, analytic: float, slack: float
) -> _Miss | None:
    """Compare `analytic` with the slope along `move`, an array of zeros and one positive length.

    Across a kink each output's true slope lies between its left and right differences, so anything
    in that range passes. Two kinks close together need a shorter step.
    """
    misses = []
    for shrink in (1, 8, 64):
        step = move * probe.eps ** (1 / 3) / shrink
        length = step.max()
        right = (probe.value(x + step) - y) / length
        left = (y - probe.value(x - step)) / length
        # At the edge of fn's domain only one side exists.
        right, left = (
            np.where(np.isfinite(right), right, left),
            np.where(np.isfinite(left), left, right),
        )
        low, high = probe.weights @ np.minimum(left, right), probe.weights @ np.maximum(left, right)
        moved = np.abs(y[(left != 0) | (right != 0)])
        noise = 4 * probe.eps * np.linalg.norm(moved) / length
        excess = max(low - analytic, analytic - high) - noise - _TOLERANCE * abs(analytic) - slack
        if excess <= 0:
            return None
        misses.append(_Miss(excess, analytic, (low + high) / 2))
    return misses[0]


def _check_finite(gradient: np.ndarray, where: str) -> None:
    bad = np.argwhere(~np.isfinite(gradient))
    if len(bad):
        first = tuple(bad[0].tolist())
        what = "NaN" if np.isnan(gradient[first]) else "infinite"
        raise AssertionError(
            f"The gradient{where} is {what} at element {first}, and not finite at {len(bad)} of "
            f"{gradient.size} elements. Look for a root, logarithm or division at 0, even in a "
            "branch that jnp.where drops."
        )


def check_gradient(fn: Callable[..., Any], x: ArrayLike) -> None:
    """Compare the reverse-mode gradient of `fn` at `x` with finite differences.

    Ties have no one gradient, so if `x` repeats a value, elements are compared at a point nearby.
    At `x` itself the gradient must be finite, and right in total: it must predict what adding a
    constant to `x` does. Up to 256 elements are compared, to about 1%; the choice is repeatable.

    Args:
        fn: Takes one array, and returns an array or a pytree of arrays. It may be jitted.
        x: A concrete float32 or float64 array. Elements that are not finite are left alone.

    Raises:
        AssertionError: Says that the gradient is all zero while the output moves, that it is NaN,
            or which element is worst, with both values.

    Examples:
        >>> check_gradient(lambda x: max_pool(x, 2, 1, axes=0), jnp.ones(5))
        >>> check_gradient(lambda x: jnp.round(x), jnp.ones(5))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The gradient is zero everywhere, but the output moves ...
    """
    check_callable(fn=fn)
    if arguments.is_traced(x):
        raise TypeError(f"x must be concrete, got {x}. Jit fn, not the call to check_gradient.")
    given = np.asarray(arguments.real_array("x", x))
    if given.dtype not in (np.float32, np.float64):
        raise TypeError(
            f"x must be float32 or float64, got {given.dtype}. Pass x.astype('float32')."
        )
    x = given.astype(float)
    is_finite = np.isfinite(x)
    if not is_finite.any():
        raise ValueError(f"x of shape {x.shape} has no finite element to move. Pass real data.")

    rng = np.random.default_rng(0)
    probe, scale = _Probe(fn, given, rng), np.abs(x[is_finite]).mean() or 1.0
    y, gradient = probe.value(x), probe.gradient(x)
    if not np.isfinite(y).all():
        raise AssertionError("The output of fn at x holds NaN or inf, so it has no gradient there.")
    _check_finite(gradient, "")

    far = x + max(scale, 1.0) * rng.uniform(1, 3, x.shape)
    if not gradient.any() and not probe.gradient(far).any() and (probe.value(far) != y).any():
        raise AssertionError(
            "The gradient is zero everywhere, but the output moves when x does. Look for "
            "stop_gradient, a cast through integers, rounding, or an output made from comparisons."
        )

    if np.unique(x[is_finite]).size < is_finite.sum():
        near = (x + 0.1 * scale * rng.uniform(0, 1, x.shape)).astype(probe.dtype).astype(float)
        _check_elements(probe, near, scale, rng, " (with x moved a little, to break its ties)")
    else:
        _check_elements(probe, x, scale, rng, "")

    slack = _TOLERANCE * np.abs(gradient).sum()
    if miss := _miss(probe, x, y, is_finite * scale, gradient[is_finite].sum(), slack):
        raise AssertionError(
            f"The gradient sums to {miss.analytic:.6g}, but adding a constant to x gives a slope "
            f"of {miss.numeric:.6g}. Tied elements must share a window's gradient, not each take "
            "all of it."
        )


def _check_elements(
    probe: _Probe, x: np.ndarray, scale: float, rng: np.random.Generator, where: str
) -> None:
    y, gradient = probe.value(x), probe.gradient(x)
    _check_finite(gradient, where)
    places = np.argwhere(np.isfinite(x))
    # Half the sample is where the gradient is not zero, which in a large window is rare.
    order = rng.permutation(len(places))
    nonzero = [i for i in order[gradient[np.isfinite(x)][order] != 0][: _MOST_ELEMENTS // 2]]
    sample = list(dict.fromkeys([*nonzero, *order[:_MOST_ELEMENTS]]))[:_MOST_ELEMENTS]

    misses, slack = {}, 0.1 * _TOLERANCE * np.abs(gradient).max()
    for place in (tuple(places[i].tolist()) for i in sample):
        move = np.zeros(x.shape)
        move[place] = max(abs(x[place]), scale)
        if miss := _miss(probe, x, y, move, gradient[place], slack):
            misses[place] = miss
    if misses:
        place, worst = max(misses.items(), key=lambda item: item[1].excess)
        raise AssertionError(
            f"The gradient{where} is wrong at {len(misses)} of {len(sample)} elements checked. "
            f"The worst is element {place}: autodiff gives {worst.analytic:.6g}, and finite "
            f"differences give {worst.numeric:.6g}."
        )
