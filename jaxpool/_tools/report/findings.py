"""What a gradient report shows to be wrong."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxpool._sites.kinds import REDUCTIONS
from jaxpool._sites.search import Site
from jaxpool._stored import stored
from jaxpool._tools.report.summary import Row, own_feature_axis

_LARGEST_RATIO = 100_000
# How many gradients a feature must get, on average, before its silence says something.
_MANY_EXAMPLES, _FEWEST_EXAMPLES = 16, 8


@stored
@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a gradient. It prints as its kind and its text.

    Attributes:
        kind: `"non_finite_value"`, `"non_finite_gradient"`, `"dead"`, `"vanishing"` or
            `"exploding"`.
        site: Where it shows first.
        text: What was seen, and what to look for.
    """

    kind: str
    site: Site
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclasses.dataclass(frozen=True, eq=False)
class Visit:
    """A site, at one step of the scans around it. The axes of a `vmap` count as examples."""

    site: Site
    step: tuple[int, ...]
    input: np.ndarray
    output: np.ndarray
    grad_input: np.ndarray
    grad_output: np.ndarray

    @functools.cached_property
    def norm(self) -> float:
        """Of `grad_output`."""
        sizes = np.abs(self.grad_output.astype(float))
        peak = sizes.max(initial=0)
        return float(peak * np.linalg.norm(sizes / peak) if 0 < peak < np.inf else peak)

    def __str__(self) -> str:
        return f"{self.site}{_in_steps([self])}"


def _in_steps(visits: Sequence[Visit]) -> str:
    steps = [".".join(map(str, visit.step)) for visit in visits if visit.step]
    listed = ", ".join(steps[:8] + ["..."] * (len(steps) > 8))
    return f" (step{'s' * (len(steps) > 1)} {listed} of its scan)" if steps else ""


def visits_in_order(rows: Sequence[Row]) -> list[Visit]:
    """As the forward pass makes them, so the sites in one scan take turns."""
    timed = []
    for row in jax.device_get(rows):
        examples = row.taken.ndim - len(row.loops)
        for step in np.ndindex(row.taken.shape[examples:]):
            at = (slice(None),) * examples + step
            if row.taken[at].any():
                arrays = (row.input, row.output, row.grad_input, row.grad_output)
                time = [
                    (first_site, -i if runs_backwards else i)
                    for (first_site, runs_backwards), i in zip(row.loops, step, strict=True)
                ]
                visit = Visit(row.site, step, *(_part(array, at) for array in arrays))
                timed.append(([*time, (row.site.index, 0)], visit))
    return [visit for _, visit in sorted(timed, key=lambda pair: pair[0])]


def _part(array: Any, at: tuple[Any, ...]) -> np.ndarray:
    part = np.stack([each[at] for each in array]) if isinstance(array, tuple) else array[at]
    return np.asarray(part, np.promote_types(part.dtype, np.float32))


Marked = tuple[Finding, Visit]


def diagnose(visits: list[Visit], feature_axis: int) -> list[Marked]:
    if value := next(_non_finite_values(visits), None):
        # What lies behind it, and every gradient that comes back through it, is a consequence.
        return [value, *_dead(visits[: visits.index(value[1])], feature_axis)]
    gradient = itertools.islice(_non_finite_gradients(visits), 1)
    return [*gradient, *_dead(visits, feature_axis), *itertools.islice(_trends(visits), 1)]


def _count(array: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isfinite(array)))


def _non_finite_values(visits: list[Visit]) -> Iterator[Marked]:
    for earlier, visit in itertools.pairwise([None, *visits]):
        assert visit is not None
        # An infinity that cannot win is how padding and masks are written for a maximum.
        kind, x = visit.site.kind, visit.input
        if not _count(visit.output) and ("max" in kind or "min" in kind):
            x = x[x != (-np.inf if "max" in kind else np.inf)]
        if count := _count(x):
            where = (
                f"after {earlier}" if earlier else "in the data, the parameters or a first layer"
            )
            text = f"The input of {visit} has {count:,} NaN or infinite values. They came from "
            text += f"before it: look {where}."
        elif count := _count(visit.output):
            text = f"The output of {visit} has {count:,} NaN or infinite values. They arose "
            text += "there: its input is finite."
        else:
            continue
        yield Finding("non_finite_value", visit.site, text), visit


