"""Pools over segments."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_matches_reference,
    assert_pairs_close,
    f32,
    grad_of_sum,
    normal,
    tied,
    torch_value_and_gradient,
    value_and_gradient,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool import reference, segment_avg_pool, segment_max_pool, segment_max_pool_with_indices

POOLS = {
    "split": ("segment_max_pool", {}),
    "first": ("segment_max_pool", {"ties": "first"}),
    "mean": ("segment_avg_pool", {}),
}
PICKING = {
    "min": ("segment_min_pool", {}),
    "first min": ("segment_min_pool", {"ties": "first"}),
    "median": ("segment_median_pool", {}),
    "first median": ("segment_median_pool", {"ties": "first"}),
    "first element": ("segment_first_pool", {}),
    "last element": ("segment_last_pool", {}),
}
ADDING = {
    "sum": ("segment_sum_pool", {}),
    "logsumexp": ("segment_logsumexp_pool", {}),
    "gem": ("segment_gem_pool", {}),
    "softmax": ("segment_softmax", {}),
}
EVERY = POOLS | PICKING | ADDING


def ids_of(shape, count, seed=0):
    return np.random.default_rng(seed).integers(-1, count, shape)


def test_a_maximum_by_hand():
    x, ids = f32([5, 1, 5, 7]), np.array([0, 2, 0, -1])
    assert_equal(segment_max_pool(x, ids, 3), [5, 0, 1])
    assert_equal(segment_max_pool_with_indices(x, ids, 3), ([5, 0, 1], [0, -1, 1]))
    assert_equal(grad_of_sum(lambda x: segment_max_pool(x, ids, 3), x), [0.5, 1, 0.5, 0])
    for ties, wanted in [("first", [1, 1, 0, 0]), ("split", [0.5, 1, 0.5, 0])]:
        pool = functools.partial(segment_max_pool_with_indices, ties=ties)
        grad, indices = jax.grad(
            lambda x, pool=pool: (pool(x, ids, 3)[0].sum(), pool(x, ids, 3)[1]), has_aux=True
        )(x)
        assert (grad.tolist(), indices.tolist()) == (wanted, [0, -1, 1])


@pytest.mark.parametrize(
    ("pool", "how"),
    [
        (segment_max_pool, "amax"),
        (jaxpool.segment_min_pool, "amin"),
        (segment_avg_pool, "mean"),
        (jaxpool.segment_sum_pool, "sum"),
    ],
)
def test_values_and_gradients_are_those_of_scatter_reduce(torch, pool, how):
    # torch's initial value, 0 here, would take a share of the gradient if it tied.
    x, ids = tied((60, 5)) + 0.5, np.abs(ids_of(60, 12)) // 2 * 2

    def theirs(x):
        index = torch.tensor(ids)[:, None].expand_as(x)
        return torch.zeros(12, 5).scatter_reduce(0, index, x, how, include_self=False)

    got = value_and_gradient(lambda x: pool(x, ids, 12), x)
    assert_pairs_close(got, torch_value_and_gradient(torch, theirs, x))


@pytest.mark.parametrize("kind", quick_only(EVERY, POOLS))
@given(data=st.data())
def test_any_packing_equals_the_reference(kind, data):
    name, options = EVERY[kind]
    shape = data.draw(st.lists(st.integers(1, 3), max_size=2))
    axis, count = data.draw(st.integers(0, len(shape))), data.draw(st.integers(1, 5))
    shape.insert(axis, data.draw(st.integers(1, 12)))
    seed = data.draw(st.integers(0, 2**32))
    ids = ids_of(data.draw(st.sampled_from([shape[axis], shape[: axis + 1]])), count, seed)
    dtype = data.draw(st.sampled_from(["float32", "float32", "bfloat16", "float16"]))
    x, mask = tied(shape, seed), None
    if kind not in ("mean", *ADDING) and data.draw(st.booleans()):
        x = np.select([x == 2, x == -2, x == 1], [np.nan, -np.inf, np.inf], x)
    if data.draw(st.booleans()):
        mask = tied([data.draw(st.sampled_from([n, 1])) for n in shape], seed + 1) >= 0
        x = np.where(mask, x, np.nan)
    x = jnp.asarray(x, dtype)
    where = {"axis": axis - len(shape) * data.draw(st.booleans()), "mask": mask}

    @jax.jit
    def results(x, ids):
        def pool(x):
            return getattr(jaxpool, name)(x, ids, count, **where, **options)

        indices = segment_max_pool_with_indices(x, ids, count, **where)[1]
        return pool(x), *value_and_gradient(pool, x), indices

    loops, arguments = getattr(reference, name), (x, ids, count)
    y = loops(*arguments, **where, **options)
    grad = loops.grad(weights(y.shape), *arguments, **where, **options)
    indices = reference.segment_max_pool_with_indices(*arguments, **where)[1]
    tolerance = {"rtol": float(jnp.finfo(dtype).eps)} if dtype.endswith("16") else {}
    assert_pairs_close(results(x, ids), (y, y, grad, indices), **tolerance)


@pytest.mark.parametrize("ties", ["split", "first"])
def test_nan_infinity_and_signed_zeros_follow_the_windows_rules(backend, ties):
    rows = f32([[np.nan, 9, -np.nan], [-np.inf] * 3, [-0.0, 0.0, -1], [np.inf, 3e38, np.inf]])
    ids = np.repeat(np.arange(4), 3)
    got = value_and_gradient(lambda x: segment_max_pool(x, ids, 4, ties=ties), rows.ravel())
    loops = functools.partial(reference.max_pool.grad, window_shape=3, axes=0, ties=ties)
    assert_pairs_close(got, (np.max(np.asarray(rows), 1), loops(weights(4), rows.ravel())))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "uint32", "float8_e4m3fn"])
def test_the_maximum_keeps_any_real_dtype_and_finds_its_lowest_value(dtype):
    lowest = {"bool": 0, "float8_e4m3fn": -448}.get(dtype)
    lowest = np.iinfo(dtype).min if lowest is None else lowest
    x = jnp.asarray(np.array([lowest, 1, lowest, lowest]), dtype)
    y, indices = segment_max_pool_with_indices(x, [0, 0, 2, 2], 3)
    assert (y.dtype, y.tolist(), indices.tolist()) == (dtype, [1, 0, lowest], [1, -1, 2])


def test_the_mean_of_integers_and_complex_numbers():
    assert_equal(segment_avg_pool(np.array([127, 126], np.int8), [0, 0], 1), [126.5])
    assert_equal(segment_avg_pool(np.array([1 + 2j, 3 + 6j]), [1, 1], 2), [0, 2 + 4j])


@pytest.mark.parametrize("kind", EVERY)
def test_no_elements_give_empty_segments(kind):
    name, options = EVERY[kind]
    assert_matches_reference(name, np.zeros((0, 3), np.float32), np.zeros(0, int), 2, **options)


@pytest.mark.parametrize("dtype", quick_first(["int8", "uint8", "int32", "uint32"]))
def test_a_traced_id_is_compared_with_the_count_whatever_its_dtype(dtype):
    ids, x = np.array([0, np.iinfo(dtype).max, 100], dtype), f32([1, 2, 3])
    for count, name in itertools.product([101, 300], ["segment_max_pool", "segment_avg_pool"]):
        pool = jax.jit(getattr(jaxpool, name), static_argnums=2)
        got = value_and_gradient(lambda x, pool=pool, n=count: pool(x, ids, n), x)
        wanted = np.full(count, np.nan), np.full(3, np.nan)
        if ids.max() < np.int64(count):
            loops = getattr(reference, name)
            wanted = loops(x, ids, count), loops.grad(weights(count), x, ids, count)
        assert_pairs_close(got, wanted)


def test_a_negative_id_of_64_bits_is_padding():
    assert_equal(segment_max_pool(f32([1, 9]), np.array([0, -(2**32)]), 1), [1])


def test_a_long_segment_has_an_accurate_mean_and_exact_counts():
    # One term after another, these would add up to 1% too much.
    x, ids = np.full(10**6, 0.1, np.float32), np.zeros(10**6, np.int32)
    assert_close(segment_avg_pool(x, ids, 2), [0.1, 0], rtol=5e-5)
    grad = grad_of_sum(lambda x: segment_max_pool(x, ids, 2), jnp.asarray(x, jnp.bfloat16))
    assert_equal(grad, jnp.asarray(1e-6, jnp.bfloat16))


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_long_segment_among_very_many_has_an_accurate_mean(is_exported):
    x, ids = np.full(10**6, 0.1, np.float32), np.zeros(10**6, np.int32)
    ids[::2] = 7
    pool = jax.jit(lambda x, ids: segment_avg_pool(x, ids, 10**5))
    if is_exported:
        shape = jax.export.symbolic_shape("length")
        pool = jax.export.export(pool)(
            *(jax.ShapeDtypeStruct(shape, a.dtype) for a in (x, ids))
        ).call
    assert_close(pool(x, ids), 0.1 * np.isin(np.arange(10**5), [0, 7]), rtol=5e-5)


@pytest.mark.parametrize("count", [4, 100])
def test_partial_sums_keep_rows_segments_and_padding_apart(count):
    x, ids = tied((2, 12_001, 3)), ids_of((2, 12_001), 4)
    wanted = [[x[row, ids[row] == i].mean(0, float) for i in range(4)] for row in range(2)]
    y = segment_avg_pool(np.where(ids[..., None] < 0, np.nan, x), ids, count, axis=1)
    assert_close(y, np.pad(wanted, [(0, 0), (0, count - 4), (0, 0)]))


@slow
@pytest.mark.parametrize("kind", POOLS)
def test_vmap_over_the_ids_the_input_or_both(kind):
    (name, options), x, ids = POOLS[kind], tied((3, 2, 6, 2)), ids_of((3, 2, 6), 3)

    def gradient(x, ids):
        return grad_of_sum(lambda x: getattr(jaxpool, name)(x, ids, 3, axis=1, **options), x)

    for axes in [(0, 0), (0, None), (None, 0)]:
        given = [a if axis == 0 else a[0] for a, axis in zip((x, ids), axes, strict=True)]
        whole = np.broadcast_to(given[0], x.shape), np.broadcast_to(given[1], ids.shape)
        wanted = getattr(reference, name).grad(1, *whole, 3, axis=2, **options)
        assert_close(jax.jit(jax.vmap(gradient, axes))(*given), wanted)


def test_the_mean_is_linear():
    ids = np.array([1, 0, 1, -1])
    transposed = jax.linear_transpose(lambda x: segment_avg_pool(x, ids, 2), normal(4))
    assert_equal(transposed(f32([3, 8]))[0], [4, 3, 4, 0])


@slow
@pytest.mark.parametrize(
    ("kind", "per_element"),
    {
        "split": 1,
        "first": 0,
        "mean": 0,
        "sum": 0,
        "min": 1,
        "median": 2,
        "last element": 0,
        "softmax": 4,
    }.items(),
)
def test_memory_grows_with_elements_plus_segments(kind, per_element):
    (name, options), length, count = EVERY[kind], 10**6, 10**4
    x, ids = jax.ShapeDtypeStruct((length, 64), "float32"), jax.ShapeDtypeStruct((length,), "int32")

    def pool(x, ids):
        return getattr(jaxpool, name)(x, ids, count, **options)

    saved = jaxpool.saved_for_backward(pool, x, ids).nbytes
    assert saved <= per_element * x.size + 4 * length + 4 * count * 64
    step = jax.jit(lambda x, ids: value_and_gradient(lambda x: pool(x, ids), x))
    # A median has the input as integers too.
    copies = 3 + (kind == "median")
    assert step.lower(x, ids).compile().memory_analysis().temp_size_in_bytes < copies * 4 * x.size
