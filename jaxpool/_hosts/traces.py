"""Watching each operation of a function while it runs, by means of a `jax.core.Trace`.

JAX sends every operation to the current trace. The one here has no tracers of its own: it shows
the operation to a `Watcher`, which hands it on to the trace that was current before.
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import Equation, PrimitiveCall

_EXPORT_FOLDER = os.path.join(os.path.dirname(jax.__file__), "_src", "export", "")
# A part of the key of `jit`'s caches. Without it, an eager call of a function that is already
# compiled would not reach the trace.
_is_watched = jax.make_user_context(False)


class Pending(NamedTuple):
    """An operation that is about to run. It is a `PrimitiveCall`."""

    primitive: Primitive
    params: dict[str, Any]
    # Runs it on a list of operands, and returns a list of results.
    proceed: Callable[[Sequence[Any]], list[Any]]
    # For a `custom_jvp` or `custom_vjp`, JAX's `DebugInfo` on the function that has the rule.
    custom_function: Any = None
    # For those too: gives its equation for a list of operands, and leaves `proceed` usable.
    rehearse: Callable[[Sequence[Any]], Equation] | None = None

    def primitive_names(self) -> list[str]:
        """Its own primitive; or, for a `jit`, as most of `jax.numpy` is, those in its body."""
        if not jaxprs.jit_name(self):
            return [self.primitive.name]
        return [eqn.primitive.name for eqn in jaxprs.bodies(self)[0].eqns] or ["copy"]


class Watcher(Protocol):
    def on_operation(self, pending: Pending, operands: list[Any]) -> list[Any]:
        """The operation's results. This runs in the outer trace, and so is not itself watched."""

    def for_shard_map(self) -> Callable[[], "Watcher"]:
        """Called at a `shard_map`. What it returns is called inside, and gives a watcher there."""


def run_watched(watcher: Watcher, call: Callable[[], Any], *, owns_state: bool) -> Any:
    """`call()`, with `watcher` at each operation.

    Flax lets state change only under the trace that it was made in. With `owns_state`, the call
    counts as a part of the caller's trace, and so may change the caller's models.
    """
    with take_current_trace() as parent:
        trace = _WatchingTrace(parent, watcher, owns_state)
    try:
        with set_current_trace(trace), _is_watched(True):
            return call()
    finally:
        # A cached jaxpr can keep the trace alive, and with it all that the watcher holds.
        trace.watcher = _Idle()


class _Idle:
    def on_operation(self, pending: Pending, operands: list[Any]) -> list[Any]:
        return pending.proceed(operands)

    def for_shard_map(self) -> Callable[[], Watcher]:
        return _Idle


