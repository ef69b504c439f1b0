"""The rule behind every max and min pool: the gradient goes to the winners.

The forward pass saves one bit per tap of each pass, which says whether that tap won, and nothing
else but any ids. Masked elements have no bit set, so the backward pass needs no mask.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend, extreme
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._primitive.placement import placed_alike
from jaxpool._rules.mean import masked, segment_sizes
from jaxpool._rules.winners import Extremum, extremum
from jaxpool._windows.plan import Pass, Plan, plan_for
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window

Bits = list[Array]


def window_extremum(
    window: Window,
    x: Array,
    mask: Array | None,
    ties: str,
    *,
    largest: bool = True,
    with_indices: bool = False,
) -> Extremum:
    """The maximum or minimum of each window; 0 if `mask` leaves it empty."""
    values = dtypes.comparable(x)
    if mask is not None:
        values, mask = placed_alike(values, mask)
    y, indices = extremum(_Search(window, largest), values, mask, ties, with_indices)
    return Extremum(y.astype(x.dtype), indices)


def window_any(window: Window, mask: Array | None) -> Array:
    """Which windows hold an element that is not masked out. Only segments may have no mask."""
    return segment_sizes(window, mask) > 0 if window.is_segmented else _any(window, mask)[0]


def window_ties(window: Window, x: Array, mask: Array | None, *, largest: bool) -> Array:
    """Which windows have more than one winner."""
    x = dtypes.comparable(x)
    return _has_tie(window, *_find_winners(window, x, mask, largest=largest, ties="split")[1:])[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Search:
    window: Window
    largest: bool = dataclasses.field(metadata={"static": True})

    def value(self, x: Array, mask: Array | None, ties: str) -> Array:
        return _extremum(self.window, x, mask, largest=self.largest, ties=ties)[0]

    def find(self, x: Array, mask: Array | None, ties: str) -> tuple[Array, Bits]:
        window = self.window
        if window.is_symbolic and not window.is_grouped:
            raise TypeError(
                f"x has pooled axes of symbolic lengths {window.lengths}, and a sliding max or min "
                "pool has no gradient over those. Fix the lengths, or export the forward pass "
                "alone."
            )
        y, *bits = _find_winners(window, x, mask, largest=self.largest, ties=ties)
        return y, bits

    def indices(self, bits: Bits) -> Array:
        return bits[0] if self.window.is_segmented else _indices(self.window, *bits)[0]

    def spread(self, grad: Array, bits: Bits, ties: str) -> Array:
        return _spread_to_winners(self.window, grad, *bits, ties=ties)[0]


def _plan(window: Window, ties: str) -> Plan:
    """The passes to which a tie rule's bits belong."""
    return plan_for(window, any_order=ties != "first")


@Operation.on_masks
def _any(backend: Backend, window: Window, mask: Array) -> list[Array]:
    plan, flags = plan_for(window), window.at_full_length(mask).astype(np.uint8)
    return [backend.reduce(plan, flags, extreme(np.uint8, largest=True))[plan.output] != 0]


@Operation.forward
def _extremum(
    backend: Backend, window: Window, x: Array, mask: Array | None, *, largest: bool, ties: str
) -> list[Array]:
    plan, monoid = plan_for(window, any_order=True), extreme(x.dtype, largest=largest)
    present = x if mask is None else jnp.where(mask, x, monoid.identity)
    return [zero_if_empty(window, backend.reduce(plan, present, monoid)[plan.output], mask)]


def zero_if_empty(window: Window, y: Array, mask: Array | None) -> Array:
    may_be_empty = mask is not None or window.is_segmented
    return masked(y, window_any(window, mask)) if may_be_empty else y


@Operation.forward
def _find_winners(
    backend: Backend, window: Window, x: Array, mask: Array | None, *, largest: bool, ties: str
) -> list[Array]:
    """The extrema, and then each pass's bits."""
    plan, merge = _plan(window, ties), extreme(x.dtype, largest=largest).merge
    values = {0: x}
    bits: Bits = []
    present = {0: None if mask is None else window.at_full_length(mask)}
    for pass_ in plan.passes:
        y, won = backend.on(pass_).find_winners(
            values[pass_.source], present[pass_.source], largest=largest, first=ties == "first"
        )
        holds_any = won != 0 if mask is not None or plan.has_gaps else None
        if pass_.target in values:
            # The last taps of a long window have a pass of their own, into the same level.
            earlier = values[pass_.target]
            rivals = [p.index for p in plan.passes[: pass_.index] if p.target == pass_.target]
            earlier_wins, later_wins = _compete(
                (earlier, present[pass_.target]), (y, holds_any), merge(earlier, y), ties
            )
            for rival in rivals:
                bits[rival] = jnp.where(earlier_wins, bits[rival], 0)
            y, won = merge(earlier, y), jnp.where(later_wins, won, 0)
            holds_any = None if holds_any is None else earlier_wins | later_wins
        values[pass_.target], present[pass_.target] = y, holds_any
        bits.append(won)
    return [zero_if_empty(window, values[plan.output], mask), *bits]


