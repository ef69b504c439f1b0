"""Where a quantile lies among a window's elements: at one rank, or between two."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._rules.mean import window_count
from jaxpool._windows.geometry import SegmentAxis
from jaxpool._windows.window import Window


class Ranks(NamedTuple):
    """One or two ranks, from 0, and the share of each. They are numbers, or arrays per window."""

    places: list[Any]
    shares: list[Any]


def interpolated(values: list[Array], shares: list[Any]) -> Array:
    """From the element at each rank."""
    if len(values) == 1:
        return values[0]
    low, high = values
    # Halved, the smallest floats would be lost; and doubled, the largest.
    is_large = jnp.maximum(jnp.abs(low), jnp.abs(high)) > 1
    boost, back = (jnp.where(is_large, 1, jnp.full_like(low, n)) for n in (2, 0.5))
    between = (low * boost * shares[0] + high * boost * shares[1]) * back
    return jnp.where(low == high, low, between)


def quantile_ranks(window: Window, q: float, mask: Array | None, like: Array) -> Ranks:
    """The shares have the rank of `like`, and the dtype of its sums.

    `q` is read as a fraction, so that 0.29 of 100 steps is exactly 29, and takes no share of 28.
    """
    # The last digits of a float32 product of `q` and the size, times this, must fit 31 bits.
    size = window.size if isinstance(window.size, int) else 2**31
    finest = 2**30 // (2 + min(size, 2**31) // 2**22)
    top, bottom = Fraction(q).limit_denominator(finest).as_integer_ratio()
    steps = _sizes(window, mask, like.ndim) - 1
    if isinstance(steps, int):
        rank, part = divmod(steps * top, bottom)
        shares: list[Any] = [(bottom - part) / bottom, part / bottom]
        return Ranks([rank, rank + 1], shares) if part else Ranks([rank], [1.0])
    if bottom == 1:
        return Ranks([steps * top], [1.0])
    if bottom == 2:
        # Where the two ranks are one, any shares will do.
        return Ranks([steps // 2, steps - steps // 2], [0.5, 0.5])
    # The products may wrap around, but their difference is small, and so is right.
    guess = (steps.astype(np.float32) * np.float32(top / bottom)).astype(np.int32)
    more, rest = jnp.divmod(steps * top - guess * bottom, bottom)
    dtype = dtypes.sum_dtype(like.dtype)
    low, shares = guess + more, [part.astype(dtype) / bottom for part in (bottom - rest, rest)]
    return Ranks([low, low + (rest != 0).astype(np.int32)], shares)


def _sizes(window: Window, mask: Array | None, ndim: int) -> Any:
    """How many elements each window holds, or 1 for none; an int if all hold as many."""
    slides = [slide for slide in window.slides if not isinstance(slide, SegmentAxis)]
    if mask is None and slides:
        counts = [slide.tap_counts(with_padding=False) for slide in slides]
        if all(isinstance(count, int) for count in counts):
            return math.prod(counts)
    return window_count(window, mask, ndim, np.int32)
