"""What a gradient report shows to be wrong."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxpool._arguments.checks import holds_tracer
from jaxpool._sites.kinds import REDUCTIONS
from jaxpool._sites.search import Site
from jaxpool._stored import Stored
from jaxpool._tools.report.arguments import GradientChecks
from jaxpool._tools.report.dead import dead_units
from jaxpool._tools.report.origin import Origin
from jaxpool._tools.report.visits import Visit

_LARGEST_RATIO = 100_000
# A gradient that is this many times that of all the later ends is not on their branch of the loss.
_BRANCH_RATIO = 100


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
        path: The module that runs it, as in `Site.path`; `None` for an argument, or if unknown.
    """

    kind: str
    site: Site | None
    text: str
    source: str | None
    operation: str | None
    path: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


# A finding, and where a plot marks it.
Marked = tuple[Finding, Visit | None]


def check_is_concrete(name: str, result: Any) -> None:
    if holds_tracer(result):
        raise TypeError(
            f"findings and plot need concrete values, and this {name} is traced. Return "
            "report.summary() from the jitted function, and call findings on that."
        )


def _at_site(kind: str, visit: Visit, text: str) -> Marked:
    site = visit.site
    return Finding(kind, site, text, site.source, site.kind, site.path), visit


def diagnose(
    loss: Any, checks: GradientChecks | None, visits: list[Visit], sites: Sequence[Site] = ()
) -> list[Marked]:
    """A NaN or an infinity counts only if it reaches the loss, or a gradient that was checked.

    `sites` are those for which `checks` has flags of underflow.
    """

    def dead(visits: list[Visit]) -> list[Marked]:
        return [_at_site("dead", *pair) for pair in dead_units(visits)]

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
    elif visit and not (checks and checks.names) and visits[0].bad_grad_inputs:
        # With no argument to check, the input of the first site stands for the parameters.
        text = f"{seen} To find the line, pass the parameters as the first argument."
        findings.append((Finding("non_finite_gradient", visit.site, text, None, None), visit))
    trends = itertools.chain(_underflows(checks, sites, visits), _trends(visits))
    return [*findings, *dead(visits), *itertools.islice(trends, 1)]


def _born(kind: str, what: str, origin: Origin | None, visit: Visit | None, seen: str) -> Marked:
    """`seen` says what the sites show, which is all that is known if no operation is named."""
    site = visit.site if visit else None
    if origin and origin.operation:
        place = origin.source, origin.operation, origin.path
        return Finding(kind, site, f"{what} {origin}", *place), visit
    hint = (
        origin or "A report that is made outside jit and vmap would name the line where it arose."
    )
    return Finding(kind, site, " ".join(filter(None, [what, seen, str(hint)])), None, None), visit


def _underflows(
    checks: GradientChecks | None, sites: Sequence[Site], visits: list[Visit]
) -> Iterator[Marked]:
    flags = [] if checks is None else [np.any(flag) for flag in checks.underflows]
    flagged = set(itertools.compress(sites, flags))
    advice = (
        "underflows to 0, in a dtype of short range such as float16. Scale the loss up and the "
        "gradient down again, or use bfloat16."
    )
    for visit in (visit for visit in reversed(visits) if visit.site in flagged):
        yield _at_site("vanishing", visit, f"Most of the gradient at {visit.site} {advice}")
    for name in itertools.compress(checks.names if checks else (), flags[len(sites) :]):
        text = f"Most of the gradient in {name} {advice}"
        yield Finding("vanishing", None, text, None, name), None


def _non_finite_values(visits: list[Visit]) -> Iterator[tuple[Visit, str]]:
    for earlier, visit in itertools.pairwise([None, *visits]):
        assert visit is not None
        if count := visit.bad_inputs:
            where = (
                f"after {earlier}" if earlier else "in the data, the parameters or a first layer"
            )
            text = f"The input of {visit} has {count:,} NaN or infinite values. They came from "
            text += f"before it: look {where}."
        elif count := visit.bad_outputs:
            text = f"The output of {visit} has {count:,} NaN or infinite values. They arose "
            text += "there: its input is finite."
        else:
            continue
        yield visit, text


def _non_finite_gradients(visits: list[Visit]) -> Iterator[tuple[Visit, str]]:
    for later, visit in itertools.pairwise([None, *reversed(visits)]):
        assert visit is not None
        if visit.bad_grad_outputs:
            where = f"between {visit} and {later or 'the loss'}. Look there for a root, a norm, a "
            where += "logarithm or a division at 0, also on the unused side of a jnp.where."
        elif visit.bad_grad_inputs:
            where = f"within {visit}, whose grad_output is finite."
        else:
            continue
        yield visit, f"The gradient turns NaN or infinite {where}"


def _trends(visits: list[Visit]) -> Iterator[Marked]:
    # A mean divides its gradient among many elements, which changes the norm and does no harm.
    going_back = (visit for visit in reversed(visits) if visit.site.kind not in REDUCTIONS)
    finite = itertools.takewhile(lambda visit: np.isfinite(visit.norm), going_back)
    # For each end, the visit nearest the loss on its branch. A site is compared with the strongest
    # of its branches, so a term of the loss that has a small weight is no measure for the others.
    by_end: dict[int, Visit] = {}
    # For each end, the largest norm so far on its branch.
    largest: dict[int, float] = {}
    for visit in (visit for visit in finite if visit.norm):
        ends, index = visit.ends or (-1,), visit.site.index
        later = [end for end in ends if end in by_end]
        nearest = max((by_end[end] for end in later), key=lambda each: each.norm, default=visit)
        jump = _BRANCH_RATIO * max((largest[end] for end in later), default=0)
        # It goes past the later ends, and dwarfs them, but not the loss's own gradient, which is 1.
        if index in ends and index not in by_end and jump < visit.norm < _LARGEST_RATIO:
            nearest = visit
        by_end = dict.fromkeys(ends, nearest) | by_end
        largest |= {end: max(largest.get(end, 0), float(visit.norm)) for end in ends}
        if visit.norm < nearest.norm / _LARGEST_RATIO:
            kind, mend = "vanishing", "small weights and saturated activations"
        elif visit.norm / _LARGEST_RATIO > nearest.norm:
            kind, mend = "exploding", "large weights and missing normalisation"
        else:
            continue
        text = f"The gradient's norm is {visit.norm:.2g} at {visit}, and {nearest.norm:.2g} at "
        text += f"{nearest}, nearest the loss. Look between them for {mend}."
        yield _at_site(kind, visit, text)
