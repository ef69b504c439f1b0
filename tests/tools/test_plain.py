"""Pools as JAX's ordinary operations."""

import concurrent.futures
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, f32, normal, tied, value_and_gradient, weights
from jax.experimental import checkify, jet
from table import EVERY, NOT_LINEAR
from tiers import ONE_PER_RULE, quick_first, quick_only, slow

import jaxpool
import jaxpool.linen
import jaxpool.nnx
from jaxpool import as_plain_jax, reference
from jaxpool.compat import flax, torch, torch_nn

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((2, 8, 8, 2))
AWKWARD = np.choose(tied(X.shape).astype(int) + 2, [-np.inf, 0.0, 1.0, 1.0, 2.0]).astype(np.float32)
AWKWARD[1, 2:4, 3], AWKWARD[1, 6, 6] = np.nan, np.inf
OTHERS = {
    "torch lp": lambda x: torch.lp_pool2d(x * x, 3, 2),
    "torch layer": torch_nn.AdaptiveMaxPool2d((3, 1)),
    "flax": lambda x: flax.avg_pool(x, (3, 3), (2, 2), "SAME", False),
    "nnx": jaxpool.nnx.LpPool((2, 2), learn_p=True),
    "linen": lambda x: jaxpool.linen.MaxPool((2, 2)).apply({}, x),
    "mask": lambda x: jaxpool.pool_mask(x > 1, (3, 3), 2, 1, pad_mode="wrap"),
    "bfloat16": lambda x: jaxpool.max_pool(x.astype("bfloat16"), (3, 3), 2, 1).astype(x.dtype),
    "long median": lambda x: jaxpool.median_pool(x, (6, 6), 1, 2, mask=x != 0),
}


def unusual_operations(fn, x=X):
    names = r"jaxpool_\w+|optimization_barrier|bitcast_convert_type|custom_vjp_call"
    return set(re.findall(names, str(jax.make_jaxpr(fn)(x))))


@pytest.mark.parametrize("name", quick_only(EVERY | OTHERS, [*ONE_PER_RULE, "median"]))
def test_values_are_the_same_from_ordinary_operations(name):
    pool = (EVERY | OTHERS)[name]
    # JAX's own random numbers take a bit cast.
    allowed = {"bitcast_convert_type"} if name == "fractional" else set()
    assert unusual_operations(as_plain_jax(pool)) <= allowed
    plain, usual = jax.jit(as_plain_jax(lambda x: pool(x))), jax.jit(lambda x: pool(x))
    for x in (X, AWKWARD):
        assert plain(x).dtype == usual(x).dtype
        assert_close(plain(x), usual(x))


@pytest.mark.parametrize(
    "options",
    quick_first(
        [
            {"window_shape": (3, 3), "strides": 2, "padding": 1, "mask": X > 0},
            {"window_shape": (2, 19), "strides": 1, "padding": (0, 9), "mask": X > 0},
            {"window_shape": (5, 5), "padding": 2, "pad_mode": "reflect", "ties": "split"},
        ]
    ),
)
def test_indices_are_the_references(options):
    pool = functools.partial(jaxpool.max_pool_with_indices, **options)
    wanted = reference.max_pool_with_indices(AWKWARD, **options)
    assert_equal(jax.jit(as_plain_jax(pool))(AWKWARD), wanted)


