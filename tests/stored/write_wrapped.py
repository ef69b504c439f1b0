"""Wrapped models as users store them, and the script that wrote `format_3/`.

That was commit 6a11cc8, with JAX 0.10.2, Flax 0.12.8, Equinox 0.13.8 and Keras 3.16.0. Never write
it again; a new format gets a new directory. In `tests/`, with `KERAS_BACKEND=jax`:
`python -c "from stored.write_wrapped import write; write('DIRECTORY')"`.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jaxpool
import jaxpool.nnx
from jaxpool._stored import FirstDifference

# Every window of two holds a tie.
X = np.float32([1, 1, 2, 2]).reshape(1, 4, 1)


def network(x, scale=1.0):
    """Under the default kinds of 6a11cc8, the ReLU is site 0 and the pool is site 1."""
    return linen.max_pool(jax.nn.relu(jnp.tanh(x * scale)), (2,), (2,))


class NNXModel(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.float32(0.5))

    def __call__(self, x):
        return network(x, self.scale[...])


class LinenModel(linen.Module):
    scale: float = 0.5

    def __call__(self, x):
        return network(x, self.scale)


class EquinoxModel(eqx.Module):
    scale: jax.Array

    def __call__(self, x):
        return network(x, self.scale)


def function(x):
    return network(x, 0.5)


def keras_block(keras):
    scale = keras.layers.Dense(1, "tanh", False, keras.initializers.Constant(0.5))
    layers = [scale, keras.layers.ReLU(), keras.layers.MaxPooling1D()]
    return keras.Sequential([keras.Input((4, 1)), *layers])


def is_site_1(site):
    return site.index == 1


def tripling(grad_input, grad_output, x):
    return 3 * grad_input


def tripling_site_1(site):
    return tripling if is_site_1(site) else None


def wrapped_in_each_way(model):
    swapped = jaxpool.swap_pools(model, ties="split", select=is_site_1)
    return {
        "swap": swapped,
        "rewrite": jaxpool.rewrite_gradients(model, tripling_site_1),
        "both": jaxpool.rewrite_gradients(swapped, tripling_site_1),
        "plain": jaxpool.as_plain_jax(model),
    }


def models():
    return {
        "function": function,
        "nnx": NNXModel(),
        "linen": LinenModel(),
        "equinox": EquinoxModel(jnp.float32(0.5)),
        "pytree": jax.tree_util.Partial(network, scale=jnp.float32(0.5)),
    }


def half_dead(x):
    return jax.nn.relu(x + jnp.array([9.0, -9.0])).sum()


def results():
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(32, 2)
    report, layer = jaxpool.gradient_report(half_dead, x), jaxpool.nnx.MaxPool((2,))
    first = FirstDifference("stem", "conv2d", "model.py:4")
    return {
        "report": report,
        "summary": report.summary(),
        "finding": report.findings()[0],
        "saved": jaxpool.saved_for_backward(half_dead, x),
        "comparison": jaxpool.Comparison("values", "They part at the stem.", first),
        "layer gradients": jaxpool.nnx.layer_gradients(lambda layer: layer(X).sum(), layer),
        "hooked layer": jaxpool.nnx.with_backward_hook(layer, tripling),
        "nnx graph": nnx.split(wrapped_in_each_way(NNXModel())["both"]),
        "functions": {n: getattr(jaxpool, n) for n in jaxpool.__all__ if n != "reference"},
    }


def keras_model(keras, wrap, seed):
    """Of its four blocks, the second and the last are wrapped; the last one twice."""
    keras.utils.set_random_seed(seed)
    layers = keras.layers

    def block():
        return keras.Sequential([layers.Dense(2), layers.BatchNormalization(), layers.MaxPool1D()])

    blocks = [block(), wrap(block()), block(), wrap(wrap(block()))]
    model = keras.Sequential([keras.Input((16, 1)), *blocks, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


KERAS_X = (np.arange(48, dtype=np.float32) * 37 % 23 / 8 - 1).reshape(3, 16, 1)


def write(directory):
    import keras

    directory = Path(directory).resolve()
    for name, model in (models() | {"keras": keras_block(keras)}).items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(wrapped_in_each_way(model)))
    (directory / "results.pickle").write_bytes(pickle.dumps(results()))

    model = keras_model(keras, jaxpool.swap_pools, seed=7)
    model.fit(KERAS_X, np.ones((3, 1, 1)), epochs=2, verbose=0)
    model.save_weights(directory / "model.weights.h5")
    state = [*model.get_weights(), *(v.numpy() for v in model.optimizer.variables)]
    np.savez_compressed(directory / "keras.npz", *state, output=model(KERAS_X))
