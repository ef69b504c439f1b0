import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal, f32, grad_of_sum, tied
from jax.experimental import checkify
from table import EVERY
from tiers import quick_only

import jaxpool
import jaxpool.compat.torch

X = np.zeros((2, 4, 4, 3), np.float32)
SLIDING = [
    "max_pool",
    "min_pool",
    "avg_pool",
    "lp_pool",
    "gem_pool",
    "logsumexp_pool",
    "median_pool",
    "max_pool_with_indices",
]


def refused(argument):
    return pytest.raises((ValueError, TypeError), match=rf"^{argument}\b")


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(
            ("window_shape", v)
            for v in [(0, 2), (2, -1), (2.5, 2), (2.0, 2), (True, 2), (), 2, None, (5, 5), (2,) * 4]
        ),
        *(("strides", v) for v in [0, -1, 1.5, (1,), (1, 1, 1), "1"]),
        *(("dilation", v) for v in [0, (1, 1, 1), 0.5]),
        *(
            ("padding", v)
            for v in ["FULL", -1, 0.5, (1,), ((1, 1, 1), 0), ((0, -1), 0), 2, None, 2**40]
        ),
        *(("axes", v) for v in [(1, 1), (1, -3), (1, 4), (), (1.0, 2)]),
        *(
            ("mask", v)
            for v in [
                np.ones((4, 4), bool),
                np.ones((2, 4, 4, 3)),
                np.ones((2, 3, 4, 1), bool),
                "all",
            ]
        ),
        ("ceil_mode", "yes"),
        # Under "VALID", even a known mode is a mistake.
        *(("pad_mode", v) for v in ["mirror", "constant", 0, "wrap"]),
    ],
)
def test_bad_window_arguments_are_named(argument, value):
    for name in SLIDING:
        with refused(argument):
            jax.eval_shape(
                lambda x, name=name: getattr(jaxpool, name)(
                    x, **{"window_shape": (2, 2), argument: value}
                ),
                X,
            )


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("ties", lambda: jaxpool.max_pool(X, (2, 2), ties="last")),
        ("ties", lambda: jaxpool.median_pool(X, (2, 2), ties=None)),
        ("x", lambda: jaxpool.max_pool(X.astype(complex), (2, 2))),
        ("x", lambda: jaxpool.max_pool(None, (2, 2))),
        ("axes", lambda: jaxpool.avg_pool(X[:, :0], (1, 1))),
        ("window_shape", lambda: jax.jit(lambda k: jaxpool.max_pool(X, (k, k)))(2)),
        ("window_shape", lambda: jax.jit(lambda k: jaxpool.max_pool(X, k))(jnp.array([2, 2]))),
        ("padding", lambda: jaxpool.max_pool(np.ones(1), 2, 1, 1, dilation=2, axes=0)),
        *(
            ("p", lambda p=p: jaxpool.lp_pool(X, (2, 2), p=p))
            for p in [0, -1, np.nan, "2", None, np.ones((4, 1)), [1, 0, 1], 1j]
        ),
        ("eps", lambda: jaxpool.gem_pool(X, (2, 2), eps=-1)),
        ("sharpness", lambda: jaxpool.logsumexp_pool(X, (2, 2), sharpness=0)),
        ("divisor_override", lambda: jaxpool.avg_pool(X, (2, 2), divisor_override=0)),
        ("count_include_pad", lambda: jaxpool.avg_pool(X, (2, 2), count_include_pad=None)),
        ("mask", lambda: jaxpool.pool_mask(X, (2, 2))),
        ("output_shape", lambda: jaxpool.adaptive_avg_pool(X, 2)),
        ("output_shape", lambda: jaxpool.adaptive_max_pool(X, (0, 2))),
        ("output_shape", lambda: jaxpool.fractional_max_pool(jax.random.key(0), X, (2, 2), 4)),
        ("output_shape", lambda: jaxpool.adaptive_avg_pool(X, 10**10, axes=1)),
        ("output_shape", lambda: jaxpool.adaptive_max_pool(X, 2**27 + 1, axes=1)),
        ("output_shape", lambda: jaxpool.adaptive_avg_pool(X, (10**5, 10**5))),
        ("key", lambda: jaxpool.fractional_max_pool(0, X, (2, 2), 2)),
        ("axes", lambda: jaxpool.global_avg_pool(X, None)),
        ("pad_mode", lambda: jaxpool.blur_pool(X, (3, 3), pad_mode="mirror")),
        ("pad_mode", lambda: jaxpool.max_pool(X, (3, 3), 1, "SAME", pad_mode="mirror")),
        ("padding", lambda: jaxpool.blur_pool(X, (3, 3), padding=-1)),
        *(
            ("weights", lambda pool=pool, w=w: jax.jit(lambda x: pool(x, 0, weights=w))(np.ones(2)))
            for pool in (jaxpool.global_avg_pool, jaxpool.global_stats_pool)
            for w in [[1, -1], f32([np.nan, -1e-9]), [True, False], [1j, 1], [1, 1, 1], 1.0, "all"]
        ),
        *(
            ("scores", lambda s=s: jaxpool.segment_avg_pool(np.ones(2), [0, 0], 1, scores=s))
            for s in [[True, False], [1j, 1], [1, 1, 1], 1.0, "all"]
        ),
        ("scores", lambda: jaxpool.segment_softmax(np.ones(2, bool), [0, 0], 1)),
        ("weights", lambda: jaxpool.segment_stats_pool(np.ones(2), [0, 0], 1, weights=[1, -1])),
        ("weights", lambda: jaxpool.global_avg_pool(X, 1, weights=X, scores=X)),
        *(
            ("correction", lambda c=c: jaxpool.global_stats_pool(X, 1, correction=c))
            for c in [-1, np.nan, True, "1", None]
        ),
        ("correction", lambda: jaxpool.global_stats_pool(X, 1, weights=X, correction=1)),
        ("correction", lambda: jaxpool.segment_stats_pool(X, [0, 0], 1, scores=X, correction=1)),
        ("ties", lambda: jaxpool.segment_median_pool(X, [0, 0], 1, ties="last")),
        ("mask", lambda: jaxpool.segment_last_pool(X, [0, 0], 1, mask=np.ones(2, bool))),
        ("p", lambda: jaxpool.segment_gem_pool(X, [0, 0], 1, p=np.ones((2, 1, 1, 1)))),
        ("sharpness", lambda: jaxpool.global_logsumexp_pool(X, 1, sharpness=0)),
        ("axes", lambda: jax.eval_shape(lambda: jaxpool.global_median_pool(jnp.ones(2**31), 0))),
        ("eps", lambda: jaxpool.global_stats_pool(X, 1, eps=-1)),
        ("x", lambda: jaxpool.global_stats_pool(X.astype(complex), 1)),
        *(
            (
                "segment_ids",
                lambda ids=ids: jax.jit(lambda x: jaxpool.segment_max_pool(x, ids, 2))(X),
            )
            for ids in [
                [0.0, 1.0],
                [True, False],
                [0, 1, 1],
                [[0, 1]],
                0,
                [0, 2],
                None,
                jnp.array([0, 2]),
                np.array([0, 2**32]),
            ]
        ),
        ("segment_ids", lambda: jaxpool.segment_avg_pool(X, np.zeros((1, 4), int), 2, axis=1)),
        ("num_segments", lambda: jax.jit(jaxpool.segment_avg_pool)(X, np.zeros(2, int), 2)),
        *(
            ("num_segments", lambda n=n: jaxpool.segment_max_pool(X, [0, 0], n))
            for n in [0, 2.0, None, 2**31]
        ),
        ("axis", lambda: jaxpool.segment_max_pool(X, [0, 0], 1, axis=4)),
        ("reducer", lambda: jaxpool.pool(X, (2, 2), (2, 2))),
        ("reducer", lambda: jaxpool.pool(X, lambda values, valid: values.sum(), (2, 2))),
        ("indices", lambda: jaxpool.max_unpool(X, X, (8, 8))),
        ("indices", lambda: jaxpool.max_unpool(X, np.zeros(3, int), (8, 8))),
        ("indices", lambda: jaxpool.max_unpool(np.ones(1), np.array([-2]), 3, axes=0)),
        ("indices", lambda: jaxpool.max_unpool(np.ones(1), np.array([2**32]), 3, axes=0)),
        ("output_shape", lambda: jaxpool.max_unpool(X, X.astype(int), (2**16, 2**15 + 1))),
    ],
)
def test_other_bad_arguments_are_named(argument, call):
    with refused(argument):
        call()


