"""The rule behind the Lp, GeM and log-sum-exp pools: a window sum with a scale per window.

One scale for the whole input would underflow the small windows. The forward pass saves the input
as it came, and each window's peak and scaled sum.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import replaceable
from jaxpool._backends.interface import Backend, PowerShortCut, Weighing, extreme
from jaxpool._primitive.forward_mode import with_forward_mode
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._primitive.placement import placed_alike, placed_as
from jaxpool._rules.formulas import Kernel, Power, SmallPower
from jaxpool._rules.isolated_sums import isolated_sum
from jaxpool._rules.max import zero_if_empty
from jaxpool._rules.mean import window_count
from jaxpool._windows.plan import Pass, Plan, plan_for
from jaxpool._windows.window import Window


class Norm(NamedTuple):
    """What a smooth pool computes, apart from its windows and its `p`."""

    kernel: Kernel
    # The sum is divided by the window's count over this; `None` leaves it a sum.
    per: int | None = None
    # Smaller elements are raised to this, and take no gradient.
    floor: float | None = None

    def floored(self, x: Array) -> Array:
        """`x` in at least 32 bits, and no lower than the floor."""
        x = dtypes.widened_as_stored(x)
        return x if self.floor is None else jnp.where(x < self.floor, self.floor, x)

    def elements(self, x: Array, mask: Array | None = None) -> Array:
        """What the kernel sees of `x`."""
        x = self.floored(x)
        return x if mask is None else jnp.where(mask, x, self.kernel.absent)

    def scale(self, peak: Array) -> Array:
        """A *peak* is a window's largest magnitude or, if there is a floor, its largest element."""
        return self.kernel.scale(self.floored(peak))

    def bounded(self, x: Array, mask: Array | None = None) -> Array:
        """As `elements`, with the infinities that would make NaN replaced."""
        return self.kernel.bounded(self.elements(x, mask))

    def is_free(self, x: Array, mask: Array | None = None) -> Array:
        """Which elements have a gradient: those that are neither masked nor under the floor."""
        is_free = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
        if self.floor is None:
            return is_free
        return is_free & ~(dtypes.widened_as_stored(x) < self.floor)

    def divisor(self, window: Window, mask: Array | None, like: Array) -> Array | float:
        if self.per is None:
            return 1.0
        return window_count(window, mask, like.ndim, like.dtype) / self.per


class _Saved(NamedTuple):
    x: Array
    p: Array
    mask: Array | None
    peak: Array
    total: Array


# What has no gradient: the window, which may hold ids, and the mask.
Fixed = tuple[Window, Array | None]


def window_norm(window: Window, norm: Norm, x: Array, p: Array, mask: Array | None) -> Array:
    """`norm` of each window. `p` has the rank of `x`, and the dtype of sums, as the result does."""
    x = x.astype(dtypes.mean_dtype(x.dtype))
    x, p, *masks = placed_alike(x, p, *([] if mask is None else [mask]))
    return norm_rule(norm, (x, p), (window.global_if_possible(), next(iter(masks), None)))[0]


@replaceable
def norm_rule(norm: Norm, operands: tuple[Array, ...], fixed: Fixed) -> Any:
    return _norm_in_both_modes(norm, operands, fixed)


def norm_value(norm: Norm, operands: tuple[Array, ...], fixed: Fixed) -> Any:
    window, mask = fixed
    return _norm_of_windows(window, *operands, mask, norm=norm)[0], None


def norm_tangent(norm: Norm, operands: tuple[Array, ...], fixed: Fixed, moves: Any) -> Array:
    """What the tangents of `x` and `p` do to each window. One that stands still is `None`."""
    _, (window, saved) = _norm_forward(norm, operands, fixed)
    parts = [
        operation(window, move, *saved, norm=norm)[0]
        for operation, move in zip((_collect_slopes, _times_slope_in_p), moves, strict=True)
        if move is not None
    ]
    return functools.reduce(jnp.add, parts)


def sum_of_slopes(
    window: Window, kernel: Kernel, move: Array, x: Array, p: Array, peak: Array
) -> Array:
    """Each window's sum of `move * kernel.slope(x, kernel.scale(peak), p)`."""
    # With a total of 1 and no divisor, the window's own share is 1.
    total = jnp.ones_like(peak)
    return _collect_slopes(window, move, x, p, None, peak, total, norm=Norm(kernel))[0]


