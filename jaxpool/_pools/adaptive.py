"""Pools that are told the size of their output."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape, Ties
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._pools.reductions import pool_mean
from jaxpool._rules.area import area_mean
from jaxpool._windows.window import Window

_area_mean = jax.jit(area_mean, static_argnames="window")


@site()
def adaptive_avg_pool(
    x: ArrayLike, output_shape: OutputShape, *, axes: Ints | None = None
) -> Array:
    """Average `x` down, or up, to `output_shape`.

    Along an axis of length `n`, output `i` of `o` is the mean of the elements from
    `floor(i * n / o)` up to `ceil((i + 1) * n / o)`, as in torch.

    Args:
        output_shape: A length per pooled axis, or one int with `axes`. `None` keeps a length.
            Unless `o` divides `n` or `n - 1`, neither may exceed 2**27. If a pooled length
            is symbolic, one entry must be 1, and the others 1 or `None`.
        axes: As in [`jaxpool.max_pool`][].

    Returns:
        The shape of `x`, with `output_shape` along the pooled axes. Dtypes are as in
        [`jaxpool.avg_pool`][].

    Examples:
        >>> adaptive_avg_pool(jnp.arange(1.0, 6.0), 3, axes=0)
        Array([1.5, 3. , 4.5], dtype=float32)
    """
    x = checks.numeric_array("x", x)
    return pool_mean(Window.adaptive(x.shape, output_shape, axes, may_be_symbolic=True), x, None)


@site()
def area_pool(x: ArrayLike, output_shape: OutputShape, *, axes: Ints | None = None) -> Array:
    """Resize `x` to `output_shape`, up or down, and keep its mean.

    Each pooled axis is cut into equal cells, and each element is weighted by its overlap with a
    cell. The arguments are those of [`jaxpool.adaptive_avg_pool`][], which instead counts an
    element whole in every cell that it touches.

    Returns:
        The shape and dtype that [`jaxpool.adaptive_avg_pool`][] gives.

    Examples:
        >>> area_pool(jnp.array([0.0, 9.0, 0.0]), 2, axes=0)
        Array([3., 3.], dtype=float32)
    """
    x = checks.numeric_array("x", x)
    return _area_mean(Window.adaptive(x.shape, output_shape, axes, may_be_symbolic=True), x)


@site(picks="max", relu_may_move=True)
def adaptive_max_pool(
    x: ArrayLike, output_shape: OutputShape, *, axes: Ints | None = None, ties: Ties = "split"
) -> Array:
    """Take maxima over a given number of windows.

    `ties` is as in [`jaxpool.max_pool`][], and the other arguments are those of
    [`jaxpool.adaptive_avg_pool`][].

    Returns:
        The dtype and shape of `x`, with `output_shape` along the pooled axes.

    Examples:
        >>> adaptive_max_pool(jnp.arange(1, 6), 3, axes=0)
        Array([2, 4, 5], dtype=int32)
    """
    x = checks.real_array("x", x)
    window = Window.adaptive(x.shape, output_shape, axes, may_be_symbolic=True)
    return pool_extrema(window, x, None, ties).values


@site(picks="max")
def adaptive_max_pool_with_indices(
    x: ArrayLike, output_shape: OutputShape, *, axes: Ints | None = None, ties: Ties = "first"
) -> tuple[Array, Array]:
    """Also say where each maximum came from.

    The arguments are those of [`jaxpool.adaptive_max_pool`][].

    Returns:
        `(y, indices)`, both with `output_shape` along the pooled axes. The indices are as in
        [`jaxpool.max_pool_with_indices`][].

    Examples:
        >>> adaptive_max_pool_with_indices(jnp.array([1, 9, 4]), 2, axes=0)
        (Array([9, 9], dtype=int32), Array([1, 1], dtype=int32))
    """
    x = checks.real_array("x", x)
    window = Window.adaptive(x.shape, output_shape, axes)
    return pool_extrema(window, x, None, ties, with_indices=True).pair()
