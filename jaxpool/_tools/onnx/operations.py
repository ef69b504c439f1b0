"""The ordinary operations in a pool that jax2onnx 0.17 refuses or gets wrong."""

from typing import Any

import numpy as np

from jaxpool._hosts.jax2onnx import Graph, Lowering, Value
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._tools.onnx.nodes import NODES, lower_nodes


def _pad(graph: Graph, eqn: Equation, x: Value, fill: Value) -> Value:
    """The converter's cannot pad an array that has a symbolic length."""
    low, high, between = zip(*eqn.params["padding_config"], strict=True)
    if any(between):
        raise NotImplementedError("ONNX cannot pad between elements.")
    return graph.node("Pad", x, graph.lengths([*low, *high]), fill)


def _remainder(graph: Graph, eqn: Equation, a: Value, b: Value) -> Value:
    """The converter's fails on a symbolic length."""
    if np.issubdtype(array_type(eqn.outvars[0]).dtype, np.floating):
        return graph.node("Mod", a, b, fmod=1)
    return graph.node("Sub", a, graph.node("Mul", graph.node("Div", a, b), b))


def _squeeze(graph: Graph, eqn: Equation, x: Value) -> Value:
    """With no `Transpose` before it that only moves the axes which go, as after a global pool."""
    axes: Any = eqn.params["dimensions"]
    if found := graph.made_by("Transpose", x):
        source, order = found[0], found[1]["perm"]
        kept = [source_axis for axis, source_axis in enumerate(order) if axis not in axes]
        if kept == sorted(kept):
            x, axes = source, [order[axis] for axis in axes]
    return graph.node("Squeeze", x, graph.constant(axes))


def _broadcast(graph: Graph, eqn: Equation, x: Value, *lengths: Value) -> Value:
    """In at most two nodes, where the converter's takes up to ten."""
    before, shape = array_type(eqn.invars[0]).shape, array_type(eqn.outvars[0]).shape
    old = dict(zip(eqn.params["broadcast_dimensions"], before, strict=True))
    new = [axis for axis in range(len(shape)) if axis not in old]
    if old and new:
        x = graph.node("Unsqueeze", x, graph.constant(new))
    wanted = [1 if old.get(axis) == n else n for axis, n in enumerate(shape)]
    if (old or not new) and all(n == 1 for n in wanted):
        return x
    return graph.node("Expand", x, graph.lengths(wanted))


def _select(graph: Graph, eqn: Equation, *operands: Value) -> Value:
    """`Where` broadcasts by itself, so only one of its operands needs the full shape."""
    sources = [graph.made_by("Expand", value) for value in operands]
    if all(sources):
        sources[0] = None
    pairs = zip(operands, sources, strict=True)
    flag, if_false, if_true = (source[0] if source else value for value, source in pairs)
    dtype = array_type(eqn.outvars[0]).dtype
    if dtype.itemsize > 1 and dtype != np.uint32:
        return graph.node("Where", flag, if_true, if_false, dtype=dtype)
    # onnxruntime has no kernel for some of these.
    wide = (graph.cast(value, np.int64) for value in (if_true, if_false))
    return graph.cast(graph.node("Where", flag, *wide, dtype=np.int64), dtype)


def _reshape(graph: Graph, eqn: Equation, x: Value) -> Value:
    if eqn.params["dimensions"] is not None:
        x = graph.node("Transpose", x, perm=eqn.params["dimensions"])
    return graph.node("Reshape", x, graph.lengths(array_type(eqn.outvars[0]).shape), allowzero=1)


def _not_equal(graph: Graph, eqn: Equation, a: Value, b: Value) -> Value:
    return graph.node("Not", graph.node("Equal", a, b, dtype=bool))


def _is_finite(graph: Graph, eqn: Equation, x: Value) -> Value:
    infinity = graph.constant(np.inf, array_type(eqn.invars[0]).dtype)
    return graph.node("Less", graph.node("Abs", x), infinity, dtype=bool)


def _atanh(graph: Graph, eqn: Equation, x: Value) -> Value:
    if array_type(eqn.invars[0]).dtype == np.float64:
        raise NotImplementedError(
            "an exponent near 0 needs atanh, which onnxruntime lacks in float64. Pool float32."
        )
    return graph.node("Atanh", x)


def _shift(graph: Graph, eqn: Equation, *operands: Value) -> Value:
    raise NotImplementedError(
        "on integers it shifts bits, which ONNX cannot do with a sign. Cast the input to a float."
    )


LOWERINGS: dict[str, Lowering] = {
    NODES.name: lower_nodes,
    "atanh": _atanh,
    "broadcast_in_dim": _broadcast,
    "is_finite": _is_finite,
    "ne": _not_equal,
    "pad": _pad,
    "reshape": _reshape,
    "rem": _remainder,
    "select_n": _select,
    "shift_right_arithmetic": _shift,
    "squeeze": _squeeze,
}
