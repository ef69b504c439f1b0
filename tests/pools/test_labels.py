"""The mode."""

import functools

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import assert_equal, tied
from jax.sharding import AxisType
from tiers import quick_first, slow

import jaxpool
from jaxpool import as_plain_jax, reference

# Floats could not tell the last three apart.
LABELS = np.uint32([0, 7, 2**31, 2**32 - 3, 2**32 - 2, 2**32 - 1])


def blocks_of(volume, size):
    counts = [n // size for n in volume.shape]
    blocks = volume.reshape(counts[0], size, counts[1], size, counts[2], size)
    return blocks.transpose(0, 2, 4, 1, 3, 5).reshape(*counts, -1)


@pytest.mark.parametrize("size", quick_first([2, 4, 3], 2))
def test_blocks_of_labels_give_scipys_mode(size):
    volume = np.random.default_rng(0).choice(LABELS, (12, 24, 12))
    got = jaxpool.mode_pool(volume, size, axes=(0, 1, 2))
    assert got.dtype == np.uint32
    assert_equal(got, scipy.stats.mode(blocks_of(volume, size), -1).mode)


@pytest.mark.parametrize("size", [2, 4])
def test_a_mask_leaves_out_the_background(size):
    volume = np.random.default_rng(0).choice(LABELS, (12, 24, 12), p=[0.95] + [0.01] * 5)
    got = jaxpool.mode_pool(volume, size, axes=(0, 1, 2), mask=volume != 0)
    found = [block[block != 0] for block in blocks_of(volume, size).reshape(-1, size**3)]
    assert_equal(got.ravel(), [scipy.stats.mode(each).mode if each.size else 0 for each in found])


@pytest.mark.parametrize("dtype", quick_first(["bool", "int8", "uint16", "int32", "int64"]))
@pytest.mark.parametrize("window", [4, 30])
def test_any_integer_keeps_its_dtype_and_its_extremes(dtype, window):
    ends = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ranks = (tied(60) > 0) * 1
    with jax.enable_x64(dtype == "int64"):
        got = jaxpool.mode_pool(np.array(ends, dtype)[ranks], window, 1, "SAME", axes=0)
    assert got.dtype == dtype
    wanted = reference.mode_pool(ranks, window, 1, "SAME", axes=0).astype(int)
    assert_equal(got, np.array(ends, dtype)[wanted])


def test_a_long_window_of_different_labels_gives_the_smallest():
    x = np.random.default_rng(0).permutation(200).astype(np.int32) - 100
    assert_equal(jaxpool.mode_pool(x, 50, 7, axes=0), reference.min_pool(x, 50, 7, axes=0))


@slow
@pytest.mark.parametrize("window", [3, 30])
@pytest.mark.parametrize("mapped", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("wrap", [lambda f: f, as_plain_jax], ids=["usual", "plain"])
def test_labels_and_masks_may_each_be_mapped_over_devices(window, mapped, wrap):
    options = {"window_shape": window, "strides": 2, "padding": 1, "axes": -1}
    arrays = tied((2, 40)).astype(np.int32), tied((2, 40), 1) > -1
    x, mask = (a if axis == 0 else a[0] for a, axis in zip(arrays, mapped, strict=True))
    wanted = reference.mode_pool(np.broadcast_to(x, (2, 40)), mask=mask, **options)
    pool = wrap(lambda x, mask: jaxpool.mode_pool(x, mask=mask, **options))
    specs = tuple(jax.P() if axis is None else jax.P("d") for axis in mapped)
    on_each = functools.partial(jax.shard_map, in_specs=specs, out_specs=jax.P("d"))
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        for fn in (jax.vmap(pool, mapped), on_each(jax.vmap(pool, mapped))):
            assert_equal(jax.jit(fn)(*jax.device_put((x, mask), specs)), wanted)
