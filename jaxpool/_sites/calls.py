"""Running or tracing a call so that it changes nothing, for the tools that only look."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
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

# What holds an input of a call: the number of an argument and the place of a leaf in it, or the
# identity of an NNX variable.
Holder = tuple[int, int] | int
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
def _models_unchanged(models: list[Any], callers: _Traces, dropped: list[str]) -> Iterator[None]:
    def trace_that_made(state: Any) -> Any:
        return next((trace for trace, its_state in callers if its_state == state), None)

    token = _outer_traces.set(callers)
    try:
        with (
            keras.unchanged(models, callers[-1][0], dropped),
            linen.unchanged(trace_that_made, dropped),
            equinox.unchanged(models),
            haiku.unchanged(dropped),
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
        # The caller's refs that the call would have written.
        self.written: list[Any] = []

    def for_shard_map(self) -> Callable[[], "_Protector"]:
        return lambda: self

    def on_operation(self, pending: Pending, operands: list[Any]) -> list[Any]:
        operands = [self._stand_in(operand, pending) for operand in operands]
        path = self.paths and self.paths.running()
        with jax.named_scope(path) if path else contextlib.nullcontext():
            body: Any = jaxprs.jit_name(pending) and jaxprs.bodies(pending)[0]
            if body and any(isinstance(const, jax.Ref) for const in body.consts):
                consts = [self._stand_in(const, pending) for const in body.consts]
                return jax.core.eval_jaxpr(body.jaxpr, consts, *operands)
            harmless = traces.without_donation(traces.without_compiler_options(pending))
            results = harmless.proceed(operands)
        self.was_needed |= harmless is not pending
        self._refs |= {id(ref): (ref, ref) for ref in results if isinstance(ref, jax.Ref)}
        return results

    def _stand_in(self, value: Any, pending: Pending) -> Any:
        if type(value) is np.ndarray:
            # JAX 0.10.2 to 0.12.1 fail on a NumPy array that `vmap` passes to a trace around it.
            return jnp.asarray(value)
        if not isinstance(value, jax.Ref):
            return value
        self.was_needed = True
        if id(value) not in self._refs and not jaxprs.only_reads_refs(pending):
            self._refs[id(value)] = value, traces.undifferentiated_copy(value)
        stand_in = self._refs.get(id(value), (value, value))[1]
        self.written += [value] * (stand_in is not value and jaxprs.writes_a_ref(pending))
        return stand_in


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

    `run` takes an array for each of `inputs`, and then for each `jax.ShapeDtypeStruct` in the
    arguments. Afterwards, `dropped` names the state that the call would have changed.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Sequence[Holder] = (),
        callers: _Traces | None = None,
    ) -> None:
        self._parts, self._names = [_opened(fn), *args, *kwargs.values()], list(kwargs)
        leaves = jax.tree.leaves(self._parts, nnx.has_state)
        self._modules = list(filter(nnx.has_state, leaves))
        self.shapes = [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        self._inputs = [*inputs, *map(id, self.shapes)]
        self.dropped: list[str] = []
        # As under `jit`, NumPy's floats become JAX's. But none is rounded, as float64 might be.
        self._numpy = [a for a in leaves if _fits_jax(a)]
        self._callers = callers or _callers_traces()

    def run(self, *arrays: Any) -> Any:
        return self.run_under(_Protector(), *arrays)

    def run_under(self, protector: _Protector | None, *arrays: Any) -> Any:
        """As `run`. With no `protector`, refs are not copied."""

        def on_copies() -> Any:
            copies = nnx.copies(self._modules)
            fn, *args = parts = self._parts_with(arrays, copies)
            before = {id(value): value for _, value in nnx.contents(copies)} if self._inputs else {}
            if protector and marking.value:
                protector.paths = ModulePaths(parts, id(sys._getframe()))
            count = len(args) - len(self._names)
            result = fn(*args[:count], **dict(zip(self._names, args[count:], strict=True)))
            if before:
                self.dropped += [
                    name for name, new in nnx.contents(copies) if id(new) not in before
                ]
            return result

        models = models_in(self._parts)
        with _models_unchanged(models, self._callers, self.dropped):
            if protector is None:
                return on_copies()
            result = traces.run_watched(protector, on_copies, owns_state=False)
        if protector.written:
            names = {
                id(ref): name for name, ref in nnx.contents(list(filter(nnx.has_state, models)))
            }
            self.dropped += [
                names.get(id(ref), f"a {jax.typeof(ref)}") for ref in protector.written
            ]
        return result

    def _parts_with(self, arrays: Sequence[Any], copies: list[Any]) -> list[Any]:
        """The function and its arguments, with `arrays` and the `copies` of NNX modules in them."""
        stand_ins: dict[Holder, Any] = {id(array): jnp.asarray(array) for array in self._numpy}
        stand_ins |= zip(self._inputs, arrays, strict=True)
        if copies and self._inputs:
            pairs = zip(nnx.variables(self._modules), nnx.variables(copies), strict=True)
            for (_, original), (_, copy) in pairs:
                if id(original) in stand_ins:
                    copy.set_value(stand_ins[id(original)])
        stand_ins |= zip(map(id, self._modules), copies, strict=True)

        def replaced(number: int, part: Any) -> Any:
            old, structure = jax.tree.flatten(part, nnx.has_state)
            new = [stand_ins.get((number, i), stand_ins.get(id(a), a)) for i, a in enumerate(old)]
            return part if all(map(operator.is_, old, new)) else jax.tree.unflatten(structure, new)

        return [replaced(*pair) for pair in enumerate(self._parts, -1)]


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
    # As `Call.dropped`.
    changed: list[str]

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The call's result, from the program's outputs."""
        pending = iter(outputs)
        return self.structure.unflatten(next(pending) if a is None else a for a in self.leaves)


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Mapping[Holder, Any] = {},
) -> Traced:
    """Run the Python code of a call once, and compute and change nothing.

    `inputs` are as in `Call`, each with its value.
    """
    call, found = Call(fn, args, kwargs, list(inputs)), []

    def flat(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(call.run(*arrays))
        found.append((structure, [None if is_traced(a) else a for a in leaves]))
        return list(filter(is_traced, leaves))

    # Without `jit`, JAX's activations would leave no names in the program.
    with marking(True), jax.disable_jit(False):
        program = jax.make_jaxpr(flat)(*inputs.values(), *call.shapes)
    return Traced(call.shapes, program, *found[0], call.dropped)
