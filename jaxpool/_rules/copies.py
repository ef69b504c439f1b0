"""Filling the padding with copies. It is linear, so a copy's gradient goes to its source."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.barriers import not_folded
from jaxpool._rules.blur import window_blur
from jaxpool._rules.padding import pad_axis
from jaxpool._windows import borders
from jaxpool._windows.window import Window


def with_copies(
    window: Window, mode: str, x: Array, mask: Array | None
) -> tuple[Array, Array | None]:
    """`x` and `mask`, each padded as `window` asks."""
    slides = [s for s in borders.slides_of(window) if (s.low, s.high) != (0, 0)]
    if slides and dtypes.is_float(x.dtype) and not window.is_symbolic:
        # A blur of one tap is a copy, with a faster gradient than that of `jnp.pad`.
        lengths = [slide.low + slide.length + slide.high for slide in slides]
        one_tap = (
            dataclasses.replace(slide, count=length, size=1, stride=1, dilation=1)
            for slide, length in zip(slides, lengths, strict=True)
        )
        padded = window_blur(Window.shared(one_tap), x, mode)
    else:
        # Widening changes no value, but the gradients of the copies then add up in 32 bits.
        padded = dtypes.widened(x) if dtypes.is_float(x.dtype) else x
        for slide in slides:
            padded = pad_axis(slide, mode, padded)
    if mask is not None:
        mask = not_folded(mask)
        for slide in slides:
            mask = mask if mask.shape[slide.axis] == 1 else pad_axis(slide, mode, mask)
    return padded.astype(x.dtype), mask


def indices_of_sources(window: Window, mode: str, indices: Array) -> Array:
    """From row-major indices in the padded input to those in the input; -1 stays."""
    result, rest, step = jnp.zeros_like(indices), indices.astype(np.uint32), 1
    for slide in reversed(borders.slides_of(window)):
        length = slide.low + slide.length + slide.high
        rows = lax.div(rest, np.uint32(length))
        rest, places = rows, (rest - rows * np.uint32(length)).astype(np.int32)
        sources = borders.sources(slide, places, mode)
        result += sources * np.uint32(step).astype(np.int32)
        step *= slide.length
    return jnp.where(indices < 0, indices, result)
