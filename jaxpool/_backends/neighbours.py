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
from jaxpool._backends.flags import FlagLoops
from jaxpool._backends.interface import extreme
from jaxpool._windows.geometry import Slide, WholeAxis, ceil_div
from jaxpool._windows.plan import MOST_TAPS
from jaxpool._windows.window import Window


class Neighbours(FlagLoops):
    """An axis, cut into equal groups. The last may hang over its end."""

    def __init__(self, slide: WholeAxis) -> None:
        self.count = ceil_div(slide.length, MOST_TAPS)
        self.size = ceil_div(slide.length, self.count)
        groups = Slide(slide.axis, slide.length, self.count, self.size, self.size)
        super().__init__(Window((groups,)))

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """Each group's extremum and bits. No element is compared with a second copy of itself."""
        monoid = extreme(x.dtype, largest=largest)
        x = dtypes.rounded(x)
        if present is not None:
            x = jnp.where(present, x, monoid.identity)
        is_real = jnp.ones_like(x, bool) if present is None else jnp.broadcast_to(present, x.shape)
        bit = self.as_bits(self.split(is_real, False))

        def merge(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
            y = monoid.merge(a[0], b[0])
            kept = (jnp.where(winner_bits.wins(value, y), bits, 0) for value, bits in (a, b))
            return y, lax.bitwise_or(*kept)

        identities = (monoid.identity, np.zeros((), bit.dtype))
        split = self.split(x, monoid.identity)
        y, bits = lax.reduce((split, bit), identities, merge, self.tap_axes)
        return y, winner_bits.as_saved(bits, y, self.size, first=first)
