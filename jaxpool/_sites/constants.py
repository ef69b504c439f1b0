"""Which arrays of a running model are only a number, broadcast to a shape."""

import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._hosts import jaxprs
from jaxpool._hosts.traces import Pending


def is_number(value: Any) -> bool:
    """Whether `value` is a scalar of Python's or NumPy's."""
    return not isinstance(value, Array) and getattr(jax.typeof(value), "shape", None) == ()


class Constants:
    """`value in constants` holds for a number, and for an array that the model made from one."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By identity, each scalar among those arrays, with its value.
        self._scalars: dict[int, tuple[Any, np.ndarray]] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._arrays or is_number(value)

    def notice(self, pending: Pending, operands: list[Any], results: list[Any]) -> None:
        """Take note of an operation that has run."""
        if not all(operand in self for operand in operands):
            return
        if not jaxprs.KEEPING_CONSTANT.issuperset(pending.primitive_names()):
            return
        arrays = [y for y in results if isinstance(y, Array)]
        self._arrays |= {id(y): y for y in arrays}
        if len(operands) == len(arrays) == 1 and is_number(number := self.as_number(*operands)):
            self._scalars |= {
                id(y): (y, np.asarray(number).astype(y.dtype))
                for y in arrays
                if y.shape == () and dtypes.is_float(y.dtype)
            }

    def as_number(self, value: Any) -> Any:
        """A constant scalar as NumPy's, even if it is traced. Any other value stays as it is."""
        return self._scalars.get(id(value), (None, value))[1]
