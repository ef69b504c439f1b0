"""Each call of a pool as one equation, so that whatever cannot be converted has the pool's name."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching

from jaxpool._hosts import interpreter, jax2onnx, jaxprs
from jaxpool._hosts.jax2onnx import Graph, Value
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._tools.onnx.nodes import check_opset
from jaxpool._tools.onnx.operations import LOWERINGS

_POOL = Primitive("jaxpool_onnx_pool")
_POOL.multiple_results = True

# onnxruntime has no kernels, or too few, for the others.
_DTYPES = ("bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64")


@_POOL.def_abstract_eval
def _result_types(*types: Any, name: str, body: ClosedJaxpr) -> list[Any]:
    return [aval.update(shape=tuple(map(_named, aval.shape))) for aval in body.out_avals]


def _named(length: Any) -> Any:
    """A new symbol, the same for equal lengths, in place of one that holds a maximum.

    JAX reasons about each of a maximum's cases, so after three such pools it would take minutes.
    """
    if "max(" not in str(length):
        return length
    symbol = f"pooled_{hashlib.sha256(str(length).encode()).hexdigest()[:8]}"
    return jax.export.symbolic_shape(symbol, scope=length.scope)[0]


@contextmanager
def _refusals_naming(name: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(f"{name} cannot be converted to ONNX: {error}") from error


def as_one_equation(name: str, call: Callable[[], Any]) -> Any:
    """`call()`, traced with JAX's own functions, and with no `jit`."""
    jax2onnx.register(_POOL.name, _lower)
    with _refusals_naming(name), jax2onnx.unpatched(), jax.disable_jit():
        try:
            traced, result = jax.make_jaxpr(call, return_shape=True)()
        except TypeError as error:
            raise TypeError(f"{name} cannot be converted to ONNX: {error}") from error
        # All that the pool reads is a constant of this trace. What is traced becomes an operand.
        places = [i for i, each in enumerate(traced.consts) if isinstance(each, jax.core.Tracer)]
        operands = [traced.consts[i] for i in places]
        _check_dtypes([*traced.consts, *traced.out_avals])

        def body(*arrays: Any) -> list[Any]:
            given = dict(zip(places, arrays, strict=True))
            consts = [given.get(i, each) for i, each in enumerate(traced.consts)]
            return interpreter.run(jaxprs.as_part(traced)._replace(consts=consts), [])

        results = _POOL.bind(*operands, name=name, body=jax.make_jaxpr(body)(*operands))
    return jax.tree.unflatten(jax.tree.structure(result), results)


def _check_dtypes(arrays: list[Any]) -> None:
    for array in arrays:
        if str(array.dtype) not in _DTYPES:
            wider = "int32" if jnp.issubdtype(array.dtype, jnp.integer) else "float32"
            raise NotImplementedError(
                f"onnxruntime cannot pool dtype {array.dtype}. Cast to {wider} around the pool."
            )


def _lower(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    with _refusals_naming(eqn.params["name"]):
        check_opset(graph, 13, "it")
        return graph.inline(_without_dead_code(eqn.params["body"]), operands, LOWERINGS)


def _without_dead_code(body: ClosedJaxpr) -> Program:
    part = jaxprs.as_part(body)
    needed, kept = set(map(id, part.outvars)), []
    for eqn in reversed(part.eqns):
        if needed & set(map(id, eqn.outvars)):
            needed |= set(map(id, eqn.invars))
            kept.append(eqn)
    return part._replace(eqns=kept[::-1])


def _batched(
    batch: Any, arrays: Any, dims: Any, *, name: str, body: ClosedJaxpr
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        results = _POOL.bind(*arrays, name=name, body=body)
        return results, [None] * len(results)
    mapped = jax.vmap(lambda *arrays: interpreter.run(body, arrays), tuple(dims))
    results = as_one_equation(name, functools.partial(mapped, *arrays))
    return results, [0] * len(results)


batching.fancy_primitive_batchers[_POOL] = _batched


def refuse_derivative(name: str) -> NoReturn:
    raise NotImplementedError(
        f"a derivative through {name} cannot be converted to ONNX. Convert the forward pass, or "
        "export the derivative with jax.export."
    )


ad.primitive_jvps[_POOL] = lambda primals, tangents, *, name, body: refuse_derivative(name)
