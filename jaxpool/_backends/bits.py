"""Arithmetic on the integer that says which taps of a window won."""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes


def bits_dtype(size: int) -> np.dtype:
    """What is saved for a window of `size` taps. Arithmetic on it is done in uint32."""
    return dtypes.unsigned_for((1 << size) - 1)


def pack(flags: Iterable[Array]) -> Array:
    """Bit `j` is set where flag `j` is."""
    bits = (
        lax.select(flag, *(lax.full_like(flag, value, np.uint32) for value in (1 << tap, 0)))
        for tap, flag in enumerate(flags)
    )
    return functools.reduce(jnp.bitwise_or, bits)


def wins(x: Array, extremum: Array) -> Array:
    """A NaN wins its window, though it equals nothing."""
    return (x == extremum) | (x != x) if dtypes.is_float(x.dtype) else x == extremum


def winners(taps: Sequence[Array], extremum: Array) -> Array:
    """The bits of the taps that win."""
    if not dtypes.is_float(extremum.dtype):
        return pack(tap == extremum for tap in taps)
    # Given `isnan(tap)`, XLA on a GPU would test the whole input first, and store the answers.
    is_nan = jnp.isnan(extremum)
    equal = pack(tap == jnp.where(is_nan, tap, extremum) for tap in taps)
    return jnp.where(is_nan, equal ^ np.uint32((1 << len(taps)) - 1), equal)


def as_saved(bits: Array, extremum: Array, size: int, *, first: bool) -> Array:
    """In the narrowest dtype. With `first`, only the lowest bit stays; among NaNs, the highest."""
    if first:
        below = bits
        for doubling in range((size - 1).bit_length()):
            below |= below >> (1 << doubling)
        bits = lax.select(jnp.isnan(extremum), below ^ (below >> 1), bits & -bits)
    return bits.astype(bits_dtype(size))


def count(bits: Array) -> Array:
    return lax.population_count(bits.astype(np.uint32))


def if_won(bit: Array | np.uint32, bits: Array, value: Array) -> Array:
    """`value` where `bit` is among `bits`, and elsewhere 0."""
    return jnp.where(bits.astype(np.uint32) & bit != 0, value, np.zeros((), value.dtype))


def sum_of_winners(bits: Array, taps: Iterable[Array]) -> Array:
    terms = (if_won(np.uint32(1 << j), bits, tap) for j, tap in enumerate(taps))
    return functools.reduce(lax.add, terms)


def share(bits: Array, grad: Array) -> Array:
    """Each winner's part of its window's gradient."""
    return grad / jnp.maximum(count(bits), 1).astype(grad.dtype)
