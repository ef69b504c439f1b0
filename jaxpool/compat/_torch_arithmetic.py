"""Where torch computes something that the core does not: integer means, and its Lp pool."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.exponent import SMALL_POWERS
from jaxpool._rules import bad_values
from jaxpool._rules.formulas import power
from jaxpool._rules.max import window_extremum
from jaxpool._rules.mean import window_count, window_sum
from jaxpool._rules.norm import Norm, window_norm
from jaxpool._rules.patches import window_patches
from jaxpool._windows.window import Window


class IntegerResult(NamedTuple):
    """Integers that may not have fitted their dtype. Those that did not are `spoiled`."""

    values: Array
    any_overflowed: Array

    @classmethod
    def of(cls, values: Array, overflowed: Array) -> "IntegerResult":
        values, any_overflowed = bad_values.spoiled(values, overflowed), overflowed.any()
        shown = bad_values.shown_to_checkify(values, any_overflowed.astype(np.int32), 1)
        return cls(shown, any_overflowed)


@functools.partial(jax.jit, static_argnames=("window", "with_padding", "divisor"))
def truncated_mean(window: Window, x: Array, with_padding: bool, divisor: int | None) -> Array:
    """For a `divisor` of at least the window's size, so that the result fits the dtype of `x`."""
    return _long_division(window, x, with_padding, divisor)[0].astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("window", "divisor"))
def truncated_quotient(window: Window, x: Array, divisor: int) -> IntegerResult:
    """Each window's sum over any `divisor`, as the default integer, or a wider one that `x` is."""
    quotient, estimate = _long_division(window, x, False, abs(divisor))
    if divisor < 0:
        quotient, estimate = -quotient, -estimate
    elif x.dtype.itemsize == quotient.dtype.itemsize:
        quotient = quotient.astype(x.dtype)
    # An integer that wrapped around is off by a multiple of `2 ** bits`.
    error = jnp.abs(quotient.astype(estimate.dtype) - estimate)
    return IntegerResult.of(quotient, error > 2.0 ** (8 * quotient.dtype.itemsize - 1))


def _long_division(
    window: Window, x: Array, with_padding: bool, divisor: int | None
) -> tuple[Array, Array]:
    """Each window's mean, rounded towards 0: as an integer that may wrap, and as a float.

    The integer is exact if it fits, though a window's sum may not: each digit of `x` is summed on
    its own, from the highest down.
    """
    wide = jnp.result_type(int)
    bits, largest = 8 * x.dtype.itemsize, max(window.size, divisor or 1)
    digit_bits = 8 * wide.itemsize - 2 - largest.bit_length()
    if digit_bits < 1:
        raise ValueError(
            f"kernel_size or divisor_override gives a divisor of {largest}, too large for an "
            f"average of {x.dtype}. Cast the input to a float, or turn on jax_enable_x64."
        )
    count = divisor or window_count(window, None, x.ndim, wide, with_padding=with_padding)
    quotient = rest = jnp.zeros((), wide)
    estimate = jnp.zeros((), float)
    for shift in reversed(range(0, bits, digit_bits)):
        digit = (x >> shift).astype(wide)
        # The highest digit keeps the sign.
        digit = digit & (2**digit_bits - 1) if shift + digit_bits < bits else digit
        part, rest = jnp.divmod((rest << digit_bits) + window_sum(window, digit), count)
        quotient = (quotient << digit_bits) + part
        estimate = estimate * 2.0**digit_bits + part.astype(estimate.dtype)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        # Where the quotient wrapped around, only the estimate knows its sign.
        is_negative = jnp.where(jnp.abs(estimate) < 2.0**30, quotient < 0, estimate < 0)
        quotient += (is_negative & (rest != 0)).astype(wide)
    return quotient, estimate


