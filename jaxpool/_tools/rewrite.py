"""Hooks on the sites of a traced program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpool._arguments import checks
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.plain import is_plain
from jaxpool._sites.calls import trace
from jaxpool._sites.hooks import Hook, call_with_hook
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.replay import Replay, as_it_was, check_chosen, check_reach
from jaxpool._sites.search import Found, Site, search
from jaxpool._sites.wrapping import wrapped

HookFor = Callable[[Site], Hook | None]
"""`hook_for(site)` returns a hook for that site, or `None`."""


def rewrite_gradients(
    fn: Callable[..., Any], hook_for: HookFor, *, kinds: Kinds = None, allow_empty: bool = False
) -> Any:
    """`fn`, with hooks on the backward pass of its pools and activations.

    Args:
        fn: As in [`jaxpool.swap_pools`][].
        hook_for: `hook_for(site)` gives a hook for that `Site`, or `None`. A hook is
            `hook(grad_input, grad_output, x)`, as in [`jaxpool.backward_hook`][].
        kinds: As in [`jaxpool.find_sites`][].
        allow_empty: Whether a call in which no site gets a hook runs as it is, or raises
            `ValueError`.

    Returns:
        The kind of thing that `fn` is, as from [`jaxpool.swap_pools`][].

    Examples:
        >>> def straight_through(grad_input, grad_output, x):
        ...     return grad_output
        >>> def loss(x):
        ...     return jax.nn.relu(x).sum()
        >>> jax.grad(rewrite_gradients(loss, lambda site: straight_through))(jnp.array([-1.0, 2.0]))
        Array([1., 1.], dtype=float32)
    """
    check_callable(fn=fn, hook_for=hook_for)
    allow_empty = checks.flag("allow_empty", allow_empty)
    return wrapped(fn, _Rewriter(hook_for, parse_kinds(kinds), allow_empty))


def _call_with_hooks(hook_for: HookFor, /, *args: Any, **kwargs: Any) -> Any:
    """What pickles from version 0.2.0 call."""
    return _Rewriter(hook_for, parse_kinds(None), False)(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Rewriter:
    hook_for: HookFor = dataclasses.field(hash=False)
    kinds: frozenset[str]
    allow_empty: bool

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_plain():
            return fn(*args, **kwargs)
        traced = trace(fn, args, kwargs)
        block = search(traced.program, self.kinds)
        hooks: dict[int, Hook] = {}
        for found in block.everything:
            hook = self.hook_for(found.site)
            if hook is not None and not callable(hook):
                raise TypeError(
                    f"hook_for must return a function or None, got {hook!r} for {found.site}."
                )
            if hook is not None:
                hooks[found.site.index] = hook
        chosen = [block.everything[index] for index in hooks]
        if not self.allow_empty:
            check_chosen("hook_for", chosen, block.everything, traced.program)
        # A while loop has no reverse mode.
        check_reach("hook_for", chosen, barred=["while"])
        replay = Replay(hooks, functools.partial(_hooked, hooks))
        return traced.finish(replay.outputs(traced, block, {})[0])


def _hooked(
    hooks: dict[int, Hook], found: Found, operands: list[Any], _: None
) -> tuple[list[Any], None]:
    at, indices = found.operand, []

    def call(x: Any) -> Any:
        y, rest = found.split(as_it_was(found.eqn, [*operands[:at], x, *operands[at + 1 :]]))
        indices.extend(rest)
        return y

    hook, y_type = hooks[found.site.index], found.output_type()
    y = call_with_hook(call, operands[at], hook, lambda: (y_type, operands))
    return [*jax.tree.leaves(y), *indices], None
