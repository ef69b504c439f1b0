"""Pools over groups of elements that ids name: packed sequences, or the nodes of graphs."""

from functools import partial
from typing import SupportsIndex

from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ties
from jaxpool._pools import reductions
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._pools.segment_ids import over_segments
from jaxpool._pools.smooth import pool_gem, pool_logsumexp


# A ReLU behind it would stop the NaN gradient of a bad id.
@site(picks="max")
def segment_max_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the maximum of the elements that share an id. An empty segment gives 0.

    The backward pass keeps the ids and at most a byte per element. A NaN wins its segment.

    Args:
        x: Any real dtype, or bool.
        segment_ids: Integers in any order, of shape `(x.shape[axis],)`, or `x.shape[:axis + 1]` for
            a different packing in each row. A negative id is padding. An id of `num_segments` or
            more raises if it is concrete. If it is traced, the results of its row are NaN, as is
            their gradient, and `checkify.index_checks` reports it.
        num_segments: A positive int that is known at trace time, or a symbolic length.
        axis: The axis that the ids run along.
        mask: As in [`jaxpool.max_pool`][].
        ties: As in [`jaxpool.max_pool`][]; "first" goes by position along `axis`.

    Returns:
        The dtype and shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 5.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_max_pool(x, ids, 3)
        Array([5., 0., 1.], dtype=float32)
        >>> jax.grad(lambda x: segment_max_pool(x, ids, 3).sum())(x)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    pool = partial(pool_extrema, mask=mask, ties=ties)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis).values


@site(picks="max")
def segment_max_pool_with_indices(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "first",
) -> tuple[Array, Array]:
    """Also say where each segment's maximum came from.

    The arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        `(y, indices)`, both with length `num_segments` along `axis`. An index is an int32 that
        counts along `axis`, names the first winner under either tie rule, and is -1 for an empty
        segment.

    Examples:
        >>> segment_max_pool_with_indices(jnp.array([5, 1, 5, 7]), jnp.array([0, 2, 0, -1]), 3)
        (Array([5, 0, 1], dtype=int32), Array([ 0, -1,  1], dtype=int32))
    """
    pool = partial(pool_extrema, mask=mask, ties=ties, with_indices=True)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis).pair()


