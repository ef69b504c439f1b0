"""What people write without jaxpool, for the pools that Flax lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

import jaxpool

Pool = Callable[[jax.Array], jax.Array]


def bound(pool: Callable[..., Any], window: tuple[int, int, int], **options: Any) -> Pool:
    """One of our pools or Flax's, on images."""
    size, stride, pad = window
    return lambda x: pool(x, (size, size), (stride, stride), ((pad, pad),) * 2, **options)


def global_gem(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.mean(jnp.maximum(x, 1e-6) ** 3.0, axes) ** (1 / 3)


def lp(window: tuple[int, int, int], p: float) -> Pool:
    average = bound(linen.avg_pool, window)
    return lambda x: (average(jnp.abs(x) ** p) * window[0] ** 2) ** (1 / p)


def l2(window: tuple[int, int, int]) -> Pool:
    average = bound(jaxpool.avg_pool, window, count_include_pad=True)
    return lambda x: jnp.sqrt(window[0] ** 2 * average(x * x) + 1e-12)


def blur(x: jax.Array) -> jax.Array:
    """Three taps at a stride of 2."""
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    x = 0.25 * x[:, :-2:2] + 0.5 * x[:, 1:-1:2] + 0.25 * x[:, 2::2]
    return 0.25 * x[:, :, :-2:2] + 0.5 * x[:, :, 1:-1:2] + 0.25 * x[:, :, 2::2]


def unpool(y: jax.Array, indices: jax.Array, lengths: tuple[int, int]) -> jax.Array:
    batch, channels = len(y), y.shape[-1]
    places = jnp.arange(batch)[:, None, None, None], indices, jnp.arange(channels)
    flat = jnp.zeros((batch, lengths[0] * lengths[1], channels), y.dtype).at[places].set(y)
    return flat.reshape(batch, *lengths, channels)


def pool_and_unpool(window: tuple[int, int, int], unpool: Callable[..., jax.Array]) -> Pool:
    pool = bound(jaxpool.max_pool_with_indices, window)
    return lambda x: unpool(*pool(x), x.shape[1:3])


def weighted_mean(
    x: jax.Array, axes: tuple[int, ...], weights: jax.Array | None, keepdims: bool = False
) -> jax.Array:
    if weights is None:
        return x.mean(axes, keepdims=keepdims)
    return (weights * x).sum(axes, keepdims=keepdims) / weights.sum(axes, keepdims=keepdims)


def statistics(x: jax.Array, axes: tuple[int, ...], weights: jax.Array | None) -> jax.Array:
    mean = weighted_mean(x, axes, weights, keepdims=True)
    variance = weighted_mean((x - mean) ** 2, axes, weights)
    return jnp.stack([mean.squeeze(axes), jnp.sqrt(variance + 1e-5)])


def our_statistics(x: jax.Array, axes: tuple[int, ...], weights: jax.Array | None) -> jax.Array:
    """As one array, like `statistics`."""
    return jnp.stack(jaxpool.global_stats_pool(x, axes, weights=weights))
