"""The pooling functions of `torch.nn.functional`, on JAX arrays.

Names, arguments, defaults, the channels-first layout and results are torch's, and ties go to the
first winner. Indices are int32. The porting guide lists the deliberate differences.

Examples:
    >>> import jaxpool.compat.torch as F
    >>> F.max_pool1d(jnp.array([[1.0, 9.0, 4.0, 2.0]]), 2, return_indices=True)
    (Array([[9., 4.]], dtype=float32), Array([[1, 2]], dtype=int32))
"""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxpool._windows.arguments import Ints, OutputShape
from jaxpool.compat import _torch_rules as rules

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]


def adaptive_avg_pool1d(input: ArrayLike, output_size: OutputShape) -> Array:
    """As `torch.nn.functional.adaptive_avg_pool1d`."""
    return rules.adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: ArrayLike, output_size: OutputShape) -> Array:
    """As `torch.nn.functional.adaptive_avg_pool2d`."""
    return rules.adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: ArrayLike, output_size: OutputShape) -> Array:
    """As `torch.nn.functional.adaptive_avg_pool3d`."""
    return rules.adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> Any:
    """As `torch.nn.functional.adaptive_max_pool1d`."""
    return rules.adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool1d_with_indices(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> tuple[Array, Array]:
    """As `torch.nn.functional.adaptive_max_pool1d_with_indices`."""
    return rules.adaptive_max_pool(1, input, output_size, True)


def adaptive_max_pool2d(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> Any:
    """As `torch.nn.functional.adaptive_max_pool2d`."""
    return rules.adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool2d_with_indices(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> tuple[Array, Array]:
    """As `torch.nn.functional.adaptive_max_pool2d_with_indices`."""
    return rules.adaptive_max_pool(2, input, output_size, True)


def adaptive_max_pool3d(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> Any:
    """As `torch.nn.functional.adaptive_max_pool3d`."""
    return rules.adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_max_pool3d_with_indices(
    input: ArrayLike, output_size: OutputShape, return_indices: bool = False
) -> tuple[Array, Array]:
    """As `torch.nn.functional.adaptive_max_pool3d_with_indices`."""
    return rules.adaptive_max_pool(3, input, output_size, True)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """As `torch.nn.functional.avg_pool1d`."""
    return rules.avg_pool(
        1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None
    )


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `torch.nn.functional.avg_pool2d`."""
    return rules.avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `torch.nn.functional.avg_pool3d`."""
    return rules.avg_pool(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def fractional_max_pool2d(
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: Array | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool2d`, given a `key` or samples."""
    return rules.fractional_max_pool(
        2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples, key
    )


def fractional_max_pool2d_with_indices(
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """As `torch.nn.functional.fractional_max_pool2d_with_indices`, given a `key` or samples."""
    return rules.fractional_max_pool(
        2, input, kernel_size, output_size, output_ratio, True, _random_samples, key
    )


def fractional_max_pool3d(
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: Array | None = None,
) -> Any:
    """As `torch.nn.functional.fractional_max_pool3d`, given a `key` or samples."""
    return rules.fractional_max_pool(
        3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples, key
    )


def fractional_max_pool3d_with_indices(
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """As `torch.nn.functional.fractional_max_pool3d_with_indices`, given a `key` or samples."""
    return rules.fractional_max_pool(
        3, input, kernel_size, output_size, output_ratio, True, _random_samples, key
    )


def lp_pool1d(
    input: ArrayLike,
    norm_type: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Array:
    """As `torch.nn.functional.lp_pool1d`."""
    return rules.lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: ArrayLike,
    norm_type: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Array:
    """As `torch.nn.functional.lp_pool2d`."""
    return rules.lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: ArrayLike,
    norm_type: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Array:
    """As `torch.nn.functional.lp_pool3d`."""
    return rules.lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


def max_pool1d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool1d`."""
    return rules.max_pool(
        1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool1d_with_indices(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Array, Array]:
    """As `torch.nn.functional.max_pool1d_with_indices`."""
    return rules.max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`."""
    return rules.max_pool(
        2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool2d_with_indices(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Array, Array]:
    """As `torch.nn.functional.max_pool2d_with_indices`."""
    return rules.max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_pool3d(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool3d`."""
    return rules.max_pool(
        3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool3d_with_indices(
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Array, Array]:
    """As `torch.nn.functional.max_pool3d_with_indices`."""
    return rules.max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, True)


def max_unpool1d(
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """As `torch.nn.functional.max_unpool1d`."""
    return rules.max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """As `torch.nn.functional.max_unpool2d`."""
    return rules.max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Array:
    """As `torch.nn.functional.max_unpool3d`."""
    return rules.max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
