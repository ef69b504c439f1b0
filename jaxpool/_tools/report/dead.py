"""Finding the activations at which too many units pass no gradient."""

from collections.abc import Iterator

from jaxpool._sites.search import Site
from jaxpool._tools.report.visits import Visit, in_steps

# With few examples, a healthy unit may well be silent on all of them.
_MANY_EXAMPLES, _FEWEST_EXAMPLES = 16, 8


def _are_too_many_dead(visit: Visit) -> bool:
    if visit.positions < _FEWEST_EXAMPLES:
        return False
    if visit.examples < _FEWEST_EXAMPLES:
        # The positions of one image are much alike: half of a trained layer may ignore it.
        return visit.dead == visit.features
    # A deep, healthy network treats all examples much alike. About as many of its ReLUs are then
    # always on as always off, and neither share reaches a half.
    is_balanced = visit.site.kind in ("relu", "relu6") and 4 * visit.always_on >= visit.dead
    if is_balanced or visit.examples < _MANY_EXAMPLES:
        return 2 * visit.dead >= visit.features
    return 3 * visit.dead > visit.features


def dead_units(visits: list[Visit]) -> Iterator[tuple[Visit, str]]:
    """For each site with too many dead features: its worst visit, and what to say of it."""
    by_site: dict[Site, list[Visit]] = {}
    # For a site whose input does not vary, an earlier one that gives only zeros.
    causes: dict[Site, Visit | None] = {}
    first_silent = None
    for visit in (visit for visit in visits if visit.feature_axis is not None):
        # Behind a layer that is all dead, every example looks the same. That is a consequence.
        if _are_too_many_dead(visit) and not (by_site and visit.is_constant):
            by_site.setdefault(visit.site, []).append(visit)
            causes.setdefault(visit.site, first_silent if visit.is_constant else None)
        if first_silent is None and visit.is_silent:
            first_silent = visit

    for site, found in by_site.items():
        worst = max(found, key=lambda visit: visit.dead)
        text = f"At {site}{in_steps(found)}, {worst.dead} of {worst.features} features"
        text += (
            f"{axis_note(site, worst.feature_axis)} pass under a thousandth of any gradient, in "
        )
        text += "the 1 example. " if worst.examples == 1 else f"all {worst.examples} examples. "
        if causes[site]:
            text += f"Its input does not vary, since {causes[site]} gives only zeros."
        else:
            text += "Look at the bias and the scale of the layer before it, and the learning rate."
        yield worst, text


def axis_note(site: Site, feature_axis: int | None) -> str:
    """Nothing for the last axis, which is the usual one."""
    return (
        ""
        if feature_axis is None or feature_axis == -1
        else f" (axis {len(site.input_shape) + feature_axis})"
    )
