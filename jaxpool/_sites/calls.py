"""Running or tracing a call so that it changes nothing, for the tools that only look."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state, take_current_trace

from jaxpool._arguments.checks import holds_tracer, is_traced
from jaxpool._arguments.dtypes import is_float
from jaxpool._hosts import equinox, haiku, jaxprs, keras, linen, nnx, traces
from jaxpool._hosts.traces import Pending
from jaxpool._pools.marks import marking
from jaxpool._sites.models import ModulePaths, models_in

# Traces, each with its opaque state.
_Traces = tuple[tuple[Any, Any], ...]
# Those in which the tools that are running now were called.
_outer_traces: contextvars.ContextVar[_Traces] = contextvars.ContextVar("traces", default=())


def _current_trace() -> tuple[Any, Any]:
    state = get_opaque_trace_state()
    with take_current_trace() as trace:
        return trace, state


def _callers_traces() -> _Traces:
    """The traces in which the caller may have made its models, from the outermost."""
    with jax.core.eval_context():
        eager = _current_trace()
    return (*(_outer_traces.get() or [eager]), _current_trace())


@contextlib.contextmanager
def _models_unchanged(models: list[Any], callers: _Traces) -> Iterator[None]:
    def trace_that_made(state: Any) -> Any:
        return next((trace for trace, its_state in callers if its_state == state), None)

    token = _outer_traces.set(callers)
    try:
        with (
            keras.unchanged(models, callers[-1][0]),
            linen.unchanged(trace_that_made),
            equinox.unchanged(models),
            haiku.unchanged(),
        ):
            yield
    finally:
        _outer_traces.reset(token)


class _Protector:
    """Watches a call: gives it copies of the refs that it writes, and notes the running module."""

    def __init__(self) -> None:
        self.paths: ModulePaths | None = None
        # By the identity of a ref: the ref, and the one that is used in its place.
        self._refs: dict[int, tuple[Any, Any]] = {}
        # Whether the call has used a ref, or a `jit` that donates an array or has compiler options.
        self.was_needed = False

    def for_shard_map(self) -> Callable[[], "_Protector"]:
        return lambda: self

    def on_operation(self, pending: Pending, operands: list[Any]) -> list[Any]:
        only_reads = jaxprs.only_reads_refs(pending)
        operands = [self._stand_in(operand, only_reads) for operand in operands]
        path = self.paths and self.paths.running()
        with jax.named_scope(path) if path else contextlib.nullcontext():
            body: Any = jaxprs.jit_name(pending) and jaxprs.bodies(pending)[0]
            if body and any(isinstance(const, jax.Ref) for const in body.consts):
                consts = [self._stand_in(const, only_reads=False) for const in body.consts]
                return jax.core.eval_jaxpr(body.jaxpr, consts, *operands)
            harmless = traces.without_donation(traces.without_compiler_options(pending))
            results = harmless.proceed(operands)
        self.was_needed |= harmless is not pending
        self._refs |= {id(ref): (ref, ref) for ref in results if isinstance(ref, jax.Ref)}
        return results

    def _stand_in(self, value: Any, only_reads: bool) -> Any:
        if type(value) is np.ndarray:
            # JAX 0.10.2 to 0.12.1 fail on a NumPy array that `vmap` passes to a trace around it.
            return jnp.asarray(value)
        if not isinstance(value, jax.Ref):
            return value
        self.was_needed = True
        if id(value) not in self._refs and not only_reads:
            self._refs[id(value)] = value, traces.undifferentiated_copy(value)
        return self._refs.get(id(value), (value, value))[1]


def _opened(value: Any) -> Any:
    """Partial functions and methods of modules as pytrees, so that the modules in them show."""
    if isinstance(value, functools.partial) and not isinstance(value, jax.tree_util.Partial):
        args = map(_opened, (value.func, *value.args))
        return jax.tree_util.Partial(_apply, *args, **value.keywords)
    if inspect.ismethod(value) and nnx.has_state(value.__self__):
        return jax.tree_util.Partial(value.__func__, value.__self__)
    return value


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _fits_jax(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray) and is_float(value.dtype)
    return is_numpy and jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype


class Call:
    """A call that changes no model, random stream or ref. Its arguments may be anything.

    `run` takes an array for each of `inputs`, which are leaves or NNX parameters in the arguments;
    and then for each `jax.ShapeDtypeStruct` there.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Sequence[Any] = (),
        callers: _Traces | None = None,
    ) -> None:
        self._parts, self._names = [_opened(fn), *args, *kwargs.values()], list(kwargs)
        leaves = jax.tree.leaves(self._parts, nnx.has_state)
        self._modules = list(filter(nnx.has_state, leaves))
        self.shapes = [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        self._inputs = [*inputs, *self.shapes]
        # As under `jit`, NumPy's floats become JAX's. But none is rounded, as float64 might be.
        self._numpy = [a for a in leaves if _fits_jax(a)]
        self._callers = callers or _callers_traces()

    def run(self, *arrays: Any) -> Any:
        return self.run_under(_Protector(), *arrays)

    def run_under(self, protector: _Protector | None, *arrays: Any) -> Any:
        """As `run`. With no `protector`, refs are not copied."""

        def on_copies() -> Any:
            fn, *args = parts = self._parts_with(arrays)
            if protector and marking.value:
                protector.paths = ModulePaths(parts, id(sys._getframe()))
            count = len(args) - len(self._names)
            return fn(*args[:count], **dict(zip(self._names, args[count:], strict=True)))

        with _models_unchanged(models_in(self._parts), self._callers):
            if protector is None:
                return on_copies()
            return traces.run_watched(protector, on_copies, owns_state=False)

    def _parts_with(self, arrays: Sequence[Any]) -> list[Any]:
        """The function and its arguments, with copies of the NNX modules in them."""
        copies = nnx.copies(self._modules)
        stand_ins = {id(array): jnp.asarray(array) for array in self._numpy}
        stand_ins |= zip(map(id, self._inputs), arrays, strict=True)
        if any(map(nnx.has_state, self._inputs)):
            pairs = zip(nnx.parameters(self._modules), nnx.parameters(copies), strict=True)
            for (_, original), (_, copy) in pairs:
                if id(original) in stand_ins:
                    copy.set_value(stand_ins[id(original)])
        stand_ins |= zip(map(id, self._modules), copies, strict=True)

        def replaced(part: Any) -> Any:
            leaves, structure = jax.tree.flatten(part, nnx.has_state)
            if not any(id(leaf) in stand_ins for leaf in leaves):
                return part
            return jax.tree.unflatten(structure, [stand_ins.get(id(a), a) for a in leaves])

        return list(map(replaced, self._parts))


def changing_nothing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a `Call`. Make this before the tool starts a trace of its own."""
    callers = _callers_traces()
    # Whether each call that was watched had need of it.
    needs: set[bool] = set()

    def call(*args: Any) -> Any:
        # Watching makes eager operations several times slower, and finite differences take
        # thousands of calls. So those go unwatched, unless a watched call has needed it.
        if needs == {False} and not holds_tracer(args):
            return Call(fn, args, {}, callers=callers).run_under(None)
        protector = _Protector()
        result = Call(fn, args, {}, callers=callers).run_under(protector)
        needs.add(protector.was_needed)
        return result

    return call


@dataclasses.dataclass(frozen=True)
class Traced:
    """A call as a program. It takes the arrays that `Call.run` does, and closes over the rest."""

    shapes: list[jax.ShapeDtypeStruct]
    program: ClosedJaxpr
    # The result's structure and leaves. A leaf of `None` stands for an output of the program.
    structure: Any
    leaves: list[Any]

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The call's result, from the program's outputs."""
        pending = iter(outputs)
        return self.structure.unflatten(next(pending) if a is None else a for a in self.leaves)


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Sequence[tuple[Any, Any]] = (),
) -> Traced:
    """Run the Python code of a call once, and compute and change nothing.

    `inputs` are as in `Call`, each with its value.
    """
    call, found = Call(fn, args, kwargs, [holder for holder, _ in inputs]), []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(call.run(*arrays))
        found.append((structure, [None if is_traced(a) else a for a in leaves]))
        return list(filter(is_traced, leaves))

    # Without `jit`, JAX's activations would leave no names in the program.
    with marking(True), jax.disable_jit(False):
        program = jax.make_jaxpr(flat)(*(value for _, value in inputs), *call.shapes)
    return Traced(call.shapes, program, *found[0])
