"""A window of any size, as a few passes of short windows.

Level 0 is the input and level -1 is the output. Each pass reduces one level into a later
one, and every tap of the window lies on exactly one path through the passes, so maxima, tie
counts and sums all compose exactly. The passes into a level are in the order of their taps.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._windows.geometry import Bins, SegmentAxis, Slide, WholeAxis, ceil_div
from jaxpool._windows.stencils import Grid, Lookup, Segmented, Stencil, Whole
from jaxpool._windows.window import Window

MOST_TAPS = 16
# The bits of the widest integer that every platform has.
_MOST_TAPS_OF_A_TILE = 32
# In one pass over several axes, the most windows that may cover an element.
_MOST_COVERS = 9
# What writing and reading one more level costs, in taps.
_PASS_COST = 8
_OUTPUT = -1


@dataclasses.dataclass(frozen=True)
class Pass:
    index: int
    source: int
    target: int
    stencil: Stencil

    @property
    def is_into_output(self) -> bool:
        return self.target == _OUTPUT


# A level is an array, or a pytree of them.
ApplyPass = Callable[[Pass, Any], Any]
Merge = Callable[[Any, Any], Any]
# One axis, or two that are pooled together. A long one takes several passes.
_Stage = Slide | Bins | Grid


class Plan:
    """The passes that pool one `Window`.

    With `at_once`, evenly spaced windows take just one. With `any_order`, the passes need not meet
    a window's taps in row-major order.
    """

    output = _OUTPUT

    def __init__(self, window: Window, at_once: bool, any_order: bool) -> None:
        self.window = window
        self.passes: list[Pass] = []
        # Whether some window of an inner level may hold no real element.
        self.has_gaps = False
        self._levels = itertools.count(1)

        if isinstance(window.slides[0], SegmentAxis):
            self._add(0, _OUTPUT, Segmented(window.slides[0], window.ids))
            return
        whole = tuple(s for s in window.slides if isinstance(s, WholeAxis))
        if whole:
            self._add(0, _OUTPUT, Whole(whole))
            return
        slides = [
            s.trimmed() if isinstance(s, Slide) else s
            for s in window.slides
            if isinstance(s, Slide | Bins)
        ]
        even = tuple(s for s in slides if isinstance(s, Slide))
        if len(even) == len(slides) and (at_once or window.is_symbolic or _one_pass_serves(even)):
            self._add(0, _OUTPUT, Grid(even))
            return
        *earlier, last = _stages(slides, any_order=any_order)
        source = 0
        for stage in earlier:
            target = next(self._levels)
            self._add_stage(source, target, stage)
            source = target
        self._add_stage(source, _OUTPUT, last)

    def forward(self, x: Any, step: ApplyPass, merge: Merge = jnp.add) -> dict[int, Any]:
        """Every level, given the input and what a pass makes of its source."""
        levels = {0: x}
        for pass_ in self.passes:
            _merge_into(levels, pass_.target, step(pass_, levels[pass_.source]), merge)
        return levels

    def backward(self, y: Any, step: ApplyPass, merge: Merge = jnp.add) -> dict[int, Any]:
        """Every level, given the output and what a pass makes of its target."""
        levels = {self.output: y}
        for pass_ in reversed(self.passes):
            _merge_into(levels, pass_.source, step(pass_, levels[pass_.target]), merge)
        return levels

    def _add(self, source: int, target: int, stencil: Stencil) -> None:
        self.passes.append(Pass(len(self.passes), source, target, stencil))

    def _add_stage(self, source: int, target: int, stage: _Stage) -> None:
        if isinstance(stage, Grid):
            self._add(source, target, stage)
        elif isinstance(stage, Bins):
            self._add_bins(source, target, stage)
        else:
            self._add_slide(source, target, stage)

    def _add_slide(self, source: int, target: int, slide: Slide) -> None:
        if slide.size <= MOST_TAPS:
            self._add(source, target, Grid((slide.trimmed(),)))
            return
        size = min(range(2, MOST_TAPS + 1), key=functools.partial(_cost, slide))
        repeats, rest = divmod(slide.size, size)
        inner, outer = slide.factor(size, repeats)
        level = next(self._levels)
        self.has_gaps |= slide.is_padded
        self._add(source, level, Grid((inner,)))
        self._add_slide(level, target, outer)
        if rest:
            self._add(source, target, Grid((slide.taps(slide.size - rest, slide.size),)))

    def _add_bins(self, source: int, target: int, bins: Bins) -> None:
        positions = bins.positions()
        if bins.size <= MOST_TAPS:
            self._add(source, target, Lookup(bins.axis, bins.length, positions))
            return
        # Cut into equal numbers of short parts, long bins are evenly spaced windows over those.
        parts = ceil_div(bins.size, MOST_TAPS)
        positions = np.pad(positions, [(0, 0), (0, -bins.size % parts)], constant_values=-1)
        positions, level = positions.reshape(bins.count * parts, -1), next(self._levels)
        self.has_gaps |= bool((positions[:, 0] < 0).any())
        self._add(source, level, Lookup(bins.axis, bins.length, positions))
        self._add_slide(level, target, Slide(bins.axis, len(positions), bins.count, parts, parts))


_cached_plan = functools.lru_cache(maxsize=256)(Plan)


def plan_for(window: Window, *, at_once: bool = False, any_order: bool = False) -> Plan:
    return (Plan if window.is_segmented else _cached_plan)(window, at_once, any_order)


def _stages(slides: list[Slide | Bins], *, any_order: bool) -> list[_Stage]:
    """What to pool, in order. One axis at a time costs 2k taps, not k*k."""
    stages: list[_Stage] = [*slides]
    even = tuple(s for s in slides if isinstance(s, Slide))
    # Two strided axes of a volume can share a pass.
    pair = even[:2] if len(even) == len(slides) > 2 else ()
    if pair and all(s.stride > 1 for s in pair) and _one_pass_serves(pair):
        stages[:2] = [Grid(pair)]
    # A pass over the first axis reads the longest runs of memory, so it is best given the whole
    # input, if it leaves the others less to do. Otherwise the last axis goes first, so that the
    # first winner of the first winning row is the first in row-major order.
    is_halved = 2 * slides[0].count <= slides[0].length + 1
    if not (any_order and is_halved):
        stages.reverse()
    unchanged = {Slide(s.axis, s.length, s.length, 1, 1) for s in even}
    return [stage for stage in stages if stage not in unchanged]


def _one_pass_serves(slides: tuple[Slide, ...]) -> bool:
    """Whether windows are small and overlap little, so that all axes are best pooled at once."""
    grid = Grid(slides)
    if grid.tiles and max(s.size for s in slides) <= MOST_TAPS:
        # Past 16 taps the bits take four bytes. An axis at a time takes at least one per row.
        rows = grid.size // slides[-1].size
        return grid.size <= (_MOST_TAPS_OF_A_TILE if rows >= 3 else MOST_TAPS)
    covers = math.prod(min(s.size, ceil_div(s.span, s.stride)) for s in slides)
    return grid.size <= MOST_TAPS and covers <= _MOST_COVERS


def _cost(slide: Slide, size: int) -> float:
    """Roughly the taps visited, if a long window is built from short ones of `size`."""
    repeats, rest = divmod(slide.size, size)
    inner, _ = slide.factor(size, repeats)
    later: float = slide.count * (repeats + _PASS_COST)
    if repeats > MOST_TAPS:
        later = max(2 * inner.count, slide.count * _PASS_COST * math.log2(repeats))
    return inner.count * (size + _PASS_COST) + later + (rest and slide.count * (rest + _PASS_COST))


def _merge_into(levels: dict[int, Array], level: int, value: Array, merge: Merge) -> None:
    levels[level] = merge(levels[level], value) if level in levels else value
