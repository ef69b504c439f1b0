"""Running the JAX function of a comparison on NumPy arrays in torch's layout."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._sites.calls import Call, Traced, trace
from jaxpool._sites.zeros import has_gradient
from jaxpool._tools.float64 import Widening, float_dtypes
from jaxpool._tools.ports.inputs import Inputs, float_positions, widened
from jaxpool._tools.ports.outputs import Keys, flatten, in_torchs_order
from jaxpool._tools.ports.recording import Node, Watching, jax_nodes


@jax.custom_jvp
def _replaced(y: Any, value: Any) -> Any:
    """`value`, with the gradient of `y`."""
    return value


_replaced.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class JaxSide(NamedTuple):
    fn: Callable[..., Any]
    channels_last: bool
    # Those of torch's outputs, in whose order this side gives its own.
    paths: Sequence[Keys]
    # The outputs that come in torch's layout, in spite of `channels_last`.
    unmoved: Collection[Keys] = ()

    def _moved(self, a: Any, source: int, target: int) -> Any:
        a = jnp.asarray(a)
        return jnp.moveaxis(a, source, target) if self.channels_last and a.ndim > 2 else a

    def _outputs(self, inputs: Sequence[Any]) -> list[Any]:
        # By default, a GPU or TPU multiplies with fewer bits.
        with jax.default_matmul_precision("highest"):
            result = Call(self.fn, [self._moved(x, 1, -1) for x in inputs], {}).run()
        pairs = zip(self.paths, in_torchs_order(flatten(result), self.paths), strict=True)
        outputs = (self._moved(y, 1 if path in self.unmoved else -1, 1) for path, y in pairs)
        return [jnp.stack([y.real, y.imag]) if jnp.iscomplexobj(y) else y for y in outputs]

    def outputs(self, inputs: Inputs, wide: bool) -> list[np.ndarray]:
        return _computed(self._outputs, inputs, wide)

    def gradients(
        self, inputs: Inputs, cotangents: dict[Keys, np.ndarray], wide: bool
    ) -> list[np.ndarray]:
        """For each output that has a cotangent, its gradient in each float input."""

        def weighted(path: Keys, *inputs: Any) -> Any:
            y = self._outputs(inputs)[self.paths.index(path)]
            return jnp.sum(y * cotangents[path].astype(y.dtype)) if has_gradient(y) else 0.0

        def every(inputs: Sequence[Any]) -> list[Any]:
            # A cotangent of zeros would not do for the other outputs: 0 times infinity is NaN.
            by_output = (
                jax.grad(functools.partial(weighted, path), positions) for path in cotangents
            )
            return [grad for grads in by_output for grad in grads(*inputs)]

        positions = float_positions(inputs)
        return _computed(every, inputs, wide)

    def traced(self, inputs: Inputs) -> "TracedSide | None":
        """`None` if the function needs concrete values."""
        given = [self._moved(x, 1, -1) for x in inputs]
        try:
            with jax.default_matmul_precision("highest"):
                traced = trace(self.fn, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given], {})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return None
        return TracedSide(self, traced, given)


def _computed(fn: Callable[[Any], list[Any]], inputs: Inputs, wide: bool) -> list[np.ndarray]:
    if not wide:
        return list(map(np.asarray, fn(inputs)))
    # A gradient is traced before it is widened, so it keeps its custom rules.
    try:
        # Traced on half floats, its constants would be rounded to those, which torch's are not.
        program = jax.make_jaxpr(fn)(widened(inputs))
    except TypeError:
        program = jax.make_jaxpr(fn)(inputs)
    arrays = list(map(jnp.asarray, inputs))
    with jax.enable_x64(True):
        return list(map(np.asarray, Widening(with_constants=True).run(program, arrays)))


class TracedSide(NamedTuple):
    side: JaxSide
    traced: Traced
    inputs: list[Any]

    def coarsest(self) -> np.dtype:
        """The coarsest float that it computes."""
        found = float_dtypes(self.traced.program)
        return max(
            (jnp.finfo(t) for t in (*found, np.dtype(float))), key=lambda i: float(i.eps)
        ).dtype

    def nodes(self, wide: bool) -> list[Node]:
        return jax_nodes(self.traced.program, self.inputs, self.coarsest() if wide else None)

    def with_values(self, values: dict[int, np.ndarray]) -> JaxSide:
        """The same function, where each result numbered in `values` is replaced."""

        def replace(number: int, step: Any, operands: Any, y: Any) -> Any:
            return _replaced(y, values[number].astype(y.dtype)) if number in values else y

        def fn(*inputs: Any) -> Any:
            return self.traced.unflatten(Watching(replace).run(self.traced.program, inputs))

        return self.side._replace(fn=fn)
