"""What a gradient report shows to be wrong."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxpool._sites.kinds import REDUCTIONS, declaration
from jaxpool._sites.search import Site
from jaxpool._stored import Stored
from jaxpool._tools.report.arguments import GradientChecks
from jaxpool._tools.report.dead import dead_units
from jaxpool._tools.report.origin import Origin
from jaxpool._tools.report.summary import Row
from jaxpool._tools.report.visits import Visit

_LARGEST_RATIO = 100_000


@dataclasses.dataclass(frozen=True)
class Finding(metaclass=Stored):
    """One thing that is wrong with a gradient. It prints as its kind and its text.

    Attributes:
        kind: `"non_finite_value"`, `"non_finite_gradient"`, `"dead"`, `"vanishing"` or
            `"exploding"`.
        site: Where it shows first, or `None` if it shows at no site.
        text: What was seen, and what to look for.
        source: `"file:line"` in your code. For a NaN or an infinity, that is where it was born,
            which only an eager report knows; otherwise it is the site's. It may be `None`.
        operation: What runs there, such as `"sqrt"`; or an argument, as in `"args[1]"`.
    """

    kind: str
    site: Site | None
    text: str
    source: str | None
    operation: str | None

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


# A finding, and where a plot marks it.
Marked = tuple[Finding, Visit | None]


def _at_site(kind: str, visit: Visit, text: str) -> Marked:
    return Finding(kind, visit.site, text, visit.site.source, visit.site.kind), visit


def diagnose(
    loss: Any,
    checks: GradientChecks | None,
    rows: Sequence[Row],
    visits: list[Visit],
    feature_axis: int,
) -> list[Marked]:
    """A NaN or an infinity counts only if it reaches the loss, or a gradient that was checked."""

    def dead(visits: list[Visit]) -> list[Marked]:
        return [_at_site("dead", *pair) for pair in dead_units(visits, feature_axis)]

    origin = checks.origin if checks else None
    if not np.isfinite(loss).all():
        visit, seen = next(_non_finite_values(visits), (None, ""))
        finding = _born("non_finite_value", "The loss is NaN or infinite.", origin, visit, seen)
        # What lies behind it, and every gradient that comes back through it, is a consequence.
        return [finding, *dead(visits[: visits.index(visit)] if visit else visits)]

    findings = []
    visit, seen = next(_non_finite_gradients(visits), (None, ""))
    if checks and not checks.are_finite:
        what = f"The loss is finite, but its gradient in {checks.not_finite()} is not."
        findings.append(_born("non_finite_gradient", what, origin, visit, seen))
    elif visit and not (checks and checks.names) and _count(visits[0].grad_input):
        # With no argument to check, the input of the first site stands for the parameters.
        text = f"{seen} To find the line, pass the parameters as the first argument."
        findings.append((Finding("non_finite_gradient", visit.site, text, None, None), visit))
    trends = itertools.chain(_underflows(checks, rows, visits), _trends(visits))
    return [*findings, *dead(visits), *itertools.islice(trends, 1)]


def _born(kind: str, what: str, origin: Origin | None, visit: Visit | None, seen: str) -> Marked:
    """`seen` says what the sites show, which is all that is known without an `origin`."""
    site = visit.site if visit else None
    if origin is not None:
        return Finding(kind, site, f"{what} {origin}", origin.source, origin.operation), visit
    hint = "A report that is made outside jit and vmap would name the line where it arose."
    return Finding(kind, site, " ".join(filter(None, [what, seen, hint])), None, None), visit


def _underflows(
    checks: GradientChecks | None, rows: Sequence[Row], visits: list[Visit]
) -> Iterator[Marked]:
    flags = [] if checks is None else [np.any(flag) for flag in checks.underflows]
    sites = {row.site for row, flag in zip(rows, flags, strict=False) if flag}
    advice = (
        "underflows to 0, in a dtype of short range such as float16. Scale the loss up and the "
    )
    advice += "gradient down again, or use bfloat16."
    for visit in (visit for visit in reversed(visits) if visit.site in sites):
        yield _at_site("vanishing", visit, f"Most of the gradient at {visit.site} {advice}")
    for name in itertools.compress(checks.names if checks else (), flags[len(rows) :]):
        text = f"Most of the gradient in {name} {advice}"
        yield Finding("vanishing", None, text, None, name), None


def _count(array: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isfinite(array)))


def _non_finite_values(visits: list[Visit]) -> Iterator[tuple[Visit, str]]:
    for earlier, visit in itertools.pairwise([None, *visits]):
        assert visit is not None
        # Padding and masks for a maximum are written as an infinity that cannot win.
        picks, x = declaration(visit.site.kind).picks, visit.input
        if picks and not _count(visit.output):
            x = x[x != (-np.inf if picks == "max" else np.inf)]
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
        yield visit, text


def _non_finite_gradients(visits: list[Visit]) -> Iterator[tuple[Visit, str]]:
    for later, visit in itertools.pairwise([None, *reversed(visits)]):
        assert visit is not None
        if _count(visit.grad_output):
            where = f"between {visit} and {later or 'the loss'}. Look there for a root, a norm, a "
            where += "logarithm or a division at 0, also on the unused side of a jnp.where."
        elif _count(visit.grad_input):
            where = f"within {visit}, whose grad_output is finite."
        else:
            continue
        yield visit, f"The gradient turns NaN or infinite {where}"


def _trends(visits: list[Visit]) -> Iterator[Marked]:
    # A mean divides its gradient among many elements, which changes the norm and does no harm.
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
        yield _at_site(kind, visit, text)
