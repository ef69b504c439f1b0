"""Every pool as a Flax Linen layer, and gradient tools for whole Linen models.

A layer is built with its function's own arguments, but for arrays such as `x`, `mask`, `weights`,
`scores` and `segment_ids`, which go to the call. With `learn_p=True`, the Lp and GeM layers store
the exponent itself, in float32, as a parameter named `p`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Generic, TypeVar

from flax import linen
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape, Padding, Ties
from jaxpool._layers.base import OfFunction, apply, initial_p
from jaxpool._pools import (
    adaptive,
    average,
    blur,
    custom,
    extrema,
    fractional,
    global_,
    median,
    mode,
    segments,
    smooth,
    unpool,
)
from jaxpool._pools.custom import Reducer
from jaxpool._sites.hooks import Hook
from jaxpool._tools.layers import linen as linen_models
from jaxpool._tools.layers.gradients import LayerGradients, Path, SelectLayer
from jaxpool._windows.borders import PadMode

__all__ = [
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AdaptiveMaxPoolWithIndices",
    "AreaPool",
    "AvgPool",
    "BlurPool",
    "FractionalMaxPool",
    "GeMPool",
    "GlobalAvgPool",
    "GlobalFirstPool",
    "GlobalGeMPool",
    "GlobalLastPool",
    "GlobalLogSumExpPool",
    "GlobalMaxPool",
    "GlobalMedianPool",
    "GlobalMinPool",
    "GlobalStatsPool",
    "GlobalSumPool",
    "LogSumExpPool",
    "LpPool",
    "MaxPool",
    "MaxPoolWithIndices",
    "MaxUnpool",
    "MedianPool",
    "MinPool",
    "ModePool",
    "Pool",
    "QuantilePool",
    "SegmentAvgPool",
    "SegmentFirstPool",
    "SegmentGeMPool",
    "SegmentLastPool",
    "SegmentLogSumExpPool",
    "SegmentMaxPool",
    "SegmentMaxPoolWithIndices",
    "SegmentMedianPool",
    "SegmentMinPool",
    "SegmentStatsPool",
    "SegmentSumPool",
    "StatsPool",
    "SumPool",
    "layer_gradients",
    "with_backward_hook",
]


_Result = TypeVar("_Result")
_Pair = tuple[Array, Array]


class _Layer(OfFunction, linen.Module):
    """A layer whose fields are its function's arguments. A family's base class holds the call."""


class _Sliding(_Layer, Generic[_Result]):
    window_shape: Ints
    strides: Ints | None = None
    padding: Padding = "VALID"
    _: KW_ONLY
    dilation: Ints = 1
    ceil_mode: bool = False
    axes: Ints | None = None
    pad_mode: PadMode | None = None

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> _Result:
        """Returns the shape of `x`, with one entry per window along each pooled axis."""
        return apply(self, x=x, mask=mask)


class _WeightedSliding(_Sliding[_Result]):
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> _Result:
        """Returns the shape of `x`, with one entry per window along each pooled axis."""
        return apply(self, x=x, mask=mask, weights=weights)


class _Adaptive(_Layer, Generic[_Result]):
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None

    def __call__(self, x: ArrayLike) -> _Result:
        """Returns the shape of `x`, with `output_shape` along the pooled axes."""
        return apply(self, x=x)


class _Global(_Layer, Generic[_Result]):
    axes: Ints
    _: KW_ONLY
    keepdims: bool = False

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> _Result:
        """Returns the shape of `x` without the pooled axes, unless `keepdims` keeps them."""
        return apply(self, x=x, mask=mask)


class _WeightedGlobal(_Global[_Result]):
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
    ) -> _Result:
        """Returns the shape of `x` without the pooled axes, unless `keepdims` keeps them."""
        return apply(self, x=x, mask=mask, weights=weights, scores=scores)


class _Segments(_Layer, Generic[_Result]):
    num_segments: int
    _: KW_ONLY
    axis: int = 0

    def __call__(
        self, x: ArrayLike, segment_ids: ArrayLike, *, mask: ArrayLike | None = None
    ) -> _Result:
        """Returns the shape of `x`, with `num_segments` along `axis`."""
        return apply(self, x=x, segment_ids=segment_ids, mask=mask)


class _WeightedSegments(_Segments[_Result]):
    def __call__(
        self,
        x: ArrayLike,
        segment_ids: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        scores: ArrayLike | None = None,
    ) -> _Result:
        """Returns the shape of `x`, with `num_segments` along `axis`."""
        return apply(self, x=x, segment_ids=segment_ids, mask=mask, weights=weights, scores=scores)


class _MayLearnP(_Layer):
    @linen.compact
    def _learned(self: Any) -> dict[str, Any]:
        learn_p = checks.flag("learn_p", self.learn_p)
        return {"p": self.param("p", lambda _: initial_p(self.p))} if learn_p else {}


class MaxPool(_Sliding[Array], function=extrema.max_pool):
    """[`max_pool`][jaxpool.max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.MaxPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class MinPool(_Sliding[Array], function=extrema.min_pool):
    """[`min_pool`][jaxpool.min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.MinPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class MaxPoolWithIndices(_Sliding[_Pair], function=extrema.max_pool_with_indices):
    """[`max_pool_with_indices`][jaxpool.max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.linen.MaxPoolWithIndices((2, 2))
        >>> y, indices = layer.apply({}, jnp.ones((1, 8, 8, 3)))
        >>> y.shape, indices.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


class SumPool(_Sliding[Array], function=average.sum_pool):
    """[`sum_pool`][jaxpool.sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SumPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """


class AvgPool(_WeightedSliding[Array], function=average.avg_pool):
    """[`avg_pool`][jaxpool.avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.AvgPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    count_include_pad: bool = True
    divisor_override: int | None = None


class StatsPool(_WeightedSliding[_Pair], function=average.stats_pool):
    """[`stats_pool`][jaxpool.stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.linen.StatsPool((2, 2))
        >>> mean, std = layer.apply({}, jnp.ones((1, 8, 8, 3)))
        >>> mean.shape, std.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    eps: float = 0
    correction: float = 0


class LpPool(_MayLearnP, _Sliding[Array], function=smooth.lp_pool):
    """[`lp_pool`][jaxpool.lp_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.linen.LpPool((2, 2), p=3.0, learn_p=True)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))
        >>> layer.apply(variables, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    p: Any = 2.0
    learn_p: bool = False


class GeMPool(_MayLearnP, _Sliding[Array], function=smooth.gem_pool):
    """[`gem_pool`][jaxpool.gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.linen.GeMPool((2, 2), learn_p=True)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))
        >>> layer.apply(variables, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


class LogSumExpPool(_Sliding[Array], function=smooth.logsumexp_pool):
    """[`logsumexp_pool`][jaxpool.logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.LogSumExpPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


class MedianPool(_Sliding[Array], function=median.median_pool):
    """[`median_pool`][jaxpool.median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.MedianPool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class QuantilePool(_Sliding[Array], function=median.quantile_pool):
    """[`quantile_pool`][jaxpool.quantile_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.QuantilePool((2, 2), q=0.9)
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    q: float
    ties: Ties = "split"


class ModePool(_Sliding[Array], function=mode.mode_pool):
    """[`mode_pool`][jaxpool.mode_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.ModePool((2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3), int)).shape
        (1, 4, 4, 3)
    """


class Pool(_Layer, function=custom.pool):
    """[`pool`][jaxpool.pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.Pool(lambda values, valid: values.sum(-1), (2, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    reducer: Reducer
    window_shape: Ints
    strides: Ints | None = None
    padding: Padding = "VALID"
    _: KW_ONLY
    dilation: Ints = 1
    ceil_mode: bool = False
    axes: Ints | None = None
    pad_mode: PadMode | None = None

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
        """Returns the shape of `x`, with one entry per window along each pooled axis."""
        return apply(self, x=x, mask=mask)


class BlurPool(_Layer, function=blur.blur_pool):
    """[`blur_pool`][jaxpool.blur_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.BlurPool((3, 3))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    window_shape: Ints
    strides: Ints = 2
    _: KW_ONLY
    pad_mode: str = "reflect"
    axes: Ints | None = None
    padding: Padding | None = None

    def __call__(self, x: ArrayLike) -> Array:
        """Returns the shape of `x`, with one entry per window along each pooled axis."""
        return apply(self, x=x)


class AdaptiveAvgPool(_Adaptive[Array], function=adaptive.adaptive_avg_pool):
    """[`adaptive_avg_pool`][jaxpool.adaptive_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.AdaptiveAvgPool((4, 4))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """


class AreaPool(_Adaptive[Array], function=adaptive.area_pool):
    """[`area_pool`][jaxpool.area_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.AreaPool((3, 5))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3, 5, 3)
    """


class AdaptiveMaxPool(_Adaptive[Array], function=adaptive.adaptive_max_pool):
    """[`adaptive_max_pool`][jaxpool.adaptive_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.AdaptiveMaxPool((4, 4))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class AdaptiveMaxPoolWithIndices(
    _Adaptive[_Pair], function=adaptive.adaptive_max_pool_with_indices
):
    """[`adaptive_max_pool_with_indices`][jaxpool.adaptive_max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.linen.AdaptiveMaxPoolWithIndices((4, 4))
        >>> y, indices = layer.apply({}, jnp.ones((1, 8, 8, 3)))
        >>> y.shape, indices.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


class FractionalMaxPool(_Layer, function=fractional.fractional_max_pool):
    """[`fractional_max_pool`][jaxpool.fractional_max_pool] as a layer.

    Each call draws a key from `rngs={"pooling": key}`, unless it is given a `key`.

    Examples:
        >>> layer = jaxpool.linen.FractionalMaxPool((2, 2), (5, 5))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3)), rngs={"pooling": jax.random.key(0)}).shape
        (1, 5, 5, 3)
    """

    window_shape: Ints
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None
    ties: Ties = "split"

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        """Returns the shape of `x`, with `output_shape` along the pooled axes."""
        return apply(self, x=x, key=self.make_rng("pooling") if key is None else key)


class GlobalAvgPool(_WeightedGlobal[Array], function=global_.global_avg_pool):
    """[`global_avg_pool`][jaxpool.global_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalAvgPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


class GlobalStatsPool(_WeightedGlobal[_Pair], function=global_.global_stats_pool):
    """[`global_stats_pool`][jaxpool.global_stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.linen.GlobalStatsPool((1, 2))
        >>> mean, std = layer.apply({}, jnp.ones((1, 8, 8, 3)))
        >>> mean.shape, std.shape
        ((1, 3), (1, 3))
    """

    _: KW_ONLY
    eps: float = 1e-5
    correction: float = 0


class GlobalMaxPool(_Global[Array], function=global_.global_max_pool):
    """[`global_max_pool`][jaxpool.global_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalMaxPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class GlobalGeMPool(_MayLearnP, _Global[Array], function=global_.global_gem_pool):
    """[`global_gem_pool`][jaxpool.global_gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.linen.GlobalGeMPool((1, 2), learn_p=True)
        >>> variables = layer.init(jax.random.key(0), jnp.ones((1, 8, 8, 3)))
        >>> layer.apply(variables, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


class GlobalSumPool(_Global[Array], function=global_.global_sum_pool):
    """[`global_sum_pool`][jaxpool.global_sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalSumPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


class GlobalMinPool(_Global[Array], function=global_.global_min_pool):
    """[`global_min_pool`][jaxpool.global_min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalMinPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class GlobalLogSumExpPool(_Global[Array], function=global_.global_logsumexp_pool):
    """[`global_logsumexp_pool`][jaxpool.global_logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalLogSumExpPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


class GlobalMedianPool(_Global[Array], function=global_.global_median_pool):
    """[`global_median_pool`][jaxpool.global_median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalMedianPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class GlobalFirstPool(_Global[Array], function=global_.global_first_pool):
    """[`global_first_pool`][jaxpool.global_first_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalFirstPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


class GlobalLastPool(_Global[Array], function=global_.global_last_pool):
    """[`global_last_pool`][jaxpool.global_last_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.GlobalLastPool((1, 2))
        >>> layer.apply({}, jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


class SegmentMaxPool(_Segments[Array], function=segments.segment_max_pool):
    """[`segment_max_pool`][jaxpool.segment_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentMaxPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class SegmentMaxPoolWithIndices(_Segments[_Pair], function=segments.segment_max_pool_with_indices):
    """[`segment_max_pool_with_indices`][jaxpool.segment_max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.linen.SegmentMaxPoolWithIndices(2, axis=1)
        >>> y, indices = layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1]))
        >>> y.shape, indices.shape
        ((1, 2, 3), (1, 2, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


class SegmentAvgPool(_WeightedSegments[Array], function=segments.segment_avg_pool):
    """[`segment_avg_pool`][jaxpool.segment_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentAvgPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


class SegmentSumPool(_Segments[Array], function=segments.segment_sum_pool):
    """[`segment_sum_pool`][jaxpool.segment_sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentSumPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


class SegmentMinPool(_Segments[Array], function=segments.segment_min_pool):
    """[`segment_min_pool`][jaxpool.segment_min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentMinPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class SegmentStatsPool(_WeightedSegments[_Pair], function=segments.segment_stats_pool):
    """[`segment_stats_pool`][jaxpool.segment_stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.linen.SegmentStatsPool(2, axis=1)
        >>> mean, std = layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1]))
        >>> mean.shape, std.shape
        ((1, 2, 3), (1, 2, 3))
    """

    _: KW_ONLY
    eps: float = 1e-5
    correction: float = 0


class SegmentLogSumExpPool(_Segments[Array], function=segments.segment_logsumexp_pool):
    """[`segment_logsumexp_pool`][jaxpool.segment_logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentLogSumExpPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


class SegmentGeMPool(_MayLearnP, _Segments[Array], function=segments.segment_gem_pool):
    """[`segment_gem_pool`][jaxpool.segment_gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.linen.SegmentGeMPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


class SegmentMedianPool(_Segments[Array], function=segments.segment_median_pool):
    """[`segment_median_pool`][jaxpool.segment_median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentMedianPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


class SegmentFirstPool(_Segments[Array], function=segments.segment_first_pool):
    """[`segment_first_pool`][jaxpool.segment_first_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentFirstPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


class SegmentLastPool(_Segments[Array], function=segments.segment_last_pool):
    """[`segment_last_pool`][jaxpool.segment_last_pool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.SegmentLastPool(2, axis=1)
        >>> layer.apply({}, jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


class MaxUnpool(_Layer, function=unpool.max_unpool):
    """[`max_unpool`][jaxpool.max_unpool] as a layer.

    Examples:
        >>> layer = jaxpool.linen.MaxUnpool(axes=0)
        >>> layer.apply({}, jnp.ones(2), jnp.array([0, 3]), 4).shape
        (4,)
    """

    _: KW_ONLY
    axes: Ints | None = None

    def __call__(self, y: ArrayLike, indices: ArrayLike, output_shape: OutputShape) -> Array:
        """Returns the shape of `y`, with `output_shape` along the pooled axes."""
        return apply(self, y=y, indices=indices, output_shape=output_shape)


def _is_ours(path: Path, layer: Any) -> bool:
    return isinstance(layer, _Layer)


def layer_gradients(
    loss_fn: Callable[..., Any], *args: Any, select: SelectLayer | None = None
) -> dict[Path, list[LayerGradients]]:
    """The gradients of `loss_fn(*args)` in the input and output of each selected layer.

    `loss_fn` calls `model.apply`. A selected layer that runs inside a transform, such as
    `linen.scan` or `jax.jit`, is a `ValueError`; jit the call to this function instead.

    Args:
        select: `select(path, layer)` chooses among the modules. The default is jaxpool's layers.

    Returns:
        By path, a list with one `(grad_input, grad_output)` pair for each call of the layer, of the
        shapes of its input and output.

    Examples:
        >>> model, x = jaxpool.linen.MaxPool((2, 2)), jnp.ones((1, 8, 8, 3))
        >>> (pair,) = jaxpool.linen.layer_gradients(lambda x: model.apply({}, x).sum(), x)[()]
        >>> pair.grad_input.shape, pair.grad_output.shape
        ((1, 8, 8, 3), (1, 4, 4, 3))
    """
    return linen_models.gradients(loss_fn, args, _is_ours if select is None else select)


def with_backward_hook(
    apply_fn: Callable[..., Any], hook: Hook, *, select: SelectLayer | None = None
) -> Callable[..., Any]:
    """`apply_fn`, such as `model.apply`, with `hook` on each selected layer.

    `hook` is as in [`jaxpool.backward_hook`][]. `select`, and the limit on transforms, are as in
    [`jaxpool.linen.layer_gradients`][].

    Returns:
        A function that is called as `apply_fn` is, and gives the same results.

    Examples:
        >>> model, x = jaxpool.linen.MaxPool((2,)), jnp.ones((2, 1))
        >>> apply = jaxpool.linen.with_backward_hook(model.apply, lambda grad, *_: 4 * grad)
        >>> jax.grad(lambda x: apply({}, x).sum())(x).ravel()
        Array([2., 2.], dtype=float32)
    """
    return linen_models.hooked_apply(apply_fn, hook, _is_ours if select is None else select)
