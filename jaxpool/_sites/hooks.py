"""Hooks on the backward pass of a pure function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from jaxpool._arguments.checks import holds_tracer
from jaxpool._hosts import interpreter, jaxprs
from jaxpool._hosts.jaxprs import Program
from jaxpool._pools.marks import marking
from jaxpool._sites.calls import changing_nothing
from jaxpool._sites.zeros import add_to, float_part, type_of, zero_like_batch, zeros_of

Hook = Callable[[Any, Any, Any], Any]
"""`hook(grad_input, grad_output, x)` returns a new `grad_input`, or `None` to keep it."""


def dry_run(call: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """The type of what `call` returns, and the arrays that it reads, without computing it."""
    found, call = [], changing_nothing(call)
    closed = jax.make_jaxpr(lambda: found.append(type_of(call())))()
    return found[0], list(closed.consts)


def _checked(hook: Hook, grad_input: Any, grad_output: Any, x: Any) -> Any:
    result = hook(grad_input, grad_output, x)
    if result is None:
        return grad_input
    wanted, got = (jax.tree.map(np.shape, tree) for tree in (grad_input, result))
    if got != wanted:
        raise ValueError(
            f"hook returned a gradient of shape {got} for an input of shape {wanted}. Return the "
            "shape of grad_input, or None to leave it as it is."
        )
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, grad_input)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _entry(run_hook: Callable[..., Any], x: Any, carrier: Any, consts: list[Any]) -> Any:
    """Returns `x` and `carrier`: zeros for the output, whose gradient will be `grad_output`."""
    return x, carrier


def _entry_forward(run_hook: Callable[..., Any], *primals: Any) -> tuple[Any, Any]:
    x, carrier, consts = jax.tree.map(lambda primal: primal.value, primals)
    is_differentiated = any(primal.perturbed for primal in jax.tree.leaves(primals[0]))
    return (x, carrier), (x, consts) if is_differentiated else None


def _instantiated(grad: Any) -> Array:
    return zeros_like_aval(grad.aval) if isinstance(grad, SymbolicZero) else grad


def _entry_backward(run_hook: Callable[..., Any], saved: Any, grads: Any) -> tuple[Any, None, None]:
    if saved is None:
        return None, None, None
    x, consts = saved
    grads = jax.tree.map(_instantiated, grads)
    return run_hook(consts, *grads, x), None, None


_entry.defvjp(_entry_forward, _entry_backward, symbolic_zeros=True)


def is_hookable(x: Any) -> bool:
    """Whether `x` may be differentiated: a concrete array never is."""
    return holds_tracer(float_part(x))


class Hooked(NamedTuple):
    """The hook runs if `x` is used in place of the input, and `carrier` is added to the output."""

    x: Any
    carrier: Any
    hook_program: Program


def attach_hook(hook: Hook, x: Any, y_type: Any, reads: Any) -> Hooked:
    """For a call on `x` that also reads the arrays in `reads`, and gives a result of `y_type`."""
    x = jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float) else leaf, x)
    floats = float_part(x)

    zero = zero_like_batch(x, reads)
    floats = add_to(floats, zeros_of(type_of(floats), zero))
    # A custom_vjp may not close over traced values, so the hook's become arguments.
    with marking(False):
        closed = jax.make_jaxpr(functools.partial(_checked, hook))(
            floats, zeros_of(y_type, zero), floats
        )
    program, structure = jaxprs.as_part(closed)._replace(consts=()), jax.tree.structure(floats)

    def run_hook(consts: list[Any], *args: Any) -> Any:
        results = interpreter.run(program._replace(consts=consts), jax.tree.leaves(args))
        return jax.tree.unflatten(structure, results)

    zero += zero_like_batch(closed.consts)
    floats = add_to(floats, zeros_of(type_of(floats), zero))
    enter: Any = functools.partial(_entry, run_hook)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # In JAX 0.10.2 to 0.12.1, an eager `shard_map` refuses a rule with symbolic zeros.
        enter = jax.jit(enter)
    floats, carrier = enter(floats, zeros_of(y_type, zero), list(closed.consts))
    x = jax.tree.map(lambda old, new: old if new is None else new, x, floats)
    return Hooked(x, carrier, program)


def call_with_hook(
    call: Callable[[Any], Any], x: Any, hook: Hook, preview: Callable[[], tuple[Any, Any]]
) -> Any:
    """`call(x)`, with `hook` on its backward pass. `preview()` gives what `dry_run` does."""
    if not is_hookable(x):
        return call(x)
    hooked = attach_hook(hook, x, *preview())
    return add_to(call(hooked.x), hooked.carrier)
