"""Equinox under the tools, with each way of holding state that its documentation gives."""

import copy
import dataclasses
import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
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
from helpers import assert_close
from tiers import quick_first

from jaxpool import find_sites, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

KEY = jax.random.key(0)


def conv():
    return eqx.nn.Conv1d(4, 4, 1, key=KEY)


class Counter(eqx.nn.StatefulLayer):
    index: eqx.nn.StateIndex
    scale: jax.Array = eqx.field(converter=jnp.asarray)

    def __init__(self):
        self.index, self.scale = eqx.nn.StateIndex(jnp.zeros(())), 2.0

    def __call__(self, x, state, *, key=None):
        count = state.get(self.index) + 1
        return pool(x * self.scale) * count, state.set(self.index, count)


class Tied(eqx.Module):
    shared: eqx.nn.Shared

    def __init__(self):
        self.shared = eqx.nn.Shared((conv(), conv()), lambda p: p[1].weight, lambda p: p[0].weight)

    def __call__(self, x, *, key=None):
        first, second = self.shared()
        return second(pool(first(x)))


def before_a_pool(*layers):
    return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jax.nn.gelu), eqx.nn.MaxPool1d(3, 1, 1)])


MODELS = {
    "batch norm": lambda: before_a_pool(conv(), eqx.nn.BatchNorm(4, "batch", mode="batch")),
    "spectral norm": lambda: before_a_pool(eqx.nn.SpectralNorm(conv(), "weight", key=KEY)),
    "dropout": lambda: before_a_pool(conv(), eqx.nn.Dropout(0.5)),
    "counter": Counter,
    "tied": Tied,
}


def loss(model, state):
    def call(x, state):
        return eqx.nn.Sequential([model])(x, state, key=KEY)

    y, state = jax.vmap(call, (0, None), (0, None), "batch")(X, state)
    return jnp.sin(y).sum(), state


@crossed([("batch norm", "part", "grad")], name=MODELS, place=PLACES, mode=MODES)
def test_a_wrapped_module_is_the_bare_one(name, place, mode):
    call = {"eager": loss, "jit": eqx.filter_jit(loss), "grad": eqx.filter_grad(loss, has_aux=True)}

    def scenario(wrap):
        if place == "whole":
            model, state = eqx.nn.make_with_state(MODELS[name])()
            model = wrap(model)
        else:
            model, state = eqx.nn.make_with_state(
                lambda: eqx.nn.Sequential([wrap(MODELS[name]())])
            )()
        for each in (model, model, eqx.nn.inference_mode(model)):
            result, state = call[mode](each, state)
            yield result, state

    assert_harmless(scenario)


class Scaled(eqx.Module):
    scale: jax.Array
    power: int = eqx.field(static=True, default=1)

    def __call__(self, x):
        return pool(x * self.scale) ** self.power

    def fields(self):
        return [field.name for field in dataclasses.fields(self)]


def through_a_file(model):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, Scaled(jnp.full(3, 5.0)))
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, model)


COPIES = {
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "tree_at": lambda model: eqx.tree_at(lambda model: model.scale, model, -model.scale),
    "replace": lambda model: dataclasses.replace(model, power=2),
    "partition": lambda model: eqx.combine(*eqx.partition(model, eqx.is_array)),
    "updates": lambda model: eqx.apply_updates(model, model),
    "file": through_a_file,
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_and_files_are_the_bare_modules(how):
    def scenario(wrap):
        model, file = COPIES[how](wrap(Scaled(jnp.ones(3)))), io.BytesIO()
        assert is_swapped(model, X) == (wrap is both) and isinstance(model, Scaled)
        eqx.tree_serialise_leaves(file, model)
        yield model, model(X), file.getvalue(), repr(model), model.fields()

    assert_harmless(scenario)


def test_a_sequential_has_its_length_and_layers_and_takes_plain_jit():
    model = before_a_pool(conv())
    twin = both(model)
    assert len(twin) == 3 and twin[0] is model[0] and len(twin[1:]) == 2
    assert list(twin) == list(model)
    assert_close(jax.jit(twin)(X[0]), model(X[0]))


def test_twins_that_are_wrapped_alike_share_a_compiled_function():
    traces = []
    call = eqx.filter_jit(lambda model: traces.append(model(X)))
    for ties in ("first", "first", "split"):
        call(swap_pools(Scaled(jnp.ones(3)), ties=ties))
    assert len(traces) == 2


@pytest.mark.parametrize("inner", [eqx.filter_jit, eqx.filter_vmap, lambda model: model.__call__])
def test_a_transformed_module_is_wrapped_as_a_pytree(inner):
    def scenario(wrap):
        model = wrap(eqx.Partial(inner(Scaled(jnp.ones(3)))))
        yield jax.tree.leaves(eqx.filter_grad(lambda model: model(X).sum())(model)), model(X)

    assert_harmless(scenario)


@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.parametrize("look", quick_first(list(LOOKS)))
def test_a_look_uses_up_no_state(look, is_closed_over):
    model, state = eqx.nn.make_with_state(Counter)()
    before = snapshot(state)
    if is_closed_over:
        LOOKS[look](lambda x: model(x, state)[0].sum(), X)
    else:
        LOOKS[look](lambda x, state: model(x, state)[0].sum(), X, state)
    assert_same(state, before)


def test_a_path_names_the_module():
    model, seen = eqx.nn.Sequential([conv(), before_a_pool()]), []
    wanted = ["Sequential/layers/1/layers/0", "Sequential/layers/1/layers/1"]
    for call in [
        (model, X[0]),
        (jax.vmap(model), X),
        (lambda m: jax.vmap(m)(X), swap_pools(model)),
    ]:
        assert [site.path for site in find_sites(*call)] == wanted
    rewrite_gradients(jax.vmap(model), lambda site: seen.append(site.path), allow_empty=True)(X)
    assert seen == wanted


def test_equinox_still_uses_a_state_up_by_changing_its_attributes():
    model, state = eqx.nn.make_with_state(Counter)()
    before = dict(vars(state))
    model(X, state)
    with pytest.raises(ValueError, match="old state"):
        state.get(model.index)
    vars(state).update(before)
    assert state.get(model.index) == 0
