"""Under `swap_pools`, an activation keeps a bit. JAX's own functions give the expected values."""

import functools
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, normal, weights
from jax import export
from jax.interpreters import partial_eval
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tiers import pairwise, quick_first, quick_only, slow

import jaxpool
from jaxpool._hosts import jaxprs
from jaxpool.compat import torch as torch_like

pytestmark = pytest.mark.usefixtures("quick_compiler")

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "hard_tanh": jax.nn.hard_tanh,
    "leaky_relu": jax.nn.leaky_relu,
    "leaky at 0.25": lambda x: jax.nn.leaky_relu(x, 0.25),
    "leaky at -2": lambda x: jax.nn.leaky_relu(negative_slope=-2, x=x),
}
MAX_POOLS = {
    "flax": lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"),
    "split ties": lambda x: jaxpool.max_pool(x, (2, 2), 1),
    "masked": lambda x: jaxpool.max_pool(x, (2, 2), mask=normal((2, 8, 8, 1)) > 0.5),
    "adaptive": lambda x: jaxpool.adaptive_max_pool(x, (3, 3)),
    "global": lambda x: jaxpool.global_max_pool(x, axes=(1, 2)),
    "fractional": lambda x: jaxpool.fractional_max_pool(jax.random.key(0), x, (2, 2), 5),
    "torch": lambda x: torch_like.max_pool2d(x, 2),
}
COLLECTIVES = r"\b(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
SHAPE = (2, 8, 8, 8)
swapped = functools.partial(jaxpool.swap_pools, allow_empty=True)


def hard(shape, dtype="float32", seed=0):
    """Every kink and what lies on each side of it, many times over."""
    values = [0.0, -0.0, 1, -1, 6, 0.5, -0.5, 3, -3, 7, np.inf, -np.inf, np.nan]
    return jnp.asarray(np.random.default_rng(seed).choice(values, shape), dtype)


def backward(fn, x):
    y, pullback = jax.vjp(fn, x)
    return y, pullback(jnp.asarray(weights(y.shape), y.dtype))


def forward(fn, x):
    return jax.jvp(fn, (x,), (jnp.asarray(weights(x.shape), x.dtype),))


def with_curvature(fn):
    return lambda x: (jnp.clip(fn(x * 2), -9, 9) ** 2).sum()


def assert_same(got, wanted):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        assert_equal(np.asarray(a, float), np.asarray(b, float))


def kept(fn, *args):
    """The bytes that are saved for the backward pass, but for the arguments and any scalar."""
    entries = jaxpool.saved_for_backward(fn, *args).entries
    return sum(entry.nbytes for entry in entries if entry.shape and not entry.is_argument)


def packed_shapes(fn, *args):
    """The shape of each array that an activation is applied to, on the way to a gradient."""
    traced = jax.jit(jax.grad(lambda args: fn(*args).sum())).trace(args).jaxpr
    program, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    equations = jaxprs.equations(program)
    return [e.invars[0].aval.shape for e in equations if e.primitive.name == "jaxpool_activate"]


@pairwise(
    name=ACTIVATIONS,
    dtype=["float32", "bfloat16", "float16"],
    shape=[SHAPE, (3, 5, 7), (4, 6, 6, 2), (21,)],
    quick=len(ACTIVATIONS),
)
def test_values_and_gradients_are_jaxs_own(name, dtype, shape):
    fn, x = ACTIVATIONS[name], hard(shape, dtype)
    assert packed_shapes(swapped(fn), x) == [shape]
    got, wanted = (jax.jit(functools.partial(backward, f))(x) for f in (swapped(fn), fn))
    assert_same(got, wanted)
    is_zero = np.asarray(wanted[0] == 0)
    assert_equal(*(np.signbit(np.asarray(y, float))[is_zero] for y, _ in (got, wanted)))


@pytest.mark.parametrize("shape", quick_first([[1, 13, 3], [*SHAPE], [4, 6, 6, 2], [5, 3, 23]]))
def test_every_back_end_packs_alike(backend, shape):
    x = hard(shape)
    assert_same(backward(swapped(jax.nn.relu6), x), backward(jax.nn.relu6, x))


@pytest.mark.parametrize("name", quick_first(ACTIVATIONS))
def test_a_gradient_that_is_not_finite_stops_where_jaxs_does(name):
    fn, x, grad = ACTIVATIONS[name], hard((64,)), hard((64,), seed=1)
    assert_same(jax.vjp(swapped(fn), x)[1](grad), jax.vjp(fn, x)[1](grad))


