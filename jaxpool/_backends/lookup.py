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


class LookupLoops(TapLoops):
    def __init__(self, lookup: Lookup) -> None:
        self.lookup, self.axis, self.size = lookup, lookup.axis, lookup.size

    def taps(self, x: Array, fill: Any) -> list[Array]:
        return [self._take(x, places, fill) for places in self.lookup.positions.T]

    def real_bits(self, ndim: int) -> Array | None:
        if self.lookup.positions.min() >= 0:
            return None
        return along(self.axis, ndim, jnp.asarray(self.lookup.real_bits(), np.uint32))

    def merge_covers(
        self,
        visit: Visit,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid,
        dtype: np.dtype,
    ) -> Array:
        def read(windows: np.ndarray, bits: np.ndarray, inputs: Sequence[Array]) -> Array:
            bit = along(self.axis, outputs[0].ndim, bits.astype(np.uint32))
            return visit(
                Cover(bit, lambda: True, inputs, [self._take(y, windows) for y in outputs])
            )

        windows, bits = self.lookup.covers()
        count, length = windows.shape
        if count <= _MOST_COVERS:
            values = (read(*cover, inputs) for cover in zip(windows, bits, strict=True))
            return functools.reduce(monoid.merge, values).astype(dtype)
        # Enlarging many times over: one gather for all the covers keeps the program short.
        inputs = [x if x.shape[self.axis] == 1 else jnp.repeat(x, count, self.axis) for x in inputs]
        value = read(windows.T.ravel(), bits.T.ravel(), inputs)
        shape = (*value.shape[: self.axis], length, count, *value.shape[self.axis + 1 :])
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
