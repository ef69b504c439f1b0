"""Running a function's arithmetic in float64, whatever dtypes it was written for.

Only what depends on the input is widened, so constants and random numbers stay as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxpool._inspect.hooks import has_gradient

# These only call their program. Their derivative rules, if any, play no part in a value.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")


def float_dtypes(jaxpr: Any) -> Iterator[np.dtype]:
    """The dtype of every float that `jaxpr` computes."""
    for eqn in jaxpr.eqns:
        yield from (var.aval.dtype for var in eqn.outvars if has_gradient(var.aval))
        for inner in jaxprs_in_params(eqn.params):
            yield from float_dtypes(inner)


def in_float64(program: ClosedJaxpr, x: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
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


def _run(program: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def read(var: Any) -> Any:
        dtype = getattr(var.aval, "dtype", None)
        return np.asarray(var.val, dtype) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars))), strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(eqn: Any, operands: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    is_widened = any(map(_is_wide, operands))
    if is_widened and name in _CALLS:
        return _run(params.get("jaxpr") or params["call_jaxpr"], operands)
    if is_widened and name == "reduce_precision":
        return operands
    if is_widened:
        operands = list(map(_widened, operands))
        params = {key: _widened_parameter(key, value) for key, value in params.items()}
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    results = results if eqn.primitive.multiple_results else [results]
    for result, var in zip(results, eqn.outvars, strict=True):
        is_narrow = is_widened and has_gradient(result) and not _is_wide(result)
        if is_narrow or jnp.shape(result) != var.aval.shape:
            raise TypeError(f"{name} works in one precision only.")
    return results


def _widened_parameter(key: str, value: Any) -> Any:
    if key in _DTYPE_PARAMETERS and value is not None and jnp.issubdtype(value, jnp.inexact):
        return _wide(value)
    if key == "branches":
        return tuple(_widened_parameter("branch", branch) for branch in value)
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value
    # The body of a loop, a branch or a reduction.
    types: list[Any] = [var.aval for var in getattr(value, "jaxpr", value).invars]
    types = [t.update(dtype=_wide(t.dtype)) if has_gradient(t) else t for t in types]
    traced = jax.make_jaxpr(lambda *args: list(map(_widened, _run(value, args))))(*types)
    return traced if isinstance(value, ClosedJaxpr) else traced.jaxpr