def scanned(fn):
    return lambda x: jax.lax.scan(lambda total, row: (total + 1, fn(row + total)), 0.0, x)[1]


def unrolled(fn):
    """In a `scan`, JAX 0.10.2 forgets the rule of its own `relu` after the first derivative."""
    return lambda x: jnp.stack([fn(row + total) for total, row in enumerate(x)])


def in_a_branch(fn):
    return lambda x: jax.lax.cond(x.size > 0, fn, lambda x: 2 * fn(x), x)


AROUND = {
    "nothing": lambda fn: fn,
    "jit": jax.jit,
    "vmap": lambda fn: jax.vmap(fn, 2, 1),
    "scan": scanned,
    "cond": in_a_branch,
    "checkpoint": jax.checkpoint,
}
DERIVATIVES = {
    "reverse": backward,
    "forward": forward,
    "forward over reverse": lambda fn, x: forward(jax.grad(with_curvature(fn)), x),
    "reverse over reverse": lambda fn, x: backward(jax.grad(with_curvature(fn)), x),
    "reverse over forward": lambda fn, x: backward(lambda x: forward(with_curvature(fn), x)[1], x),
    "forward over forward": lambda fn, x: forward(lambda x: forward(with_curvature(fn), x)[1], x),
    "many tangents": lambda fn, x: jax.vmap(jax.linearize(fn, x)[1])(jnp.stack([x, 1 - x])),
}


@pairwise(derivative=DERIVATIVES, around=AROUND, place=["inside", "outside"], quick=4)
def test_every_derivative_is_jaxs_own_under_every_transformation(derivative, around, place):
    def model(x):
        y = jaxpool.max_pool(jax.nn.relu(x), 2, 1, "SAME", axes=-2)
        return y + jax.nn.leaky_relu(x, 0.25) + jax.nn.hard_tanh(x) + jax.nn.relu6(x)

    transformed, x = AROUND[around], hard((2, 8, 3, 8))
    # A NaN would spread to every element through the sum of a second derivative.
    x = x if "over" not in derivative else jnp.nan_to_num(x, posinf=8, neginf=-8)
    ours = swapped(transformed(model)) if place == "inside" else transformed(swapped(model))
    got, wanted = (
        jax.jit(functools.partial(DERIVATIVES[derivative], fn))(x)
        for fn in (ours, (unrolled if around == "scan" else transformed)(model))
    )
    assert_same(got, wanted)
    assert packed_shapes(ours, x)


@pairwise(pool=MAX_POOLS, name=["relu", "relu6"], quick=2)
def test_an_activation_moves_behind_a_max_pool_and_changes_nothing(pool, name):
    def model(x):
        return MAX_POOLS[pool](ACTIVATIONS[name](x))

    # Flax's gradient of a window that holds NaN is arbitrary. The pool's own tests cover that.
    x = hard(SHAPE) if pool != "flax" else jnp.nan_to_num(hard(SHAPE))
    x = jnp.where(normal(SHAPE) > 0.7, x, -abs(jnp.nan_to_num(x)))
    assert packed_shapes(swapped(model), x) == [jax.eval_shape(model, x).shape]
    assert_same(*(jax.jit(functools.partial(backward, f))(x) for f in (swapped(model), model)))


@jax.jit
def _minus_one(x):
    return jax.lax.broadcast(np.float32(-1), x.shape)


STAYING = {
    "leaky": lambda x: jaxpool.max_pool(jax.nn.leaky_relu(x, 0.0), (2, 2)),
    "hard_tanh": lambda x: jaxpool.max_pool(jax.nn.hard_tanh(x), (2, 2)),
    "indices": lambda x: jnp.add(*jaxpool.max_pool_with_indices(jax.nn.relu(x), (2, 2))),
    "minimum": lambda x: jaxpool.min_pool(jax.nn.relu(x), (2, 2)),
    "average": lambda x: linen.avg_pool(jax.nn.relu(x), (2, 2)),
    "negated": lambda x: jaxpool.max_pool(-jax.nn.relu(x), (2, 2)),
    "replaced": lambda x: (y := jax.nn.relu(x))[:, 1:, 1:] + MAX_POOLS["split ties"](_minus_one(y)),
    "hooked": lambda x: jaxpool.backward_hook(MAX_POOLS["split ties"], lambda g, _, x: g + x)(
        jax.nn.relu(x)
    ),
}


