"""A few ONNX nodes, as one equation of a traced program. It is converted, and never run."""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxpool._hosts.jax2onnx import Graph, Lowering, Value
from jaxpool._hosts.jaxprs import Equation

NODES = Primitive("jaxpool_onnx_nodes")
NODES.multiple_results = True


def nodes(
    lowering: Lowering, *arrays: Array, lengths: Mapping[int, Any], also: Any = None
) -> list[Array]:
    """What `lowering` makes of `arrays`. It counts axes from the end, so `vmap` can add others.

    The result is like the first array, but for `lengths`, by axis. `also` is the dtype of a second.
    """
    return NODES.bind(*arrays, lowering=lowering, lengths=tuple(lengths.items()), also=also)


@NODES.def_abstract_eval
def _result_types(first: Any, *rest: Any, lowering: Lowering, lengths: Any, also: Any) -> list[Any]:
    shape = tuple(dict(lengths).get(axis, first.shape[axis]) for axis in range(-first.ndim, 0))
    dtypes = [first.dtype] if also is None else [first.dtype, also]
    return [jax.core.ShapedArray(shape, dtype) for dtype in dtypes]


def _batched(batch: Any, arrays: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = NODES.bind(*arrays, **params)
        return results, [None] * len(results)
    pairs = zip(arrays, dims, strict=True)
    results = NODES.bind(*(batching.bdim_at_front(*pair, batch.size) for pair in pairs), **params)
    return results, [0] * len(results)


batching.fancy_primitive_batchers[NODES] = _batched


def lower_nodes(graph: Graph, eqn: Equation, *operands: Value) -> Any:
    return eqn.params["lowering"](graph, eqn, *operands)


def check_opset(graph: Graph, least: int, what: str) -> None:
    if graph.opset < least:
        raise NotImplementedError(
            f"{what} needs opset {least} or later, got opset={graph.opset}. Pass opset={least}."
        )
