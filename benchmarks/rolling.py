"""Rolling statistics, quantiles, modes and areas on seeded random shapes, against their peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from scipy import ndimage

import jaxpool
from benchmarks.cases import between
from benchmarks.growth import compared
from benchmarks.measure import Bench, calling, forward_and_backward, on_cpu
from benchmarks.report import Row, against, size_name, with_mean

_SHAPES = 6


def _noise(bench: Bench, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, bench.dtype)


def _forward(bench: Bench, pool: Callable[..., Any], x: Any, peer: Callable[[], Any]) -> Any:
    """The peers run on a CPU, so elsewhere they are left out."""
    turns = {"ours": calling(jax.jit(pool), x), "peer": calling(peer) if on_cpu() else None}
    return bench.race(turns)


def _rolling(
    bench: Bench, seed: int, series: int, near: int, ours: Any, theirs: Callable[[Any], Any]
) -> list[Row]:
    """As in pandas, there is a window that ends at each element."""
    import pandas

    rng, rows = np.random.default_rng(seed), []
    for _ in range(_SHAPES):
        shape, size = (between(rng, 1e4, 5e4), series), between(rng, near * 0.8, near * 1.25)
        x = _noise(bench, shape)
        windows = pandas.DataFrame(np.asarray(x, np.float32)).rolling(size, min_periods=1)
        pool = functools.partial(ours, window_shape=(size,), strides=1, padding="CAUSAL")
        ms = _forward(bench, pool, x, functools.partial(theirs, windows))
        rows.append(against(size_name(shape, (size,)), ms))
    return with_mean(rows)


def _deviation(x: jax.Array, **window: Any) -> jax.Array:
    return jaxpool.stats_pool(x, **window, correction=1)[1]


def short_deviations(bench: Bench) -> list[Row]:
    """Rolling deviations of 32 series against pandas, forward: windows near 20"""
    return _rolling(bench, 20, 32, 20, _deviation, lambda windows: windows.std())


def long_deviations(bench: Bench) -> list[Row]:
    """Rolling deviations of 32 series against pandas, forward: windows near 500"""
    return _rolling(bench, 21, 32, 500, _deviation, lambda windows: windows.std())


def rolling_quantiles(bench: Bench) -> list[Row]:
    """Rolling quantiles of 8 series against pandas, forward: windows near 60, at 0.9"""
    pool = functools.partial(jaxpool.quantile_pool, q=0.9)
    return _rolling(bench, 22, 8, 60, pool, lambda windows: windows.quantile(0.9))


def image_quantiles(bench: Bench) -> list[Row]:
    """Quantiles of images against `scipy.ndimage` and our median, forward, with mirrored borders"""
    rng, rows = np.random.default_rng(23), []
    for i in range(_SHAPES):
        size, q = 3 + i % 3, round(rng.uniform(0.05, 0.95), 2)
        shape = (between(rng, 150, 500), between(rng, 150, 500), between(rng, 1, 8))
        x, window = _noise(bench, shape), ((size, size), 1, "SAME_LOWER")
        peer = functools.partial(ndimage.percentile_filter, size=(size, size, 1), mode="mirror")
        pools = {
            "ours": functools.partial(jaxpool.quantile_pool, q=q),
            "median": jaxpool.median_pool,
        }
        turns: dict[str, Any] = {
            name: calling(jax.jit(lambda x, f=pool, w=window: f(x, *w, pad_mode="reflect")), x)
            for name, pool in pools.items()
        }
        turns["SciPy"] = calling(peer, np.asarray(x, np.float32), 100 * q) if on_cpu() else None
        rows.append(against(f"{size_name(shape, (size,))}, at {q}", bench.race(turns)))
    return with_mean(rows)


def long_medians(bench: Bench) -> Iterator[Row]:
    """Long medians of one series against `scipy.ndimage`, forward"""
    x = _noise(bench, (100_000,))
    for size in (21, 251, 1001):
        window = {"window_shape": size, "strides": 1, "padding": size // 2, "axes": 0}
        pool = functools.partial(jaxpool.median_pool, **window, pad_mode="reflect")
        peer = functools.partial(
            ndimage.median_filter, np.asarray(x, np.float32), size, mode="mirror"
        )
        yield against(size_name(x.shape, (size,)), _forward(bench, pool, x, peer))


def modes(bench: Bench) -> list[Row]:
    """Modes of 2x2x2 blocks of uint32 labels against `scipy.stats.mode`, forward"""

    def by_scipy(volume: np.ndarray) -> Any:
        a, b, c = (n // 2 for n in volume.shape)
        blocks = volume.reshape(a, 2, b, 2, c, 2).transpose(0, 2, 4, 1, 3, 5)
        return scipy.stats.mode(blocks.reshape(a, b, c, 8), -1)

    rng, rows = np.random.default_rng(24), []
    for _ in range(_SHAPES):
        shape = tuple(2 * between(rng, 25, 80) for _ in range(3))
        volume = rng.integers(0, between(rng, 3, 100), shape, np.uint32)
        pool = functools.partial(jaxpool.mode_pool, window_shape=2, axes=(0, 1, 2))
        ms = _forward(bench, pool, jnp.asarray(volume), functools.partial(by_scipy, volume))
        rows.append(against(size_name(shape), ms))
    return with_mean(rows)


def _overlaps(length: int, count: int) -> np.ndarray:
    starts, places = np.arange(count)[:, None] * length / count, np.arange(length)
    overlaps = np.minimum(places + 1, starts + length / count) - np.maximum(places, starts)
    return overlaps.clip(0) * count / length


def _by_matrices(x: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.einsum("ih,nhwc,jw->nijc", rows, x, columns, precision="highest")


def areas(bench: Bench) -> list[Row]:
    """Area means against two dense matrices, forward plus backward"""
    rng, rows = np.random.default_rng(25), []
    for i in range(_SHAPES + 2):
        channels = between(rng, 8, 64) if i % 2 else 3
        lengths = [between(rng, 100, 600) for _ in range(2)]
        counts = [between(rng, n / 5, n * 1.2) for n in lengths]
        x = bench.input(
            (max(1, 4_000_000 // (channels * lengths[0] * lengths[1])), *lengths, channels)
        )
        matrices = [
            jnp.asarray(_overlaps(*pair), x.dtype) for pair in zip(lengths, counts, strict=True)
        ]
        turns = {
            "ours": forward_and_backward(
                functools.partial(jaxpool.area_pool, output_shape=counts), x
            ),
            "matrices": forward_and_backward(_by_matrices, x, *matrices),
        }
        rows.append(
            against(f"{size_name(x.shape)} to {size_name(tuple(counts))}", bench.race(turns))
        )
    return with_mean(rows)


def window_growth(bench: Bench) -> Iterator[Row]:
    """From 32 taps to 1,000, on 30000x32 at a stride of 1, forward plus backward"""
    pools: dict[str, Callable[..., jax.Array]] = {
        "sum": jaxpool.sum_pool,
        "weighted mean": lambda x, **window: jaxpool.avg_pool(x, **window, weights=x[:, :1] + 1),
        "deviation": _deviation,
    }
    x = bench.input((30_000, 32))
    for name, pool in pools.items():
        short, long = (functools.partial(pool, window_shape=(n,), strides=1) for n in (32, 1000))
        yield compared(name, bench, (short, x), (long, x))
