"""The sums behind a weighted mean and a standard deviation, kept in the dtype's range.

Weights and elements are scaled by powers of two, which is exact, so that their products and squares
stay in range. Finding those scales takes a pass each, so where a branch is cheap, the compiled
program first tries without.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpool._arguments.dtypes import exact_reciprocal, power_of_two_below
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend, extreme
from jaxpool._rules.formulas import finite
from jaxpool._rules.mean import masked, window_mean, window_sum
from jaxpool._windows.plan import plan_for
from jaxpool._windows.window import Window

# The largest element that counts is scaled to this. Its square has room for any number of terms,
# and does not vanish under the smallest weight.
_SCALED_PEAK = 2.0**40
# Times this, a weight that counts does not make the smallest element vanish.
_WEIGHT_BOOST = 2.0**24
# A variance is a mean square less a squared mean. The subtraction costs no digit if the first is
# at least this many times the second.
_SAFE_RATIO = 64
# A mean of equal terms is right to this many times the dtype's epsilon.
_ROUNDINGS_IN_A_MEAN = 16


class Moments(NamedTuple):
    """Per window. What does not apply is `None`."""

    mean: Array
    std: Array | None = None
    # The sum of the weights, once they are multiplied by `weight_scale`.
    total: Array | None = None
    # The rest have no derivative. The first is what `mean` lost when it was rounded, times
    # `scale_of_results`, which keeps it from underflowing.
    rounding: Array | None = None
    weight_scale: Array | None = None

    @classmethod
    def from_list(cls, arrays: list[Array], eps: float | None, weights: Array | None) -> "Moments":
        has_std, has_weights = (True if each is not None else None for each in (eps, weights))
        layout: Any = True, has_std, has_weights, has_std, has_weights
        return jax.tree.unflatten(jax.tree.structure(cls(*layout)), arrays)


def _peak(backend: Backend, window: Window, x: Array) -> Array:
    """It may pass over a NaN, which shows in the sums."""
    plan, monoid = plan_for(window), extreme(x.dtype, largest=True)._replace(keeps_nan=False)
    return backend.reduce(plan, x, monoid)[plan.output]


def total_weight(window: Window, weights: Array) -> Array:
    return window_sum(window, window.at_full_length(weights))


class Average:
    """Means under one set of weights, or none; 0 where nothing counts."""

    def __init__(self, window: Window, weights: Array | None, total: Array | None = None) -> None:
        self._window, self._weights = window, weights
        self.total = (
            total_weight(window, weights) if total is None and weights is not None else total
        )

    def weighted(self, x: Array) -> Array:
        return x if self._weights is None else self._weights * x

    def or_zero(self, y: Array) -> Array:
        return y if self.total is None else masked(y, self.total != 0)

    def of_weighted(self, terms: Array) -> Array:
        if self.total is None:
            return window_mean(self._window, terms, None)
        total = window_mean(self._window, terms, None, divisor=1)
        return self.or_zero(total / jnp.where(self.total == 0, 1.0, self.total))

    def of(self, x: Array) -> Array:
        return self.of_weighted(self.weighted(x))


def find_moments(backend: Backend, window: Window, *operands: Any, eps: float | None) -> Moments:
    """The operands are those of `moments.window_moments`."""
    scaled = functools.partial(_with_scales, backend, window, *operands, eps=eps)
    if not backend.branches_on_data:
        return scaled()
    found, is_right = _without_last_axis(backend, window, operands, eps)

    def mended() -> Moments:
        # Each window keeps its own way, so that not even a last digit depends on the others.
        return jax.tree.map(jnp.where, is_right, found, scaled())

    return lax.cond(is_right.mean.all(), lambda: found, mended)


def _without_last_axis(
    backend: Backend, window: Window, operands: Any, eps: float | None
) -> tuple[Moments, Moments]:
    """As `_without_scales`. A CPU's sums run along the last axis, even if it has one channel."""
    x = operands[0]
    if x.shape[-1] != 1 or any(slide.axis == x.ndim - 1 for slide in window.slides):
        return _without_scales(backend, window, *operands, eps=eps)
    found = _without_scales(backend, window, *jax.tree.map(lambda a: a[..., 0], operands), eps=eps)
    return jax.tree.map(lambda a: a[..., None], found)


