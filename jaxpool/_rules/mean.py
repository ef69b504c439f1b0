"""The rule behind averages and sums: a linear map and its transpose, which save no input."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import SUM, Backend
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._windows.geometry import SegmentAxis, Slide
from jaxpool._windows.plan import Pass
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window


@replaceable
def window_mean(
    window: Window,
    x: Array,
    mask: Array | None,
    with_padding: bool = False,
    divisor: int | None = None,
) -> Array:
    """Each window's sum over `divisor`, or else over its count; 0 if `mask` leaves it empty."""

    def mean(x: Array) -> Array:
        x = x.astype(dtypes.mean_dtype(x.dtype))
        return _mean(window, x, mask, with_padding=with_padding, divisor=divisor)[0]

    return dtypes.by_parts(mean, x)


def window_sum(window: Window, x: Array) -> Array:
    """Each window's sum, in the dtype of `x`."""
    return _sum(window, x)[0]


def window_total(window: Window, x: Array, mask: Array | None) -> Array:
    """Each window's sum, in the dtype that `jnp.sum` gives."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return window_mean(window, x, mask, divisor=1)
    return window_sum(window, masked(x.astype(jax.eval_shape(jnp.sum, x).dtype), mask))


def segment_sizes(window: Window, mask: Array | None) -> Array:
    """How many elements of each segment count, as int32."""
    if mask is None:
        return window_sum(window, jnp.ones_like(window.ids))
    return window_sum(window, window.at_full_length(mask).astype(np.int32))


def window_count(
    window: Window, mask: Array | None, ndim: int, dtype: DTypeLike, *, with_padding: bool = False
) -> Array:
    """How many elements each window holds, broadcastable to the output; 1 where it holds none."""
    if window.is_segmented:
        return jnp.maximum(segment_sizes(window, mask), 1).astype(dtype)

    def taps(with_padding: bool) -> Array:
        counts = (
            along(s.axis, ndim, jnp.asarray(s.tap_counts(with_padding=with_padding), dtype))
            for s in window.slides
            if not isinstance(s, SegmentAxis)
        )
        return math.prod(counts, start=jnp.ones((), dtype))

    if mask is None:
        return taps(with_padding)
    count = window_sum(window, window.at_full_length(mask).astype(dtype))
    return jnp.maximum(
        count + (taps(True) - taps(False)) if with_padding else count, np.ones((), dtype)
    )


def _divided(
    window: Window, total: Array, mask: Array | None, *, with_padding: bool, divisor: int | None
) -> Array:
    if divisor is not None:
        return total / float(divisor)
    return total / window_count(window, mask, total.ndim, total.dtype, with_padding=with_padding)


def masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask, x, np.zeros((), x.dtype))


@Operation.forward
def _sum(backend: Backend, window: Window, x: Array) -> list[Array]:
    plan = backend.plan_for_sums(window)
    return [backend.reduce(plan, x, SUM)[plan.output]]


@LinearOperation.forward
def _mean(
    backend: Backend, window: Window, x: Array, mask: Array | None, **divisor: Any
) -> list[Array]:
    total = window_sum(window, masked(dtypes.widened(x), mask))
    return [_divided(window, total, mask, **divisor).astype(x.dtype)]


@LinearOperation.forward
def _mean_for_training(
    backend: Backend, window: Window, x: Array, mask: Array | None, **divisor: Any
) -> list[Array]:
    plan = backend.plan_for_sums(window)

    def step(pass_: Pass, x: Array) -> Array:
        loops = backend.on(pass_)
        return loops.add_up(x) if pass_.is_into_output else loops.reduce(x, SUM)

    total = plan.forward(masked(dtypes.widened(x), mask), step)[plan.output]
    y = _divided(window, total, mask, **divisor)
    if not window.global_if_possible().is_grouped:
        y = backend.for_a_convolution(y)
    return [y.astype(x.dtype)]


@LinearOperation.backward
def _spread_mean(
    backend: Backend, window: Window, grad: Array, mask: Array | None, **divisor: Any
) -> list[Array]:
    def step(pass_: Pass, grad: Array) -> Array:
        return backend.on(pass_).spread_evenly(grad)

    # For correctness: the gradient of a sum or a mean is a constant, whose windows XLA would add up
    # one by one while it compiles (see `not_folded`). Hiding the divisor costs a load for each
    # cover, and hiding the gradient keeps it from fusing with what makes it.
    if mask is not None or window.global_if_possible().is_grouped:
        share = _divided(window, dtypes.widened(grad), mask, **divisor)
    elif any(isinstance(s, Slide) and s.span > s.stride for s in window.slides):
        share = _divided(window, dtypes.widened(not_folded(grad)), None, **divisor)
    else:
        one = jnp.ones((1,) * grad.ndim, dtypes.sum_dtype(grad.dtype))
        share = dtypes.widened(grad) * not_folded(_divided(window, one, None, **divisor))
    return [masked(backend.plan_for_sums(window).backward(share, step)[0], mask).astype(grad.dtype)]


_mean.is_transpose_of(_spread_mean)
_mean.when_differentiated_use(_mean_for_training)
