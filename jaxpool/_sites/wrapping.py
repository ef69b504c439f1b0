"""Wrapping a model's call, and giving back the kind of thing that was wrapped."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

Wrapper = Callable[..., Any]
"""`wrapper(fn, *args, **kwargs)` stands for `fn(*args, **kwargs)`. It can be hashed and pickled."""


def _is_a(fn: Any, library: str, name: str) -> bool:
    """There can be no such model unless the caller has imported its library."""
    return isinstance(fn, getattr(sys.modules.get(library), name, ()))


def wrapped(fn: Any, wrapper: Wrapper) -> Any:
    if _is_a(fn, "flax.nnx", "Module"):
        from jaxpool._hosts.nnx import twin

        return twin(fn, wrapper)
    # A bound module already has its place among its parent's variables.
    if _is_a(fn, "flax.linen", "Module") and fn.scope is None:
        return _linen_module(fn, wrapper)
    if _is_a(fn, "keras", "Layer"):
        return _keras_class()(fn, wrapper)
    if not jax.tree_util.all_leaves([fn]):
        return _Tree(fn, wrapper)
    # `Call` looks inside a partial function.
    return functools.update_wrapper(functools.partial(wrapper, fn), fn, updated=())


def _linen_module(module: Any, wrapper: Wrapper) -> Any:
    """Linen rebuilds a module from its class and fields, so the wrapper is a part of the class."""
    cls = type(module)

    @sys.modules["flax.linen"].nowrap
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(cls.__call__, self), *args, **kwargs)

    members = {
        "__call__": functools.update_wrapper(call, cls.__call__, updated=()),
        "__module__": cls.__module__,
        "__reduce__": lambda self: (_linen_module, (module.clone(name=self.name), wrapper)),
    }
    copy = module.clone()
    object.__setattr__(copy, "__class__", type(cls.__name__, (cls,), members))
    return copy


@functools.cache
def _keras_class() -> Any:
    base: Any = sys.modules["keras"].Layer

    class Wrapped(base):
        """It holds the layer, so that a model around it finds the weights."""

        def __init__(self, layer: Any, wrapper: Wrapper) -> None:
            super().__init__(name=layer.name, autocast=False, trainable=layer.trainable)
            self.layer, self._wrapper, self.built = layer, wrapper, True

        def call(self, *args: Any, **kwargs: Any) -> Any:
            return self._wrapper(self.layer, *args, **kwargs)

        def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
            return self.layer(*args, **kwargs)

        def __reduce__(self) -> Any:
            return wrapped, (self.layer, self._wrapper)

    return Wrapped


@jax.tree_util.register_pytree_with_keys_class
class _Tree:
    """A callable pytree with the leaves, paths and attributes of another. It hashes by identity."""

    def __init__(self, fn: Any, wrapper: Wrapper) -> None:
        self.__wrapped__, self._wrapper = fn, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    # For `isinstance`, by which Equinox's `Sequential` knows a layer that takes state.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrapped, (self.__wrapped__, self._wrapper)

    def __repr__(self) -> str:
        return f"wrapped({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> Any:
        fn = self.__wrapped__
        children, structure = jax.tree.flatten_with_path(fn, lambda node: node is not fn)
        return [(path[0], child) for path, child in children], (structure, self._wrapper)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "_Tree":
        return cls(static[0].unflatten(children), static[1])
