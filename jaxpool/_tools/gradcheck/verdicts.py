"""Judging a gradient, a group of elements at a time: right, wrong, or lost in rounding."""

import functools
from typing import NamedTuple

import numpy as np

from jaxpool._tools.gradcheck.differences import Point, Probe, Slope

_SAMPLE = 256
_PARTS_SEARCHED, _PARTS_FOLLOWED = 32, 4
_SUSPECTS_TRIED = 32
# In units of the coarsest epsilon: how far rounding inside the function may seem to move `x`.
_JITTERS = (2, 4, 8) * 16
# Shorter steps part two kinks that are close, and longer ones rise above the noise.
_SHORTER, _LONGER = (1 / 8, 1 / 64), (8, 64)


class Miss(NamedTuple):
    places: np.ndarray
    analytic: float
    numeric: float


class Verdict(NamedTuple):
    checked: int
    # How many of those were not shown to be right, and the worst that is surely wrong.
    doubted: int
    wrong: Miss | None


class Judge:
    """Compares `gradient` with the slopes at `x`, moving together the elements of one label.

    Labels count from 0, and are -1 for elements that are left alone.
    """

    def __init__(
        self,
        probe: Probe,
        x: np.ndarray,
        gradient: np.ndarray,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._probe, self._rng, self._gradient = probe, rng, gradient.ravel()
        self._point, self._labels = Point(probe, x, probe.weights), labels.ravel()
        self._order = np.argsort(self._labels, kind="stable")
        self._count = self._labels.max() + 1
        self._starts = np.searchsorted(self._labels[self._order], np.arange(self._count + 1))
        self._eps = float(probe.coarsest.eps)
        self._relative = max(0.01, 4 * self._eps)
        self._largest = np.abs(gradient).max()

    def verdict(self) -> Verdict:
        groups = [self._places(label, label + 1) for label in self._sample()]
        suspects = [miss for miss in map(self._miss, groups) if miss]
        suspects.sort(key=lambda miss: -abs(miss.analytic - miss.numeric))
        wrong = next(filter(self._is_surely_wrong, suspects[:_SUSPECTS_TRIED]), None)
        return Verdict(len(groups), len(suspects), wrong)

    def _places(self, first: int, stop: int) -> np.ndarray:
        return self._order[self._starts[first] : self._starts[stop]]

    def _tolerance(self, places: np.ndarray) -> float:
        own = np.abs(self._gradient[places]).sum()
        return self._relative * (own + 0.1 * self._largest)

    def _sample(self) -> list[int]:
        if self._count <= _SAMPLE:
            return list(range(self._count))
        sizes = np.add.reduceat(np.abs(self._gradient[self._order]), self._starts[:-1])
        shuffled = self._rng.permutation(self._count)
        # In a large window, a gradient that is not zero is rare.
        nonzero = shuffled[sizes[shuffled] != 0][: _SAMPLE // 3]
        chosen = [*self._search(), *np.argsort(-sizes)[:8], *nonzero, *shuffled[:_SAMPLE]]
        return list(dict.fromkeys(chosen))[:_SAMPLE]

    def _search(self) -> list[int]:
        """Move many labels at once, and halve the parts that miss by most, down to one label."""
        signs = self._rng.choice([-1.0, 1.0], self._count)

        def error(part: np.ndarray) -> float:
            places = self._places(part[0], part[-1] + 1)
            direction = signs[self._labels[places]]
            return self._point.slope(places, direction).distance(self._gradient[places] @ direction)

        found = []
        parts = np.array_split(np.arange(self._count), _PARTS_SEARCHED)
        for part in sorted(parts, key=error)[-_PARTS_FOLLOWED:]:
            while len(part) > 1:
                part = max(np.array_split(part, 2), key=error)
            found.append(part[0])
        return found

    def _miss(self, places: np.ndarray) -> Miss | None:
        """`None` if some step, whose noise is small enough to tell, agrees with the gradient."""
        analytic, tolerance = self._gradient[places].sum(), self._tolerance(places)
        usual = self._point.slope(places)
        for times in (1, *(_SHORTER if usual.noise <= tolerance else _LONGER)):
            slope = usual if times == 1 else self._point.slope(places, times=times)
            # Over a long step, curvature cannot be told from a kink.
            noise = slope.noise + (slope.high - slope.low) * (times > 1)
            is_flat = self._largest == slope.low == slope.high == 0
            if is_flat or (slope.distance(analytic) <= tolerance and noise <= tolerance):
                return None
        return Miss(places, analytic, usual.middle)

    def _is_surely_wrong(self, miss: Miss) -> bool:
        """Whether neither noise, nor a tie, nor rounding inside the function explains `miss`."""
        places, tolerance = miss.places, self._tolerance(miss.places)
        # So small a gradient may have been flushed to zero.
        tolerance += float(self._probe.coarsest.tiny) * len(places)
        point, gradient = self._away_from_ties
        analytic, hull = gradient[places].sum(), point.slope(places)
        for times in _SHORTER:
            finer = point.slope(places, times=times)
            apart = max(finer.low - hull.high, hull.low - finer.high)
            if not apart <= tolerance + hull.noise + finer.noise:
                return False

        # A gradient that is exact for some input within rounding of `x` is not to blame.
        for jitter in _JITTERS:
            if not hull.distance(analytic) > tolerance + hull.noise:
                return False
            size = max(jitter * self._eps, self._probe.value_eps ** (1 / 3) / 8)
            x = point.x * (1 + size * self._rng.uniform(-1, 1, point.x.shape))
            near = Point(self._probe, x, point.weights).slope(places)
            hull = Slope(min(hull.low, near.low), max(hull.high, near.high), hull.noise)
        return hull.distance(analytic) > tolerance + hull.noise

    @functools.cached_property
    def _away_from_ties(self) -> tuple[Point, np.ndarray]:
        """The point and its gradient, with no weight on outputs that have a kink right there.

        Where three elements tie for a median, each has a gradient, though none moves it alone.
        """
        probe, x = self._probe, self._point.x
        places, is_smooth = self._places(0, self._count), np.ones(probe.weights.shape, bool)
        if probe.is_widened and self._count > 1:
            directions = self._rng.uniform(-1, 1, (4, self._count))[:, self._labels[places]]
            for direction in directions:
                left, right, step = self._point.sides(places, direction, _SHORTER[-1])
                noise = 8 * probe.value_eps * probe.sizes / step
                is_smooth &= np.abs(left - right) <= 0.01 * (np.abs(left) + np.abs(right)) + noise
        if is_smooth.all():
            return self._point, self._gradient
        weights = probe.weights * is_smooth
        return Point(probe, x, weights), probe.gradient(x, weights).ravel()
