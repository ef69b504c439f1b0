"""Where the windows are."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._loops import Layout, Window, float64

PADDING, _OVERHANG = "padding", "overhang"


def one_per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value] * rank


def pooled_axes(x: np.ndarray, axes: Any, per_axis: Any = None) -> list[int]:
    if axes is None:
        return list(range(x.ndim - 1 - len(per_axis), x.ndim - 1))
    return [axis % x.ndim for axis in one_per_axis(axes, 1)]


def lay_out(
    x: np.ndarray, axes: list[int], along: Sequence[Sequence[Sequence[Any]]], mask: Any = None
) -> Layout:
    """Cross the windows of each axis; `along[a][w]` lists the taps of window `w` on axis `a`."""
    present = np.broadcast_to(True if mask is None else mask, x.shape)
    shape = tuple(len(along[axes.index(a)]) if a in axes else n for a, n in enumerate(x.shape))
    windows = []
    for output in np.ndindex(shape):
        window = Window(output, [], 0)
        for tap in itertools.product(*(along[i][output[axis]] for i, axis in enumerate(axes))):
            place = tuple(tap[axes.index(a)] if a in axes else i for a, i in enumerate(output))
            is_inside = PADDING not in tap and _OVERHANG not in tap
            window.taps.append(place if is_inside and present[place] else None)
            window.padding += PADDING in tap and _OVERHANG not in tap
        windows.append(window)
    return Layout(x, axes, shape, windows)


def slide(
    n: int, size: int, stride: int, padding: Any, dilation: int, ceil_mode: bool, pad_mode: Any
) -> list[Any]:
    span = dilation * (size - 1) + 1
    if isinstance(padding, str):
        needed = max(0, (math.ceil(n / stride) - 1) * stride + span - n)
        low, high = {
            "VALID": (0, 0),
            "SAME": (needed // 2, needed - needed // 2),
            "SAME_LOWER": (needed - needed // 2, needed // 2),
            "CAUSAL": (span - 1, 0),
        }[padding.upper()]
    else:
        low, high = one_per_axis(padding, 2)

    line: list[Any] = [PADDING] * low + list(range(n)) + [PADDING] * high
    if pad_mode is not None:
        # Pad the positions, not the values.
        mode: Any = {"replicate": "edge", "circular": "wrap"}.get(pad_mode, pad_mode)
        line = np.pad(np.arange(n), (low, high), mode).tolist()
    count = (math.ceil if ceil_mode else math.floor)((len(line) - span) / stride) + 1
    last = (count - 1) * stride
    if last + span > len(line) and last >= low + n:
        count -= 1  # The last window would hang over the end, and start past the input.
    line += [_OVERHANG] * (span + stride)
    return [line[w * stride : w * stride + span : dilation] for w in range(count)]


def sliding(
    x: ArrayLike,
    window_shape: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    mask: Any,
    axes: Any,
    pad_mode: str | None,
) -> Layout:
    x = float64(x)
    axes = pooled_axes(x, axes, window_shape)
    options = (window_shape, window_shape if strides is None else strides, padding, dilation)
    sizes, strides, pads, dilations = (one_per_axis(option, len(axes)) for option in options)
    along = [
        slide(x.shape[axis], sizes[i], strides[i], pads[i], dilations[i], ceil_mode, pad_mode)
        for i, axis in enumerate(axes)
    ]
    return lay_out(x, axes, along, mask)


def adaptive(x: ArrayLike, output_shape: Any, axes: Any) -> Layout:
    x = float64(x)
    axes, along = pooled_axes(x, axes, output_shape), []
    for axis, count in zip(axes, one_per_axis(output_shape, len(axes)), strict=True):
        n, o = x.shape[axis], count or x.shape[axis]
        along.append([range(math.floor(i * n / o), math.ceil((i + 1) * n / o)) for i in range(o)])
    return lay_out(x, axes, along)


def whole(x: ArrayLike, axes: Any, mask: Any, keepdims: bool) -> Layout:
    x = float64(x)
    axes = pooled_axes(x, axes)
    layout = lay_out(x, axes, [[range(x.shape[axis])] for axis in axes], mask)
    if not keepdims:
        layout.shape = tuple(n for a, n in enumerate(layout.shape) if a not in axes)
        for window in layout.windows:
            window.output = tuple(i for a, i in enumerate(window.output) if a not in axes)
    return layout


def segments(x: ArrayLike, segment_ids: ArrayLike, count: int, axis: int, mask: Any) -> Layout:
    x = float64(x)
    axis %= x.ndim
    ids = np.broadcast_to(segment_ids, x.shape[: axis + 1])
    layout = lay_out(x, [axis], [[range(x.shape[axis])] * count], mask)
    # Each window starts as the whole axis, and keeps the elements that have its id.
    for window in layout.windows:
        window.taps = [at for at in window.elements if ids[at[: axis + 1]] == window.output[axis]]
    return layout
