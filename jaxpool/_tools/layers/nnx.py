"""Reaching the layers of an unedited NNX model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from flax import nnx

from jaxpool._arguments.callables import check_callable
from jaxpool._hosts.nnx import subclass
from jaxpool._sites.hooks import Hook, call_with_hook, dry_run
from jaxpool._stored import Stored, stored
from jaxpool._tools.layers.gradients import (
    FOR_FUNCTIONS,
    Intercept,
    LayerGradients,
    Path,
    SelectLayer,
    gradients_by_path,
    split_input,
    survey,
)

Model = TypeVar("Model")
"""Any NNX module. What comes back has the type of what went in."""

# `wrapper(layer, call, x, rest)` stands for `call(layer, x, rest)`, where `rest` holds the layer's
# other arguments. `call` also takes a copy of the layer.
_AroundLayer = Callable[[Any, Callable[..., Any], Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class LayerHook(metaclass=Stored):
    hook: Hook

    def __call__(self, layer: Any, call: Callable[..., Any], x: Any, rest: Any) -> Any:
        def on_a_copy() -> Any:
            # The dry run must not advance the real layer's statistics or random keys.
            copy, copied_rest = nnx.clone((layer, rest))
            return call(copy, x, copied_rest)

        preview = functools.partial(dry_run, on_a_copy)
        return call_with_hook(lambda x: call(layer, x, rest), x, self.hook, preview)


@dataclasses.dataclass(frozen=True, eq=False)
class _Intercepted:
    intercept: Intercept
    path: Path

    def __call__(self, layer: Any, call: Callable[..., Any], x: Any, rest: Any) -> Any:
        return self.intercept(self.path, layer, lambda x: call(layer, x, rest), x)


@stored
@functools.cache
def hookable_class(cls: Any) -> type:
    """A subclass whose calls go through the instance's wrappers, the last one outermost."""

    def through(wrappers: tuple[_AroundLayer, ...], layer: Any, x: Any, rest: Any) -> Any:
        if not wrappers:
            return cls.__call__(layer, x, *rest[0], **rest[1])
        return wrappers[-1](layer, functools.partial(through, wrappers[:-1]), x, rest)

    @functools.wraps(cls.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        x, *rest = split_input(cls.__call__, args, kwargs)
        return through(self._jaxpool_wrappers, self, x, tuple(rest))

    return subclass(cls, hookable_class, {"__call__": call})


def _wrapped(
    model: Model, select: SelectLayer, wrapper_for: Callable[[Path], _AroundLayer]
) -> tuple[Model, list[Path]]:
    """A model that shares its variables with `model`, with the selected layers wrapped."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {model!r}. For Linen, use jaxpool.linen. "
            + FOR_FUNCTIONS
        )
    copy = nnx.merge(*nnx.split(model), copy=False)
    chosen: list[tuple[Path, Any]] = [
        (path, m) for path, m in nnx.iter_modules(copy) if callable(m) and select(path, m)
    ]
    if not chosen:
        raise ValueError(
            f"select chose no layer of this {type(model).__name__}. For anything but jaxpool's "
            f"layers, pass select=lambda path, layer: ... {FOR_FUNCTIONS}"
        )
    for path, layer in chosen:
        wrappers = getattr(layer, "_jaxpool_wrappers", ())
        if not wrappers:
            object.__setattr__(layer, "__class__", hookable_class(layer.__class__))
        layer._jaxpool_wrappers = (*wrappers, wrapper_for(path))
    return copy, [path for path, _ in chosen]


def hooked_model(model: Model, hook: Hook, select: SelectLayer) -> Model:
    check_callable(hook=hook, select=select)
    return _wrapped(model, select, lambda _: LayerHook(hook))[0]


def gradients(
    loss_fn: Callable[..., Any], model: Any, args: tuple[Any, ...], select: SelectLayer
) -> dict[Path, list[LayerGradients]]:
    check_callable(loss_fn=loss_fn, select=select)
    selected: list[Path] = []

    def run(intercept: Intercept) -> Any:
        copy, copied_args = nnx.clone((model, args))
        copy, selected[:] = _wrapped(copy, select, functools.partial(_Intercepted, intercept))
        return loss_fn(copy, *copied_args)

    found = gradients_by_path(run, survey(run))
    return found | {path: [] for path in selected if path not in found}
