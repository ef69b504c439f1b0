"""Conversions of the models that people have. As `onnx_cases.py`, this runs in its own process."""

import functools
import importlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import normal
from jax import lax
from networks import ResNet
from onnx_cases import ROOT, assert_same, operators, runner, spec
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool.onnx import to_onnx

pytestmark = pytest.mark.usefixtures("quick_compiler")


def in_linen(request):
    class CNN(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.max_pool(linen.relu(linen.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
            x = linen.relu(linen.Conv(6, (3, 3))(x))
            x = linen.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
            return linen.Dense(5)(x.reshape((x.shape[0], -1)))

    return functools.partial(CNN().apply, CNN().init(jax.random.key(0), normal((1, 12, 12, 3))))


def in_nnx(request):
    class CNN(nnx.Module):
        def __init__(self, rngs):
            self.conv1, self.conv2 = (nnx.Conv(n, 4, (3, 3), rngs=rngs) for n in (3, 4))
            self.avg_pool = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))
            self.linear = nnx.Linear(36, 5, rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.relu(self.conv1(x)), (3, 3), (2, 2), "SAME")
            x = self.avg_pool(nnx.relu(self.conv2(x)))
            return self.linear(x.reshape(x.shape[0], -1))

    return CNN(nnx.Rngs(0))


def in_equinox(request):
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        eqx.nn.Conv2d(3, 4, kernel_size=3, key=keys[0]),
        eqx.nn.MaxPool2d(kernel_size=2),
        jax.nn.relu,
        eqx.nn.Conv2d(4, 4, kernel_size=2, key=keys[1]),
        eqx.nn.AvgPool2d(2, 2),
        jnp.ravel,
        eqx.nn.Linear(64, 5, key=keys[2]),
    ]
    return jax.vmap(lambda x: functools.reduce(lambda x, f: f(x), layers, x.transpose(2, 0, 1)))


def in_keras(request):
    keras = request.getfixturevalue("keras")
    layers = [
        keras.layers.Conv2D(4, kernel_size=(3, 3), activation="relu"),
        keras.layers.MaxPooling2D(pool_size=(2, 2)),
        keras.layers.Conv2D(6, kernel_size=(2, 2), activation="relu"),
        keras.layers.AveragePooling2D(pool_size=(2, 2)),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(5, activation="softmax"),
    ]
    return keras.Sequential([keras.Input((12, 12, 3)), *layers])


@pytest.mark.parametrize("wrap", quick_first([lambda model: model, jaxpool.swap_pools]))
@pytest.mark.parametrize("build", quick_first([in_linen, in_nnx, in_equinox, in_keras]))
def test_a_cnn_of_each_library_has_native_pools(build, wrap, request):
    model, x = build(request), normal((3, 12, 12, 3))
    converted = to_onnx(wrap(model), [("B", 12, 12, 3)])
    assert operators(converted)["MaxPool"] == operators(converted)["AveragePool"] == 1
    assert_same(runner(converted)(x), model(x), atol=1e-5)


@pytest.mark.parametrize(("divisor", "nodes"), [(4, []), (5, ["Mul", "Div"])])
def test_flaxs_average_is_one_node(divisor, nodes):
    def pool(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID") / divisor

    model, x = to_onnx(pool, [("B", 2, 4, 4)]), normal((3, 2, 4, 4))
    assert [node.op_type for node in model.graph.node] == ["AveragePool", *nodes]
    assert_same(runner(model)(x), pool(x))


@slow
def test_flaxs_resnet_converts():
    x = normal((2, 16, 16, 3))
    network = ResNet(is_training=False)
    variables = jax.tree.map(lambda a: a + 0.02, jax.jit(network.init)(jax.random.key(0), x))
    model = functools.partial(network.apply, variables)
    converted = to_onnx(model, [("B", 16, 16, 3)])
    assert operators(converted)["MaxPool"] == 1
    assert_same(runner(converted)(x), jax.jit(model)(x), atol=1e-4)


def windows(start, merge, *geometry):
    return lambda x: lax.reduce_window(x, start, merge, *geometry)


def three_pools(x):
    for _ in range(3):
        x = linen.max_pool(x, (3, 3), (2, 2), "SAME")
        x = linen.avg_pool(x, (2, 2), (1, 1), [(1, 0), (0, 1)])
    return x


# Each with the native nodes that it should have.
FOREIGN = {
    "max": (lambda x: linen.max_pool(x, (3, 2), (2, 2)), 1),
    "max, same": (lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"), 1),
    "min": (lambda x: linen.pooling.min_pool(x, (2, 2)), 1),
    "average, same": (lambda x: nnx.avg_pool(x, (3, 3), (2, 2), "SAME"), 1),
    "uncounted": (lambda x: nnx.avg_pool(x, (3, 3), (1, 1), "SAME", False), 2),
    "jitted": (jax.jit(lambda x: linen.max_pool(x, (2, 2), (2, 2))), 1),
    "dilated": (windows(0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID", None, (1, 2, 1, 1)), 1),
    "by jnp": (
        windows(-jnp.inf, lambda a, b: jnp.maximum(a, b), (1, 2, 2, 1), (1,) * 4, "SAME"),
        1,
    ),
    "unbatched": (jax.vmap(lambda x: linen.max_pool(x, (2, 2), (2, 2))), 1),
    "three pools": (three_pools, 6),
}


@pytest.mark.parametrize("name", quick_only(FOREIGN, ["max, same"]))
def test_another_librarys_pool_is_native_at_any_size(name):
    pool, count = FOREIGN[name]
    model = to_onnx(pool, [("B", "H", "W", 2)])
    assert operators(model)["MaxPool"] + operators(model)["AveragePool"] == count
    for x in (normal((2, 9, 12, 2)), normal((1, 10, 7, 2))):
        assert_same(runner(model)(x), pool(x))


@slow
@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (windows(0.0, lax.max, (1, 2, 2), (1, 2, 1), "SAME"), "float32"),
        (windows(1.0, lax.mul, (1, 3, 1), (1, 2, 1), "SAME"), "float32"),
        (windows(0.0, lax.add, (1, 2, 1), (1, 1, 1), [(0, 0), (-1, 3), (0, 0)]), "float32"),
        (windows(-np.inf, lax.max, (1, 2, 1), (1, 1, 1), [(0, 0), (2, 0), (0, 0)]), "float32"),
        (windows(0, lax.add, (1, 3, 2), (1, 1, 1), "VALID"), "int32"),
    ],
    ids=["floor", "product", "crop", "only padding", "integers"],
)
def test_a_reduce_window_that_onnx_lacks_is_ordinary_operations(pool, dtype):
    x = (3 * normal((2, 5, 4))).astype(dtype)
    assert_same(
        runner(to_onnx(pool, [spec(jax.export.symbolic_shape("B, 5, 4"), dtype)]))(x), pool(x)
    )


@slow
def test_the_graph_example_takes_any_number_of_nodes_and_edges(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("graph_attention")
    network = example.Network(nnx.Rngs(0))

    def model(*arrays):
        return network(example.Batch(*arrays, labels=None))

    edges, nodes = (spec((length,), "int32") for length in "EN")
    run = runner(to_onnx(model, [("N", example.COLOURS + 1), edges, edges, nodes]))
    padded = example.make_batch(np.random.default_rng(0))[:4]
    count = (padded[3] >= 0).sum()
    bare = [a[:n] for a, n in zip(padded, [count, 3 * count, 3 * count, count], strict=True)]
    for arrays in (padded, bare):
        assert_same(run(*arrays), jax.jit(model)(*arrays), atol=1e-5)
