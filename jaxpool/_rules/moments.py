"""Weighted means and standard deviations over whole axes. JAX differentiates them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpool._backends.placement import placed_alike
from jaxpool._backends.seam import not_folded
from jaxpool._rules.mean import masked, window_sum
from jaxpool._windows import dtypes
from jaxpool._windows.window import Window


class _Average:
    """The mean under one mask and one set of weights; 0 where nothing counts."""

    def __init__(self, window: Window, x: Array, mask: Array | None, weights: Array | None) -> None:
        self._window, self._mask = window, None if mask is None else not_folded(mask)
        dtype = dtypes.sum_dtype(x.dtype)
        if weights is None:
            self._weights, counted = None, jnp.ones((1,) * x.ndim, dtype)
        else:
            self._weights = counted = masked(not_folded(weights).astype(dtype), self._mask)
        total = window_sum(window, window.at_full_length(masked(counted, self._mask)))
        self.is_empty = total == 0
        # A quotient's derivative squares the divisor, which tiny weights would not survive. So the
        # sums are first divided by a constant, which leaves a divisor of 1.
        total = jnp.where(self.is_empty, 1, total)
        self._scale = lax.stop_gradient(total)
        self._total = total / self._scale

    def present(self, x: Array) -> Array:
        """`x`, with 0 for what is masked, so that a NaN there reaches no value or gradient."""
        return masked(x, self._mask)

    def of(self, present: Array) -> Array:
        terms = present if self._weights is None else present * self._weights
        mean = window_sum(self._window, terms) / self._scale / self._total
        return jnp.where(self.is_empty, 0, mean)


def _widened(x: Array, *others: Array | None) -> Array:
    return placed_alike(dtypes.widened(x), *(a for a in others if a is not None))[0]


def weighted_mean(window: Window, x: Array, mask: Array | None, weights: Array) -> Array:
    def mean(x: Array) -> Array:
        average = _Average(window, x, mask, weights)
        wide = _widened(x, mask, weights)
        return average.of(average.present(wide)).astype(dtypes.mean_dtype(x.dtype))

    return dtypes.by_parts(mean, x)


def mean_and_std(
    window: Window, x: Array, mask: Array | None, weights: Array | None, eps: float
) -> tuple[Array, Array]:
    average, wide = _Average(window, x, mask, weights), _widened(x, mask, weights)
    mean = average.of(average.present(wide))
    # About the mean, because the difference of two large means would lose a small variance.
    variance = average.of(jnp.square(average.present(wide - mean))) + eps
    # A root has no derivative at 0.
    is_zero = average.is_empty | (variance == 0)
    std = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))
    dtype = dtypes.mean_dtype(x.dtype)
    return mean.astype(dtype), std.astype(dtype)
