"""Slices and pads along named axes, and merging terms that read shifted slices."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxpool._core.stencil import Monoid, Term

# XLA's CPU loops stay vectorised with this many border tests; past it, one padded copy is faster.
_MOST_BORDERS = 4


def along(axis: int, ndim: int, vector: Any) -> Any:
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])


def pad(x: Array, widths: dict[int, tuple[int, int]], fill: Any) -> Array:
    if not any(any(pair) for pair in widths.values()):
        return x
    config = [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def cut(x: Array, ranges: dict[int, range]) -> Array:
    kept = [ranges.get(axis) for axis in range(x.ndim)]
    if all(r is None or r == range(n) for r, n in zip(kept, x.shape, strict=True)):
        return x
    starts = [0 if r is None else r[0] for r in kept]
    stops = [n if r is None else r[-1] + 1 for r, n in zip(kept, x.shape, strict=True)]
    # On a sharded axis, XLA gives wrong values for a slice of one element with a larger stride.
    steps = [1 if r is None or len(r) == 1 else r.step for r in kept]
    return lax.slice(x, starts, stops, steps)


class Read(NamedTuple):
    """Along one axis, the places `kept`, out of `total`, read `place * step + offset`."""

    offset: int
    step: int
    kept: range
    total: int

    def source(self, places: range, shift: int = 0) -> range:
        offset = self.offset + shift
        return range(places.start * self.step + offset, places.stop * self.step + offset, self.step)


_Terms = Sequence[tuple[Term, dict[int, Read]]]


def has_few_borders(terms: Iterable[dict[int, Read]]) -> bool:
    borders = {
        (axis, r.kept) for reads in terms for axis, r in reads.items() if len(r.kept) < r.total
    }
    return len(borders) <= _MOST_BORDERS


def fold(terms: _Terms, moving: Sequence[Array], fixed: Sequence[Array], monoid: Monoid) -> Array:
    """Merge `term(shifted moving arrays, fixed arrays)` over the terms."""
    method = _padding_results if has_few_borders(reads for _, reads in terms) else _padding_operands
    return functools.reduce(monoid.merge, method(terms, moving, fixed, monoid.identity))


def _padding_results(
    terms: _Terms,
    moving: Sequence[Array],
    fixed: Sequence[Array],
    identity: Any,
) -> list[Array]:
    """Compute each term where it is in range. Its pad has one reader, so XLA fuses it away."""
    values = []
    for term, reads in terms:
        sources = {axis: read.source(read.kept) for axis, read in reads.items()}
        kept = {axis: read.kept for axis, read in reads.items()}
        value = term([cut(x, sources) for x in moving], [cut(x, kept) for x in fixed])
        widths = {axis: (r.kept.start, r.total - r.kept.stop) for axis, r in reads.items()}
        values.append(pad(value, widths, identity))
    return values


def _padding_operands(
    terms: _Terms,
    moving: Sequence[Array],
    fixed: Sequence[Array],
    identity: Any,
) -> list[Array]:
    """Compute each term everywhere, on padded copies."""
    widths = {}
    for axis in terms[0][1]:
        sources = [reads[axis].source(range(reads[axis].total)) for _, reads in terms]
        first, last = min(s[0] for s in sources), max(s[-1] for s in sources)
        widths[axis] = (max(0, -first), max(0, last + 1 - moving[0].shape[axis]))
    moving = [pad(x, widths, identity) for x in moving]

    values = []
    for term, reads in terms:
        ranges = {axis: r.source(range(r.total), widths[axis][0]) for axis, r in reads.items()}
        values.append(term([cut(x, ranges) for x in moving], fixed))
    return values
