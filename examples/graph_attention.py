"""Train a small graph attention network to read a colour off graphs that this script makes.

Every node has one of four colours, and two nodes are marked. A graph's class is the colour that
the marked nodes hear most from. The colours of the whole graph say nothing of that, so the
network must pass messages along the edges, and then attend to the marked nodes.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpool

COLOURS, WIDTH, HEADS = 4, 32, 4
# A batch has this many graphs, and is padded to this many nodes and edges.
GRAPHS, NODES, EDGES = 32, 640, 1920


class Batch(NamedTuple):
    """Graphs packed into one. In the padding, a node's graph and an edge's receiver are -1."""

    features: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    graph_of_node: np.ndarray
    labels: np.ndarray


def make_graph(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int]:
    """Each node's features, the three nodes that it hears from, and the class."""
    size, label = rng.integers(12, 21), rng.integers(COLOURS)
    colours = rng.permutation(np.arange(size) % COLOURS)
    heard = rng.integers(size, size=(size, 3))
    is_marked = np.arange(size) < 2
    heard[is_marked, :2] = rng.choice(np.flatnonzero(colours == label), (2, 2))
    return np.column_stack([np.eye(COLOURS)[colours], is_marked]), heard, label


def make_batch(rng: np.random.Generator) -> Batch:
    features, heard, labels = zip(*(make_graph(rng) for _ in range(GRAPHS)), strict=True)
    sizes = list(map(len, features))
    starts = np.cumsum(sizes) - sizes
    senders = np.concatenate([own + start for own, start in zip(heard, starts, strict=True)])

    def padded(ids: np.ndarray, length: int, fill: int) -> np.ndarray:
        return np.pad(ids, (0, length - len(ids)), constant_values=fill).astype(np.int32)

    return Batch(
        np.pad(np.concatenate(features), [(0, NODES - sum(sizes)), (0, 0)]).astype(np.float32),
        padded(senders.ravel(), EDGES, 0),
        padded(np.repeat(np.arange(sum(sizes)), 3), EDGES, -1),
        padded(np.repeat(np.arange(GRAPHS), sizes), NODES, -1),
        np.array(labels, np.int32),
    )


class GraphAttention(nnx.Module):
    """After Veličković and others, "Graph Attention Networks", with a residual connection."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.value = nnx.LinearGeneral(WIDTH, (HEADS, WIDTH // HEADS), rngs=rngs)
        self.as_sender, self.as_receiver = (nnx.Linear(WIDTH, HEADS, rngs=rngs) for _ in range(2))

    def __call__(self, x: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        scores = nnx.leaky_relu(self.as_sender(x)[senders] + self.as_receiver(x)[receivers], 0.2)
        attention = jaxpool.segment_softmax(scores, receivers, x.shape[0])
        messages = attention[..., None] * self.value(x)[senders]
        heard = jaxpool.segment_sum_pool(messages, receivers, x.shape[0])
        return x + nnx.elu(heard.reshape(x.shape))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(COLOURS + 1, WIDTH, rngs=rngs)
        self.layers = nnx.List(GraphAttention(rngs) for _ in range(2))
        self.gate = nnx.Linear(WIDTH, 1, rngs=rngs)
        self.classify = nnx.Linear(WIDTH, COLOURS, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        x = self.embed(batch.features)
        for layer in self.layers:
            x = layer(x, batch.senders, batch.receivers)
        readout = jaxpool.segment_avg_pool(x, batch.graph_of_node, GRAPHS, scores=self.gate(x))
        return self.classify(readout)


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


@nnx.jit
def accuracy(model: Network, batch: Batch) -> jax.Array:
    return jnp.mean(model(batch).argmax(-1) == batch.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    rng, model = np.random.default_rng(0), Network(nnx.Rngs(0))
    held_out = [make_batch(rng) for _ in range(16)]
    print(f"accuracy before training: {np.mean([accuracy(model, b) for b in held_out]):.1%}")
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    for step in range(1, args.steps + 1):
        loss = train_step(model, optimizer, make_batch(rng))
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}")
    print(f"held-out accuracy: {np.mean([accuracy(model, b) for b in held_out]):.1%}")


if __name__ == "__main__":
    main()
