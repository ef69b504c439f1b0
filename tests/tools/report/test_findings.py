"""Networks that are broken in each way, and healthy ones."""

import functools
import sys

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, f32, normal
from jax import lax
from networks import ResNet, Transformer
from tiers import slow

import jaxpool
from jaxpool import gradient_report

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((64, 32))
WEIGHTS = normal((12, 32, 32), 1) / 4
HALF_DEAD = np.where(np.arange(32) % 2, -100, 0).astype(np.float32)


def report(loss, *args):
    return jax.jit(functools.partial(gradient_report, loss, kinds="all"))(*args)


def found(report, **options):
    return [(finding.kind, finding.site.index) for finding in report.findings(**options)]


def mlp(x, bias=0.0, between=lambda x: x):
    x = jax.nn.relu(x @ WEIGHTS[0])
    x = between(jax.nn.relu(x @ WEIGHTS[1] + bias))
    return (jax.nn.relu(x @ WEIGHTS[2]) @ WEIGHTS[3]).var()


def deep(x, gain=1.0, activation=jax.nn.relu, reverse=False):
    def layer(x, weight):
        return activation(x @ (gain * weight)), None

    return (lax.scan(layer, x, WEIGHTS, reverse=reverse)[0] * X).sum()


@pytest.mark.parametrize("loss", [mlp, deep, functools.partial(deep, activation=jnp.tanh)])
def test_healthy_networks_have_no_findings(loss):
    healthy = report(loss, X)
    assert healthy.findings() == [] and str(healthy) == str(healthy.summary())


@slow
@pytest.mark.parametrize(
    ("model", "shape"), [(ResNet(), (4, 16, 16, 3)), (Transformer(), (4, 8, 4))]
)
def test_healthy_models_have_no_findings(model, shape):
    variables = jax.jit(model.init)(jax.random.key(0), normal(shape))

    def loss(x):
        return -jax.nn.log_softmax(model.apply(variables, x, mutable=True)[0])[:, 0].mean()

    assert report(loss, normal(shape)).findings() == []


def test_half_of_a_layers_units_are_dead():
    broken = report(mlp, X, HALF_DEAD)
    assert found(broken) == [("dead", 1)]
    assert_close([row.dead_share for row in broken.summary().rows[:2]], [0, 0.5])
    assert str(broken).splitlines()[-1].startswith("dead: ") and "16 of 32" in str(broken)


@pytest.mark.parametrize(
    ("off", "on", "is_dead"), [(10, 0, False), (11, 0, True), (13, 9, False), (16, 16, True)]
)
def test_how_many_dead_units_of_32_are_a_finding(off, on, is_dead):
    bias = np.repeat(np.float32([-100, 100, 0]), [off, on, 32 - off - on])
    assert found(gradient_report(lambda: jax.nn.relu(X + bias).sum())) == [("dead", 0)] * is_dead


def test_too_few_examples_are_no_finding():
    assert found(report(mlp, X[:2])) == found(report(mlp, X[:2], HALF_DEAD)) == []


def test_what_follows_a_wholly_dead_layer_is_a_consequence():
    def loss(x):
        return mlp(x, -100.0, lambda x: x + 1)

    assert found(report(loss, X)) == [("dead", 1)]


def test_features_may_lie_along_another_axis():
    def loss(x):
        return jax.nn.relu(x + HALF_DEAD[:, None]).sum()

    broken = report(loss, normal((8, 32, 5)))
    assert (found(broken), found(broken, feature_axis=1)) == ([], [("dead", 0)])
    assert broken.summary(feature_axis=1).rows[0].dead_share == 0.5
    for call in (broken.summary, broken.findings):
        for axis in (3, "channels"):
            with pytest.raises(
                (TypeError, ValueError), match=r"^feature_axis.*-3, -2, -1, 0, 1, 2"
            ):
                call(feature_axis=axis)


def test_a_nan_in_the_input_is_blamed_on_what_came_before_the_first_site():
    broken = report(mlp, f32(X).at[0, 0].set(np.nan))
    assert found(broken) == [("non_finite_value", 0)] and "before it" in broken.findings()[0].text
    assert broken.summary().rows[0].non_finite_values == 2 * 32


def test_an_overflow_in_a_site_arose_there():
    broken = report(lambda x: jaxpool.lp_pool(x, 2, p=1, axes=0).sum(), f32([3e38, 3e38]))
    assert found(broken) == [("non_finite_value", 0)] and "arose" in broken.findings()[0].text


def test_padding_with_minus_infinity_is_healthy():
    def loss(x):
        return linen.max_pool(jnp.pad(x, [(1, 0), (0, 0)], constant_values=-np.inf), (2,)).sum()

    assert found(report(loss, X)) == []


def test_a_root_at_zero_lies_between_two_lines():
    broken = report(lambda x: mlp(x, between=lambda x: x + jnp.sqrt(x - x)), X)
    assert found(broken) == [("non_finite_gradient", 1)]
    assert all(row.site.source in broken.findings()[0].text for row in broken.rows[1:])
    assert "outside jit" in broken.findings()[0].text and broken.findings()[0].source is None


def test_an_infinite_gradient_that_a_relu_stops_is_no_finding():
    healthy = report(lambda x: mlp(x, between=jnp.sqrt), X)
    assert healthy.summary().rows[1].non_finite and healthy.findings() == []


