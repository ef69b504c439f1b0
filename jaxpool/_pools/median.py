"""Sliding medians and other quantiles. Pickles of format 3 hold this module's name."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding, Ties
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.quantile import window_quantile
from jaxpool._windows.borders import PadMode

_quantile = jax.jit(window_quantile, static_argnames=("window", "q", "ties"))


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
    return _quantile(window, x, mask, 0.5, checks.tie_rule(ties))


@site()
def quantile_pool(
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
    q: float,
    ties: Ties = "split",
) -> Array:
    """Take a quantile of each window's real elements.

    The other arguments are those of [`jaxpool.median_pool`][].

    Args:
        q: One number from 0 to 1, known at trace time. Between two elements, the result is
            interpolated linearly, as in NumPy and pandas, and they share the gradient likewise.

    Returns:
        The shape and dtype that [`jaxpool.median_pool`][] gives.

    Examples:
        >>> quantile_pool(jnp.array([1.0, 90.0, 2.0, 4.0]), 3, 1, q=0.25, axes=0)
        Array([1.5, 3. ], dtype=float32)
    """
    x = checks.real_array("x", x)
    if checks.is_sequence(q):
        raise TypeError(f"q must be one number, got {q!r}. Call the pool once for each quantile.")
    if not 0 <= (q := checks.real_number("q", q)) <= 1:
        raise ValueError(f"q must be from 0 to 1, got {q:g}. Divide a percentile by 100.")
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    return _quantile(window, x, mask, q, checks.tie_rule(ties))
