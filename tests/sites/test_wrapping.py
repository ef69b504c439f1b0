"""A wrapped model is still a model, and no tool damages one."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, assert_pairs_close, normal
from tiers import quick_first, slow

import jaxpool
import jaxpool.nnx
from jaxpool import find_sites, gradient_report, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((2, 4, 4, 3))


def unchanged(*_):
    return None


def keep(site):
    return unchanged


WRAPS = {"swap": swap_pools, "both": lambda model: rewrite_gradients(swap_pools(model), keep)}
each_wrap = pytest.mark.parametrize("wrap", quick_first(list(WRAPS.values())), ids=list(WRAPS))


def assert_same_tree(got, wanted):
    paths, leaves = zip(*jax.tree.leaves_with_path(got), strict=True)
    wanted_paths, wanted_leaves = zip(*jax.tree.leaves_with_path(wanted), strict=True)
    assert paths == wanted_paths
    assert_pairs_close(leaves, wanted_leaves)


def is_swapped(fn, *args):
    pools = [site for site in find_sites(fn, *args) if "pool" in site.kind]
    return bool(pools) and all(site.is_jaxpool for site in pools)


class Backbone(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.deterministic, self.calls = False, 0

    def __call__(self, x, count=False):
        if count:
            self.calls += 1
            self.last, self.alias = x.sum(), self.linear
        x = self.norm(self.linear(x)) * (1 if self.deterministic else 2)
        return nnx.max_pool(nnx.relu(x), (2, 2))


@nnx.jit
def train_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: (model(X) ** 2).mean())(model))


@each_wrap
def test_an_nnx_module_trains_and_checkpoints_inside_another(wrap):
    states = []
    for backbone in (Backbone(), wrap(original := Backbone())):
        model = nnx.Sequential(backbone, nnx.Linear(3, 1, rngs=nnx.Rngs(1)))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            train_step(model, optimizer)
        states.append(nnx.state(model))
    assert_same_tree(*states)
    assert_same_tree(nnx.state(original), states[0]["layers"][0])
    assert is_swapped(model, X) and is_swapped(nnx.clone(model), X) and not is_swapped(original, X)
    assert nnx.graphdef(original) == nnx.graphdef(Backbone())


@pytest.mark.parametrize("through", ["original", "wrapped", "parent"])
def test_an_nnx_module_follows_eval(through):
    original, plain = Backbone(), Backbone()
    wrapped = swap_pools(original)
    {"original": original, "wrapped": wrapped, "parent": nnx.Sequential(wrapped)}[through].eval()
    plain.eval()
    assert_close(jax.jit(wrapped)(X), plain(X))


def test_nnx_attributes_change_as_in_a_plain_call():
    model = Backbone()
    find_sites(model, X, True)
    assert model.calls == 0 and not hasattr(model, "last")
    swap_pools(model)(X, count=True)
    gradient_report(lambda model: model(X, True).sum(), model)
    assert model.calls == 2 and model.alias is model.linear
    assert_close(model.last, X.sum())


def test_a_swapped_nnx_module_takes_layer_hooks():
    model = nnx.Sequential(lambda x: linen.max_pool(x, (1, 1)), jaxpool.nnx.AvgPool((1, 1)))
    hooked = jaxpool.nnx.with_backward_hook(swap_pools(model), lambda grad, *_: 3 * grad)
    assert is_swapped(hooked, X) and is_swapped(swap_pools(hooked), X)
    assert_close(jax.grad(lambda x: hooked(x).sum())(X), np.full(X.shape, 3))


TOOLS = {
    "find_sites": lambda fn: find_sites(fn, X),
    "swap under jit": lambda fn: jax.jit(swap_pools(fn))(X),
    "hook under grad": lambda fn: jax.grad(lambda x: rewrite_gradients(fn, keep)(x).sum())(X),
    "report": lambda fn: gradient_report(lambda x: fn(x).sum(), X),
    "saved": lambda fn: jaxpool.saved_for_backward(fn, X),
    "check": lambda fn: jaxpool.check_gradient(fn, X[:1, :2, :2]),
}


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_no_tool_leaves_a_tracer_in_an_nnx_model(tool, closed_over):
    model = Backbone()
    try:
        TOOLS[tool]((lambda x: model(x)) if closed_over else model)
    except Exception as error:
        # As for JAX's own transformations.
        assert type(error).__name__ == "TraceContextError"
    assert np.isfinite(jax.tree.leaves(jax.device_get(model))[0]).all()
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


def equinox_model():
    conv = eqx.nn.Conv2d(4, 2, 1, key=jax.random.key(0))
    return eqx.nn.Sequential([conv, eqx.nn.MaxPool2d(2)])


@each_wrap
def test_an_equinox_model_keeps_its_leaves(wrap):
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: (jax.vmap(model)(X) ** 2).sum()))
    model = equinox_model()
    assert_same_tree(gradient(wrap(model)), gradient(model))
    trained = eqx.apply_updates(wrap(model), gradient(wrap(model)))
    assert is_swapped(trained, X[0]) and trained.layers[0].weight.shape == (2, 4, 1, 1)
    assert_close(jax.jit(wrap(model))(X[0]), model(X[0]))


def test_an_equinox_model_with_state_works_inside_another():
    def build(wrap):
        norm = eqx.nn.BatchNorm(4, "batch", mode="ema")
        return eqx.nn.Sequential([wrap(eqx.nn.Sequential([norm, eqx.nn.MaxPool2d(2)]))])

    results = []
    for wrap in (lambda model: model, swap_pools):
        model, state = eqx.nn.make_with_state(build)(wrap)
        for each in (model, eqx.nn.inference_mode(model)):
            y, state = jax.vmap(each, (0, None), (0, None), "batch")(X, state)
            results.append(y)
    assert_pairs_close(results[2:], results[:2])


class Sub(linen.Module):
    def setup(self):
        self.dense, self.norm = linen.Dense(3), linen.BatchNorm(use_running_average=False)
        self.ramp = jnp.arange(3.0) * self.param("slope", linen.initializers.normal(), ())

    def __call__(self, x):
        return linen.max_pool(linen.relu(self.norm(self.dense(x)) + self.ramp), (1, 1))


def linen_model(place, wrap):
    class Compact(linen.Module):
        @linen.compact
        def __call__(self, x):
            sub = Sub()
            fn = wrap(sub if place == "compact" else lambda x: sub(x))
            return fn(fn(x))

    class Setup(linen.Module):
        def setup(self):
            self.sub = wrap(Sub())

        def __call__(self, x):
            return self.sub(self.sub(x))

    if place in ("field", "alone"):
        return wrap(Sub()) if place == "alone" else linen.Sequential([wrap(Sub())])
    return Setup() if place == "setup" else Compact()


@pytest.mark.parametrize("place", quick_first(["compact", "setup", "closure", "field", "alone"], 2))
@each_wrap
def test_a_linen_module_has_the_same_variables_inside_another(place, wrap):
    def results(model):
        variables = model.init(jax.random.key(0), X)

        def loss(variables):
            y, state = model.apply(variables, X, mutable="batch_stats")
            return jnp.sin(y).sum(), state

        return jax.device_get((variables, jax.jit(jax.grad(loss, has_aux=True))(variables)[1]))

    wrapped = linen_model(place, wrap)
    got = results(wrapped)
    assert_same_tree(got, results(linen_model(place, lambda model: model)))
    assert is_swapped(functools.partial(wrapped.apply, mutable=True), got[0], X)


@pytest.mark.parametrize("tool", ["find_sites", "report", "saved"])
def test_no_tool_leaves_a_tracer_in_a_bound_linen_module(tool):
    variables = Sub().init(jax.random.key(0), X)
    bound = Sub().bind(variables, mutable="batch_stats")
    TOOLS[tool](lambda x: bound(x))
    assert not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(bound.variables))
    assert_close(bound(X), Sub().apply(variables, X, mutable=True)[0])


def keras_model(keras, built=True):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    parts = [layers.Dense(3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    return keras.Sequential([keras.Input((None, None, 3))] * built + parts)


@slow
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_carries_or_refuses_a_change_to_a_keras_model(keras, tool):
    model, plain = keras_model(keras), keras_model(keras)
    fn = lambda x: model(x, training=True)  # noqa: E731
    if "under" in tool:
        with pytest.raises(ValueError, match="stateless_call"):
            TOOLS[tool](fn)
    else:
        TOOLS[tool](fn)
    if tool == "report":
        plain(X, training=True)
    assert_pairs_close(model.get_weights(), plain.get_weights())


@slow
def test_a_keras_model_may_be_built_by_a_tool(keras):
    model = keras_model(keras, built=False)
    assert_close(swap_pools(model)(X, training=True), model(X, training=True))
    assert len(model.get_weights()) == 6 and is_swapped(swap_pools(model), X)


@slow
@pytest.mark.parametrize("how", ["stateless_call", "part"])
def test_keras_fits_a_swapped_model(keras, how):
    weights = []
    for wrap in (lambda model: model, swap_pools):
        backbone = keras_model(keras)
        part = wrap(backbone) if how == "part" else backbone
        model = keras.Sequential([keras.Input(X.shape[1:]), part, keras.layers.Dense(1)])
        if how == "stateless_call":
            model.stateless_call = wrap(model.stateless_call)
        model.compile("sgd", "mse")
        model.fit(X, np.ones((2, 2, 2, 1)), epochs=2, verbose=0, shuffle=False)
        weights.append(model.get_weights())
    assert_pairs_close(*weights)


def flax_pool(x):
    return linen.max_pool(x, (2, 2))


@pytest.mark.parametrize("model", [flax_pool, Backbone, equinox_model])
def test_what_is_wrapped_pickles(model):
    fn = model if model is flax_pool else model()
    restored = pickle.loads(pickle.dumps(WRAPS["both"](fn)))
    assert is_swapped(restored, X[0])
    assert_close(restored(X[0]), fn(X[0]))


def test_allow_empty_runs_a_call_without_a_pool():
    assert_equal(swap_pools(jax.nn.relu, allow_empty=True)(X), np.maximum(X, 0))
    assert_equal(rewrite_gradients(jnp.abs, keep, allow_empty=True)(X), np.abs(X))
    assert is_swapped(swap_pools(flax_pool, allow_empty=True), X)
    with pytest.raises(ValueError, match="allow_empty=True"):
        swap_pools(jax.nn.relu)(X)
