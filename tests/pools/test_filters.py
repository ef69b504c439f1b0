"""Median, blur and user-defined pools."""

import functools
import math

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
from tiers import pairwise, quick_first, slow

from jaxpool import blur_pool, median_pool, pool, reference
from jaxpool._backends.ranks import in_order


@pytest.mark.parametrize("size", [3, 4, 17])
def test_the_median_is_numpys(size):
    x = normal(40)
    x[[5, 30, 31]] = np.nan, np.inf, -np.inf
    wanted = np.median(np.lib.stride_tricks.sliding_window_view(x, size), -1)
    assert_close(median_pool(x, size, 1, axes=0), wanted)


def test_the_median_of_the_largest_and_smallest_floats_is_exact():
    assert_equal(median_pool(f32([3e38, 3e38, 2e-38, 2e-38]), 2, axes=0), f32([3e38, 2e-38]))


@pytest.mark.parametrize(("ties", "wanted"), [("split", [0, 0.5, 0.5]), ("first", [0, 1, 0])])
def test_tied_medians_follow_the_tie_rule(ties, wanted):
    assert_equal(
        grad_of_sum(lambda x: median_pool(x, 3, axes=0, ties=ties), f32([9, 2, 2])), wanted
    )


MEDIANS = {
    "sorted": {"window_shape": (5, 5), "strides": 1, "padding": 2},
    "counted": {"window_shape": (7, 5), "strides": 1, "padding": (3, 1)},
    "sorted, even": {"window_shape": (2, 3), "strides": (1, 2), "dilation": 2},
    "counted, odd": {"window_shape": (7, 7), "strides": (1, 2)},
    "counted, dilated": {
        "window_shape": (5, 6),
        "strides": (3, 2),
        "padding": 7,
        "dilation": (2, 3),
    },
    "whole": {"window_shape": (11, 12), "axes": (2, 1)},
}


@pairwise(
    kind=MEDIANS,
    ties=["split", "first"],
    masked=[False, True],
    dtype=["float32", "float16"],
    quick=1,
)
def test_medians_and_both_derivatives_match_the_reference(kind, ties, masked, dtype):
    x = tied((2, 12, 11, 2))
    x[0] += normal(x.shape[1:]).astype(dtype) * (normal(x.shape[1:], 1) > 0)
    x[1, :2, :2, 0], x[1, -3:, :, 1] = np.nan, np.inf
    x = x.astype(dtype)
    mask = (tied((2, 12, 11, 1), 1) > 0) & (np.arange(11) > 4)[:, None] if masked else None
    options = MEDIANS[kind] | {"ties": ties, "mask": mask}
    median, tangent = functools.partial(median_pool, **options), tied(x.shape, 2).astype(dtype)
    y, grad, pushed = jax.jit(
        lambda x: (*value_and_gradient(median, x), jax.jvp(median, (x,), (tangent,))[1])
    )(x)
    wanted = reference.median_pool.grad(weights(y.shape), x, **options)
    eps = max(float(jnp.finfo(dtype).eps), 2e-5)
    assert_pairs_close((y, grad), (reference.median_pool(x, **options), wanted), rtol=eps)
    terms = wanted * tangent
    total = np.vdot(np.asarray(pushed, float), weights(y.shape))
    assert_close(total, terms.sum(), atol=eps * np.abs(terms).sum())


@pytest.mark.parametrize("size", [1, 2, 3, 6, 9, 16, 17, 25, 27])
def test_the_sorting_network_sorts(size):
    taps = tied((size, 500)) + normal((size, 500)).round()
    assert_equal(in_order(list(taps)), np.sort(taps, 0))


