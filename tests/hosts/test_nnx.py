"""Flax NNX under the tools, with each way of holding state that its guides give."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import errors, linen, nnx
from harmless import (
    LOOKS,
    MODES,
    PLACES,
    X,
    assert_harmless,
    assert_same,
    both,
    crossed,
    is_swapped,
    pool,
    snapshot,
)
from helpers import assert_close, grad_of_sum
from tiers import quick_first

import jaxpool
import jaxpool.nnx
from jaxpool import find_sites, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")


class Count(nnx.Variable):
    pass


class Layers(nnx.Module):
    """Parameters, batch statistics, a random stream and a variable of its own."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout, self.count = nnx.Dropout(0.5, rngs=rngs), Count(jnp.zeros(()))

    def __call__(self, x):
        self.count[...] += 1
        return pool(self.dropout(self.norm(self.linear(x))))


class Sowing(Layers):
    def __call__(self, x):
        y = super().__call__(x)
        self.last = nnx.Intermediate(y)
        return y


class Attributes(Layers):
    """Python values that a call changes, and that change the next call."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x) * self.calls


class Decoding(nnx.Module):
    def __init__(self):
        self.attention = nnx.MultiHeadAttention(1, 3, decode=True, rngs=nnx.Rngs(0))
        self.attention.init_cache(X.shape)

    def __call__(self, x):
        return pool(x + self.attention(x[:, :1]))


class Shared(nnx.Module):
    def __init__(self):
        self.first = self.second = Layers()

    def __call__(self, x):
        return self.second(self.first(x))


class Transforms(nnx.Module):
    def __init__(self):
        self.inner = Layers()

    def __call__(self, x):
        step = nnx.scan(
            lambda c: (c[0], c[0](c[1])), in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=2
        )
        return nnx.jit(nnx.remat(lambda inner, x: inner(x)))(*step((self.inner, x)))


class NoPytree(nnx.Module, pytree=False):
    def __init__(self):
        self.layers = [Layers()]

    def __call__(self, x):
        return self.layers[0](x)


@dataclasses.dataclass
class Dataclass(nnx.Module):
    inner: Layers = nnx.data()  # noqa: RUF009

    def __call__(self, x):
        return self.inner(x)


def with_defaults(**options):
    with nnx.var_defaults(**options):
        return Layers()


MODELS = {cls.__name__: cls for cls in (Layers, Sowing, Attributes, Decoding, Shared)}
MODELS |= {cls.__name__: cls for cls in (Transforms, NoPytree)}
MODELS["Dataclass"] = lambda: Dataclass(Layers())
MODELS["refs"] = functools.partial(with_defaults, ref=True)
MODELS["hijax"] = functools.partial(with_defaults, hijax=True)


def state_of(model):
    values = nnx.with_vars(nnx.state(model), hijax=False, ref=False)
    return nnx.to_pure_dict(values), [getattr(m, "calls", 0) for _, m in nnx.iter_modules(model)]


def loss(model, x):
    return jnp.sin(model(x)).sum()


@crossed(
    [("refs", "whole", "eager"), ("hijax", "part", "eager"), ("Layers", "part", "grad")],
    name=MODELS,
    place=PLACES,
    mode=MODES,
)
def test_a_wrapped_module_is_the_bare_one(name, place, mode):
    def call(model):
        if mode == "eager":
            return model(X)
        if name == "hijax":
            # Flax transforms these only as plain variables.
            model = nnx.with_vars(model, hijax=False)
        if mode == "jit":
            return nnx.jit(loss)(model, X), state_of(model)
        if name == "refs":
            graph, params, rest = nnx.split(model, nnx.Param, ...)
            params = nnx.with_vars(params, ref=False)
            return jax.grad(lambda params: loss(nnx.merge(graph, params, rest, copy=True), X))(
                params
            )
        return nnx.grad(loss)(model, X), state_of(model)

    def scenario(wrap):
        original = MODELS[name]()
        model = wrap(original) if place == "whole" else nnx.Sequential(wrap(original), jnp.sin)
        for _ in range(2):
            yield call(model), state_of(model), state_of(original)

    assert_harmless(scenario)


COPIES = {
    "clone": nnx.clone,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "split": lambda model: nnx.merge(*pickle.loads(pickle.dumps(nnx.split(model)))),
    "pytree": lambda model: jax.tree.map(jnp.copy, model),
    "view": lambda model: nnx.view(model, deterministic=True),
}


class Picklable(nnx.Module):
    def __init__(self):
        self.scale, self.dropout = nnx.Param(jnp.ones(3)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return pool(self.dropout(x * self.scale))


@pytest.mark.parametrize("how", quick_first(list(COPIES)))
def test_a_copy_is_that_of_the_bare_module_and_stays_wrapped(how):
    def scenario(wrap):
        model = wrap(Picklable())
        copied = COPIES[how](model)
        assert is_swapped(copied, X) == (wrap is both) and isinstance(copied, Picklable)
        yield copied(X), state_of(copied), state_of(model), type(copied).__name__

    assert_harmless(scenario)


def test_an_optimizer_trains_it_inside_another_module():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model, X))

    def scenario(wrap):
        original = Layers()
        model = nnx.Sequential(wrap(original), nnx.Linear(3, 1, rngs=nnx.Rngs(1)))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer)
        assert nnx.graphdef(original) == nnx.graphdef(Layers()) and not is_swapped(original, X)
        yield state_of(model), state_of(original)

    assert_harmless(scenario)


class Logging(nnx.Module):
    def __init__(self):
        self.log = {"outputs": []}

    def __call__(self, x, rngs):
        self.log["outputs"].append(pool(x) + rngs.normal())
        return self.log["outputs"][-1].sum()


def test_a_plain_list_and_a_stream_that_is_passed_in():
    def scenario(wrap):
        model, rngs = Logging(), nnx.Rngs(0)
        yield [wrap(model)(X, rngs), wrap(model.__call__)(X, rngs=rngs)], model.log, state_of(rngs)

    assert_harmless(scenario)


@pytest.mark.parametrize("through", ["original", "twin", "parent"])
def test_eval_on_either_is_seen_by_both(through):
    original, plain = Picklable(), Picklable()
    twin = swap_pools(original)
    {"original": original, "twin": twin, "parent": nnx.Sequential(twin)}[through].eval()
    plain.eval()
    assert_close(jax.jit(twin)(X), plain(X))


def test_a_shallow_copy_has_its_own_attributes_and_shares_the_variables():
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), pool)
    model.label = "first"
    twin = both(model)
    copied = copy.copy(twin)
    copied.label = "second"
    assert (model.label, twin.label, copied.label) == ("first", "first", "second")
    assert copied.layers[0].kernel is model.layers[0].kernel and is_swapped(copied, X)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_linen_module_in_a_bridge_is_the_bare_one(is_wrapped_first):
    def scenario(wrap):
        layers = [linen.Dense(3), linen.BatchNorm(use_running_average=False), pool]
        model = nnx.bridge.ToNNX(linen.Sequential(layers), rngs=nnx.Rngs(0))
        model = wrap(model).lazy_init(X) if is_wrapped_first else wrap(model.lazy_init(X))
        step = nnx.grad(lambda model: (model(X, mutable=["batch_stats"]) ** 3).sum())
        yield step(model), nnx.jit(step)(model), nnx.state(model)
        assert wrap is not both or is_swapped(functools.partial(model, mutable=["batch_stats"]), X)

    assert_harmless(scenario)


def test_a_module_that_calls_itself_is_hooked_once():
    class Recursive(nnx.Module):
        def __call__(self, x, depth=1):
            return self(x, 0) if depth else nnx.relu(x)

    doubled = rewrite_gradients(Recursive(), lambda site: lambda grad, *_: 2 * grad)
    assert_close(grad_of_sum(doubled, X), 2 * (X > 0))


def tripling(grad_input, grad_output, x):
    return 3 * grad_input


def test_a_twin_with_a_layer_hook_of_its_own_pickles_with_both():
    hooked = jaxpool.nnx.with_backward_hook(
        swap_pools(nnx.Sequential(pool)), tripling, select=lambda path, layer: path == ()
    )
    loaded = pickle.loads(pickle.dumps(hooked))
    assert is_swapped(loaded, X)
    assert_close(grad_of_sum(loaded, X), 3 * grad_of_sum(pool, X))


def test_a_swapped_module_takes_layer_hooks():
    model = nnx.Sequential(lambda x: nnx.max_pool(x, (1,)), jaxpool.nnx.AvgPool((1,)))
    hooked = jaxpool.nnx.with_backward_hook(swap_pools(model), lambda grad, *_: 3 * grad)
    assert is_swapped(hooked, X) and is_swapped(swap_pools(hooked), X)
    assert_close(grad_of_sum(hooked, X), jnp.full(X.shape, 3))


@crossed([("refs", "gradient_report")], name=MODELS, look=LOOKS)
def test_a_look_changes_no_module(name, look):
    model = MODELS[name]()
    before = snapshot(state_of(model))
    if look == "saved_for_backward":
        LOOKS[look](functools.partial(loss, model), X)
    else:
        LOOKS[look](loss, swap_pools(model), X)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("name", quick_first(["refs", "Layers", "hijax"]))
def test_a_report_is_that_of_the_next_call(name):
    model = MODELS[name]()
    assert_close(jaxpool.gradient_report(loss, model, X).loss, loss(model, X))


@pytest.mark.parametrize("name", quick_first(["Layers", "refs"], 0))
def test_checks_and_layer_gradients_change_no_module(name):
    model = MODELS[name]()
    before = snapshot(state_of(model))
    jaxpool.check_gradient(model, X)
    is_linear = lambda path, layer: isinstance(layer, nnx.Linear)  # noqa: E731
    jaxpool.nnx.layer_gradients(loss, model, X, select=is_linear)
    assert_same(state_of(model), before)


@pytest.mark.parametrize("look", ["find_sites", "gradient_report"])
def test_a_look_leaves_a_plain_list_and_a_stream_alone(look):
    model, rngs = Logging(), nnx.Rngs(0)
    LOOKS[look](model, X, rngs)
    assert model.log == {"outputs": []} and rngs.default.count[...] == 0


REFUSED = {
    **{name: functools.partial(lambda look, fn: look(fn, X), look) for name, look in LOOKS.items()},
    "check_gradient": lambda fn: jaxpool.check_gradient(fn, X),
    "swap under jit": lambda fn: jax.jit(swap_pools(fn))(X),
    "hook under grad": lambda fn: jax.grad(both(fn))(X),
}


@pytest.mark.parametrize("tool", REFUSED)
def test_flax_refuses_a_change_to_a_module_that_is_closed_over(tool):
    model = Layers()
    before = snapshot(state_of(model))
    with pytest.raises(errors.TraceContextError):
        REFUSED[tool](lambda x: loss(model, x))
    assert_same(state_of(model), before)


class Block(nnx.Module):
    def __call__(self, x):
        with jax.named_scope("gate"):
            x = nnx.gelu(x)
        return pool(x)


class Net(nnx.Module):
    def __init__(self):
        self.blocks, self.last = nnx.List([Block(), Block()]), Block()

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return nnx.tanh(nnx.jit(lambda last, x: last(x))(self.last, x))


def test_a_path_names_the_module():
    model, seen = Net(), []
    blocks = [f"Net/blocks/{i}{end}" for i in (0, 1) for end in ("/gate", "", "")]
    # Inside a transform, it names the module that called the transform.
    wanted = [*blocks, "Net/gate", "Net", "Net", "Net"]
    for call in [(model, X), (loss, model, X), (lambda x: model(x), X), (swap_pools(model), X)]:
        assert [site.path for site in find_sites(*call)] == wanted
    rewrite_gradients(model, lambda site: seen.append(site.path), allow_empty=True)(X)
    assert seen == wanted
    assert find_sites(model.blocks[1], X)[-1].path == "Block"


def test_flax_still_has_what_a_twin_relies_on():
    assert not NoPytree._pytree__is_pytree and Layers._pytree__is_pytree
    # Flax copies a module through `vars`, so that is where a twin shows its wrappers.
    module = Block()
    vars(module)["extra"] = 1
    assert nnx.clone(module).extra == 1


@pytest.mark.parametrize("mode", quick_first(["jit", "grad", "inner jit"]))
@pytest.mark.parametrize("name", ["hijax", "refs"])
def test_jaxs_own_transforms_read_variables_that_are_closed_over(name, mode):
    def scenario(wrap):
        model = MODELS[name]()
        model.eval()
        inner = nnx.Sequential(model.linear, model.norm, pool)
        if mode == "inner jit":
            yield grad_of_sum(wrap(jax.jit(lambda x: inner(x))), X)
        else:
            call = functools.partial(loss, wrap(inner))
            yield (jax.jit if mode == "jit" else jax.grad)(call)(X)

    assert_harmless(scenario)


def test_a_comparison_changes_no_module(torch):
    norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), X[0]
    before = snapshot(state_of(norm))
    assert jaxpool.compare_with_torch(torch.nn.BatchNorm1d(3), norm, x)
    with pytest.raises(errors.TraceContextError):
        jaxpool.compare_with_torch(torch.nn.BatchNorm1d(3), lambda x: norm(x), x)
    assert_same(state_of(norm), before)
