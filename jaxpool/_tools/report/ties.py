"""How many windows of a max or min pool have several winners."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._hosts import jaxprs
from jaxpool._primitive.operation import operation_of
from jaxpool._rules.max import window_ties
from jaxpool._sites.search import Found
from jaxpool._tools.swap.swap import foreign_window
from jaxpool._windows.window import Window


def can_count_ties(found: Found) -> bool:
    picks = found.declaration.picks is not None
    return picks and (_holds_an_operation(found.eqn) or foreign_window(found) is not None)


def _holds_an_operation(eqn: Any) -> bool:
    """Each of our pools does, except under `as_plain_jax`."""
    if jaxprs.only_calls(eqn):
        return any(map(_holds_an_operation, jaxprs.jaxpr_of(jaxprs.bodies(eqn)[0]).eqns))
    return operation_of(eqn.primitive) is not None


def tie_share(found: Found, operands: list[Any]) -> Array:
    operands = lax.stop_gradient(operands)
    if arguments := foreign_window(found):
        window = Window.parse(found.site.input_shape, **arguments)
        flags = window_ties(window, operands[0], None, largest=found.declaration.picks == "max")
    else:
        flags = _with_flags_for_extrema(0, found.eqn, operands)[0]
    return jnp.sum(flags, dtype=np.float32) / max(flags.size, 1)


def _with_flags_for_extrema(place: int, eqn: Any, operands: list[Any]) -> list[Any]:
    """Run a pool's equation, with a flag for "tied" in place of each extremum that it finds.

    After that a pool only moves its extrema, so the flags end up in the layout of its output.
    """
    if jaxprs.only_calls(eqn):
        return jaxprs.run(jaxprs.bodies(eqn)[0], operands, _with_flags_for_extrema)
    results = jaxprs.bind(eqn, operands)
    operation = operation_of(eqn.primitive)
    flags = None if operation is None else operation.ties(operands, **eqn.params)
    return results if flags is None else [flags.astype(results[0].dtype), *results[1:]]
