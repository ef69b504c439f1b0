"""Estimate times on a GPU, count the bytes moved on a GPU or a TPU, and fail past the limits."""

# isort: off
from benchmarks.compiled_cost import TARGETS, compile_both, cost, device

# isort: on
import argparse
import concurrent.futures
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen

import jaxpool
from benchmarks import estimates, formulas, gpu_checkpoints, gpu_groups, gpu_steps
from benchmarks.estimates import DTYPES
from benchmarks.formulas import Pool, bound
from benchmarks.report import Row, size_name, table
from tests.table import CROPPING, EVERY, ONE_WINDOW


class Limit(NamedTuple):
    """The most bytes allowed, as a multiple of the `"floor"` or of the `"peer"`."""

    times: float
    of: str = "peer"


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # One pool, or one for each tie rule; the worst counts.
    ours: list[Pool]
    peer: Pool
    limits: tuple[Limit, Limit]
    is_stem: bool = False


def _both_ties(pool: Callable[..., Any], **options: Any) -> list[Callable[..., Any]]:
    return [functools.partial(pool, ties=ties, **options) for ties in ("split", "first")]


def cases() -> Iterator[Case]:
    tiles = Limit(1.2, "floor"), Limit(1.15)
    # Where windows overlap, a GPU stores each share to save instructions. `estimates` holds those.
    small = Limit(0.5), Limit(2.5)
    large = Limit(0.8), Limit(6)
    for shape, window, limits in [
        ((128, 112, 112, 64), (2, 2, 0), tiles),
        ((128, 96, 96, 64), (3, 3, 0), tiles),
        ((128, 96, 96, 128), (4, 4, 0), tiles),
        ((128, 75, 75, 128), (2, 2, 0), (tiles[0], small[1])),
        ((128, 112, 112, 64), (3, 2, 1), small),
        ((256, 55, 55, 96), (3, 2, 0), small),
        ((128, 28, 28, 256), (3, 1, 1), small),
        # For a TPU, Flax's gradient of a 13x13 window takes minutes to compile.
        ((128, 20, 20, 256), (5, 1, 2), large),
    ]:
        ours = [bound(pool, window) for pool in _both_ties(jaxpool.max_pool)]
        yield Case(
            f"max, {size_name(shape, window)}", shape, ours, bound(linen.max_pool, window), limits
        )

    level = (Limit(1.1),) * 2
    for shape, window, limits in [
        ((128, 112, 112, 64), (2, 2, 0), level),
        ((128, 112, 112, 64), (3, 2, 1), level),
        ((128, 28, 28, 256), (3, 1, 1), level),
        # A GPU takes an axis at a time.
        ((128, 20, 20, 256), (5, 1, 2), (Limit(2.05), Limit(1.1))),
    ]:
        ours, peer = bound(jaxpool.avg_pool, window), bound(linen.avg_pool, window)
        yield Case(f"average, {size_name(shape, window)}", shape, [ours], peer, limits)
    shape, ours = (128, 56, 56, 128), functools.partial(jaxpool.global_avg_pool, axes=(1, 2))
    yield Case(
        f"global average, {size_name(shape)}", shape, [ours], lambda x: x.mean((1, 2)), level
    )

    for shape, axes in [((128, 1024, 1024), (1,)), ((128, 56, 56, 128), (1, 2))]:
        ours, peer = (
            _both_ties(jaxpool.global_max_pool, axes=axes),
            functools.partial(jnp.max, axis=axes),
        )
        yield Case(f"global max, {size_name(shape)}", shape, ours, peer, (Limit(1.25),) * 2)

    shape = (128, 300, 1536)
    # Finding the weights' scale is a pass of its own: 7 arrays are moved for the peer's 5.
    scaled, plain = (Limit(1.42), Limit(1.25)), (Limit(1.2), Limit(1.25))
    for name, pair, weights_of, limits in [
        ("weighted mean", (jaxpool.global_avg_pool, formulas.weighted_mean), jnp.exp, scaled),
        ("statistics", (formulas.our_statistics, formulas.statistics), lambda x: None, plain),
    ]:
        ours, peer = (lambda x, f=f, w=weights_of: f(x, (1,), weights=w(x)) for f in pair)
        yield Case(f"{name}, {size_name(shape)}", shape, [ours], peer, limits)

    smooth = (Limit(1.5),) * 2
    shape = (128, 32, 32, 512)
    ours, peer = (
        functools.partial(f, axes=(1, 2)) for f in (jaxpool.global_gem_pool, formulas.global_gem)
    )
    yield Case(f"global GeM, {size_name(shape)}", shape, [ours], peer, smooth)
    for window in [(2, 2, 0), (3, 2, 1)]:
        shape, ours = (128, 112, 112, 64), bound(jaxpool.lp_pool, window)
        yield Case(
            f"Lp, {size_name(shape, window)}", shape, [ours], formulas.lp(window, 2.0), smooth
        )

    shape, window = (128, 224, 224, 3), (3, 2, 1)
    ours = [bound(pool, window) for pool in _both_ties(jaxpool.max_pool)]
    limits = Limit(0.77), Limit(1.35)
    yield Case(
        f"whole stem, {size_name(shape)}", shape, ours, bound(linen.max_pool, window), limits, True
    )


