"""The rule behind weighted means and standard deviations of sliding windows.

The backward pass keeps the arguments, in their own dtypes, and a few numbers per window.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.bad_values import nan_factor
from jaxpool._rules.isolated_sums import isolated_sum
from jaxpool._rules.mean import masked, window_count
from jaxpool._rules.moment_sums import Deviation, corrected
from jaxpool._rules.moments import distances, recomputed
from jaxpool._rules.run_slopes import Frame, sum_of_powers
from jaxpool._rules.runs import Elements, SlidingMoments, find_sliding_moments, scale_of
from jaxpool._windows.window import Window


def sliding_weighted_mean(window: Window, x: Array, mask: Array | None, weights: Array) -> Array:
    return dtypes.by_parts(lambda x: sliding_statistics(window, x, mask, weights, None)[0], x)


def sliding_statistics(
    window: Window, x: Array, mask: Array | None, weights: Array | None, deviation: Deviation | None
) -> tuple[Array, ...]:
    """The mean and, with a `deviation`, the standard deviation."""

    def pooled(x: Array, mask: Array | None, weights: Array | None) -> tuple[Array, ...]:
        found = sliding_moments(window, _elements(window, x, mask, weights), deviation)
        return tuple(y.astype(dtypes.mean_dtype(x.dtype)) for y in jax.tree.leaves(found[:2]))

    return recomputed(pooled, _sliding_moments)(x, mask, weights)


def _elements(window: Window, x: Array, mask: Array | None, weights: Array | None) -> Elements:
    x = placed_alike(x, *jax.tree.leaves((mask, weights)))[0]
    mask = None if mask is None else window.at_full_length(not_folded(mask))
    # Zeros in place of what is masked keep a NaN there out of every value and gradient.
    x = masked(x, mask)
    wide, remainder = dtypes.widened_as_stored(x), None
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= wide.dtype.itemsize:
        # Their last digits may be all that large integers differ by. The largest round up to a
        # float that is no integer of their dtype.
        wide = jnp.minimum(wide, jnp.iinfo(x.dtype).max * (1 - float(jnp.finfo(wide.dtype).eps)))
        remainder = distances(x, wide)
    if weights is not None:
        weights = window.at_full_length(dtypes.rounded(weights).astype(wide.dtype))
        # A negative weight is bad even if it is masked, since that raises in an eager call.
        is_bad = weights < 0
        weights = masked(weights, None if mask is None else mask | is_bad)
        weights *= nan_factor(is_bad, wide.dtype)
    return Elements(wide, remainder, mask, weights)


@replaceable
def sliding_moments(
    window: Window, elements: Elements, deviation: Deviation | None
) -> SlidingMoments:
    found = _sliding_moments(window, elements, deviation=deviation)
    return SlidingMoments.from_list(found, deviation, elements.weights)


@Operation.forward
def _sliding_moments(
    backend: Backend, window: Window, elements: Elements, *, deviation: Deviation | None
) -> list[Array]:
    """The arrays of a `SlidingMoments`."""
    return jax.tree.leaves(find_sliding_moments(backend, window, elements, deviation))


@_sliding_moments.define_tangents
def _sliding_moments_tangents(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, deviation: Any
) -> list[Array]:
    found = SlidingMoments.from_list(results, deviation, operands[0].weights)
    return list(sliding_tangent(window, tangents[0], operands[0], found, deviation).values())


def frames_of(found: SlidingMoments) -> tuple[Frame, Frame]:
    """The windows' frames: one with no scale, and one in units near the deviation."""
    scale = scale_of(found.origin, found.std)
    scaled = Frame(found.origin, found.offset, scale, found.weight_unit)
    if scale is None:
        return scaled, scaled
    return scaled._replace(offset=found.offset * scale, scale=None), scaled


def sliding_tangent(
    window: Window,
    moves: Elements,
    elements: Elements,
    found: SlidingMoments,
    deviation: Deviation | None,
) -> dict[str, Array]:
    """The tangent of each field that has one. JAX's own would go through the units."""
    x, std, (unscaled, scaled) = elements.x, found.std, frames_of(found)
    total = found.total
    if total is None:
        total = window_count(window, elements.mask, x.ndim, x.dtype)
    per_weight = masked(1 / jnp.where(total == 0, 1.0, total), total != 0)

    def summed(move: Array, frame: Frame, power: int, *, weighted: bool) -> Array:
        return sum_of_powers(window, move, elements, frame, power, weighted=weighted)

    by_weight = functools.partial(summed, weighted=elements.weights is not None)
    mean_terms, std_terms, moved = [], [], {}
    if found.total is not None:
        moved["total"] = jnp.zeros_like(found.total)
    if moves.x is not None:
        mean_terms.append(by_weight(moves.x, scaled, 0) * per_weight)
    if moves.weights is not None:
        moved["total"] = summed(moves.weights, scaled, 0, weighted=False)
        # It lies as `x` does.
        weights_move = isolated_sum(window, moves.weights) + jnp.zeros_like(x)
        mean_terms.append(summed(weights_move, unscaled, 1, weighted=False) * per_weight)
    mean_move = functools.reduce(jnp.add, mean_terms)
    if deviation is None or std is None or scaled.scale is None:
        return {"mean": mean_move, **moved, "origin": mean_move}

    # A root has no derivative at 0.
    relative = std * dtypes.exact_reciprocal(scaled.scale)
    per_score = masked(per_weight / jnp.where(std == 0, 1.0, relative), std != 0)
    if moves.x is not None:
        # The weighted distances add up to 0, so the move of the mean does not move the deviation.
        share = corrected(per_score, total, deviation.correction)
        std_terms.append(by_weight(moves.x, scaled, 1) * share)
    if moves.weights is not None:
        variance_over_std = std - deviation.eps / jnp.where(std == 0, 1.0, std)
        squares = summed(weights_move, scaled, 2, weighted=False) * (scaled.scale * per_score / 2)
        share = masked(variance_over_std * per_weight / 2, std != 0)
        std_terms.append(squares - isolated_sum(window, moved["total"]) * share)
    std_move = functools.reduce(jnp.add, std_terms)
    return {"mean": mean_move, "std": std_move, **moved, "origin": mean_move}
