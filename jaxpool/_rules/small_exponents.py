"""GeM and log-sum-exp at an exponent near 0, where they near the geometric and the usual mean.

`norm.py` adds up weights that are then all close to 1, and divides the logarithm of their mean by
the exponent, which magnifies its rounding. Here each weight is less 1, so its digits are kept.
"""

import jax.numpy as jnp
from jax import Array

from jaxpool._rules.formulas import Power
from jaxpool._rules.max import window_any, zero_if_empty
from jaxpool._rules.mean import masked, window_mean
from jaxpool._rules.norm import Norm
from jaxpool._windows.window import Window


def refined_norm(
    window: Window, norm: Norm, x: Array, p: Array, mask: Array | None, rough: Array
) -> Array:
    """`rough`, which is what `window_norm` gives, with accurate values where it lacks them.

    It is kept for a window that holds an element whose weight is far from 1. Beside that element,
    its error is only rounding.
    """
    logs, is_geometric = masked(norm.floored(x), mask), isinstance(norm.kernel, Power)
    has_log = logs > 0 if is_geometric else True
    if is_geometric:
        logs = jnp.log(jnp.where(has_log, logs, 1.0))
    is_near = has_log & (jnp.abs(p * logs) <= 1)
    # `expm1` and `log1p`, by way of tanh: jax2onnx 0.17 converts those two inaccurately.
    half = jnp.tanh(p * masked(logs, is_near) * 0.5)
    excess = window_mean(window, 2.0 * half / (1.0 - half), mask)
    y = 2.0 * jnp.arctanh(excess / (2.0 + excess)) / p
    y = zero_if_empty(window, jnp.exp(y) if is_geometric else y, mask)
    return jnp.where(window_any(window, masked(~is_near, mask)), rough, y)
