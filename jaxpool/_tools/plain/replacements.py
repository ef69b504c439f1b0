"""All that a pool does differently under `as_plain_jax`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxpool._arguments import dtypes
from jaxpool._arguments.mode import Mode, usual
from jaxpool._backends import barriers
from jaxpool._backends.ordinary import ORDINARY
from jaxpool._backends.segments import Segments
from jaxpool._pools.marks import as_one_pool
from jaxpool._primitive.operation import inline_backend
from jaxpool._rules import formulas, group_median, moments, norm, quantile, sliding_moments, winners
from jaxpool._rules.isolated_sums import with_isolated_gradient
from jaxpool._tools.plain import extrema, smooth
from jaxpool._tools.plain.quantile import group_median_of_floats, quantile_of_floats
from jaxpool._tools.swap.swap import Swapper


def unchanged(first: Any, *rest: Any) -> Any:
    return first


def _without_jit(name: str, call: Callable[[], Any]) -> Any:
    # `jet` fails on some of the `jit`s inside `jax.numpy` (JAX 0.10.2 and 0.12.1).
    with jax.disable_jit():
        return call()


def _swap_pools_alone(swapper: Swapper, /, *args: Any, **kwargs: Any) -> Any:
    """The lighter rule of an activation is a custom one, and changes no derivative."""
    return usual(Swapper.__call__)(dataclasses.replace(swapper, activations=False), *args, **kwargs)


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    as_one_pool: _without_jit,
    # No primitive of ours.
    inline_backend: lambda: ORDINARY,
    # No barrier.
    barriers.not_folded: unchanged,
    barriers.between_barriers: lambda fn, *args: fn(*args),
    dtypes.rounded: unchanged,
    # No bit cast.
    dtypes.power_of_two_below: smooth.power_of_two_below,
    dtypes.exact_reciprocal: lambda scale: 1 / scale,
    formulas.log_of_ratio: smooth.log_of_ratio,
    quantile.quantile_of_floats: quantile_of_floats,
    group_median.group_median_of_floats: group_median_of_floats,
    Segments.extremum_with_nan: extrema.segment_extremum_with_nan,
    # No custom backward rule and no checkpoint.
    winners.extremum: extrema.extremum,
    norm.norm_rule: smooth.norm_rule,
    moments.window_moments: smooth.window_moments,
    sliding_moments.sliding_moments: smooth.sliding_moments,
    with_isolated_gradient: lambda window, x: x,
    moments.recomputed: unchanged,
    Swapper.__call__: _swap_pools_alone,
}
PLAIN = Mode(_REPLACEMENTS)
