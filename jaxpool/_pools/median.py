"""Sliding medians."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding, Ties
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.median import window_median
from jaxpool._windows.borders import PadMode

_median = jax.jit(window_median, static_argnames=("window", "ties"))


@site()
def median_pool(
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
    ties: Ties = "split",
) -> Array:
    """Take the median of each window's real elements.

    The arguments are those of [`jaxpool.max_pool`][]. An even count gives the mean of the middle
    two, and a NaN gives NaN, as in `jnp.median`. `ties` says which of the elements that equal a
    middle value take its gradient.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> median_pool(jnp.array([1.0, 90.0, 2.0, 3.0]), 3, 1, axes=0)
        Array([2., 3.], dtype=float32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    return _median(window, x, mask, checks.tie_rule(ties))
