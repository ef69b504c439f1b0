"""torch's pools at any rank: its argument rules, translated onto the core."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import checks, dtypes
from jaxpool._arguments.exponent import check_broadcasts
from jaxpool._pools import adaptive, extrema, fractional, reductions, unpool
from jaxpool._pools.marks import site_of_its_name
from jaxpool._windows.window import Window
from jaxpool.compat import _torch_arithmetic as arithmetic


def _input(
    value: Any, rank: int, *, needs_channels: bool = True, may_be_complex: bool = False
) -> tuple[Array, tuple[int, ...]]:
    """The input as an array, and its pooled axes."""
    x = (checks.numeric_array if may_be_complex else checks.real_array)("input", value)
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank - needs_channels :]:
        raise ValueError(
            f"input must have an optional batch axis, then channels and {rank} pooled axes that "
            f"are not empty; got shape {x.shape}."
        )
    return x, tuple(range(x.ndim - rank, x.ndim))


def _is_batched(value: Any, rank: int) -> bool:
    """Some of torch's pools let the first axis be empty, even if it is the channels."""
    return checks.as_array("input", value).ndim == rank + 2


def _unwrapped(value: Any) -> Any:
    """torch takes an array of one element for a number."""
    is_array = isinstance(value, np.ndarray | Array) and not checks.is_traced(value)
    return value.item() if is_array and value.size == 1 else value


def _ints(
    name: str, value: Any, rank: int, minimum: int = 1, *, one_serves: bool = True
) -> tuple[int, ...]:
    value = _unwrapped(value)
    if one_serves and checks.is_sequence(value) and len(value) == 1:
        value = value[0]
    value = list(map(_unwrapped, value)) if isinstance(value, list | tuple) else value
    return tuple(checks.integer(name, n, minimum) for n in checks.entries(name, value, rank))


