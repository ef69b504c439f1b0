"""What the tools know of Flax Linen: how to make a twin of a module, and to leave one unchanged.

A twin shares one `__dict__` with its module, so the two are bound, named and initialised as one.
Linen builds modules again from their class and fields, so the wrappers are a part of the class.
"""

import contextlib
import copy
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax.extend.core import set_current_trace

from jaxpool._hosts import twins
from jaxpool._hosts.twins import WRAPPERS, Wrapper

# Linen's `jit` compiles once for each class, so equal wrappers must give the same one.
_twin_classes: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def is_module(value: Any) -> bool:
    return twins.is_instance(value, "flax.linen", "Module")


def twin(module: Any, wrapper: Wrapper) -> Any:
    earlier = vars(type(module)).get(WRAPPERS, ())
    key = (type(module).__base__ if earlier else type(module), (*earlier, wrapper))
    if (twin_class := _twin_classes.get(key)) is None:
        twin_class = _twin_classes[key] = _twin_class(*key)
    return twins.sharing_attributes(twin_class, module)


def _twin_class(cls: Any, wrappers: tuple[Wrapper, ...]) -> Any:
    def reduce(self: Any) -> Any:
        return twins.reduced(twins.sharing_attributes(cls, self), self)

    def get_id(self: Any) -> Any:
        return _id_class()(vars(self)["_id"].id, cls.__name__, wrappers)

    twin_class = twins.subclass(cls, {WRAPPERS: wrappers})
    # These are set afterwards, so that Linen does not take them for methods of the model.
    twin_class.__call__, twin_class.__reduce__ = twins.wrapped_call(cls.__call__), reduce
    twin_class.__copy__ = lambda self: twins.shallow_copy(twins.sharing_attributes(cls, self), self)
    twin_class._id = property(get_id, lambda self, new: vars(self).update(_id=new))
    return twin_class


@functools.cache
def _id_class() -> Any:
    base: Any = importlib.import_module("flax.ids").FlaxId

    class TwinId(base):
        """Linen replaces all the modules that have one id by the first of them that it meets."""

        __hash__ = base.__hash__

        def __init__(self, number: int, name: str, wrappers: tuple[Wrapper, ...]) -> None:
            super().__init__(number)
            self.name, self.wrappers = name, wrappers

        def __eq__(self, other: object) -> bool:
            is_same_module = super().__eq__(other)
            if is_same_module and getattr(other, "wrappers", ()) != self.wrappers:
                raise ValueError(
                    f"A shared {self.name} is wrapped in two ways, or is both wrapped and bare, "
                    "and Linen would run only one of them. Wrap every use alike, or wrap the "
                    "module around them and choose among its sites."
                )
            return is_same_module

    return TwinId


@contextlib.contextmanager
def unchanged(trace_that_made: Callable[[Any], Any], dropped: list[str]) -> Iterator[None]:
    """Modules that are already bound keep their variables, random streams and names.

    `trace_that_made(state)` gives the caller's trace with that opaque state, or `None`.
    `dropped` gets the name of each variable or stream that would have changed.
    """
    linen: Any = sys.modules.get("flax.linen")
    if not hasattr(linen, "intercept_methods"):
        yield
        return
    snapshot = _Snapshot()

    def watch(module: Any) -> Any:
        """The trace that bound `module`, if that was outside this call."""
        scope = getattr(module, "scope", None)
        if scope is None or trace_that_made(scope.root.trace_level) is None:
            return None
        snapshot.watch(scope)
        return trace_that_made(scope.trace_level)

    def intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        trace = watch(context.module)
        if trace is None or context.method_name != "setup":
            return proceed(*args, **kwargs)
        # It runs only once, and what it makes stays in the module. So it runs for real.
        with set_current_trace(trace):
            proceed(*args, **kwargs)
        snapshot.keep(context.module.scope)
        return None

    # The call may close over the module that is running, and give it parameters or submodules.
    running = linen.module._context.module_stack[-1]
    names = []
    if watch(running) is not None:
        tables = running._state.autoname_cursor, running._state.children, running.scope.reservations
        names = [
            (table, {k: copy.copy(v) if isinstance(v, set) else v for k, v in table.items()})
            for table in tables
        ]
    try:
        with linen.intercept_methods(intercept):
            yield
    finally:
        dropped += snapshot.changed()
        snapshot.restore()
        for table, before in names:
            table.clear()
            table.update(before)


class _Snapshot:
    """Variables and random counters as they were. Scopes share the nested dicts that hold them."""

    def __init__(self) -> None:
        self._scopes: dict[int, Any] = {}
        # By the identity of a dict: the dict, and a shallow copy.
        self._before: dict[int, tuple[Any, Any]] = {}

    def watch(self, scope: Any) -> None:
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = scope
            if scope.parent is not None:
                self.watch(scope.parent)
            elif id(scope._variables) not in self._before:
                self.keep(scope)

    def keep(self, scope: Any) -> None:
        """Take what `scope` holds now as what is to be restored."""
        for nested in (scope._variables, scope.rng_counters):
            self._before |= {id(each): (each, dict(each)) for each in _dicts_in(nested)}

    def changed(self) -> list[str]:
        pairs = self._before.values()
        return [str(k) for now, before in pairs for k in before if now.get(k) is not before[k]]

    def restore(self) -> None:
        for scope in self._scopes.values():
            self._restore_variables(scope._variables)
            for counters in _dicts_in(scope.rng_counters) if scope.parent is None else ():
                before = self._before.get(id(counters), (None, {}))[1]
                counters.update(
                    {k: before.get(k, 0) for k, n in counters.items() if type(n) is int}
                )

    def _restore_variables(self, holder: dict[str, Any]) -> None:
        """A scope below the root also lists its collections, as dicts or as frozen mappings."""
        before = self._before.get(id(holder), (None, {}))[1]
        for key, value in list(holder.items()):
            if isinstance(value, dict):
                self._restore_variables(value)
                if not value and id(value) not in self._before:
                    del holder[key]
            elif key in before:
                holder[key] = before[key]
            elif not isinstance(value, Mapping):
                del holder[key]


def _dicts_in(nested: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    yield nested
    for value in nested.values():
        if isinstance(value, dict):
            yield from _dicts_in(value)
