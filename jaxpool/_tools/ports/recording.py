"""Recording every array that a torch or JAX function computes from its inputs."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxpool._arguments import dtypes
from jaxpool._hosts import jaxprs, tracebacks
from jaxpool._hosts.interpreter import Interpreter, Step, can_unroll
from jaxpool._hosts.jaxprs import Program
from jaxpool._sites.replay import as_it_was
from jaxpool._tools.float64 import Widening
from jaxpool._tools.ports.inputs import Inputs, data_positions, from_tensor
from jaxpool._tools.ports.torch_state import intercepting, tensors_in


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One array in the graph of a computation. An input has no parents."""

    value: np.ndarray
    parents: tuple["Node", ...] = dataclasses.field(repr=False)
    # False for ids, masks, and the whole numbers made from them alone, such as lengths. Two right
    # programs often hold these in different forms.
    is_data: bool
    operation: str = ""
    # The module's name in torch, and the user's line in JAX.
    place: str = ""
    # In torch, whether that module is in training mode.
    is_training: bool = False
    # In JAX, which of the program's results this is, and the functions that were running.
    number: int = -1
    functions: tuple[str, ...] = ()


class _Recording:
    """The nodes recorded so far, and the latest node of each array."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # By identity. The reference shows whether another array has taken that since.
        self._latest: dict[int, tuple[Node, Any]] = {}

    def node_of(self, array: Any) -> Node | None:
        node, reference = self._latest.get(id(array), (None, None))
        return node if reference and reference() is array else None

    def nodes_of(self, arrays: Sequence[Any]) -> tuple[Node, ...]:
        return tuple(filter(None, map(self.node_of, arrays)))

    def add_inputs(self, arrays: Sequence[Any], values: Inputs) -> None:
        data = data_positions(values)
        for position, (array, value) in enumerate(zip(arrays, values, strict=True)):
            self._add(array, Node(value, (), position in data))

    def add(self, array: Any, value: np.ndarray, parents: tuple[Node, ...], **where: Any) -> None:
        is_data = value.dtype.kind not in "biu" and (
            any(parent.is_data for parent in parents) or bool((value != value.round()).any())
        )
        self._add(array, Node(value, parents, is_data, **where))

    def _add(self, array: Any, node: Node) -> None:
        self.nodes.append(node)
        self._latest[id(array)] = node, weakref.ref(array)


class TorchRecorder:
    """Records one call of a torch function into `graph`."""

    def __init__(self, torch: Any, inputs: Inputs) -> None:
        self.graph = _Recording()
        self._torch, self._inputs = torch, inputs
        self._running: list[Any] = []
        self._names: dict[int, str] = {}

    @contextlib.contextmanager
    def recording(self, fn: Any, args: Sequence[Any]) -> Iterator[None]:
        self.graph.add_inputs(args, self._inputs)
        # A method, such as `model.encode`, runs no hook of its own module.
        if isinstance(owner := getattr(fn, "__self__", None), self._torch.nn.Module):
            self._enter(owner)
        hooks = self._torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave),
            intercepting(self._torch, self._run),
        ):
            yield

    def _enter(self, module: Any, *_: Any) -> None:
        if not self._running:
            self._names = {id(part): name for name, part in module.named_modules()}
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parents = self.graph.nodes_of(tensors_in((args, kwargs)))
        result = operation(*args, **kwargs)
        name = getattr(operation, "__name__", str(operation))
        for y in tensors_in(args[0] if name == "__setitem__" else result) if parents else ():
            try:
                value = from_tensor(y.resolve_conj().resolve_neg())
            except (TypeError, RuntimeError):
                # NumPy cannot read a sparse or quantised tensor, or one inside `torch.vmap`.
                continue
            names = (self._names[id(m)] for m in reversed(self._running) if id(m) in self._names)
            is_training = bool(self._running) and self._running[-1].training
            self.graph.add(
                y, value, parents, operation=name, place=next(names, ""), is_training=is_training
            )
        return result


# `watch(number, step, operands, result)` returns the result to go on with. `number` counts the
# results.
Watch = Callable[[int, Step, list[Any], Any], Any]


class Watching(Interpreter):
    """Shows every result to `watch`, with scans and branches unrolled. It can be differentiated."""

    def __init__(self, watch: Watch, *, wide: bool = False) -> None:
        self._watch, self._numbers = watch, itertools.count()
        self._widening = Widening(with_constants=True) if wide else None

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn = step.eqn
        is_one_node = jaxprs.is_one_operation(eqn) or jaxprs.has_custom_rule(eqn)
        # Other values could change how often a `while` runs, and so the numbers of later results.
        if can_unroll(eqn) and not is_one_node and eqn.primitive.name != "while":
            return self.unroll(step, operands)
        results = self._widening.at(step, operands) if self._widening else as_it_was(eqn, operands)
        return [self.moved(step, operands, y) for y in results]

    def moved(self, step: Step, sources: list[Any], array: Any) -> Any:
        return self._watch(next(self._numbers), step, sources, array)


def jax_nodes(program: Program, inputs: Sequence[Any], rounded_to: Any = None) -> list[Node]:
    """With a dtype in `rounded_to`, it runs in float64, and only the nodes' values are rounded."""
    graph, caller = _Recording(), source_info_util.current().traceback
    graph.add_inputs(inputs, list(map(np.asarray, inputs)))

    def record(number: int, step: Step, operands: list[Any], y: Any) -> Any:
        parents = graph.nodes_of(operands)
        if parents and not graph.node_of(y) and _holds_numbers(y):
            calls = [eqn.source_info.traceback for eqn in step.chain]
            value = np.asarray(y)
            graph.add(
                y,
                value.astype(rounded_to) if rounded_to and value.dtype == float else value,
                parents,
                operation=jaxprs.jit_name(step.eqn) or step.eqn.primitive.name,
                place=tracebacks.line_among(calls, caller),
                number=number,
                functions=tuple(tracebacks.functions_in_trace(calls[0])),
            )
        return y

    with jax.enable_x64(bool(rounded_to) or jax.enable_x64.value), np.errstate(over="ignore"):
        Watching(record, wide=bool(rounded_to)).run(program, inputs)
    return graph.nodes


def _holds_numbers(y: Any) -> bool:
    """False for a random key, a ref or a token."""
    is_array = isinstance(y, np.ndarray | np.generic | jax.Array) and not isinstance(y, jax.Ref)
    return is_array and (dtypes.is_float(y.dtype) or getattr(y.dtype, "kind", "O") in "biuc")
