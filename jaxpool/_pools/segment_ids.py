"""The arguments that every segment pool has."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import checks
from jaxpool._backends.barriers import not_folded
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.bad_values import range_shown_to_checkify
from jaxpool._rules.groups import spoiled_by_bad_ids, with_gradient_spoiled_by_bad_ids
from jaxpool._windows.geometry import SegmentAxis, is_long_enough
from jaxpool._windows.window import Window

Result = TypeVar("Result")

_MOST = 2**31 - 1


def over_segments(
    pool: Callable[[Window, Array], Result],
    x: Array,
    segment_ids: Any,
    num_segments: Any,
    axis: Any,
) -> Result:
    """`pool(window, x)`, after the checks that `segment_max_pool` documents."""
    slide = _parse_axis(x.shape, num_segments, axis)
    may_be_bad = checks.holds_tracer(segment_ids) or not isinstance(slide.count, int)
    ids = _checked_ids(segment_ids, slide.count)
    rows = x.shape[: slide.axis + 1]
    if ids.shape not in ((slide.length,), rows):
        per_row = f", or {rows} for a packing per row" if slide.axis else ""
        raise ValueError(
            f"segment_ids of shape {ids.shape} must have shape {(slide.length,)}{per_row}, for "
            f"axis {slide.axis} of an input of shape {x.shape}. Pass axis if the ids run along "
            "another."
        )
    ids = _as_window_ids(ids, slide, x.ndim, may_be_bad)
    x = placed_alike(x, ids)[0]
    # The gradient will lie as the ids do.
    window = Window(Window.shared([slide]).slides, placed_alike(ids, x)[0])
    if not may_be_bad:
        return pool(window, x)
    results = pool(window, with_gradient_spoiled_by_bad_ids(window, x))
    return jax.tree.map(functools.partial(spoiled_by_bad_ids, window), results)


def _parse_axis(shape: tuple[int, ...], num_segments: Any, axis: Any) -> SegmentAxis:
    axis = checks.integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis {axis} must name an axis of an input of shape {shape}, from {-len(shape)} to "
            f"{len(shape) - 1}."
        )
    axis %= len(shape)
    if isinstance(shape[axis], int) and shape[axis] > _MOST:
        raise ValueError(
            f"x has {shape[axis]} elements along axis {axis}; the limit is 2**31 - 1. Pool it in "
            "parts."
        )
    return SegmentAxis(axis, shape[axis], _checked_count(num_segments))


def _checked_count(given: Any) -> Any:
    if jax.export.is_symbolic_dim(given):
        if not is_long_enough(given, 1):
            raise ValueError(
                f"num_segments must be at least 1, and the symbolic {given} may be less. Give "
                f"jax.export.symbolic_shape the constraint '{given} >= 1'."
            )
        return given
    count = checks.integer("num_segments", given, 1)
    if count >= _MOST:
        raise ValueError(f"num_segments must be less than 2**31 - 1, got {count}. Pool in parts.")
    return count


def _checked_ids(given: Any, count: int) -> Array:
    ids = checks.as_array("segment_ids", given)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"segment_ids must be integers, got dtype {ids.dtype}. Pass segment_ids.astype(int)."
        )
    if extent := checks.concrete_range(given):
        if extent[1] >= (count if isinstance(count, int) else _MOST):
            raise ValueError(
                f"segment_ids go up to {extent[1]}, but num_segments is {count}. Pass num_segments="
                f"{extent[1] + 1}, or give the elements to be left out a negative id."
            )
        if extent[0] < np.iinfo(ids.dtype).min:
            # Cut down to 32 bits, such an id could become a real one.
            return jnp.asarray(np.maximum(given, -1))
    return ids


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _as_window_ids(ids: Array, slide: SegmentAxis, ndim: int, may_be_bad: bool) -> Array:
    """See `Window.ids`."""
    count = slide.count
    ids = not_folded(range_shown_to_checkify(ids, count, lowest=None) if may_be_bad else ids)
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    # JAX would wrap a negative id around.
    ids = jnp.where(ids < 0, count, jnp.where(ids < count, ids, count + 1)).astype(np.int32)
    before, after = slide.axis + 1 - ids.ndim, ndim - slide.axis - 1
    return ids.reshape((1,) * before + ids.shape + (1,) * after)
