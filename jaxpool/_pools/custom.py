"""A pool from any reduction of a window."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.patches import window_patches
from jaxpool._windows.borders import PadMode

Reducer = Callable[[Array, Array], Array]
"""`reducer(values, valid)` reduces the last axis, which holds the taps of a window."""


_patches = jax.jit(window_patches, static_argnames="window")


@site()
def pool(
    x: ArrayLike,
    reducer: Reducer,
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
    """Pool with your own reduction; JAX differentiates it.

    The other arguments are those of [`jaxpool.max_pool`][]. This lays every window out, so it needs
    memory for the output times the window. A root, as in `values.std(-1)`, has a NaN gradient on a
    constant window; add a small number under it.

    Args:
        reducer: `reducer(values, valid)` reduces the last axis, which holds a window's taps in
            row-major order. `valid` has the same shape, and is False at padding and at masked
            elements, where `values` is 0. An empty window is shown as valid zeros, and gives 0.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives, in the dtype that `reducer` returns.

    Examples:
        >>> def variance(values, valid):
        ...     return values.var(-1, where=valid)
        >>> x = jnp.array([1.0, 5.0, 8.0, 8.0])
        >>> pool(x, variance, 2, axes=0)
        Array([4., 0.], dtype=float32)
        >>> jax.grad(lambda x: pool(x, variance, 2, axes=0).sum())(x)
        Array([-2.,  2.,  0.,  0.], dtype=float32)
    """
    if not callable(reducer):
        raise TypeError(f"reducer must be a function of (values, valid), got {reducer!r}.")
    x = checks.numeric_array("x", x)
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    values, valid = _patches(window, x, mask)
    is_empty = None if mask is None else ~valid.any(-1)
    y = reducer(values, valid if is_empty is None else valid | is_empty[..., None])
    if getattr(y, "shape", None) != values.shape[:-1]:
        raise ValueError(
            f"reducer must return an array of shape {values.shape[:-1]} for values of shape "
            f"{values.shape}, got {getattr(y, 'shape', y)}. Reduce the last axis only."
        )
    return y if is_empty is None else jnp.where(is_empty, jnp.zeros((), y.dtype), y)
