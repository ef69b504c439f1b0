"""Every pool as a Flax NNX layer, and gradient tools for whole NNX models.

A layer is built with its function's own arguments and called as `layer(x)`, with a keyword-only
`mask` where the function has one. With `learn_p=True`, the Lp and GeM layers store the exponent
itself, in float32, as a parameter named `p`.
"""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxpool._inspect import nnx_models
from jaxpool._inspect.hooks import Hook
from jaxpool._inspect.models import LayerGradients, Path, Select
from jaxpool._layers import nnx_base, options
from jaxpool._windows import arguments
from jaxpool._windows.arguments import Ints, OutputShape, Ties

__all__ = [
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AdaptiveMaxPoolWithIndices",
    "AvgPool",
    "BlurPool",
    "FractionalMaxPool",
    "GeMPool",
    "GlobalAvgPool",
    "GlobalGeMPool",
    "GlobalMaxPool",
    "LogSumExpPool",
    "LpPool",
    "MaxPool",
    "MaxPoolWithIndices",
    "MaxUnpool",
    "MedianPool",
    "MinPool",
    "Pool",
    "layer_gradients",
    "with_backward_hook",
]


class _Layer(options.Options, nnx_base.Layer):
    """A layer that is built with its function's arguments."""


class _Unmasked(_Layer):
    def __call__(self, x: ArrayLike) -> Any:
        return options.apply(self, x)


class _Masked(_Layer):
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        return options.apply(self, x, mask=mask)


class _Powered(_Layer):
    p: Any
    learn_p: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if arguments.flag("learn_p", self.learn_p):
            self.p = nnx.data(nnx.Param(options.initial_p(self.p)))

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
        p = self.p[...] if isinstance(self.p, nnx.Variable) else self.p
        return options.apply(self, x, mask=mask, p=p)


class MaxPool(options.MaxPool, _Masked):
    """`jaxpool.max_pool` as a layer."""


class MinPool(options.MinPool, _Masked):
    """`jaxpool.min_pool` as a layer."""


class AvgPool(options.AvgPool, _Masked):
    """`jaxpool.avg_pool` as a layer."""


class LpPool(options.LpPool, _Powered):
    """`jaxpool.lp_pool` as a layer, with an optional `learn_p`."""


class GeMPool(options.GeMPool, _Powered):
    """`jaxpool.gem_pool` as a layer, with an optional `learn_p`."""


class LogSumExpPool(options.LogSumExpPool, _Masked):
    """`jaxpool.logsumexp_pool` as a layer."""


class MedianPool(options.MedianPool, _Masked):
    """`jaxpool.median_pool` as a layer."""


class Pool(options.Pool, _Masked):
    """`jaxpool.pool` as a layer."""


class MaxPoolWithIndices(options.MaxPoolWithIndices, _Masked):
    """`jaxpool.max_pool_with_indices` as a layer."""


class BlurPool(options.BlurPool, _Unmasked):
    """`jaxpool.blur_pool` as a layer."""


class AdaptiveAvgPool(options.AdaptiveAvgPool, _Unmasked):
    """`jaxpool.adaptive_avg_pool` as a layer."""


class AdaptiveMaxPool(options.AdaptiveMaxPool, _Unmasked):
    """`jaxpool.adaptive_max_pool` as a layer."""


class AdaptiveMaxPoolWithIndices(options.AdaptiveMaxPoolWithIndices, _Unmasked):
    """`jaxpool.adaptive_max_pool_with_indices` as a layer."""


class GlobalAvgPool(options.GlobalAvgPool, _Masked):
    """`jaxpool.global_avg_pool` as a layer."""


class GlobalMaxPool(options.GlobalMaxPool, _Masked):
    """`jaxpool.global_max_pool` as a layer."""


class GlobalGeMPool(options.GlobalGeMPool, _Powered):
    """`jaxpool.global_gem_pool` as a layer, with an optional `learn_p`."""


class FractionalMaxPool(options.FractionalMaxPool, _Layer):
    """`jaxpool.fractional_max_pool` as a layer.

    Each call draws a key from the `pooling` stream of `rngs`, or its default one, unless it is
    given a `key`.
    """

    def __init__(
        self,
        window_shape: Ints,
        output_shape: OutputShape,
        *,
        axes: Ints | None = None,
        ties: Ties = "split",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(window_shape, output_shape, axes=axes, ties=ties)
        self.rngs = nnx_base.pooling_stream(rngs)

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        return options.apply(self, nnx_base.key_for_call(key, self.rngs), x)


class MaxUnpool(options.MaxUnpool, _Layer):
    """`jaxpool.max_unpool` as a layer, called as `layer(y, indices, output_shape)`."""

    def __call__(self, y: ArrayLike, indices: ArrayLike, output_shape: OutputShape) -> Array:
        return options.apply(self, y, indices, output_shape)


def _is_ours(path: Path, layer: Any) -> bool:
    return isinstance(layer, nnx_base.Layer)


def layer_gradients(
    loss_fn: Callable[..., Any], model: nnx.Module, *args: Any, select: Select | None = None
) -> dict[Path, list[LayerGradients]]:
    """The gradients of `loss_fn(model, *args)` in the input and output of each selected layer.

    The model is left as it was, its statistics and random keys too. A selected layer that runs
    inside a transform, such as `nnx.scan`, is a `ValueError`.

    Args:
        select: `select(path, layer)` chooses among the modules. The default is jaxpool's layers.

    Returns:
        By path, a list with one `(grad_input, grad_output)` named pair for each call of the layer.
    """
    return nnx_models.gradients(loss_fn, model, args, _is_ours if select is None else select)


def with_backward_hook(
    model: nnx_models.Model, hook: Hook, *, select: Select | None = None
) -> nnx_models.Model:
    """A model that shares its variables with `model`, and has `hook` on each selected layer.

    `hook` is as in `jaxpool.backward_hook`, and `select` as in `layer_gradients`.
    """
    return nnx_models.hooked_model(model, hook, _is_ours if select is None else select)
