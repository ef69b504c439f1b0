"""The reductions that whole axes and segments share."""

import functools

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
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool import as_plain_jax, reference, segment_softmax

# A reduction, its options, and any array that it takes besides the input.
USES = {
    **{name: (name, {}, None) for name in ("sum", "avg", "max", "min", "median", "first", "last")},
    "first min": ("min", {"ties": "first"}, None),
    "first median": ("median", {"ties": "first"}, None),
    "logsumexp": ("logsumexp", {"sharpness": 2.0}, None),
    "logsumexp near 0": ("logsumexp", {"sharpness": 1e-3}, None),
    "gem": ("gem", {}, None),
    "gem inf": ("gem", {"p": np.inf}, None),
    "stats": ("stats", {"eps": 0}, None),
    "stats corrected": ("stats", {"correction": 1}, None),
    "weighted avg": ("avg", {}, "weights"),
    "weighted stats": ("stats", {}, "weights"),
    "scored avg": ("avg", {}, "scores"),
    "scored stats": ("stats", {}, "scores"),
}
LENGTHS = np.array([5, 0, 1, 7, 2, 4])
# Padded on either side, with a gap. The same sequences, interleaved and packed with padding too.
MASK = np.array([np.roll(np.arange(9) < n, 3 * i) for i, n in enumerate(LENGTHS)])
PLACES = np.arange(MASK.size).reshape(MASK.shape).T.ravel()
IDS = np.where(MASK, np.arange(len(LENGTHS))[:, None], -1).ravel()[PLACES]


def packed(padded):
    return padded.reshape(-1, *padded.shape[2:])[PLACES]


def arrays_for(extra):
    """With two heads, and NaN in the padding."""
    arrays = {"x": tied((*MASK.shape, 2, 3)) + 0.5}
    if extra:
        arrays[extra] = np.abs(normal((*MASK.shape, 2, 1), 1)) + 0.1
    return {
        name: np.where(MASK[..., None, None], a, np.float32("nan")) for name, a in arrays.items()
    }


def both_ways(library, name, options):
    """The pool of a padded batch, and that of the same batch packed, as one array each."""

    def padded_pool(arrays):
        pool = getattr(library, f"global_{name}_pool")
        return pool(axes=1, mask=MASK[..., None, None], **arrays, **options)

    def packed_pool(arrays, ids=IDS):
        pool = getattr(library, f"segment_{name}_pool")
        return pool(segment_ids=ids, num_segments=6, **jax.tree.map(packed, arrays), **options)

    return padded_pool, packed_pool


def results_and_gradients(pool, arrays):
    y, pullback = jax.vjp(lambda arrays: jnp.asarray(pool(arrays)), arrays)
    return y, pullback(weights(y.shape))[0]


def assert_packing_changes_nothing(use, wrap=lambda pool: pool):
    name, options, extra = USES[use]
    arrays, (padded_pool, packed_pool) = arrays_for(extra), both_ways(jaxpool, name, options)

    @jax.jit
    def results(arrays, ids):
        pools = padded_pool, functools.partial(packed_pool, ids=ids)
        return [results_and_gradients(wrap(pool), arrays) for pool in pools]

    (y, grads), others = results(arrays, IDS)
    assert all(np.isfinite(result).all() for result in jax.tree.leaves((y, grads)))
    assert_pairs_close(jax.tree.leaves(others), jax.tree.leaves((y, grads)), atol=1e-5)
    loops = getattr(reference, f"global_{name}_pool")
    given = {"axes": 1, "mask": MASK[..., None, None], **arrays, **options}
    assert_close(y, loops(**given))
    assert_close(grads["x"], loops.grad(weights(y.shape), **given), atol=1e-5)


@pytest.mark.parametrize("use", quick_only(USES, ["sum", "median", "last", "scored stats"]))
def test_a_padded_and_a_packed_batch_give_the_same_results_and_gradients(use):
    assert_packing_changes_nothing(use)


@slow
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_packing_changes_nothing_in_the_loops_for_a_gpu(backend):
    for use in USES:
        assert_packing_changes_nothing(use)


