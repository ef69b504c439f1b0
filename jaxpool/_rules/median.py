"""The rule behind the median: the gradient goes to the taps that equal a middle value.

Elements are compared as *keys*: integers in the same order, of which NaN is the lowest and an
absent element the highest. A short window saves a bit per tap for each middle value, as a maximum
does. A long one saves the keys, the middle keys, and for each of those its count or its first tap.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends import bits as winner_bits
from jaxpool._backends.interface import SUM, Backend, Monoid, Term, extreme
from jaxpool._backends.keys import from_keys, to_keys
from jaxpool._backends.ranks import LongWindows, WindowPart, at_rank, in_order
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._windows.geometry import Slide, is_surely_at_least
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

# 5x5 and 3x3x3.
_MOST_TAPS_SORTED = 27
_FEWEST_CHANNELS = 16


def window_median(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    """The median of each window's real elements; 0 if `mask` leaves it empty."""
    if (size := _grid(window).size) >= 2**31:
        raise ValueError(
            f"window_shape gives windows of {size:,} elements, and a median takes fewer than "
            "2**31. Use a smaller window."
        )
    return median_of_floats(window, x.astype(dtypes.mean_dtype(x.dtype)), mask, ties)


@replaceable
def median_of_floats(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    channels = x.shape[max(window.axes) + 1 :]
    if channels and is_surely_at_least(_FEWEST_CHANNELS - 1 - math.prod(channels), 0):
        # Every tap is read many times, and a row fills a vector where a few channels do not.
        x, mask = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (x, mask))
        return jnp.moveaxis(median_of_floats(window.shifted(), x, mask, ties), 0, -1)
    return _median(window, x, mask, ties=ties)[0]


def midpoint(low: Array, high: Array) -> Array:
    # Halving first would lose the smallest floats, and adding first the largest.
    is_large = jnp.maximum(jnp.abs(low), jnp.abs(high)) > 1
    before, after = (jnp.where(half, 0.5, jnp.ones_like(low)) for half in (is_large, ~is_large))
    return (low * before + high * before) * after


def _grid(window: Window) -> Grid:
    return Grid(tuple(slide.trimmed() for slide in window.slides if isinstance(slide, Slide)))


def _nan_and_absent(keys: Array) -> tuple[Any, Any]:
    return dtypes.bound(keys.dtype, upper=False), dtypes.bound(keys.dtype, upper=True)


def keys_of(x: Array, mask: Array | None) -> Array:
    x = dtypes.widened_as_stored(x)
    keys = to_keys(x, largest=True)
    nan, absent = _nan_and_absent(keys)
    keys = jnp.where(jnp.isnan(x), nan, keys)
    return keys if mask is None else jnp.where(mask, keys, absent)


def value_of(key: Array, dtype: np.dtype) -> Array:
    nan, absent = _nan_and_absent(key)
    value = jnp.where(key == absent, 0, from_keys(key, dtypes.sum_dtype(dtype), largest=True))
    return jnp.where(key == nan, np.nan, value)


@Operation.forward
def _median(
    backend: Backend, window: Window, x: Array, mask: Array | None, *, ties: str
) -> list[Array]:
    """The medians, and then what is saved."""
    grid = _grid(window)
    is_full = mask is None and not grid.is_padded
    search = _sorted_middles if grid.size <= _MOST_TAPS_SORTED else _counted_middles
    middles, saved = search(backend, grid, x, mask, ties, is_full)
    y = functools.reduce(midpoint, (value_of(key, x.dtype) for key in middles))
    return [y.astype(x.dtype), *saved]


_Found = tuple[list[Array], list[Array]]


