"""Maxima and minima whose tie rule holds with no custom rule, which `jet` could not pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable, usual
from jaxpool._backends.interface import extreme
from jaxpool._backends.segments import Segments
from jaxpool._primitive.operation import inline_backend
from jaxpool._rules import winners
from jaxpool._rules.mean import masked
from jaxpool._rules.winners import Extremum
from jaxpool._windows.plan import Pass, plan_for
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window


def extremum(search: Any, x: Array, mask: Array | None, ties: str, with_indices: bool) -> Extremum:
    """As `winners.extremum`. `search` has a `window` and `largest`."""
    window, is_float = search.window, dtypes.is_float(x.dtype)
    if not (is_float or with_indices):
        return Extremum(search.value(x, mask, ties), None)
    if window.is_grouped:
        return _over_groups(search, x, mask, ties, with_indices)
    if window.is_symbolic:
        # The usual rule says that there is no gradient here.
        return usual(winners.extremum)(search, x, mask, ties, with_indices)
    wide = dtypes.widened(x) if is_float else x
    is_shared, indices = is_float and ties == "split", None
    if with_indices or not is_shared:
        y, indices = first_winners(window, wide, mask, largest=search.largest)
    if is_shared:
        y = _shared_by_winners(window, wide, mask, largest=search.largest)
    return Extremum(y.astype(x.dtype), indices if with_indices else None)


@replaceable
def moving_with_winners(y: Array, x: Array, mean_of_winners: Callable[[Array], Array]) -> Array:
    """`y`, which the winners in `x` equal, with the derivatives of their mean."""
    return _finite_part(y) - mean_of_winners(_moving_zeros(x))


def _finite_part(x: Array) -> Array:
    """`x` as a constant, with 0 in place of an infinity or a NaN."""
    return lax.stop_gradient(masked(x, jnp.isfinite(x)))


def _moving_zeros(x: Array) -> Array:
    """Zeros with the derivatives of `-x`. The mean of the winners themselves would round.

    An infinity or a NaN has no such zero, so it stays, negated, and its mean is exact too.
    """
    return _finite_part(x) - x


def _over_groups(
    search: Any, x: Array, mask: Array | None, ties: str, with_indices: bool
) -> Extremum:
    held = lax.stop_gradient(x)
    y, saved = search.find(held, mask, ties)
    if dtypes.is_float(x.dtype):
        wide = dtypes.widened(y)

        def collect(x: Array) -> Array:
            return jax.linear_transpose(lambda y: search.spread(y, saved, ties), wide)(x)[0]

        y = moving_with_winners(wide, dtypes.widened(x), collect).astype(x.dtype)
    if not with_indices:
        return Extremum(y, None)
    first = saved if ties == "first" else search.find(held, mask, "first")[1]
    return Extremum(y, search.indices(first))


def _fold(window: Window, elements: Any, absent: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """Merge each window's taps in row-major order, two at a time. `elements` is a tuple of arrays.

    Testing the taps for equality with a finished maximum is safe only behind a barrier.
    """
    plan, backend = plan_for(window), inline_backend()

    def step(pass_: Pass, level: Any) -> Any:
        loops: Any = backend and backend.on(pass_)
        taps = zip(*map(loops.taps, level, absent), strict=True)
        return functools.reduce(merge, map(level._make, taps))

    return plan.forward(elements, step, merge)[plan.output]


class _First(NamedTuple):
    value: Array
    # The winner's index plus 1, or 0 if there is none.
    place: Array


def first_winners(window: Window, x: Array, mask: Array | None, *, largest: bool) -> Extremum:
    """By a chain of selects, whose derivative is that of the tap which it ends on."""
    worst, beats = extreme(x.dtype, largest=largest).identity, lax.gt if largest else lax.lt
    place = jnp.zeros((), np.uint32)
    for slide in window.slides:
        steps = along(slide.axis, x.ndim, lax.iota(np.uint32, slide.length))
        place = place * np.uint32(slide.length) + steps
    place = masked((place + 1).astype(np.int32), mask)

    def merge(a: _First, b: _First) -> _First:
        takes_b = beats(b.value, a.value) | (b.value != b.value) | (a.place == 0)
        return _First(*(jnp.where(takes_b, *pair) for pair in zip(b, a, strict=True)))

    present = x if mask is None else jnp.where(mask, x, worst)
    y, place = _fold(window, _First(present, place), (worst, 0), merge)
    return Extremum(
        y if mask is None else masked(y, place != 0), jnp.broadcast_to(place - 1, y.shape)
    )


class _Tied(NamedTuple):
    value: Array
    # How many taps hold that value, and the sum of their `_moving_zeros`.
    number: Array
    total: Array


def _shared_by_winners(window: Window, x: Array, mask: Array | None, *, largest: bool) -> Array:
    worst, beats = extreme(x.dtype, largest=largest).identity, lax.gt if largest else lax.lt
    held = lax.stop_gradient(x if mask is None else jnp.where(mask, x, worst))
    ones = masked(window.at_full_length(jnp.ones((1,) * x.ndim, x.dtype)), mask)

    def loses(a: Array, b: Array) -> Array:
        return beats(b, a) | ((b != b) & (a == a))

    def merge(a: _Tied, b: _Tied) -> _Tied:
        keeps_a, keeps_b = ~loses(a.value, b.value), ~loses(b.value, a.value)
        return _Tied(
            jnp.where(keeps_a, a.value, b.value),
            masked(a.number, keeps_a) + masked(b.number, keeps_b),
            masked(a.total, keeps_a) + masked(b.total, keeps_b),
        )

    elements = _Tied(held, ones, masked(_moving_zeros(x), mask))
    y, number, total = _fold(window, elements, (worst, 0, 0), merge)
    return _finite_part(y) - total / jnp.maximum(number, 1)


def segment_extremum_with_nan(segments: Segments, x: Array, *, largest: bool) -> Array:
    """With no bit cast, the NaNs are counted apart."""
    has_nan = segments.sum_of_integers(jnp.isnan(x).astype(np.int32)) > 0
    return jnp.where(has_nan, np.nan, segments.extremum(x, largest=largest))
