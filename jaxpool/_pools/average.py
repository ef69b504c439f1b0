"""Sliding sums, means and deviations."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import site
from jaxpool._pools.reductions import checked_deviation, checked_weighting, pool_mean, pool_sum
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.sliding_moments import sliding_statistics, sliding_weighted_mean
from jaxpool._windows.borders import PadMode

_weighted_mean = jax.jit(sliding_weighted_mean, static_argnames="window")
_statistics = jax.jit(sliding_statistics, static_argnames=("window", "deviation"))


@site()
def sum_pool(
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
    """Add up each window's real elements. The arguments are those of [`jaxpool.max_pool`][].

    Floats accumulate in at least 32 bits. A sum of integers or booleans is exact while it fits.

    Returns:
        The dtype that `jnp.sum` gives, and the shape that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> sum_pool(jnp.array([2**24 + 1, 2, 5]), 2, 1, axes=0)
        Array([16777219,        7], dtype=int32)
    """
    x = checks.numeric_array("x", x)
    geometry = (window_shape, strides, padding, dilation, ceil_mode)
    window, x, mask, _ = parse_sliding(x, *geometry, mask, axes, pad_mode, may_be_symbolic=True)
    return pool_sum(window, x, mask)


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
    weights: ArrayLike | None = None,
) -> Array:
    """Take the mean of each window. The other arguments are those of [`jaxpool.max_pool`][].

    Sums accumulate in at least 32-bit floats. Floats and complex numbers come back in their own
    dtype, and integers as the default float.

    Args:
        count_include_pad: Whether taps in the requested padding count towards the divisor.
            Masked elements, and what `ceil_mode` hangs over the end, never count. The copies that a
            `pad_mode` makes always do.
        divisor_override: A positive int that replaces the divisor.
        weights: Numbers that are not negative, which have the rank of `x` and broadcast to it. The
            result is `sum(weights * x) / sum(weights)`, or 0 for a window with no weight. So
            padding has no weight, unless a `pad_mode` fills it. They have gradients.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> avg_pool(jnp.full(4, 6.0), 3, 2, 1, ceil_mode=True, axes=0)
        Array([4., 6., 3.], dtype=float32)
        >>> x, weights = jnp.array([1.0, 5.0, 2.0, 7.0]), jnp.array([3.0, 1.0, 0.0, 0.0])
        >>> avg_pool(x, 2, 1, axes=0, weights=weights)
        Array([2., 5., 0.], dtype=float32)
    """
    x = checks.numeric_array("x", x)
    geometry = (window_shape, strides, padding, dilation, ceil_mode)
    parsed = parse_sliding(x, *geometry, mask, axes, pad_mode, may_be_symbolic=weights is None)
    with_padding = checks.flag("count_include_pad", count_include_pad)
    if divisor_override is not None:
        divisor_override = checks.integer("divisor_override", divisor_override, 1)
    if (weights := checked_weighting(weights, None, x.shape).weights) is None:
        return pool_mean(parsed.window, parsed.x, parsed.mask, with_padding, divisor_override)
    if divisor_override is not None:
        raise ValueError(
            f"divisor_override {divisor_override} cannot be given with weights, whose sum is the "
            "divisor. Leave it out, or pool weights * x."
        )
    return _weighted_mean(parsed.window, parsed.x, parsed.mask, parsed.padded(weights))


@site(values=2)
def stats_pool(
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
    weights: ArrayLike | None = None,
    eps: float = 0,
    correction: float = 0,
) -> tuple[Array, Array]:
    """Take the mean and the standard deviation of each window's real elements.

    Both are 0 if nothing counts. They stay accurate on a large offset, and a spike changes only the
    windows that hold it. `weights` are as in [`jaxpool.avg_pool`][], and the other arguments are
    those of [`jaxpool.max_pool`][].

    Args:
        eps: The deviation is `sqrt(variance + eps)`. With none too, a flat window's gradient is 0.
        correction: As in [`jaxpool.global_stats_pool`][]; 1 gives pandas's default.

    Returns:
        `(mean, std)`, each of the shape and dtype that [`jaxpool.avg_pool`][] gives.

    Examples:
        >>> stats_pool(jnp.array([1.0, 5.0, 5.0]), 2, 1, axes=0)
        (Array([3., 5.], dtype=float32), Array([2., 0.], dtype=float32))
    """
    x = checks.real_array("x", x)
    geometry = (window_shape, strides, padding, dilation, ceil_mode)
    parsed = parse_sliding(x, *geometry, mask, axes, pad_mode)
    weighting = checked_weighting(weights, None, x.shape)
    weights = None if weighting.weights is None else parsed.padded(weighting.weights)
    deviation = checked_deviation(eps, correction, weighting)
    return _statistics(parsed.window, parsed.x, parsed.mask, weights, deviation)
