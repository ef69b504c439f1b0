"""The linear map behind the derivatives of a sliding mean and deviation, and its transpose.

For each window it gives `sum(t * z**power)`, where `z` is an element's distance from the window's
mean. A run holds such sums about a centre of its own, for every power up to that one, and the
binomial theorem moves them to the next centre. So the cost grows as the logarithm of the window.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments.dtypes import exact_reciprocal
from jaxpool._backends.interface import Backend, Monoid
from jaxpool._primitive.operation import LinearOperation
from jaxpool._rules.mean import masked
from jaxpool._rules.runs import Elements, OverTaps, merged_levels, of_the_heaviest
from jaxpool._windows.plan import Pass, Plan, plan_for
from jaxpool._windows.window import Window

# An element this many deviations from the mean has no weight to speak of.
_FARTHEST = 2.0**40

_added = functools.partial(jax.tree.map, jnp.add)


class Frame(NamedTuple):
    """How each run of a level measures. What is not needed is `None`.

    A distance is `(x - centre) / scale - offset`, and a weight is over `weight_unit`.
    """

    centre: Array | None = None
    offset: Array | None = None
    scale: Array | None = None
    weight_unit: Array | None = None


def sum_of_powers(
    window: Window, t: Array, elements: Elements, frame: Frame, power: int, *, weighted: bool
) -> Array:
    """`sum(t * z**power)` over what counts, in the windows' `frame`; times the weights or not."""
    if not power:
        frame = Frame(weight_unit=frame.weight_unit)
    x, remainder = (elements.x, elements.remainder) if power else (None, None)
    operands = masked(t, elements.mask), x, remainder, elements.mask, elements.weights, frame
    return _collect_powers(window, *operands, power=power, weighted=weighted)[0]


def _frames(
    backend: Backend, plan: Plan, elements: Elements, top: Frame, *, weighted: bool
) -> dict[int, Frame]:
    """For each level. Below the windows' own, only the elements' have a derivative."""
    scales, units = (_least_above(backend, plan, a) for a in (top.scale, top.weight_unit))
    centres: dict[int, Array] = {}
    if top.centre is not None:
        # A NaN spoils the slopes of its windows by way of their results, and reaches no others.
        x = backend.isolate(lambda x: masked(x, jnp.isfinite(x)), elements.x)
        centres = _centres(backend, plan, lax.stop_gradient(elements._replace(x=x))) | {0: x}
    levels = {pass_.source for pass_ in plan.passes}
    frames = {n: Frame(centres.get(n), None, scales.get(n), units.get(n)) for n in levels}
    weights = elements.weights if weighted else None
    return frames | {0: Frame(centres.get(0), elements.remainder, None, weights), plan.output: top}


def _least_above(backend: Backend, plan: Plan, units: Array | None) -> dict[int, Array]:
    """For each run, the least of its windows' `units`, over which nothing in it can overflow."""
    if units is None:
        return {}
    lowest = Monoid(lax.min, 1 / np.finfo(units.dtype).tiny)

    def step(pass_: Pass, units: Array) -> Array:
        if pass_.source == 0:
            return jnp.asarray(lowest.identity)
        return backend.store(
            lambda u: backend.on(pass_).spread(lambda u: u, [], [u], lowest), units
        )

    return plan.backward(lax.stop_gradient(units), step, lowest.merge)


def _centres(backend: Backend, plan: Plan, elements: Elements) -> dict[int, Array]:
    """Each run's heaviest element. Even with no weight, a real one is chosen before padding."""
    rank = elements.counts(plan.window)
    if elements.weights is not None:
        least = np.finfo(elements.weights.dtype).tiny
        rank = masked(jnp.maximum(elements.weights, least), elements.mask)

    def heaviest(taps: list[Any]) -> Any:
        return taps[0] if rank is None else of_the_heaviest(*zip(*taps, strict=True))

    def merge(over_taps: OverTaps, is_output: bool) -> Any:
        return None if is_output else over_taps(heaviest)

    levels = merged_levels(backend, plan, (rank, elements.x), merge)
    return {level: state[1] for level, state in levels.items() if state is not None}


