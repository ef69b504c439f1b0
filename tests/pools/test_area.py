"""The area mean."""

import functools

import jax
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_matches_reference,
    assert_pairs_close,
    f32,
    normal,
    value_and_gradient,
    weights,
)
from tiers import quick_first

import jaxpool

RATIOS = [(375, 224), (7, 1000), (5003, 3), (12, 4), (4, 12), (9, 8), (8, 9), (1, 5), (5, 5)]


def on_a_common_grid(x, count):
    """Each element is cut into `count` equal pieces, and each cell takes `len(x)` of those."""
    return np.repeat(x, count, 0).reshape(count, len(x), *x.shape[1:]).mean(1)


@pytest.mark.parametrize(("length", "count"), quick_first(RATIOS, 2))
def test_any_ratio_keeps_the_mean(length, count):
    x, pool = normal((length, 2)), lambda x: jaxpool.area_pool(x, count, axes=0)
    y, grad = jax.jit(functools.partial(value_and_gradient, pool))(x)
    assert_close(np.asarray(y, float).mean(0), x.astype(float).mean(0))
    wanted_grad = on_a_common_grid(weights(y.shape).astype(float), length) * count / length
    assert_pairs_close((y, grad), (on_a_common_grid(x.astype(float), count), wanted_grad))


def test_one_axis_may_grow_while_others_shrink(backend):
    assert_matches_reference("area_pool", normal((2, 5, 37, 7)), (3, 8, 2), axes=(3, 1, 2))


def test_a_nan_reaches_only_the_cells_that_it_overlaps():
    assert_close(jaxpool.area_pool(f32([0, 9, 0]), 2, axes=0), [3, 3])
    x = f32([0, 0, np.nan, 0, 0, np.inf])
    assert_equal(jaxpool.area_pool(x, 4, axes=0), [0, np.nan, 0, np.inf])


def test_integers_become_floats_and_complex_numbers_stay():
    assert_close(jaxpool.area_pool(np.uint8([255, 255, 0]), 2, axes=0), [255, 85])
    assert_close(jaxpool.area_pool(np.complex64([3j, 9, 0]), 2, axes=0), [3 + 2j, 3])
