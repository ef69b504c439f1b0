"""The pools over the elements that share an id."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._layouts import segments
from jaxpool.reference._loops import Layout, Pool, Recipe, Window
from jaxpool.reference._rules import (
    at_place,
    deviation,
    generalised_mean,
    picking,
    quantile,
    smooth_maximum,
    softmax,
    total,
    weighted_mean,
    with_indices,
)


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
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    weights: Any = None,
    scores: Any = None,
) -> Recipe:
    """The mean in each segment.

    Returns:
        What [`jaxpool.segment_avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_avg_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 3.])
    """
    layout = segments(x, segment_ids, num_segments, axis, mask)
    return layout, weighted_mean(layout, weights, scores)


@Pool
def segment_sum_pool(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, axis: int = 0, mask: Any = None
) -> Recipe:
    """The sum in each segment.

    Returns:
        What [`jaxpool.segment_sum_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_sum_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 9.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), total


@Pool
def segment_min_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    ties: str = "split",
) -> Recipe:
    """The minimum in each segment.

    Returns:
        What [`jaxpool.segment_min_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_min_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 1.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), picking(np.min, ties)


@Pool
def segment_stats_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    weights: Any = None,
    scores: Any = None,
    eps: float = 1e-5,
    correction: float = 0,
) -> Recipe:
    """The mean and the standard deviation in each segment. `.grad` takes a pair of gradients.

    Returns:
        What [`jaxpool.segment_stats_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.segment_stats_pool([5, 1, 3], [1, 1, 1], 2, eps=0, correction=1)
        (array([0., 3.]), array([0., 2.]))
    """
    layout = segments(x, segment_ids, num_segments, axis, mask)
    return (
        layout,
        weighted_mean(layout, weights, scores),
        deviation(layout, weights, scores, eps, correction),
    )


@Pool
def segment_logsumexp_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    sharpness: ArrayLike = 1.0,
) -> Recipe:
    """A smooth maximum in each segment.

    Returns:
        What [`jaxpool.segment_logsumexp_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.segment_logsumexp_pool([9, 9, 9], [1, 1, 1], 2)
        array([0., 9.])
    """
    layout = segments(x, segment_ids, num_segments, axis, mask)
    return layout, smooth_maximum(layout, sharpness)


@Pool
def segment_gem_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Recipe:
    """The generalised mean in each segment.

    Returns:
        What [`jaxpool.segment_gem_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_gem_pool([1, 7, 5], [1, 1, 1], 2, p=2)
        array([0., 5.])
    """
    layout = segments(x, segment_ids, num_segments, axis, mask)
    return layout, generalised_mean(layout, p, eps)


@Pool
def segment_median_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    axis: int = 0,
    mask: Any = None,
    ties: str = "split",
) -> Recipe:
    """The mean of the two middle elements in each segment.

    Returns:
        What [`jaxpool.segment_median_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.segment_median_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 3.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), quantile(0.5, ties)


@Pool
def segment_first_pool(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, axis: int = 0, mask: Any = None
) -> Recipe:
    """The first element that counts in each segment.

    Returns:
        What [`jaxpool.segment_first_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.segment_first_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 5.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), at_place(0)


@Pool
def segment_last_pool(
    x: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, axis: int = 0, mask: Any = None
) -> Recipe:
    """The last element that counts in each segment.

    Returns:
        What [`jaxpool.segment_last_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_last_pool([5, 1, 3], [1, 1, 1], 2)
        array([0., 3.])
    """
    return segments(x, segment_ids, num_segments, axis, mask), at_place(-1)


@Pool
def segment_softmax(
    scores: ArrayLike, segment_ids: ArrayLike, num_segments: int, *, axis: int = 0, mask: Any = None
) -> Recipe:
    """A pool too: each element has a window of its own, which holds its whole segment.

    Returns:
        What [`jaxpool.segment_softmax`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.segment_softmax([5, 1, 5, 7], [0, 1, 0, -1], 2)
        array([0.5, 1. , 0.5, 0. ])
    """

    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        weights, own = softmax(values), window.elements.index(window.output)
        slopes = -weights[own] * weights
        slopes[own] = weights[own] * np.delete(weights, own).sum()
        return weights[own], slopes

    pooled = segments(scores, segment_ids, num_segments, axis, mask)
    windows = [Window(place, each.taps, 0) for each in pooled.windows for place in each.elements]
    return Layout(pooled.x, pooled.axes, pooled.x.shape, windows), rule
