"""Finding where a NaN or an infinity in a loss, or in its gradient, was born.

A *birth* is an operation that makes such a value from finite ones, or an array that brings one in.
Many are harmless: a mask or a softmax stops them. So the program is run an operation at a time,
with every birth after a certain one mended. The first birth that spoils the result is the origin.
"""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxpool._hosts import interpreter, jaxprs, names, tracebacks
from jaxpool._hosts.interpreter import Interpreter, Step, can_unroll
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._pools.marks import marking
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored

# What takes the place of a value that is mended. Roots, logarithms and inverse sines all take it.
_HARMLESS = 0.5


@dataclasses.dataclass(frozen=True)
class Origin(metaclass=Stored):
    source: str
    operation: str
    sentence: str

    def __str__(self) -> str:
        return self.sentence


class _Birth(NamedTuple):
    # The equation and those around it, from the inside out; or else the array that came in.
    chain: tuple[Equation, ...] = ()
    array: Any = None


def find_origin(
    program: Program,
    inputs: Sequence[Array],
    differentiated: Sequence[int],
    loss_among: Callable[[list[Any]], Array],
    args: Sequence[Any],
) -> Origin | None:
    """For the loss if it is not finite, and otherwise for its gradient in some of `inputs`."""

    def loss(moving: list[Array]) -> Array:
        given = dict(zip(differentiated, moving, strict=True))
        return loss_among(
            interpreter.run(program, [given.get(*pair) for pair in enumerate(inputs)])
        )

    moving = [inputs[i] for i in differentiated]
    for fn in (loss, jax.grad(loss)):
        # With marks, each of our pools stays one operation.
        with marking(True):
            searched = jax.make_jaxpr(fn)(moving)
        if birth := _first_birth_that_spoils(searched, moving):
            return _described(birth, program, args)
    return None


def _first_birth_that_spoils(program: Program, inputs: Sequence[Array]) -> _Birth | None:
    everything = _Trial(program, inputs, np.inf)
    if not everything.is_spoiled:
        return None
    births = everything.births
    # With every birth left as it is the result is spoiled, so the last needs no trial.
    first = bisect.bisect_left(
        range(len(births) - 1), True, key=lambda last: _Trial(program, inputs, last).is_spoiled
    )
    return births[first] if births else None


def _bad(value: Any) -> Any:
    """Where `value` is not finite, or `None` if that is nowhere."""
    if isinstance(value, jax.Ref) or not has_gradient(value):
        return None
    bad = ~np.isfinite(np.asarray(value))
    return bad if bad.any() else None


def _mended(value: Any, bad: Any) -> Any:
    return value if bad is None else jnp.where(bad, _HARMLESS, value)


class _Trial(Interpreter):
    """Runs a program with its loops unrolled, and mends each birth whose number is over `last`."""

    def __init__(self, program: Program, inputs: Sequence[Array], last: float) -> None:
        self.births: list[_Birth] = []
        self._last = last
        operands = [self._born(x, _bad(x), _Birth(array=x)) for x in inputs]
        results = self.run(program, operands)
        self.is_spoiled = any(_bad(result) is not None for result in results)

    def _born(self, value: Any, bad: Any, birth: _Birth) -> Any:
        if bad is None:
            return value
        self.births.append(birth)
        return _mended(value, bad) if len(self.births) - 1 > self._last else value

    def run(
        self, program: Program, operands: Sequence[Any], around: tuple[Equation, ...] = ()
    ) -> list[Any]:
        part = jaxprs.as_part(program)
        consts = [self._born(c, _bad(c), _Birth(array=c)) for c in part.consts]
        return super().run(part._replace(consts=consts), operands, around)

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        birth = _Birth(step.chain)
        is_literal = [isinstance(var, Literal) for var in step.eqn.invars]
        if jaxprs.is_one_operation(step.eqn) or not can_unroll(step.eqn):
            return self._operation(birth, operands, is_literal)
        pairs = zip(operands, is_literal, strict=True)
        operands = [self._born(x, _bad(x), birth) if literal else x for x, literal in pairs]
        return self.unroll(step, operands)

    def _operation(self, birth: _Birth, operands: list[Any], is_literal: list[bool]) -> list[Any]:
        eqn = birth.chain[0]
        results = interpreter.bind(eqn, operands)
        born = list(map(_bad, results))
        # An operation with an effect may not run twice, and only passes on what it is given.
        if eqn.effects or all(bad is None for bad in born):
            return results
        pairs = zip(operands, is_literal, strict=True)
        inherited = [None if literal else _bad(x) for x, literal in pairs]
        if any(bad is not None for bad in inherited):
            # What is still bad when the operands are mended was born here.
            again = interpreter.bind(eqn, list(map(_mended, operands, inherited)))
            born = list(map(_in_both, born, map(_bad, again)))
        return [self._born(y, bad, birth) for y, bad in zip(results, born, strict=True)]


def _in_both(first: Any, second: Any) -> Any:
    return None if first is None or second is None or not (first & second).any() else first & second


def _described(birth: _Birth, forward: Program, args: Sequence[Any]) -> Origin:
    caller = source_info_util.current().traceback
    if not birth.chain:
        name = _argument_equal_to(birth.array, args) or "an array that loss_fn closes over"
        return Origin(tracebacks.line_of_caller(caller), name, f"It comes in with {name}.")
    source = tracebacks.line_among([eqn.source_info.traceback for eqn in birth.chain], caller)
    eqn, stacks = birth.chain[0], [eqn.source_info.name_stack for eqn in birth.chain]
    if not names.is_differentiated(stacks):
        return Origin(source, _name_of(eqn), f"It is born in {_name_of(eqn)} at {source}.")
    operation = _name_of(_differentiated_equation(eqn, forward))
    sentence = f"It is born in the derivative of {operation} at {source}. Look there for a 0 or an "
    sentence += "overflow, also on the unused side of a jnp.where."
    return Origin(source, operation, sentence)


def _differentiated_equation(eqn: Equation, forward: Program) -> Equation:
    """The equation that `eqn` is a part of the derivative of. The two have one traceback."""
    for other in () if jaxprs.is_one_operation(eqn) else jaxprs.equations(forward):
        is_mate = other.source_info.traceback is eqn.source_info.traceback
        if is_mate and other.primitive.name not in jaxprs.KEEPING_CONSTANT:
            return other
    return eqn


def _name_of(eqn: Equation) -> str:
    name = jaxprs.marked_kind(eqn) or jaxprs.jax_function(eqn) or eqn.primitive.name
    return name.lstrip("_")


def _argument_equal_to(array: Any, args: Sequence[Any]) -> str | None:
    """By value, since tracing copies NumPy's arrays."""
    for path, leaf in jax.tree.leaves_with_path(args):
        if has_gradient(leaf) or isinstance(leaf, float):
            value = leaf[...] if isinstance(leaf, jax.Ref) else leaf
            if np.array_equal(np.asarray(value, array.dtype), array, equal_nan=True):
                return f"args{jax.tree_util.keystr(path)}"
    return None
