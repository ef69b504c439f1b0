"""The kinds of site, and a choice among them."""

from collections.abc import Collection
from typing import Any, Literal

from jaxpool._hosts.activations import NAMED_ACTIVATIONS
from jaxpool._hosts.jaxprs import WINDOW_KINDS
from jaxpool._pools.marks import DECLARED, Declaration

Kinds = Literal["all"] | Collection[str] | None
"""Which kinds of site to find: a list of names; `None` for every pool and activation; or `"all"`,
which adds `"max"` and `"mean"`."""

REDUCTIONS = frozenset({"max", "mean"})
ACTIVATIONS = NAMED_ACTIVATIONS | {"gelu", "sigmoid", "tanh"}


def declaration(kind: str) -> Declaration:
    """Another library's pool is declared as ours of the same name is."""
    return DECLARED.get(kind, Declaration(picks="max" if kind == "max" else None))


def parse_kinds(kinds: Any) -> frozenset[str]:
    valid = ACTIVATIONS | REDUCTIONS | WINDOW_KINDS | set(DECLARED)
    if kinds is None:
        return valid - REDUCTIONS
    if isinstance(kinds, str) and kinds == "all":
        return valid
    is_collection = isinstance(kinds, Collection) and not isinstance(kinds, str)
    names = list(kinds) if is_collection else []
    if not names or not all(isinstance(name, str) and name in valid for name in names):
        raise (ValueError if isinstance(kinds, Collection) else TypeError)(
            f'kinds must be None, "all", or a list of one or more names, got {kinds!r}. The names '
            f"are {', '.join(sorted(valid))}."
        )
    return frozenset(names)
