"""Weighted means and statistics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_pairs_close, f32, normal, tied, weights
from hypothesis import given
from hypothesis import strategies as st
from tiers import quick_first, slow

from jaxpool import global_avg_pool, global_stats_pool, reference, saved_for_backward


def test_a_weighted_mean_and_its_gradients_by_hand():
    mean = jax.value_and_grad(lambda x, w: global_avg_pool(x, 0, weights=w), (0, 1))
    value, grads = mean(f32([1, 3]), f32([3, 1]))
    assert value == 1.5
    assert_close(grads, [[0.75, 0.25], [-0.125, 0.375]])


@pytest.mark.parametrize(
    ("channels", "shape"),
    [(3, (2, 7, 5, 3)), (3, (2, 7, 1, 1)), (3, (1, 1, 1, 3)), (1, (1, 7, 5, 1))],
)
def test_statistics_are_numpys(channels, shape):
    x, w = normal((2, 7, 5, channels)), np.exp(normal(shape, 1))
    average = functools.partial(np.average, axis=(1, 2), weights=w + 0 * x, keepdims=True)
    mean = average(x.astype(float))
    std = np.sqrt(average((x - mean) ** 2) + 1e-5)
    assert_pairs_close([global_avg_pool(x, (1, 2), weights=w, keepdims=True)], [mean])
    assert_pairs_close(global_stats_pool(x, (1, 2), weights=w, keepdims=True), (mean, std))
    plain = x.mean((1, 2)), np.sqrt(x.var((1, 2)) + 0.5)
    assert_pairs_close(global_stats_pool(x, (1, 2), eps=0.5), plain)


def test_a_large_mean_does_not_swamp_the_deviation():
    assert_close(global_stats_pool(f32([10000, 10001, 10002]), 0, eps=0), [10001, (2 / 3) ** 0.5])


def test_one_odd_element_among_many_large_ones_has_its_deviation():
    x = np.full(100_000, 12345678, np.float32)
    x[0] += 1
    assert_close(global_stats_pool(x, 0, eps=0)[1], x.std(dtype=float), atol=0)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_the_deviation_of_integers_that_no_float_tells_apart(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[2**24, 2**24 + 1], [high - 2, high], [low, low + 6], [low, high]], dtype)
    assert_close(global_stats_pool(x, 1, eps=0)[1], [0.5, 1, 3, 2**31])


def test_the_gradient_of_statistics_in_their_weights_beside_a_large_mean():
    x = f32([2**24, 2**24 + 2])
    slopes = jax.jit(jax.jacrev(lambda w: global_stats_pool(x, 0, weights=w, eps=0)))(f32([3, 1]))
    # With a share s on the second, the mean is 2 * s and the deviation 2 * sqrt(s * (1 - s)).
    share_slopes = np.array([-1, 3]) / 16
    assert_close(slopes, [2 * share_slopes, share_slopes / (3 / 4) ** 0.5])


@pytest.mark.parametrize("eps", [0, 1e-5])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("run", quick_first([jax.jit, jax.disable_jit()]), ids=["jit", "eager"])
def test_constant_and_empty_rows_have_no_gradient_of_std(eps, weighted, run):
    # Most of these means are rounded, so the distances from them are not quite 0.
    levels = np.array([0, 1, 0.1, 1 / 3, -7.7, 1e-20, np.nan], np.float32)
    x, w = np.repeat(levels[:, None], 37, 1), np.exp(normal((7, 37)))

    def total(x, w):
        options = {"weights": w if weighted else None, "mask": ~np.isnan(levels[:, None])}
        return global_stats_pool(x, 1, eps=eps, **options)[1].sum()

    value, grads = run(jax.value_and_grad(total, (0, 1)))(x, w)
    assert_close(value, 6 * eps**0.5, atol=5e-6)
    assert_close(grads, 0, atol=2e-6)


@pytest.mark.parametrize("eps", [0, 1e-5])
def test_a_mean_that_is_rounded_does_not_show_in_the_gradient_of_the_deviation(eps):
    gradient = jax.jit(jax.grad(lambda x: global_stats_pool(x, 1, eps=eps)[1].sum()))
    assert_equal(gradient(np.full((200, 7), 67723.14, np.float32)), 0)
    x = 1e4 + 0.01 * normal((50, 7))
    distances = x - x.mean(1, float, keepdims=True)
    assert_close(gradient(x), distances / 7 / np.sqrt(x.var(1, float, keepdims=True) + eps))


@pytest.mark.parametrize("pool", [global_avg_pool, lambda *a, **k: global_stats_pool(*a, **k)[0]])
@pytest.mark.parametrize("shared", [{"weights": f32([3, 1])}, {"mask": np.array([True, False])}])
def test_gradients_per_example_with_shared_weights_or_a_shared_mask(pool, shared):
    got = jax.jit(jax.vmap(jax.grad(lambda x: pool(x, 0, **shared))))(normal((3, 2)))
    assert_close(got, [[0.75, 0.25] if "weights" in shared else [1, 0]] * 3)


def test_a_mask_hides_nan_and_a_weight_of_zero_does_not():
    x, mask = f32([1, 3, np.nan]), np.array([True, True, False])
    assert np.isnan(global_avg_pool(x, 0, weights=[1, 1, 0]))
    assert np.isnan(global_stats_pool(x, 0, weights=[1, 1, 0])).all()

    def total(x, w):
        return sum(global_stats_pool(x, 0, mask=mask, weights=w, eps=0))

    value, grads = jax.value_and_grad(total, (0, 1))(x, f32([1, 1, np.nan]))
    assert value == 3
    assert_close(grads, [[0, 1, 0], [-0.5, 0.5, 0]])


def test_weights_that_sum_to_zero_give_zero_and_no_gradient():
    def total(x, w):
        return global_avg_pool(x, 0, weights=w) + sum(global_stats_pool(x, 0, weights=w))

    value, grads = jax.value_and_grad(total, (0, 1))(f32([1, 3]), f32([0, 0]))
    assert value == 0
    assert_equal(grads, 0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_weights_does_not_matter(scale):
    gradient = jax.grad(lambda w: global_avg_pool(f32([1, 3]), 0, weights=w))
    assert_close(np.asarray(gradient(f32([3, 1]) * scale), float) * scale, [-0.125, 0.375])


@slow
@pytest.mark.parametrize(
    ("x", "w", "wanted"),
    [
        ([1e-3, 3e-3], [1e-36, 1e-36], 2e-3),
        ([1e-30, 5e-30], [3e-20, 1e-20], 2e-30),
        ([1e3, 5e3], [3e38, 1e38], 2e3),
        ([3e38, 1e38], [0.5, 0.5], 2e38),
        ([3e38, 1e38], [1, 1], 2e38),
        ([3e38, 1e38], [3e38, 3e38], 2e38),
        ([2e-38, 4e-38], [1e-3, 1e-3], 3e-38),
    ],
)
def test_a_weighted_mean_survives_products_that_are_out_of_range(backend, x, w, wanted):
    value, grad = jax.value_and_grad(lambda x: global_avg_pool(x, 0, weights=f32(w)))(f32(x))
    assert_close([value, global_stats_pool(f32(x), 0, weights=f32(w))[0]], wanted, atol=0)
    two_channels = global_avg_pool(f32([x, x]), 1, weights=f32([w]))
    assert_close(two_channels, [wanted] * 2, atol=0)
    assert_close(grad, np.divide(w, sum(w)))


@pytest.mark.parametrize(
    ("x", "w", "eps"),
    [
        ([1, 3, 1e30], [1, 1, 0], 0),
        ([1e-20, 3e-20, -3e38], [1, 1, 0], 0),
        ([0, 1, 1e30], [1, 1, 1e-30], 0),
        ([1e-3, 3e-3, 4e-3], [1e-36, 2e-36, 1e-36], 0),
        ([1, 3, 1e30], None, 0),
        ([1e-30, 3e-30, 4e-30], None, 0),
        ([3e38, 3e38, -3e38], None, 1e-5),
        ([1e-30, 3e-30, 4e-30], None, 1e-5),
        ([2.0**127, 2.0**127], None, 1e-5),
        ([2.0**24, 2.0**24 + 2], None, 0),
        ([2.0**24, 2.0**24 + 2, 2.0**24 + 6], [1, 2, 1], 0),
    ],
)
def test_a_deviation_and_its_gradient_are_right_whenever_they_fit(x, w, eps):
    def std(x):
        return global_stats_pool(x, 0, weights=None if w is None else f32(w), eps=eps)[1]

    shares = np.full(len(x), 1 / len(x)) if w is None else np.divide(w, sum(w))
    distances = x - shares @ x
    wanted = np.sqrt(shares @ distances**2 + eps)
    # A small gradient from above must survive too.
    value, pullback = jax.vjp(std, f32(x))
    assert_close(value, wanted, atol=0)
    slopes = shares * distances / wanted
    assert_close(pullback(f32(1e-9))[0], 1e-9 * slopes, atol=1e-15 * np.abs(slopes).max())


@pytest.mark.parametrize("weighted", [False, True])
def test_an_extreme_example_changes_no_digit_of_the_others(weighted):
    def results(x, w):
        y, pullback = jax.vjp(lambda x: global_stats_pool(x, 1, weights=w, eps=0), x)
        return *y, *pullback(y)

    x, w = normal((4, 300, 5)), np.exp(normal((4, 300, 1), 1)) if weighted else None
    scales = f32([1, 1, 2.0**100, 2.0**-100])[:, None, None]
    usual, extreme = (jax.jit(results)(each, w) for each in (x, x * scales))
    for got, wanted in zip(extreme, usual, strict=True):
        assert_equal(got[:2], wanted[:2])
        assert_close(got / scales.reshape(-1, *[1] * (got.ndim - 1)), wanted, atol=1e-7)


@slow
@pytest.mark.parametrize("size", [1e-35, 1e-5, 1, 1e30])
def test_weights_of_every_magnitude_give_the_same_results(backend, size):
    x, w = size * (3 + normal((1, 101))), np.exp(normal((1, 101), 1) / 4)
    weights = w * 2 ** np.arange(-124, 127, dtype=np.float32)[:, None]
    rows = np.broadcast_to(x, weights.shape)
    mean, std = (each.item() for each in reference.global_stats_pool(x, 1, weights=w))
    assert_close(global_avg_pool(rows, 1, weights=weights), mean, atol=0)
    for got, wanted in zip(global_stats_pool(rows, 1, weights=weights), (mean, std), strict=True):
        assert_close(got, wanted, atol=0)


def test_a_tiny_mean_survives_small_weights_beside_an_eps():
    x, w = np.full(1000, 1e-37, np.float32), np.full(1000, 1e-3, np.float32)
    assert_close(global_stats_pool(x, 0, weights=w)[0], 1e-37, atol=0)


def test_integers_and_complex_numbers_are_weighted_too():
    assert global_avg_pool(np.array([127, 127], np.int8), 0, weights=[100, 3]) == 127
    assert global_avg_pool(np.array([1 + 2j, 3 + 6j]), 0, weights=[3, 1]) == 1.5 + 3j


@given(data=st.data())
def test_any_weights_and_mask_equal_the_reference(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axes = data.draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))
    seed, dtype = (
        data.draw(st.integers(0, 2**32)),
        data.draw(st.sampled_from(["float32", "bfloat16"])),
    )

    def broadcastable(seed):
        return tied([data.draw(st.sampled_from([n, 1])) for n in shape], seed)

    mask = broadcastable(seed + 1) >= -1 if data.draw(st.booleans()) else None
    w = np.abs(broadcastable(seed + 2)) if data.draw(st.booleans()) else None
    x = jnp.asarray(np.where(True if mask is None else mask, tied(shape, seed), np.nan), dtype)
    options = {"axes": axes, "mask": mask, "keepdims": data.draw(st.booleans())}
    eps = data.draw(st.sampled_from([0, 1e-5, 0.5]))
    wanted = reference.global_stats_pool(x, **options, weights=w, eps=eps)
    cotangent = weights(wanted[0].shape), weights(wanted[0].shape) + 1

    @jax.jit
    def results(x, w):
        y, pullback = jax.vjp(lambda x: global_stats_pool(x, **options, weights=w, eps=eps), x)
        (grad,) = pullback(tuple(jnp.asarray(c, dtype) for c in cotangent))
        return global_avg_pool(x, **options, weights=w), *y, grad

    grad = reference.global_stats_pool.grad(cotangent, x, **options, weights=w, eps=eps)
    tolerance = {"rtol": float(jnp.finfo(dtype).eps)} if dtype == "bfloat16" else {}
    assert_pairs_close(results(x, w), (wanted[0], *wanted, grad), **tolerance)


def test_first_and_second_derivatives_in_input_and_weights_are_the_finite_differences():
    point, mask = np.array([1, 4, 2, 9, 0.5, 2, 1, 3]), np.array([True, True, True, False])

    def loss(pool, z):
        mean, std = pool(z[:4], 0, weights=z[4:], mask=mask)
        return mean * std

    def slope(fn):
        return lambda z: np.array([(fn(z + h) - fn(z - h)) / 2e-4 for h in 1e-4 * np.eye(8)])

    gradient = slope(functools.partial(loss, reference.global_stats_pool))
    ours = functools.partial(loss, global_stats_pool)
    assert_close(jax.jit(jax.grad(ours))(f32(point)), gradient(point))
    assert_close(jax.jit(jax.hessian(ours))(f32(point)), slope(gradient)(point), atol=1e-5)


def test_only_the_arguments_and_a_few_sums_are_saved():
    x, w = (jax.ShapeDtypeStruct((8, 500, n), "bfloat16") for n in (64, 1))
    for pool in (global_avg_pool, global_stats_pool):
        report = saved_for_backward(lambda x, w, pool=pool: pool(x, 1, weights=w), x, w)
        # Per output, a mean in two parts and a deviation; and three numbers per row of weights.
        assert 0 <= report.nbytes - 2 * (x.size + w.size) <= 3 * 4 * (8 * 64 + 8)


@pytest.mark.parametrize(
    ("shape", "mend"),
    [
        ((2, 5, 4, 1), r"input that needs broadcasting.*\(2, 5, 4, 3\)"),
        ((2, 1, 4), "Add axes"),
        ((2, 1, 5, 1), r"along axes \[2\]"),
        ((2, 1, 4, 3, 1), "Drop its extra axes"),
    ],
)
def test_weights_of_the_wrong_shape_are_told_the_right_mend(shape, mend):
    with pytest.raises(ValueError, match=mend):
        global_avg_pool(np.ones((2, 1, 4, 3)), 2, weights=np.ones(shape))
