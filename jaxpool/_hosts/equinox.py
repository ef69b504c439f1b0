"""What the tools know of Equinox: how to make a twin of a module, and how a `State` is used up."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxpool._hosts import twins
from jaxpool._hosts.twins import WRAPPERS, Wrapper
from jaxpool._stored import stored


def is_module(value: Any) -> bool:
    return twins.is_instance(value, "equinox", "Module")


def is_transformed_function(value: Any) -> bool:
    """Whether `value` is a module only so as to carry a function, as what `filter_jit` returns."""
    home = type(value).__module__
    return is_module(value) and home.startswith("equinox.") and not home.startswith("equinox.nn")


def is_state(value: Any) -> bool:
    return twins.is_instance(value, "equinox.nn", "State")


def modules_by_path(model: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield (), model
    is_leaf = lambda node: node is not model and is_module(node)  # noqa: E731
    for keys, child in jax.tree.leaves_with_path(model, is_leaf):
        if is_module(child):
            start = jax.tree_util.keystr(keys, simple=True, separator="/")
            yield from (((start, *rest), module) for rest, module in modules_by_path(child))


@contextlib.contextmanager
def unchanged(objects: Sequence[Any]) -> Iterator[None]:
    """Afterwards, each `State` among `objects` is whole, though `set` empties its `self`."""
    contents = [(state, dict(vars(state))) for state in filter(is_state, objects)]
    try:
        yield
    finally:
        for state, before in contents:
            vars(state).update(before)


@stored
@functools.cache
def equinox_twin_class(cls: Any) -> type:
    def hash_of(self: Any) -> int:
        try:
            return cls.__hash__(self)
        except TypeError:
            # Arrays have no hash, and `jax.jit` wants one for the function that it is given.
            return id(self)

    def reduce(self: Any) -> Any:
        bare = object.__new__(cls)
        vars(bare).update({name: value for name, value in vars(self).items() if name != WRAPPERS})
        return twins.reduced(bare, self)

    # A static field carries the wrappers through flattening. In the class, they would stay in JAX's
    # registry of pytrees for good.
    field = sys.modules["equinox"].field(static=True, default=(), kw_only=True)
    members = {"__call__": twins.wrapped_call(cls.__call__), "__hash__": hash_of, WRAPPERS: field}
    members |= {"__reduce__": reduce, "__annotations__": {WRAPPERS: tuple}}
    twin_class = twins.picklable_subclass(cls, equinox_twin_class, members)
    # Equinox has written its flattening by now. From here on the field counts as an `InitVar`,
    # which `dataclasses.fields` leaves out, and `dataclasses.replace` passes on.
    spec = (WRAPPERS, dataclasses.InitVar, dataclasses.field(default=()))
    holder: Any = dataclasses.make_dataclass("holder", [spec])
    twin_class.__dataclass_fields__[WRAPPERS] = holder.__dataclass_fields__[WRAPPERS]
    return twin_class


def twin(module: Any, wrapper: Wrapper) -> Any:
    cls: Any = type(module)
    new = object.__new__(cls if hasattr(cls, WRAPPERS) else equinox_twin_class(cls))
    # An instance that was made by calling the twin's class may hold Equinox's mark for "missing".
    earlier = getattr(module, WRAPPERS, None) or ()
    vars(new).update(vars(module) | {WRAPPERS: (*earlier, wrapper)})
    return new
