"""A NaN or an infinity is blamed on the line that it was born in, if it reaches the result."""

import functools
import linecache
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from flax import linen, nnx
from helpers import f32, normal
from jax import lax
from jax.experimental import io_callback
from tiers import quick_first, slow

import jaxpool
from jaxpool import gradient_report

pytestmark = pytest.mark.usefixtures("quick_compiler")

W = f32([1, 2])
# Its second row is 0.
X = normal((3, 2)) * np.float32([[1], [0], [1]])


def only_finding(*args, **options):
    (finding,) = gradient_report(*args, **options).findings()
    file, number = finding.source.rsplit(":", 1)
    return finding, linecache.getline(file, int(number))


def unit(x):
    norm = jnp.linalg.norm(x, axis=-1, keepdims=True)
    return x / jnp.maximum(norm, 1e-6)


def with_its_own_rule(fn):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda x: (fn(x), x), lambda x, grad: jax.vjp(fn, x)[1](grad))
    return ruled


def mesh():
    return jax.make_mesh(
        (3,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3]
    )


INSIDE = {
    "plain": lambda fn: fn,
    "scan": lambda fn: lambda x: lax.map(fn, x),
    "jit": jax.jit,
    "cond": lambda fn: lambda x: lax.cond(x.sum() < 99, fn, jnp.sin, x),
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "custom rule": with_its_own_rule,
    "shard_map": lambda fn: jax.shard_map(
        fn, mesh=mesh(), in_specs=jax.P("d"), out_specs=jax.P("d")
    ),
    "pmap": lambda fn: jax.pmap(fn, devices=jax.devices("cpu")[:3]),
}


@pytest.mark.parametrize("inside", quick_first(list(INSIDE), 2))
def test_a_norm_at_zero_is_named_though_no_site_shows_it(inside):
    finding, line = only_finding(lambda w, x: jax.nn.relu(INSIDE[inside](unit)(x * w)).sum(), W, X)
    assert (finding.kind, finding.site, finding.operation) == ("non_finite_gradient", None, "norm")
    # JAX gives all of a custom backward rule the line that calls it.
    assert ("INSIDE" if inside == "custom rule" else "linalg.norm") in line
    assert "args[0]" in finding.text and finding.source in finding.text


def logarithm(x):
    return jnp.log(x - 9)


@pytest.mark.parametrize("inside", quick_first(list(INSIDE)))
def test_a_nan_loss_with_no_site(inside):
    def loss(w, x):
        return (INSIDE[inside](logarithm)(x * w) ** 2).sum()

    report, (finding, line) = gradient_report(loss, W, X), only_finding(loss, W, X)
    assert (finding.kind, finding.site, finding.operation) == ("non_finite_value", None, "log")
    assert "jnp.log" in line and report.rows == () and str(finding) in str(report)
    ax = report.plot(matplotlib.figure.Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().texts] == ["non_finite_value"]


def test_the_unused_side_of_a_where():
    def loss(w, x):
        root = jnp.sqrt(x * x * w)
        return jnp.where(x != 0, root, 0).sum()

    finding, line = only_finding(loss, W, X)
    assert finding.operation == "sqrt" and "jnp.sqrt" in line


def test_what_is_stopped_is_passed_over_for_what_is_not():
    mask = np.array([[True], [False], [True]])
    padded = np.where(mask, X, np.nan)

    def loss(w, x, shift):
        scores = jax.nn.softmax(jnp.where(mask, x, -jnp.inf), axis=0)
        harmless = jnp.where(False, jnp.log(-jnp.abs(X)), 0)
        y = jnp.arccos(jnp.tanh(x) + shift)
        return (jnp.where(mask, y, 0) * w + scores + harmless).sum()

    assert gradient_report(loss, W, padded, 0.0).findings() == []
    finding, line = only_finding(loss, W, padded, 5.0)
    assert "jnp.arccos" in line and finding.operation == "acos"


def test_a_softmax_of_nothing_is_blamed_on_its_mask():
    def loss(x):
        masked = jnp.where(x > 9, x, -jnp.inf)
        return jax.nn.softmax(masked).sum()

    finding, line = only_finding(loss, X)
    assert "jnp.where" in line and finding.operation == "where"


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_an_argument_that_brings_it_in_is_named(array):
    def loss(w, batch):
        return jax.nn.relu(batch["x"] * w).sum()

    bad = array(X + np.float32([0, np.nan]))
    finding, line = only_finding(loss, W, {"x": bad})
    assert (finding.operation, finding.site.kind) == ("args[1]['x']", "relu")
    assert "gradient_report" in line
    assert only_finding(loss, bad[0], {"x": X})[0].operation == "args[0]"
    assert "closes over" in only_finding(lambda w: loss(w, {"x": bad}), W)[0].text


