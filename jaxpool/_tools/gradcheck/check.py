"""A gradient check that says what is wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._sites.calls import changing_nothing
from jaxpool._tools.gradcheck.differences import Probe
from jaxpool._tools.gradcheck.verdicts import Judge, Verdict

# A few elements may lie within rounding of a kink in any function.
_MOST_DOUBTED = 0.1


def check_gradient(fn: Callable[..., Any], x: ArrayLike) -> None:
    """Compare the reverse-mode gradient of `fn` at `x` with finite differences.

    The gradient is taken in the dtypes that `fn` uses, with products at their full precision; one
    that names a lower `precision` counts as bfloat16. The differences are taken in float64, on the
    same program, unless `fn` cannot be traced or widened. Up to 256 elements are compared, to 1%,
    or 3% in bfloat16: a repeatable sample, and the worst that a search of all elements finds.

    Ties have no one gradient, so if `x` repeats a value, elements are compared at a point nearby.
    At `x` itself the gradient must be finite, and predict what moving equal elements together does.

    Args:
        fn: Takes one array, and returns an array or a pytree of arrays. It may be jitted.
        x: A concrete array of floats, of 16 bits or more. Elements that are not finite are left
            alone.

    Returns:
        `None`, if the gradient is right.

    Raises:
        AssertionError: The gradient is wrong. It says that the gradient is all zero while the
            output moves, that it is NaN, or which element is worst, with both values.
        ValueError: Rounding leaves the check unable to judge.

    Examples:
        >>> check_gradient(lambda x: max_pool(x, 2, 1, axes=0), jnp.ones(5))
        >>> check_gradient(lambda x: jnp.round(x), jnp.ones(5))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The gradient is zero everywhere, but the output moves ...
    """
    check_callable(fn=fn)
    given = _concrete_floats(x)
    x, rng = given.astype(float), np.random.default_rng(0)
    probe = Probe(changing_nothing(fn), given, rng)
    if not probe.is_finite:
        raise AssertionError("The output of fn at x holds NaN or inf, so it has no gradient there.")
    gradient = _finite_gradient(probe, x, "")
    if not gradient.any():
        _check_is_constant(probe, x, rng)

    is_finite = np.isfinite(x)
    values, ranks = np.unique(x[is_finite], return_inverse=True)
    has_ties = values.size < ranks.size

    def judged(x: np.ndarray, gradient: np.ndarray, labels: Any) -> Verdict:
        every = np.full(x.shape, -1)
        every[is_finite] = labels
        return Judge(probe, x, gradient, every, rng).verdict()

    near, near_gradient, where = x, gradient, ""
    if has_ties:
        near = (x + 0.1 * probe.scale * rng.uniform(0, 1, x.shape)).astype(given.dtype)
        near, where = np.array(near, float), " (with x moved a little, to break its ties)"
        near_gradient = _finite_gradient(probe, near, where)
    elements = judged(near, near_gradient, np.arange(ranks.size))
    _blame_an_element(elements, x.shape, where)

    if has_ties:
        equals = judged(x, gradient, ranks)
        if equals.wrong and len(equals.wrong.places) > 1:
            value = x.flat[equals.wrong.places[0]]
            _blame_a_sum(equals, f"the {len(equals.wrong.places)} elements that equal {value:.6g}")
        _blame_an_element(equals, x.shape, "")
    _blame_a_sum(judged(x, gradient, 0), "all elements")

    if elements.doubted > _MOST_DOUBTED * elements.checked:
        mend = "Pass a smaller x, or use a wider dtype for x and inside fn."
        if not probe.is_widened:
            mend += " It also helps if fn works under jax.jit, with no callback or bitcast."
        raise ValueError(
            f"Cannot judge the gradient: at {elements.doubted} of {elements.checked} elements "
            f"checked, rounding in {probe.coarsest.dtype} could hide an error or explain one. "
            + mend
        )


def _concrete_floats(x: ArrayLike) -> np.ndarray:
    if checks.is_traced(x):
        raise TypeError(f"x must be concrete, got {x}. Jit fn, not the call to check_gradient.")
    given = np.asarray(checks.real_array("x", x))
    if not dtypes.is_float(given.dtype) or given.dtype.itemsize < 2:
        raise TypeError(
            f"x must hold floats of 16 bits or more, got {given.dtype}. Pass x.astype('float32')."
        )
    if not np.isfinite(given).any():
        raise ValueError(f"x of shape {given.shape} has no finite element to move. Pass real data.")
    return given


def _finite_gradient(probe: Probe, x: np.ndarray, where: str) -> np.ndarray:
    gradient = probe.gradient(x, probe.weights)
    bad = np.argwhere(~np.isfinite(gradient))
    if len(bad):
        first = tuple(bad[0].tolist())
        what = "NaN" if np.isnan(gradient[first]) else "infinite"
        raise AssertionError(
            f"The gradient{where} is {what} at element {first}, and not finite at {len(bad)} of "
            f"{gradient.size} elements. Look for a root, logarithm or division at 0, even in a "
            "branch that jnp.where drops."
        )
    return gradient


def _check_is_constant(probe: Probe, x: np.ndarray, rng: np.random.Generator) -> None:
    far = x + max(probe.scale, 1.0) * rng.uniform(1, 3, x.shape)
    if not probe.gradient(far, probe.weights).any() and (probe.value(far) != probe.value(x)).any():
        raise AssertionError(
            "The gradient is zero everywhere, but the output moves when x does. Look for "
            "stop_gradient, a cast through integers, rounding, or an output made from comparisons."
        )


def _blame_an_element(verdict: Verdict, shape: tuple[int, ...], where: str) -> None:
    if miss := verdict.wrong:
        place = tuple(map(int, np.unravel_index(miss.places[0], shape)))
        raise AssertionError(
            f"The gradient{where} is wrong at {verdict.doubted} of {verdict.checked} elements "
            f"checked. The worst is element {place}: autodiff gives {miss.analytic:.6g}, and "
            f"finite differences give {miss.numeric:.6g}."
        )


def _blame_a_sum(verdict: Verdict, which: str) -> None:
    if miss := verdict.wrong:
        raise AssertionError(
            f"Over {which}, the gradient sums to {miss.analytic:.6g}, but moving them together "
            f"gives a slope of {miss.numeric:.6g}. Tied elements must share a window's gradient, "
            "not each take all of it."
        )