@functools.partial(jax.jit, static_argnames=("window", "largest"))
def extreme_magnitude(window: Window, x: Array, largest: bool) -> IntegerResult:
    """Of signed integers, whose lowest value has a magnitude that does not fit."""
    negated = window_extremum(
        window, jnp.where(x > 0, -x, x), None, "first", largest=not largest
    ).values
    return IntegerResult.of(-negated, negated == jnp.iinfo(x.dtype).min)


@functools.partial(jax.jit, static_argnames=("window", "p"))
def integer_norm(window: Window, x: Array, p: int) -> Array:
    """torch truncates the mean of the powers. Where a power overflows, that no longer shows."""
    mean = truncated_mean(window, x.astype(int) ** p, False, None)
    peak = window_extremum(window, jnp.abs(x.astype(float)), None, "first").values
    fits = peak < float(jnp.iinfo(mean.dtype).max) ** (1 / p) * (1 - 1e-6)
    truncated = (mean.astype(float) * window.size) ** (1 / p)
    return jnp.where(fits, truncated, signed_norm(window, x.astype(float), float(p)))


@functools.partial(jax.jit, static_argnames=("window", "p"))
def signed_norm(window: Window, x: Array, p: float) -> Array:
    """`(mean(x**p) * window.size) ** (1/p)`, with no absolute value, and without overflow."""
    if math.isinf(p):
        magnitude = x if x.dtype == bool else x * jnp.sign(x)
        return window_extremum(window, magnitude, None, "first", largest=p > 0).values

    if not (p > 0 and p % 2 == 0):
        return _norm_of_taps(window, x, p)
    norm = Norm(power(int(p) if p in SMALL_POWERS else None), per=window.size)
    y = window_norm(window, norm, x, jnp.full((1,) * x.ndim, p, dtypes.sum_dtype(x.dtype)), None)
    return y.astype(dtypes.mean_dtype(x.dtype))


@functools.partial(jax.jit, static_argnames="window")
def signed_norm_by_array(window: Window, x: Array, p: Array) -> Array:
    """As `signed_norm`, with a gradient in `p`, which broadcasts with the output.

    An entry of `p` that is 0 or not finite gives NaN, and so does a negative integer power of
    integers.
    """
    p = p.reshape((1,) * (x.ndim - p.ndim) + p.shape)
    are_integers = all(jnp.issubdtype(array.dtype, jnp.integer) for array in (x, p))
    p = dtypes.rounded(p).astype(dtypes.sum_dtype(x.dtype))
    is_bad = (p <= 0) if are_integers else (p == 0) | ~jnp.isfinite(p)
    y = _norm_of_taps(window, x, bad_values.usable_exponent(p, is_bad))
    return y * bad_values.nan_factor(is_bad, y.dtype)


def _norm_of_taps(window: Window, x: Array, p: float | Array) -> Array:
    values, valid = window_patches(window, dtypes.widened_as_stored(x), None)
    # The scale brings the largest power near 1.
    sizes = lax.stop_gradient(jnp.abs(values))
    least = jnp.where(valid, sizes, jnp.finfo(sizes.dtype).max).min(-1)
    scale = jnp.where(p > 0, sizes.max(-1), least)
    is_usable = (scale > 0) & jnp.isfinite(scale)
    # A power of two adds no rounding, so sums that cancel in torch cancel here.
    scale = jnp.where(jnp.abs(p) <= 32, dtypes.power_of_two_below(scale), scale)
    scale = jnp.where(is_usable, jnp.minimum(scale, 1 / jnp.finfo(scale.dtype).tiny), 1.0)

    per_tap = (int(p) if p.is_integer() else p) if isinstance(p, float) else p[..., None]
    total = (jnp.where(valid, values / scale[..., None], 1.0) ** per_tap).sum(-1, where=valid)
    # torch gives a zero sum no gradient.
    total = jnp.where(total == 0, lax.stop_gradient(total), total)
    part = window_count(window, None, x.ndim, values.dtype) / window.size
    return (scale * (total / part) ** (1 / p)).astype(dtypes.mean_dtype(x.dtype))
