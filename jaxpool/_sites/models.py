"""Finding the models that a call is given, and naming the module of theirs that is running."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxpool._hosts import equinox, keras, nnx, tracebacks
from jaxpool._hosts.names import ModulePath

# How many functions deep to look among the variables that they close over.
_MOST_CLOSURES = 3


def models_in(parts: Sequence[Any]) -> list[Any]:
    """The modules, layers and Equinox `State`s in `parts`, or named by the functions among them."""
    return reachable(parts, _is_model)


def reachable(parts: Sequence[Any], is_wanted: Callable[[Any], bool]) -> list[Any]:
    found: list[Any] = []
    seen: dict[int, Any] = {}
    # What was passed comes before what is closed over, and so gives a shared module its path.
    pending = collections.deque((part, 0) for part in parts)
    while pending:
        value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_wanted(value):
            found.append(value)
            continue
        pending.extendleft((each, depth) for each in _contents(value, is_passed=depth == 0)[::-1])
        if depth < _MOST_CLOSURES:
            pending.extend((each, depth + 1) for each in _closed_over(value))
    return found


def _is_model(value: Any) -> bool:
    if equinox.is_module(value):
        return not equinox.is_transformed_function(value)
    return nnx.is_module(value) or keras.is_layer(value) or equinox.is_state(value)


def _contents(value: Any, *, is_passed: bool) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return list(getattr(value, "__dict__", {}).values())
    # A container that is only closed over may be a whole data set.
    if isinstance(value, list | tuple | dict) and is_passed:
        return list(value.values() if isinstance(value, dict) else value)
    inner = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return [] if inner is None else [inner]


def _closed_over(value: Any) -> Iterator[Any]:
    if not inspect.isfunction(value) or tracebacks.is_library(value.__code__.co_filename):
        return
    for cell in value.__closure__ or ():
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    yield from (value.__globals__.get(name) for name in value.__code__.co_names)


class ModulePaths:
    """The paths of the NNX and Equinox modules in a call, as in `"ResNet/blocks/3"`.

    Only methods that were called from the frame whose `id` is `boundary` count as running.
    """

    def __init__(self, parts: Sequence[Any], boundary: int) -> None:
        self._parts, self._boundary = parts, boundary

    @functools.cached_property
    def _by_id(self) -> dict[int, tuple[ModulePath, Any]]:
        """It holds each module too, so that no other object can take its identity."""
        paths: dict[int, tuple[ModulePath, Any]] = {}
        for model in models_in(self._parts):
            for host in (host for host in (nnx, equinox) if host.is_module(model)):
                for keys, module in host.modules_by_path(model):
                    path = ModulePath("/".join(map(str, [type(model).__name__, *keys])))
                    paths.setdefault(id(module), (path, module))
        return paths

    def running(self) -> ModulePath | None:
        """The path of the innermost of those modules that has a method running."""
        running = tracebacks.running_objects(self._boundary) if self._by_id else ()
        return next((self._by_id[id(each)][0] for each in running if id(each) in self._by_id), None)
