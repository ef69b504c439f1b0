"""A flag per element, kept as the bits of an integer per window."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.bits import bits_dtype
from jaxpool._windows.slicing import cut, pad
from jaxpool._windows.window import Window

Elementwise = Callable[[Array], Array]


class FlagLoops:
    """For windows of a few taps that tile the array. The last may hang over its end."""

    def __init__(self, window: Window) -> None:
        self._slides = sorted(window.slides, key=lambda slide: slide.axis)
        # Where the taps lie, once each pooled axis is split into its windows and their taps.
        self.tap_axes = [slide.axis + i + 1 for i, slide in enumerate(self._slides)]

    def apply_and_flag(self, fn: Elementwise, test: Elementwise, x: Array) -> list[Array]:
        """`fn(x)`, and the bits of `test(x)`."""
        # For memory: XLA would otherwise find the bits in the backward pass, and keep `x` for that.
        # `fn` stays outside, so that it can fuse into its reader, such as an average.
        x, bits = lax.optimization_barrier((x, self.pack(test, self.split(x))))
        return [fn(x), bits]

    def split(self, x: Array, fill: Any = 0) -> Array:
        """`x`, with each pooled axis as two: its windows, and their taps. `fill` pads it."""
        x = pad(x, {s.axis: (0, s.count * s.size - s.length) for s in self._slides}, fill)
        shape, spec = list(x.shape), list(jax.typeof(x).sharding.spec)
        for slide, tap_axis in zip(self._slides, self.tap_axes, strict=True):
            shape[tap_axis - 1 : tap_axis] = slide.count, slide.size
            spec.insert(tap_axis, None)
        return _reshaped(x, shape, spec)

    def pack(self, test: Elementwise, split: Array) -> Array:
        """Bit `j` of a window is set if its tap `j` passes `test`."""
        bits = self.as_bits(test(split))
        return lax.reduce(bits, np.zeros((), bits.dtype), lax.bitwise_or, self.tap_axes)

    def as_bits(self, flags: Array) -> Array:
        """For flags that have been split: each tap's own bit where its flag is set, else 0."""
        bit = self._bit_of_each_tap(flags.ndim)
        return jnp.where(flags, bit, np.zeros((), bit.dtype))

    def unpack(self, bits: Array) -> Array:
        """The flag of each element."""
        sizes = {slide.axis: slide.size for slide in self._slides}
        shape = [n * sizes.get(axis, 1) for axis, n in enumerate(bits.shape)]
        spec, bits = jax.typeof(bits).sharding.spec, jnp.expand_dims(bits, self.tap_axes)
        flags = _reshaped(bits & self._bit_of_each_tap(bits.ndim) != 0, shape, spec)
        return cut(flags, {slide.axis: range(slide.length) for slide in self._slides})

    def _bit_of_each_tap(self, ndim: int) -> Array:
        sizes = dict(zip(self.tap_axes, (slide.size for slide in self._slides), strict=True))
        shape = [sizes.get(axis, 1) for axis in range(ndim)]
        taps = math.prod(shape)
        return (1 << lax.iota(bits_dtype(taps), taps)).reshape(shape)


def _reshaped(x: Array, shape: Sequence[int], spec: Sequence[Any]) -> Array:
    """On an explicit mesh, JAX cannot always tell how the result of a reshape lies."""
    placed = jax.typeof(x).sharding.update(spec=jax.P(*spec))
    return lax.reshape(x, shape, out_sharding=placed if any(spec) else None)
