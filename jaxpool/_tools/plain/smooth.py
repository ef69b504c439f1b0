"""The smooth pools and the moments with no bit cast.

Each is a formula whose own derivatives are right at every order, for `jet`. JAX's other derivatives
take the usual rule, in ordinary operations, which also keeps them in range.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import usual
from jaxpool._backends.ordinary import through_a_select
from jaxpool._primitive.tangent_rule import with_tangent_rule
from jaxpool._rules import moments, norm
from jaxpool._rules import sliding_moments as sliding
from jaxpool._rules.formulas import Power, SmallPower
from jaxpool._rules.groups import to_members
from jaxpool._rules.mean import masked, window_sum
from jaxpool._rules.moment_sums import Average, Deviation, Moments, corrected
from jaxpool._rules.norm import Fixed, Norm
from jaxpool._rules.run_slopes import sum_of_powers
from jaxpool._rules.runs import Elements, SlidingMoments
from jaxpool._windows.window import Window


def power_of_two_below(x: Array) -> Array:
    """As `dtypes.power_of_two_below`, by a binary search for the exponent."""
    x, info = lax.stop_gradient(x), jnp.finfo(x.dtype)
    x, power = jnp.minimum(x, 1 / info.tiny), jnp.asarray(info.tiny)
    for step in (-info.minexp, *(2**bit for bit in reversed(range(info.nexp - 1)))):
        factor = np.array(2.0**step, x.dtype)
        power = power * jnp.where(x * (1 / factor) >= power, factor, np.ones_like(factor))
    return power


def _scale_in_range(x: Array) -> Array:
    """A scale near `x` that has a normal reciprocal. A product by it rounds."""
    tiny = jnp.finfo(x.dtype).tiny
    return jnp.clip(lax.stop_gradient(x), tiny, 1 / tiny)


def log_of_ratio(magnitude: Array, scale: Array) -> Array:
    unit = _scale_in_range(scale)
    ratios = (x * (1 / unit) for x in (magnitude, scale))
    # The ratio may underflow, which matters to a small exponent.
    top, bottom = (
        lax.log(jnp.where(ratio > 0, ratio, jnp.where(x == 0, 1.0, x)))
        - jnp.where(ratio > 0, 0.0, lax.log(unit))
        for x, ratio in zip((magnitude, scale), ratios, strict=True)
    )
    return top - bottom


def norm_rule(formula: Norm, operands: tuple[Array, ...], fixed: Fixed) -> tuple[Array, Any]:
    def rule(moves: Any, primals: Any, y: Array) -> Array:
        return norm.norm_tangent(formula, primals[:2], primals[2], moves[:2])

    x, p = operands[0], through_a_select(operands[1])
    return with_tangent_rule(_norm(formula, x, p, fixed), rule, x, p, fixed), None


def _norm(formula: Norm, x: Array, p: Array, fixed: Fixed) -> Array:
    """The usual value, with its derivatives mended where an element is 0."""
    window, mask = fixed
    kernel, elements = formula.kernel, formula.elements(x, mask)
    divisor = formula.divisor(window, mask, elements)
    if kernel == SmallPower(1):
        # Unlike abs, this has no gradient at 0.
        total = window_sum(window, elements * jnp.sign(elements)) / divisor
        y, _ = norm.norm_value(formula, (x, p), fixed)
        return _moving_with(lax.stop_gradient(y), total)

    may_be_square = kernel in (Power(), SmallPower(2))
    # A window of zeros has the smallest scale, by which a second derivative would overflow.
    x = masked(x, x != 0) if may_be_square else x
    y, _ = norm.norm_value(formula, (x, p), fixed)
    if may_be_square:
        # At p = 2, an element that is 0 still has a second derivative.
        zeros = window_sum(window, jnp.square(masked(elements, (elements == 0) & (p == 2))))
        is_regular = jnp.isfinite(y) & (y != 0)
        size = jnp.where(is_regular, y, 1.0)
        unit = _scale_in_range(size)
        square = jnp.square(size * (1 / unit)) + zeros / divisor * (1 / unit) * (1 / unit)
        y = jnp.where(is_regular, _moving_with(lax.stop_gradient(y), unit * jnp.sqrt(square)), y)
    return y


def window_moments(
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    deviation: Deviation | None,
) -> Moments:
    def rule(moves: Any, operands: Any, found: Moments) -> Moments:
        moved = moments.moments_tangent(operands[3], moves[:3], operands[:3], found, deviation)
        return jax.tree.map(jnp.zeros_like, found)._replace(**moved)

    operands = through_a_select(x), weights, shrunken
    return with_tangent_rule(_moments(window, deviation, *operands), rule, *operands, window)


def _moments(
    window: Window,
    deviation: Deviation | None,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
) -> Moments:
    """The usual values, with the derivatives of formulas that are in the units of the result."""
    found = usual(moments.window_moments)(
        window, *lax.stop_gradient((x, weights)), shrunken, deviation
    )
    back = functools.partial(to_members, window)
    if weights is not None and found.weight_scale is not None:
        weights = through_a_select(weights * back(found.weight_scale))
    average = Average(window, weights)
    mean, std = found.mean, found.std
    # Scaled by 1/4, so that the distances cannot overflow.
    quarter = x * 0.25 - back(masked(mean, jnp.isfinite(mean)) * 0.25)
    offset = through_a_select(average.of(quarter))
    found = found._replace(mean=_moving_with(mean, 4 * offset), total=average.total)
    if deviation is None or std is None:
        return found
    # A root has no derivative at 0.
    unit = jnp.where(std == 0, 1.0, std)
    score = (quarter - back(offset)) * back(4 / unit)
    # The score of an element without weight can be any size.
    largest = jnp.sqrt(jnp.finfo(x.dtype).max) / 2
    score = jnp.where(jnp.abs(score) > largest, largest, score)
    square = average.corrected(average.of(score * score), deviation.correction)
    square += jnp.square(deviation.eps**0.5 / unit)
    return found._replace(std=_moving_with(std, jnp.sqrt(jnp.where(std == 0, 1.0, square)) * unit))


def sliding_moments(
    window: Window, elements: Elements, deviation: Deviation | None
) -> SlidingMoments:
    def rule(moves: Any, operands: Any, found: SlidingMoments) -> SlidingMoments:
        moved = sliding.sliding_tangent(window, moves[0], operands[0], found, deviation)
        return jax.tree.map(jnp.zeros_like, found)._replace(**moved)

    return with_tangent_rule(_sliding_moments(window, elements, deviation), rule, elements)


def _sliding_moments(
    window: Window, elements: Elements, deviation: Deviation | None
) -> SlidingMoments:
    """The usual values, with the derivatives of sums of powers about the constant means."""
    found = usual(sliding.sliding_moments)(window, lax.stop_gradient(elements), deviation)
    weights = jnp.ones_like(elements.x)
    weights = weights if elements.weights is None else weights * elements.weights
    unscaled, scaled = sliding.frames_of(found)
    summed = functools.partial(sum_of_powers, window, weights, elements, weighted=False)
    total = summed(scaled, 0)
    total = jnp.where(total == 0, 1.0, total)
    offset = masked(summed(unscaled, 1) / total, jnp.isfinite(found.mean))
    found = found._replace(mean=_moving_with(found.mean, offset))
    if deviation is None or found.std is None or scaled.scale is None:
        return found
    variance = summed(scaled, 2) / total - jnp.square(summed(scaled, 1) / total)
    square = corrected(variance, total, deviation.correction)
    square += jnp.square(deviation.eps**0.5 / scaled.scale)
    # A root has no derivative at 0.
    std = jnp.sqrt(jnp.where(found.std == 0, 1.0, square)) * scaled.scale
    return found._replace(std=_moving_with(found.std, std))


def _moving_with(value: Array, formula: Array) -> Array:
    """The constant `value`, with the derivatives of `formula`."""
    is_finite = jnp.isfinite(formula)
    zero = formula - masked(lax.stop_gradient(formula), is_finite)
    return value + masked(zero, is_finite | ~jnp.isfinite(value))