@slow
@pytest.mark.parametrize("use", USES)
def test_packing_changes_nothing_in_plain_jax(use, quick_compiler):
    assert_packing_changes_nothing(use, as_plain_jax)


@slow
@pytest.mark.parametrize(
    "use", ["logsumexp", "gem", "stats corrected", "weighted avg", "weighted stats", "scored stats"]
)
def test_second_derivatives_are_right_in_every_mode_with_nan_in_the_padding(use):
    name, options, extra = USES[use]
    # Distinct values, since a deviation bends sharply where they are equal.
    arrays = jax.tree.map(lambda a: a + np.abs(normal(a.shape, 2)) + 2, arrays_for(extra))
    direction = jax.tree.map(lambda a: normal(a.shape, 3), arrays)

    def loss(pool, step):
        y = pool(jax.tree.map(lambda a, d: a + step[0] * d + step[1] * d**2, arrays, direction))
        return sum((each * weights(each.shape)).sum() for each in jax.tree.leaves(y))

    loops, steps = functools.partial(loss, both_ways(reference, name, options)[0]), np.eye(2) / 1e4
    wanted = [
        [(loops(a + b) - loops(a - b) - loops(b - a) + loops(-a - b)) / 4e-8 for a in steps]
        for b in steps
    ]
    for pool in both_ways(jaxpool, name, options):
        ours = functools.partial(loss, pool)
        modes = [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev), (jax.jacfwd, jax.jacfwd)]
        for outer, inner in modes:
            assert_close(jax.jit(outer(inner(ours)))(jnp.zeros(2)), wanted, rtol=1e-3, atol=1e-3)


def in_torch(torch, name):
    """Of one sequence's values and scores."""

    def attention(x, scores):
        return (scores.softmax(0) * x).sum(0)

    return {
        "std": lambda x, _: x.std(0),
        "quantile": lambda x, _: x.quantile(0.5, 0),
        "logsumexp": lambda x, _: x.logsumexp(0) - np.log(len(x)),
        "attention": attention,
    }[name]


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("std", lambda pools, x, _: pools("stats")(x, eps=0, correction=1)[1]),
        ("quantile", lambda pools, x, _: pools("median")(x)),
        ("logsumexp", lambda pools, x, _: pools("logsumexp")(x)),
        ("attention", lambda pools, x, scores: pools("avg")(x, scores=scores)),
    ],
)
def test_values_and_gradients_are_torchs(torch, name, ours):
    # The last column holds the scores.
    x, ids = normal((41, 4)), np.arange(41) ** 2 % 7 % 3

    def theirs(x):
        parts = (x[torch.tensor(ids == i)] for i in range(3))
        return torch.stack([in_torch(torch, name)(part[:, :3], part[:, 3:]) for part in parts])

    def by_segment(kind):
        pool = getattr(jaxpool, f"segment_{kind}_pool")
        return functools.partial(pool, segment_ids=ids, num_segments=3)

    def by_mask(kind):
        pool, mask = getattr(jaxpool, f"global_{kind}_pool"), ids == np.arange(3)[:, None]
        return functools.partial(pool, axes=1, mask=mask[..., None])

    @jax.jit
    def results(x):
        def padded(x):
            return ours(by_mask, jnp.stack([x[:, :3]] * 3), x[None, :, 3:])

        packed = value_and_gradient(lambda x: ours(by_segment, x[:, :3], x[:, 3:]), x)
        return *packed, *value_and_gradient(padded, x)

    assert_pairs_close(results(x), torch_value_and_gradient(torch, theirs, x) * 2)


def test_a_softmax_is_torchs(torch):
    scores, ids = 3 * normal((12, 2)), np.arange(12) % 3

    def theirs(scores):
        return scores.reshape(4, 3, 2).softmax(0).reshape(12, 2)

    got = value_and_gradient(lambda scores: segment_softmax(scores, ids, 3), scores)
    assert_pairs_close(got, torch_value_and_gradient(torch, theirs, scores))