def _non_finite_gradients(visits: list[Visit]) -> Iterator[Marked]:
    for later, visit in itertools.pairwise([None, *reversed(visits)]):
        assert visit is not None
        if _count(visit.grad_output):
            where = f"between {visit} and {later or 'the loss'}. Look there for a root, a norm, a "
            where += "logarithm or a division at 0, also on the unused side of a jnp.where."
        elif _count(visit.grad_input):
            where = f"within {visit}, whose grad_output is finite."
        else:
            continue
        text = f"Every site's values are finite, but the gradient turns NaN or infinite {where}"
        yield Finding("non_finite_gradient", visit.site, text), visit


def _dead(visits: list[Visit], feature_axis: int) -> Iterator[Marked]:
    by_site: dict[Site, list[tuple[Visit, int, int]]] = {}
    silent: dict[Site, Visit | None] = {}
    first_silent = None
    for visit in visits:
        axis = own_feature_axis(visit.site, feature_axis)
        if axis is None or not visit.input.size:
            continue
        x, arriving, leaving = (
            np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis])
            for a in (visit.input, visit.grad_output, visit.grad_input)
        )
        is_reached = arriving.any(0)
        reached, dead = is_reached.sum(), (is_reached & ~leaving.any(0)).sum()
        examples = np.count_nonzero(arriving) / max(reached, 1)
        # A deep, healthy network treats all examples much alike: about as many of its ReLUs are
        # always on as always off. Neither share reaches a half.
        always_on = (is_reached & ((leaving != 0) == (arriving != 0)).all(0)).sum()
        may_be_chance = examples < _MANY_EXAMPLES or (
            visit.site.kind in ("relu", "relu6") and 4 * always_on >= dead
        )
        is_dead = 2 * dead >= reached if may_be_chance else 3 * dead > reached
        # Behind a layer that is all dead, every example looks the same.
        is_constant = bool((x == x[0]).all())
        if is_dead and examples >= _FEWEST_EXAMPLES and not (by_site and is_constant):
            by_site.setdefault(visit.site, []).append((visit, dead, reached))
            silent.setdefault(visit.site, first_silent if is_constant else None)
        if first_silent is None and not visit.output.any():
            first_silent = visit

    for site, found in by_site.items():
        visit, dead, reached = max(found, key=lambda each: each[1] / each[2])
        text = f"At {site}{_in_steps([each[0] for each in found])}, {dead} of {reached} features "
        text += "pass no gradient for any example. "
        if silent[site]:
            text += f"Its input does not vary, since {silent[site]} gives only zeros."
        else:
            text += "Look at the bias and the scale of the layer before it, and the learning rate."
        yield Finding("dead", site, text), visit


def _trends(visits: list[Visit]) -> Iterator[Marked]:
    going_back = (visit for visit in reversed(visits) if visit.site.kind not in REDUCTIONS)
    finite = itertools.takewhile(lambda visit: np.isfinite(visit.norm), going_back)
    nearest = None
    for visit in (visit for visit in finite if visit.norm):
        nearest = nearest or visit
        if visit.norm * _LARGEST_RATIO < nearest.norm:
            kind, mend = "vanishing", "small weights and saturated activations"
        elif visit.norm > nearest.norm * _LARGEST_RATIO:
            kind, mend = "exploding", "large weights and missing normalisation"
        else:
            continue
        text = f"The gradient's norm is {visit.norm:.2g} at {visit}, and {nearest.norm:.2g} at "
        text += f"{nearest}, nearest the loss. Look between them for {mend}."
        yield Finding(kind, visit.site, text), visit
