"""The L2 norm of each window without a scale, for back ends on which a branch is cheap.

A power of two scales exactly, so the plain formula is as accurate as the scaled one wherever no
square leaves the dtype's range. Only the other windows take the scaled way. So no result depends on
what else is in the batch.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxpool._backends.interface import SUM, Backend
from jaxpool._windows.plan import Pass, plan_for
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window


class PlainSquares:
    """`sqrt(sum(x**2) / divisor)`, for an `x` that is 0 where it is masked.

    Each method is given `scaled`, the rule's own way to its result. The backward pass makes the
    sums again: XLA shares them with the forward pass, and drops what the rule would have saved.
    """

    def __init__(self, backend: Backend, window: Window, x: Array, divisor: Array | float) -> None:
        self._backend, self._x, self._divisor = backend, x, divisor
        self._plan, info = backend.plan_for_sums(window), jnp.finfo(x.dtype)
        # Above this, a term that has underflowed is too small to change its sum.
        self._least = float(info.tiny) / float(info.eps) * window.size * 4

        def step(pass_: Pass, x: Array) -> Array:
            loops = backend.on(pass_)
            return loops.add_up(x) if pass_.is_into_output else loops.reduce(x, SUM)

        # Only a window of zeros may have a sum of 0, so a square that vanishes leaves a trace.
        squares = x * x + jnp.where(x == 0, 0, info.tiny)
        y = jnp.sqrt(self._plan.forward(squares, step)[self._plan.output] / divisor)
        # Not finite for a window that needs a scale.
        self._norms = jnp.where((y == 0) | (y > self._least**0.5), y, jnp.nan)

    @staticmethod
    def pays(backend: Backend, window: Window) -> bool:
        """Only for short windows that overlap or are padded.

        Where windows tile the input a scale is cheap, and both ways through a long one would
        compile slowly.
        """
        stencils = [pass_.stencil for pass_ in plan_for(window).passes]
        grids = [stencil for stencil in stencils if isinstance(stencil, Grid)]
        is_costly = any(grid.overlaps or grid.is_padded for grid in grids)
        return backend.branches_on_data and is_costly and len(stencils) <= len(window.slides)

    def value(self, scaled: Callable[[], Array]) -> Array:
        y = self._norms
        return lax.cond(_all_finite(y), lambda: y, lambda: jnp.where(jnp.isfinite(y), y, scaled()))

    def spread(self, grad: Array, scaled: Callable[[Array], Array]) -> Array:
        """The gradient in `x`. `scaled` takes the gradient of the windows that are left to it."""
        y, size = self._norms * self._divisor, jnp.abs(grad)
        # Tested before the division, so that both fuse into one loop.
        fits = (size > y * self._least) & (size * self._least < y) | (size == 0) & (y < jnp.inf)
        factors = grad / jnp.where(y == 0, jnp.inf, jnp.where(fits, y, jnp.nan))

        def plain(factors: Array) -> Array:
            levels = self._plan.backward(factors, lambda p, f: self._backend.on(p).spread_evenly(f))
            # An element that is in no window has a factor of 0, and may be infinite.
            return jnp.where(levels[0] == 0, 0, self._x * levels[0])

        def both() -> Array:
            is_left = jnp.isnan(factors)
            return plain(jnp.where(is_left, 0, factors)) + scaled(jnp.where(is_left, grad, 0))

        return lax.cond(_all_finite(factors), lambda: plain(factors), both)


def _all_finite(x: Array) -> Array:
    """Or `False`, if the sum overflows. A sum is several times as fast as a test of each."""
    return jnp.isfinite(x.sum())