def test_an_overflow_in_one_of_our_pools_is_named_as_that_pool():
    finding, _ = only_finding(lambda x: jaxpool.lp_pool(x, 2, p=1, axes=0).sum(), f32([3e38, 3e38]))
    assert finding.operation == finding.site.kind == "lp_pool"


def test_argnums_says_which_gradients_count():
    def loss(w, x):
        return (jnp.sqrt(x * x) * w).sum()

    assert gradient_report(loss, W, X).findings() == []
    assert gradient_report(loss, X, X, argnums=()).findings() == []
    for argnums in (1, -1, (0, 1)):
        assert "gradient in args[1] is not" in only_finding(loss, W, X, argnums=argnums)[0].text
    assert only_finding(jnp.sqrt, 0.0)[0].operation == "sqrt"


@pytest.mark.parametrize("argnums", [2, -3, "first", [0.5], True])
def test_bad_argnums_are_named(argnums):
    with pytest.raises((TypeError, ValueError), match=r"^argnums"):
        gradient_report(jnp.dot, W, W, argnums=argnums)


class NNXScale(nnx.Module):
    def __init__(self):
        self.scale, self.statistic = nnx.Param(W), nnx.BatchStat(f32(0))

    def __call__(self, x):
        return (unit(x * self.scale) + jnp.sqrt(self.statistic[...])).sum()


class EquinoxScale(eqx.Module):
    scale: jax.Array
    rate: float = 0.5

    def __call__(self, x):
        return unit(x * self.scale).sum() if self.rate else 0.0


@pytest.mark.parametrize("options", quick_first([{}, {"ref": True}, {"hijax": True}, None]))
def test_a_models_parameters_are_checked(options):
    with nnx.var_defaults(**options or {"ref": False}):
        model = EquinoxScale(W) if options is None else NNXScale()
    assert gradient_report(lambda model, x: model(x), model, X + 1).findings() == []
    finding, _ = only_finding(lambda model, x: model(x), model, X)
    assert "gradient in args[0].scale is not" in finding.text and finding.operation == "norm"


def test_what_jax_cannot_differentiate_is_skipped_and_listed():
    def loss(params):
        looped = lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, params["looped"])
        called = jax.pure_callback(np.sin, jax.typeof(W), params["called"])
        return (jax.nn.relu(looped + called) * params["count"] + jnp.sqrt(params["zero"])).sum()

    params = {"called": W + 0, "count": np.arange(2), "looped": W + 0, "zero": 0 * W}
    report = gradient_report(loss, params)
    assert report.skipped == ("args[0]['called']", "args[0]['looped']")
    assert "Not checked" in str(report) and "args[0]['looped']" in str(report)
    assert [finding.operation for finding in report.findings()] == ["sqrt"]


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: lambda w: jax.vmap(fn)(w[None])])
def test_a_traced_report_says_that_an_eager_one_would_name_the_line(transform):
    report = transform(functools.partial(gradient_report, lambda w: unit(X * w).sum()))(W)
    (finding,) = report.findings()
    assert finding.kind == "non_finite_gradient" and finding.source is finding.operation is None
    assert "outside jit and vmap would name the line" in finding.text


def test_a_mask_is_no_derivative_and_the_softmax_is_named_beside_it():
    is_seen = np.array([[True], [False], [True]])

    def loss(w, x):
        bias = jnp.where(is_seen, 0, -jnp.inf)
        weights = jax.nn.softmax(x * w + bias)
        return jnp.where(is_seen, weights * x, 0).sum()

    finding, line = only_finding(loss, W, X)
    assert finding.kind == "non_finite_gradient" and "derivative" not in finding.text
    file, number = finding.source.rsplit(":", 1)
    sequel = rf"NaN after it is made in (sub|softmax) at {re.escape(file)}:{int(number) + 1}"
    assert "bias = " in line and re.search(sequel, finding.text)


def test_a_nan_of_the_forward_pass_is_not_put_down_to_a_derivative():
    finding, _ = only_finding(lambda w: jnp.where(w > 1, jnp.sqrt(w - 1.5), 0).sum(), W)
    assert finding.kind == "non_finite_gradient" and "born in sqrt" in finding.text
    finding, _ = only_finding(lambda w: ((w - 1) ** 0.5).sum(), W)
    assert "born in the derivative of pow" in finding.text


# With 0.5 in place of `s`, the matrix is not positive definite.
K = -np.eye(4, dtype=np.float32)


@pytest.mark.parametrize("number", quick_first([f32, float, np.float32], 2))
@pytest.mark.parametrize("mix", quick_first([jnp.linalg.cholesky, lambda a: jnp.log(a.sum(0))]))
def test_what_a_bad_operand_brings_in_is_not_blamed_on_its_reader(mix, number):
    def loss(w, s):
        return (mix(s * K + 0.1 * jnp.eye(4)) * w[0]).sum()

    assert gradient_report(loss, W, number(-1)).findings() == []
    assert only_finding(loss, W, number(np.nan))[0].operation == "args[1]"


