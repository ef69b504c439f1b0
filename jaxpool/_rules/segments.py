"""The rules of `max.py` and `mean.py`, for segments that are named by ids at run time.

The maximum saves the ids and its winners: under `"split"` a byte per element, and under `"first"`
an index per segment. The mean saves the ids and the mask.

A `Window` here says only which axis is pooled. `ids` has the rank of the input. An id past the last
segment spoils every result of its row, and every derivative.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.bits import wins
from jaxpool._backends.interface import Backend
from jaxpool._backends.segments import Segments
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.bad_values import spoiled
from jaxpool._rules.mean import masked
from jaxpool._rules.winners import Extremum, extremum
from jaxpool._windows.window import Window

# The ids and the mask.
Members = tuple[Array, Array | None]


def segment_max(
    window: Window,
    count: int,
    x: Array,
    ids: Array,
    mask: Array | None,
    ties: str,
    with_indices: bool,
) -> Extremum:
    """The maximum of each segment; 0 if it is empty."""
    values = dtypes.comparable(x)
    values = placed_alike(values, *jax.tree.leaves((ids, mask)))[0]
    # The gradient will lie as the ids do.
    ids = placed_alike(ids, values)[0]
    y, indices = extremum(SegmentSearch(window, count), values, (ids, mask), ties, with_indices)
    return Extremum(y.astype(x.dtype), indices)


def segment_mean(window: Window, count: int, x: Array, ids: Array, mask: Array | None) -> Array:
    """The mean of each segment; 0 if it is empty."""

    def mean(x: Array) -> Array:
        return _segment_mean(window, x.astype(dtypes.mean_dtype(x.dtype)), ids, mask, count=count)[
            0
        ]

    return dtypes.by_parts(mean, x)


@dataclasses.dataclass(frozen=True)
class SegmentSearch:
    window: Window
    count: int

    def value(self, x: Array, members: Members, ties: str) -> Array:
        return _segment_max(self.window, x, *members, count=self.count, ties=ties)[0]

    def find(self, x: Array, members: Members, ties: str) -> tuple[Array, list[Array]]:
        y, winners = _find_segment_winners(self.window, x, *members, count=self.count, ties=ties)
        return y, [members[0], winners]

    def indices(self, saved: list[Array]) -> Array:
        return saved[1]

    def spread(self, grad: Array, saved: list[Array], ties: str) -> Array:
        return _spread_to_segment_winners(self.window, grad, *saved, count=self.count, ties=ties)[0]


def _checked(segments: Segments, y: Array, flags: Array | None) -> Array:
    return spoiled(y, segments.has_id_past_the_end(flags))


def _checked_by_winners(segments: Segments, y: Array, winners: Array, ties: str) -> Array:
    if ties == "split":
        return _checked(segments, y, winners != 0)
    # Indices are spoiled themselves, which makes them lower than -1.
    return spoiled(y, lax.slice_in_dim(winners, 0, 1, axis=segments.axis) < -1)


def _maximum(backend: Backend, segments: Segments, x: Array, mask: Array | None) -> Array:
    present = x if mask is None else jnp.where(mask, x, dtypes.bound(x.dtype, upper=False))
    y = segments.maximum(present, scatter_keeps_nan=backend.scatter_keeps_nan)
    return masked(y, segments.sizes(mask) > 0)


@Operation.forward
def _segment_max(
    backend: Backend,
    window: Window,
    x: Array,
    ids: Array,
    mask: Array | None,
    *,
    count: int,
    ties: str,
) -> list[Array]:
    segments = Segments(ids, window.axes[0], count)
    return [_checked(segments, _maximum(backend, segments, x, mask), mask)]


@Operation.forward
def _find_segment_winners(
    backend: Backend,
    window: Window,
    x: Array,
    ids: Array,
    mask: Array | None,
    *,
    count: int,
    ties: str,
) -> list[Array]:
    """The maxima, and the winners: an int8 flag per element, or an int32 index per segment."""
    segments = Segments(ids, window.axes[0], count)

    def search(x: Array) -> list[Array]:
        y = _maximum(backend, segments, x, mask)
        won = masked(wins(x, segments.spread(y)) & segments.is_kept, mask)
        if ties == "split":
            return [_checked(segments, y, mask), won.astype(np.int8)]
        # The first winner has the highest rank; among NaNs, the last.
        place, lowest = segments.positions(), dtypes.bound(np.int32, upper=False)
        rank = segments.maximum(jnp.where(won, jnp.where(jnp.isnan(x), place, -place), lowest))
        indices = jnp.where(rank > lowest, jnp.abs(rank), -1)
        return [_checked(segments, y, mask), _checked(segments, indices, mask)]

    # Winners are found by equality, so both sides must read one stored `x`.
    return backend.isolate(search, x)


def _at_winners(segments: Segments, x: Array, winners: Array, ties: str) -> Array:
    won = winners != 0 if ties == "split" else segments.spread(winners) == segments.positions()
    return masked(x, won)


def _shared(segments: Segments, y: Array, winners: Array, ties: str) -> Array:
    return _over_sizes(segments, y, winners != 0) if ties == "split" else y


def _over_sizes(segments: Segments, y: Array, flags: Array | None) -> Array:
    return y / jnp.maximum(segments.sizes(flags), 1).astype(y.dtype)


@LinearOperation.backward
def _spread_to_segment_winners(
    backend: Backend,
    window: Window,
    grad: Array,
    ids: Array,
    winners: Array,
    *,
    count: int,
    ties: str,
) -> list[Array]:
    segments = Segments(ids, window.axes[0], count)
    share = _shared(segments, dtypes.widened(grad), winners, ties).astype(grad.dtype)
    grad_x = _at_winners(segments, segments.spread(share), winners, ties)
    return [_checked_by_winners(segments, grad_x, winners, ties)]


@LinearOperation.backward
def _collect_from_segment_winners(
    backend: Backend,
    window: Window,
    tangent: Array,
    ids: Array,
    winners: Array,
    *,
    count: int,
    ties: str,
) -> list[Array]:
    segments = Segments(ids, window.axes[0], count)
    terms = _at_winners(segments, dtypes.widened(tangent), winners, ties)
    flags = winners != 0 if ties == "split" else None
    total = segments.sum(terms, flags, may_branch=backend.branches_on_data)
    moved = _shared(segments, total, winners, ties).astype(tangent.dtype)
    return [_checked_by_winners(segments, moved, winners, ties)]


@Operation.forward
def _segment_has_tie(
    backend: Backend, window: Window, winners: Array, ids: Array, *, count: int
) -> list[Array]:
    return [Segments(ids, window.axes[0], count).sizes(winners != 0) > 1]


_collect_from_segment_winners.is_transpose_of(_spread_to_segment_winners)


@_segment_max.define_ties
@_find_segment_winners.define_ties
def _ties(window: Window, x: Array, ids: Array, mask: Any, *, count: int, ties: str) -> Array:
    _, winners = _find_segment_winners(window, x, ids, mask, count=count, ties="split")
    return _segment_has_tie(window, winners, ids, count=count)[0]


# Higher derivatives come here, and so follow the tie rule too.
@_find_segment_winners.define_tangents
def _winners_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], **options: Any
) -> list[Array]:
    return _collect_from_segment_winners(window, tangents[0], operands[1], results[1], **options)


@_segment_max.define_tangents
def _max_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], **options: Any
) -> list[Array]:
    found = _find_segment_winners(window, *operands, **options)
    return _winners_tangent(window, tangents, operands, found, **options)


@LinearOperation.forward
def _segment_mean(
    backend: Backend, window: Window, x: Array, ids: Array, mask: Array | None, *, count: int
) -> list[Array]:
    segments = Segments(ids, window.axes[0], count)
    total = segments.sum(masked(dtypes.widened(x), mask), mask, may_branch=backend.branches_on_data)
    return [_checked(segments, _over_sizes(segments, total, mask), mask).astype(x.dtype)]


@LinearOperation.backward
def _spread_segment_mean(
    backend: Backend, window: Window, grad: Array, ids: Array, mask: Array | None, *, count: int
) -> list[Array]:
    segments = Segments(ids, window.axes[0], count)
    share = _over_sizes(segments, dtypes.widened(grad), mask).astype(grad.dtype)
    return [_checked(segments, masked(segments.spread(share), mask), mask)]


_segment_mean.is_transpose_of(_spread_segment_mean)
