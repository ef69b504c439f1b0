"""ReLU and its kin, which keep a bit per element for the backward pass, and not their input.

The bit says whether the slope there is 1. Elsewhere it is 0, or that of a `leaky_relu`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._windows.byte_windows import byte_windows
from jaxpool._windows.window import Window

# JAX's own comparisons, so that each kink, and NaN, falls on the same side.
_HAS_SLOPE_ONE: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: x > 0,
    "relu6": lambda x: (x > 0) & (x < 6),
    "leaky_relu": lambda x: x >= 0,
    "hard_tanh": lambda x: ~((x > 1) | (x < -1)),
}
KINDS = frozenset(_HAS_SLOPE_ONE)


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function of `jax.nn`, by name, with its negative slope if it is `leaky_relu`."""

    kind: str
    slope: float | None = None

    def __call__(self, x: Array) -> Array:
        function = getattr(jax.nn, self.kind)
        return function(x) if self.slope is None else function(x, self.slope)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def keeping_bits(activation: Activation, x: Array) -> Array:
    """`activation(x)`. Unless it is differentiated, this is JAX's own function."""
    return activation(x)


@keeping_bits.defjvp
def _keeping_bits_jvp(activation: Activation, primals: Any, tangents: Any) -> tuple[Array, Array]:
    window = byte_windows(jax.typeof(primals[0]))
    y, bits = _activate(window, primals[0], activation=activation)
    return y, _times_slope(window, tangents[0], bits, slope=activation.slope)[0]


@Operation.forward
def _activate(backend: Backend, window: Window, x: Array, *, activation: Activation) -> list[Array]:
    """The result, and the bits."""
    return backend.flags(window).apply_and_flag(activation, _HAS_SLOPE_ONE[activation.kind], x)


@LinearOperation.backward
def _times_slope(
    backend: Backend, window: Window, grad: Array, bits: Array, *, slope: float | None
) -> list[Array]:
    # A select, as in JAX: a product with 0 would let an infinite gradient through as NaN.
    elsewhere = np.zeros((), grad.dtype) if slope is None else slope * grad
    return [jnp.where(backend.flags(window).unpack(bits), grad, elsewhere)]


@_activate.define_tangents
def _activate_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, activation: Activation
) -> list[Array]:
    return _times_slope(window, tangents[0], results[1], slope=activation.slope)
