"""The loops over segments, which serve every platform: a scatter one way, and a gather back.

Time and memory grow with the elements plus the segments.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends import keys
from jaxpool._backends.barriers import not_folded
from jaxpool._windows.geometry import ceil_div
from jaxpool._windows.slicing import along

# A scatter adds one term after another, so its rounding error grows with their number. A segment
# longer than this has several partial sums.
_LONGEST_SUM = 2048
# Giving every segment as many partial sums as the longest could need is fastest, but takes memory.
# It is done only if there are this many elements for each.
_LEAST_ELEMENTS_PER_SUM = 32
# Of 2**32. Its multiples are spread evenly.
_GOLDEN_RATIO = np.uint32(2654435761)


class Segments:
    """`count` segments along `axis`. An element whose id is not among them is in none.

    `ids` has the rank of the arrays, and length 1 after `axis`; before it, it may broadcast.
    """

    def __init__(self, ids: Array, axis: int, count: int) -> None:
        ids = not_folded(ids)
        ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
        self.axis, self.count = axis, count
        # An id past the end becomes `count`, and a negative one, which JAX would wrap, `count + 1`.
        self.ids = jnp.where(ids < 0, count + 1, jnp.minimum(ids, count)).astype(np.int32)

    @property
    def is_kept(self) -> Array:
        """Which elements are in a segment."""
        return self.ids < self.count

    def positions(self) -> Array:
        """Each element's place along the axis."""
        return along(self.axis, self.ids.ndim, lax.iota(np.int32, self.ids.shape[self.axis]))

    @replaceable
    def spread(self, y: Array) -> Array:
        """Each element's entry of `y`, which has one per segment; 0 if it is in none."""
        take = self._for_each_row(lambda y, ids: y.at[ids].get(mode="clip"), y, self.ids)
        return jnp.where(self.is_kept, take, np.zeros((), y.dtype))

    def maximum(self, x: Array, *, scatter_keeps_nan: bool = False) -> Array:
        """Each segment's maximum. A NaN wins. An empty one has the lowest value of the dtype."""
        if dtypes.is_float(x.dtype) and not scatter_keeps_nan:
            return self.maximum_with_nan(x)
        return self.scatter_max(x)

    @replaceable
    def maximum_with_nan(self, x: Array) -> Array:
        # For correctness: a maximum of floats drops NaN when it crosses devices (JAX 0.10.2 and
        # 0.12.1). As an integer, NaN survives that, and a GPU's atomic operations too.
        lowest = keys.to_keys(jnp.array(-np.inf, x.dtype), largest=True)
        best = jnp.maximum(self.scatter_max(keys.to_keys(x, largest=True)), lowest)
        return keys.from_keys(best, x.dtype, largest=True)

    @replaceable
    def scatter_max(self, x: Array) -> Array:
        def scatter(x: Array, ids: Array) -> Array:
            lowest = dtypes.bound(x.dtype, upper=False)
            start = jnp.full_like(x, lowest, shape=(self.count, *x.shape[1:]))
            return start.at[ids].max(x, mode="drop", wrap_negative_indices=False)

        return self._for_each_row(scatter, x, self.ids)

    @replaceable
    def sum(self, x: Array, flags: Array | None, *, may_branch: bool) -> Array:
        """Each segment's sum of the floats `x`, which are 0 wherever `flags` are False."""
        length, run = self.ids.shape[self.axis], _LONGEST_SUM
        if isinstance(length, int):
            run = max(run, math.isqrt(length))
            if length <= run or _LEAST_ELEMENTS_PER_SUM * self.count <= run:
                return self._sum_by_position(x, run, ceil_div(max(length, 1), run))

        def by_size(x: Array) -> Array:
            step = functools.partial(_sum_by_size, self.count, run)
            return self._for_each_row(step, x, self.ids)

        if not may_branch:
            return by_size(x)
        # For speed: most segments are short, and need no partial sums.
        at_once = functools.partial(self._sum_by_position, run=run, parts=1)
        return lax.cond((self.sizes(flags) > run).any(), by_size, at_once, x)

    def _sum_by_position(self, x: Array, run: int, parts: int) -> Array:
        """Every segment has `parts` partial sums, one for each `run` of positions."""
        places = self.ids
        if parts > 1:
            places += self.positions() // run * self.count
            places = jnp.where(self.is_kept, places, parts * self.count)

        def scatter(x: Array, places: Array) -> Array:
            return _added_in_pairs(_scatter_sum(x, places, parts * self.count), self.count)

        return self._for_each_row(scatter, x, places)

    def sizes(self, flags: Array | None) -> Array:
        """How many elements of each segment are flagged, as int32; all of them for `None`."""
        return lax.slice_in_dim(self._tally(flags), 0, self.count, axis=self.axis)

    def has_id_past_the_end(self, flags: Array | None) -> Array:
        """For each row, with length 1 along `axis`.

        `flags` do not change the answer. Given those of a call of `sizes`, it shares that scatter.
        """
        return lax.slice_in_dim(self._tally(flags), self.count, None, axis=self.axis) > 0

    def _tally(self, flags: Array | None) -> Array:
        """The sizes, and after them the number of ids that are past the end."""
        if flags is None:
            return self.count_by_id(jnp.ones_like(self.ids))
        return self.count_by_id((flags | (self.ids == self.count)).astype(np.int32))

    @replaceable
    def count_by_id(self, ones: Array) -> Array:
        """The sum of the integers `ones` in each segment, and then at the ids past the end."""
        scatter = functools.partial(_scatter_sum, count=self.count + 1)
        return self._for_each_row(scatter, ones, self.ids)

    def _for_each_row(self, step: Callable[..., Array], x: Array, ids: Array) -> Array:
        """`step(x, ids)` along a first axis, with a vector of ids, for each index before `axis`."""
        rows = [axis for axis in range(self.axis) if ids.shape[axis] != 1]
        ids = ids.squeeze([a for a in range(ids.ndim) if a not in (*rows, self.axis)])
        for axis in reversed(range(self.axis)):
            step = jax.vmap(step, (0, 0 if axis in rows else None))
        return _placed_by_the_compiler(step, x, ids, self.axis)