def _norm_forward(
    norm: Norm, operands: tuple[Array, ...], fixed: Fixed
) -> tuple[tuple[Array, None], tuple[Window, _Saved]]:
    (x, p), (window, mask) = operands, fixed
    y, peak, total = _scaled_norm(window, x, p, mask, norm=norm)
    return (y, None), (window, _Saved(x, p, mask, peak, total))


def _norm_backward(
    norm: Norm, kept: tuple[Window, _Saved], grads: tuple[Array, None]
) -> tuple[tuple[Array, Array], None]:
    (window, saved), (grad, _) = kept, grads
    p = saved.p
    (grad_x,) = _spread_slopes(window, grad, *saved, norm=norm)
    (grad_p,) = _times_slope_in_p(window, grad, *saved, norm=norm)
    shared = [axis for axis, n in enumerate(p.shape) if n == 1]
    grad_p = isolated_sum(window, grad_p.sum(shared, keepdims=True))
    return (placed_as(grad_x, jax.typeof(saved.x)), placed_as(grad_p, jax.typeof(p))), None


_norm = jax.custom_vjp(norm_value, nondiff_argnums=(0,))
_norm.defvjp(_norm_forward, _norm_backward)
_norm_in_both_modes = with_forward_mode(_norm)


def _peaks(
    backend: Backend, plan: Plan, x: Array, mask: Array | None, norm: Norm
) -> dict[int, Array]:
    """For each level. A peak may pass over a NaN, which shows in the total."""
    ranked = dtypes.widened_as_stored(lax.stop_gradient(x))
    ranked = ranked if mask is None else jnp.where(mask, ranked, norm.kernel.absent)
    ranked = norm.kernel.magnitude(ranked) if norm.floor is None else ranked
    largest = extreme(ranked.dtype, largest=True)._replace(keeps_nan=False)
    return backend.reduce(plan, ranked, largest)


def _adder(
    backend: Backend,
    window: Window,
    x: Array,
    mask: Array | None,
    norm: Norm,
    peaks: dict[int, Array],
) -> Callable[[Pass, Array, Array], Array]:
    """`add(pass_, totals below, p)`: each window's sum of weights, relative to its peak's scale."""
    kernel = norm.kernel

    # Under jit, the taps of a pass share one trace. A term starts from `x` as it is stored: made
    # beforehand, a wider copy would be written to memory.
    @jax.jit
    def of_element(p: Array, x: Array, *rest: Array) -> Array:
        *mask, scale = rest
        return kernel.weight(kernel.magnitude(norm.bounded(x, *mask)), scale, p)

    @jax.jit
    def of_part(p: Array, total: Array, own_scale: Array, scale: Array) -> Array:
        return total * kernel.weight(own_scale, scale, p)

    def add(pass_: Pass, below: Array, p: Array) -> Array:
        if pass_.source:
            term, inputs = of_part, [below, norm.scale(peaks[pass_.source])]
        else:
            term, inputs = of_element, [x] if mask is None else [x, window.at_full_length(mask)]
        scale = norm.scale(peaks[pass_.target])
        return backend.on(pass_).collect(functools.partial(term, p), inputs, [scale])

    return add


def _short_cut(backend: Backend, window: Window, norm: Norm) -> type[PowerShortCut] | None:
    """The back end's, if it has one that serves this pool."""
    short_cut = backend.power_short_cut
    return short_cut if short_cut and norm.kernel == Power() and short_cut.pays(window) else None


def _peak_and_total(
    backend: Backend, window: Window, x: Array, p: Array, mask: Array | None, norm: Norm
) -> tuple[Array, Array]:
    plan = plan_for(window)
    peaks = _peaks(backend, plan, x, mask, norm)
    add = _adder(backend, window, x, mask, norm, peaks)

    def step(pass_: Pass, below: Array) -> Array:
        return backend.store(functools.partial(add, pass_), below, p)

    def scaled() -> Array:
        return plan.forward(x, step)[plan.output]

    peak = peaks[plan.output]
    if not (short_cut := _short_cut(backend, window, norm)):
        return peak, scaled()
    powers = short_cut(backend, window, norm.elements(x, mask), p, norm.floored(peak))
    return peak, powers.total(scaled)


