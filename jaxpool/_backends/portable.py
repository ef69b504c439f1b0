"""The plainest loops, which each platform's back end starts from.

They are a `reduce_window`, bits from slices of one pad, and one gather for the gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxpool._backends.blocks import Blocks, product
from jaxpool._backends.interface import Backend, Monoid
from jaxpool._backends.lookup import LookupLoops
from jaxpool._backends.segment_loops import SegmentLoops
from jaxpool._backends.taps import Cover, TapLoops, Visit
from jaxpool._backends.whole import WholeLoops
from jaxpool._windows.slicing import along, cut, pad, sum_of_dilated
from jaxpool._windows.stencils import Grid, Lookup, Segmented, Whole
from jaxpool._windows.window import Window

# One pass moves the fewest bytes. Past this many taps, its arithmetic costs more than they do.
_MOST_TAPS_OF_A_SUM = 256


class GridLoops(TapLoops):
    """Evenly spaced windows."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.size = grid, grid.size

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        fixed = [s for s in self.grid.slides if not s.is_symbolic]
        x = cut(x, {s.axis: range(-s.low, s.length) for s in fixed if s.low < 0})
        config = [(1, 1, (0, 0), 1)] * x.ndim
        for s in self.grid.slides:
            config[s.axis] = (s.size, s.stride, s.pads, s.dilation)
        sizes, strides, pads, dilations = zip(*config, strict=True)
        identity = np.array(monoid.identity, x.dtype)
        y = lax.reduce_window(x, identity, monoid.merge, sizes, strides, pads, None, dilations)
        return cut(y, {s.axis: range(s.count) for s in fixed})

    def spread_evenly(self, grad: Array) -> Array:
        # Windows over the gradient with its elements moved apart: one kernel, which reads it once.
        windows = {}
        for s in self.grid.slides:
            ends = (s.span - 1 - s.low, s.span - 1 - s.overhang)
            windows[s.axis] = (s.size, s.stride, ends, s.dilation)
        return sum_of_dilated(grad, windows)

    def padded(self, x: Array, fill: Any) -> Array:
        return pad(x, {s.axis: s.pads for s in self.grid.slides}, fill)

    def slices(self, padded: Array) -> list[Array]:
        slices = []
        for place in self.grid.taps():
            starts = [(s, s.offset(j) + s.pads[0]) for s, j in place]
            ranges = {s.axis: range(at, at + s.count * s.stride, s.stride) for s, at in starts}
            slices.append(cut(padded, ranges))
        return slices

    def taps(self, x: Array, fill: Any) -> list[Array]:
        return self.slices(self.padded(x, fill))

    def real_bits(self, ndim: int) -> Array | None:
        if not self.grid.is_padded:
            return None
        # Each axis's real taps are a geometric series of bits, and their product crosses the axes.
        series, weight = [], 1
        for slide in reversed(self.grid.slides):
            first, stop = (np.uint32(1) << weight * t.astype(np.uint32) for t in slide.real_taps())
            series.append(along(slide.axis, ndim, (stop - first) // np.uint32((1 << weight) - 1)))
            weight *= slide.size
        return product(series)

    def merge_covers(
        self,
        visit: Visit,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid,
        dtype: np.dtype,
    ) -> Array:
        blocks = Blocks(self.grid, outputs[0].ndim)
        inputs = [blocks.split(x) for x in inputs]
        reads = zip(*(self.read_covers(y, blocks) for y in outputs), strict=True)
        covers = (
            Cover(blocks.bit(shifts), functools.partial(blocks.exists, shifts), inputs, read)
            for shifts, read in zip(blocks.covers, reads, strict=True)
        )
        total = functools.reduce(monoid.merge, map(visit, covers)).astype(dtype)
        return blocks.join(self.after_gather(total))

    def read_covers(self, y: Array, blocks: Blocks) -> list[Array]:
        """What each cover reads from an output."""
        return [blocks.read(y, shifts) for shifts in blocks.covers]

    def after_gather(self, total: Array) -> Array:
        """Where a back end can keep the gather from fusing with the reshape that follows."""
        return total


def _sums_at_once(window: Window) -> bool:
    return window.is_symbolic or window.size <= _MOST_TAPS_OF_A_SUM


PORTABLE = Backend(
    {Grid: GridLoops, Lookup: LookupLoops, Whole: WholeLoops, Segmented: SegmentLoops},
    _sums_at_once,
)
