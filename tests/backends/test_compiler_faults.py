"""Results that XLA gets wrong, or rounds in two ways, unless a pool prevents it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_pairs_close,
    f32,
    normal,
    value_and_gradient,
    weights,
)
from table import CROPPING, NOT_LINEAR
from tiers import pairwise, quick_first, quick_only, slow

import jaxpool
from jaxpool import global_avg_pool, reference


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gradient_of_a_norm_behind_a_cast(dtype):
    x = f32([1 - jnp.finfo(dtype).eps.item() / 8, 0.5])
    grad = jax.jit(jax.grad(lambda x: jaxpool.lp_pool(x.astype(dtype), 2, axes=0).sum()))(x)
    assert_close(grad, np.array([2, 1]) / 5**0.5, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", quick_only(NOT_LINEAR, ["lp", "median", "deviation"]))
def test_a_rule_sees_a_sum_in_bfloat16_as_it_is_stored(name):
    """A CPU adds in float32, and drops the rounding if its reader widens the sum again."""
    a, b = jnp.ones((1, 8, 8, 4), "bfloat16"), jnp.asarray(normal((1, 8, 8, 4)) / 128, "bfloat16")
    step = functools.partial(value_and_gradient, NOT_LINEAR[name])
    stored = (np.asarray(a, float) + np.asarray(b, float)).astype(a.dtype)
    # In float32, where nothing is rounded on the way, the other tests check the pool.
    wanted = jax.jit(step)(stored.astype(np.float32))
    assert_pairs_close(jax.jit(lambda a, b: step(a + b))(a, b), wanted, rtol=2**-7, atol=1e-5)


def test_rounding_keeps_the_smallest_half_floats():
    x = jnp.asarray([3, 4], "float16") * 2.0**-24
    assert_equal(jaxpool.lp_pool(x, 2, axes=0), 5 * 2.0**-24)


@slow
@pytest.mark.parametrize("name", quick_only(CROPPING, ["avg 17/1/16"]))
def test_passes_that_crop_equal_the_reference(backend, name, monkeypatch):
    x, pool = normal((1, 8, 8, 2)), name.split()[0].strip(",") + "_pool"
    got = jax.jit(functools.partial(value_and_gradient, CROPPING[name]))(x)
    loops = getattr(reference, pool)
    monkeypatch.setattr(
        jaxpool, pool, lambda *a: (loops(*a), loops.grad(weights(got[0].shape), *a))
    )
    assert_pairs_close(got, CROPPING[name](x))


# JAX 0.10.2 has a CPU kernel that gets a sum of products wrong, once its result is this large.
A, B = np.abs(normal((2, 256, 64)))
ROWS = np.abs(normal((256, 256, 64), 1))
MEANS = {
    "global": lambda x: global_avg_pool(x, -1),
    "sliding": lambda x: jaxpool.avg_pool(x, 64, axes=-1),
    "one axis of two": lambda x: jaxpool.avg_pool(x, (1, 64), axes=(1, 2)),
    "adaptive": lambda x: jaxpool.adaptive_avg_pool(x, 1, axes=-1),
    "statistics": lambda x: jaxpool.global_stats_pool(x, -1)[0],
    "weighted": lambda x: global_avg_pool(x, -1, weights=jnp.ones((1, 1, 64))),
    "gem": lambda x: jaxpool.global_gem_pool(x, -1, p=1, eps=0),
}


@pairwise(name=MEANS, other=[B[:, None], ROWS])
def test_the_mean_of_a_product_with_a_broadcast_array(name, other):
    def results(a, other):
        x = a[None] * other
        return [y.reshape(256, 256) for y in (MEANS[name](x), *jax.jvp(MEANS[name], (x,), (x,)))]

    assert_pairs_close(jax.jit(results)(A, other), [(A * other).mean(-1, float)] * 3)


@pytest.mark.parametrize(
    ("heads", "length", "features"), quick_first([(300, 40, 300), (300, 300, 40), (40, 300, 300)])
)
def test_many_sets_of_weights_over_one_input_are_a_matrix_product(heads, length, features):
    x, w = normal((features, length)), np.exp(normal((heads, length), 1))
    means = jax.vmap(lambda x, w: global_avg_pool(x, 1, weights=w[None]), (None, 0))
    cotangent, total = weights((heads, features)), w.sum(1, keepdims=True, dtype=float)
    y = w / total @ x.T
    grad_w = (cotangent @ x - (cotangent * y).sum(1, keepdims=True)) / total
    assert_close(jax.jit(means)(x, w), y)

    def loss(x, w):
        return (means(x, w) * cotangent).sum() + (x**2).sum()

    grads = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    assert_pairs_close(grads, (cotangent.T @ (w / total) + 2 * x, grad_w), atol=2e-5)
