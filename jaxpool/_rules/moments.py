"""Weighted means and standard deviations over whole axes.

JAX differentiates them. They save their arguments, in their own dtypes, and a few sums per output.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._backends.interface import Backend
from jaxpool._backends.placement import placed_alike
from jaxpool._backends.seam import LinearOperation, not_folded
from jaxpool._rules.mean import is_window_sum, masked, window_sum
from jaxpool._windows import dtypes
from jaxpool._windows.window import Window

# Left alone, JAX would save the products and the distances from the mean, in 32 bits.
_saving_only_sums = functools.partial(jax.checkpoint, prevent_cse=False, policy=is_window_sum)


@jax.custom_jvp
def _quotient(a: Array, b: Array) -> Array:
    return a / b


@_quotient.defjvp
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # JAX's own rule squares the divisor, which tiny or huge weights would not survive.
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


@LinearOperation
def _after_sum(backend: Backend, window: Window, total: Array) -> list[Array]:
    """The identity, for a sum of products."""
    return [backend.after_sum_of_products(total)]


@LinearOperation
def _factor(backend: Backend, window: Window, x: Array) -> list[Array]:
    """The identity, for a factor of those products. Its gradient is another such sum."""
    return [x]


_factor.is_transpose_of(_after_sum)


class _Average:
    """Means under one mask and one set of weights; 0 where nothing counts."""

    def __init__(self, window: Window, x: Array, mask: Array | None, weights: Array | None) -> None:
        self.x = placed_alike(dtypes.widened(x), *jax.tree.leaves((mask, weights)))[0]
        self._window, self._mask = window, None if mask is None else not_folded(mask)
        counted = jnp.ones((1,) * x.ndim) if weights is None else weights
        counted = self.present(counted.astype(self.x.dtype))
        self._weights = None if weights is None else counted
        total = window_sum(window, window.at_full_length(counted))
        self.is_empty = total == 0
        self._total = jnp.where(self.is_empty, 1, total)

    def present(self, x: Array) -> Array:
        """`x`, with 0 for what is masked, so that a NaN there reaches no value or gradient."""
        return masked(x, self._mask)

    def of(self, present: Array) -> Array:
        window = self._window
        if self._weights is None:
            total = window_sum(window, present)
        else:
            (x,), (weights,) = _factor(window, present), _factor(window, self._weights)
            (total,) = _after_sum(window, window_sum(window, x * weights))
        return jnp.where(self.is_empty, 0, _quotient(total, self._total))


def weighted_mean(window: Window, x: Array, mask: Array | None, weights: Array) -> Array:
    @_saving_only_sums
    def mean(x: Array, mask: Array | None, weights: Array) -> Array:
        average = _Average(window, x, mask, weights)
        return average.of(average.present(average.x)).astype(dtypes.mean_dtype(x.dtype))

    return dtypes.by_parts(lambda x: mean(x, mask, weights), x)


def mean_and_std(
    window: Window, x: Array, mask: Array | None, weights: Array | None, eps: float
) -> tuple[Array, Array]:
    @_saving_only_sums
    def both(x: Array, mask: Array | None, weights: Array | None) -> tuple[Array, Array]:
        average, dtype = _Average(window, x, mask, weights), dtypes.mean_dtype(x.dtype)
        mean = average.of(average.present(average.x))
        # About the mean, because the difference of two large means would lose a small variance.
        variance = average.of(jnp.square(average.present(average.x - mean))) + eps
        # A root has no derivative at 0.
        is_zero = average.is_empty | (variance == 0)
        std = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))
        return mean.astype(dtype), std.astype(dtype)

    return both(x, mask, weights)
