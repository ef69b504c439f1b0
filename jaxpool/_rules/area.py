"""The rule behind the area mean: a linear map and its transpose, an axis at a time."""

import functools

import numpy as np
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend
from jaxpool._backends.sparse import SparseMatrix
from jaxpool._primitive.operation import LinearOperation
from jaxpool._rules.mean import window_mean
from jaxpool._windows.window import AlongAxis, Window


def area_mean(window: Window, x: Array) -> Array:
    """Each of an adaptive window's cells, with every element weighted by its overlap."""
    if window.is_grouped or all(slide.length % slide.count == 0 for slide in window.slides):
        return window_mean(window, x, None)
    return dtypes.by_parts(lambda x: _area(window, x.astype(dtypes.mean_dtype(x.dtype)))[0], x)


@LinearOperation.forward
def _area(backend: Backend, window: Window, x: Array) -> list[Array]:
    return [_in_turn(backend, _matrices(window), x)]


@LinearOperation.backward
def _spread_area(backend: Backend, window: Window, grad: Array) -> list[Array]:
    return [_in_turn(backend, [each.transposed() for each in reversed(_matrices(window))], grad)]


_area.is_transpose_of(_spread_area)


def _in_turn(backend: Backend, matrices: list[SparseMatrix], x: Array) -> Array:
    y, factors = x, [factor for matrix in matrices for factor in matrix.narrow_factors()]
    for factor in factors:
        dtype = x.dtype if factor is factors[-1] else dtypes.sum_dtype(x.dtype)
        y = backend.isolate(functools.partial(factor.times, backend, dtype=dtype), y)
    return y


def _matrices(window: Window) -> list[SparseMatrix]:
    """The earlier an axis is, the longer the runs of memory, so it meets the larger arrays."""
    slides = sorted(window.slides, key=lambda slide: slide.axis)
    shrinking = [slide for slide in slides if slide.count < slide.length]
    growing = [slide for slide in reversed(slides) if slide.count > slide.length]
    return [_overlaps(slide) for slide in shrinking + growing]


def _overlaps(slide: AlongAxis) -> SparseMatrix:
    """On a line of `length * count` steps, the edges of elements and of cells are whole numbers."""
    length, count = slide.length, slide.count
    edges = np.union1d(np.arange(length + 1) * count, np.arange(count + 1) * length)
    cells, elements = edges[:-1] // length, edges[:-1] // count
    return SparseMatrix(slide.axis, (count, length), cells, elements, np.diff(edges) / length)
