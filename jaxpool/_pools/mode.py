"""Sliding modes."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.mode import window_mode
from jaxpool._windows.borders import PadMode

_mode = jax.jit(window_mode, static_argnames="window")


@site()
def mode_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    axes: Ints | None = None,
    pad_mode: PadMode | None = None,
) -> Array:
    """Take the commonest of each window's real elements, and the smallest of those that tie.

    The arguments are those of [`jaxpool.max_pool`][], but `x` holds integers or booleans. Past 27
    taps, the time grows with the number of different labels in a window.

    Returns:
        The dtype of `x`, and the shape that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> labels = jnp.array([0, 0, 7, 5, 9, 9])
        >>> mode_pool(labels, 3, axes=0), mode_pool(labels, 3, axes=0, mask=labels != 0)
        (Array([0, 9], dtype=int32), Array([7, 9], dtype=int32))
    """
    x = checks.numeric_array("x", x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(
            f"x must hold integers or booleans, got dtype {x.dtype}, whose gradient would be 0. "
            "Pass x.astype(int) if it holds labels, or use median_pool."
        )
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    return _mode(window, x, mask)
