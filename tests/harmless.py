"""One property: with hooks that change nothing, a wrapped model cannot be told from the bare one.

A *scenario* takes a function that wraps a model, uses the model as its library's documentation
says, and returns all that can be seen. The bare model gives the expected values.
"""

import itertools
import os

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal
from tiers import pairwise, slow

import jaxpool

X = normal((2, 4, 3))
# The kinds of site that the hooks were asked about.
asked = []


def unchanged(grad_input, grad_output, x):
    return grad_input


def keep(site):
    asked.append(site.kind)
    return unchanged


def bare(model):
    return model


def both(model):
    return jaxpool.rewrite_gradients(jaxpool.swap_pools(model), keep)


def pool(x):
    """A ReLU and a pool that keep the shape, in no library's terms."""
    window = (1,) * (x.ndim - 2) + (3, 1)
    return jax.lax.reduce_window(
        jax.nn.relu(x), -np.inf, jax.lax.max, window, (1,) * x.ndim, "SAME"
    )


def is_swapped(fn, *args):
    pools = [site for site in jaxpool.find_sites(fn, *args) if "pool" in site.kind]
    return bool(pools) and all(site.is_jaxpool for site in pools)


def snapshot(tree):
    """Each leaf by its path, with its type, and as a NumPy value that later calls cannot change."""

    def described(leaf):
        if isinstance(leaf, jax.Ref):
            return "ref", *described(leaf[...])
        if not isinstance(leaf, jax.Array):
            return type(leaf).__name__, np.array(leaf)
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return (
            jax.typeof(leaf),
            leaf.sharding,
            np.array(jax.random.key_data(leaf) if is_key else leaf),
        )

    pairs = jax.tree.leaves_with_path(tree)
    return _Snapshot({jax.tree_util.keystr(path): described(leaf) for path, leaf in pairs})


class _Snapshot:
    def __init__(self, by_path):
        self.by_path = by_path


def assert_same(got, wanted):
    got, wanted = (
        each if isinstance(each, _Snapshot) else snapshot(each) for each in (got, wanted)
    )
    assert list(got.by_path) == list(wanted.by_path)
    for path, (*its_type, value) in got.by_path.items():
        *wanted_type, wanted_value = wanted.by_path[path]
        assert its_type == wanted_type, path
        compare = assert_close if value.dtype.kind == "f" else assert_equal
        compare(value, wanted_value, err_msg=path)


def assert_harmless(scenario):
    """`scenario(wrap)` yields what it sees, as it goes."""
    wanted = [snapshot(seen) for seen in scenario(bare)]
    asked.clear()
    got = [snapshot(seen) for seen in scenario(both)]
    assert "max_pool" in asked and any(each.by_path for each in wanted)
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


def crossed(quick, **choices):
    """Parametrize so that every two values meet; or, under `JAXPOOL_EVERY_CASE=1`, all of them.

    The cases in `quick` are in the quick tier.
    """
    every = list(itertools.product(*choices.values()))
    assert set(quick) <= set(every)
    pairs = {tuple(case.values) for case in pairwise(**choices).args[1]}
    cases = [c for c in every if c in pairs or c in quick or os.environ.get("JAXPOOL_EVERY_CASE")]
    marked = [pytest.param(*case, marks=() if case in quick else slow) for case in cases]
    return pytest.mark.parametrize(list(choices), marked)


PLACES = ["whole", "part"]
MODES = ["eager", "jit", "grad"]

LOOKS = {
    "find_sites": jaxpool.find_sites,
    "gradient_report": jaxpool.gradient_report,
    "saved_for_backward": jaxpool.saved_for_backward,
}
