"""The tools on unedited models from Linen, NNX, Equinox and Keras."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, assert_pairs_close, normal, tied
from tiers import quick_first, slow

from jaxpool import find_sites, gradient_report, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = tied((2, 8, 8, 3))


def check_every_tool(loss, params, x, kinds):
    """`loss(params, x)` runs straight through its sites, of which the last is a pool."""
    sites = find_sites(loss, params, x)
    assert [site.kind for site in sites] == kinds
    assert all(site.source.startswith(__file__) for site in sites)

    def both(fn):
        return eqx.filter_value_and_grad(lambda pair: fn(*pair))

    def doubling_the_last(site):
        return (lambda grad, *_: 2 * grad) if site == sites[-1] else None

    @eqx.filter_jit
    def results(params, x):
        swapped = swap_pools(loss)
        hooked = rewrite_gradients(swapped, lambda s: doubling_the_last(sites[s.index]))
        report = gradient_report(hooked, params, x, select=lambda site: site.index == 0)
        return both(swapped)((params, x)), report

    assert "select_and_scatter" not in results.lower(params, x).as_text()
    got, report = results(params, x)
    wanted = eqx.filter_jit(both(loss))((params, x))
    for a, b in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        assert_close(a, b, atol=2e-5 * jnp.abs(b).max())
    return report.rows[0], wanted[1][1]


def check_a_model_that_starts_with_a_site(*args):
    row, grad_x = check_every_tool(*args)
    assert jnp.any(grad_x)
    assert_close(row.grad_input, 2 * grad_x)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return linen.max_pool(linen.relu(linen.Dense(3)(x)), (3, 3), padding="SAME"), None


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        per_layer = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = linen.scan(linen.remat(LinenBlock), **per_layer)()(linen.relu(x), None)
        return linen.avg_pool(x, (2, 2), (2, 2))


def test_linen():
    def loss(variables, x):
        return (LinenNet().apply(variables, x) ** 2).sum()

    variables = jax.jit(LinenNet().init)(jax.random.key(0), X)
    kinds = ["relu", "relu", "max_pool", "sum_pool"]
    check_a_model_that_starts_with_a_site(loss, variables, X, kinds)


def test_equinox():
    conv = eqx.nn.Conv2d(2, 3, 1, key=jax.random.key(0))
    activation = eqx.nn.Lambda(jax.nn.relu)
    model = eqx.nn.Sequential([activation, conv, eqx.nn.MaxPool2d(3, 2, 1), eqx.nn.AvgPool2d(2)])

    def loss(model, x):
        return (jax.vmap(model)(x) ** 2).sum()

    x, kinds = jnp.asarray(tied((2, 2, 8, 8))), ["relu", "max_pool", "sum_pool"]
    check_a_model_that_starts_with_a_site(loss, model, x, kinds)


def keras_loss(model):
    def loss(variables, x):
        return (model.stateless_call(*variables, x)[0] ** 2).sum()

    groups = model.trainable_variables, model.non_trainable_variables
    return loss, [[variable.value for variable in group] for group in groups]


@slow
def test_keras(keras):
    layers = keras.layers
    pools = layers.MaxPooling2D(3, 2, "same"), layers.AveragePooling2D(3, 1, "same")
    model = keras.Sequential([keras.Input(X.shape[1:]), layers.ReLU(), layers.Dense(2), *pools])
    check_a_model_that_starts_with_a_site(*keras_loss(model), X, ["relu", "max_pool", "sum_pool"])


@slow
def test_a_keras_application(keras):
    keras.utils.set_random_seed(0)
    model = keras.applications.VGG16(include_top=False, weights=None, input_shape=(32, 32, 3))
    kinds = [kind for depth in (2, 2, 3, 3, 3) for kind in ["relu"] * depth + ["max_pool"]]
    row, _ = check_every_tool(*keras_loss(model), normal((1, 32, 32, 3)), kinds)
    assert_equal(row.grad_input, row.grad_output * (row.input > 0))
    assert jnp.any(row.grad_input)


class NNXNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, *, power=2):
        x = nnx.max_pool(nnx.relu(self.dropout(self.norm(x))), (2, 2))
        return (x**power).sum()


def apply(model, x):
    return model(x)


def state_of(model):
    return model.norm.mean[...], model.norm.var[...], model.dropout.rngs.count[...]


def keep(site):
    return lambda *_: None


@pytest.mark.parametrize(
    "call",
    quick_first(
        [
            lambda model, x: swap_pools(model)(x, power=2),
            lambda model, x: swap_pools(model.__call__)(x),
            lambda model, x: rewrite_gradients(swap_pools(apply), keep)(x=x, model=model),
            lambda model, x: rewrite_gradients(swap_pools(model), keep)(x),
            lambda model, x: swap_pools(nnx.jit(apply))(model, x),
            nnx.jit(swap_pools(nnx.remat(apply))),
        ],
        2,
    ),
    ids=["module", "method", "argument", "composed", "nnx.jit inside", "nnx.jit outside"],
)
def test_nnx_state_advances_once(call):
    plain, model = NNXNet(), NNXNet()
    assert [site.kind for site in find_sites(swap_pools(model), X)] == ["relu", "max_pool"]
    for _ in range(2):
        assert_close(call(model, X), plain(X))
        assert_pairs_close(state_of(model), state_of(plain))


def test_an_nnx_training_step_has_the_same_gradients():
    results = []
    for loss in (apply, swap_pools(apply)):
        model = NNXNet()
        grads = nnx.jit(nnx.grad(loss))(model, X)
        results.append([*jax.tree.leaves(grads), *state_of(model)])
    assert_pairs_close(*results)


def test_an_nnx_model_whose_state_stands_still_may_be_closed_over():
    model = NNXNet()
    model.eval()
    assert_close(
        *(jax.jit(jax.grad(fn))(X) for fn in (swap_pools(model), functools.partial(apply, model)))
    )


def test_what_an_nnx_model_sows_arrives():
    def sowing(model, x):
        model.sow(nnx.Intermediate, "pooled", nnx.max_pool(x, (8, 8)))

    _, sown = nnx.capture(swap_pools(sowing), nnx.Intermediate)(NNXNet(), X)
    assert_equal(sown["pooled"].get_value()[0], X.max((1, 2), keepdims=True))
