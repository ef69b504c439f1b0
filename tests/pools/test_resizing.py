"""Adaptive, global and fractional pools, and unpooling."""

import jax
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

import jaxpool
from jaxpool import max_pool_with_indices, max_unpool, reference


def test_adaptive_average_of_five_to_three():
    assert_close(jaxpool.adaptive_avg_pool(f32([1, 2, 3, 4, 5]), 3, axes=0), [1.5, 3, 4.5])


@pytest.mark.parametrize(("n", "o"), [(7, 7), (14, 7), (3, 5), (50, 7), (59, 3)])
def test_adaptive_pools_match_torch(torch, n, o):
    x, functional = tied((2, n, n)), torch.nn.functional
    for ours, theirs in [
        (lambda x: jaxpool.adaptive_avg_pool(x, o, axes=(1, 2)), functional.adaptive_avg_pool2d),
        (
            lambda x: jaxpool.adaptive_max_pool(x, o, axes=(1, 2), ties="first"),
            functional.adaptive_max_pool2d,
        ),
    ]:
        wanted = torch_value_and_gradient(torch, lambda x, fn=theirs: fn(x, o), x)
        assert_pairs_close(value_and_gradient(ours, x), wanted, equal_nan=False)


@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
@pytest.mark.parametrize("output_shape", [(2, None), (90, 2), (5, 50)])
def test_adaptive_pools_match_the_reference(name, output_shape):
    assert_matches_reference(name, tied((37, 3, 2)), output_shape)


def test_filling_up_a_long_bin_never_wins():
    x = np.full((52, 1), -np.inf, np.float32)
    assert_matches_reference("adaptive_max_pool", x, (3,))
    assert_equal(
        jaxpool.adaptive_max_pool_with_indices(x, (3,)),
        reference.adaptive_max_pool_with_indices(x, (3,)),
    )


@pytest.mark.parametrize("name", ["global_avg_pool", "global_max_pool", "global_gem_pool"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_global_pools_match_the_reference(name, keepdims):
    mask = tied((19, 3, 1), 1) > 0
    mask[:, 0] = False
    assert_matches_reference(name, tied((19, 3, 5)), (2, 0), mask=mask, keepdims=keepdims)


def test_each_padded_sequence_gets_its_own_mean():
    x = f32([[1, 2, 6], [4, np.nan, np.nan]])[..., None]
    mask = ~np.isnan(x)
    assert_close(jaxpool.global_avg_pool(x, 1, mask=mask), [[3], [4]])
    grad = grad_of_sum(lambda x: jaxpool.global_avg_pool(x, 1, mask=mask), x)
    assert_close(grad[..., 0], [[1 / 3] * 3, [1, 0, 0]])


@pytest.mark.parametrize("ties", ["split", "first"])
@pytest.mark.parametrize(("output_shape", "axes"), [((7, 4), (1, 2)), ((1, 9), (2, 1))])
def test_fractional_pooling_matches_the_reference(ties, output_shape, axes):
    key, x, options = jax.random.key(3), tied((2, 11, 9, 3)), {"axes": axes, "ties": ties}
    arguments = (jax.random.uniform(key, (2, 3, 2), "float32"), x, (2, 3), output_shape)
    got = value_and_gradient(
        lambda x: jaxpool.fractional_max_pool(key, x, *arguments[2:], **options), x
    )
    y = reference.fractional_max_pool(*arguments, **options)
    assert_pairs_close(
        got, (y, reference.fractional_max_pool.grad(weights(y.shape), *arguments, **options))
    )


def test_a_maximum_unpooled_twice_has_its_gradient_once():
    def restore(x):
        return max_unpool(*max_pool_with_indices(x, 2, 1, axes=0), 3, axes=0)

    assert_equal(restore(f32([1, 9, 2])), [0, 9, 0])
    assert_equal(grad_of_sum(restore, f32([1, 9, 2])), [0, 1, 0])


def test_unpooling_restores_odd_sizes_and_refuses_smaller_ones():
    x = f32(np.arange(1, 50).reshape(7, 7, 1))
    y, indices = max_pool_with_indices(x, (2, 2))
    wanted = np.zeros_like(x)
    wanted[1:6:2, 1:6:2] = x[1:6:2, 1:6:2]
    assert_equal(max_unpool(y, indices, (7, 7)), wanted)
    with pytest.raises(ValueError, match=r"indices run from 8 to 40.*\(6, 6\)"):
        max_unpool(y, indices, (6, 6))
    with pytest.raises(ValueError, match="indices run from"):
        jax.jit(lambda y: max_unpool(y, indices, (6, 6)))(y)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16"])
def test_unpooling_keeps_the_dtype(dtype):
    y = max_unpool(f32([1]).astype(dtype), np.array([1], np.int8), 200, axes=0)
    assert y.dtype == dtype
    assert_equal(y.astype(int), np.arange(200) == 1)


def test_the_last_of_repeated_indices_is_kept():
    indices = np.random.default_rng(0).integers(-1, 6, (4, 2, 5))
    assert_matches_reference("max_unpool", normal((4, 2, 5)), indices, (2, 3), axes=(2, 0))
