"""GeM and log-sum-exp at an exponent near 0, where they near the geometric and the usual mean.

`norm.py` adds up weights that are then all close to 1, and divides the logarithm of their mean by
the exponent, which magnifies its rounding. Here each weight is less 1, so its digits are kept.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpool._primitive.placement import placed_alike
from jaxpool._primitive.tangent_rule import with_tangent_rule
from jaxpool._rules.formulas import Kernel, Power, PowerAtAnyScale
from jaxpool._rules.max import window_any, zero_if_empty
from jaxpool._rules.mean import masked, window_count, window_mean
from jaxpool._rules.norm import Norm, sum_of_slopes
from jaxpool._windows.window import Window


def refined_norm(
    window: Window, norm: Norm, x: Array, p: Array, mask: Array | None, rough: Array
) -> Array:
    """`rough`, which is what `window_norm` gives, with accurate values where it lacks them.

    It is kept for a window that holds an element whose weight is far from 1. Beside that element,
    its error is only rounding.
    """
    x, is_geometric = masked(norm.floored(x), mask), isinstance(norm.kernel, Power)
    has_log = x > 0 if is_geometric else True
    # In place of an element that is left to `rough`, one whose weight is 1.
    neutral = float(is_geometric)
    logs = _logs(norm.kernel, jnp.where(has_log, lax.stop_gradient(x), neutral))
    is_near = has_log & (jnp.abs(p * logs) <= 1)
    operands = jnp.where(is_near, x, neutral), p, mask
    rule = functools.partial(_tangent, norm.kernel)
    y = with_tangent_rule(_value(window, norm.kernel, *operands), rule, *operands, window)
    return jnp.where(window_any(window, masked(~is_near, mask)), rough, y)


def _logs(kernel: Kernel, x: Array) -> Array:
    """What `p` multiplies in the exponent of a weight."""
    return jnp.log(x) if isinstance(kernel, Power) else x


def _value(window: Window, kernel: Kernel, x: Array, p: Array, mask: Array | None) -> Array:
    # `expm1` and `log1p`, by way of tanh: jax2onnx 0.17 converts those two inaccurately.
    half = jnp.tanh(p * _logs(kernel, x) * 0.5)
    excess = window_mean(window, 2.0 * half / (1.0 - half), mask)
    y = 2.0 * jnp.arctanh(excess / (2.0 + excess)) / p
    return zero_if_empty(window, jnp.exp(y) if isinstance(kernel, Power) else y, mask)


def _tangent(kernel: Kernel, moves: Any, operands: Any, y: Array) -> Array:
    """An element's slope is the kernel's, with `y` for a scale, over the count."""
    x, p, mask, window = operands
    x, p = placed_alike(x if mask is None else jnp.where(mask, x, kernel.absent), p)
    kernel, held = PowerAtAnyScale() if isinstance(kernel, Power) else kernel, lax.stop_gradient(y)
    total = sum_of_slopes(window.global_if_possible(), kernel, moves[0], x, p, held)
    # This is 1, but a scale is a constant, and higher derivatives must see `y` move.
    at_y = kernel.slope(y, kernel.scale(held), p)
    return total / jnp.where(at_y == 0, 1.0, at_y) / window_count(window, mask, y.ndim, y.dtype)
