"""Running a program an equation at a time, and going into the bodies of its equations.

There are two ways into a body. To *rebuild* a loop or a branch is to trace it again, with other
code inside, and works under any transformation. To *unroll* it is to run its steps one by one in
Python, so that their values can be read; that needs concrete values.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxpool._arguments.dtypes import allowing_types
from jaxpool._hosts import control_flow, jaxprs
from jaxpool._hosts.control_flow import REBUILDERS, Extras
from jaxpool._hosts.jaxprs import Equation, PrimitiveCall, Program


def bind(call: PrimitiveCall, operands: Sequence[Any], /, **changed: Any) -> list[Any]:
    """Do what an equation does, with some of its parameters `changed`."""
    if jaxprs.outlined_name(call):
        return run(jaxprs.bodies(call)[0], operands)
    primitive = call.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(call.params | changed))
    return list(results) if primitive.multiple_results else [results]


def run(
    program: Program,
    operands: Sequence[Any],
    apply: Callable[[int, Equation, list[Any]], Sequence[Any]] = lambda _, *each: bind(*each),
) -> list[Any]:
    """Evaluate `program`, with `apply(place, equation, operands)` for each of its own equations."""
    part = jaxprs.as_part(program)
    values = dict(zip(part.invars, operands, strict=True))
    values.update(zip(part.constvars, part.consts, strict=True))
    last_use = {id(var): place for place, eqn in enumerate(part.eqns) for var in eqn.invars}
    last_use |= dict.fromkeys(map(id, part.outvars), -1)

    def read(var: jaxprs.Atom) -> Any:
        if not isinstance(var, Literal):
            return values[var]
        # A plain Python number would take another dtype under `jax.enable_x64`.
        has_dtype = hasattr(var.val, "dtype")
        return var.val if has_dtype else np.asarray(var.val, jaxprs.array_type(var).dtype)

    for place, eqn in enumerate(part.eqns):
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source: Any = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        # The equations in an outlined one bring their own tracebacks and name stacks.
        if jaxprs.outlined_name(eqn):
            source = contextlib.nullcontext()
        widths = allowing_types([var.aval for var in (*eqn.invars, *eqn.outvars)])
        with source, eqn.ctx.manager, widths:
            results = apply(place, eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
        # Outside `jit`, values take memory, so each is dropped after its last use.
        for var in eqn.invars:
            if last_use[id(var)] == place and not isinstance(var, Literal):
                values.pop(var, None)
    return list(map(read, part.outvars))


class Step(NamedTuple):
    """An equation that is about to run."""

    eqn: Equation
    # The equations whose bodies hold it, from the inside out.
    around: tuple[Equation, ...]

    @property
    def chain(self) -> tuple[Equation, ...]:
        return (self.eqn, *self.around)


class Interpreter:
    """Runs a program at any depth. A subclass says in `at` what it does at an equation."""

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        """The results of `step`: those of `bind`, `self.unroll` or `self.rebuild`, say."""
        raise NotImplementedError

    def choice(self, value: Any) -> np.ndarray:
        """Reads a `cond`'s index, or a `while`'s condition, in order to unroll it."""
        return np.asarray(value)

    def moved(self, step: Step, sources: list[Any], array: Any) -> Any:
        """Sees each row that an unrolled `scan` takes of an operand, and each stack it makes."""
        return array

    def run(
        self, program: Program, operands: Sequence[Any], around: tuple[Equation, ...] = ()
    ) -> list[Any]:
        return run(program, operands, lambda _, eqn, given: self.at(Step(eqn, around), given))

    def rebuild(self, step: Step, operands: list[Any]) -> list[Any]:
        """For an equation of a kind that `REBUILDERS` has."""

        def inside(body: Program, operands: Sequence[Any], extras: Extras) -> Any:
            return self.run(body, operands, step.chain), extras

        bodies = [functools.partial(inside, body) for body in jaxprs.bodies(step.eqn)]
        return REBUILDERS[jaxprs.name_of(step.eqn)](step.eqn, bodies, operands, {})[0]

    def unroll(self, step: Step, operands: list[Any]) -> list[Any]:
        """For an equation that `can_unroll`. A custom rule gives its values, and loses its rule."""
        bodies = [
            functools.partial(self.run, body, around=step.chain) for body in jaxprs.bodies(step.eqn)
        ]
        if jaxprs.only_calls(step.eqn):
            return bodies[0](operands)
        if step.eqn.primitive.name == "cond":
            # In a `shard_map`, devices may take different branches.
            first, *others = np.unique(self.choice(operands[0]))
            results = bodies[first](operands[1:])
            for index in others:
                where_taken = functools.partial(lax.select, operands[0] == index)
                results = list(map(where_taken, bodies[index](operands[1:]), results))
            return results
        if step.eqn.primitive.name == "scan":
            return self._unrolled_scan(step, bodies[0], operands)
        goes_on, advance, carry = control_flow.while_parts(step.eqn, bodies, operands)
        while (chosen := self.choice(flags := goes_on(carry))).any():
            carry = advance(carry, bool(chosen.all()) or flags)
        return carry

    def _unrolled_scan(self, step: Step, body: Any, operands: list[Any]) -> list[Any]:
        """Under `jax.disable_jit`, JAX's own would compile a new slice for every step."""
        fixed, carry, stacked = control_flow.scan_operands(step.eqn, operands)
        rows = [[self.moved(step, [array], row) for row in _rows(array)] for array in stacked]
        made: list[Any] = [None] * step.eqn.params["length"]
        for i in range(len(made))[:: -1 if jaxprs.runs_backwards(step.eqn) else 1]:
            results = body([*fixed, *carry, *(each[i] for each in rows)])
            carry, made[i] = results[: len(carry)], results[len(carry) :]
        columns = map(list, zip(*made, strict=True))
        return [*carry, *(self.moved(step, column, _stack(column)) for column in columns)]


def can_unroll(eqn: Equation) -> bool:
    is_branch = eqn.primitive.name == "cond" and not jaxprs.depends_on_platform(eqn)
    is_loop = eqn.primitive.name == "while" or bool(jaxprs.scan_length(eqn))
    return is_branch or is_loop or jaxprs.only_calls(eqn)


# Compiling a split or a stack takes tens of milliseconds for each row. These two compile a few
# programs whatever the length, and each is the other's derivative.


@jax.custom_vjp
def _rows(array: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(array, i, keepdims=False) for i in range(len(array))]


@jax.custom_vjp
def _stack(rows: list[Any]) -> Any:
    blocks = [jnp.expand_dims(row, 0) for row in rows]
    while len(blocks) > 1:
        blocks = [lax.concatenate(blocks[i : i + 8], 0) for i in range(0, len(blocks), 8)]
    return blocks[0]


_rows.defvjp(lambda array: (_rows.fun(array), None), lambda _, rows: (_stack(rows),))
_stack.defvjp(lambda rows: (_stack.fun(rows), None), lambda _, array: (_rows(array),))
