"""Weighted means and standard deviations over whole axes.

Weights and elements are scaled by powers of two, which is exact, so that their products and squares
stay in range. The backward pass keeps the arguments, in their own dtypes, and the results.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.dtypes import exact_reciprocal, power_of_two_below
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend, extreme
from jaxpool._primitive.operation import Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.formulas import finite
from jaxpool._rules.isolated_sums import isolated_sum, with_isolated_gradient
from jaxpool._rules.mean import masked, window_mean, window_sum
from jaxpool._windows.plan import plan_for
from jaxpool._windows.window import Window

# The largest element that counts is scaled to this. Its square has room for any number of terms,
# and does not vanish under the smallest weight.
_SCALED_PEAK = 2.0**40


def weighted_mean(window: Window, x: Array, mask: Array | None, weights: Array) -> Array:
    return dtypes.by_parts(lambda x: _pooled(window, None, x, mask, weights)[0], x)


def mean_and_std(
    window: Window, x: Array, mask: Array | None, weights: Array | None, eps: float
) -> tuple[Array, Array]:
    mean, std = _pooled(window, eps, x, mask, weights)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= mean.dtype.itemsize:
        # As floats, large integers lose their last digits, which may be all that they differ by.
        _, std = _pooled(window, eps, _distances(x, lax.stop_gradient(mean)), mask, weights)
    return mean, std


def _distances(integers: Array, centre: Array) -> Array:
    """From an integer near `centre`, as floats. They are rounded only after the subtraction."""
    centre = jnp.where(jnp.isnan(centre), 0.0, centre)
    pivot, unsigned = centre.astype(integers.dtype), f"uint{8 * integers.dtype.itemsize}"
    # The difference may wrap around in a signed integer, but it fits an unsigned one.
    size = (jnp.maximum(integers, pivot) - jnp.minimum(integers, pivot)).astype(unsigned)
    return jnp.where(integers < pivot, -size.astype(centre.dtype), size.astype(centre.dtype))


def _pooled(
    window: Window, eps: float | None, x: Array, mask: Array | None, weights: Array | None
) -> list[Array]:
    def pooled(x: Array, mask: Array | None, weights: Array | None) -> list[Array]:
        wide = placed_alike(dtypes.widened_as_stored(x), *jax.tree.leaves((mask, weights)))[0]
        mask = None if mask is None else not_folded(mask)
        if weights is not None:
            weights = dtypes.rounded(weights).astype(wide.dtype)
            # A negative weight raises in an eager call even if it is masked, so it counts here too.
            (factor,) = _nan_if_negative(window, lax.stop_gradient(weights))
            weights = _in_range(window, masked(weights, mask)) * factor
        elif mask is not None:
            weights = mask.astype(wide.dtype)
        # Zeros in place of what is masked keep a NaN there out of every value and gradient.
        wide = masked(wide, mask)
        results = window_moments(window, wide, weights, eps)
        return [y.astype(dtypes.mean_dtype(x.dtype)) for y in results]

    return recomputed(pooled)(x, mask, weights)


@replaceable
def window_moments(
    window: Window, x: Array, weights: Array | None, eps: float | None
) -> list[Array]:
    """Of floats that are 0 where they are masked, under weights that are in range."""
    return _moments(window, with_isolated_gradient(window, x), weights, eps=eps)


@replaceable
def recomputed(pooled: Any) -> Any:
    # Left alone, JAX would save the slopes, at the size of the input and in 32 bits.
    return jax.checkpoint(pooled, prevent_cse=False, policy=_is_worth_saving)


def _is_worth_saving(primitive: Any, *operands: Any, **params: Any) -> bool:
    return primitive in (_moments.primitive, _largest.primitive, _total_weight.primitive)


@Operation.forward
def _nan_if_negative(backend: Backend, window: Window, weights: Array) -> list[Array]:
    """Elsewhere 1. Inside an operation, `jax_debug_nans` does not see the constant NaN."""
    return [jnp.where(weights < 0, np.nan, jnp.ones_like(weights))]


def _in_range(window: Window, weights: Array) -> Array:
    """Scaled up as far as their sum stays below about 1, or down until the largest is about 1."""
    (peak,) = _largest(window, lax.stop_gradient(weights))
    peak = jnp.where(peak == 0, 1.0, peak)
    wanted = jnp.clip(peak, 1 / jnp.asarray(window.size * 1.0, peak.dtype), 1.0)
    return weights * (power_of_two_below(wanted) * exact_reciprocal(power_of_two_below(peak)))


@Operation.forward
def _largest(backend: Backend, window: Window, x: Array) -> list[Array]:
    """The largest magnitude. It may pass over a NaN, which shows in the sums."""
    plan, monoid = plan_for(window), extreme(x.dtype, largest=True)._replace(keeps_nan=False)
    return [backend.reduce(plan, jnp.abs(x), monoid)[plan.output]]


@Operation.forward
def _total_weight(backend: Backend, window: Window, weights: Array) -> list[Array]:
    return [window_sum(window, window.at_full_length(weights))]


class Average:
    """Means under one set of weights, or none; 0 where nothing counts."""

    def __init__(self, window: Window, weights: Array | None) -> None:
        self._window, self._weights = window, weights
        self._total = None if weights is None else _total_weight(window, weights)[0]

    def weighted(self, x: Array) -> Array:
        return x if self._weights is None else self._weights * x

    def or_zero(self, y: Array) -> Array:
        return y if self._total is None else masked(y, self._total != 0)

    def of_weighted(self, terms: Array) -> Array:
        if self._total is None:
            return window_mean(self._window, terms, None)
        total = window_mean(self._window, terms, None, divisor=1)
        return self.or_zero(total / jnp.where(self._total == 0, 1.0, self._total))

    def of(self, x: Array) -> Array:
        return self.of_weighted(self.weighted(x))


@Operation.forward
def _moments(
    backend: Backend, window: Window, x: Array, weights: Array | None, *, eps: float | None
) -> list[Array]:
    """The mean and, if there is an `eps`, the deviation."""
    average = Average(window, weights)
    if eps is None:
        return [average.of(x)]
    if weights is not None:
        # An element without weight must not set the scale. The factor is not a boolean: XLA turns a
        # product with one into a select, which would hide a NaN (JAX 0.10.2 and 0.12.1).
        x *= jnp.abs(jnp.sign(weights))
    peak = jnp.maximum(_largest(window, x)[0], math.sqrt(eps))
    unit = power_of_two_below(peak / _SCALED_PEAK)
    scale = exact_reciprocal(unit)
    # Distances are taken from the mean, because the difference of two large means would lose a
    # small variance. The mean's own rounding may be as large as the deviation, so it comes in two
    # parts: a rough value, and the mean distance from that.
    rough = _rough_mean(window, average, x) * scale
    rest = average.of(x * scale - rough)
    mean, variance = rough + rest, average.of(jnp.square(x * scale - rough - rest))
    # Given a constant, JAX 0.10.2 squares the scale first, which may overflow; 0.12.1 does not.
    floor = not_folded(jnp.asarray(math.sqrt(eps), x.dtype)) * scale
    std = jnp.sqrt(variance + jnp.square(floor)) * unit
    # Beside huge elements, the scaled `eps` is lost.
    return [mean * unit, average.or_zero(jnp.where(variance == 0, math.sqrt(eps), std))]


def _rough_mean(window: Window, average: Average, x: Array) -> Array:
    """A finite value near the mean. It needs no peak, so one reading of `x` can give both."""
    shrink = power_of_two_below(0.25 / jnp.asarray(window.size * 1.0, x.dtype))
    return finite(average.of(x * shrink) * exact_reciprocal(shrink))


@_moments.define_tangents
def _moments_tangents(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, eps: float | None
) -> list[Array]:
    """In the units of `x`: JAX's own would take a gradient through the scales, and out of range."""
    (x_moves, weights_move), (x, weights), mean = tangents, operands, results[0]
    average = Average(window, weights)

    def average_move(through_x: Array | None, slope_in_weights: Array) -> Array:
        terms = [] if through_x is None else [through_x]
        if weights_move is not None:
            terms.append(isolated_sum(window, weights_move) * slope_in_weights)
        return average.of_weighted(functools.reduce(jnp.add, terms))

    weighted_moves = None if x_moves is None else average.weighted(x_moves)
    if eps is None:
        return [average_move(weighted_moves, x - mean)]

    # A root has no derivative at 0. Distances are scaled by 1/4, so that they cannot overflow.
    std, largest = results[1], jnp.finfo(x.dtype).max
    per_quarter = masked(4 / jnp.where(std == 0, 1.0, std), std != 0)

    def score_of(quarter: Array) -> Array:
        # The score of an element without weight can be any size.
        return jnp.clip(quarter * per_quarter, -largest, largest)

    quarter = x * 0.25 - mean * 0.25
    if weights_move is not None:
        # `mean` is rounded. Its error cancels in the gradient of `x`, but not in the weights'.
        quarter -= average.of(score_of(quarter)) * (std * 0.25)
    score, mean_moves = score_of(quarter), average_move(weighted_moves, 4 * quarter)
    through_x = None
    if x_moves is not None:
        through_x = average.weighted(score) * (x_moves - isolated_sum(window, mean_moves))
    variance_over_std = std - eps * 0.25 * per_quarter
    return [mean_moves, average_move(through_x, 2 * score * quarter - variance_over_std / 2)]
