"""The pooling layers of `torch.nn`, as NNX modules over `jaxpool.compat.torch`.

Names, constructor arguments and their order are torch's, and input is channels-first.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape, as_hashable
from jaxpool._layers import nnx_base
from jaxpool.compat import _torch_arguments as translated

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]


class _Layer(nnx_base.Layer):
    # How many axes are pooled.
    _rank: ClassVar[int]


class _Sliding(_Layer):
    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        self.kernel_size = as_hashable(kernel_size)
        self.stride = as_hashable(kernel_size if stride is None else stride)
        self.padding = as_hashable(padding)

    @property
    def _window(self) -> tuple[Any, Any, Any]:
        return self.kernel_size, self.stride, self.padding


class _MaxPool(_Sliding):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation = as_hashable(dilation)
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def __call__(self, input: ArrayLike) -> Any:
        """Returns `(N, C, *windows)`; with `return_indices`, a pair of that shape."""
        options = self.dilation, self.ceil_mode, self.return_indices
        return translated.max_pool(self._rank, input, *self._window, *options)


class _MaxUnpool(_Sliding):
    def __call__(
        self, input: ArrayLike, indices: ArrayLike, output_size: Sequence[int] | None = None
    ) -> Array:
        """Returns `(N, C, *output_size)`, by default with the lengths before pooling."""
        return translated.max_unpool(self._rank, input, indices, *self._window, output_size)


class _AvgPool(_Sliding):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = as_hashable(divisor_override)

    def __call__(self, input: ArrayLike) -> Array:
        """Returns `(N, C, *windows)`: one entry per window along each pooled axis."""
        options = self.ceil_mode, self.count_include_pad, self.divisor_override
        return translated.avg_pool(self._rank, input, *self._window, *options)


class _LPPool(_Layer):
    def __init__(
        self,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type = checks.real_number("norm_type", norm_type)
        self.kernel_size = as_hashable(kernel_size)
        self.stride = as_hashable(stride)
        self.ceil_mode = ceil_mode

    def __call__(self, input: ArrayLike) -> Array:
        """Returns `(N, C, *windows)`: one entry per window along each pooled axis."""
        options = self.kernel_size, self.stride, self.ceil_mode
        return translated.lp_pool(self._rank, input, self.norm_type, *options)


class _AdaptiveAvgPool(_Layer):
    def __init__(self, output_size: OutputShape) -> None:
        self.output_size = as_hashable(output_size)

    def __call__(self, input: ArrayLike) -> Array:
        """Returns `(N, C, *output_size)`."""
        return translated.adaptive_avg_pool(self._rank, input, self.output_size)


class _AdaptiveMaxPool(_Layer):
    def __init__(self, output_size: OutputShape, return_indices: bool = False) -> None:
        self.output_size = as_hashable(output_size)
        self.return_indices = return_indices

    def __call__(self, input: ArrayLike) -> Any:
        """Returns `(N, C, *output_size)`; with `return_indices`, a pair of that shape."""
        return translated.adaptive_max_pool(
            self._rank, input, self.output_size, self.return_indices
        )


class _FractionalMaxPool(_Layer):
    def __init__(
        self,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: ArrayLike | None = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if (output_size is None) == (output_ratio is None):
            raise ValueError(
                f"output_size is {output_size!r} and output_ratio is {output_ratio!r}. Pass just "
                "one of them."
            )
        if output_ratio is not None and not all(
            0 < ratio < 1 for ratio in translated.output_ratios(output_ratio, self._rank)
        ):
            raise ValueError(f"output_ratio must lie between 0 and 1, got {output_ratio!r}.")
        self.kernel_size = as_hashable(kernel_size)
        self.output_size = as_hashable(output_size)
        self.output_ratio = as_hashable(output_ratio)
        self.return_indices = return_indices
        if _random_samples is not None:
            _random_samples = checks.real_array("_random_samples", _random_samples)
        # Like torch's buffer, it is state, and no parameter.
        self._random_samples = None if _random_samples is None else nnx.Variable(_random_samples)
        self.rngs = nnx_base.pooling_stream(rngs)

    def __call__(self, input: ArrayLike, *, key: Array | None = None) -> Any:
        """Returns `(N, C, *output_size)`; with `return_indices`, a pair of that shape."""
        samples = None if self._random_samples is None else self._random_samples[...]
        key = nnx_base.key_for_call(key, self.rngs) if samples is None else key
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return translated.fractional_max_pool(
            self._rank, input, *sizes, self.return_indices, samples, key
        )


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_avg_pool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveAvgPool1d(4)(jnp.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_avg_pool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveAvgPool2d(4)(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_avg_pool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveAvgPool3d(4)(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 4, 4, 4)
    """

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_max_pool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveMaxPool1d(4)(jnp.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_max_pool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveMaxPool2d(4)(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.adaptive_max_pool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AdaptiveMaxPool3d(4)(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 4, 4, 4)
    """

    _rank = 3


class AvgPool1d(_AvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.avg_pool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AvgPool1d(2)(jnp.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.avg_pool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AvgPool2d(2)(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.avg_pool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.AvgPool3d(2)(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 4, 4, 4)
    """

    _rank = 3


class FractionalMaxPool2d(_FractionalMaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.fractional_max_pool2d`][] as a layer.

    The windows are drawn from `rngs`, or from a call's `key`.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.FractionalMaxPool2d(2, 5, rngs=nnx.Rngs(0))(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 5, 5)
    """

    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.fractional_max_pool3d`][] as a layer.

    The windows are drawn from `rngs`, or from a call's `key`.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.FractionalMaxPool3d(2, 5, rngs=nnx.Rngs(0))(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 5, 5, 5)
    """

    _rank = 3


class LPPool1d(_LPPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.lp_pool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.LPPool1d(3, 2)(jnp.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class LPPool2d(_LPPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.lp_pool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.LPPool2d(3, 2)(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class LPPool3d(_LPPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.lp_pool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.LPPool3d(3, 2)(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 4, 4, 4)
    """

    _rank = 3


class MaxPool1d(_MaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_pool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.MaxPool1d(2)(jnp.ones((1, 3, 8))).shape
        (1, 3, 4)
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_pool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.MaxPool2d(2)(jnp.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_pool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> nn.MaxPool3d(2)(jnp.ones((1, 3, 8, 8, 8))).shape
        (1, 3, 4, 4, 4)
    """

    _rank = 3


class MaxUnpool1d(_MaxUnpool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_unpool1d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> y, indices = nn.MaxPool1d(2, return_indices=True)(jnp.ones((1, 3, 8)))
        >>> nn.MaxUnpool1d(2)(y, indices).shape
        (1, 3, 8)
    """

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_unpool2d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> y, indices = nn.MaxPool2d(2, return_indices=True)(jnp.ones((1, 3, 8, 8)))
        >>> nn.MaxUnpool2d(2)(y, indices).shape
        (1, 3, 8, 8)
    """

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """As in `torch.nn`: [`jaxpool.compat.torch.max_unpool3d`][] as a layer.

    Examples:
        >>> import jaxpool.compat.torch_nn as nn
        >>> y, indices = nn.MaxPool3d(2, return_indices=True)(jnp.ones((1, 3, 8, 8, 8)))
        >>> nn.MaxUnpool3d(2)(y, indices).shape
        (1, 3, 8, 8, 8)
    """

    _rank = 3
