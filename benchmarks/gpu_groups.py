"""What an H100's compiler makes of the global and segment pools, beside the plain expressions."""

import math
from typing import Any, NamedTuple

import jax

from benchmarks.compiled_cost import FOR_COUNTING, Cost, compile_for, cost_of
from benchmarks.group_formulas import GLOBAL, SEGMENT, Pair
from benchmarks.report import Row

_ELEMENTS, _SEGMENTS, _PADDED = (1_000_000, 64), 20_000, (256, 512, 384)
# How much more than the plain expression a pool may move, and hold, in units of its input.
_ALLOWED = (1.05, 0.01)
# Partial sums and scales are arrays per segment, and each scatter has its array of places.
_EXCEPTIONS = {
    "segment sum": (1.05, 0.05),
    "segment mean": (1.05, 0.03),
    "segment statistics": (1.05, 0.13),
    "segment log-sum-exp": (1.05, 0.06),
    "segment first": (1.05, 0.05),
    "segment last": (1.05, 0.05),
    "segment attention": (1.5, 0.04),
    "padded min": (1.05, 0.03),
}


class Case(NamedTuple):
    name: str
    pair: Pair
    x: Any
    # The ids or the mask, and any static arguments.
    members: Any
    static: tuple[int, ...]


def cases() -> list[Case]:
    def inputs(kind: str, shape: tuple[int, ...]) -> Any:
        x, scores = (jax.ShapeDtypeStruct((*shape[:-1], n), "float32") for n in (shape[-1], 1))
        return (x, scores) if kind == "attention" else x

    ids = jax.ShapeDtypeStruct(_ELEMENTS[:1], "int32")
    mask = jax.ShapeDtypeStruct((*_PADDED[:2], 1), bool)
    return [
        *(
            Case(f"segment {k}", p, inputs(k, _ELEMENTS), ids, (_SEGMENTS,))
            for k, p in SEGMENT.items()
        ),
        *(Case(f"padded {k}", p, inputs(k, _PADDED), mask, ()) for k, p in GLOBAL.items()),
    ]


def _cost(pool: Any, case: Case) -> Cost:
    def both(grad: jax.Array, x: Any, members: jax.Array) -> Any:
        y, pullback = jax.vjp(lambda x: pool(x, members, *case.static), x)
        y, pullback, grad = jax.lax.optimization_barrier((y, pullback, grad))
        return y, pullback(grad)

    y = jax.eval_shape(lambda *arrays: pool(*arrays, *case.static), case.x, case.members)
    compiled = compile_for("H100", both, (y, case.x, case.members), FOR_COUNTING["H100"])
    if "median" in case.name:
        # Neither the rounds of its loop nor those of a sort are counted.
        return Cost(math.nan, compiled.memory_analysis().temp_size_in_bytes)
    return cost_of(compiled)


def measure(case: Case) -> Row:
    """Forward plus backward, in units of the input's size."""
    size = 4 * jax.tree.leaves(case.x)[0].size
    ours, plain = (_cost(pool, case) for pool in case.pair)
    reads, memory = _EXCEPTIONS.get(case.name, _ALLOWED)
    is_over = (ours.moved - plain.moved) / size > reads
    is_over |= (ours.temporary - plain.temporary) / size > memory
    return {
        "case": case.name,
        "inputs moved": ours.moved / size,
        "by plain JAX": plain.moved / size,
        "temporary inputs": ours.temporary / size,
        "in plain JAX": plain.temporary / size,
        "limit": f"+{reads}; +{memory}" + " EXCEEDED" * is_over,
    }
