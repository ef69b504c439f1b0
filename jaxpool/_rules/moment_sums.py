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
from jaxpool._backends.interface import Backend
from jaxpool._rules.formulas import finite
from jaxpool._rules.groups import group_sum, peak_of, to_members
from jaxpool._rules.mean import masked, segment_sizes, window_count, window_mean
from jaxpool._windows.window import Window

# The largest element that counts is scaled to this. Its square has room for any number of terms,
# and does not vanish under the smallest weight.
SCALED_PEAK = 2.0**40
# Times this, the smallest element does not vanish under a weight that counts, or in a mean.
_BOOST = 2.0**24
# A variance is a mean square less a squared mean. The subtraction costs no digit if the first is
# at least this many times the second.
_SAFE_RATIO = 64
# A mean of equal terms is right to this many times the dtype's epsilon.
_ROUNDINGS_IN_A_MEAN = 16
# That of a long segment, which is added term by term, is right to this many.
_ROUNDINGS_IN_A_LONG_SUM = 4096


class Deviation(NamedTuple):
    """It is `sqrt(variance + eps)`, where a variance's divisor is the count less `correction`."""

    eps: float
    correction: float = 0.0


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
    def from_list(
        cls, arrays: list[Array], deviation: Deviation | None, weights: Array | None
    ) -> "Moments":
        has_std, has_weights = (None if each is None else True for each in (deviation, weights))
        layout: Any = True, has_std, has_weights, has_std, has_weights
        return jax.tree.unflatten(jax.tree.structure(cls(*layout)), arrays)


class Average:
    """Means under one set of weights, or none; 0 where nothing counts."""

    def __init__(self, window: Window, weights: Array | None, total: Array | None = None) -> None:
        self.window, self._weights = window, weights
        self.total = group_sum(window, weights) if total is None and weights is not None else total

    @property
    def holds_any(self) -> Array | None:
        """`None` if every group does."""
        if self.total is not None:
            return self.total != 0
        return segment_sizes(self.window, None) > 0 if self.window.is_segmented else None

    def weighted(self, x: Array) -> Array:
        return x if self._weights is None else self._weights * x

    def of_weighted(self, terms: Array) -> Array:
        if self.total is None:
            return window_mean(self.window, terms, None)
        total = window_mean(self.window, terms, None, divisor=1)
        return masked(total / jnp.where(self.total == 0, 1.0, self.total), self.holds_any)

    def of(self, x: Array) -> Array:
        return self.of_weighted(self.weighted(x))

    def corrected(self, variance: Array, correction: float) -> Array:
        """`variance`, over the count less `correction`. Any weights are those of a mask."""
        if not correction:
            return variance
        count = self.total
        if count is None:
            count = window_count(self.window, None, variance.ndim, variance.dtype)
        return corrected(variance, count, correction)


def corrected(variance: Array, count: Array, correction: float) -> Array:
    """A population's `variance`, over its `count` less `correction`; 0 if that leaves nothing."""
    if not correction:
        return variance
    is_enough = count > correction
    return variance * masked(count / jnp.where(is_enough, count - correction, 1.0), is_enough)


def find_moments(
    backend: Backend, window: Window, *operands: Any, deviation: Deviation | None
) -> Moments:
    """The operands are those of `moments.window_moments`."""
    scaled = functools.partial(_with_scales, backend, window, *operands, deviation=deviation)
    if not backend.branches_on_data:
        return scaled()
    found, is_right = _without_last_axis(backend, window, operands, deviation)

    def mended() -> Moments:
        # Each window keeps its own way, so that not even a last digit depends on the others.
        return jax.tree.map(jnp.where, is_right, found, scaled())

    return lax.cond(is_right.mean.all(), lambda: found, mended)


def _without_last_axis(
    backend: Backend, window: Window, operands: Any, deviation: Deviation | None
) -> tuple[Moments, Moments]:
    """As `_without_scales`. A CPU's sums run along the last axis, even if it has one channel."""
    x = operands[0]
    if x.shape[-1] != 1 or x.ndim - 1 in window.axes or window.is_segmented:
        return _without_scales(backend, window, *operands, deviation=deviation)
    found = _without_scales(
        backend, window, *jax.tree.map(lambda a: a[..., 0], operands), deviation=deviation
    )
    return jax.tree.map(lambda a: a[..., None], found)


