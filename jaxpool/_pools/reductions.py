"""What the sliding, global and segment forms of a reduction share: its options, and its rule."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._backends.barriers import not_folded
from jaxpool._rules.ends import group_end
from jaxpool._rules.group_median import group_median
from jaxpool._rules.mean import window_mean, window_total
from jaxpool._rules.moment_sums import Deviation
from jaxpool._rules.moments import Weighting, mean_and_std, weighted_mean
from jaxpool._rules.softmax import group_softmax
from jaxpool._windows.window import Window

pool_mean = jax.jit(window_mean, static_argnames=("with_padding", "divisor"))
_total = jax.jit(window_total)
_weighted_mean = jax.jit(weighted_mean)
_mean_and_std = jax.jit(mean_and_std, static_argnames="deviation")
_median = jax.jit(group_median, static_argnames="ties")
_end = jax.jit(group_end, static_argnames="last")
_softmax = jax.jit(group_softmax)


def checked_weighting(weights: Any, scores: Any, shape: tuple[int, ...]) -> Weighting:
    if weights is not None and scores is not None:
        raise ValueError(
            "weights and scores were both given, but scores make the weights. Pass one, such as "
            "scores + jnp.log(weights)."
        )
    checked = Weighting(
        checks.checked_weights(weights, shape), checks.checked_scores(scores, shape)
    )
    # Traced ones are left free to fuse with what makes them.
    return checked if checks.holds_tracer((weights, scores)) else jax.tree.map(not_folded, checked)


def checked_deviation(eps: float, correction: float, weighting: Weighting) -> Deviation:
    deviation = Deviation(
        checks.small_offset("eps", eps, 1e-5), checks.small_offset("correction", correction, 1)
    )
    if deviation.correction and jax.tree.leaves(weighting):
        raise ValueError(
            f"correction {correction} is taken from a count, so it cannot be given with "
            f"{'scores' if weighting.weights is None else 'weights'}. Leave it out, or pass a "
            "mask instead."
        )
    return deviation


def pool_sum(window: Window, x: Array, mask: ArrayLike | None) -> Array:
    return _total(window, x, checks.checked_mask(mask, x.shape))


def pool_average(
    window: Window, x: Array, mask: ArrayLike | None, weights: Any, scores: Any
) -> Array:
    mask, weighting = (
        checks.checked_mask(mask, x.shape),
        checked_weighting(weights, scores, x.shape),
    )
    if weights is None and scores is None:
        return pool_mean(window, x, mask)
    return _weighted_mean(window, x, mask, weighting)


def pool_statistics(
    window: Window,
    x: Array,
    mask: ArrayLike | None,
    weights: Any,
    scores: Any,
    eps: float,
    correction: float,
) -> tuple[Array, Array]:
    mask, weighting = (
        checks.checked_mask(mask, x.shape),
        checked_weighting(weights, scores, x.shape),
    )
    return _mean_and_std(window, x, mask, weighting, checked_deviation(eps, correction, weighting))


def pool_median(window: Window, x: Array, mask: ArrayLike | None, ties: str) -> Array:
    return _median(window, x, checks.checked_mask(mask, x.shape), checks.tie_rule(ties))


def pool_end(window: Window, x: Array, mask: ArrayLike | None, *, last: bool) -> Array:
    return _end(window, x, checks.checked_mask(mask, x.shape), last=last)


def pool_softmax(window: Window, scores: Array, mask: ArrayLike | None) -> Array:
    return _softmax(window, scores, checks.checked_mask(mask, scores.shape))
