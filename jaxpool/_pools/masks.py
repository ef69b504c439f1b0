"""Carrying a mask from one pool to the next."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import as_one_pool
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.max import window_any
from jaxpool._windows.borders import PadMode

_any = jax.jit(window_any, static_argnames="window")


def pool_mask(
    mask: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Ints | None = None,
    pad_mode: PadMode | None = None,
) -> Array:
    """Say which outputs of a pool with these arguments are not empty.

    `mask` has its full length on the pooled axes. The result is the mask for the next layer. The
    other arguments are those of [`jaxpool.max_pool`][].

    Returns:
        Booleans, of the shape that [`jaxpool.max_pool`][] gives for `mask`.

    Examples:
        >>> pool_mask(jnp.array([True, True, True, False, False, False]), 2, axes=0)
        Array([ True,  True, False], dtype=bool)
    """
    mask = checks.as_array("mask", mask)
    checks.checked_mask(mask, mask.shape)
    geometry = (window_shape, strides, padding, dilation, ceil_mode)

    def pooled() -> Array:
        parsed = parse_sliding(mask, *geometry, None, axes, pad_mode, may_be_symbolic=True)
        return _any(parsed.window, parsed.x)

    return as_one_pool("pool_mask", pooled)
