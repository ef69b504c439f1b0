"""`layer_gradients` and `with_backward_hook`, on the same network in both Flax APIs."""

import copy
import functools
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, assert_pairs_close, f32, normal
from tiers import slow

import jaxpool.linen
import jaxpool.nnx
from jaxpool import reference

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((3, 8, 2))
BIAS = np.float32([0.5, -0.5])


class NNXNet(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(
            2,
            2,
            kernel_init=lambda *_: 2 * jnp.eye(2, dtype="float32"),
            bias_init=lambda *_: f32(BIAS),
            rngs=nnx.Rngs(0),
        )
        self.pool = jaxpool.nnx.MaxPool((2,))

    def __call__(self, x):
        return self.pool(x=self.pool(self.dense(x)))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        dense = linen.Dense(
            2,
            kernel_init=lambda *_: 2 * jnp.eye(2, dtype="float32"),
            bias_init=lambda *_: f32(BIAS),
            name="dense",
        )
        pool = jaxpool.linen.MaxPool((2,), name="pool")
        return pool(x=pool(dense(x)))


VARIABLES = LinenNet().init(jax.random.key(0), X[:1])


def half_square(y):
    return (y**2).sum() / 2


def gradients(api, x, **options):
    if api == "nnx":
        return jaxpool.nnx.layer_gradients(lambda m, x: half_square(m(x)), NNXNet(), x, **options)
    return jaxpool.linen.layer_gradients(
        lambda v, x: half_square(LinenNet().apply(v, x)), VARIABLES, x, **options
    )


def hooked(api, hook, **options):
    if api == "nnx":
        return jaxpool.nnx.with_backward_hook(NNXNet(), hook, **options)
    return functools.partial(
        jaxpool.linen.with_backward_hook(LinenNet().apply, hook, **options), VARIABLES
    )


def by_hand():
    """The gradients at the output, and at the inputs of the second pool and the first."""
    wide = 2 * X + BIAS
    middle = reference.max_pool(wide, (2,))
    last = reference.max_pool(middle, (2,))
    at_middle = reference.max_pool.grad(last, middle, (2,))
    return last, at_middle, reference.max_pool.grad(at_middle, wide, (2,))


APIS = pytest.mark.parametrize("api", ["nnx", "linen"])
JITS = pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


@slow
@APIS
@JITS
def test_a_layer_called_twice_has_two_pairs_at_a_new_batch_size(api, outer):
    found = outer(functools.partial(gradients, api))(X)
    last, at_middle, at_wide = by_hand()
    assert list(found) == [("pool",)]
    first, second = found["pool",]
    assert_pairs_close(
        (first.grad_input, first.grad_output, *second), (at_wide, at_middle, at_middle, last)
    )


@APIS
def test_select_chooses_any_layer_nested_ones_too(api):
    found = gradients(api, X, select=lambda path, layer: path != ("pool",))
    last, _, at_wide = by_hand()
    assert_pairs_close(
        (*found["dense",][0], *found[()][0]), (2 * at_wide, at_wide, 2 * at_wide, last)
    )


@APIS
def test_layer_gradients_keeps_examples_apart_under_vmap(api):
    found = jax.vmap(functools.partial(gradients, api))(X)
    assert_close(found["pool",][0].grad_input, by_hand()[2])


@APIS
@JITS
def test_a_hook_rewrites_every_call(api, outer):
    def grad(x, scale):
        return jax.grad(lambda x: half_square(hooked(api, lambda g, *_: scale * g)(x)))(x)

    assert_close(outer(grad)(X, 3.0), 2 * 9 * by_hand()[2])


@APIS
def test_selecting_nothing_is_an_error(api):
    with pytest.raises(ValueError, match=r"select.*as functions.*gradient_report"):
        gradients(api, X, select=lambda path, layer: False)
    with pytest.raises(ValueError, match=r"select.*as functions.*rewrite_gradients"):
        hooked(api, print, select=lambda path, layer: False)(X)


def test_a_hooked_nnx_model_shares_its_parameters_and_leaves_the_original_alone():
    model = NNXNet()
    graph = nnx.graphdef(model)
    doubled = jaxpool.nnx.with_backward_hook(model, lambda g, *_: 2 * g)
    twice = jaxpool.nnx.with_backward_hook(doubled, lambda g, *_: 3 * g)
    assert doubled.dense.kernel is model.dense.kernel
    assert isinstance(doubled.pool, jaxpool.nnx.MaxPool)
    assert nnx.graphdef(model) == graph
    assert jax.tree.structure(nnx.state(twice)) == jax.tree.structure(nnx.state(model))
    for net, factor in [(model, 1), (doubled, 4), (twice, 36)]:
        grads = nnx.jit(nnx.grad(lambda net: half_square(net(X))))(net)
        assert_close(grads["dense"]["bias"][...], factor * by_hand()[2].sum((0, 1)))


def test_stateful_nnx_layers_advance_once_when_hooked_and_never_when_inspected():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    plain, model, every = build(), build(), {"select": lambda path, layer: True}
    jaxpool.nnx.layer_gradients(lambda m: m(X).sum(), model, **every)
    net = jaxpool.nnx.with_backward_hook(model, lambda *_: None, **every)
    for _ in range(2):
        assert_close(net(X), plain(X))
    assert_close(model.layers[0].mean[...], plain.layers[0].mean[...])


def test_stateful_linen_layers_and_integer_inputs():
    model = linen.Sequential(
        [linen.Embed(5, 2), linen.BatchNorm(False), linen.Dropout(0.5, deterministic=False)]
    )
    ids, every = np.arange(5), {"select": lambda path, layer: bool(path)}
    variables = model.init(jax.random.key(0), ids)
    options = {"mutable": "batch_stats", "rngs": {"dropout": jax.random.key(1)}}
    apply = jaxpool.linen.with_backward_hook(model.apply, lambda *_: None, **every)
    assert_pairs_close(
        *(jax.tree.leaves(fn(variables, ids, **options)) for fn in (apply, model.apply))
    )
    found = jaxpool.linen.layer_gradients(
        lambda: model.apply(variables, ids, **options)[0].sum(), **every
    )
    assert found["layers_0",][0].grad_input is None
    assert_equal(found["layers_2",][0].grad_output, np.ones((5, 2)))


@slow
@pytest.mark.parametrize(
    "transform", [nnx.jit, nnx.remat, functools.partial(nnx.vmap, in_axes=(None, 0))]
)
def test_nnx_layers_inside_a_transform_are_refused_but_can_be_hooked(transform):
    run = transform(lambda model, x: model(x))
    run(NNXNet(), X)
    with pytest.raises(ValueError, match=r"\('pool',\) runs inside a transform"):
        jaxpool.nnx.layer_gradients(lambda model: run(model, X).sum(), NNXNet())
    net = hooked("nnx", lambda g, *_: 3 * g)
    graph, state = nnx.split(net)
    assert_close(
        jax.grad(lambda x: half_square(run(nnx.merge(graph, state, copy=True), x)))(X),
        18 * by_hand()[2],
    )


@pytest.mark.parametrize(
    "lift",
    [
        linen.jit,
        linen.remat,
        functools.partial(linen.vmap, variable_axes={"params": None}, split_rngs={"params": False}),
    ],
)
def test_linen_layers_inside_a_transform_are_refused_even_if_it_is_cached(lift):
    model = linen.Sequential([jaxpool.linen.AvgPool((2,)), lift(LinenNet)()])
    variables = model.init(jax.random.key(0), X)

    def loss():
        return model.apply(variables, X).sum()

    jax.make_jaxpr(loss)()
    with pytest.raises(ValueError, match="runs inside a transform"):
        jaxpool.linen.layer_gradients(loss)
    with pytest.raises(ValueError, match=r"runs inside a transform.*rewrite_gradients"):
        jaxpool.linen.with_backward_hook(loss, lambda *_: None)()


def test_a_loss_that_is_not_a_scalar_is_refused():
    with pytest.raises(TypeError, match="loss_fn must return one float"):
        jaxpool.nnx.layer_gradients(lambda model: model(X), NNXNet())


@slow
@pytest.mark.parametrize("checks_leaks", [False, True])
@pytest.mark.parametrize(
    "hidden", [jaxpool.linen.MaxPool((1,)), linen.Dropout(0.5, deterministic=True)]
)
def test_a_trace_cached_under_another_selection_hides_no_linen_layer(hidden, checks_leaks):
    inner, outer = jax.jit(lambda x: hidden.apply({}, x)), jaxpool.linen.AvgPool((2,))

    def loss():
        return outer.apply({}, inner(X)).sum()

    with jax.check_tracer_leaks(checks_leaks):
        jaxpool.linen.layer_gradients(loss, select=lambda _, layer: type(layer) is type(outer))
        with pytest.raises(ValueError, match="runs inside a transform"):
            jaxpool.linen.layer_gradients(loss, select=lambda *_: True)


def _with_a_jitted_layer():
    model = linen.Sequential([linen.jit(linen.Dense)(2), jaxpool.linen.MaxPool((2,))])
    variables = model.init(jax.random.key(0), X)
    return lambda: jaxpool.linen.layer_gradients(
        lambda: model.apply(variables, X).sum(), select=lambda path, _: path == ("layers_1",)
    )


def _gradient_through_a_hook(api):
    net = hooked(api, lambda g, *_: 2 * g)
    return lambda: jax.grad(lambda x: net(x).sum())(X)


@slow
@pytest.mark.parametrize(
    "build",
    [
        *(lambda api=api: functools.partial(gradients, api, X) for api in ("nnx", "linen")),
        *(functools.partial(_gradient_through_a_hook, api) for api in ("nnx", "linen")),
        _with_a_jitted_layer,
    ],
)
def test_eager_calls_keep_nothing(build):
    call = build()

    def objects_after(calls):
        for _ in range(calls):
            call()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(3)
    # JAX keeps a dead weak reference for each trace, and Flax's `jit` three more objects.
    assert objects_after(20) - before < 20 * 10


def triple(grad_input, grad_output, x):
    return 3 * grad_input


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda net: pickle.loads(pickle.dumps(net)),
        lambda net: nnx.merge(*pickle.loads(pickle.dumps(nnx.split(net)))),
        copy.deepcopy,
    ],
    ids=["model", "graph and state", "deepcopy"],
)
def test_a_hooked_nnx_model_can_be_pickled(duplicate):
    model = nnx.Sequential(jaxpool.nnx.MaxPool((2,)), jaxpool.nnx.LpPool((1,), learn_p=True))
    net = duplicate(jaxpool.nnx.with_backward_hook(model, triple))
    assert isinstance(net.layers[0], jaxpool.nnx.MaxPool)
    wanted = reference.max_pool.grad(np.sign(reference.max_pool(X, (2,))), X, (2,))
    assert_close(jax.grad(lambda x: net(x).sum())(X), 9 * wanted)


@APIS
def test_a_weakly_typed_input_stays_weak(api):
    def scaled(s):
        return s * jnp.ones(2, "bfloat16")

    seen, root = [], {"select": lambda path, layer: not path}
    model = nnx.Sequential(scaled) if api == "nnx" else linen.Sequential([scaled])
    call = (lambda m, s: m(s)) if api == "nnx" else (lambda m, s: m.apply({}, s))

    def loss(model):
        seen.append(call(model, jnp.asarray(2.0)))
        return seen[-1].sum()

    getattr(jaxpool, api).layer_gradients(loss, model, **root)
    assert {y.dtype.name for y in seen} == {"bfloat16"}