def _without_scales(
    backend: Backend,
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    *,
    deviation: Deviation | None,
) -> tuple[Moments, Moments]:
    """The moments, and for each where it is right: where nothing left the dtype's range."""
    average, info = Average(window, weights), jnp.finfo(x.dtype)
    boosted = average
    if weights is not None and average.total is not None and shrunken is not None:
        # For speed, this is kept out of the sums: JAX 0.10.2 is slow at a product of three.
        larger = backend.after_sum(weights * _BOOST)
        boosted = Average(window, larger, average.total * _BOOST)
    if deviation is None:
        found = Moments(boosted.of(x))
        is_right = jnp.isfinite(found.mean)
    else:
        found, is_right = _about_a_rough_mean(backend, boosted, x, deviation)
        assert found.std is not None
        least = math.sqrt(float(info.tiny) / float(info.eps) * window.size)
        is_right &= jnp.isfinite(found.mean + found.std) & (found.std > least)
        is_right &= (found.mean == 0) | (jnp.abs(found.mean) > least)
    if (holds_any := average.holds_any) is not None:
        is_right |= ~holds_any
    if (total := average.total) is None:
        return found, jax.tree.map(lambda _: is_right, found)
    weights_fit = (total == 0) | ((total >= 0.5) & (total < info.max / _BOOST))
    weights_fit &= True if shrunken is None else ~jnp.isnan(shrunken)
    is_right &= weights_fit
    flags = jax.tree.map(lambda _: is_right, found)
    scale = _scale_into(total, 0.5, window.size)
    return (
        found._replace(total=total * scale, weight_scale=scale),
        flags._replace(total=weights_fit, weight_scale=weights_fit),
    )


def _about_a_rough_mean(
    backend: Backend, average: Average, x: Array, deviation: Deviation
) -> tuple[Moments, Array]:
    """As `_in_units`, with one reading of `x` less; and where that costs no digit."""
    (eps, correction), rough = deviation, _settled(backend, average.of(x))
    distance = (x - to_members(average.window, rough)) * _BOOST
    boosted_rest = average.of(distance)
    rest, squares = boosted_rest / _BOOST, average.of(jnp.square(distance)) / _BOOST**2
    mean, rounding = _in_two_parts(backend, rough, rest)
    variance = average.corrected(jnp.maximum(squares - rest * rest, 0), correction)
    std = _exact_if_constant(average, jnp.sqrt(variance + eps), variance, eps)
    is_accurate = average.corrected(_SAFE_RATIO * rest * rest - squares, correction) <= eps
    # A mean below the smallest float is lost, and with it the digits of distances that small.
    is_accurate &= (mean != 0) | (boosted_rest == 0)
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
    return masked(jnp.where(variance == 0, math.sqrt(eps), std), average.holds_any)


def _with_scales(
    backend: Backend,
    window: Window,
    x: Array,
    weights: Array | None,
    shrunken: Array | None,
    *,
    deviation: Deviation | None,
) -> Moments:
    if deviation is None:
        assert weights is not None and shrunken is not None
        return _mean_with_scales(window, x, weights, shrunken)
    scale = None
    if weights is not None and shrunken is not None:
        # Up as far as their sum stays below about 1, or down until the largest is about 1.
        peak = jnp.maximum(peak_of(window, weights), 0)
        scale = _scale_into(peak, 1 / jnp.asarray(window.size * 1.0, x.dtype), 1.0)
        scale = jnp.where(jnp.isnan(shrunken), shrunken, scale)
        weights *= to_members(window, scale)
    average = Average(window, weights)
    if weights is not None:
        # An element without weight must not set the scale. This is not a boolean: XLA turns a
        # product with one into a select, which would hide a NaN (JAX 0.10.2 and 0.12.1).
        x *= jnp.abs(jnp.sign(weights))
    peak = peak_of(window, jnp.abs(x))
    unit = power_of_two_below(jnp.maximum(peak, math.sqrt(deviation.eps)) / SCALED_PEAK)
    shrink = shrinking(window, x)
    # This needs no peak, so one reading of `x` can give both.
    rough = finite(average.of(x * shrink) * exact_reciprocal(shrink))
    if window.is_segmented:
        # However long a constant segment is, its distances from this are exactly 0.
        near = peak * (1 - _ROUNDINGS_IN_A_LONG_SUM * jnp.finfo(x.dtype).eps)
        rough = jnp.where(jnp.abs(rough) >= near, jnp.sign(rough) * peak, rough)
    rough *= exact_reciprocal(unit)
    found = _in_units(backend, average, x, _settled(backend, rough), unit, deviation)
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
    backend: Backend, average: Average, x: Array, rough: Array, unit: Array, deviation: Deviation
) -> Moments:
    """The mean and the deviation, by way of `x / unit`, whose mean is near `rough`."""
    (eps, correction), scale = deviation, exact_reciprocal(unit)
    back = functools.partial(to_members, average.window)
    # Distances are taken from the mean, because the difference of two large means would lose a
    # small variance. The mean's own rounding may be as large as the deviation, so it comes in two
    # parts: a rough value, and the mean distance from that.
    centre, rounding = _in_two_parts(backend, rough, average.of(x * back(scale) - back(rough)))
    variance = average.of(jnp.square(x * back(scale) - back(centre) - back(rounding)))
    variance = average.corrected(variance, correction)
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
    total, shrink = group_sum(window, weights), shrinking(window, x)
    scale = jnp.where(jnp.isnan(shrunken), shrunken, _scale_into(finite(total), 0.5, 1.0))
    total = jnp.where(jnp.isinf(total), shrunken * (scale / shrink), total * scale)
    average = Average(window, weights * to_members(window, scale), total)
    first, second = average.of(x * _BOOST) / _BOOST, average.of(x * shrink) / shrink
    return Moments(jnp.where(jnp.isfinite(first), first, second), total=total, weight_scale=scale)
