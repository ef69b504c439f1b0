"""The mean and the deviation of sliding windows, by merging those of shorter runs of elements.

No large mean is ever formed and subtracted. A run holds its mean as an *origin*, which is a float
near it, and an *offset* from that. So an offset of a million costs no digit, a flat window has a
variance of exactly 0, and a spike reaches only the runs that hold it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpool._arguments.dtypes import exact_reciprocal, power_of_two_below
from jaxpool._backends.barriers import not_folded
from jaxpool._backends.interface import Backend, SlidingLoops
from jaxpool._rules.formulas import finite
from jaxpool._rules.mean import masked
from jaxpool._rules.moment_sums import SCALED_PEAK, Deviation, corrected
from jaxpool._windows.borders import slides_of
from jaxpool._windows.plan import Plan, plan_for
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

State = TypeVar("State")
# `over_taps(fn, *arrays)` is `fn(the state that each tap reads, *arrays)`. Padding reads zeros.
OverTaps = Callable[..., Any]


class Elements(NamedTuple):
    """What is pooled. All have their full length along the pooled axes, and are 0 where masked."""

    x: Array
    # What integers lost when they became the floats `x`.
    remainder: Array | None
    mask: Array | None
    weights: Array | None

    def counts(self, window: Window) -> Array | None:
        """1 where an element counts, and 0 elsewhere; `None` if every tap of every window does."""
        if self.mask is not None:
            return self.mask.astype(self.x.dtype)
        if not any(slide.is_padded for slide in slides_of(window)):
            return None
        return not_folded(window.at_full_length(jnp.ones((1,) * self.x.ndim, self.x.dtype)))


class SlidingMoments(NamedTuple):
    """Per window. What does not apply is `None`."""

    mean: Array
    std: Array | None
    # The sum of the weights, over `weight_unit`.
    total: Array | None
    # To more digits, the mean is `origin + offset * scale_of(origin, std)`.
    origin: Array
    # The rest have no derivative.
    offset: Array
    weight_unit: Array | None

    @classmethod
    def from_list(
        cls, arrays: list[Array], deviation: Deviation | None, weights: Array | None
    ) -> "SlidingMoments":
        has_std, has_weights = (None if each is None else True for each in (deviation, weights))
        layout: Any = True, has_std, has_weights, True, True, has_weights
        return jax.tree.unflatten(jax.tree.structure(cls(*layout)), arrays)


class _Runs(NamedTuple):
    """Units are powers of two, which keep sums and squares in range. `None` is a unit of 1."""

    origin: Array
    offset: Any
    variance: Array | None
    unit: Any
    # A Python number, where all runs have the same.
    total: Any
    weight_unit: Array | None


def merged_levels(
    backend: Backend, plan: Plan, first: State, merge: Callable[[OverTaps, bool], State]
) -> dict[int, State]:
    """Every level of `plan`, as `merge(over_taps, is_the_output)`."""
    levels = {0: first}
    last_passes = {pass_.target: pass_.index for pass_ in plan.passes}
    for target in sorted(last_passes, key=last_passes.__getitem__):
        passes = [pass_ for pass_ in plan.passes if pass_.target == target]
        loops = [backend.on_grid(cast(Grid, pass_.stencil)) for pass_ in passes]
        merged = functools.partial(_level, backend, loops, merge, target == plan.output)
        # For correctness: each kernel that measures from an origin must see the same one.
        levels[target] = backend.isolate(merged, [levels[pass_.source] for pass_ in passes])
    return levels


def _level(
    backend: Backend, loops: list[SlidingLoops], merge: Any, is_output: bool, below: list[State]
) -> State:
    pads = (functools.partial(each.padded, fill=0) for each in loops)
    padded = list(map(jax.tree.map, pads, below))

    def taps(loops: SlidingLoops, state: State) -> list[State]:
        slices = zip(*map(loops.slices, jax.tree.leaves(state)), strict=True)
        return [jax.tree.unflatten(jax.tree.structure(state), tap) for tap in slices]

    def over_taps(fn: Callable[..., Any], *known: Any) -> Any:
        def run(padded: list[State], *known: Any) -> Any:
            return fn([tap for each in map(taps, loops, padded) for tap in each], *known)

        # For speed: what two results have in common, XLA would store for every tap. The output's
        # are left to fuse with what finishes them.
        return run(padded, *known) if is_output else backend.store(run, padded, *known)

    return merge(over_taps, is_output)


def of_the_heaviest(weights: Sequence[Any], values: Sequence[Array]) -> tuple[Any, Array]:
    """The first of the largest weights, and its value."""
    most, chosen = weights[0], values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        is_heavier = weight > most
        if isinstance(is_heavier, Array):
            most, chosen = jnp.where(is_heavier, weight, most), jnp.where(is_heavier, value, chosen)
        elif is_heavier:
            most, chosen = weight, value
    return most, chosen


def scale_of(origin: Array, std: Array | None) -> Array | None:
    """A power of two near the deviation, over which the origin is in range. It is a constant."""
    if std is None:
        return None
    size = jnp.where(
        std == 0, jnp.finfo(std.dtype).max, jnp.maximum(std, jnp.abs(origin) / 2.0**60)
    )
    return power_of_two_below(lax.stop_gradient(size))


def find_sliding_moments(
    backend: Backend, window: Window, elements: Elements, deviation: Deviation | None
) -> SlidingMoments:
    x, remainder, _, weights = elements
    if weights is None:
        counts = elements.counts(window)
        first = _Runs(x, remainder, None, None, _Count(1) if counts is None else counts, None)
    else:
        # An element without weight must not set the unit. This is not a boolean: XLA turns a
        # product with one into a select, which would hide a NaN (JAX 0.10.2 and 0.12.1).
        x, remainder = jax.tree.map(lambda a: a * jnp.abs(jnp.sign(weights)), (x, remainder))
        first = _Runs(x, remainder, None, None, weights, None)

    def merge(over_taps: OverTaps, is_output: bool) -> Any:
        runs = over_taps(functools.partial(_started, deviation, weights is not None))
        runs = runs._replace(offset=over_taps(_offset, runs))
        if deviation is not None:
            runs = runs._replace(variance=over_taps(_variance, runs))
        return _finished(runs, deviation) if is_output else runs

    plan = plan_for(window)
    finished: Any = merged_levels(backend, plan, first, merge)[plan.output]
    mean, std, runs = finished
    scale = scale_of(runs.origin, std)
    offset = runs.offset * (runs.unit if scale is None else runs.unit * exact_reciprocal(scale))
    if weights is None:
        return SlidingMoments(mean, std, None, runs.origin, offset, None)
    # A slope is divided by its window's unit, which must not be small for want of any weight.
    weight_unit = jnp.where(runs.total == 0, 1 / jnp.finfo(x.dtype).tiny, runs.weight_unit)
    return SlidingMoments(mean, std, runs.total, runs.origin, offset, weight_unit)


@jax.tree_util.register_static
class _Count(int):
    """A number of elements that no array needs to hold."""


def _largest(values: Iterable[Array]) -> Array:
    """It may pass over a NaN, which shows in the sums."""
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), values)


def _added(terms: Iterable[Any]) -> Any:
    return functools.reduce(lambda a, b: a + b, terms)


def _times(unit: Array | None, factor: Array) -> Array:
    return factor if unit is None else unit * factor


def _weights(taps: list[_Runs], unit: Array | None) -> list[Any]:
    if unit is None:
        return [tap.total for tap in taps]
    return [tap.total * _times(tap.weight_unit, exact_reciprocal(unit)) for tap in taps]


def _started(deviation: Deviation | None, has_weights: bool, taps: list[_Runs]) -> _Runs:
    """The merged runs, but for their offsets and variances."""
    weight_unit = None
    if has_weights:
        units = (tap.total if tap.weight_unit is None else tap.weight_unit for tap in taps)
        weight_unit = power_of_two_below(_largest(units))
    weights = _weights(taps, weight_unit)
    total = _added(weights)
    total = _Count(total) if isinstance(total, int) else total
    # The heaviest run's mean is within a few deviations of the whole's, whatever the weights are.
    means = [t.origin if t.offset is None else t.origin + _times(t.unit, t.offset) for t in taps]
    origin = finite(of_the_heaviest(weights, means)[1])
    return _Runs(origin, None, None, _unit_of(taps, deviation), total, weight_unit)


def _mean(taps: list[_Runs], runs: _Runs, values: Iterable[Array]) -> Array:
    """Of a value for each tap."""
    pairs = zip(_weights(taps, runs.weight_unit), values, strict=True)
    total = jnp.asarray(runs.total, runs.origin.dtype)
    terms = (value * jnp.asarray(weight, total.dtype) for weight, value in pairs)
    return _added(terms) * (1 / jnp.where(total == 0, 1.0, total))


def _gap(runs: _Runs, tap: _Runs) -> Array:
    """From the origin of the merged runs to a tap's mean, in their unit."""
    inverse = exact_reciprocal(runs.unit)
    gap = tap.origin * inverse - runs.origin * inverse
    return gap if tap.offset is None else gap + tap.offset * _times(tap.unit, inverse)


