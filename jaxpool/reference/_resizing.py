"""The pools that are told what size to give."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._layouts import adaptive, one_per_axis, pooled_axes
from jaxpool.reference._loops import Index, Layout, Pool, Recipe, Window, float64
from jaxpool.reference._rules import (
    mean,
    picking,
    with_indices,
)


@Pool
def adaptive_avg_pool(x: ArrayLike, output_shape: Any, *, axes: Any = None) -> Recipe:
    """The mean of each of a given number of windows.

    Returns:
        What [`jaxpool.adaptive_avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.adaptive_avg_pool([1, 2, 3, 4, 5], 3, axes=0)
        array([1.5, 3. , 4.5])
    """
    return adaptive(x, output_shape, axes), mean()


@Pool
def area_pool(x: ArrayLike, output_shape: Any, *, axes: Any = None) -> Recipe:
    """The mean over each of a given number of equal cells: an element's slope is its overlap.

    Returns:
        What [`jaxpool.area_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.area_pool([0, 9, 0], 2, axes=0)
        array([3., 3.])
    """
    layout = adaptive(x, output_shape, axes)

    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        slopes, places = np.ones(len(values)), np.array(window.elements)
        for axis in layout.axes:
            width = layout.x.shape[axis] / layout.shape[axis]
            start, at = window.output[axis] * width, places[:, axis]
            slopes *= (np.minimum(at + 1, start + width) - np.maximum(at, start)) / width
        return values @ slopes, slopes

    return layout, rule


@Pool
def adaptive_max_pool(
    x: ArrayLike, output_shape: Any, *, axes: Any = None, ties: str = "split"
) -> Recipe:
    """The maximum of each of a given number of windows.

    Returns:
        What [`jaxpool.adaptive_max_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.adaptive_max_pool([1, 2, 3, 4, 5], 3, axes=0)
        array([2., 4., 5.])
    """
    return adaptive(x, output_shape, axes), picking(np.max, ties)


def adaptive_max_pool_with_indices(
    x: ArrayLike, output_shape: Any, *, axes: Any = None, ties: str = "first"
) -> tuple[np.ndarray, np.ndarray]:
    """As `max_pool_with_indices`, over a given number of windows.

    Returns:
        What [`jaxpool.adaptive_max_pool_with_indices`][] gives for these arguments, of the same
        shape, in NumPy.

    Examples:
        >>> reference.adaptive_max_pool_with_indices([1, 2, 3], 2, axes=0)
        (array([2., 3.]), array([1, 2], dtype=int32))
    """
    return with_indices(adaptive(x, output_shape, axes))


@Pool
def fractional_max_pool(
    samples: ArrayLike,
    x: ArrayLike,
    window_shape: Any,
    output_shape: Any,
    *,
    axes: Any = None,
    ties: str = "split",
) -> Recipe:
    """Maxima at pseudo-random places. In place of a key it takes the `samples` drawn from it.

    Returns:
        What [`jaxpool.fractional_max_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.fractional_max_pool([0.5], [1, 2, 3, 4, 5], 2, 3, axes=0)
        array([2., 4., 5.])
    """
    x, samples = float64(x), np.asarray(samples, np.float32)
    axes = pooled_axes(x, axes, window_shape)
    sizes, counts = one_per_axis(window_shape, len(axes)), one_per_axis(output_shape, len(axes))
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
        windows.append(Window(output, list(taps), 0))
    return Layout(x, axes, shape, windows), picking(np.max, ties)


@Pool
def max_unpool(y: ArrayLike, indices: ArrayLike, output_shape: Any, *, axes: Any = None) -> Recipe:
    """A pool too: each output's window is the last value that names it, if any does.

    Returns:
        What [`jaxpool.max_unpool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.max_unpool([9, 4], [1, 2], 4, axes=0)
        array([0., 9., 4., 0.])
    """
    y, indices = float64(y), np.asarray(indices)
    axes = pooled_axes(y, axes, output_shape)
    given = one_per_axis(output_shape, len(axes))
    lengths = [n or y.shape[axis] for n, axis in zip(given, axes, strict=True)]

    def placed(pooled: Sequence[Any], others: Index) -> Index:
        return tuple(int(pooled[axes.index(a)]) if a in axes else i for a, i in enumerate(others))

    windows = {}
    for place in sorted(np.ndindex(y.shape), key=lambda place: [place[axis] for axis in axes]):
        if indices[place] >= 0:
            output = placed(np.unravel_index(indices[place], lengths), place)
            windows[output] = Window(output, [place], 0)
    return Layout(y, axes, placed(lengths, y.shape), list(windows.values())), mean()
