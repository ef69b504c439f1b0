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
from tiers import quick_first

import jaxpool
from jaxpool import max_pool, max_pool_with_indices, min_pool, pool_mask, reference

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("x", "args", "options", "wanted"),
    [
        ([1, 2, 3, 4, 5, 6], (3, 3, 1), {"ceil_mode": True}, [2, 5, 6]),
        ([1, 2, 3], (2, 2, 1), {"ceil_mode": True}, [1, 3]),
        ([1, 2, 3, 4, 5], (3, 1, 2), {"dilation": 2}, [3, 4, 5, 4, 5]),
        ([1, 2], (3, 2), {"ceil_mode": True}, [2]),
        ([3, 1, 2], (2, 1, "causal"), {}, [3, 3, 2]),
        ([3, 1, 2], (2, 1, "Same"), {}, [3, 2, 2]),
        ([-3, -1, -2], (2, 1, "SAME_LOWER"), {}, [-3, -1, -1]),
        ([3, 1, 2], (10**6, 1, "SAME"), {}, [3, 3, 3]),
        ([3, 1, 2], (2, 10**12), {}, [3]),
    ],
)
def test_known_maxima(x, args, options, wanted):
    assert_equal(max_pool(f32(x), *args, axes=0, **options), wanted)


@pytest.mark.parametrize(
    ("x", "args", "options", "wanted"),
    [
        ([1, 5, 2, 4], (2, 1), {"dilation": 2}, [0, 1, 1, 0]),
        ([9, NAN, 1, 2], (4,), {}, [0, 1, 0, 0]),
        ([NAN, INF, NAN, 2], (4,), {}, [0.5, 0, 0.5, 0]),
        ([NAN, INF, NAN, 2], (4,), {"ties": "first"}, [0, 0, 1, 0]),
        ([-INF, -INF], (3, 1, 1), {}, [1, 1]),
        ([-INF, -INF], (3, 1, 1), {"ties": "first"}, [2, 0]),
        ([5, 5, 5], (2, 1), {}, [0.5, 1, 0.5]),
        ([-0.0, 0.0], (2,), {}, [0.5, 0.5]),
    ],
)
def test_known_gradients(x, args, options, wanted):
    assert_equal(grad_of_sum(lambda x: max_pool(x, *args, axes=0, **options), f32(x)), wanted)


def test_three_tied_maxima_get_a_third_each():
    grad = grad_of_sum(lambda x: max_pool(x, 2, axes=(0, 1)), f32([[5, 5], [5, 0]]))
    assert_close(grad, [[1 / 3, 1 / 3], [1 / 3, 0]])


def test_first_is_row_major_in_the_order_of_axes():
    x = f32([[0, 5], [5, 0]])
    assert_equal(
        grad_of_sum(lambda x: max_pool(x, 2, axes=(1, 0), ties="first"), x), [[0, 0], [1, 0]]
    )


@pytest.mark.parametrize(
    "pool", quick_first([max_pool, min_pool, jaxpool.lp_pool, jaxpool.logsumexp_pool])
)
@pytest.mark.parametrize("size", [2, 64])
def test_nan_wins_in_an_array_large_enough_for_library_kernels(pool, size):
    x = normal((8, 64, 64, 64))
    x[3, 1, 0, 5] = NAN
    fn = functools.partial(pool, window_shape=(size, size))
    for y in (fn(x), jax.vjp(fn, x)[0]):
        assert np.argwhere(np.isnan(y)).tolist() == [[3, 0, 0, 5]]


@pytest.mark.parametrize("ties", ["split", "first"])
@pytest.mark.parametrize(
    ("length", "size", "stride", "padding", "dilation"),
    quick_first(
        [(50, 17, 1, 16, 1), (90, 37, 5, "SAME", 2), (300, 289, 7, "CAUSAL", 1), (70, 23, 23, 0, 1)]
    ),
)
def test_long_windows_keep_both_tie_rules(ties, length, size, stride, padding, dilation):
    x = np.stack([tied(length), np.full(length, -INF), np.where(tied(length, 1) > 1, NAN, 1)], -1)
    options = {"dilation": dilation, "ties": ties}
    assert_matches_reference("max_pool", f32(x), (size,), stride, padding, **options)


