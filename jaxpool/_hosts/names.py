"""What JAX's name stack says of an operation: its path, and whether it was differentiated."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import source_info_util

NameStack = Any

_RECOMPUTED = "rematted_computation"


class ModulePath(str):
    """A scope that holds the path of the NNX or Equinox module that is running."""


def current() -> NameStack:
    return source_info_util.current_name_stack()


def _entries(stacks: Sequence[NameStack], kind: str) -> Iterator[str]:
    return (e.name for stack in stacks for e in stack.stack if type(e).__name__ == kind)


def scopes(stacks: Sequence[NameStack]) -> list[str]:
    """The very objects that were given to `jax.named_scope`."""
    return list(_entries(stacks, "Scope"))


def path(stacks: Sequence[NameStack]) -> str:
    """The path of an operation, from its name stack and those of the equations around it."""
    opened = scopes(stacks)
    modules = [scope for scope in opened if isinstance(scope, ModulePath)]
    if not modules:
        return "/".join(filter(None, map(str, stacks)))
    # Equinox opens a scope named for the class of each layer, which the module's path replaces.
    others = (s for s in opened if not isinstance(s, ModulePath) and not s.startswith("eqx."))
    return "/".join([modules[-1], *others])


def is_differentiated(stacks: Sequence[NameStack]) -> bool:
    """Whether `grad`, `vjp` or `jvp` made the operation."""
    return "jvp" in _entries(stacks, "Transform") or is_in_a_backward_pass(stacks)


def is_in_a_backward_pass(stacks: Sequence[NameStack]) -> bool:
    return "transpose" in _entries(stacks, "Transform")


def is_recomputed(stacks: Sequence[NameStack]) -> bool:
    """Whether the operation is one of the forward pass, which a `checkpoint` runs again."""
    return _RECOMPUTED in scopes(stacks)


def undifferentiated(stack: NameStack) -> NameStack:
    """The name stack that the operation, or the one whose derivative it is, has with no `grad`."""
    added = ("jvp", "transpose", "checkpoint", _RECOMPUTED)
    return type(stack)(tuple(entry for entry in stack.stack if entry.name not in added))