def test_medians_by_hand():
    assert_equal(jaxpool.segment_median_pool(f32([1, 9, 2, 4, 100]), [0, 0, 0, 1, 1], 2), [2, 52])
    assert_equal(
        jaxpool.global_median_pool(f32([[3e38, 3e38], [1, np.nan]]), 1), f32([3e38, np.nan])
    )


@slow
@pytest.mark.parametrize("ties", ["split", "first"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 4, 3)])
def test_a_global_median_takes_odd_and_even_counts_and_axes_in_any_order(shape, ties):
    assert_matches_reference("global_median_pool", tied(shape), (2, 1), ties=ties)


@pytest.mark.parametrize("dtype", quick_first(["int32", "bool", "int8", "uint8", "uint32"], 2))
def test_a_sum_of_integers_has_the_dtype_of_jnps_and_is_exact_until_it_wraps(dtype):
    top = 1 if dtype == "bool" else np.iinfo(dtype).max
    x = np.array([[min(2**24 + 1, top), 2], [top, top]]).astype(dtype)
    wanted = jnp.sum(x, 1)
    for y in jaxpool.global_sum_pool(x, 1), jaxpool.segment_sum_pool(x.ravel(), [0, 0, 1, 1], 2):
        assert (y.dtype, y.tolist()) == (wanted.dtype, wanted.tolist())
        assert dtype != "int32" or y[0] == 16777219


@pytest.mark.parametrize("count", [1, 10**5])
@pytest.mark.parametrize("dtype", quick_first(["float32", "bfloat16"]))
def test_a_million_tenths_add_up(backend, dtype, count):
    x, ids = jnp.full(10**6, 0.1, dtype), np.zeros(10**6, np.int32)
    y = jax.jit(jaxpool.segment_sum_pool, static_argnums=2)(x, ids, count)[0]
    assert y.dtype == dtype
    assert_close(float(y), 10**6 * float(x[0]), rtol=max(5e-5, float(jnp.finfo(dtype).eps) / 2))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_small_deviation_of_large_numbers(dtype):
    x = np.array([2**24, 2**24 + 2], dtype)
    assert jaxpool.segment_stats_pool(x, [0, 0], 1, eps=0)[1] == 1


@pytest.mark.parametrize(("length", "count"), quick_first([(7, 2), (10**6, 2), (10**6, 10**4)]))
def test_a_constant_segment_has_no_deviation_and_no_gradient(backend, length, count):
    x = np.tile(np.float32([0.1, 67723.14, -3e-30, 7e37]), (length, 1))

    def deviation(x):
        return jaxpool.segment_stats_pool(x, np.zeros(length, np.int32), count, eps=0)[1]

    std, grad = jax.jit(functools.partial(value_and_gradient, deviation))(x)
    assert not std.any() and not grad.any()


@pytest.mark.parametrize("correction", quick_first([1, 2.5]))
def test_a_group_with_no_more_elements_than_the_correction_has_no_variance(correction):
    x, ids = f32([4, -3e38, 3e38, 1, 2, 6]), np.array([0, 1, 1, 2, 2, 2])
    x = x if correction > 2 else x.at[1:3].set(5)

    def deviation(x):
        return jaxpool.segment_stats_pool(x, ids, 4, eps=0, correction=correction)[1]

    wanted = (14 / (3 - correction)) ** 0.5
    assert_close(deviation(x), [0, 0, wanted, 0])
    assert_close(grad_of_sum(deviation, x), np.array([0, 0, 0, -2, -1, 3]) * wanted / 14)