@pytest.mark.parametrize(
    ("ties", "wanted"), [("first", [1, 0, 0]), ("split", [1 / 3, 1 / 3, 1 / 3])]
)
def test_ties_in_a_window_that_is_pooled_an_axis_at_a_time(ties, wanted):
    # The first of these by rows is the last by columns.
    places, x = ([0, 2, 4], [4, 2, 0]), np.zeros((7, 7), np.float32)
    x[places] = 1
    grad = grad_of_sum(lambda x: max_pool(x, (5, 5), 2, axes=(0, 1), ties=ties)[0, 0], x)
    assert_close(np.asarray(grad)[places], wanted)


def test_more_ties_than_a_byte_counts_are_split_evenly():
    grad = grad_of_sum(lambda x: max_pool(x, 300, axes=(0, 1)), jnp.ones((300, 300), jnp.float32))
    np.testing.assert_allclose(grad, 1 / 90000, rtol=1e-6)


def test_half_precision_gradients_accumulate_in_float32():
    x = jnp.zeros(1199, jnp.bfloat16).at[599].set(1)
    assert grad_of_sum(lambda x: max_pool(x, 600, 1, axes=0), x)[599] == 600


@pytest.mark.parametrize("window", quick_first([[2, 2, 0], [3, 2, 1], [3, 1, 1], [5, 1, 2]], 2))
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_winners_are_found_behind_a_fused_producer(dtype, window):
    @jax.jit
    def pooled(x, scale):
        z = (x * scale + 0.3).astype(dtype)
        return z, grad_of_sum(lambda z: max_pool(z, *window, axes=(1, 2)), z)

    z, grad = pooled(normal((1, 12, 12, 32)), np.float32(1.7))
    wanted = reference.max_pool.grad(1, z, *window, axes=(1, 2))
    assert_close(np.asarray(grad, float), wanted, rtol=4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint32", "float16", "bfloat16", "float8_e4m3fn"]
)
def test_extrema_keep_any_real_dtype(dtype):
    x = jnp.asarray([0, 0, 1, 1, 0]).astype(dtype)
    high, low = (pool(x, 2, 2, 1, axes=0) for pool in (max_pool, min_pool))
    assert high.dtype == low.dtype == x.dtype
    assert_equal(np.stack([high, low]).astype(int), [[0, 1, 1], [0, 0, 0]])


def test_the_lowest_integer_beats_padding():
    y, indices = max_pool_with_indices(jnp.full(2, -128, jnp.int8), 3, 1, 1, axes=0)
    assert (y.tolist(), indices.tolist()) == ([-128, -128], [0, 0])


def test_masked_elements_are_absent_even_if_nan():
    x, mask = f32([-INF, NAN, NAN, 9, -4, 7]), np.array([1, 0, 0, 0, 1, 0], bool)
    y, indices = max_pool_with_indices(x, 2, mask=mask, axes=0)
    assert (y.tolist(), indices.tolist()) == ([-INF, 0, -4], [0, -1, 4])
    assert_equal(grad_of_sum(lambda x: max_pool(x, 2, mask=mask, axes=0), x), mask)
    assert_equal(pool_mask(mask, 2, axes=0), [True, False, True])


def test_indices_name_the_first_winner_while_the_gradient_is_split():
    pool = functools.partial(max_pool_with_indices, window_shape=3, axes=0, ties="split")
    assert_equal(pool(f32([1, 4, 4]))[1], [1])
    assert_equal(grad_of_sum(lambda x: pool(x)[0], f32([1, 4, 4])), [0, 0.5, 0.5])


def test_indices_of_long_windows_match_the_reference():
    x = tied((19, 2, 40))
    got = max_pool_with_indices(x, (21, 18), 3, "SAME", axes=(2, 0))
    wanted = reference.max_pool_with_indices(x, (21, 18), 3, "SAME", axes=(2, 0))
    assert got[1].dtype == np.int32
    assert_equal(got, wanted)
