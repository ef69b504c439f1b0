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
from jaxpool._hosts.jaxprs import Equation, Program


class Origin(enum.IntEnum):
    """Where an array comes from. Most operations give the highest among their operands'."""

    # It has no gradient.
    CONSTANT = enum.auto()
    # An argument, say.
    UNKNOWN = enum.auto()
    # It is kept for the gradient of a product, or follows from such arrays by cheap operations.
    KEPT = enum.auto()
    # It comes from an operation that is too costly to repeat, and nothing keeps it so far.
    COSTLY = enum.auto()


class After(NamedTuple):
    """The origins of an operation's operands and results, once it has run."""

    operands: Sequence[Origin]
    results: Sequence[Origin]


_MATRIX_PRODUCTS = ("conv_general_dilated", "dot_general")
_COSTLY = (*_MATRIX_PRODUCTS, "checkpoint", "cond", "scan", "scan3", "shard_map", "while")
_BROADCASTING = ("add", "broadcast_in_dim", "sub")

_after_body: weakref.WeakKeyDictionary[Program, dict[Any, After]] = weakref.WeakKeyDictionary()


def after(eqn: Equation, given: Sequence[Origin], operands: Any, results: Any) -> After:
    """`given` has the origin of each operand. `operands` and `results` are their types."""
    name, is_pool = jaxprs.name_of(eqn), jaxprs.marked_kind(eqn) or jaxprs.is_window_reduction(eqn)
    if name in jaxprs.CALLS and not is_pool and (bodies := jaxprs.bodies(eqn)):
        known, key = _after_body.setdefault(bodies[0], {}), tuple(given)
        if key not in known:
            known[key] = _after_program(bodies[0], given)
        return known[key]

    origin = max(given, default=Origin.CONSTANT)
    if name in (*_MATRIX_PRODUCTS, "div", "mul") and Origin.CONSTANT not in given:
        given, origin = [Origin.KEPT] * len(given), Origin.KEPT
    if name == "stop_gradient":
        origin = Origin.CONSTANT
    elif (is_pool or name in _COSTLY) and origin is not Origin.CONSTANT:
        origin = Origin.COSTLY
    elif name in _BROADCASTING and origin is Origin.COSTLY:
        # An operand that is broadcast, such as a predicted shift, is too small to matter.
        whole = (o for o, x in zip(given, operands, strict=True) if x.size == results[0].size)
        origin = max([Origin.UNKNOWN, *whole])
    return After(given, [origin if _is_float(each) else Origin.CONSTANT for each in results])


def _is_float(array_type: Any) -> bool:
    return hasattr(array_type, "dtype") and dtypes.is_float(array_type.dtype)


def _after_program(program: Program, given: Sequence[Origin]) -> After:
    jaxpr = jaxprs.jaxpr_of(program)
    known = dict(zip(jaxpr.invars, given, strict=False))

    def read(variables: Sequence[Any]) -> list[Origin]:
        constant = Origin.CONSTANT
        return [constant if isinstance(v, Literal) else known.get(v, constant) for v in variables]

    for eqn in jaxpr.eqns:
        types = ([var.aval for var in variables] for variables in (eqn.invars, eqn.outvars))
        operands, results = after(eqn, read(eqn.invars), *types)
        pairs = zip((*eqn.invars, *eqn.outvars), (*operands, *results), strict=False)
        known |= {var: origin for var, origin in pairs if not isinstance(var, Literal)}
    return After(read(jaxpr.invars), read(jaxpr.outvars))
