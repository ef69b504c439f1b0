"""Slices, pads and gathers along named axes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax


def along(axis: int, ndim: int, vector: Any) -> Any:
    return vector.reshape([-1 if i == axis else 1 for i in range(ndim)])


def pad(x: Array, widths: dict[int, tuple[int, int]], fill: Any) -> Array:
    if not any(any(pair) for pair in widths.values()):
        return x
    config = [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), config)


def sum_of_dilated(y: Array, windows: dict[int, tuple[int, int, tuple[int, int], int]]) -> Array:
    """Window sums at a stride of 1, with `y`'s elements moved apart.

    An axis has its window's size, the step between elements, the padding and the dilation.
    """
    config = [windows.get(axis, (1, 1, (0, 0), 1)) for axis in range(y.ndim)]
    sizes, steps, ends, dilations = zip(*config, strict=True)
    # For correctness: XLA can abort the process on negative padding, so that is cut off afterwards.
    # The GPU's compiler of JAX 0.10.2 did; later ones have not been tried.
    pads: Any = [tuple(max(n, 0) if isinstance(n, int) else n for n in pair) for pair in ends]
    total = lax.reduce_window(
        y, np.zeros((), y.dtype), lax.add, sizes, None, pads, steps, dilations
    )
    for axis, (wanted, used) in enumerate(zip(ends, pads, strict=True)):
        if wanted != used:
            start, stop = used[0] - wanted[0], total.shape[axis] - used[1] + wanted[1]
            total = lax.slice_in_dim(total, start, stop, axis=axis)
    return total


def cut(x: Array, ranges: dict[int, range]) -> Array:
    kept = [ranges.get(axis) for axis in range(x.ndim)]
    if all(r is None or r == range(n) for r, n in zip(kept, x.shape, strict=True)):
        return x
    starts = [0 if r is None else r[0] for r in kept]
    stops = [n if r is None else r[-1] + 1 for r, n in zip(kept, x.shape, strict=True)]
    # On a sharded axis, XLA gives wrong values for a slice of one element with a larger stride
    # (JAX 0.10.2 and 0.12.1).
    steps = [1 if r is None or len(r) == 1 else r.step for r in kept]
    return lax.slice(x, starts, stops, steps)


def sharding_across(axis: int, x: Array, places: Array) -> jax.NamedSharding | None:
    """For the result of a scatter or a gather along `axis`; `None` if neither array is sharded."""
    shardings = [jax.typeof(array).sharding for array in (x, places)]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return None
    own, others = ([*s.spec[:axis], None, *s.spec[axis + 1 :]] for s in shardings)
    spec = own if any(own) else others
    return jax.NamedSharding(mesh, jax.P(*spec))


def placed_by_the_compiler(
    step: Callable[..., Array], sharding: jax.NamedSharding | None
) -> Callable[..., Array]:
    """On an explicit mesh, JAX does not say how the result of a scatter or a gather lies."""
    return step if sharding is None else jax.sharding.auto_axes(step, out_sharding=sharding)
