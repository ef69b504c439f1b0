"""Weighted means and standard deviations over whole axes.

Weights and elements are scaled by powers of two, which is exact, so that their products and squares
stay in range. Finding those scales takes a pass each, so where a branch is cheap, the compiled
program first tries without. The backward pass keeps the arguments, in their own dtypes, and the
results.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.dtypes import exact_reciprocal, power_of_two_below
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend, extreme
from jaxpool._primitive.operation import Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.formulas import finite
from jaxpool._rules.isolated_sums import isolated_sum, with_isolated_gradient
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
    # `_scale_of_results`, which keeps it from underflowing.
    rounding: Array | None = None
    weight_scale: Array | None = None

    @classmethod
    def from_list(cls, arrays: list[Array], eps: float | None, weights: Array | None) -> "Moments":
        has_std, has_weights = (True if each is not None else None for each in (eps, weights))
        layout: Any = True, has_std, has_weights, has_std, has_weights
        return jax.tree.unflatten(jax.tree.structure(cls(*layout)), arrays)


def weighted_mean(window: Window, x: Array, mask: Array | None, weights: Array) -> Array:
    return dtypes.by_parts(lambda x: _pooled(window, None, x, mask, weights)[0], x)


def mean_and_std(
    window: Window, x: Array, mask: Array | None, weights: Array | None, eps: float
) -> tuple[Array, Array]:
    mean, std = _pooled(window, eps, x, mask, weights)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= mean.dtype.itemsize:
        # As floats, large integers lose their last digits, which may be all that they differ by.
        _, std = _pooled(window, eps, _distances(x, lax.stop_gradient(mean)), mask, weights)
    return mean, std


def _distances(integers: Array, centre: Array) -> Array:
    """From an integer near `centre`, as floats. They are rounded only after the subtraction."""
    centre = jnp.where(jnp.isnan(centre), 0.0, centre)
    pivot, unsigned = centre.astype(integers.dtype), f"uint{8 * integers.dtype.itemsize}"
    # The difference may wrap around in a signed integer, but it fits an unsigned one.
    size = (jnp.maximum(integers, pivot) - jnp.minimum(integers, pivot)).astype(unsigned)
    return jnp.where(integers < pivot, -size.astype(centre.dtype), size.astype(centre.dtype))


def _pooled(
    window: Window, eps: float | None, x: Array, mask: Array | None, weights: Array | None
) -> list[Array]:
    def pooled(x: Array, mask: Array | None, weights: Array | None) -> list[Array]:
        wide = placed_alike(dtypes.widened_as_stored(x), *jax.tree.leaves((mask, weights)))[0]
        mask, factor = None if mask is None else not_folded(mask), None
        if weights is not None:
            weights = dtypes.rounded(weights).astype(wide.dtype)
            # A negative weight raises in an eager call even if it is masked, so it counts here too.
            (factor,) = _nan_if_negative(window, lax.stop_gradient(weights))
            weights = masked(weights, mask)
        elif mask is not None:
            weights = mask.astype(wide.dtype)
        # Zeros in place of what is masked keep a NaN there out of every value and gradient.
        found = window_moments(window, masked(wide, mask), weights, factor, eps)
        # They are NaN already where the factor is. But `checkify` cannot see into an operation.
        results = [y if factor is None else y * factor for y in jax.tree.leaves(found[:2])]
        return [y.astype(dtypes.mean_dtype(x.dtype)) for y in results]

    return recomputed(pooled)(x, mask, weights)


@replaceable
def window_moments(
    window: Window, x: Array, weights: Array | None, factor: Array | None, eps: float | None
) -> Moments:
    """Of floats that are 0 where they are masked. Without an `eps`, there is no deviation.

    `factor` is 1, or NaN for a window with a bad weight. It is `None` if the weights are a mask.
    """
    found = _moments(window, with_isolated_gradient(window, x), weights, factor, eps=eps)
    return Moments.from_list(found, eps, weights)


@replaceable
def recomputed(pooled: Any) -> Any:
    # Left alone, JAX would save the slopes, at the size of the input and in 32 bits.
    return jax.checkpoint(pooled, prevent_cse=False, policy=_is_worth_saving)


def _is_worth_saving(primitive: Any, *operands: Any, **params: Any) -> bool:
    return primitive in (_moments.primitive, _nan_if_negative.primitive)


@Operation.forward
def _nan_if_negative(backend: Backend, window: Window, weights: Array) -> list[Array]:
    """Elsewhere 1. Inside an operation, `jax_debug_nans` does not see the constant NaN."""
    least = _extremum(backend, window, weights, largest=False)
    return [jnp.where(least < 0, np.nan, jnp.ones_like(least))]


def _extremum(backend: Backend, window: Window, x: Array, *, largest: bool) -> Array:
    """It may pass over a NaN, which shows in the sums."""
    plan, monoid = plan_for(window), extreme(x.dtype, largest=largest)._replace(keeps_nan=False)
    return backend.reduce(plan, x, monoid)[plan.output]


def _total(window: Window, weights: Array) -> Array:
    return window_sum(window, window.at_full_length(weights))


class Average:
    """Means under one set of weights, or none; 0 where nothing counts."""

    def __init__(self, window: Window, weights: Array | None, total: Array | None = None) -> None:
        self._window, self._weights = window, weights
        self.total = _total(window, weights) if total is None and weights is not None else total

    def scaled(self, factor: float) -> "Average":
        """The same means, under weights that are `factor` times as large."""
        weights, total = jax.tree.map(lambda a: a * factor, (self._weights, self.total))
        return Average(self._window, weights, total)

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


@Operation.forward
def _moments(backend: Backend, window: Window, *operands: Any, eps: float | None) -> list[Array]:
    """The arrays of a `Moments`."""
    scaled = functools.partial(_with_scales, backend, window, *operands, eps=eps)
    if not backend.branches_on_data:
        return jax.tree.leaves(scaled())
    found, is_right = _without_last_axis(backend, window, operands, eps)

    def mended() -> Moments:
        # Each window keeps its own way, so that not even a last digit depends on the others.
        return jax.tree.map(jnp.where, is_right, found, scaled())

    return jax.tree.leaves(lax.cond(is_right.mean.all(), lambda: found, mended))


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
    factor: Array | None,
    *,
    eps: float | None,
) -> tuple[Moments, Moments]:
    """The moments, and for each where it is right: where nothing left the dtype's range."""
    average, info = Average(window, weights), jnp.finfo(x.dtype)
    boosted = average if factor is None else average.scaled(_WEIGHT_BOOST)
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
    weights_fit = (total == 0) | ((total >= 0.5) & (total < np.inf))
    weights_fit &= True if factor is None else factor == 1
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
    return Moments(mean, std, rounding=rounding * _scale_of_results(mean, std)), is_accurate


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


