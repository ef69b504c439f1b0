"""The values and gradients at every site of a loss."""

import dataclasses
import html
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._sites.calls import Traced, trace
from jaxpool._sites.choosing import SelectSite, check_reach, nothing_chosen, obstacle
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.search import Found, Site, search
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored
from jaxpool._tools.report.arguments import (
    GradientChecks,
    differentiated_where_possible,
    floats_in,
    parse_argnums,
)
from jaxpool._tools.report.findings import Finding, Marked, diagnose
from jaxpool._tools.report.origin import find_origin
from jaxpool._tools.report.plot import plot_norms
from jaxpool._tools.report.records import record
from jaxpool._tools.report.summary import GradientSummary, Row, checked_feature_axis, summarize
from jaxpool._tools.report.visits import Visit, visits_in_order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GradientReport(metaclass=Stored):
    """What `gradient_report` returns. It is a pytree, and prints its summary and its findings.

    Attributes:
        loss: The loss.
        aux: The second result of `loss_fn` under `has_aux`; otherwise `None`.
        rows: One for each selected site.
        unreached: With no `select`, the sites that have no row, each with what it lies inside:
            `"while"`, `"shard_map"` or `"grad"`, say.
        skipped: The names of the floats in `argnums` in which JAX cannot differentiate the loss.

    Examples:
        >>> report = gradient_report(lambda x: jax.nn.relu(x).sum(), jnp.array([-1.0, 2.0]))
        >>> float(report.loss), float(report.summary().rows[0].zero_share)
        (2.0, 0.5)
    """

    loss: Array
    aux: Any
    rows: tuple[Row, ...]
    unreached: tuple[tuple[Site, str], ...] = dataclasses.field(metadata={"static": True})
    skipped: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _checks: GradientChecks | None

    def summary(self, *, feature_axis: int = -1) -> GradientSummary:
        """Only scalars, so that it can leave a jitted training step at little cost.

        Args:
            feature_axis: The axis of an activation's input along which its units lie.
        """
        axis = checked_feature_axis(feature_axis, self.rows)
        return summarize(self.rows, axis)

    def findings(self, *, feature_axis: int = -1) -> list[Finding]:
        """What is wrong with the gradient: causes, not their consequences. None if it is healthy.

        The report must be concrete, so call this outside `jit`.

        Args:
            feature_axis: As in `summary`.
        """
        return [finding for finding, _ in self._diagnosis(feature_axis)[1]]

    def plot(self, ax: Any = None, *, feature_axis: int = -1) -> Any:
        """Draw the gradient's norm by depth, with the findings, and return Matplotlib's `Axes`.

        Args:
            ax: Where to draw. The default is a new figure.
            feature_axis: As in `summary`.
        """
        return plot_norms(*self._diagnosis(feature_axis), ax)

    def _diagnosis(self, feature_axis: int) -> tuple[list[Visit], list[Marked]]:
        if checks.holds_tracer((self.loss, self.rows, self._checks)):
            raise TypeError(
                "findings and plot need concrete values, and this report is traced. Return the "
                "report from the jitted function, or log report.summary().as_dict()."
            )
        axis, visits = checked_feature_axis(feature_axis, self.rows), visits_in_order(self.rows)
        return visits, diagnose(self.loss, self._checks, self.rows, visits, axis)

    def _texts(self) -> list[str]:
        findings = (
            [] if checks.holds_tracer((self.loss, self.rows, self._checks)) else self.findings()
        )
        left_out = (
            f"Left out: {site}, which cannot be reached inside {holder}."
            for site, holder in self.unreached
        )
        skipped = f"Not checked, since JAX cannot differentiate in them: {', '.join(self.skipped)}."
        return [*left_out, *[skipped] * bool(self.skipped), *map(str, findings)]

    def __repr__(self) -> str:
        return "\n".join([repr(self.summary()), *self._texts()])

    def _repr_html_(self) -> str:
        texts = (f"<p>{html.escape(text)}</p>" for text in self._texts())
        return self.summary()._repr_html_() + "".join(texts)


def gradient_report(
    loss_fn: Callable[..., Any],
    *args: Any,
    select: SelectSite | None = None,
    has_aux: bool = False,
    kinds: Kinds = None,
    argnums: int | Sequence[int] = 0,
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
        argnums: As in `jax.grad`. The gradient in the floats of these arguments, or in the
            parameters of an NNX model among them, is checked for NaN, infinity and underflow.

    Returns:
        The loss, and a row for each site, whose arrays have the shapes of its input and output.
        A loss with no site gives no rows.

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
    floats = floats_in(args, parse_argnums(argnums, len(args)))
    traced = trace(loss_fn, args, {}, [(each.holder, each.value) for each in floats])
    if traced.shapes:
        raise TypeError(
            f"args hold {traced.shapes[0]}, which has no values. Pass an array, or put "
            "jax.eval_shape around this call."
        )
    _check_result(traced, has_aux)
    block = search(traced.program, chosen_kinds)
    chosen, unreached = _choose(block.everything, select, chosen_kinds)
    values = [each.value for each in floats]

    def loss_among(outputs: list[Any]) -> Array:
        result = traced.unflatten(outputs)
        return result[0] if has_aux else result

    types = [t for found in chosen for t in (found.input_type, *found.result_types)]
    with dtypes.allowing_types([*types, *values, *traced.program.out_avals]):
        recorded, used = differentiated_where_possible(
            lambda used: record(block, chosen, values, used, loss_among), len(floats)
        )
        result = traced.unflatten(recorded.outputs)
        loss, aux = result if has_aux else (result, None)
        names = tuple(floats[i].name for i in used)
        found = GradientChecks.of(names, recorded.input_grads, recorded.underflows)
        if not checks.holds_tracer((loss, found)) and not (jnp.isfinite(loss) and found.are_finite):
            origin = find_origin(traced.program, values, used, loss_among, args)
            found = dataclasses.replace(found, origin=origin)
    skipped = tuple(each.name for each in floats if each.name not in names)
    return GradientReport(loss, aux, recorded.rows, unreached, skipped, found)


def _choose(
    everything: list[Found], select: SelectSite | None, kinds: frozenset[str]
) -> tuple[list[Found], tuple[tuple[Site, str], ...]]:
    """The sites that get a row, and those that are left out for want of a way to them."""
    barred = ["scan3", "while", "shard_map"]
    if select is None:
        obstacles = [(found, obstacle(found, barred)) for found in everything]
        unreached = tuple((found.site, holder) for found, holder in obstacles if holder)
        return [found for found, holder in obstacles if holder is None], unreached
    if not (chosen := [found for found in everything if select(found.site)]):
        raise nothing_chosen("select", [found.site for found in everything], kinds)
    for found in chosen:
        check_reach("select", found, barred)
    return chosen, ()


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
