"""Keras under the tools, with each way of holding state that its guides give."""

import copy
import importlib
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harmless import (
    LOOKS,
    PLACES,
    X,
    asked,
    assert_harmless,
    assert_same,
    bare,
    both,
    crossed,
    is_swapped,
    pool,
    snapshot,
)
from helpers import assert_close
from tiers import slow

import jaxpool
from jaxpool import rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

# Its last step is padding.
PADDED = X * (np.arange(4) < 3)[:, None].astype(np.float32)
TARGET = np.ones((2, 1), np.float32)


@pytest.fixture(scope="module")
def blocks(keras):
    layers, l2 = keras.layers, keras.regularizers.L2

    @keras.saving.register_keras_serializable("tests")
    class Pool(keras.Layer):
        """It passes a mask on, and has a weight, a counter, a stream and a loss."""

        def __init__(self, **options):
            super().__init__(**options)
            self.supports_masking, self.seeds = True, keras.random.SeedGenerator(0)

        def build(self, shape):
            self.scale = self.add_weight(shape=shape[-1:], initializer="ones", regularizer=l2())
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x, training=False, mask=None):
            if training:
                self.count.assign_add(1)
                x = keras.random.dropout(x, 0.5, seed=self.seeds)
            self.add_loss(jnp.square(x if mask is None else x * mask[..., None]).mean())
            return pool(x * self.scale)

        def compute_output_shape(self, shape):
            return shape

        def get_config(self):
            regularizer = keras.regularizers.serialize(self.activity_regularizer)
            return {"name": self.name, "activity_regularizer": regularizer}

    @keras.saving.register_keras_serializable("tests")
    class Subclassed(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.norm, self.pool = layers.BatchNormalization(), Pool()

        def build(self, shape):
            self.norm.build(shape)
            self.pool.build(shape)

        def call(self, x):
            return self.pool(self.norm(x))

    def usual():
        dense = layers.Dense(3, kernel_regularizer=l2(), activity_regularizer=l2())
        return [
            dense,
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.MaxPool1D(3, 1, "same"),
        ]

    def functional():
        x = keras.Input(X.shape[1:])
        return keras.Model(x, x + keras.Sequential(usual())(x))

    return {
        "sequential": lambda: keras.Sequential(usual()),
        "functional": functional,
        "subclassed": Subclassed,
        "layer": lambda: Pool(activity_regularizer=l2()),
        "masking": lambda: keras.Sequential([layers.Masking(), Pool()]),
        "stateful": lambda: keras.Sequential(
            [layers.GRU(3, return_sequences=True, stateful=True), Pool()]
        ),
        "mixed precision": lambda: Pool(dtype="mixed_bfloat16"),
    }


NAMES = [
    "sequential",
    "functional",
    "subclassed",
    "layer",
    "masking",
    "stateful",
    "mixed precision",
]


def around(keras, block):
    """Its mean leaves out what is masked."""
    head = keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)
    return keras.Sequential([keras.Input(batch_shape=X.shape), block, *head])


def made(keras, blocks, name):
    keras.utils.set_random_seed(0)
    return blocks[name]()


def values(variables):
    return [variable.value for variable in variables]


@crossed([], name=NAMES, place=PLACES, mode=["eager", "jit", "grad", "fit"])
def test_a_wrapped_layer_is_the_bare_one(keras, blocks, name, place, mode):
    def scenario(wrap):
        original = made(keras, blocks, name)
        model = around(keras, wrap(original)) if place == "part" else wrap(original)
        if mode == "fit" and place == "whole":
            model = wrap(around(keras, original))
        y = model(PADDED)
        yield y, getattr(y, "_keras_mask", None), model.losses

        def loss(learned, rest):
            y, rest, losses = model.stateless_call(
                learned, rest, PADDED, training=True, return_losses=True
            )
            return jnp.sin(y).sum() + sum(losses), (rest, losses)

        if mode == "fit":
            model.compile("sgd", "mse", metrics=["mae"])
            yield model.fit(PADDED, TARGET, epochs=2, shuffle=False, verbose=0).history
            yield model.evaluate(PADDED, TARGET, verbose=0), model.predict(PADDED, verbose=0)
        rest = values(model.non_trainable_variables)
        for _ in range(2 * (mode != "fit")):
            if mode == "eager":
                yield model(PADDED, training=True), model.losses, original.losses
            else:
                call = jax.jit(loss) if mode == "jit" else jax.grad(loss, has_aux=True)
                result, (rest, losses) = call(values(model.trainable_variables), rest)
                yield result, rest, losses
        yield values(model.variables), values(original.variables)

    assert_harmless(scenario)