@pytest.mark.parametrize(
    "pool", [jaxpool.max_pool_with_indices, jaxpool.adaptive_max_pool_with_indices]
)
def test_more_positions_than_int32_can_name_are_refused(pool):
    huge = jax.ShapeDtypeStruct((2**16, 2**15 + 2, 1), np.uint8)
    with pytest.raises(ValueError, match=r"2\*\*31 positions"):
        jax.eval_shape(lambda x: pool(x, (2, 2)), huge)


def test_a_window_that_does_not_fit_hints_at_channels_first():
    with pytest.raises(ValueError, match=r"\(5, 5\).*\(3, 32\).*\(8, 3, 32, 32\).*channels-first"):
        jaxpool.max_pool(np.ones((8, 3, 32, 32)), (5, 5))


def test_lists_and_numpy_integers_serve():
    x = tied(X.shape)
    got = jaxpool.max_pool(
        x, np.array([2, 2]), [np.int8(2), 2], [[0, 0], np.int64(0)], axes=[1, np.int32(2)]
    )
    assert_equal(got, x.reshape(2, 2, 2, 2, 2, 3).max((2, 4)))


@pytest.mark.parametrize("name", quick_only(EVERY))
def test_an_empty_batch_works(name):
    empty = jnp.zeros((0, 8, 8, 2))
    one = jax.eval_shape(EVERY[name], jnp.zeros((1, 8, 8, 2)))
    assert EVERY[name](empty).shape == (0, *one.shape[1:])
    assert jax.jit(lambda x: grad_of_sum(EVERY[name], x))(empty).shape == empty.shape


