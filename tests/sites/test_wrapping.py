"""What a wrapper returns for a function, and for a pytree of no known library."""

import copy
import inspect
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import struct
from harmless import X, assert_harmless, both, is_swapped, keep, pool
from helpers import assert_equal
from tiers import slow

from jaxpool import rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")


def scaled(x, scale=2.0):
    """Its docstring."""
    return pool(x * scale)


@struct.dataclass
class Scaled:
    scale: float

    def __call__(self, x):
        return scaled(x, self.scale)


@pytest.mark.parametrize("fn", [scaled, Scaled(2.0), jax.tree_util.Partial(scaled, scale=2.0)])
@pytest.mark.parametrize("how", [copy.deepcopy, lambda fn: pickle.loads(pickle.dumps(fn))])
def test_a_copy_stays_wrapped(fn, how):
    copied = how(both(fn))
    assert is_swapped(copied, X)
    assert_equal(copied(X), fn(X))


def test_a_function_keeps_its_name_signature_and_docstring():
    wrapped = both(scaled)
    assert (wrapped.__name__, wrapped.__doc__) == ("scaled", "Its docstring.")
    assert inspect.signature(wrapped) == inspect.signature(scaled)


def test_a_wrapped_function_in_a_class_is_a_method():
    def scenario(wrap):
        class Model(Scaled):
            __call__ = wrap(Scaled.__call__)

        yield Model(3.0)(X), Model.__call__(Model(2.0), X)

    assert_harmless(scenario)


def test_a_pytree_keeps_its_leaves_and_attributes():
    def scenario(wrap):
        model = wrap(Scaled(2.0))
        yield jax.jit(jax.grad(lambda model: model(X).sum()))(model), model.scale

    assert_harmless(scenario)


def test_allow_empty_runs_a_call_without_a_pool():
    assert_equal(swap_pools(jax.nn.relu, allow_empty=True)(X), np.maximum(X, 0))
    assert_equal(rewrite_gradients(abs, keep, allow_empty=True)(X), np.abs(X))
    assert is_swapped(swap_pools(pool, allow_empty=True), X)
    with pytest.raises(ValueError, match="allow_empty=True"):
        swap_pools(jax.nn.relu)(X)


@slow
def test_a_library_that_the_call_does_not_use_cannot_break_it():
    script = """
import sys, types, jax, jaxpool
for name in "keras", "flax.nnx", "flax.linen", "equinox", "equinox.nn", "haiku._src.base":
    sys.modules[name] = types.ModuleType(name)
loss, x = lambda x: jax.nn.relu(x).sum(), jax.numpy.ones(1)
hooked = jaxpool.rewrite_gradients(loss, lambda site: lambda grad, *_: 2 * grad)
print(jax.grad(hooked)(x), jaxpool.gradient_report(hooked, x).loss)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2.] 1.0\n"
