"""The arithmetic of the smooth pools, relative to a scale per window so that nothing overflows.

A pool's value is `finish(scale, mean of weight(element, scale))`, and its derivative in an element
is `share(mean) * slope(element, scale) / count`. Neither depends on the choice of scale, which is
therefore a constant. Weights and slopes multiply when a scale is exchanged for a higher one.

No function here makes NaN or inf from finite input, even for an element of another window, whose
term is dropped later: that would trip `jax_debug_nans` and spoil forward mode.
"""

import dataclasses
import math
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.dtypes import exact_reciprocal, float_bits, power_of_two_below
from jaxpool._arguments.mode import replaceable


class Kernel(Protocol):
    @property
    def absent(self) -> float:
        """The element that adds nothing to a window."""

    def bounded(self, x: Array) -> Array:
        """An infinity, unless it is the absent one, becomes the largest float."""

    def magnitude(self, x: Array) -> Array: ...

    def scale(self, peak: Array) -> Array:
        """A finite scale for a window whose largest magnitude is `peak`; it rises with `peak`."""

    def weight(self, magnitude: Array, scale: Array, p: Array) -> Array: ...

    def slope(self, x: Array, scale: Array, p: Array) -> Array: ...

    def finish(self, scale: Array, mean: Array, p: Array) -> Array: ...

    def share(self, mean: Array, p: Array) -> Array: ...


def power(small_power: int | None) -> Kernel:
    """The kernel of `mean(|x|**p) ** (1/p)`; `small_power` is `p`, if a small integer."""
    return SmallPower(small_power) if small_power else Power()


@dataclasses.dataclass(frozen=True)
class Power:
    """Any `p`, by logarithms. The scale is the peak, so that no power of a ratio overflows."""

    absent = 0.0

    def bounded(self, x: Array) -> Array:
        return finite(x)

    def magnitude(self, x: Array) -> Array:
        return jnp.abs(x)

    def scale(self, peak: Array) -> Array:
        info = jnp.finfo(peak.dtype)
        return jnp.clip(peak, info.tiny, info.max)

    def weight(self, magnitude: Array, scale: Array, p: Array) -> Array:
        return _ratio_power(magnitude, scale, p)

    def slope(self, x: Array, scale: Array, p: Array) -> Array:
        # At p = 2 the slope is a line through 0, and has a derivative there.
        line = jnp.where((x == 0) & (p == 2), x, 0.0) / jnp.where(scale > 0, scale, 1.0)
        size = _ratio_power(jnp.abs(x), scale, p - 1)
        return line + jnp.where(x < 0, -size, size)

    def finish(self, scale: Array, mean: Array, p: Array) -> Array:
        return scale * self._root(mean, p)

    def share(self, mean: Array, p: Array) -> Array:
        return self._root(mean, p) / mean

    def _root(self, mean: Array, p: Array) -> Array:
        return jnp.exp(jnp.log(mean) / p)


@dataclasses.dataclass(frozen=True)
class SmallPower(Power):
    """A small integer `p`, by multiplication. The scale is a power of two: it divides exactly."""

    exponent: int

    def scale(self, peak: Array) -> Array:
        return power_of_two_below(peak)

    def weight(self, magnitude: Array, scale: Array, p: Array) -> Array:
        return (magnitude * exact_reciprocal(scale)) ** self.exponent

    def slope(self, x: Array, scale: Array, p: Array) -> Array:
        if self.exponent == 1:
            return jnp.sign(x)
        # No element of the window is as much as 4 times its scale.
        ratio = x * exact_reciprocal(scale)
        ratio = jnp.where(jnp.abs(ratio) > 4, 0.0, ratio)
        return ratio * jnp.abs(ratio) ** (self.exponent - 2)

    def _root(self, mean: Array, p: Array) -> Array:
        if self.exponent > 2:
            return super()._root(mean, p)
        return mean if self.exponent == 1 else jnp.sqrt(mean)

    def share(self, mean: Array, p: Array) -> Array:
        return lax.rsqrt(mean) if self.exponent == 2 else super().share(mean, p)


@dataclasses.dataclass(frozen=True)
class PowerAtAnyScale(Power):
    """For the slopes of positive elements, relative to a scale that may be below the peak."""

    def slope(self, x: Array, scale: Array, p: Array) -> Array:
        return jnp.where(x == 0, 0.0, _bounded_exp((p - 1) * log_of_ratio(x, scale)))


@dataclasses.dataclass(frozen=True)
class Exponential:
    """`log(mean(exp(p * x))) / p`."""

    absent = -np.inf

    def bounded(self, x: Array) -> Array:
        return _at_most(x, jnp.finfo(x.dtype).max)

    def magnitude(self, x: Array) -> Array:
        return x

    def scale(self, peak: Array) -> Array:
        return finite(peak)

    def weight(self, magnitude: Array, scale: Array, p: Array) -> Array:
        return jnp.where(magnitude == -np.inf, 0.0, _bounded_exp(p * finite(magnitude - scale)))

    slope = weight

    def finish(self, scale: Array, mean: Array, p: Array) -> Array:
        return scale + jnp.log(mean) / p

    def share(self, mean: Array, p: Array) -> Array:
        return 1 / mean


def finite(x: Array) -> Array:
    """Infinities become the largest floats."""
    largest = jnp.finfo(x.dtype).max
    return jnp.where(x < -largest, -largest, _at_most(x, largest))


def _at_most(x: Array, limit: Any) -> Array:
    """A NaN stays. This is one instruction on a CPU, where `minimum` is several."""
    return jnp.where(x > limit, limit, x)


def _bounded_exp(x: Array) -> Array:
    limit = np.floor(np.log(jnp.finfo(x.dtype).max)).item()
    return jnp.exp(_at_most(x, limit))


def _ratio_power(magnitude: Array, scale: Array, exponent: Array) -> Array:
    """`(magnitude / scale) ** exponent`, even where the ratio underflows; 0 at 0."""
    log_ratio = log_of_ratio(magnitude, scale)
    # A large exponent magnifies any rounding, so a tie with the peak must give exactly 1.
    log_ratio -= lax.stop_gradient(jnp.where(magnitude == scale, log_ratio, 0.0))
    is_dropped = (magnitude == 0) | (magnitude * 0.5 > scale)
    return jnp.where(
        is_dropped, 0.0, _bounded_exp(exponent * jnp.where(is_dropped, 0.0, log_ratio))
    )


@replaceable
def log_of_ratio(magnitude: Array, scale: Array) -> Array:
    """It is finite if either is 0."""
    (twos, log), (scales_twos, scales_log) = _split_log(magnitude), _split_log(scale)
    return (twos - scales_twos) * math.log(2) + (log - scales_log)


def _split_log(x: Array) -> tuple[Array, Array]:
    """The exponent of 2 in `x`, and the logarithm of the rest, which is small and so accurate."""
    unit = power_of_two_below(lax.stop_gradient(x))
    twos = (float_bits(unit) >> jnp.finfo(x.dtype).nmant).astype(x.dtype)
    return twos, lax.log(jnp.where(x == 0, 1.0, x * exact_reciprocal(unit)))
