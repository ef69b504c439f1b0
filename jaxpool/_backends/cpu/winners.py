"""The loops of a max pool on one CPU: which passes read `Rows`, and what is stored between them."""

import functools
import math

import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends import bits as winner_bits
from jaxpool._backends.cpu.comparing import extremum_and_bits
from jaxpool._backends.cpu.results import in_one_rolled_loop, stored, stored_flat
from jaxpool._backends.cpu.rows import RowCover, Rows
from jaxpool._backends.taps import TapLoops
from jaxpool._windows.plan import MOST_TAPS, Pass
from jaxpool._windows.stencils import Grid, Lookup

# Shorter rows do not repay an index each, where slices can read them.
_SHORTEST_ROW = 3
# LLVM vectorises a shorter loop only with masked loads.
_SHORTEST_UNMASKED_ROW = 16
# LLVM may unroll a shorter loop entirely.
_SHORTEST_ROLLED_ROW = 32
# In a loop over shorter rows, the covers' indices cost more than a padded copy.
_SHORTEST_ROW_OF_COVERS = 64
# The windows along each axis are listed in a constant of the program.
_LONGEST_AXIS = 2**16


class WinnerLoops(TapLoops):
    """Mixed in before a pass's other loops, to which it leaves what they do best."""

    stencil: Grid | Lookup
    pass_: Pass

    @functools.cached_property
    def _rows(self) -> Rows:
        return Rows(self.stencil)

    def _suits(self, x: Array, *others: Array) -> bool:
        """Whether these arrays are best read as rows."""
        grid = self.stencil if isinstance(self.stencil, Grid) else None
        if not 0 < x.size < 2**31 or (grid and max(s.length for s in grid.slides) > _LONGEST_AXIS):
            return False
        row = self._rows.row_shape(x)
        is_broadcast = any(self._rows.row_shape(other) != row for other in others)
        return not is_broadcast and (grid is None or math.prod(row) >= _SHORTEST_ROW)

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        if present is not None or not self._searches_rows(x):
            return super().search(x, present, largest=largest, first=first)
        rows = self._rows
        y, bits = extremum_and_bits(rows.taps(dtypes.widened(x)), largest=largest)
        real = rows.real_bits()
        bits = winner_bits.as_saved(
            bits if real is None else bits & real, y, self.size, first=first
        )
        y, bits = in_one_rolled_loop(y, bits)
        return rows.unmerge(y, x).astype(x.dtype), rows.unmerge(bits, x)

    def _searches_rows(self, x: Array) -> bool:
        if not (dtypes.is_float(x.dtype) and self._suits(x)) or self._rows.has_empty_window:
            return False
        if self.size > MOST_TAPS:
            # With so long a body, LLVM would keep the reduction of `in_one_rolled_loop`.
            return False
        # With no border, and no axes to merge, slices are the same loop without the indices.
        has_borders = isinstance(self.stencil, Lookup) or self.stencil.is_padded
        return has_borders or len(self._rows.row_shape(x)) > 1

    def count_winners(self, bits: Array) -> Array:
        if self.pass_.is_into_output:
            return super().count_winners(bits)
        return stored_flat(lax.population_count(bits).astype(np.uint8)).astype(np.uint32)

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        if not self._suits(x, bits):
            return super().collect_from_winners(bits, x)
        rows = self._rows
        total = winner_bits.sum_of_winners(rows.merge(bits), rows.taps(x))
        return rows.unmerge(total if self.pass_.is_into_output else stored(total), x)

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        # An adaptive pool that enlarges its input can have any number of covers.
        if not self._suits(grad, bits) or len(covers := self._rows.covers()) > MOST_TAPS:
            return super().spread_to_winners(bits, grad, dtype, split=split)
        rows, is_last = self._rows, self.pass_.source == 0
        length = math.prod(rows.row_shape(grad))
        if length < _SHORTEST_UNMASKED_ROW and length.bit_count() > 1:
            # AVX2 has no masked load for 8- or 16-bit integers.
            bits = stored_flat(bits.astype(np.uint32))
        grad = dtypes.widened(grad)
        if isinstance(self.stencil, Grid) and (
            len(covers) == 1 or (is_last and length < _SHORTEST_ROW_OF_COVERS)
        ):
            total = rows.merge(super().spread_to_winners(bits, grad, grad.dtype, split=split))
        else:
            total = self._gather_shares(covers, bits, grad, split=split)
        if not is_last:
            total = stored(total)
        elif _SHORTEST_ROW <= length < _SHORTEST_ROLLED_ROW:
            (total,) = in_one_rolled_loop(total)
        return rows.unmerge(total, grad).astype(dtype)

    def _gather_shares(
        self, covers: list[RowCover], bits: Array, grad: Array, *, split: bool
    ) -> Array:
        rows, share = self._rows, grad
        if split:
            share = stored_flat(winner_bits.share(bits, share))
        elif self.pass_.is_into_output:
            share = stored(rows.merge(share))
        terms = (
            winner_bits.if_won(bit, rows.take(bits, windows), rows.take(share, windows))
            for windows, bit in covers
        )
        return functools.reduce(lax.add, terms)