def _without_scales(
    backend: Backend,
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    *,
    eps: float | None,
) -> tuple[Moments, Moments]:
    """The moments, and for each where it is right: where nothing left the dtype's range."""
    average, info = Average(window, weights), jnp.finfo(x.dtype)
    boosted = average
    if weights is not None and average.total is not None and shrunken is not None:
        # For speed, this is kept out of the sums: JAX 0.10.2 is slow at a product of three.
        larger = backend.after_sum(weights * _WEIGHT_BOOST)
        boosted = Average(window, larger, average.total * _WEIGHT_BOOST)
    if eps is None:
        found = Moments(boosted.of(x))
        is_right = jnp.isfinite(found.mean)
    else:
        found, is_right = _about_a_rough_mean(backend, boosted, x, eps)
        assert found.std is not None
        least = math.sqrt(float(info.tiny) / float(info.eps) * window.size)
        is_right &= jnp.isfinite(found.mean + found.std) & (found.std > least)
        is_right &= (found.mean == 0) | (jnp.abs(found.mean) > least)
    if (total := average.total) is None:
        return found, jax.tree.map(lambda _: is_right, found)
    weights_fit = (total == 0) | ((total >= 0.5) & (total < info.max / _WEIGHT_BOOST))
    weights_fit &= True if shrunken is None else ~jnp.isnan(shrunken)
    is_right = weights_fit & (is_right | (total == 0))
    flags = jax.tree.map(lambda _: is_right, found)
    scale = _scale_into(total, 0.5, window.size)
    return (
        found._replace(total=total * scale, weight_scale=scale),
        flags._replace(total=weights_fit, weight_scale=weights_fit),
    )


def _about_a_rough_mean(
    backend: Backend, average: Average, x: Array, eps: float
) -> tuple[Moments, Array]:
    """As `_in_units`, with one reading of `x` less; and where that costs no digit."""
    rough = _settled(backend, average.of(x))
    rest, squares = average.of(x - rough), average.of(jnp.square(x - rough))
    mean, rounding = _in_two_parts(backend, rough, rest)
    variance = jnp.maximum(squares - rest * rest, 0)
    std = _exact_if_constant(average, jnp.sqrt(variance + eps), variance, eps)
    is_accurate = _SAFE_RATIO * rest * rest <= squares + eps
    return Moments(mean, std, rounding=rounding * scale_of_results(mean, std)), is_accurate


def _settled(backend: Backend, centre: Array) -> Array:
    """`centre`, rounded once for all that measure distances from it.

    For correctness: a compiler may fuse the product that makes a mean into a subtraction that
    follows, which then sees more digits than the next one does. A select keeps the two apart where
    there are no barriers.
    """
    return backend.isolate(lambda centre: jnp.where(centre == 0, 0.0, centre), centre)


def _in_two_parts(backend: Backend, rough: Array, rest: Array) -> tuple[Array, Array]:
    """`rough + rest`, and what its rounding lost. For constant input, that is exactly 0."""
    mean = _settled(backend, rough + rest)
    rounding = rough - mean + rest
    noise = _ROUNDINGS_IN_A_MEAN * jnp.finfo(rest.dtype).eps * jnp.abs(rest)
    return mean, masked(rounding, jnp.abs(rounding) > noise)


def scale_of_results(mean: Array, std: Array) -> Array:
    """The power of two that brings the larger of the two near 1."""
    size = lax.stop_gradient(jnp.maximum(jnp.abs(mean), std))
    return exact_reciprocal(power_of_two_below(jnp.where(size == 0, 1.0, size)))


def _exact_if_constant(average: Average, std: Array, variance: Array, eps: float) -> Array:
    """`std`, but exactly the root of `eps` with no variance, and 0 where nothing counts."""
    return average.or_zero(jnp.where(variance == 0, math.sqrt(eps), std))


