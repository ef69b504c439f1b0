"""The rule behind quantiles: the gradient goes to the taps that equal a *chosen* value.

One value is chosen, or two that the result lies between. Elements are compared as *keys*: integers
in the same order, of which NaN is the lowest and an absent element the highest. A short window
saves a bit per tap for each chosen value, as a maximum does. A long one saves the keys, the chosen
keys, and for each of those its count or its first tap.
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
from jaxpool._rules.interpolation import Ranks, interpolated, quantile_ranks
from jaxpool._windows.geometry import Slide, is_surely_at_least
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

# 5x5 and 3x3x3.
_MOST_TAPS_SORTED = 27
_FEWEST_CHANNELS = 16


def window_quantile(window: Window, x: Array, mask: Array | None, q: float, ties: str) -> Array:
    """Of each window's real elements; 0 if `mask` leaves it empty."""
    countable_grid(window)
    return quantile_of_floats(window, x.astype(dtypes.mean_dtype(x.dtype)), mask, q, ties)


@replaceable
def quantile_of_floats(window: Window, x: Array, mask: Array | None, q: float, ties: str) -> Array:
    channels = x.shape[max(window.axes) + 1 :]
    if channels and is_surely_at_least(_FEWEST_CHANNELS - 1 - math.prod(channels), 0):
        # Every tap is read many times, and a row fills a vector where a few channels do not.
        x, mask = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), (x, mask))
        return jnp.moveaxis(quantile_of_floats(window.shifted(), x, mask, q, ties), 0, -1)
    return _quantile(window, x, mask, q=q, ties=ties)[0]


def countable_grid(window: Window) -> Grid:
    """Its taps, which int32 must be able to count."""
    grid = Grid(tuple(slide.trimmed() for slide in window.slides if isinstance(slide, Slide)))
    if grid.size >= 2**31:
        raise ValueError(
            f"window_shape gives windows of {grid.size:,} elements, and a median, a quantile or a "
            "mode takes fewer than 2**31. Use a smaller window."
        )
    return grid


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
def _quantile(
    backend: Backend, window: Window, x: Array, mask: Array | None, *, q: float, ties: str
) -> list[Array]:
    """The quantiles, and then what is saved."""
    grid, ranks = countable_grid(window), quantile_ranks(window, q, mask, x)
    search = functools.partial(_by_sorting, q) if grid.size <= _MOST_TAPS_SORTED else _by_counting
    return search(backend, grid, x, mask, ties, ranks)


def quantile_of_keys(chosen: list[Array], ranks: Ranks, dtype: np.dtype) -> Array:
    return interpolated([value_of(key, dtype) for key in chosen], ranks.shares).astype(dtype)


def _by_sorting(
    q: float,
    backend: Backend,
    grid: Grid,
    x: Array,
    mask: Array | None,
    ties: str,
    ranks: Ranks,
) -> list[Array]:
    loops = backend.on_grid(grid)

    def padded_keys(x: Array) -> Array:
        keys = keys_of(x, mask)
        return loops.padded(keys, _nan_and_absent(keys)[1])

    # Winners are found by equality, so every reader must see one stored array.
    padded = backend.isolate(padded_keys, x)
    nan, absent = _nan_and_absent(padded)

    def choose(padded: Array) -> tuple[Array, list[Array]]:
        taps = loops.slices(padded)
        ordered = in_order(taps)

        def at(rank: Any) -> Array:
            if isinstance(rank, int):
                return ordered[rank]
            key = ordered[0]
            for place in range(1, math.ceil(q * (grid.size - 1)) + 1):
                key = jnp.where(rank >= place, ordered[place], key)
            return key

        has_nan = functools.reduce(lax.min, taps) == nan
        chosen = [jnp.where(has_nan, nan, at(rank)) for rank in ranks.places]
        return quantile_of_keys(chosen, ranks, x.dtype), chosen

    # For speed: fused into each of its readers, the network would run again.
    (y, chosen), saved = backend.isolate(choose, padded), []
    for key in chosen:
        bits = jnp.where(key == absent, 0, winner_bits.winners(loops.slices(padded), key))
        value = value_of(key, x.dtype)
        saved.append(winner_bits.as_saved(bits, value, grid.size, first=ties == "first"))
    return [y, *saved]


# `per_window(term, outputs, monoid)` merges `term(key, *outputs)` over the keys of each window.
PerWindow = Callable[[Term, list[Array], Monoid], Array]


def _count(per_window: PerWindow, test: Term, key: Array) -> Array:
    return per_window(lambda *pair: test(*pair).astype(np.int32), [key], SUM)


def count_to_ranks(per_window: PerWindow, dtype: np.dtype, ranks: list[Any]) -> list[Array]:
    """The keys of floats of `dtype`, at one rank, or at two that are at most 1 apart."""
    wide = dtypes.sum_dtype(dtype)
    lowest = extreme(f"int{8 * wide.itemsize}", largest=False)
    least = per_window(lambda keys: keys, [], lowest)
    nan, absent = _nan_and_absent(least)
    # A half float's key ends in zeros.
    bits = 8 * wide.itemsize - (jnp.finfo(wide).nmant - jnp.finfo(dtype).nmant)
    count_below = functools.partial(_count, per_window, jnp.less)
    chosen = [at_rank(count_below, ranks[0] + jnp.zeros_like(least, np.int32), least.dtype, bits)]
    if len(ranks) == 2:
        (low,) = chosen
        above = per_window(lambda keys, low: jnp.where(keys > low, keys, absent), [low], lowest)
        chosen.append(jnp.where(_count(per_window, jnp.less_equal, low) > ranks[1], low, above))
    return [jnp.where((least == nan) | (least == absent), least, key) for key in chosen]


