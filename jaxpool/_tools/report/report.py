"""The values and gradients at every site of a loss."""

import dataclasses
import functools
import html
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import unmapped_aval

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._hosts import jaxprs
from jaxpool._sites.calls import Traced, trace
from jaxpool._sites.choosing import SelectSite, check_reach, nothing_chosen, obstacle
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.replay import Replay, as_it_was
from jaxpool._sites.search import Block, Found, Site, search
from jaxpool._sites.zeros import add_to, has_gradient, zero_like_batch, zeros_of
from jaxpool._tools.report.findings import Finding, Marked, Visit, diagnose, visits_in_order
from jaxpool._tools.report.plot import plot_norms
from jaxpool._tools.report.summary import (
    GradientSummary,
    Row,
    checked_feature_axis,
    summarize,
)
from jaxpool._tools.report.ties import can_count_ties, tie_share


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientReport:
    """What `gradient_report` returns. It is a pytree, and prints its summary and its findings.

    Attributes:
        loss: The loss.
        aux: The second result of `loss_fn` under `has_aux`; otherwise `None`.
        rows: One for each selected site.
        unreached: With no `select`, the sites that have no row, each with what it lies inside:
            `"while"`, `"shard_map"` or `"grad"`, say.

    Examples:
        >>> report = gradient_report(lambda x: jax.nn.relu(x).sum(), jnp.array([-1.0, 2.0]))
        >>> float(report.loss), float(report.summary().rows[0].zero_share)
        (2.0, 0.5)
    """

    loss: Array
    aux: Any
    rows: tuple[Row, ...]
    unreached: tuple[tuple[Site, str], ...] = dataclasses.field(metadata={"static": True})

    def summary(self, *, feature_axis: int = -1) -> GradientSummary:
        """Only scalars, so that it can leave a jitted training step at little cost.

        Args:
            feature_axis: The axis of an activation's input along which its units lie.
        """
        axis = checked_feature_axis(feature_axis, self.rows)
        return GradientSummary(tuple(summarize(row, axis) for row in self.rows))

    def findings(self, *, feature_axis: int = -1) -> list[Finding]:
        """What is wrong with the gradient: causes, not their consequences. None if it is healthy.

        The report must be concrete, so call this outside `jit`.

        Args:
            feature_axis: As in `summary`.
        """
        return [finding for finding, _ in _diagnosis(self.rows, feature_axis)[1]]

    def plot(self, ax: Any = None, *, feature_axis: int = -1) -> Any:
        """Draw the gradient's norm by depth, with the findings, and return Matplotlib's `Axes`.

        Args:
            ax: Where to draw. The default is a new figure.
            feature_axis: As in `summary`.
        """
        return plot_norms(*_diagnosis(self.rows, feature_axis), ax)

    def _texts(self) -> list[str]:
        findings = [] if checks.holds_tracer(self.rows) else self.findings()
        left_out = (
            f"Left out: {site}, which cannot be reached inside {holder}."
            for site, holder in self.unreached
        )
        return [*left_out, *map(str, findings)]

    def __repr__(self) -> str:
        return "\n".join([repr(self.summary()), *self._texts()])

    def _repr_html_(self) -> str:
        texts = (f"<p>{html.escape(text)}</p>" for text in self._texts())
        return self.summary()._repr_html_() + "".join(texts)


def _diagnosis(rows: tuple[Row, ...], feature_axis: int) -> tuple[list[Visit], list[Marked]]:
    if checks.holds_tracer(rows):
        raise TypeError(
            "findings and plot need concrete values, and this report is traced. Return the "
            "report from the jitted function, or log report.summary().as_dict()."
        )
    axis, visits = checked_feature_axis(feature_axis, rows), visits_in_order(rows)
    return visits, diagnose(visits, axis)


class _Record(NamedTuple):
    """What a site reports. It goes in as zeros, and comes back with the site's values.

    The first two zeros are added to the input and the output, so their gradients are the site's.
    """

    input: Array
    output: Any
    taken: Array
    tie_share: Array | None