@site(picks="min")
def segment_min_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the minimum of the elements that share an id. An empty segment gives 0.

    The arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The dtype and shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_min_pool(x, ids, 3)
        Array([2., 0., 1.], dtype=float32)
    """
    pool = partial(pool_extrema, mask=mask, ties=ties, largest=False)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis).values


@site()
def segment_sum_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
) -> Array:
    """Take the sum of the elements that share an id. An empty segment gives 0.

    A long segment has several partial sums, which keeps it accurate. The arguments are those of
    [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`. Dtypes are as in
        [`jaxpool.global_sum_pool`][].

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_sum_pool(x, ids, 3)
        Array([7., 0., 1.], dtype=float32)
    """
    pool = partial(reductions.pool_sum, mask=mask)
    return over_segments(pool, checks.numeric_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_avg_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    scores: ArrayLike | None = None,
) -> Array:
    """Take the mean of the elements that share an id. An empty segment gives 0.

    `weights` and `scores` are as in [`jaxpool.global_avg_pool`][], within each segment.
    The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_avg_pool(x, ids, 3)
        Array([3.5, 0. , 1. ], dtype=float32)
        >>> segment_avg_pool(x, ids, 3, weights=jnp.array([2.0, 1.0, 1.0, 1.0]))
        Array([4., 0., 1.], dtype=float32)
    """
    pool = partial(reductions.pool_average, mask=mask, weights=weights, scores=scores)
    return over_segments(pool, checks.numeric_array("x", x), segment_ids, num_segments, axis)


@site(values=2)
def segment_stats_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    eps: float = 1e-5,
    correction: float = 0,
) -> tuple[Array, Array]:
    """Take each segment's mean and standard deviation. Both are 0 for an empty one.

    `weights`, `scores`, `eps` and `correction` are as in [`jaxpool.global_stats_pool`][].
    The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        `(mean, std)`, each of the shape and dtype that [`jaxpool.segment_avg_pool`][] gives.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_stats_pool(x, ids, 3, eps=0)
        (Array([3.5, 0. , 1. ], dtype=float32), Array([1.5, 0. , 0. ], dtype=float32))
    """
    pool = partial(
        reductions.pool_statistics,
        mask=mask,
        weights=weights,
        scores=scores,
        eps=eps,
        correction=correction,
    )
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_logsumexp_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    sharpness: ArrayLike = 1.0,
) -> Array:
    """Take each segment's smooth maximum, `log(mean(exp(sharpness * x))) / sharpness`.

    An empty segment gives 0. `sharpness` is as in [`jaxpool.logsumexp_pool`][].
    The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> segment_logsumexp_pool(jnp.array([1000.0, 3.0, 1000.0]), jnp.array([0, 1, 0]), 2)
        Array([1000.,    3.], dtype=float32)
    """
    pool = partial(pool_logsumexp, mask=mask, sharpness=sharpness)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_gem_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Array:
    """Take each segment's generalised mean. An empty segment gives 0.

    `p` and `eps` are as in [`jaxpool.gem_pool`][].
    The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> segment_gem_pool(jnp.array([1.0, 3.0, 7.0]), jnp.array([0, 1, 0]), 2, p=2)
        Array([5., 3.], dtype=float32)
    """
    pool = partial(pool_gem, mask=mask, p=p, eps=eps)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_median_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the median of the elements that share an id. An empty segment gives 0.

    Even counts, NaN and `ties` are as in [`jaxpool.median_pool`][].
    The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `x`, with length `num_segments` along `axis`. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> segment_median_pool(jnp.array([1, 9, 2, 4, 100]), jnp.array([0, 0, 0, 1, 1]), 2)
        Array([ 2., 52.], dtype=float32)
    """
    pool = partial(reductions.pool_median, mask=mask, ties=ties)
    return over_segments(pool, checks.real_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_first_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
) -> Array:
    """Take each segment's first element that counts, along `axis`. An empty segment gives 0.

    The arguments are those of [`jaxpool.segment_max_pool`][]. `x` may be complex too.

    Returns:
        The dtype and shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_first_pool(x, ids, 3)
        Array([5., 0., 1.], dtype=float32)
    """
    pool = partial(reductions.pool_end, mask=mask, last=False)
    return over_segments(pool, checks.numeric_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_last_pool(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
) -> Array:
    """Take each segment's last element that counts, along `axis`. An empty segment gives 0.

    The arguments are those of [`jaxpool.segment_max_pool`][]. `x` may be complex too.

    Returns:
        The dtype and shape of `x`, with length `num_segments` along `axis`.

    Examples:
        >>> x, ids = jnp.array([5.0, 1.0, 2.0, 7.0]), jnp.array([0, 2, 0, -1])
        >>> segment_last_pool(x, ids, 3)
        Array([2., 0., 1.], dtype=float32)
    """
    pool = partial(reductions.pool_end, mask=mask, last=True)
    return over_segments(pool, checks.numeric_array("x", x), segment_ids, num_segments, axis)


@site()
def segment_softmax(
    scores: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: SupportsIndex,
    *,
    axis: SupportsIndex = 0,
    mask: ArrayLike | None = None,
) -> Array:
    """Take the softmax of the scores within each segment: the weights of graph attention.

    An element that does not count gets 0, and may hold NaN. A score of minus infinity gets 0 too,
    even if its segment has no other. To pool by these weights at once, pass `scores` to
    [`jaxpool.segment_avg_pool`][]. The other arguments are those of [`jaxpool.segment_max_pool`][].

    Returns:
        The shape of `scores`. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> segment_softmax(jnp.array([1e4, 3.0, 1e4, jnp.nan]), jnp.array([0, 1, 0, -1]), 2)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    pool = partial(reductions.pool_softmax, mask=mask)
    return over_segments(
        pool, checks.real_numbers("scores", scores), segment_ids, num_segments, axis
    )
