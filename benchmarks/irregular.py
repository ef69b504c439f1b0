"""Weights and borders, against what people write without jaxpool."""

from collections.abc import Iterator

import jax.numpy as jnp
from flax import linen

import jaxpool
from benchmarks import formulas
from benchmarks.cases import CASES, random_cases
from benchmarks.measure import Bench, forward_and_backward
from benchmarks.report import Row, against, size_name, with_mean


def weighted_pooling(bench: Bench) -> list[Row]:
    """Weighted and statistics pools against the plain `jnp` expression, forward plus backward"""
    chosen = [((32, 300, 768), (1,), False), ((16, 32, 32, 256), (1, 2), False)]
    # Sequences with their channels last or first, and weights per frame or per element.
    drawn = [
        ((batch, height * width, channels), (1,), i % 4 > 1)
        if i % 2
        else ((batch, channels, height * width), (2,), i % 4 > 1)
        for i, ((batch, height, width, channels), _) in enumerate(random_cases(8, seed=8))
    ]
    rows = []
    for shape, axes, per_channel in chosen + drawn:
        x = bench.input(shape)
        channels = [axis for axis in range(1, x.ndim) if axis not in axes]
        weights = 1 + (x if per_channel else x.mean(channels, keepdims=True))
        row: Row = {
            "case": f"{size_name(shape)}, weights {size_name((shape[0], *weights.shape[1:]))}"
        }
        for kind, pair, given in [
            ("weighted mean", (jaxpool.global_avg_pool, formulas.weighted_mean), (x, weights)),
            ("statistics", (formulas.our_statistics, formulas.statistics), (x, None)),
            ("weighted statistics", (formulas.our_statistics, formulas.statistics), (x, weights)),
        ]:
            ours, plain = (
                forward_and_backward(lambda a, f=f, axes=axes: f(a[0], axes, weights=a[1]), given)
                for f in pair
            )
            ms = bench.race({"ours": ours, "jnp": plain})
            row |= {f"{kind} ms": ms["ours"], f"{kind} vs jnp": ms["jnp"] / ms["ours"]}
        rows.append(row)
    return with_mean(rows)


def periodic_borders(bench: Bench) -> Iterator[Row]:
    """Periodic borders against `jnp.pad` and Flax's pool, forward plus backward"""
    for case in ("ResNet stem", "Inception"):
        shape, (size, stride, pad) = CASES[case]
        x, widths = bench.input(shape), ((0, 0), (pad, pad), (pad, pad), (0, 0))
        for name in ("max_pool", "avg_pool"):
            ours = formulas.bound(getattr(jaxpool, name), (size, stride, pad), pad_mode="wrap")
            flax = formulas.bound(getattr(linen, name), (size, stride, 0))
            turns = {
                "ours": forward_and_backward(ours, x),
                "Flax": forward_and_backward(
                    lambda x, flax=flax, widths=widths: flax(jnp.pad(x, widths, "wrap")), x
                ),
            }
            yield against(f"{name}, {case}", bench.race(turns))
