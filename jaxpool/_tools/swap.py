"""Giving another library's pools jaxpool's rules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.checks import Ties
from jaxpool._arguments.mode import is_plain
from jaxpool._hosts import jaxprs
from jaxpool._pools.average import avg_pool
from jaxpool._pools.extrema import max_pool, min_pool
from jaxpool._pools.marks import marked
from jaxpool._sites.choosing import SelectSite, check_reach, nothing_chosen
from jaxpool._sites.in_place import Edit, Run, run_edited
from jaxpool._sites.kinds import ACTIVATIONS, parse_kinds
from jaxpool._sites.search import Found
from jaxpool._sites.wrapping import wrapped
from jaxpool._stored import stored
from jaxpool._windows.window import Window


def swap_pools(
    fn: Callable[..., Any],
    *,
    ties: Ties = "first",
    select: SelectSite | None = None,
    allow_empty: bool = False,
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
    return wrapped(fn, Swapper(checks.tie_rule(ties), select, allow_empty, parse_kinds(None)))


def foreign_window(found: Found) -> dict[str, Any] | None:
    """The window arguments of another library's pool, if jaxpool's pools take them."""
    reduction = jaxprs.window_reduction(found.eqn)
    if reduction is None or reduction.arguments is None:
        return None
    try:
        Window.parse(found.site.input_shape, **reduction.arguments)
    except (TypeError, ValueError):
        return None
    return reduction.arguments


@stored
@dataclasses.dataclass(frozen=True)
class Swapper:
    """The wrapper that `swap_pools` puts on a model."""

    ties: Any
    select: SelectSite | None = dataclasses.field(hash=False)
    allow_empty: bool
    # The kinds among which sites are numbered for `select`. A pickle keeps them.
    kinds: frozenset[str]

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return fn(*args, **kwargs)
        swap = _Swap(self.ties, self.select)
        result, sites = run_edited(swap, self.kinds, fn, args, kwargs)
        if swap.has_selected or self.allow_empty:
            return result
        if pools := [site for site in sites if site.kind not in ACTIVATIONS]:
            raise nothing_chosen("select", pools, self.kinds)
        raise ValueError(
            "fn has no site to swap. Its pools may be inside a custom_vjp or custom_jvp, or be "
            "written without lax.reduce_window. To run it as it is, pass allow_empty=True."
        )


class _Swap(Edit):
    def __init__(self, ties: Any, select: SelectSite | None) -> None:
        self.key, self.has_selected = ("swap", ties), False
        self._ties, self._select = ties, select
        self._windows: dict[int, dict[str, Any]] = {}

    def choose(self, found: Found) -> bool:
        if found.site.kind in ACTIVATIONS or not (self._select is None or self._select(found.site)):
            return False
        self.has_selected = True
        if (window := foreign_window(found)) is None:
            return False
        check_reach("select", found)
        self._windows[found.site.index] = window
        return True

    def apply(self, found: Found, operands: list[Any], run: Run) -> list[Any]:
        pools: dict[str, Callable[..., Any]] = {
            "max_pool": functools.partial(max_pool, ties=self._ties),
            "min_pool": functools.partial(min_pool, ties=self._ties),
            "sum_pool": functools.partial(avg_pool, divisor_override=1),
        }
        pool = functools.partial(pools[found.site.kind], **self._windows[found.site.index])
        y = marked(found.site.kind, pool, operands[0])
        return [dtypes.weak_like(y, found.output_type())]
