"""Sliding sums, weighted means, deviations and quantiles, as a time series needs them."""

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
    grad_of_sum,
    normal,
    tied,
    torch_value_and_gradient,
    value_and_gradient,
    weights,
)
from numpy.lib.stride_tricks import sliding_window_view
from tiers import quick_first, slow

import jaxpool
from jaxpool import as_plain_jax, reference


def trailing(window):
    return {"window_shape": window, "strides": 1, "padding": "CAUSAL", "axes": 0}


def deviation(x, window, **options):
    return jaxpool.stats_pool(x, window, 1, axes=0, **options)[1]


def with_gaps(length):
    """Two series, of which one has a gap that is longer than any window here."""
    x = normal((length, 2))
    x[normal(x.shape, 1) > 0.8] = x[100:180, 0] = np.nan
    return x


@pytest.mark.parametrize("dtype", quick_first(["int32", "uint32", "int8", "uint8", "bool"]))
@pytest.mark.parametrize("window", [2, 37])
def test_a_sum_of_integers_is_exact(dtype, window):
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 2**25, 50).astype(dtype)
    got = jaxpool.sum_pool(x, window, 1, axes=0)
    assert got.dtype == jnp.sum(x).dtype
    assert_equal(got, sliding_window_view(x.astype(np.int64), window).sum(-1))


def test_a_sum_keeps_the_digit_that_a_float_would_lose():
    assert jaxpool.sum_pool(np.int32([2**24 + 1, 2]), 2, axes=0).tolist() == [16777219]


def test_a_window_with_no_weight_gives_0_and_passes_no_gradient():
    def total(x, weights):
        return jaxpool.avg_pool(x, 2, axes=0, weights=weights).sum()

    x, given = f32([1, 5, 2, 7]), f32([3, 1, 0, 0])
    assert_close(jaxpool.avg_pool(x, 2, axes=0, weights=given), [2, 0])
    assert_close(jax.grad(total, (0, 1))(x, given), [[0.75, 0.25, 0, 0], [-0.25, 0.75, 0, 0]])


def test_padding_has_no_weight_and_complex_input_is_weighted_too():
    x = np.complex64([1 + 2j, 5, 3j])
    got = jaxpool.avg_pool(x, 2, 1, 1, axes=0, weights=np.int32([3, 1, 1]))
    assert_close(got, [1 + 2j, 2 + 1.5j, 2.5 + 1.5j, 3j])


@pytest.mark.parametrize("window", quick_first([5, 21, 251]))
def test_an_offset_of_a_million_costs_no_digit(window):
    x = 1e6 + normal((600, 3))
    got = jax.jit(lambda x: value_and_gradient(lambda x: deviation(x, window), x))(x)
    std = reference.stats_pool(x, window, 1, axes=0)[1]
    grad = reference.stats_pool.grad((0, weights(std.shape)), x, window, 1, axes=0)
    assert_close(got[0], std)
    assert_close(got[1], grad, atol=2e-6 * np.abs(grad).max())


@pytest.mark.parametrize("spike", quick_first([1e15, -3e38, np.inf, np.nan]))
@pytest.mark.parametrize("window", quick_first([23, 4]))
def test_a_spike_changes_no_window_that_does_not_hold_it(window, spike):
    @jax.jit
    def results(x):
        pair, pullback = jax.vjp(lambda x: jaxpool.stats_pool(x, window, 1, axes=0), x)
        return jnp.stack(pair), *pullback((jnp.ones_like(pair[0]),) * 2)

    x = normal(200)
    (calm, calm_grad), (got, grad) = results(x), results(np.where(np.arange(200) == 90, spike, x))
    holds = np.abs(np.arange(201 - window) + (window - 1) / 2 - 90) < window / 2
    assert_equal(got[:, ~holds], calm[:, ~holds])
    far = np.abs(np.arange(200) - 90) >= window
    assert_close(grad[far], calm_grad[far])
    assert_close(got[0, holds], spike / window)
    assert_close(
        got[1, holds], np.nan if spike == np.inf else abs(spike) * (window - 1) ** 0.5 / window
    )


@pytest.mark.parametrize("value", quick_first([67723.14, 0.0, 1e-30, 3e38]))
@pytest.mark.parametrize(
    "options", [{}, {"weights": 0.1 + np.abs(normal(90))}], ids=["", "weights"]
)
def test_a_flat_window_has_no_deviation_and_no_gradient(value, options):
    both = jax.jit(lambda x: value_and_gradient(lambda x: deviation(x, 21, **options), x))
    assert not any(np.any(result) for result in both(np.full(90, value, np.float32)))


