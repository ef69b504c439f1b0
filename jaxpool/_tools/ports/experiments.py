"""The runs of both sides that tell the causes of a difference apart."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpool._arguments import dtypes
from jaxpool._tools.ports.differences import MOST_ROUNDING, Compared, compared, differing
from jaxpool._tools.ports.inputs import (
    Inputs,
    data_positions,
    float_positions,
    input_name,
    jittered,
    widened,
)
from jaxpool._tools.ports.jax_side import JaxSide, TracedSide
from jaxpool._tools.ports.outputs import Keys, output_name
from jaxpool._tools.ports.pairing import Pairs, pair_nodes, torchs_values
from jaxpool._tools.ports.recording import Node
from jaxpool._tools.ports.tolerances import Tolerances, relative_error
from jaxpool._tools.ports.torch_side import TorchSide

# Shifted windows often hold the same maximum by chance, so a place must agree this many times.
_SAMPLES_PER_PLACE = 64


class Paired(NamedTuple):
    """A recording of both sides."""

    pairs: Pairs
    ours: list[Node]
    # torch's node for each output.
    returned: list[Node | None]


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

    @functools.cached_property
    def _as_declared(self) -> tuple[JaxSide, list[np.ndarray]]:
        side = JaxSide(self.jax_fn, self.channels_last, list(self.torchs_outputs))
        return side, side.outputs(self.inputs, wide=False)

    @functools.cached_property
    def unmoved(self) -> list[Keys]:
        """The outputs that have torch's layout in spite of `channels_last`, as tokens do."""
        pairs = zip(self.torchs_outputs.items(), self._as_declared[1], strict=True)
        return [
            path
            for (path, theirs), ours in pairs
            if self.channels_last and ours.ndim > 2
            if 10 * relative_error(np.moveaxis(ours, 1, -1), theirs) < relative_error(ours, theirs)
        ]

    @property
    def _jax(self) -> JaxSide:
        return self._as_declared[0]._replace(unmoved=self.unmoved)

    @functools.cached_property
    def outputs(self) -> list[Compared]:
        def ours(wide: bool) -> list[np.ndarray]:
            if wide or self.unmoved:
                return self._jax.outputs(self.inputs, wide)
            return self._as_declared[1]

        def theirs(wide: bool) -> list[np.ndarray]:
            by_path = self.torch.outputs(self.inputs, wide) if wide else self.torchs_outputs
            return list(by_path.values())

        return compared(list(map(output_name, self.torchs_outputs)), ours, theirs, self.tolerances)

    @functools.cached_property
    def _cotangents(self) -> dict[Keys, np.ndarray]:
        # Multiples of 1/8 are exact in every float dtype, so both sides get the same cotangent.
        rng = np.random.default_rng(0)
        return {
            path: np.asarray(rng.integers(4, 17, y.shape) / 8, np.float32)
            for path, y in self.torchs_outputs.items()
            if dtypes.is_float(y.dtype) and float_positions(self.inputs)
        }

    @functools.cached_property
    def gradients(self) -> list[Compared]:
        """Of each output by itself, in each float input, so that none can hide another."""
        names = [
            f"gradient in {input_name(position)}"
            + f" of {output_name(path)}" * (len(self._cotangents) > 1)
            for path in self._cotangents
            for position in float_positions(self.inputs)
        ]
        ours = functools.partial(self._jax.gradients, self.inputs, self._cotangents)
        theirs = functools.partial(self.torch.gradients, self.inputs, self._cotangents)
        return compared(names, ours, theirs, self.tolerances) if names else []

    def gradients_at_torchs_values(self) -> list[Compared]:
        """The gradients, once each JAX node that matches one of torch's has torch's exact value.

        Rounding then cannot decide a tie or a kink differently on the two sides.
        """
        if self.traced is None:
            return self.gradients
        side = self.traced.with_values(torchs_values(self.paired(wide=False).pairs))
        again = side.gradients(self.inputs, self._cotangents, wide=False)
        pairs = zip(self.gradients, again, strict=True)
        return [dataclasses.replace(gradient, ours=ours) for gradient, ours in pairs]

    def wrong(self, results: list[Compared]) -> list[Compared]:
        """The results that differ by more than rounding explains."""
        return [result for result in differing(results) if not self._is_rounding(result, results)]

    def _is_rounding(self, result: Compared, results: list[Compared]) -> bool:
        is_final = self.tolerances != (None, None) or not dtypes.is_float(result.theirs.dtype)
        if is_final or result.wide_sizes is None or not result.shrinks or self.port_is_narrower:
            return False
        difference, size = result.sizes
        if 1000 * result.wide_sizes[1] < difference:
            # It is 0 in exact arithmetic, as the mean of a normalised array is. So it has no size.
            size = max(other.sizes[1] for other in results if other.theirs.size) / 1000
        return difference < MOST_ROUNDING * size

    @functools.cached_property
    def port_is_narrower(self) -> bool:
        return self.traced is not None and self.ports_epsilon > self.torchs_epsilon

    @functools.cached_property
    def ports_epsilon(self) -> float:
        return float(jnp.finfo(self.traced.coarsest()).eps) if self.traced else 0.0

    @functools.cached_property
    def torchs_epsilon(self) -> float:
        return self.torch.epsilon(self.inputs)

    @functools.cached_property
    def traced(self) -> TracedSide | None:
        return self._jax.traced(self.inputs)

    def paired(self, *, wide: bool) -> Paired:
        """This is not cached, since a large model's recording takes gigabytes."""
        theirs, returned = self.torch.nodes(self.inputs, wide)
        ours = self.traced.nodes(wide) if self.traced else []
        return Paired(pair_nodes(theirs, ours, self.tolerances), ours, returned)

    def other_layout_agrees(self) -> bool:
        if all(array.ndim < 3 for array in (*self.inputs, *self.torchs_outputs.values())):
            return False
        # A function may well refuse a layout that it was not written for.
        with contextlib.suppress(Exception):
            other = dataclasses.replace(self, channels_last=not self.channels_last)
            is_finite = any(np.isfinite(result.theirs).any() for result in other.outputs)
            return is_finite and not other.wrong(other.outputs)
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

    def jittered_gradients_agree(self, gradient: Compared) -> bool:
        """They may still differ by rounding, unless `gradient` itself may differ only by that."""
        allowed = 0 if gradient.shrinks else min(gradient.error, 1) / 1000
        # Half floats have too few values to break every tie, so try float32 first.
        has_halves = any(self.inputs[i].dtype.itemsize < 4 for i in float_positions(self.inputs))
        starts = [widened(self.inputs)] * (has_halves and not gradient.shrinks) + [self.inputs]
        rng = np.random.default_rng(0)
        for other in (self._on(jittered(x, rng)) for x in starts for _ in range(3)):
            # A function may refuse float32, or values that it was not given.
            with contextlib.suppress(Exception):
                found = other.gradients_at_torchs_values()
                differ = any(result.differs and not result.error < allowed for result in found)
                if not differ and any(np.isfinite(result.theirs).any() for result in found):
                    return True
        return False

    def _on(self, inputs: Inputs) -> "Experiment":
        return dataclasses.replace(self, inputs=inputs)