@pytest.mark.parametrize("around", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_gradient_fits_though_its_product_with_the_norm_does_not(around):
    loss = around(as_plain_jax(lambda x: 1e10 * jaxpool.lp_pool(x, 2, axes=0)[0]))
    assert_close(jax.grad(loss)(f32([3e30, 4e30])), [6e9, 8e9])
    assert not unusual_operations(jax.grad(loss), f32([3, 4]))


@pytest.mark.parametrize("p", quick_first([2, 2.5, 50]))
def test_a_norm_is_accurate_over_the_whole_float_range(p):
    x = np.float32([[3, -4]]) * np.float32([1e-37, 1e-20, 1, 1e20, 5e37])[:, None]
    y = jax.jit(as_plain_jax(lambda x: jaxpool.lp_pool(x, 2, axes=1, p=p)))(x)
    assert_close(y[:, 0] / x[:, 0], (3.0**p + 4.0**p) ** (1 / p) / 3)


def test_a_sum_of_products_is_right_with_no_barrier(fast_code):
    a, b = normal((256, 64)), normal((256, 64), 1)
    mean = jax.jit(as_plain_jax(lambda a, b: jaxpool.global_avg_pool(a[None] * b[:, None], -1)))
    assert_close(mean(a, b), b @ a.T / 64)


@slow
def test_the_gradient_of_shared_weights_is_right_with_no_barrier(fast_code):
    x, w = normal((256, 64, 256)), np.abs(normal((256, 64, 1), 1))

    def loss(w):
        return (jaxpool.global_avg_pool(x, 1, weights=w) * x[:, 0]).sum()

    total = w.sum(1, keepdims=True, dtype=float)
    mean = (x * w).sum(1, keepdims=True, dtype=float) / total
    wanted = ((x - mean) * x[:, :1]).sum(-1, keepdims=True) / total
    assert_close(jax.jit(jax.grad(as_plain_jax(loss)))(w), wanted, atol=1e-5)


@pytest.mark.parametrize("around", quick_first([jax.jit, lambda fn: fn]), ids=["jit", "eager"])
def test_taylor_series_go_through(around):
    def series(pool):
        y, terms = jet.jet(
            around(as_plain_jax(pool)), (f32([3, 4]),), ((f32([1, 0]), f32([0, 0])),)
        )
        return np.ravel([y, *terms])

    assert_close(series(lambda x: jaxpool.avg_pool(x * x, 2, axes=0)), [12.5, 3, 1])
    assert_close(series(lambda x: jaxpool.max_pool(-x * x, 2, axes=0)), [-9, -6, -2])
    assert_close(series(lambda x: jaxpool.lp_pool(x, 2, axes=0)), [5, 3 / 5, 16 / 125])
    assert_close(series(lambda x: jaxpool.global_max_pool(-x * x, 0)), [-9, -6, -2])
    assert_close(series(lambda x: jaxpool.global_stats_pool(x, 0, eps=0)[1]), [0.5, -0.5, 0])
    assert_close(series(lambda x: jaxpool.stats_pool(x, 2, axes=0)[1]), [0.5, -0.5, 0])
    ids, x = jnp.array([0, 0]), f32([3, 4])
    if jax.__version_info__ < (0, 12):
        assert_close(series(lambda x: jaxpool.segment_sum_pool(x * x, ids, 1)), [25, 6, 2])
    else:
        # JAX's own rule for a scatter is broken. Once it is mended, tell the manual.
        with pytest.raises(TypeError, match="out_sharding"):
            jet.jet(lambda x: jax.ops.segment_sum(x, ids, 1), (x,), ((x,),))
    assert_close(series(lambda x: jaxpool.global_first_pool(x * x, 0)), [9, 6, 2])
    y = ((3**0.05 + 4**0.05) / 2) ** 20
    slope = (y / 3) ** 0.95 / 2
    wanted = [y, slope, 0.95 * slope * (slope / y - 1 / 3)]
    assert_close(series(lambda x: jaxpool.gem_pool(x, 2, axes=0, p=0.05)), wanted)
    swapped = jaxpool.swap_pools(lambda x: linen.max_pool(linen.leaky_relu(x)[:, None], (2,))[0])
    assert_close(series(swapped), [4, 0, 0])


def test_checkify_sees_the_nan_that_an_average_makes():
    pool = as_plain_jax(lambda x: jaxpool.avg_pool(x, 2, axes=0))
    checked = checkify.checkify(pool, checkify.float_checks)
    assert "nan" in checked(f32([np.inf, -np.inf]))[0].get()
    assert checked(f32([1, 2]))[0].get() is None


def test_calls_outside_are_as_before():
    pool = jax.jit(EVERY["max 2/2"])
    before = unusual_operations(pool)
    assert before and not unusual_operations(as_plain_jax(pool))
    with pytest.raises(ValueError, match="window_shape"):
        as_plain_jax(jaxpool.max_pool)(X, (9, 9))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert as_plain_jax(lambda: thread.submit(unusual_operations, pool).result())() == before
    assert unusual_operations(pool) == unusual_operations(lambda x: pool(x)) == before


@pytest.mark.parametrize(
    ("ties", "wanted"), [("split", [0, 1 / 3, 1 / 3, 1 / 3]), ("first", [0, 1, 0, 0])]
)
def test_three_ties_get_a_third_each_or_the_first_gets_all(ties, wanted):
    def loss(x):
        return jaxpool.max_pool(x, 4, axes=0, ties=ties)[0]

    outside, inside = jax.grad(as_plain_jax(loss)), as_plain_jax(jax.grad(loss))
    for derivative in map(jax.jit, (outside, inside, jax.jacfwd(as_plain_jax(loss)))):
        for top in (7, np.inf):
            assert_close(derivative(f32([1, top, top, top])), wanted)


_LONG = {"window_shape": (19, 5), "strides": 1, "padding": (9, 2), "mask": X > -1}
_SEGMENTS = {"segment_ids": np.array([2, 0, 2, -1, 4, 0, 2, 3]), "num_segments": 5, "axis": 1}


@pytest.mark.parametrize("ties", ["split", "first"])
@pytest.mark.parametrize(
    ("name", "options"),
    quick_first(
        [
            ("median_pool", {"window_shape": (2, 2), "padding": 1}),
            ("global_max_pool", {"axes": (1, 2), "mask": X > -1}),
            ("max_pool", {"window_shape": (3, 3), "strides": 2, "padding": 1}),
            ("min_pool", _LONG),
            ("adaptive_max_pool", {"output_shape": (3, 5)}),
            ("segment_max_pool", _SEGMENTS),
        ]
    ),
)
def test_tie_rules_hold_at_nan_and_infinity_too(name, options, ties):
    pool = as_plain_jax(functools.partial(getattr(jaxpool, name), ties=ties, **options))
    y, grad = jax.jit(functools.partial(value_and_gradient, pool))(AWKWARD)
    loops = getattr(reference, name)
    assert_equal(y, loops(AWKWARD, **options))
    assert_close(grad, loops.grad(weights(y.shape), AWKWARD, ties=ties, **options))


SMOOTH = NOT_LINEAR | {
    "lp 1": lambda x: jaxpool.lp_pool(x, (2, 2), 1, p=1),
    "lp, long": lambda x: jaxpool.lp_pool(x, (17,), 1, 16),
    "lp, traced 2": lambda x: jaxpool.lp_pool(x, (2, 2), p=2 + x[0, 0, 0, 0]),
    "gem near 0": lambda x: jaxpool.gem_pool(x + 1, (2, 2), 1, p=0.01),
    "weights": lambda x: sum(jaxpool.global_stats_pool(x, (1, 2), weights=x[::-1, :, :, :1] ** 2)),
    "unpool": EVERY["unpool"],
}


@pytest.mark.parametrize("name", quick_only(SMOOTH, ["lp"]))
def test_two_orders_of_derivative_are_the_usual_ones_at_zeros_and_ties(name):
    def derivatives(pool):
        def gradient(x):
            return value_and_gradient(pool, x)[1]

        return jax.jit(lambda x: jax.jvp(gradient, (x,), (X,)))

    x = np.maximum(tied(X.shape), 0)
    x[0, :4] = 0
    assert not unusual_operations(derivatives(as_plain_jax(SMOOTH[name])))
    got, wanted = derivatives(as_plain_jax(SMOOTH[name]))(x), derivatives(SMOOTH[name])(x)
    for a, b in zip(got, wanted, strict=True):
        assert_close(a, b, atol=2e-5 * np.abs(wanted[0]).max())


@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        (jaxpool.lp_pool, [0, 0.5**0.5, 0.5**0.5]),
        (functools.partial(jaxpool.lp_pool, p=1), [1, 1, 1]),
        (jaxpool.logsumexp_pool, [0, 0.5, 0.5]),
    ],
)
def test_infinite_elements_share_a_smooth_pools_gradient(pool, wanted):
    grad = jax.jit(jax.grad(as_plain_jax(lambda x: pool(x, 3, axes=0)[0])))
    assert_close(grad(f32([1, np.inf, np.inf])), wanted)


