"""The back end of `as_plain_jax`: operations that any tool which reads a traced program knows."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import replaceable
from jaxpool._backends.interface import Backend, Monoid, Term
from jaxpool._backends.lookup import LookupLoops
from jaxpool._backends.portable import GridLoops
from jaxpool._backends.segment_loops import SegmentLoops
from jaxpool._backends.taps import TapLoops
from jaxpool._backends.whole import WholeLoops
from jaxpool._windows.stencils import Grid, Lookup, Segmented, Whole


@replaceable
def through_a_select(total: Array) -> Array:
    """`total`, as `cpu.fusion.out_of_library_kernel` gives it: the program may be for a CPU.

    This needs no barrier, since XLA does not see that every flag is true. It is linear, and its
    transpose is a select too.
    """
    flags = (lax.iota(np.uint32, total.size) | 1).reshape(total.shape) != 0
    return jnp.where(flags, total, np.zeros((), total.dtype))


class _Taps(TapLoops):
    """Loops that tell a real tap from padding by a flag, and not by a bit."""

    axes: list[int]

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        lengths = inputs[0].shape
        flags = jnp.ones([n if a in self.axes else 1 for a, n in enumerate(lengths)], np.int32)
        taps = zip(self.taps(flags, 0), *(self.taps(x, 0) for x in inputs), strict=True)
        terms = (jnp.where(flag != 0, term(*values, *outputs), 0.0) for flag, *values in taps)
        return functools.reduce(lax.add, terms)


class OrdinaryGridLoops(_Taps, GridLoops):
    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.axes = [slide.axis for slide in grid.slides]

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        # Slices, which every tool knows, unless a length is symbolic.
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
        return through_a_select(y) if monoid.merge is lax.add else y


ORDINARY = Backend(
    {Grid: OrdinaryGridLoops, Lookup: _LookupLoops, Whole: _WholeLoops, Segmented: SegmentLoops},
    sums_at_once=lambda window: False,
    after_sum=through_a_select,
)