@pytest.mark.parametrize("wrap", quick_first([jax.jit, as_plain_jax]), ids=["jit", "plain"])
def test_extreme_scores_give_finite_results_and_gradients(wrap):
    inf, nan = np.inf, np.nan
    scores = f32([[1e4, 1e4, -1e4, nan], [-inf, 0, -inf, 100], [-inf] * 4, [inf, 3e38, inf, inf]])
    mask = np.broadcast_to(np.arange(4) < 3, (4, 4))
    x = jnp.where(mask, f32([1, 3, 8, 0]), nan)
    wanted = np.array([[0.5, 0.5, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0.5, 0, 0.5, 0]])
    rows = np.broadcast_to(np.arange(4)[:, None], (4, 4)).ravel()
    ids = np.where(mask.ravel(), rows, -1)

    def by_softmax(x, scores, ids=ids, mask=None):
        attention = segment_softmax(scores.ravel(), ids, 4, mask=mask)
        return jaxpool.segment_sum_pool(attention * jnp.nan_to_num(x.ravel()), ids, 4)

    for pool in [
        lambda x, scores: jaxpool.global_avg_pool(x, 1, mask=mask, scores=scores),
        lambda x, scores: jaxpool.segment_avg_pool(x.ravel(), ids, 4, scores=scores.ravel()),
        lambda x, scores: jaxpool.segment_stats_pool(x.ravel(), ids, 4, scores=scores.ravel())[0],
        by_softmax,
        functools.partial(by_softmax, ids=rows, mask=mask.ravel()),
    ]:
        y, pullback = jax.vjp(wrap(pool), x, scores)
        grad_x, grad_scores = pullback(jnp.ones(4))
        assert_close(y, [2, 3, 0, 4.5])
        assert_close(grad_x, wanted)
        assert_close(grad_scores[:3], [[-0.5, 0.5, 0, 0], [0] * 4, [0] * 4])
        assert np.isfinite(grad_scores).all()


def test_a_nan_score_spoils_its_own_segment_alone():
    scores, ids = f32([np.nan, 0, -np.inf, 5]), [0, 0, 0, 1]
    assert_equal(segment_softmax(scores, ids, 2), [np.nan, np.nan, 0, 1])
    assert_equal(jaxpool.segment_avg_pool(f32([1, 2, 3, 4]), ids, 2, scores=scores), [np.nan, 4])


def test_a_nan_gradient_in_the_padding_of_a_softmax_stays_there():
    mask = np.array([True, True, False, True])
    _, pullback = jax.vjp(lambda s: segment_softmax(s, [0, 0, 0, -1], 1, mask=mask), jnp.zeros(4))
    assert_equal(pullback(f32([1, 5, np.nan, np.nan]))[0], [-1, 1, 0, 0])


def test_a_softmax_has_second_derivatives():
    def first_weight(scores):
        return segment_softmax(scores, [0, -1, 0], 1)[0]

    # That of a logistic function, at a weight of 3/4.
    wanted = -3 / 32 * np.outer([1, 0, -1], [1, 0, -1])
    for outer in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(outer(jax.grad(first_weight)))(f32([np.log(3), np.nan, 0])), wanted)


@pytest.mark.parametrize(
    "dtype", quick_first(["int32", "bool", "uint8", "complex64", "bfloat16", "float8_e4m3fn"])
)
def test_the_first_and_the_last_keep_any_dtype_and_go_by_the_order_of_the_axes(dtype):
    x = jnp.asarray([[1, 2, 0], [4, 0, 6]], dtype)
    mask = np.array([[False, False, True], [True, True, False]])
    got = [
        *(jaxpool.global_first_pool(x, axes, mask=mask) for axes in [(0, 1), (1, 0)]),
        *(jaxpool.global_last_pool(x, (0, 1), mask=given) for given in (mask, None)),
        *jaxpool.segment_last_pool(x[1], [2, 0, 0], 3),
    ]
    assert {y.dtype for y in got} == {x.dtype}
    assert [y.item() for y in got] == np.array([0, 4, 0, 6, 6, 0, 4]).astype(x.dtype).tolist()


@pytest.mark.parametrize("use", quick_only(["stats", "scored stats", "weighted avg"], ["stats"]))
def test_no_elements_give_empty_statistics(use):
    (name, options, extra), x = USES[use], jnp.zeros((0, 3))
    pool = getattr(jaxpool, f"segment_{name}_pool")
    y = np.asarray(pool(x, np.zeros(0, int), 2, **options, **({extra: x} if extra else {})))
    assert y.shape[-2:] == (2, 3) and not y.any()
