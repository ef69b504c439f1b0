"""Padding one axis with copies or zeros, in operations that JAX differentiates by itself."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import replaceable
from jaxpool._rules.indexed import take_along
from jaxpool._windows import borders
from jaxpool._windows.geometry import Slide
from jaxpool._windows.slicing import along, cut

# `jnp.pad` adds operations for each time that the axis repeats.
_MOST_REPEATS = 16


@replaceable
def pad_axis(slide: Slide, mode: str, x: Array) -> Array:
    widths = (slide.low, slide.high)
    if mode == "edge" and not slide.is_symbolic:
        return _with_edges_repeated(slide, x)
    if mode == "constant" or not (slide.is_symbolic or max(widths) > _MOST_REPEATS * slide.length):
        return jnp.pad(x, [widths if a == slide.axis else (0, 0) for a in range(x.ndim)], mode)
    places = borders.sources(slide, jnp.arange(sum(widths) + slide.length, dtype=np.int32), mode)
    return take_along(x, along(slide.axis, x.ndim, places), slide.axis)


def _with_edges_repeated(slide: Slide, x: Array) -> Array:
    """`jnp.pad` cannot do this on an explicit mesh (JAX 0.10.2 and 0.12.1)."""

    def repeated(place: int, count: int) -> Array:
        shape = (*x.shape[: slide.axis], count, *x.shape[slide.axis + 1 :])
        return jnp.broadcast_to(cut(x, {slide.axis: range(place, place + 1)}), shape)

    before = [repeated(0, slide.low)] if slide.low else []
    after = [repeated(slide.length - 1, slide.high)] if slide.high else []
    return lax.concatenate([*before, x, *after], slide.axis)
