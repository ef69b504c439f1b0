"""How time, memory and compilation grow."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxpool
from benchmarks import timing
from benchmarks.cases import CASES
from benchmarks.formulas import bound
from benchmarks.group_formulas import SEGMENT
from benchmarks.measure import Bench, compile_both, forward_and_backward
from benchmarks.report import Row


def _bytes(compiled: Any) -> int:
    usage = compiled.memory_analysis()
    return usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes


def _grown(case: str, bench: Bench, *contenders: tuple[Callable[..., Any], tuple[int, ...]]) -> Row:
    return compared(case, bench, *((pool, bench.input(shape)) for pool, shape in contenders))


def compared(case: str, bench: Bench, small: tuple[Any, ...], large: tuple[Any, ...]) -> Row:
    """Each is a pool and its arguments."""
    ms = bench.race({"small": forward_and_backward(*small), "large": forward_and_backward(*large)})
    memory = _bytes(compile_both(*large)) / _bytes(compile_both(*small))
    return {"case": case, "time ratio": ms["large"] / ms["small"], "memory ratio": memory}


def growth(bench: Bench) -> Iterator[Row]:
    """Growth of max pooling, forward plus backward"""
    for case in ("VGG", "ResNet stem"):
        shape, window = CASES[case]
        pool = bound(jaxpool.max_pool, window)
        yield _grown(f"{case}, batch 8 to 80", bench, (pool, shape), (pool, (80, *shape[1:])))
        yield _grown(f"{case}, 112x112 to 354x354", bench, (pool, shape), (pool, (8, 354, 354, 64)))
    pools = (functools.partial(jaxpool.max_pool, window_shape=(k,), strides=1) for k in (31, 1001))
    yield _grown(
        "1-D, 8x16000x32, stride 1, 31 to 1,001 taps",
        bench,
        *((pool, (8, 16000, 32)) for pool in pools),
    )


def segment_growth(bench: Bench) -> Iterator[Row]:
    """Segment pools, from a million elements of 4 channels to ten million, forward plus backward"""

    def call(kind: str, length: int) -> tuple[Any, ...]:
        """One segment holds half of the elements, and the others ten each."""
        x, pool = bench.input((length, 4)), SEGMENT[kind][0]
        count = len(x) // 20
        ids = jnp.maximum(timing.segment_ids(len(x), 2 * count, is_sorted=True) - count, 0)
        return lambda *a: pool(*a, count), (x, x[:, :1]) if kind == "attention" else x, ids

    for kind in SEGMENT:
        yield compared(kind, bench, call(kind, 10**6), call(kind, 10**7))


def large_windows(bench: Bench) -> Iterator[Row]:
    """Large windows on 8x224x224x32, forward plus backward"""
    x = jax.ShapeDtypeStruct((8, 224, 224, 32), "float32")
    pools = {
        f"{name} {size}/{stride}/{pad}": bound(getattr(jaxpool, name), (size, stride, pad))
        for name in ("max_pool", "avg_pool", "lp_pool")
        for size, stride, pad in [(224, 224, 0), (16, 1, 8), (31, 1, 15), (223, 1, 111)]
    }
    pools |= {
        f"{name} to {n}": functools.partial(getattr(jaxpool, name), output_shape=(n, n))
        for name in ("adaptive_max_pool", "adaptive_avg_pool")
        for n in (7, 100)
    }
    for case, pool in pools.items():
        seconds = []
        for _ in range(min(bench.rounds, 2)):
            jax.clear_caches()
            start = time.perf_counter()
            compiled = compile_both(pool, x)
            seconds.append(time.perf_counter() - start)
        temporary = compiled.memory_analysis().temp_size_in_bytes / (4 * x.size)
        yield {
            "case": case,
            "seconds to trace and compile": min(seconds),
            "temporary memory over input": temporary,
        }
