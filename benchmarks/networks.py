"""What `swap_pools` does to a whole training step of networks that use Flax's pools."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxpool
from benchmarks import zoo
from benchmarks.measure import Bench, calling
from benchmarks.report import Row, size_name


def training_step(
    apply: Callable[..., Any], wrap: Callable[[Any], Any] = lambda loss: loss
) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """`step(variables, state, x)`, of SGD with momentum, and a maker of its first state."""
    optimizer = optax.sgd(0.01, momentum=0.9)

    def step(variables: Any, state: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            logits, changed = apply(
                variables | {"params": params}, x, mutable="batch_stats", rngs=jax.random.key(0)
            )
            logits, labels = logits.astype("float32"), jnp.arange(len(x)) % 10
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        grads, changed = jax.grad(wrap(loss), has_aux=True)(variables["params"])
        updates, state = optimizer.update(grads, state)
        return changed | {"params": optax.apply_updates(variables["params"], updates)}, state

    return step, lambda variables: optimizer.init(variables["params"])


def training_steps(bench: Bench) -> Iterator[Row]:
    """A whole training step with Flax's pools, as it is and under `swap_pools`"""
    for name, model, shape in [
        ("VGG", zoo.VGG(((32, 2), (64, 2), (128, 2))), (16, 64, 64, 3)),
        ("VGG, uneven widths", zoo.VGG(((20, 2), (50, 2), (100, 2))), (16, 64, 64, 3)),
        ("IMPALA", zoo.Impala(), (64, 64, 64, 3)),
        ("U-Net", zoo.UNet((16, 32, 64)), (4, 64, 64, 3)),
        ("ResNet-18", zoo.ResNet18(), (8, 224, 224, 3)),
        ("average pools", zoo.Stack(zoo.plain_block, depth=1), (16, 64, 64, 3)),
        ("normalised after ReLU", zoo.Stack(zoo.normalised_after_relu), (8, 64, 64, 3)),
    ]:
        x = bench.input(shape)
        variables = jax.jit(model.init)(jax.random.key(0), x)
        turns, temporary, seconds = {}, {}, {}
        for way, apply in {
            "Flax": model.apply,
            "pools": jaxpool.swap_pools(model.apply, activations=False),
            "swapped": jaxpool.swap_pools(model.apply),
        }.items():
            step, first_state = training_step(apply)
            arguments = variables, first_state(variables), x
            jax.clear_caches()
            start = time.perf_counter()
            compiled = jax.jit(step).lower(*arguments).compile()
            seconds[way] = time.perf_counter() - start
            temporary[way] = compiled.memory_analysis().temp_size_in_bytes / 1e6
            turns[way] = calling(compiled, *arguments)
        ms = bench.race(turns)
        yield {
            "case": f"{name}, {size_name(x.shape)}",
            "swapped ms": ms["swapped"],
            "vs Flax": ms["Flax"] / ms["swapped"],
            "pools alone vs Flax": ms["Flax"] / ms["pools"],
            "temporary MB": temporary["swapped"],
            "with pools alone": temporary["pools"],
            "Flax's": temporary["Flax"],
            "compile time over pools alone": seconds["swapped"] / seconds["pools"],
        }