def _by_counting(
    backend: Backend, grid: Grid, x: Array, mask: Array | None, ties: str, ranks: Ranks
) -> list[Array]:
    windows, keys = LongWindows(grid.slides, x.ndim), backend.isolate(keys_of, x, mask)
    nan, absent = _nan_and_absent(keys)
    blocks = windows.blocks(keys, absent)

    def per_window(term: Term, outputs: list[Array], monoid: Monoid) -> Array:
        return windows.per_window(
            lambda part: term(*part.inputs, *part.outputs), [blocks], outputs, monoid
        )

    chosen = count_to_ranks(per_window, x.dtype, ranks.places)

    def first_tap(key: Array) -> Array:
        """Among NaNs, the last."""
        first = extreme(np.int32, largest=False)

        def place(part: WindowPart) -> Array:
            rank = jnp.where(part.outputs[0] == nan, -part.tap, part.tap)
            return jnp.where(part.inputs[0] == part.outputs[0], rank, first.identity)

        return jnp.abs(windows.per_window(place, [blocks], [key], first))

    holders = [
        first_tap(key) if ties == "first" else _count(per_window, lax.eq, key) for key in chosen
    ]
    return [quantile_of_keys(chosen, ranks, x.dtype), keys, *chosen, *holders]


@_quantile.define_tangents
def _quantile_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, q: float, ties: str
) -> list[Array]:
    # The median's shares do not depend on the mask, so it need not be saved.
    mask = None if q == 0.5 else operands[1]
    return _collect_from_chosen(window, tangents[0], mask, *results[1:], q=q, ties=ties)


def _keys_and_holders(saved: Sequence[Array]) -> list[tuple[Array, Array]]:
    count = len(saved) // 2
    return list(zip(saved[1 : 1 + count], saved[1 + count :], strict=True))


def _at_holders(part: WindowPart, value: Array, ties: str) -> Array:
    """The first input is the keys, and the first outputs a chosen key and its holder."""
    (keys, *_), (key, holder, *_) = part.inputs, part.outputs
    return jnp.where(part.tap == holder if ties == "first" else keys == key, value, 0)


def _per_holder(y: Array, key: Array, holder: Array, ties: str) -> Array:
    y = y if ties == "first" else y / jnp.maximum(holder, 1).astype(y.dtype)
    return jnp.where(key == _nan_and_absent(key)[1], 0, y)


def _shares(
    window: Window, q: float, mask: Array | None, like: Array, saved: Sequence[Array]
) -> Any:
    """Of each chosen value."""
    if q != 0.5:
        return quantile_ranks(window, q, mask, like).shares
    count = len(saved) if countable_grid(window).size <= _MOST_TAPS_SORTED else len(saved) // 2
    return [1 / count] * count


@LinearOperation.backward
def _spread_to_chosen(
    backend: Backend, window: Window, grad: Array, mask: Any, *saved: Array, q: float, ties: str
) -> list[Array]:
    grid, wide = countable_grid(window), dtypes.widened(grad)
    grads = [wide * share for share in _shares(window, q, mask, wide, saved)]
    if grid.size <= _MOST_TAPS_SORTED:
        spread = functools.partial(backend.on_grid(grid).spread_to_winners, split=ties == "split")
        parts = [spread(bits, part, wide.dtype) for bits, part in zip(saved, grads, strict=True)]
        return [functools.reduce(lax.add, parts).astype(grad.dtype)]
    windows = LongWindows(grid.slides, grad.ndim)
    blocks = windows.blocks(saved[0], _nan_and_absent(saved[0])[1])

    def term(part: WindowPart) -> Array:
        return _at_holders(part, part.outputs[2], ties) + jnp.zeros_like(blocks, wide.dtype)

    parts = [
        windows.per_element(term, [blocks], [*pair, _per_holder(part, *pair, ties)])
        for pair, part in zip(_keys_and_holders(saved), grads, strict=True)
    ]
    return [functools.reduce(lax.add, parts).astype(grad.dtype)]


@LinearOperation.backward
def _collect_from_chosen(
    backend: Backend, window: Window, tangent: Array, mask: Any, *saved: Array, q: float, ties: str
) -> list[Array]:
    grid, wide = countable_grid(window), dtypes.widened(tangent)
    if grid.size <= _MOST_TAPS_SORTED:
        parts = [backend.on_grid(grid).collect_from_winners(bits, wide) for bits in saved]
        if ties == "split":
            parts = list(map(winner_bits.share, saved, parts))
    else:
        windows = LongWindows(grid.slides, tangent.ndim)
        blocks = [windows.blocks(saved[0], _nan_and_absent(saved[0])[1]), windows.blocks(wide, 0)]

        def term(part: WindowPart) -> Array:
            return _at_holders(part, part.inputs[1], ties)

        pairs = _keys_and_holders(saved)
        parts = [_per_holder(windows.per_window(term, blocks, p), *p, ties) for p in pairs]
    parts = list(map(jnp.multiply, parts, _shares(window, q, mask, wide, saved)))
    return [functools.reduce(lax.add, parts).astype(tangent.dtype)]


_collect_from_chosen.is_transpose_of(_spread_to_chosen)