class _Stem(linen.Module):
    pool: Pool

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.Conv(64, (7, 7), 2, use_bias=False, dtype=x.dtype)(x)
        x = self.pool(linen.relu(linen.GroupNorm(dtype=x.dtype)(x)))
        return linen.Conv(64, (3, 3), use_bias=False, dtype=x.dtype)(x)


def _calls(case: Case, dtype: str) -> Iterator[tuple[Any, ...]]:
    """A function and its arguments for each of our pools, and last for the peer."""
    x = jax.ShapeDtypeStruct(case.shape, dtype)
    for pool in (*case.ours, case.peer):
        if case.is_stem:
            stem = _Stem(pool)
            params = jax.eval_shape(stem.init, jax.random.key(0), x)
            yield lambda params, x, f=stem.apply: f(params, jax.lax.stop_gradient(x)), params, x
        else:
            yield pool, x


def measure(target: str, case: Case, dtype: str) -> Row:
    x = jax.ShapeDtypeStruct(case.shape, dtype)
    *each_rule, peer = (cost(target, *call) for call in _calls(case, dtype))
    ours = max(each_rule)
    floor = 2 * (x.size + jax.eval_shape(case.peer, x).size) * x.dtype.itemsize
    limit = case.limits[TARGETS.index(target)]
    reached = ours.moved / (floor if limit.of == "floor" else peer.moved)
    return {
        "case": case.name,
        "dtype": dtype,
        "MB moved": ours.moved / 1e6,
        "over the floor": "" if case.is_stem else ours.moved / floor,
        "over the peer": ours.moved / peer.moved,
        "limit": f"{limit.times} x {limit.of}" + (" EXCEEDED" if reached > limit.times else ""),
        "temporary MB": ours.temporary / 1e6,
        "peer's temporary MB": peer.temporary / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerators", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["H100"])
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds it")
    parser.add_argument(
        "--every-shape", action="store_true", help="estimate all sixteen, not one for each window"
    )
    args = parser.parse_args()
    counted, timed = (
        [(case, dtype) for case in each for dtype in DTYPES if args.only in case.name]
        for each in (cases(), estimates.cases(every_shape=args.every_shape))
    )
    steps = [(n, dtype) for n in gpu_steps.networks() for dtype in n.dtypes if args.only in n.name]
    normalised = [(n,) for n in gpu_checkpoints.NETWORKS if args.only in n.name]
    groups = [(case,) for case in gpu_groups.cases() if args.only in case.name]
    if not (counted or timed or steps or normalised or groups):
        parser.error(f"--only {args.only!r} matches no case. Try 'max', 'average' or 'step'.")

    print(f"From XLA's compilers, forward plus backward; JAX {jax.__version__}. Nothing is timed.")
    exceeded = 0
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        for target in args.targets:
            device(target)
            tables = {f"Bytes moved on the {target}": (functools.partial(measure, target), counted)}
            if target == "H100":
                tables["Estimated times on an H200"] = estimates.estimate, timed
                tables["Global and segment pools on the H100"] = gpu_groups.measure, groups
                tables["Whole training steps on the H100"] = gpu_steps.measure, steps
                tables["Checkpoints on the H100"] = gpu_checkpoints.measure, normalised
            for title, (row, chosen) in tables.items():
                if rows := list(threads.map(row, *zip(*chosen, strict=True))):
                    print(f"\n### {title}\n\n{table(rows)}", flush=True)
                exceeded += sum("EXCEEDED" in row["limit"] for row in rows)
            if not args.only:
                x = jax.ShapeDtypeStruct((4, 8, 8, 4), "float32")
                compile_pool = functools.partial(compile_both, target)
                pools = list((EVERY | CROPPING | ONE_WINDOW).values())
                compiled = list(threads.map(compile_pool, pools, [x] * len(pools)))
                print(f"\n{len(compiled)} uses of every pool compile, with their gradients.")
    if exceeded:
        sys.exit(f"{exceeded} limits were exceeded.")


if __name__ == "__main__":
    main()
