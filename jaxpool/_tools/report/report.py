"""The values and gradients at every site of a loss."""

import dataclasses
import functools
import html
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._hosts.interpreter import run
from jaxpool._sites.calls import Traced, trace
from jaxpool._sites.choosing import SelectSite, check_reach, nothing_chosen, obstacle
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.search import Found, Site, search
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored
from jaxpool._tools.report.arguments import (
    Float,
    GradientChecks,
    differentiated_where_possible,
    floats_in,
    parse_argnums,
    shaped_as,
)
from jaxpool._tools.report.findings import Finding, Marked, check_is_concrete, diagnose
from jaxpool._tools.report.flow import settings
from jaxpool._tools.report.origin import find_origin
from jaxpool._tools.report.plot import plot_norms
from jaxpool._tools.report.records import record
from jaxpool._tools.report.rows import Row
from jaxpool._tools.report.summary import GradientSummary, checked_feature_axis, summarize
from jaxpool._tools.report.visits import Visit, every_step, in_order, measured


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
    _grads: Any
    # Why `grads` cannot be given, if it cannot.
    _refusal: str = dataclasses.field(metadata={"static": True})

    @property
    def grads(self) -> Any:
        """What `jax.grad` gives for `argnums`, or `nnx.grad` for an NNX model, at no more cost.

        A leaf that holds no floats gets `None`, as does a Python float in an Equinox model.

        Raises:
            ValueError: The loss changed some state, which a report drops; or a float was `skipped`.
        """
        if self._refusal:
            raise ValueError(self._refusal)
        return self._grads

    def summary(self, *, feature_axis: int | None = None) -> GradientSummary:
        """Only scalars, so that it can leave a jitted training step at little cost.

        Args:
            feature_axis: The axis of an activation's input along which its units lie. By default,
                each site has the one that the convolution or product before it gives, or its last.
        """
        axis = checked_feature_axis(feature_axis, self.rows)
        return summarize(self.loss, self._checks, self.rows, axis)

    def findings(self, *, feature_axis: int | None = None) -> list[Finding]:
        """What is wrong with the gradient: causes, not their consequences. None if it is healthy.

        The report must be concrete, so call this outside `jit`.

        Args:
            feature_axis: As in `summary`.
        """
        return [finding for finding, _ in self._diagnosis(feature_axis)[1]]

    def plot(self, ax: Any = None, *, feature_axis: int | None = None) -> Any:
        """Draw the gradient's norm by depth, with the findings, and return Matplotlib's `Axes`.

        Args:
            ax: Where to draw. The default is a new figure.
            feature_axis: As in `summary`.
        """
        return plot_norms(*self._diagnosis(feature_axis), ax)

    def _diagnosis(self, feature_axis: int | None) -> tuple[list[Visit], list[Marked]]:
        check_is_concrete("report", (self.loss, self.rows, self._checks))
        by_row = measured(
            jax.device_get(self.rows), checked_feature_axis(feature_axis, self.rows), np
        )
        visits = in_order([visit for visits in by_row for visit in every_step(visits)])
        return visits, diagnose(self.loss, self._checks, visits, [row.site for row in self.rows])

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
            parameters of an NNX model among them, is checked for NaN, infinity and underflow, and
            is the report's `grads`.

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
    numbers = parse_argnums(argnums, len(args))
    every_float = floats_in(args, numbers)
    floats, traced = _traced(loss_fn, args, every_float)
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

    def loss_of(used: list[int], moving: list[Array]) -> Array:
        given = dict(zip(used, moving, strict=True))
        return loss_among(run(traced.program, [given.get(*pair) for pair in enumerate(values)]))

    # A loss of one bare array is as likely a function of its data.
    are_weights = [len(args) > 1 or each.name != "args[0]" for each in floats]
    by_site = settings(block, {found.site.index for found in chosen}, are_weights, loss_among)
    types = [t for found in chosen for t in (found.input_type, *found.result_types)]
    with dtypes.allowing_types([*types, *values, *traced.program.out_avals]):
        recorded, used = differentiated_where_possible(
            lambda used: record(block, chosen, by_site, values, used, loss_among), len(floats)
        )
        result = traced.unflatten(recorded.outputs)
        loss, aux = result if has_aux else (result, None)
        names = tuple(floats[i].name for i in used)
        found = GradientChecks.of(names, recorded.input_grads, recorded.underflows)
        if not checks.holds_tracer((loss, found)) and not (jnp.isfinite(loss) and found.are_finite):
            searched = functools.partial(loss_of, used), [values[i] for i in used], args
            origin = find_origin(*searched, of_gradient=bool(jnp.isfinite(loss)))
            found = dataclasses.replace(found, origin=origin)

    skipped = tuple(each.name for each in every_float if each.name not in names)
    refusal, grads = _why_no_grads(traced.changed, skipped), None
    if not refusal:
        by_holder = {
            floats[i].holder: grad for i, grad in zip(used, recorded.input_grads, strict=True)
        }
        each = tuple(shaped_as(args[number], number, by_holder) for number in numbers)
        grads = each if checks.is_sequence(argnums) else next(iter(each), None)
    return GradientReport(loss, aux, recorded.rows, unreached, skipped, found, grads, refusal)


def _traced(loss_fn: Any, args: Sequence[Any], floats: list[Float]) -> tuple[list[Float], Traced]:
    """The loss as a program of as many of `floats` as it can take as arrays; and those floats."""
    try:
        return floats, trace(loss_fn, args, {}, {each.holder: each.value for each in floats})
    except Exception:
        if not any(each.may_be_a_setting for each in floats):
            raise
    return _traced(loss_fn, args, [each for each in floats if not each.may_be_a_setting])


def _why_no_grads(changed: Sequence[str], skipped: Sequence[str]) -> str:
    if changed:
        return (
            f"grads cannot serve a training step, since loss_fn changed {changed[0]}, and a report "
            "drops every change of state. Make loss_fn a pure function that returns its new state, "
            "as with nnx.split and nnx.merge, and pass has_aux=True."
        )
    return (
        f"grads would lack {', '.join(skipped)}, in which JAX cannot differentiate the loss. Move "
        "them to an argument that is not in argnums."
    ) * bool(skipped)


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