def test_concrete_arrays_serve_under_jit():
    x, sizes, axes = tied(X.shape), jnp.array([2, 2]), jnp.array([1, 2])
    got = jax.jit(lambda x: jaxpool.max_pool(x, sizes, sizes, axes=axes))(x)
    assert_equal(got, x.reshape(2, 2, 2, 2, 2, 3).max((2, 4)))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_mends_for_an_int_window_pool_the_right_axes_in_each_layout(rank):
    last, first = np.ones((2, *(8,) * rank, 5)), np.ones((2, 5, *(8,) * rank))
    with pytest.raises(ValueError) as error:
        jaxpool.max_pool(first, 3, 2, 1)
    pattern = r"channels-last.*such as (\(.*?\))\. .*channels-first.*axes=(\(.*\))"
    window, axes = map(ast.literal_eval, re.search(pattern, str(error.value)).groups())
    assert jaxpool.max_pool(last, window, 2, 1).shape == (2, *(4,) * rank, 5)
    assert jaxpool.max_pool(first, 3, 2, 1, axes=axes).shape == (2, 5, *(4,) * rank)


@pytest.mark.parametrize(("kind", "mask"), [("ones and zeros", [1, 0]), ("additive", [0, -1e9])])
def test_the_mend_for_each_kind_of_float_mask_keeps_the_right_elements(kind, mask):
    with pytest.raises(TypeError, match="weights=") as error:
        jaxpool.global_avg_pool(f32([3, 9]), 0, mask=f32(mask))
    mend = re.search(rf"{kind}.*?pass (mask .*?)\.", str(error.value))[1]
    assert jaxpool.global_avg_pool(f32([3, 9]), 0, mask=eval(mend, {"mask": f32(mask)})) == 3


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: fn,
        jax.vmap,
        lambda fn: jax.grad(lambda *args: fn(*args).sum()),
        lambda fn: jax.grad(jax.jit(lambda *args: fn(*args).sum())),
        lambda fn: lambda *args: jax.lax.map(lambda row: fn(*row), args),
    ],
    ids=["plain", "vmap", "grad", "grad of jit", "scan"],
)
def test_checkify_catches_a_traced_unpool_index_that_is_out_of_range(transform):
    unpool = transform(lambda y, indices: jaxpool.max_unpool(y, indices, 4, axes=-1))
    checked = jax.jit(checkify.checkify(unpool, checkify.index_checks))
    for index, is_bad in [(-1, False), (3, False), (4, True), (-2, True)]:
        error, _ = checked(np.ones((2, 2), np.float32), np.array([[0, 1], [-1, index]]))
        assert (error.get() is not None) == is_bad


def test_checkify_catches_the_torch_drop_in_guessing_too_small_an_output():
    def round_trip(x):
        functional = jaxpool.compat.torch
        return functional.max_unpool2d(*functional.max_pool2d_with_indices(x, 2), 2)

    error, _ = jax.jit(checkify.checkify(round_trip, checkify.all_checks))(
        f32(np.arange(9).reshape(1, 3, 3))
    )
    assert "out-of-bounds" in error.get()