@slow
def test_a_mask_leaves_a_wrapped_block(keras, blocks):
    x = np.float32([3, 3, 0, 0]).reshape(1, 4, 1)
    y = swap_pools(blocks["masking"]())(x)
    assert_close(keras.layers.GlobalAveragePooling1D()(y), [[3]])


@crossed([], name=["sequential", "functional", "subclassed", "layer"], place=PLACES)
def test_files_are_the_bare_models(keras, blocks, name, place, tmp_path):
    def build(wrap, seed):
        keras.utils.set_random_seed(seed)
        block = blocks[name]()
        model = around(keras, wrap(block)) if place == "part" else wrap(around(keras, block))
        model.set_weights([weight + seed for weight in model.get_weights()])
        return model

    for writer, reader in [(both, bare), (bare, both)]:
        written, read = build(writer, 1), build(reader, 2)
        written.save_weights(tmp_path / "model.weights.h5")
        read.load_weights(tmp_path / "model.weights.h5")
        assert_same(read.get_weights(), written.get_weights())
    written = build(both, 1)
    written.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert is_swapped(written, X) and not is_swapped(loaded, X)
    assert [type(layer) for layer in loaded.layers] == [
        type(each) for each in build(bare, 1).layers
    ]
    assert_close(loaded(X), written(X))


@slow
@pytest.mark.parametrize(
    "how", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_has_its_own_weights_and_stays_wrapped(keras, blocks, how):
    model = both(around(keras, made(keras, blocks, "sequential")))
    copied = how(model)
    assert is_swapped(copied, X) and copied.weights[0] is not model.weights[0]
    assert_close(copied(X), model(X))


@slow
def test_it_works_in_time_distributed_and_as_a_shared_layer(keras, blocks):
    def scenario(wrap):
        block, steps = made(keras, blocks, "layer"), keras.Input((1, *X.shape[1:]))
        each_step = keras.layers.TimeDistributed(wrap(keras.layers.MaxPool1D(3, 1, "same")))
        x = each_step(steps)[:, 0]
        model = keras.Model(steps, wrap(block)(x) + wrap(block)(-x))
        yield model(X[:, None]), model.losses, model.get_weights()

    assert_harmless(scenario)


@slow
@pytest.mark.parametrize("first", ["original", "twin"])
def test_each_has_its_own_compiled_functions(keras, first):
    layers = [keras.Input((1,)), keras.layers.Dense(1, "relu", False, "ones")]
    original = keras.Sequential(layers)
    blocked = rewrite_gradients(original, lambda site: lambda grad, *_: 0 * grad)
    models = {"original": original, "twin": blocked}

    def moves(model):
        before = original.get_weights()[0].item()
        model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))
        return before - original.get_weights()[0].item()

    models[first].compile(keras.optimizers.SGD(0.125), "mae")
    order = [first, *(set(models) - {first})]
    assert {name: moves(models[name]) for name in order} == {"original": 0.125, "twin": 0}
    # Compiling either one again drops the functions of both.
    models[order[1]].compile(keras.optimizers.SGD(0.25), "mae")
    assert original.train_function is blocked.train_function is None
    assert moves(original) == 0.25


@slow
def _copiers(keras):
    """Each makes Keras copy something that `wrap` has wrapped."""
    layers, clone = keras.layers, keras.models.clone_model

    def sequential(*inside):
        return keras.Sequential([keras.Input(X.shape[1:]), *inside])

    def functional(layer):
        x = keras.Input(X.shape[1:])
        return keras.Model(x, layer(x))

    return {
        "bidirectional": lambda wrap: layers.Bidirectional(wrap(layers.GRU(2))),
        "bidirectional cell": lambda wrap: layers.Bidirectional(
            layers.RNN(wrap(layers.GRUCell(2)))
        ),
        "layer": lambda wrap: clone(functional(wrap(layers.ReLU()))),
        "nested layer": lambda wrap: clone(sequential(sequential(wrap(layers.ReLU())))),
        "block": lambda wrap: clone(sequential(wrap(sequential(layers.ReLU()))), recursive=True),
        "sequential": lambda wrap: clone(wrap(sequential(layers.ReLU()))),
        "functional": lambda wrap: clone(wrap(functional(layers.ReLU()))),
    }


def _tripled(layer):
    return rewrite_gradients(layer, lambda site: lambda grad, *_: 3 * grad)


