"""An NNX module that has the very attributes of another, and calls it through wrappers.

The two share one `__dict__`, so `eval()` on either is seen by both. The wrappers are kept apart,
and show among the twin's attributes alone, so that they go along when Flax copies it.
"""

import functools
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

from jaxpool._hosts.twins import subclass

# Pickles hold this name, and those of `_twin_class` and its module.
_NAME = "_jaxpool_program_wrappers"
_WRAPPERS: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def _dict_descriptor(module: Any) -> Any:
    return next(vars(c)["__dict__"] for c in type(module).__mro__[::-1] if "__dict__" in vars(c))


class _Attributes(MutableMapping[str, Any]):
    def __init__(self, module: Any) -> None:
        self._module, self._shared = module, _dict_descriptor(module).__get__(module)

    def copy(self) -> dict[str, Any]:
        return self._shared | {_NAME: self[_NAME]}

    def clear(self) -> None:
        self._shared.clear()

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module, _NAME) if name == _NAME else self._shared[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name == _NAME:
            object.__setattr__(self._module, name, value)
        else:
            self._shared[name] = value

    def __delitem__(self, name: str) -> None:
        del self._shared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self._shared) + 1


@functools.cache
def _twin_class(cls: Any) -> type:
    def through(count: int, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not count:
            return cls.__call__(module, *args, **kwargs)
        inner = functools.partial(through, count - 1, module)
        return getattr(module, _NAME)[count - 1](inner, *args, **kwargs)

    @functools.wraps(cls.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return through(len(getattr(self, _NAME)), self, *args, **kwargs)

    members: dict[str, Any] = {"__dict__": property(_Attributes), "__call__": call}
    members[_NAME] = property(lambda self: _WRAPPERS.get(self, ()), _WRAPPERS.__setitem__)
    # As a function does, for `jax.jit`.
    members |= {"__hash__": object.__hash__, "__eq__": object.__eq__}
    return subclass(cls, _twin_class, members)


def twin(module: Any, wrapper: Any) -> Any:
    earlier = getattr(module, _NAME, ())
    cls: Any = type(module)
    new: Any = object.__new__(cls if earlier else _twin_class(cls))
    descriptor = _dict_descriptor(module)
    descriptor.__set__(new, descriptor.__get__(module))
    object.__setattr__(new, _NAME, (*earlier, wrapper))
    return new
