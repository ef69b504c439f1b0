"""What the program for each platform holds, where no input could show it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, tied, value_and_gradient
from table import CROPPING, EVERY, NOT_LINEAR
from tiers import quick_first, slow

import jaxpool
from benchmarks.hlo import bytes_per_kernel
from jaxpool._rules import norm, winners

X = jax.ShapeDtypeStruct((4, 8, 8, 4), np.float32)
_MOVES = ("slice", "pad", "reshape", "transpose", "select", "broadcast_in_dim")
MAXIMA = ["max 2/2", "max 3/2/1", "max 3/1 first", "max masked", "adaptive max", "global max"]


def training(pool, platform, dtype=np.float32):
    traced = jax.jit(lambda x: value_and_gradient(pool, jnp.sin(x))).trace(X.update(dtype=dtype))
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


def readers(value, functions, through=()):
    """The operations that read `value`, looking through calls. A branch counts as one."""
    for use in value.uses:
        op = outer = use.owner.operation
        while outer.name not in ("stablehlo.case", "func.func"):
            outer = outer.parent
        if outer.name == "stablehlo.case":
            yield outer.name
        elif op.name == "func.call":
            body = functions[op.attributes["callee"].value].regions[0].blocks[0]
            yield from readers(body.arguments[use.operand_number], functions, through)
        elif op.name in through:
            yield from readers(op.result, functions, through)
        elif op.name == "func.return":
            for call in calls_of(outer.attributes["sym_name"].value, functions):
                yield from readers(call.results[use.operand_number], functions, through)
        else:
            yield op.name


def operations(function):
    return [op.operation for op in function.regions[0].blocks[0].operations]


def calls_of(name, functions):
    calls = (op for f in functions.values() for op in operations(f) if op.name == "func.call")
    return [call for call in calls if call.attributes["callee"].value == name]


def readers_of_the_input(lowered, through=()):
    module = lowered.compiler_ir()
    functions = {f.attributes["sym_name"].value: f for f in module.body.operations}
    (producer,) = (op for op in operations(functions["main"]) if op.name == "stablehlo.sine")
    return set(readers(producer.result, functions, through))


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", [*MAXIMA, "median", "segment max"])
def test_winners_are_found_in_one_stored_input(name, platform):
    """Else XLA may compute the input twice, round it in two ways, and find no winner."""
    # A CPU fused through barriers before this version, though never into a branch.
    needs_branch = platform == "cpu" and jax.__version_info__ < (0, 11, 2)
    fence = "stablehlo.case" if needs_branch else "stablehlo.optimization_barrier"
    assert readers_of_the_input(training(EVERY[name], platform), ["stablehlo.transpose"]) == {fence}


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_on_a_gpu_no_rule_widens_its_input_before_rounding_it(name, dtype):
    """The GPU's compiler would drop that cast, along with one that made the input."""
    lowered = training(NOT_LINEAR[name], "cuda", dtype)
    moves = [f"stablehlo.{op}" for op in _MOVES]
    fences = {"stablehlo.reduce_precision", "stablehlo.optimization_barrier"}
    assert set() < readers_of_the_input(lowered, moves) <= fences


def large_constants(program):
    """The dtypes and sizes of those in a compiled program."""
    constants = re.findall(r"= (\w+)\[([\d,]+)\]\S* constant\(", program.as_text())
    sizes = {(dtype, np.prod([int(n) for n in shape.split(",")])) for dtype, shape in constants}
    return {(dtype, size) for dtype, size in sizes if size > 100}


@pytest.mark.parametrize(
    "name",
    quick_first(
        ["max_pool", "avg_pool", "lp_pool", "logsumexp_pool", "median_pool", "global_avg_pool"], 2
    ),
)
def test_a_mask_that_is_closed_over_is_not_constant_folded(name):
    mask = tied((1, 61, 61, 1)) > 0
    window = {"axes": (1, 2)} | ({} if "global" in name else {"window_shape": 3, "strides": 2})
    pool = functools.partial(getattr(jaxpool, name), mask=mask, **window)

    def step(x):
        y, pullback = jax.vjp(pool, x)
        return pool(x), pullback(y)

    program = jax.jit(step).lower(jax.ShapeDtypeStruct((2, 61, 61, 3), np.float32)).compile()
    # Nothing large but the mask itself, which newer versions of JAX pass as an argument.
    assert large_constants(program) <= {("pred", mask.size)}


