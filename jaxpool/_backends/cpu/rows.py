"""Reading a pass's taps and covers by gathering whole rows, on one CPU.

A *row* is all that follows the last pooled axis of a pass: the channels, or a line of the image. It
is contiguous, so the innermost loop is plain vector code. Which row to read is worked out once,
outside that loop, so borders and uneven windows cost no test in it, and no padded copy.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.blocks import product
from jaxpool._windows.geometry import Slide
from jaxpool._windows.slicing import along
from jaxpool._windows.stencils import Grid, Lookup


class RowCover(NamedTuple):
    """For every row of the input, one of the windows that may cover it."""

    # Along each pooled axis, the number of that window.
    windows: Sequence[np.ndarray]
    # The bit of the tap that the row is in that window; 0 if the window misses it.
    bit: Array


class Rows:
    """In the shape of rows, the axes that follow the last pooled one are merged into one."""

    def __init__(self, stencil: Grid | Lookup) -> None:
        self._lookups = (
            [stencil] if isinstance(stencil, Lookup) else [*map(_listed, stencil.slides)]
        )
        self._outer = 1 + max(lookup.axis for lookup in self._lookups)

    @property
    def has_empty_window(self) -> bool:
        return any((lookup.positions.max(1) < 0).any() for lookup in self._lookups)

    def row_shape(self, x: Array) -> tuple[int, ...]:
        return x.shape[self._outer :]

    def merge(self, x: Array) -> Array:
        """`x`, in the shape of rows."""
        return x.reshape(*x.shape[: self._outer], -1)

    def unmerge(self, rows: Array, like: Array) -> Array:
        return rows.reshape(*rows.shape[:-1], *self.row_shape(like))

    def taps(self, x: Array) -> list[Array]:
        """What each tap reads. One that is not real repeats another of its window."""
        *earlier, last = (_without_gaps(lookup.positions).T for lookup in self._lookups)
        # The first taps along the last pooled axis may be neighbours in every window. Read from
        # shifted views, they then share one index.
        is_neighbour = (last == last[0] + np.arange(len(last))[:, None]).all(1)
        run = (
            int(np.cumprod(is_neighbour).sum()) if self._lookups[-1].axis + 1 == self._outer else 1
        )
        taps = []
        for places in itertools.product(*earlier):
            taps += [self.take(x, [*places, last[0]], j, run - 1 - j) for j in range(run)]
            taps += [self.take(x, [*places, tap]) for tap in last[run:]]
        return taps

    def real_bits(self) -> Array | None:
        """Per window, the bits of the taps that are real elements; `None` if all are."""
        if all(lookup.positions.min() >= 0 for lookup in self._lookups):
            return None
        return self._bits(lookup.real_bits(step) for lookup, step in self._with_steps())

    def covers(self) -> list[RowCover]:
        along_each_axis = (
            zip(*lookup.covers(step), strict=True) for lookup, step in self._with_steps()
        )
        parts = (zip(*cover, strict=True) for cover in itertools.product(*along_each_axis))
        return [RowCover(windows, self._bits(factors)) for windows, factors in parts]

    def take(self, x: Array, places: Sequence[np.ndarray], shift: int = 0, spare: int = 0) -> Array:
        """The rows that lie `shift` after `places`. None is among the last `spare` of `x`."""
        listed = {lookup.axis: at for lookup, at in zip(self._lookups, places, strict=True)}
        index = jnp.zeros((), np.int32)
        for axis, length in enumerate(x.shape[: self._outer]):
            steps = listed[axis].astype(np.int32) if axis in listed else lax.iota(np.int32, length)
            index = index * np.int32(length) + along(axis, self._outer, steps)
        count = math.prod(x.shape[: self._outer])
        rows = x.reshape(count, -1)[shift : count - spare]
        numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
        taken = lax.gather(
            rows, index.reshape(-1, 1), numbers, (1, rows.shape[1]), mode="promise_in_bounds"
        )
        return taken.reshape(*index.shape, -1)

    def _with_steps(self) -> list[tuple[Lookup, int]]:
        """Each axis, and how many taps of the whole window one step along it is worth."""
        sizes = [lookup.size for lookup in self._lookups]
        return [(lookup, math.prod(sizes[i + 1 :])) for i, lookup in enumerate(self._lookups)]

    def _bits(self, factors: Iterable[np.ndarray]) -> Array:
        return product(
            along(lookup.axis, self._outer + 1, jnp.asarray(factor.astype(np.uint32)))
            for lookup, factor in zip(self._lookups, factors, strict=True)
        )


def _listed(slide: Slide) -> Lookup:
    offsets = [slide.offset(tap) for tap in range(slide.size)]
    positions = np.arange(slide.count)[:, None] * slide.stride + offsets
    is_real = (positions >= 0) & (positions < slide.length)
    return Lookup(slide.axis, slide.length, np.where(is_real, positions, -1))


def _without_gaps(positions: np.ndarray) -> np.ndarray:
    return np.where(positions < 0, positions.max(1, keepdims=True, initial=0), positions)
