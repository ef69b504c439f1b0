import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_matches_reference,
    f32,
    grad_of_sum,
    normal,
    tied,
)
from tiers import quick_first, slow

from jaxpool import as_plain_jax, gem_pool, global_gem_pool, logsumexp_pool, lp_pool, reference

INF = np.inf
relatively_close = functools.partial(np.testing.assert_allclose, rtol=3e-5, atol=1.2e-38)


@pytest.mark.parametrize(
    ("x", "p", "wanted"),
    [
        ([3, -4], 1, [7]),
        ([3, -4], 1.5, [5.58425]),
        ([3, -4], 3, [4.49794]),
        ([3, -4], INF, [4]),
        ([10, 9], 50, [10.00103]),
        ([0.01, 0.02], 50, [0.02]),
        ([1e4, 1e4, 1e-4, 2e-4], 50, [10139.6, 2e-4]),
        ([3e38, 1], 2, [3e38]),
        ([INF, 1], 2, [INF]),
    ],
)
def test_known_norms_have_finite_gradients(x, p, wanted):
    pool = functools.partial(lp_pool, window_shape=2, axes=0, p=p)
    relatively_close(pool(f32(x)), wanted)
    assert np.isfinite(grad_of_sum(pool, f32(x))).all()


def test_the_input_gradient_has_the_inputs_shape_and_known_values():
    x = f32(np.arange(1, 50).reshape(7, 7).T)
    y, pullback = jax.vjp(lambda x: lp_pool(x, 2, 2, axes=(0, 1), p=3), x)
    (grad,) = pullback(y)
    assert_close(y[0], [10.7722, 31.1708, 52.9788], atol=1e-4)
    assert grad.shape == (7, 7)
    assert_close(grad[0], [0.0928, 5.9412, 7.2183, 15.5274, 15.8743, 24.4626, 0], atol=1e-4)
    assert_equal(grad[-1], 0)


@pytest.mark.parametrize("p", [1, 1.01, 1.5, 2, 3, 4, 7.5, 50, 1e5])
@pytest.mark.parametrize("stride", quick_first([1, 2]))
def test_value_and_gradient_are_accurate_over_the_whole_float_range(p, stride):
    row = [3e38, -1e30, 1e-30, 2e-38, 1.5e-38, 0, 0, -3, 3, 1e37]
    x = f32([row, [0, 1e-30, 1e-37, 0, 2e-38, 1.3e-38, 0, 3, 1e-20, 1e37]])
    options = {"window_shape": 2, "strides": stride, "axes": (0, 1), "p": p}
    relatively_close(lp_pool(x, **options), reference.lp_pool(x, **options))
    relatively_close(
        grad_of_sum(functools.partial(lp_pool, **options), x),
        reference.lp_pool.grad(1, x, **options),
    )


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, INF])
def test_the_gradient_at_zero_is_zero(p):
    assert_close(
        grad_of_sum(lambda x: lp_pool(x, 2, axes=0, p=p), f32([0, 0, 0, -2])), [0, 0, 0, -1]
    )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("x", quick_first([[[0, 3]], [[0, 0, 0], [0, 0, 0], [0, 0, 3]]]))
def test_the_second_derivative_at_zero_is_exact_for_p_2(x, traced):
    def hessian(x, p):
        return jax.hessian(lambda x: lp_pool(x, x.shape, 1, axes=(0, 1), p=p)[0, 0])(x)

    assert_close((jax.jit(hessian) if traced else hessian)(f32(x), 2.0)[0, 0, 0, 0], 1 / 3)


