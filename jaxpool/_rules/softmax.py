"""The softmax of scores within each group: the weights of attention.

The backward pass keeps the weights, in at least 32 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import dtypes
from jaxpool._backends.interface import Backend
from jaxpool._primitive.operation import LinearOperation, Operation
from jaxpool._primitive.tangent_rule import with_tangent_rule
from jaxpool._rules.formulas import finite
from jaxpool._rules.groups import group_sum, peak_of, to_members
from jaxpool._rules.mean import masked
from jaxpool._windows.window import Window


def group_softmax(window: Window, scores: Array, mask: Array | None) -> Array:
    """0 for an element that does not count."""
    relative = relative_weights(window, dtypes.widened_as_stored(scores), mask)
    total = to_members(window, group_sum(window, relative))
    # A NaN spoils the weights of its group, but not those that are 0.
    weights = relative / jnp.where(relative == 0, 1.0, total)
    weights = with_tangent_rule(weights, _softmax_tangent, scores, window)
    return weights.astype(dtypes.mean_dtype(scores.dtype))


def relative_weights(window: Window, scores: Array, mask: Array | None) -> Array:
    """The softmax before its division: a group's largest is 1, unless nothing in it counts.

    Scores of infinity tie with each other.
    """
    return _relative_weights(window, scores, mask, peak_of(window, scores, mask))[0]


@Operation.forward
def _relative_weights(
    backend: Backend, window: Window, scores: Array, mask: Array | None, peak: Array
) -> list[Array]:
    def logarithms(scores: Array, peak: Array) -> Array:
        counts, members = scores != -np.inf, window.members(mask)
        counts = counts if members is None else counts & members
        return jnp.where(counts, finite(scores) - to_members(window, peak), -np.inf)

    if not backend.flattens:
        return [jnp.exp(logarithms(scores, peak))]
    # For speed: in a loop over few heads, the exponential would not be vectorised.
    flat = backend.store(lambda *arrays: logarithms(*arrays).ravel(), scores, peak)
    return [jnp.exp(flat).reshape(jax.eval_shape(logarithms, scores, peak).shape)]


@_relative_weights.define_tangents
def _relative_weights_tangent(
    window: Window, tangents: Any, operands: Any, results: list[Array]
) -> list[Array]:
    (weights,), move = results, tangents[0]
    return [weights * masked(move, weights != 0)]


def _softmax_tangent(moves: Any, operands: Any, weights: Array) -> Array:
    return _times_softmax_slopes(operands[1], dtypes.widened(moves[0]), weights)[0]


@LinearOperation.backward
def _times_softmax_slopes(
    backend: Backend, window: Window, move: Array, weights: Array
) -> list[Array]:
    """The slopes are a symmetric matrix, so this is its own transpose."""
    counts = weights != 0
    # Under a weight near 1, the rounding of the first mean can be all of a move's distance from it.
    for _ in range(2):
        move -= to_members(window, group_sum(window, masked(weights * move, counts)))
    return [masked(weights * move, counts)]
