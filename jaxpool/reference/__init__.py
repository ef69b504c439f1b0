"""The pools and their gradients as plain NumPy loops, for reading and for judging the fast ones.

Every pool does the same two things. Forward, it lists the elements of each window and reduces
them to one value. Backward, it multiplies each window's incoming gradient by the *slope* of that
value in each element, and adds the product at the element's place. Only the rule that gives the
value and the slopes differs from pool to pool.

The pools take the arguments of their namesakes in `jaxpool`, unchecked, and compute in float64.
But for `pool_mask` and those with indices, each has a `.grad(grad_output, *same_arguments)` that
returns the gradient of the input.

Examples:
    >>> reference.max_pool([5, 5, 5], 2, 1, axes=0)
    array([5., 5.])
    >>> reference.max_pool.grad([1, 1], [5, 5, 5], 2, 1, axes=0)
    array([0.5, 1. , 0.5])
"""

from jaxpool.reference._global import (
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
from jaxpool.reference._resizing import (
    adaptive_avg_pool,
    adaptive_max_pool,
    adaptive_max_pool_with_indices,
    area_pool,
    fractional_max_pool,
    max_unpool,
)
from jaxpool.reference._segments import (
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
from jaxpool.reference._sliding import (
    avg_pool,
    blur_pool,
    gem_pool,
    logsumexp_pool,
    lp_pool,
    max_pool,
    max_pool_with_indices,
    median_pool,
    min_pool,
    mode_pool,
    pool,
    pool_mask,
    quantile_pool,
    stats_pool,
    sum_pool,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_with_indices",
    "area_pool",
    "avg_pool",
    "blur_pool",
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
]