def _in_one_reading(
    backend: Backend, window: Window, x: Array, p: Array, mask: Array | None, norm: Norm
) -> tuple[Array, Array] | None:
    """As `_peak_and_total`, if the back end can do without reading `x` twice."""
    (first, *later), kernel = plan_for(window).passes, norm.kernel
    if later or _short_cut(backend, window, norm):
        return None

    def magnitude(x: Array, *mask: Array) -> Array:
        return kernel.magnitude(norm.elements(x, *mask))

    @jax.jit
    def weight(magnitude: Array, peak: Array) -> Array:
        return kernel.weight(kernel.bounded(magnitude), kernel.scale(peak), p)

    weighing = Weighing(magnitude, kernel.absent, weight, isinstance(kernel, SmallPower))
    inputs = [x] if mask is None else [x, window.at_full_length(mask)]
    found = backend.on(first).peak_and_total(weighing, inputs)
    if found is None or norm.floor is None:
        return found
    # A peak is saved in the dtype of `x`, which might not hold the floor.
    return jnp.where(found[0] > norm.floor, found[0], 0), found[1]


def _mean(total: Array, divisor: Array | float) -> Array:
    return jnp.where(total == 0, 1.0, total / divisor)


def _finished(
    window: Window, p: Array, mask: Array | None, norm: Norm, peak: Array, total: Array
) -> Array:
    mean, top = _mean(total, norm.divisor(window, mask, total)), norm.floored(peak)
    is_peak = (jnp.isinf(top) | (top == norm.kernel.absent)) & ~jnp.isnan(total)
    y = jnp.where(is_peak, top, norm.kernel.finish(norm.scale(peak), mean, p))
    return zero_if_empty(window, y, mask)


@Operation.forward
def _norm_of_windows(
    backend: Backend, window: Window, x: Array, p: Array, mask: Array | None, *, norm: Norm
) -> list[Array]:
    peak, total = _peak_and_total(backend, window, x, p, mask, norm)
    return [_finished(window, p, mask, norm, peak, total)]


@Operation.forward
def _scaled_norm(
    backend: Backend, window: Window, x: Array, p: Array, mask: Array | None, *, norm: Norm
) -> list[Array]:
    """Each window's value, its peak and its total."""
    arguments = (backend, window, x, p, mask, norm)
    peak, total = _in_one_reading(*arguments) or _peak_and_total(*arguments)
    y = _finished(window, p, mask, norm, peak, total)
    peak = peak.astype(dtypes.compare_dtype(x.dtype))
    if norm.kernel.absent == -np.inf or window.is_segmented:
        # `jax_debug_infs` would report an empty window's peak. Its total is 0, so any other serves.
        peak = jnp.where(peak == -np.inf, jnp.finfo(peak.dtype).max, peak)
    return [y, peak, total]


def _slope_of_total(
    backend: Backend,
    window: Window,
    x: Array,
    p: Array,
    mask: Array | None,
    norm: Norm,
    peak: Array,
) -> Array:
    """Its derivative in `p`."""
    plan, ones = plan_for(window), jnp.ones_like(p)
    peaks = {plan.output: peak} if len(plan.passes) == 1 else _peaks(backend, plan, x, mask, norm)
    add = _adder(backend, window, x, mask, norm, peaks)

    def step(pass_: Pass, below: Any) -> Any:
        """A level's totals and their slopes. Sharing each tap's weight, XLA would store it."""
        add_up = functools.partial(add, pass_)
        slope = backend.store(lambda *at: jax.jvp(add_up, at, (below[1], ones))[1], below[0], p)
        return backend.store(add_up, below[0], p), slope

    return plan.forward((p, ones), step, functools.partial(jax.tree.map, jnp.add))[plan.output][1]


@LinearOperation.backward
def _times_slope_in_p(
    backend: Backend, window: Window, factor: Array, *operands: Any, norm: Norm
) -> list[Array]:
    """Each window depends on one entry of `p`, so moving all at once gives every derivative."""
    x, p, mask, peak, total = operands
    peak, ones = lax.stop_gradient(peak), jnp.ones_like(p)
    scaled = functools.partial(_slope_of_total, backend, window, x, p, mask, norm, peak)
    if short_cut := _short_cut(backend, window, norm):
        powers = short_cut(backend, window, norm.elements(x, mask), p, norm.floored(peak))
        slope = powers.slope_in_p(total, scaled)
    else:
        slope = scaled()

    def finished(p: Array, total: Array) -> Array:
        return _finished(window, p, mask, norm, peak, total)

    return [factor * jax.jvp(finished, (p, total), (ones, slope))[1]]


