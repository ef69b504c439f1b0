"""Flax Linen under the tools, with each way of holding state that its guides give."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import ids, serialization
from flax import linen as nn
from harmless import (
    LOOKS,
    MODES,
    X,
    assert_harmless,
    assert_same,
    bare,
    both,
    crossed,
    is_swapped,
    pool,
)
from helpers import assert_close
from tiers import quick_first

from jaxpool import rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

RNGS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


class Compact(nn.Module):
    """Parameters, batch statistics, a random stream, a counter, and what it sows and perturbs."""

    @nn.compact
    def __call__(self, x):
        count = self.variable("counts", "calls", jnp.zeros, ())
        count.value += 1
        x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(nn.Dense(3)(x)))
        self.sow("intermediates", "x", x)
        return pool(self.perturb("before", x))


class Setup(nn.Module):
    def setup(self):
        self.inner = Compact()
        self.ramp = jnp.arange(3.0) * self.param("slope", nn.initializers.normal(), ())

    def __call__(self, x):
        return self.inner(x + self.ramp)


class Decoding(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(1, decode=True, name="attention")
        is_new = not self.has_variable("cache", "attention")
        return pool(x + attention(x if is_new else x[:, :1]))


class _Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return pool(nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(x))), None


class Lifted(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes, streams = {"params": 0, "batch_stats": 0}, dict.fromkeys(RNGS, True)
        x, _ = nn.scan(nn.remat(_Step), variable_axes=axes, split_rngs=streams, length=2)()(x, None)
        return nn.jit(_Step)()(x, None)[0]


class Siamese(nn.Module):
    left: nn.Module
    right: nn.Module

    def __call__(self, x):
        return self.left(x) + self.right(-x)


def placed(place, cls, wrap):
    class InCompact(nn.Module):
        @nn.compact
        def __call__(self, x):
            part = cls()
            return wrap(part if place == "compact" else lambda x: part(x))(part(x))

    class InSetup(nn.Module):
        def setup(self):
            part = cls()
            self.first, self.second = wrap(part), part

        def __call__(self, x):
            return self.second(self.first(x))

    if place == "whole":
        return wrap(cls())
    if place == "shared field":
        part = cls()
        return Siamese(wrap(part), wrap(part))
    return InSetup() if place == "setup" else InCompact()


MODELS = {cls.__name__: cls for cls in (Compact, Setup, Decoding, Lifted)}


@crossed(
    [("Compact", "shared field", "eager"), ("Setup", "setup", "grad")],
    name=MODELS,
    place=["whole", "shared field", "setup", "compact", "closure"],
    mode=MODES,
)
def test_a_wrapped_module_is_the_bare_one(name, place, mode):
    def scenario(wrap):
        model = placed(place, MODELS[name], wrap)

        def loss(learned, rest):
            options = {"rngs": RNGS, "mutable": nn.DenyList(list(learned))}
            y, state = model.apply(learned | rest, X, **options, capture_intermediates=True)
            return jnp.sin(y).sum(), state

        call = {"eager": loss, "jit": jax.jit(loss), "grad": jax.grad(loss, has_aux=True)}[mode]
        state = model.init(RNGS, X)
        yield state
        learned = {key: state.pop(key) for key in ("params", "perturbations") if key in state}
        for _ in range(2):
            result, state = call(learned, state)
            yield result, state

    assert_harmless(scenario)


class Pooled(nn.Module):
    features: int = 3

    @nn.compact
    def __call__(self, x):
        return pool(nn.Dense(self.features)(x))


COPIES = {
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "clone": lambda model: model.clone(),
    "copy": lambda model: model.copy(),
}


@pytest.mark.parametrize("how", quick_first(list(COPIES)))
def test_copies_and_files_are_the_bare_modules(how):
    def scenario(wrap):
        part = Pooled()
        model = COPIES[how](Siamese(wrap(part), wrap(part)))
        variables = model.init(RNGS, X)
        assert is_swapped(model.apply, variables, X) == (wrap is both)
        yield variables, serialization.to_bytes(variables), repr(model)

    assert_harmless(scenario)


def test_a_shallow_copy_has_its_own_attributes():
    module = nn.Sequential([pool])
    copied = copy.copy(both(module))
    object.__setattr__(copied, "name", "copied")
    assert module.name is None and is_swapped(functools.partial(copied.apply, {}), X)


def test_a_bound_module_keeps_its_attributes_and_methods():
    variables = Setup().init(RNGS, X)

    def scenario(wrap):
        model = wrap(Setup().bind(variables, rngs=RNGS, mutable=True))
        yield model(X), model(X), model.ramp, model.variables, model.unbind()[1]

    assert_harmless(scenario)


def doubling(site):
    return lambda grad, *_: 2 * grad


@pytest.mark.parametrize("other", [bare, lambda part: rewrite_gradients(part, doubling)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_field_that_is_wrapped_in_two_ways_is_refused(other, order):
    part = Pooled()
    with pytest.raises(ValueError, match="A shared Pooled is wrapped in two ways"):
        Siamese(*[swap_pools(part), other(part)][::order]).init(RNGS, X)


@pytest.mark.parametrize("place", ["setup", "compact"])
def test_elsewhere_each_use_of_a_shared_module_has_its_own_wrapper(place):
    class Relu(nn.Module):
        def __call__(self, x):
            return nn.relu(x)

    model = placed(place, Relu, lambda part: rewrite_gradients(part, doubling))
    assert_close(jax.grad(lambda x: model.apply({}, x).sum())(X), 2 * (X > 0))


@crossed([("Setup", "gradient_report")], name=["Compact", "Setup"], look=LOOKS)
def test_a_look_inside_a_module_changes_nothing(name, look):
    class Outer(nn.Module):
        looks: bool

        @nn.compact
        def __call__(self, x):
            part = MODELS[name]()

            def rest(x):
                scale = self.param("scale", nn.initializers.normal(), ())
                return scale * nn.Dense(1)(part(x)).sum()

            for _ in range(self.looks):
                LOOKS[look](rest, x)
                LOOKS[look](lambda x: Compact(name="unused")(x).sum(), x)
            return rest(x)

    def results(model):
        y, variables = model.init_with_output(RNGS, X)
        return y, variables

    assert_same(results(Outer(True)), results(Outer(False)))


@pytest.mark.parametrize("look", quick_first(list(LOOKS)))
def test_a_look_changes_no_bound_module(look):
    variables = Setup().init(RNGS, X)
    bind = functools.partial(Setup().bind, variables, rngs=RNGS, mutable=True)
    looked_at, fresh = bind(), bind()
    LOOKS[look](lambda x: looked_at(x).sum(), X)
    assert_same(looked_at.variables, variables)
    assert_same((looked_at(X), looked_at.variables), (fresh(X), fresh.variables))


def test_linen_still_has_what_the_tools_rely_on():
    assert isinstance(vars(Pooled())["_id"], ids.FlaxId) and ids.FlaxId(3).id == 3

    class Probe(nn.Module):
        @nn.compact
        def __call__(self):
            child, _ = Pooled(), self.make_rng("params")
            assert nn.module._context.module_stack[-1] is self
            assert self._state.autoname_cursor == {"Pooled": 1}
            assert self._state.children == {"Pooled_0": child}
            assert "Pooled_0" in self.scope.reservations and self.scope.rng_counters["params"] == 1
            assert self.scope.trace_level == jax.extend.core.get_opaque_trace_state()
            self.put_variable("state", "a", 1)
            return self.scope._variables

    assert Probe().init_with_output(RNGS)[0] == {"state": {"a": 1}}
