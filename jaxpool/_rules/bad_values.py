"""What a pool does in place of raising, when a bad id, index, weight or exponent is traced.

Compiled code cannot raise. So the results that the bad value touches are made unmistakable, and
`checkify` is given something to report.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.mode import replaceable
from jaxpool._backends.barriers import not_folded


def nan_factor(is_bad: Array, dtype: np.dtype) -> Array:
    """NaN where `is_bad`, and elsewhere 1. `checkify.float_checks` reports the NaN."""
    # A NaN constant would trip jax_debug_nans even where it is not chosen.
    return jnp.sqrt(jnp.where(is_bad, np.float32(-1), np.float32(1))).astype(dtype)


def spoiled(y: Array, is_bad: Array) -> Array:
    """`y`, but NaN where `is_bad`, in its derivatives too.

    Other dtypes get what JAX gives for a read that is out of bounds: the lowest signed integer,
    the highest unsigned one, or True.
    """
    if jnp.issubdtype(y.dtype, jnp.inexact):
        # The rest is not multiplied by 1, which would flush a subnormal number.
        return jnp.where(is_bad, y * nan_factor(is_bad, y.dtype), y)
    if y.dtype == bool:
        return y | is_bad
    info = jnp.iinfo(y.dtype)
    return jnp.where(is_bad, np.array(info.min or info.max, y.dtype), y)


def usable_exponent(p: Array, is_bad: Array) -> Array:
    """`p`, with 1 in place of each bad entry, whose gradient is NaN."""
    return jnp.where(is_bad, 1.0, p * nan_factor(is_bad, p.dtype))


@replaceable
def shown_to_checkify(integers: Array, index: Array, size: int) -> Array:
    """`integers`, unchanged. `checkify.index_checks` reports `index` unless it is in `range(size)`.

    A zero is read at that index, and added. XLA removes the read, and all that computes the index,
    where `checkify.debug_check` would slow down every call of the program.
    """

    def read(index: Array) -> Array:
        zeros = jnp.zeros(size, bool)
        return lax.dynamic_index_in_dim(zeros, index, keepdims=False, allow_negative_indices=False)

    if (sharding := jax.typeof(index).sharding).mesh.explicit_axes:
        # A `vmap` over devices makes this a gather, and JAX does not say how its result lies.
        read = jax.sharding.auto_axes(read, out_sharding=sharding)
    return integers + read(index).astype(integers.dtype)


def range_shown_to_checkify(places: Array, size: int, *, lowest: int | None) -> Array:
    """`places`, unchanged. `checkify` reports one that is `size` or more, or is below `lowest`."""
    if 0 in places.shape:
        return places
    # `checkify` adds 1 to the index, in 32 bits.
    largest = min(jnp.iinfo(places.dtype).max, 2**31 - 2)
    hidden = not_folded(places)
    worst = jnp.clip(hidden.max(), 0, np.array(largest, places.dtype)).astype(np.int32)
    if lowest is not None and jnp.issubdtype(places.dtype, jnp.signedinteger):
        least = jnp.maximum(hidden.min(), -largest).astype(np.int32)
        worst = jnp.where(least < lowest, least, worst)
    return shown_to_checkify(places, worst, size)
