"""Pairing torch's results with JAX's by value, and finding where the two part for good.

The sides need not have the same structure: one may fuse or split what the other does.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxpool._stored import stored
from jaxpool._tools.ports.steps import Step

# Whether a JAX array equals a torch array of its shape, to rounding.
Agree = Callable[[np.ndarray, np.ndarray], Any]

_SAMPLE = 64
# Where torch's operation changes next to nothing, words by which to know JAX's version of it.
_NEAR_IDENTITIES = {"norm": ("norm", "mean", "var"), "dropout": ("drop", "where", "select")}


@stored
@dataclasses.dataclass(frozen=True)
class FirstDifference:
    """Where the values of a port part from torch's, and do not meet them again.

    Attributes:
        layer: The name in `named_modules()` of the innermost torch module that was running; `""`
            for a plain function.
        operation: The name of the torch function.
        source: `"file:line"` in the JAX code.
    """

    layer: str
    operation: str
    source: str


def _layouts(theirs: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """`theirs` with its axes in each order that could be that of a JAX array of `shape`."""
    squeezed, wanted = theirs.squeeze(), tuple(n for n in shape if n != 1)
    yield theirs
    if theirs.ndim > 2:
        yield np.moveaxis(theirs, 1, -1)
    if sorted(squeezed.shape) == sorted(wanted) and squeezed.ndim <= 5:
        orders = map(squeezed.transpose, itertools.permutations(range(squeezed.ndim)))
        yield from (moved for moved in orders if moved.shape == wanted)


class Matching:
    def __init__(self, theirs: list[Step], ours: list[Step], agree: Agree) -> None:
        self._theirs, self._ours = theirs, ours
        by_size: dict[int, list[tuple[Step, float]]] = {}
        for step in ours:
            by_size.setdefault(step.value.size, []).append((step, _magnitude(step)))
        # For each of torch's steps, the JAX steps that equal it, with its value in their layout.
        self._pairs: dict[Step, dict[Step, np.ndarray]] = {step: {} for step in theirs}
        for step in theirs:
            magnitude = _magnitude(step)
            for other, its_magnitude in by_size.get(step.value.size, ()):
                if math.isclose(magnitude, its_magnitude, rel_tol=0.05):
                    self._pair(step, other, agree)

    def _pair(self, step: Step, other: Step, agree: Agree) -> None:
        ours = other.value
        # Most candidates fail on a few elements, which are cheap to compare.
        places = np.random.default_rng(0).integers(0, max(ours.size, 1), _SAMPLE * bool(ours.size))
        slack = 0.5 * _magnitude(other)
        for moved in _layouts(step.value, ours.shape):
            a, b = (np.asarray(each.flat[places], float) for each in (ours, moved))
            if np.allclose(a, b, rtol=0.1, atol=slack, equal_nan=True) and agree(
                ours, laid_out := moved.reshape(ours.shape)
            ):
                self._pairs[step][other] = laid_out
                return

    def torchs_values(self) -> dict[int, np.ndarray]:
        """By the number of a JAX result, the nearest of torch's results that equal it."""
        found: dict[Step, list[np.ndarray]] = {}
        for pairs in self._pairs.values():
            for step, value in pairs.items():
                found.setdefault(step, []).append(value)

        def nearest(step: Step, values: list[np.ndarray]) -> np.ndarray:
            ours = np.nan_to_num(step.value.astype(float))
            return min(values, key=lambda v: np.abs(np.nan_to_num(v.astype(float)) - ours).sum())

        return {step.number: nearest(step, values) for step, values in found.items()}

    def first_difference(self, outputs: Sequence[Step]) -> tuple[Step, Step] | None:
        """The torch step and the JAX step, on the way to these `outputs` of torch."""
        matched = {step for step, pairs in self._pairs.items() if pairs}
        needed = _with_ancestors(self._theirs, set(outputs))
        lost = needed - matched - _with_ancestors(self._theirs, _telling(matched & needed))
        ours_matched = {step for pairs in self._pairs.values() for step in pairs}
        ours_fine = ours_matched | _with_ancestors(self._ours, _telling(ours_matched))
        ours_lost = [step for step in self._ours[1:] if step not in ours_fine]

        theirs = next((step for step in self._theirs[1:] if step in lost), None)
        if theirs is None:
            # The port does more after torch's last step, or only returns it in another shape.
            theirs = next((step for step in outputs if step.parents), None)
            inputs = set(self._pairs[theirs]) if theirs else set()
        else:
            inputs = self._matches_before(theirs)
        readers = [step for step in ours_lost if inputs.intersection(step.parents)]
        # If the port leaves the operation out, its last right value is the place.
        last_right = [step for step in reversed(self._ours[1:]) if step in inputs]
        ours = next(iter([*readers, *last_right, *self._ours[1:]]), None)
        if theirs is None or ours is None:
            return None
        # The port's version may change next to nothing, and so still equal torch's input.
        for step in last_right:
            if inputs.intersection(step.parents) and _may_be_idle_version(step, theirs):
                return theirs, step
        return self._near_identity(theirs, ours) or theirs, ours

    def _matches_before(self, step: Step) -> set[Step]:
        matches: set[Step] = set()
        steps = set(step.parents)
        while steps and not matches:
            matches = {match for each in steps for match in self._pairs[each]}
            steps = {parent for each in steps for parent in each.parents}
        return matches

    def _near_identity(self, theirs: Step, ours: Step) -> Step | None:
        """A fresh batch norm, or a dropout in `eval`, matches JAX's input to the same layer."""
        for step in theirs.parents:
            is_identity = any(self._pairs[step].keys() & self._pairs[p] for p in step.parents)
            if is_identity and _may_be_idle_version(ours, step):
                return step
        return None


def _may_be_idle_version(ours: Step, theirs: Step) -> bool:
    """Whether both belong to the same kind of layer, and one that can change next to nothing."""
    clues = " ".join([ours.operation, *ours.functions]).lower()
    return any(
        name in theirs.operation and any(word in clues for word in words)
        for name, words in _NEAR_IDENTITIES.items()
    )


def _magnitude(step: Step) -> float:
    sizes = np.abs(step.value.astype(np.promote_types(step.value.dtype, np.float32)))
    return float(sizes.sum(dtype=float, where=np.isfinite(sizes)) / max(sizes.size, 1))


def _telling(steps: set[Step]) -> set[Step]:
    """That two arrays are all zeros says nothing of how they were made."""
    return {step for step in steps if step.value.any()}


def _with_ancestors(steps: list[Step], chosen: set[Step]) -> set[Step]:
    found = set(chosen)
    for step in reversed(steps):
        if step in found:
            found.update(step.parents)
    return found