@pytest.mark.parametrize("name", quick_first(STAYING, 3))
def test_no_other_activation_moves(name):
    model, x = STAYING[name], hard(SHAPE)
    assert packed_shapes(swapped(model), x) == [SHAPE]
    for pair in zip(
        *(jax.tree.leaves(backward(f, x)) for f in (swapped(model), model)), strict=True
    ):
        assert_close(*pair)


def test_an_activation_does_not_move_behind_a_pool_that_select_rejects():
    def model(x):
        return MAX_POOLS["flax"](jax.nn.relu(x))

    asked = []
    assert packed_shapes(swapped(model, select=asked.append), hard(SHAPE)) == [SHAPE]
    assert [site.kind for site in asked] == ["max_pool"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_inner_vmap_over_any_axis_keeps_every_element_in_place(name):
    # All lengths are equal, so that an exchange of axes would raise no error.
    model, x = jax.vmap(ACTIVATIONS[name], 2, 1), hard((8, 8, 8))
    assert_same(backward(swapped(model), x), backward(model, x))


def test_an_output_that_is_also_read_elsewhere_keeps_both_gradients():
    def model(x):
        skip = jax.nn.relu(x)
        return skip + 3 * jaxpool.max_pool(skip, (3, 3), 1, "SAME", ties="first")

    assert_same(backward(swapped(model), hard(SHAPE)), backward(model, hard(SHAPE)))


def test_an_input_that_was_donated_is_not_read_again():
    def model(x):
        x = x * 2
        y = jax.nn.relu(x)
        return jax.jit(lambda x: x + 1, donate_argnums=0)(x).sum() + MAX_POOLS["flax"](y)

    x = jnp.asarray(normal((2, *SHAPE)))
    assert_same(jax.vmap(swapped(model))(x), jax.vmap(model)(x))


@slow
def test_an_activation_moves_in_every_librarys_layers(keras, haiku):
    layers = [keras.layers.ReLU(), keras.layers.MaxPool2D()]
    in_haiku = haiku.transform(lambda x: haiku.MaxPool(2, 2, "VALID")(jax.nn.relu(x)))
    models = {
        "keras": lambda x: layers[1](layers[0](x)),
        "haiku": functools.partial(in_haiku.apply, {}, None),
        "equinox": jax.vmap(lambda x: eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(x))),
        "nnx": lambda x: nnx.max_pool(nnx.relu(x), (2, 2), (2, 2)),
        "no batch": lambda x: linen.max_pool(linen.relu(x.reshape(16, 8, 8)), (2, 2), (2, 2)),
    }
    x = jnp.asarray(normal(SHAPE))
    for name, model in models.items():
        assert [np.prod(s) for s in packed_shapes(swapped(model), x)] == [x.size // 4], name
        assert_same(backward(swapped(model), x), backward(model, x))


@pytest.mark.parametrize(
    "shape", [SHAPE, (32, 3, 3, 3), (4, 20, 20, 12), (3, 63, 63, 5), (2, 10, 10, 2)]
)
@pytest.mark.parametrize("name", ["relu", "leaky at 0.25"])
def test_a_bit_per_element_is_saved(name, shape):
    x = jax.ShapeDtypeStruct(shape, "float32")
    # An axis of 63 is padded to 64.
    assert kept(swapped(ACTIVATIONS[name]), x) == x.size // 8 or 63 in shape
    assert kept(swapped(ACTIVATIONS[name]), x) <= x.size / 8 * 64 / 63
    assert kept(swapped(ACTIVATIONS[name], activations=False), x) >= x.size


def test_an_activation_with_no_long_axis_is_still_right():
    for shape in [(), (1, 1), (0, 8), (3,)]:
        assert_same(backward(swapped(jax.nn.relu), hard(shape)), backward(jax.nn.relu, hard(shape)))


def _conv(x):
    return linen.Conv(8, (3, 3))(x)


def _norm(x):
    return linen.BatchNorm(use_running_average=False)(x)


def _residual_after_a_pool(x):
    x = linen.max_pool(_conv(x), (1, 1))
    return _norm(_conv(x)) + x


# What precedes a ReLU, and whether the ReLU then gains by a bit.
BEFORE = {
    "a convolution": (_conv, True),
    "a dense layer": (lambda x: linen.Dense(8)(_norm(x)), True),
    "a residual sum": (lambda x: _conv(x) + x, True),
    "a constant factor": (lambda x: _conv(x) * 0.5 * (x > 0), True),
    "dropout": (lambda x: linen.Dropout(0.5, deterministic=False)(_conv(x), rng=KEY), True),
    "a concatenation": (lambda x: jnp.concatenate([_conv(x), _norm(x)], -1), True),
    "a jitted einsum": (lambda x: jnp.einsum("...c,...d->...cd", x, x) @ x[0, 0], True),
    "a scan": (lambda x: jax.lax.map(jnp.sin, _norm(x)), True),
    "a cond": (lambda x: jax.lax.cond(x.max() > 0, jnp.sin, jnp.cos, _norm(x)), True),
    "a checkpoint": (lambda x: jax.checkpoint(jnp.sin)(_norm(x)), True),
    "a batch normalisation": (lambda x: _norm(_conv(x)), False),
    "a group normalisation": (lambda x: linen.GroupNorm(2)(_conv(x)), False),
    "a jitted normalisation": (lambda x: jax.jit(jax.nn.standardize)(_conv(x)), False),
    "a predicted shift": (lambda x: _norm(_conv(x)) + _conv(x[:, :1, :1]), False),
    "a normalised residual": (_residual_after_a_pool, False),
    "no gradient": (lambda x: jax.lax.stop_gradient(_conv(x)), False),
}
KEY = jax.random.key(0)


@pytest.mark.parametrize("name", BEFORE)
@pytest.mark.parametrize("is_jitted", quick_first([False, True]))
def test_what_precedes_an_activation_decides(name, is_jitted):
    before, gains = BEFORE[name]

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.relu(before(x))

    x = jax.ShapeDtypeStruct(SHAPE, "float32")
    variables = jax.eval_shape(Model().init, KEY, x)

    def apply(variables, x):
        return Model().apply(variables, x, mutable="batch_stats")[0]

    assert (
        bool(packed_shapes(swapped(jax.jit(apply) if is_jitted else apply), variables, x)) == gains
    )


LEFT_ALONE = {
    "a learned slope": lambda x: jax.nn.leaky_relu(x, x[0, 0]),
    "a slope per feature": lambda x: jax.nn.leaky_relu(x, np.arange(8, dtype="float32")),
    "an infinite slope": lambda x: jax.nn.leaky_relu(x, np.inf),
    "a wider slope": lambda x: jax.nn.leaky_relu(x.astype("bfloat16"), np.float32(0.3)),
    "integers": lambda x: x * jax.nn.relu(x.astype(int)),
    "an inner gradient": jax.grad(lambda x: (jax.nn.relu(x) ** 2).sum()),
}


@pytest.mark.parametrize("name", quick_only(LEFT_ALONE, ["a learned slope", "an inner gradient"]))
def test_other_activations_are_left_alone(name):
    fn, x = LEFT_ALONE[name], jnp.asarray(normal((2, 8)))
    assert not packed_shapes(swapped(fn), x)
    assert_same(backward(swapped(fn), x), backward(fn, x))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_weakly_typed_input_stays_weak(name):
    def model(x):
        return ACTIVATIONS[name](x) * jnp.ones((), "bfloat16")

    x = jnp.full(8, 0.5)
    assert jax.typeof(x).weak_type and not packed_shapes(swapped(model), x)
    assert_same(backward(swapped(model), x), backward(model, x))


def test_a_new_slope_compiles_nothing(caplog):
    def gradient(slope):
        return backward(swapped(lambda x: jax.nn.leaky_relu(x, slope)), x)[1][0]

    x = jnp.full(11, -1.0, "float32")
    with jax.log_compiles():
        gradient(0.25)
        assert "Compiling" in caplog.text
        caplog.clear()
        got = gradient(0.5)
    assert "Compiling" not in caplog.text
    assert_equal(got, weights(x.shape) / 2)


def test_inference_is_jaxs_own_program():
    assert "jaxpool" not in str(jax.make_jaxpr(swapped(jax.nn.relu))(jnp.ones(8)))


def test_tools_that_list_or_hook_sites_see_the_model_as_written():
    def model(x):
        return MAX_POOLS["flax"](jax.nn.relu(x)).sum()

    x = jnp.asarray(normal(SHAPE))
    sites = jaxpool.find_sites(jax.jit(swapped(model)), x)
    assert [(site.kind, site.input_shape) for site in sites] == [
        ("relu", SHAPE),
        ("max_pool", SHAPE),
    ]

    def hook_for(site):
        return lambda grad_input, grad_output, x: grad_input + x * (site.index + 1)

    wanted = jax.grad(jaxpool.rewrite_gradients(model, hook_for))(x)
    assert_close(jax.grad(jaxpool.rewrite_gradients(swapped(model), hook_for))(x), wanted)
    assert_close(jax.grad(swapped(jaxpool.rewrite_gradients(model, hook_for)))(x), wanted)


def test_the_gradient_check_accepts_it():
    model = swapped(lambda x: MAX_POOLS["flax"](jax.nn.relu(x)))
    x = jnp.asarray(normal((1, 4, 4, 2)))
    jaxpool.check_gradient(model, x)
    with pytest.raises(AssertionError):
        jaxpool.check_gradient(lambda x: model(x) + jax.lax.stop_gradient(model(x)), x)


def _block(x):
    return jax.nn.relu(x)


def test_the_choice_is_checked_and_pickled():
    with pytest.raises(TypeError, match=r"activations.*'relu'"):
        jaxpool.swap_pools(jax.nn.relu, activations="relu")
    for activations in (True, False):
        copy = pickle.loads(pickle.dumps(swapped(_block, activations=activations)))
        assert bool(packed_shapes(copy, jnp.ones(8))) == activations


@slow
def test_no_tracer_outlives_the_call():
    model = swapped(jax.jit(lambda x: MAX_POOLS["flax"](jax.nn.relu(x)) + jax.nn.relu(x).sum()))
    with jax.checking_leaks():
        assert_same(
            *(
                jax.jit(functools.partial(backward, f))(jnp.ones(SHAPE))
                for f in (model, model.__wrapped__)
            )
        )


@pytest.mark.parametrize("shape", quick_first(["b, 5, 8", "b, h, 3", "b, h, c"]))
def test_symbolic_shapes(shape):
    def gradient(fn):
        return jax.grad(lambda x: (fn(x) * x).sum())

    x = jnp.asarray(normal((3, 5, 3 if shape.endswith("3") else 8)))
    symbolic = jax.ShapeDtypeStruct(export.symbolic_shape(shape), x.dtype)
    platforms = ["cpu", "cuda", "tpu"]
    exported = export.export(jax.jit(gradient(swapped(jax.nn.relu))), platforms=platforms)(symbolic)
    assert_close(exported.call(x), gradient(jax.nn.relu)(x))


def _step(x):
    y, pullback = jax.vjp(swapped(jax.nn.relu), x)
    return y, pullback(y + 3)


@pairwise(
    how=["auto", "explicit", "in_shardings", "shard_map"],
    axis=[0, 1, 3],
    shape=[(4, 8, 8, 8), (8, 12, 7, 20), (4, 32, 6, 32)],
    quick=4,
)
def test_sharding_gains_no_collective(how, axis, shape):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    spec = PartitionSpec(*[None] * axis, "d")
    sharding, x = NamedSharding(mesh, spec), np.asarray(hard(shape))
    if how == "in_shardings":
        compiled = jax.jit(_step, in_shardings=sharding).lower(x).compile()
    else:
        step = jax.shard_map(_step, in_specs=spec, out_specs=spec) if how == "shard_map" else _step
        with jax.set_mesh(mesh):
            compiled = jax.jit(step).lower(jax.device_put(x, sharding)).compile()
    y, (grad,) = compiled(jax.device_put(x, sharding))
    assert not re.findall(COLLECTIVES, compiled.as_text())
    assert grad.sharding.is_equivalent_to(sharding, 4)
    assert_equal(y, np.maximum(x, 0))
    assert_equal(grad, np.where(x > 0, x + 3, 0))


@pytest.mark.parametrize(
    "shape", [(8, 28, 28, 6), (4, 6, 6, 6), (4, 1, 2, 4), (8, 7, 9, 3), (4, 2)]
)
@pytest.mark.parametrize("name", quick_first(["relu", "leaky at 0.25"]))
def test_bytes_that_span_several_axes_lie_on_the_default_mesh(name, shape):
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        x, fn = jax.device_put(hard(shape), PartitionSpec("d")), ACTIVATIONS[name]
        got, wanted = (
            jax.jit(jax.grad(lambda x, f=f: (f(x) + jax.vmap(f)(x)).sum()))(x)
            for f in (swapped(fn), fn)
        )
    assert_same(got, wanted)


@slow
def test_a_shard_map_inside_the_model():
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu"))
    spec = PartitionSpec("d")
    inner = jax.shard_map(
        lambda x: MAX_POOLS["split ties"](jax.nn.relu(x)), mesh=mesh, in_specs=spec, out_specs=spec
    )
    x = hard((4, 8, 8, 8))
    assert packed_shapes(swapped(inner), x) == [(1, 7, 7, 8)]
    got, wanted = (jax.jit(functools.partial(backward, f))(x) for f in (swapped(inner), inner))
    assert_same(got, wanted)
