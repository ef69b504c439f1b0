"""Networks that are broken in each way, and healthy ones."""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, f32, normal
from jax import lax
from networks import ResNet, Transformer
from tiers import quick_first, slow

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


def found_by_a_summary(loss, *args):
    return found(jax.jit(lambda *args: gradient_report(loss, *args).summary())(*args))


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
    assert {value.shape for value in logged.values()} == {()} and len(logged) == 3 * 7
    assert logged["1_relu/dead_share"] == 0.5
    assert_close(logged["0_relu/largest"], np.abs(X @ WEIGHTS[0]).max())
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


@pytest.mark.parametrize(
    ("head", "off"),
    [
        (lambda y: jaxpool.global_gem_pool(y, 1), 16),
        (lambda y: jaxpool.global_gem_pool(y, 1), 12),
        (jnp.square, 12),
        (jnp.square, 16),
    ],
)
def test_a_unit_is_dead_even_if_that_keeps_every_gradient_from_it(head, off):
    def loss(w, x):
        return head(jax.nn.relu(x @ w - 100 * (np.arange(16) < off))).sum()

    broken = report(loss, WEIGHTS[0, :, :16], X.reshape(16, 4, 32))
    assert not broken.rows[0].grad_output[..., :off].any()
    assert found(broken) == [("dead", 0)] and broken.summary().rows[0].dead_share == off / 16


@pytest.mark.parametrize("tokens", [0 * X, X], ids=["no tokens", "no weight"])
def test_an_expert_that_gets_no_gradient_is_not_dead(tokens):
    def loss(w, x):
        return (0 * jax.nn.relu(x @ w - 1)).sum()

    healthy = report(loss, WEIGHTS[0], tokens)
    assert found(healthy) == [] and healthy.summary().rows[0].dead_share == 0


def test_a_slope_in_the_padding_keeps_no_unit_alive():
    is_real = np.arange(64)[:, None] < 32

    def loss(x):
        return (jax.nn.relu(x + HALF_DEAD * is_real) * is_real).sum()

    assert found(report(loss, X)) == [("dead", 0)]


def _with_14_dead(layer):
    bias = np.float32(-100 * (np.arange(16) < 14)).reshape(layer.bias.shape)
    return eqx.tree_at(lambda layer: layer.bias, layer, bias)


@pytest.mark.parametrize("argnums", quick_first([0, 1]))
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    quick_first(
        [("conv", (16, 3, 5, 5), 1), ("linear", (32, 3), None), ("grouped", (16, 3, 5, 5), 1)], 2
    ),
)
def test_features_are_found_where_equinox_puts_them(name, shape, axis, argnums):
    options = {"key": jax.random.key(0)}
    layer = (
        eqx.nn.Linear(3, 16, **options) if name == "linear" else eqx.nn.Conv2d(3, 16, 2, **options)
    )
    between = eqx.nn.GroupNorm(2, 16) if name == "grouped" else eqx.nn.Identity()

    def loss(layer, x):
        y = jax.vmap(lambda x: jax.nn.relu(between(layer(x)) - offset))(x)
        return y.sum()

    offset = np.float32(9 * (np.arange(16) < 14))[:, None, None] if name == "grouped" else 0
    layer = layer if name == "grouped" else _with_14_dead(layer)
    broken = jax.jit(functools.partial(gradient_report, loss, argnums=argnums))(
        layer, normal(shape)
    )
    (row,), (finding,) = broken.summary().rows, broken.findings()
    assert row.dead_share == 14 / 16 and row.site.input_shape[row.feature_axis] == 16
    note = f" (axis {axis})" if axis else ""
    assert f"88%{note} " in str(broken) and f"14 of 16 features{note} pass" in finding.text


def test_one_image_has_its_channels_first_too():
    conv = _with_14_dead(eqx.nn.Conv2d(3, 16, 2, key=jax.random.key(0)))
    broken = report(lambda conv, x: jax.nn.relu(conv(x)).sum(), conv, normal((3, 9, 9)))
    assert broken.summary().rows[0].dead_share == 14 / 16 and found(broken) == []


def test_without_a_bias_the_weights_tell_the_features():
    w, x = np.abs(WEIGHTS[0]) * np.where(HALF_DEAD, -1, 1)[:, None].astype("f"), np.abs(X)
    for loss, axis in [
        (lambda w, x: jax.nn.relu(w @ x.T).sum(), -2),
        (lambda w, x: jax.nn.relu((x @ w.T).T).sum(), -2),
        (lambda w, x: jax.nn.relu(x @ w.T).sum(), -1),
    ]:
        broken = report(loss, w, x)
        assert (broken.rows[0].feature_axis, found(broken)) == (axis, [("dead", 0)])
    assert found(report(lambda x: jax.nn.relu(x @ w.T).sum(), x)) == [("dead", 0)]


