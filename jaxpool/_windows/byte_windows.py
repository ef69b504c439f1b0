"""Which elements of an array share a byte, where each keeps one bit."""

import itertools
import math
from collections import Counter
from typing import Any

import jax

from jaxpool._windows.geometry import Slide, ceil_div
from jaxpool._windows.window import Window


def byte_windows(array_type: Any) -> Window:
    """Windows of up to eight neighbours that tile such an array, each within one device's shard.

    Which axes the compiler will shard is not known yet, so this allows for any.
    """
    mesh = array_type.sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    lengths = {
        axis: length
        for axis, length in enumerate(array_type.shape)
        if isinstance(length, int) and length > 1 and array_type.sharding.spec[axis] is None
    }
    if not mesh.empty:
        devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
        return _best(lengths, dict.fromkeys(lengths, devices))
    # The `in_shardings` of a `jit` leave no mesh in a type. But an array with no mesh is seldom
    # sharded, so if it is too small to allow for every axis, this allows for the batch alone.
    window = _best(lengths, dict.fromkeys(lengths, jax.device_count()))
    return window if window.size == 8 else _best(lengths, {0: jax.device_count()})


def _best(lengths: dict[int, int], devices: dict[int, int]) -> Window:
    """`devices` says over how many each axis may be sharded."""

    def stays_in_a_shard(axis: int, size: int) -> bool:
        shards = math.gcd(lengths[axis], devices.get(axis, 1))
        return shards == 1 or lengths[axis] // shards % size == 0

    def cost(window: Window) -> tuple[Any, ...]:
        """Where the sizes are close, one axis is fastest; on a GPU, the last."""
        bits_per_element = 8 * math.prod(window.counts) / math.prod(window.lengths)
        roughly = round(4 * bits_per_element)
        return roughly, len(window.axes), bits_per_element, -sum(window.axes)

    # A window doubles up to three times, each time along any axis.
    doublings = (
        Counter(axes)
        for times in range(4)
        for axes in itertools.combinations_with_replacement(lengths, times)
    )
    windows = (
        Window(tuple(_tiles(axis, lengths[axis], 2**times) for axis, times in each.items()))
        for each in doublings
        if all(stays_in_a_shard(axis, 2**times) for axis, times in each.items())
    )
    return min(windows, key=cost)


def _tiles(axis: int, length: int, size: int) -> Slide:
    return Slide(axis, length, ceil_div(length, size), size, size)
