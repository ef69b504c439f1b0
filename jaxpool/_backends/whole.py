"""The loops for a global pool: plain reductions and broadcasts.

So, as for `x.mean`, a pooled axis may be sharded, and its length symbolic.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.barriers import SearchingStoredInput
from jaxpool._backends.bits import wins
from jaxpool._backends.interface import SUM, Monoid, Term, Weighing, extreme
from jaxpool._windows.slicing import along
from jaxpool._windows.stencils import Whole


class WholeLoops(SearchingStoredInput):
    """See `Loops`."""

    def __init__(self, whole: Whole) -> None:
        self.whole = whole

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        axes = sorted(self.whole.axes)
        y = lax.reduce(x, np.array(monoid.identity, x.dtype), monoid.merge, axes)
        y = lax.expand_dims(y, axes)
        if monoid.merge is lax.add or not (monoid.keeps_nan and dtypes.is_float(x.dtype)):
            return y
        # For correctness: a maximum drops NaN when it crosses devices (JAX 0.10.2 and 0.12.1), and
        # in some of a CPU's library kernels (0.10.2). A sum of magnitudes is NaN only if an
        # element is.
        return jnp.where(jnp.isnan(self.reduce(jnp.abs(dtypes.widened(x)), SUM)), np.nan, y)

    def add_up(self, x: Array) -> Array:
        return self.reduce(x, SUM)

    def spread_evenly(self, grad: Array) -> Array:
        lengths = {slide.axis: slide.length for slide in self.whole.slides}
        return jnp.broadcast_to(grad, [lengths.get(axis, n) for axis, n in enumerate(grad.shape)])

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        monoid = extreme(x.dtype, largest=largest)
        y = self.reduce(x if present is None else jnp.where(present, x, monoid.identity), monoid)
        won = wins(x, y) if present is None else wins(x, y) & present
        return y, self.as_saved(won, y, first=first)

    def as_saved(self, won: Array, y: Array, *, first: bool) -> Array:
        return (self._only_first(won, jnp.isnan(y)) if first else won).astype(np.int8)

    def _only_first(self, won: Array, is_nan: Array) -> Array:
        slides = self.whole.slides
        if isinstance(self.whole.size, int) and self.whole.size < 2**31:
            groups = [slides]
        else:
            # Too many places for one int32: find the first row, and then the first in that row.
            groups = [(slide,) for slide in slides]
        for group in groups:
            place = jnp.zeros((), np.int32)
            for slide in group:
                steps = along(slide.axis, won.ndim, lax.iota(np.int32, slide.length))
                place = place * jnp.asarray(slide.length, np.int32) + steps
            rank = jnp.where(is_nan, place, -place)
            latest = extreme(np.int32, largest=True)
            won &= rank == self.reduce(jnp.where(won, rank, latest.identity), latest)
        return won

    def count_winners(self, bits: Array) -> Array:
        return self.reduce(bits.astype(np.uint32), SUM)

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        return self.reduce(jnp.where(bits != 0, x, 0), SUM)

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        if split:
            grad = dtypes.widened(grad)
            grad /= jnp.maximum(self.count_winners(bits), 1).astype(grad.dtype)
        return jnp.where(bits != 0, grad.astype(dtype), np.zeros((), dtype))

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self.reduce(term(*inputs, *outputs), SUM)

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
        return self.spread_evenly(
            term(*inputs, *outputs).astype(outputs[0].dtype if dtype is None else dtype)
        )
