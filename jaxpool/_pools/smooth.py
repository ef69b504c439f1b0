"""Pools between the mean and the maximum: Lp, GeM and log-sum-exp."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._arguments.exponent import SMALLEST, Exponent
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.bad_values import nan_factor, usable_exponent
from jaxpool._rules.formulas import Exponential, Power, power
from jaxpool._rules.max import window_extremum
from jaxpool._rules.norm import Norm, window_norm
from jaxpool._rules.small_exponents import refined_norm
from jaxpool._windows.borders import PadMode
from jaxpool._windows.window import Window


@functools.partial(jax.jit, static_argnames="norm")
def _smooth(window: Window, norm: Norm, x: Array, mask: Array | None, p: Exponent) -> Array:
    value = dtypes.rounded(jnp.asarray(p.value)).astype(dtypes.sum_dtype(x.dtype))
    value = value.reshape((1,) * (x.ndim - value.ndim) + value.shape)
    is_mean, lowest = norm.per is not None, SMALLEST
    if is_mean and p.is_traced:
        # `refined_norm` would slow every learned exponent down. Without it, fewer than three
        # digits are right below this.
        lowest = 1024 * float(jnp.finfo(value.dtype).eps)
    is_usable = jnp.isfinite(value) & (value >= lowest)

    usable = usable_exponent(value, ~is_usable) if p.is_traced else jnp.where(is_usable, value, 1.0)
    y = window_norm(window, norm, x, usable, mask)
    if is_mean and p.has_near_zero:
        y = refined_norm(window, norm, x, usable, mask, y)
    if p.is_traced:
        y = y * nan_factor(~is_usable, y.dtype)
    if p.has_inf:
        elements = norm.elements(x, window.members(mask))
        if isinstance(norm.kernel, Power):
            # Unlike abs, this has no gradient at 0.
            elements *= jnp.sign(elements)
        y = jnp.where(is_usable, y, window_extremum(window, elements, mask, "split").values)
    return y.astype(dtypes.mean_dtype(x.dtype))


def pool_gem(window: Window, x: Array, mask: ArrayLike | None, p: ArrayLike, eps: float) -> Array:
    """Check the arguments that the GeM pools share, and apply the rule."""
    eps = checks.small_offset("eps", eps, 1e-6)
    exponent = Exponent.parse("p", p, x.shape, window.axes)
    norm = Norm(power(exponent.small_power), per=1, floor=eps)
    return _smooth(window, norm, x, checks.checked_mask(mask, x.shape), exponent)


def pool_logsumexp(window: Window, x: Array, mask: ArrayLike | None, sharpness: ArrayLike) -> Array:
    exponent = Exponent.parse("sharpness", sharpness, x.shape, window.axes)
    norm = Norm(Exponential(), per=1)
    return _smooth(window, norm, x, checks.checked_mask(mask, x.shape), exponent)


@site()
def lp_pool(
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
    p: ArrayLike = 2.0,
) -> Array:
    """Take the Lp norm of each window, `sum(|x|**p) ** (1/p)`.

    Each window is scaled by its own peak, so for `p >= 1` value and gradient are accurate whenever
    the result fits the dtype. The gradient at an element that is 0 is 0. The other arguments are
    those of [`jaxpool.max_pool`][].

    Args:
        p: Positive, or `inf` for the tie-splitting maximum of `|x|`. It may be an array that
            broadcasts to `x` with length 1 on the pooled axes, and has a gradient. A traced `p`
            that is not finite and positive gives NaN.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> lp_pool(jnp.array([3.0, -4.0]), 2, axes=0)
        Array([5.], dtype=float32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    exponent = Exponent.parse("p", p, x.shape, window.axes)
    norm = Norm(power(exponent.small_power))
    return _smooth(window, norm, x, mask, exponent)


@site()
def gem_pool(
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
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Array:
    """Take the generalised mean of each window, `mean(max(x, eps)**p) ** (1/p)`.

    The mean is over real elements: padding does not count. `eps` is not negative, `p` is as in
    [`jaxpool.lp_pool`][], and the other arguments are those of [`jaxpool.max_pool`][]. From
    Radenović, Tolias and Chum, "Fine-tuning CNN Image Retrieval with No Human Annotation".

    A traced `p` below 1024 times the dtype's epsilon, 1.2e-4, gives NaN.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> gem_pool(jnp.array([1.0, 7.0]), 2, axes=0, p=2)
        Array([5.], dtype=float32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    return pool_gem(window, x, mask, p, eps)


@site()
def logsumexp_pool(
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
    sharpness: ArrayLike = 1.0,
) -> Array:
    """Take a smooth maximum of each window, `log(mean(exp(sharpness * x))) / sharpness`.

    The mean is over real elements: padding does not count. The other arguments are those of
    [`jaxpool.max_pool`][].

    Args:
        sharpness: Takes the values that `p` takes in [`jaxpool.lp_pool`][]. Towards 0 the result
            nears the mean, and `inf` gives the maximum. A traced one has a rounding error of the
            dtype's epsilon over `sharpness`, and below 1024 epsilons, 1.2e-4, it gives NaN.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> logsumexp_pool(jnp.array([1000.0, 1000.0]), 2, axes=0)
        Array([1000.], dtype=float32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    return pool_logsumexp(window, x, mask, sharpness)
