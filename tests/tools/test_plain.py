"""Pools as JAX's ordinary operations."""

import concurrent.futures
import functools
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import EVERY, assert_close, assert_equal, f32, normal, tied
from jax.experimental import checkify, jet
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


@pytest.mark.parametrize("p", quick_first([2, 2.5, 50]))
def test_a_norm_is_accurate_over_the_whole_float_range(p):
    x = np.float32([[3, -4]]) * np.float32([1e-37, 1e-20, 1, 1e20, 5e37])[:, None]
    y = jax.jit(as_plain_jax(lambda x: jaxpool.lp_pool(x, 2, axes=1, p=p)))(x)
    assert_close(y[:, 0] / x[:, 0], (3.0**p + 4.0**p) ** (1 / p) / 3)


def test_a_sum_of_products_is_right_with_no_barrier(fast_code):
    a, b = normal((256, 64)), normal((256, 64), 1)
    mean = jax.jit(as_plain_jax(lambda a, b: jaxpool.global_avg_pool(a[None] * b[:, None], -1)))
    assert_close(mean(a, b), b @ a.T / 64)


def test_taylor_series_go_through():
    def series(pool):
        y, terms = jet.jet(as_plain_jax(pool), (f32([3, 4]),), ((f32([1, 0]), f32([0, 0])),))
        return np.ravel([y, *terms])

    assert_close(series(lambda x: jaxpool.avg_pool(x * x, 2, axes=0)), [12.5, 3, 1])
    assert_close(series(lambda x: jaxpool.max_pool(-x * x, 2, axes=0)), [-9, -6, -2])
    assert_close(series(lambda x: jaxpool.lp_pool(x, 2, axes=0)), [5, 3 / 5, 16 / 125])
    assert_close(series(lambda x: jaxpool.global_max_pool(-x * x, 0)), [-9, -6, -2])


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


def test_swaps_and_hooks_just_call_their_function():
    def loss(x):
        return linen.max_pool(x, (2,)).sum()

    hooked = jaxpool.rewrite_gradients(loss, lambda site: lambda grad_input, *_: 5 * grad_input)
    for fn in (jaxpool.swap_pools(loss, ties="split"), hooked):
        assert_equal(jax.grad(as_plain_jax(fn))(jnp.ones((2, 1))), [[1], [0]])


def test_a_model_stays_a_model():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jaxpool.nnx.AvgPool((2, 2)))
    plain = as_plain_jax(model)
    assert jax.tree.structure(nnx.state(plain)) == jax.tree.structure(nnx.state(model))
    assert not unusual_operations(plain)
    assert not unusual_operations(pickle.loads(pickle.dumps(as_plain_jax(OTHERS["nnx"]))))
    with pytest.raises(TypeError, match="fn"):
        as_plain_jax(3)


@slow
def test_onnxruntime_gives_each_pools_values_but_for_those_that_the_manual_lists():
    script = Path(__file__).parents[1] / "to_onnx.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outcomes, is_clean = json.loads(run.stdout.splitlines()[-1])
    others = {name: outcome for name, outcome in outcomes.items() if outcome != "same"}
    assert others.keys() == {"fractional", "unpool", "segments by row"}, others
    assert all(outcome.startswith("refused") for outcome in others.values())
    assert is_clean
