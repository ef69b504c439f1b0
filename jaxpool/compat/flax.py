"""`flax.linen`'s pooling functions, with its defaults: a stride of 1, and the first winner.

Values and gradients are Flax's on finite input. The porting guide lists the differences.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.checks import Ties
from jaxpool._pools import average, extrema
from jaxpool._windows.geometry import Slide
from jaxpool._windows.slicing import cut
from jaxpool._windows.window import Window

__all__ = ["avg_pool", "max_pool", "min_pool", "pool"]


def _whole(value: Any) -> Any:
    """Flax takes 2.0 for 2."""
    if isinstance(value, tuple):
        return tuple(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _window(window_shape: Any, strides: Any, padding: Any) -> dict[str, Any]:
    """The core's arguments for Flax's."""
    window_shape, strides, padding = _whole(checks.as_hashable((window_shape, strides, padding)))
    if not checks.is_traced(window_shape) and window_shape == ():
        return {"window_shape": 1, "axes": -1}
    is_default = not checks.is_traced(strides) and not strides
    return {
        "window_shape": window_shape,
        "strides": 1 if is_default else strides,
        "padding": padding,
    }


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    *,
    ties: Ties = "first",
) -> Array:
    """As `flax.linen.max_pool`.

    Args:
        inputs: Of shape `(*batch, *pooled, channels)`.
        window_shape: A length per pooled axis.
        strides: A step per pooled axis. `None` means 1.
        padding: `"VALID"`, `"SAME"`, or a `(low, high)` pair per pooled axis.
        ties: As in [`jaxpool.max_pool`][].

    Returns:
        The shape of `inputs`, with one entry per window along each pooled axis.

    Examples:
        >>> from jaxpool.compat.flax import max_pool
        >>> max_pool(jnp.array([[1.0], [3.0], [2.0]]), (2,)).ravel()
        Array([3., 3.], dtype=float32)
    """
    y = extrema.max_pool(inputs, **_window(window_shape, strides, padding), ties=ties)
    return dtypes.weak_like(y, inputs)


def min_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    *,
    ties: Ties = "first",
) -> Array:
    """As `flax.linen.pooling.min_pool`.

    The arguments are those of [`jaxpool.compat.flax.max_pool`][].

    Returns:
        The shape of `inputs`, with one entry per window along each pooled axis.

    Examples:
        >>> from jaxpool.compat.flax import min_pool
        >>> min_pool(jnp.array([[1.0], [3.0], [2.0]]), (2,)).ravel()
        Array([1., 2.], dtype=float32)
    """
    y = extrema.min_pool(inputs, **_window(window_shape, strides, padding), ties=ties)
    return dtypes.weak_like(y, inputs)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """As `flax.linen.avg_pool`.

    The other arguments are those of [`jaxpool.compat.flax.max_pool`][].

    Args:
        count_include_pad: Whether padding counts towards the divisor.

    Returns:
        The shape of `inputs`, with one entry per window along each pooled axis.

    Examples:
        >>> from jaxpool.compat.flax import avg_pool
        >>> avg_pool(jnp.array([[1.0], [3.0], [2.0]]), (2,)).ravel()
        Array([2. , 2.5], dtype=float32)
    """
    counts: Any = count_include_pad
    counts = counts if checks.is_traced(counts) else bool(counts)
    y = average.avg_pool(
        inputs, **_window(window_shape, strides, padding), count_include_pad=counts
    )
    # Otherwise Flax divides by an array, whose type is not weak.
    return dtypes.weak_like(y, inputs) if counts else y


def pool(
    inputs: ArrayLike,
    init: ArrayLike,
    reduce_fn: Callable[[Array, Array], Array],
    window_shape: Sequence[int],
    strides: Sequence[int] | None,
    padding: str | Sequence[tuple[int, int]],
) -> Array:
    """As `flax.linen.pool`: merge each window with `reduce_fn`, whose identity is `init`.

    `lax.max`, `lax.min` and `lax.add` over floats use jaxpool's rules. Anything else is a plain
    `lax.reduce_window`, which has no reverse-mode gradient; `jaxpool.pool` has one. The other
    arguments are those of [`jaxpool.compat.flax.max_pool`][].

    Returns:
        The shape of `inputs`, with one entry per window along each pooled axis.

    Examples:
        >>> from jaxpool.compat.flax import pool
        >>> pool(jnp.array([[2.0], [3.0]]), 1.0, jax.lax.mul, (2,), None, "VALID")
        Array([[6.]], dtype=float32)
    """
    if not callable(reduce_fn):
        raise TypeError(f"reduce_fn must be a function of two elements, got {reduce_fn!r}.")
    x, options = checks.numeric_array("inputs", inputs), _window(window_shape, strides, padding)
    start = checks.numeric_array("init", init)
    if start.ndim:
        raise ValueError(f"init must be one number, got an array of shape {start.shape}.")
    window = Window.parse(x.shape, **options, padding_is_real=True, may_be_symbolic=True)
    slides = [slide for slide in window.slides if isinstance(slide, Slide)]

    is_known = dtypes.is_float(x.dtype) and not checks.is_traced(init)
    if is_known and not any(slide.has_empty_window() for slide in slides):
        monoid = (reduce_fn, checks.as_hashable(init))
        if monoid == (lax.max, -np.inf):
            return max_pool(x, window_shape, strides, padding)
        if monoid == (lax.min, np.inf):
            return min_pool(x, window_shape, strides, padding)
        if monoid == (lax.add, 0):
            return dtypes.weak_like(average.avg_pool(x, **options, divisor_override=1), x)

    config = [(1, 1, (0, 0))] * x.ndim
    for slide in slides:
        config[slide.axis] = (slide.size, slide.stride, slide.pads)
    sizes, steps, pads = zip(*config, strict=True)
    # JAX knows a maximum, minimum or sum, and so its gradient, only by a concrete `init`.
    cast = jnp.asarray if checks.is_traced(init) else np.asarray
    y = lax.reduce_window(x, cast(init, x.dtype), reduce_fn, sizes, steps, pads)
    return cut(y, {slide.axis: range(slide.count) for slide in slides if not slide.is_symbolic})
