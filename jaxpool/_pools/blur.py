"""Anti-aliased downsampling."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, Padding
from jaxpool._pools.marks import site
from jaxpool._rules.blur import window_blur
from jaxpool._windows import borders
from jaxpool._windows.window import Window

_blur = jax.jit(window_blur, static_argnames=("window", "mode"))


@site()
def blur_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints = 2,
    *,
    pad_mode: str = "reflect",
    axes: Ints | None = None,
    padding: Padding | None = None,
) -> Array:
    """Blur with a binomial filter, then subsample, as timm's `BlurPool2d` does.

    From Zhang, "Making Convolutional Networks Shift-Invariant Again". The other arguments are those
    of [`jaxpool.max_pool`][].

    Args:
        pad_mode: As in [`jaxpool.max_pool`][], or `"constant"` for zeros.
        padding: As in [`jaxpool.max_pool`][]. `None` is timm's: `(window + stride - 2) // 2` on
            each side.

    Returns:
        The shape that [`jaxpool.max_pool`][] gives. Dtypes are as in [`jaxpool.avg_pool`][].

    Examples:
        >>> blur_pool(jnp.array([0.0, 0.0, 8.0, 0.0, 0.0]), 3, 1, axes=0)
        Array([0., 2., 4., 2., 0.], dtype=float32)
    """
    x = checks.numeric_array("x", x)
    mode = borders.checked_mode(pad_mode, also=("constant",))
    axes = checks.pooled_axes(x.shape, axes, "window_shape", window_shape)
    sizes = checks.sizes("window_shape", window_shape, len(axes))
    steps = sizes if strides is None else checks.sizes("strides", strides, len(axes))
    if padding is None:
        padding = [(size + step - 2) // 2 for size, step in zip(sizes, steps, strict=True)]
    window = Window.parse(x.shape, sizes, steps, padding, axes=axes, padding_is_real=True)
    return _blur(window, x, mode)
