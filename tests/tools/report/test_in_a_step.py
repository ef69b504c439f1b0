"""A report inside a training step: its gradients, and the state that it cannot carry."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import assert_close, f32, normal
from networks import ResNet
from tiers import quick_first, slow

from jaxpool import find_sites, gradient_report

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((4, 3))


def assert_trees_close(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    jax.tree.map(assert_close, got, wanted)


def of_model(model, x):
    return (model(x) ** 2).sum()


@pytest.mark.parametrize("argnums", [0, -1, (1, 0)])
def test_grads_are_those_of_jax_grad(argnums):
    def loss(params, x):
        return jnp.tanh(x * params["w"] + params["b"]).sum()

    args = {"w": X[0], "b": 0.5}, X
    grads = jax.jit(lambda: gradient_report(loss, *args, argnums=argnums).grads)()
    assert_trees_close(grads, jax.grad(loss, argnums)(*args))


def test_grads_are_those_of_equinox_and_of_nnx():
    layers = [eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(inference=True)])
    grads = gradient_report(of_model, model, X[0]).grads
    assert_trees_close(grads, eqx.filter_grad(of_model)(model, X[0]))

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.relu)
    model.eval()
    grads = nnx.jit(lambda model: gradient_report(of_model, model, X).grads)(model)
    assert_trees_close(grads, nnx.grad(of_model)(model, X))


def _training_model(**options):
    with nnx.var_defaults(**options or {"ref": False}):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs))


def test_grads_refuse_a_loss_that_changes_state_and_the_functional_form_serves():
    model = _training_model()
    report = gradient_report(of_model, model, X)
    with pytest.raises(ValueError, match=r"changed Sequential\.layers\.2\.rngs\.count.*has_aux"):
        _ = report.grads

    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return of_model(model, X), nnx.state(model, nnx.Not(nnx.Param))

    report = gradient_report(loss, params, rest, has_aux=True)
    assert_trees_close(report.grads, nnx.grad(of_model)(model, X))
    assert report.aux["layers"][2]["rngs"]["count"][...] == model.layers[2].rngs.count[...] == 1


def _writing_a_ref(request):
    count = jax.new_ref(f32(0))
    return r"a Ref\{float32", lambda x: (jax.ref.addupdate(count, (), 1.0), x)[1]


def _in_a_ref_variable(request):
    with nnx.var_defaults(ref=True):
        return "BatchNorm.mean", nnx.BatchNorm(3, rngs=nnx.Rngs(0))


def _in_linen(request):
    norm = linen.BatchNorm(use_running_average=False)
    return "mean", norm.bind(norm.init(jax.random.key(0), X), mutable=True)


def _in_keras(request):
    norm = request.getfixturevalue("keras").layers.BatchNormalization()
    norm.build(X.shape)
    return "moving_mean", lambda x: norm(x, training=True)


@pytest.mark.parametrize(
    "case", quick_first([_writing_a_ref, _in_a_ref_variable, _in_linen, _in_keras], 2)
)
def test_grads_name_other_state_too(case, request):
    name, layer = case(request)
    with pytest.raises(ValueError, match=f"changed .*{name}"):
        _ = gradient_report(lambda x: of_model(layer, x), X).grads


@slow
def test_grads_refuse_a_change_to_haikus_state(haiku):
    def step(x):
        assert_close(gradient_report(jnp.sum, x).grads, np.ones_like(X))
        return gradient_report(lambda x: haiku.dropout(haiku.next_rng_key(), 0.5, x).sum(), x).grads

    with pytest.raises(ValueError, match="Haiku's state"):
        haiku.transform(step).apply({}, jax.random.key(0), X)


def test_a_float_that_must_be_concrete_is_skipped_and_grads_say_so():
    def loss(params):
        return params["w"].sum() if params["rate"] else 0.0

    report = gradient_report(loss, {"w": X, "rate": 0.5})
    assert report.skipped == ("args[0]['rate']",)
    with pytest.raises(ValueError, match=r"lack args\[0\]\['rate'\]"):
        _ = report.grads


@pytest.mark.parametrize("dtype", quick_first(["float32", "float16"]))
def test_a_step_with_a_summary_runs_no_convolution_twice(dtype):
    model, x, optimizer = ResNet(), jax.ShapeDtypeStruct((4, 16, 16, 3), dtype), optax.sgd(0.1)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(params, rest, x):
        y, rest = model.apply({"params": params, **rest}, x, mutable=True)
        return jnp.tanh(y.astype(dtype)).mean(), rest

    def by_jax(*args):
        return jax.grad(loss, has_aux=True)(*args)

    def by_a_report(*args):
        report = gradient_report(loss, *args, has_aux=True)
        return report.grads, report.aux, report.summary()

    def convolutions(differentiate):
        def step(params, rest, x):
            grads, *others = differentiate(params, rest, x)
            return optimizer.update(grads, optimizer.init(params))[0], others

        rest = {key: value for key, value in variables.items() if key != "params"}
        return jax.jit(step).lower(variables["params"], rest, x).as_text().count("convolution")

    assert convolutions(by_a_report) == convolutions(by_jax) > 0


@pytest.mark.parametrize("argnums", [0, 1])
def test_a_ref_may_be_an_argument_under_jit(argnums):
    def loss(scale, x):
        scale[...] += 1
        return jax.nn.relu(x * scale[...]).sum()

    scale = jax.new_ref(f32(1))
    report = jax.jit(lambda *args: gradient_report(loss, *args, argnums=argnums))(scale, X)
    assert_close(report.rows[0].input, 2 * X)
    assert scale[...] == 1


def test_a_nan_in_a_ref_is_named():
    report = gradient_report(lambda x, ref: (x * ref[...]).sum(), X, jax.new_ref(f32(np.nan)))
    assert report.findings()[0].operation == "args[1]"


@pytest.mark.parametrize("options", quick_first([{"ref": True}, {"hijax": True}]))
@pytest.mark.parametrize("is_closed_over", [True, False])
def test_a_jitted_step_may_take_a_model_of_refs(options, is_closed_over):
    model, bare = _training_model(**options), _training_model()
    model.eval(), bare.eval()

    @jax.jit
    def step(model, x):
        if is_closed_over:
            return gradient_report(lambda x: of_model(model, x), x).grads
        return gradient_report(of_model, model, x).grads

    got, wanted = step(model, X), nnx.grad(of_model, argnums=int(is_closed_over))(bare, X)
    jax.tree.map(assert_close, jax.tree.leaves(got), jax.tree.leaves(wanted))


def test_a_model_and_its_layer_may_both_be_arguments_in_nnxs_tree_mode():
    def loss(model, layer, x):
        return of_model(model, x) + of_model(layer, x)

    model = _training_model()
    with nnx.set_graph_mode(False):
        assert [site.kind for site in find_sites(loss, model, model.layers[0], X)] == ["relu"]
        assert gradient_report(loss, model, model.layers[0], X).findings() == []


@slow
def test_a_step_with_a_summary_can_be_exported_for_any_batch():
    def step(w, x):
        report = gradient_report(lambda w, x: jax.nn.relu(x @ w).sum(), w, x)
        return report.grads, report.summary().as_dict()

    w, any_batch = normal((3, 5)), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), X.dtype)
    grads, logged = jax.export.export(jax.jit(step))(w, any_batch).call(w, X)
    assert_close(grads, X.T @ (X @ w > 0))
    assert_close(logged["0_relu/largest"], np.abs(X @ w).max())
