"""The other pools, each against its best peer, on chosen shapes and on seeded random ones."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

import jaxpool
from benchmarks import formulas
from benchmarks.cases import FEW_CASES, Case, random_cases, random_volumes
from benchmarks.formulas import bound
from benchmarks.measure import Bench, calling, forward_and_backward, on_cpu
from benchmarks.report import Row, against, size_name, with_mean


def _cases(seed: int, *, is_padded: bool = True) -> list[Case]:
    cases = [*list(FEW_CASES.values())[:3], FEW_CASES["Few channels"], *random_cases(8, seed)]
    return [(shape, (size, stride, pad * is_padded)) for shape, (size, stride, pad) in cases]


def medians(bench: Bench) -> Iterator[Row]:
    """Medians at a stride of 1 with reflected borders: forward, and forward plus backward"""
    rng = np.random.default_rng(1)
    cases = [((1, 512, 512, 3), size) for size in (3, 5, 7)]
    cases += [((1, 512, 512, 1), size) for size in (5, 9, 15, 31)]
    cases += [((8, 56, 56, 64), 3), ((1, 256, 256, 3), 31)]
    cases += [
        ((1, *rng.integers(100, 300, 2).tolist(), int(rng.integers(1, 9))), size)
        for size in (3, 5, 11, 21)
    ]
    for shape, size in cases:
        x = bench.input(shape)
        pool = bound(jaxpool.median_pool, (size, 1, size // 2), pad_mode="reflect")
        scipy = functools.partial(ndimage.median_filter, size=(1, size, size, 1), mode="mirror")
        is_for_scipy = on_cpu() and x.dtype == np.float32
        forward = bench.race(
            {
                "ours": calling(jax.jit(pool), x),
                "SciPy": calling(scipy, np.asarray(x)) if is_for_scipy else None,
            }
        )
        both = bench.race(
            {
                "ours": forward_and_backward(pool, x),
                "torch": bench.by_torch("median", x, size) if size <= 5 else None,
            }
        )
        yield {
            "case": size_name(shape, (size,)),
            "forward ms": forward["ours"],
            "forward vs SciPy": forward["SciPy"] / forward["ours"],
            "both ms": both["ours"],
            "both vs torch": both["torch"] / both["ours"],
        }


def l2_pooling(bench: Bench) -> list[Row]:
    """Lp pooling at p = 2 against the plain formula over our average, forward plus backward"""
    rows = []
    for shape, window in _cases(seed=2):
        pools = {"ours": bound(jaxpool.lp_pool, window), "formula": formulas.l2(window)}
        x = bench.input(shape)
        ms = bench.race({name: forward_and_backward(pool, x) for name, pool in pools.items()})
        rows.append(against(size_name(shape, window), ms))
    return with_mean(rows)


def lp_pooling(bench: Bench) -> list[Row]:
    """Lp pooling at other powers, forward plus backward; torch's `p` is never learned"""
    rows = []
    for shape, window in _cases(seed=3, is_padded=False):
        x, pool = bench.input(shape), functools.partial(bound, jaxpool.lp_pool, window)
        turns = {
            "3": forward_and_backward(pool(p=3), x),
            "2.5": forward_and_backward(pool(p=2.5), x),
            "learned": forward_and_backward(
                lambda both, pool=pool: pool(p=both[1])(both[0]), (x, jnp.float32(2.5))
            ),
            "torch 3": bench.by_torch("lp_pool2d", x, 3, *window[:2]),
            "torch": bench.by_torch("lp_pool2d", x, 2.5, *window[:2]),
        }
        ms = bench.race(turns)
        rows.append(
            {
                "case": size_name(shape, window),
                "p = 2.5 ms": ms["2.5"],
                "p = 3 vs torch": ms["torch 3"] / ms["3"],
                "p = 2.5 vs torch": ms["torch"] / ms["2.5"],
                "learned 2.5 vs torch": ms["torch"] / ms["learned"],
            }
        )
    return with_mean(rows)


def blurring(bench: Bench) -> list[Row]:
    """Blur against torch's pad and depthwise convolution, forward plus backward"""
    chosen = [((8, 56, 56, 128), 3, 2), ((8, 112, 112, 64), 5, 2), ((16, 224, 224, 3), 3, 2)]
    rows = []
    for shape, size, stride in chosen + [(s, *w[:2]) for s, w in random_cases(4, seed=4)]:
        x = bench.input(shape)
        pool = functools.partial(jaxpool.blur_pool, window_shape=(size, size), strides=stride)
        turns = {
            "ours": forward_and_backward(pool, x),
            "torch": bench.by_torch("blur", x, size, stride),
        }
        rows.append(against(size_name(shape, (size, stride)), bench.race(turns)))
    return with_mean(rows)


def unpooling(bench: Bench) -> list[Row]:
    """Max pooling with indices and then unpooling, forward plus backward"""
    rows = []
    for shape, window in _cases(seed=5):
        x = bench.input(shape)
        turns = {
            "ours": forward_and_backward(formulas.pool_and_unpool(window, jaxpool.max_unpool), x),
            "torch": bench.by_torch("pool_and_unpool", x, *window),
        }
        rows.append(against(size_name(shape, window), bench.race(turns)))
    return with_mean(rows)


def uneven_adaptive_maxima(bench: Bench) -> list[Row]:
    """Uneven adaptive max pooling, forward plus backward; the mean is of the last 20"""
    chosen = [((8, 53, 53, 256), 7), ((16, 30, 45, 64), 7), ((16, 45, 45, 64), 6)]
    rows = []
    for shape, count in chosen + [(s, 4 + w[0]) for s, w in random_cases(20, seed=16)]:
        x = bench.input(shape)
        pool = functools.partial(jaxpool.adaptive_max_pool, output_shape=(count, count))
        turns = {
            "ours": forward_and_backward(pool, x),
            "torch": bench.by_torch("adaptive_max_pool2d", x, count),
        }
        rows.append(against(f"{size_name(shape)} to {count}", bench.race(turns)))
    return with_mean(rows, start=len(chosen))


def maxima_in_3d(bench: Bench) -> list[Row]:
    """3-D max pooling, forward plus backward; the mean is of the last 16"""
    chosen = [((2, 16, 56, 56, 64), window) for window in [(2, 2, 0), (3, 2, 1), (3, 1, 1)]]
    rows = []
    for shape, (size, stride, pad) in [*chosen, *random_volumes(16, seed=17)]:
        x = bench.input(shape)
        pool = functools.partial(
            jaxpool.max_pool, window_shape=(size,) * 3, strides=stride, padding=pad
        )
        turns = {
            "ours": forward_and_backward(pool, x),
            "torch": bench.by_torch("max_pool3d", x, size, stride, pad),
        }
        rows.append(against(size_name(shape, (size, stride, pad)), bench.race(turns)))
    return with_mean(rows, start=len(chosen))
