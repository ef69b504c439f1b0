"""The loops for unevenly spaced windows, whose taps are listed in a table."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.interface import Monoid
from jaxpool._backends.taps import Cover, TapLoops, Visit
from jaxpool._windows.slicing import along
from jaxpool._windows.stencils import Lookup

_MOST_COVERS = 4


def covers_of(lookup: Lookup) -> np.ndarray:
    """Row `i`: for each input, where it appears in the flat table for the `i`th time, or -1."""
    flat = lookup.positions.ravel()
    slots = np.argsort(flat, kind="stable")[np.count_nonzero(flat < 0) :]
    places = flat[slots]
    covers = np.full((np.bincount(places).max(), lookup.length), -1)
    covers[np.arange(len(slots)) - np.searchsorted(places, places), places] = slots
    return covers


class LookupLoops(TapLoops):
    def __init__(self, lookup: Lookup) -> None:
        self.axis, self.length, self.size = lookup.axis, lookup.length, lookup.size
        self.lookup, self.positions = lookup, lookup.positions

    def taps(self, x: Array, fill: Any) -> list[Array]:
        return [self._take(x, places, fill) for places in self.positions.T]

    def real_bits(self, ndim: int) -> Array | None:
        if self.positions.min() >= 0:
            return None
        bits = ((self.positions >= 0) << np.arange(self.size)).sum(1)
        return along(self.axis, ndim, jnp.asarray(bits, np.uint32))

    def merge_covers(
        self,
        visit: Visit,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid,
        dtype: np.dtype,
    ) -> Array:
        def read(slots: np.ndarray, inputs: Sequence[Array]) -> Array:
            # An element with no such cover has no bit, so it does not matter what it reads.
            windows, taps = np.divmod(np.maximum(slots, 0), self.size)
            bit = along(self.axis, outputs[0].ndim, ((slots >= 0) << taps).astype(np.uint32))
            return visit(
                Cover(bit, lambda: True, inputs, [self._take(y, windows) for y in outputs])
            )

        covers = covers_of(self.lookup)
        if len(covers) <= _MOST_COVERS:
            total = functools.reduce(monoid.merge, (read(slots, inputs) for slots in covers))
            return total.astype(dtype)
        # Enlarging many times over: one gather for all the covers keeps the program short.
        inputs = [
            x if x.shape[self.axis] == 1 else jnp.repeat(x, len(covers), self.axis) for x in inputs
        ]
        value = read(covers.T.ravel(), inputs)
        shape = (*value.shape[: self.axis], self.length, len(covers), *value.shape[self.axis + 1 :])
        identity = np.array(monoid.identity, value.dtype)
        total = lax.reduce(value.reshape(shape), identity, monoid.merge, (self.axis + 1,))
        return total.astype(dtype)

    def _take(self, x: Array, places: np.ndarray, fill: Any = 0) -> Array:
        """`x` at `places`, and `fill` where they are -1."""
        taken = self.gather(x, np.maximum(places, 0).astype(np.int32))
        if places.min() >= 0:
            return taken
        return jnp.where(along(self.axis, x.ndim, places >= 0), taken, np.array(fill, x.dtype))

    def gather(self, x: Array, places: np.ndarray) -> Array:
        # With the earlier axes as batch axes, XLA needs no transposes around the gather.
        before, after = tuple(range(self.axis)), tuple(range(self.axis + 1, x.ndim))
        numbers = lax.GatherDimensionNumbers(after, (self.axis,), (self.axis,), before, before)
        indices = jnp.broadcast_to(places[:, None], (*x.shape[: self.axis], len(places), 1))
        sizes = (*(int(n != 0) for n in x.shape[: self.axis + 1]), *x.shape[self.axis + 1 :])
        return lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")
