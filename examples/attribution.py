"""Guided backpropagation and Grad-CAM on an unedited CNN, whose ReLUs and pools are functions.

From Springenberg et al., "Striving for Simplicity", and Selvaraju et al., "Grad-CAM".
"""

import argparse
from collections.abc import Callable

import digits
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from matplotlib.figure import Figure

import jaxpool


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 8, (5, 5), rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), rngs=rngs)
        self.head = nnx.Linear(7 * 7 * 16, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for conv in (self.first, self.second):
            x = nnx.max_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def score(images: Array, model: Callable[[Array], Array], labels: Array) -> Array:
    return model(images)[jnp.arange(len(labels)), labels].sum()


@nnx.jit
def guided_backpropagation(model: Net, images: Array, labels: Array) -> Array:
    """Each ReLU passes on only the positive part of its gradient."""

    def positive_part(grad_input: Array, grad_output: Array, x: Array) -> Array:
        return jnp.maximum(grad_input, 0)

    guided = jaxpool.rewrite_gradients(
        model, lambda site: positive_part if site.kind == "relu" else None
    )
    return jax.grad(score)(images, guided, labels)


@nnx.jit
def grad_cam(model: Net, images: Array, labels: Array) -> Array:
    """The last ReLU's channels, each weighted by its mean gradient."""
    report = jaxpool.gradient_report(
        score, images, model, labels, select=lambda site: site.kind == "relu"
    )
    last = report.rows[-1]
    return nnx.relu((last.output * last.grad_output.mean((1, 2), keepdims=True)).sum(-1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="attribution.png")
    output = parser.parse_args().output

    model, (training, held_out) = Net(nnx.Rngs(0)), digits.load()
    digits.train(model, training, epochs=2)
    images, labels = (part[:5] for part in held_out)
    columns = {
        "digit": (images, "Greys"),
        "guided": (guided_backpropagation(model, images, labels), "RdBu_r"),
        "Grad-CAM": (grad_cam(model, images, labels), "inferno"),
    }

    figure = Figure(figsize=(4.2, 7), layout="constrained")
    for column, (title, (maps, colours)) in zip(
        figure.subplots(5, 3).T, columns.items(), strict=True
    ):
        column[0].set_title(title)
        for axes, heat in zip(column, maps, strict=True):
            peak = abs(heat).max()
            axes.imshow(heat, cmap=colours, vmin=-peak if title == "guided" else 0, vmax=peak)
            axes.axis("off")
    figure.savefig(output)
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
