"""Slices and pads along named axes."""

from typing import Any

import numpy as np
from jax import Array, lax


def along(axis: int, ndim: int, vector: Any) -> Any:
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])


def pad(x: Array, widths: dict[int, tuple[int, int]], fill: Any) -> Array:
    if not any(any(pair) for pair in widths.values()):
        return x
    config = [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def cut(x: Array, ranges: dict[int, range]) -> Array:
    kept = [ranges.get(axis) for axis in range(x.ndim)]
    if all(r is None or r == range(n) for r, n in zip(kept, x.shape, strict=True)):
        return x
    starts = [0 if r is None else r[0] for r in kept]
    stops = [n if r is None else r[-1] + 1 for r, n in zip(kept, x.shape, strict=True)]
    # On a sharded axis, XLA gives wrong values for a slice of one element with a larger stride.
    steps = [1 if r is None or len(r) == 1 else r.step for r in kept]
    return lax.slice(x, starts, stops, steps)