@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    quick_first(
        [
            ((1, 8, 1), (100_000,), 1),
            ((1, 512, 512, 1), (31, 31), 1),
            ((1, 512, 512, 1), (5, 5), 1),
            ((1, 512, 512, 1), (512, 512), 512),
            ((1, 512, 512, 1), (200, 200), 100),
            ((1, 64, 64, 64, 1), (9, 9, 9), 1),
        ]
    ),
)
@pytest.mark.parametrize("ties", quick_first(["split", "first"]))
def test_a_medians_memory_does_not_grow_with_its_window(shape, window, stride, ties):
    def step(x, mask):
        y, pullback = jax.vjp(
            lambda x: median_pool(x, window, stride, "SAME", mask=mask, ties=ties), x
        )
        return y, pullback(y)

    types = [jax.ShapeDtypeStruct(shape, dtype) for dtype in ("float32", "bool")]
    compiled = jax.jit(step).lower(*types).compile()
    elements = math.prod(shape) + compiled.out_info[0].size
    assert compiled.memory_analysis().temp_size_in_bytes <= 1e6 + 16 * 4 * elements


@pytest.mark.parametrize(("padding", "ties"), quick_first([(0, "first"), (15, "split")]))
def test_a_median_as_large_as_its_input_takes_the_memory_that_the_manual_says(padding, ties):
    median = functools.partial(
        median_pool, window_shape=(31,) * 3, strides=1, padding=padding, ties=ties
    )
    x = jax.ShapeDtypeStruct((32, 32, 32, 1), np.float32)
    compiled = jax.jit(functools.partial(value_and_gradient, median)).lower(x).compile()
    elements = (32 + 2 * padding + 31) ** 3 + compiled.out_info[0].size
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * 4 * elements


def test_a_median_too_large_to_count_is_refused_with_the_limit():
    huge = jax.ShapeDtypeStruct((2**16, 2**15, 1), np.float32)
    with pytest.raises(ValueError, match=r"window_shape.*2\*\*31"):
        jax.eval_shape(lambda x: median_pool(x, huge.shape[:2]), huge)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_blurred_ones_are_ones_in_the_corners_too(size):
    assert_equal(blur_pool(jnp.ones((1, 8, 8, 2)), (size, size)), 1)


@pytest.mark.parametrize("mode", ["reflect", "constant", "replicate", "circular"])
@pytest.mark.parametrize(("size", "stride"), quick_first([(3, 2), (4, 1), (5, 3)]))
def test_blur_is_torchs_padding_and_binomial_convolution(torch, mode, size, stride):
    x, functional = normal((2, 1, 9, 8)), torch.nn.functional
    row = torch.tensor([math.comb(size - 1, j) / 2 ** (size - 1) for j in range(size)])

    def theirs(x):
        padded = functional.pad(x, [(size + stride - 2) // 2] * 4, mode)
        return functional.conv2d(padded, torch.outer(row, row)[None, None], stride=stride)

    got = value_and_gradient(lambda x: blur_pool(x, size, stride, pad_mode=mode, axes=(2, 3)), x)
    assert_pairs_close(got, torch_value_and_gradient(torch, theirs, x))


@slow
@pytest.mark.parametrize("mode", ["reflect", "constant", "edge", "wrap"])
def test_long_and_widely_spaced_blurs_match_the_reference(mode):
    assert_matches_reference("blur_pool", normal((25, 4, 1)), (21, 2), (2, 5), pad_mode=mode)


@pytest.mark.parametrize("size", [3, 19])
def test_a_reducer_sees_the_taps_in_row_major_order(size):
    def ramp(values, valid):
        return (values * np.arange(values.shape[-1], dtype=np.float32)).sum(-1) + valid.sum(-1)

    options = {"dilation": (1, 2), "axes": (1, 0), "mask": tied((5, 23), 1) > 0, "ceil_mode": True}
    assert_matches_reference("pool", tied((5, 23)), ramp, (size, 2), 2, 1, **options)


def test_an_empty_window_spoils_neither_value_nor_gradients():
    def total(x, scale):
        def mean(values, valid):
            return scale * values.sum(-1) / valid.sum(-1)

        return pool(x, mean, 2, mask=np.array([True, True, False, False]), axes=0).sum()

    value, (grad_x, grad_scale) = jax.value_and_grad(total, (0, 1))(f32([1, 3, np.nan, 0]), 2.0)
    assert (value, grad_x.tolist(), grad_scale) == (4, [1, 1, 0, 0], 2)
