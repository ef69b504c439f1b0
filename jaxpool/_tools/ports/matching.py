"""Finding, from the nodes that match, where a port starts to differ from torch."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxpool._stored import Stored
from jaxpool._tools.ports.pairing import Pairs
from jaxpool._tools.ports.recording import Node

# torch operations that can leave their input almost unchanged, so that values cannot identify them.
# Each has the words that mark the same operation in the names of JAX's functions.
_NEAR_IDENTITIES = {"norm": ("norm", "mean", "var"), "dropout": ("drop", "where", "select")}
# Rounding explains an error of this many epsilons, or of this many times that of the operands.
EPSILONS, _GROWTH = 16, 10


@dataclasses.dataclass(frozen=True)
class FirstDifference(metaclass=Stored):
    """Where the values of a port part from torch's, and do not meet them again.

    Attributes:
        layer: The innermost torch module that was running, by its name in the `named_modules()` of
            the outermost; `""` for the outermost itself, or if none was running.
        operation: The name of the torch function.
        source: `"file:line"` in the JAX code.
    """

    layer: str
    operation: str
    source: str


class Parting(NamedTuple):
    """The torch node at which the two sides part, and its JAX version."""

    theirs: Node
    ours: Node
    # Whether `theirs` is torch's last node and has a match, so that the port is wrong after it.
    is_after: bool = False


class Matching:
    """The pairs of nodes whose errors are `negligible`, or are explained by rounding.

    A small mistake, such as a wrong epsilon, can stay within the tolerance for many layers. It
    shows where it is made, as a jump in the error. A `floor` takes the place of the rounding that
    each pair's dtypes explain.
    """

    def __init__(
        self, pairs: Pairs, ours: list[Node], negligible: float, floor: float | None
    ) -> None:
        self._theirs, self._ours = list(pairs), ours
        self._matches: dict[Node, set[Node]] = {}
        # The torch nodes that agree within the tolerance, but whose error jumped.
        self.drifted: set[Node] = set()
        # For each torch node, the largest error among its ancestors.
        self.inherited: dict[Node, float] = {}
        rounding: dict[Node, float] = {}
        for node, matches in pairs.items():
            inherited = max((rounding[parent] for parent in node.parents), default=0.0)
            limit = max(negligible, _GROWTH * inherited)
            errors = {
                other: match.error
                for other, match in matches.items()
                if match.error <= max(limit, floor or EPSILONS * _epsilon(node, other))
            }
            self._matches[node], self.inherited[node] = set(errors), inherited
            rounding[node] = max(inherited, min(errors.values(), default=0.0))
            if matches and not errors:
                self.drifted.add(node)

    def first_difference(self, outputs: Sequence[Node]) -> Parting | None:
        """The first torch node that leads to `outputs` and has no match, and its JAX version."""
        needed = _with_ancestors(self._theirs, outputs)
        lost = _lost(self._theirs, {node for node in needed if self._matches[node]})
        ours_lost = _lost(self._ours, set().union(*self._matches.values()))

        theirs = next((node for node in lost if node in needed), None)
        is_after = theirs is None
        if theirs is None:
            # The port does more after torch's last node, or only returns it in another shape.
            theirs = next((node for node in outputs if node.parents), None)
            inputs = self._matches[theirs] if theirs else set()
        else:
            inputs = self._matches_before(theirs)
        computed = [node for node in self._ours if node.parents]
        readers = [node for node in ours_lost if inputs.intersection(node.parents)]
        # If the port leaves the operation out, point at the last value that it got right.
        last_right = [node for node in reversed(computed) if node in inputs]
        ours = next(iter([*readers, *last_right, *ours_lost, *computed]), None)
        if theirs is None or ours is None:
            return None
        if is_after:
            return Parting(theirs, ours, is_after)
        # A JAX norm or dropout that changes almost nothing matches the input of torch's operation.
        for node in last_right:
            if inputs.intersection(node.parents) and _may_be_idle_version(node, theirs):
                return Parting(theirs, node)
        return Parting(self._near_identity(theirs, ours) or theirs, ours)

    def _matches_before(self, node: Node) -> set[Node]:
        """The JAX nodes that match the nearest ancestors of `node` that are data."""
        seen: set[Node] = set()
        nodes = set(node.parents)
        while nodes:
            if matches := {m for each in nodes if each.is_data for m in self._matches[each]}:
                return matches
            seen |= nodes
            nodes = {parent for each in nodes for parent in each.parents} - seen
        return set()

    def _near_identity(self, theirs: Node, ours: Node) -> Node | None:
        """The norm or dropout just before `theirs`, if it changed nothing and `ours` is its port.

        An untrained batch norm, or a dropout in `eval`, returns its input. It then has a match
        even where its port is wrong, and the next operation would be blamed.
        """
        for node in theirs.parents:
            is_identity = any(self._matches[node] & self._matches[p] for p in node.parents)
            if is_identity and _may_be_idle_version(ours, node):
                return node
        return None


def _epsilon(*nodes: Node) -> float:
    return max(float(jnp.finfo(node.value.dtype).eps) for node in nodes)


def _may_be_idle_version(ours: Node, theirs: Node) -> bool:
    """Whether the names of both nodes suggest the same entry of `_NEAR_IDENTITIES`."""
    clues = " ".join([ours.operation, *ours.functions]).lower()
    return any(
        name in theirs.operation and any(word in clues for word in words)
        for name, words in _NEAR_IDENTITIES.items()
    )


def _lost(nodes: list[Node], matched: set[Node]) -> list[Node]:
    """The computed nodes with no match, and none among their descendants; those of data first."""
    fine = matched | _with_ancestors(nodes, filter(_shows_its_operands_agree, matched))
    lost = [node for node in nodes if node.parents and node not in fine]
    return sorted(lost, key=lambda node: not node.is_data)


def _shows_its_operands_agree(matched: Node) -> bool:
    """A mask, or an array of one value such as a dead ReLU's, matches whatever its operands are."""
    value = matched.value
    if not matched.is_data or not value.any():
        return False
    return value.size == 1 or bool((value != value.flat[0]).any())


def _with_ancestors(nodes: list[Node], chosen: Iterable[Node]) -> set[Node]:
    found = set(chosen)
    for node in reversed(nodes):
        if node in found:
            found.update(node.parents)
    return found
