"""Pooling for JAX and Flax, with a backward pass you can trust, choose, see and rewrite.

Layers are in `jaxpool.nnx` and `jaxpool.linen`, drop-ins in `jaxpool.compat`, and plain
NumPy loops in `jaxpool.reference`.
"""

from jaxpool import reference
from jaxpool._inspect.check import check_gradient
from jaxpool._inspect.hooks import backward_hook
from jaxpool._inspect.saved import saved_for_backward
from jaxpool._pools.adaptive import (
    adaptive_avg_pool,
    adaptive_max_pool,
    adaptive_max_pool_with_indices,
)
from jaxpool._pools.average import avg_pool
from jaxpool._pools.blur import blur_pool
from jaxpool._pools.custom import pool
from jaxpool._pools.extrema import max_pool, max_pool_with_indices, min_pool
from jaxpool._pools.fractional import fractional_max_pool
from jaxpool._pools.global_ import global_avg_pool, global_gem_pool, global_max_pool
from jaxpool._pools.masks import pool_mask
from jaxpool._pools.median import median_pool
from jaxpool._pools.smooth import gem_pool, logsumexp_pool, lp_pool
from jaxpool._pools.unpool import max_unpool

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_with_indices",
    "avg_pool",
    "backward_hook",
    "blur_pool",
    "check_gradient",
    "fractional_max_pool",
    "gem_pool",
    "global_avg_pool",
    "global_gem_pool",
    "global_max_pool",
    "logsumexp_pool",
    "lp_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "median_pool",
    "min_pool",
    "pool",
    "pool_mask",
    "reference",
    "saved_for_backward",
]
