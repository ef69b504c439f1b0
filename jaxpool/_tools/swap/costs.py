"""Whether the backward pass could recompute an array from what it keeps anyway.

An activation's input is kept only if it could not. After a normalisation it can, and XLA does, so a
bit per element would come on top. A wrong guess here costs memory, and changes no result.
"""

import enum
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxpool._arguments import dtypes
from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import PrimitiveCall, Program


class Cost(enum.IntEnum):
    """What it takes the backward pass to get an array. Most have their operands' highest."""

    # It has no gradient.
    CONSTANT = enum.auto()
    # An argument, say.
    UNKNOWN = enum.auto()
    # It is kept for the gradient of a product, or follows from such arrays by cheap operations.
    KEPT = enum.auto()
    # It comes from an operation that is too costly to repeat, and nothing keeps it so far.
    COSTLY = enum.auto()


class After(NamedTuple):
    """The costs of an operation's operands and results, once it has run."""

    operands: Sequence[Cost]
    results: Sequence[Cost]


_MATRIX_PRODUCTS = ("conv_general_dilated", "dot_general")
_COSTLY = (*_MATRIX_PRODUCTS, "checkpoint", "cond", "scan", "scan3", "shard_map", "while")
_BROADCASTING = ("add", "broadcast_in_dim", "sub")

_after_body: weakref.WeakKeyDictionary[Program, dict[Any, After]] = weakref.WeakKeyDictionary()


def after(eqn: PrimitiveCall, given: Sequence[Cost], operands: Any, results: Any) -> After:
    """`given` has the cost of each operand. `operands` and `results` are their types."""
    name, is_pool = jaxprs.name_of(eqn), jaxprs.marked_kind(eqn) or jaxprs.is_window_reduction(eqn)
    if name in jaxprs.CALLS and not is_pool and (bodies := jaxprs.bodies(eqn)):
        known, key = _after_body.setdefault(bodies[0], {}), tuple(given)
        if key not in known:
            known[key] = _after_program(bodies[0], given)
        return known[key]

    cost = max(given, default=Cost.CONSTANT)
    if name in (*_MATRIX_PRODUCTS, "div", "mul") and Cost.CONSTANT not in given:
        given, cost = [Cost.KEPT] * len(given), Cost.KEPT
    if name == "stop_gradient":
        cost = Cost.CONSTANT
    elif (is_pool or name in _COSTLY) and cost is not Cost.CONSTANT:
        cost = Cost.COSTLY
    elif name in _BROADCASTING and cost is Cost.COSTLY:
        # An operand that is broadcast, such as a predicted shift, is too small to matter.
        whole = (o for o, x in zip(given, operands, strict=True) if x.size == results[0].size)
        cost = max([Cost.UNKNOWN, *whole])
    return After(given, [cost if _is_float(each) else Cost.CONSTANT for each in results])


def _is_float(array_type: Any) -> bool:
    return hasattr(array_type, "dtype") and dtypes.is_float(array_type.dtype)


def _after_program(program: Program, given: Sequence[Cost]) -> After:
    jaxpr = jaxprs.as_part(program)
    known = dict(zip(jaxpr.invars, given, strict=False))

    def read(variables: Sequence[Any]) -> list[Cost]:
        constant = Cost.CONSTANT
        return [constant if isinstance(v, Literal) else known.get(v, constant) for v in variables]

    for eqn in jaxpr.eqns:
        types = ([var.aval for var in variables] for variables in (eqn.invars, eqn.outvars))
        operands, results = after(eqn, read(eqn.invars), *types)
        pairs = zip((*eqn.invars, *eqn.outvars), (*operands, *results), strict=False)
        known |= {var: cost for var, cost in pairs if not isinstance(var, Literal)}
    return After(read(jaxpr.invars), read(jaxpr.outvars))
