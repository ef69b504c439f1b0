"""Estimate a program's time on an H200 from its machine code, with no GPU.

A kernel takes as long as the largest of four costs. The rates were fitted to timings of max and
average pools under JAX 0.11.2; docs/performance.md gives the error. A loop's body counts once, so
the estimate is too low for reductions and long windows.
"""

# isort: off
from benchmarks.compiled_cost import compile_for

# isort: on
import math
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.hlo import bytes_per_kernel

_PER_MILLISECOND = {"bytes": 4.06e9, "instructions": 27.8e9, "loads": 10.4e9, "blocks": 1.66e6}
_MS_PER_CALL, _MS_PER_KERNEL = 0.024, 0.0015
_TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


def floor_ms(pool: Callable[..., Any], x: Any) -> float:
    """Reading the input and the output's gradient, and writing the other two."""
    moved = 2 * (x.size + jax.eval_shape(pool, x).size) * x.dtype.itemsize
    return _MS_PER_CALL + moved / _PER_MILLISECOND["bytes"]


def estimated_ms(pool: Callable[..., Any], x: Any) -> float:
    """Forward plus backward, as one program, as the benchmark times it."""
    return _MS_PER_CALL + sum(_MS_PER_KERNEL + max(ms.values()) for ms in kernel_costs(pool, x))


def kernel_costs(pool: Callable[..., Any], x: Any) -> Iterator[dict[str, float]]:
    """For each kernel, the milliseconds that each cost alone would take."""

    def both(x: jax.Array, grad: jax.Array) -> Any:
        y, pullback = jax.vjp(pool, x)
        return y, pullback(grad)

    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": "llvm|ptx"}
        compiled = compile_for("H100", both, (x, jax.eval_shape(pool, x)), options)
        (sequence,) = Path(folder).glob("*thunk_sequence.txt")
        launches = re.findall(r"(\S+) grid: \[(.*?)\] threads: \[(.*?)\]", sequence.read_text())
        kernels = _machine_code(Path(folder))
        # This fails on a copy or a library call, which has no code to count.
        for launch, moved in zip(launches, bytes_per_kernel(compiled.as_text()), strict=True):
            blocks, width = (math.prod(map(int, sizes.split(","))) for sizes in launch[1:])
            code = kernels[launch[0].replace(".", "_")]
            loaded = sum(_bytes_loaded(op) for op in code if op.startswith("LDG"))
            costs = moved, blocks * width * len(code), blocks * width * loaded, blocks
            yield {
                k: n / rate for (k, rate), n in zip(_PER_MILLISECOND.items(), costs, strict=True)
            }


def _machine_code(folder: Path) -> dict[str, list[str]]:
    """Each kernel's instructions. They go in one file, since `nvdisasm` is slow to start."""
    binary, sources = folder / "kernels.cubin", sorted(folder.glob("*.ptx"))
    subprocess.run([_TOOLS / "ptxas", "-arch=sm_90a", *sources, "-o", binary], check=True)
    text = subprocess.check_output([_TOOLS / "nvdisasm", "-c", "-ndf", binary], text=True)
    _, *parts = re.split(r"\.section\s+\.text\.(\w+)", text)
    instruction = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d+\s+)?(\S+?)[ ;]")
    return {
        name: [op for op in instruction.findall(code) if op != "NOP"]
        for name, code in zip(parts[::2], parts[1::2], strict=True)
    }


def _bytes_loaded(op: str) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128)\b", op)
    return int(bits[1]) // 8 if bits else 4
