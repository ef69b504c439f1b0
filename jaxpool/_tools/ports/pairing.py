"""Pairing torch's nodes with JAX's by value, with a bounded number of tries for each.

The sides need not have the same structure: one may fuse or split what the other does, and hold its
axes in another order.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxpool._arguments import dtypes
from jaxpool._tools.ports.recording import Node
from jaxpool._tools.ports.tolerances import Tolerances, relative_error

# A torch node is tried against at most this many JAX nodes.
_CANDIDATES = 48
# Of those, at most this many have one fingerprint, as the states of a loop that has settled do.
_COPIES = 16
_SAMPLE = 64


class Match(NamedTuple):
    # torch's value, in the layout of the JAX node.
    value: np.ndarray
    error: float


# For each of torch's nodes, the JAX nodes that equal it.
Pairs = dict[Node, dict[Node, Match]]


def pair_nodes(theirs: list[Node], ours: list[Node], tolerances: Tolerances) -> Pairs:
    index = _Index(ours)
    pairs: Pairs = {node: {} for node in theirs}
    for position, node in enumerate(theirs):
        if not dtypes.is_float(node.value.dtype):
            continue
        fingerprint = _fingerprint(node.value)
        nearby = index.nearest_first(node.value.size, fingerprint, position / len(theirs))
        for its_fingerprint, other in itertools.islice(nearby, _CANDIDATES):
            if match := _match(other.value, node.value, (its_fingerprint, fingerprint), tolerances):
                pairs[node][other] = match
            # A match costs far more than a miss, and in a loop that settles every try is one.
            if len(pairs[node]) == _COPIES:
                break
    return pairs


def least_error(theirs: Node, ours: list[Node]) -> float:
    """How near the likeliest JAX nodes come to a torch node, within the tolerance or not."""
    value, index = theirs.value, _Index([n for n in ours if n.value.size == theirs.value.size])
    nearby = itertools.islice(index.nearest_first(value.size, _fingerprint(value), 0), _COPIES)
    layouts = ((n.value, moved) for _, n in nearby for moved in _layouts(value, n.value.shape))
    return min((relative_error(a, b.reshape(a.shape)) for a, b in layouts), default=np.inf)


def torchs_values(pairs: Pairs) -> dict[int, np.ndarray]:
    """Map the number of each matched JAX node to the closest torch value that matches it."""
    best: dict[int, Match] = {}
    for matches in pairs.values():
        for node, match in matches.items():
            if node.number not in best or match.error < best[node.number].error:
                best[node.number] = match
    return {number: match.value for number, match in best.items()}


def _fingerprint(value: np.ndarray) -> float:
    """A number that does not depend on the order of the elements.

    The mean magnitude would be the same for every softmax, and would be swamped by a mask's -1e9.
    """
    logs = np.log1p(np.abs(value.astype(float)))
    # Rounded, so that the order of the sum does not show either.
    return float(f"{logs.sum(where=np.isfinite(logs)) / max(value.size, 1):.9g}")


class _Index:
    """JAX's float nodes, by size and then by fingerprint."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._positions: dict[int, dict[float, list[int]]] = {}
        for position, node in enumerate(nodes):
            if dtypes.is_float(node.value.dtype):
                of_size = self._positions.setdefault(node.value.size, {})
                of_size.setdefault(_fingerprint(node.value), []).append(position)
        self._sorted = {size: sorted(of_size) for size, of_size in self._positions.items()}

    def nearest_first(
        self, size: int, fingerprint: float, progress: float
    ) -> Iterator[tuple[float, Node]]:
        """Among equal nodes, it takes the last, and those about `progress` of the way through."""
        for found in _nearest(self._sorted.get(size, []), fingerprint, _CANDIDATES):
            positions = self._positions[size][found]
            chosen = {*_nearest(positions, progress * len(self._nodes), _COPIES - 1), positions[-1]}
            yield from ((found, self._nodes[position]) for position in sorted(chosen))


def _nearest(ascending: list[Any], target: float, count: int) -> list[Any]:
    middle = bisect.bisect(ascending, target)
    around = ascending[max(middle - count, 0) : middle + count]
    return sorted(around, key=lambda each: abs(each - target))[:count]


def _match(
    ours: np.ndarray, theirs: np.ndarray, fingerprints: tuple[float, float], tolerances: Tolerances
) -> Match | None:
    # Most candidates fail on the fingerprint or on a few elements, which are cheap to compare.
    rtol = max(tolerances.relative(ours.dtype), tolerances.relative(theirs.dtype))
    if not math.isclose(*fingerprints, rel_tol=max(10 * rtol, 1e-3)):
        return None
    places = _sample_places(ours.size)
    sample = ours.flat[places].astype(float)
    sizes = np.abs(np.nan_to_num(sample, posinf=0, neginf=0))
    slack = 0.5 * sizes.max(initial=0)
    for moved in _layouts(theirs, ours.shape):
        with np.errstate(invalid="ignore"):
            is_far = slack and (np.abs(sample - moved.flat[places].astype(float)) > slack).any()
        if not is_far and tolerances.match(ours, laid_out := moved.reshape(ours.shape)):
            return Match(laid_out, relative_error(ours, laid_out))
    return None


@functools.lru_cache(maxsize=64)
def _sample_places(size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, max(size, 1), _SAMPLE * bool(size))


def _layouts(theirs: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """`theirs` with its axes in each order that could be that of a JAX array of `shape`."""
    squeezed, wanted = theirs.squeeze(), tuple(n for n in shape if n != 1)
    yield theirs
    if theirs.ndim > 2:
        yield np.moveaxis(theirs, 1, -1)
    if sorted(squeezed.shape) == sorted(wanted) and squeezed.ndim <= 5:
        # The first order leaves the axes as they are, which was tried above.
        orders = itertools.islice(itertools.permutations(range(squeezed.ndim)), 1, None)
        yield from (moved for moved in map(squeezed.transpose, orders) if moved.shape == wanted)