def test_a_bias_tells_the_features_where_argnums_holds_the_data():
    broken = report(lambda x: jax.nn.relu(WEIGHTS[0] @ x.T + HALF_DEAD[:, None]).sum(), X)
    assert (broken.rows[0].feature_axis, found(broken)) == (-2, [("dead", 0)])


def _hidden(x):
    return jax.nn.relu(jax.nn.relu(x @ WEIGHTS[0]) @ WEIGHTS[1])


SMALL_BRANCHES = {
    "after": lambda x: (h := _hidden(x)).var() + 1e-6 * jnp.tanh(h).mean(),
    "beside": lambda x: mlp(x) + 1e-6 * jnp.tanh(x).mean(),
    "before": lambda x: 1e-9 * jnp.tanh(jax.nn.relu(x)).sum() + mlp(x),
    "residual": lambda x: ((h := _hidden(x)) + 1e-7 * jnp.tanh(jnp.tanh(h))).sum(),
}


@pytest.mark.parametrize("where", quick_first(list(SMALL_BRANCHES), 2))
def test_a_branch_with_a_small_weight_is_no_measure_for_the_others(where):
    healthy = report(SMALL_BRANCHES[where], X)
    norms = [np.linalg.norm(row.grad_output) for row in healthy.rows]
    assert max(norms) > 1e5 * min(norms) and found(healthy) == []


def _residual(x, gains):
    for gain, weight in zip(gains, WEIGHTS, strict=False):
        x = x + gain * jax.nn.relu(x) @ weight
    return jnp.mean(x * X) / np.prod(np.float32(gains)[-1:])


@pytest.mark.parametrize(
    "loss",
    quick_first(
        [
            lambda x: deep(x, gain=11) + 1e-6 * jnp.tanh(x).sum(),
            lambda x: _hidden(1e6 * jax.nn.relu(x)).mean(),
            lambda x: _residual(x, [20] * 7),
            lambda x: _residual(x, [1, 1e8, 1]),
        ],
        2,
    ),
)
def test_a_gradient_that_does_explode_is_still_found(loss):
    assert "exploding" in [finding.kind for finding in report(loss, X).findings()]


@pytest.mark.parametrize(
    ("loss", "wanted"),
    quick_first(
        [
            (mlp, []),
            (lambda x: mlp(x, HALF_DEAD), [("dead", 1)]),
            (lambda x: deep(x, 0.09, jnp.tanh), [("vanishing", 0)]),
            (lambda x: deep(x, 30, jax.nn.leaky_relu, reverse=True), [("exploding", 0)]),
            (lambda x: mlp(x, between=lambda x: jnp.log(x - 9)), [("non_finite_value", 2)]),
            (lambda x: mlp(x, between=lambda x: x + jnp.sqrt(x - x)), [("non_finite_gradient", 1)]),
        ],
        3,
    ),
)
def test_a_summary_has_the_findings_too(loss, wanted):
    assert found_by_a_summary(loss, X) == wanted


def test_a_summary_keeps_the_step_of_a_scan_at_which_units_die():
    def loss(x):
        return lax.map(
            lambda bias: jax.nn.relu(x + bias), np.outer(np.float32([0, 1, 0]), HALF_DEAD)
        ).sum()

    (finding,) = jax.jit(lambda x: gradient_report(loss, x).summary())(X).findings()
    assert "(step 1 of its scan), 16 of 32" in finding.text
    stack = jax.jit(jax.vmap(lambda x: gradient_report(loss, x).summary()))(X[None])
    with pytest.raises(ValueError, match=r"stack of shape \(1,\)"):
        stack.findings()
    assert jax.tree.map(lambda a: a[0], stack).findings() == [finding]
    with pytest.raises(TypeError, match="summary is traced"):
        jax.eval_shape(lambda x: gradient_report(loss, x).summary().findings(), X)


def test_the_largest_magnitude_is_a_finite_one():
    summary = gradient_report(lambda x: jnp.tanh(x).sum(), f32([-np.inf, -7, 3])).summary()
    assert summary.rows[0].largest == 7 and str(summary).splitlines()[1].split()[3] == "7"
