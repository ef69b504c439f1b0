"""Each global and segment pool, beside the plain and numerically safe expression for it in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, ops

import jaxpool

Array = jax.Array
Pair = tuple[Callable[..., Array], Callable[..., Array]]


def _per_segment(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 1))


def _sizes(ids: Array, count: int) -> Array:
    return ops.segment_sum(jnp.ones_like(ids), ids, count)


def _mean(x: Array, ids: Array, count: int) -> Array:
    sizes = jnp.maximum(_sizes(ids, count), 1).astype(x.dtype)
    return ops.segment_sum(x, ids, count) / _per_segment(sizes, x)


def _peak(x: Array, ids: Array, count: int) -> Array:
    peak = ops.segment_max(lax.stop_gradient(x), ids, count)
    return jnp.where(jnp.isfinite(peak), peak, 0)


def _statistics(x: Array, ids: Array, count: int) -> Array:
    mean = _mean(x, ids, count)
    return jnp.stack([mean, jnp.sqrt(_mean((x - mean[ids]) ** 2, ids, count) + 1e-5)])


def _logsumexp(x: Array, ids: Array, count: int) -> Array:
    peak = _peak(x, ids, count)
    mean = _mean(jnp.exp(x - peak[ids]), ids, count)
    return peak + jnp.log(jnp.where(mean == 0, 1, mean))


def _gem(x: Array, ids: Array, count: int) -> Array:
    x = jnp.maximum(x, 1e-6)
    peak = _peak(x, ids, count)
    mean = _mean((x / peak[ids]) ** 3, ids, count)
    return peak * jnp.where(mean == 0, 1, mean) ** (1 / 3)


def _median(x: Array, ids: Array, count: int) -> Array:
    ordered = lax.sort((jnp.broadcast_to(_per_segment(ids, x), x.shape), x), 0, num_keys=2)[1]
    sizes = _sizes(ids, count)
    low, high = (ordered[jnp.cumsum(sizes) - sizes + (sizes - less) // 2] for less in (1, 0))
    return jnp.where(_per_segment(sizes, x) > 0, (low + high) / 2, 0)


def _end(find: Callable[..., Array], x: Array, ids: Array, count: int) -> Array:
    return x.at[find(jnp.arange(len(x)), ids, count)].get(mode="fill", fill_value=0)


def _softmax(scores: Array, ids: Array, count: int) -> Array:
    weights = jnp.exp(scores - _peak(scores, ids, count)[ids])
    return weights / ops.segment_sum(weights, ids, count)[ids]


def _attention(pair: tuple[Array, Array], ids: Array, count: int) -> Array:
    return ops.segment_sum(pair[0] * _softmax(pair[1], ids, count), ids, count)


# Each takes `(x, ids, count)`. For attention, `x` is a pair of values and scores.
SEGMENT: dict[str, Pair] = {
    "sum": (jaxpool.segment_sum_pool, ops.segment_sum),
    "mean": (jaxpool.segment_avg_pool, _mean),
    "max": (jaxpool.segment_max_pool, ops.segment_max),
    "min": (jaxpool.segment_min_pool, ops.segment_min),
    "statistics": (lambda *a: jnp.stack(jaxpool.segment_stats_pool(*a)), _statistics),
    "log-sum-exp": (jaxpool.segment_logsumexp_pool, _logsumexp),
    "GeM": (jaxpool.segment_gem_pool, _gem),
    "median": (jaxpool.segment_median_pool, _median),
    "first": (jaxpool.segment_first_pool, functools.partial(_end, ops.segment_min)),
    "last": (jaxpool.segment_last_pool, functools.partial(_end, ops.segment_max)),
    "softmax": (jaxpool.segment_softmax, _softmax),
    "attention": (lambda a, *b: jaxpool.segment_avg_pool(a[0], *b, scores=a[1]), _attention),
}


def _token(x: Array, mask: Array, *, last: bool) -> Array:
    place = x.shape[1] - 1 - mask[:, ::-1].argmax(1) if last else mask.argmax(1)
    return jnp.where(mask.any(1), jnp.take_along_axis(x, place[:, None], 1)[:, 0], 0)


def _attended(pair: tuple[Array, Array], mask: Array) -> Array:
    weights = jax.nn.softmax(pair[1], 1, where=mask)
    return (weights * jnp.where(mask, pair[0], 0)).sum(1)


def _log_mean_exp(x: Array, mask: Array) -> Array:
    return jax.nn.logsumexp(x, 1, where=mask) - jnp.log(mask.sum(1, x.dtype))


def _along_rows(pool: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, mask: pool(x, 1, mask=mask)


# Each takes `(x, mask)`, for a padded batch of sequences.
GLOBAL: dict[str, Pair] = {
    "sum": (_along_rows(jaxpool.global_sum_pool), lambda x, mask: x.sum(1, where=mask)),
    "min": (
        _along_rows(jaxpool.global_min_pool),
        lambda x, mask: x.min(1, where=mask, initial=jnp.inf),
    ),
    "log-sum-exp": (_along_rows(jaxpool.global_logsumexp_pool), _log_mean_exp),
    "median": (
        _along_rows(jaxpool.global_median_pool),
        lambda x, mask: jnp.nanmedian(jnp.where(mask, x, jnp.nan), 1),
    ),
    "first": (_along_rows(jaxpool.global_first_pool), functools.partial(_token, last=False)),
    "last": (_along_rows(jaxpool.global_last_pool), functools.partial(_token, last=True)),
    "attention": (
        lambda pair, mask: jaxpool.global_avg_pool(pair[0], 1, mask=mask, scores=pair[1]),
        _attended,
    ),
}
