"""The pooling layers of `torch.nn`, as NNX modules over `jaxpool.compat.torch`.

Names, constructor arguments and their order are torch's, and input is channels-first.

Examples:
    >>> import jaxpool.compat.torch_nn as nn
    >>> nn.LPPool1d(2, 2)(jnp.array([[3.0, 4.0]]))
    Array([[5.]], dtype=float32)
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxpool._layers import nnx_base
from jaxpool._windows import arguments
from jaxpool._windows.arguments import Ints, OutputShape, plain
from jaxpool.compat import _torch_rules as rules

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
        self.kernel_size = plain(kernel_size)
        self.stride = plain(kernel_size if stride is None else stride)
        self.padding = plain(padding)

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
        self.dilation = plain(dilation)
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def __call__(self, input: ArrayLike) -> Any:
        options = self.dilation, self.ceil_mode, self.return_indices
        return rules.max_pool(self._rank, input, *self._window, *options)


class _MaxUnpool(_Sliding):
    def __call__(
        self, input: ArrayLike, indices: ArrayLike, output_size: Sequence[int] | None = None
    ) -> Array:
        return rules.max_unpool(self._rank, input, indices, *self._window, output_size)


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
        self.divisor_override = plain(divisor_override)

    def __call__(self, input: ArrayLike) -> Array:
        options = self.ceil_mode, self.count_include_pad, self.divisor_override
        return rules.avg_pool(self._rank, input, *self._window, *options)


class _LPPool(_Layer):
    def __init__(
        self,
        norm_type: float,
        kernel_size: Ints,
        stride: Ints | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type = arguments.real_number("norm_type", norm_type)
        self.kernel_size = plain(kernel_size)
        self.stride = plain(stride)
        self.ceil_mode = ceil_mode

    def __call__(self, input: ArrayLike) -> Array:
        options = self.kernel_size, self.stride, self.ceil_mode
        return rules.lp_pool(self._rank, input, self.norm_type, *options)


class _AdaptiveAvgPool(_Layer):
    def __init__(self, output_size: OutputShape) -> None:
        self.output_size = plain(output_size)

    def __call__(self, input: ArrayLike) -> Array:
        return rules.adaptive_avg_pool(self._rank, input, self.output_size)


class _AdaptiveMaxPool(_Layer):
    def __init__(self, output_size: OutputShape, return_indices: bool = False) -> None:
        self.output_size = plain(output_size)
        self.return_indices = return_indices

    def __call__(self, input: ArrayLike) -> Any:
        return rules.adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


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
            0 < ratio < 1 for ratio in rules.output_ratios(output_ratio, self._rank)
        ):
            raise ValueError(f"output_ratio must lie between 0 and 1, got {output_ratio!r}.")
        self.kernel_size = plain(kernel_size)
        self.output_size = plain(output_size)
        self.output_ratio = plain(output_ratio)
        self.return_indices = return_indices
        if _random_samples is not None:
            _random_samples = arguments.real_array("_random_samples", _random_samples)
        # Like torch's buffer, it is state, and no parameter.
        self._random_samples = None if _random_samples is None else nnx.Variable(_random_samples)
        self.rngs = nnx_base.pooling_stream(rngs)

    def __call__(self, input: ArrayLike, *, key: Array | None = None) -> Any:
        samples = None if self._random_samples is None else self._random_samples[...]
        key = nnx_base.key_for_call(key, self.rngs) if samples is None else key
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return rules.fractional_max_pool(
            self._rank, input, *sizes, self.return_indices, samples, key
        )


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """As `torch.nn.AdaptiveAvgPool1d`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """As `torch.nn.AdaptiveAvgPool2d`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """As `torch.nn.AdaptiveAvgPool3d`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """As `torch.nn.AdaptiveMaxPool1d`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """As `torch.nn.AdaptiveMaxPool2d`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """As `torch.nn.AdaptiveMaxPool3d`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """As `torch.nn.AvgPool1d`."""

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
    """As `torch.nn.AvgPool2d`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """As `torch.nn.AvgPool3d`."""

    _rank = 3


class FractionalMaxPool2d(_FractionalMaxPool):
    """As `torch.nn.FractionalMaxPool2d`, with windows drawn from `rngs`, or from a call's `key`."""

    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool):
    """As `torch.nn.FractionalMaxPool3d`, with windows drawn from `rngs`, or from a call's `key`."""

    _rank = 3


class LPPool1d(_LPPool):
    """As `torch.nn.LPPool1d`."""

    _rank = 1


class LPPool2d(_LPPool):
    """As `torch.nn.LPPool2d`."""

    _rank = 2


class LPPool3d(_LPPool):
    """As `torch.nn.LPPool3d`."""

    _rank = 3


class MaxPool1d(_MaxPool):
    """As `torch.nn.MaxPool1d`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """As `torch.nn.MaxPool2d`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """As `torch.nn.MaxPool3d`."""

    _rank = 3


class MaxUnpool1d(_MaxUnpool):
    """As `torch.nn.MaxUnpool1d`."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """As `torch.nn.MaxUnpool2d`."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """As `torch.nn.MaxUnpool3d`."""

    _rank = 3
