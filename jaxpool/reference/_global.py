"""The pools over whole axes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._layouts import whole
from jaxpool.reference._loops import Pool, Recipe
from jaxpool.reference._rules import (
    at_place,
    deviation,
    generalised_mean,
    picking,
    quantile,
    smooth_maximum,
    total,
    weighted_mean,
)


@Pool
def global_avg_pool(
    x: ArrayLike,
    axes: Any,
    *,
    mask: Any = None,
    keepdims: bool = False,
    weights: Any = None,
    scores: Any = None,
) -> Recipe:
    """The mean over whole axes: each element's slope is its share of the weight.

    Returns:
        What [`jaxpool.global_avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_avg_pool([1, 3], 0, weights=[3, 1])
        array(1.5)
    """
    layout = whole(x, axes, mask, keepdims)
    return layout, weighted_mean(layout, weights, scores)


@Pool
def global_stats_pool(
    x: ArrayLike,
    axes: Any,
    *,
    mask: Any = None,
    keepdims: bool = False,
    weights: Any = None,
    scores: Any = None,
    eps: float = 1e-5,
    correction: float = 0,
) -> Recipe:
    """The mean and the standard deviation over whole axes. `.grad` takes a pair of gradients.

    Returns:
        What [`jaxpool.global_stats_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_stats_pool([1, 5], 0, eps=0)
        (array(3.), array(2.))
    """
    layout = whole(x, axes, mask, keepdims)
    return (
        layout,
        weighted_mean(layout, weights, scores),
        deviation(layout, weights, scores, eps, correction),
    )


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
def global_sum_pool(x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False) -> Recipe:
    """The sum over whole axes.

    Returns:
        What [`jaxpool.global_sum_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_sum_pool([5, 1, 3], 0)
        array(9.)
    """
    return whole(x, axes, mask, keepdims), total


@Pool
def global_min_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False, ties: str = "split"
) -> Recipe:
    """The minimum over whole axes.

    Returns:
        What [`jaxpool.global_min_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_min_pool([5, 1, 3], 0)
        array(1.)
    """
    return whole(x, axes, mask, keepdims), picking(np.min, ties)


@Pool
def global_logsumexp_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False, sharpness: ArrayLike = 1.0
) -> Recipe:
    """A smooth maximum over whole axes.

    Returns:
        What [`jaxpool.global_logsumexp_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.global_logsumexp_pool([9, 9, 9], 0)
        array(9.)
    """
    layout = whole(x, axes, mask, keepdims)
    return layout, smooth_maximum(layout, sharpness)


@Pool
def global_median_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False, ties: str = "split"
) -> Recipe:
    """The mean of the two middle elements over whole axes.

    Returns:
        What [`jaxpool.global_median_pool`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.global_median_pool([5, 1, 3], 0)
        array(3.)
    """
    return whole(x, axes, mask, keepdims), quantile(0.5, ties)


@Pool
def global_first_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False
) -> Recipe:
    """The first element that counts over whole axes.

    Returns:
        What [`jaxpool.global_first_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_first_pool([5, 1, 3], 0)
        array(5.)
    """
    return whole(x, axes, mask, keepdims), at_place(0)


@Pool
def global_last_pool(
    x: ArrayLike, axes: Any, *, mask: Any = None, keepdims: bool = False
) -> Recipe:
    """The last element that counts over whole axes.

    Returns:
        What [`jaxpool.global_last_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.global_last_pool([5, 1, 3], 0)
        array(3.)
    """
    return whole(x, axes, mask, keepdims), at_place(-1)
