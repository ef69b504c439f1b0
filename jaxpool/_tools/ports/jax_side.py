"""Running the JAX function of a comparison on NumPy arrays in torch's layout."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._sites.calls import Call, Traced, trace
from jaxpool._sites.zeros import has_gradient
from jaxpool._tools.ports.inputs import Inputs, float_positions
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

    def _moved(self, a: Any, source: int, target: int) -> Any:
        a = jnp.asarray(a)
        return jnp.moveaxis(a, source, target) if self.channels_last and a.ndim > 2 else a

    def _outputs(self, inputs: Sequence[Any]) -> list[Any]:
        # By default, a GPU or TPU multiplies with fewer bits.
        with jax.default_matmul_precision("highest"):
            result = Call(self.fn, [self._moved(x, 1, -1) for x in inputs], {}).run()
        outputs = (self._moved(y, -1, 1) for y in in_torchs_order(flatten(result), self.paths))
        return [jnp.stack([y.real, y.imag]) if jnp.iscomplexobj(y) else y for y in outputs]

    def outputs(self, inputs: Inputs) -> list[np.ndarray]:
        return list(map(np.asarray, self._outputs(inputs)))

    def gradients(self, inputs: Inputs, cotangents: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The gradient in each float input. The cotangents of integer outputs are ignored."""

        def weighted(*inputs: Any) -> Any:
            pairs = zip(self._outputs(inputs), cotangents, strict=True)
            terms = (jnp.sum(y * grad.astype(y.dtype)) for y, grad in pairs if has_gradient(y))
            return sum(terms, 0.0)

        return list(map(np.asarray, jax.grad(weighted, float_positions(inputs))(*inputs)))

    def traced(self, inputs: Inputs) -> "TracedSide | None":
        """Trace and record a call; `None` if the function needs concrete values."""
        given = [self._moved(x, 1, -1) for x in inputs]
        try:
            with jax.default_matmul_precision("highest"):
                traced = trace(self.fn, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in given], {})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return None
        return TracedSide(self, traced, jax_nodes(traced.program, given))


class TracedSide(NamedTuple):
    side: JaxSide
    traced: Traced
    nodes: list[Node]

    def with_values(self, values: dict[int, np.ndarray]) -> JaxSide:
        """The same function, where each result numbered in `values` is replaced."""

        def replace(number: int, step: Any, operands: Any, y: Any) -> Any:
            return _replaced(y, values[number].astype(y.dtype)) if number in values else y

        def fn(*inputs: Any) -> Any:
            return self.traced.unflatten(Watching(replace).run(self.traced.program, inputs))

        return self.side._replace(fn=fn)
