"""No wrong port passes for rounding, and no right one is blamed for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import normal
from tiers import quick_first

from jaxpool import compare_with_torch

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((8, 32))


@pytest.mark.parametrize(
    ("fill", "masked", "error"),
    [(-1e9, 1, 100), (-1e9, 31, 1e-3), (-1e4, 31, 1e-2), (np.finfo(np.float32).min, 16, 1e-3)],
)
def test_masked_logits_hide_no_error_beside_them(torch, fill, masked, error):
    def logits(x, mask):
        return 1.1 * x + (1 - mask) * float(fill)

    mask = np.float32(np.arange(32) >= masked)
    result = compare_with_torch(logits, lambda x, mask: logits(x, mask) + error * mask, X, mask)
    assert result.cause == "values"
    assert f"at {8 * (32 - masked)} of 256 elements" in result.message
    assert compare_with_torch(logits, logits, X, mask.astype(int))


def test_a_huge_gradient_hides_no_error_beside_it(torch):
    scale = np.float32([1e9] + [1] * 31)

    def port(x):
        return scale * x.at[:, 1].set(jax.lax.stop_gradient(x[:, 1]))

    assert compare_with_torch(lambda x: torch.tensor(scale) * x, port, X).cause == "gradients"


def test_what_is_left_of_large_terms_may_carry_their_rounding(torch):
    # Each row of `x` is at right angles to all but the first column of `w`.
    basis = np.linalg.qr(normal((32, 32)))[0]
    x, w = np.float32(1e4 * X[:, :1] * basis[:, 0]), np.float32(basis)

    def port(x):
        return x[:, ::-1] @ w[::-1]

    assert (
        np.abs(port(jnp.array(x)) - (torch.tensor(x) @ torch.tensor(w)).numpy())[:, 1:].max() > 1e-4
    )
    assert compare_with_torch(lambda x: x @ torch.tensor(w), port, x)


def test_the_tiny_gradients_of_a_saturated_tanh_may_carry_the_rounding_of_one(torch):
    assert compare_with_torch(torch.tanh, jnp.tanh, 10 * X)


def test_the_rounding_of_half_floats_is_not_taken_for_a_tie(torch):
    def port(x):
        # The same in exact arithmetic, but in bfloat16 the gradient 300 + 1 rounds to 300.
        y = x - jax.lax.stop_gradient(x)
        return jax.lax.stop_gradient(x) + y * 301 - y * 300

    result = compare_with_torch(torch.clone, port, jnp.asarray(X, jnp.bfloat16), rtol=1e-2)
    assert result.cause == "gradients" and "rounding of half floats" in result.message


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_outputs_with_no_finite_element_do_not_agree(torch, value):
    result = compare_with_torch(lambda x: (x, x.sin() + value), lambda x: (x, x + value), X)
    assert not result and result.cause == "not finite" and "output[1]" in result.message


def test_gradients_with_no_finite_element_do_not_agree(torch):
    result = compare_with_torch(lambda x: (0 * x).sqrt(), lambda x: jnp.sqrt(0 * x), X)
    assert result.cause == "not finite" and "gradient in x" in result.message


def test_an_agreement_says_what_is_nan_or_zero_on_both_sides(torch):
    result = compare_with_torch(torch.log, jnp.log, X)
    assert result and f"output is NaN at {(X < 0).sum()} of 256 elements" in result.message
    result = compare_with_torch(torch.relu, jax.nn.relu, -np.abs(X))
    assert result and "output is 0 everywhere" in result.message


def test_a_port_in_a_narrower_dtype_does_not_get_its_tolerance(torch):
    result = compare_with_torch(torch.sin, lambda x: jnp.sin(x).astype(jnp.bfloat16), X)
    assert result.cause == "rounding" and "bfloat16 in JAX, and float32 in torch" in result.message


def test_integers_must_be_equal_however_large(torch):
    with jax.enable_x64(True):
        result = compare_with_torch(torch.clone, lambda x: x + 1, np.array([2**60]), atol=5)
    assert result.cause == "values" and str(2**60 + 1) in result.message


@pytest.mark.parametrize("scale", quick_first([0.3, 0.03, 0.1, 0.2, 0.25, 0.35], 2))
def test_a_wrong_epsilon_is_named_also_where_only_the_gradients_show_it(torch, scale):
    def port(epsilon):
        layer = linen.LayerNorm(epsilon, use_bias=False, use_scale=False)
        return lambda x: layer.apply({}, x)

    theirs = torch.nn.Sequential(torch.nn.LayerNorm(32))
    result = compare_with_torch(theirs, port(1e-6), scale * X)
    assert not result and result.first_difference.layer == "0"
    assert "Check epsilon" in result.message and "stop_gradient" not in result.message
    assert compare_with_torch(theirs, port(1e-5), scale * X)


def test_a_slight_error_in_a_gradient_is_not_put_down_to_a_lost_one(torch):
    def port(x):
        return x + 3e-4 * (x - jax.lax.stop_gradient(x))

    result = compare_with_torch(torch.clone, port, X)
    assert result.cause == "gradients" and "slight" in result.message
