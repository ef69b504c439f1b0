"""The pools and their gradients as plain NumPy loops, for reading and for judging the fast ones.

Every pool does the same two things. Forward, it lists the elements of each window and reduces
them to one value. Backward, it multiplies each window's incoming gradient by the *slope* of that
value in each element, and adds the product at the element's place. Only the rule that gives the
value and the slopes differs from pool to pool.

The pools take the arguments of their namesakes in `jaxpool`, unchecked, and compute in float64.
Each has a `.grad(grad_output, *same_arguments)` that returns the gradient of the input.

Examples:
    >>> reference.max_pool([5, 5, 5], 2, 1, axes=0)
    array([5., 5.])
    >>> reference.max_pool.grad([1, 1], [5, 5, 5], 2, 1, axes=0)
    array([0.5, 1. , 0.5])
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_with_indices",
    "avg_pool",
    "blur_pool",
    "fractional_max_pool",
    "gem_pool",
    "global_avg_pool",
    "global_gem_pool",
    "global_max_pool",
    "logsumexp_pool",
    "lp_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "median_pool",
    "min_pool",
    "pool",
    "pool_mask",
]

_Index = tuple[int, ...]


@dataclasses.dataclass
class _Window:
    output: _Index
    taps: list[_Index | None]  # Where each tap is in the input, row-major; None if it is absent.
    padding: int  # How many taps lie in the padding that was asked for.

    @property
    def elements(self) -> list[_Index]:
        return [tap for tap in self.taps if tap is not None]


@dataclasses.dataclass
class _Layout:
    x: np.ndarray
    axes: list[int]
    shape: tuple[int, ...]  # Of the output.
    windows: list[_Window]


# From a window's elements to its value, and the value's slope in each element.
_Rule = Callable[[np.ndarray, _Window], tuple[Any, np.ndarray]]


def _float64(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


# The two loops.


class _Pool:
    """A pool, made from a function that says where the windows are and which rule applies."""

    def __init__(self, describe: Callable[..., tuple[_Layout, _Rule]]) -> None:
        self._describe = describe
        functools.update_wrapper(self, describe)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layout, rule = self._describe(*args, **kwargs)
        y = np.zeros(layout.shape, layout.x.dtype)
        for window, (value, _) in _visit(layout, rule):
            y[window.output] = value
        return y

    def grad(self, grad_output: ArrayLike, *args: Any, **kwargs: Any) -> np.ndarray:
        layout, rule = self._describe(*args, **kwargs)
        grad_output = np.broadcast_to(_float64(grad_output), layout.shape)
        grad_input = np.zeros(layout.x.shape, grad_output.dtype)
        for window, (_, slopes) in _visit(layout, rule):
            for place, slope in zip(window.elements, slopes, strict=True):
                # `+=`, because an element may lie in several windows.
                grad_input[place] += slope * grad_output[window.output]
        return grad_input


def _visit(layout: _Layout, rule: _Rule) -> Iterator[tuple[_Window, tuple[Any, np.ndarray]]]:
    for window in layout.windows:
        if window.elements:  # An empty window gives 0, and has no gradient to pass on.
            yield window, rule(np.array([layout.x[place] for place in window.elements]), window)


# Where the windows are.

_PADDING, _OVERHANG = "padding", "overhang"


def _per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value] * rank


def _axes(x: np.ndarray, axes: Any, per_axis: Any = None) -> list[int]:
    if axes is None:
        return list(range(x.ndim - 1 - len(per_axis), x.ndim - 1))
    return [axis % x.ndim for axis in _per_axis(axes, 1)]


def _lay_out(
    x: np.ndarray, axes: list[int], along: Sequence[Sequence[Sequence[Any]]], mask: Any = None
) -> _Layout:
    """Cross the windows of each axis; `along[a][w]` lists the taps of window `w` on axis `a`."""
    present = np.broadcast_to(True if mask is None else mask, x.shape)
    shape = tuple(len(along[axes.index(a)]) if a in axes else n for a, n in enumerate(x.shape))
    windows = []
    for output in np.ndindex(shape):
        window = _Window(output, [], 0)
        for tap in itertools.product(*(along[i][output[axis]] for i, axis in enumerate(axes))):
            place = tuple(tap[axes.index(a)] if a in axes else i for a, i in enumerate(output))
            is_inside = _PADDING not in tap and _OVERHANG not in tap
            window.taps.append(place if is_inside and present[place] else None)
            window.padding += _PADDING in tap and _OVERHANG not in tap
        windows.append(window)
    return _Layout(x, axes, shape, windows)


def _slide(
    n: int, size: int, stride: int, padding: Any, dilation: int, ceil_mode: bool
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
        low, high = _per_axis(padding, 2)

    line = [_PADDING] * low + list(range(n)) + [_PADDING] * high
    count = (math.ceil if ceil_mode else math.floor)((len(line) - span) / stride) + 1
    if ceil_mode and (count - 1) * stride >= low + n:
        count -= 1  # The last window would start past the input.
    line += [_OVERHANG] * (span + stride)
    return [line[w * stride : w * stride + span : dilation] for w in range(count)]


def _sliding(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
) -> _Layout:
    x = _float64(x)
    axes = _axes(x, axes, window_shape)
    options = (window_shape, window_shape if strides is None else strides, padding, dilation)
    sizes, strides, pads, dilations = (_per_axis(option, len(axes)) for option in options)
    along = [
        _slide(x.shape[axis], sizes[i], strides[i], pads[i], dilations[i], ceil_mode)
        for i, axis in enumerate(axes)
    ]
    return _lay_out(x, axes, along, mask)


def _adaptive(x: ArrayLike, output_shape: Any, *, axes: Any = None) -> _Layout:
    x = _float64(x)
    axes, along = _axes(x, axes, output_shape), []
    for axis, count in zip(axes, _per_axis(output_shape, len(axes)), strict=True):
        n, o = x.shape[axis], count or x.shape[axis]
        along.append([range(math.floor(i * n / o), math.ceil((i + 1) * n / o)) for i in range(o)])
    return _lay_out(x, axes, along)


def _whole(x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False) -> _Layout:
    x = _float64(x)
    axes = _axes(x, axes)
    layout = _lay_out(x, axes, [[range(x.shape[axis])] for axis in axes], mask)
    if not keepdims:
        layout.shape = tuple(n for a, n in enumerate(layout.shape) if a not in axes)
        for window in layout.windows:
            window.output = tuple(i for a, i in enumerate(window.output) if a not in axes)
    return layout


# The rules.


def _picking(choose: Callable[[np.ndarray], Any], ties: str) -> _Rule:
    """The value is one of the elements. Its slope is 1 there, to be shared if several tie."""

    def rule(values: np.ndarray, _: _Window) -> tuple[Any, np.ndarray]:
        has_nan = np.isnan(values).any()
        winners = np.flatnonzero(np.isnan(values) if has_nan else values == choose(values))
        if ties == "first":
            winners = winners[-1:] if has_nan else winners[:1]
        slopes = np.zeros(len(values))
        slopes[winners] = 1 / len(winners)
        return values[winners[0]], slopes

    return rule


def _mean(count_include_pad: bool = False, divisor_override: int | None = None) -> _Rule:
    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        divisor = divisor_override or len(values) + count_include_pad * window.padding
        return values.sum() / divisor, np.full(len(values), 1 / divisor)

    return rule


def _for_window(p: ArrayLike, layout: _Layout, window: _Window) -> float:
    return np.broadcast_to(np.asarray(p, float), layout.x.shape)[window.elements[0]]


def _norm(values: np.ndarray, window: _Window, p: float) -> tuple[Any, np.ndarray]:
    sizes = np.abs(values)
    if p == np.inf or not sizes.any():
        norm, slopes = _picking(np.max, "split")(sizes, window)
        return norm, slopes * np.sign(values)
    # Dividing by the largest first keeps the powers in range.
    norm = sizes.max() * np.sum((sizes / sizes.max()) ** p) ** (1 / p)
    return norm, np.array([np.sign(v) * (abs(v) / norm) ** (p - 1) if v else 0 for v in values])


def _generalised_mean(layout: _Layout, p: ArrayLike, eps: float) -> _Rule:
    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        power = _for_window(p, layout, window)
        norm, slopes = _norm(np.maximum(values, eps), window, power)
        scale = len(values) ** (-1 / power)
        return norm * scale, slopes * scale * (values >= eps)

    return rule


# The pools.


@_Pool
def max_pool(*args: Any, ties: str = "split", **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The largest element of each window."""
    return _sliding(*args, **kwargs), _picking(np.max, ties)


