"""Zeros to add to the floats of a tree. The gradient in them is the gradient at that place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters.ad import zeros_like_aval

from jaxpool._arguments.checks import is_traced


def has_gradient(leaf: Any) -> bool:
    """Whether `leaf` is, or describes, an array of floats."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def float_part(tree: Any) -> Any:
    """`tree` with None for whatever has no gradient."""
    return jax.tree.map(lambda leaf: leaf if has_gradient(leaf) else None, tree)


def add_to(tree: Any, part: Any) -> Any:
    return jax.tree.map(lambda leaf, extra: leaf if extra is None else leaf + extra, tree, part)


def type_of(tree: Any) -> Any:
    """The shapes, dtypes and shardings of the float arrays in `tree`."""
    return jax.tree.map(jax.typeof, float_part(tree))


def zero_like_batch(*trees: Any) -> Array:
    """A constant zero that is batched by `vmap`, or varies in `shard_map`, wherever `trees` are.

    The cotangent of an unbatched value is summed over the batch, which would mix the examples.
    """
    never = jnp.zeros((), bool)
    for leaf in filter(is_traced, jax.tree.leaves(trees)):
        leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
        # A tracer may stand for something else, such as one of Flax's hijax variables.
        if not isinstance(leaf, Array):
            continue
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        leaf = lax.stop_gradient(leaf)
        never |= jnp.any((leaf != leaf) & False)
    return jnp.where(never, 1.0, 0.0)


def zeros_of(types: Any, zero: Array) -> Any:
    """Zeros of `types`, batched as `zero` is. Adding them changes no value, and no type."""

    def zeros(aval: Any) -> Array:
        # Only -0.0 leaves every float as it is, and `zero` is weak, so it takes any dtype.
        return -(zeros_like_aval(aval) + zero)

    return jax.tree.map(zeros, types)
