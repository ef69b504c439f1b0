"""The kinds of site that are no single call in a trace, in models whose sites can be counted."""

import collections
import functools
import linecache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, normal
from networks import Transformer
from tiers import quick_first, slow

from jaxpool import find_sites, gradient_report, rewrite_gradients

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((2, 5, 4))


def counts(fn, *args):
    return collections.Counter(site.kind for site in find_sites(fn, *args, kinds="all"))


def test_a_linen_transformer_and_its_loss():
    def loss(variables, x):
        logits = Transformer().apply(variables, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(2)).mean()

    variables = jax.eval_shape(Transformer().init, jax.random.key(0), X)
    sites = find_sites(loss, variables, X, kinds="all")
    assert [site.kind for site in sites] == ["gelu"] * 3 + ["mean", "tanh"]
    assert [site.input_shape for site in sites[2:]] == [(2, 5, 8), (2, 5, 4), (2, 3)]
    for site in sites:
        file, line = site.source.rsplit(":", 1)
        assert site.kind in linecache.getline(file, int(line)) and site.path == "Transformer"
    assert [site.kind for site in find_sites(loss, variables, X)] == ["gelu"] * 3 + ["tanh"]


def test_an_nnx_gru_with_normalisation():
    rngs = nnx.Rngs(0)
    gru = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))
    norms = nnx.BatchNorm(4, rngs=rngs), nnx.GroupNorm(4, 2, rngs=rngs)
    model = nnx.Sequential(gru, *norms, nnx.gelu, nnx.softmax, lambda x: x.max(1))
    assert counts(model, X) == {"sigmoid": 2, "tanh": 1, "gelu": 1, "max": 1}


def test_an_equinox_model():
    mlp = eqx.nn.MLP(2, 2, 4, 2, jax.nn.gelu, jax.nn.sigmoid, key=jax.random.key(0))
    parts = eqx.nn.LayerNorm((5, 4)), eqx.nn.AdaptiveAvgPool1d(2), eqx.nn.Lambda(jax.vmap(mlp))
    # Over even windows, Equinox takes a mean of means.
    assert counts(jax.vmap(eqx.nn.Sequential(parts)), X) == {"mean": 2, "gelu": 2, "sigmoid": 1}


@slow
def test_kerass_convnext(keras):
    model = keras.applications.ConvNeXtTiny(weights=None, input_shape=(32, 32, 3))
    assert counts(model, normal((1, 32, 32, 3))) == {"gelu": 3 + 3 + 9 + 3, "mean": 1}
    assert counts(lambda x: keras.ops.max(keras.layers.LayerNormalization()(x), 1), X) == {"max": 1}


def test_calls_in_a_row_are_each_a_site():
    def model(x):
        twice = [jax.nn.gelu(x, approximate) for approximate in (True, True, False, False)]
        for _ in range(2):
            x = jax.nn.gelu(x)
        for _ in range(2):
            x = x.mean(-1, keepdims=True)
        return twice, jnp.amax(jnp.max(x, 0), 0), x.var(0), jax.nn.mish(jax.nn.silu(x))

    for fn in (
        model,
        jax.jit(model),
        lambda x: model(x.astype("bfloat16")),
        lambda x: jax.vmap(model)(x[None]),
    ):
        assert counts(fn, X) == {"gelu": 6, "mean": 2, "max": 2, "silu": 1, "mish": 1}
    sites = find_sites(model, X, kinds=["tanh", "sigmoid", "max"])
    assert [(site.index, site.kind) for site in sites] == [(0, "max"), (1, "max")]
    assert not counts(jnp.max, X)
    hooked = rewrite_gradients(model, lambda site: print, kinds="all")
    assert find_sites(hooked, X, kinds="all") == find_sites(model, X, kinds="all")


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    quick_first(
        [
            ("gelu", jax.nn.gelu, lambda nn: nn.GELU("tanh")),
            ("mean", lambda x: x.mean(-1, keepdims=True), lambda nn: nn.AdaptiveAvgPool1d(1)),
            ("gelu", functools.partial(jax.nn.gelu, approximate=False), lambda nn: nn.GELU()),
            ("sigmoid", jax.nn.sigmoid, lambda nn: nn.Sigmoid()),
            ("tanh", jnp.tanh, lambda nn: nn.Tanh()),
            ("max", lambda x: x.max(-1, keepdims=True), lambda nn: nn.AdaptiveMaxPool1d(1)),
        ],
        2,
    ),
)
def test_a_hook_and_a_report_match_torchs_hook(torch, kind, ours, theirs):
    weight, seen = normal((4, 4), 1), []

    def hook(grad_input, grad_output):
        return grad_input.clip(min=0) + 0.1 * grad_output

    layer = theirs(torch.nn)
    layer.register_full_backward_hook(lambda _, a, b: seen.extend(a + b) or (hook(*a, *b),))
    leaf = torch.tensor(X, requires_grad=True)
    hidden = leaf @ torch.tensor(weight)
    (layer(hidden) + hidden).sin().sum().backward()

    def loss(x):
        hidden = x @ weight
        return jnp.sin(ours(hidden) + hidden).sum()

    hooked = rewrite_gradients(loss, lambda site: lambda a, b, x: hook(a, b), kinds=[kind])
    assert_close(jax.jit(jax.grad(hooked))(X), leaf.grad, atol=2e-5)
    (row,) = gradient_report(loss, X, kinds="all").rows
    assert row.site.kind == kind
    assert_close(row.grad_input, seen[0], atol=2e-5)
    assert_close(row.grad_output, seen[1], atol=2e-5)


def test_a_masked_mean_takes_its_input_and_not_its_mask():
    report = gradient_report(lambda x: x.mean(0, where=X > -9).sum(), jnp.asarray(X), kinds="all")
    assert_close(report.rows[0].grad_input, np.full(X.shape, 0.5))


def test_an_error_says_when_more_kinds_would_help():
    report = functools.partial(gradient_report, select=print)
    for call in (report, lambda fn, x: rewrite_gradients(fn, print)(x)):
        with pytest.raises(ValueError, match=r'For more kinds, pass kinds="all"'):
            call(lambda x: jnp.mean(x, 0).sum(), X)


@pytest.mark.parametrize("kinds", ["relu", ["rleu"], [], 3, [["relu"]]])
def test_bad_kinds_are_answered_with_the_valid_ones(kinds):
    with pytest.raises((TypeError, ValueError), match=r"^kinds must.*gelu.*max_pool.*tanh"):
        find_sites(jnp.tanh, X, kinds=kinds)
