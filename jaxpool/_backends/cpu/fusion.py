"""Steering which loops XLA makes on a CPU.

After a JAX upgrade, check these with the benchmark.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.dtypes import float_bits
from jaxpool._backends.barriers import between_barriers

_BARRIERS_HOLD = jax.__version_info__ >= (0, 11, 2)


def in_own_loop(fn: Callable[..., Any], *args: Any) -> Any:
    """As `between_barriers`, on any version of JAX."""
    # Before JAX 0.11.2, XLA drops a CPU program's barriers before it fuses.
    return between_barriers(fn, *args) if _BARRIERS_HOLD else in_a_branch(fn, *args)


def in_a_branch(fn: Callable[..., Any], *args: Any) -> Any:
    """XLA fuses nothing into a branch, and frees its temporary arrays when it ends."""
    fn = jax.jit(fn)

    def never(*args: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, fn(*args))

    return lax.cond(lax.optimization_barrier(True), fn, never, *args)


def out_of_library_kernel(total: Array) -> Array:
    """`total`, through a select, which XLA never puts in the same library kernel as a sum.

    For correctness: in JAX 0.10.2, a kernel that sums a product with a broadcast array in it, and
    then does any more arithmetic, gives wrong values once its result is large. JAX 0.12.1 is right.
    """
    return jnp.where(lax.optimization_barrier(True), total, np.zeros((), total.dtype))


def in_one_loop(value: Array, bits: Array, *, is_padded: bool) -> tuple[Array, Array]:
    """A float of 32 or 64 bits and an integer, computed together so that their input is read once.

    On a CPU only a reduction has several results. This one merges two copies, and LLVM unrolls it.
    """
    if is_padded:
        # XLA fuses a pad only if a single path leads from it, so both share one broadcast. The
        # select keeps XLA from taking them apart before that broadcast.
        as_float = lax.bitcast_convert_type(bits.astype(float_bits(value).dtype), value.dtype)
        both = lax.broadcast(lax.complex(value, as_float), (2,))
        is_first = lax.expand_dims(lax.iota(np.int32, 2), range(1, both.ndim)) == 0
        both = jnp.where(is_first, both, 0)
        copies = (both.real, float_bits(both.imag).astype(bits.dtype))
    else:
        copies = (lax.broadcast(value, (2,)), lax.broadcast(bits, (2,)))

    # `merge` stays in the traced program, so it must not close over the tracer `value`.
    dtype = value.dtype

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        either = float_bits(a[0]) | float_bits(b[0])
        return lax.bitcast_convert_type(either, dtype), a[1] | b[1]

    return lax.reduce(copies, (np.zeros((), dtype), np.zeros((), bits.dtype)), merge, (0,))