class _WatchingTrace(jax.core.Trace):
    def __init__(self, parent: Any, watcher: Watcher, owns_state: bool) -> None:
        super().__init__()
        self.parent_trace, self.watcher, self._owns_state = parent, watcher, owns_state
        self._was_watched = _is_watched.value
        self.requires_low = parent.requires_low
        if owns_state:
            self._weakref = parent._weakref

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def _show(self, pending: Pending, operands: Sequence[Any]) -> list[Any]:
        with set_current_trace(self.parent_trace), _is_watched(self._was_watched):
            return self.watcher.on_operation(pending, list(operands))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        def proceed(operands: Sequence[Any], **changed: Any) -> list[Any]:
            results = self.parent_trace.process_primitive(primitive, operands, params | changed)
            return list(results) if primitive.multiple_results else [results]

        results = self._show(Pending(primitive, params, proceed), operands)
        return results if primitive.multiple_results else results[0]

    def stage_value(self, value: Any) -> Any:
        def proceed(operands: Sequence[Any]) -> list[Any]:
            return [self.parent_trace.stage_value(*operands)]

        return self._show(Pending(jax.lax.copy_p, {}, proceed), [value])[0]

    def _custom_rule(self, method: Any, primitive: Any, *rest: Any, **options: Any) -> Any:
        *functions, operands = rest

        has_run = False

        def proceed(operands: Sequence[Any]) -> list[Any]:
            nonlocal has_run
            has_run = True
            return list(method(primitive, *functions, operands, **options))

        def rehearse(operands: Sequence[Any]) -> Equation:
            bind = functools.partial(primitive.bind, subfuns=tuple(functions), **options)
            try:
                return jax.make_jaxpr(bind)(*operands).eqns[-1]
            finally:
                # The function notes the structure of its results, and refuses to do so twice.
                for store in (each for each in functions[0].stores if each is not None):
                    store.reset()

        pending = Pending(primitive, {}, proceed, functions[0].debug_info, rehearse)
        results = self._show(pending, operands)
        if not has_run:
            # JAX learns the structure of the results from a run of the function, so it needs one.
            with set_current_trace(self.parent_trace), _is_watched(self._was_watched):
                proceed(jax.lax.stop_gradient(list(operands)))
        return results

    def process_custom_jvp_call(self, *args: Any, **options: Any) -> Any:
        return self._custom_rule(self.parent_trace.process_custom_jvp_call, *args, **options)

    def process_custom_vjp_call(self, *args: Any, **options: Any) -> Any:
        return self._custom_rule(self.parent_trace.process_custom_vjp_call, *args, **options)

    def process_call(self, primitive: Any, function: Any, operands: Any, params: Any, /) -> Any:
        # Such a call only groups operations. JAX 0.12 no longer has this method.
        with set_current_trace(self):
            return function.call_wrapped(*operands)

    def process_shard_map(self, primitive: Any, body: Any, operands: Any, **params: Any) -> Any:
        inner_watcher = self.watcher.for_shard_map()

        def watched_body(*args: Any) -> Any:
            return run_watched(inner_watcher(), lambda: body(*args), owns_state=self._owns_state)

        with set_current_trace(self.parent_trace), _is_watched(self._was_watched):
            return self.parent_trace.process_shard_map(primitive, watched_body, operands, **params)


def calls_an_export_that_pools(pending: Pending) -> bool:
    """`Exported.call` is a `custom_vjp`, whose caller has the export in a variable."""
    if _EXPORT_FOLDER not in (getattr(pending.custom_function, "func_src_info", None) or ""):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(frame for frame in frames if frame.f_code.co_filename.startswith(_EXPORT_FOLDER))
    return jaxprs.export_pools(caller.f_locals["exported"])


def donates(pending: PrimitiveCall) -> bool:
    """Whether it is a `jit` that may use up the buffers of some operands."""
    return any(pending.params.get("donated_invars", ()))


def without_donation(pending: Pending) -> Pending:
    """A `jit` that would use up the buffers of its operands leaves them whole."""
    if not donates(pending):
        return pending
    return _changed(pending, donated_invars=(False,) * len(pending.params["donated_invars"]))


def without_compiler_options(pending: Pending) -> Pending:
    """A `jit` that can be traced. JAX refuses options anywhere but at the top."""
    options = jaxprs.compiler_options(pending)
    return _changed(pending, **dict.fromkeys(options, ())) if options else pending


def _changed(pending: Pending, **params: Any) -> Pending:
    proceed = functools.partial(pending.proceed, **params)
    return pending._replace(params=pending.params | params, proceed=proceed)


def undifferentiated_copy(ref: Any) -> Any:
    """A new ref with the same value. Like a ref that is closed over, it carries no gradient."""
    return jax.new_ref(ref[...], kind="no_grad_no_remat")


def on_host(value: Any) -> np.ndarray:
    """A concrete value as NumPy's. Inside an eager `shard_map`, it has a first axis of devices."""
    while isinstance(value, jax.core.Tracer):
        value = value.val
    return np.asarray(value)


def only_copies(pending: PrimitiveCall, operands: Sequence[Any]) -> bool:
    """Whether the operation is a copy, or a cast to the type that its operand already has."""
    if pending.primitive.name != "convert_element_type":
        return pending.primitive.name == "copy"
    old, params = jax.typeof(operands[0]), pending.params
    return (old.dtype, old.weak_type) == (params["new_dtype"], params["weak_type"])
