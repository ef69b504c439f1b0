"""Finding the activations at which too many units pass no gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxpool._sites.search import Site
from jaxpool._tools.report.summary import own_feature_axis, passes_gradient
from jaxpool._tools.report.visits import Visit, in_steps

# With few examples, a healthy unit may well be silent on all of them.
_MANY_EXAMPLES, _FEWEST_EXAMPLES = 16, 8


class _Units(NamedTuple):
    """Counts of one visit's features."""

    visit: Visit
    # Those that get a gradient; and of them, those that never pass it on, and always do.
    reached: int
    dead: int
    always_on: int
    # How many examples bring a gradient, and how many gradients a feature gets on average.
    examples: int
    gradients: float
    is_constant: bool

    @property
    def are_too_many_dead(self) -> bool:
        if self.gradients < _FEWEST_EXAMPLES:
            return False
        if self.examples < _FEWEST_EXAMPLES:
            # The positions of one image are much alike: half of a trained layer may ignore it.
            return self.dead == self.reached
        # A deep, healthy network treats all examples much alike. About as many of its ReLUs are
        # then always on as always off, and neither share reaches a half.
        is_balanced = self.visit.site.kind in ("relu", "relu6") and 4 * self.always_on >= self.dead
        if is_balanced or min(self.examples, self.gradients) < _MANY_EXAMPLES:
            return 2 * self.dead >= self.reached
        return 3 * self.dead > self.reached


def _units(visit: Visit, axis: int) -> _Units:
    # Examples lie along the site's first axis, and along those of any `vmap` around the report.
    outer_axes = visit.input.ndim - len(visit.site.input_shape)
    example_axes = outer_axes + (axis != -len(visit.site.input_shape))
    examples = visit.grad_output.any(tuple(range(example_axes, visit.input.ndim))).sum()
    x, arriving, leaving = (
        np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis])
        for a in (visit.input, visit.grad_output, visit.passed_on)
    )
    is_reached, passes = arriving.any(0), passes_gradient(arriving, leaving)
    reached, dead = is_reached.sum(), (is_reached & ~passes.any(0)).sum()
    always_on = (is_reached & (passes == (arriving != 0)).all(0)).sum()
    gradients = np.count_nonzero(arriving) / max(reached, 1)
    return _Units(visit, reached, dead, always_on, examples, gradients, bool((x == x[0]).all()))


def dead_units(visits: list[Visit], feature_axis: int) -> Iterator[tuple[Visit, str]]:
    """For each site with too many dead features: its worst visit, and what to say of it."""
    by_site: dict[Site, list[_Units]] = {}
    # For a site whose input does not vary, an earlier one that gives only zeros.
    causes: dict[Site, Visit | None] = {}
    first_silent = None
    for visit in visits:
        axis = own_feature_axis(visit.site, feature_axis)
        if axis is None or not visit.input.size:
            continue
        units = _units(visit, axis)
        # Behind a layer that is all dead, every example looks the same. That is a consequence.
        if units.are_too_many_dead and not (by_site and units.is_constant):
            by_site.setdefault(visit.site, []).append(units)
            causes.setdefault(visit.site, first_silent if units.is_constant else None)
        if first_silent is None and not visit.output.any():
            first_silent = visit

    for site, found in by_site.items():
        worst = max(found, key=lambda units: units.dead / units.reached)
        text = f"At {site}{in_steps([units.visit for units in found])}, {worst.dead} of "
        text += f"{worst.reached} features pass under a thousandth of their gradient, in "
        text += "the 1 example. " if worst.examples == 1 else f"all {worst.examples} examples. "
        if causes[site]:
            text += f"Its input does not vary, since {causes[site]} gives only zeros."
        else:
            text += "Look at the bias and the scale of the layer before it, and the learning rate."
        yield worst.visit, text