def _inverted(frame: Frame) -> Frame:
    scale, unit = jax.tree.map(exact_reciprocal, (frame.scale, frame.weight_unit))
    return frame._replace(scale=scale, weight_unit=unit)


def _slope(below: Frame, above: Frame, low: int, high: int, *, weighted: bool) -> Any:
    """Of a run's sum of the power `high`, in a part's sum of the power `low`.

    `above` is `_inverted`. Only elements have an offset below, which is not scaled.
    """
    slope: Any = math.comb(high, low)
    inverse = 1.0 if above.scale is None else above.scale
    if high > low:
        assert below.centre is not None and above.centre is not None
        gap = below.centre * inverse - above.centre * inverse
        gap = gap if below.offset is None else gap + below.offset * inverse
        gap = gap if above.offset is None else gap - above.offset
        if weighted:
            gap = jnp.where(jnp.abs(gap) > _FARTHEST, _FARTHEST, gap)
        slope *= gap ** (high - low)
    if low and below.scale is not None:
        slope *= (below.scale * inverse) ** low
    if above.weight_unit is not None:
        slope *= above.weight_unit * (1.0 if below.weight_unit is None else below.weight_unit)
    return slope


def _powers_at(level: int, power: int) -> range:
    """An element is its own centre, and of the windows only one power is wanted."""
    return range(power if level == Plan.output else 0, power + 1 if level else 1)


def _on_pytrees(loop: Callable[..., Array], term: Any, inputs: Any, outputs: Any) -> Array:
    """`loop`, with `term(inputs, outputs)`. The taps of a pass share one trace."""
    structure: Any = jax.tree.structure((inputs, outputs))
    flat = jax.jit(lambda *arrays: term(*structure.unflatten(arrays)))
    return loop(flat, jax.tree.leaves(inputs), jax.tree.leaves(outputs))


@LinearOperation.backward
def _collect_powers(
    backend: Backend, window: Window, t: Array, *operands: Any, power: int, weighted: bool
) -> list[Array]:
    plan = plan_for(window)
    frames = _frames(backend, plan, Elements(*operands[:-1]), operands[-1], weighted=weighted)

    def term(high: int, inputs: Any, above: Frame) -> Array:
        sums, below = inputs
        slope = functools.partial(_slope, below, above, high=high, weighted=weighted)
        return functools.reduce(jnp.add, (sums[n] * slope(n) for n in sums if n <= high))

    def step(pass_: Pass, sums: dict[int, Array]) -> dict[int, Array]:
        def collected(inputs: Any, above: Frame) -> dict[int, Array]:
            collect = backend.on(pass_).collect
            return {
                high: _on_pytrees(collect, functools.partial(term, high), inputs, _inverted(above))
                for high in _powers_at(pass_.target, power)
            }

        return backend.store(collected, (sums, frames[pass_.source]), frames[pass_.target])

    return [plan.forward({0: t}, step, _added)[plan.output][power]]


@LinearOperation.backward
def _spread_powers(
    backend: Backend, window: Window, grad: Array, *operands: Any, power: int, weighted: bool
) -> list[Array]:
    plan = plan_for(window)
    frames = _frames(backend, plan, Elements(*operands[:-1]), operands[-1], weighted=weighted)

    def term(low: int, below: Frame, outputs: Any) -> Array:
        grads, above = outputs
        slope = functools.partial(_slope, below, above, low, weighted=weighted)
        return functools.reduce(jnp.add, (grads[n] * slope(n) for n in grads if n >= low))

    def step(pass_: Pass, grads: dict[int, Array]) -> dict[int, Array]:
        def spread(below: Frame, grads: Any, above: Frame) -> dict[int, Array]:
            loop, outputs = backend.on(pass_).spread, (grads, _inverted(above))
            return {
                low: _on_pytrees(loop, functools.partial(term, low), below, outputs)
                for low in _powers_at(pass_.source, power)
            }

        return backend.store(spread, frames[pass_.source], grads, frames[pass_.target])

    return [plan.backward({power: grad}, step, _added)[0][0]]


_collect_powers.is_transpose_of(_spread_powers)
