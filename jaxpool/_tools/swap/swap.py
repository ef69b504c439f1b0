"""Giving another library's pools, and the activations around them, jaxpool's rules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.checks import Ties
from jaxpool._arguments.mode import replaceable
from jaxpool._hosts.jaxprs import PrimitiveCall
from jaxpool._pools.average import avg_pool
from jaxpool._pools.extrema import max_pool, min_pool
from jaxpool._pools.marks import marked, marking
from jaxpool._rules.activations import KINDS
from jaxpool._sites.choosing import SelectSite, check_reach, nothing_chosen, obstacle
from jaxpool._sites.edits import Edit, OnArrays
from jaxpool._sites.in_place import run_edited
from jaxpool._sites.kinds import ACTIVATIONS, parse_kinds
from jaxpool._sites.search import Found
from jaxpool._sites.wrapping import wrapped
from jaxpool._stored import Stored
from jaxpool._tools.swap.activations import Lightener


def swap_pools(
    fn: Callable[..., Any],
    *,
    ties: Ties = "first",
    select: SelectSite | None = None,
    allow_empty: bool = False,
    activations: bool = True,
) -> Any:
    """`fn`, with jaxpool's rules for every maximum, minimum and sum by `lax.reduce_window`.

    Values stay the same, to rounding, and so do gradients on finite input with `ties="first"`.
    jaxpool's own pools are left alone, as is a window that they refuse: one of only padding, say.

    Args:
        fn: A model or a loss from any library, not yet differentiated. It runs once per call, on
            the caller's own objects, and may do whatever it does without this.
        ties: As in [`jaxpool.max_pool`][].
        select: `select(site)` chooses among the pools, each a `Site`. The default is all.
        allow_empty: Whether a call in which no pool is selected runs as it is, or raises
            `ValueError`.
        activations: Whether `relu`, `relu6`, `hard_tanh`, and `leaky_relu` with a concrete slope
            keep a bit per element for the backward pass, in place of their input. A `relu` or
            `relu6` in front of a selected max pool is then applied behind it. Their values and
            derivatives stay JAX's own. One that would gain nothing, as after a batch
            normalisation, is left alone.

    Returns:
        The kind of thing that `fn` is, called as `fn` is: a function, or a model of a subclass
        that has the same state.

    Examples:
        >>> from flax import linen
        >>> def loss(x):
        ...     return linen.max_pool(x, (2,)).sum()
        >>> jax.grad(swap_pools(loss, ties="split"))(jnp.ones((2, 1))).ravel()
        Array([0.5, 0.5], dtype=float32)
    """
    check_callable(fn=fn, **({} if select is None else {"select": select}))
    allow_empty = checks.flag("allow_empty", allow_empty)
    rule, activations = checks.tie_rule(ties), checks.flag("activations", activations)
    return wrapped(fn, Swapper(rule, select, allow_empty, parse_kinds(None), activations))


@dataclasses.dataclass(frozen=True)
class Swapper(metaclass=Stored):
    """The wrapper that `swap_pools` puts on a model."""

    ties: Any
    select: SelectSite | None = dataclasses.field(hash=False)
    allow_empty: bool
    # The kinds among which sites are numbered for `select`. A pickle keeps them.
    kinds: frozenset[str]
    activations: bool

    @property
    def changes_gradients(self) -> bool:
        return self.ties != "first"

    @replaceable
    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A tool around this one that lists or hooks sites must see the activations as written.
        swap = _Swap(self.ties, self.select, self.activations and not marking.value)
        with contextlib.closing(swap.lightener):
            result, sites = run_edited(swap, self.kinds, fn, args, kwargs)
        if swap.has_selected or self.allow_empty:
            return result
        if pools := [site for site in sites if site.kind not in ACTIVATIONS]:
            raise nothing_chosen("select", pools, self.kinds)
        raise ValueError(
            "fn has no pool to swap. Its pools may be inside a custom_vjp or custom_jvp, or be "
            "written without lax.reduce_window. To run it as it is, pass allow_empty=True."
        )


def _lets_a_relu_move(found: Found) -> bool:
    _, indices = found.split(found.result_types)
    return found.declaration.relu_may_move and not indices


class _Swap(Edit):
    def __init__(self, ties: Any, select: SelectSite | None, activations: bool) -> None:
        self.key, self.has_selected = ("swap", ties, activations), False
        self._ties, self._select, self._activations = ties, select, activations
        self._windows: dict[int, dict[str, Any]] = {}
        self.lightener = Lightener()

    def choose(self, found: Found) -> bool:
        kind = found.site.kind
        # Nobody asked for this site by name, so one that is out of reach is no error.
        may_lighten = self._activations and not obstacle(found, barred=["while"])
        if kind in ACTIVATIONS:
            return may_lighten and kind in KINDS
        if not (self._select is None or self._select(found.site)):
            return False
        self.has_selected = True
        if (window := found.foreign_window()) is None:
            return may_lighten and found.site.is_jaxpool and _lets_a_relu_move(found)
        check_reach("select", found)
        self._windows[found.site.index] = window
        return True

    def apply(self, found: Found, operands: list[Any], run: OnArrays) -> list[Any]:
        if found.site.kind in KINDS:
            return self.lightener.activate(found, operands, run)

        def pool(x: Any) -> Any:
            return run([*operands[:-1], x])[0] if found.site.is_jaxpool else self._ours(found, x)

        x = operands[found.operand]
        return [self.lightener.max_pool(pool, x) if _lets_a_relu_move(found) else pool(x)]

    def notice(self, eqn: PrimitiveCall, operands: list[Any], results: list[Any]) -> None:
        if self._activations:
            self.lightener.notice(eqn, operands, results)

    def _ours(self, found: Found, x: Any) -> Any:
        """jaxpool's pool in place of another library's."""
        pools: dict[str | None, Callable[..., Any]] = {
            "max": functools.partial(max_pool, ties=self._ties),
            "min": functools.partial(min_pool, ties=self._ties),
            None: functools.partial(avg_pool, divisor_override=1),
        }
        pool = functools.partial(pools[found.declaration.picks], **self._windows[found.site.index])
        return dtypes.weak_like(marked(found.site.kind, pool, x), found.output_type())
