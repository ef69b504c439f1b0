"""The back end for CPUs.

XLA makes one loop nest per fusion, and LLVM vectorises the innermost loop. These forms aim at few
loops, none of which tests many borders. Unless a comment says otherwise, they are for speed.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends import bits as winner_bits
from jaxpool._backends import keys
from jaxpool._backends.blocks import Blocks
from jaxpool._backends.cpu.borders import (
    MOST_BORDERS,
    count_borders,
    padded_taps,
    sum_in_bands,
    sum_of_padded_taps,
    sum_of_padded_terms,
)
from jaxpool._backends.cpu.comparing import extremum_and_bits
from jaxpool._backends.cpu.flags import CpuFlagLoops
from jaxpool._backends.cpu.fusion import (
    in_a_branch,
    in_one_loop,
    in_own_loop,
    out_of_library_kernel,
)
from jaxpool._backends.cpu.results import stored
from jaxpool._backends.cpu.unscaled import UnscaledPowers
from jaxpool._backends.cpu.winners import WinnerLoops
from jaxpool._backends.interface import SUM, Backend, Loops, Monoid, Term, Weighing, extreme
from jaxpool._backends.lookup import LookupLoops
from jaxpool._backends.portable import PORTABLE, GridLoops
from jaxpool._backends.segment_loops import SegmentLoops
from jaxpool._backends.taps import TapLoops, Visit
from jaxpool._backends.whole import WholeLoops
from jaxpool._windows.geometry import is_surely_at_least
from jaxpool._windows.plan import Pass
from jaxpool._windows.stencils import Grid, Lookup, Segmented, Whole

_EXACT_IN_FLOAT32 = 2**24
_FEWEST_LANES = 32

# For correctness: JAX 0.10.2 hands a plain max or min over large arrays to a library kernel that
# drops NaN; 0.12.1 keeps it. Spelled like this they stay in XLA's own loops.
_KEEPING_NAN: dict[Any, Any] = {
    lax.max: lambda a, b: -lax.min(-a, -b),
    lax.min: lambda a, b: -lax.max(-a, -b),
}


def _keeping_nan(monoid: Monoid, dtype: np.dtype) -> Monoid:
    if not dtypes.is_float(dtype):
        return monoid
    return monoid._replace(merge=_KEEPING_NAN.get(monoid.merge, monoid.merge))


class _GuardedGridLoops(GridLoops):
    def reduce(self, x: Array, monoid: Monoid) -> Array:
        y = super().reduce(x, monoid)
        # For correctness: XLA turns a window as long as its axis into a plain reduction, which can
        # meet the fault of JAX 0.10.2 that `out_of_library_kernel` describes.
        may_be_whole = any(s.is_symbolic or s.count == 1 for s in self.grid.slides)
        return out_of_library_kernel(y) if may_be_whole and monoid.merge is lax.add else y


class _GuardedWholeLoops(WholeLoops):
    def reduce(self, x: Array, monoid: Monoid) -> Array:
        y = super().reduce(x, monoid)
        return out_of_library_kernel(y) if monoid.merge is lax.add else y


class CpuGridLoops(_GuardedGridLoops):
    isolate = staticmethod(in_own_loop)

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        if monoid.merge is lax.add and not self.grid.overlaps:
            return super().reduce(x, monoid)
        # XLA's own loops are fast one axis at a time.
        for slide in sorted(self.grid.slides, key=lambda s: s.axis):
            x = _GuardedGridLoops(Grid((slide,))).reduce(x, _keeping_nan(monoid, x.dtype))
        return x

    def add_up(self, x: Array) -> Array:
        """Slices fuse with the division that follows, where a `reduce_window` does not."""
        if self.grid.is_symbolic:
            return self.reduce(x, SUM)
        slides = sorted(self.grid.slides, key=lambda s: s.axis)
        # A single axis has so few taps that twice the tests still pay.
        if count_borders(slides) <= MOST_BORDERS * (2 if len(slides) == 1 else 1):
            return sum_of_padded_taps(slides, x)
        if max(count_borders(slides[:1]), count_borders(slides[1:])) <= MOST_BORDERS:
            return sum_in_bands(slides, x)
        return self.reduce(x, SUM)

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # A term costs so much more than a test that twice the tests still pay.
        if count_borders(self.grid.slides) > 2 * MOST_BORDERS:
            return super().collect(term, inputs, outputs)
        return sum_of_padded_terms(self.grid.slides, term, inputs, outputs)

    def peak_and_total(self, weighing: Weighing, inputs: Sequence[Array]) -> tuple[Array, Array]:
        is_copied = self.grid.is_padded and (len(inputs) > 1 or self._is_best_copied(inputs[0]))
        if is_copied:
            inputs = [
                in_own_loop(
                    lambda *a: self.padded(weighing.magnitude(*a), weighing.absent), *inputs
                )
            ]

        def taps(*inputs: Array) -> list[Array]:
            if is_copied:
                return self.slices(*inputs)
            return padded_taps(self.grid, inputs, weighing.absent, weighing.magnitude)

        def highest(*inputs: Array) -> Array:
            return functools.reduce(lambda a, b: lax.select(a > b, a, b), taps(*inputs))

        def total(peak: Array, *inputs: Array) -> Array:
            return functools.reduce(lax.add, (weighing.weight(tap, peak) for tap in taps(*inputs)))

        if not weighing.is_cheap:
            # XLA fuses no logarithm into a loop with two results.
            peak = in_own_loop(highest, *inputs)
            return peak, in_own_loop(total, peak, *inputs)
        peak, is_padded = highest(*inputs), self.grid.is_padded and not is_copied
        added, bits = in_one_loop(
            total(peak, *inputs), dtypes.float_bits(peak), is_padded=is_padded
        )
        return lax.bitcast_convert_type(bits, peak.dtype), added

    def _is_best_copied(self, x: Array) -> bool:
        # AVX2 has no masked load for 16-bit values.
        return count_borders(self.grid.slides) > (MOST_BORDERS if x.dtype.itemsize >= 4 else 0)

    def spread_evenly(self, grad: Array) -> Array:
        if self.grid.is_symbolic:
            return super().spread_evenly(grad)
        if any(s.stride > 1 for s in self.grid.slides):
            return TapLoops.spread_evenly(self, grad)
        # With no stride, the transpose of a window sum is a window sum.
        mirrored = CpuGridLoops(Grid(tuple(s.mirrored() for s in self.grid.slides)))
        return mirrored.add_up(grad) if len(self.grid.slides) > 1 else mirrored.reduce(grad, SUM)

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """Extrema and bits in one loop. XLA would round half floats after every step, so widen."""
        if not dtypes.is_float(x.dtype):
            return super().search(x, present, largest=largest, first=first)
        is_copied = present is not None or self._is_best_copied(x)
        if is_copied:
            y, bits = self._search_keys(dtypes.widened(x), present, largest)
        else:
            fill = extreme(x.dtype, largest=largest).identity
            taps = padded_taps(self.grid, [x], fill, dtypes.widened)
            y, bits = extremum_and_bits(taps, largest=largest)
            bits = self.only_present(bits, None)
        bits = winner_bits.as_saved(bits, y, self.size, first=first)
        y, bits = in_one_loop(y, bits, is_padded=self.grid.is_padded and not is_copied)
        return y.astype(x.dtype), bits

    def _search_keys(self, x: Array, present: Array | None, largest: bool) -> tuple[Array, Array]:
        """Where a copy is made anyway, it holds integers, which are cheaper to compare."""
        ranked = keys.to_keys(x, largest=largest)
        absent = dtypes.bound(ranked.dtype, upper=False)
        if present is not None:
            ranked = jnp.where(present, ranked, absent)
        taps = self.slices(lax.optimization_barrier(self.padded(ranked, absent)))
        best = functools.reduce(lax.max, taps)
        y = keys.from_keys(best, x.dtype, largest=largest)
        bits = winner_bits.winners(taps, best)
        is_empty = best == absent
        worst = extreme(x.dtype, largest=largest).identity
        return jnp.where(is_empty, worst, y), jnp.where(is_empty, 0, bits)

    def share(self, bits: Array, grad: Array) -> Array:
        if self.size > 4 or self.grid.overlaps:
            return super().share(bits, grad)
        # Unlike a division, a choice among a few constants fuses with the gather.
        count, part = winner_bits.count(bits), jnp.ones_like(bits, grad.dtype)
        for winners in range(2, self.size + 1):
            part = jnp.where(count == winners, 1 / winners, part)
        return grad * part

    def read_covers(self, y: Array, blocks: Blocks) -> list[Array]:
        if len(blocks.covers) == 1:
            return super().read_covers(y, blocks)
        return blocks.read_from_copy(y)


class ShardedCpuGridLoops(CpuGridLoops):
    """A pooled axis may be sharded. Padding it, or joining bands, would move more than a halo."""

    add_up = GridLoops.add_up
    read_covers = GridLoops.read_covers


class CpuLookupLoops(LookupLoops):
    isolate = staticmethod(in_own_loop)

    def find_winners(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """As one complex number: these gathers fuse well only into a loop with a single result."""
        if not dtypes.is_float(x.dtype) or present is not None:
            return super().find_winners(x, present, largest=largest, first=first)

        def both(x: Array) -> Array:
            taps = self.taps(x, extreme(x.dtype, largest=largest).identity)
            y, bits = extremum_and_bits([*map(dtypes.widened, taps)], largest=largest)
            return lax.complex(y, self.only_present(bits, None).astype(np.int32).astype(y.dtype))

        found = self.isolate(both, x)
        y, bits = found.real, found.imag.astype(np.int32).astype(np.uint32)
        return y.astype(x.dtype), winner_bits.as_saved(bits, y, self.size, first=first)

    def merge_covers(
        self,
        visit: Visit,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid,
        dtype: np.dtype,
    ) -> Array:
        # For speed: fused, the pass before would be redone for every cover.
        merge = functools.partial(super().merge_covers, visit, monoid=monoid, dtype=dtype)
        return in_own_loop(merge, inputs, outputs)


class CpuWholeLoops(_GuardedWholeLoops):
    isolate = staticmethod(in_own_loop)

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # A library kernel is slow at arithmetic with a broadcast operand.
        return self.reduce(out_of_library_kernel(term(*inputs, *outputs)), SUM)

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """NaNs are looked for in the loop that finds the winners, which saves reading `x` again."""
        wide = dtypes.widened(x)
        monoid = extreme(wide.dtype, largest=largest)
        wide = wide if present is None else jnp.where(present, wide, monoid.identity)
        y = self.reduce(wide, monoid._replace(keeps_nan=False))
        # 2 for a NaN, 1 for an element that equals the maximum, and 0 for the rest.
        ranks = jnp.where(jnp.isnan(wide), np.int8(2), (wide == y).astype(np.int8))
        ranks = ranks if present is None else jnp.where(present, ranks, 0)
        best = self.reduce(ranks, extreme(np.int8, largest=True))
        y, won = jnp.where(best == 2, np.nan, y), ranks == jnp.maximum(best, 1)
        return y.astype(x.dtype), self.as_saved(won, y, first=first)

    def count_winners(self, bits: Array) -> Array:
        if not is_surely_at_least(_EXACT_IN_FLOAT32 - self.whole.size, 0):
            return super().count_winners(bits)
        # Only a sum of floats has a library kernel.
        return self.reduce(bits.astype(np.float32), SUM).astype(np.uint32)


class _WholeLoopsOnOneCpu(CpuWholeLoops):
    """Across devices, two steps would exchange whole rows."""

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        outer, *inner = sorted(self.whole.slides, key=lambda slide: slide.axis)
        after = x.shape[max(self.whole.axes) + 1 :]
        if inner and after and is_surely_at_least(_FEWEST_LANES - 1 - math.prod(after), 0):
            # Too few channels to fill a vector, but a whole row does.
            x = lax.optimization_barrier(_GuardedWholeLoops(Whole((outer,))).reduce(x, monoid))
        return super().reduce(x, monoid)


class _CpuSegmentLoops(SegmentLoops):
    isolate = staticmethod(in_own_loop)


class _SegmentLoopsOnOneCpu(_CpuSegmentLoops):
    scatter_keeps_nan = may_branch = True


class _GridLoopsOnOneCpu(WinnerLoops, CpuGridLoops):
    def __init__(self, grid: Grid, pass_: Pass) -> None:
        super().__init__(grid)
        self.stencil, self.pass_ = grid, pass_


class _LookupLoopsOnOneCpu(WinnerLoops, CpuLookupLoops):
    find_winners = LookupLoops.find_winners

    def __init__(self, lookup: Lookup, pass_: Pass) -> None:
        super().__init__(lookup)
        self.stencil, self.pass_ = lookup, pass_


class _CpuBackend(Backend):
    def on(self, pass_: Pass) -> Loops:
        """Rows need flat arrays, and what is stored depends on the pass's place in its plan."""
        if self.flattens and isinstance(pass_.stencil, Grid):
            return _GridLoopsOnOneCpu(pass_.stencil, pass_)
        if self.flattens and isinstance(pass_.stencil, Lookup):
            return _LookupLoopsOnOneCpu(pass_.stencil, pass_)
        return super().on(pass_)


