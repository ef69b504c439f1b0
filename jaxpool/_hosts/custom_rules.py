"""Whose derivative rule a `custom_jvp` has.

An equation holds its rule under several wrappers, and `defjvps` gives anyone's rule a name and a
source line in JAX. So this follows the wrappers to the functions inside, and runs none of them.
"""

import functools
import inspect
from types import CodeType
from typing import Any

from jax.extend.linear_util import WrappedFun

from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import Equation


def jaxs_own_code(eqn: Equation) -> list[CodeType]:
    """The code of the rule of `eqn` and of its wrappers; none, unless all of it is JAX's."""
    rule = getattr(jaxprs.class_based_operation(eqn), "jvp_rule", None)
    pending, seen, codes = [eqn.params.get("jvp_jaxpr_fun", rule)], {}, []
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if inspect.isfunction(value):
            if not jaxprs.is_in_jax(value.__code__.co_filename):
                return []
            codes.append(value.__code__)
        pending += _inside(value)
    return codes


def _inside(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        return list(inspect.getclosurevars(value).nonlocals.values())
    if isinstance(value, WrappedFun):
        return [value.f]
    if isinstance(value, functools.partial):
        return [value.func, *value.args]
    return list(value) if isinstance(value, tuple) else []
