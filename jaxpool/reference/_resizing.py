"""The pools that are told what to give: a size, whole axes, or segments."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._layouts import adaptive, one_per_axis, pooled_axes, segments, whole
from jaxpool.reference._loops import Index, Layout, Pool, Recipe, Window, float64
from jaxpool.reference._rules import (
    deviation,
    generalised_mean,
    mean,
    picking,
    weighted_mean,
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
def global_avg_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False, weights: Any = None
) -> Recipe:
    """The mean over whole axes: each element's slope is its share of the weight.

    Returns:
        What [`jaxpool.global_avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_avg_pool([1, 3], 0, weights=[3, 1])
        array(1.5)
    """
    layout = whole(x, axes, mask, keepdims)
    return layout, weighted_mean(layout, weights)


@Pool
def global_stats_pool(
    x: ArrayLike,
    axes: Any,
    *,
    mask: Any = None,
    keepdims: bool = False,
    weights: Any = None,
    eps: float = 1e-5,
) -> Recipe:
    """The mean and the standard deviation over whole axes. `.grad` takes a pair of gradients.

    Returns:
        What [`jaxpool.global_stats_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_stats_pool([1, 5], 0, eps=0)
        (array(3.), array(2.))
    """
    layout = whole(x, axes, mask, keepdims)
    return layout, weighted_mean(layout, weights), deviation(layout, weights, eps)


@Pool
def global_max_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False, ties: str = "split"
) -> Recipe:
    """The maximum over whole axes.

    Returns:
        What [`jaxpool.global_max_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_max_pool([1, 5], 0)
        array(5.)
    """
    return whole(x, axes, mask, keepdims), picking(np.max, ties)


@Pool
def global_gem_pool(
    x: ArrayLike,
    axes: Any,
    *,
    mask: Any = None,
    keepdims: bool = False,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Recipe:
    """The generalised mean over whole axes.

    Returns:
        What [`jaxpool.global_gem_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_gem_pool([1, 7], 0, p=2)
        array(5.)
    """
    layout = whole(x, axes, mask, keepdims)
    return layout, generalised_mean(layout, p, eps)


@Pool
def segment_max_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    ties: str = "split",
) -> Recipe:
    """The largest of the elements that share an id.

    Returns:
        What [`jaxpool.segment_max_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_max_pool([5, 1, 5, 7], [0, 2, 0, -1], 3)
        array([5., 0., 1.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), picking(np.max, ties)


def segment_max_pool_with_indices(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    ties: str = "first",
) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's maximum and first winner, whatever `ties` is.

    Returns:
        What [`jaxpool.segment_max_pool_with_indices`][] gives for these arguments, of the same
        shape, in NumPy.

    Examples:
        >>> reference.segment_max_pool_with_indices([5, 1, 5], [0, 1, 0], 2)
        (array([5., 1.]), array([0, 1], dtype=int32))
    """
    return with_indices(segments(x, segment_ids, num_segments, axis, mask))


@Pool
def segment_avg_pool(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, axis: int = 0, mask: Any = None
) -> Recipe:
    """The mean of the elements that share an id.

    Returns:
        What [`jaxpool.segment_avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_avg_pool([5, 1, 2, 7], [0, 2, 0, -1], 3)
        array([3.5, 0. , 1. ])
    """
    return segments(x, segment_ids, num_segments, axis, mask), mean()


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
