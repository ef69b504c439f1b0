"""Ways to call one of JAX's activations, and other functions that have its name."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax


def named_as(activation):
    return functools.wraps(activation)


def elementwise(fn):
    """`fn`, a function of a scalar, on every element."""
    return lambda x: fn(x.ravel()).reshape(x.shape)


def from_a_jaxpr(fn):
    def call(x):
        program = jax.make_jaxpr(fn)(x)
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, x)[0]

    return call


def with_own_backward_rule(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, grad: (3 * grad,))
    return lambda x: wrapped(x)


def with_own_tangent(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda primals, tangents: (fn(*primals), 3 * tangents[0]))
    return wrapped


def with_own_slope(fn):
    """`defjvps` gives the rule the very name and source line that those of JAX have."""
    wrapped = jax.custom_jvp(getattr(fn, "fun", fn))
    wrapped.defjvps(lambda tangent, y, x, *_: 3 * tangent)
    return wrapped


def with_the_rule_of_relu(fn):
    wrapped = jax.custom_jvp(named_as(jax.nn.relu)(lambda x: 2 * fn(x)))
    wrapped.defjvp(jax.nn.relu.jvp)
    return wrapped


def of_one_argument(fn):
    """`custom_vjp` fills in the defaults of a signature that it finds."""
    call = named_as(fn)(lambda x: fn(x))
    call.__signature__ = inspect.signature(lambda x: x)
    return call


# Each gives a function that holds one call of the activation, as JAX wrote it.
GENUINE = {
    "bare": lambda fn: fn,
    "keyword": lambda fn: lambda x: fn(x=x),
    "jit": jax.jit,
    "jit twice": lambda fn: jax.jit(jax.jit(fn)),
    "inline jit": functools.partial(jax.jit, inline=True),
    "jit of a partial": lambda fn: jax.jit(functools.partial(fn)),
    "jit of a pytree": lambda fn: jax.jit(jax.tree_util.Partial(fn)),
    "filter_jit": eqx.filter_jit,
    "named_call": jax.named_call,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "jit of vmap": lambda fn: jax.jit(jax.vmap(fn, -1, -1)),
    "vmap of jit": lambda fn: jax.vmap(jax.jit(fn), 1, 1),
    "vectorize": lambda fn: jax.jit(jnp.vectorize(fn)),
    "map": lambda fn: functools.partial(lax.map, jax.jit(fn)),
    "jaxpr": from_a_jaxpr,
    "vmap of a jaxpr": lambda fn: jax.vmap(from_a_jaxpr(fn)),
    "scaled": lambda fn: jax.jit(named_as(fn)(lambda x: 2 * fn(x) - 1)),
    "shifted": lambda fn: jax.jit(named_as(fn)(lambda x: fn(x - 1))),
    "flipped": lambda fn: jax.jit(named_as(fn)(lambda x: fn(x)[::-1])),
    "stopped": lambda fn: jax.jit(named_as(fn)(lambda x: x + lax.stop_gradient(fn(x)))),
    "misnamed": lambda fn: jax.jit(named_as(jax.nn.relu6)(lambda x: fn(x))),
    "first of two": lambda fn: lambda x: jax.jit(named_as(fn)(lambda x: (fn(x), -x)))(x)[0],
    "second operand": lambda fn: lambda x: jax.jit(named_as(fn)(lambda x, y: fn(y)))(-x, x),
}
# These have the name too, but hold no activation that a tool may change.
NAMESAKES = {
    "custom_vjp": lambda fn: with_own_backward_rule(of_one_argument(fn)),
    "jit of custom_vjp": lambda fn: jax.jit(
        named_as(fn)(with_own_backward_rule(of_one_argument(fn)))
    ),
    "custom_jvp": lambda fn: with_own_tangent(of_one_argument(fn)),
    "jit of custom_jvp": lambda fn: jax.jit(with_own_tangent(of_one_argument(fn))),
    "defjvps": lambda fn: with_own_slope(fn if hasattr(fn, "fun") else of_one_argument(fn)),
    "vmap of defjvps": lambda fn: jax.vmap(NAMESAKES["defjvps"](fn)),
    "jit of defjvps": lambda fn: jax.jit(NAMESAKES["defjvps"](fn)),
    "the rule of relu": lambda fn: with_the_rule_of_relu(fn),
    "by hand": lambda fn: jax.jit(named_as(fn)(lambda x: jnp.maximum(x, 0))),
    "derivative": lambda fn: elementwise(jax.jit(jax.vmap(jax.grad(fn)))),
    "forward derivative": lambda fn: elementwise(jax.jit(jax.vmap(jax.jacfwd(fn)))),
}
# Each is a `leaky_relu` with a slope of 1/2.
HALF_SLOPES = {
    "jit of a partial": jax.jit(functools.partial(jax.nn.leaky_relu, negative_slope=0.5)),
    "static": lambda x: jax.jit(jax.nn.leaky_relu, static_argnums=1)(x, 0.5),
    "traced": lambda x: jax.jit(jax.nn.leaky_relu)(negative_slope=0.5, x=x),
    "an array": lambda x: jax.nn.leaky_relu(x, jnp.float32(0.5)),
    "unwrapped": jax.jit(functools.partial(jax.nn.leaky_relu.__wrapped__, negative_slope=0.5)),
    "batched": lambda x: jax.vmap(jax.nn.leaky_relu)(x, jnp.full(len(x), 0.5)),
}
