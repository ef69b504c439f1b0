"""Where torch computes something that the core does not: integer means, and its Lp pool."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._rules.kernels import power
from jaxpool._rules.max import window_extremum
from jaxpool._rules.mean import window_count, window_sum
from jaxpool._rules.norm import Norm, window_norm
from jaxpool._rules.patches import window_patches
from jaxpool._windows import dtypes
from jaxpool._windows.exponent import SMALL_POWERS
from jaxpool._windows.window import Window


@functools.partial(jax.jit, static_argnames=("window", "with_padding", "divisor"))
def truncated_mean(window: Window, x: Array, with_padding: bool, divisor: int | None) -> Array:
    wide = jnp.result_type(int if jnp.issubdtype(x.dtype, jnp.signedinteger) else "uint")
    total = window_sum(window, x.astype(wide))
    count = divisor or window_count(window, None, x.ndim, wide, with_padding=with_padding)
    return lax.div(total, jnp.asarray(count, wide) + jnp.zeros_like(total)).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("window", "p"))
def integer_norm(window: Window, x: Array, p: int) -> Array:
    mean = truncated_mean(window, x.astype(int) ** p, False, None)
    return (mean.astype(float) * window.size) ** (1 / p)


@functools.partial(jax.jit, static_argnames=("window", "p"))
def signed_norm(window: Window, x: Array, p: float) -> Array:
    """`(mean(x**p) * window.size) ** (1/p)`, with no absolute value, and without overflow."""
    if math.isinf(p):
        magnitude = x if x.dtype == bool else x * jnp.sign(x)
        return window_extremum(window, magnitude, None, "first", largest=p > 0).values

    values = dtypes.widened(x)
    if p > 0 and p % 2 == 0:
        norm = Norm(power(int(p) if p in SMALL_POWERS else None), per=window.size)
        y = window_norm(window, norm, x, jnp.full((1,) * x.ndim, p, values.dtype), None)
    else:
        part = window_count(window, None, x.ndim, values.dtype) / window.size
        y = _norm_of_taps(*window_patches(window, values, None), p, part)
    return y.astype(dtypes.mean_dtype(x.dtype))


def _norm_of_taps(values: Array, valid: Array, p: float, part: Array) -> Array:
    # The scale brings the largest power near 1.
    sizes = lax.stop_gradient(jnp.abs(values))
    scale = sizes.max(-1) if p > 0 else sizes.min(-1, where=valid, initial=np.inf)
    if abs(p) <= 32:
        # A power of two adds no rounding, so sums that cancel in torch cancel here.
        scale = jnp.ldexp(jnp.ones_like(scale), jnp.frexp(scale)[1] - 1)
    is_usable = (scale > 0) & jnp.isfinite(scale)
    scale = jnp.where(is_usable, jnp.minimum(scale, 1 / jnp.finfo(scale.dtype).tiny), 1)

    powers = jnp.where(valid, values / scale[..., None], 1) ** (int(p) if p.is_integer() else p)
    total = powers.sum(-1, where=valid)
    # torch gives a zero sum no gradient.
    total = jnp.where(total == 0, lax.stop_gradient(total), total)
    return scale * (total / part) ** (1 / p)
