"""Pools that ONNX has: `MaxPool`, `AveragePool` and their global forms."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments.mode import usual
from jaxpool._hosts.jax2onnx import Graph, Value
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._rules import mean
from jaxpool._rules.winners import Extremum
from jaxpool._tools.onnx import portable
from jaxpool._tools.onnx.nodes import check_opset, nodes
from jaxpool._windows.geometry import Slide
from jaxpool._windows.window import Window, output_length, pads_for

# What onnxruntime has kernels for.
_DTYPES = (np.float16, np.float32)
_MOST_AXES = 3

Attributes = dict[str, Any]


def extremum(search: Any, x: Array, mask: Array | None, ties: str, with_indices: bool) -> Extremum:
    """As `winners.extremum`."""
    window = search.window
    is_ours = with_indices and mask is not None
    attributes = None if is_ours else _attributes(window, x, may_be_global=not with_indices)
    if attributes is None:
        return portable.extremum(search, x, mask, ties, with_indices)
    pool = functools.partial(_pooled, "MaxPool", window, attributes)
    if with_indices:
        return Extremum(*pool(x, with_indices=True))
    x = x if search.largest else -x
    (y,) = pool(x if mask is None else jnp.where(mask, x, -np.inf))
    y = y if search.largest else -y
    if mask is not None:
        y = mean.masked(y, pool(window.at_full_length(mask).astype(x.dtype))[0] > 0)
    return Extremum(y, None)


def window_mean(
    window: Window,
    x: Array,
    mask: Array | None,
    with_padding: bool = False,
    divisor: int | None = None,
) -> Array:
    """As `mean.window_mean`."""
    attributes = _attributes(window, x, may_be_global=True)
    # Under `ceil_mode`, ONNX divides the last window by fewer taps.
    has_one_divisor = attributes and not attributes.get("ceil_mode")
    if attributes is None or mask is not None or not (divisor is None or has_one_divisor):
        return usual(mean.window_mean)(window, x, mask, with_padding, divisor)
    if attributes:
        attributes["count_include_pad"] = int(with_padding or divisor is not None)
    (y,) = _pooled("AveragePool", window, attributes, x)
    return y if divisor is None else y * (math.prod(attributes["kernel_shape"]) / divisor)


def _attributes(window: Window, x: Array, *, may_be_global: bool) -> Attributes | None:
    """Those of the node: none for a global form, and `None` if no node gives these windows."""
    if x.dtype not in _DTYPES or len(window.slides) > _MOST_AXES:
        return None
    if may_be_global and all(slide.is_global for slide in window.slides):
        return {}
    slides = [slide for slide in window.slides if isinstance(slide, Slide)]
    if len(slides) < len(window.slides):
        return None
    has_fixed_pads = all(isinstance(pad, int) for s in slides for pad in (s.low, s.high))
    placement = _with_fixed_pads(slides) if has_fixed_pads else _with_automatic_pads(slides)
    if placement is None:
        return None
    dilations = [slide.dilation for slide in slides]
    shape = {"kernel_shape": [slide.size for slide in slides]}
    return shape | placement | ({"dilations": dilations} if max(dilations) > 1 else {})


def _is_count(slide: Slide, count: Any) -> bool:
    return slide.count == (jax.core.max_dim(count, 1) if slide.is_symbolic else count)


def _with_fixed_pads(slides: list[Slide]) -> Attributes | None:
    # onnxruntime refuses these, however dilated the window is.
    if any(max(s.low, s.high) >= s.size for s in slides):
        return None
    # A `Slide` with one window has a stride of 1, at which ONNX would fit in more.
    strides = [s.low + s.length + s.high if s.count == 1 else s.stride for s in slides]
    pads = [*(s.low for s in slides), *(s.high for s in slides)]
    for ceil_mode in (False, True):
        counts = [
            output_length(s.length, s.span, stride, s.low, s.high, ceil_mode)
            for s, stride in zip(slides, strides, strict=True)
        ]
        if all(map(_is_count, slides, counts)):
            return {"strides": strides, "pads": pads, "ceil_mode": int(ceil_mode)}
    return None


def _with_automatic_pads(slides: list[Slide]) -> Attributes | None:
    """For a strided `"SAME"` over a symbolic length, whose padding depends on that length."""
    strides = [s.length if s.count == 1 else s.stride for s in slides]
    pairs = list(zip(slides, strides, strict=True))
    # onnxruntime 1.32 ignores the dilation here, and pads by less than 0 where windows leave gaps.
    if any(s.dilation > 1 or s.size < stride for s, stride in pairs):
        return None
    if not all(_is_count(s, (s.length - 1) // stride + 1) for s, stride in pairs):
        return None
    lengths, spans = [s.length for s in slides], [s.span for s in slides]
    for ours, theirs in (("SAME", "SAME_UPPER"), ("SAME_LOWER", "SAME_LOWER")):
        if pads_for(ours, lengths, spans, strides) == [(s.low, s.high) for s in slides]:
            return {"strides": strides, "auto_pad": theirs}
    return None


def _pooled(
    operator: str, window: Window, attributes: Attributes, x: Array, *, with_indices: bool = False
) -> list[Array]:
    """ONNX pools the last axes. The converter cancels these transposes against a convolution's."""
    last = range(-len(window.slides), 0)
    results = nodes(
        functools.partial(
            _lower, operator if attributes else f"Global{operator}", window, attributes
        ),
        jnp.moveaxis(x, window.axes, last),
        lengths=dict(zip(last, window.counts, strict=True)),
        also=np.dtype(np.int32) if with_indices else None,
    )
    return [jnp.moveaxis(y, last, window.axes) for y in results]


def _drops_a_window(slide: Any, stride: int) -> bool:
    if slide.is_symbolic:
        return slide.high + stride > slide.span
    return slide.count <= -((slide.span - slide.low - slide.length - slide.high) // stride)


def _lower(
    operator: str, window: Window, attributes: Attributes, graph: Graph, eqn: Equation, x: Value
) -> list[Value]:
    if operator == "AveragePool" and "dilations" in attributes:
        check_opset(graph, 19, "a dilated average")
    if attributes.get("ceil_mode") and any(
        map(_drops_a_window, window.slides, attributes["strides"])
    ):
        check_opset(graph, 22, "a ceil_mode whose last window would start in the padding")
    rank = len(window.slides)
    # ONNX wants a batch axis and a channel axis, and no others.
    is_reshaped = array_type(eqn.invars[0]).ndim != rank + 2

    def reshaped(value: Value, leading: Value) -> Value:
        shape = graph.node("Concat", leading, graph.shape(value, start=-rank), axis=0)
        return graph.node("Reshape", value, shape)

    planes = reshaped(x, graph.constant([1, -1])) if is_reshaped else x
    if len(eqn.outvars) == 1:
        results = [graph.node(operator, planes, **attributes)]
    else:
        y, indices = graph.with_indices(operator, planes, **attributes)
        # ONNX counts through the whole array, and we count within a plane.
        indices = graph.node("Mod", indices, graph.constant(math.prod(window.lengths)))
        results = [y, graph.cast(indices, np.int32)]
    if is_reshaped:
        results = [reshaped(y, graph.shape(x, end=-rank)) for y in results]
    return results
