"""Global and segment pools on seeded random shapes, against plain JAX, torch and pandas."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpool
from benchmarks import timing
from benchmarks.cases import between
from benchmarks.group_formulas import GLOBAL, SEGMENT
from benchmarks.measure import Bench, calling, forward_and_backward, on_cpu
from benchmarks.report import Row, against, size_name, with_mean

_IN_TORCH = ("sum", "mean", "max", "min", "statistics", "attention")
# A sort of more, with its gradient, takes the plain median many seconds.
_MOST_SORTED = 500_000


def packings(count: int = 8) -> Iterator[tuple[tuple[int, int], int, bool]]:
    """A shape, its number of segments, and whether the ids are sorted."""
    rng = np.random.default_rng(9)
    for i in range(count):
        channels = between(rng, 4, 256)
        length = between(rng, 1e6, 8e6) // channels
        yield (length, channels), max(2, length // between(rng, 4, 1000)), i % 2 == 1


def _packing_name(shape: tuple[int, ...], count: int, is_sorted: bool) -> str:
    return f"{size_name(shape)} into {count}{', sorted' * is_sorted}"


def _input(bench: Bench, kind: str, shape: tuple[int, ...]) -> Any:
    """Attention has a score for each element, and a softmax up to eight heads of them."""
    if kind == "median":
        shape = (*shape[:-1], max(1, min(shape[-1], _MOST_SORTED // int(np.prod(shape[:-1])))))
    x = bench.input((*shape[:-1], min(shape[-1], 8)) if kind == "softmax" else shape)
    return (x, bench.input((*shape[:-1], 1))) if kind == "attention" else x


def segment_pooling(bench: Bench) -> list[Row]:
    """Segment pools against the plain expression and torch, forward plus backward"""
    rows = []
    for shape, count, is_sorted in packings():
        row: Row = {"case": _packing_name(shape, count, is_sorted)}
        for kind, pair in SEGMENT.items():
            x = _input(bench, kind, shape)
            values = jax.tree.leaves(x)[0]
            ids = jnp.asarray(timing.segment_ids(len(values), count, is_sorted))
            turns = {
                name: forward_and_backward(lambda *a, f=pool, n=count: f(*a, n), x, ids)
                for name, pool in zip(("ours", "JAX"), pair, strict=True)
            }
            if kind in _IN_TORCH:
                turns["torch"] = bench.by_torch(
                    "segments", values, kind, count, is_sorted, channels_first=True
                )
            ms = bench.race(turns)
            row |= {f"{kind} vs {k}": t / ms["ours"] for k, t in ms.items() if k != "ours"}
        rows.append(row)
    return with_mean(rows)


def segment_medians(bench: Bench) -> list[Row]:
    """Segment medians against pandas's `groupby`, forward"""
    import pandas

    rows = []
    for shape, count, is_sorted in packings():
        x = jax.random.normal(jax.random.key(0), shape, bench.dtype)
        ids = timing.segment_ids(len(x), count, is_sorted)
        frame = pandas.DataFrame(np.asarray(x, np.float32))
        ours = jax.jit(functools.partial(jaxpool.segment_median_pool, num_segments=count))
        turns = {
            "ours": calling(ours, x, jnp.asarray(ids)),
            "pandas": calling(lambda f, i: f.groupby(i).median(), frame, ids) if on_cpu() else None,
        }
        rows.append(against(_packing_name(shape, count, is_sorted), bench.race(turns)))
    return with_mean(rows)


def padded_pooling(bench: Bench) -> list[Row]:
    """Global pools of padded sequences against the plain expression, forward plus backward"""
    rng, rows = np.random.default_rng(10), []
    for _ in range(8):
        length, channels = between(rng, 16, 1000), between(rng, 16, 1024)
        shape = (max(2, between(rng, 1e6, 8e6) // (length * channels)), length, channels)
        row: Row = {"case": size_name(shape)}
        for kind, pair in GLOBAL.items():
            x = _input(bench, kind, shape)
            lengths = rng.integers(1, length + 1, (len(jax.tree.leaves(x)[0]), 1, 1))
            mask = jnp.arange(length)[:, None] < lengths
            ours, plain = (forward_and_backward(pool, x, mask) for pool in pair)
            ms = bench.race({"ours": ours, "JAX": plain})
            row[f"{kind} vs JAX"] = ms["JAX"] / ms["ours"]
        rows.append(row)
    return with_mean(rows)
