"""Global pools: one window over whole axes."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Ties
from jaxpool._backends.barriers import not_folded
from jaxpool._pools.average import pool_mean
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._pools.smooth import pool_gem
from jaxpool._rules.moments import mean_and_std, weighted_mean
from jaxpool._windows.window import Window

_weighted_mean = jax.jit(weighted_mean, static_argnames="window")
_mean_and_std = jax.jit(mean_and_std, static_argnames=("window", "eps"))


def _weights(given: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    weights = checks.checked_weights(given, shape)
    # Traced weights are left free to fuse with what makes them.
    return weights if weights is None or checks.holds_tracer(given) else not_folded(weights)


def _shaped(y: Array, window: Window, keepdims: bool) -> Array:
    return y if checks.flag("keepdims", keepdims) else y.squeeze(window.axes)


@site()
def global_avg_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
) -> Array:
    """Take the mean over `axes`, or `sum(weights * x) / sum(weights)`; 0 if nothing counts.

    Args:
        x: Any numbers. Dtypes are as in [`jaxpool.avg_pool`][].
        axes: The pooled axes.
        mask: As in [`jaxpool.max_pool`][]. It hides a NaN, in `x` or in `weights`.
        keepdims: Keep the pooled axes, with length 1.
        weights: Not negative, of the rank of `x`, and broadcastable to it. They have gradients. A
            weight of 0 does not hide a NaN. A negative one raises if it is concrete, and makes its
            results NaN if it is traced.

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, jnp.nan], [2.0, 4.0, 6.0]])
        >>> global_avg_pool(x, 1, mask=~jnp.isnan(x))
        Array([2., 4.], dtype=float32)
        >>> global_avg_pool(jnp.array([1.0, 3.0]), 0, weights=jnp.array([3.0, 1.0]))
        Array(1.5, dtype=float32)
    """
    x = checks.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    mask, weights = (
        checks.checked_mask(mask, x.shape),
        _weights(weights, x.shape),
    )
    y = pool_mean(window, x, mask) if weights is None else _weighted_mean(window, x, mask, weights)
    return _shaped(y, window, keepdims)


@site(values=2)
def global_stats_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Take the mean and the standard deviation over `axes`; both are 0 if nothing counts.

    The other arguments are those of [`jaxpool.global_avg_pool`][], but `x` is real.

    Args:
        eps: The deviation is `sqrt(variance + eps)`, with the weighted population variance. With
            an `eps` of 0 too, its gradient on constant input is 0, not NaN.

    Returns:
        `(mean, std)`, each of the shape and dtype that [`jaxpool.global_avg_pool`][] gives.

    Examples:
        >>> global_stats_pool(jnp.array([1.0, 5.0]), 0, eps=0)
        (Array(3., dtype=float32), Array(2., dtype=float32))
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    mean, std = _mean_and_std(
        window,
        x,
        checks.checked_mask(mask, x.shape),
        _weights(weights, x.shape),
        checks.small_offset("eps", eps, 1e-5),
    )
    return _shaped(mean, window, keepdims), _shaped(std, window, keepdims)


@site(picks="max", relu_may_move=True)
def global_max_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    ties: Ties = "split",
) -> Array:
    """Take the maximum over `axes`.

    `mask` and `ties` are as in [`jaxpool.max_pool`][], and `keepdims` as in
    [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. The dtype is that of
        `x`.

    Examples:
        >>> global_max_pool(jnp.array([[1, 9], [4, 2]]), 1)
        Array([9, 4], dtype=int32)
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_extrema(window, x, mask, ties).values, window, keepdims)


@site()
def global_gem_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Array:
    """Take the generalised mean over `axes`.

    `mask`, `p` and `eps` are as in [`jaxpool.gem_pool`][], and `keepdims` as in
    [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> global_gem_pool(jnp.array([1.0, 7.0]), 0, p=2)
        Array(5., dtype=float32)
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_gem(window, x, mask, p, eps), window, keepdims)
