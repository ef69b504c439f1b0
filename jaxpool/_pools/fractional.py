"""Max pooling by a ratio that need not be whole."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape, Ties
from jaxpool._arguments.mode import replaceable
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._rules.indexed import take_along
from jaxpool._rules.winners import Extremum
from jaxpool._windows.slicing import along
from jaxpool._windows.window import Window, output_lengths


def fractional_windows(
    shape: tuple[int, ...], window_shape: Ints, output_shape: OutputShape, axes: Ints | None
) -> tuple[Window, tuple[int, ...]]:
    """The windows at every position, and how many of them to keep along each axis."""
    window = Window.parse(shape, window_shape, 1, axes=axes)
    counts, most = tuple(output_lengths(shape, window.axes, output_shape)), window.counts
    if any(count > limit for count, limit in zip(counts, most, strict=True)):
        raise ValueError(
            f"output_shape {counts} is too large: windows of {window_shape!r} have only {most} "
            f"places in pooled axes of lengths {window.lengths}. Make either smaller."
        )
    return window, counts


@replaceable
def draw_samples(key: Array, shape: tuple[int, ...], window: Window) -> Array:
    """A number in [0, 1) for each pooled axis of each plane."""
    planes = [n for axis, n in enumerate(shape) if axis not in window.axes]
    try:
        return jax.random.uniform(key, (*planes, len(window.axes)), jnp.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one key, such as jax.random.key(0), got {key!r}.") from error


@functools.partial(jax.jit, static_argnames=("window", "counts", "ties", "with_indices"))
def pool_fractions(
    window: Window,
    counts: tuple[int, ...],
    x: Array,
    samples: Array,
    ties: Ties,
    with_indices: bool,
) -> Extremum:
    # Pooling at every position and then choosing keeps memory in proportion to the input.
    result = pool_extrema(window, x, None, ties, with_indices=with_indices)
    for i, (slide, count) in enumerate(zip(window.slides, counts, strict=True)):
        sample, last = jnp.expand_dims(samples[..., i], window.axes), slide.count - 1
        step = np.array(last, samples.dtype) / np.array(max(count - 1, 1), samples.dtype)
        place = along(slide.axis, x.ndim, jnp.arange(count, dtype=samples.dtype))
        starts = ((place + sample) * step).astype(np.int32) - (sample * step).astype(np.int32)
        starts = jnp.where(place == count - 1, last, starts)
        take = functools.partial(take_along, places=starts, axis=slide.axis)
        result = jax.tree.map(take, result)
    return result


@site(picks="max", relu_may_move=True)
def fractional_max_pool(
    key: Array,
    x: ArrayLike,
    window_shape: Ints,
    output_shape: OutputShape,
    *,
    axes: Ints | None = None,
    ties: Ties = "split",
) -> Array:
    """Take maxima over windows at pseudo-random places, which give the size `output_shape`.

    Along an axis of length `n`, window `i` of `o` starts at `int((i + u) * a) - int(u * a)`, with
    `a = (n - k) / (o - 1)`, and the last at `n - k`. As in torch, each example and channel has its
    own `u` per axis: `jax.random.uniform(key, (*other_lengths, len(axes)), "float32")`. From
    Graham, "Fractional Max-Pooling". The other arguments are those of [`jaxpool.max_pool`][].

    Args:
        key: One random key.
        output_shape: As in [`jaxpool.adaptive_avg_pool`][], and at most `n - k + 1`.

    Returns:
        The dtype and shape of `x`, with `output_shape` along the pooled axes.

    Examples:
        >>> fractional_max_pool(jax.random.key(0), jnp.ones((1, 10, 10, 3)), (2, 2), 7).shape
        (1, 7, 7, 3)
    """
    x = checks.real_array("x", x)
    window, counts = fractional_windows(x.shape, window_shape, output_shape, axes)
    samples = draw_samples(key, x.shape, window)
    return pool_fractions(window, counts, x, samples, checks.tie_rule(ties), False).values
