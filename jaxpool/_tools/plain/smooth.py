"""The smooth pools and the moments with no bit cast, and with no custom rule."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import usual
from jaxpool._backends.ordinary import through_a_select
from jaxpool._rules import moments, norm
from jaxpool._rules.formulas import Power, SmallPower
from jaxpool._rules.mean import masked, window_sum
from jaxpool._windows.window import Window


def scale_in_range(x: Array) -> Array:
    """In place of a power of two: a scale that has a normal reciprocal. A product by it rounds."""
    tiny = jnp.finfo(x.dtype).tiny
    return jnp.clip(lax.stop_gradient(x), tiny, 1 / tiny)


def log_of_ratio(magnitude: Array, scale: Array) -> Array:
    unit = scale_in_range(scale)
    ratios = (x * (1 / unit) for x in (magnitude, scale))
    # The ratio may underflow, which matters to a small exponent.
    top, bottom = (
        lax.log(jnp.where(ratio > 0, ratio, jnp.where(x == 0, 1.0, x)))
        - jnp.where(ratio > 0, 0.0, lax.log(unit))
        for x, ratio in zip((magnitude, scale), ratios, strict=True)
    )
    return top - bottom


def norm_rule(static: Any, operands: tuple[Array, ...], mask: Array | None) -> tuple[Array, Any]:
    """JAX's own derivatives of the value, mended where an element is 0 or infinite."""
    (window, formula), (x, p) = static, operands
    kernel, elements = formula.kernel, formula.elements(x, mask)
    divisor = formula.divisor(window, mask, elements)
    if kernel == SmallPower(1):
        # Unlike abs, this has no gradient at 0.
        total = window_sum(window, elements * jnp.sign(elements)) / divisor
        y, _ = norm.norm_value(static, operands, mask)
        return _moving_with(lax.stop_gradient(y), total), None

    may_be_square = kernel in (Power(), SmallPower(2))
    # A window of zeros has the smallest scale, by which a second derivative would overflow.
    x = masked(x, x != 0) if may_be_square else x
    y, _ = norm.norm_value(static, (x, through_a_select(p)), mask)
    if may_be_square:
        # At p = 2, an element that is 0 still has a second derivative.
        zeros = window_sum(window, jnp.square(masked(elements, (elements == 0) & (p == 2))))
        is_regular = jnp.isfinite(y) & (y != 0)
        size = jnp.where(is_regular, y, 1.0)
        unit = scale_in_range(size)
        square = jnp.square(size * (1 / unit)) + zeros / divisor * (1 / unit) * (1 / unit)
        y = jnp.where(is_regular, _moving_with(lax.stop_gradient(y), unit * jnp.sqrt(square)), y)

    # The infinite elements of a window share its gradient, as if they were equal and finite.
    is_infinite = kernel.magnitude(elements) == np.inf
    number = jnp.maximum(window_sum(window, is_infinite.astype(y.dtype)), 1)
    slope = jnp.where(jnp.isnan(y), y, kernel.share(number / divisor, p) / divisor)
    infinities = window_sum(window, masked(kernel.magnitude(elements), is_infinite))
    return y + infinities * lax.stop_gradient(slope), None


def window_moments(
    window: Window, x: Array, weights: Array | None, factor: Array | None, eps: float | None
) -> moments.Moments:
    """The usual values, with the derivatives of formulas that are in the units of the result.

    JAX's own would take a gradient through the scales, and out of range.
    """
    found = usual(moments.window_moments)(window, *lax.stop_gradient((x, weights)), factor, eps)
    x = through_a_select(x)
    if weights is not None and found.weight_scale is not None:
        weights = through_a_select(weights * found.weight_scale)
    average = moments.Average(window, weights)
    mean, std = found.mean, found.std
    centre = masked(mean, jnp.isfinite(mean))
    # Scaled by 1/4, so that the distances cannot overflow.
    quarter = x * 0.25 - centre * 0.25
    offset = through_a_select(average.of(quarter))
    if eps is None or std is None:
        return moments.Moments(_moving_with(mean, 4 * offset))
    # A root has no derivative at 0.
    unit = jnp.where(std == 0, 1.0, std)
    score = (quarter - offset) * (4 / unit)
    # The score of an element without weight can be any size.
    largest = jnp.sqrt(jnp.finfo(x.dtype).max) / 2
    score = jnp.where(jnp.abs(score) > largest, largest, score)
    square = average.of(score * score) + jnp.square(eps**0.5 / unit)
    ratio = jnp.sqrt(jnp.where(std == 0, 1.0, square))
    return moments.Moments(_moving_with(mean, 4 * offset), _moving_with(std, ratio * unit))


def _moving_with(value: Array, formula: Array) -> Array:
    """The constant `value`, with the derivatives of `formula`."""
    is_finite = jnp.isfinite(formula)
    zero = formula - masked(lax.stop_gradient(formula), is_finite)
    return value + masked(zero, is_finite | ~jnp.isfinite(value))