def _offset(taps: list[_Runs], runs: _Runs) -> Array:
    return _mean(taps, runs, (_gap(runs, tap) for tap in taps))


def _variance(taps: list[_Runs], runs: _Runs) -> Array:
    def mean_square(tap: _Runs) -> Array:
        square = jnp.square(_gap(runs, tap) - runs.offset)
        ratio = _times(tap.unit, exact_reciprocal(runs.unit))
        return square if tap.variance is None else square + tap.variance * ratio * ratio

    return _mean(taps, runs, map(mean_square, taps))


def _unit_of(taps: list[_Runs], deviation: Deviation | None) -> Array:
    units = [tap.unit for tap in taps if tap.unit is not None]
    if sizes := [jnp.abs(tap.origin) for tap in taps if tap.unit is None]:
        peak = _largest(sizes)
        if deviation is not None and deviation.eps:
            peak = jnp.maximum(peak, math.sqrt(deviation.eps))
        units.append(power_of_two_below(peak / SCALED_PEAK))
    return _largest(units)


def _finished(runs: _Runs, deviation: Deviation | None) -> tuple[Array, Array | None, _Runs]:
    inverse = exact_reciprocal(runs.unit)
    holds_any = None if isinstance(runs.total, int) else runs.total != 0
    mean = masked((runs.origin * inverse + runs.offset) * runs.unit, holds_any)
    if deviation is None or runs.variance is None:
        return mean, None, runs
    count = jnp.asarray(runs.total, mean.dtype)
    variance = corrected(runs.variance, count, deviation.correction)
    if deviation.eps:
        # Given a constant, JAX 0.10.2 squares the unit first, which may overflow; 0.12.1 does not.
        floor = not_folded(jnp.asarray(math.sqrt(deviation.eps), mean.dtype))
        std = jnp.sqrt(variance + jnp.square(floor * inverse)) * runs.unit
        # Beside huge elements, the scaled `eps` is lost.
        std = jnp.where(variance == 0, floor, std)
    else:
        std = jnp.sqrt(variance) * runs.unit
    return mean, masked(std, holds_any), runs._replace(variance=None)
