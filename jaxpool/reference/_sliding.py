"""The pools whose windows slide."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._layouts import lay_out, one_per_axis, pooled_axes, slide, sliding
from jaxpool.reference._loops import Pool, Recipe, Window, float64
from jaxpool.reference._rules import (
    commonest,
    deviation,
    for_window,
    generalised_mean,
    mean,
    norm_of,
    picking,
    quantile,
    smooth_maximum,
    total,
    weighted_mean,
    with_indices,
)


@Pool
def max_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    ties: str = "split",
) -> Recipe:
    """The largest element of each window.

    Returns:
        What [`jaxpool.max_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.max_pool([1, 7, 7, 3], 2, axes=0)
        array([7., 7.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, picking(np.max, ties)


def max_pool_with_indices(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    ties: str = "first",
) -> tuple[np.ndarray, np.ndarray]:
    """The maxima and their first winners, whatever `ties` is. `max_pool.grad` is the gradient.

    Returns:
        What [`jaxpool.max_pool_with_indices`][] gives for these arguments, of the same shape, in
        NumPy.

    Examples:
        >>> reference.max_pool_with_indices([1, 7, 7, 3], 2, axes=0)
        (array([7., 7.]), array([1, 2], dtype=int32))
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return with_indices(layout)


@Pool
def min_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    ties: str = "split",
) -> Recipe:
    """The smallest element of each window.

    Returns:
        What [`jaxpool.min_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.min_pool([1, 7, 7, 3], 2, axes=0)
        array([1., 3.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, picking(np.min, ties)


@Pool
def sum_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
) -> Recipe:
    """The sum of each window: every slope is 1.

    Returns:
        What [`jaxpool.sum_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.sum_pool([1, 7, 7, 3], 2, axes=0)
        array([ 8., 10.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, total


@Pool
def avg_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    weights: Any = None,
) -> Recipe:
    """The mean of each window: an element's slope is its share of the weight.

    Returns:
        What [`jaxpool.avg_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.avg_pool([1, 7, 7, 3], 2, axes=0)
        array([4., 5.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    if weights is not None:
        return layout, weighted_mean(layout, weights, None)
    return layout, mean(count_include_pad, divisor_override)


@Pool
def stats_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    weights: Any = None,
    eps: float = 0,
    correction: float = 0,
) -> Recipe:
    """The mean and the standard deviation of each window. `.grad` takes a pair of gradients.

    Returns:
        What [`jaxpool.stats_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.stats_pool([1, 5, 5], 2, 1, axes=0)
        (array([3., 5.]), array([2., 0.]))
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return (
        layout,
        weighted_mean(layout, weights, None),
        deviation(layout, weights, None, eps, correction),
    )


@Pool
def lp_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    p: ArrayLike = 2.0,
) -> Recipe:
    """The norm `y` of each window, whose slope is `sign(x) * (|x| / y) ** (p - 1)`.

    Returns:
        What [`jaxpool.lp_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.lp_pool([3, -4], 2, axes=0)
        array([5.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, lambda values, window: norm_of(values, window, for_window(p, layout, window))


@Pool
def gem_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Recipe:
    """The norm of each window's elements, raised to at least `eps`, over `count ** (1/p)`.

    Returns:
        What [`jaxpool.gem_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.gem_pool([1, 7], 2, axes=0, p=2)
        array([5.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, generalised_mean(layout, p, eps)


@Pool
def logsumexp_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    sharpness: ArrayLike = 1.0,
) -> Recipe:
    """A smooth maximum, whose slopes are the softmax of the window.

    Returns:
        What [`jaxpool.logsumexp_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.logsumexp_pool([9, 9], 2, axes=0)
        array([9.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, smooth_maximum(layout, sharpness)


@Pool
def median_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    ties: str = "split",
) -> Recipe:
    """The mean of each window's two middle elements, which are one element if the count is odd.

    Returns:
        What [`jaxpool.median_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.median_pool([1, 90, 2, 3], 3, 1, axes=0)
        array([2., 3.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, quantile(0.5, ties)


@Pool
def quantile_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
    q: float,
    ties: str = "split",
) -> Recipe:
    """The element `q` of the way through each sorted window, or a point between two.

    Returns:
        What [`jaxpool.quantile_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.quantile_pool([1, 90, 2, 4], 3, 1, q=0.25, axes=0)
        array([1.5, 3. ])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, quantile(q, ties)


@Pool
def mode_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
) -> Recipe:
    """The commonest element of each window, and the smallest of those that tie.

    Returns:
        What [`jaxpool.mode_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.mode_pool([0, 0, 7, 5, 9, 9], 3, axes=0)
        array([0., 9.])
    """
    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, commonest


@Pool
def pool(
    x: ArrayLike,
    reducer: Callable[..., Any],
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    mask: Any = None,
    axes: Any = None,
    pad_mode: str | None = None,
) -> Recipe:
    """Any `reducer(values, valid)` of one window. The slopes are central differences.

    Returns:
        What [`jaxpool.pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.pool([1, 7, 7, 3], lambda values, valid: values.sum(), 2, axes=0)
        array([ 8., 10.])
    """

    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        valid = np.array([tap is not None for tap in window.taps])

        def reduce(values: np.ndarray) -> float:
            taps = np.zeros(len(valid))
            taps[valid] = values
            return float(reducer(taps, valid))

        steps = 1e-6 * np.eye(len(values))
        return reduce(values), np.array(
            [(reduce(values + h) - reduce(values - h)) / 2e-6 for h in steps]
        )

    layout = sliding(x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode)
    return layout, rule


@Pool
def blur_pool(
    x: ArrayLike,
    window_shape: Any,
    strides: Any = 2,
    *,
    pad_mode: str = "reflect",
    axes: Any = None,
    padding: Any = None,
) -> Recipe:
    """A weighted mean of each window: the binomial weights are the slopes.

    Returns:
        What [`jaxpool.blur_pool`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.blur_pool([0, 0, 8, 0, 0], 3, 1, axes=0)
        array([0., 2., 4., 2., 0.])
    """
    x = float64(x)
    axes, along = pooled_axes(x, axes, window_shape), []
    weights: np.ndarray = np.ones(1)
    sizes = one_per_axis(window_shape, len(axes))
    strides = one_per_axis(sizes if strides is None else strides, len(axes))
    for i, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        pad = one_per_axis(padding, len(axes))[i]
        pad = (size + strides[i] - 2) // 2 if pad is None else pad
        mode = None if pad_mode == "constant" else pad_mode
        along.append(slide(x.shape[axis], size, strides[i], pad, 1, False, mode))
        weights = np.outer(weights, [math.comb(size - 1, j) / 2 ** (size - 1) for j in range(size)])

    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        slopes = weights.ravel()[[tap is not None for tap in window.taps]]
        return values @ slopes, slopes

    return lay_out(x, axes, along), rule


def pool_mask(
    mask: ArrayLike,
    window_shape: Any,
    strides: Any = None,
    padding: Any = "VALID",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    axes: Any = None,
    pad_mode: str | None = None,
) -> np.ndarray:
    """Which windows hold an element that is not masked out.

    Returns:
        What [`jaxpool.pool_mask`][] gives for these arguments, of the same shape, in NumPy.

    Examples:
        >>> reference.pool_mask([True, False, False, False], 2, axes=0)
        array([ True, False])
    """
    return (
        max_pool(
            mask,
            window_shape,
            strides,
            padding,
            dilation=dilation,
            ceil_mode=ceil_mode,
            axes=axes,
            pad_mode=pad_mode,
        )
        > 0
    )
