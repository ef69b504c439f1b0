"""Pools over groups of elements that ids name: packed sequences, or the nodes of graphs."""

from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ties
from jaxpool._pools.marks import site
from jaxpool._rules.bad_values import range_shown_to_checkify
from jaxpool._rules.segments import segment_max, segment_mean
from jaxpool._windows.geometry import WholeAxis
from jaxpool._windows.window import Window

_max = jax.jit(segment_max, static_argnames=("window", "count", "ties", "with_indices"))
_mean = jax.jit(segment_mean, static_argnames=("window", "count"))
_shown_to_checkify = jax.jit(range_shown_to_checkify, static_argnames=("size", "lowest"))

_MOST = 2**31 - 1


class _Parsed(NamedTuple):
    window: Window
    segments: int
    x: Array
    ids: Array
    mask: Array | None


def _parse(x: Array, segment_ids: Any, num_segments: Any, axis: Any, mask: Any) -> _Parsed:
    axis = checks.integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"axis {axis} must name an axis of an input of shape {x.shape}, from {-x.ndim} to "
            f"{x.ndim - 1}."
        )
    axis %= x.ndim
    length, count = x.shape[axis], checks.integer("num_segments", num_segments, 1)
    if count >= _MOST:
        raise ValueError(f"num_segments must be less than 2**31 - 1, got {count}. Pool in parts.")
    if isinstance(length, int) and length > _MOST:
        raise ValueError(
            f"x has {length} elements along axis {axis}; the limit is 2**31 - 1. Pool it in parts."
        )
    ids = _checked_ids(segment_ids, count)
    if ids.shape not in ((length,), x.shape[: axis + 1]):
        per_row = f", or {x.shape[: axis + 1]} for a packing per row" if axis else ""
        raise ValueError(
            f"segment_ids of shape {ids.shape} must have shape {(length,)}{per_row}, for axis "
            f"{axis} of an input of shape {x.shape}. Pass axis if the ids run along another."
        )
    ids = ids.reshape((1,) * (axis + 1 - ids.ndim) + ids.shape + (1,) * (x.ndim - axis - 1))
    window = Window.shared([WholeAxis(axis, length)])
    return _Parsed(window, count, x, ids, checks.checked_mask(mask, x.shape))


def _checked_ids(given: Any, count: int) -> Array:
    ids = checks.as_array("segment_ids", given)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"segment_ids must be integers, got dtype {ids.dtype}. Pass segment_ids.astype(int)."
        )
    if checks.holds_tracer(given):
        return _shown_to_checkify(ids, count, lowest=None)
    if extent := checks.concrete_range(given):
        if extent[1] >= count:
            raise ValueError(
                f"segment_ids go up to {extent[1]}, but num_segments is {count}. Pass num_segments="
                f"{extent[1] + 1}, or give the elements to be left out a negative id."
            )
        if extent[0] < np.iinfo(ids.dtype).min:
            # Cut down to 32 bits, such an id could become a real one.
            return jnp.asarray(np.maximum(given, -1))
    return ids


# A ReLU behind it would stop the NaN gradient of a bad id.
@site(picks="max")
def segment_max_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the maximum of the elements that share an id. An empty segment gives 0.

    The backward pass keeps the ids and at most a byte per element. A NaN wins its segment.

    Args:
        x: Any real dtype, or bool.
        segment_ids: Integers in any order, of shape `(x.shape[axis],)`, or `x.shape[:axis + 1]` for
            a different packing in each row. A negative id is padding. An id of `num_segments` or
            more raises if it is concrete. If it is traced, the results of its row are NaN, as is
            their gradient, and `checkify.index_checks` reports it.
        num_segments: A positive int, known at trace time.
        axis: The axis that the ids run along.
        mask: As in [`jaxpool.max_pool`][].
        ties: As in [`jaxpool.max_pool`][]; "first" goes by position along `axis`.

    Returns:
        The dtype and shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 5.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_max_pool(x, ids, 3)
        Array([5., 0., 1.], dtype=float32)
        >>> jax.grad(lambda x: segment_max_pool(x, ids, 3).sum())(x)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    parsed = _parse(checks.real_array("x", x), segment_ids, num_segments, axis, mask)
    return _max(*parsed, checks.tie_rule(ties), False).values


@site(picks="max")
def segment_max_pool_with_indices(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "first",
) -> tuple[Array, Array]:
    """Also say where each segment's maximum came from.

    The arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        `(y, indices)`, both with length `num_segments` along `axis`. An index is an int32 that
        counts along `axis`, names the first winner under either tie rule, and is -1 for an empty
        segment.

    Examples:
        >>> segment_max_pool_with_indices(jnp.array([5, 1, 5, 7]), jnp.array([0, 2, 0, -1]), 3)
        (Array([5, 0, 1], dtype=int32), Array([ 0, -1,  1], dtype=int32))
    """
    parsed = _parse(checks.real_array("x", x), segment_ids, num_segments, axis, mask)
    return _max(*parsed, checks.tie_rule(ties), True).pair()


@site()
def segment_avg_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
) -> Array:
    """Take the mean of the elements that share an id. An empty segment gives 0.

    The arguments are those of [`jaxpool.segment_max_pool`][]. Dtypes are as in
    [`jaxpool.avg_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> segment_avg_pool(jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1]), 3)
        Array([3.5, 0. , 1. ], dtype=float32)
    """
    return _mean(*_parse(checks.numeric_array("x", x), segment_ids, num_segments, axis, mask))
