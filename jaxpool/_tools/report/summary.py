"""A gradient report's rows, and the few numbers that sum each up."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import checks, dtypes
from jaxpool._sites.kinds import ACTIVATIONS
from jaxpool._sites.search import Site
from jaxpool._stored import Stored
from jaxpool._tools import tables

_HEADINGS = ["#", "kind", "path", "source", "|grad in|", "|grad out|"]
_HEADINGS += ["zero", "dead", "not finite", "ties", "values"]
_LOGGED = ["grad_input_norm", "grad_output_norm", "zero_share", "dead_share", "tie_share"]
_LOGGED += ["non_finite", "non_finite_values"]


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SummaryRow(metaclass=Stored):
    """The scalars that sum up one site.

    Attributes:
        site: Which pool or activation this is.
        grad_input_norm: The Euclidean norm of the gradient in its input.
        grad_output_norm: Likewise, in its output.
        zero_share: The share of inputs whose gradient is 0.
        non_finite: How many entries of the two gradients are NaN or infinite.
        tie_share: For a max or min pool, the share of windows with several winners; else `None`.
        taken: False in a branch of `cond` that never ran.
        dead_share: For an activation, of the features that get a gradient, the share that pass
            on under a thousandth of it, at every example, position and step; else `None`.
        non_finite_values: How many entries of the input and the output are NaN or infinite.
    """

    site: Site = dataclasses.field(metadata={"static": True})
    grad_input_norm: Array
    grad_output_norm: Array
    zero_share: Array
    non_finite: Array
    tie_share: Array | None
    taken: Array
    dead_share: Array | None
    non_finite_values: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientSummary(metaclass=Stored):
    """What `GradientReport.summary` returns: a pytree of scalars that prints as a table.

    Attributes:
        rows: One for each selected site.
    """

    rows: tuple[SummaryRow, ...]

    def as_dict(self) -> dict[str, Array]:
        """The scalars under names like `"3_relu/dead_share"`, for a logger; under `jit` too."""
        return {
            f"{row.site.index}_{row.site.kind}/{name}": value
            for row in self.rows
            for name in _LOGGED
            if (value := getattr(row, name)) is not None
        }

    def __repr__(self) -> str:
        return tables.as_text([_HEADINGS, *map(_cells, self.rows)], "><<<>>>>>><")

    def _repr_html_(self) -> str:
        return tables.as_html([_HEADINGS, *map(_cells, self.rows)])


def checked_feature_axis(axis: Any, rows: Sequence[Row]) -> int:
    rank = max([1, *(len(row.site.input_shape) for row in rows)])
    valid = range(-rank, rank)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or axis not in valid:
        raise (ValueError if isinstance(axis, int | np.integer) else TypeError)(
            f"feature_axis must be one of {', '.join(map(str, valid))}, for sites of up to {rank} "
            f"axes; got {axis!r}. Pass -1 for channels last, or 1 for channels first."
        )
    return int(axis)


def own_feature_axis(site: Site, axis: int) -> int | None:
    """`axis`, counted from the end of the site's input; `None` if it has no units that can die."""
    rank = len(site.input_shape)
    is_elementwise = site.kind in ACTIVATIONS and site.input_shape == site.output_shape
    return axis % rank - rank if is_elementwise and -rank <= axis < rank else None


def gradients_passed_on(rows: Sequence[Row]) -> list[Any]:
    """Each row's `grad_input`, with that of a neighbouring ReLU whose input is the opposite.

    A parametric ReLU may be written as `relu(x) - slope * relu(-x)`. Its unit is alive if either
    of the two passes a gradient.
    """
    totals = [row.grad_input for row in rows]
    for i, (first, second) in enumerate(itertools.pairwise(rows)):
        are_relus = {first.site.kind, second.site.kind} <= {"relu", "relu6"}
        if are_relus and jax.typeof(first.input) == jax.typeof(second.input):
            where = np.where if isinstance(first.input, np.ndarray) else jnp.where
            is_opposite = first.input == -second.input
            totals[i] = totals[i] - where(is_opposite, second.grad_input, 0)
            totals[i + 1] = totals[i + 1] - where(is_opposite, first.grad_input, 0)
    return totals


