"""A global max pool's search for winners that reads its input once, for one GPU.

Searching by equality reads the input twice, so it must be stored first, and an activation before
the pool cannot fuse with it. Here one reduction gives the extremum and the winners of each *group*
of a few neighbours. Only those are stored and searched.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends import bits as winner_bits
from jaxpool._backends.interface import extreme
from jaxpool._windows.geometry import WholeAxis, ceil_div
from jaxpool._windows.plan import MOST_TAPS
from jaxpool._windows.slicing import along, cut, pad


class Groups:
    """An axis, cut into equal groups. The last may hang over its end."""

    def __init__(self, slide: WholeAxis) -> None:
        self.axis, self.length = slide.axis, slide.length
        self.count = ceil_div(slide.length, MOST_TAPS)
        self.size = ceil_div(slide.length, self.count)

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """Each group's extremum and bits. No element is compared with a second copy of itself."""
        monoid = extreme(x.dtype, largest=largest)
        x = dtypes.rounded(x)
        if present is not None:
            x = jnp.where(present, x, monoid.identity)
        is_real = jnp.ones_like(x, bool) if present is None else jnp.broadcast_to(present, x.shape)
        bit = jnp.where(self._split(is_real, False), self._bit(x.ndim), 0)

        def merge(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
            y = monoid.merge(a[0], b[0])
            kept = (jnp.where(winner_bits.wins(value, y), bits, 0) for value, bits in (a, b))
            return y, lax.bitwise_or(*kept)

        identities = (monoid.identity, np.zeros((), bit.dtype))
        y, bits = lax.reduce(
            (self._split(x, monoid.identity), bit), identities, merge, (self.axis + 1,)
        )
        return y, winner_bits.as_saved(bits, y, self.size, first=first)

    def flags(self, bits: Array) -> Array:
        """For each element, whether its bit is set."""
        is_set = lax.expand_dims(bits, (self.axis + 1,)) & self._bit(bits.ndim) != 0
        return cut(lax.collapse(is_set, self.axis, self.axis + 2), {self.axis: range(self.length)})

    def _bit(self, ndim: int) -> Array:
        return along(
            self.axis + 1, ndim + 1, 1 << lax.iota(winner_bits.bits_dtype(self.size), self.size)
        )

    def _split(self, x: Array, fill: object) -> Array:
        x = pad(x, {self.axis: (0, self.count * self.size - self.length)}, fill)
        return x.reshape(*x.shape[: self.axis], self.count, self.size, *x.shape[self.axis + 1 :])
