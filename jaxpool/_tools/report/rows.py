"""What a gradient report holds for one site."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxpool._sites.kinds import ACTIVATIONS
from jaxpool._sites.search import Site
from jaxpool._stored import Stored


def has_units(site: Site) -> bool:
    """Whether each element of the input has its own slope, and so can be dead."""
    return site.kind in ACTIVATIONS and site.input_shape == site.output_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Row(metaclass=Stored):
    """The values and gradients at one site of a `GradientReport`.

    The arrays have a leading axis for each `scan` around the site, and are 0 where it was in a
    branch that was not taken.

    Attributes:
        site: Which pool or activation this is.
        input: Of shape `site.input_shape`.
        output: Of shape `site.output_shape`; a pair of those for a pool with two values.
        grad_input: The gradient of the loss in `input`, and shaped as that is.
        grad_output: Likewise, in `output`.
        feature_axis: The axis of `input`, counted from its end, that the report takes for features.
    """

    site: Site = dataclasses.field(metadata={"static": True})
    input: Array
    output: Any
    grad_input: Array
    grad_output: Any
    # These two have only the leading axes: one entry for each step of the scans around the site.
    taken: Array
    tie_share: Array | None
    # For each of those scans, its first site's index and whether it runs backwards.
    loops: tuple[tuple[int, bool], ...] = dataclasses.field(metadata={"static": True})
    # If the site has units: for each element of `input`, whether it has a slope.
    has_slope: Array | None
    feature_axis: int = dataclasses.field(metadata={"static": True})
    follows_a_product: bool = dataclasses.field(metadata={"static": True})
    # An *end* is a site that reaches the loss through no other. These are the ends that it feeds.
    ends: tuple[int, ...] = dataclasses.field(metadata={"static": True})