def test_a_sliding_maximum_over_a_symbolic_length_still_has_no_gradient():
    grad = jax.grad(as_plain_jax(lambda x: jaxpool.max_pool(x, 2, axes=0).sum()))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*t"), np.float32)
    with pytest.raises(TypeError, match="no gradient"):
        jax.eval_shape(grad, x)


@pytest.mark.parametrize("around", quick_first([jax.jit, lambda fn: fn]), ids=["jit", "eager"])
def test_swaps_and_hooks_hold_inside_and_outside(around):
    swap = functools.partial(jaxpool.swap_pools, ties="split")
    hook = functools.partial(
        jaxpool.rewrite_gradients, hook_for=lambda site: lambda grad, *_: 5 * grad
    )
    flaxs = around(lambda x: linen.max_pool(x, (2,)).sum())
    ours = around(lambda x: jaxpool.max_pool(x, (2,)).sum())
    x = jnp.ones((2, 1))
    for tool, loss, wanted in [(swap, flaxs, 0.5), (hook, ours, 2.5)]:
        for fn in (tool(loss), as_plain_jax(tool(loss)), tool(as_plain_jax(loss))):
            assert_equal(jax.grad(fn)(x), [[wanted]] * 2)
        assert not unusual_operations(jax.grad(as_plain_jax(tool(loss))), x)


@slow
def test_a_report_sees_a_plain_pool_but_counts_no_ties_in_it():
    loss = as_plain_jax(lambda x: jaxpool.max_pool(x, 2, axes=0).sum())
    (row,) = jaxpool.gradient_report(loss, f32([5, 5])).rows
    assert row.tie_share is None
    assert_equal(row.grad_input, [0.5, 0.5])


def test_an_eager_vmap_compiles_only_once(caplog):
    pool, x = jax.vmap(as_plain_jax(lambda x: jaxpool.max_pool(x, 2, axes=0))), normal((3, 14))
    with jax.log_compiles():
        pool(x)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert_equal(pool(x), x.reshape(3, 7, 2).max(-1))
    assert "Compiling" not in caplog.text


def test_a_model_stays_a_model():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jaxpool.nnx.AvgPool((2, 2)))
    plain = as_plain_jax(model)
    assert jax.tree.structure(nnx.state(plain)) == jax.tree.structure(nnx.state(model))
    assert not unusual_operations(plain)
    assert not unusual_operations(pickle.loads(pickle.dumps(as_plain_jax(OTHERS["nnx"]))))
    with pytest.raises(TypeError, match="fn"):
        as_plain_jax(3)