def test_a_nan_constant_is_named_as_one():
    scale = float("nan")
    finding, line = only_finding(lambda w: (w * scale).sum(), W)
    assert finding.operation == "a constant" and "scale" in line


@pytest.mark.parametrize(
    ("operation", "bad", "fn"),
    quick_first(
        [
            ("log", [-1], jnp.log),
            ("cholesky", K, jnp.linalg.cholesky),
            ("arccosh", [0], jnp.arccosh),
            ("dot_general", [3e38, 3e38], lambda x: x @ W),
        ],
        2,
    ),
)
def test_nan_padding_does_not_excuse_the_operation_beside_it(operation, bad, fn):
    x = f32([bad, np.nan * f32(bad)])
    assert only_finding(lambda x: fn(x)[0].sum(), x)[0].operation == operation


def test_two_arguments_that_are_one_array_are_told_apart():
    p = jnp.zeros(2)
    report = gradient_report(lambda w, target: (w * jnp.sqrt(target)).sum(), p, p)
    assert report.findings() == [] and not report.grads.any()
    finding, _ = only_finding(lambda pair: (pair[0] * jnp.sqrt(pair[1] + 0)).sum(), (p, p))
    assert "gradient in args[0][1] is not" in finding.text


@pytest.mark.parametrize("inside", quick_first(["shard_map", "pmap"]))
def test_the_search_follows_each_device(inside):
    def on_a_device(x):
        x = lax.cond(x.sum() > 1, lambda x: 2 * x, lambda x: x, x)
        return jnp.sqrt(x * x - 1)

    finding, line = only_finding(lambda x: INSIDE[inside](on_a_device)(x).sum(), f32([2, 0.5, 3]))
    assert finding.operation == "sqrt" and "jnp.sqrt" in line


def test_a_nan_of_compiled_code_alone_is_said_to_be_that(fast_code):
    @jax.jit
    def loss(x):
        # Compiled, the sum takes the exact product, and not the rounded one.
        return jnp.sqrt(x * x - squares).sum()

    x = np.abs(normal(64))
    squares = x * x
    (finding,) = gradient_report(lambda _, x: loss(x), None, x).findings()
    assert "only in compiled code" in finding.text and "outside jit" not in finding.text
    assert finding.source is finding.operation is None


def test_a_loop_that_ends_when_it_overflows_ends_in_the_search_too():
    def square(x):
        return x * x

    def loss(w, x):
        top = jnp.where(x > 0, x, -jnp.inf).max()
        return w[0] * lax.while_loop(jnp.isfinite, square, top + 2)

    finding, line = only_finding(loss, W, X)
    assert finding.operation == "mul" and "x * x" in line


def test_the_search_gives_a_callback_no_altered_values_and_prints_nothing():
    seen, printed = [], []

    def note(x):
        seen.append(np.array(x))
        return x

    def loss(w, x):
        hidden = [jnp.log(-x), jnp.sqrt(-x)]
        jax.debug.callback(printed.append, x)
        y = io_callback(note, jax.typeof(x), hidden[1])
        return (w * jnp.arccos(x + 1) + jnp.where(False, hidden[0] + y, 0)).sum()

    finding, _ = only_finding(loss, W, W + 0)
    assert finding.operation == "acos" and len(printed) == 1
    # Once for the report, and once for the search.
    assert len(seen) == 2 and np.isnan(seen).all()


def test_a_long_scan_compiles_nothing_for_each_step(caplog):
    def loss(w, xs):
        def step(total, x):
            return (total + jnp.log(x * w),) * 2

        return lax.scan(step, 0 * w, xs)[1].sum()

    xs = np.where(np.arange(400) == 333, -1, 1).astype(np.float32)
    with jax.log_compiles():
        finding, _ = only_finding(loss, W, xs)
    assert finding.operation == "log" and 0 < caplog.text.count("Compiling") < 40


class Overflowing(linen.Module):
    @linen.compact
    def __call__(self, x, is_in_the_gradient):
        return jnp.sqrt(x * 0) if is_in_the_gradient else jnp.exp(x * 50)


class Outer(linen.Module):
    @linen.compact
    def __call__(self, x, flag):
        return jax.nn.relu(Overflowing(name="inner")(x, flag))


@pytest.mark.parametrize("is_in_the_gradient", [False, True])
def test_a_finding_has_the_module_and_the_magnitudes(is_in_the_gradient):
    def loss(w):
        return Outer().apply({}, w, is_in_the_gradient).sum() + jnp.sqrt(w).sum()

    finding, _ = only_finding(loss, W)
    assert finding.path == "Outer/inner" and "(in Outer/inner)" in finding.text
    assert ("are 0.5 and 0." if is_in_the_gradient else "are 100.") in finding.text


@slow
def test_a_finding_has_the_path_of_an_nnx_module():
    model = nnx.Sequential(NNXScale())
    assert only_finding(lambda model, x: model(x), model, X)[0].path == "Sequential/layers/0"
