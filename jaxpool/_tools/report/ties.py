"""How many windows of a max or min pool have several winners."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._hosts import jaxprs
from jaxpool._hosts.interpreter import Interpreter, Step, bind
from jaxpool._hosts.jaxprs import Equation
from jaxpool._primitive.operation import operation_of
from jaxpool._rules.max import window_ties
from jaxpool._sites.search import Found
from jaxpool._windows.window import Window


def can_count_ties(found: Found) -> bool:
    picks = found.declaration.picks is not None
    return picks and (_holds_an_operation(found.eqn) or found.foreign_window() is not None)


def _holds_an_operation(eqn: Equation) -> bool:
    """Each of our pools does, except under `as_plain_jax`."""
    if jaxprs.only_calls(eqn):
        return any(map(_holds_an_operation, jaxprs.as_part(jaxprs.bodies(eqn)[0]).eqns))
    return operation_of(eqn.primitive) is not None


def tie_share(found: Found, operands: list[Any]) -> Array:
    operands = lax.stop_gradient(operands)
    if arguments := found.foreign_window():
        window = Window.parse(found.site.input_shape, **arguments)
        flags = window_ties(window, operands[0], None, largest=found.declaration.picks == "max")
    else:
        flags = _FlaggingTies().at(Step(found.eqn, ()), operands)[0]
    return jnp.sum(flags, dtype=np.float32) / max(flags.size, 1)


class _FlaggingTies(Interpreter):
    """Runs a pool, with a flag for "tied" in place of each extremum that it finds.

    After that a pool only moves its extrema, so the flags end up in the layout of its output.
    """

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        if jaxprs.only_calls(step.eqn):
            return self.unroll(step, operands)
        results = bind(step.eqn, operands)
        operation = operation_of(step.eqn.primitive)
        flags = None if operation is None else operation.ties(operands, **step.eqn.params)
        return results if flags is None else [flags.astype(results[0].dtype), *results[1:]]