def _sliding(rank: int, kernel_size: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    sizes, pads = _ints("kernel_size", kernel_size, rank), _ints("padding", padding, rank, 0)
    if any(pad > size // 2 for pad, size in zip(pads, sizes, strict=True)):
        raise ValueError(
            f"padding {padding!r} must be at most half of kernel_size {kernel_size!r}, as in "
            "torch. jaxpool's own functions take more."
        )
    is_default = stride is None or (checks.is_sequence(stride) and len(stride) == 0)
    return sizes, sizes if is_default else _ints("stride", stride, rank), pads


def max_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    x, axes = _input(input, rank)
    fn = extrema.max_pool_with_indices if return_indices else extrema.max_pool
    window, dilation = (
        _sliding(rank, kernel_size, stride, padding),
        _ints("dilation", dilation, rank),
    )
    return fn(x, *window, dilation=dilation, ceil_mode=ceil_mode, axes=axes, ties="first")


@site_of_its_name
def avg_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any,
) -> Array:
    x, axes = _input(input, rank, may_be_complex=True)
    sizes, strides, pads = _sliding(rank, kernel_size, stride, padding)
    _check_fits_in_3d(x, sizes)
    window = Window.parse(x.shape, sizes, strides, pads, 1, ceil_mode, axes, may_be_symbolic=True)
    with_padding = checks.flag("count_include_pad", count_include_pad)
    divisor = (
        None if divisor_override is None else checks.integer("divisor_override", divisor_override)
    )
    if divisor == 0:
        raise ValueError("divisor_override must not be 0. Pass None for the usual divisor.")
    if not jnp.issubdtype(x.dtype, jnp.integer):
        y = reductions.pool_mean(window, x, None, with_padding, divisor and abs(divisor))
        return -y if divisor and divisor < 0 else y
    if divisor is None or divisor >= window.size:
        return arithmetic.truncated_mean(window, x, with_padding, divisor)
    quotient = arithmetic.truncated_quotient(window, x, divisor)
    return _if_it_fits(quotient, f"divisor_override={divisor}")


def _if_it_fits(result: arithmetic.IntegerResult, cause: str) -> Array:
    if not checks.is_traced(result.any_overflowed) and result.any_overflowed:
        raise ValueError(
            f"{cause} gives a result that {result.values.dtype} cannot hold. Cast the input to a "
            "float or to a wider integer; int64 needs jax_enable_x64."
        )
    return result.values


def _check_fits_in_3d(x: Array, sizes: tuple[int, ...]) -> None:
    fixed = [(k, n) for k, n in zip(sizes[::-1], x.shape[::-1], strict=False) if isinstance(n, int)]
    if len(sizes) == 3 and any(size > n for size, n in fixed):
        raise ValueError(
            f"kernel_size {sizes} is larger than the input, of shape {x.shape}, which torch's 3-D "
            "average refuses even with padding. jaxpool.avg_pool takes it."
        )


@site_of_its_name
def lp_pool(
    rank: int, input: Any, norm_type: Any, kernel_size: Any, stride: Any, ceil_mode: bool
) -> Array:
    is_array = checks.is_traced(norm_type) or np.size(norm_type) != 1
    norm_type = norm_type if is_array else _unwrapped(norm_type)
    p = math.nan if is_array else checks.real_number("norm_type", norm_type)
    x, axes = _input(input, rank, may_be_complex=math.isinf(p))
    sizes = _ints("kernel_size", kernel_size, rank, one_serves=False)
    window = Window.parse(x.shape, *_sliding(rank, sizes, stride, 0), 1, ceil_mode, axes)
    if not math.isinf(p):
        _check_fits_in_3d(x, sizes)
    if is_array:
        return arithmetic.signed_norm_by_array(window, x, _exponents(norm_type, x, axes))
    if p == 0 or math.isnan(p):
        raise ValueError(f"norm_type must be a number other than 0, got {p}.")
    if math.isinf(p) and jnp.issubdtype(x.dtype, jnp.signedinteger):
        return _if_it_fits(arithmetic.extreme_magnitude(window, x, p > 0), f"norm_type={p}")
    if not (jnp.issubdtype(x.dtype, jnp.integer) and isinstance(norm_type, numbers.Integral)):
        return arithmetic.signed_norm(window, jnp.abs(x) if jnp.iscomplexobj(x) else x, p)
    if p < 0:
        raise ValueError(f"norm_type {norm_type} is a negative power of integers. Pass {p}.")
    return arithmetic.integer_norm(window, x, int(p))


def _exponents(norm_type: Any, x: Array, axes: tuple[int, ...]) -> Array:
    p = checks.real_array("norm_type", norm_type)
    check_broadcasts("norm_type", p.shape, x.shape, axes)
    if checks.holds_tracer(norm_type):
        return p
    given = np.asarray(norm_type)
    if not np.all(np.isfinite(given) & (given != 0)):
        raise ValueError(
            f"norm_type must hold finite numbers other than 0, got {norm_type!r}. For a maximum "
            "or a minimum, pass one infinite number."
        )
    if all(jnp.issubdtype(array.dtype, jnp.integer) for array in (x, p)) and given.min() < 0:
        raise ValueError(
            f"norm_type {norm_type!r} holds a negative power of integers. Pass floats."
        )
    return p


def _output_size(x: Array, output_size: Any, rank: int) -> tuple[int, ...]:
    if rank > 1 and checks.is_sequence(output_size) and len(output_size) == rank:
        given = (
            output_size
            if isinstance(output_size, list | tuple)
            else checks.as_hashable(output_size)
        )
        output_size = [n if o is None else o for o, n in zip(given, x.shape[-rank:], strict=True)]
    return _ints("output_size", output_size, rank, 0, one_serves=False)


def _cut_to(y: Array, lengths: tuple[int, ...]) -> Array:
    """torch allows an output length of 0; the core computes one output in its place."""
    return y[(..., *(slice(n) for n in lengths))]


def adaptive_avg_pool(rank: int, input: Any, output_size: Any) -> Array:
    x = checks.numeric_array("input", input)
    if rank > 1 and x.ndim >= rank and _output_size(x, output_size, rank) == (1,) * rank:
        # For torch this is a mean, which takes any number of other axes.
        return adaptive.adaptive_avg_pool(x, 1, axes=range(-rank, 0))
    x, axes = _input(x, rank, needs_channels=False, may_be_complex=True)
    lengths = _output_size(x, output_size, rank)
    return _cut_to(adaptive.adaptive_avg_pool(x, [n or 1 for n in lengths], axes=axes), lengths)


def adaptive_max_pool(rank: int, input: Any, output_size: Any, return_indices: bool) -> Any:
    x, axes = _input(input, rank, needs_channels=_is_batched(input, rank))
    lengths = _output_size(x, output_size, rank)
    fn = adaptive.adaptive_max_pool_with_indices if return_indices else adaptive.adaptive_max_pool
    result = fn(x, [n or 1 for n in lengths], axes=axes, ties="first")
    return jax.tree.map(lambda y: _cut_to(y, lengths), result)


def max_unpool(
    rank: int,
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    output_size: Any,
) -> Array:
    y, axes = _input(input, rank, needs_channels=_is_batched(input, rank))
    sizes = _ints("kernel_size", kernel_size, rank, one_serves=False)
    strides = sizes if stride is None else _ints("stride", stride, rank, one_serves=False)
    pads = _ints("padding", padding, rank, 0, one_serves=False)
    parts = zip(y.shape[-rank:], strides, sizes, pads, strict=True)
    lengths = usual = tuple((n - 1) * step + size - 2 * pad for n, step, size, pad in parts)
    if output_size is not None:
        if not checks.is_sequence(output_size) or len(output_size) not in (rank, rank + 2):
            raise ValueError(
                f"output_size must have {rank} or {rank + 2} entries, got {output_size!r}."
            )
        lengths = _ints("output_size", checks.as_hashable(output_size)[-rank:], rank)
        if any(abs(a - b) >= step for a, b, step in zip(lengths, usual, strides, strict=True)):
            raise ValueError(
                f"output_size {output_size!r} must be less than a stride, {strides}, away from "
                f"{usual}."
            )
    if min(lengths) < 1:
        raise ValueError(
            f"padding {padding!r} leaves an output of size {lengths}. Use less padding."
        )
    return unpool.max_unpool(y, indices, lengths, axes=axes)


@site_of_its_name
def fractional_max_pool(
    rank: int,
    input: Any,
    kernel_size: Any,
    output_size: Any,
    output_ratio: Any,
    return_indices: bool,
    samples: Any,
    key: Any,
) -> Any:
    x, axes = _input(input, rank)
    sizes = _ints("kernel_size", kernel_size, rank, one_serves=False)
    if output_size is None:
        if output_ratio is None:
            raise ValueError("output_size and output_ratio are both None. Pass one of them.")
        ratios = output_ratios(output_ratio, rank)
        output_size = [int(n * ratio) for n, ratio in zip(x.shape[-rank:], ratios, strict=True)]
    lengths = _ints("output_size", output_size, rank, 0, one_serves=False)
    if rank == 3 and any(o + k > n for o, k, n in zip(lengths, sizes, x.shape[-3:], strict=True)):
        raise ValueError(
            f"output_size {lengths} plus kernel_size {sizes} must not exceed the input, of shape "
            f"{x.shape}, in torch's 3-D pool. Make either smaller."
        )
    window, counts = fractional.fractional_windows(x.shape, sizes, [n or 1 for n in lengths], axes)

    if (key is None) == (samples is None):
        raise ValueError("Pass either key or _random_samples: JAX has no global random state.")
    if samples is None:
        samples = fractional.draw_samples(key, x.shape, window)
    else:
        samples = _plane_samples(x, samples, rank)
    result = fractional.pool_fractions(window, counts, x, samples, "first", bool(return_indices))
    result = jax.tree.map(lambda y: _cut_to(y, lengths), result)
    return result.pair() if return_indices else result.values


def output_ratios(output_ratio: Any, rank: int) -> list[float]:
    ratios = checks.entries("output_ratio", output_ratio, rank)
    return [checks.real_number("output_ratio", ratio) for ratio in ratios]


def _plane_samples(x: Array, samples: Any, rank: int) -> Array:
    samples = checks.real_array("_random_samples", samples)
    planes = x.shape[:-rank]
    batch, channels = (1, *planes)[-2:]
    if samples.ndim != 3 or samples.shape[0] < batch or samples.shape[1:] != (channels, rank):
        raise ValueError(
            f"_random_samples must have shape {(batch, channels, rank)}, got {samples.shape}."
        )
    samples = samples[:batch].reshape(*planes, rank).astype(dtypes.sum_dtype(samples.dtype))
    # torch orders them (W, H) in 2-D, but (D, H, W) in 3-D.
    return samples[..., ::-1] if rank == 2 else samples
