"""Global pools: one window over whole axes."""

from jax import Array
from jax.typing import ArrayLike

from jaxpool._pools.average import pool_mean
from jaxpool._pools.extrema import pool_extrema
from jaxpool._pools.marks import site
from jaxpool._pools.smooth import pool_gem
from jaxpool._windows import arguments
from jaxpool._windows.arguments import Ints, Ties
from jaxpool._windows.window import Window


def _shaped(y: Array, window: Window, keepdims: bool) -> Array:
    return y if arguments.flag("keepdims", keepdims) else y.squeeze(window.axes)


@site
def global_avg_pool(
    x: ArrayLike, axes: Ints, *, mask: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """Take the mean over `axes` of the elements that `mask` keeps; 0 if it keeps none.

    Examples:
        >>> x = jnp.array([[1.0, 3.0, jnp.nan], [2.0, 4.0, 6.0]])
        >>> global_avg_pool(x, 1, mask=~jnp.isnan(x))
        Array([2., 4.], dtype=float32)
    """
    x = arguments.numeric_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_mean(window, x, arguments.checked_mask(mask, x.shape)), window, keepdims)


@site
def global_max_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    ties: Ties = "split",
) -> Array:
    """Take the maximum over `axes`. `mask` and `ties` are as in `max_pool`."""
    x = arguments.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_extrema(window, x, mask, ties).values, window, keepdims)


@site
def global_gem_pool(
    x: ArrayLike,
    axes: Ints,
    *,
    mask: ArrayLike | None = None,
    keepdims: bool = False,
    p: ArrayLike = 3.0,
    eps: float = 1e-6,
) -> Array:
    """Take the generalised mean over `axes`. `mask`, `p` and `eps` are as in `gem_pool`."""
    x = arguments.real_array("x", x)
    window = Window.global_(x.shape, axes)
    return _shaped(pool_gem(window, x, mask, p, eps), window, keepdims)
