"""A wrapped function does whatever the bare one does, and meets the sites that a look finds."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from harmless import LOOKS, MODES, X, assert_harmless, both, crossed, is_swapped, pool
from helpers import assert_close, assert_equal, f32, grad_of_sum, normal
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from tiers import quick_first

import jaxpool
from jaxpool import find_sites, gradient_report, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")


def mesh_of(kind):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])


def sharded(fn):
    return jax.shard_map(fn, mesh=mesh_of(AxisType.Auto), in_specs=jax.P("d"), out_specs=jax.P("d"))


def writing_a_ref(inner):
    def build():
        count = jax.new_ref(jnp.zeros(()))

        def model(x):
            count[...] += 1
            return pool(x) * count[...]

        return inner(model), count

    return build


def stateless(model):
    return lambda: (model, None)


def calling_back():
    seen = []

    def model(x):
        jax.debug.callback(lambda y: seen.append(np.array(y)), pool(x), ordered=True)
        return x

    return model, seen


def with_its_own_rule(x):
    halved = jax.custom_vjp(pool)
    halved.defvjp(lambda x: (pool(x), None), lambda _, grad: (grad / 2,))
    return pool(halved(x))


def with_shardings(x):
    mesh = mesh_of(AxisType.Auto)
    placed = jax.device_put(x, NamedSharding(mesh, jax.P("d")))
    return jax.jit(pool, out_shardings=NamedSharding(mesh, jax.P(None, "d")))(placed)


FUNCTIONS = {
    "ref": writing_a_ref(lambda fn: fn),
    "ref in jit": writing_a_ref(jax.jit),
    "ref in scan": writing_a_ref(lambda fn: lambda x: lax.map(fn, x)),
    "callback": calling_back,
    "custom rule": stateless(with_its_own_rule),
    "shardings": stateless(with_shardings),
    "shard_map": stateless(sharded(lambda x: pool(x) + lax.pmean(x, "d"))),
    "named vmap": stateless(jax.vmap(lambda x: pool(x - lax.pmean(x, "b")), axis_name="b")),
    "inner grad": stateless(lambda x: pool(jax.grad(lambda x: jnp.sin(x * x).sum())(x))),
    "bfloat16": stateless(lambda x: pool(jax.nn.gelu(x).astype("bfloat16")).astype(x.dtype)),
    "random": stateless(lambda x: pool(x + jax.random.normal(jax.random.key(0), x.shape))),
}


@crossed(
    [("ref in jit", "eager"), ("shardings", "eager"), ("inner grad", "grad")],
    name=FUNCTIONS,
    mode=MODES,
)
def test_a_wrapped_function_is_the_bare_one(name, mode):
    outer = {
        "eager": lambda fn: fn,
        "jit": jax.jit,
        "grad": lambda fn: lambda x: grad_of_sum(fn, x),
    }

    def scenario(wrap):
        model, state = FUNCTIONS[name]()
        call = outer[mode](wrap(model))
        for _ in range(2):
            yield call(X), jax.effects_barrier(), state

    assert_harmless(scenario)


def test_python_runs_once_on_the_callers_own_values():
    times, calls = np.array([1.7e9, 1.7e9 + 30]), []

    def model(x, times, options):
        calls.append((times, options))
        y = pool(x)
        return (y if y.sum() > 0 else -y), times[1] - times[0], options

    options = {1: "a", "keys": "that do not sort"}
    y, elapsed, returned = both(model)(X, times, options)
    assert_equal(y, pool(X))
    assert elapsed == 30 and returned is options and len(calls) == 1 and calls[0][0] is times


def test_a_look_does_not_round_a_float64_argument():
    def loss(x, times):
        return jax.nn.relu(x).sum() * (times[1] - times[0])

    assert gradient_report(loss, f32([1]), np.array([1.7e9, 1.7e9 + 30])).loss == 30


def test_an_inner_jit_keeps_its_donation_under_a_wrapper_and_loses_it_under_a_look():
    model, x = jax.jit(lambda x: pool(x) + x, donate_argnums=0), jnp.asarray(X) + 0
    gradient_report(lambda: model(x).sum() + jnp.tanh(x).sum(), kinds=["tanh"])
    assert not x.is_deleted()
    both(model)(x)
    assert x.is_deleted()


def test_an_error_in_the_model_leaves_nothing_behind():
    def failing(x):
        jax.nn.gelu(pool(x))
        raise KeyError("mine")

    before = str(jax.make_jaxpr(jaxpool.max_pool, static_argnums=1)(X, (2,)))
    with pytest.raises(KeyError, match="mine"):
        both(failing)(X)
    assert (
        str(jax.make_jaxpr(lambda x, w: jaxpool.max_pool(x, w), static_argnums=1)(X, (2,)))
        == before
    )


def test_checkify_sees_the_models_own_checks():
    def model(x):
        checkify.check(x.sum() > 99, "too small")
        return pool(x)

    assert "too small" in checkify.checkify(both(model))(jnp.asarray(X))[0].get()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxpool.segment_max_pool(x, jnp.array([0, 5]), 2),
        lambda x: jaxpool.lp_pool(x, (2,), p=jnp.float32(-1)),
        lambda x: jaxpool.max_unpool(x, jnp.full(x.shape, 99), (8,)),
    ],
    ids=["ids", "p", "indices"],
)
def test_a_pool_still_refuses_bad_values_in_an_eager_call(call):
    with pytest.raises(ValueError) as bare:
        call(X)
    with pytest.raises(ValueError) as wrapped:
        swap_pools(call)(X)
    assert str(wrapped.value) == str(bare.value)


@pytest.mark.parametrize("inner", quick_first([jax.jit, lambda fn: fn]))
@pytest.mark.parametrize("look", [*LOOKS, "check_gradient"])
def test_a_look_leaves_a_ref_as_it_was(look, inner):
    model, count = writing_a_ref(inner)()
    result = getattr(jaxpool, look)(lambda x: model(x).sum(), X)
    assert count[...] == 0
    if look == "gradient_report":
        assert_close(result.loss, pool(X).sum())


def of_every_kind(x):
    x = jax.nn.gelu(jax.nn.gelu(jax.nn.relu(x)), approximate=False)
    with jax.named_scope("gates"):
        x = jnp.tanh(x) * jax.nn.sigmoid(x) + jax.nn.leaky_relu(x=x, negative_slope=0.1)
    x = linen.avg_pool(jaxpool.lp_pool(x, (2,), 1, "SAME"), (3,), (1,), "SAME", False)
    return pool(x) + x.mean(-1, keepdims=True) + jnp.max(x, -2, keepdims=True) + jax.nn.softmax(x)


KINDS = "relu gelu gelu tanh sigmoid leaky_relu lp_pool sum_pool relu max_pool mean max".split()  # noqa: SIM905
AROUND = {
    "plain": lambda fn: fn,
    "vmap": jax.vmap,
    "jit": jax.jit,
    "scan": lambda fn: lambda x: lax.map(fn, x),
    "checkpoint": jax.checkpoint,
    "shard_map": sharded,
    "shard_map in jit": lambda fn: jax.jit(sharded(fn)),
}


@crossed([("plain", "eager"), ("vmap", "grad")], inside=AROUND, mode=MODES)
def test_both_kinds_of_tool_find_the_same_sites(inside, mode):
    model, met = AROUND[inside](of_every_kind), []

    def note(site):
        met.append(site)
        # An eager `shard_map` compiles each operation by itself, so there hooks would take long.
        return None if (inside, mode) == ("shard_map", "eager") else lambda *_: None

    # The outer tool looks through the hooks of the inner one.
    noting = functools.partial(rewrite_gradients, hook_for=note, kinds="all", allow_empty=True)
    hooked = noting(noting(model))
    gradient = functools.partial(grad_of_sum, hooked)
    if "shard_map" in inside:
        gradient = jax.jit(gradient).trace
    {"eager": hooked, "jit": jax.jit(hooked).trace, "grad": gradient}[mode](X)
    sites = find_sites(model, X, kinds="all")
    assert [site.kind for site in sites] == KINDS
    assert sorted(met, key=lambda site: site.index) == [site for site in sites for _ in range(2)]


@pytest.mark.parametrize("inside", quick_first(["plain", "vmap", "jit", "shard_map in jit"]))
@pytest.mark.parametrize("approximate", [True, False])
def test_hooks_on_a_gelu_nest_in_order(approximate, inside):
    gelu = AROUND[inside](functools.partial(jax.nn.gelu, approximate=approximate))
    inner = rewrite_gradients(
        gelu, lambda site: lambda grad, grad_output, x: grad + x * grad_output
    )
    outer = rewrite_gradients(inner, lambda site: lambda grad, *_: 2 * grad)
    # The later tool sits closer to the site.
    assert_close(grad_of_sum(lambda x: 3 * outer(x), X), 3 * (2 * grad_of_sum(gelu, X) + X))


@pytest.mark.parametrize("inner", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("approximate", [True, False])
@pytest.mark.parametrize(
    "x", [0.5, np.float32(0.5), np.float16(0.5)], ids=["weak", "numpy", "half"]
)
def test_a_hook_has_the_whole_gradient_of_a_gelu(x, approximate, inner):
    gelu = inner(functools.partial(jax.nn.gelu, approximate=approximate))
    blocked = rewrite_gradients(gelu, lambda site: lambda grad, *_: 0 * grad)
    assert jax.value_and_grad(blocked)(x) == (gelu(x), 0)


def test_constants_and_integers_are_sites_for_neither_or_for_both():
    def model(x):
        scalars = jax.nn.gelu(2.0), jax.nn.gelu(jnp.float32(2)), jnp.tanh(2.0), jax.nn.relu(2.0)
        ones = jnp.broadcast_to(jnp.asarray(1.0), x.shape)[None].squeeze(0)
        others = linen.avg_pool(ones, (2,)), jax.nn.gelu(ones), jax.nn.gelu(x.astype(int))
        return scalars, others, jax.nn.relu(x.astype(int)), jax.jit(jax.nn.gelu, inline=True)(x)

    met = []
    rewrite_gradients(model, met.append, allow_empty=True)(jnp.asarray(X))
    assert met == find_sites(model, X)
    assert [site.kind for site in met[:3]] == ["tanh", "relu", "gelu"]


@pytest.mark.parametrize("inner", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_site_under_an_inner_grad_is_listed_and_may_not_be_chosen(inner):
    def energy(x):
        return pool(jax.nn.gelu(jnp.tanh(x))).sum()

    def model(x):
        return pool(inner(jax.grad(energy))(x))

    sites, met = find_sites(model, X), []
    assert [site.kind for site in sites] == ["tanh", "gelu", *["relu", "max_pool"] * 2]
    assert_close(swap_pools(model, select=lambda site: site.index == 5)(X), model(X))
    rewrite_gradients(model, met.append, allow_empty=True)(X)
    assert met == sites
    for chosen in sites[:4]:
        hooked = rewrite_gradients(model, lambda site, s=chosen: print if site == s else None)
        with pytest.raises(ValueError, match=r"inside grad.*Wrap the loss"):
            hooked(X)
    with pytest.raises(ValueError, match=r"site 3, the max_pool.*inside grad"):
        swap_pools(model)(X)


def test_a_remembered_jit_follows_what_its_hooks_close_over():
    two_relus, x = (
        jax.jit(lambda x: jax.nn.relu(x[0]) + jax.nn.relu(x[1]) + jax.nn.relu(x[2])),
        f32([1] * 3),
    )
    a, b, host = f32(2), f32(3), np.float32([5])

    def gradient(*scales):
        hook_for = lambda site: lambda grad, *_: grad * jnp.sum(scales[site.index])  # noqa: E731
        return jax.grad(rewrite_gradients(two_relus, hook_for))(x)

    for scales in [(a, a, b), (a, b, b), (b, a, b), (2.0, 3.0, 4.0), (2.0, 3.0, 5.0)]:
        assert_equal(gradient(*scales), scales)
    for host[0] in (5, 7):
        assert_equal(gradient(host, a, a), [host[0], 2, 2])
    assert_equal(jax.vmap(lambda scale: gradient(scale, a, a))(f32([4, 5]))[:, 0], [4, 5])


def test_a_remembered_jit_calls_back_the_newest_function():
    relu, seen = jax.jit(jax.nn.relu), []
    for step in range(2):

        def hook(grad, *_, step=step):
            jax.debug.callback(lambda _: seen.append(step), grad)

        jax.grad(rewrite_gradients(relu, lambda site, hook=hook: hook))(1.0)
        jax.effects_barrier()
    assert seen == [0, 1]


def test_the_compiled_step_is_that_of_the_model_written_with_our_pool():
    def step(pool, wrap):
        def loss(w, x):
            return (pool(jax.nn.gelu(x @ w), (2,), (2,)) ** 2).sum()

        return jax.jit(jax.grad(wrap(loss))).lower(normal((3, 3)), X).as_text()

    ours = functools.partial(jaxpool.max_pool, ties="first")
    assert step(linen.max_pool, swap_pools) == step(ours, lambda fn: fn)


@pytest.mark.parametrize("merge", [lax.max, jnp.maximum])
def test_a_window_that_starts_from_an_array_of_the_identity_is_swapped(merge):
    def pooled(x, start):
        return lax.reduce_window(x, jnp.array(start, x.dtype), merge, (1, 2, 1), (1, 1, 1), "VALID")

    assert [is_swapped(swap_pools(pooled), X, start) for start in (-np.inf, 0.0)] == [True, False]
    assert_equal(swap_pools(pooled)(X, -np.inf), np.maximum(X[:, 1:], X[:, :-1]))


@pytest.mark.parametrize("tool", [lambda fn, x: both(fn)(x), find_sites], ids=["wraps", "looks"])
def test_a_cached_trace_keeps_no_argument_alive(tool):
    class Batch:
        x = X

    batch, jitted = Batch(), jax.jit(lambda x: pool(x))
    tool(lambda batch: jitted(batch.x), batch)
    batch = weakref.ref(batch)
    gc.collect()
    assert batch() is None
    with jax.checking_leaks():
        grad_of_sum(both(jax.jit(lambda x: pool(x))), X)