def _with_scales(
    backend: Backend,
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    *,
    eps: float | None,
) -> Moments:
    if eps is None:
        assert weights is not None and shrunken is not None
        return _mean_with_scales(window, x, weights, shrunken)
    scale = None
    if weights is not None and shrunken is not None:
        # Up as far as their sum stays below about 1, or down until the largest is about 1.
        peak = _peak(backend, window, weights)
        scale = _scale_into(peak, 1 / jnp.asarray(window.size * 1.0, x.dtype), 1.0)
        scale = jnp.where(jnp.isnan(shrunken), shrunken, scale)
        weights *= scale
    average = Average(window, weights)
    if weights is not None:
        # An element without weight must not set the scale. This is not a boolean: XLA turns a
        # product with one into a select, which would hide a NaN (JAX 0.10.2 and 0.12.1).
        x *= jnp.abs(jnp.sign(weights))
    peak = jnp.maximum(_peak(backend, window, jnp.abs(x)), math.sqrt(eps))
    unit, shrink = power_of_two_below(peak / _SCALED_PEAK), shrinking(window, x)
    # This needs no peak, so one reading of `x` can give both.
    rough = finite(average.of(x * shrink) * exact_reciprocal(shrink)) * exact_reciprocal(unit)
    found = _in_units(backend, average, x, _settled(backend, rough), unit, eps)
    if average.total is None:
        return found
    scale = jnp.ones_like(average.total) if scale is None else scale
    return found._replace(total=average.total, weight_scale=scale)


def _scale_into(size: Array, low: Any, high: Any) -> Array:
    """The power of two that brings `size` about between `low` and `high`; 1 for a size of 0."""
    size = jnp.where(size == 0, 1.0, size)
    wanted = power_of_two_below(jnp.clip(size, low, high))
    return wanted * exact_reciprocal(power_of_two_below(size))


def _in_units(
    backend: Backend, average: Average, x: Array, rough: Array, unit: Array, eps: float
) -> Moments:
    """The mean and the deviation, by way of `x / unit`, whose mean is near `rough`."""
    scale = exact_reciprocal(unit)
    # Distances are taken from the mean, because the difference of two large means would lose a
    # small variance. The mean's own rounding may be as large as the deviation, so it comes in two
    # parts: a rough value, and the mean distance from that.
    centre, rounding = _in_two_parts(backend, rough, average.of(x * scale - rough))
    variance = average.of(jnp.square(x * scale - centre - rounding))
    # Given a constant, JAX 0.10.2 squares the scale first, which may overflow; 0.12.1 does not.
    floor = not_folded(jnp.asarray(math.sqrt(eps), x.dtype)) * scale
    std = jnp.sqrt(variance + jnp.square(floor)) * unit
    # Beside huge elements, the scaled `eps` is lost.
    std = _exact_if_constant(average, std, variance, eps)
    mean = _settled(backend, centre * unit)
    # A mean below the smallest float is lost whole.
    rounding += centre - mean * scale
    return Moments(mean, std, rounding=rounding * (unit * scale_of_results(mean, std)))


def shrinking(window: Window, x: Array) -> Array:
    """A power of two. Times this, no window's sum overflows, even under weights of up to 4."""
    return power_of_two_below(0.25 / jnp.asarray(window.size * 1.0, x.dtype))


def _mean_with_scales(window: Window, x: Array, weights: Array, shrunken: Array) -> Moments:
    """By two sums in one reading of `x`: the first cannot vanish, the second cannot overflow."""
    total, shrink = total_weight(window, weights), shrinking(window, x)
    scale = jnp.where(jnp.isnan(shrunken), shrunken, _scale_into(finite(total), 0.5, 1.0))
    total = jnp.where(jnp.isinf(total), shrunken * (scale / shrink), total * scale)
    average = Average(window, weights * scale, total)
    first, second = average.of(x * _WEIGHT_BOOST) / _WEIGHT_BOOST, average.of(x * shrink) / shrink
    return Moments(jnp.where(jnp.isfinite(first), first, second), total=total, weight_scale=scale)
