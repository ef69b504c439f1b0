"""Print jaxpool's speed and memory as ratios, on whatever device JAX has."""

import argparse
import contextlib
import os
import platform
import sys

# Without these, glibc hands large arrays back to the kernel, and page faults swamp the timings.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
}


def main() -> None:
    if sys.platform == "linux" and not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ALLOCATOR)
    # Leave GPU memory for torch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    import flax
    import jax

    from benchmarks import (
        best_peers,
        groups,
        growth,
        irregular,
        measure,
        networks,
        report,
        rolling,
        speed,
        torch_peer,
    )

    suites = {
        "max": speed.max_pooling,
        "avg": speed.average_pooling,
        "global": speed.global_pooling,
        "random": speed.random_shapes,
        "l2": best_peers.l2_pooling,
        "lp": best_peers.lp_pooling,
        "median": best_peers.medians,
        "blur": best_peers.blurring,
        "unpool": best_peers.unpooling,
        "adaptive": best_peers.uneven_adaptive_maxima,
        "3d": best_peers.maxima_in_3d,
        "forward": speed.forward_alone,
        "layouts": speed.other_layouts,
        "segments": groups.segment_pooling,
        "segment-medians": groups.segment_medians,
        "padded": groups.padded_pooling,
        "deviations": rolling.short_deviations,
        "long-deviations": rolling.long_deviations,
        "quantiles": rolling.image_quantiles,
        "rolling-quantiles": rolling.rolling_quantiles,
        "long-medians": rolling.long_medians,
        "modes": rolling.modes,
        "areas": rolling.areas,
        "weights": irregular.weighted_pooling,
        "borders": irregular.periodic_borders,
        "step": networks.training_steps,
        "growth": growth.growth,
        "segment-growth": growth.segment_growth,
        "window-growth": rolling.window_growth,
        "windows": growth.large_windows,
    }
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=8, help="turns for each contender")
    parser.add_argument("--chart", metavar="PNG", help="also draw the max and avg tables")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--torch-python", metavar="PATH", help="time torch under this interpreter, not this one"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if args.chart and not {"max", "avg"} <= set(args.only):
        parser.error("--chart needs both max and avg in --only")

    # A CPU against a GPU would be no contest.
    device, torch = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend()), None
    if device and args.torch_python:
        torch = torch_peer.TorchElsewhere(args.torch_python, device)
    elif device:
        with contextlib.suppress(ImportError):
            torch = torch_peer.Torch(device)
    bench = measure.Bench(args.rounds, args.dtype, torch)

    peer = torch.version if torch else "not available on this device"
    print(f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores;", end=" ")
    print(f"JAX {jax.__version__}, Flax {flax.__version__}, torch {peer}; {args.dtype}")
    results = {}
    for name in args.only:
        rows = list(suites[name](bench))
        results[name] = report.with_mean(rows) if name in ("max", "avg") else rows
        print(f"\n### {suites[name].__doc__}\n\n{report.table(results[name])}", flush=True)
    if args.chart:
        report.chart(results["max"], results["avg"], args.chart)


if __name__ == "__main__":
    main()