CPU = _CpuBackend(
    {
        Grid: CpuGridLoops,
        Lookup: CpuLookupLoops,
        Whole: _WholeLoopsOnOneCpu,
        Segmented: _SegmentLoopsOnOneCpu,
    },
    sums_at_once=lambda window: False,
    isolate=in_own_loop,
    store=in_a_branch,
    gathers_quickly=True,
    flattens=True,
    branches_on_data=True,
    after_sum=out_of_library_kernel,
    for_a_convolution=stored,
    power_short_cut=UnscaledPowers,
    flags=CpuFlagLoops,
)
EXPORTED_CPU = dataclasses.replace(
    CPU,
    loops={**CPU.loops, Whole: CpuWholeLoops, Segmented: _CpuSegmentLoops},
    flattens=False,
    branches_on_data=False,
    for_a_convolution=PORTABLE.for_a_convolution,
    power_short_cut=None,
)
SHARDED_CPU = dataclasses.replace(
    EXPORTED_CPU, gathers_quickly=False, loops={**EXPORTED_CPU.loops, Grid: ShardedCpuGridLoops}
)
# The portable loops, for derivatives that are traced before the platform is known.
SAFE_ON_CPU = dataclasses.replace(
    PORTABLE,
    loops={**PORTABLE.loops, Grid: _GuardedGridLoops, Whole: _GuardedWholeLoops},
    after_sum=out_of_library_kernel,
)
