"""Telling JAX's own activations from other code that has their names.

A name does not say what a function computes: `partial`, `wraps`, `grad` and a user's `custom_vjp`
all keep it. So the name only says which of JAX's programs to compare an operation with.
"""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxpool._arguments import dtypes
from jaxpool._hosts import custom_rules, jaxprs
from jaxpool._hosts.jaxprs import Equation, PrimitiveCall, Program, array_type
from jaxpool._hosts.traces import Pending

# Each of these is one call in a traced program, under its own name.
NAMED_ACTIVATIONS = frozenset(
    """celu elu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu
    silu soft_sign softplus sparse_plus sparse_sigmoid squareplus""".split()  # noqa: SIM905
)
# Others may patch `jax.nn` later.
_FUNCTIONS = {name: getattr(jax.nn, name) for name in NAMED_ACTIVATIONS}
# What `vmap`, `shard_map` and broadcasting add to a program, or leave out of it.
_LAYOUT = ("broadcast_in_dim", "pvary", "reshard", "transpose")


def claimed_name(eqn: PrimitiveCall) -> str | None:
    """The activation that `eqn` is named for."""
    name = jaxprs.jax_function(eqn)
    return name if name in NAMED_ACTIVATIONS else None


def verified_name(eqn: Equation) -> str | None:
    """The activation that `eqn` is named for, if it has JAX's program and derivative rule."""
    if (name := claimed_name(eqn)) is None:
        return None
    function, first = _FUNCTIONS[name], input_operand(eqn)
    order = sorted(range(len(eqn.invars)), key=lambda place: place != first)
    types = [array_type(eqn.invars[place]) for place in order]
    most = 1 if name == "glu" else len(inspect.signature(function).parameters)
    if not (0 < len(types) <= most and all(map(_holds_numbers, types))):
        return None

    places, dtype = [order.index(place) for place in range(len(order))], types[0].dtype
    outline, rule = _outline(eqn, places, dtype), _rule_of(eqn)
    # A part of a model may have been traced under the other setting.
    for has_x64 in (jax.enable_x64.value, not jax.enable_x64.value):
        with jax.enable_x64(has_x64):
            own = _equation_of(function, types)
        if outline == _outline(own, range(len(order)), dtype):
            return name if rule == _rule_of(own) != [None] else None
    return None


def _equation_of(function: Any, types: list[Any]) -> Equation:
    """With no mesh and an even length, which suit any function in any context."""
    # JAX takes short cuts with empty arrays.
    shape = (0,) if 0 in types[0].shape else (2,)
    like = [jax.ShapeDtypeStruct(shape, t.dtype, weak_type=t.weak_type) for t in types]
    with dtypes.allowing_types(types), jax.disable_jit(False):
        return jax.make_jaxpr(function)(*like).eqns[-1]


def verified_name_of_rule(pending: Pending, operands: Sequence[Any]) -> str | None:
    """As `verified_name`, for a function with a custom rule that is about to run."""
    is_named = jaxprs.name_if_jaxs_own(pending.custom_function) in NAMED_ACTIVATIONS
    if not (is_named and pending.rehearse and pending.primitive.name == "custom_jvp_call"):
        return None
    try:
        return verified_name(pending.rehearse(operands))
    except jax.errors.JAXTypeError:
        # It needs concrete values, as none of JAX's does.
        return None


def input_operand(eqn: Equation) -> int:
    """Which operand of an activation is its input."""
    return jaxprs.operand_named(eqn, "x") if jaxprs.jit_name(eqn) else 0


def _holds_numbers(aval: Any) -> bool:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.number, bool))


def _rule_of(eqn: Equation) -> list[Any]:
    """The code of its rule, among `jax.nn`'s. `[None]` is for a rule that is anyone else's."""
    if not jaxprs.has_custom_rule(eqn):
        return []
    home = inspect.unwrap(_FUNCTIONS["relu"]).__code__.co_filename
    return [c for c in custom_rules.jaxs_own_code(eqn) if c.co_filename == home] or [None]


def _outline(eqn: Equation, operands: Sequence[Hashable], dtype: np.dtype) -> Hashable:
    """What `eqn` does with `operands`, whatever their shapes. Constants are taken in `dtype`."""
    name = "custom rule" if jaxprs.has_custom_rule(eqn) else eqn.primitive.name
    bodies = tuple(_outline_of_body(body, operands, dtype) for body in jaxprs.bodies(eqn))
    return name, bodies or tuple(operands), tuple(array_type(var).dtype for var in eqn.outvars)


def _outline_of_body(body: Program, operands: Sequence[Hashable], dtype: np.dtype) -> Hashable:
    """Every step and every result. A step with no result may still have an effect."""
    jaxpr = jaxprs.as_part(body)
    known, steps = dict(zip(jaxpr.invars, operands, strict=False)), []

    def read(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return np.asarray(var.val).astype(dtypes.mean_dtype(dtype)).tobytes()
        return known.get(var)

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        if eqn.primitive.name in _LAYOUT or _is_idle_cast(eqn, given):
            known[eqn.outvars[0]] = given[0]
            continue
        steps.append(_outline(eqn, given, dtype))
        known |= {var: (steps[-1], place) for place, var in enumerate(eqn.outvars)}
    return tuple(steps), tuple(map(read, jaxpr.outvars))


def _is_idle_cast(eqn: Equation, operands: list[Hashable]) -> bool:
    """Whether `eqn` casts a constant, or changes no more than whether a type is weak."""
    if eqn.primitive.name != "convert_element_type":
        return False
    return (
        isinstance(operands[0], bytes)
        or array_type(eqn.invars[0]).dtype == array_type(eqn.outvars[0]).dtype
    )
