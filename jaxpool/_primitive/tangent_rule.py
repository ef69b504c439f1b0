"""A formula of ordinary operations, with a first derivative that stays in the dtype's range.

JAX's own derivative of `scale * f(x / scale)` multiplies a gradient by the scale, and then divides
it again. In between it can overflow or vanish, and no order of the operations avoids that.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxpool._arguments.mode import in_mode, replaceable


@replaceable
def with_tangent_rule(result: Any, rule: Callable[..., Any], *operands: Any) -> Any:
    """`result`, which was computed from `operands`, with `rule(tangents, operands, result)` for its
    tangent. An operand that stands still has `None`, and the rule closes over no array.

    `jet` ignores the rule, so the derivatives that `result` came with must be right too. It fails
    on a custom rule that holds any operation (JAX 0.10.2 and 0.12.1), and this one holds none.
    """
    wrapped = jax.custom_jvp(lambda result, operands: result)
    mode, is_unjitted = in_mode.value, jax.config.values["jax_disable_jit"]

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        moves = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents[1])
        # Under `jit`, JAX calls the rule after the caller's contexts have ended.
        with in_mode(mode), jax.disable_jit(is_unjitted):
            result = wrapped(*primals)
            if not jax.tree.leaves(moves):
                return result, jax.custom_derivatives.zero_from_primal(result, symbolic_zeros=True)
            return result, rule(moves, primals[1], result)

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped(result, operands)