def test_a_copy_that_would_lose_a_change_to_the_gradients_is_refused(keras):
    for name, copied in _copiers(keras).items():
        mend = "wrap the Bidirectional" if "bidirectional" in name else "wrap the clone"
        for wrap in (_tripled, lambda layer: swap_pools(layer, ties="split", allow_empty=True)):
            with pytest.raises(ValueError, match=mend):
                copied(wrap)
        # This one changes no gradient, so its copy gives the same results.
        assert isinstance(copied(lambda layer: swap_pools(layer, allow_empty=True)), keras.Layer)


def test_what_the_refusal_advises_keeps_the_hook(keras):
    def gradient(layer, x):
        return jax.grad(lambda x: layer(x).sum())(x)

    recurrent, one_step = keras.layers.Bidirectional(keras.layers.SimpleRNN(2)), X[:, :1]
    recurrent(one_step)
    assert_close(gradient(_tripled(recurrent), one_step), 3 * gradient(recurrent, one_step))
    model = keras.Sequential([keras.Input(X.shape[1:]), _tripled(keras.layers.ReLU())])
    sharing = keras.models.clone_model(model, clone_function=lambda layer: layer)
    assert_close(gradient(sharing, X), 3 * (X > 0))


def test_a_loss_that_keras_would_count_twice_is_refused(keras, blocks):
    class Siamese(keras.Model):
        def __init__(self, left, right):
            super().__init__()
            self.left, self.right = left, right

        def call(self, x):
            return self.left(x) + self.right(x)

    block = blocks["layer"]()
    with pytest.raises(ValueError, match="count that loss twice"):
        Siamese(block, swap_pools(block))(X)


@slow
@pytest.mark.parametrize("method", ["stateless_call", "call"])
def test_a_method_that_was_wrapped_by_itself_is_used(keras, blocks, method):
    def scenario(wrap):
        model = around(keras, made(keras, blocks, "sequential"))
        setattr(model, method, wrap(getattr(model, method)))
        model.compile("sgd", "mse")
        yield model.fit(X, TARGET, shuffle=False, verbose=0).history, model.get_weights()
        asked.clear()
        yield wrap(model)(X)

    assert_harmless(scenario)


@crossed([], name=["sequential", "layer", "stateful"], look=[*LOOKS, "check_gradient"])
def test_a_look_changes_no_variable_and_no_loss(keras, blocks, name, look):
    model = around(keras, made(keras, blocks, name))

    def loss(x):
        return model(x, training=True).sum() + sum(model.losses)

    model(X)
    before = snapshot((values(model.variables), model.losses))
    result = getattr(jaxpool, look)(loss, X)
    assert_same((values(model.variables), model.losses), before)
    if look == "gradient_report":
        assert_close(result.loss, loss(X))


@slow
def test_a_look_may_build_a_model(keras, blocks):
    model = made(keras, blocks, "sequential")
    assert is_swapped(swap_pools(model), X)
    assert len(model.get_weights()) == 6 and np.isfinite(model(X)).all()


def test_keras_still_has_what_the_tools_rely_on(keras, blocks):
    def private(module):
        return importlib.import_module(f"keras.src.{module}")

    layer, dense = blocks["layer"](), keras.layers.Dense
    assert private("api_export").REGISTERED_OBJS_TO_NAMES[dense] == "keras.layers.Dense"
    assert private("saving.object_registration").GLOBAL_CUSTOM_NAMES[type(layer)] == "tests>Pool"

    class Probe(keras.Model):
        def call(self, x):
            running = private("backend.common.global_state").get_global_attribute(
                "current_call_ctx"
            )
            assert running.entry_layer._flatten_layers() == [self]
            self.add_loss(x)
            return x

    model = Probe()
    model.build(())
    model(jnp.float32(2))
    assert model._losses == [2] and model._loss_ids == set()
    assert keras.Variable(1.0)._value == 1
    configs = [model.compile() or model._compile_config for _ in range(2)]
    assert configs[0] is not configs[1]
    assert {"train_function", "test_function", "predict_function"} <= set(vars(model))


@slow
def test_a_layer_that_is_an_nnx_module_too_is_hooked_in_fit(keras, tmp_path):
    script = """
import jaxpool, keras, numpy as np
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "relu", False, "ones")])
doubled = jaxpool.rewrite_gradients(model, lambda site: lambda grad, *_: 2 * grad)
doubled.compile(keras.optimizers.SGD(0.125), "mae")
doubled.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
print(model.get_weights()[0].item())
try:
    keras.models.clone_model(doubled)
except ValueError as error:
    print("wrap the clone" in str(error))
"""
    settings = {"KERAS_BACKEND": "jax", "KERAS_NNX_ENABLED": "true", "KERAS_HOME": str(tmp_path)}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=os.environ | settings, text=True) == "0.75\nTrue\n"
