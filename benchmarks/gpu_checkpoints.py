"""Steps with batch normalisation, compiled for an H100: what the swap and `jax.checkpoint` save.

Each cell is temporary memory / bytes moved, over those of the bare step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen

import jaxpool
from benchmarks import zoo
from benchmarks.compiled_cost import cost_of
from benchmarks.gpu_steps import compiled_step
from benchmarks.report import Row, size_name

_with_the_policy = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)


class Network(NamedTuple):
    kind: str
    build: Callable[..., linen.Module]
    shape: tuple[int, ...]
    # The most that the swap and the policy together may take, over the bare step.
    memory: float
    moved: float

    @property
    def name(self) -> str:
        return f"checkpointed step, {self.kind}, {size_name(self.shape)}"


NETWORKS = [
    Network("ResNet-50", zoo.ResNet50, (32, 224, 224, 3), 0.62, 1.15),
    Network("VGG with batch normalisation", zoo.NormalisedVGG, (64, 128, 128, 3), 0.5, 0.9),
]
# For each way: whether each block has a checkpoint, and what wraps the loss.
_WAYS: dict[str, tuple[bool, Callable[[Any], Any]]] = {
    "bare": (False, lambda loss: loss),
    "the swap": (False, jaxpool.swap_pools),
    "the policy": (False, _with_the_policy),
    "both": (False, lambda loss: _with_the_policy(jaxpool.swap_pools(loss))),
    "a checkpoint per block": (True, lambda loss: loss),
}


def measure(network: Network) -> Row:
    x, costs, convolutions = jax.ShapeDtypeStruct(network.shape, "float32"), {}, {}
    for way, (is_checkpointed, wrap) in _WAYS.items():
        model = network.build(is_checkpointed)
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        compiled = compiled_step(variables, x, model.apply, wrap)
        costs[way], convolutions[way] = cost_of(compiled), compiled.as_text().count("__cudnn$conv")
    bare = costs.pop("bare")
    ratios = {w: (c.temporary / bare.temporary, c.moved / bare.moved) for w, c in costs.items()}
    is_over = ratios["both"][0] > network.memory or ratios["both"][1] > network.moved
    is_over |= not 0 < convolutions["both"] <= convolutions["bare"]
    return {
        "case": network.name,
        "bare MB": bare.temporary / 1e6,
        **{way: f"{memory:.2f} / {moved:.2f}" for way, (memory, moved) in ratios.items()},
        "convolutions: bare, both, per block": ", ".join(
            str(convolutions[way]) for way in ("bare", "both", "a checkpoint per block")
        ),
        "limit": f"{network.memory}; {network.moved}" + " EXCEEDED" * is_over,
    }
