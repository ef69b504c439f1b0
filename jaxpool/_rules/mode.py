"""The rule behind the mode: each window's commonest label, and the smallest of those that tie."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend, extreme
from jaxpool._backends.ranks import LongWindows, WindowPart
from jaxpool._primitive.operation import Operation
from jaxpool._rules.mean import masked, window_count
from jaxpool._rules.quantile import countable_grid
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

# 5x5 and 3x3x3.
_MOST_TAPS_COMPARED = 27


def window_mode(window: Window, x: Array, mask: Array | None) -> Array:
    """0 if `mask` leaves a window empty."""
    mask = None if mask is None else window.at_full_length(mask)
    # Every platform, and onnxruntime, can compare 32-bit integers.
    labels = x.astype(np.int32) if x.dtype.itemsize < 4 else x
    return _mode(window, labels, mask)[0].astype(x.dtype)


@Operation.forward
def _mode(backend: Backend, window: Window, x: Array, mask: Array | None) -> list[Array]:
    grid = countable_grid(window)
    if grid.size <= _MOST_TAPS_COMPARED:
        if mask is None and grid.is_padded:
            mask = window.at_full_length(jnp.ones((1,) * x.ndim, bool))
        return [_by_pairs(backend, grid, x, mask)]
    return [_label_by_label(window, grid, x, mask)]


def _by_pairs(backend: Backend, grid: Grid, x: Array, mask: Array | None) -> Array:
    """Each tap counts the taps from itself on that equal it, so a label's first counts them all."""
    loops = backend.on_grid(grid)
    labels = loops.slices(loops.padded(x, 0))
    votes: list[Any] = [np.int32(1)] * grid.size
    if mask is not None:
        votes = loops.slices(loops.padded(mask.astype(np.int32), 0))
    mode, most = jnp.zeros_like(labels[0]), jnp.zeros_like(labels[0], np.int32)
    for i, label in enumerate(labels):
        later = zip(labels[i + 1 :], votes[i + 1 :], strict=True)
        count = functools.reduce(jnp.add, (jnp.where(t == label, v, 0) for t, v in later), votes[i])
        wins = (count > most) | ((count == most) & (label < mode) & (count > 0))
        mode, most = jnp.where(wins, label, mode), jnp.where(wins, count, most)
    return mode


def _label_by_label(window: Window, grid: Grid, x: Array, mask: Array | None) -> Array:
    """Each round counts every window's next larger label, until no later one could win."""
    windows, lowest = LongWindows(grid.slides, x.ndim), extreme(x.dtype, largest=False)
    present = window.at_full_length(jnp.ones((1,) * x.ndim, bool)) if mask is None else mask
    blocks = [windows.blocks(x, 0), windows.blocks(present, False)]

    def least_from(part: WindowPart) -> Array:
        (labels, present), (start,) = part.inputs, part.outputs
        return jnp.where(present & (labels >= start), labels, lowest.identity)

    def equal(part: WindowPart) -> Array:
        return (part.inputs[1] & (part.inputs[0] == part.outputs[0])).astype(np.int32)

    def count_next(state: Any) -> Any:
        start, left, mode, most = state
        label = windows.per_window(least_from, blocks, [start], lowest)
        # After the largest integer, `start` wraps around, but then nothing is left.
        count = masked(windows.per_window(equal, blocks, [label]), left > 0)
        left = masked(left - count, count > 0)
        return label + 1, left, jnp.where(count > most, label, mode), jnp.maximum(count, most)

    # These lie on a mesh as the results do.
    zeros = jnp.zeros_like(windows.per_window(lambda part: part.inputs[0], blocks))
    none = zeros.astype(np.int32)
    sizes = none + window_count(window, mask, x.ndim, np.int32)
    start = zeros + dtypes.bound(x.dtype, upper=False)
    return lax.while_loop(lambda s: (s[1] > s[3]).any(), count_next, (start, sizes, zeros, none))[2]
