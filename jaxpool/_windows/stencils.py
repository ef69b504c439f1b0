"""The shapes that one pass can have: which elements each of its windows holds."""

import dataclasses
import itertools
import math

import numpy as np
from jax import Array

from jaxpool._windows.geometry import SegmentAxis, Slide, WholeAxis


@dataclasses.dataclass(frozen=True)
class Grid:
    """Evenly spaced windows along one or more axes, with their taps numbered row-major."""

    slides: tuple[Slide, ...]

    @property
    def size(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def is_symbolic(self) -> bool:
        return any(slide.is_symbolic for slide in self.slides)

    @property
    def is_padded(self) -> bool:
        return any(slide.is_padded for slide in self.slides)

    @property
    def overlaps(self) -> bool:
        return any(slide.span > slide.stride for slide in self.slides)

    @property
    def tiles(self) -> bool:
        """Whether each element is in exactly one window, and no tap is padding."""
        return all(
            s.low == 0 and s.size == s.span == s.stride and s.count * s.size == s.length
            for s in self.slides
        )

    def taps(self) -> list[tuple[tuple[Slide, int], ...]]:
        """For each tap, its place along each slide."""
        return list(itertools.product(*([(s, j) for j in range(s.size)] for s in self.slides)))


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """Tap `j` of window `w` is at `positions[w, j]` along `axis`, or absent if that is -1."""

    axis: int
    length: int
    positions: np.ndarray

    @property
    def size(self) -> int:
        return self.positions.shape[1]

    def real_bits(self, step: int = 1) -> np.ndarray:
        """Per window, the bits of the taps that are real elements. Tap `j` has bit `j * step`."""
        return ((self.positions >= 0) << np.arange(self.size) * step).sum(1)

    def covers(self, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """In row `i`, the `i`th window that holds each element, and the bit of its tap there.

        The bit is 0 for an element that is in fewer windows.
        """
        flat = self.positions.ravel()
        by_element = np.argsort(flat, kind="stable")[np.count_nonzero(flat < 0) :]
        elements = flat[by_element]
        slots = np.full((np.bincount(elements).max(), self.length), -1)
        slots[np.arange(len(elements)) - np.searchsorted(elements, elements), elements] = by_element
        windows, taps = np.divmod(slots, self.size)
        # With no bit, any window will do. A recent one is still in the cache.
        recent = np.maximum.accumulate(np.maximum(windows, 0), axis=1)
        return np.where(slots < 0, recent, windows), (slots >= 0) << taps * step


@dataclasses.dataclass(frozen=True)
class Whole:
    """One window over all of some axes. It has too many taps to visit one by one."""

    slides: tuple[WholeAxis, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(slide.axis for slide in self.slides)

    @property
    def size(self) -> int:
        return math.prod(slide.length for slide in self.slides)


@dataclasses.dataclass(frozen=True, eq=False)
class Segmented:
    """The elements that share an id. See `Window.ids`."""

    slide: SegmentAxis
    ids: Array


Stencil = Grid | Lookup | Whole | Segmented
