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
    weights,
)
from table import EVERY
from tiers import slow

import jaxpool
from jaxpool import avg_pool


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [4, 6, 3]),
        ({"count_include_pad": False}, [6, 6, 6]),
        ({"divisor_override": 2}, [6, 9, 3]),
        ({"mask": np.array([True, False, True, False])}, [3, 6, 0]),
    ],
)
def test_the_divisor_counts_requested_padding_but_not_overhang(options, wanted):
    assert_close(avg_pool(f32([6, 6, 6, 6]), 3, 2, 1, ceil_mode=True, axes=0, **options), wanted)


@pytest.mark.parametrize(
    ("shape", "value", "dtype", "result"),
    [
        ((2,), 200, "uint8", float),
        ((2,), 40000, "float16", "float16"),
        ((32, 32), 1, "bfloat16", "bfloat16"),
        ((4,), True, "bool", float),
    ],
)
def test_sums_neither_overflow_nor_stall(shape, value, dtype, result):
    y = avg_pool(jnp.full(shape, value, dtype), shape, axes=range(len(shape)))
    assert y.dtype == jnp.result_type(result)
    assert y.item() == value


def test_an_infinity_stays_in_its_own_windows():
    assert_equal(avg_pool(f32([np.inf, 1, 3, 5]), 2, 1, axes=0), [np.inf, 2, 4])


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_long_windows_match_the_reference(count_include_pad):
    options = {"ceil_mode": True, "count_include_pad": count_include_pad}
    assert_matches_reference("avg_pool", normal((45, 30, 1)), (37, 19), (5, 4), (20, 3), **options)


@pytest.mark.parametrize("name", ["avg", "avg masked", "adaptive avg", "global avg"])
def test_averages_transpose(name):
    x = normal((1, 8, 8, 2))
    y = EVERY[name](x)
    (transposed,) = jax.linear_transpose(EVERY[name], x)(weights(y.shape))
    columns = jax.vmap(EVERY[name])(np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape))
    assert_close(transposed.ravel(), columns.reshape(x.size, -1) @ weights(y.shape).ravel())


@slow
def test_gmres_solves_through_an_average():
    matrix = np.eye(6) + (np.eye(6, k=-1) + np.eye(6) + np.eye(6, k=1)) / 3

    def solve(b):
        return jax.scipy.sparse.linalg.gmres(lambda x: x + avg_pool(x, 3, 1, 1, axes=0), b)[0]

    b = normal(6)
    assert_close(solve(b), np.linalg.solve(matrix, b), atol=1e-5)
    assert_close(grad_of_sum(solve, b), np.linalg.solve(matrix.T, np.ones(6)), atol=1e-5)


def test_the_mean_of_complex_numbers():
    assert jaxpool.avg_pool(np.array([1 + 2j, 3 + 6j]), 2, axes=0) == 2 + 4j


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("avg_pool", (3, 2, 1), {"mask": np.arange(7) != 2}),
        ("global_avg_pool", (), {}),
        ("adaptive_avg_pool", (4,), {}),
        ("blur_pool", (3,), {}),
        ("max_unpool", (np.arange(7)[::-1], 9), {}),
    ],
)
def test_every_linear_pool_takes_complex_input(name, args, options):
    x, loops = (normal(7) + 1j * normal(7, 1)).astype("complex64"), getattr(jaxpool.reference, name)
    y, pullback = jax.vjp(lambda x: getattr(jaxpool, name)(x, *args, axes=0, **options), x)
    assert y.dtype == x.dtype
    assert_close(
        y, loops(x.real, *args, axes=0, **options) + 1j * loops(x.imag, *args, axes=0, **options)
    )
    assert_close(pullback(y)[0], loops.grad(y, x, *args, axes=0, **options))
