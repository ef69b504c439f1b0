import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import pooling
from helpers import (
    assert_close,
    assert_equal,
    assert_pairs_close,
    f32,
    grad_of_sum,
    tied,
    value_and_gradient,
)
from jax import lax
from tiers import quick_first, slow

import jaxpool.compat.flax as drop_in
from jaxpool import swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

CALLS = [
    ((2, 9, 3), ((3,),)),
    ((9, 3), ((2,), (2,), "SAME")),
    ((2, 8, 7, 3), ((2, 2), (2, 2))),
    ((2, 8, 7, 3), ((3, 3), (2, 2), "same")),
    ((8, 7, 3), ((2, 3), None, ((1, 0), (2, 1)))),
    ((2, 2, 6, 5, 1), ((2, 4), (), "SAME_LOWER")),
    ((1, 5, 6, 4, 2), ((2, 3, 2), (1, 2, 2), "SAME")),
    ((2, 3, 2), ((),)),
    ((2, 9, 3), ((np.int8(3),), 0, np.array([[1, 2]]))),
]


@pytest.mark.parametrize(("shape", "args"), quick_first(CALLS, 3))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {}),
        ("min_pool", {}),
        ("avg_pool", {}),
        ("avg_pool", {"count_include_pad": 0}),
    ],
)
def test_values_and_gradients_are_flaxs_at_ties_too(name, options, shape, args):
    ours, theirs = (
        value_and_gradient(lambda x, m=module: getattr(m, name)(x, *args, **options), tied(shape))
        for module in (drop_in, pooling)
    )
    assert_pairs_close(ours, theirs)


@slow
@pytest.mark.parametrize("x", [2.0, np.float32(2)], ids=["weak", "strong"])
@pytest.mark.parametrize(
    "call",
    [
        lambda module, x: module.max_pool(x, (2,)),
        lambda module, x: module.min_pool(x, (2,)),
        lambda module, x: module.avg_pool(x, (2,)),
        lambda module, x: module.avg_pool(x, (2,), None, "SAME", False),
        lambda module, x: module.pool(x, 0.0, lax.add, (2,), None, "VALID"),
        lambda module, x: module.pool(x, -np.inf, lax.max, (2,), None, "VALID"),
    ],
    ids=["max", "min", "avg", "avg without padding", "sum", "pool"],
)
def test_a_result_promotes_as_flaxs_does_by_the_drop_in_and_swapped(call, x):
    def types(pool):
        y, pullback = jax.vjp(pool, jnp.full((4, 1), x))
        return jax.typeof(y), (y * jnp.ones((), "bfloat16")).dtype, pullback(y)[0].dtype

    theirs = functools.partial(call, pooling)
    assert types(functools.partial(call, drop_in)) == types(swap_pools(theirs)) == types(theirs)


@pytest.mark.parametrize("name", drop_in.__all__)
def test_arguments_and_defaults_are_flaxs(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters.values() for m in (drop_in, pooling)
    )
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [
        (p.name, p.default) for p in theirs
    ]


@pytest.mark.parametrize("args", [((5,),), ((2,), None, ((-1, 0),)), ((2,), None, ((2, 0),))])
def test_what_flax_empties_crops_or_fills_with_inf_is_refused(args):
    with pytest.raises(ValueError, match=r"window_shape|padding"):
        drop_in.max_pool(tied((1, 4, 1)), *args)


def test_whole_floats_and_concrete_arrays_serve_as_sizes_under_jit():
    x, padding = tied((2, 9, 3)), jnp.array([[1, 2]])
    got = jax.jit(lambda x: drop_in.avg_pool(x, (3.0,), (2.0,), padding))(x)
    assert_close(got, pooling.avg_pool(x, (3,), (2,), [(1, 2)]))


@pytest.mark.parametrize("pool", [drop_in.max_pool, drop_in.min_pool])
def test_ties_can_be_split(pool):
    x = f32([[5], [5]])
    assert_equal(grad_of_sum(lambda x: pool(x, (2,), ties="split"), x), [[0.5], [0.5]])
    assert_equal(grad_of_sum(lambda x: pool(x, (2,)), x), [[1], [0]])


@pytest.mark.parametrize("count_include_pad", [True, False])
def test_complex_averages_and_their_gradients_are_flaxs(count_include_pad):
    x = tied((2, 5, 3)) + 1j * tied((2, 5, 3), 1)

    def results(module):
        y, pullback = jax.vjp(
            lambda x: module.avg_pool(x, (3,), (2,), "SAME", count_include_pad), x
        )
        return y, pullback(y * (1 + 2j))[0]

    for ours, theirs in zip(results(drop_in), results(pooling), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)


@slow
@pytest.mark.parametrize("window", [((2, 3), None, "SAME"), ((2, 2), (3, 2), ((2, 0), (0, 1)))])
@pytest.mark.parametrize(
    ("init", "reduce_fn", "dtype", "has_gradient"),
    [
        (-np.inf, lax.max, "float32", True),
        (np.inf, lax.min, "float32", True),
        (0.0, lax.add, "float32", True),
        (1.0, lax.mul, "float32", False),
        (0.0, lax.max, "float32", False),
        (0, lax.add, "int32", False),
        (False, lax.bitwise_or, "bool", False),
        (-np.inf, lax.max, "complex64", False),
    ],
)
def test_the_general_pool_is_flaxs(window, init, reduce_fn, dtype, has_gradient):
    x, results = jnp.asarray(tied((2, 6, 5, 2)), dtype), []
    for module in (drop_in, pooling):
        pool = functools.partial(module.pool, init=init, reduce_fn=reduce_fn)
        pool = functools.partial(
            pool, **dict(zip(("window_shape", "strides", "padding"), window, strict=True))
        )
        results.append(value_and_gradient(pool, x) if has_gradient else [pool(x)])
    for ours, theirs in zip(*results, strict=True):
        assert_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("argument", "init", "reduce_fn"), [("init", np.ones(2), lax.mul), ("reduce_fn", 1.0, (2,))]
)
def test_the_general_pool_names_a_bad_argument(argument, init, reduce_fn):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} "):
        drop_in.pool(f32([[2], [3]]), init, reduce_fn, (2,), None, "VALID")
