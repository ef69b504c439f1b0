"""Wrapping a model's call, and giving back the kind of thing that was wrapped."""

import functools
from typing import Any

import jax

from jaxpool._hosts import equinox, keras, linen, nnx
from jaxpool._hosts.twins import Wrapper
from jaxpool._stored import stored


@stored
def wrapped(fn: Any, *wrappers: Wrapper) -> Any:
    """`fn`, called through `wrappers`, of which the first is the innermost."""
    return functools.reduce(_wrapped_once, wrappers, fn)


def _wrapped_once(fn: Any, wrapper: Wrapper) -> Any:
    if nnx.is_module(fn):
        return nnx.twin(fn, wrapper)
    if linen.is_module(fn):
        return linen.twin(fn, wrapper)
    if keras.is_layer(fn):
        return keras.twin(fn, wrapper)
    if equinox.is_module(fn):
        return equinox.twin(fn, wrapper)
    if not jax.tree_util.all_leaves([fn]):
        return _WrappedTree(fn, wrapper)
    return functools.update_wrapper(WrappedFunction(wrapper, fn), fn, updated=())


class WrappedFunction(functools.partial[Any]):
    """`wrapper(fn, ...)`. In a class, it becomes a method if `fn` would."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        (fn,) = self.args
        if instance is None or not hasattr(type(fn), "__get__"):
            return self
        return wrapped(fn.__get__(instance, owner), self.func)

    def __reduce__(self) -> Any:
        return wrapped, (*self.args, self.func)


@jax.tree_util.register_pytree_with_keys_class
class _WrappedTree:
    """For a callable pytree of no known library. It has the same leaves, paths and attributes."""

    def __init__(self, fn: Any, wrapper: Wrapper) -> None:
        self.__wrapped__, self._wrapper = fn, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return wrapped, (self.__wrapped__, self._wrapper)

    def __repr__(self) -> str:
        return f"wrapped({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> Any:
        fn = self.__wrapped__
        children, structure = jax.tree.flatten_with_path(fn, lambda node: node is not fn)
        return [(path[0], child) for path, child in children], (structure, self._wrapper)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "_WrappedTree":
        return cls(static[0].unflatten(children), static[1])
