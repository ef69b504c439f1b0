"""Which dtype a result has, and which it is computed in."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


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


def by_parts(linear: Callable[[Array], Array], x: Array) -> Array:
    """A linear map of real arrays, applied to an `x` that may be complex."""
    return lax.complex(linear(x.real), linear(x.imag)) if jnp.iscomplexobj(x) else linear(x)


def float_bits(x: Array) -> Array:
    """The bits of each float, as a signed integer of the same width."""
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def unsigned_for(largest: int) -> np.dtype:
    """The narrowest unsigned integer that holds `largest`."""
    return np.min_scalar_type(largest)
