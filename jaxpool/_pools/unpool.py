"""Putting pooled values back where they came from."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape
from jaxpool._pools.marks import site
from jaxpool._rules.indexed import unpool
from jaxpool._windows.window import output_lengths

_unpool = jax.jit(unpool, static_argnames=("axes", "lengths"))


@site()
def max_unpool(
    y: ArrayLike, indices: ArrayLike, output_shape: OutputShape, *, axes: Ints | None = None
) -> Array:
    """Put each value of `y` at its index, in an array of zeros.

    Where indices repeat, the last value is kept, on every backend, and only that one takes the
    gradient. An index of -1 is skipped. Any other index outside the output raises if it is
    concrete. If it is traced, as under `jit`, that example and channel of the result are NaN, as is
    their gradient, and `checkify.index_checks` reports it.

    Args:
        indices: Of the shape of `y`, as `max_pool_with_indices` returns them.
        output_shape: The lengths that the pooled axes had before pooling.
        axes: As in [`jaxpool.max_pool`][].

    Returns:
        The dtype and shape of `y`, with `output_shape` along the pooled axes.

    Examples:
        >>> y, indices = max_pool_with_indices(jnp.array([1, 9, 4, 2]), 2, axes=0)
        >>> max_unpool(y, indices, 4, axes=0)
        Array([0, 9, 4, 0], dtype=int32)
    """
    y, given = checks.numeric_array("y", y), indices
    indices = checks.as_array("indices", indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"indices must be integers, got dtype {indices.dtype}. Pass the pool's own."
        )
    if indices.shape != y.shape:
        raise ValueError(f"indices of shape {indices.shape} must have the shape of y, {y.shape}.")
    pooled = checks.pooled_axes(y.shape, axes, "output_shape", output_shape)
    lengths = tuple(output_lengths(y.shape, pooled, output_shape))
    checks.check_indexable("output_shape", lengths)
    if extent := checks.concrete_range(given):
        low, high = extent
        if low < -1 or high >= math.prod(lengths):
            raise ValueError(
                f"indices run from {low} to {high}, but output_shape {lengths} has only "
                f"{math.prod(lengths)} positions. Pass the lengths from before pooling."
            )
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    return _unpool(y, indices, pooled, lengths)
