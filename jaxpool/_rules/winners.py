"""The `custom_vjp` of every maximum, over windows or segments: the gradient goes to the winners."""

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
    """How one kind of pool finds its winners. `members` are its arrays that have no gradient."""

    def value(self, x: Array, members: Any, ties: str) -> Array: ...

    def find(self, x: Array, members: Any, ties: str) -> tuple[Array, list[Array]]:
        """The value, and what the backward pass needs."""

    def indices(self, saved: list[Array]) -> Array:
        """From what `find` gives under `"first"`."""

    def spread(self, grad: Array, saved: list[Array], ties: str) -> Array: ...


class _Static(NamedTuple):
    search: Search
    ties: str
    with_indices: bool


@replaceable
def extremum(search: Search, x: Array, members: Any, ties: str, with_indices: bool) -> Extremum:
    rule = _extremum_in_both_modes if dtypes.is_float(x.dtype) else _value
    return Extremum(*rule(_Static(search, ties, with_indices), (x,), members))


def _value(static: _Static, operands: tuple[Array, ...], members: Any) -> tuple[Array, Any]:
    if static.with_indices:
        return _forward(static, operands, members)[0]
    return static.search.value(operands[0], members, static.ties), None


def _forward(
    static: _Static, operands: tuple[Array, ...], members: Any
) -> tuple[tuple[Array, Array | None], list[Array]]:
    (search, ties, with_indices), (x,) = static, operands
    y, saved = search.find(x, members, ties)
    if not with_indices:
        return (y, None), saved
    first = saved if ties == "first" else search.find(x, members, "first")[1]
    return (y, search.indices(first)), saved


def _backward(static: _Static, saved: list[Array], grads: Any) -> tuple[tuple[Array], None]:
    return (static.search.spread(grads[0], saved, static.ties),), None


_extremum = jax.custom_vjp(_value, nondiff_argnums=(0,))
_extremum.defvjp(_forward, _backward)
_extremum_in_both_modes = with_forward_mode(_extremum)
