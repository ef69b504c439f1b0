"""Whole training steps, compiled for an H100: `swap_pools` over Flax's own pools and ReLUs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen

import jaxpool
from benchmarks import zoo
from benchmarks.compiled_cost import FOR_COUNTING, compile_for, cost_of
from benchmarks.networks import training_step
from benchmarks.report import Row, size_name

# Tuning needs a device. Without it, products go to cuBLAS, and cuDNN asks for no scratch memory.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Network(NamedTuple):
    kind: str
    model: linen.Module
    shape: tuple[int, ...]
    # The most that is allowed, over Flax's.
    memory: float
    moved: float
    dtypes: tuple[str, ...] = ("float32",)
    # The network written with jaxpool's pools. If there is none, `model` is swapped.
    ours: linen.Module | None = None

    @property
    def name(self) -> str:
        return f"step, {self.kind}, {size_name(self.shape)}"


def networks() -> Iterator[Network]:
    both, images = ("float32", "bfloat16"), (64, 128, 128, 3)
    one_per_pool = zoo.VGG(((64, 1), (128, 1), (256, 1)))
    yield Network("VGG-16", zoo.VGG16, (32, 224, 224, 3), 0.36, 0.78, both)
    yield Network("IMPALA encoder", zoo.Impala(has_head=False), (256, 64, 64, 3), 0.43, 0.77, both)
    yield Network("U-Net", zoo.UNet(), (8, 256, 256, 3), 0.57, 1.0, both)
    yield Network("a convolution per pool", one_per_pool, images, 0.26, 0.5, both)
    yield Network("the same in 1-D", one_per_pool, (64, 16384, 3), 0.26, 0.5)
    yield Network("the same in 3-D", one_per_pool, (8, 48, 48, 48, 3), 0.3, 0.5)
    leaky = zoo.VGG(((33, 2), (51, 2), (99, 2)), activation=linen.leaky_relu)
    yield Network("leaky slopes, odd lengths", leaky, (31, 151, 151, 3), 0.43, 0.72)
    yield Network("concatenated branches", zoo.Inception(), images, 0.36, 0.66)
    dropout = zoo.Stack(zoo.block_with_dropout, linen.max_pool)
    yield Network("dropout", dropout, images, 0.47, 0.69)
    yield Network("text", zoo.TextCNN(), (256, 512, 128), 0.2, 0.69)
    yield Network("average pools", zoo.Stack(zoo.plain_block, depth=1), images, 0.57, 1.02)
    bottlenecks = zoo.Stack(zoo.inverted_bottleneck, depth=1)
    yield Network("inverted bottlenecks", bottlenecks, (16, 128, 128, 3), 0.57, 1.06)
    yield Network("ResNet-18", zoo.ResNet18(), (32, 224, 224, 3), 1.025, 1.0)
    yield Network("normalised, average pools", zoo.Stack(zoo.normalised_block), images, 1.02, 1.0)
    # The normalisation keeps each ReLU's output, so the bits come on top.
    yield Network("normalised after ReLU", zoo.Stack(zoo.normalised_after_relu), images, 1.02, 1.03)
    for ties, is_normalised in [("split", False), ("first", True)]:
        pool = functools.partial(jaxpool.global_max_pool, ties=ties)
        ours, theirs = (zoo.PointNet(each, is_normalised) for each in (pool, jnp.max))
        kind = f"{'normalised ' * is_normalised}PointNet with global_max_pool, {ties}"
        yield Network(kind, theirs, (64, 2048, 3), 1.02, 1.05, ours=ours)


def compiled_step(variables: Any, x: jax.ShapeDtypeStruct, *loss: Any) -> Any:
    """`loss` holds the arguments of `training_step`."""
    step, first_state = training_step(*loss)
    arguments = variables, jax.eval_shape(first_state, variables), x
    return compile_for("H100", step, arguments, _OPTIONS | FOR_COUNTING["H100"])


def measure(network: Network, dtype: str) -> Row:
    model, x = network.model, jax.ShapeDtypeStruct(network.shape, dtype)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    apply = network.ours.apply if network.ours else jaxpool.swap_pools(model.apply)
    ours, flax = (cost_of(compiled_step(variables, x, f)) for f in (apply, model.apply))
    memory, moved = ours.temporary / flax.temporary, ours.moved / flax.moved
    is_over = memory > network.memory or moved > network.moved
    return {
        "case": network.name,
        "dtype": dtype,
        "temporary MB": ours.temporary / 1e6,
        "Flax's": flax.temporary / 1e6,
        "memory over Flax's": memory,
        "bytes moved over Flax's": moved,
        "limit": f"{network.memory}; {network.moved}" + " EXCEEDED" * is_over,
    }