@_Pool
def min_pool(*args: Any, ties: str = "split", **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The smallest element of each window."""
    return _sliding(*args, **kwargs), _picking(np.min, ties)


@_Pool
def avg_pool(
    *args: Any, count_include_pad: bool = True, divisor_override: int | None = None, **kwargs: Any
) -> tuple[_Layout, _Rule]:
    """The mean of each window: every element has the same slope."""
    return _sliding(*args, **kwargs), _mean(count_include_pad, divisor_override)


@_Pool
def lp_pool(*args: Any, p: ArrayLike = 2.0, **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The norm `y` of each window, whose slope is `sign(x) * (|x| / y) ** (p - 1)`."""
    layout = _sliding(*args, **kwargs)
    return layout, lambda values, window: _norm(values, window, _for_window(p, layout, window))


@_Pool
def gem_pool(
    *args: Any, p: ArrayLike = 3.0, eps: float = 1e-6, **kwargs: Any
) -> tuple[_Layout, _Rule]:
    """The norm of each window's elements, raised to at least `eps`, over `count ** (1/p)`."""
    layout = _sliding(*args, **kwargs)
    return layout, _generalised_mean(layout, p, eps)


@_Pool
def logsumexp_pool(*args: Any, sharpness: ArrayLike = 1.0, **kwargs: Any) -> tuple[_Layout, _Rule]:
    """A smooth maximum, whose slopes are the softmax of the window."""
    layout = _sliding(*args, **kwargs)

    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        r = _for_window(sharpness, layout, window)
        if r == np.inf:
            return _picking(np.max, "split")(values, window)
        weights = np.exp(r * (values - values.max()))
        return values.max() + np.log(weights.mean()) / r, weights / weights.sum()

    return layout, rule


@_Pool
def median_pool(*args: Any, ties: str = "split", **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The mean of each window's two middle elements, which are one element if the count is odd."""

    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        low, low_slopes = _picking(lambda v: np.sort(v)[(len(v) - 1) // 2], ties)(values, window)
        high, high_slopes = _picking(lambda v: np.sort(v)[len(v) // 2], ties)(values, window)
        return (low + high) / 2, (low_slopes + high_slopes) / 2

    return _sliding(*args, **kwargs), rule


@_Pool
def pool(
    x: ArrayLike, reducer: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[_Layout, _Rule]:
    """Any `reducer(values, valid)` of one window. The slopes are central differences."""

    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        valid = np.array([tap is not None for tap in window.taps])

        def reduce(values: np.ndarray) -> float:
            taps = np.zeros(len(valid))
            taps[valid] = values
            return float(reducer(taps, valid))

        steps = 1e-6 * np.eye(len(values))
        return reduce(values), np.array(
            [(reduce(values + h) - reduce(values - h)) / 2e-6 for h in steps]
        )

    return _sliding(x, *args, **kwargs), rule


@_Pool
def adaptive_avg_pool(*args: Any, **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The mean of each of a given number of windows."""
    return _adaptive(*args, **kwargs), _mean()


@_Pool
def adaptive_max_pool(*args: Any, ties: str = "split", **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The maximum of each of a given number of windows."""
    return _adaptive(*args, **kwargs), _picking(np.max, ties)


@_Pool
def global_avg_pool(*args: Any, **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The mean over whole axes."""
    return _whole(*args, **kwargs), _mean()


@_Pool
def global_max_pool(*args: Any, ties: str = "split", **kwargs: Any) -> tuple[_Layout, _Rule]:
    """The maximum over whole axes."""
    return _whole(*args, **kwargs), _picking(np.max, ties)


@_Pool
def global_gem_pool(
    *args: Any, p: ArrayLike = 3.0, eps: float = 1e-6, **kwargs: Any
) -> tuple[_Layout, _Rule]:
    """The generalised mean over whole axes."""
    layout = _whole(*args, **kwargs)
    return layout, _generalised_mean(layout, p, eps)


@_Pool
def fractional_max_pool(
    samples: ArrayLike,
    x: ArrayLike,
    window_shape: Any,
    output_shape: Any,
    *,
    axes: Any = None,
    ties: str = "split",
) -> tuple[_Layout, _Rule]:
    """Maxima at pseudo-random places. In place of a key it takes the numbers drawn from it."""
    x, samples = _float64(x), np.asarray(samples, np.float32)
    axes = _axes(x, axes, window_shape)
    sizes, counts = _per_axis(window_shape, len(axes)), _per_axis(output_shape, len(axes))
    shape = tuple(counts[axes.index(a)] or n if a in axes else n for a, n in enumerate(x.shape))
    windows = []
    for output in np.ndindex(shape):
        ranges = [range(i, i + 1) for i in output]
        plane = tuple(i for a, i in enumerate(output) if a not in axes)
        for axis, size, u in zip(axes, sizes, samples[plane], strict=True):
            start = x.shape[axis] - size
            if output[axis] < shape[axis] - 1:
                step = np.float32(start) / np.float32(shape[axis] - 1)
                start = int((output[axis] + u) * step) - int(u * step)
            ranges[axis] = range(start, start + size)
        taps = sorted(itertools.product(*ranges), key=lambda tap: [tap[axis] for axis in axes])
        windows.append(_Window(output, list(taps), 0))
    return _Layout(x, axes, shape, windows), _picking(np.max, ties)


@_Pool
def blur_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = 2,
    *,
    pad_mode: str = "reflect",
    axes: Any = None,
) -> tuple[_Layout, _Rule]:
    """A weighted mean of each window: the binomial weights are the slopes."""
    x = _float64(x)
    axes, along = _axes(x, axes, window_shape), []
    weights: np.ndarray = np.ones(1)
    sizes = _per_axis(window_shape, len(axes))
    mode: Any = {"replicate": "edge", "circular": "wrap"}.get(pad_mode, pad_mode)
    for axis, size, stride in zip(axes, sizes, _per_axis(strides, len(axes)), strict=True):
        # Pad the positions, not the values. They count from 1 here, so that 0 is a zero.
        padded = np.pad(np.arange(1, x.shape[axis] + 1), (size + stride - 2) // 2, mode)
        line = [i - 1 if i else _PADDING for i in padded.tolist()]
        along.append([line[i : i + size] for i in range(0, len(line) - size + 1, stride)])
        weights = np.outer(weights, [math.comb(size - 1, j) / 2 ** (size - 1) for j in range(size)])

    def rule(values: np.ndarray, window: _Window) -> tuple[Any, np.ndarray]:
        slopes = weights.ravel()[[tap is not None for tap in window.taps]]
        return values @ slopes, slopes

    return _lay_out(x, axes, along), rule


@_Pool
def max_unpool(
    y: ArrayLike, indices: ArrayLike, output_shape: Any, *, axes: Any = None
) -> tuple[_Layout, _Rule]:
    """A pool too: each output's window is the last value that names it, if any does."""
    y, indices = _float64(y), np.asarray(indices)
    axes = _axes(y, axes, output_shape)
    given = _per_axis(output_shape, len(axes))
    lengths = [n or y.shape[axis] for n, axis in zip(given, axes, strict=True)]

    def placed(pooled: Sequence[Any], others: _Index) -> _Index:
        return tuple(int(pooled[axes.index(a)]) if a in axes else i for a, i in enumerate(others))

    windows = {}
    for place in sorted(np.ndindex(y.shape), key=lambda place: [place[axis] for axis in axes]):
        if indices[place] >= 0:
            output = placed(np.unravel_index(indices[place], lengths), place)
            windows[output] = _Window(output, [place], 0)
    return _Layout(y, axes, placed(lengths, y.shape), list(windows.values())), _mean()


def _with_indices(layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    y, indices = np.zeros(layout.shape), np.full(layout.shape, -1, np.int32)
    lengths = [layout.x.shape[axis] for axis in layout.axes]
    for window, (value, slopes) in _visit(layout, _picking(np.max, "first")):
        winner = window.elements[slopes.argmax()]
        y[window.output] = value
        indices[window.output] = np.ravel_multi_index([winner[a] for a in layout.axes], lengths)
    return y, indices


def max_pool_with_indices(
    *args: Any, ties: str = "first", **kwargs: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The maxima and their first winners, whatever `ties` is. `max_pool.grad` is the gradient."""
    return _with_indices(_sliding(*args, **kwargs))


def adaptive_max_pool_with_indices(
    *args: Any, ties: str = "first", **kwargs: Any
) -> tuple[np.ndarray, np.ndarray]:
    """As `max_pool_with_indices`, over a given number of windows."""
    return _with_indices(_adaptive(*args, **kwargs))


def pool_mask(mask: ArrayLike, *args: Any, **kwargs: Any) -> np.ndarray:
    """Which windows hold an element that is not masked out."""
    return max_pool(mask, *args, **kwargs) > 0
