"""What XLA may not look through: constants that it would fold, and the search for winners."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from jaxpool._arguments.mode import replaceable


@replaceable
def not_folded(array: Array) -> Array:
    """`array`, hidden from XLA's constant folder, which can take minutes.

    JAX 0.10.2 and 0.12.1 both pool a constant array while they compile.
    """
    return lax.optimization_barrier(array)


@replaceable
def between_barriers(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, fused with neither what makes its arguments nor what reads its results."""
    return lax.optimization_barrier(fn(*lax.optimization_barrier(args)))


class SearchingStoredInput:
    """Gives `find_winners` to a class that has `search`: the same, for an `x` that is in memory."""

    search: Callable[..., tuple[Array, Array]]
    isolate = staticmethod(between_barriers)

    def find_winners(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        # For correctness: winners are found by equality, so both sides must read one stored `x`.
        # Recomputed in two kernels, its producer could round differently, and nothing would win.
        # For memory: fused into the backward pass, the bits would keep `x` alive.
        search = functools.partial(self.search, present=present, largest=largest, first=first)
        return self.isolate(search, x)
