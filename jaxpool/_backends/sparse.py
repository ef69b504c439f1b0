"""A constant matrix with few entries, applied along an axis by gathering."""

import functools
from typing import cast

import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend
from jaxpool._backends.lookup import LookupLoops
from jaxpool._windows.geometry import ceil_div
from jaxpool._windows.plan import MOST_TAPS
from jaxpool._windows.slicing import along
from jaxpool._windows.stencils import Lookup


class SparseMatrix:
    """Entries in the same row and column add up."""

    def __init__(
        self,
        axis: int,
        shape: tuple[int, int],
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
    ) -> None:
        places, entries = np.unique(rows * shape[1] + columns, return_inverse=True)
        self._axis, self._shape, self._values = axis, shape, np.bincount(entries, values)
        self._rows, self._columns = np.divmod(places, shape[1])

    @property
    def width(self) -> int:
        """The most entries in a row."""
        return int(np.bincount(self._rows).max(initial=0))

    def transposed(self) -> "SparseMatrix":
        return SparseMatrix(self._axis, self._shape[::-1], self._columns, self._rows, self._values)

    def narrow_factors(self) -> "list[SparseMatrix]":
        """Matrices to apply in turn, of which the first adds up short parts of each row."""
        if (parts := ceil_div(self.width, MOST_TAPS)) <= 1:
            return [self]
        (count, length), axis = self._shape, self._axis
        rows = self._rows * parts + self._places_in_rows() // ceil_div(self.width, parts)
        first = SparseMatrix(axis, (count * parts, length), rows, self._columns, self._values)
        used = np.unique(rows)
        rest = SparseMatrix(axis, (count, count * parts), used // parts, used, np.ones(len(used)))
        return [first, *rest.narrow_factors()]

    def _places_in_rows(self) -> np.ndarray:
        return np.arange(len(self._rows)) - np.searchsorted(self._rows, self._rows)

    def times(self, backend: Backend, x: Array, dtype: np.dtype) -> Array:
        """Summed in at least 32 bits, and returned as `dtype`."""
        slots = self._rows, self._places_in_rows()
        columns = np.full((self._shape[0], self.width), -1)
        values = np.zeros(columns.shape, dtypes.sum_dtype(x.dtype))
        columns[slots], values[slots] = self._columns, self._values
        loops = backend.loops[Lookup](Lookup(self._axis, self._shape[1], columns))
        taps = cast(LookupLoops, loops).taps(x, 0)
        terms = [dtypes.widened(tap) for tap in taps]
        # A product with 1 would still flush a subnormal number.
        if (self._values != 1).any():
            terms = [t * along(self._axis, x.ndim, v) for t, v in zip(terms, values.T, strict=True)]
        return functools.reduce(lax.add, terms).astype(dtype)
