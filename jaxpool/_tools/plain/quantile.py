"""Quantiles with no bit cast: every window or group is laid out and sorted."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.bits import wins
from jaxpool._backends.ordinary import ORDINARY
from jaxpool._rules import indexed
from jaxpool._rules.groups import to_members
from jaxpool._rules.interpolation import interpolated, quantile_ranks
from jaxpool._rules.max import collect_from_winners, window_any
from jaxpool._rules.mean import masked, window_sum
from jaxpool._rules.patches import window_patches
from jaxpool._tools.plain.extrema import moving_with_winners
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window


def quantile_of_floats(window: Window, x: Array, mask: Array | None, q: float, ties: str) -> Array:
    values, valid = window_patches(window, dtypes.widened(x), mask)
    held = lax.stop_gradient(values)
    is_nan, holds_any = jnp.isnan(held), valid.any(-1, keepdims=True)
    ordered, has_nan = jnp.sort(jnp.where(valid & ~is_nan, held, np.inf)), is_nan.any(-1)
    taps = along(x.ndim, x.ndim + 1, np.arange(values.shape[-1], dtype=np.int32))

    def mean_of_holders(value: Array, carried: Array) -> Array:
        holds = valid & wins(held, value[..., None])
        if ties == "first":
            # Among NaNs, the last.
            rank = jnp.where(holds, jnp.where(is_nan, taps, -taps), -taps.size)
            holds &= rank == rank.max(-1, keepdims=True)
        return masked(carried, holds).sum(-1) / jnp.maximum(holds.sum(-1), 1).astype(held.dtype)

    ranks, chosen = quantile_ranks(window, q, mask, x), []
    for rank in ranks.places:
        value = masked(ordered, (taps == jnp.asarray(rank)[..., None]) & holds_any).sum(-1)
        value = jnp.where(has_nan, np.nan, value)
        mean = functools.partial(mean_of_holders, value)
        chosen.append(moving_with_winners(value, values, mean))
    return interpolated(chosen, ranks.shares).astype(x.dtype)


def group_median_of_floats(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    wide = dtypes.widened(x)
    held = lax.stop_gradient(wide)
    counts = window.members(jnp.ones_like(x, bool) if mask is None else mask)
    counts = jnp.broadcast_to(True if counts is None else counts, x.shape)
    sizes = window_sum(window, counts.astype(np.int32))
    has_nan = window_any(window, counts & jnp.isnan(held))

    def mean_of_holders(bits: Array, carried: Array) -> Array:
        return collect_from_winners(window, carried, bits, ties=ties)[0]

    middles = []
    for middle in _at_middle_ranks(window, jnp.where(counts, held, np.inf), sizes):
        middle = jnp.where(has_nan, np.nan, masked(middle, sizes > 0))
        holds = counts & wins(held, to_members(window, middle))
        bits = ORDINARY.on_group(window).as_saved(holds, middle, first=ties == "first")
        middles.append(moving_with_winners(middle, wide, functools.partial(mean_of_holders, bits)))
    return interpolated(middles, [0.5, 0.5]).astype(x.dtype)


def _at_middle_ranks(window: Window, x: Array, sizes: Array) -> list[Array]:
    """Both, for each group of which `sizes` elements count. The rest of `x` is infinite."""
    if 0 in window.lengths:
        return [jnp.zeros(sizes.shape, x.dtype)] * 2
    if window.is_segmented:
        (axis,) = window.axes
        ordered = lax.sort((jnp.broadcast_to(window.ids, x.shape), x), axis, num_keys=2)[1]
        spans = window_sum(window, jnp.ones_like(window.ids))
        starts: Array | int = jnp.cumsum(spans, axis) - spans
    else:
        # All the pooled axes become the last of them.
        axis, last = max(window.axes), range(-len(window.axes), 0)
        rows = jnp.moveaxis(x, window.axes, last)
        rows = rows.reshape(*rows.shape[: last[0]], *[1] * (len(last) - 1), window.size)
        ordered, starts = jnp.moveaxis(jnp.sort(rows), last, sorted(window.axes)), 0
    places = (jnp.clip(starts + (sizes - less) // 2, 0, window.size - 1) for less in (1, 0))
    return [indexed.take_along(ordered, each, axis) for each in places]
