"""The rule behind the blur: a linear map and its transpose, an axis at a time. Nothing is saved."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend
from jaxpool._backends.sparse import SparseMatrix
from jaxpool._primitive.operation import LinearOperation
from jaxpool._rules.padding import pad_axis
from jaxpool._windows import borders
from jaxpool._windows.geometry import Slide
from jaxpool._windows.plan import MOST_TAPS
from jaxpool._windows.slicing import cut
from jaxpool._windows.window import Window

# A matrix is a constant of the program, and a large one is slow to compile.
_MOST_ENTRIES = 2**18


def window_blur(window: Window, x: Array, mode: str) -> Array:
    """Each window's mean under binomial weights, with its padding filled as `mode` says."""

    def blur(x: Array) -> Array:
        return _blur(window, x.astype(dtypes.mean_dtype(x.dtype)), mode=mode)[0]

    return dtypes.by_parts(blur, x)


@LinearOperation.forward
def _blur(backend: Backend, window: Window, x: Array, *, mode: str) -> list[Array]:
    y, slides = x, borders.slides_of(window)
    for slide in slides:
        dtype = x.dtype if slide is slides[-1] else dtypes.sum_dtype(x.dtype)
        if matrix := _matrix(backend, slide, mode):
            y = backend.isolate(functools.partial(matrix.times, backend, dtype=dtype), y)
        else:
            y = _by_slices(slide, mode, dtypes.widened(y)).astype(dtype)
    return [y]


@LinearOperation.backward
def _spread_blur(backend: Backend, window: Window, grad: Array, *, mode: str) -> list[Array]:
    y, slides = grad, borders.slides_of(window)
    for slide in reversed(slides):
        dtype = grad.dtype if slide is slides[0] else dtypes.sum_dtype(grad.dtype)
        if matrix := _matrix(backend, slide, mode):
            y = backend.isolate(
                functools.partial(matrix.transposed().times, backend, dtype=dtype), y
            )
        else:
            lengths = [slide.length if axis == slide.axis else n for axis, n in enumerate(y.shape)]
            y, blur = dtypes.widened(y), functools.partial(_by_slices, slide, mode)
            like = jnp.broadcast_to(cut(y, {slide.axis: range(1)}), lengths)
            y = jax.vjp(blur, like)[1](y)[0].astype(dtype)
    return [y]


_blur.is_transpose_of(_spread_blur)


def _binomial(size: int) -> list[float]:
    return [math.comb(size - 1, tap) / 2 ** (size - 1) for tap in range(size)]


def _matrix(backend: Backend, slide: Slide, mode: str) -> SparseMatrix | None:
    """With the weight of each copy added to its source's, so that no padded array is made."""
    entries = max(slide.count * slide.size, slide.low + slide.length + slide.high)
    if not backend.gathers_quickly or slide.size > MOST_TAPS or entries > _MOST_ENTRIES:
        return None
    # Under "constant", padding has a source of -1.
    numbers, widths = np.arange(1, slide.length + 1), (slide.low, slide.high)
    sources = np.pad(numbers, widths, mode) - 1  # type: ignore[call-overload]
    windows, taps = np.indices((slide.count, slide.size)).reshape(2, -1)
    columns, weights = sources[windows * slide.stride + taps], np.take(_binomial(slide.size), taps)
    is_real, shape = columns >= 0, (slide.count, slide.length)
    matrix = SparseMatrix(slide.axis, shape, windows[is_real], columns[is_real], weights[is_real])
    # Under wide padding, an element is in a great many windows.
    return matrix if 0 < matrix.transposed().width <= 2 * MOST_TAPS else None


def _by_slices(slide: Slide, mode: str, x: Array) -> Array:
    x, size = pad_axis(slide, mode, x), min(slide.size, MOST_TAPS)

    def average_neighbours(x: Array, _: None) -> tuple[Array, None]:
        return x * 0.5 + jnp.roll(x, -1, slide.axis) * 0.5, None

    if slide.size > size:
        # Each round adds a tap to the binomial filter. No window reaches what wraps around.
        x, _ = lax.scan(average_neighbours, x, length=slide.size - size)
    reach = slide.count * slide.stride
    taps = (cut(x, {slide.axis: range(tap, tap + reach, slide.stride)}) for tap in range(size))
    return functools.reduce(lax.add, (t * w for t, w in zip(taps, _binomial(size), strict=True)))
