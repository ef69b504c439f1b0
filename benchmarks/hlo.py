"""The bytes that each kernel of a compiled program reads and writes, from its text."""

import math
import re
from collections.abc import Iterator

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, |$)")
_NAMING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
# A TPU fetches operands into fast memory ahead of the kernel that is counted as reading them.
_PREFETCHING = {"copy-start", "copy-done", "slice-start", "slice-done"}


def bytes_per_kernel(hlo: str) -> Iterator[int]:
    sizes = {}
    for line in hlo[hlo.index("\nENTRY") :].split("\n}")[0].splitlines()[2:]:
        name, shape, op, operands = _INSTRUCTION.match(line).groups()
        if op in ("while", "conditional", "call"):
            raise NotImplementedError(f"The kernels inside {name} would go uncounted.")
        sizes[name] = _bytes(shape)
        if op not in _NAMING | _PREFETCHING and "ConcatBitcast" not in line:
            read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
            yield sizes[name] + (sizes[name] if op == "slice" else read)


def _bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        math.prod(int(n) for n in lengths.split(",") if n) * int(bits or 8) // 8
        for bits, lengths in arrays
    )
