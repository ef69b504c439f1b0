"""From a window's elements to its value, and the value's slope in each element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpool.reference._loops import Layout, Rule, Window, visit


def picking(choose: Callable[[np.ndarray], Any], ties: str) -> Rule:
    """The value is one of the elements. Its slope is 1 there, to be shared if several tie."""

    def rule(values: np.ndarray, _: Window) -> tuple[Any, np.ndarray]:
        has_nan = np.isnan(values).any()
        winners = np.flatnonzero(np.isnan(values) if has_nan else values == choose(values))
        if ties == "first":
            winners = winners[-1:] if has_nan else winners[:1]
        slopes = np.zeros(len(values))
        slopes[winners] = 1 / len(winners)
        return values[winners[0]], slopes

    return rule


def mean(count_include_pad: bool = False, divisor_override: int | None = None) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        divisor = divisor_override or len(values) + count_include_pad * window.padding
        return values.sum() / divisor, np.full(len(values), 1 / divisor)

    return rule


def total(values: np.ndarray, _: Window) -> tuple[Any, np.ndarray]:
    return values.sum(), np.ones(len(values))


def at_place(place: int) -> Rule:
    """The first element, at 0, or the last, at -1."""

    def rule(values: np.ndarray, _: Window) -> tuple[Any, np.ndarray]:
        slopes = np.zeros(len(values))
        slopes[place] = 1
        return values[place], slopes

    return rule


def quantile(q: float, ties: str) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        place = round(q * (len(values) - 1), 9)
        low, low_slopes = picking(lambda v: np.sort(v)[math.floor(place)], ties)(values, window)
        high, high_slopes = picking(lambda v: np.sort(v)[math.ceil(place)], ties)(values, window)
        share = place % 1
        value = low * (1 - share) + high * share if share else low
        return value, low_slopes * (1 - share) + high_slopes * share

    return rule


def commonest(values: np.ndarray, _: Window) -> tuple[Any, np.ndarray]:
    labels, counts = np.unique(values, return_counts=True)
    return labels[counts.argmax()], np.zeros(len(values))


def for_window(p: ArrayLike, layout: Layout, window: Window) -> float:
    return np.broadcast_to(np.asarray(p, float), layout.x.shape)[window.elements[0]]


def norm_of(values: np.ndarray, window: Window, p: float) -> tuple[Any, np.ndarray]:
    sizes = np.abs(values)
    if p == np.inf or not sizes.any():
        norm, slopes = picking(np.max, "split")(sizes, window)
        return norm, slopes * np.sign(values)
    if sizes.max() == np.inf:
        # The limit, as the infinite elements grow together.
        count = np.isinf(sizes).sum()
        slopes = np.where(
            np.isinf(sizes), count ** (1 / p - 1), 0 if p > 1 else np.inf if p < 1 else 1
        )
        return np.inf, np.where(values == 0, 0, np.copysign(slopes, values))
    # Dividing by the largest first keeps the powers in range.
    norm = sizes.max() * np.sum((sizes / sizes.max()) ** p) ** (1 / p)
    return norm, np.array([np.sign(v) * (abs(v) / norm) ** (p - 1) if v else 0 for v in values])


def log_mean_exp(values: np.ndarray, r: float) -> float:
    """`log(mean(exp(r * values))) / r`. Each term is less 1, so that a small `r` loses nothing."""
    return values.max() + np.log1p(np.expm1(r * (values - values.max())).mean()) / r


def smooth_maximum(layout: Layout, sharpness: ArrayLike) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        r = for_window(sharpness, layout, window)
        if r == np.inf:
            return picking(np.max, "split")(values, window)
        if np.isinf(values.max()):
            return values.max(), softmax(values)
        return log_mean_exp(values, r), softmax(r * (values - values.max()))

    return rule


def softmax(scores: np.ndarray) -> np.ndarray:
    if np.isinf(scores.max()):
        # The infinities share the weight, but a window of -inf has none.
        winners = scores == np.inf
        return winners / max(winners.sum(), 1)
    weights = np.exp(scores - scores.max())
    return np.where(scores == -np.inf, 0, weights / weights.sum())


def generalised_mean(layout: Layout, p: ArrayLike, eps: float) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        power = for_window(p, layout, window)
        floored = np.maximum(values, eps)
        if power < 1 and np.all((floored > 0) & (floored < np.inf)):
            # By logarithms, since under a small power the norm overflows where the mean does not.
            y = np.exp(log_mean_exp(np.log(floored), power))
            return y, (floored / y) ** (power - 1) / len(values) * (values >= eps)
        norm, slopes = norm_of(floored, window, power)
        scale = len(values) ** (-1 / power)
        return norm * scale, slopes * scale * (values >= eps)

    return rule


def _shares(layout: Layout, window: Window, weights: Any, scores: Any) -> np.ndarray:
    """Each element's part of the window's whole weight; 0 if there is none."""
    given = scores if scores is not None else 1 if weights is None else weights
    every = np.broadcast_to(np.asarray(given, float), layout.x.shape)
    own = np.array([every[place] for place in window.elements])
    return own / (own.sum() or 1) if scores is None else softmax(own)


def weighted_mean(layout: Layout, weights: Any, scores: Any) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        shares = _shares(layout, window, weights, scores)
        return shares @ values if shares.any() else 0, shares

    return rule


def deviation(layout: Layout, weights: Any, scores: Any, eps: float, correction: float) -> Rule:
    def rule(values: np.ndarray, window: Window) -> tuple[Any, np.ndarray]:
        shares, count = _shares(layout, window, weights, scores), len(values)
        if not shares.any():
            return 0, shares
        # Measured from an element that counts, equal elements are exactly 0 from their mean.
        values = values - values[shares.argmax()]
        distances = values - shares @ values
        shares = shares * (count / (count - correction) if count > correction else 0)
        std = np.sqrt(shares @ distances**2 + eps)
        return std, shares * distances / (std or 1)

    return rule


def with_indices(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    y, indices = np.zeros(layout.shape), np.full(layout.shape, -1, np.int32)
    lengths = [layout.x.shape[axis] for axis in layout.axes]
    for window, (value, slopes) in visit(layout, picking(np.max, "first")):
        winner = window.elements[slopes.argmax()]
        y[window.output] = value
        indices[window.output] = np.ravel_multi_index([winner[a] for a in layout.axes], lengths)
    return y, indices
