"""Giving another library's pools jaxpool's rules."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.checks import Ties
from jaxpool._arguments.plain import is_plain
from jaxpool._hosts import jaxprs
from jaxpool._pools.average import avg_pool
from jaxpool._pools.extrema import max_pool, min_pool
from jaxpool._pools.marks import marked
from jaxpool._sites.calls import trace
from jaxpool._sites.kinds import ACTIVATIONS, parse_kinds
from jaxpool._sites.replay import JitCache, Replay, SelectSite, check_chosen, check_reach
from jaxpool._sites.search import Found, search
from jaxpool._sites.wrapping import wrapped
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
        fn: A model or a loss from any library, not yet differentiated. It takes any arguments. A
            model's state is updated once per call.
        ties: As in [`jaxpool.max_pool`][].
        select: `select(site)` chooses among the pools, each a `Site`. The default is all.
        allow_empty: Whether a call in which no pool is selected runs as it is, or raises
            `ValueError`.

    Returns:
        The kind of thing that `fn` is, called as `fn` is: a module or a layer with the same
        variables, a pytree with the same leaves, or a function.

    Examples:
        >>> from flax import linen
        >>> def loss(x):
        ...     return linen.max_pool(x, (2,)).sum()
        >>> jax.grad(swap_pools(loss, ties="split"))(jnp.ones((2, 1))).ravel()
        Array([0.5, 0.5], dtype=float32)
    """
    check_callable(fn=fn, **({} if select is None else {"select": select}))
    swapper = _Swapper(checks.tie_rule(ties), select, checks.flag("allow_empty", allow_empty))
    return wrapped(fn, swapper)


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


@dataclasses.dataclass(frozen=True)
class _Swapper:
    ties: Any
    select: SelectSite | None = dataclasses.field(hash=False)
    allow_empty: bool
    _cache: JitCache = dataclasses.field(default_factory=weakref.WeakKeyDictionary, compare=False)

    def __reduce__(self) -> Any:
        return _Swapper, (self.ties, self.select, self.allow_empty)

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return fn(*args, **kwargs)
        traced = trace(fn, args, kwargs)
        block = search(traced.program, parse_kinds(None))
        pools = [found for found in block.everything if found.site.kind not in ACTIVATIONS]
        chosen = [found for found in pools if self.select is None or self.select(found.site)]
        swapped = list(filter(foreign_window, chosen))
        if not pools and not self.allow_empty:
            raise ValueError(
                "fn has no site to swap. Its pools may be inside a custom_vjp or custom_jvp, or be "
                "written without lax.reduce_window. To run it as it is, pass allow_empty=True."
            )
        if not self.allow_empty:
            check_chosen("select", chosen, pools)
        check_reach("select", swapped)
        replay = Replay({found.site.index for found in swapped}, self._swap, self._cache)
        return traced.finish(replay.outputs(traced, block, {})[0])

    def _swap(self, found: Found, operands: list[Any], _: None) -> tuple[list[Any], None]:
        pools: dict[str, Callable[..., Any]] = {
            "max_pool": functools.partial(max_pool, ties=self.ties),
            "min_pool": functools.partial(min_pool, ties=self.ties),
            "sum_pool": functools.partial(avg_pool, divisor_override=1),
        }
        pool = functools.partial(pools[found.site.kind], **foreign_window(found) or {})
        y = marked(found.site.kind, pool, operands[0])
        return [dtypes.weak_like(y, found.output_type())], None
