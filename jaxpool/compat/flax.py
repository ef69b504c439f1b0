"""`flax.linen`'s pooling functions, with its defaults: a stride of 1, and the first winner.

Values and gradients are Flax's on finite input. The porting guide lists the differences.
"""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxpool._pools import average, extrema
from jaxpool._windows.arguments import is_sequence

__all__ = ["avg_pool", "max_pool", "min_pool"]

_Padding = str | Sequence[tuple[int, int]]


def _strides(strides: Sequence[int] | None) -> Sequence[int] | int:
    return 1 if strides is None or (is_sequence(strides) and len(strides) == 0) else strides


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: _Padding = "VALID",
) -> Array:
    """As `flax.linen.max_pool`."""
    return extrema.max_pool(inputs, window_shape, _strides(strides), padding, ties="first")


def min_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: _Padding = "VALID",
) -> Array:
    """As `flax.linen.pooling.min_pool`."""
    return extrema.min_pool(inputs, window_shape, _strides(strides), padding, ties="first")


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: _Padding = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """As `flax.linen.avg_pool`."""
    return average.avg_pool(
        inputs, window_shape, _strides(strides), padding, count_include_pad=count_include_pad
    )