def _peaks_going_back(backend: Backend, plan: Plan, norm: Norm, peak: Array) -> dict[int, Array]:
    """A peak for each level but the input: for an inner window, the lowest of those above it.

    Its own peak would do for the gradient, but may be 0, and lose the second derivative at p = 2.
    """
    lowest = extreme(peak.dtype, largest=False)

    def step(pass_: Pass, peak: Array) -> Array:
        if pass_.source == 0:
            return jnp.asarray(lowest.identity)
        return backend.on(pass_).spread(lambda peak: peak, [], [peak], lowest)

    peak = jnp.where(norm.floored(peak) == norm.kernel.absent, lowest.identity, peak)
    return plan.backward(lax.stop_gradient(peak), step, lowest.merge)


def _window_share(window: Window, norm: Norm, saved: _Saved) -> Array:
    """The factor of a window's derivative that all its elements have in common."""
    divisor = norm.divisor(window, saved.mask, saved.total)
    share = norm.kernel.share(_mean(saved.total, divisor), saved.p) / divisor
    return jnp.where(saved.total == 0, 0, share)


@LinearOperation.backward
def _spread_slopes(
    backend: Backend, window: Window, grad: Array, *operands: Any, norm: Norm
) -> list[Array]:
    """The gradient in `x`."""
    saved = _Saved(*operands)
    x, p, mask, peak, _ = saved
    share = grad * _window_share(window, norm, saved)
    scaled = functools.partial(_spread_shares, backend, window, share, saved, norm)
    if not (short_cut := _short_cut(backend, window, norm)):
        return [scaled()]
    powers = short_cut(backend, window, norm.elements(x, mask), p, norm.floored(peak))
    grad_x = powers.spread(share, lambda: dtypes.widened(scaled()))
    return [jnp.where(norm.is_free(x, mask), grad_x, 0).astype(x.dtype)]


def _spread_shares(
    backend: Backend, window: Window, share: Array, saved: _Saved, norm: Norm
) -> Array:
    """Per element, the sum over its windows of their share times its slope."""
    plan, kernel = plan_for(window), norm.kernel
    peaks = _peaks_going_back(backend, plan, norm, saved.peak)

    @jax.jit
    def of_part(value: Array, p: Array, grad: Array, scale: Array) -> Array:
        return grad * kernel.slope(value, scale, p)

    # The scale of a half-precision peak is twice its size, so it is made late, and never stored.
    is_late = saved.peak.dtype.itemsize < 4

    @jax.jit
    def of_element(x: Array, *rest: Array) -> Array:
        *mask, p, grad, scale = rest
        part = of_part(norm.bounded(x, *mask), p, grad, norm.scale(scale) if is_late else scale)
        return jnp.where(norm.is_free(x, *mask), part, 0)

    def step(pass_: Pass, grad: Array) -> Array:
        loops, peak = backend.on(pass_), peaks[pass_.target]
        if pass_.source:
            inputs = [norm.scale(peaks[pass_.source]), saved.p]
            return loops.spread(of_part, inputs, [grad, norm.scale(peak)])
        inputs = [saved.x, saved.p] if saved.mask is None else [saved.x, saved.mask, saved.p]
        # A long window has several passes over the input, which add up before they are rounded.
        dtype = saved.x.dtype if len(plan.passes) == 1 else grad.dtype
        outputs = [grad, peak if is_late else norm.scale(peak)]
        return loops.spread(of_element, inputs, outputs, dtype=dtype)

    def stored_step(pass_: Pass, grad: Array) -> Array:
        return backend.store(functools.partial(step, pass_), grad)

    grad_x = plan.backward(share, step if len(plan.passes) == 1 else stored_step)[0]
    return grad_x.astype(saved.x.dtype)


@LinearOperation.backward
def _collect_slopes(
    backend: Backend, window: Window, tangent: Array, *operands: Any, norm: Norm
) -> list[Array]:
    """What a tangent of `x` does to each window."""
    saved, plan, kernel = _Saved(*operands), plan_for(window), norm.kernel
    peaks = _peaks_going_back(backend, plan, norm, saved.peak)

    @jax.jit
    def of_part(tangent: Array, value: Array, scale: Array) -> Array:
        return tangent * kernel.slope(value, scale, saved.p)

    def step(pass_: Pass, tangent: Array) -> Array:
        value = (
            norm.scale(peaks[pass_.source]) if pass_.source else norm.bounded(saved.x, saved.mask)
        )
        scale = norm.scale(peaks[pass_.target])
        return backend.on(pass_).collect(of_part, [tangent, value], [scale])

    tangent = jnp.where(norm.is_free(saved.x, saved.mask), dtypes.widened(tangent), 0)
    return [plan.forward(tangent, step)[plan.output] * _window_share(window, norm, saved)]


_collect_slopes.is_transpose_of(_spread_slopes)
