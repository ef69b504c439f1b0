import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, assert_pairs_close, f32, normal, tied
from table import FIRST_ROWS, MODE, SCORED_ROWS, UNWEIGHTED_ROWS

import jaxpool
import jaxpool.linen
import jaxpool.nnx
from jaxpool import reference

pytestmark = pytest.mark.usefixtures("quick_compiler")

# A softmax is no pool, and has no layer.
ROWS = {name: row for name, row in FIRST_ROWS.items() if name != "segment_softmax"}
X = tied((2, 6, 6, 3))
APIS = pytest.mark.parametrize("api", [jaxpool.nnx, jaxpool.linen], ids=["nnx", "linen"])


def call(layer, *args, **kwargs):
    if isinstance(layer, nnx.Module):
        return nnx.jit(lambda layer: layer(*args, **kwargs))(layer)
    return jax.jit(lambda layer: layer.apply({}, *args, **kwargs), static_argnums=0)(layer)


def layer_class(api, function):
    return {
        getattr(api, name)._function.__name__: getattr(api, name)
        for name in api.__all__
        if name[0].isupper()
    }[function]


def call_parameters(cls):
    return set(inspect.signature(cls.__call__).parameters)


@APIS
@pytest.mark.parametrize("name", ROWS | SCORED_ROWS | UNWEIGHTED_ROWS)
def test_a_layer_gives_the_references_result(api, name):
    row = (ROWS | SCORED_ROWS | UNWEIGHTED_ROWS)[name]
    cls = layer_class(api, row.function)
    arrays = row.draw(row.every_array, (2, 7, 7, 3))
    # As lists, which cannot be hashed, and so a layer must not keep.
    options = {k: list(v) if isinstance(v, tuple) else v for k, v in row.options.items()}
    per_call = {k: v for k, v in (options | arrays).items() if k in call_parameters(cls)}
    fields = {k: v for k, v in (options | arrays).items() if k not in per_call}
    got = call(cls(**fields), **per_call)
    assert_pairs_close(jax.tree.leaves(got), jax.tree.leaves(row.wanted(**arrays)))


@APIS
@pytest.mark.parametrize("function", [*ROWS, MODE.function])
def test_a_layer_takes_its_functions_arguments(api, function):
    def listed(fn, others):
        parameters = inspect.signature(fn).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name not in others]

    cls = layer_class(api, function)
    built_with = listed(cls.__init__, {"self", "learn_p", "rngs", "parent", "name"})
    assert built_with == listed(getattr(jaxpool, function), call_parameters(cls))


@APIS
def test_a_layer_hands_every_option_on_however_it_is_written(api):
    window = ([3, 2], np.array([2, 1]), [[1, 0], 1])
    options = {"dilation": np.int8(2), "ceil_mode": True, "pad_mode": "wrap", "axes": [2, 1]}
    got = call(api.GeMPool(*window, p=np.array([1.0, 2.0, 3.0]), eps=0.5, **options), X)
    assert_close(got, reference.gem_pool(X, *window, p=[1, 2, 3], eps=0.5, **options))


@APIS
def test_mode_layer(api):
    labels = X.astype(np.int8)
    got = call(api.ModePool(**MODE.options), labels, mask=labels != 0)
    assert_equal([got], MODE.wanted(x=labels, mask=labels != 0)[0])


@APIS
def test_unpool_layer(api):
    assert_equal(call(api.MaxUnpool(axes=0), f32([7]), np.array([1]), 3), [0, 7, 0])


def test_fractional_layers_draw_new_windows_for_each_call():
    x, arguments = normal((2, 12, 12, 3)), ((2, 2), (7, 7))
    layer = jaxpool.nnx.FractionalMaxPool(*arguments, rngs=nnx.Rngs(0))
    assert (call(layer, x) != call(layer, x)).any()
    module = jaxpool.linen.FractionalMaxPool(*arguments)
    first, second = (module.apply({}, x, rngs={"pooling": jax.random.key(i)}) for i in range(2))
    assert (first != second).any()
    key = jax.random.key(5)
    wanted = jaxpool.fractional_max_pool(key, x, *arguments)
    assert_equal([layer(x, key=key), module.apply({}, x, key=key)], [wanted, wanted])
    with pytest.raises(ValueError, match="rngs"):
        jaxpool.nnx.FractionalMaxPool(*arguments)(x)


@pytest.mark.parametrize("name", ["LpPool", "GeMPool", "GlobalGeMPool"])
def test_a_learned_p_is_stored_as_itself_in_float32_under_the_name_p(name):
    module = getattr(jaxpool.linen, name)((1, 2), p=4, learn_p=True)
    layer = getattr(jaxpool.nnx, name)((1, 2), p=4, learn_p=True)
    for stored in (
        module.init(jax.random.key(0), X)["params"],
        nnx.to_pure_dict(nnx.state(layer, nnx.Param)),
    ):
        assert stored == {"p": 4}
        assert stored["p"].dtype == jnp.float32
    with pytest.raises(ValueError, match="p must be finite"):
        getattr(jaxpool.nnx, name)((1, 2), p=np.inf, learn_p=True)


def test_a_segment_gem_learns_p_in_either_api():
    x, ids = np.abs(normal((6, 2))), np.array([0, 1, 0, -1, 1, 1])
    high, low = (reference.segment_gem_pool(x, ids, 3, p=3 + h).sum() for h in (1e-6, -1e-6))
    module, layer = (api.SegmentGeMPool(3, learn_p=True) for api in (jaxpool.linen, jaxpool.nnx))
    variables = module.init(jax.random.key(0), x, ids)
    by_linen = jax.grad(lambda v: module.apply(v, x, ids).sum())(variables)["params"]["p"]
    by_nnx = nnx.grad(lambda layer: layer(x, ids).sum())(layer)["p"][...]
    assert_close([by_linen, by_nnx], (high - low) / 2e-6)


def test_p_is_learned_across_a_checkpoint(tmp_path):
    target = reference.lp_pool(X, (2, 2), p=3).astype(np.float32)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: ((layer(X) - target) ** 2).mean())(layer))

    def train(layer, steps):
        optimizer = nnx.Optimizer(layer, optax.sgd(2.0), wrt=nnx.Param)
        for _ in range(steps):
            step(layer, optimizer)
        return layer.p[...]

    first, second = (jaxpool.nnx.LpPool((2, 2), learn_p=True) for _ in range(2))
    halfway = train(first, 1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(first))
        checkpointer.wait_until_finished()
        nnx.update(second, checkpointer.restore(tmp_path / "layer", nnx.state(second)))
    assert second.p[...] == halfway != 2
    assert_close(train(second, 200), 3, atol=1e-3)


def test_linen_differentiates_p():
    module = linen.Sequential([jaxpool.linen.GeMPool((2, 2), learn_p=True)])
    grads = jax.grad(lambda v: module.apply(v, X).sum())(module.init(jax.random.key(0), X))
    high, low = (reference.gem_pool(X, (2, 2), p=3 + h).sum() for h in (1e-6, -1e-6))
    assert_close(grads["params"]["layers_0"]["p"], (high - low) / 2e-6)


def test_a_subclass_keeps_fields_of_its_own():
    class Scaled(jaxpool.linen.MaxPool):
        scale: np.ndarray = None

        def __call__(self, x):
            return super().__call__(x) * self.scale.reshape(-1)

    got = Scaled([2, 2], scale=np.full((1, 3), 2.0), ties="first").apply({}, X)
    assert_close(got, 2 * reference.max_pool(X, (2, 2)))
