"""Every back end, run on the device at hand, against the loop reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_pairs_close, normal, tied, weights
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool import reference

pytestmark = pytest.mark.usefixtures("backend")

# Each kind of window that some back end treats in its own way: size, stride, padding and dilation.
KINDS = {
    "tiles": (2, 2, 0, 1),
    "tiles of two bytes": (3, 3, 0, 1),
    "tiles of four bytes": ((4, 6), (4, 6), 0, 1),
    "left over": ((5, 2), (5, 2), 0, 1),
    "gaps": (2, 3, 1, 1),
    "two borders": (3, 2, 1, 1),
    "four borders": (3, 1, 1, 1),
    "offset blocks": (4, 2, 1, 1),
    "dilated": (2, (2, 3), (1, 0), (3, 2)),
    "an axis at a time": (5, 1, 2, 1),
    "long": ((1, 19), (1, 2), (0, 9), 1),
}
SHAPE = (2, 12, 12, 2)
MASK = tied((2, 12, 12, 1), 2) > 0


def options_for(kind, **more):
    names = ("window_shape", "strides", "padding", "dilation")
    return dict(zip(names, KINDS[kind], strict=True)) | {"axes": (1, 2)} | more


def awkward(shape=SHAPE):
    """Ties everywhere; in the second example also NaN, infinities and windows of only -inf."""
    x = tied(shape)
    x[1, ..., 0] = np.choose(x[1, ..., 0].astype(int) + 2, [-np.inf, -0.0, 0.0, np.inf, np.nan])
    x[1, ..., 1] = -np.inf
    return x


def check(name, x, dtype="float32", **options):
    """Value, gradient and tangent."""
    pool, loops = functools.partial(getattr(jaxpool, name), **options), getattr(reference, name)
    y, tangent = loops(x, **options), tied(x.shape, 3)
    grad = loops.grad(weights(y.shape), x, **options)

    @jax.jit
    def run(x, tangent):
        y, pullback = jax.vjp(pool, x)
        grad = pullback(jnp.asarray(weights(y.shape), dtype))[0]
        return pool(x), y, grad, jax.jvp(pool, (x,), (tangent,))[1]

    *got, pushed = run(jnp.asarray(x, dtype), jnp.asarray(tangent, dtype))
    if dtype == "float32":
        assert_pairs_close(got, (y, y, grad))
        terms = grad * tangent
        total = np.vdot(np.asarray(pushed, float), weights(y.shape))
        assert_close(total, terms.sum(), atol=2e-6 * np.abs(terms).sum())
    else:
        assert_pairs_close(got, (y, y, grad), rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("kind", quick_only(KINDS, ["two borders"]))
@pytest.mark.parametrize(
    ("name", "ties", "dtype", "mask"),
    [
        ("max_pool", "split", "float32", None),
        ("max_pool", "first", "bfloat16", None),
        ("min_pool", "split", "float16", MASK),
    ],
    ids=["split", "first", "masked"],
)
def test_extrema(kind, name, ties, dtype, mask):
    check(name, awkward(), dtype, **options_for(kind, ties=ties, mask=mask))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "channels", "name", "ties", "dtype"),
    quick_first(
        [
            ("two borders", (64,), "max_pool", "split", "float32"),
            ("an axis at a time", (3,), "min_pool", "first", "bfloat16"),
            ("gaps", (5,), "max_pool", "split", "float16"),
            ("offset blocks", (2, 3), "min_pool", "split", "float32"),
            ("dilated", (8, 8), "max_pool", "first", "float32"),
            ("long", (2, 32), "max_pool", "split", "float32"),
        ],
        2,
    ),
)
def test_extrema_of_enough_channels_for_a_cpu_to_gather_rows(kind, channels, name, ties, dtype):
    check(name, awkward((2, 6, 7, *channels)), dtype, **options_for(kind, ties=ties))


@pytest.mark.parametrize("name", quick_first(["max_pool", "min_pool"]))
def test_the_float_next_to_a_winner_does_not_win(name):
    tiny, most = np.finfo(np.float32).tiny, np.finfo(np.float32).max
    pairs = [(np.inf, most), (1, 1 - 2**-24), (tiny, 0), (0, -tiny), (-0.0, -tiny)]
    pairs += [(-1, -1 - 2**-23), (-most, -np.inf), (np.nan, np.inf)]
    winner, loser = np.float32(pairs).T * (1 if name == "max_pool" else -1)
    x = np.stack([loser, winner, loser, loser, winner, loser])
    y, pullback = jax.vjp(lambda x: getattr(jaxpool, name)(x, 6, axes=0), x)
    assert_equal(y[0], winner)
    assert_equal(pullback(jnp.ones_like(y))[0].T, [[0, 0.5, 0, 0, 0.5, 0]] * len(pairs))


@pytest.mark.parametrize("kind", quick_only(KINDS, ["tiles", "two borders", "long"]))
def test_averages(kind):
    check("avg_pool", normal(SHAPE), **options_for(kind, count_include_pad=False))


@pytest.mark.parametrize(
    "kind", quick_only(["tiles", "gaps", "two borders", "an axis at a time"], ["tiles"])
)
def test_norms(kind):
    check("lp_pool", tied(SHAPE), **options_for(kind))
    check("gem_pool", tied(SHAPE), "bfloat16", **options_for(kind, mask=MASK))


@pytest.mark.parametrize("mask", [None, MASK & (np.arange(2) > 0).reshape(2, 1, 1, 1)])
def test_global_pools(mask):
    for ties in ("split", "first"):
        check("global_max_pool", awkward(), axes=(2, 1), mask=mask, ties=ties)
    check("global_avg_pool", normal(SHAPE), axes=(1, 2), mask=mask)
    check("global_gem_pool", normal(SHAPE), axes=(1, 2), mask=mask)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("ties", "dtype", "is_masked"),
    quick_first([("split", "float32", True), ("first", "bfloat16", False)]),
)
def test_global_maxima_of_enough_channels_for_a_gpu_to_search_groups(ties, dtype, is_masked):
    mask = (tied((2, 3, 19, 1), 2) > 0) & (np.arange(16) > 0) if is_masked else None
    check("global_max_pool", awkward((2, 3, 19, 16)), dtype, axes=(1, 2), mask=mask, ties=ties)


def test_uneven_windows():
    check("adaptive_max_pool", awkward(), output_shape=(5, 7))
    check("adaptive_avg_pool", normal(SHAPE), output_shape=(5, 70))


@pytest.mark.parametrize("length", quick_first([53, 601]))
def test_long_uneven_windows(length):
    x = tied((2, length, 2))
    x[1, ::7, 0], x[1, :, 1] = np.nan, -np.inf
    check("adaptive_max_pool", x, output_shape=(2,), ties="split" if length < 100 else "first")


@slow
def test_a_volume_whose_strided_axes_share_a_pass():
    options = {"window_shape": (3, 3, 3), "strides": 2, "padding": (1, 0, 1)}
    for ties in ("split", "first"):
        check("max_pool", tied((1, 5, 7, 6, 2)), ties=ties, **options)
    check("lp_pool", tied((1, 5, 7, 6, 2)), **options)


@slow
def test_windows_with_more_taps_than_bits_or_with_covers_over_both_ends():
    check("avg_pool", normal(SHAPE), window_shape=(7, 7), strides=(7, 5))
    check("max_pool", awkward(), window_shape=(3, 3), strides=2)


@pytest.mark.parametrize("mode", quick_first(["reflect", "constant", "wrap"]))
def test_blurs(mode):
    check("blur_pool", normal(SHAPE), window_shape=(3, 4), strides=(2, 3), pad_mode=mode)


@pytest.mark.parametrize("axes", quick_first([[2, 1], [3, 0]]))
def test_unpooling_keeps_the_last_of_repeated_indices(axes):
    indices = np.random.default_rng(0).integers(-1, 12, (2, 3, 4, 5), np.int32)
    check("max_unpool", normal(indices.shape), indices=indices, output_shape=(3, 4), axes=axes)


@pytest.mark.parametrize(
    "kind", quick_first(["tiles", "tiles of four bytes", "two borders", "four borders"])
)
def test_bit_j_of_what_is_saved_says_that_tap_j_won(kind):
    x, options = awkward(), options_for(kind)
    patches = []
    jaxpool.pool(x, lambda *taps: patches.extend(taps) or taps[0][..., 0], **options)
    values, valid = map(np.asarray, patches)
    best = reference.max_pool(x, **options)[..., None]
    won = valid & ((values == best) | np.isnan(values))
    pullback = jax.vjp(functools.partial(jaxpool.max_pool, **options), x)[1]
    (bits,) = jax.tree.leaves(pullback)
    assert_equal(bits, (won << np.arange(won.shape[-1])).sum(-1))
