"""The loops for a segment pool, in the terms that the rules use for any window."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.barriers import SearchingStoredInput
from jaxpool._backends.bits import wins
from jaxpool._backends.interface import SUM, Monoid, Term, Weighing, extreme
from jaxpool._backends.segments import Segments
from jaxpool._windows.stencils import Segmented


class SegmentLoops(SearchingStoredInput):
    """See `GroupLoops`. What is in no segment may hold NaN, and reaches no result or gradient."""

    # Whether a scatter that takes the maximum of floats can be trusted with a NaN.
    scatter_keeps_nan = False
    # Whether a branch on the ids is cheap.
    may_branch = False

    def __init__(self, stencil: Segmented) -> None:
        self.segments = Segments(stencil.ids, stencil.slide.axis, stencil.slide.count)

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        is_float = dtypes.is_float(x.dtype)
        if monoid.merge is lax.add:
            if is_float:
                return self.segments.sum(x, may_branch=self.may_branch)
            return self.segments.sum_of_integers(x)
        if is_float and monoid.keeps_nan and not self.scatter_keeps_nan:
            return self.segments.extremum_with_nan(x, largest=monoid.merge is lax.max)
        return self.segments.extremum(x, largest=monoid.merge is lax.max)

    def add_up(self, x: Array) -> Array:
        return self.reduce(x, SUM)

    def spread_evenly(self, grad: Array) -> Array:
        return self._kept(self.segments.gather(grad))

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        monoid = extreme(x.dtype, largest=largest)
        y = self.reduce(x if present is None else jnp.where(present, x, monoid.identity), monoid)
        won = wins(x, self.segments.gather(y))
        return y, self.as_saved(won if present is None else won & present, y, first=first)

    def as_saved(self, won: Array, y: Array, *, first: bool) -> Array:
        if not first:
            return (won & self.segments.is_kept).astype(np.int8)
        # The first winner has the highest rank; among NaNs, the last.
        place, lowest = self.segments.positions(), dtypes.bound(np.int32, upper=False)
        rank = jnp.where(self.segments.gather(jnp.isnan(y).astype(np.int32)) != 0, place, -place)
        rank = self.segments.extremum(jnp.where(won, rank, lowest), largest=True)
        return jnp.where(rank > lowest, jnp.abs(rank), -1)

    def _at_winners(self, bits: Array, x: Array) -> Array:
        if bits.dtype == np.int8:
            won = bits != 0
        else:
            won = self.segments.is_kept & (self.segments.gather(bits) == self.segments.positions())
        return jnp.where(won, x, np.zeros((), x.dtype))

    def count_winners(self, bits: Array) -> Array:
        return self.segments.sum_of_integers(bits.astype(np.int32)).astype(np.uint32)

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        return self.reduce(self._at_winners(bits, x), SUM)

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        if split:
            grad = dtypes.widened(grad)
            grad /= jnp.maximum(self.count_winners(bits), 1).astype(grad.dtype)
        return self._at_winners(bits, self.segments.gather(grad.astype(dtype)))

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self.reduce(self._terms(term, inputs, outputs), SUM)

    def peak_and_total(
        self, weighing: Weighing, inputs: Sequence[Array]
    ) -> tuple[Array, Array] | None:
        return None

    def spread(
        self,
        term: Term,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid = SUM,
        dtype: np.dtype | None = None,
    ) -> Array:
        terms = self._terms(term, inputs, outputs)
        return self._kept(terms.astype(outputs[0].dtype if dtype is None else dtype))

    def _terms(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # A NaN in a term that is dropped would still reach a second derivative.
        axis, ids = self.segments.axis, self.segments.ids
        inputs = [self._kept(x) if x.shape[axis] == ids.shape[axis] else x for x in inputs]
        return term(*inputs, *map(self.segments.gather, outputs))

    def _kept(self, x: Array) -> Array:
        return jnp.where(self.segments.is_kept, x, np.zeros((), x.dtype))
