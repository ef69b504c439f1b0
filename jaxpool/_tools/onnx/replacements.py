"""All that a pool does differently while jax2onnx converts it."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpool._arguments import checks
from jaxpool._arguments.mode import Mode, usual
from jaxpool._backends.ordinary import through_a_select
from jaxpool._backends.segments import Segments
from jaxpool._pools import fractional
from jaxpool._pools.marks import as_one_pool
from jaxpool._primitive.operation import inline_backend
from jaxpool._primitive.tangent_rule import with_tangent_rule
from jaxpool._rules import bad_values, indexed, mean, moments, norm, padding, winners
from jaxpool._rules.sliding_moments import sliding_moments
from jaxpool._tools.onnx import native, portable, scatters, whole_pool
from jaxpool._tools.plain.extrema import moving_with_winners
from jaxpool._tools.plain.replacements import PLAIN, unchanged
from jaxpool._tools.rewrite import Rewriter
from jaxpool._tools.swap.swap import Swapper
from jaxpool._windows import geometry


def _forward_only(tool: str, _: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn`, without a tool that changes only its gradients. The converter hides the sites."""
    guard = jax.custom_jvp(lambda y: y)
    guard.defjvp(lambda primals, tangents: whole_pool.refuse_derivative(tool))
    return jax.tree.map(lambda y: guard(y) if checks.is_traced(y) else y, fn(*args, **kwargs))


def _no_random_numbers(*args: Any) -> Any:
    raise NotImplementedError(
        "it draws random numbers, and ONNX's are not JAX's. Pass _random_samples to the pool of "
        "jaxpool.compat.torch, or use adaptive_max_pool for inference."
    )


_PORTABLE: dict[Callable[..., Any], Callable[..., Any]] = {
    **PLAIN.replacements,
    as_one_pool: whole_pool.as_one_equation,
    inline_backend: lambda: portable.BACKEND,
    fractional.draw_samples: _no_random_numbers,
    # The converter takes no constraint on a symbolic length.
    geometry.is_long_enough: lambda length, least: not isinstance(length, int) or length >= least,
    # Nothing that serves only derivatives, `checkify` or XLA.
    winners.extremum: portable.extremum,
    moving_with_winners: unchanged,
    with_tangent_rule: unchanged,
    norm.norm_rule: norm.norm_value,
    moments.window_moments: usual(moments.window_moments),
    sliding_moments: usual(sliding_moments),
    bad_values.shown_to_checkify: unchanged,
    through_a_select: unchanged,
    Swapper.__call__: functools.partial(_forward_only, "swap_pools"),
    Rewriter.__call__: functools.partial(_forward_only, "rewrite_gradients"),
    # The converter cannot take a batched scatter or gather.
    indexed.take_along: scatters.take_along,
    padding.pad_axis: scatters.pad_axis,
    indexed.unpool: scatters.unpool,
    Segments.gather: scatters.segment_gather,
    Segments.extremum: scatters.segment_extremum,
    Segments.sum: scatters.segment_sum,
    Segments.sum_of_integers: scatters.segment_sum,
}
_NATIVE: dict[Callable[..., Any], Callable[..., Any]] = {
    **_PORTABLE,
    winners.extremum: native.extremum,
    mean.window_mean: native.window_mean,
}


def for_one_conversion(*, with_onnx_pools: bool) -> Mode:
    """A new mode, so that nothing traced with the converter's functions is ever used again."""
    return Mode(_NATIVE if with_onnx_pools else _PORTABLE)
