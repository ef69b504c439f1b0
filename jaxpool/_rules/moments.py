"""The rule behind weighted means and standard deviations over whole axes.

The backward pass keeps the arguments, in their own dtypes, and the results.
"""

import functools
from typing import Any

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
from jaxpool._rules.isolated_sums import isolated_sum, with_isolated_gradient
from jaxpool._rules.mean import masked
from jaxpool._rules.moment_sums import (
    Average,
    Moments,
    find_moments,
    scale_of_results,
    shrinking,
    total_weight,
)
from jaxpool._windows.window import Window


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
        mask, shrunken, factor = None if mask is None else not_folded(mask), None, None
        if weights is not None:
            weights = dtypes.rounded(weights).astype(wide.dtype)
            shrunken, factor = _survey_weights(
                window, *placed_alike(lax.stop_gradient(weights), *jax.tree.leaves(mask))
            )
            weights = masked(weights, mask)
        elif mask is not None:
            weights = mask.astype(wide.dtype)
        # Zeros in place of what is masked keep a NaN there out of every value and gradient.
        found = window_moments(window, masked(wide, mask), weights, shrunken, eps)
        # They are NaN already where the factor is. But `checkify` cannot see into an operation.
        results = [y if factor is None else y * factor for y in jax.tree.leaves(found[:2])]
        return [y.astype(dtypes.mean_dtype(x.dtype)) for y in results]

    return recomputed(pooled)(x, mask, weights)


@replaceable
def window_moments(
    window: Window, x: Array, weights: Array | None, shrunken: Array | None, eps: float | None
) -> Moments:
    """Of floats that are 0 where they are masked. Without an `eps`, there is no deviation.

    `shrunken` is from `_survey_weights`. It is `None` if the weights are a mask.
    """
    found = _moments(window, with_isolated_gradient(window, x), weights, shrunken, eps=eps)
    return Moments.from_list(found, eps, weights)


@replaceable
def recomputed(pooled: Any) -> Any:
    # Left alone, JAX would save the slopes, at the size of the input and in 32 bits.
    return jax.checkpoint(pooled, prevent_cse=False, policy=_is_worth_saving)


def _is_worth_saving(primitive: Any, *operands: Any, **params: Any) -> bool:
    return primitive in (_moments.primitive, _survey_weights.primitive)


@Operation.forward
def _survey_weights(
    backend: Backend, window: Window, weights: Array, mask: Array | None = None
) -> list[Array]:
    """Each window's sum of the weights times `shrinking`, which cannot overflow; and 1.

    Both are NaN for a negative weight, even a masked one, since that raises in an eager call.
    Inside an operation, `jax_debug_nans` does not see the constant NaN.
    """
    counted = masked(weights, mask) * shrinking(window, weights)
    total = total_weight(window, jnp.where(weights < 0, np.nan, counted))
    return [total, jnp.where(jnp.isnan(total), total, 1.0)]


@Operation.forward
def _moments(backend: Backend, window: Window, *operands: Any, eps: float | None) -> list[Array]:
    """The arrays of a `Moments`."""
    return jax.tree.leaves(find_moments(backend, window, *operands, eps=eps))


@_moments.define_tangents
def _moments_tangents(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, eps: float | None
) -> list[Array]:
    found = Moments.from_list(results, eps, operands[1])
    return list(moments_tangent(window, tangents, operands, found, eps).values())


def moments_tangent(
    window: Window, tangents: Any, operands: Any, found: Moments, eps: float | None
) -> dict[str, Array]:
    """The tangent of each field that has one. JAX's own would go through the scales."""
    (x_moves, weights_move, _), (x, weights, _) = tangents, operands
    mean, std = found.mean, found.std
    if weights is not None:
        weights *= found.weight_scale
    if weights_move is not None:
        weights_move = isolated_sum(window, weights_move * found.weight_scale)
    average = Average(window, weights, found.total)

    def average_move(slope_in_x: Array | None, slope_in_weights: Array) -> Array:
        terms = []
        if x_moves is not None:
            terms.append(average.weighted(x_moves) if slope_in_x is None else slope_in_x * x_moves)
        if weights_move is not None:
            terms.append(weights_move * slope_in_weights)
        return average.of_weighted(functools.reduce(jnp.add, terms))

    total = {}
    if found.total is not None:
        is_still = weights_move is None
        total = {
            "total": jnp.zeros_like(found.total) if is_still else total_weight(window, weights_move)
        }
    if eps is None or std is None or found.rounding is None:
        return {"mean": average_move(None, x - mean), **total}

    # With this scale, a distance from the mean neither overflows nor vanishes.
    scale = scale_of_results(mean, std)
    distance = x * scale - mean * scale - found.rounding
    if weights is not None:
        # An element without weight can be any distance away.
        distance = finite(distance)
    # A root has no derivative at 0.
    per_std = masked(1 / jnp.where(std * scale == 0, 1.0, std * scale), std * scale != 0)
    score = distance * per_std if weights is None else finite(distance * per_std)
    unscaled = distance * exact_reciprocal(scale)
    variance_over_std = std - eps * scale * per_std
    # The weighted scores add up to 0, so the move of the mean does not move the deviation.
    std_move = average_move(average.weighted(score), (score * unscaled - variance_over_std) / 2)
    return {"mean": average_move(None, unscaled), "std": std_move, **total}