def gradient_report(
    loss_fn: Callable[..., Any],
    *args: Any,
    select: SelectSite | None = None,
    has_aux: bool = False,
    kinds: Kinds = None,
) -> GradientReport:
    """Run `loss_fn(*args)`, and keep the values and gradients at its pools and activations.

    Args:
        loss_fn: Any function or model that can be traced, and returns one float. No model, random
            stream or `State` changes.
        args: Its arguments, which may be anything.
        select: `select(site)` chooses among the sites, each a `Site`. The default is all that
            can be reached.
        has_aux: Whether `loss_fn` returns a pair: the loss, and anything else.
        kinds: As in [`jaxpool.find_sites`][].

    Returns:
        The loss, and a row for each site, whose arrays have the shapes of its input and output.

    Examples:
        >>> def loss(x):
        ...     return max_pool(jax.nn.relu(x), 2, axes=0).sum()
        >>> relu, pool = gradient_report(loss, jnp.array([-1.0, -2.0, 3.0, 4.0])).rows
        >>> pool.grad_input, relu.grad_input
        (Array([0.5, 0.5, 0. , 1. ], dtype=float32), Array([0., 0., 0., 1.], dtype=float32))
    """
    check_callable(loss_fn=loss_fn, **({} if select is None else {"select": select}))
    has_aux = checks.flag("has_aux", has_aux)
    chosen_kinds = parse_kinds(kinds)
    traced = trace(loss_fn, args, {})
    _check_result(traced, has_aux)
    block = search(traced.program, chosen_kinds)
    chosen, unreached = _choose(block.everything, select, chosen_kinds)
    if traced.shapes:
        raise TypeError(
            f"args hold {traced.shapes[0]}, which has no values. Pass an array, or put "
            "jax.eval_shape around this call."
        )

    def loss(zeros: dict[int, _Record]) -> tuple[Array, Any]:
        outputs, records = Replay(zeros, _record, key="report").run(block, [], zeros)
        result = traced.unflatten(outputs)
        return result[0] if has_aux else result, (outputs, records)

    types = {found.site.index: _record_type(found) for found in chosen}
    with dtypes.allowing_types([*jax.tree.leaves(types), *traced.program.out_avals]):
        zeros = zeros_of(types, zero_like_batch(traced.program.consts))
        grads, (outputs, records) = jax.grad(loss, has_aux=True)(zeros)
    result, rows = traced.unflatten(outputs), []
    loops = _loops(block)
    for found in chosen:
        (x, y, taken, ties), grad = records[found.site.index], grads[found.site.index]
        rows.append(
            Row(
                found.site, x, y, grad.input, grad.output, taken != 0, ties, loops[found.site.index]
            )
        )
    value, aux = result if has_aux else (result, None)
    return GradientReport(value, aux, tuple(rows), unreached)


def _choose(
    everything: list[Found], select: SelectSite | None, kinds: frozenset[str]
) -> tuple[list[Found], tuple[tuple[Site, str], ...]]:
    """The sites that get a row, and those that are left out for want of a way to them."""
    barred = ["while", "shard_map"]
    if select is None:
        obstacles = [(found, obstacle(found, barred)) for found in everything]
        chosen = [found for found, holder in obstacles if holder is None] or everything
        unreached = tuple((found.site, holder) for found, holder in obstacles if holder)
    else:
        chosen, unreached = [found for found in everything if select(found.site)], ()
    if not chosen:
        raise nothing_chosen("select", [found.site for found in everything], kinds)
    for found in chosen:
        check_reach("select", found, barred)
    return chosen, unreached


def _loops(block: Block, around: tuple[Any, ...] = ()) -> dict[int, tuple[Any, ...]]:
    """The scans around each site, outermost first."""
    loops = {found.site.index: around for found in block.sites.values()}
    for place, bodies in block.bodies.items():
        eqn = jaxprs.jaxpr_of(block.program).eqns[place]
        for body in bodies:
            is_scan = jaxprs.scan_length(eqn) is not None
            own = [(body.everything[0].site.index, jaxprs.runs_backwards(eqn))] if is_scan else []
            loops |= _loops(body, (*around, *own))
    return loops


def _check_result(traced: Traced, has_aux: bool) -> None:
    result = traced.unflatten(traced.program.out_avals)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(f"loss_fn must return a pair under has_aux=True, got {result}.")
    loss = result[0] if has_aux else result
    if (
        not has_gradient(loss)
        or loss.shape != ()
        or jnp.issubdtype(loss.dtype, jnp.complexfloating)
    ):
        mend = "Pass has_aux=True." if is_pair and not has_aux else "Sum or average it."
        raise TypeError(f"loss_fn must return one float, got {loss}. {mend}")


def _record_type(found: Found) -> _Record:
    scalar = jax.core.ShapedArray((), np.float32)
    ties = scalar if can_count_ties(found) else None
    types: Any = [found.input_type, found.output_type(), scalar, ties]
    types = jax.tree.map(functools.partial(_on_mesh, jax.sharding.get_abstract_mesh()), types)
    for _, length in reversed(found.position.holders):
        if length is not None:
            types = jax.tree.map(functools.partial(unmapped_aval, length, 0), types)
    return _Record(*types)


def _on_mesh(mesh: Any, aval: Any) -> Any:
    """Inside `auto_axes`, a site has another mesh than the report. Its record is replicated."""
    if mesh.empty or aval.sharding.mesh.empty or aval.sharding.mesh == mesh:
        return aval
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P()))


def _moved_to(mesh: Any, record: _Record) -> _Record:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(lambda a: jax.sharding.reshard(a, jax.P()), record)


def _record(found: Found, operands: list[Any], zeros: _Record) -> tuple[list[Any], _Record]:
    outer, own = jax.typeof(zeros.input).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_moved = not (outer.empty or own.empty or outer == own)
    zeros = _moved_to(own, zeros) if is_moved else zeros
    x = operands[found.operand] = operands[found.operand] + zeros.input
    y, indices = found.split(as_it_was(found.eqn, operands))
    ties = None if zeros.tie_share is None else zeros.tie_share + tie_share(found, operands)
    y = add_to(y, zeros.output)
    record = _Record(x, y, zeros.taken + 1, ties)
    return [*jax.tree.leaves(y), *indices], _moved_to(outer, record) if is_moved else record
