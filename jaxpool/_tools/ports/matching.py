"""Pairing torch's results with JAX's by value, and finding where they start to differ.

The sides need not have the same structure: one may fuse or split what the other does.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxpool._stored import stored
from jaxpool._tools.ports.recording import Node

# Whether a JAX array equals a torch array of its shape, to rounding.
Agree = Callable[[np.ndarray, np.ndarray], Any]

_SAMPLE = 64
# torch operations that can leave their input almost unchanged, so that values cannot identify them.
# Each has the words that mark the same operation in the names of JAX's functions.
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
    def __init__(self, theirs: list[Node], ours: list[Node], agree: Agree) -> None:
        self._theirs, self._ours = theirs, ours
        by_size: dict[int, list[tuple[Node, float]]] = {}
        for node in ours:
            by_size.setdefault(node.value.size, []).append((node, _magnitude(node)))
        # For each of torch's nodes, the JAX nodes that equal it, with its value in their layout.
        self._pairs: dict[Node, dict[Node, np.ndarray]] = {node: {} for node in theirs}
        for node in theirs:
            magnitude = _magnitude(node)
            for other, its_magnitude in by_size.get(node.value.size, ()):
                if math.isclose(magnitude, its_magnitude, rel_tol=0.05):
                    self._pair(node, other, agree)

    def _pair(self, node: Node, other: Node, agree: Agree) -> None:
        ours = other.value
        # Most candidates fail on a few elements, which are cheap to compare.
        places = np.random.default_rng(0).integers(0, max(ours.size, 1), _SAMPLE * bool(ours.size))
        slack = 0.5 * _magnitude(other)
        for moved in _layouts(node.value, ours.shape):
            a, b = (np.asarray(each.flat[places], float) for each in (ours, moved))
            if np.allclose(a, b, rtol=0.1, atol=slack, equal_nan=True) and agree(
                ours, laid_out := moved.reshape(ours.shape)
            ):
                self._pairs[node][other] = laid_out
                return

    def torchs_values(self) -> dict[int, np.ndarray]:
        """Map the number of each matched JAX node to the closest torch value that matches it."""
        found: dict[Node, list[np.ndarray]] = {}
        for pairs in self._pairs.values():
            for node, value in pairs.items():
                found.setdefault(node, []).append(value)

        def nearest(node: Node, values: list[np.ndarray]) -> np.ndarray:
            ours = np.nan_to_num(node.value.astype(float))
            return min(values, key=lambda v: np.abs(np.nan_to_num(v.astype(float)) - ours).sum())

        return {node.number: nearest(node, values) for node, values in found.items()}

    def first_difference(self, outputs: Sequence[Node]) -> tuple[Node, Node] | None:
        """The first torch node that leads to `outputs` and has no match, and its JAX version."""
        matched = {node for node, pairs in self._pairs.items() if pairs}
        needed = _with_ancestors(self._theirs, set(outputs))
        lost = needed - matched - _with_ancestors(self._theirs, _telling(matched & needed))
        ours_matched = {node for pairs in self._pairs.values() for node in pairs}
        ours_fine = ours_matched | _with_ancestors(self._ours, _telling(ours_matched))
        ours_lost = [node for node in self._ours[1:] if node not in ours_fine]

        theirs = next((node for node in self._theirs[1:] if node in lost), None)
        if theirs is None:
            # The port does more after torch's last node, or only returns it in another shape.
            theirs = next((node for node in outputs if node.parents), None)
            inputs = set(self._pairs[theirs]) if theirs else set()
        else:
            inputs = self._matches_before(theirs)
        readers = [node for node in ours_lost if inputs.intersection(node.parents)]
        # If the port leaves the operation out, point at the last value that it got right.
        last_right = [node for node in reversed(self._ours[1:]) if node in inputs]
        ours = next(iter([*readers, *last_right, *self._ours[1:]]), None)
        if theirs is None or ours is None:
            return None
        # A JAX norm or dropout that changes almost nothing matches the input of torch's operation.
        for node in last_right:
            if inputs.intersection(node.parents) and _may_be_idle_version(node, theirs):
                return theirs, node
        return self._near_identity(theirs, ours) or theirs, ours

    def _matches_before(self, node: Node) -> set[Node]:
        matches: set[Node] = set()
        nodes = set(node.parents)
        while nodes and not matches:
            matches = {match for each in nodes for match in self._pairs[each]}
            nodes = {parent for each in nodes for parent in each.parents}
        return matches

    def _near_identity(self, theirs: Node, ours: Node) -> Node | None:
        """The norm or dropout just before `theirs`, if it changed nothing and `ours` is its port.

        An untrained batch norm, or a dropout in `eval`, returns its input. It then has a match
        even where its port is wrong, and the next operation would be blamed.
        """
        for node in theirs.parents:
            is_identity = any(self._pairs[node].keys() & self._pairs[p] for p in node.parents)
            if is_identity and _may_be_idle_version(ours, node):
                return node
        return None


def _may_be_idle_version(ours: Node, theirs: Node) -> bool:
    """Whether the names of both nodes suggest the same entry of `_NEAR_IDENTITIES`."""
    clues = " ".join([ours.operation, *ours.functions]).lower()
    return any(
        name in theirs.operation and any(word in clues for word in words)
        for name, words in _NEAR_IDENTITIES.items()
    )


def _magnitude(node: Node) -> float:
    sizes = np.abs(node.value.astype(np.promote_types(node.value.dtype, np.float32)))
    return float(sizes.sum(dtype=float, where=np.isfinite(sizes)) / max(sizes.size, 1))


def _telling(nodes: set[Node]) -> set[Node]:
    """The nodes that are not all zeros. Zeros can match even where their operands differ."""
    return {node for node in nodes if node.value.any()}


def _with_ancestors(nodes: list[Node], chosen: set[Node]) -> set[Node]:
    found = set(chosen)
    for node in reversed(nodes):
        if node in found:
            found.update(node.parents)
    return found
