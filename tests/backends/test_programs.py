"""What the program for each platform holds, where no input could show it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import EVERY, tied, value_and_gradient

import jaxpool
from benchmarks.hlo import bytes_per_kernel

X = jax.ShapeDtypeStruct((4, 8, 8, 4), np.float32)
MAXIMA = ["max 2/2", "max 3/2/1", "max 3/1 first", "max masked", "adaptive max", "global max"]


def training(pool, platform):
    traced = jax.jit(lambda x: value_and_gradient(pool, jnp.sin(x))).trace(X)
    return traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("name", ["max 2/2", "max 3/2/1", "max 3/1 first", "min", "avg", "lp"])
def test_the_training_pass_for_cuda_holds_a_reduce_window(name):
    forward = jax.jit(lambda x: jax.vjp(EVERY[name], x))
    flat = jax.jit(lambda x: jax.tree.leaves(forward(x)))
    assert "reduce_window" in jax.export.export(flat, platforms=["cuda"])(X).mlir_module()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", ["max 2/2", "max 3/2/1", "avg", "lp"])
def test_the_plain_forward_pass_holds_a_reduce_window(name, platform):
    assert (
        "reduce_window"
        in jax.export.export(jax.jit(EVERY[name]), platforms=[platform])(X).mlir_module()
    )


def readers(value, functions):
    """The operations that read `value`, looking through calls. A branch counts as one."""
    for use in value.uses:
        op = outer = use.owner.operation
        while outer.name not in ("stablehlo.case", "func.func"):
            outer = outer.parent
        if outer.name == "stablehlo.case":
            yield outer.name
        elif op.name == "func.call":
            body = functions[op.attributes["callee"].value].regions[0].blocks[0]
            yield from readers(body.arguments[use.operand_number], functions)
        else:
            yield op.name


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", MAXIMA)
def test_winners_are_found_in_one_stored_input(name, platform):
    """Else XLA may compute the input twice, round it in two ways, and find no winner."""
    module = training(EVERY[name], platform).compiler_ir()
    functions = {f.attributes["sym_name"].value: f for f in module.body.operations}
    (producer,) = (
        op
        for op in functions["main"].regions[0].blocks[0].operations
        if op.operation.name == "stablehlo.sine"
    )
    # A CPU fused through barriers before this version, though never into a branch.
    needs_branch = platform == "cpu" and jax.__version_info__ < (0, 11, 2)
    fence = "stablehlo.case" if needs_branch else "stablehlo.optimization_barrier"
    assert set(readers(producer.result, functions)) == {fence}


@pytest.mark.parametrize(
    "name", ["max_pool", "avg_pool", "lp_pool", "logsumexp_pool", "median_pool", "global_avg_pool"]
)
def test_a_mask_that_is_closed_over_is_not_constant_folded(name):
    mask = tied((1, 61, 61, 1)) > 0
    window = {"axes": (1, 2)} | ({} if "global" in name else {"window_shape": 3, "strides": 2})
    pool = functools.partial(getattr(jaxpool, name), mask=mask, **window)

    def step(x):
        y, pullback = jax.vjp(pool, x)
        return pool(x), pullback(y)

    program = jax.jit(step).lower(jax.ShapeDtypeStruct((2, 61, 61, 3), np.float32)).compile()
    constants = re.findall(r"= (\w+)\[([\d,]+)\]\S* constant\(", program.as_text())
    sizes = {(dtype, np.prod([int(n) for n in shape.split(",")])) for dtype, shape in constants}
    # Nothing large but the mask itself, which newer versions of JAX pass as an argument.
    assert {(dtype, size) for dtype, size in sizes if size > 100} <= {("pred", mask.size)}


def test_bytes_moved_are_each_kernels_operands_and_results():
    program = """HloModule m

ENTRY %main (x: bf16[4,8]) -> u8[4] {
  %x = bf16[4,8]{1,0} parameter(0)
  %both = (f32[4]{0}, pred[4]{0}) fusion(%x, %x), kind=kLoop
  %flags = pred[4]{0} get-tuple-element(%both), index=1
  ROOT %y = u8[4]{0} convert(%flags)
}"""
    assert list(bytes_per_kernel(program)) == [64 + 16 + 4, 4 + 4]
