"""Sliding maxima and minima."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding, Ties
from jaxpool._pools.marks import site
from jaxpool._pools.sliding import parse_sliding
from jaxpool._rules.max import window_extremum
from jaxpool._rules.winners import Extremum
from jaxpool._windows.borders import PadMode
from jaxpool._windows.window import Window

_extremum = jax.jit(window_extremum, static_argnames=("ties", "largest", "with_indices"))


def pool_extrema(
    window: Window,
    x: Array,
    mask: ArrayLike | None,
    ties: Ties,
    *,
    largest: bool = True,
    with_indices: bool = False,
) -> Extremum:
    """Check the arguments that every max pool shares, and apply the rule."""
    mask, rule = checks.checked_mask(mask, x.shape), checks.tie_rule(ties)
    if with_indices:
        checks.check_indexable("x", window.lengths)
    return _extremum(window, x, mask, rule, largest=largest, with_indices=with_indices)


@site(picks="max", relu_may_move=True)
def max_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    axes: Ints | None = None,
    pad_mode: PadMode | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the maximum of each window.

    The backward pass keeps one bit per tap, not the input. A NaN wins its window.

    Args:
        x: Any real dtype, or bool. The result has the same dtype.
        window_shape: A length per pooled axis. One int serves for all, and needs `axes`.
        strides: The step between windows. `None` means the window, so that none overlap.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"` or `"CAUSAL"`; an int; or, per axis, an int
            or a `(low, high)` pair. Without a `pad_mode`, padding never wins and takes no gradient.
        dilation: The step between the taps of a window.
        ceil_mode: Keep a last window that hangs over the end.
        mask: Boolean, of the rank of `x`, and broadcastable to it. Where it is False the element
            is absent, and may hold NaN. A window left empty gives 0.
        axes: The pooled axes. The default is the `len(window_shape)` axes before the last;
            `(-2, -1)` pools channels-first images.
        pad_mode: `None`, or what fills the padding, as in `jnp.pad`: `"reflect"`, `"symmetric"`,
            `"edge"` (or `"replicate"`) or `"wrap"` (or `"circular"`). The copies are real taps:
            they count, tie, carry their source's mask, and pass their gradient to it.
        ties: `"split"` shares a window's gradient evenly among its maxima. `"first"` gives it to
            the first in row-major order, as torch does.

    Returns:
        The dtype and shape of `x`, with one entry per window along each pooled axis. A length `n`
        becomes `(n + low + high - span) // stride + 1`, for `span = dilation * (window - 1) + 1`.
        `ceil_mode` rounds that up, unless the last window would start past the input.

    Examples:
        >>> x = jnp.array([1.0, 7.0, 7.0, 3.0])
        >>> max_pool(x, 2, axes=0)
        Array([7., 7.], dtype=float32)
        >>> jax.grad(lambda x: max_pool(x, 4, axes=0).sum())(x)
        Array([0. , 0.5, 0.5, 0. ], dtype=float32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x,
        window_shape,
        strides,
        padding,
        dilation,
        ceil_mode,
        mask,
        axes,
        pad_mode,
        may_be_symbolic=True,
    )
    return pool_extrema(window, x, mask, ties).values


@site(picks="min")
def min_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    axes: Ints | None = None,
    pad_mode: PadMode | None = None,
    ties: Ties = "split",
) -> Array:
    """Take the minimum of each window. The arguments are those of [`jaxpool.max_pool`][].

    Returns:
        The shape and dtype that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> min_pool(jnp.array([4, 1, 2, 9]), 2, axes=0)
        Array([1, 2], dtype=int32)
    """
    x = checks.real_array("x", x)
    window, x, mask, _ = parse_sliding(
        x,
        window_shape,
        strides,
        padding,
        dilation,
        ceil_mode,
        mask,
        axes,
        pad_mode,
        may_be_symbolic=True,
    )
    return pool_extrema(window, x, mask, ties, largest=False).values


@site(picks="max")
def max_pool_with_indices(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    axes: Ints | None = None,
    pad_mode: PadMode | None = None,
    ties: Ties = "first",
) -> tuple[Array, Array]:
    """Also say where each maximum came from. The arguments are those of [`jaxpool.max_pool`][].

    Indices are int32, row-major over the pooled axes as in torch, and -1 for an empty window.
    Under either tie rule they name the first winner, or the last of several NaNs. The pooled axes
    may hold 2**31 positions.

    Returns:
        `(y, indices)`, both of the shape that [`jaxpool.max_pool`][] gives.

    Examples:
        >>> max_pool_with_indices(jnp.array([1, 9, 4, 2]), 2, axes=0)
        (Array([9, 4], dtype=int32), Array([1, 2], dtype=int32))
    """
    x = checks.real_array("x", x)
    parsed = parse_sliding(
        x, window_shape, strides, padding, dilation, ceil_mode, mask, axes, pad_mode
    )
    y, indices = pool_extrema(parsed.window, parsed.x, parsed.mask, ties, with_indices=True).pair()
    return y, parsed.in_callers_input(indices)
