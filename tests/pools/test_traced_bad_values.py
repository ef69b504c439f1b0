"""What raises in an eager call gives no plausible number under `jit`, and `checkify` reports it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, f32, value_and_gradient
from jax.experimental import checkify
from tiers import quick_only

import jaxpool
import jaxpool.compat.torch as drop_in

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = f32([[1, 2, 3, 40], [1, 2, 3, 40]])
IDS = np.array([[1, 1, 0, -1], [1, 1, 2, 2]])
WEIGHTS = np.float32([[1, 1, 2, 0], [1, 1, 2, -1]])
MASK = np.array([[True, True, True, False]])


def by_ids(pool, **options):
    return lambda x, ids: pool(x, ids, 2, axis=1, **options)


def unpool(y, indices):
    return jaxpool.max_unpool(y, indices, 5, axes=1)


def deviation(x, weights):
    return jaxpool.global_stats_pool(x, 1, weights=weights, mask=MASK, eps=0)[1]


# A pool; its other argument, which is good in row 0 and bad in row 1; and the results of row 0.
CASES = {
    "segment max": (by_ids(jaxpool.segment_max_pool), IDS, [3, 2]),
    "segment max, first": (by_ids(jaxpool.segment_max_pool, ties="first"), IDS, [3, 2]),
    "segment mean": (by_ids(jaxpool.segment_avg_pool), IDS, [3, 1.5]),
    "segment sum": (by_ids(jaxpool.segment_sum_pool), IDS, [3, 3]),
    "segment min": (by_ids(jaxpool.segment_min_pool), IDS, [3, 1]),
    "segment median": (by_ids(jaxpool.segment_median_pool), IDS, [3, 1.5]),
    "segment first": (by_ids(jaxpool.segment_first_pool), IDS, [3, 1]),
    "segment last": (by_ids(jaxpool.segment_last_pool), IDS, [3, 2]),
    "segment gem": (by_ids(jaxpool.segment_gem_pool, p=2), IDS, [3, 2.5**0.5]),
    "segment attention": (by_ids(jaxpool.segment_avg_pool, scores=f32([[0]])), IDS, [3, 1.5]),
    "segment deviation": (
        lambda *a: by_ids(jaxpool.segment_stats_pool, eps=0)(*a)[1],
        IDS,
        [0, 0.5],
    ),
    "unpool, too high": (unpool, np.array([[0, 1, -1, 4], [0, 1, 2, 5]]), [1, 2, 0, 0, 40]),
    "unpool, too low": (unpool, np.array([[0, 1, -1, 4], [0, 1, 2, -2]]), [1, 2, 0, 0, 40]),
    "unpool, unsigned": (unpool, np.uint32([[0, 1, 2, 4], [0, 1, 2, 2**32 - 1]]), [1, 2, 3, 0, 40]),
    "weights": (lambda x, w: jaxpool.global_avg_pool(x, 1, weights=w), WEIGHTS, 2.25),
    "masked weights": (deviation, WEIGHTS, 0.6875**0.5),
    "p": (lambda x, p: jaxpool.lp_pool(x, 2, axes=1, p=p), np.float32([[1], [0]]), [3, 43]),
    "norm_type": (lambda x, p: drop_in.lp_pool1d(x, p, 2), np.float32([[1], [0]]), [3, 43]),
    "infinite norm_type": (
        lambda x, p: drop_in.lp_pool1d(x, p, 2),
        np.float32([[1], [np.inf]]),
        [3, 43],
    ),
}
QUICK = ["segment max", "segment mean", "unpool, too high", "weights", "p", "norm_type"]


@pytest.mark.parametrize("name", quick_only(CASES, QUICK))
def test_a_bad_row_is_nan_in_value_and_derivatives_and_the_others_are_right(name):
    pool, other, wanted = CASES[name]
    with pytest.raises(ValueError):
        pool(X, other)

    @jax.jit
    def results(x, other):
        y, pullback = jax.vjp(pool, x, other)
        tangent = jax.jvp(lambda x: pool(x, other), (x,), (x,))[1]
        grad_x, grad_other = pullback(jnp.ones_like(y))
        grads = [grad_x, grad_other] if other.dtype == np.float32 else [grad_x]
        # What is masked takes no gradient in any case.
        grads = [grad[:, :3] for grad in grads] if name == "masked weights" else grads
        return pool(x, other), y, tangent, *grads

    found = results(X, other)
    # Each of these pools is its own tangent along its input.
    assert_close([result[0] for result in found[:3]], [wanted] * 3)
    for result in found:
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize("name", quick_only(CASES, QUICK))
def test_checkify_reports_a_bad_row_and_no_good_one(name):
    pool, other, _ = CASES[name]
    is_index = other.dtype != np.float32
    errors = checkify.index_checks if is_index else checkify.float_checks
    x = X.astype(np.int32) if is_index else X
    checked = jax.jit(checkify.checkify(pool, errors))
    assert checked(x, other)[0].get() is not None
    assert checked(x, other[[0, 0]])[0].get() is None


@pytest.mark.parametrize("name", ["segment_softmax", "segment_logsumexp_pool"])
def test_a_bad_id_spoils_the_row_of_an_exponential(name):
    pool = by_ids(getattr(jaxpool, name))
    for result in jax.jit(lambda x, ids: value_and_gradient(lambda x: pool(x, ids), x))(X, IDS):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def test_integers_that_cannot_be_nan_are_the_lowest_integer():
    pool = jax.jit(by_ids(jaxpool.segment_max_pool_with_indices))
    y, indices = pool(X.astype(np.int8), IDS)
    assert_equal(y, [[3, 2], [-128, -128]])
    assert_equal(indices, [[2, 1], [-(2**31), -(2**31)]])


@pytest.mark.parametrize("name", ["segment mean", "weights"])
def test_a_bad_row_is_nan_in_plain_jax_too(name):
    pool, other, wanted = CASES[name]
    y = jax.jit(jaxpool.as_plain_jax(pool))(X, other)
    assert_close(y, [wanted, np.full_like(wanted, np.nan, float)])


def test_unpooling_to_a_size_that_is_guessed_too_small_is_nan():
    def round_trip(x, **size):
        return drop_in.max_unpool2d(*drop_in.max_pool2d(x, 2, return_indices=True), 2, **size)

    x = f32(np.arange(49).reshape(1, 7, 7))
    assert np.isnan(jax.jit(round_trip)(x)).all()
    sized = jax.jit(functools.partial(round_trip, output_size=(7, 7)))(x)
    assert_equal(sized[0, 1::2, 1::2], x[0, 1::2, 1::2])
    assert np.count_nonzero(sized) == 9


def test_a_traced_negative_power_of_integers_is_nan():
    pool = functools.partial(drop_in.lp_pool1d, np.array([[1, 2]]), kernel_size=2)
    with pytest.raises(ValueError, match="negative power"):
        pool(-1)
    assert np.isnan(jax.jit(pool)(-1)).all()