def _sorted_middles(
    backend: Backend, grid: Grid, x: Array, mask: Array | None, ties: str, is_full: bool
) -> _Found:
    loops = backend.on_grid(grid)

    def padded_keys(x: Array) -> Array:
        keys = keys_of(x, mask)
        return loops.padded(keys, _nan_and_absent(keys)[1])

    # Winners are found by equality, so every reader must see one stored array.
    padded = backend.isolate(padded_keys, x)
    nan, absent = _nan_and_absent(padded)

    def middle_keys(padded: Array) -> list[Array]:
        taps = loops.slices(padded)
        ordered = in_order(taps)
        if is_full:
            middles = ordered[(grid.size - 1) // 2 : grid.size // 2 + 1]
        else:
            count = sum((tap != absent).astype(np.int32) for tap in taps)
            middles = [ordered[0]] * 2
            for rank, key in enumerate(ordered[1 : grid.size // 2 + 1], 1):
                middles = [jnp.where(count >= 2 * rank + 1 - i, key, middles[i]) for i in (0, 1)]
        has_nan = functools.reduce(lax.min, taps) == nan
        return [jnp.where(has_nan, nan, key) for key in middles]

    # For speed: fused into each of its readers, the network would run again.
    middles, saved = backend.isolate(middle_keys, padded), []
    for key in middles:
        bits = jnp.where(key == absent, 0, winner_bits.winners(loops.slices(padded), key))
        value = value_of(key, x.dtype)
        saved.append(winner_bits.as_saved(bits, value, grid.size, first=ties == "first"))
    return middles, saved


# `per_window(term, outputs, monoid)` merges `term(key, *outputs)` over the keys of each window.
PerWindow = Callable[[Term, list[Array], Monoid], Array]


def _count(per_window: PerWindow, test: Term, key: Array) -> Array:
    return per_window(lambda *pair: test(*pair).astype(np.int32), [key], SUM)


def count_to_middles(per_window: PerWindow, dtype: np.dtype, size: int | None) -> list[Array]:
    """The middle keys of floats of `dtype`. `size` is given if every window holds that many."""
    wide = dtypes.sum_dtype(dtype)
    lowest = extreme(f"int{8 * wide.itemsize}", largest=False)
    least = per_window(lambda keys: keys, [], lowest)
    nan, absent = _nan_and_absent(least)
    if size is None:
        sizes = per_window(lambda keys: (keys != absent).astype(np.int32), [], SUM)
    else:
        sizes = jnp.full_like(least, size, np.int32)
    # A half float's key ends in zeros.
    bits = 8 * wide.itemsize - (jnp.finfo(wide).nmant - jnp.finfo(dtype).nmant)
    count_below = functools.partial(_count, per_window, jnp.less)
    middles = [at_rank(count_below, (sizes - 1) // 2, least.dtype, bits)]
    if size is None or size % 2 == 0:
        (low,) = middles
        above = per_window(lambda keys, low: jnp.where(keys > low, keys, absent), [low], lowest)
        middles.append(jnp.where(_count(per_window, jnp.less_equal, low) > sizes // 2, low, above))
    return [jnp.where((least == nan) | (least == absent), least, key) for key in middles]


def _counted_middles(
    backend: Backend, grid: Grid, x: Array, mask: Array | None, ties: str, is_full: bool
) -> _Found:
    windows, keys = LongWindows(grid.slides, x.ndim), backend.isolate(keys_of, x, mask)
    nan, absent = _nan_and_absent(keys)
    blocks = windows.blocks(keys, absent)

    def per_window(term: Term, outputs: list[Array], monoid: Monoid) -> Array:
        return windows.per_window(
            lambda part: term(*part.inputs, *part.outputs), [blocks], outputs, monoid
        )

    middles = count_to_middles(per_window, x.dtype, grid.size if is_full else None)

    def first_tap(key: Array) -> Array:
        """Among NaNs, the last."""
        first = extreme(np.int32, largest=False)

        def place(part: WindowPart) -> Array:
            rank = jnp.where(part.outputs[0] == nan, -part.tap, part.tap)
            return jnp.where(part.inputs[0] == part.outputs[0], rank, first.identity)

        return jnp.abs(windows.per_window(place, [blocks], [key], first))

    holders = [
        first_tap(key) if ties == "first" else _count(per_window, lax.eq, key) for key in middles
    ]
    return middles, [keys, *middles, *holders]


@_median.define_tangents
def _median_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, ties: str
) -> list[Array]:
    return _collect_from_middles(window, tangents[0], *results[1:], ties=ties)


def _middles_and_holders(saved: Sequence[Array]) -> list[tuple[Array, Array]]:
    count = len(saved) // 2
    return list(zip(saved[1 : 1 + count], saved[1 + count :], strict=True))


def _at_holders(part: WindowPart, value: Array, ties: str) -> Array:
    """The first input is the keys, and the first outputs a middle key and its holder."""
    (keys, *_), (key, holder, *_) = part.inputs, part.outputs
    return jnp.where(part.tap == holder if ties == "first" else keys == key, value, 0)


def _share(y: Array, key: Array, holder: Array, ties: str) -> Array:
    y = y if ties == "first" else y / jnp.maximum(holder, 1).astype(y.dtype)
    return jnp.where(key == _nan_and_absent(key)[1], 0, y)


def _mean(parts: list[Array], dtype: np.dtype) -> Array:
    return functools.reduce(lax.add, (part * (1 / len(parts)) for part in parts)).astype(dtype)


@LinearOperation.backward
def _spread_to_middles(
    backend: Backend, window: Window, grad: Array, *saved: Array, ties: str
) -> list[Array]:
    grid, wide = _grid(window), dtypes.widened(grad)
    if grid.size <= _MOST_TAPS_SORTED:
        spread = functools.partial(backend.on_grid(grid).spread_to_winners, split=ties == "split")
        return [_mean([spread(bits, wide, wide.dtype) for bits in saved], grad.dtype)]
    windows = LongWindows(grid.slides, grad.ndim)
    blocks = windows.blocks(saved[0], _nan_and_absent(saved[0])[1])
    parts = [
        windows.per_element(
            lambda part: (
                _at_holders(part, part.outputs[2], ties) + jnp.zeros_like(blocks, wide.dtype)
            ),
            [blocks],
            [*pair, _share(wide, *pair, ties)],
        )
        for pair in _middles_and_holders(saved)
    ]
    return [_mean(parts, grad.dtype)]


@LinearOperation.backward
def _collect_from_middles(
    backend: Backend, window: Window, tangent: Array, *saved: Array, ties: str
) -> list[Array]:
    grid, wide = _grid(window), dtypes.widened(tangent)
    if grid.size <= _MOST_TAPS_SORTED:
        parts = [backend.on_grid(grid).collect_from_winners(bits, wide) for bits in saved]
        if ties == "split":
            parts = list(map(winner_bits.share, saved, parts))
        return [_mean(parts, tangent.dtype)]
    windows = LongWindows(grid.slides, tangent.ndim)
    blocks = [windows.blocks(saved[0], _nan_and_absent(saved[0])[1]), windows.blocks(wide, 0)]

    def term(part: WindowPart) -> Array:
        return _at_holders(part, part.inputs[1], ties)

    pairs = _middles_and_holders(saved)
    parts = [_share(windows.per_window(term, blocks, pair), *pair, ties) for pair in pairs]
    return [_mean(parts, tangent.dtype)]


_collect_from_middles.is_transpose_of(_spread_to_middles)
