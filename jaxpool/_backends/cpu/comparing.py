"""A window's extremum and winners, in few instructions per tap."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.dtypes import float_bits
from jaxpool._backends import bits as winner_bits

# From this many taps, the instructions that a threshold saves are more than it costs.
_FEWEST_TAPS_FOR_A_THRESHOLD = 5


def extremum_and_bits(taps: Sequence[Array], *, largest: bool) -> tuple[Array, Array]:
    """For floats of 32 or 64 bits. A NaN wins."""
    # A select is one instruction, where a maximum that keeps NaN is several.
    beats = lax.gt if largest else lax.lt
    best = functools.reduce(lambda a, b: lax.select(beats(a, b), a, b), taps)
    has_nan = functools.reduce(lax.bitwise_or, [tap != tap for tap in taps])
    y = jnp.where(has_nan, np.nan, best)
    if len(taps) < _FEWEST_TAPS_FOR_A_THRESHOLD:
        return y, winner_bits.pack(winner_bits.wins(tap, y) for tap in taps)
    # Every comparison with a NaN is false, so one per tap finds the equals and the NaNs alike.
    threshold = jnp.where(has_nan, np.inf, _next_below(best if largest else -best))
    losers = (tap <= threshold if largest else tap >= -threshold for tap in taps)
    return y, winner_bits.pack(~loses for loses in losers)


def _next_below(x: Array) -> Array:
    """The largest float that compares as less than `x`. For -inf it is NaN."""
    bits = float_bits(x)
    bits = jnp.where(x > 0, bits - 1, (bits | jnp.iinfo(bits.dtype).min) + 1)
    below = lax.bitcast_convert_type(bits, x.dtype)
    # XLA has a CPU treat subnormal numbers as 0.
    return jnp.where(below >= x, -jnp.finfo(x.dtype).tiny, below)
