"""DeepLIFT attributions for an unedited CNN, by hooks on its ReLUs and pools.

The batch is doubled: images first, then their baselines. Each hook replaces a gradient by a
multiplier `m`, such that `sum(m * (x - baseline))` is the same before and after the layer.
"""

import argparse

import digits
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from matplotlib.figure import Figure

import jaxpool


def pool(x: Array) -> Array:
    return nnx.max_pool(x, (3, 3), (2, 2), "SAME")


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 8, (5, 5), rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), rngs=rngs)
        self.head = nnx.Linear(7 * 7 * 16, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for conv in (self.first, self.second):
            x = pool(nnx.relu(conv(x)))
        return self.head(x.reshape(len(x), -1))


def multipliers(contributions: Array, x: Array) -> Array:
    change = jnp.subtract(*jnp.split(x, 2))
    return jnp.concatenate([contributions / jnp.where(change == 0, 1, change)] * 2)


def relu_hook(grad_input: Array, grad_output: Array, x: Array) -> Array:
    y, y_baseline = jnp.split(nnx.relu(x), 2)
    return multipliers(jnp.split(grad_output, 2)[0] * (y - y_baseline), x)


def pool_hook(grad_input: Array, grad_output: Array, x: Array) -> Array:
    """A rise goes to the image's winners; a fall to the baseline's, which lost in the image."""
    pooled, route = jax.vjp(pool, x)
    change = jnp.subtract(*jnp.split(pooled, 2))
    rise_and_fall = jnp.concatenate([jnp.maximum(change, 0), jnp.minimum(change, 0)])
    (routed,) = route(jnp.concatenate([jnp.split(grad_output, 2)[0]] * 2) * rise_and_fall)
    return multipliers(jnp.add(*jnp.split(routed, 2)), x)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="deeplift.png")
output = parser.parse_args().output

jax.config.update("jax_default_matmul_precision", "highest")
model, (training, held_out) = Net(nnx.Rngs(0)), digits.load()
digits.train(model, training, epochs=2)
hooks = {"relu": relu_hook, "max_pool": pool_hook}
hooked = jaxpool.rewrite_gradients(model, lambda site: hooks[site.kind])

images, labels = (part[:8] for part in held_out)
baselines = np.broadcast_to(training[0].mean(0), images.shape)
rows = np.arange(len(images))
grads = jax.jit(jax.grad(lambda x: hooked(x)[rows, labels].sum()))(
    np.concatenate([images, baselines])
)
attributions = np.asarray(grads[: len(images)]) * (images - baselines)

wanted = np.asarray(model(images) - model(baselines))[rows, labels]
got = attributions.sum((1, 2, 3))
for label, total, change in zip(labels, got, wanted, strict=True):
    print(f"digit {label}: attributions sum to {total:8.4f}; f(x) - f(baseline) = {change:8.4f}")
print(f"largest relative error: {np.abs(got / wanted - 1).max():.1e}")

figure = Figure(figsize=(10, 2.7), layout="constrained")
for (above, below), image, heat in zip(figure.subplots(2, 8).T, images, attributions, strict=True):
    above.imshow(image, cmap="Greys")
    below.imshow(heat, cmap="RdBu_r", vmin=-np.abs(heat).max(), vmax=np.abs(heat).max())
    above.axis("off"), below.axis("off")
figure.savefig(output)
print(f"wrote {output}")
