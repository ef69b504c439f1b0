"""What the libraries' twins have in common.

A model's *twin* has the model's own state, and a subclass of its class that has the same name.
Its call goes through one or more wrappers.
"""

import contextvars
import copy
import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any

import jaxpool._stored

Wrapper = Callable[..., Any]
"""`wrapper(fn, *args, **kwargs)` stands for `fn(*args, **kwargs)`. It can be hashed and pickled.
One that changes gradients has a true `changes_gradients`."""

# The attribute that holds a twin's wrappers, the innermost first. Pickles hold this name.
WRAPPERS = "_jaxpool_program_wrappers"

_running_twins: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "running twins", default=frozenset()
)


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Whether `value` is of a library's class, with no import: its maker has already done that."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def call_wrapped(twin: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the bare `method` of `twin` through the twin's wrappers."""
    running = _running_twins.get()
    # A model that calls itself is wrapped once, not once for each level.
    for wrapper in () if id(twin) in running else getattr(twin, WRAPPERS, None) or ():
        method = functools.partial(wrapper, method)
    token = _running_twins.set(running | {id(twin)})
    try:
        return method(*args, **kwargs)
    finally:
        _running_twins.reset(token)


def is_running(twin: Any) -> bool:
    return id(twin) in _running_twins.get()


def wrapped_call(bare: Callable[..., Any]) -> Callable[..., Any]:
    """The method that a twin has in place of the method `bare`."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_wrapped(self, functools.partial(bare, self), *args, **kwargs)

    return functools.update_wrapper(call, bare, updated=())


def reduced(bare: Any, twin: Any) -> Any:
    """What `twin.__reduce__` returns: a pickle holds the bare model, and wraps it again."""
    return jaxpool._stored.wrapped, (bare, *(getattr(twin, WRAPPERS, None) or ()))


def shallow_copy(bare: Any, twin: Any) -> Any:
    """What `twin.__copy__` returns. By `reduced` alone, a copy would share the very attributes."""
    wrap, arguments = reduced(copy.copy(bare), twin)
    return wrap(*arguments)


def sharing_attributes(cls: Any, model: Any) -> Any:
    """An instance of `cls` that has the very `__dict__` of `model`."""
    new = object.__new__(cls)
    dict_descriptor(cls).__set__(new, dict_descriptor(type(model)).__get__(model))
    return new


def dict_descriptor(cls: type) -> Any:
    """Python's own means to get and set an instance's `__dict__`, whatever a subclass overrides."""
    return next(vars(c)["__dict__"] for c in cls.__mro__[::-1] if "__dict__" in vars(c))


def subclass(cls: Any, members: dict[str, Any], metaclass: Any = None, **options: Any) -> Any:
    """A subclass with the name, the module and the docstring of `cls`."""
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return (metaclass or type(cls))(cls.__name__, (cls,), names | members, **options)


def picklable_subclass(
    cls: Any, build: Callable[[Any], type], members: dict[str, Any], **options: Any
) -> Any:
    """A `subclass` that pickles as `build(cls)`. By its name, pickle would find `cls` itself."""
    base: Any = type(cls)
    return subclass(cls, members, _rebuilding_metaclass(base, build), **options)


@functools.cache
def _rebuilding_metaclass(base: type, build: Callable[[Any], type]) -> type:
    metaclass = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, lambda cls: (build, cls.__bases__))
    return metaclass
