"""The CPU's short cut for an Lp or GeM pool whose `p` takes logarithms: one power per element.

The rule scales each window by its peak, so an element takes a power in every window that holds it.
Most input needs no scale. So the compiled program looks at the peaks, and takes the rule's way only
if some power would leave the dtype's range. Both ways give the same results, to rounding.
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxpool._backends.interface import SUM, Backend
from jaxpool._windows.plan import plan_for
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

# A larger logarithm has a larger rounding error, which would show in the result.
_LARGEST_LOG_OF_A_PEAK = 32


@dataclasses.dataclass(frozen=True)
class UnscaledPowers:
    """See `PowerShortCut`."""

    backend: Backend
    window: Window
    x: Array
    p: Array
    peak: Array

    @staticmethod
    def pays(window: Window) -> bool:
        """Only for short windows that overlap. Both ways through a long one compile slowly."""
        stencils = [pass_.stencil for pass_ in plan_for(window).passes]
        overlaps = any(isinstance(stencil, Grid) and stencil.overlaps for stencil in stencils)
        return overlaps and len(stencils) <= len(window.slides)

    def total(self, scaled: Callable[[], Array]) -> Array:
        def relative(p: Array, sums: Array, peak: Array) -> Array:
            return sums * _power(peak, -p)

        def unscaled() -> Array:
            sums = self._sum_of(lambda p, x: _power(jnp.abs(x), p))
            return self._elementwise(relative, sums, self.peak)

        return lax.cond(self._is_in_range().all(), unscaled, scaled)

    def slope_in_p(self, total: Array, scaled: Callable[[], Array]) -> Array:
        def relative(p: Array, sums: Array, peak: Array, total: Array) -> Array:
            return sums * _power(peak, -p) - total * _log(peak)

        def unscaled() -> Array:
            sums = self._sum_of(lambda p, x: _power(jnp.abs(x), p) * _log(jnp.abs(x)))
            return self._elementwise(relative, sums, self.peak, total)

        return lax.cond(self._is_in_range().all(), unscaled, scaled)

    def spread(self, share: Array, scaled: Callable[[], Array]) -> Array:
        backend, limit = self.backend, math.exp(self._largest_log)
        factor = self._elementwise(lambda p, y, peak: y * _power(peak, 1 - p), share, self.peak)
        fits = (share == 0) | ((jnp.abs(factor) > 1 / limit) & (jnp.abs(factor) < limit))

        def times_slope(p: Array, x: Array, factors: Array) -> Array:
            # The power is applied in two halves: whole, it may underflow though the product fits.
            half = _power(jnp.abs(x), (p - 1) / 2)
            # An element in no window has a factor of 0. No peak limits it, so `half` may be inf.
            return jnp.where(factors == 0, 0.0, jnp.where(x < 0, -half, half) * factors * half)

        def unscaled() -> Array:
            plan = backend.plan_for_sums(self.window)
            levels = plan.backward(factor, lambda pass_, y: backend.on(pass_).spread_evenly(y))
            return self._elementwise(times_slope, self.x, levels[0])

        return lax.cond((self._is_in_range() & fits).all(), unscaled, scaled)

    @property
    def _largest_log(self) -> float:
        """The largest `abs(log(peak ** p))` that needs no scale.

        Up to it, no sum overflows, and a term that underflows is too small to change its sum.
        """
        info = jnp.finfo(self.p.dtype)
        return math.log(float(info.eps) / float(info.tiny) / self.window.size)

    def _is_in_range(self) -> Array:
        limit = jnp.exp(jnp.minimum(self._largest_log / self.p, _LARGEST_LOG_OF_A_PEAK))
        return (self.peak == 0) | ((self.peak > 1 / limit) & (self.peak < limit))

    def _sum_of(self, term: Callable[[Array, Array], Array]) -> Array:
        plan = self.backend.plan_for_sums(self.window)
        return self.backend.reduce(plan, self._elementwise(term, self.x), SUM)[plan.output]

    def _elementwise(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        """`fn(p, *arrays)`, flattened if possible, so that few channels still fill a vector."""
        if self.p.size != 1 or not self.backend.flattens:
            return fn(self.p, *arrays)
        arrays = tuple(jnp.broadcast_arrays(*arrays))
        row = self.backend.isolate(lambda *a: fn(*map(jnp.ravel, a)), self.p, *arrays)
        return row.reshape(arrays[0].shape)


def _log(magnitude: Array) -> Array:
    """The logarithm, but 0 for a magnitude of 0."""
    return lax.log(jnp.where(magnitude > 0, magnitude, 1.0))


def _power(magnitude: Array, p: Array) -> Array:
    """`magnitude ** p`, but 0 for a magnitude of 0, whatever `p` is. A NaN stays NaN."""
    return jnp.where(magnitude > 0, jnp.exp(p * _log(magnitude)), magnitude)
