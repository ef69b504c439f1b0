"""An unedited Flax model, before and after one line gives it jaxpool's pools."""

import timeit
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax import Array

import jaxpool


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (16, 32):
            x = nn.max_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (3, 3), (2, 2), "SAME")
        return nn.Dense(10)(x.mean((1, 2)))


images = jax.random.normal(jax.random.key(0), (16, 64, 64, 3))
variables = Net().init(jax.random.key(1), images)


def measure(name: str, apply: Callable[..., Array]) -> None:
    def loss(variables: Any, images: Array) -> Array:
        return (apply(variables, images) ** 2).mean()

    step = jax.jit(jax.value_and_grad(loss))
    value, _ = step(variables, images)
    times = timeit.repeat(lambda: jax.block_until_ready(step(variables, images)), number=1)
    saved = jaxpool.saved_for_backward(loss, variables, images).nbytes
    print(
        f"{name:8} loss {value:.4f}, step {min(times) * 1e3:5.1f} ms, saved {saved / 1e6:4.1f} MB"
    )


measure("Flax", Net().apply)
measure("swapped", jaxpool.swap_pools(Net().apply))
