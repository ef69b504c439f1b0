"""Finding the integer of a given rank in each window, in memory that the window does not multiply.

Few taps go through a sorting network. With many, the answer is found a bit at a time, by counting
the taps that are below a guess.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.interface import SUM, Monoid
from jaxpool._windows.geometry import Slide, ceil_div
from jaxpool._windows.slicing import along, pad

# How many steps over a window one kernel takes.
_UNROLLED = 16


def in_order(taps: Sequence[Array]) -> list[Array]:
    """By Batcher's merge exchange. XLA drops the comparisons that the ranks in use do not need."""
    taps, top = list(taps), 1 << max(len(taps) - 1, 1).bit_length() - 1
    for part in (top >> n for n in range(top.bit_length())):
        longer = (top >> n for n in range(top.bit_length() - part.bit_length()))
        for distance, side in [(part, 0), *((q - part, part) for q in longer)]:
            for i in (i for i in range(len(taps) - distance) if i & part == side):
                a, b = taps[i], taps[i + distance]
                taps[i], taps[i + distance] = lax.min(a, b), lax.max(a, b)
    return taps


class WindowPart(NamedTuple):
    """What one step of `LongWindows` sees: a block of each window. Its arrays broadcast."""

    # Whether each place is a tap, and its row-major number if so.
    is_tap: Any
    tap: Array
    inputs: list[Array]
    outputs: list[Array]


class LongWindows:
    """Windows of any size, as a loop over the blocks of `stride` elements that each one spans.

    In blocks, each pooled axis is followed by a new one, for the place in the block. So a step
    reads no more than the input, and windows that do not overlap take a single step.
    """

    def __init__(self, slides: Sequence[Slide], ndim: int) -> None:
        self._slides, self._ndim = slides, ndim + len(slides)
        self._places = [s.axis + sum(other.axis < s.axis for other in slides) for s in slides]
        self._phases = sorted(place + 1 for place in self._places)
        self._shifts = [np.unique(np.arange(s.size) * s.dilation // s.stride) for s in slides]

    def blocks(self, x: Array, fill: Any) -> Array:
        """An input, in blocks that start with the first window."""
        for slide in sorted(self._slides, key=lambda s: -s.axis):
            at, count = slide.axis, slide.count + ceil_div(slide.span, slide.stride) - 1
            x = pad(x, {at: (slide.low, count * slide.stride - slide.low - slide.length)}, fill)
            x = x.reshape(*x.shape[:at], count, slide.stride, *x.shape[at + 1 :])
        return x

    def per_window(
        self,
        term: Callable[[WindowPart], Array],
        blocks: Sequence[Array],
        outputs: Sequence[Array] = (),
        monoid: Monoid = SUM,
    ) -> Array:
        """Merge `term` over each window's taps. `blocks` are inputs that went through `blocks`."""
        outputs = [lax.expand_dims(y, self._phases) for y in outputs]
        counts = [slide.count for slide in self._slides]

        def read(shifts: list[Array]) -> tuple[list[Array], list[Array]]:
            return [self._cut(x, shifts, counts) for x in blocks], list(outputs)

        total = self._loop(term, read, monoid)
        return lax.reduce(total, np.array(monoid.identity, total.dtype), monoid.merge, self._phases)

    def per_element(
        self, term: Callable[[WindowPart], Array], blocks: Sequence[Array], outputs: Sequence[Array]
    ) -> Array:
        """Add up `term` over each element's windows. One that does not exist has outputs of 0."""
        lasts = [int(shifts[-1]) for shifts in self._shifts]
        widths = {s.axis: (last, last) for s, last in zip(self._slides, lasts, strict=True)}
        outputs = [lax.expand_dims(pad(y, widths, 0), self._phases) for y in outputs]
        counts = [blocks[0].shape[place] for place in self._places]

        def read(shifts: list[Array]) -> tuple[list[Array], list[Array]]:
            starts = [last - shift for last, shift in zip(lasts, shifts, strict=True)]
            return list(blocks), [self._cut(y, starts, counts) for y in outputs]

        total = self._loop(term, read, SUM)
        for slide in sorted(self._slides, key=lambda s: s.axis):
            total = lax.collapse(total, slide.axis, slide.axis + 2)
            end = slide.low + slide.length - total.shape[slide.axis]
            total = pad(total, {slide.axis: (-slide.low, end)}, 0)
        return total

    def _cut(self, x: Array, starts: list[Array], counts: list[int]) -> Array:
        corner, shape = [np.int32(0)] * x.ndim, list(x.shape)
        for place, start, count in zip(self._places, starts, counts, strict=True):
            corner[place], shape[place] = start, count  # type: ignore[call-overload]
        return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)

    def _loop(self, term: Callable[[WindowPart], Array], read: Any, monoid: Monoid) -> Array:
        @jax.jit
        def at(shifts: list[Array]) -> Array:
            is_tap: Any = True
            tap = jnp.zeros((), np.int32)
            for slide, place, shift in zip(self._slides, self._places, shifts, strict=True):
                reach = shift * slide.stride
                if slide.stride > 1:
                    reach += along(place + 1, self._ndim, lax.iota(np.int32, slide.stride))
                    is_tap &= (reach < slide.span) & (reach % slide.dilation == 0)
                tap = tap * slide.size + reach // slide.dilation
            value = term(WindowPart(is_tap, tap, *read(shifts)))
            return jnp.where(is_tap, value, np.array(monoid.identity, value.dtype))

        *outer, inner = (shifts.astype(np.int32) for shifts in self._shifts)
        steps = [grid.ravel() for grid in np.meshgrid(*outer, inner, indexing="ij")]
        # What does not fill a round of the loop goes first, and gives the total its type.
        first = (len(steps[0]) - 1) % _UNROLLED + 1

        def merged(shifts: list[Any], count: int) -> Array:
            return functools.reduce(
                monoid.merge, (at([s[i] for s in shifts]) for i in range(count))
            )

        def round_(total: Array, shifts: Any) -> tuple[Array, None]:
            return monoid.merge(total, merged(shifts, _UNROLLED)), None

        total = merged(steps, first)
        if first == len(steps[0]):
            return total
        return lax.scan(round_, total, [s[first:].reshape(-1, _UNROLLED) for s in steps])[0]


def at_rank(
    count_below: Callable[[Array], Array], rank: Array, dtype: np.dtype, bits: int
) -> Array:
    """Each window's integer of that rank, from 0. Only the first `bits` of any are set."""

    def refine(guess: Array, bit: Array) -> tuple[Array, None]:
        # From the lowest integer, the first bit wraps around to 0.
        higher = guess + bit
        return jnp.where(count_below(higher) <= rank, higher, guess), None

    powers = np.ones(bits, dtype) << (8 * dtype.itemsize - 1 - np.arange(bits)).astype(dtype)
    return lax.scan(refine, jnp.full_like(rank, jnp.iinfo(dtype).min, dtype), powers)[0]
