"""The back end of `as_plain_jax`: operations that any tool which reads a traced program knows."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.cpu.fusion import out_of_library_kernel
from jaxpool._backends.interface import Backend, Monoid, Term, extreme
from jaxpool._backends.lookup import LookupLoops
from jaxpool._backends.portable import GridLoops
from jaxpool._backends.taps import TapLoops
from jaxpool._backends.whole import WholeLoops
from jaxpool._windows.stencils import Grid, Lookup, Whole


class _Taps(TapLoops):
    """Loops that look for winners only to give indices, and so find only each window's first.

    What the interface calls *bits* is here that tap's number, from 1, or 0 for an empty window.
    """

    axes: list[int]

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """Compare each tap with the best so far.

        Testing taps for equality with the maximum is safe only behind a barrier, and a barrier is
        not an ordinary operation.
        """
        worst, beats = extreme(x.dtype, largest=largest).identity, lax.gt if largest else lax.lt
        flags = jnp.ones_like(x, np.int32) if present is None else present.astype(np.int32)
        taps = self.taps(x, worst)
        y, winner = jnp.full_like(taps[0], worst), jnp.zeros_like(taps[0], np.int32)
        for number, (tap, flag) in enumerate(zip(taps, self.taps(flags, 0), strict=True), 1):
            wins = (flag != 0) & (beats(tap, y) | (tap != tap) | (winner == 0))
            y, winner = jnp.where(wins, tap, y), jnp.where(wins, number, winner)
        return y, winner

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        total = jnp.zeros_like(bits, x.dtype)
        for number, tap in enumerate(self.taps(x, 0), 1):
            total = jnp.where(bits == number, tap, total)
        return total

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        lengths = inputs[0].shape
        flags = jnp.ones([n if a in self.axes else 1 for a, n in enumerate(lengths)], np.int32)
        taps = zip(self.taps(flags, 0), *(self.taps(x, 0) for x in inputs), strict=True)
        terms = (jnp.where(flag != 0, term(*values, *outputs), 0.0) for flag, *values in taps)
        return functools.reduce(lax.add, terms)


class _GridLoops(_Taps, GridLoops):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.axes = [slide.axis for slide in grid.slides]

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        # Slices, which every converter knows, unless a length is symbolic.
        return (GridLoops if self.grid.is_symbolic else TapLoops).reduce(self, x, monoid)


class _LookupLoops(_Taps, LookupLoops):
    def __init__(self, lookup: Lookup) -> None:
        super().__init__(lookup)
        self.axes = [lookup.axis]

    def gather(self, x: Array, places: np.ndarray) -> Array:
        return x[(slice(None),) * self.axis + (places,)]


class _WholeLoops(WholeLoops):
    def reduce(self, x: Array, monoid: Monoid) -> Array:
        y = super().reduce(x, monoid)
        return out_of_library_kernel(y) if monoid.merge is lax.add else y


ORDINARY = Backend(
    {Grid: _GridLoops, Lookup: _LookupLoops, Whole: _WholeLoops},
    sums_at_once=lambda window: False,
    # The program may be compiled for a CPU.
    after_sum=out_of_library_kernel,
)
