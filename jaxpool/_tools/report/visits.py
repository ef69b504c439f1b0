"""The few numbers on which findings rest, for each site and each step of the scans around it.

They are computed in NumPy for a report's findings, and in JAX for a summary.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._sites.kinds import declaration
from jaxpool._sites.search import Site
from jaxpool._stored import Stored
from jaxpool._tools.report.rows import Row, has_units


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Visit(metaclass=Stored):
    """A site, at one step of the scans around it. The axes of a `vmap` count as examples."""

    site: Site = dataclasses.field(metadata={"static": True})
    # As in `Row`. The axis is `None` at a site that has no units.
    loops: tuple[tuple[int, bool], ...] = dataclasses.field(metadata={"static": True})
    ends: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    feature_axis: int | None = dataclasses.field(metadata={"static": True})
    step: tuple[Any, ...]
    taken: Any
    # The Euclidean norm of `grad_output`, and whether the output is all zero.
    norm: Any
    is_silent: Any
    # How many entries are NaN or infinite. The padding of a maximum or a minimum does not count.
    bad_inputs: Any
    bad_outputs: Any
    bad_grad_inputs: Any
    bad_grad_outputs: Any
    # How many positions are judged, and how many examples they lie in.
    positions: Any = 0
    examples: Any = 0
    # How many features have a slope at none of those positions, and at all of them.
    dead: Any = 0
    always_on: Any = 0
    is_constant: Any = False

    @property
    def features(self) -> int:
        return 0 if self.feature_axis is None else self.site.input_shape[self.feature_axis]

    def __str__(self) -> str:
        return f"{self.site}{in_steps([self])}"


def in_steps(visits: Sequence[Visit]) -> str:
    steps = [".".join(map(str, visit.step)) for visit in visits if visit.step]
    listed = ", ".join(steps[:8] + ["..."] * (len(steps) > 8))
    return f" (step{'s' * (len(steps) > 1)} {listed} of its scan)" if steps else ""


def measured(rows: Sequence[Row], feature_axis: int | None, xp: Any) -> Iterator[Visit]:
    """All the visits of each row in one: its numbers have an axis for each scan."""
    for row, passes in zip(rows, _passing(rows), strict=True):
        rank, outer = len(row.site.input_shape), row.taken.ndim
        steps = tuple(range(outer - len(row.loops), outer))
        axis = row.feature_axis if feature_axis is None else feature_axis
        own = axis % rank - rank if has_units(row.site) and -rank <= axis < rank else None
        # Features come first in a single image, and in a batch that weights multiply from the left.
        through_examples = 1 if own != -rank else 2 if row.follows_a_product else 0
        layout = steps, own, outer + through_examples, declaration(row.site.kind).picks
        arrays = row.input, row.output, row.grad_input, row.grad_output, passes, row.taken
        numbers = (_compiled_numbers if xp is jnp else _numbers)(xp, layout, *arrays)
        yield Visit(row.site, row.loops, row.ends, own, *numbers)


def _passing(rows: Sequence[Row]) -> list[Any]:
    """Where each activation has a slope, or a neighbouring ReLU of the opposite input passes on.

    A parametric ReLU may be written as `relu(x) - slope * relu(-x)`. Its unit is alive if either
    of the two passes a gradient.
    """
    passes: list[Any] = [row.has_slope for row in rows]
    for i, (first, second) in enumerate(itertools.pairwise(rows)):
        are_relus = {first.site.kind, second.site.kind} <= {"relu", "relu6"}
        if are_relus and jax.typeof(first.input) == jax.typeof(second.input):
            is_opposite = first.input == -second.input
            passes[i] = passes[i] | (is_opposite & (second.grad_input != 0))
            passes[i + 1] = passes[i + 1] | (is_opposite & (first.grad_input != 0))
    return passes


def norm(xp: Any, arrays: Any, kept: tuple[int, ...] = ()) -> Any:
    """The Euclidean norm over all but the `kept` axes. A tiny or huge square fits no float."""
    norms = []
    for array in jax.tree.leaves(arrays):
        sizes = abs(array.astype(np.promote_types(array.dtype, np.float32)))
        axes = tuple(axis for axis in range(array.ndim) if axis not in kept)
        peak = xp.max(sizes, axes, keepdims=True, initial=0)
        scale = xp.where((peak > 0) & xp.isfinite(peak), xp.sqrt(peak), 1)
        total = xp.square(sizes / scale / scale).sum(axes, keepdims=True)
        norms.append(xp.squeeze(xp.sqrt(total) * scale * scale, axes))
    return functools.reduce(xp.hypot, norms)


@np.errstate(all="ignore")
def _numbers(
    xp: Any, layout: Any, x: Any, y: Any, grad_x: Any, grad_y: Any, passes: Any, taken: Any
) -> list[Any]:
    """The fields of a `Visit`, from `step` on."""
    steps, feature_axis, example_axes, picks = layout

    def others(array: Any) -> tuple[int, ...]:
        return tuple(axis for axis in range(array.ndim) if axis not in steps)

    def count(flags: Any) -> Any:
        return sum(each.sum(others(each)) for each in jax.tree.leaves(flags))

    bad = [count(jax.tree.map(lambda a: ~xp.isfinite(a), each)) for each in (x, y, grad_x, grad_y)]
    if picks:
        # Padding and masks are written as an infinity that cannot win.
        bad[0] -= (bad[1] == 0) * count(x == (-np.inf if picks == "max" else np.inf))
    step = tuple(xp.indices([taken.shape[axis] for axis in steps]))
    is_silent = count(jax.tree.map(lambda a: a != 0, y)) == 0
    numbers = [step, count(taken) > 0, norm(xp, grad_y, steps), is_silent, *bad]
    if feature_axis is None or 0 in x.shape:
        return numbers

    def anywhere(flags: Any, axes: Any) -> Any:
        return flags.any(axes, keepdims=True)

    along = tuple(axis for axis in others(x) if axis != x.ndim + feature_axis)
    varies = anywhere(x.max(along, keepdims=True) != x.min(along, keepdims=True), feature_axis)
    # Padding gets no gradient, so it is not judged. But no position may get one just because every
    # feature is dead, as before a square.
    is_reached = anywhere(grad_y != 0, feature_axis)
    is_judged = is_reached | (varies & ~anywhere(is_reached | passes, others(x)))
    examples = is_judged.any(tuple(range(example_axes, x.ndim)), keepdims=True)
    dead, always_on = (
        anywhere(is_judged, along) & ~anywhere(is_judged & each, along)
        for each in (passes, ~passes)
    )
    return [*numbers, *map(count, (is_judged, examples, dead, always_on)), count(varies) == 0]


_compiled_numbers = jax.jit(_numbers, static_argnums=(0, 1))


def _at(visits: Visit, place: Any) -> Visit:
    return jax.tree.map(lambda a: a.ravel()[place] if np.ndim(a) else a, visits)


def every_step(visits: Visit) -> list[Visit]:
    return [_at(visits, place) for place in range(np.size(visits.taken))]


def telling_steps(visits: Visit) -> list[Visit]:
    """The few steps that a summary keeps: those at which each kind of finding would show."""
    if not (visits.loops and np.size(visits.taken)):
        return [] if visits.loops else [visits]
    time = jnp.arange(visits.taken.size).reshape(visits.taken.shape)
    time = jnp.flip(time, [i for i, (_, backwards) in enumerate(visits.loops) if backwards])
    has_norm = (visits.norm > 0) & jnp.isfinite(visits.norm)
    candidates = [
        (has_norm, time),
        (has_norm, visits.norm),
        (has_norm, -visits.norm),
        (visits.taken, visits.dead),
        (visits.bad_inputs + visits.bad_outputs > 0, -time),
        (visits.bad_grad_inputs + visits.bad_grad_outputs > 0, time),
    ]
    return [_at(visits, jnp.where(ok, key, -np.inf).argmax()) for ok, key in candidates]


def in_order(visits: Sequence[Visit]) -> list[Visit]:
    """Those that ran, each once, in the order of the forward pass. A scan's sites take turns."""

    def time(visit: Visit) -> tuple[tuple[int, int], ...]:
        pairs = zip(visit.loops, map(int, visit.step), strict=True)
        return *((first, -i if backwards else i) for (first, backwards), i in pairs), (
            visit.site.index,
            0,
        )

    by_time = {time(visit): visit for visit in visits if visit.taken}
    return [by_time[key] for key in sorted(by_time)]
