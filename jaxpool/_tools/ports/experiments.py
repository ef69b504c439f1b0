"""The runs of both sides that tell the causes of a difference apart."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxpool._tools.ports.differences import Compared, first_differing, results
from jaxpool._tools.ports.inputs import (
    Inputs,
    data_positions,
    float_positions,
    input_name,
    jittered,
    widened,
)
from jaxpool._tools.ports.jax_side import JaxSide, TracedSide
from jaxpool._tools.ports.matching import Matching
from jaxpool._tools.ports.outputs import Keys, output_name
from jaxpool._tools.ports.pairing import Pairs, pair_nodes, torchs_values
from jaxpool._tools.ports.recording import Node
from jaxpool._tools.ports.tolerances import Tolerances
from jaxpool._tools.ports.torch_side import TorchSide

# Shifted windows often hold the same maximum by chance, so a place must agree this many times.
_SAMPLES_PER_PLACE = 64
# An error in a node is not blamed for one more than this many times as large in an output, or in a
# gradient. The second is strict, since a gradient can differ with no error in any node.
_OUTPUT_GAIN, _GRADIENT_GAIN = 1000, 10


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Both functions on one set of inputs. Nothing runs until it is needed."""

    torch: TorchSide
    jax_fn: Any
    channels_last: bool
    tolerances: Tolerances
    inputs: Inputs

    @functools.cached_property
    def torchs_outputs(self) -> dict[Keys, np.ndarray]:
        return self.torch.outputs(self.inputs)

    @property
    def _jax(self) -> JaxSide:
        return JaxSide(self.jax_fn, self.channels_last, list(self.torchs_outputs))

    @functools.cached_property
    def outputs(self) -> list[Compared]:
        return results(
            list(map(output_name, self.torchs_outputs)),
            self._jax.outputs(self.inputs),
            list(self.torchs_outputs.values()),
            self.tolerances,
            lambda seed: list(self.torch.outputs(self.inputs, seed).values()),
        )

    @functools.cached_property
    def gradients(self) -> list[Compared]:
        return self._gradients(self._jax)

    def gradients_at_torchs_values(self) -> list[Compared]:
        """The gradients, once each JAX node that matches one of torch's has torch's exact value.

        Rounding then cannot decide a tie or a kink differently on the two sides.
        """
        if self._traced is None:
            return self.gradients
        return self._gradients(self._traced.with_values(torchs_values(self._pairs)))

    def _gradients(self, side: JaxSide) -> list[Compared]:
        positions, rng = float_positions(self.inputs), np.random.default_rng(0)
        if not positions:
            return []
        # Multiples of 1/8 are exact in every float dtype, so both sides get the same cotangent.
        cotangents = [
            np.asarray(rng.integers(4, 17, y.shape) / 8, np.float32)
            for y in self.torchs_outputs.values()
        ]
        in_torch = functools.partial(self.torch.gradients, self.inputs, cotangents)
        names = [f"gradient in {input_name(position)}" for position in positions]
        ours = side.gradients(self.inputs, cotangents)
        return results(names, ours, in_torch(), self.tolerances, in_torch)

    @functools.cached_property
    def _traced(self) -> TracedSide | None:
        return self._jax.traced(self.inputs)

    @functools.cached_property
    def _torchs_nodes(self) -> tuple[list[Node], list[Node | None]]:
        return self.torch.nodes(self.inputs)

    @functools.cached_property
    def _pairs(self) -> Pairs:
        ours = self._traced.nodes if self._traced else []
        return pair_nodes(self._torchs_nodes[0], ours, self.tolerances)

    def origin_of(self, output: Compared) -> tuple[Node, Node] | None:
        """The torch node and the JAX node at which the outputs start to differ."""
        if self._traced is None:
            return None
        returned = zip(self._torchs_nodes[1], self.outputs, strict=True)
        wrong = [node for node, result in returned if node and result.differs]
        matching = Matching(self._pairs, self._traced.nodes, output.error / _OUTPUT_GAIN)
        return matching.first_difference(wrong)

    def drift_behind(self, gradient: Compared) -> tuple[Node, Node] | None:
        """Where values part within the tolerance, by enough to explain the gradient's error."""
        if self._traced is None:
            return None
        matching = Matching(self._pairs, self._traced.nodes, gradient.error / _GRADIENT_GAIN)
        nodes = matching.first_difference([n for n in self._torchs_nodes[1] if n and n.is_data])
        return nodes if nodes and nodes[0] in matching.drifted else None

    def other_layout_agrees(self) -> bool:
        if all(array.ndim < 3 for array in (*self.inputs, *self.torchs_outputs.values())):
            return False
        # A function may well refuse a layout that it was not written for.
        with contextlib.suppress(Exception):
            other = dataclasses.replace(self, channels_last=not self.channels_last)
            is_finite = any(np.isfinite(result.theirs).any() for result in other.outputs)
            return is_finite and first_differing(other.outputs) is None
        return False

    def middles_agree(self, output: Compared) -> bool:
        """Whether a middle place agrees in every example and channel, also for shuffled inputs."""
        shape, position = output.theirs.shape, self.outputs.index(output)
        if math.prod(shape[2:]) <= 1 or not data_positions(self.inputs):
            return False
        middle = np.ix_(*([(n - 1) // 2, n // 2] for n in shape[2:]))

        def agreeing(result: Compared) -> np.ndarray:
            return np.asarray((result.excess <= 0).all((0, 1)))[middle]

        agreed, rng = agreeing(output), np.random.default_rng(0)
        runs = max(math.ceil(_SAMPLES_PER_PLACE / math.prod(shape[:2])) - 1, 1)
        # A function may refuse shuffled inputs, or give another shape for them.
        with contextlib.suppress(Exception):
            for _ in range(runs):
                if agreed.any():
                    other = self._on(jittered(self.inputs, rng, shuffle=True))
                    agreed &= agreeing(other.outputs[position])
            return bool(agreed.any())
        return False

    @property
    def _has_half_floats(self) -> bool:
        return any(self.inputs[i].dtype.itemsize < 4 for i in float_positions(self.inputs))

    def gradients_agree_in_float32(self) -> bool:
        """False if the inputs are not half floats."""
        return self._has_half_floats and self._gradients_agree_on(widened(self.inputs))

    def jittered_gradients_agree(self) -> bool:
        # Half floats have too few values to break every tie, so try float32 first.
        starts = [widened(self.inputs), self.inputs] if self._has_half_floats else [self.inputs]
        rng = np.random.default_rng(0)
        return any(self._gradients_agree_on(jittered(x, rng)) for x in starts for _ in range(3))

    def _gradients_agree_on(self, inputs: Inputs) -> bool:
        # A function may refuse float32, or values that it was not given.
        with contextlib.suppress(Exception):
            found = self._on(inputs).gradients_at_torchs_values()
            is_finite = any(np.isfinite(result.theirs).any() for result in found)
            return is_finite and first_differing(found) is None
        return False

    def _on(self, inputs: Inputs) -> "Experiment":
        return dataclasses.replace(self, inputs=inputs)
