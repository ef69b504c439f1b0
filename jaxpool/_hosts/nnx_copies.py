"""Copies of NNX modules to call, and what the call changed in them."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxpool._arguments.checks import holds_tracer
from jaxpool._hosts.state import Change


def _nnx() -> Any:
    """There can be no NNX module unless the caller has imported it."""
    return sys.modules.get("flax.nnx")


def has_state(value: Any) -> bool:
    return bool(_nnx()) and isinstance(value, _nnx().Pytree | _nnx().Variable)


def _nodes(modules: list[Any]) -> list[Any]:
    return [node for _, node in _nnx().iter_graph(modules) if has_state(node)] if modules else []


@dataclasses.dataclass(frozen=True, eq=False)
class _Existing:
    """In a new attribute, a module or variable that was there before. It is a leaf."""

    original: Any


class Copies:
    def __init__(self, modules: list[Any]) -> None:
        self.modules = _nnx().merge(*_nnx().split(modules), copy=True) if modules else []
        self._pairs = list(zip(_nodes(modules), _nodes(self.modules), strict=True))
        self._originals = {id(copy): original for original, copy in self._pairs}
        self._before = [_contents(*pair) for pair in self._pairs]

    def changes(self) -> Iterator[Change]:
        for (original, copy), before in zip(self._pairs, self._before, strict=True):
            after = _contents(original, copy)
            for name in before | after:
                if name not in after:
                    yield Change(None, functools.partial(_delete, original, name))
                elif list(map(id, after[name])) == list(map(id, before.get(name, [after]))):
                    continue
                elif name is None:
                    yield Change(copy, functools.partial(_update, original))
                else:
                    value = jax.tree.map(self._marked, vars(copy)[name], is_leaf=self._is_copy)
                    yield Change(value, functools.partial(_assign, original, name))

    def _is_copy(self, value: Any) -> bool:
        return id(value) in self._originals

    def _marked(self, leaf: Any) -> Any:
        return _Existing(self._originals[id(leaf)]) if self._is_copy(leaf) else leaf


def _contents(original: Any, copy: Any) -> dict[str | None, list[Any]]:
    """By attribute, or under `None` for a variable, the objects whose identity shows a change."""
    if isinstance(copy, _nnx().Variable):
        return {None: jax.tree.leaves(copy)}
    # What is static is shared with the original, and need not be a tree that JAX can flatten.
    return {
        name: [value] if value is vars(original).get(name) else jax.tree.leaves(value, has_state)
        for name, value in vars(copy).items()
        if name != "_pytree__state"
    }


# NNX refuses any change from another trace than the object's own. One with no tracer does no harm.


def _update(variable: Any, new: Any) -> None:
    if holds_tracer(new):
        variable.set_raw_value(new.get_raw_value())
    variable.update_from_state(new)


def _assign(module: Any, name: str, marked: Any) -> None:
    value = jax.tree.map(lambda a: a.original if isinstance(a, _Existing) else a, marked)
    (setattr if holds_tracer(marked) else object.__setattr__)(module, name, value)


def _delete(module: Any, name: Any, _: None) -> None:
    object.__delattr__(module, name)
