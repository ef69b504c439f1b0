"""Moving values by indices that are computed at run time: for unpooling, and to pick elements.

Both are linear, and save only their indices. As operations they are also hidden from `checkify`,
whose index checks crash on a batched gather or scatter (JAX 0.10.2 and 0.12.1).
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import replaceable
from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import LinearOperation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.bad_values import range_shown_to_checkify, spoiled
from jaxpool._windows.slicing import cut, placed_by_the_compiler, sharding_across
from jaxpool._windows.window import Window

# From each place's last writer, the values and their places, as vectors.
_Move = Callable[[Array, Array, Array], Array]


@replaceable
def take_along(x: Array, places: Array, axis: int) -> Array:
    """`jnp.take_along_axis`, for places that are in bounds."""
    return _take(Window.global_(x.shape, axis), x, places)[0]


@replaceable
def unpool(y: Array, indices: Array, axes: tuple[int, ...], lengths: tuple[int, ...]) -> Array:
    """Zeros of `lengths` along `axes`, with each value of `y` at its row-major index.

    An index of -1 is skipped. Any other that is out of range spoils its plane.
    """
    indices = range_shown_to_checkify(indices, math.prod(lengths), lowest=-1)
    return _put(Window.global_(y.shape, axes), y, indices, lengths=lengths)[0]


@LinearOperation.forward
def _take(backend: Backend, window: Window, x: Array, places: Array) -> list[Array]:
    take = functools.partial(jnp.take_along_axis, axis=window.axes[0], mode="clip")
    return [placed_by_the_compiler(take, sharding_across(window.axes[0], x, places))(x, places)]


@LinearOperation.backward
def _give_back(backend: Backend, window: Window, grad: Array, places: Array) -> list[Array]:
    like = window.at_full_length(cut(grad, dict.fromkeys(window.axes, range(1))))
    take = functools.partial(jnp.take_along_axis, indices=places, axis=window.axes[0], mode="clip")
    return list(jax.vjp(take, like)[1](grad))


_take.is_transpose_of(_give_back)


@LinearOperation.forward
def _put(
    backend: Backend, window: Window, y: Array, indices: Array, *, lengths: tuple[int, ...]
) -> list[Array]:
    def put(last: Array, values: Array, places: Array) -> Array:
        return jnp.where(last < 0, np.zeros((), y.dtype), _read(values, last))

    return [_in_each_plane(backend, put, window.axes, y, indices, lengths, lengths)]


@LinearOperation.backward
def _take_back(
    backend: Backend, window: Window, grad: Array, indices: Array, *, lengths: tuple[int, ...]
) -> list[Array]:
    def take(last: Array, grad: Array, places: Array) -> Array:
        is_last = _read(last, places) == lax.iota(np.int32, places.size)
        return jnp.where(is_last, _read(grad, places), np.zeros((), grad.dtype))

    take_all = functools.partial(_in_each_plane, backend, take, window.axes)
    return [take_all(grad, indices, lengths, window.lengths)]


_put.is_transpose_of(_take_back)


def _last_writers(size: int, places: Array) -> Array:
    """For each place, the last position in `places` that holds it, or -1."""
    # Which of two writes to one place lands is up to the back end, but their maximum is not.
    order = lax.iota(np.int32, places.size) + jnp.zeros_like(places, np.int32)
    return jnp.full_like(order, -1, shape=size).at[places].max(order, mode="drop")


def _read(vector: Array, places: Array) -> Array:
    return vector.at[places].get(mode="clip", wrap_negative_indices=False)


def _in_each_plane(
    backend: Backend,
    move: _Move,
    axes: tuple[int, ...],
    x: Array,
    indices: Array,
    unpooled: tuple[int, ...],
    wanted: tuple[int, ...],
) -> Array:
    """`move` in each plane, with a result of the `wanted` lengths along `axes`.

    `indices` count over the `unpooled` lengths. One of -1 is skipped, and any other that is out of
    range spoils its plane.
    """
    # The pooled axes become one, where the first of them was.
    at, size = min(axes), math.prod(unpooled)
    together = tuple(range(at, at + len(axes)))
    x, indices = (
        lax.collapse(jnp.moveaxis(a, axes, together), at, at + len(axes)) for a in (x, indices)
    )
    before, after = x.shape[:at], x.shape[at + 1 :]
    indices += jnp.zeros_like(x, indices.dtype, shape=(*before, indices.shape[at], *after))
    indices = placed_alike(indices, x)[0]
    # A bad index becomes `size`, and -1 becomes `size + 1`.
    is_outside = (indices < 0) | (indices > size - 1)
    places = jnp.where(is_outside, np.uint32(size), indices.astype(np.uint32))
    if jnp.issubdtype(indices.dtype, jnp.signedinteger):
        places = jnp.where(indices == -1, np.uint32(size + 1), places)
    rows, columns = math.prod(before), math.prod(after)
    if backend.flattens and 0 < rows * columns * max(size + 1, places.shape[at]) < 2**31:
        planes = (a.reshape(rows, -1, columns) for a in (x, places))
        moved, is_bad = _in_one_row(move, size, *planes)
        is_bad = is_bad.reshape(*before, *[1] * len(axes), *after)
        moved = spoiled(moved.reshape(*before, *wanted, *after), is_bad)
    else:
        in_plane = functools.partial(_in_one_plane, move, size)
        for axis in [1] * len(after) + [0] * len(before):
            in_plane = jax.vmap(in_plane, axis, axis)
        moved = in_plane(x, places)
    return jnp.moveaxis(moved.reshape(*before, *wanted, *after), together, axes)


def _in_one_plane(move: _Move, size: int, x: Array, places: Array) -> Array:
    return spoiled(move(_last_writers(size, places), x, places), (places == size).any())


def _in_one_row(move: _Move, size: int, x: Array, places: Array) -> tuple[Array, Array]:
    """Planes along the middle of three axes, moved as one vector; and which hold a bad index."""
    rows, _, columns = places.shape
    planes, total = rows * columns, rows * size * columns
    row, column = (lax.broadcasted_iota(np.uint32, places.shape, axis) for axis in (0, 2))
    # Each plane's bad indices go to a spare place after the end, so that the scatter finds them.
    inside, spare = (row * size + places) * columns, places * planes + row * columns
    places = (jnp.where(places < size, inside, spare) + column).ravel()
    last = _last_writers(total + planes, places)
    return move(last[:total], x.ravel(), places), last[total:] >= 0
