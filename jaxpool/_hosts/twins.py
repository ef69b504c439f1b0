"""Subclasses that stand in for a model's class."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def _metaclass(base: type, build: Callable[[type], type]) -> type:
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, lambda cls: (build, cls.__bases__))
    return metaclass


def subclass(cls: type, build: Callable[[type], type], members: dict[str, Any]) -> type:
    """It has the name of `cls`, by which pickle would find `cls`. So pickles call `build(cls)`."""
    base: Any = type(cls)
    return _metaclass(base, build)(cls.__name__, (cls,), members | {"__module__": cls.__module__})
