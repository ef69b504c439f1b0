"""Telling programs apart, for the keys of caches."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxpool._hosts import custom_rules, jaxprs
from jaxpool._hosts.jaxprs import Equation, Program


def _params_without_bodies(eqn: Equation) -> Hashable:
    return tuple(pair for pair in eqn.params.items() if not any(jaxprs.programs_in(pair[1])))


def settings(eqn: Equation) -> Hashable:
    """The primitive and its parameters, with weak references in place of the bodies."""
    return eqn.primitive, _params_without_bodies(eqn), tuple(map(weakref.ref, jaxprs.bodies(eqn)))


class _SameObject:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and other.value is self.value


def _has_jaxs_own_rule(eqn: Equation) -> bool:
    return bool(jaxprs.jax_function(eqn) and custom_rules.jaxs_own_code(eqn))


def fingerprint(program: Program, *, with_custom_rules: bool) -> Hashable:
    """A value that is equal for programs that do the same, given the same constants.

    A custom rule is a new Python function in every trace, and equals no other. So JAX's own rules
    count by their forward pass alone, and so do all others unless `with_custom_rules`.
    """
    jaxpr = jaxprs.as_part(program)
    numbers: dict[Any, int] = {}

    def of_variable(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    def of_body(body: Program) -> Hashable:
        consts = tuple(map(_SameObject, getattr(body, "consts", ())))
        return fingerprint(body, with_custom_rules=with_custom_rules), consts

    def of_equation(eqn: Equation) -> Hashable:
        is_opaque = jaxprs.has_custom_rule(eqn) or jaxprs.is_class_based(eqn)
        is_ignored = is_opaque and (not with_custom_rules or _has_jaxs_own_rule(eqn))
        params = () if is_ignored else _params_without_bodies(eqn)
        variables = tuple(map(of_variable, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, params, variables, tuple(map(of_body, jaxprs.bodies(eqn)))

    given = tuple(map(of_variable, (*jaxpr.constvars, *jaxpr.invars)))
    return given, tuple(map(of_equation, jaxpr.eqns)), tuple(map(of_variable, jaxpr.outvars))
