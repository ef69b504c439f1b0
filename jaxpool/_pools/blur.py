"""Anti-aliased downsampling."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpool._pools.marks import site
from jaxpool._windows import arguments, dtypes
from jaxpool._windows.arguments import Ints
from jaxpool._windows.geometry import Slide
from jaxpool._windows.plan import MOST_TAPS
from jaxpool._windows.slicing import cut
from jaxpool._windows.window import Window

# torch's names for the modes, then NumPy's.
_PAD_MODES = {
    "reflect": "reflect",
    "constant": "constant",
    "replicate": "edge",
    "circular": "wrap",
    "edge": "edge",
    "wrap": "wrap",
}


def _blur_axis(slide: Slide, x: Array) -> Array:
    """`x` is already padded."""
    size = min(slide.size, MOST_TAPS)

    def average_neighbours(x: Array, _: None) -> tuple[Array, None]:
        return x * 0.5 + jnp.roll(x, -1, slide.axis) * 0.5, None

    if slide.size > size:
        # Each round adds a tap to the binomial filter. No window reaches what wraps around.
        x, _ = lax.scan(average_neighbours, x, length=slide.size - size)
    weights = [math.comb(size - 1, tap) / 2 ** (size - 1) for tap in range(size)]
    reach = slide.count * slide.stride
    taps = (cut(x, {slide.axis: range(tap, tap + reach, slide.stride)}) for tap in range(size))
    return functools.reduce(lax.add, (tap * w for tap, w in zip(taps, weights, strict=True)))


@functools.partial(jax.jit, static_argnames=("window", "mode"))
def _blur(window: Window, x: Array, mode: str) -> Array:
    y = dtypes.widened(x)
    for slide in window.slides:
        assert isinstance(slide, Slide)
        widths = [
            (slide.low, slide.high) if axis == slide.axis else (0, 0) for axis in range(x.ndim)
        ]
        y = _blur_axis(slide, jnp.pad(y, widths, mode))
    return y.astype(dtypes.mean_dtype(x.dtype))


@site
def blur_pool(
    x: ArrayLike,
    window_shape: Ints,
    strides: Ints = 2,
    *,
    pad_mode: str = "reflect",
    axes: Ints | None = None,
) -> Array:
    """Blur with a binomial filter, then subsample, as timm's `BlurPool2d` does.

    Each side is padded by `(window + stride - 2) // 2`. From Zhang, "Making Convolutional Networks
    Shift-Invariant Again".

    Args:
        pad_mode: `"reflect"`, `"constant"` (zeros), `"replicate"` or `"edge"`, `"circular"` or
            `"wrap"`.

    Examples:
        >>> blur_pool(jnp.array([0.0, 0.0, 8.0, 0.0, 0.0]), 3, 1, axes=0)
        Array([0., 2., 4., 2., 0.], dtype=float32)
    """
    x = arguments.numeric_array("x", x)
    mode = _PAD_MODES[arguments.choice("pad_mode", pad_mode, tuple(_PAD_MODES))]
    axes = arguments.pooled_axes(x.shape, axes, "window_shape", window_shape)
    sizes = arguments.sizes("window_shape", window_shape, len(axes))
    steps = sizes if strides is None else arguments.sizes("strides", strides, len(axes))
    pads = [(size + step - 2) // 2 for size, step in zip(sizes, steps, strict=True)]
    # Here the padding holds values, so a window of nothing else is fine.
    window = Window.parse(x.shape, sizes, steps, pads, axes=axes, may_be_empty=True)
    return dtypes.by_parts(lambda x: _blur(window, x, mode), x)