def passes_gradient(arriving: Any, leaving: Any) -> Any:
    """Per element, whether a gradient arrives, and a thousandth of it or more goes on."""
    return (arriving != 0) & (leaving != 0) & ~(1000 * abs(leaving) < abs(arriving))


def summarize(rows: Sequence[Row], feature_axis: int) -> GradientSummary:
    def summary_of(row: Row, passed_on: Array) -> SummaryRow:
        gradients = row.grad_input, row.grad_output, passed_on
        axis = own_feature_axis(row.site, feature_axis)
        numbers = _numbers(axis, row.input, row.output, *gradients, row.taken, row.tie_share)
        return SummaryRow(row.site, *numbers)

    with dtypes.allowing_types([row.input for row in rows]):
        return GradientSummary(tuple(map(summary_of, rows, gradients_passed_on(rows))))


@functools.partial(jax.jit, static_argnums=0)
def _numbers(
    feature_axis: int | None,
    x: Array,
    y: Any,
    grad_input: Array,
    grad_output: Any,
    passed_on: Array,
    taken: Array,
    tie_share: Array | None,
) -> Any:
    def over_steps_taken(shares: Array) -> Array:
        return jnp.where(taken, shares, 0).sum() / jnp.maximum(taken.sum(dtype=np.float32), 1)

    # A pair is stacked.
    grad_output = jnp.asarray(grad_output)
    own_axes = tuple(range(taken.ndim, grad_input.ndim))
    # The mean over an empty batch is NaN, which in a log would look like a fault.
    zero_shares = jnp.nan_to_num((grad_input == 0).mean(own_axes, np.float32))
    dead_share = None
    if feature_axis is not None:
        others = tuple(axis for axis in own_axes if axis != x.ndim + feature_axis)
        reached = (grad_output != 0).any(others)
        alive = passes_gradient(grad_output, passed_on).any(others)
        dead_share = (reached & ~alive).sum(dtype=np.float32) / jnp.maximum(
            reached.sum(dtype=np.float32), 1
        )
    return (
        _norm(grad_input),
        _norm(grad_output),
        over_steps_taken(zero_shares),
        sum(jnp.sum(~jnp.isfinite(grad)) for grad in (grad_input, grad_output)),
        None if tie_share is None else over_steps_taken(tie_share),
        taken.any(),
        dead_share,
        sum(jnp.sum(~jnp.isfinite(value)) for value in jax.tree.leaves((x, y))),
    )


def _norm(grad: Array) -> Array:
    """The Euclidean norm. It is scaled, since a tiny or huge gradient's squares fit no float."""
    sizes = jnp.abs(dtypes.widened(grad))
    peak = sizes.max(initial=0)
    scale = jnp.where((peak > 0) & jnp.isfinite(peak), jnp.sqrt(peak), 1)
    return jnp.sqrt(jnp.square(sizes / scale / scale).sum()) * scale * scale


def _cells(row: SummaryRow) -> list[str]:
    site = row.site
    place = [str(site.index), site.kind, site.path, os.path.basename(site.source)]
    if _number(row.taken, "") == "False":
        return [*place, "not taken", *[""] * 6]
    norms = (_number(norm, ".3g") for norm in (row.grad_input_norm, row.grad_output_norm))
    zero, dead, ties = (_number(s, ".0%") for s in (row.zero_share, row.dead_share, row.tie_share))
    values = _number(row.non_finite_values, ",")
    values = "" if values in ("", "0") else f"{values} not finite"
    return [*place, *norms, zero, dead, _number(row.non_finite, ","), ties, values]


def _number(value: Any, form: str) -> str:
    """`value` as text. It may be traced, or have the axis of a `vmap`."""
    if value is None:
        return ""
    if checks.is_traced(value) or not hasattr(value, "ravel"):
        return "?"
    return " ".join(format(number, form) for number in np.ravel(value).tolist())
