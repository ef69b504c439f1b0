"""Sharding over four simulated devices, and lowering for GPU and TPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_pairs_close, tied
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from table import EVERY, ONE_WINDOW, PER_EXAMPLE, SLIDING
from tiers import ONE_PER_RULE, pairwise, quick_first, quick_only, slow

import jaxpool
from jaxpool import reference

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = tied((4, 8, 8, 4))
POOLS = EVERY | ONE_WINDOW
BATCH, CHANNELS = PartitionSpec("d"), PartitionSpec(None, None, None, "d")
ROWS = PartitionSpec(None, "d")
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


@pairwise(
    name=dict.fromkeys([*ONE_PER_RULE, *EVERY]),
    kind=[AxisType.Explicit, AxisType.Auto],
    spec=[BATCH, CHANNELS],
    quick=len(ONE_PER_RULE),
)
def test_sharding_other_axes_changes_nothing_and_needs_no_collective(name, kind, spec):
    results, program = sharded(EVERY[name], X, kind, spec)
    assert_pairs_close(results, unsharded(name))
    assert not re.findall(COLLECTIVES, program)


@pairwise(
    quick=2,
    pad_mode=["edge", "reflect", "symmetric", "wrap"],
    spec=[BATCH, CHANNELS],
    padding=[1, 40],
)
def test_every_pad_mode_works_on_an_explicit_mesh(pad_mode, spec, padding):
    x, mask = X[:, :2, 0][:, :, None], tied((4, 2, 1, 4), 1) > -2
    options = {"window_shape": 3, "padding": padding, "pad_mode": pad_mode, "axes": 1}

    def pools(x, mask):
        y, pullback = jax.vjp(lambda x: jaxpool.avg_pool(x, mask=mask, **options), x)
        integers = jaxpool.max_pool_with_indices(x.astype(np.int32), **options)
        return y, pullback(y)[0], jaxpool.blur_pool(x, **options), *integers

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        got = jax.jit(pools)(*jax.device_put((x, mask), spec))
    y = reference.avg_pool(x, mask=mask, **options)
    grad = reference.avg_pool.grad(y, x, mask=mask, **options)
    others = reference.blur_pool(x, **options), *reference.max_pool_with_indices(x, **options)
    assert_pairs_close(got, (y, grad, *others))


ON_ONE_DEVICE = [
    ("unpool", CHANNELS),
    ("lp 2.5, overlapping", CHANNELS),
    ("blur", ROWS),
    ("max wrapped", ROWS),
    *((name, CHANNELS) for name in EVERY),
    *((name, ROWS) for name in SLIDING),
]


@pytest.mark.parametrize(("name", "spec"), quick_first(dict.fromkeys(ON_ONE_DEVICE), 4))
def test_an_explicit_mesh_of_one_device_changes_nothing(name, spec):
    mesh = jax.make_mesh((1,), ("d",), (AxisType.Explicit,), devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        x = jax.device_put(X, spec)
        traced = jax.jit(functools.partial(step, EVERY[name])).trace(x)
        assert_pairs_close(traced.lower().compile()(x), unsharded(name))
        for platform in ("cuda", "tpu"):
            lowered = traced.lower(lowering_platforms=(platform,))
            assert lowered.out_info[1].shape == X.shape


@pytest.mark.parametrize("axis", quick_first([1, 2]))
@pytest.mark.parametrize("name", quick_only(POOLS, ["max 3/2/1", "lp", "one window, avg"]))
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


@pytest.mark.parametrize("name", quick_only(PER_EXAMPLE))
def test_shard_map_changes_nothing(name):
    pool = jax.shard_map(EVERY[name], in_specs=BATCH, out_specs=BATCH)
    assert_pairs_close(sharded(pool, X, AxisType.Explicit, BATCH)[0], unsharded(name))


@pytest.mark.parametrize("manual", [False, True])
def test_a_shared_exponent_collects_its_gradient_from_every_device(manual):
    def pool(x, p):
        return jaxpool.lp_pool(x, (2, 2), 1, p=p)

    loops = functools.partial(reference.lp_pool, X, (2, 2), 1)
    wanted = (loops(p=2.5 + 1e-6).sum() - loops(p=2.5 - 1e-6).sum()) / 2e-6
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        if manual:
            pool = jax.shard_map(pool, in_specs=(BATCH, PartitionSpec()), out_specs=BATCH)
        grad = jax.jit(jax.grad(lambda x, p: pool(x, p).sum(), 1))(jax.device_put(X, BATCH), 2.5)
    assert_close(grad, wanted)


@pytest.mark.parametrize("window", quick_first([[3, 2, 1], [2, 2, 0]]))
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lp_pool"])
def test_sharding_a_pooled_axis_exchanges_only_halos(name, window):
    x, (size, stride, pad) = tied((1, 32, 8, 2)), window
    pool = functools.partial(
        getattr(jaxpool, name), window_shape=(size, size), strides=stride, padding=pad
    )
    results, program = sharded(pool, x, AxisType.Auto, ROWS)
    assert_pairs_close(results, step(pool, x))
    assert set(re.findall(COLLECTIVES, program)) <= ({"collective-permute"} if pad else set())
    sent = re.findall(r"= \w+\[([\d,]+)\]\S* collective-permute", program)
    assert bool(sent) == bool(pad)
    assert all(np.prod([int(n) for n in shape.split(",")]) <= x[:, :1].size for shape in sent)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", quick_only(EVERY))
def test_pools_export_with_a_symbolic_batch(name, platform):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 4"), np.float32)
    exported = jax.export.export(
        jax.jit(functools.partial(step, EVERY[name])), platforms=[platform]
    )(spec)
    assert exported.out_avals[1].shape == spec.shape
    if name in SLIDING:
        assert not re.search(r"stablehlo\.\w*scatter", exported.mlir_module())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("global_avg_pool", {}),
        ("global_max_pool", {}),
        ("global_max_pool", {"ties": "first"}),
        ("global_gem_pool", {}),
        *((f"global_{name}_pool", {}) for name in ("sum", "logsumexp", "median", "first", "last")),
    ],
)
def test_global_pools_work_over_an_explicitly_sharded_axis(name, options, masked):
    options = options | {"axes": (1, 2), "mask": tied((4, 8, 1, 1), 1) > 0 if masked else None}
    pool, loops = functools.partial(getattr(jaxpool, name), **options), getattr(reference, name)
    (y, grad), program = sharded(pool, X, AxisType.Explicit, ROWS)
    wanted = loops(X, **options)
    assert_pairs_close((y, grad), (wanted, loops.grad(wanted + 3, X, **options)))
    assert grad.sharding.spec[1] == "d"
    exchanged = re.findall(r"= (.*?) " + COLLECTIVES, program)
    shapes = [shape for result, _ in exchanged for shape in re.findall(r"\[([\d,]+)\]", result)]
    # No more than the outputs, or the mask.
    assert 0 < max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes) <= 32


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["global_max_pool", "global_gem_pool"])
def test_a_nan_on_any_device_wins_a_global_pool(name, kind):
    x = np.where(np.eye(8, 9), np.float32("nan"), np.float32(1))
    pool = functools.partial(getattr(jaxpool, name), axes=0)
    with jax.set_mesh(mesh_of(kind)):
        plain = jax.jit(pool)(jax.device_put(x, BATCH))
    for y in (plain, sharded(pool, x, kind, BATCH)[0][0]):
        assert_close(y, [np.nan] * 8 + [1])


def exported_for_one_device(pool, x):
    call = jax.export.export(jax.jit(pool), platforms=["cpu"])(x).call
    return jax.jit(call)(jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), BATCH)))


def partly_manual(pool, x):
    mesh = jax.make_mesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    columns = PartitionSpec(None, "m")
    mapped = jax.shard_map(pool, mesh=mesh, in_specs=columns, out_specs=columns, axis_names={"m"})
    return jax.jit(mapped)(jax.device_put(x, NamedSharding(mesh, PartitionSpec("d", "m"))))


@pytest.mark.parametrize("run", [exported_for_one_device, partly_manual])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: jaxpool.segment_max_pool(x, np.zeros(4, int), 1),
        lambda x: jaxpool.segment_max_pool_with_indices(x, np.zeros(4, int), 1)[0],
        lambda x: jaxpool.global_max_pool(x, 0, keepdims=True),
        lambda x: jaxpool.max_pool(x, 4, axes=0),
    ],
    ids=["segment", "segment indices", "global", "sliding"],
)
def test_a_nan_wins_where_the_number_of_devices_is_hidden(pool, run):
    x = np.where(np.eye(4, 6), np.nan, np.arange(4)[:, None]).astype(np.float32)
    assert_close(run(pool, x), [[np.nan] * 4 + [3, 3]])


@slow
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("name", ["lp_pool", "global_gem_pool"])
def test_a_sharded_exponent_works_with_a_replicated_input(name, manual):
    x, p = X[:1], np.array([1.5, 2, 2.5, 3])
    options = {"axes": (1, 2), **({"window_shape": 2} if name == "lp_pool" else {"keepdims": True})}

    def pool(x, p):
        # Inside shard_map, each device pools all the channels with its own exponent.
        return getattr(jaxpool, name)(x[..., :1] if manual else x, p=p, **options)

    loops = getattr(reference, name)
    seen = np.broadcast_to(x[..., :1], x.shape) if manual else x
    grad_x = loops.grad(1, seen, p=p, **options)
    if manual:
        grad_x = np.pad(grad_x.sum(-1, keepdims=True), [(0, 0)] * 3 + [(0, 3)])
    higher, lower = (loops(seen, p=p + h, **options).sum((0, 1, 2)) for h in (1e-6, -1e-6))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        if manual:
            pool = jax.shard_map(pool, in_specs=(PartitionSpec(), BATCH), out_specs=CHANNELS)
        gradient = jax.jit(jax.grad(lambda x, p: pool(x, p).sum(), (0, 1)))
        got = gradient(x, jax.device_put(p.astype(np.float32), BATCH))
    assert_pairs_close(got, (grad_x, (higher - lower) / 2e-6), rtol=1e-4)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "lp_pool"])
def test_a_sharded_mask_works_with_a_replicated_input(name):
    mask = tied((4, 8, 8, 1), 1) > 0
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        gradient = jax.grad(lambda x, mask: getattr(jaxpool, name)(x, (2, 2), mask=mask).sum())
        got = jax.jit(gradient)(X, jax.device_put(mask, BATCH))
    assert_close(got, getattr(reference, name).grad(1, X, (2, 2), mask=mask))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x_spec", "spec"),
    [(BATCH, BATCH), (ROWS, ROWS), (ROWS, PartitionSpec()), (PartitionSpec(), ROWS)],
    ids=["batch", "pooled axis", "input alone", "others alone"],
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_ids_and_weights_may_be_sharded(kind, x_spec, spec):
    x, ids = np.where(X == 2, np.nan, X)[:, :, 0], tied((4, 8), 1).astype(np.int32)
    w, finite = np.abs(tied((4, 8, 1), 2)), X[:, :, 1]
    uses = [
        ("segment_max_pool", x, ids, {}),
        ("segment_max_pool", x, ids, {"ties": "first"}),
        ("segment_avg_pool", finite, ids, {}),
        ("segment_avg_pool", finite, ids, {"scores": w}),
        *((f"segment_{name}_pool", x, ids, {}) for name in ("min", "median", "last")),
        ("segment_logsumexp_pool", finite, ids, {}),
        ("segment_softmax", finite, ids, {}),
        ("global_avg_pool", finite, w, {}),
    ]

    def arguments(other):
        if other.ndim == 3:
            return {"weights": other, "axes": 1}
        return {"segment_ids": other, "num_segments": 3, "axis": 1}

    for name, x, other, options in uses:

        def both(x, other, name=name, options=options):
            y, pullback = jax.vjp(
                lambda x: getattr(jaxpool, name)(x, **arguments(other), **options), x
            )
            return y, pullback(jnp.ones_like(y))[0]

        with jax.set_mesh(mesh_of(kind)):
            got = jax.jit(both)(jax.device_put(x, x_spec), jax.device_put(other, spec))
        loops, given = getattr(reference, name), arguments(other) | options
        assert_pairs_close(got, (loops(x, **given), loops.grad(1, x, **given)))


@pytest.mark.parametrize("name", ["max 3/2/1", "avg masked", "lp", "global max", "segment max"])
def test_vmap_over_an_explicitly_sharded_axis_changes_nothing(name):
    results, _ = sharded(jax.vmap(EVERY[name]), X, AxisType.Explicit, BATCH)
    assert_pairs_close(results, unsharded(name))


def test_an_exported_pool_runs_at_any_batch_size():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8, 8, 4"), np.float32)
    exported = jax.export.export(jax.jit(functools.partial(step, EVERY["max 3/2/1"])))(spec)
    assert_pairs_close(exported.call(X[:3]), [result[:3] for result in unsharded("max 3/2/1")])
