import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import f32, normal
from jax.ad_checkpoint import checkpoint_name
from table import EVERY

from jaxpool import avg_pool, global_max_pool, max_pool, saved_for_backward

# The six benchmark cases, with the bytes that max pooling may save per output.
CASES = [
    ((112, 112, 64), (2, 2, 0), 1),
    ((112, 112, 64), (3, 2, 1), 3),
    ((28, 28, 256), (3, 1, 1), 2),
    ((20, 20, 256), (5, 1, 2), 2),
    ((20, 20, 256), (13, 1, 6), 4),
    ((220, 220, 20), (2, 2, 0), 1),
]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("shape", "window", "budget"), CASES)
def test_pools_save_little(shape, window, budget, wrap):
    def per_example(pool, **options):
        fn = wrap(lambda x: pool(x, *window, axes=(1, 2), **options))
        small, large = (jax.ShapeDtypeStruct((batch, *shape), np.float32) for batch in (8, 9))
        growth = saved_for_backward(fn, large).nbytes - saved_for_backward(fn, small).nbytes
        return growth / (jax.eval_shape(fn, small).size / 8)

    assert 0 < per_example(max_pool) <= budget
    assert 0 < per_example(max_pool, ties="first") <= budget
    assert per_example(avg_pool) == per_example(avg_pool, count_include_pad=False) == 0


FUNCTIONS = {name: EVERY[name] for name in ("max 3/2/1", "max masked", "avg", "lp", "adaptive max")}
FUNCTIONS |= {
    "flax": lambda x: linen.max_pool(jnp.sin(x), (2, 2)),
    "jit": jax.jit(lambda x: jnp.exp(x) * x),
    "checkpoint": jax.checkpoint(lambda x: jnp.exp(x) * x),
    "scan": lambda x: jax.lax.map(jnp.tanh, x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_report_lists_what_vjp_holds(name):
    x = f32(normal((2, 8, 8, 3)))
    held = {id(a): a for a in jax.tree.leaves(jax.vjp(FUNCTIONS[name], x)[1])}.values()
    report = saved_for_backward(FUNCTIONS[name], x)
    assert sorted((e.shape, e.dtype.name) for e in report.entries) == sorted(
        (a.shape, a.dtype.name) for a in held
    )
    assert report.nbytes == sum(np.asarray(a).nbytes for a in held)


def test_the_report_says_where_arrays_come_from():
    @jax.jit
    def block(params, x):
        with jax.named_scope("head"):
            return jnp.exp(max_pool(x * params["w"], 2, axes=0))

    x = jax.ShapeDtypeStruct((10**12,), np.float32)
    report = saved_for_backward(block, {"w": x}, x)
    arguments = {e.source for e in report.entries if e.is_argument}
    assert arguments == {"argument [0]['w']", "argument [1]"}
    made = {e.dtype.name: e.source for e in report.entries if not e.is_argument}
    assert made["float32"] == "block/head/exp"
    assert made["uint8"].startswith("block/head/jaxpool.max_pool/window_extremum")
    total = str(report).splitlines()[-1].split()
    assert total[0] == "total" and total[1].startswith("10,500,000,000,00")


def test_the_report_names_the_callers_line():
    report = saved_for_backward(lambda x: max_pool(x, 2, axes=0), normal(8))
    assert " at test_saved.py:" in max(report.entries, key=lambda e: e.nbytes).source


def test_models_and_plain_values_serve_as_arguments():
    model = nnx.Linear(3, 5, rngs=nnx.Rngs(0))
    report = saved_for_backward(
        lambda m, x, size: max_pool(m(x), size, axes=0), model, normal((4, 3)), 2
    )
    assert {e.shape: e.is_argument for e in report.entries if "constant" not in e.source} == {
        (3, 5): True,
        (4, 3): True,
        (2, 5): False,
    }


def test_a_single_window_saves_a_single_byte():
    assert saved_for_backward(lambda x: max_pool(x, (2, 2)), normal((1, 2, 2, 1))).nbytes == 1


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_a_mask_costs_no_more_than_itself(wrap):
    x, mask = normal((8, 32, 32, 16)), normal((32, 32, 1)) > 0

    def saved(pool, **options):
        def fn(x):
            return pool(x, (2, 2), mask=mask.reshape((1,) * (x.ndim - 3) + mask.shape), **options)

        return saved_for_backward(wrap(fn), x).nbytes

    assert saved(max_pool) == x.size // 4
    assert saved(avg_pool) == saved(avg_pool, padding=1) == mask.size


@pytest.mark.parametrize("name", ["avg", "adaptive avg", "global avg"])
def test_an_average_saves_nothing_at_all(name):
    assert saved_for_backward(EVERY[name], normal((2, 8, 8, 3))).nbytes == 0


@pytest.mark.parametrize("ties", ["split", "first"])
def test_a_global_max_saves_a_byte_per_element(ties):
    x = normal((2, 8, 8, 3))
    assert saved_for_backward(lambda x: global_max_pool(x, (1, 2), ties=ties), x).nbytes == x.size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_norm_saves_its_input_as_it_came_and_two_numbers_per_window(dtype):
    x = jnp.ones((2, 8, 8, 3), dtype)
    report = saved_for_backward(EVERY["gem"], x)
    assert report.nbytes == x.nbytes + x.size // 4 * (x.dtype.itemsize + 4) + 4


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_broadcast_counts_as_its_operand(wrap):
    x = jax.ShapeDtypeStruct((1000, 1000), np.float32)
    assert saved_for_backward(wrap(jax.nn.relu), x).nbytes == 10**6
    row = np.ones(1000, np.float32)
    scaled = wrap(lambda x: x * jnp.broadcast_to(row, x.shape))
    assert saved_for_backward(scaled, x).nbytes == row.nbytes


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_long_report_names_the_lines_that_hold_most(wrap):
    def model(x):
        for _ in range(30):
            x = jax.nn.relu(x)
            x = jnp.exp(x)
        return x

    report = saved_for_backward(wrap(model), jax.ShapeDtypeStruct((1000,), np.float32))
    line = model.__code__.co_firstlineno
    assert [row.split() for row in str(report).splitlines()[1:4]] == [
        [f"test_saved.py:{line + 3}", "30", "120,000", "80%"],
        [f"test_saved.py:{line + 2}", "30", "30,000", "20%"],
        ["total", "60", "150,000", "100%"],
    ]
    assert len(report.entries) == len(report.table().splitlines()) - 2 == 60


@pytest.mark.parametrize("steps", [None, 3])
def test_what_is_offloaded_is_not_the_devices(steps):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    layer = jax.checkpoint(lambda x: jnp.sin(checkpoint_name(2 * x, "hidden")), policy=policy)

    def scanned(x):
        return jax.lax.scan(lambda x, _: (layer(x), None), x, length=steps)[0]

    report = saved_for_backward(scanned if steps else layer, jnp.ones(100))
    assert (report.nbytes, report.offloaded_nbytes) == (0, 400 * (steps or 1))
    assert "offloaded to the host" in str(report)
