"""The ordinary operations in a pool that jax2onnx 0.20 refuses or gets wrong."""

from collections.abc import Sequence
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


def _atanh(graph: Graph, eqn: Equation, x: Value) -> Value:
    if array_type(eqn.invars[0]).dtype == np.float64:
        raise NotImplementedError(
            "an exponent near 0 needs atanh, which onnxruntime lacks in float64. Pool float32."
        )
    return graph.node("Atanh", x)


def _sort(graph: Graph, eqn: Equation, *arrays: Value) -> Sequence[Value]:
    """The converter's needs a fixed length. `TopK` is stable, so the first key is sorted last."""
    axis = eqn.params["dimension"]
    length, options = graph.shape(arrays[0], axis, axis + 1), {"axis": axis}
    for key in reversed(range(eqn.params["num_keys"])):
        _, order = graph.with_indices("TopK", arrays[key], length, largest=0, **options)
        arrays = tuple(graph.node("GatherElements", array, order, **options) for array in arrays)
    return arrays


def _shift(graph: Graph, eqn: Equation, *operands: Value) -> Value:
    raise NotImplementedError(
        "on integers it shifts bits, which ONNX cannot do with a sign. Cast the input to a float."
    )


LOWERINGS: dict[str, Lowering] = {
    NODES.name: lower_nodes,
    "atanh": _atanh,
    "broadcast_in_dim": _broadcast,
    "pad": _pad,
    "rem": _remainder,
    "shift_right_arithmetic": _shift,
    "sort": _sort,
    "squeeze": _squeeze,
}
