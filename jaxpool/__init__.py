"""Pooling for JAX and Flax, with a backward pass you can trust, choose, see and rewrite.

Layers are in `jaxpool.nnx` and `jaxpool.linen`, drop-ins in `jaxpool.compat`, and plain
NumPy loops in `jaxpool.reference`.
"""

import types as _types

from jaxpool import _stored, reference
from jaxpool._pools.adaptive import (
    adaptive_avg_pool,
    adaptive_max_pool,
    adaptive_max_pool_with_indices,
    area_pool,
)
from jaxpool._pools.average import avg_pool, stats_pool, sum_pool
from jaxpool._pools.blur import blur_pool
from jaxpool._pools.custom import pool
from jaxpool._pools.extrema import max_pool, max_pool_with_indices, min_pool
from jaxpool._pools.fractional import fractional_max_pool
from jaxpool._pools.global_ import (
    global_avg_pool,
    global_first_pool,
    global_gem_pool,
    global_last_pool,
    global_logsumexp_pool,
    global_max_pool,
    global_median_pool,
    global_min_pool,
    global_stats_pool,
    global_sum_pool,
)
from jaxpool._pools.masks import pool_mask
from jaxpool._pools.median import median_pool, quantile_pool
from jaxpool._pools.mode import mode_pool
from jaxpool._pools.segments import (
    segment_avg_pool,
    segment_first_pool,
    segment_gem_pool,
    segment_last_pool,
    segment_logsumexp_pool,
    segment_max_pool,
    segment_max_pool_with_indices,
    segment_median_pool,
    segment_min_pool,
    segment_softmax,
    segment_stats_pool,
    segment_sum_pool,
)
from jaxpool._pools.smooth import gem_pool, logsumexp_pool, lp_pool
from jaxpool._pools.unpool import max_unpool
from jaxpool._sites.search import Site
from jaxpool._tools.as_plain import as_plain_jax
from jaxpool._tools.find import find_sites
from jaxpool._tools.gradcheck.check import check_gradient
from jaxpool._tools.hook import backward_hook
from jaxpool._tools.ports.compare import Comparison, compare_with_torch
from jaxpool._tools.report.report import GradientReport, gradient_report
from jaxpool._tools.rewrite import rewrite_gradients
from jaxpool._tools.saved import saved_for_backward
from jaxpool._tools.swap.swap import swap_pools

__version__ = "0.6.0"

__all__ = [
    "Comparison",
    "GradientReport",
    "Site",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_with_indices",
    "area_pool",
    "as_plain_jax",
    "avg_pool",
    "backward_hook",
    "blur_pool",
    "check_gradient",
    "compare_with_torch",
    "find_sites",
    "fractional_max_pool",
    "gem_pool",
    "global_avg_pool",
    "global_first_pool",
    "global_gem_pool",
    "global_last_pool",
    "global_logsumexp_pool",
    "global_max_pool",
    "global_median_pool",
    "global_min_pool",
    "global_stats_pool",
    "global_sum_pool",
    "gradient_report",
    "logsumexp_pool",
    "lp_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "median_pool",
    "min_pool",
    "mode_pool",
    "pool",
    "pool_mask",
    "quantile_pool",
    "reference",
    "rewrite_gradients",
    "saved_for_backward",
    "segment_avg_pool",
    "segment_first_pool",
    "segment_gem_pool",
    "segment_last_pool",
    "segment_logsumexp_pool",
    "segment_max_pool",
    "segment_max_pool_with_indices",
    "segment_median_pool",
    "segment_min_pool",
    "segment_softmax",
    "segment_stats_pool",
    "segment_sum_pool",
    "stats_pool",
    "sum_pool",
    "swap_pools",
]

# A pickle names a function by its `__module__`, and a private one may move.
for _name in __all__:
    if isinstance(globals()[_name], _types.FunctionType):
        _stored.stored(globals()[_name], __name__)
