"""Every `lax.reduce_window`, as the pools of Flax, Keras, Equinox and Haiku are, by our pools."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._hosts import interpreter, jaxprs
from jaxpool._hosts.jax2onnx import Graph, Lowering, Value
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._pools.average import sum_pool
from jaxpool._pools.extrema import max_pool, min_pool
from jaxpool._sites.kinds import declaration
from jaxpool._tools.onnx.whole_pool import as_one_equation
from jaxpool._windows.window import Window

# By which elements win.
_POOLS: dict[str | None, Any] = {"max": max_pool, "min": min_pool, None: sum_pool}


def _lower(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    def pooled(x: Array, *rest: Array) -> list[Array]:
        reduction = jaxprs.window_reduction(eqn)
        if reduction and (arguments := _arguments(x.shape, reduction.arguments)):
            return [_POOLS[declaration(reduction.kind).picks](x, **arguments).astype(x.dtype)]
        return as_one_equation("reduce_window", functools.partial(_by_slices, eqn, x, *rest))

    return graph.inline(jax.make_jaxpr(pooled)(*map(array_type, eqn.invars)), operands, {})


def _arguments(shape: tuple[Any, ...], given: dict[str, Any] | None) -> dict[str, Any] | None:
    """`given` in a form that our pools take, if they take these windows."""
    if given is None:
        return None
    # Over a symbolic length, JAX has turned the name of a padding into symbolic widths.
    lengths = [shape[axis] for axis in given["axes"]]
    spans = [(k - 1) * d + 1 for k, d in zip(given["window_shape"], given["dilation"], strict=True)]
    for name in ("SAME", "SAME_LOWER") * any(map(jax.export.is_symbolic_dim, lengths)):
        if lax.padtype_to_pads(lengths, spans, given["strides"], name) == list(given["padding"]):
            return given | {"padding": name}
    try:
        Window.parse(shape, **given, may_be_symbolic=True)
    except (TypeError, ValueError):
        return None
    return given


def _by_slices(eqn: Equation, x: Array, *rest: Array) -> list[Array]:
    """For another function, another initial value, or padding that crops or fills a window."""
    params, shape = eqn.params, array_type(eqn.outvars[0]).shape
    if len(eqn.outvars) > 1 or set(params["base_dilation"]) - {1}:
        raise NotImplementedError(
            "it has several operands, or a base_dilation. Pool each array by itself, undilated."
        )
    slides = jaxprs.pooled_slides(eqn)
    if any(jax.export.is_symbolic_dim(x.shape[axis]) for axis in slides):
        raise NotImplementedError("ONNX has no such pool. Fix the lengths of the pooled axes.")
    start, merge = _start_and_merge(eqn, x.dtype, *rest)
    padded = lax.pad(x, start, [(low, high, 0) for low, high in params["padding"]])

    def tap(places: tuple[int, ...]) -> Array:
        y = padded
        for place, (axis, (_, stride, _, dilation)) in zip(places, slides.items(), strict=True):
            first = place * dilation
            y = lax.slice_in_dim(y, first, first + (shape[axis] - 1) * stride + 1, stride, axis)
        return y

    taps = map(tap, itertools.product(*(range(size) for size, *_ in slides.values())))
    return [functools.reduce(merge, taps, lax.broadcast(start, shape))]


def _start_and_merge(eqn: Equation, dtype: Any, start: Array | None = None) -> tuple[Array, Any]:
    """Only the general primitive has its initial value as an operand, and a function as a body."""
    if start is not None:
        return start, jnp.vectorize(lambda *pair: interpreter.run(jaxprs.bodies(eqn)[0], pair)[0])
    name = eqn.primitive.name.removeprefix("reduce_window_")
    value = 0 if name == "sum" else dtypes.bound(dtype, upper=name == "min")
    return jnp.asarray(value, dtype), {"max": lax.max, "min": lax.min, "sum": lax.add}[name]


LOWERINGS: dict[str, Lowering] = {
    f"reduce_window{end}": _lower for end in ("", "_max", "_min", "_sum")
}
