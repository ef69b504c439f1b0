"""Each layer's constructor arguments, which are its function's own, as dataclasses."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, dataclass_transform

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpool._pools import (
    adaptive,
    average,
    blur,
    custom,
    extrema,
    fractional,
    global_,
    median,
    smooth,
    unpool,
)
from jaxpool._windows import arguments
from jaxpool._windows.arguments import Ints, OutputShape, Padding, Ties


@dataclass_transform(eq_default=False)
class Options:
    """A subclass's fields are passed, by name, to its `function`."""

    _function: ClassVar[Callable[..., Any]]
    _names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ == __name__:
            dataclasses.dataclass(cls, eq=False, repr=False)
        if function is not None:
            cls._function = staticmethod(function)
            cls._names = tuple(name for name in vars(cls)["__dataclass_fields__"] if name[0] != "_")

    def __post_init__(self) -> None:
        for name in self._names:
            # Flax hashes a layer's attributes.
            if not isinstance(value := getattr(self, name), Array):
                object.__setattr__(self, name, arguments.plain(value))
        getattr(super(), "__post_init__", lambda: None)()


def apply(layer: Options, *args: Any, **given: Any) -> Any:
    options = {name: getattr(layer, name) for name in layer._names if name != "learn_p"}
    return layer._function(*args, **options | given)


def initial_p(p: ArrayLike) -> Array:
    """The starting value of a learnable exponent."""
    if not arguments.holds_tracer(p):
        value = np.asarray(p)
        if value.dtype.kind not in "fiu" or not np.all(np.isfinite(value) & (value > 0)):
            raise ValueError(f"p must be finite and positive to be learned, got {p!r}.")
    return jnp.asarray(p, jnp.float32)


class Sliding(Options):
    window_shape: Ints
    strides: Ints | None = None
    padding: Padding = "VALID"
    _: KW_ONLY
    dilation: Ints = 1
    ceil_mode: bool = False
    axes: Ints | None = None


class MaxPool(Sliding, function=extrema.max_pool):
    _: KW_ONLY
    ties: Ties = "split"


class MinPool(MaxPool, function=extrema.min_pool):
    pass


class MedianPool(MaxPool, function=median.median_pool):
    pass


class MaxPoolWithIndices(Sliding, function=extrema.max_pool_with_indices):
    _: KW_ONLY
    ties: Ties = "first"


class AvgPool(Sliding, function=average.avg_pool):
    _: KW_ONLY
    count_include_pad: bool = True
    divisor_override: int | None = None


class LpPool(Sliding, function=smooth.lp_pool):
    _: KW_ONLY
    p: Any = 2.0
    learn_p: bool = False


class GeMPool(Sliding, function=smooth.gem_pool):
    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


class LogSumExpPool(Sliding, function=smooth.logsumexp_pool):
    _: KW_ONLY
    sharpness: Any = 1.0


class Reducing(Options):
    reducer: custom.Reducer


class Pool(Sliding, Reducing, function=custom.pool):
    pass


class BlurPool(Options, function=blur.blur_pool):
    window_shape: Ints
    strides: Ints = 2
    _: KW_ONLY
    pad_mode: str = "reflect"
    axes: Ints | None = None


class AdaptiveAvgPool(Options, function=adaptive.adaptive_avg_pool):
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None


class AdaptiveMaxPool(AdaptiveAvgPool, function=adaptive.adaptive_max_pool):
    _: KW_ONLY
    ties: Ties = "split"


class AdaptiveMaxPoolWithIndices(AdaptiveAvgPool, function=adaptive.adaptive_max_pool_with_indices):
    _: KW_ONLY
    ties: Ties = "first"


class GlobalAvgPool(Options, function=global_.global_avg_pool):
    axes: Ints
    _: KW_ONLY
    keepdims: bool = False


class GlobalMaxPool(GlobalAvgPool, function=global_.global_max_pool):
    _: KW_ONLY
    ties: Ties = "split"


class GlobalGeMPool(GlobalAvgPool, function=global_.global_gem_pool):
    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


class FractionalMaxPool(Options, function=fractional.fractional_max_pool):
    window_shape: Ints
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None
    ties: Ties = "split"


class MaxUnpool(Options, function=unpool.max_unpool):
    _: KW_ONLY
    axes: Ints | None = None
