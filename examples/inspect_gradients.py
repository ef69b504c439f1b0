"""Find out why a network does not learn, and draw its gradient. Then see a pool's two gradients."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from matplotlib.figure import Figure

import jaxpool
import jaxpool.nnx


class Net(linen.Module):
    activation: str
    gain: float

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weights = linen.initializers.variance_scaling(self.gain, "fan_in", "normal")
        for _ in range(14):
            x = getattr(linen, self.activation)(linen.Dense(64, kernel_init=weights)(x))
        return linen.Dense(2)(x)


def diagnose(model: Net) -> jaxpool.GradientReport:
    points = jax.random.normal(jax.random.key(0), (256, 4))
    labels = (points[:, 0] * points[:, 1] > 0).astype(int)

    def loss(variables: dict) -> jax.Array:
        logits = model.apply(variables, points)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(variables: dict) -> dict:
        return jax.tree.map(lambda w, grad: w - 0.02 * grad, variables, jax.grad(loss)(variables))

    variables = model.init(jax.random.key(1), points)
    report = jaxpool.gradient_report(loss, variables)
    for _ in range(300):
        variables = step(variables)
    print(f"{model.activation}: loss {report.loss:.3f} before and {loss(variables):.3f} after")
    return report


def show_both_gradients() -> None:
    """One has the shape of a pool's input, the other of its output."""
    np.set_printoptions(precision=4, suppress=True, linewidth=100)

    # A layer: ask for its gradients. The loss makes grad_output equal to the output.
    x, layer = jnp.arange(1.0, 50.0).reshape(7, 7).T, jaxpool.nnx.LpPool(2, axes=(0, 1), p=3)
    by_path = jaxpool.nnx.layer_gradients(lambda layer: (layer(x) ** 2).sum() / 2, layer)
    ((grad_input, grad_output),) = by_path[()]
    print(f"Lp pool: grad_output {grad_output.shape}\n{grad_output}")
    print(f"Lp pool: grad_input {grad_input.shape}; no window holds the last row or column")
    print(grad_input)

    # A function: watch it with a hook.
    def watch(grad_input: jax.Array, grad_output: jax.Array, x: jax.Array) -> None:
        print(f"1-D max pool: grad_input {grad_input.shape}, grad_output {grad_output.shape}")
        jax.debug.print("first example:\n  x {}\n  grad_input {}", x[0, 0], grad_input[0, 0])

    pool = jaxpool.backward_hook(lambda x: jaxpool.max_pool(x, 2, axes=-1), watch)
    jax.jit(jax.grad(lambda x: pool(x).sum()))(jax.random.normal(jax.random.key(0), (40, 1, 13)))
    jax.effects_barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="gradients.png")
    output = parser.parse_args().output

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    models = Net("sigmoid", gain=1), Net("tanh", gain=1.5)
    for model, ax in zip(models, figure.subplots(1, 2, sharey=True), strict=True):
        report = diagnose(model)
        print(report if report.findings() else "No findings.", end="\n\n")
        report.plot(ax).set_title(model.activation)
    figure.savefig(output)
    print(f"Wrote {output}\n")
    show_both_gradients()


if __name__ == "__main__":
    main()