@pytest.mark.parametrize("name", ["segment_max_pool", "segment_avg_pool"])
def test_ids_that_are_closed_over_are_not_constant_folded(name):
    ids = np.random.default_rng(0).integers(-1, 200, 3000, np.int16)
    step = functools.partial(value_and_gradient, lambda x: getattr(jaxpool, name)(x, ids, 200))
    program = jax.jit(step).lower(jax.ShapeDtypeStruct((3000, 2), np.float32)).compile()
    # The cotangent is the other.
    assert large_constants(program) <= {("s16", ids.size), ("f32", 400)}


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: jaxpool.avg_pool(x, (5,), 1, "SAME"),
        lambda x: jaxpool.avg_pool(x, (7, 7), 1, divisor_override=1),
        lambda x: jaxpool.avg_pool(x, (3, 20), 2, "SAME"),
        lambda x: jaxpool.adaptive_avg_pool(x, (3, 50)),
    ],
    ids=["1-D", "sum", "long", "adaptive"],
)
def test_the_gradient_of_a_mean_of_averages_is_not_constant_folded(backend, pool):
    x = jax.ShapeDtypeStruct((8, 16, 24, 16), np.float32)
    program = jax.jit(jax.grad(lambda x: pool(x).mean())).lower(x).compile()
    # Tables of windows do not grow with the batch or the channels.
    assert not {size for dtype, size in large_constants(program) if dtype == "f32" and size > 150}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CROPPING)
def test_no_reduce_window_has_negative_padding(name, platform):
    """The GPU's compiler can abort the process on one."""
    paddings = re.findall(r"padding = dense<(.*?)>", training(CROPPING[name], platform).as_text())
    assert paddings and not any("-" in padding for padding in paddings)


@pytest.mark.parametrize("name", ["max 2/2", "max 3/2/1"])
def test_a_cpu_finds_maxima_and_winners_in_one_loop(name):
    on_cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    x = jax.ShapeDtypeStruct((4, 32, 32, 16), np.float32, sharding=on_cpu)
    program = jax.jit(lambda x: jax.tree.leaves(jax.vjp(EVERY[name], x))).lower(x).compile()
    # A loop may see `x` as 4096 rows.
    reading_x = r"(?m)^%\S*fus\S* \(.*f32\[(?:4,32,32|4096),16\]"
    loops_that_read_x = re.findall(reading_x, program.as_text())
    assert len(loops_that_read_x) == 1 and "reduce-window" not in program.as_text()


@pytest.mark.parametrize(
    ("name", "rule"),
    [("max 2/2", winners._extremum), ("segment max", winners._extremum), ("lp", norm._norm)],
    ids=["max", "segment max", "lp"],
)
def test_the_gradient_is_that_of_the_custom_vjp(name, rule, monkeypatch):
    x, backward = tied((1, 8, 8, 1)), rule.bwd
    assert isinstance(rule, jax.custom_vjp)
    usual = value_and_gradient(EVERY[name], x)[1]
    monkeypatch.setattr(rule, "bwd", lambda *args: jax.tree.map(jnp.negative, backward(*args)))
    # Without jit, no trace is taken from a cache, or left in one.
    with jax.disable_jit():
        assert_close(value_and_gradient(EVERY[name], x)[1], -usual)


def test_bytes_moved_are_each_kernels_operands_and_results():
    program = """HloModule m

ENTRY %main (x: bf16[4,8]) -> u8[4] {
  %x = bf16[4,8]{1,0} parameter(0)
  %both = (f32[4]{0}, pred[4]{0}) fusion(%x, %x), kind=kLoop
  %flags = pred[4]{0} get-tuple-element(%both), index=1
  ROOT %y = u8[4]{0} convert(%flags)
}"""
    assert list(bytes_per_kernel(program)) == [64 + 16 + 4, 4 + 4]
