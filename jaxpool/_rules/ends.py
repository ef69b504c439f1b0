"""The rule behind the first and last pools: find a place in each group, and read it.

The backward pass keeps the places.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._backends.interface import Backend, extreme
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._rules import indexed
from jaxpool._rules.mean import masked
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window


def group_end(window: Window, x: Array, mask: Array | None, *, last: bool) -> Array:
    """The first or the last element that counts, in row-major order; 0 if none does."""
    if 0 in window.lengths:
        return jnp.broadcast_to(x.sum(window.axes, x.dtype, keepdims=True), window.pooled(x.shape))
    # The end of each row, and then the end of those.
    for slide in reversed(window.slides):
        line = Window((slide,), window.ids)
        if mask is None and not window.is_segmented:
            places = jnp.full((1,) * x.ndim, slide.length - 1 if last else 0, np.int32)
        else:
            present = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
            (places,) = _find_ends(line, present, last=last)
            mask = places >= 0
        (x,) = _take_ends(line, x, places)
    return x


def _positions(window: Window, ndim: int) -> Array:
    return along(window.axes[0], ndim, lax.iota(np.int32, window.lengths[0]))


@Operation.on_masks
def _find_ends(backend: Backend, window: Window, mask: Array, *, last: bool) -> list[Array]:
    """Their places along the window's one axis; -1 for an empty group."""
    monoid = extreme(np.int32, largest=last)
    places = jnp.where(mask, _positions(window, mask.ndim), monoid.identity)
    ends = backend.on_group(window).reduce(places, monoid)
    return [jnp.where(ends == monoid.identity, -1, ends)]


@LinearOperation.forward
def _take_ends(backend: Backend, window: Window, x: Array, places: Array) -> list[Array]:
    return [masked(indexed.take_along(x, jnp.maximum(places, 0), window.axes[0]), places >= 0)]


@LinearOperation.backward
def _give_to_ends(backend: Backend, window: Window, grad: Array, places: Array) -> list[Array]:
    """Unlike a scatter, this fuses with what reads it."""
    spread = backend.on_group(window).spread_evenly
    return [masked(spread(grad), spread(places) == _positions(window, grad.ndim))]


_take_ends.is_transpose_of(_give_to_ends)
