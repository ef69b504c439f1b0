"""Compile for a GPU or TPU that is not there, and count what the compiled program moves.

Import this before JAX, in the environment that `make accelerators` or `make tpu-counts` sets up.
Only one process at a time can load libtpu.

Pooling is bound by memory, so bytes moved predict time. They are not a timing: a kernel counts as
reading each operand once and whole, and neither caches nor arithmetic count.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.update(
    JAX_PLATFORMS="cpu",
    # Without this, libtpu asks a cloud's metadata server where it is.
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
)

import jax
from jax.experimental import topologies

from benchmarks.hlo import bytes_per_kernel

TARGETS = ("H100", "v5e")
# The kernels and their buffers are settled before LLVM runs, so a count needs no optimised code.
FOR_COUNTING = {"H100": {"xla_backend_optimization_level": 0}, "v5e": {}}

_H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 }
runtime_version { major: 13 }
"""


class Cost(NamedTuple):
    moved: int
    temporary: int


@functools.cache
def device(target: str) -> Any:
    if target == "H100":
        found = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    else:
        found = topologies.get_topology_desc(f"{target}:2x2", "tpu")
    return found.devices[0]


def compile_both(target: str, fn: Callable[..., Any], *args: Any, options: Any = None) -> Any:
    """Forward and backward, with a barrier between them, as the rest of a network would be."""

    def both(grad: jax.Array, *args: Any) -> Any:
        y, pullback = jax.vjp(fn, *args)
        y, pullback, grad = jax.lax.optimization_barrier((y, pullback, grad))
        return y, pullback(grad)

    return compile_for(target, both, (jax.eval_shape(fn, *args), *args), options)


def compile_for(target: str, fn: Callable[..., Any], args: Any, options: Any = None) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device(target))
    placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(fn, keep_unused=True).lower(*placed).compile(options)


def cost(target: str, fn: Callable[..., Any], *args: Any) -> Cost:
    return cost_of(compile_both(target, fn, *args, options=FOR_COUNTING[target]))


def cost_of(compiled: Any) -> Cost:
    moved = sum(bytes_per_kernel(compiled.as_text()))
    return Cost(moved, compiled.memory_analysis().temp_size_in_bytes)
