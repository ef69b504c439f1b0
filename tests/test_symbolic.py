"""Pooled axes whose lengths are symbolic under `jax.export`."""

import functools

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_pairs_close, tied, weights
from table import TABLE
from tiers import quick_first, quick_only

import jaxpool
from jaxpool import reference


def exported(fn, *shapes, constraints=(), dtypes=("float32", "bool")):
    scope = jax.export.SymbolicScope(constraints)
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]
    platforms = ["cpu", "cuda", "tpu"]
    return jax.export.export(jax.jit(fn), platforms=platforms)(*specs).call


@pytest.mark.parametrize("name", quick_first(["max_pool", "min_pool", "avg_pool"]))
@pytest.mark.parametrize(
    ("length", "window"),
    [
        ("4*t", {"window_shape": 4}),
        ("t", {"window_shape": 3, "strides": 1, "padding": "SAME"}),
        ("t", {"window_shape": 3, "strides": 2, "padding": "SAME"}),
        ("t", {"window_shape": 20, "strides": 3, "padding": "CAUSAL"}),
        ("t", {"window_shape": 3, "strides": 2, "padding": "CAUSAL", "ceil_mode": True}),
        ("t + 4", {"window_shape": 3, "strides": 3, "padding": 1, "ceil_mode": True}),
        ("t + 4", {"window_shape": 3, "strides": 2, "dilation": 2}),
        ("t", {"window_shape": 3, "strides": 2, "padding": "SAME", "pad_mode": "reflect"}),
        ("t", {"window_shape": 9, "strides": 1, "padding": "CAUSAL", "pad_mode": "wrap"}),
    ],
)
def test_sliding_pools_take_any_length_forward(name, length, window):
    pool = functools.partial(getattr(jaxpool, name), axes=1, **window)
    call = exported(
        lambda x, mask: (pool(x), pool(x, mask=mask)), f"b, {length}, 3", f"b, {length}, 1"
    )
    for n in (8, 12) if length == "4*t" else (7, 12):
        x, mask = tied((2, n, 3)), tied((2, n, 1), 1) >= 0
        loops = functools.partial(getattr(reference, name), x, axes=1, **window)
        assert_pairs_close(call(x, mask), (loops(), loops(mask=mask)))


@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_an_adaptive_pool_takes_any_length_down_to_one(name):
    def step(x):
        return [
            jax.value_and_grad(lambda x, size=size: getattr(jaxpool, name)(x, size).sum())(x)
            for size in sizes
        ]

    sizes, loops, x = [(1, 1), (None, 1)], getattr(reference, name), tied((2, 7, 5, 3))
    for size, got in zip(sizes, exported(step, "b, h, w, 3")(x), strict=True):
        assert_pairs_close(got, (loops(x, size).sum(), loops.grad(1, x, size)))


def test_an_average_has_a_gradient_at_any_length():
    options = {"window_shape": (3,), "strides": 2, "padding": 1, "count_include_pad": False}
    gradient = jax.grad(lambda x: jaxpool.avg_pool(x, **options).sum())
    x = tied((2, 10, 3))
    assert_close(exported(gradient, "b, 2*t, 3")(x), reference.avg_pool.grad(1, x, **options))


@pytest.mark.parametrize("masked", quick_first([False, True]))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("global_avg_pool", {}),
        ("global_max_pool", {}),
        ("global_max_pool", {"ties": "first"}),
        ("global_gem_pool", {}),
        *((f"global_{name}_pool", {}) for name in ("sum", "logsumexp", "median", "first", "last")),
    ],
)
def test_global_pools_take_any_length_forward_and_backward(name, options, masked):
    def step(x, mask):
        pool = functools.partial(getattr(jaxpool, name), mask=mask if masked else None, **options)
        y, pullback = jax.vjp(lambda x: pool(x, (1, 2)), x)
        return y, pullback(weights(y.shape))[0]

    call, loops = exported(step, "2, h, w, 3", "2, h, 1, 1"), getattr(reference, name)
    for h, w in [(1, 1), (7, 5)]:
        x, mask = tied((2, h, w, 3)), tied((2, h, 1, 1), 1) >= 0
        given = {"mask": mask if masked else None, "axes": (1, 2), **options}
        assert_pairs_close(
            call(x, mask), (loops(x, **given), loops.grad(weights((2, 3)), x, **given))
        )


SEGMENT_ROWS = {name: row for name, row in TABLE.items() if name.startswith("segment")}


@pytest.mark.parametrize("name", quick_only(SEGMENT_ROWS, ["segment max", "segment avg"]))
def test_segment_pools_take_any_number_of_nodes_and_edges_forward_and_backward(name):
    function = SEGMENT_ROWS[name].function.removesuffix("_with_indices")
    options = {"ties": "first"} if name == "segment indices" else {}

    def arguments(messages):
        return options | ({"scores": messages[:, :1]} if "scored" in name else {})

    def step(x, senders, receivers):
        messages = x[senders]
        pool = functools.partial(getattr(jaxpool, function), **arguments(messages))
        y, pullback = jax.vjp(lambda m: pool(m, receivers, x.shape[0]), messages)
        return y, pullback(y)[0]

    call = exported(step, "n, 2", "e", "e", dtypes=("float32", "int32", "int32"))
    for nodes, edges in [(1, 1), (4, 9)]:
        x, (senders, receivers) = tied((nodes, 2)), weights((2, edges)).astype(np.int32) % nodes
        loops, given = getattr(reference, function), (x[senders], receivers, nodes)
        y = loops(*given, **arguments(x[senders]))
        wanted = y, loops.grad(y, *given, **arguments(x[senders]))
        assert_pairs_close(*map(jax.tree.leaves, (call(x, senders, receivers), wanted)))


def test_concrete_ids_are_held_to_a_symbolic_number_of_segments():
    call = exported(
        lambda x: jaxpool.segment_sum_pool(x[:2], np.array([2, 0]), x.shape[0]), "n + 1"
    )
    assert_close(call(np.float32([5, 7, 9])), [7, 0, 5])
    assert np.isnan(call(np.float32([5, 7]))).all()
    with pytest.raises(ValueError, match=r"num_segments .* 'n - 1 >= 1'"):
        exported(lambda x: jaxpool.segment_sum_pool(x[:1], [0], x.shape[0] - 1), "n")


def test_statistics_take_any_length_forward_and_backward():
    gradient = jax.grad(lambda x, w: jaxpool.global_stats_pool(x, 0, weights=w)[1].sum())
    x, w = tied((9, 2)), weights((9, 1))
    got = exported(gradient, "n, 2", "n, 1", dtypes=("float32", "float32"))(x, w)
    assert_close(got, reference.global_stats_pool.grad((0, 1), x, 0, weights=w))


@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(lambda x: jaxpool.max_pool(x, (4,)).sum()),
        lambda x: jaxpool.max_pool(x, (8,)),
        lambda x: jaxpool.max_pool_with_indices(x, (4,)),
        lambda x: jaxpool.lp_pool(x, (4,)),
        lambda x: jaxpool.median_pool(x, (4,)),
        lambda x: jaxpool.adaptive_avg_pool(x, (2,)),
    ],
)
def test_what_needs_a_fixed_length_says_so(fn):
    with pytest.raises(TypeError, match=r"symbolic length.*4\*t.*(?i:fix) th"):
        exported(fn, "b, 4*t, 3")


def test_a_constraint_shows_that_the_window_fits():
    call = exported(lambda x: jaxpool.max_pool(x, 3, axes=0), "t", constraints=["t >= 3"])
    assert_close(call(np.arange(7, dtype=np.float32)), [2, 5])