def _scale_of_results(mean: Array, std: Array) -> Array:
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
    factor: Array | None,
    *,
    eps: float | None,
) -> Moments:
    scale = None
    if weights is not None and factor is not None:
        # Up as far as their sum stays below about 1, or down until the largest is about 1.
        peak = _extremum(backend, window, weights, largest=True)
        scale = factor * _scale_into(peak, 1 / jnp.asarray(window.size * 1.0, x.dtype), 1.0)
        weights *= scale
    average = Average(window, weights)
    if eps is None:
        # One of these cannot overflow, and the other cannot vanish. One reading of `x` gives both.
        mean = average.scaled(_WEIGHT_BOOST).of(x)
        found = Moments(jnp.where(jnp.isfinite(mean), mean, _shrunken_mean(window, average, x)))
    else:
        if weights is not None:
            # An element without weight must not set the scale. This is not a boolean: XLA turns a
            # product with one into a select, which would hide a NaN (JAX 0.10.2 and 0.12.1).
            x *= jnp.abs(jnp.sign(weights))
        peak = jnp.maximum(_extremum(backend, window, jnp.abs(x), largest=True), math.sqrt(eps))
        unit = power_of_two_below(peak / _SCALED_PEAK)
        rough = finite(_shrunken_mean(window, average, x)) * exact_reciprocal(unit)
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
    return Moments(mean, std, rounding=rounding * (unit * _scale_of_results(mean, std)))


def _shrunken_mean(window: Window, average: Average, x: Array) -> Array:
    """The mean, by a sum that cannot overflow. It may lose the smallest elements."""
    shrink = power_of_two_below(0.25 / jnp.asarray(window.size * 1.0, x.dtype))
    return average.of(x * shrink) * exact_reciprocal(shrink)


@_moments.define_tangents
def _moments_tangents(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, eps: float | None
) -> list[Array]:
    found = Moments.from_list(results, eps, operands[1])
    return list(moments_tangent(window, tangents, operands, found, eps).values())


def moments_tangent(
    window: Window, tangents: Any, operands: Any, found: Moments, eps: float | None
) -> dict[str, Array]:
    """The tangent of each field that has one. JAX's own would go through the scales."""
    (x_moves, weights_move, _), (x, weights, _) = tangents, operands
    mean, std = found.mean, found.std
    if weights is not None:
        weights *= found.weight_scale
    if weights_move is not None:
        weights_move = isolated_sum(window, weights_move * found.weight_scale)
    average = Average(window, weights, found.total)

    def average_move(slope_in_x: Array | None, slope_in_weights: Array) -> Array:
        terms = []
        if x_moves is not None:
            terms.append(average.weighted(x_moves) if slope_in_x is None else slope_in_x * x_moves)
        if weights_move is not None:
            terms.append(weights_move * slope_in_weights)
        return average.of_weighted(functools.reduce(jnp.add, terms))

    total = {}
    if found.total is not None:
        is_still = weights_move is None
        total = {"total": jnp.zeros_like(found.total) if is_still else _total(window, weights_move)}
    if eps is None or std is None or found.rounding is None:
        return {"mean": average_move(None, x - mean), **total}

    # With this scale, a distance from the mean neither overflows nor vanishes.
    scale = _scale_of_results(mean, std)
    distance = x * scale - mean * scale - found.rounding
    if weights is not None:
        # An element without weight can be any distance away.
        distance = finite(distance)
    # A root has no derivative at 0.
    per_std = masked(1 / jnp.where(std * scale == 0, 1.0, std * scale), std * scale != 0)
    score = distance * per_std if weights is None else finite(distance * per_std)
    unscaled = distance * exact_reciprocal(scale)
    variance_over_std = std - eps * scale * per_std
    # The weighted scores add up to 0, so the move of the mean does not move the deviation.
    std_move = average_move(average.weighted(score), (score * unscaled - variance_over_std) / 2)
    return {"mean": average_move(None, unscaled), "std": std_move, **total}