@pytest.mark.parametrize(
    ("name", "argument"),
    quick_first([("lp_pool", "p"), ("gem_pool", "p"), ("logsumexp_pool", "sharpness")]),
)
def test_an_exponent_per_channel_has_the_gradient_of_finite_differences(name, argument):
    x, p, mask = tied((2, 5, 4, 3)), np.array([1.2, 2, 3.5]), tied((2, 5, 4, 1), 1) > 0
    ours = {"lp_pool": lp_pool, "gem_pool": gem_pool, "logsumexp_pool": logsumexp_pool}[name]

    def total(pool, p):
        return pool(x, (3, 2), 1, 1, mask=mask, **{argument: p}).sum()

    loops = getattr(reference, name)
    wanted = [(total(loops, p + h) - total(loops, p - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_close(jax.grad(functools.partial(total, ours))(f32(p)), wanted, rtol=1e-4)


def test_exponents_may_mix_finite_and_infinite():
    assert_matches_reference("lp_pool", tied((6, 2)), (3,), 1, p=np.array([2.0, INF]))


@pytest.mark.parametrize("p", [0.0, -1.0, INF, np.nan])
def test_a_bad_traced_exponent_gives_nan(p):
    assert np.isnan(jax.jit(lambda p: lp_pool(f32([3, 4]), 2, axes=0, p=p))(p)).all()


@slow
@pytest.mark.parametrize("name", ["lp_pool", "gem_pool", "logsumexp_pool"])
def test_long_windows_match_the_reference(name):
    assert_matches_reference(name, normal((40, 1)), (19,), 2, 15)


@pytest.mark.parametrize("pool", [functools.partial(gem_pool, window_shape=2), global_gem_pool])
def test_gem_of_zeros_is_eps_with_finite_gradients(pool):
    value, grads = jax.value_and_grad(lambda x, p: pool(x, axes=0, p=p).sum(), (0, 1))(
        f32([0, 0]), 3.0
    )
    relatively_close(value, 1e-6)
    assert_equal(np.hstack(grads), 0)


def test_gem_does_not_overflow_in_float16():
    x = jnp.array([60000, 60000, 0, 1000], jnp.float16)
    pool = functools.partial(gem_pool, window_shape=2, axes=0, p=20)
    assert pool(x).dtype == jnp.float16
    assert_close(pool(x), [60000, 1000 / 2**0.05], rtol=1e-3)
    assert_close(grad_of_sum(pool, x), [0.5, 0.5, 0, 2**-0.05], rtol=1e-3)


def test_gem_fits_where_the_norm_does_not():
    relatively_close(gem_pool(f32([3e38] * 4), 4, axes=0), [3e38])


def test_logsumexp_survives_extremes():
    x = f32([3e38, -3e38, -1e4, -1e4, -INF, 0, -INF, -INF, INF, 1])
    pool = functools.partial(logsumexp_pool, window_shape=2, axes=0, sharpness=20.0)
    relatively_close(pool(x), [3e38, -1e4, -np.log(2) / 20, -INF, INF])
    assert_close(grad_of_sum(pool, x), [1, 0, 0.5, 0.5, 0, 1, 0, 0, 1, 0])


@pytest.mark.parametrize("name", ["lp_pool", "gem_pool", "logsumexp_pool"])
def test_the_reference_takes_infinities_as_the_pool_does(name):
    x = f32([INF, 1, -INF, 2, INF, INF, INF, -INF, -INF, -INF, INF, 0])
    assert_equal(getattr(reference, name)(x, 2, axes=0)[np.array([0, 2, 3, 5])], INF)
    assert_matches_reference(name, x, 2, axes=0)


@pytest.mark.parametrize("wrap", [lambda fn: fn, as_plain_jax], ids=["usual", "plain"])
def test_a_ratio_that_underflows_still_counts_under_a_small_exponent(wrap):
    x = f32([1e20, 1e-20])
    wanted = np.mean(np.asarray(x, float) ** 0.07) ** (1 / 0.07)
    y = jax.jit(wrap(lambda x: gem_pool(x, 2, axes=0, p=0.07, eps=0)))(x)
    assert_close(y, [wanted], rtol=1e-4)


@pytest.mark.parametrize("exponent", quick_first([1e-9, 1e-3]))
def test_an_exponent_near_zero_gives_the_mean_and_not_the_maximum(exponent):
    x, options = f32([1, 4, 16, np.nan, np.nan, np.nan]), {"window_shape": 2, "axes": 0}
    options["mask"] = ~np.isnan(x)
    assert_close(logsumexp_pool(x, sharpness=exponent, **options), [2.5 + 9 / 8 * exponent, 16, 0])
    assert_matches_reference("logsumexp_pool", x, sharpness=exponent, **options)
    assert_matches_reference("gem_pool", x, p=exponent, **options)
    wanted = 2 * np.exp(np.log(2) ** 2 / 2 * exponent)
    assert_close(gem_pool(x, p=exponent, **options), [wanted, 16, 0])


def test_a_traced_exponent_too_near_zero_to_be_accurate_gives_nan():
    def pools(p):
        x = f32([1, 4])
        return logsumexp_pool(x, 2, axes=0, sharpness=p), gem_pool(x, 2, axes=0, p=p)

    assert np.isnan(jax.jit(pools)(1e-9)).all()


@pytest.mark.parametrize("rest", [0, 1, INF])
@pytest.mark.parametrize("window", [2, 64])
def test_nan_spoils_the_value_and_gradient_of_its_window_only(rest, window):
    x = np.full((8, 64, 64, 8), rest, np.float32)
    x[3, 1, 0, 5] = np.nan
    y, pullback = jax.vjp(lambda x: lp_pool(x, (window, window)), x)
    assert np.argwhere(np.isnan(y)).tolist() == [[3, 0, 0, 5]]
    spoiled = np.isnan(pullback(np.ones_like(y))[0])
    assert spoiled[3, :window, :window, 5].all() and spoiled.sum() == window**2


@pytest.mark.parametrize("padding", quick_first(["VALID", "SAME"]))
def test_a_long_norm_takes_under_ten_times_its_input(padding):
    def step(x):
        y, pullback = jax.vjp(lambda x: lp_pool(x, (997,), 1, padding), x)
        return y, pullback(y)

    on_cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    x = jax.ShapeDtypeStruct((2, 50_000, 8), np.float32, sharding=on_cpu)
    assert jax.jit(step).lower(x).compile().memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


@pytest.mark.parametrize("window", quick_first([[19, 1], [5, 5]]))
def test_the_gradient_in_p_goes_through_every_pass(window):
    x, options = normal((1, 24, 6, 2)), {"window_shape": window, "strides": 1, "padding": (2, 0)}
    got = jax.jit(jax.grad(lambda p: lp_pool(x, p=p, **options).sum()))(2.5)
    above, below = (reference.lp_pool(x, p=2.5 + h, **options).sum() for h in (1e-5, -1e-5))
    assert_close(got, (above - below) / 2e-5)


def test_a_zero_beside_tiny_elements_leaves_them_their_mean():
    y = gem_pool(f32([1e-20, 0, 1e-20, 0]), 3, 1, axes=0, p=2, eps=0)
    assert_close(y, 1e-20 * np.sqrt([2 / 3, 1 / 3]), atol=0)
