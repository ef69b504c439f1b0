"""The rule behind weighted means and standard deviations, over whole axes or segments.

The backward pass keeps the arguments, in their own dtypes, and the results.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.dtypes import exact_reciprocal
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.formulas import finite
from jaxpool._rules.groups import group_peak, group_sum, to_members
from jaxpool._rules.isolated_sums import isolated_sum, with_isolated_gradient
from jaxpool._rules.mean import masked
from jaxpool._rules.moment_sums import (
    Average,
    Deviation,
    Moments,
    find_moments,
    scale_of_results,
    shrinking,
)
from jaxpool._rules.softmax import relative_weights
from jaxpool._windows.window import Window


class Weighting(NamedTuple):
    """At most one of the two is given."""

    weights: Array | None
    scores: Array | None


def weighted_mean(window: Window, x: Array, mask: Array | None, weighting: Weighting) -> Array:
    return dtypes.by_parts(lambda x: _pooled(window, None, x, mask, weighting)[0], x)


def mean_and_std(
    window: Window, x: Array, mask: Array | None, weighting: Weighting, deviation: Deviation
) -> tuple[Array, Array]:
    mean, std = _pooled(window, deviation, x, mask, weighting)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= mean.dtype.itemsize:
        # As floats, large integers lose their last digits, which may be all that they differ by.
        centred = distances(x, to_members(window, lax.stop_gradient(mean)))
        _, std = _pooled(window, deviation, centred, mask, weighting)
    return mean, std


def distances(integers: Array, centre: Array) -> Array:
    """From an integer near `centre`, as floats. They are rounded only after the subtraction."""
    centre = jnp.where(jnp.isnan(centre), 0.0, centre)
    pivot, unsigned = centre.astype(integers.dtype), f"uint{8 * integers.dtype.itemsize}"
    # The difference may wrap around in a signed integer, but it fits an unsigned one.
    size = (jnp.maximum(integers, pivot) - jnp.minimum(integers, pivot)).astype(unsigned)
    return jnp.where(integers < pivot, -size.astype(centre.dtype), size.astype(centre.dtype))


def _pooled(
    window: Window, deviation: Deviation | None, x: Array, mask: Array | None, weighting: Weighting
) -> list[Array]:
    def pooled(window: Window, x: Array, mask: Array | None, weighting: Weighting) -> list[Array]:
        wide = placed_alike(dtypes.widened_as_stored(x), *jax.tree.leaves((mask, weighting)))[0]
        weights, scores = jax.tree.map(lambda a: dtypes.rounded(a).astype(wide.dtype), weighting)
        mask, shrunken, factor = None if mask is None else not_folded(mask), None, None
        if scores is not None:
            weights = relative_weights(window, scores, mask)
            shrunken = jnp.zeros((1,) * x.ndim, wide.dtype)
        elif weights is not None:
            shrunken, factor = _survey_weights(
                window, *placed_alike(lax.stop_gradient(weights), *jax.tree.leaves(mask))
            )
            weights = masked(weights, window.members(mask))
        elif mask is not None:
            weights = mask.astype(wide.dtype)
        # Zeros in place of what is masked keep a NaN there out of every value and gradient.
        found = window_moments(window, masked(wide, mask), weights, shrunken, deviation)
        # They are NaN already where the factor is. But `checkify` cannot see into an operation.
        results = [y if factor is None else y * factor for y in jax.tree.leaves(found[:2])]
        return [y.astype(dtypes.mean_dtype(x.dtype)) for y in results]

    return recomputed(pooled, _moments, _survey_weights, group_peak)(window, x, mask, weighting)


@replaceable
def window_moments(
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    deviation: Deviation | None,
) -> Moments:
    """Of floats that are 0 where they are masked. Without a `deviation`, there is only a mean.

    `shrunken` is from `_survey_weights`. It is `None` if the weights are a mask, and 0 if they
    come from scores, whose sum cannot overflow.
    """
    found = _moments(
        window, with_isolated_gradient(window, x), weights, shrunken, deviation=deviation
    )
    return Moments.from_list(found, deviation, weights)


@replaceable
def recomputed(pooled: Any, *saved: Operation) -> Any:
    """Left alone, JAX would save the slopes, at the size of the input and in 32 bits."""

    def is_saved(primitive: Any, *operands: Any, **params: Any) -> bool:
        return any(primitive is operation.primitive for operation in saved)

    return jax.checkpoint(pooled, prevent_cse=False, policy=is_saved)


@Operation.forward
def _survey_weights(
    backend: Backend, window: Window, weights: Array, mask: Array | None = None
) -> list[Array]:
    """Each window's sum of the weights times `shrinking`, which cannot overflow; and 1.

    Both are NaN for a negative weight, even a masked one, since that raises in an eager call.
    Inside an operation, `jax_debug_nans` does not see the constant NaN.
    """
    counted = masked(weights, mask) * shrinking(window, weights)
    total = group_sum(window, jnp.where(weights < 0, np.nan, counted))
    return [total, jnp.where(jnp.isnan(total), total, 1.0)]


@Operation.forward
def _moments(
    backend: Backend, window: Window, *operands: Any, deviation: Deviation | None
) -> list[Array]:
    """The arrays of a `Moments`."""
    return jax.tree.leaves(find_moments(backend, window, *operands, deviation=deviation))


@_moments.define_tangents
def _moments_tangents(
    window: Window,
    tangents: Any,
    operands: Any,
    results: list[Array],
    *,
    deviation: Deviation | None,
) -> list[Array]:
    found = Moments.from_list(results, deviation, operands[1])
    return list(moments_tangent(window, tangents, operands, found, deviation).values())


def moments_tangent(
    window: Window, tangents: Any, operands: Any, found: Moments, deviation: Deviation | None
) -> dict[str, Array]:
    """The tangent of each field that has one. JAX's own would go through the scales."""
    (x_moves, weights_move, _), (x, weights, _) = tangents, operands
    mean, std, back = found.mean, found.std, functools.partial(to_members, window)
    if found.weight_scale is not None:
        weights *= back(found.weight_scale)
        if weights_move is not None:
            weights_move = isolated_sum(window, weights_move * back(found.weight_scale))
    # A NaN that is in no segment would meet a gradient of 0.
    is_kept = window.members(None)
    x = masked(x, is_kept)
    average = Average(window, weights, found.total)

    def average_move(slope_in_x: Array | None, slope_in_weights: Array) -> Array:
        terms = []
        if x_moves is not None:
            terms.append(average.weighted(x_moves) if slope_in_x is None else slope_in_x * x_moves)
        if weights_move is not None:
            # For speed: without the select, a CPU would store each factor of the gradient's sum.
            moves = weights_move if is_kept is None else jnp.broadcast_to(weights_move, x.shape)
            terms.append(masked(moves, is_kept) * slope_in_weights)
        return average.of_weighted(functools.reduce(jnp.add, terms))

    total = {}
    if found.total is not None:
        is_still = weights_move is None
        total = {
            "total": jnp.zeros_like(found.total) if is_still else group_sum(window, weights_move)
        }
    if deviation is None or std is None or found.rounding is None:
        return {"mean": average_move(None, x - back(mean)), **total}

    # With this scale, a distance from the mean neither overflows nor vanishes.
    scale = scale_of_results(mean, std)
    distance = x * back(scale) - back(mean * scale) - back(found.rounding)
    is_unbounded = weights is not None or deviation.correction
    if is_unbounded:
        # An element without weight, or in a group too small for a variance, can be any way off.
        distance = finite(distance)
    # A root has no derivative at 0.
    per_std = masked(1 / jnp.where(std * scale == 0, 1.0, std * scale), std * scale != 0)
    score = distance * back(average.corrected(per_std, deviation.correction))
    score = finite(score) if is_unbounded else score
    unscaled = distance * back(exact_reciprocal(scale))
    variance_over_std = back(std - deviation.eps * scale * per_std)
    # The weighted scores add up to 0, so the move of the mean does not move the deviation.
    std_move = average_move(average.weighted(score), (score * unscaled - variance_over_std) / 2)
    return {"mean": average_move(None, unscaled), "std": std_move, **total}
