"""Small CNNs in ONNX: their nodes and onnxruntime's time, with jaxpool's pools and with Flax's.

Run it as `python -m benchmarks.onnx_export`. It needs the `onnx` extra.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import onnxruntime
from flax import nnx

import jaxpool
from benchmarks.timing import Turn, activations, turn
from jaxpool.onnx import to_onnx

Pool = Callable[[jax.Array], jax.Array]

_ROUNDS = 40
_INPUT = (8, 64, 64, 3)


def _pools(name: str, size: int, stride: int, padding: str) -> tuple[Pool, Pool]:
    window = {"window_shape": (size, size), "strides": (stride, stride), "padding": padding}
    # Flax's function is looked up late, because jax2onnx replaces it while it converts.
    return (
        functools.partial(getattr(jaxpool, name), **window),
        lambda x: getattr(nnx, name)(x, **window),
    )


# For each network, the pool after its convolutions: jaxpool's, and Flax's.
NETWORKS = {
    "max 2x2": _pools("max_pool", 2, 2, "VALID"),
    "max 3x3, stride 2": _pools("max_pool", 3, 2, "SAME"),
    "max 5x5, stride 1": _pools("max_pool", 5, 1, "SAME"),
    "average 2x2": _pools("avg_pool", 2, 2, "VALID"),
    "average 3x3, stride 2": _pools("avg_pool", 3, 2, "SAME"),
}


def _network(pool: Pool, global_mean: Pool) -> nnx.Module:
    rngs, layers = nnx.Rngs(0), []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nnx.Conv(inputs, outputs, (3, 3), rngs=rngs), lambda x: nnx.relu(x), pool]
    return nnx.Sequential(*layers, global_mean, nnx.Linear(64, 10, rngs=rngs))


def converted(name: str, shape: tuple[int | str, ...]) -> tuple[Any, Any]:
    """The network with jaxpool's pools, and with Flax's."""
    ours, flaxs = NETWORKS[name]
    return (
        to_onnx(_network(ours, lambda x: jaxpool.global_avg_pool(x, (1, 2))), [shape]),
        jax2onnx.to_onnx(_network(flaxs, lambda x: jnp.mean(x, (1, 2))), [shape]),
    )


def _turn(model: Any) -> Turn:
    options = onnxruntime.SessionOptions()
    # Two sessions' idle threads would spin, and take each other's cores.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {session.get_inputs()[0].name: activations(_INPUT)}
    return turn(lambda: session.run(None, feed), lambda result: None, on_cpu=True)


def main() -> None:
    print(f"onnxruntime {onnxruntime.__version__}, one thread, input {_INPUT}\n")
    print("| Pool | Nodes | With Flax's | ms | With Flax's | Ratio |\n" + "|---" * 6 + "|")
    for name in NETWORKS:
        models = converted(name, ("B", *_INPUT[1:]))
        turns = [_turn(model) for model in models]
        rounds = [[take() for take in turns] for _ in range(_ROUNDS)]
        nodes = " | ".join(str(len(model.graph.node)) for model in models)
        times = " | ".join(f"{statistics.median(each):.2f}" for each in zip(*rounds, strict=True))
        ratio = statistics.median(ours / flaxs for ours, flaxs in rounds)
        print(f"| {name} | {nodes} | {times} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
