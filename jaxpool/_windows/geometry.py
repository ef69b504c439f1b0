"""Where the windows lie along one axis."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments.mode import replaceable


def ceil_div(a: Any, b: int) -> Any:
    # jax2onnx 0.17 rounds a negative quotient of symbolic lengths towards 0.
    return (a + b - 1) // b if jax.export.is_symbolic_dim(a) else -(-a // b)


def is_surely_at_least(length: Any, least: int) -> bool:
    """Whether `length`, which may be symbolic, is known to be at least `least`."""
    try:
        return length >= least
    except jax.errors.InconclusiveDimensionOperation:
        return False


@replaceable
def is_long_enough(length: Any, least: int) -> bool:
    """As `is_surely_at_least`, where a shorter length would make a pool's arguments invalid."""
    return is_surely_at_least(length, least)


@dataclasses.dataclass(frozen=True)
class Slide:
    """Evenly spaced windows: tap `j` of window `w` is at `w * stride + j * dilation - low`.

    `low` and `high` are the requested padding. Under `ceil_mode` the last window may hang over
    `high`; in the parts of a long window, `low` may be negative. Under `jax.export`, `length`
    may be symbolic, and then `count`, `low` and `high` too.
    """

    axis: int
    length: int
    count: int
    size: int
    stride: int
    dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def is_symbolic(self) -> bool:
        return not isinstance(self.length, int)

    @property
    def is_global(self) -> bool:
        """Whether there is one window, and it is exactly the axis."""
        return (self.count, self.size, self.dilation, self.low, self.high) == (
            1,
            self.length,
            1,
            0,
            0,
        )

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input; negative if it stops short."""
        return (self.count - 1) * self.stride + self.span - self.low - self.length

    @property
    def is_padded(self) -> bool:
        return not (is_surely_at_least(-self.low, 0) and is_surely_at_least(-self.overhang, 0))

    @property
    def pads(self) -> tuple[int, int]:
        """What to add at each end, so that every tap of every window is there."""
        if self.is_symbolic:
            fitting = (self.low + self.length + self.high - self.span) // self.stride + 1
            # The requested padding is mostly a plain number, where the overhang is not.
            if jax.core.max_dim(fitting, 1) == self.count:
                return self.low, self.high
        return jax.core.max_dim(self.low, 0), jax.core.max_dim(self.overhang, 0)

    def offset(self, tap: int) -> int:
        return tap * self.dilation - self.low

    def windows_with(self, tap: int) -> range:
        """The windows in which `tap` is a real element."""
        offset = self.offset(tap)
        stop = min(self.count, ceil_div(self.length - offset, self.stride))
        return range(max(0, ceil_div(-offset, self.stride)), stop)

    def elements(self, tap: int, windows: range) -> range:
        """Where `tap` is in each of `windows`."""
        at = self.offset(tap)
        return range(at + windows.start * self.stride, at + windows.stop * self.stride, self.stride)

    def has_empty_window(self) -> bool:
        """Whether a window holds only padding; for a symbolic length, whether one might."""
        if self.is_symbolic:
            is_wide = any(
                isinstance(pad, int) and pad >= self.span for pad in (self.low, self.high)
            )
            return is_wide or (self.is_padded and not is_long_enough(self.length, self.dilation))
        if self.span <= self.low or (self.count - 1) * self.stride >= self.low + self.length:
            return True
        if self.dilation <= self.length:
            return False
        # A window that starts in the padding can step right over the input. Its phase repeats,
        # and only `length` phases land, so one window more than that settles it.
        starts = range(-self.low, 0, self.stride)[: min(self.count, self.length + 1)]
        return any(start % self.dilation >= self.length for start in starts)

    def tap_counts(self, *, with_padding: bool) -> Array | int:
        """How many taps of each window are real, or real or in the requested padding."""
        if with_padding:
            slide = dataclasses.replace(self, length=self.low + self.length + self.high, low=0)
        else:
            slide = self.trimmed()
        if not slide.is_padded:
            return slide.size
        first, stop = slide.real_taps()
        return stop - first

    def real_taps(self) -> tuple[Array, Array]:
        """For each window, the range of its taps that are real elements."""
        starts = jnp.arange(self.count) * self.stride - self.low
        first, stop = (ceil_div(edge - starts, self.dilation) for edge in (0, self.length))
        return jnp.clip(first, 0, self.size), jnp.clip(stop, 0, self.size)

    def taps(self, first: int, stop: int) -> "Slide":
        """The same windows, cut down to some of their taps."""
        return dataclasses.replace(self, size=stop - first, low=-self.offset(first))

    def trimmed(self) -> "Slide":
        """Without the taps that are padding in every window, and with no needless stride."""
        if self.is_symbolic:
            return self
        first = max(0, ceil_div(self.low - (self.count - 1) * self.stride, self.dilation))
        slide = self.taps(first, min(self.size, ceil_div(self.length + self.low, self.dilation)))
        return dataclasses.replace(
            slide,
            stride=self.stride if self.count > 1 else self.length,
            dilation=self.dilation if slide.size > 1 else 1,
        )

    def mirrored(self) -> "Slide":
        """For a stride of 1: windows over the outputs, each of which holds one element's covers."""
        low = self.span - 1 - self.low
        return Slide(self.axis, self.count, self.length, self.size, 1, self.dilation, low)

    def factor(self, size: int, repeats: int) -> tuple["Slide", "Slide"]:
        """The first `size * repeats` taps, as short windows and then windows over those."""
        step = size * self.dilation
        stride = self.stride if self.count > 1 else step
        unit = math.gcd(stride, step)
        count = ((self.count - 1) * stride + (repeats - 1) * step) // unit + 1
        inner = dataclasses.replace(self, count=count, size=size, stride=unit)
        return inner, Slide(self.axis, count, self.count, repeats, stride // unit, step // unit)


@dataclasses.dataclass(frozen=True)
class Bins:
    """Adaptive windows: `count` equal parts of the axis, each widened to whole elements."""

    axis: int
    length: int
    count: int

    is_symbolic = False
    is_global = False

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        scaled = np.arange(self.count + 1) * self.length
        return scaled[:-1] // self.count, ceil_div(scaled[1:], self.count)

    @property
    def size(self) -> int:
        starts, stops = self.edges()
        return int((stops - starts).max())

    def positions(self) -> np.ndarray:
        """A row of taps per window; -1 fills up the shorter ones."""
        starts, stops = self.edges()
        positions = starts[:, None] + np.arange(self.size)
        return np.where(positions < stops[:, None], positions, -1)

    def tap_counts(self, *, with_padding: bool) -> Array:
        starts, stops = self.edges()
        return jnp.asarray(stops - starts)


@dataclasses.dataclass(frozen=True)
class WholeAxis:
    """The one window of a global pool. Its length may be symbolic, and its axis sharded."""

    axis: int
    length: int

    count = 1
    is_global = True

    @property
    def is_symbolic(self) -> bool:
        return not isinstance(self.length, int)

    @property
    def size(self) -> int:
        return self.length

    def tap_counts(self, *, with_padding: bool) -> int:
        return self.length


@dataclasses.dataclass(frozen=True)
class SegmentAxis:
    """`count` segments, whose elements are named at run time. Both numbers may be symbolic."""

    axis: int
    length: int
    count: int

    is_global = False

    @property
    def is_symbolic(self) -> bool:
        return not isinstance(self.length, int)

    @property
    def size(self) -> int:
        """The most that a segment can hold, but never 0."""
        return jax.core.max_dim(self.length, 1)
