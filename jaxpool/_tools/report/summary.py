"""The scalars that sum up a gradient report."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._arguments.checks import is_traced
from jaxpool._sites.search import Site
from jaxpool._stored import Stored
from jaxpool._tools import tables
from jaxpool._tools.report.arguments import GradientChecks
from jaxpool._tools.report.dead import axis_note
from jaxpool._tools.report.findings import Finding, check_is_concrete, diagnose
from jaxpool._tools.report.rows import Row
from jaxpool._tools.report.visits import Visit, in_order, measured, norm, telling_steps

_HEADINGS = ["#", "kind", "path", "source", "largest", "|grad in|", "|grad out|"]
_HEADINGS += ["zero", "dead", "not finite", "ties", "values"]
_LOGGED = ["grad_input_norm", "grad_output_norm", "zero_share", "dead_share", "tie_share"]
_LOGGED += ["non_finite", "non_finite_values", "largest"]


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
        dead_share: For an activation, the share of features whose slope is under a thousandth at
            every position that gets a gradient; else `None`.
        non_finite_values: How many entries of the input and the output are NaN or infinite.
        largest: The largest finite magnitude in the input and the output.
        feature_axis: The axis, counted from the end, that `dead_share` takes for features.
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
    largest: Array | None
    feature_axis: int | None = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientSummary(metaclass=Stored):
    """What `GradientReport.summary` returns: a pytree of scalars that prints as a table.

    Attributes:
        rows: One for each selected site.
    """

    rows: tuple[SummaryRow, ...]
    # The loss, the checks of its gradient, and some visits of each site.
    _evidence: tuple[Array, GradientChecks | None, list[Visit]] | None

    def findings(self) -> list[Finding]:
        """The report's findings, as far as scalars can show them. Call this outside `jit`.

        It misses an underflow in float16, and in a `scan` it names the worst step, not the first.
        """
        if self._evidence is None:
            raise ValueError("This summary was pickled before 0.6. Call findings on its report.")
        check_is_concrete("summary", self)
        loss, checks, visits = jax.device_get(self._evidence)
        if shape := next(filter(None, map(np.shape, jax.tree.leaves(self))), None):
            raise ValueError(
                f"findings needs one summary, and this is a stack of shape {shape}. Take one with "
                "jax.tree.map(lambda a: a[i], summary)."
            )
        return [finding for finding, _ in diagnose(loss, checks, in_order(visits))]

    def as_dict(self) -> dict[str, Array]:
        """The scalars under names like `"3_relu/dead_share"`, for a logger; under `jit` too."""
        return {
            f"{row.site.index}_{row.site.kind}/{name}": value
            for row in self.rows
            for name in _LOGGED
            if (value := getattr(row, name)) is not None
        }

    def __repr__(self) -> str:
        return tables.as_text([_HEADINGS, *map(_cells, self.rows)], "><<<>>>>>>><")

    def _repr_html_(self) -> str:
        return tables.as_html([_HEADINGS, *map(_cells, self.rows)])


def checked_feature_axis(axis: Any, rows: Sequence[Row]) -> int | None:
    if axis is None:
        return None
    rank = max([1, *(len(row.site.input_shape) for row in rows)])
    valid = range(-rank, rank)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or axis not in valid:
        raise (ValueError if isinstance(axis, int | np.integer) else TypeError)(
            f"feature_axis must be one of {', '.join(map(str, valid))}, for sites of up to {rank} "
            f"axes; got {axis!r}. Pass -1 for channels last, 1 for channels first, or None."
        )
    return int(axis)


def summarize(
    loss: Array, checks: GradientChecks | None, rows: Sequence[Row], feature_axis: int | None
) -> GradientSummary:
    def summary_of(row: Row, visits: Visit) -> SummaryRow:
        arrays = row.input, row.output, row.grad_input, row.grad_output, row.taken, row.tie_share
        units = None if visits.feature_axis is None else (visits.dead, visits.positions)
        fields: Any = *_numbers(visits.features, units, *arrays), visits.feature_axis
        return SummaryRow(row.site, *fields)

    # To see an underflow takes two more backward passes, which `jit` drops if nothing reads them.
    checks = checks and dataclasses.replace(checks, underflows=[])
    with dtypes.allowing_types([row.input for row in rows]):
        by_row = list(measured(rows, feature_axis, jnp))
        kept = [visit for visits in by_row for visit in telling_steps(visits)]
        return GradientSummary(tuple(map(summary_of, rows, by_row)), (loss, checks, kept))


@functools.partial(jax.jit, static_argnums=0)
def _numbers(
    features: int,
    units: tuple[Array, Array] | None,
    x: Array,
    y: Any,
    grad_input: Array,
    grad_output: Any,
    taken: Array,
    tie_share: Array | None,
) -> Any:
    def over_steps_taken(shares: Array) -> Array:
        return jnp.where(taken, shares, 0).sum() / jnp.maximum(taken.sum(dtype=np.float32), 1)

    def non_finite(*arrays: Any) -> Any:
        return sum(jnp.sum(~jnp.isfinite(array)) for array in jax.tree.leaves(arrays))

    own_axes = tuple(range(taken.ndim, grad_input.ndim))
    # The mean over an empty batch is NaN, which in a log would look like a fault.
    zero_shares = jnp.nan_to_num((grad_input == 0).mean(own_axes, np.float32))
    dead_share = None
    if units is not None:
        dead, judged_steps = (jnp.sum(each, dtype=np.float32) for each in (units[0], units[1] > 0))
        dead_share = dead / jnp.maximum(features * judged_steps, 1)
    sizes = [jnp.abs(dtypes.widened(value)) for value in jax.tree.leaves((x, y))]
    return (
        norm(jnp, grad_input),
        norm(jnp, grad_output),
        over_steps_taken(zero_shares),
        non_finite(grad_input, grad_output),
        None if tie_share is None else over_steps_taken(tie_share),
        taken.any(),
        dead_share,
        non_finite(x, y),
        jnp.max(jnp.array([each.max(initial=0, where=jnp.isfinite(each)) for each in sizes])),
    )


def _cells(row: SummaryRow) -> list[str]:
    site = row.site
    place = [str(site.index), site.kind, site.path, os.path.basename(site.source)]
    if _number(row.taken, "") == "False":
        return [*place, "not taken", *[""] * 7]
    sizes = (_number(n, ".3g") for n in (row.largest, row.grad_input_norm, row.grad_output_norm))
    zero, dead, ties = (_number(s, ".0%") for s in (row.zero_share, row.dead_share, row.tie_share))
    values = _number(row.non_finite_values, ",")
    values = "" if values in ("", "0") else f"{values} not finite"
    dead += axis_note(site, row.feature_axis)
    return [*place, *sizes, zero, dead, _number(row.non_finite, ","), ties, values]


def _number(value: Any, form: str) -> str:
    """`value` as text. It may be traced, or have the axis of a `vmap`."""
    if value is None:
        return ""
    if is_traced(value) or not hasattr(value, "ravel"):
        return "?"
    return " ".join(format(number, form) for number in np.ravel(value).tolist())