_Part = tuple[Array, Array | None]


def _compete(earlier: _Part, later: _Part, best: Array, ties: str) -> tuple[Array, Array]:
    """Which of two parts of a window hold a winner. Each is its extremum, and if it has one."""

    def holds_best(value: Array, holds_any: Array | None) -> Array:
        is_best = (value == best) | jnp.isnan(value)
        return is_best if holds_any is None else is_best & holds_any

    a, b = holds_best(*earlier), holds_best(*later)
    if ties == "split":
        return a, b
    is_nan = jnp.isnan(best)
    return a & ~(b & is_nan), b & ~(a & ~is_nan)


def _collect(backend: Backend, plan: Plan, bits: Sequence[Array], x: Array) -> Array:
    def step(pass_: Pass, x: Array) -> Array:
        return backend.on(pass_).collect_from_winners(bits[pass_.index], x)

    return plan.forward(x, step)[plan.output]


def _tie_counts(backend: Backend, plan: Plan, bits: Sequence[Array], dtype: np.dtype) -> Array:
    """How many elements of each whole window won, counted exactly; 1 if none did."""

    def count(pass_: Pass, below: Array) -> Array:
        loops, won = backend.on(pass_), bits[pass_.index]
        return loops.collect_from_winners(won, below) if pass_.source else loops.count_winners(won)

    counts = plan.forward(jnp.ones((), np.uint32), count)[plan.output]
    return jnp.maximum(counts, 1).astype(dtype)


@Operation.forward
def _has_tie(backend: Backend, window: Window, *bits: Array) -> list[Array]:
    return [_tie_counts(backend, _plan(window, "split"), bits, np.dtype(np.uint32)) > 1]


@Operation.forward
def _indices(backend: Backend, window: Window, *first: Array) -> list[Array]:
    """Each window's one winner, row-major over the pooled axes; -1 if it has none."""
    position = jnp.zeros((), np.int32)
    for slide in window.slides:
        place = along(slide.axis, first[0].ndim, lax.iota(np.int32, slide.length))
        position = position * np.uint32(slide.length).astype(np.int32) + place
    plan = _plan(window, "first")
    return [backend.store(lambda *first: _collect(backend, plan, first, position + 1) - 1, *first)]


@LinearOperation.backward
def _spread_to_winners(
    backend: Backend, window: Window, grad: Array, *bits: Array, ties: str
) -> list[Array]:
    plan, split = _plan(window, ties), ties == "split"
    if len(plan.passes) == 1:
        return [
            backend.on(plan.passes[0]).spread_to_winners(bits[0], grad, grad.dtype, split=split)
        ]

    def step(pass_: Pass, grad: Array) -> Array:
        return backend.on(pass_).spread_to_winners(bits[pass_.index], grad, grad.dtype, split=False)

    # Dividing once, by the whole window's count, keeps the shares even across passes.
    share = dtypes.widened(grad)
    if split:
        share /= _tie_counts(backend, plan, bits, share.dtype)
    return [plan.backward(share, step)[0].astype(grad.dtype)]


@LinearOperation.backward
def collect_from_winners(
    backend: Backend, window: Window, tangent: Array, *bits: Array, ties: str
) -> list[Array]:
    plan = _plan(window, ties)
    total = _collect(backend, plan, bits, dtypes.widened(tangent))
    if ties == "split":
        total /= _tie_counts(backend, plan, bits, total.dtype)
    return [total.astype(tangent.dtype)]


collect_from_winners.is_transpose_of(_spread_to_winners)


@_extremum.define_ties
@_find_winners.define_ties
def _ties(window: Window, x: Array, mask: Array | None, *, largest: bool, ties: str) -> Array:
    return window_ties(window, x, mask, largest=largest)


# Higher derivatives come here. JAX's own, of a max `reduce_window`, would not follow the tie rule.
@_find_winners.define_tangents
def _find_winners_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, largest: bool, ties: str
) -> list[Array]:
    return collect_from_winners(window, tangents[0], *results[1:], ties=ties)


@_extremum.define_tangents
def _extremum_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array], *, largest: bool, ties: str
) -> list[Array]:
    _, *bits = _find_winners(window, *operands, largest=largest, ties=ties)
    return collect_from_winners(window, tangents[0], *bits, ties=ties)
