"""Which dtype a result has, and which it is computed in."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import DTypeLike

from jaxpool._arguments.mode import replaceable


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def mean_dtype(dtype: DTypeLike) -> np.dtype:
    """Floats keep their dtype; means and norms of anything else are the default float."""
    return np.dtype(dtype if is_float(dtype) else jnp.result_type(float))


def sum_dtype(dtype: DTypeLike) -> np.dtype:
    """At least a 32-bit float."""
    result = mean_dtype(dtype)
    return result if result.itemsize >= 4 else np.dtype(np.float32)


def compare_dtype(dtype: DTypeLike) -> np.dtype:
    """A dtype with the same values, which every backend can order and reduce."""
    dtype = np.dtype(dtype)
    if dtype.itemsize > 1 or dtype == np.uint8:
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


def bound(dtype: DTypeLike, *, upper: bool) -> np.ndarray:
    """The value that nothing in `dtype` is above, or below."""
    if is_float(dtype):
        return np.array(np.inf if upper else -np.inf, dtype)
    return np.array(jnp.iinfo(dtype).max if upper else jnp.iinfo(dtype).min, dtype)


def widened(x: Array) -> Array:
    """`x` in the dtype that sums use."""
    return x.astype(sum_dtype(x.dtype))


@replaceable
def rounded(x: Array) -> Array:
    """`x`, for a reader that must see the values that are stored.

    For correctness: XLA drops a cast to a narrow float if a cast back up follows. A kernel that
    computes `x` then sees more digits than one that loads it.
    """
    if not is_float(x.dtype) or x.dtype.itemsize >= 4:
        return x
    if x.dtype.itemsize == 1:
        # These may be computed as a wider float, where the other way would cut their range.
        return lax.optimization_barrier(x)
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def widened_as_stored(x: Array) -> Array:
    """As `widened`, for a rule that is not linear in `x`. See `rounded`."""
    return widened(rounded(x))


def comparable(x: Array) -> Array:
    """`x` in the dtype that comparisons use."""
    dtype = compare_dtype(x.dtype)
    return x if dtype == x.dtype else rounded(x).astype(dtype)


def weak_like(y: Array, like: Any) -> Array:
    """`y`, weakly typed if `like` is and has its dtype. `like` may be an array's type."""
    if not (getattr(like, "weak_type", False) and like.dtype == y.dtype):
        return y
    return convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)


def allowing_types(types: Sequence[Any]) -> Any:
    """A context for arrays of these types, which a function may have made under `enable_x64`."""
    dtypes = (getattr(t, "dtype", None) for t in types)
    is_wide = any(str(dtype) in ("float64", "complex128", "int64", "uint64") for dtype in dtypes)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def by_parts(linear: Callable[[Array], Array], x: Array) -> Array:
    """A linear map of real arrays, applied to an `x` that may be complex."""
    return lax.complex(linear(x.real), linear(x.imag)) if jnp.iscomplexobj(x) else linear(x)


def float_bits(x: Array) -> Array:
    """The bits of each float, as a signed integer of the same width."""
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


@replaceable
def power_of_two_below(x: Array) -> Array:
    """The largest that is no more than `x`, among those that are normal and have a reciprocal."""
    info = jnp.finfo(x.dtype)
    exponent = jnp.clip(float_bits(x) >> info.nmant, 1, 2 * info.maxexp - 3)
    return lax.bitcast_convert_type(exponent << info.nmant, x.dtype)


@replaceable
def exact_reciprocal(power_of_two: Array) -> Array:
    """By negating the exponent: unlike a division, XLA fuses this into its readers."""
    info = jnp.finfo(power_of_two.dtype)
    twice_the_bias = (2 * (info.maxexp - 1)) << info.nmant
    return lax.bitcast_convert_type(twice_the_bias - float_bits(power_of_two), power_of_two.dtype)


def unsigned_for(largest: int) -> np.dtype:
    """The narrowest unsigned integer that holds `largest`."""
    return np.min_scalar_type(largest)
