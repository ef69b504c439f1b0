"""ReLU and its kin, which keep a bit per element for the backward pass, and not their input.

The bit says whether the slope there is 1. Elsewhere it is 0, or that of a `leaky_relu`.
"""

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
# Others may patch `jax.nn` later.
_FUNCTIONS = {kind: getattr(jax.nn, kind) for kind in KINDS}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def keeping_bits(kind: str, x: Array, *slope: Any) -> Array:
    """`jax.nn`'s function of that name, which this is unless it is differentiated.

    The slope of a `leaky_relu` is a constant, but an operand, so that a new one compiles nothing.
    """
    return _FUNCTIONS[kind](x, *slope)


@keeping_bits.defjvp
def _keeping_bits_jvp(kind: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    window, (x, *slope) = byte_windows(jax.typeof(primals[0])), primals
    y, bits = _activate(window, x, *slope, kind=kind)
    return y, _times_slope(window, tangents[0], bits, *slope)[0]


@Operation.forward
def _activate(backend: Backend, window: Window, x: Array, *slope: Array, kind: str) -> list[Array]:
    """The result, and the bits."""

    def activation(x: Array) -> Array:
        return _FUNCTIONS[kind](x, *slope)

    return backend.flags(window).apply_and_flag(activation, _HAS_SLOPE_ONE[kind], x)


@LinearOperation.backward
def _times_slope(
    backend: Backend, window: Window, grad: Array, bits: Array, *slope: Array
) -> list[Array]:
    # A select, as in JAX: a product with 0 would let an infinite gradient through as NaN.
    elsewhere = slope[0] * grad if slope else np.zeros((), grad.dtype)
    return [jnp.where(backend.flags(window).unpack(bits), grad, elsewhere)]


@_activate.define_tangents
def _activate_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, kind: str
) -> list[Array]:
    return _times_slope(window, tangents[0], results[1], *operands[1:])
