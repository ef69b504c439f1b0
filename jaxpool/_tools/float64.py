"""Running a function's arithmetic in float64, whatever dtypes it was written for."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxpool._hosts import jaxprs
from jaxpool._hosts.control_flow import REBUILDERS
from jaxpool._hosts.interpreter import Interpreter, Step, bind
from jaxpool._hosts.jaxprs import Equation, Program, array_type
from jaxpool._sites.zeros import has_gradient


def float_dtypes(program: Program) -> Iterator[np.dtype]:
    """The dtype of every float that `program` computes, or may round a product's factors to."""
    for eqn in jaxprs.equations(program):
        yield from (array_type(var).dtype for var in eqn.outvars if has_gradient(var.aval))
        if jaxprs.asks_for_fast_products(eqn):
            yield np.dtype(jnp.bfloat16)


def in_float64(program: Program, x: np.ndarray) -> Callable[[np.ndarray], list[Any]]:
    """`program` of one array like `x`. Raises if it cannot be widened, as a callback cannot."""
    with jax.enable_x64(True):
        compiled = (
            jax.jit(lambda x: Widening(with_constants=False).run(program, [x]))
            .lower(x.astype(float))
            .compile()
        )

    def run(x: np.ndarray) -> list[Any]:
        with jax.enable_x64(True):
            return jax.device_get(compiled(x))

    return run


def _wide(dtype: Any) -> Any:
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def _widened(value: Any) -> Any:
    is_float = has_gradient(value) and not isinstance(value, jax.Ref)
    return jnp.asarray(value, _wide(value.dtype)) if is_float else value


def _is_wide(value: Any) -> bool:
    return has_gradient(value) and value.dtype == _wide(value.dtype)


def _as_meant(literal: Any) -> Any:
    """A float32 constant as the number that it was rounded from, such as 0.1 or `2 / sqrt(pi)`.

    Its rounding is nearly as large as an operation's, so it would not let a difference shrink.
    """
    if (
        literal.dtype != np.float32
        or np.ndim(literal)
        or not np.isfinite(rounded := np.float32(literal))
    ):
        return literal
    squares = (Fraction(float(rounded) ** 2 * k).limit_denominator(1024) / k for k in (1, math.pi))
    guesses = (math.copysign(math.sqrt(square), rounded) for square in squares)
    return np.float64(next((each for each in guesses if np.float32(each) == rounded), str(rounded)))


class Widening(Interpreter):
    """Runs a program in float64, under `jax.enable_x64`. Custom derivative rules are lost.

    Without `with_constants`, only what depends on an operand in float64 is widened. With it, so are
    weights and whatever is made from integers. Random bits stay as they were, either way.
    """

    def __init__(self, *, with_constants: bool) -> None:
        self._with_constants = with_constants

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn, name = step.eqn, jaxprs.name_of(step.eqn)
        if self._with_constants and name == "bitcast_convert_type":
            # It needs its own dtype. That is one rounding, which only finite differences mind.
            return bind(eqn, [jnp.asarray(operands[0], array_type(eqn.invars[0]).dtype)])
        if not (self._with_constants or any(map(_is_wide, operands))):
            return bind(eqn, operands)
        if self._with_constants:
            pairs = zip(eqn.invars, operands, strict=True)
            operands = [_as_meant(x) if isinstance(var, Literal) else x for var, x in pairs]
        if jaxprs.only_calls(eqn):
            return self.unroll(step, operands)
        if name == "reduce_precision":
            return operands
        operands = list(map(_widened, operands))
        if name in REBUILDERS:
            return self.rebuild(step, operands)
        results = bind(eqn, operands, **jaxprs.retyped_parameters(eqn, _wide, self._retraced))
        for result, var in zip(results, eqn.outvars, strict=True):
            is_narrow = has_gradient(result) and not (_is_wide(result) or name == "get")
            if is_narrow or jnp.shape(result) != array_type(var).shape:
                raise TypeError(f"{name} works in one precision only.")
        return results

    def run(
        self, program: Program, operands: Sequence[Any], around: tuple[Equation, ...] = ()
    ) -> list[Any]:
        results = super().run(program, operands, around)
        # A loop's carry keeps its type, and branches agree in theirs, even where one is a constant.
        is_inlined = around and jaxprs.only_calls(around[0])
        return results if is_inlined else list(map(_widened, results))

    def _retraced(self, body: Program) -> ClosedJaxpr:
        """The function with which a reduction or a scatter merges two elements."""
        types = map(array_type, jaxprs.as_part(body).invars)
        wide = (t.update(dtype=_wide(t.dtype)) if has_gradient(t) else t for t in types)
        return jax.make_jaxpr(lambda *args: self.run(body, args))(*wide)
