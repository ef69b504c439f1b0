"""One result of both sides: whether its two versions differ, and whether by more than rounding."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxpool._arguments import dtypes
from jaxpool._tools.ports.tolerances import Tolerances, relative_error, root_mean_squares

# Real mistakes can go away in float64 too, so at most this share of a result is rounding.
MOST_ROUNDING = 0.01

# `compute(wide)` gives one side's arrays: in its own dtypes, or in float64.
Compute = Callable[[bool], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Compared:
    """An output or a gradient, as each side gives it."""

    name: str
    ours: np.ndarray
    theirs: np.ndarray
    tolerances: Tolerances
    # Each gives that side's version in float64, or `None` if the side cannot be widened.
    wide_ours: Callable[[], np.ndarray | None]
    wide_theirs: Callable[[], np.ndarray | None]

    @property
    def has_one_shape(self) -> bool:
        return self.ours.shape == self.theirs.shape

    @functools.cached_property
    def excess(self) -> np.ndarray:
        return self.tolerances.excess(self.ours, self.theirs, self.wide_theirs)

    @property
    def differs(self) -> bool:
        return not self.has_one_shape or bool((self.excess > 0).any())

    @property
    def error(self) -> float:
        return relative_error(self.ours, self.theirs)

    @functools.cached_property
    def sizes(self) -> tuple[float, float]:
        """The root mean squares of the difference, and of torch's version."""
        return root_mean_squares(self.ours, self.theirs, self.theirs)

    @functools.cached_property
    def wide_sizes(self) -> tuple[float, float] | None:
        """The same in float64, if both sides can be widened and have one shape."""
        if not self.has_one_shape or (theirs := self.wide_theirs()) is None:
            return None
        ours = self.wide_ours()
        return None if ours is None else root_mean_squares(ours, theirs, self.theirs)

    @property
    def is_small(self) -> bool:
        return self.sizes[0] < MOST_ROUNDING * self.sizes[1]

    @property
    def shrinks(self) -> bool:
        """Whether the difference shrinks tenfold in float64."""
        return self.wide_sizes is not None and 10 * self.wide_sizes[0] < self.sizes[0]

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
        if self.is_small and self.wide_sizes is None:
            side = "torch_fn" if self.wide_theirs() is None else "jax_fn"
            text += f" {side} cannot be run in float64, which would tell whether that is rounding."
        return text


def compared(
    names: Sequence[str], ours: Compute, theirs: Compute, tolerances: Tolerances
) -> list[Compared]:
    """Neither side runs in float64 until a result is in doubt."""

    @functools.cache
    def widened(compute: Compute) -> Sequence[np.ndarray | None]:
        # A side may refuse float64 in many ways: with a callback, a script or a device, say.
        with contextlib.suppress(Exception):
            arrays = compute(True)
            if [a.shape for a in arrays] == [b.shape for _, b in pairs]:
                return arrays
        return [None] * len(names)

    def wide(compute: Compute, position: int) -> Callable[[], np.ndarray | None]:
        return lambda: widened(compute)[position]

    pairs = list(zip(ours(False), theirs(False), strict=True))
    return [
        Compared(name, *pair, tolerances, wide(ours, position), wide(theirs, position))
        for position, (name, pair) in enumerate(zip(names, pairs, strict=True))
    ]


def differing(found: Sequence[Compared]) -> list[Compared]:
    """A difference in shape explains any other, so it comes first. Rounding comes last."""
    wrong = [result for result in found if not result.has_one_shape]
    return wrong or sorted((r for r in found if r.differs), key=lambda result: result.shrinks)
