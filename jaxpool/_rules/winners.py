"""The `custom_vjp` of every maximum and minimum: the gradient goes to the winners."""

from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._primitive.forward_mode import with_forward_mode


class Extremum(NamedTuple):
    values: Array
    indices: Array | None

    def pair(self) -> tuple[Array, Array]:
        assert self.indices is not None
        return self.values, self.indices


class Search(Protocol):
    """How a pool finds its winners. It is a pytree, since its window may hold ids."""

    def value(self, x: Array, mask: Array | None, ties: str) -> Array: ...

    def find(self, x: Array, mask: Array | None, ties: str) -> tuple[Array, list[Array]]:
        """The value, and what the backward pass needs."""

    def indices(self, saved: list[Array]) -> Array:
        """From what `find` gives under `"first"`."""

    def spread(self, grad: Array, saved: list[Array], ties: str) -> Array: ...


class _Static(NamedTuple):
    ties: str
    with_indices: bool


_Fixed = tuple[Search, Array | None]
_Saved = tuple[Search, list[Array]]


@replaceable
def extremum(
    search: Search, x: Array, mask: Array | None, ties: str, with_indices: bool
) -> Extremum:
    rule = _extremum_in_both_modes if dtypes.is_float(x.dtype) else _value
    return Extremum(*rule(_Static(ties, with_indices), (x,), (search, mask)))


def _value(static: _Static, operands: tuple[Array, ...], fixed: _Fixed) -> tuple[Array, Any]:
    if static.with_indices:
        return _forward(static, operands, fixed)[0]
    search, mask = fixed
    return search.value(operands[0], mask, static.ties), None


def _forward(
    static: _Static, operands: tuple[Array, ...], fixed: _Fixed
) -> tuple[tuple[Array, Array | None], _Saved]:
    (ties, with_indices), (x,), (search, mask) = static, operands, fixed
    y, bits = search.find(x, mask, ties)
    if not with_indices:
        return (y, None), (search, bits)
    first = bits if ties == "first" else search.find(x, mask, "first")[1]
    return (y, search.indices(first)), (search, bits)


def _backward(static: _Static, saved: _Saved, grads: Any) -> tuple[tuple[Array], None]:
    search, bits = saved
    return (search.spread(grads[0], bits, static.ties),), None


_extremum = jax.custom_vjp(_value, nondiff_argnums=(0,))
_extremum.defvjp(_forward, _backward)
_extremum_in_both_modes = with_forward_mode(_extremum)
