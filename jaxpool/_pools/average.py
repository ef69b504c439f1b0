"""Sliding means."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.mean import window_mean
from jaxpool._windows.borders import PadMode

pool_mean = jax.jit(window_mean, static_argnames=("with_padding", "divisor"))


@site()
def avg_pool(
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
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """Take the mean of each window. The other arguments are those of [`jaxpool.max_pool`][].

    Sums accumulate in at least 32-bit floats. Floats and complex numbers come back in their own
    dtype, and integers as the default float.

    Args:
        count_include_pad: Whether taps in the requested padding count towards the divisor.
            Masked elements, and what `ceil_mode` hangs over the end, never count. The copies that a
            `pad_mode` makes always do.
        divisor_override: A positive int that replaces the divisor; 1 gives window sums.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> avg_pool(jnp.full(4, 6.0), 3, 2, 1, ceil_mode=True, axes=0)
        Array([4., 6., 3.], dtype=float32)
    """
    x = checks.numeric_array("x", x)
    window, x, mask, _ = parse_sliding(
        x,
        window_shape,
        strides,
        padding,
        dilation,
        ceil_mode,
        mask,
        axes,
        pad_mode,
        may_be_symbolic=True,
    )
    with_padding = checks.flag("count_include_pad", count_include_pad)
    if divisor_override is not None:
        divisor_override = checks.integer("divisor_override", divisor_override, 1)
    return pool_mean(window, x, mask, with_padding, divisor_override)