def _scatter_sum(x: Array, places: Array, count: int) -> Array:
    """The sum of the rows of `x` at each of `count` places. A place past the end is dropped."""
    start = jnp.zeros_like(x, shape=(count, *x.shape[1:]))
    # No place is negative. Left unwrapped, one array of them serves scatters of several sizes.
    return start.at[places].add(x, mode="drop", wrap_negative_indices=False)


def _sum_by_size(count: int, run: int, x: Array, ids: Array) -> Array:
    """Each of `count` segments has a partial sum for every `run` of its elements, rounded up."""
    parts = lax.div(_scatter_sum(jnp.ones_like(ids), ids, count) + (run - 1), np.int32(run))
    ends, length = jnp.cumsum(parts), x.shape[0]
    most = count + length // run
    # By a hash of the position, so that ids which repeat with some period still use every part.
    hashes = (lax.iota(np.uint32, length) * _GOLDEN_RATIO >> 8).astype(np.int32)
    own_end, own_parts = (table.at[ids].get(mode="clip") for table in (ends, jnp.maximum(parts, 1)))
    part = lax.rem(hashes, own_parts)
    places = jnp.where(ids < count, own_end - 1 - part, most)
    owners = jnp.cumsum(_scatter_sum(jnp.ones_like(ends), ends, most))
    return _scatter_sum(_scatter_sum(x, places, most), owners, count)


def _added_in_pairs(sums: Array, count: int) -> Array:
    """The sum of consecutive runs of `count` rows."""
    while (parts := len(sums) // count) > 1:
        half = parts // 2 * count
        sums = jnp.concatenate([sums[:half] + sums[half : 2 * half], sums[2 * half :]])
    return sums


def _placed_by_the_compiler(step: Callable[..., Array], x: Array, ids: Array, axis: int) -> Array:
    """On an explicit mesh, JAX does not say how the result of a scatter or a gather lies."""
    shardings = [jax.typeof(array).sharding for array in (x, ids)]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return step(x, ids)
    spec: list[Any] = list(shardings[0].spec)
    spec[axis] = None
    placed = jax.NamedSharding(mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(step, out_sharding=placed)(x, ids)
