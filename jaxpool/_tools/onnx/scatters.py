"""Unpooling, segments and padding with copies, by ONNX's scatter and gathers."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.segments import Segments
from jaxpool._hosts.jax2onnx import Graph, Value
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._rules.bad_values import spoiled
from jaxpool._rules.mean import masked
from jaxpool._tools.onnx.nodes import check_opset, nodes
from jaxpool._windows import borders
from jaxpool._windows.geometry import Slide
from jaxpool._windows.slicing import along, pad


def _alike(x: Array, places: Array, axis: int) -> list[Array]:
    """Both, broadcast along every other axis."""
    others = ((*a.shape[:axis], 1, *a.shape[axis + 1 :]) for a in (x, places))
    shape = jnp.broadcast_shapes(*others)
    return [
        jnp.broadcast_to(a, (*shape[:axis], a.shape[axis], *shape[axis + 1 :]))
        for a in (x, places.astype(np.int32))
    ]


def take_along(x: Array, places: Array, axis: int) -> Array:
    """`jnp.take_along_axis`, for places that are in bounds."""
    from_end = axis - x.ndim

    def lower(graph: Graph, eqn: Equation, x: Value, places: Value) -> Value:
        return graph.node("GatherElements", x, places, axis=from_end)

    return nodes(lower, *_alike(x, places, axis), lengths={from_end: places.shape[axis]})[0]


def pad_axis(slide: Slide, mode: str, x: Array) -> Array:
    """As `padding.pad_axis`, with one gather in place of many slices."""
    if mode == "constant" or (slide.low, slide.high) == (0, 0):
        return pad(x, {slide.axis: (slide.low, slide.high)}, 0)
    length, from_end = slide.low + slide.length + slide.high, slide.axis - x.ndim
    if slide.is_symbolic:
        places = borders.sources(slide, lax.iota(np.int32, length), mode)
        return take_along(x, along(slide.axis, x.ndim, places), slide.axis)
    sources = np.pad(np.arange(slide.length), (slide.low, slide.high), mode)  # type: ignore[call-overload]

    def lower(graph: Graph, eqn: Equation, x: Value) -> Value:
        return graph.node("Gather", x, graph.constant(sources), axis=from_end)

    return nodes(lower, x, lengths={from_end: length})[0]


def _scattered(reduction: str, start: Any, x: Array, places: Array, axis: int, size: int) -> Array:
    """At each of `size` places, the `reduction` of `start` and of what is sent there.

    ONNX refuses a place that is out of range, so the two after the end are spare, and are dropped.
    """
    x, places = _alike(x, places, axis)
    wide = dtypes.widened(x) if dtypes.is_float(x.dtype) else x
    shape = (*x.shape[:axis], size + 2, *x.shape[axis + 1 :])
    lowering = functools.partial(_lower_scatter, reduction, axis - x.ndim)
    (y,) = nodes(lowering, jnp.full(shape, start, wide.dtype), places, wide, lengths={})
    return lax.slice_in_dim(y, 0, size, axis=axis).astype(x.dtype)


def _lower_scatter(
    reduction: str, axis: int, graph: Graph, eqn: Equation, start: Value, places: Value, x: Value
) -> Value:
    check_opset(graph, 18, "a scatter")
    scatter = functools.partial(graph.node, "ScatterElements", axis=axis, reduction=reduction)
    if reduction != "add" or array_type(eqn.outvars[0]).dtype != np.float32:
        return scatter(start, places, x)
    # A scatter adds term by term: in 32 bits, a million tenths would come out 1% too large.
    total = scatter(graph.cast(start, np.float64), places, graph.cast(x, np.float64))
    return graph.cast(total, np.float32)


def unpool(y: Array, indices: Array, axes: tuple[int, ...], lengths: tuple[int, ...]) -> Array:
    """As `indexed.unpool`."""
    size, last, at = math.prod(lengths), range(-len(axes), 0), y.ndim - len(axes)
    values, indices = (lax.collapse(jnp.moveaxis(a, axes, last), at) for a in (y, indices))
    is_bad = (indices < -1) | (indices > size - 1)
    places = jnp.where(is_bad | (indices < 0), size, indices)
    # Which of two writes to one place lands is up to the runtime, but their maximum is not.
    order = along(at, at + 1, lax.iota(np.int32, places.shape[at]))
    writers = _scattered("max", -1, order, places, at, size)
    moved = masked(take_along(values, jnp.maximum(writers, 0), at), writers >= 0)
    moved = spoiled(moved, is_bad.any(at, keepdims=True))
    return jnp.moveaxis(moved.reshape(*moved.shape[:at], *lengths), last, axes)


# In place of the methods of `Segments`.


def segment_gather(segments: Segments, y: Array) -> Array:
    return take_along(y, jnp.minimum(segments.ids, segments.count - 1), segments.axis)


def segment_extremum(segments: Segments, x: Array, *, largest: bool) -> Array:
    reduction, worst = "max" if largest else "min", dtypes.bound(x.dtype, upper=not largest)
    return _scattered(reduction, worst, x, segments.ids, segments.axis, segments.count)


def segment_sum(segments: Segments, x: Array, *, may_branch: bool = False) -> Array:
    return _scattered("add", 0, x, segments.ids, segments.axis, segments.count)