@pytest.mark.parametrize("wrap", quick_first([lambda f: f, as_plain_jax]))
def test_a_huge_element_without_weight_changes_nothing(wrap):
    x, given = 5 + 0.01 * normal(60), np.float32(np.arange(60) // 10 != 3)
    pool = wrap(lambda x: sum(jaxpool.stats_pool(x, 25, 1, axes=0, weights=given)))
    both = jax.jit(functools.partial(value_and_gradient, pool))
    assert_pairs_close(both(np.where(given, x, np.float32(9.97e36))), both(x))


@pytest.mark.parametrize("dtype", quick_first([np.int32, np.uint32]))
def test_large_integers_keep_their_last_digits(dtype):
    steps = np.abs(tied(40)).astype(dtype)
    got = deviation(np.iinfo(dtype).max - steps, 19)
    assert_close(got, sliding_window_view(steps, 19).std(-1))


def test_a_large_integer_without_weight_leaves_no_last_digits():
    got = jaxpool.stats_pool(np.int32([0, 2**30 + 9]), 2, axes=0, weights=np.int32([1, 0]))
    assert_equal(got, [[0], [0]])


def by_windows(x, weights, window):
    """The mean and the deviation, in a form that JAX differentiates."""
    x, weights = (
        jnp.stack([a[i : i + window] for i in range(len(a) - window + 1)]) for a in (x, weights)
    )
    mean = jnp.average(x, 1, weights, keepdims=True)
    return mean[:, 0], jnp.sqrt(jnp.average((x - mean) ** 2, 1, weights))


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, as_plain_jax], ids=["usual", "plain"])
def test_a_long_windows_hessian_is_right_over_flat_and_weightless_runs(wrap):
    both = np.stack([normal(23), np.abs(normal(23, 1))])
    both[0, 2:11] = both[1, 13:20] = 0

    def derivatives(pool, both):
        def loss(both):
            return sum((y * weights(y.shape)).sum() for y in pool(*both))

        return jax.jit(lambda both: (jax.grad(loss)(both), jax.hessian(loss)(both)))(both)

    got = derivatives(wrap(lambda x, w: jaxpool.stats_pool(x, 19, 1, axes=0, weights=w)), both)
    with jax.enable_x64(True):
        wanted = jax.device_get(derivatives(lambda *a: by_windows(*a, 19), both.astype(float)))
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(ours, theirs, atol=2e-6 * np.abs(theirs).max())


@slow
@pytest.mark.parametrize("shape", [(256, 256, 1), (256, 1, 64), (1, 256, 64)])
@pytest.mark.parametrize("wrap", [lambda f: f, as_plain_jax], ids=["usual", "plain"])
def test_large_shared_weights_collect_their_gradient(shape, wrap):
    """JAX 0.10.2 gets some sums of this size wrong, if arithmetic follows them."""
    x, given = normal((256, 256, 64)), 0.5 + np.abs(normal(shape, 1))

    def ours(x, w):
        return sum(jaxpool.stats_pool(x, 4, axes=1, weights=w * w, eps=0.1)).sum()

    def plain(x, w):
        x, w = (jnp.broadcast_to(a, x.shape).reshape(256, 64, 4, 64) for a in (x, w * w))
        mean = jnp.average(x, 2, w, keepdims=True)
        return mean.sum() + jnp.sqrt(jnp.average((x - mean) ** 2, 2, w) + 0.1).sum()

    got = jax.jit(jax.grad(wrap(ours), 1))(x, given)
    with jax.enable_x64(True):
        wanted = np.asarray(jax.grad(plain, 1)(x.astype(float), given.astype(float)))
    # It is a sum of 256 terms near 1, which may cancel.
    assert_close(got, wanted, atol=2e-5)


@slow
def test_a_very_long_window_keeps_its_digits_around_a_spike():
    x = 1e6 + normal(100_003)
    x[0] = 1e7
    got = jax.jit(lambda x: value_and_gradient(lambda x: deviation(x, len(x)), x))(x)
    distances = x - x.mean(dtype=float)
    grad = weights(1) * distances / distances.std() / len(x)
    assert_close(got[0], distances.std())
    assert_close(got[1], grad, atol=2e-6 * np.abs(grad).max())


def test_a_traced_negative_weight_spoils_only_its_windows():
    pool = jax.jit(
        lambda weights: jaxpool.stats_pool(f32([1, 5, 2, 8]), 2, axes=0, weights=weights)
    )
    assert_equal(pool(f32([-1, 3, 1, 1])), [[np.nan, 5], [np.nan, 3]])


