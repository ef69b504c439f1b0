"""The median of whole axes, or of segments, by counting: no sort, and no copy for each group.

The backward pass keeps, for each middle value, what a maximum keeps of its winners.
"""

import functools
from typing import Any

from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.interface import Backend, Monoid, Term
from jaxpool._primitive.operation import Operation
from jaxpool._rules.interpolation import quantile_ranks
from jaxpool._rules.max import collect_from_winners
from jaxpool._rules.quantile import count_to_ranks, keys_of, quantile_of_keys, value_of
from jaxpool._windows.geometry import is_surely_at_least
from jaxpool._windows.window import Window


def group_median(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    """The median of the elements that count; 0 if none does."""
    if is_surely_at_least(window.size, 2**31):
        raise ValueError(
            f"axes {window.axes} hold {window.size:,} elements, and a median takes fewer than "
            "2**31. Pool fewer axes."
        )
    return group_median_of_floats(window, x.astype(dtypes.mean_dtype(x.dtype)), mask, ties)


@replaceable
def group_median_of_floats(window: Window, x: Array, mask: Array | None, ties: str) -> Array:
    return _group_median(window, x, mask, ties=ties)[0]


@Operation.forward
def _group_median(
    backend: Backend, window: Window, x: Array, mask: Array | None, *, ties: str
) -> list[Array]:
    """The medians, and then the holders of each middle value."""
    # Holders are found by equality, so every reader must see one stored array.
    loops, keys = backend.on_group(window), backend.isolate(keys_of, x, mask)

    def per_group(term: Term, outputs: list[Array], monoid: Monoid) -> Array:
        return loops.reduce(term(keys, *map(loops.spread_evenly, outputs)), monoid)

    ranks = quantile_ranks(window, 0.5, mask, x)
    middles = count_to_ranks(per_group, x.dtype, ranks.places)

    def holders(keys: Array, middles: list[Array]) -> list[Array]:
        is_present = True if mask is None else mask
        return [
            loops.as_saved(
                (keys == loops.spread_evenly(key)) & is_present,
                value_of(key, x.dtype),
                first=ties == "first",
            )
            for key in middles
        ]

    y = quantile_of_keys(middles, ranks, x.dtype)
    # For memory: fused into the backward pass, the holders would keep the keys alive.
    return [y, *backend.isolate(holders, keys, middles)]


@_group_median.define_tangents
def _group_median_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, ties: str
) -> list[Array]:
    (y, *holders), wide = results, dtypes.widened(tangents[0])
    parts = (collect_from_winners(window, wide, bits, ties=ties)[0] for bits in holders)
    return [
        functools.reduce(lax.add, (part * (1 / len(holders)) for part in parts)).astype(y.dtype)
    ]
