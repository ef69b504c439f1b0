"""The median with no bit cast: every window is laid out and sorted."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.bits import wins
from jaxpool._rules.mean import masked
from jaxpool._rules.median import midpoint
from jaxpool._rules.patches import window_patches
from jaxpool._tools.plain.extrema import moving_with_winners
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window


def median_of_floats(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    values, valid = window_patches(window, dtypes.widened(x), mask)
    held = lax.stop_gradient(values)
    is_nan, count = jnp.isnan(held), valid.astype(np.int32).sum(-1, keepdims=True)
    ordered, has_nan = jnp.sort(jnp.where(valid & ~is_nan, held, np.inf)), is_nan.any(-1)
    taps = along(x.ndim, x.ndim + 1, np.arange(values.shape[-1], dtype=np.int32))

    def mean_of_holders(middle: Array, carried: Array) -> Array:
        holds = valid & wins(held, middle[..., None])
        if ties == "first":
            # Among NaNs, the last.
            rank = jnp.where(holds, jnp.where(is_nan, taps, -taps), -taps.size)
            holds &= rank == rank.max(-1, keepdims=True)
        return masked(carried, holds).sum(-1) / jnp.maximum(holds.sum(-1), 1).astype(held.dtype)

    # The two middle ranks have as many taps on either side, or one more above, or one more below.
    surplus, middles = count - 1 - 2 * taps, []
    for more in (1, -1):
        middle = masked(ordered, ((surplus == 0) | (surplus == more)) & (count > 0)).sum(-1)
        middle = jnp.where(has_nan, np.nan, middle)
        mean = functools.partial(mean_of_holders, middle)
        middles.append(moving_with_winners(middle, values, mean))
    return midpoint(*middles).astype(x.dtype)