def test_with_no_argument_the_first_site_stands_for_the_parameters():
    broken = gradient_report(lambda: jnp.sqrt(jnp.tanh(f32([0, 1]))).sum())
    assert found(broken) == [("non_finite_gradient", 0)]


def test_saturated_units_are_dead():
    broken = report(lambda x: jax.nn.sigmoid(x + 0.15 * HALF_DEAD).sum(), X)
    assert found(broken) == [("dead", 0)] and broken.summary().rows[0].dead_share == 0.5
    (finding,) = broken.findings()
    assert "16 of 32" in finding.text and "all 64 examples" in finding.text
    assert (finding.source, finding.operation) == (finding.site.source, "sigmoid")


@pytest.mark.parametrize(
    ("examples", "off", "is_dead"), [(3, 16, False), (3, 31, False), (3, 32, True), (16, 16, True)]
)
def test_the_positions_of_a_few_images_are_not_many_examples(examples, off, is_dead):
    x = normal((examples, 7, 7, 32)) - 100 * (np.arange(32, dtype=np.float32) < off)
    assert found(gradient_report(lambda x: jax.nn.relu(x).sum(), x)) == [("dead", 0)] * is_dead


def test_nan_padding_under_a_mask_is_no_finding_and_hides_none():
    mask = np.arange(4)[:, None] < 3
    x = np.where(mask, normal((32, 4, 32)), np.nan)

    def loss(bias, x):
        return jaxpool.global_avg_pool(jax.nn.relu(x + bias), 1, mask=mask[None]).sum()

    assert found(gradient_report(loss, 0 * HALF_DEAD, x)) == []
    assert found(gradient_report(loss, HALF_DEAD, x)) == [("dead", 0)]


@slow
@pytest.mark.parametrize("sign", [1, -1])
def test_kerass_prelu_is_alive_on_either_side(keras, sign):
    prelu = keras.layers.PReLU(keras.initializers.Constant(0.25))
    prelu.build(X.shape)
    healthy = gradient_report(lambda x: prelu(x + sign * HALF_DEAD).sum(), X)
    assert healthy.findings() == [] and not any(row.dead_share for row in healthy.summary().rows)


@pytest.mark.parametrize(
    ("scale", "is_lost"), [(1e-9, True), (1e-13, True), (0, False), (1, False)]
)
@pytest.mark.parametrize("activation", [jnp.tanh, jnp.sin], ids=["site", "no site"])
def test_a_float16_gradient_that_underflows(activation, scale, is_lost):
    def loss(x):
        return activation(x.astype(np.float16)).astype(np.float32).sum() * scale

    findings = report(loss, X).findings()
    assert [finding.kind for finding in findings] == ["vanishing"] * is_lost
    assert all("underflows" in finding.text for finding in findings)
    assert all((finding.site is None) == (activation is jnp.sin) for finding in findings)


def test_the_gradient_at_a_mean_is_no_measure_for_the_others():
    def loss(x):
        # The mean's gradient is 1, and the tanh's a millionth of that.
        return (jnp.tanh(x) * 1e-6).mean(0, keepdims=True).sum()

    healthy = report(loss, X[:1])
    assert [row.site.kind for row in healthy.rows] == ["tanh", "mean"] and found(healthy) == []


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("gain", "kind"), [(0.09, "vanishing"), (11, "exploding")])
def test_each_step_of_a_scan_counts(gain, kind, reverse):
    broken = report(functools.partial(deep, gain=gain, reverse=reverse), X)
    (finding,) = (finding for finding in broken.findings() if finding.kind != "dead")
    norms = np.linalg.norm(np.asarray(broken.rows[0].grad_output, float), axis=(1, 2))
    steps = np.arange(12) if reverse else np.arange(12)[::-1]
    first = steps[np.argmax(np.abs(np.log10(norms[steps] / norms[steps[0]])) > 5)]
    assert finding.kind == kind and f"(step {first} of its scan), and" in finding.text


def test_the_sites_of_one_scan_take_turns():
    def layer(x, offset):
        return jnp.tanh(jax.nn.relu(x) + offset), None

    broken = report(lambda x: lax.scan(layer, x, f32([0, np.nan, 0]))[0].sum(), X)
    assert found(broken) == [("non_finite_value", 1)] and "step 1" in broken.findings()[0].text


def test_a_summary_is_flat_scalars_for_a_logger_and_findings_need_values():
    logged = jax.jit(lambda x: gradient_report(mlp, x, HALF_DEAD).summary().as_dict())(X)
    assert {value.shape for value in logged.values()} == {()} and len(logged) == 3 * 6
    assert logged["1_relu/dead_share"] == 0.5
    with pytest.raises(TypeError, match="concrete"):
        jax.eval_shape(lambda x: gradient_report(mlp, x).findings(), X)
    assert "relu" in str(jax.vmap(lambda x: gradient_report(deep, x))(np.stack([X, X])))


def test_a_plot_has_each_step_and_marks_the_findings(monkeypatch):
    broken = report(functools.partial(deep, gain=0.09, activation=jnp.tanh), X)
    ax = matplotlib.figure.Figure().subplots()
    assert broken.plot(ax) is ax and ax.get_yscale() == "log"
    wanted = np.linalg.norm(np.asarray(broken.rows[0].grad_output, float), axis=(1, 2))
    assert_close(ax.lines[0].get_ydata(), wanted, atol=0)
    assert [text.get_text() for text in ax.get_legend().texts] == ["vanishing"]
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        broken.plot()
