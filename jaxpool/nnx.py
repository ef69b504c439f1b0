"""Every pool as a Flax NNX layer, and gradient tools for whole NNX models.

A layer is built with its function's own arguments, but for arrays such as `x`, `mask`, `weights`,
`scores` and `segment_ids`, which go to the call. With `learn_p=True`, the Lp and GeM layers store
the exponent itself, in float32, as a parameter named `p`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._arguments.checks import Ints, OutputShape, Padding, Ties
from jaxpool._layers import nnx_base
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
from jaxpool._tools.layers import nnx as nnx_models
from jaxpool._tools.layers.gradients import LayerGradients, Path, SelectLayer
from jaxpool._tools.layers.nnx import Model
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


class _Layer(OfFunction, nnx_base.Layer):
    """A layer whose fields are its function's arguments. A family's base class holds the call."""


@dataclass(eq=False, repr=False)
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


@dataclass(eq=False, repr=False)
class _Adaptive(_Layer, Generic[_Result]):
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None

    def __call__(self, x: ArrayLike) -> _Result:
        """Returns the shape of `x`, with `output_shape` along the pooled axes."""
        return apply(self, x=x)


@dataclass(eq=False, repr=False)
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


@dataclass(eq=False, repr=False)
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
    def __post_init__(self: Any) -> None:
        super().__post_init__()
        if checks.flag("learn_p", self.learn_p):
            self.p = nnx.data(nnx.Param(initial_p(self.p)))

    def _learned(self: Any) -> dict[str, Any]:
        return {"p": self.p[...]} if isinstance(self.p, nnx.Variable) else {}


@dataclass(eq=False, repr=False)
class MaxPool(_Sliding[Array], function=extrema.max_pool):
    """[`max_pool`][jaxpool.max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.MaxPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class MinPool(_Sliding[Array], function=extrema.min_pool):
    """[`min_pool`][jaxpool.min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.MinPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class MaxPoolWithIndices(_Sliding[_Pair], function=extrema.max_pool_with_indices):
    """[`max_pool_with_indices`][jaxpool.max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.nnx.MaxPoolWithIndices((2, 2))
        >>> y, indices = layer(jnp.ones((1, 8, 8, 3)))
        >>> y.shape, indices.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


class SumPool(_Sliding[Array], function=average.sum_pool):
    """[`sum_pool`][jaxpool.sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SumPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """


@dataclass(eq=False, repr=False)
class AvgPool(_WeightedSliding[Array], function=average.avg_pool):
    """[`avg_pool`][jaxpool.avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.AvgPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    count_include_pad: bool = True
    divisor_override: int | None = None


@dataclass(eq=False, repr=False)
class StatsPool(_WeightedSliding[_Pair], function=average.stats_pool):
    """[`stats_pool`][jaxpool.stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.nnx.StatsPool((2, 2))
        >>> mean, std = layer(jnp.ones((1, 8, 8, 3)))
        >>> mean.shape, std.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    eps: float = 0
    correction: float = 0


@dataclass(eq=False, repr=False)
class LpPool(_MayLearnP, _Sliding[Array], function=smooth.lp_pool):
    """[`lp_pool`][jaxpool.lp_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.nnx.LpPool((2, 2), p=3.0, learn_p=True)
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    p: Any = 2.0
    learn_p: bool = False


@dataclass(eq=False, repr=False)
class GeMPool(_MayLearnP, _Sliding[Array], function=smooth.gem_pool):
    """[`gem_pool`][jaxpool.gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.nnx.GeMPool((2, 2), learn_p=True)
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


@dataclass(eq=False, repr=False)
class LogSumExpPool(_Sliding[Array], function=smooth.logsumexp_pool):
    """[`logsumexp_pool`][jaxpool.logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.LogSumExpPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


@dataclass(eq=False, repr=False)
class MedianPool(_Sliding[Array], function=median.median_pool):
    """[`median_pool`][jaxpool.median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.MedianPool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class QuantilePool(_Sliding[Array], function=median.quantile_pool):
    """[`quantile_pool`][jaxpool.quantile_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.QuantilePool((2, 2), q=0.9)
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    q: float
    ties: Ties = "split"


class ModePool(_Sliding[Array], function=mode.mode_pool):
    """[`mode_pool`][jaxpool.mode_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.ModePool((2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3), int)).shape
        (1, 4, 4, 3)
    """


@dataclass(eq=False, repr=False)
class Pool(_Layer, function=custom.pool):
    """[`pool`][jaxpool.pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.Pool(lambda values, valid: values.sum(-1), (2, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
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


@dataclass(eq=False, repr=False)
class BlurPool(_Layer, function=blur.blur_pool):
    """[`blur_pool`][jaxpool.blur_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.BlurPool((3, 3))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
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


@dataclass(eq=False, repr=False)
class AdaptiveAvgPool(_Adaptive[Array], function=adaptive.adaptive_avg_pool):
    """[`adaptive_avg_pool`][jaxpool.adaptive_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.AdaptiveAvgPool((4, 4))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """


class AreaPool(_Adaptive[Array], function=adaptive.area_pool):
    """[`area_pool`][jaxpool.area_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.AreaPool((3, 5))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3, 5, 3)
    """


@dataclass(eq=False, repr=False)
class AdaptiveMaxPool(_Adaptive[Array], function=adaptive.adaptive_max_pool):
    """[`adaptive_max_pool`][jaxpool.adaptive_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.AdaptiveMaxPool((4, 4))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 4, 4, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class AdaptiveMaxPoolWithIndices(
    _Adaptive[_Pair], function=adaptive.adaptive_max_pool_with_indices
):
    """[`adaptive_max_pool_with_indices`][jaxpool.adaptive_max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.nnx.AdaptiveMaxPoolWithIndices((4, 4))
        >>> y, indices = layer(jnp.ones((1, 8, 8, 3)))
        >>> y.shape, indices.shape
        ((1, 4, 4, 3), (1, 4, 4, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


@dataclass(init=False, eq=False, repr=False)
class FractionalMaxPool(_Layer, function=fractional.fractional_max_pool):
    """[`fractional_max_pool`][jaxpool.fractional_max_pool] as a layer.

    Each call draws a key from the `pooling` stream of `rngs`, or its default one, unless it is
    given a `key`.

    Examples:
        >>> layer = jaxpool.nnx.FractionalMaxPool((2, 2), (5, 5), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 5, 5, 3)
    """

    window_shape: Ints
    output_shape: OutputShape
    _: KW_ONLY
    axes: Ints | None = None
    ties: Ties = "split"

    def __init__(
        self,
        window_shape: Ints,
        output_shape: OutputShape,
        *,
        axes: Ints | None = None,
        ties: Ties = "split",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.window_shape, self.output_shape = window_shape, output_shape
        self.axes, self.ties = axes, ties
        self.rngs = nnx_base.pooling_stream(rngs)
        self.__post_init__()

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        """Returns the shape of `x`, with `output_shape` along the pooled axes."""
        return apply(self, x=x, key=nnx_base.key_for_call(key, self.rngs))


@dataclass(eq=False, repr=False)
class GlobalAvgPool(_WeightedGlobal[Array], function=global_.global_avg_pool):
    """[`global_avg_pool`][jaxpool.global_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalAvgPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


@dataclass(eq=False, repr=False)
class GlobalStatsPool(_WeightedGlobal[_Pair], function=global_.global_stats_pool):
    """[`global_stats_pool`][jaxpool.global_stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.nnx.GlobalStatsPool((1, 2))
        >>> mean, std = layer(jnp.ones((1, 8, 8, 3)))
        >>> mean.shape, std.shape
        ((1, 3), (1, 3))
    """

    _: KW_ONLY
    eps: float = 1e-5
    correction: float = 0


@dataclass(eq=False, repr=False)
class GlobalMaxPool(_Global[Array], function=global_.global_max_pool):
    """[`global_max_pool`][jaxpool.global_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalMaxPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class GlobalGeMPool(_MayLearnP, _Global[Array], function=global_.global_gem_pool):
    """[`global_gem_pool`][jaxpool.global_gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.nnx.GlobalGeMPool((1, 2), learn_p=True)
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


@dataclass(eq=False, repr=False)
class GlobalSumPool(_Global[Array], function=global_.global_sum_pool):
    """[`global_sum_pool`][jaxpool.global_sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalSumPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


@dataclass(eq=False, repr=False)
class GlobalMinPool(_Global[Array], function=global_.global_min_pool):
    """[`global_min_pool`][jaxpool.global_min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalMinPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class GlobalLogSumExpPool(_Global[Array], function=global_.global_logsumexp_pool):
    """[`global_logsumexp_pool`][jaxpool.global_logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalLogSumExpPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


@dataclass(eq=False, repr=False)
class GlobalMedianPool(_Global[Array], function=global_.global_median_pool):
    """[`global_median_pool`][jaxpool.global_median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalMedianPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class GlobalFirstPool(_Global[Array], function=global_.global_first_pool):
    """[`global_first_pool`][jaxpool.global_first_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalFirstPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


@dataclass(eq=False, repr=False)
class GlobalLastPool(_Global[Array], function=global_.global_last_pool):
    """[`global_last_pool`][jaxpool.global_last_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.GlobalLastPool((1, 2))
        >>> layer(jnp.ones((1, 8, 8, 3))).shape
        (1, 3)
    """


@dataclass(eq=False, repr=False)
class SegmentMaxPool(_Segments[Array], function=segments.segment_max_pool):
    """[`segment_max_pool`][jaxpool.segment_max_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentMaxPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class SegmentMaxPoolWithIndices(_Segments[_Pair], function=segments.segment_max_pool_with_indices):
    """[`segment_max_pool_with_indices`][jaxpool.segment_max_pool_with_indices] as a layer.

    A call gives `(y, indices)`.

    Examples:
        >>> layer = jaxpool.nnx.SegmentMaxPoolWithIndices(2, axis=1)
        >>> y, indices = layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1]))
        >>> y.shape, indices.shape
        ((1, 2, 3), (1, 2, 3))
    """

    _: KW_ONLY
    ties: Ties = "first"


@dataclass(eq=False, repr=False)
class SegmentAvgPool(_WeightedSegments[Array], function=segments.segment_avg_pool):
    """[`segment_avg_pool`][jaxpool.segment_avg_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentAvgPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


@dataclass(eq=False, repr=False)
class SegmentSumPool(_Segments[Array], function=segments.segment_sum_pool):
    """[`segment_sum_pool`][jaxpool.segment_sum_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentSumPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


@dataclass(eq=False, repr=False)
class SegmentMinPool(_Segments[Array], function=segments.segment_min_pool):
    """[`segment_min_pool`][jaxpool.segment_min_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentMinPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class SegmentStatsPool(_WeightedSegments[_Pair], function=segments.segment_stats_pool):
    """[`segment_stats_pool`][jaxpool.segment_stats_pool] as a layer.

    A call gives `(mean, std)`.

    Examples:
        >>> layer = jaxpool.nnx.SegmentStatsPool(2, axis=1)
        >>> mean, std = layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1]))
        >>> mean.shape, std.shape
        ((1, 2, 3), (1, 2, 3))
    """

    _: KW_ONLY
    eps: float = 1e-5
    correction: float = 0


@dataclass(eq=False, repr=False)
class SegmentLogSumExpPool(_Segments[Array], function=segments.segment_logsumexp_pool):
    """[`segment_logsumexp_pool`][jaxpool.segment_logsumexp_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentLogSumExpPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    sharpness: Any = 1.0


@dataclass(eq=False, repr=False)
class SegmentGeMPool(_MayLearnP, _Segments[Array], function=segments.segment_gem_pool):
    """[`segment_gem_pool`][jaxpool.segment_gem_pool] as a layer, with an optional `learn_p`.

    Examples:
        >>> layer = jaxpool.nnx.SegmentGeMPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    p: Any = 3.0
    eps: float = 1e-6
    learn_p: bool = False


@dataclass(eq=False, repr=False)
class SegmentMedianPool(_Segments[Array], function=segments.segment_median_pool):
    """[`segment_median_pool`][jaxpool.segment_median_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentMedianPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """

    _: KW_ONLY
    ties: Ties = "split"


@dataclass(eq=False, repr=False)
class SegmentFirstPool(_Segments[Array], function=segments.segment_first_pool):
    """[`segment_first_pool`][jaxpool.segment_first_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentFirstPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


@dataclass(eq=False, repr=False)
class SegmentLastPool(_Segments[Array], function=segments.segment_last_pool):
    """[`segment_last_pool`][jaxpool.segment_last_pool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.SegmentLastPool(2, axis=1)
        >>> layer(jnp.ones((1, 4, 3)), jnp.array([0, 0, 1, -1])).shape
        (1, 2, 3)
    """


@dataclass(eq=False, repr=False)
class MaxUnpool(_Layer, function=unpool.max_unpool):
    """[`max_unpool`][jaxpool.max_unpool] as a layer.

    Examples:
        >>> layer = jaxpool.nnx.MaxUnpool(axes=0)
        >>> layer(jnp.ones(2), jnp.array([0, 3]), 4).shape
        (4,)
    """

    _: KW_ONLY
    axes: Ints | None = None

    def __call__(self, y: ArrayLike, indices: ArrayLike, output_shape: OutputShape) -> Array:
        """Returns the shape of `y`, with `output_shape` along the pooled axes."""
        return apply(self, y=y, indices=indices, output_shape=output_shape)


def _is_ours(path: Path, layer: Any) -> bool:
    return isinstance(layer, nnx_base.Layer)


def layer_gradients(
    loss_fn: Callable[..., Any], model: nnx.Module, *args: Any, select: SelectLayer | None = None
) -> dict[Path, list[LayerGradients]]:
    """The gradients of `loss_fn(model, *args)` in the input and output of each selected layer.

    The model is left as it was, its statistics and random keys too. A selected layer that runs
    inside a transform, such as `nnx.scan`, is a `ValueError`.

    Args:
        select: `select(path, layer)` chooses among the modules. The default is jaxpool's layers.

    Returns:
        By path, a list with one `(grad_input, grad_output)` pair for each call of the layer, of the
        shapes of its input and output.

    Examples:
        >>> model, x = nnx.Sequential(jaxpool.nnx.MaxPool((2, 2))), jnp.ones((1, 8, 8, 3))
        >>> (pair,) = jaxpool.nnx.layer_gradients(lambda model: model(x).sum(), model)["layers", 0]
        >>> pair.grad_input.shape, pair.grad_output.shape
        ((1, 8, 8, 3), (1, 4, 4, 3))
    """
    return nnx_models.gradients(loss_fn, model, args, _is_ours if select is None else select)


def with_backward_hook(model: Model, hook: Hook, *, select: SelectLayer | None = None) -> Model:
    """A model that shares its variables with `model`, and has `hook` on each selected layer.

    `hook` is as in [`jaxpool.backward_hook`][], and `select` as in
    [`jaxpool.nnx.layer_gradients`][].

    Returns:
        A model that is called as `model` is, and gives the same results.

    Examples:
        >>> model, x = nnx.Sequential(jaxpool.nnx.MaxPool((2,))), jnp.ones((2, 1))
        >>> hooked = jaxpool.nnx.with_backward_hook(model, lambda grad, *_: 4 * grad)
        >>> jax.grad(lambda x: hooked(x).sum())(x).ravel()
        Array([2., 2.], dtype=float32)
    """
    return nnx_models.hooked_model(model, hook, _is_ours if select is None else select)
