"""Recording every float array that a torch or JAX function computes from its input."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxpool._arguments import dtypes
from jaxpool._hosts import jaxprs, tracebacks
from jaxpool._hosts.control_flow import REBUILDERS
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._sites.replay import as_it_was


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One array in the graph of a computation. The first node of each side is the input."""

    value: np.ndarray
    parents: tuple["Node", ...]
    operation: str
    # The module's name in torch, and the user's line in JAX.
    place: str
    # In torch, whether that module is in training mode.
    is_training: bool = False
    # In JAX, which of the program's results this is, and the functions that were running.
    number: int = -1
    functions: tuple[str, ...] = ()


class _Flow:
    """The nodes recorded so far, and the latest node of each array."""

    def __init__(self, x: Any, value: np.ndarray) -> None:
        self.nodes = [Node(value, (), "", "")]
        # The arrays are kept, so that no other takes their identity.
        self._latest = {id(x): (self.nodes[0], x)}

    def nodes_of(self, arrays: Sequence[Any]) -> tuple[Node, ...]:
        return tuple(self._latest[id(a)][0] for a in arrays if id(a) in self._latest)

    def add(self, array: Any, node: Node) -> None:
        self.nodes.append(node)
        self._latest[id(array)] = node, array


def torch_nodes(
    torch: Any, fn: Any, x: Any, as_numpy: Callable[[Any], np.ndarray]
) -> tuple[list[Node], tuple[Node, ...]]:
    """The nodes of `fn(x)`, and those among them that it returns."""
    flow = _Flow(x, as_numpy(x))
    names = {id(m): n for n, m in fn.named_modules()} if isinstance(fn, torch.nn.Module) else {}
    running: list[Any] = [None]

    def tensors(tree: Any) -> list[Any]:
        if isinstance(tree, dict | list | tuple):
            parts = tree.values() if isinstance(tree, dict) else tree
            return [tensor for part in parts for tensor in tensors(part)]
        return [tree] if isinstance(tree, torch.Tensor) else []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            parents = flow.nodes_of(tensors((args, kwargs)))
            result = func(*args, **kwargs or {})
            name = getattr(func, "__name__", str(func))
            for y in tensors(args[0] if name == "__setitem__" else result) if parents else ():
                if y.is_floating_point():
                    layer = next((names[id(m)] for m in running[::-1] if id(m) in names), "")
                    is_training = getattr(running[-1], "training", False)
                    flow.add(y, Node(as_numpy(y), parents, name, layer, is_training))
            return result

    def leave(*_: Any) -> None:
        running.pop()

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(lambda module, _: running.append(module)),
        hooks.register_module_forward_hook(leave),
        Recorder(),
    ):
        result = fn(x)
    return flow.nodes, flow.nodes_of(tensors(result))


# `watch(number, chain, operands, result)` returns the result to go on with. `number` counts the
# results, and `chain` holds the equation and then those that enclose it.
Watch = Callable[[int, tuple[Equation, ...], list[Any], Any], Any]


def run_watched(program: Program, x: Any, watch: Watch) -> list[Any]:
    """Run `program` an operation at a time, with its loops unrolled. It can be differentiated."""
    numbers = itertools.count()

    def run(around: tuple[Equation, ...], body: Program, operands: Any, extras: Any) -> Any:
        return jaxprs.run(body, operands, functools.partial(apply, around)), extras

    def apply(around: tuple[Equation, ...], _: int, eqn: Equation, operands: list[Any]) -> Any:
        name, chain = jaxprs.name_of(eqn), (eqn, *around)
        is_one_node = jaxprs.marked_kind(eqn) or jaxprs.jax_function(eqn)
        if not is_one_node and not jaxprs.has_custom_rule(eqn) and jaxprs.only_calls(eqn):
            return run(chain, jaxprs.bodies(eqn)[0], operands, {})[0]
        if name in ("scan", "cond") and not jaxprs.depends_on_platform(eqn):
            bodies: Any = [functools.partial(run, chain, body) for body in jaxprs.bodies(eqn)]
            with jax.disable_jit():
                results = REBUILDERS[name](eqn, bodies, operands, {})[0]
        else:
            with jax.disable_jit(False):
                results = as_it_was(eqn, operands)
        return [watch(next(numbers), chain, operands, y) for y in results]

    return run((), program, [x], {})[0]


def jax_nodes(program: Program, x: Any) -> list[Node]:
    flow, caller = _Flow(x, np.asarray(x)), source_info_util.current().traceback

    def record(number: int, chain: tuple[Equation, ...], operands: list[Any], y: Any) -> Any:
        parents = flow.nodes_of(operands)
        if parents and not flow.nodes_of([y]) and dtypes.is_float(y.dtype):
            chain_of_calls = [eqn.source_info.traceback for eqn in chain]
            name = jaxprs.jit_name(chain[0]) or chain[0].primitive.name
            functions = tuple(tracebacks.functions_in_trace(chain_of_calls[0]))
            line = tracebacks.line_among(chain_of_calls, caller)
            flow.add(y, Node(np.asarray(y), parents, name, line, False, number, functions))
        return y

    run_watched(program, x, record)
    return flow.nodes
