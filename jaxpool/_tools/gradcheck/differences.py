"""Finite differences that know their own rounding error."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._sites.zeros import float_part
from jaxpool._tools.float64 import float_dtypes, in_float64


class Slope(NamedTuple):
    """What finite differences say. Across a kink, any slope from `low` to `high` is right."""

    low: float
    high: float
    noise: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    def distance(self, other: float) -> float:
        return max(self.low - other, other - self.high, 0.0)


class Probe:
    """`fn` as a flat function of float64, with a random weight for each output.

    Gradients are taken in the dtypes that `fn` really uses. Values are computed in float64 if that
    is possible: one element of a large window moves its output by less than float32 can show.
    """

    def __init__(self, fn: Callable[..., Any], x: np.ndarray, rng: np.random.Generator) -> None:
        self._fn, self.dtype = fn, x.dtype
        outputs = self._outputs(x)
        if not outputs:
            raise AssertionError(
                "The gradient is zero, because fn returns no floats. Integers carry no gradient."
            )
        self.is_finite = bool(np.isfinite(_flat(outputs)).all())
        self._types = [(y.shape, y.dtype) for y in outputs]
        # Uneven weights tell outputs apart; positive ones do not cancel.
        self.weights = _flat([rng.uniform(0.5, 1.5, y.shape).astype(y.dtype) for y in outputs])

        dtypes, self._wide = [x.dtype, *(y.dtype for y in outputs)], None
        # Whatever stops this (Python that reads the values, a callback, a device without float64),
        # `fn` itself has just run, and its own precision serves instead.
        with contextlib.suppress(Exception):
            program = jax.make_jaxpr(self._outputs)(x)
            dtypes += float_dtypes(program)
            self._wide = in_float64(program, x)
        self.coarsest = max(map(jnp.finfo, dtypes), key=lambda info: float(info.eps))
        self.value_eps = float(np.finfo(float).eps if self._wide else self.coarsest.eps)

        # An output near 0 may be the sum of large terms, and has their rounding error.
        x = x.astype(float)
        sizes = np.abs([self.value(x), self.value(np.abs(x))])
        self.sizes = np.where(np.isfinite(sizes), sizes, 0).max(0)
        magnitudes = np.abs(x[np.isfinite(x)])
        self.scale = magnitudes.mean() or 1.0
        self.spread = min(x[np.isfinite(x)].std(), self.scale) or self.scale

    @property
    def is_widened(self) -> bool:
        return self._wide is not None

    def _outputs(self, x: Any) -> list[Any]:
        # By default, a GPU or TPU multiplies with fewer bits than the dtype has.
        with jax.default_matmul_precision("highest"):
            leaves = jax.tree.leaves(float_part(self._fn(jnp.asarray(x, self.dtype))))
        return [p for y in leaves for p in ((y.real, y.imag) if jnp.iscomplexobj(y) else (y,))]

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """`x` as `value` sees it."""
        return x if self._wide else x.astype(self.dtype).astype(float)

    def value(self, x: np.ndarray) -> np.ndarray:
        return _flat((self._wide or self._outputs)(x))

    def gradient(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        parts = np.split(weights, np.cumsum([np.prod(s, dtype=int) for s, _ in self._types])[:-1])
        grads = [p.reshape(s).astype(d) for p, (s, d) in zip(parts, self._types, strict=True)]
        _, pullback = jax.vjp(self._outputs, jnp.asarray(x, self.dtype))
        # A custom backward rule is traced only now.
        with jax.default_matmul_precision("highest"):
            return np.asarray(pullback(grads)[0], float)

    def step_for(self, magnitude: float) -> float:
        """The step for elements this large that balances rounding against curvature."""
        return (self.value_eps * self.spread**2 * max(magnitude, self.scale)) ** (1 / 3)


class Point:
    """Slopes of the weighted outputs around `x`.

    A *move* is some flat indices of `x`, and a direction from -1 to 1 for each, or for all.
    """

    def __init__(self, probe: Probe, x: np.ndarray, weights: np.ndarray) -> None:
        self.probe, self.x, self.weights = probe, probe.rounded(x), weights
        self.y = probe.value(self.x)

    def sides(self, places: np.ndarray, direction: Any, times: float) -> tuple[Any, Any, float]:
        """Each output's slope to the left and to the right, and the step, `times` the usual one."""
        start, moved, sides = self.x.flat[places], self.x.copy(), []
        step = times * self.probe.step_for(np.abs(start).max())
        for sign in (-1, 1):
            moved.flat[places] = start + sign * step * direction
            sides.append((self.probe.value(moved) - self.y) * (sign / step))
        left, right = sides
        if not np.isfinite(left.sum() + right.sum()):
            # At the edge of the domain of `fn` only one side exists.
            left, right = (np.where(np.isfinite(a), a, b) for a, b in (sides, sides[::-1]))
        return left, right, step

    def slope(self, places: np.ndarray, direction: Any = 1.0, times: float = 1.0) -> Slope:
        left, right, step = self.sides(places, direction, times)
        moved = np.flatnonzero((left != 0) | (right != 0))
        left, right, weights = left[moved], right[moved], self.weights[moved]
        low, high = weights @ np.minimum(left, right), weights @ np.maximum(left, right)
        # An output that seems to stand still may have moved by less than its rounding.
        outputs = np.linalg.norm(self.probe.sizes[moved]) or self.probe.sizes.max(initial=0)
        inputs = np.abs(self.x.flat[places]).max() * max(abs(low), abs(high))
        return Slope(low, high, self.probe.value_eps * (4 * outputs + inputs) / step)


def _flat(arrays: list[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(a, float).ravel() for a in arrays])
