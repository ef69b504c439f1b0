"""Networks as people write them in Flax, with Flax's pools. Each gives logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

Activation = Callable[[jax.Array], jax.Array]


def conv(x: jax.Array, features: int, size: int = 3, stride: int = 1, **options: Any) -> jax.Array:
    """In the dtype and the rank of `x`."""
    return linen.Conv(features, (size,) * (x.ndim - 2), stride, dtype=x.dtype, **options)(x)


def dense(x: jax.Array, features: int) -> jax.Array:
    return linen.Dense(features, dtype=x.dtype)(x)


def batch_norm(x: jax.Array) -> jax.Array:
    return linen.BatchNorm(use_running_average=False, dtype=x.dtype)(x)


def halved(x: jax.Array, pool: Callable[..., jax.Array] = linen.max_pool) -> jax.Array:
    return pool(x, (2,) * (x.ndim - 2), (2,) * (x.ndim - 2))


def logits(x: jax.Array) -> jax.Array:
    return dense(x.mean(range(1, x.ndim - 1)), 10)


class VGG(linen.Module):
    """Stages of convolutions, each as (features, how many), with a max pool after each stage."""

    stages: tuple[tuple[int, int], ...]
    hidden: tuple[int, ...] = ()
    activation: Activation = linen.relu

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, count in self.stages:
            for _ in range(count):
                x = self.activation(conv(x, features))
            x = halved(x)
        x = x.reshape(len(x), -1)
        for features in self.hidden:
            x = self.activation(dense(x, features))
        return dense(x, 10)


VGG16 = VGG(((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)), (4096, 4096))


class Impala(linen.Module):
    """The deep encoder of Espeholt and others, "IMPALA": few channels, and three 3x3 max pools."""

    # Without its dense layers, the logits are the means of its features.
    has_head: bool = True

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32, 32):
            x = linen.max_pool(conv(x, features), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                x += conv(linen.relu(conv(linen.relu(x), features)), features)
        x = linen.relu(x)
        if not self.has_head:
            return x.mean((1, 2))
        return dense(linen.relu(dense(x.reshape(len(x), -1), 256)), 10)


class UNet(linen.Module):
    """With no normalisation. Each pool's input is also concatenated on the way up."""

    widths: tuple[int, ...] = (32, 64, 128, 256)

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, features: int) -> jax.Array:
            return plain_block(plain_block(x, features), features)

        skips = []
        for features in self.widths:
            skips.append(block(x, features))
            x = halved(skips[-1])
        x = block(x, 2 * self.widths[-1])
        for features in reversed(self.widths):
            x = linen.ConvTranspose(features, (2, 2), (2, 2), dtype=x.dtype)(x)
            x = block(jnp.concatenate([skips.pop(), x], -1), features)
        return conv(x, 10, 1).mean((1, 2))


class Inception(linen.Module):
    """Branches that are concatenated, one of them behind a max pool at a stride of 1."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int) -> jax.Array:
            return linen.relu(conv(x, features, size))

        x = halved(unit(x, 64, 3))
        for width in (32, 48, 64):
            for _ in range(2):
                pooled = linen.max_pool(x, (3, 3), (1, 1), "SAME")
                branches = unit(x, width, 1), unit(unit(x, width, 1), 2 * width, 3)
                x = jnp.concatenate([*branches, unit(pooled, width, 1)], -1)
            x = linen.max_pool(x, (3, 3), (2, 2), "SAME")
        return logits(x)


class ResNet18(linen.Module):
    """One max pool, in its stem."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.max_pool(linen.relu(_unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for features in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = features // x.shape[-1]
            y = _unit(linen.relu(_unit(x, features, 3, stride)), features, 3)
            x = linen.relu(y + (x if stride == 1 else _unit(x, features, 1, stride)))
        return logits(x)


