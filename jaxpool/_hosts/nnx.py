"""What the tools know of Flax NNX: how to make a twin of a module, and a copy.

A twin shares one `__dict__` with its module, so `eval()` on either is seen by both. The wrappers
are kept apart. They show among the twin's attributes alone, and go along when Flax copies it. While
the twin runs they do not show, since a module may walk its own attributes, as `bridge.ToNNX` does.
"""

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax

from jaxpool._hosts import keras, twins
from jaxpool._hosts.twins import WRAPPERS, Wrapper
from jaxpool._stored import stored

_wrappers_by_twin: weakref.WeakKeyDictionary[Any, tuple[Wrapper, ...]] = weakref.WeakKeyDictionary()


def is_module(value: Any) -> bool:
    return twins.is_instance(value, "flax.nnx", "Module")


def has_state(value: Any) -> bool:
    """Whether `value` is something that `copies` takes."""
    is_nnx = twins.is_instance(value, "flax.nnx", "Pytree", "Variable")
    return is_nnx and not _is_keras_class(type(value))


def modules_by_path(model: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Unlike `nnx.iter_modules`, this takes a module that Flax could not flatten."""
    pending, seen = collections.deque[Any]([((), model)]), set()
    while pending:
        path, node = pending.popleft()
        children = vars(node) if is_module(node) else node
        if isinstance(children, Mapping | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            if is_module(node):
                yield path, node
            pairs = children.items() if isinstance(children, Mapping) else enumerate(children)
            pending.extend(((*path, key), child) for key, child in pairs)


def variables(objects: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each variable in `objects`, with its path. Those of a copy come in the same order."""
    nnx = sys.modules["flax.nnx"]
    nodes = nnx.iter_graph(objects, graph=True)
    return [(path, node) for path, node in nodes if isinstance(node, nnx.Variable)]


def parameters(node: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """What `nnx.grad` differentiates: a module's `nnx.Param`s, or a variable by itself."""
    param = sys.modules["flax.nnx"].Param
    return [
        (path, each) for path, each in variables(node) if each is node or isinstance(each, param)
    ]


def state_of_gradients(node: Any, grads: Mapping[Any, Any]) -> Any:
    """What `nnx.grad` gives for `node`. `grads` is keyed by the identity of a parameter."""
    nnx, (new,) = sys.modules["flax.nnx"], copies([node])
    for (_, original), (_, variable) in zip(parameters(node), parameters(new), strict=True):
        variable.set_value(grads.get(id(original)))
    return new if isinstance(new, nnx.Variable) else nnx.state(new, nnx.Param, graph=True)


def contents(objects: list[Any]) -> list[tuple[str, Any]]:
    """What each variable in `objects` holds, with a name such as `"Net.dropout.rngs.count"`."""
    return [
        (".".join(map(str, [type(objects[place]).__name__, *keys])), variable.get_raw_value())
        for (place, *keys), variable in (variables(objects) if objects else ())
    ]


def value_of(variable: Any) -> Any:
    value = variable.get_value()
    return value[...] if isinstance(value, jax.Ref) else value


def copies(objects: list[Any]) -> list[Any]:
    """Copies of modules and variables, to call and throw away. What they share stays shared."""
    if not objects:
        return []
    nnx = sys.modules["flax.nnx"]
    # Variables that are refs or hijax values would share their storage with a copy.
    with nnx.var_defaults(hijax=False, ref=False):
        graph, state = nnx.split(objects, graph=True)
        copied = nnx.merge(graph, nnx.with_vars(state, hijax=False, ref=False), copy=True)
    # Flax shares the attributes that it takes to be static, though a call may change them.
    memo: dict[int, Any] = {}
    for _, node in nnx.iter_graph(copied, graph=True):
        if isinstance(node, nnx.Pytree):
            vars(node).update({k: _with_new_containers(v, memo) for k, v in vars(node).items()})
    return copied


def _with_new_containers(value: Any, memo: dict[int, Any]) -> Any:
    if not isinstance(value, list | dict | set | collections.deque):
        return value
    if id(value) not in memo:
        new = memo[id(value)] = copy.copy(value)
        if isinstance(new, list | dict):
            for key in list(new) if isinstance(new, dict) else range(len(new)):
                new[key] = _with_new_containers(new[key], memo)
    return memo[id(value)]


def subclass(cls: Any, build: Callable[[Any], type], members: dict[str, Any]) -> type:
    """A subclass that Flax treats as it does `cls`. Pickles make it again by `build(cls)`."""
    # Keras passes this option itself.
    options = {} if _is_keras_class(cls) else {"pytree": cls._pytree__is_pytree}
    return twins.picklable_subclass(cls, build, members, **options)


def _is_keras_class(cls: Any) -> bool:
    """Under `KERAS_NNX_ENABLED`, Keras's layers are NNX modules, which `fit` enters by `call`."""
    return issubclass(cls, getattr(sys.modules.get("keras"), "Layer", ()))


class _TwinAttributes(MutableMapping[str, Any]):
    """What `vars(twin)` gives: the shared attributes, and the wrappers."""

    def __init__(self, twin: Any) -> None:
        self._twin, self._shared = twin, twins.dict_descriptor(type(twin)).__get__(twin)

    def copy(self) -> dict[str, Any]:
        return self._shared | ({} if twins.is_running(self._twin) else {WRAPPERS: self[WRAPPERS]})

    def clear(self) -> None:
        self._shared.clear()

    def __getitem__(self, name: str) -> Any:
        return getattr(self._twin, WRAPPERS) if name == WRAPPERS else self._shared[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == WRAPPERS:
            object.__setattr__(self._twin, name, value)
        else:
            self._shared[name] = value

    def __delitem__(self, name: str) -> None:
        del self._shared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())


@stored
@functools.cache
def nnx_twin_class(cls: Any) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        if type(self).__base__ is not cls:
            # A layer hook has made a further subclass, which the pickle must name.
            return cls.__reduce_ex__(self, protocol)
        return twins.reduced(twins.sharing_attributes(cls, self), self)

    def shallow_copy(self: Any) -> Any:
        new = object.__new__(type(self))
        vars(new).update(vars(copy.copy(twins.sharing_attributes(cls, self))))
        object.__setattr__(new, WRAPPERS, getattr(self, WRAPPERS))
        return new

    method = "call" if _is_keras_class(cls) else "__call__"
    members = {
        method: twins.wrapped_call(getattr(cls, method)),
        "__reduce_ex__": reduce,
        "__copy__": shallow_copy,
        "__dict__": property(_TwinAttributes),
        WRAPPERS: property(lambda s: _wrappers_by_twin.get(s, ()), _wrappers_by_twin.__setitem__),
        # `jax.jit` hashes the function that it is given, and a dataclass may not allow that.
        "__hash__": object.__hash__,
        "__eq__": object.__eq__,
    }
    if _is_keras_class(cls):
        members |= keras.guards_against_copies(cls)
    return subclass(cls, nnx_twin_class, members)


def twin(module: Any, wrapper: Wrapper) -> Any:
    cls: Any = type(module)
    new = twins.sharing_attributes(cls if hasattr(cls, WRAPPERS) else nnx_twin_class(cls), module)
    object.__setattr__(new, WRAPPERS, (*getattr(module, WRAPPERS, ()), wrapper))
    return new
