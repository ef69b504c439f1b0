"""Sharding over four simulated devices, and lowering for GPU and TPU."""

import functools
import re

import jax
import numpy as np
import pytest
from helpers import (
    EVERY,
    ONE_WINDOW,
    PER_EXAMPLE,
    SLIDING,
    assert_close,
    assert_pairs_close,
    tied,
)
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxpool

X = tied((4, 8, 8, 4))
POOLS = EVERY | ONE_WINDOW
BATCH, CHANNELS = PartitionSpec("d"), PartitionSpec(None, None, None, "d")
COLLECTIVES = r"\b(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def mesh_of(kind):
    return jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))


def step(pool, x):
    y, pullback = jax.vjp(pool, x)
    return y, pullback(y + 3)[0]


@functools.cache
def unsharded(name):
    return jax.device_get(jax.jit(functools.partial(step, POOLS[name]))(X))


def sharded(pool, x, kind, spec):
    """The results, and the compiled program."""
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, spec))
        compiled = jax.jit(functools.partial(step, pool)).lower(x).compile()
        return compiled(x), compiled.as_text()


@pytest.mark.parametrize("spec", [BATCH, CHANNELS], ids=["batch", "channels"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", EVERY)
def test_sharding_other_axes_changes_nothing_and_needs_no_collective(name, kind, spec):
    results, program = sharded(EVERY[name], X, kind, spec)
    assert_pairs_close(results, unsharded(name))
    assert not re.findall(COLLECTIVES, program)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("name", POOLS)
def test_sharding_a_pooled_axis_changes_nothing(name, axis):
    spec = PartitionSpec(*[None] * axis, "d")
    assert_pairs_close(sharded(POOLS[name], X, AxisType.Auto, spec)[0], unsharded(name))


@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        (lambda x: jaxpool.global_avg_pool(x, 0), 37 / 8),
        (lambda x: jaxpool.lp_pool(x, 8, axes=0), 221**0.5),
    ],
)
def test_one_window_over_a_sharded_axis_reads_every_shard(pool, wanted):
    x = np.array([1, 2, 3, 9, 4, 5, 6, 7], np.float32)
    assert_close(sharded(pool, x, AxisType.Auto, BATCH)[0][0], wanted)


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_shard_map_changes_nothing(name):
    pool = jax.shard_map(EVERY[name], in_specs=BATCH, out_specs=BATCH)
    assert_pairs_close(sharded(pool, X, AxisType.Explicit, BATCH)[0], unsharded(name))


@pytest.mark.parametrize("manual", [False, True])
def test_a_shared_exponent_collects_its_gradient_from_every_device(manual):
    def pool(x, p):
        return jaxpool.lp_pool(x, (2, 2), 1, p=p)

    loops = functools.partial(jaxpool.reference.lp_pool, X, (2, 2), 1)
    wanted = (loops(p=2.5 + 1e-6).sum() - loops(p=2.5 - 1e-6).sum()) / 2e-6
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        if manual:
            pool = jax.shard_map(pool, in_specs=(BATCH, PartitionSpec()), out_specs=BATCH)
        grad = jax.jit(jax.grad(lambda x, p: pool(x, p).sum(), 1))(jax.device_put(X, BATCH), 2.5)
    assert_close(grad, wanted)


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lp_pool"])
def test_sharding_a_pooled_axis_exchanges_only_halos(name, window):
    x, (size, stride, pad) = tied((1, 32, 8, 2)), window
    pool = functools.partial(
        getattr(jaxpool, name), window_shape=(size, size), strides=stride, padding=pad
    )
    results, program = sharded(pool, x, AxisType.Auto, PartitionSpec(None, "d"))
    assert_pairs_close(results, step(pool, x))
    assert set(re.findall(COLLECTIVES, program)) <= ({"collective-permute"} if pad else set())
    sent = re.findall(r"= \w+\[([\d,]+)\]\S* collective-permute", program)
    assert bool(sent) == bool(pad)
    assert all(np.prod([int(n) for n in shape.split(",")]) <= x[:, :1].size for shape in sent)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", EVERY)
def test_pools_export_with_a_symbolic_batch(name, platform):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 4"), np.float32)
    exported = jax.export.export(
        jax.jit(functools.partial(step, EVERY[name])), platforms=[platform]
    )(spec)
    assert exported.out_avals[1].shape == spec.shape
    if name in SLIDING:
        assert not re.search(r"stablehlo\.\w*scatter", exported.mlir_module())


@pytest.mark.parametrize("name", ["max 2/2", "max 3/2/1", "max 3/1 first", "avg", "lp"])
def test_the_code_for_accelerators_gives_the_same_results(name, monkeypatch):
    wanted = unsharded(name)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    assert_pairs_close(step(EVERY[name], X), wanted)
    jax.clear_caches()


def test_an_exported_pool_runs_at_any_batch_size():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 4"), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(step, EVERY["max 3/2/1"])))(spec)
    assert_pairs_close(exported.call(X[:3]), [result[:3] for result in unsharded("max 3/2/1")])
