"""Reaching the layers of an unedited Linen model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import linen

from jaxpool._arguments.callables import check_callable
from jaxpool._hosts import names
from jaxpool._hosts.jaxprs import Program, bodies, equations
from jaxpool._sites.hooks import Hook, call_with_hook
from jaxpool._tools.layers.gradients import (
    Intercept,
    LayerGradients,
    OnInput,
    Path,
    SelectLayer,
    Survey,
    gradients_by_path,
    out_of_reach,
    split_input,
    survey,
)

# A cached trace runs no Python, and so hides the layers in it. This is part of jit's cache key: it
# gives surveys traces of their own, in which each layer has left a `_Mark`.
_surveying = jax.make_user_context(None)


class _Mark(str):
    """A name on JAX's name stack that remembers a layer."""

    layer: linen.Module


def _marked(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name != "__call__" or context.module.scope is None:
        return proceed(*args, **kwargs)
    mark = _Mark("layer")
    mark.layer = context.module
    with jax.named_scope(mark):
        # A scope is recorded only on an operation, and the layer may run none.
        jax.lax.iota("int32", 1)
        return proceed(*args, **kwargs)


def _marked_layers(program: Program) -> Iterator[linen.Module]:
    for eqn in equations(program):
        scopes = names.scopes([eqn.source_info.name_stack])
        yield from (scope.layer for scope in scopes if isinstance(scope, _Mark))


def _survey(fn: Callable[[], Any], select: SelectLayer) -> Survey:
    run = functools.partial(_run, fn, select)
    if jax.check_tracer_leaks.value:
        # A mark would keep its layer's tracers alive, and so look like a leak. Under a new key
        # no trace is cached, and none needs marks; but each such key adds to the cache.
        with _surveying(object()):
            return survey(run)
    with _surveying(True), linen.intercept_methods(_marked):
        surveyed = survey(run)
    inner = (body for eqn in surveyed.program.eqns for body in bodies(eqn))
    for layer in {id(m): m for body in inner for m in _marked_layers(body)}.values():
        if select(layer.path, layer):
            raise out_of_reach(layer.path)
    return surveyed


def _run(fn: Callable[[], Any], select: SelectLayer, intercept: Intercept) -> Any:
    running: set[int] = set()

    def interceptor(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_call = context.method_name == "__call__" and layer.scope is not None
        # A layer that calls super().__call__ arrives here twice.
        if not is_call or id(layer) in running or not select(layer.path, layer):
            return proceed(*args, **kwargs)
        x, args, kwargs = split_input(type(layer).__call__, args, kwargs)
        running.add(id(layer))
        try:
            return intercept(layer.path, layer, lambda x: proceed(x, *args, **kwargs), x)
        finally:
            running.remove(id(layer))

    with linen.intercept_methods(interceptor):
        return fn()


def hooked_apply(
    apply_fn: Callable[..., Any], hook: Hook, select: SelectLayer
) -> Callable[..., Any]:
    check_callable(apply_fn=apply_fn, hook=hook, select=select)
    if isinstance(apply_fn, linen.Module):
        raise TypeError(
            f"apply_fn must be a function, got a {type(apply_fn).__name__}. Pass its .apply."
        )

    def hooked(*args: Any, **kwargs: Any) -> Any:
        fn = functools.partial(apply_fn, *args, **kwargs)
        surveyed = _survey(fn, select)
        surveyed.require_calls()
        pending, reads = iter(surveyed.calls), surveyed.program.consts

        def attach(path: Path, layer: Any, call: OnInput, x: Any) -> Any:
            y_type = next(pending).y_type
            return call_with_hook(call, x, hook, lambda: (y_type, reads))

        return _run(fn, select, attach)

    return hooked


def gradients(
    loss_fn: Callable[..., Any], args: tuple[Any, ...], select: SelectLayer
) -> dict[Path, list[LayerGradients]]:
    check_callable(loss_fn=loss_fn, select=select)
    fn = functools.partial(loss_fn, *args)
    return gradients_by_path(functools.partial(_run, fn, select), _survey(fn, select))
