"""A small difference that goes away in float64 is rounding, and no other is."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from table import EVERY
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool import compare_with_torch
from jaxpool._tools.float64 import Widening

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((8, 32))


def deep_model(torch, seed, epsilon=1e-5, approximate=False):
    """As in a real encoder, each layer magnifies the rounding of those before it."""
    weights, functional = normal((6, 32, 32), seed) / 4, torch.nn.functional

    def theirs(x):
        for weight in weights:
            x = functional.gelu(4 * functional.layer_norm(x, [32]) @ torch.tensor(weight)).sin()
        return x

    def layer(x, weight):
        x = jax.nn.standardize(x, epsilon=epsilon, algorithm="stable")
        return jnp.sin(jax.nn.gelu(4 * x @ weight, approximate)), None

    return theirs, lambda x: jax.lax.scan(layer, x, weights)[0], normal(X.shape, seed)


@pytest.mark.parametrize("seed", quick_first(range(3)))
def test_a_deep_model_that_rounds_a_lot_agrees_and_its_mistakes_are_named(torch, seed):
    right = compare_with_torch(*deep_model(torch, seed))
    assert right and "That is rounding" in right.message
    assert not compare_with_torch(*deep_model(torch, seed), rtol=1e-4, atol=1e-5)
    for mistake, operation in [({"epsilon": 1e-6}, "layer_norm"), ({"approximate": True}, "gelu")]:
        wrong = compare_with_torch(*deep_model(torch, seed, **mistake))
        assert (wrong.cause, wrong.first_difference.operation) == ("values", operation)


@pytest.mark.parametrize("seed", quick_first(range(3)))
def test_a_cross_entropy_of_confident_logits_agrees(torch, seed):
    labels = np.arange(8)
    logits = normal(X.shape, seed) + 12 * np.eye(8, 32, dtype=np.float32)

    def port(logits, labels):
        return (jax.nn.logsumexp(logits, 1) - logits[jnp.arange(8), labels]).mean()

    assert compare_with_torch(torch.nn.functional.cross_entropy, port, logits, labels)


def test_logits_too_confident_for_float32_are_rounding_and_no_tie(torch):
    def port(logits):
        return -jnp.diagonal(jax.nn.log_softmax(logits)).mean()

    def theirs(logits):
        return torch.nn.functional.cross_entropy(logits, torch.arange(8))

    batches = (normal((8, 10), seed) + 20 * np.eye(8, 10, dtype=np.float32) for seed in range(8))
    assert {compare_with_torch(theirs, port, x).cause for x in batches} <= {None, "rounding"}


def test_a_tie_that_rounding_makes_is_still_a_tie(torch):
    x = np.float32([[1, 1 + 2e-7, 2, 3]])
    result = compare_with_torch(
        lambda x: torch.max_pool1d(x + 10, 2), lambda x: jaxpool.max_pool(x + 10, 2, axes=1), x
    )
    assert result.cause == "ties"


def test_tanh_near_six_agrees(torch):
    assert compare_with_torch(torch.tanh, jnp.tanh, 6 + 0.1 * X)


def test_a_model_of_ids_is_widened_too(torch):
    table, ids = normal((10, 32)), np.arange(10)
    result = compare_with_torch(
        lambda ids: torch.tensor(table)[ids] + 1e4 - 1e4, lambda ids: jnp.array(table)[ids], ids
    )
    assert result and "That is rounding" in result.message


def _offset(size):
    return lambda x: x + size - size


def test_more_than_a_hundredth_is_no_agreement(torch):
    def port(x):
        y = jnp.sin(x) + 1e6
        return jnp.cos(y - 1e6)

    result = compare_with_torch(lambda x: x.sin().cos(), port, X)
    assert result.cause == "rounding" and "Check" not in result.message
    assert result.first_difference.operation == "cos"


def test_an_epsilon_that_follows_the_dtype_is_not_excused(torch):
    def port(x):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True))

    result = compare_with_torch(lambda x: torch.rms_norm(x, [32]), port, 1e-3 * X)
    assert result.cause == "rounding" and result.first_difference.operation == "rms_norm"


def test_a_narrower_dtype_is_named_where_it_starts(torch):
    def port(x):
        y = jnp.cos(jnp.sin(x).astype(np.float16))
        return jnp.exp(y.astype(np.float32))

    result = compare_with_torch(lambda x: x.sin().cos().exp(), port, X)
    assert result.cause == "rounding" and "narrower" in result.message
    file, number = result.first_difference.source.rsplit(":", 1)
    assert result.first_difference.operation == "cos" and "cos" in linecache.getline(
        file, int(number)
    )
    assert compare_with_torch(lambda x: x.sin().half().cos().float().exp(), port, X, rtol=2e-3)


def test_a_users_tolerance_is_final(torch):
    assert compare_with_torch(_offset(1e4), lambda x: x + 0, X)
    result = compare_with_torch(_offset(1e4), lambda x: x + 0, X, atol=1e-6)
    assert result.cause == "values" and "goes away in float64" in result.message


def test_a_side_that_cannot_be_widened_is_not_excused(torch):
    result = compare_with_torch(_offset(1e4), lambda x: x + 0 if x.sum() else x, X)
    assert result.cause == "values" and "jax_fn cannot be run in float64" in result.message


def test_large_values_need_no_float64_in_jax(torch):
    x, w = 1e4 * normal((64, 256)), normal((256, 256)) / 16

    def port(x):
        return x[:, ::-1] @ w[::-1] if x.any() else x

    assert compare_with_torch(lambda x: x @ torch.tensor(w), port, x, rtol=1e-4)


def test_a_large_output_hides_no_small_ones_gradient(torch):
    def both(x):
        return 2 * x, (x**2).mean()

    x = normal((32, 3, 64, 64))
    result = compare_with_torch(both, lambda x: (2 * x, jax.lax.stop_gradient(both(x)[1])), x)
    assert result.cause == "gradients" and "gradient in x of output[1]" in result.message
    assert compare_with_torch(both, both, x)


def test_one_outputs_infinite_slope_is_not_put_on_another(torch):
    assert compare_with_torch(
        lambda x: (x, x.sqrt()), lambda x: (x, jnp.sqrt(x)), np.float32([0, 1])
    )


def test_a_gradient_that_is_zero_but_for_rounding_agrees(torch):
    def both(y):
        return y, y.sum(-1)

    assert compare_with_torch(lambda x: both(x.softmax(-1)), lambda x: both(jax.nn.softmax(x)), X)


@slow
def test_a_script_is_widened_as_a_copy(torch):
    layer = torch.nn.Linear(32, 32)
    torch.nn.init.eye_(layer.weight), torch.nn.init.constant_(layer.bias, 1000)
    theirs = torch.jit.script(torch.nn.Sequential(layer, torch.nn.LayerNorm(32)))
    assert compare_with_torch(theirs, lambda x: jax.nn.standardize(x, epsilon=1e-5), X)
    assert layer.weight.dtype == torch.float32 == torch.get_default_dtype()


@pytest.mark.parametrize("name", quick_only(EVERY, ["lp"]))
def test_the_gradient_of_every_pool_can_be_widened(name):
    def gradient(x):
        return jax.grad(lambda x: sum((y**2).sum() for y in jax.tree.leaves(EVERY[name](x))))(x)

    x = normal((2, 8, 8, 1))
    program = jax.make_jaxpr(gradient)(x)
    with jax.enable_x64(True):
        (got,) = jax.jit(lambda x: Widening(with_constants=True).run(program, [x]))(x)
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, jax.jit(gradient)(x), atol=1e-5 * np.abs(got).max())