class ResNet50(linen.Module):
    """With `is_checkpointed`, each block is under `linen.remat`."""

    is_checkpointed: bool = False

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.max_pool(linen.relu(_unit(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, count in enumerate((3, 4, 6, 3)):
            for stride in [2 if stage else 1] + [1] * (count - 1):
                block = functools.partial(_bottleneck, features=64 << stage, stride=stride)
                x = _block(block, self.is_checkpointed)(x)
        return logits(x)


def _unit(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
    return batch_norm(conv(x, features, size, stride, padding=size // 2, use_bias=False))


def _bottleneck(x: jax.Array, features: int, stride: int) -> jax.Array:
    y = linen.relu(_unit(linen.relu(_unit(x, features, 1)), features, 3, stride))
    y = _unit(y, 4 * features, 1)
    return linen.relu(y + (x if x.shape == y.shape else _unit(x, 4 * features, 1, stride)))


class _Block(linen.Module):
    layers: Callable[[jax.Array], jax.Array]

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layers(x)


def _block(layers: Callable[[jax.Array], jax.Array], is_checkpointed: bool) -> linen.Module:
    return (linen.remat(_Block) if is_checkpointed else _Block)(layers)


class NormalisedVGG(linen.Module):
    """Each stage is a block, as in `ResNet50`."""

    is_checkpointed: bool = False

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def stage(x: jax.Array, features: int) -> jax.Array:
            return halved(normalised_block(normalised_block(x, features), features))

        for features in (64, 128, 256):
            x = _block(functools.partial(stage, features=features), self.is_checkpointed)(x)
        return logits(x)


class Stack(linen.Module):
    """Three stages of `depth` blocks, each `block(x, features)`, with a pool after each stage."""

    block: Callable[[jax.Array, int], jax.Array]
    pool: Callable[..., jax.Array] = linen.avg_pool
    depth: int = 2

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (32, 64, 128):
            for _ in range(self.depth):
                x = self.block(x, features)
            x = halved(x, self.pool)
        return logits(x)


def plain_block(x: jax.Array, features: int) -> jax.Array:
    return linen.relu(conv(x, features))


def normalised_block(x: jax.Array, features: int) -> jax.Array:
    return linen.relu(batch_norm(conv(x, features, use_bias=False)))


def normalised_after_relu(x: jax.Array, features: int) -> jax.Array:
    return batch_norm(plain_block(x, features))


def block_with_dropout(x: jax.Array, features: int) -> jax.Array:
    return linen.Dropout(0.2, deterministic=False)(plain_block(x, features))


def inverted_bottleneck(x: jax.Array, features: int) -> jax.Array:
    """As in MobileNetV2, but with no normalisation."""
    x = linen.relu6(conv(x, 4 * features, 1))
    x = linen.relu6(conv(x, 4 * features, feature_group_count=4 * features))
    return conv(x, features, 1)


class PoolFormer(linen.Module):
    """A transformer's blocks with an average pool in place of attention, here with ReLUs."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = conv(x, 128, 4, 4)
        for _ in range(4):
            y = linen.LayerNorm(dtype=x.dtype)(x)
            x += linen.avg_pool(y, (3, 3), padding="SAME") - y
            x += dense(linen.relu(dense(linen.LayerNorm(dtype=x.dtype)(x), 512)), 128)
        return logits(x)


class TextCNN(linen.Module):
    """Convolutions of several widths over a sequence, each pooled whole, with dropout."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        branches = [linen.relu(conv(x, 256, size, padding="VALID")) for size in (3, 4, 5)]
        x = jnp.concatenate([linen.max_pool(y, y.shape[1:2]) for y in branches], -1)
        return logits(linen.Dropout(0.5, deterministic=False)(x))


class PointNet(linen.Module):
    """The classifier of Qi and others: dense layers on each point, then `pool(x, 1)` over all."""

    pool: Callable[..., jax.Array]
    is_normalised: bool

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (64, 128, 1024):
            x = dense(x, features)
            x = linen.relu(batch_norm(x) if self.is_normalised else x)
        return dense(linen.relu(dense(self.pool(x, 1), 256)), 10)
