"""Running a function's arithmetic in float64, whatever dtypes it was written for.

Only what depends on the input is widened, so constants and random numbers stay as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._sites.zeros import has_gradient


def float_dtypes(program: Program) -> Iterator[np.dtype]:
    """The dtype of every float that `program` computes, or may round a product's factors to."""
    for eqn in jaxprs.equations(program):
        yield from (var.aval.dtype for var in eqn.outvars if has_gradient(var.aval))
        if jaxprs.asks_for_fast_products(eqn):
            yield np.dtype(jnp.bfloat16)


def in_float64(program: Program, x: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
    """`program` of one array like `x`. Raises if it cannot be widened, as a callback cannot."""
    with jax.enable_x64(True):
        compiled = jax.jit(lambda x: _run(program, [x])).lower(x.astype(float)).compile()

    def run(x: np.ndarray) -> list[Any]:
        with jax.enable_x64(True):
            return jax.device_get(compiled(x))

    return run


def _wide(dtype: Any) -> Any:
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def _widened(value: Any) -> Any:
    return jnp.asarray(value, _wide(value.dtype)) if has_gradient(value) else value


def _is_wide(value: Any) -> bool:
    return has_gradient(value) and value.dtype == _wide(value.dtype)


def _run(program: Program, operands: Sequence[Any]) -> list[Any]:
    return jaxprs.run(program, operands, _apply)


def _apply(place: int, eqn: Equation, operands: list[Any]) -> list[Any]:
    name, changed = eqn.primitive.name, {}
    is_widened = any(map(_is_wide, operands))
    if is_widened and jaxprs.only_calls(eqn):
        return _run(jaxprs.bodies(eqn)[0], operands)
    if is_widened and name == "reduce_precision":
        return operands
    if is_widened:
        operands = list(map(_widened, operands))
        changed = jaxprs.retyped_parameters(eqn, _wide, _widened_body)
    results = jaxprs.bind(eqn, operands, **changed)
    for result, var in zip(results, eqn.outvars, strict=True):
        is_narrow = is_widened and has_gradient(result) and not _is_wide(result)
        if is_narrow or jnp.shape(result) != var.aval.shape:
            raise TypeError(f"{name} works in one precision only.")
    return results


def _widened_body(body: Program) -> Program:
    """Of a loop, a branch or a reduction."""
    types = [var.aval for var in jaxprs.jaxpr_of(body).invars]
    types = [t.update(dtype=_wide(t.dtype)) if has_gradient(t) else t for t in types]
    return jax.make_jaxpr(lambda *args: list(map(_widened, _run(body, args))))(*types)
