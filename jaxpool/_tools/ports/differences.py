"""One result of both sides, and how to describe the difference between its two versions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxpool._arguments import dtypes
from jaxpool._tools.ports.tolerances import Rounding, Tolerances, relative_error

# One noisy run may leave an element almost where it was, by chance. This many do not.
_NOISY_RUNS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Compared:
    """An output or a gradient, as each side gives it."""

    name: str
    ours: np.ndarray
    theirs: np.ndarray
    tolerances: Tolerances
    rounding: Rounding

    @property
    def has_one_shape(self) -> bool:
        return self.ours.shape == self.theirs.shape

    @functools.cached_property
    def excess(self) -> np.ndarray:
        return self.tolerances.excess(self.ours, self.theirs, self.rounding)

    @property
    def differs(self) -> bool:
        return not self.has_one_shape or bool((self.excess > 0).any())

    @property
    def error(self) -> float:
        return relative_error(self.ours, self.theirs)

    def describe(self) -> str:
        """A sentence or two on the worst difference."""
        ours, theirs = self.ours, self.theirs
        if not self.has_one_shape:
            return (
                f"In torch's layout, the {self.name} has shape {ours.shape} in JAX, and "
                f"{theirs.shape} in torch."
            )
        place = tuple(map(int, np.unravel_index(self.excess.argmax(), theirs.shape)))
        got, wanted = (
            f"{float(a[place]):.8g}" if dtypes.is_float(a.dtype) else a[place]
            for a in (ours, theirs)
        )
        text = (
            f"The {self.name} differs at {np.count_nonzero(self.excess > 0)} of {theirs.size} "
            f"elements. The worst is {place}: JAX gives {got}, and torch {wanted}."
        )
        if dtypes.is_float(theirs.dtype) and ours.dtype != theirs.dtype:
            text += f" It is {ours.dtype} in JAX, and {theirs.dtype} in torch."
        return text


def results(
    names: Sequence[str],
    ours: Sequence[np.ndarray],
    theirs: Sequence[np.ndarray],
    tolerances: Tolerances,
    with_noise: Callable[[int], Sequence[np.ndarray]],
) -> list[Compared]:
    """`with_noise(seed)` computes `theirs` again with noise. It is called only in doubt."""

    @functools.cache
    def noisy_runs() -> list[Sequence[np.ndarray]]:
        runs = []
        for seed in range(_NOISY_RUNS):
            # Noise may take a function out of its domain. That run then excuses nothing.
            with contextlib.suppress(Exception):
                runs.append(with_noise(seed))
        return [run for run in runs if [a.shape for a in run] == [a.shape for a in theirs]]

    def rounding(position: int) -> np.ndarray:
        exact = theirs[position].astype(float)
        largest = np.zeros_like(exact)
        for run in noisy_runs():
            with np.errstate(invalid="ignore"):
                moved = np.abs(run[position].astype(float) - exact)
            largest = np.maximum(largest, np.where(np.isfinite(moved), moved, 0))
        return 2 * largest

    return [
        Compared(name, a, b, tolerances, functools.partial(rounding, position))
        for position, (name, a, b) in enumerate(zip(names, ours, theirs, strict=True))
    ]


def first_differing(found: Sequence[Compared]) -> Compared | None:
    """A difference in shape comes first, since it explains any other."""
    by_shape = sorted(found, key=lambda result: result.has_one_shape)
    return next((result for result in by_shape if result.differs), None)
