"""Moving values between elements and segments, on any platform: a scatter, and a gather back.

Time and memory grow with the elements plus the segments.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends import keys
from jaxpool._windows.geometry import ceil_div, is_surely_at_least
from jaxpool._windows.slicing import along, placed_by_the_compiler, sharding_across

# A scatter adds one term after another, so its rounding error grows with their number. A segment
# longer than this has several partial sums.
_LONGEST_SUM = 2048
# Giving every segment as many partial sums as the longest could need is fastest, but takes memory.
# It is done only if there are this many elements for each.
_LEAST_ELEMENTS_PER_SUM = 32
# Of 2**32. Its multiples are spread evenly.
_GOLDEN_RATIO = np.uint32(2654435761)


class Segments:
    """`count` segments along `axis`, with the `ids` of a `Window`."""

    def __init__(self, ids: Array, axis: int, count: int) -> None:
        self.ids, self.axis, self.count = ids, axis, count

    @property
    def is_kept(self) -> Array:
        """Which elements are in a segment."""
        return self.ids < self.count

    def positions(self) -> Array:
        """Each element's place along the axis."""
        return along(self.axis, self.ids.ndim, lax.iota(np.int32, self.ids.shape[self.axis]))

    @replaceable
    def gather(self, y: Array) -> Array:
        """Each element's entry of `y`, which has one per segment; any entry if it is in none."""
        return self._for_each_row(lambda y, ids: y.at[ids].get(mode="clip"), y, self.ids)

    @replaceable
    def extremum(self, x: Array, *, largest: bool) -> Array:
        """It may pass over a NaN. An empty segment has the value that any element would beat."""

        def scatter(x: Array, ids: Array) -> Array:
            worst = dtypes.bound(x.dtype, upper=not largest)
            start = jnp.full_like(x, worst, shape=(self.count, *x.shape[1:])).at[ids]
            merge = start.max if largest else start.min
            return merge(x, mode="drop", wrap_negative_indices=False)

        return self._for_each_row(scatter, x, self.ids)

    @replaceable
    def extremum_with_nan(self, x: Array, *, largest: bool) -> Array:
        """As `extremum`, of floats. A NaN wins."""
        # For correctness: a maximum of floats drops NaN when it crosses devices (JAX 0.10.2 and
        # 0.12.1). As an integer, NaN survives that, and a GPU's atomic operations too.
        worst = keys.to_keys(jnp.asarray(dtypes.bound(x.dtype, upper=not largest)), largest=largest)
        best = self.extremum(keys.to_keys(x, largest=largest), largest=True)
        return keys.from_keys(jnp.maximum(best, worst), x.dtype, largest=largest)

    @replaceable
    def sum_of_integers(self, x: Array) -> Array:
        return self._for_each_row(functools.partial(_scatter_sum, count=self.count), x, self.ids)

    @replaceable
    def sum(self, x: Array, *, may_branch: bool) -> Array:
        """Of floats."""
        length, run = self.ids.shape[self.axis], _LONGEST_SUM
        if isinstance(length, int):
            run = max(run, math.isqrt(length))
            if length <= run or is_surely_at_least(run - _LEAST_ELEMENTS_PER_SUM * self.count, 0):
                return self._sum_by_position(x, run, ceil_div(max(length, 1), run))

        def by_size(x: Array) -> Array:
            step = functools.partial(_sum_by_size, self.count, run)
            return self._for_each_row(step, x, self.ids)

        if not may_branch:
            return by_size(x)
        # For speed: most segments are short, and need no partial sums.
        at_once = functools.partial(self._sum_by_position, run=run, parts=1)
        sizes = self.sum_of_integers(jnp.ones_like(self.ids))
        return lax.cond((sizes > run).any(), by_size, at_once, x)

    def _sum_by_position(self, x: Array, run: int, parts: int) -> Array:
        """Every segment has `parts` partial sums, one for each `run` of positions."""
        places = self.ids
        if parts > 1:
            places += self.positions() // run * self.count
            places = jnp.where(self.is_kept, places, parts * self.count)

        def scatter(x: Array, places: Array) -> Array:
            return _added_in_pairs(_scatter_sum(x, places, parts * self.count), parts)

        return self._for_each_row(scatter, x, places)

    def _for_each_row(self, step: Callable[..., Array], x: Array, ids: Array) -> Array:
        """`step(x, ids)` along a first axis, with a vector of ids, for each index before `axis`."""
        rows = [axis for axis in range(self.axis) if ids.shape[axis] != 1]
        x = jnp.broadcast_to(x, [ids.shape[a] if a in rows else n for a, n in enumerate(x.shape)])
        placed = sharding_across(self.axis, x, ids)
        ids = ids.squeeze([a for a in range(ids.ndim) if a not in (*rows, self.axis)])
        for axis in reversed(range(self.axis)):
            step = jax.vmap(step, (0, 0 if axis in rows else None))
        return placed_by_the_compiler(step, placed)(x, ids)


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


def _added_in_pairs(sums: Array, parts: int) -> Array:
    """The sum of `parts` equal runs of rows."""
    while parts > 1:
        half = sums.shape[0] // parts * (parts // 2)
        sums = jnp.concatenate([sums[:half] + sums[half : 2 * half], sums[2 * half :]])
        parts -= parts // 2
    return sums
