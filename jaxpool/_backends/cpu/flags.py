"""Packing flags into bytes on a CPU."""

import numpy as np
from jax import Array

from jaxpool._backends import bits
from jaxpool._backends.cpu.fusion import in_own_loop
from jaxpool._backends.flags import Elementwise, FlagLoops
from jaxpool._windows.slicing import cut


class CpuFlagLoops(FlagLoops):
    def apply_and_flag(self, fn: Elementwise, test: Elementwise, x: Array) -> list[Array]:
        return in_own_loop(lambda x: [fn(x), self.pack(test, self.split(x))], x)

    def pack(self, test: Elementwise, split: Array) -> Array:
        # A reduction is vectorised only over one axis that is not the last. Slices always are.
        if len(self.tap_axes) == 1 and self.tap_axes[0] != split.ndim - 1:
            return super().pack(test, split)
        taps = (
            cut(split, {a: range(i, i + 1) for a, i in zip(self.tap_axes, place, strict=True)})
            for place in np.ndindex(*(split.shape[axis] for axis in self.tap_axes))
        )
        return bits.pack(map(test, taps)).astype(np.uint8).squeeze(self.tap_axes)