@pytest.mark.parametrize("window", quick_first([7, 60]))
def test_statistics_equal_pandass_over_gaps(pandas, window):
    x = with_gaps(300)
    rolling = pandas.DataFrame(x).rolling(window, min_periods=1)
    got = jaxpool.stats_pool(x, **trailing(window), mask=~np.isnan(x), correction=1)
    assert_pairs_close(got, [y.fillna(0).to_numpy() for y in (rolling.mean(), rolling.std())])


@pytest.mark.parametrize("q", quick_first([0.9, 0, 0.29, 1 / np.pi, 1]))
@pytest.mark.parametrize("window", [7, 60])
def test_a_quantile_equals_pandass_over_gaps(pandas, window, q):
    x = with_gaps(300)
    wanted = pandas.DataFrame(x).rolling(window, min_periods=1).quantile(q).fillna(0)
    assert_close(jaxpool.quantile_pool(x, **trailing(window), q=q, mask=~np.isnan(x)), wanted)


@pytest.mark.parametrize("q", quick_first([0.3, 0.75]))
@pytest.mark.parametrize("window", [9, 40])
def test_a_quantile_has_torchs_gradient(torch, window, q):
    x = normal((90, 2))
    got = value_and_gradient(lambda x: jaxpool.quantile_pool(x, window, 2, q=q, axes=0), x)
    wanted = torch_value_and_gradient(torch, lambda x: x.unfold(0, window, 2).quantile(q, -1), x)
    assert_pairs_close(got, wanted)


@pytest.mark.parametrize("mask", [None, np.ones(101, bool)], ids=["", "masked"])
def test_a_quantile_that_falls_on_an_element_takes_no_share_of_its_neighbours(mask):
    x = np.float32([-np.inf] * 29 + [5] + [np.inf] * 71)
    pool = functools.partial(jaxpool.quantile_pool, window_shape=101, q=0.29, axes=0, mask=mask)
    assert pool(x) == 5
    assert_equal(grad_of_sum(pool, x), x == 5)


@slow
def test_a_quantile_of_millions_is_interpolated_exactly():
    x, q = np.arange(3_000_001, dtype=np.float32) - 1_234_567, 0.41152251
    got = jaxpool.quantile_pool(x, len(x), q=q, axes=0, mask=np.ones(1, bool))
    assert_close(got, np.quantile(x.astype(float), q))


LONG = {
    "sum": lambda x, window: jaxpool.sum_pool(x, **trailing(window)),
    "weighted": lambda x, window: jaxpool.avg_pool(x, **trailing(window), weights=x * x),
    "stats": lambda x, window: sum(jaxpool.stats_pool(x, **trailing(window), mask=x > -1)),
    "quantile": lambda x, window: jaxpool.quantile_pool(x, **trailing(window), q=0.9),
    "mode": lambda x, window: x * jaxpool.mode_pool(x.astype(int), **trailing(window)),
    "area": lambda x, window: jaxpool.area_pool(x, len(x) // window - 1, axes=0),
}


@functools.cache
def compiled(kind, window):
    step = functools.partial(value_and_gradient, lambda x: LONG[kind](x, window))
    return jax.jit(step).lower(jax.ShapeDtypeStruct((100_000,), np.float32)).compile()


@slow
@pytest.mark.parametrize("kind", LONG)
def test_no_pool_needs_memory_for_the_output_times_the_window(kind):
    assert compiled(kind, 1000).memory_analysis().temp_size_in_bytes < 64 * 400_000


@slow
@pytest.mark.parametrize("kind", ["sum", "stats"])
def test_the_arithmetic_grows_as_the_logarithm_of_the_window(kind):
    short, long = (compiled(kind, n).cost_analysis()["flops"] for n in (32, 1000))
    assert short < long < 4 * short


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("avg", {"weights": np.ones(4), "divisor_override": 2}, "divisor_override 2 cannot"),
        ("avg", {"weights": -np.ones(4)}, "weights must not be negative, got -1"),
        ("avg", {"weights": np.ones(3)}, r"weights of shape \(3,\)"),
        ("stats", {"weights": np.ones(4), "correction": 1}, "correction 1 .* with weights"),
        ("stats", {"eps": -1}, "eps must be finite and not negative, got -1"),
        ("quantile", {"q": 90}, "q must be from 0 to 1, got 90. Divide"),
        ("quantile", {"q": np.nan}, "q must be from 0 to 1, got nan"),
        ("quantile", {"q": [0.1, 0.9]}, r"q must be one number, got \[0.1, 0.9\]. Call"),
        ("quantile", {"q": "0.5"}, "q must be a real number"),
        ("mode", {}, "x must hold integers or booleans, got dtype float32.*astype"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(jaxpool, f"{name}_pool")(jnp.ones(4), 2, axes=0, **options)
