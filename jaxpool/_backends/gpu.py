"""The back end for GPUs, and for any platform that has none of its own.

A `reduce_window` that overlaps, or has a dilated base, gets one thread per element, and spends most
of its instructions on indices. A loop over slices gets four elements per thread, and vector loads.
`make accelerators` estimates what these forms take.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.blocks import Blocks
from jaxpool._backends.interface import SUM, Backend, Monoid, Term
from jaxpool._backends.neighbours import Neighbours
from jaxpool._backends.portable import PORTABLE, GridLoops
from jaxpool._backends.whole import WholeLoops
from jaxpool._windows.geometry import Slide, WholeAxis, is_surely_at_least
from jaxpool._windows.stencils import Grid, Whole
from jaxpool._windows.window import Window

# Past this many reads of each element, a sum is faster an axis at a time.
_MOST_COVERS_OF_A_SUM = 9
# Past this many covers, the gradient of a sum is one `reduce_window`, to keep the program short.
_MOST_SLICES = 16
# Smaller groups would store too much of the input.
_SMALLEST_GROUP = 4
# A thread loops over a group, so its neighbours need this many channels to read along with it.
_FEWEST_CHANNELS_OF_A_GROUP = 16


class _ShardedGridLoops(GridLoops):
    def spread_evenly(self, grad: Array) -> Array:
        # With no stride, a `reduce_window` along one axis is as fast as slices.
        is_one_line = len(self.grid.slides) == 1 and self.grid.slides[0].stride == 1
        if self.grid.is_symbolic or is_one_line:
            return super().spread_evenly(grad)
        blocks = Blocks(self.grid, grad.ndim)
        if len(blocks.covers) > _MOST_SLICES:
            return super().spread_evenly(grad)
        reads = zip(blocks.covers, self.read_covers(grad, blocks), strict=True)
        terms = (jnp.where(blocks.hits(shifts), read, 0) for shifts, read in reads)
        return blocks.join(functools.reduce(jnp.add, terms))

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        if self.grid.overlaps and not split and grad.dtype.itemsize >= 4:
            # Fused, the pass before would be redone for every cover.
            grad = lax.optimization_barrier(grad)
        return super().spread_to_winners(bits, grad, dtype, split=split)

    def spread(
        self,
        term: Term,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid = SUM,
        dtype: np.dtype | None = None,
    ) -> Array:
        if self.grid.overlaps and monoid.merge is lax.add:
            # The first output is a share of the gradient, which would be redone for every cover.
            outputs = [lax.optimization_barrier(outputs[0]), *outputs[1:]]
        return super().spread(term, inputs, outputs, monoid, dtype)

    def share(self, bits: Array, grad: Array) -> Array:
        """With covers along several axes, storing it costs less than dividing for each."""
        share = super().share(bits, grad)
        is_stored = self.grid.overlaps and len(self.grid.slides) > 1
        return lax.optimization_barrier(share) if is_stored else share


class _GridLoopsOnOneGpu(_ShardedGridLoops):
    """Across devices, a padded copy would move more than a halo."""

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        axes = Blocks(self.grid, grad.ndim).axes
        if (
            split
            and len(axes) > 1
            and all(a.slide.stride > 1 and a.shifts[0] < 0 < len(a.shifts) - 1 for a in axes)
        ):
            # Covers hang over both ends. Shares are stored anyway, so store them padded, and test
            # no border.
            return _CopyingGridLoops(self.grid).spread_to_winners(bits, grad, dtype, split=True)
        return super().spread_to_winners(bits, grad, dtype, split=split)


class _CopyingGridLoops(GridLoops):
    def read_covers(self, y: Array, blocks: Blocks) -> list[Array]:
        return blocks.read_from_copy(y)


class _WholeLoopsOnOneGpu(WholeLoops):
    def reduce(self, x: Array, monoid: Monoid) -> Array:
        # Within one GPU a maximum keeps NaN, with no search for it.
        return super().reduce(x, monoid._replace(keeps_nan=False))

    def find_winners(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        # Groups along the last slide keep the elements in row-major order.
        *earlier, last = self.whole.slides
        if not _is_best_grouped(x, last):
            return super().find_winners(x, present, largest=largest, first=first)
        groups = Neighbours(last)
        extrema, bits = groups.search(x, present, largest=largest, first=first)
        of_groups = _WholeLoopsOnOneGpu(Whole((*earlier, WholeAxis(last.axis, groups.count))))

        def search(extrema: Array, bits: Array) -> tuple[Array, Array]:
            holds_any = None if present is None else bits != 0
            y, won = of_groups.search(extrema, holds_any, largest=largest, first=first)
            return y, jnp.where(won != 0, bits, 0)

        # Where the backward pass is in the same program, it reads these bits, and no flags.
        y, bits = self.isolate(search, extrema, bits)
        return y, groups.unpack(bits).astype(np.int8)


def _is_best_grouped(x: Array, slide: WholeAxis) -> bool:
    channels = math.prod(x.shape[slide.axis + 1 :])
    return (
        not slide.is_symbolic
        and slide.length >= _SMALLEST_GROUP
        and is_surely_at_least(channels, _FEWEST_CHANNELS_OF_A_GROUP)
        # JAX will not split an axis whose type is sharded, even over one device.
        and not any(jax.typeof(x).sharding.spec)
    )


def _sums_at_once(window: Window) -> bool:
    covers = math.prod(s.size / s.stride for s in window.slides if isinstance(s, Slide))
    return window.is_symbolic or (PORTABLE.sums_at_once(window) and covers <= _MOST_COVERS_OF_A_SUM)


SHARDED_GPU = Backend({**PORTABLE.loops, Grid: _ShardedGridLoops}, _sums_at_once)
GPU = dataclasses.replace(
    SHARDED_GPU,
    loops={**SHARDED_GPU.loops, Grid: _GridLoopsOnOneGpu, Whole: _WholeLoopsOnOneGpu},
    gathers_quickly=True,
)
