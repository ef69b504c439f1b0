"""What a group offers, whether it is whole axes or a segment: a sum, a peak, and a way back.

Pools that need no more are written once for both. An array *per group* has the shape of a pool's
result, with the pooled axes kept.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpool._backends.interface import SUM, Backend, extreme
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._primitive.tangent_rule import with_tangent_rule
from jaxpool._rules.bad_values import spoiled
from jaxpool._rules.formulas import finite
from jaxpool._windows.window import Window


def to_members(window: Window, y: Array) -> Array:
    """Floats per group, as an array that broadcasts to the input; 0 for an element in no group."""
    return _to_members(window, y)[0] if window.is_segmented else y


def group_sum(window: Window, x: Array) -> Array:
    """Of floats that broadcast to the input, in their dtype."""
    return _from_members(window, window.at_full_length(x))[0]


@LinearOperation.forward
def _to_members(backend: Backend, window: Window, y: Array) -> list[Array]:
    return [backend.on_group(window).spread_evenly(y)]


@LinearOperation.forward
def _from_members(backend: Backend, window: Window, x: Array) -> list[Array]:
    return [backend.on_group(window).reduce(x, SUM)]


_to_members.is_transpose_of(_from_members)


def peak_of(window: Window, x: Array, mask: Array | None = None) -> Array:
    """The largest float, as a finite constant. It may pass over a NaN, which shows in the sums."""
    return group_peak(window, lax.stop_gradient(x), mask)[0]


@Operation.forward
def group_peak(backend: Backend, window: Window, x: Array, mask: Array | None) -> list[Array]:
    monoid = extreme(x.dtype, largest=True)._replace(keeps_nan=False)
    x = window.at_full_length(x if mask is None else jnp.where(mask, x, monoid.identity))
    return [finite(backend.on_group(window).reduce(x, monoid))]


def spoiled_by_bad_ids(window: Window, y: Array) -> Array:
    """`y`, but spoiled in each row that holds an id past the last segment."""
    return _spoiled_rows(window, y)[0]


def with_gradient_spoiled_by_bad_ids(window: Window, x: Array) -> Array:
    """`x` itself. In such a row its whole gradient is NaN, where an element does not count too."""

    def rule(moves: Any, operands: Any, x: Array) -> Array:
        return spoiled_by_bad_ids(operands[1], moves[0])

    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return with_tangent_rule(x, rule, x, window) if is_inexact else x


@LinearOperation.forward
def _spoiled_rows(backend: Backend, window: Window, y: Array) -> list[Array]:
    return [spoiled(y, window.has_id_past_the_end())]
