"""On one CPU, overlapping Lp windows take a scale only if they need one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, f32, normal, tied
from tiers import pairwise, quick_first

import jaxpool
from jaxpool import reference
from jaxpool._rules import norm

relatively_close = functools.partial(np.testing.assert_allclose, rtol=3e-5, atol=1.2e-38)
ROWS = {"window_shape": 3, "strides": 1, "axes": 0}


@jax.jit
def norms_and_gradient(x, p, grad):
    y, pullback = jax.vjp(lambda x: jaxpool.lp_pool(x, p=p, **ROWS), x)
    return y, pullback(jnp.full_like(y, grad))[0]


def assert_accurate(x, p, grad=1.0):
    x, p = f32(x), float(np.float32(p))
    y, grad_x = norms_and_gradient(x, p, grad)
    relatively_close(y, reference.lp_pool(x, p=p, **ROWS))
    relatively_close(grad_x, grad * reference.lp_pool.grad(1, x, p=p, **ROWS))


@pytest.mark.parametrize("p", [1.01, 2.5, 7.5, 50])
def test_results_are_accurate_at_every_magnitude(p):
    for exponent in range(-36, 37):
        assert_accurate(np.array([1, -0.5, 0, 0.9, 0.3, -1.1]) * 10.0**exponent, p)


def test_the_gradient_is_accurate_for_a_cotangent_of_any_size():
    for exponent in range(-36, 37, 4):
        for size in (1e-10, 1e10):
            assert_accurate(np.array([1, -0.5, 0, 0.9, 0.3, -1.1]) * size, 2.5, 10.0**exponent)


def test_an_element_whose_own_power_underflows_has_a_gradient():
    assert_accurate([1e-10, 1e-30, 1e-10, -1e-30, 1e-10, 0], 2.5)


@pytest.mark.parametrize("stray", [np.inf, np.nan, 3e38])
def test_an_element_in_no_window_changes_nothing(stray):
    def total(x, p):
        return jaxpool.lp_pool(x, 3, 2, axes=0, p=p).sum()

    step = jax.jit(jax.value_and_grad(total, (0, 1)))
    value, (grad_x, grad_p) = step(f32([3, 4, 0, 0, 1, stray]), 2.0)
    assert_close(value, 6)
    assert_close(grad_x, [0.6, 0.8, 0, 0, 1, 0])
    assert_close(grad_p, 2.5 * (0.36 * np.log(0.6) + 0.64 * np.log(0.8)))


def test_nan_spoils_only_the_windows_that_hold_it():
    y, grad_x = norms_and_gradient(f32([np.nan, 1, 2, 1, 2, 1]), 2.5, 1.0)
    assert_equal(np.isnan(y), [True, False, False, False])
    assert_equal(np.isnan(grad_x), [True, True, True, False, False, False])


@pairwise(
    quick=2,
    name=["lp_pool", "gem_pool"],
    window=[((3, 2), 1, 1), ((5, 5), 1, 2), ((3, 3), 2, 0)],
    p=[np.float32(2.5), np.array([1.25, 2, 3.5], np.float32)],
    is_masked=[True, False],
)
def test_an_extreme_neighbour_in_the_batch_changes_only_rounding(name, window, p, is_masked):
    x, loops = normal((2, 6, 5, 3)), getattr(reference, name)
    mask = tied((1, 6, 5, 1), 1) > 0 if is_masked else None

    @jax.jit
    def of_the_first(x, p):
        y, pullback = jax.vjp(lambda x, p: getattr(jaxpool, name)(x, *window, mask=mask, p=p), x, p)
        grad_x, grad_p = pullback(jnp.zeros_like(y).at[0].set(1))
        return y[:1], grad_x[:1], grad_p

    def wanted(p, of=loops):
        return of(x[:1], *window, mask=mask, p=p)

    steps = 1e-6 * np.eye(p.size).reshape(p.size, *p.shape)
    slopes = [(wanted(p + np.float64(h)) - wanted(p - np.float64(h))).sum() / 2e-6 for h in steps]
    for size in (1, 1e30):
        y, grad_x, grad_p = of_the_first(x * f32([1, size]).reshape(2, 1, 1, 1), p)
        assert_close(y, wanted(p))
        assert_close(grad_x, wanted(p, functools.partial(loops.grad, 1)))
        assert_close(np.ravel(grad_p), slopes, rtol=1e-4)


@pytest.mark.parametrize("size", quick_first([1, 1e30]))
def test_only_extreme_input_is_scaled(monkeypatch, size):
    def nan_for_the_scaled_way(backend, window, share, saved, norm):
        return jnp.full_like(saved.x, np.nan)

    monkeypatch.setattr(norm, "_spread_shares", nan_for_the_scaled_way)
    jax.clear_caches()
    x = jax.device_put(f32([0, 0, 0, 1e-6, -5, 1e4]) * size, jax.devices("cpu")[0])
    _, grad_x = norms_and_gradient(x, 2.5, 1.0)
    jax.clear_caches()
    assert_equal(np.isnan(grad_x), size > 1)


@pairwise(quick=1, strides=[1, 3], dtype=["float32", "bfloat16"], is_masked=[False, True])
def test_l2_windows_of_any_magnitude_are_accurate_and_leave_each_other_alone(
    strides, dtype, is_masked
):
    row = np.array([1, -0.5, 0, 0, 0, 0, 0.75, 0.25, -1.5, 1e-9])
    mask = np.arange(10)[None] != 1 if is_masked else None
    options = {"window_shape": 3, "strides": strides, "padding": 1, "axes": 1, "mask": mask}

    @jax.jit
    def step(x, grad):
        y, pullback = jax.vjp(lambda x: jaxpool.lp_pool(x, **options), x)
        return y, pullback(jnp.ones_like(y) * grad)[0]

    usual = step(jnp.asarray([row, row], dtype), jnp.ones((2, 1), dtype))
    for size in 2.0 ** np.arange(-90, 126, 7):
        for grad in (2.0**-80, 1, 2.0**120):
            x = jnp.asarray([row, row * size], dtype)
            y, grad_x = step(x, jnp.asarray([[1], [grad]], dtype))
            assert_equal(y[0], usual[0][0])
            assert_equal(grad_x[0], usual[1][0])
            close = functools.partial(relatively_close, rtol=4 * float(jnp.finfo(dtype).eps))
            close(np.asarray(y[1], float), reference.lp_pool(x, **options)[1])
            close(np.asarray(grad_x[1], float), grad * reference.lp_pool.grad(1, x, **options)[1])
