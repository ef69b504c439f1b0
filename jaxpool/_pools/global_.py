"""Global pools: one window over whole axes."""

from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Ties
from jaxpool._pools import reductions
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._pools.smooth import pool_gem, pool_logsumexp
from jaxpool._windows.window import Window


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
    scores: ArrayLike | None = None,
) -> Array:
    """Take the mean over `axes`, or `sum(weights * x) / sum(weights)`; 0 if nothing counts.

    Args:
        x: Any numbers. Dtypes are as in [`jaxpool.avg_pool`][].
        axes: The pooled axes.
        mask: As in [`jaxpool.max_pool`][]. It hides a NaN, in `x`, `weights` or `scores`.
        keepdims: Keep the pooled axes, with length 1.
        weights: Not negative, of the rank of `x`, and broadcastable to it. They have gradients. A
            weight of 0 does not hide a NaN. A negative one raises if it is concrete, and makes its
            results NaN if it is traced.
        scores: Attention pooling, in place of `weights`: those are then the softmax of the scores
            over `axes`, among the elements that count. They broadcast as `weights` do, so they
            can have heads. Minus infinity is a weight of 0.

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, jnp.nan], [2.0, 4.0, 6.0]])
        >>> global_avg_pool(x, 1, mask=~jnp.isnan(x))
        Array([2., 4.], dtype=float32)
        >>> global_avg_pool(jnp.array([1.0, 3.0]), 0, weights=jnp.array([3.0, 1.0]))
        Array(1.5, dtype=float32)
        >>> global_avg_pool(jnp.array([1.0, 3.0, 9.0]), 0, scores=jnp.array([1e4, 1e4, -jnp.inf]))
        Array(2., dtype=float32)
    """
    x = checks.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(reductions.pool_average(window, x, mask, weights, scores), window, keepdims)


@site(values=2)
def global_stats_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    weights: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    eps: float = 1e-5,
    correction: float = 0,
) -> tuple[Array, Array]:
    """Take the mean and the standard deviation over `axes`; both are 0 if nothing counts.

    The other arguments are those of [`jaxpool.global_avg_pool`][], but `x` is real.

    Args:
        eps: The deviation is `sqrt(variance + eps)`. With an `eps` of 0 too, its gradient on
            constant input is 0, not NaN.
        correction: As in `jnp.std`: the variance is over the count less this, so 1 gives torch's
            default. With no more elements than that, the variance is 0. It cannot be given with
            `weights` or `scores`.

    Returns:
        `(mean, std)`, each of the shape and dtype that [`jaxpool.global_avg_pool`][] gives.

    Examples:
        >>> global_stats_pool(jnp.array([1.0, 5.0]), 0, eps=0)
        (Array(3., dtype=float32), Array(2., dtype=float32))
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    mean, std = reductions.pool_statistics(window, x, mask, weights, scores, eps, correction)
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


@site()
def global_sum_pool(
    x: ArrayLike, axes: Ints, *, mask: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """Take the sum over `axes`.

    `mask` and `keepdims` are as in [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. The dtype is that of
        `jnp.sum`. Half floats accumulate in float32. Integers are exact while they fit, and
        then wrap around.

    Examples:
        >>> global_sum_pool(jnp.array([2**24 + 1, 2]), 0)
        Array(16777219, dtype=int32)
    """
    x = checks.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(reductions.pool_sum(window, x, mask), window, keepdims)


@site(picks="min")
def global_min_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    ties: Ties = "split",
) -> Array:
    """Take the minimum over `axes`. The arguments are those of [`jaxpool.global_max_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. The dtype is that of
        `x`.

    Examples:
        >>> global_min_pool(jnp.array([[1, 9], [4, 2]]), 1)
        Array([1, 2], dtype=int32)
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_extrema(window, x, mask, ties, largest=False).values, window, keepdims)


@site()
def global_logsumexp_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    sharpness: ArrayLike = 1.0,
) -> Array:
    """Take a smooth maximum over `axes`, `log(mean(exp(sharpness * x))) / sharpness`.

    `sharpness` is as in [`jaxpool.logsumexp_pool`][], and `mask` and `keepdims` as in
    [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> global_logsumexp_pool(jnp.array([1000.0, 1000.0]), 0)
        Array(1000., dtype=float32)
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_logsumexp(window, x, mask, sharpness), window, keepdims)


@site()
def global_median_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    ties: Ties = "split",
) -> Array:
    """Take the median over `axes`; 0 if nothing counts.

    Even counts, NaN and `ties` are as in [`jaxpool.median_pool`][], and `mask` and `keepdims` as in
    [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> global_median_pool(jnp.array([1.0, 90.0, 2.0, 3.0]), 0)
        Array(2.5, dtype=float32)
    """
    x = checks.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(reductions.pool_median(window, x, mask, ties), window, keepdims)


@site()
def global_first_pool(
    x: ArrayLike, axes: Ints, *, mask: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """Take the first element that counts; 0 if none does.

    So the padding may be on either side. Several `axes` are read in row-major order, as they are
    listed. `mask` and `keepdims` are as in [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. The dtype is that of
        `x`.

    Examples:
        >>> x = jnp.array([0, 5, 7, 0])
        >>> global_first_pool(x, 0, mask=x != 0)
        Array(5, dtype=int32)
    """
    x = checks.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(reductions.pool_end(window, x, mask, last=False), window, keepdims)


@site()
def global_last_pool(
    x: ArrayLike, axes: Ints, *, mask: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """Take the last element that counts; 0 if none does.

    So the padding may be on either side. Several `axes` are read in row-major order, as they are
    listed. `mask` and `keepdims` are as in [`jaxpool.global_avg_pool`][].

    Returns:
        The shape of `x` without the pooled axes, unless `keepdims` keeps them. The dtype is that of
        `x`.

    Examples:
        >>> x = jnp.array([0, 5, 7, 0])
        >>> global_last_pool(x, 0, mask=x != 0)
        Array(7, dtype=int32)
    """
    x = checks.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(reductions.pool_end(window, x, mask, last=True), window, keepdims)
