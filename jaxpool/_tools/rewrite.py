"""Hooks on the sites of a traced program."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jaxpool._arguments import checks
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.mode import replaceable
from jaxpool._hosts.jaxprs import Program
from jaxpool._sites.choosing import check_reach, nothing_chosen
from jaxpool._sites.edits import Edit, OnArrays
from jaxpool._sites.hooks import Hook, attach_hook, is_hookable
from jaxpool._sites.in_place import run_edited
from jaxpool._sites.kinds import Kinds, parse_kinds
from jaxpool._sites.search import Found, Site
from jaxpool._sites.wrapping import wrapped
from jaxpool._sites.zeros import add_to
from jaxpool._stored import Stored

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
    return wrapped(fn, Rewriter(hook_for, parse_kinds(kinds), allow_empty))


@dataclasses.dataclass(frozen=True)
class Rewriter(metaclass=Stored):
    """The wrapper that `rewrite_gradients` puts on a model."""

    hook_for: HookFor = dataclasses.field(hash=False)
    kinds: frozenset[str]
    allow_empty: bool
    changes_gradients: ClassVar[bool] = True

    @replaceable
    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hooking = _Hooking(self.hook_for)
        result, sites = run_edited(hooking, self.kinds, fn, args, kwargs)
        if not hooking.hooks and not self.allow_empty:
            raise nothing_chosen("hook_for", sites, self.kinds)
        return result


class _Hooking(Edit):
    key = "hook"

    def __init__(self, hook_for: HookFor) -> None:
        self._hook_for = hook_for
        self.hooks: dict[int, Hook] = {}
        self.hook_programs: list[Program] = []

    def choose(self, found: Found) -> bool:
        hook = self._hook_for(found.site)
        if hook is None:
            return False
        if not callable(hook):
            raise TypeError(
                f"hook_for must return a function or None, got {hook!r} for {found.site}."
            )
        # A while loop has no reverse mode.
        check_reach("hook_for", found, barred=["while"])
        self.hooks[found.site.index] = hook
        return True

    def surround(self, found: Found, x: Any, reads: list[Any]) -> tuple[Any, OnArrays]:
        if not is_hookable(x):
            return x, list
        hooked = attach_hook(self.hooks[found.site.index], x, found.output_type(), reads)
        self.hook_programs.append(hooked.hook_program)

        def finish(results: list[Any]) -> list[Any]:
            y, indices = found.split(results)
            return [*jax.tree.leaves(add_to(y, hooked.carrier)), *indices]

        return hooked.x, finish
