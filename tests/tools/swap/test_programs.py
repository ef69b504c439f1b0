"""A wrong guess changes no result: swapped, any program gives what it gives when it is bare."""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, tied, value_and_gradient
from jax import lax
from tiers import quick_first, quick_only, slow
from tools.swap.spellings import GENUINE, HALF_SLOPES, NAMESAKES, named_as

import jaxpool
from jaxpool._hosts.activations import NAMED_ACTIVATIONS
from jaxpool.compat import torch as torch_like

pytestmark = pytest.mark.usefixtures("quick_compiler")

KEEPING_A_BIT = ["relu", "leaky_relu", "relu6", "hard_tanh"]
# On every kink, and on each side of it. All lengths but the first are equal, so that an exchange of
# axes raises no error.
X = jnp.asarray(np.choose(tied((2, 4, 4, 4)).astype(int) + 2, [-1, 0, 1, 6, 7]), "float32")
X = X.at[0, 0].add(-0.5).at[1, :2].multiply(-1)
PROGRAMS = int(os.environ.get("JAXPOOL_PROGRAMS", 30))
swapped = functools.partial(jaxpool.swap_pools, allow_empty=True)


def assert_unchanged(fn, run=jax.jit, x=X):
    got, wanted = (run(functools.partial(value_and_gradient, f))(x) for f in (swapped(fn), fn))
    for a, b in zip(got, wanted, strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        assert_close(a, b, atol=2e-6 * np.abs(b).max())


def then_pooled(fn):
    return lambda x: linen.max_pool(fn(x), (2, 2), (2, 2))


def kinds_in(fn):
    """As a tool that looks finds them, and as one that wraps does."""
    found, asked = jaxpool.find_sites(lambda x: fn(x) + jnp.tanh(x), X), []
    jax.eval_shape(jaxpool.rewrite_gradients(fn, asked.append, allow_empty=True), X)
    assert [site.kind for site in asked] == [site.kind for site in found[:-1]]
    return [site.kind for site in asked]


def spelled(spellings):
    """The ReLU has a custom rule, and the leaky one a parameter. The rest are like one of them."""
    cases = [(name, how) for name in KEEPING_A_BIT[:2] for how in spellings]
    quick = [("relu", how) for how in ("jit", "scaled", "custom_vjp", "defjvps", "derivative")]
    return pytest.mark.parametrize(("name", "how"), quick_only(cases, quick))


@spelled(GENUINE)
def test_an_activation_is_one_site_however_it_is_spelled(name, how):
    fn = GENUINE[how](getattr(jax.nn, name))
    assert kinds_in(fn) == [name]
    assert_unchanged(then_pooled(fn))


@spelled(NAMESAKES)
def test_a_function_with_an_activations_name_stays_the_users(name, how):
    fn = NAMESAKES[how](getattr(jax.nn, name))
    if "derivative" not in how:
        assert not kinds_in(fn)
    assert_unchanged(then_pooled(fn))


@pytest.mark.parametrize("how", HALF_SLOPES)
def test_a_slope_is_kept_however_it_is_given(how):
    step = functools.partial(value_and_gradient, swapped(HALF_SLOPES[how]))
    wanted = value_and_gradient(lambda x: jnp.where(x < 0, x / 2, x), X)
    assert_equal(jax.jit(step)(X), wanted)


@pytest.mark.parametrize("name", sorted(NAMED_ACTIVATIONS))
def test_every_named_activation_is_told_from_a_namesake(name):
    fn = getattr(jax.nn, name)
    for dtype in ("float32", "bfloat16"):
        for spelling in (fn, jax.vmap(fn, 2, 1), jax.jit(named_as(jax.nn.silu)(lambda x: fn(x)))):
            assert [site.kind for site in jaxpool.find_sites(spelling, X.astype(dtype))] == [name]
    assert not jaxpool.find_sites(jax.jit(named_as(fn)(lambda x: jnp.sin(x))), X)

    def with_other_defaults(x):
        with jax.enable_x64(not jax.enable_x64.value):
            return fn(x)

    for spelling, x in [(fn, X[:0]), (with_other_defaults, X)]:
        assert [site.kind for site in jaxpool.find_sites(spelling, x)] == [name]


def test_a_rule_that_is_put_on_jaxs_own_relu_is_kept(monkeypatch):
    monkeypatch.setattr(jax.nn.relu, "jvp", lambda primals, tangents: (*primals, *tangents))
    jax.clear_caches()
    assert_equal(jax.grad(lambda x: swapped(jax.nn.relu)(x).sum())(X), 1)
    jax.clear_caches()


def test_a_namesake_may_branch_on_values():
    fn = jax.custom_jvp(named_as(jax.nn.relu)(lambda x: x if x.max() > 0 else -x))
    fn.defjvps(lambda tangent, y, x: 3 * tangent)
    assert_unchanged(fn, run=lambda step: step)


def test_a_namesake_keeps_its_effects():
    seen = []

    @jax.jit
    @named_as(jax.nn.hard_tanh)
    def fn(x):
        jax.debug.callback(lambda: seen.append(1))
        return jax.nn.hard_tanh.__wrapped__(x)

    jax.block_until_ready(value_and_gradient(swapped(fn), X))
    jax.effects_barrier()
    assert seen == [1]


def test_a_hook_with_a_namesake_in_it_is_not_taken_for_an_earlier_one():
    inner = jax.jit(jnp.tanh)

    def curvature(factor):
        fn = jax.custom_jvp(jax.nn.relu)
        fn.defjvps(lambda tangent, y, x: factor * tangent)
        hooked = jaxpool.rewrite_gradients(inner, lambda site: lambda grad, _, x: fn(x))
        return jax.grad(jax.grad(hooked))(1.0)

    assert [curvature(2.0), curvature(3.0)] == [2, 3]


def test_a_jit_keeps_its_compiler_options():
    def model(options):
        return jax.jit(then_pooled(jax.nn.relu), compiler_options=options)

    fn = model({"xla_embed_ir_in_executable": True})
    assert_equal(swapped(fn)(X), fn(X))
    assert [site.kind for site in jaxpool.find_sites(fn, X)] == ["relu", "max_pool"]
    # In JAX 0.10.2, such a function has no reverse mode.
    move = jnp.zeros_like(X).at[:, ::2, ::2].set(1)
    _, moved = jax.jvp(jaxpool.swap_pools(fn, ties="split"), (jnp.ones_like(X),), (move,))
    assert_equal(moved, 0.25)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        swapped(model({"no_such_option": True}))(X)


# Random programs. Every step keeps the shape of `X`.


def _fractional(x):
    y, indices = torch_like.fractional_max_pool2d(
        x, 2, 2, return_indices=True, key=jax.random.key(0)
    )
    return jnp.tile(y + indices, (2, 2))


_MIXING = tied((4, 4), 3) / 2
STEPS = [
    lambda x: linen.max_pool(x, (3, 3), padding="SAME"),
    lambda x: jnp.tile(linen.max_pool(x, (2, 2), (2, 2)), (2, 2, 1)),
    lambda x: linen.avg_pool(x, (2, 2), padding="SAME"),
    lambda x: linen.pooling.min_pool(x, (2, 1), padding="SAME"),
    lambda x: jaxpool.max_pool(x, (2, 2), 1, "SAME"),
    lambda x: x - jaxpool.global_max_pool(x, 1, keepdims=True),
    lambda x: jnp.add(*jaxpool.max_pool_with_indices(x, (2, 2), 1, "SAME")),
    lambda x: x + jaxpool.segment_max_pool(x, np.array([1, 1, 0, 3]), 4, axis=1),
    _fractional,
    lambda x: x @ _MIXING,
    lambda x: 1 - x,
    lambda x: x.swapaxes(1, 3),
    lambda x: x.astype("bfloat16").astype(x.dtype),
]
HOLDERS = [
    jax.jit,
    jax.checkpoint,
    lambda fn: lambda x: x + fn(x),
    lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
    lambda fn: lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=2)[0],
    lambda fn: lambda x: lax.cond(x.max() > 0, fn, jnp.negative, x),
    lambda fn: jax.jit(named_as(jax.nn.relu)(lambda x: fn(x))),
]


def chained(*steps):
    return lambda x: functools.reduce(lambda x, step: step(x), steps, x)


def random_program(rng, depth=2):
    def pick(options):
        return list(options)[rng.integers(len(options))]

    def step():
        draw, activation = rng.random(), getattr(jax.nn, pick(KEEPING_A_BIT))
        if draw < 0.25 and depth:
            return pick(HOLDERS)(random_program(rng, depth - 1))
        if draw < 0.6:
            return pick(STEPS)
        if draw < 0.95:
            fn = pick((GENUINE if rng.random() < 0.7 else NAMESAKES).values())(activation)
            return lambda x: fn(x)
        return pick(HALF_SLOPES.values())

    return chained(*(step() for _ in range(2 + depth)))


@pytest.mark.parametrize("seed", quick_first(range(PROGRAMS), 2))
def test_a_random_program_gives_the_same_values_and_gradients(seed):
    run = jax.jit if seed % 5 else lambda step: step
    assert_unchanged(random_program(np.random.default_rng(seed)), run)


UPGRADE_FLAGS = [
    name
    for name, (_, _, about) in jax.config.meta.items()
    if "will be enabled by default" in about.get("help", "")
]


@contextlib.contextmanager
def flipped(flag):
    before = jax.config.values[flag]
    jax.config.update(flag, not before)
    jax.clear_caches()
    try:
        yield
    finally:
        jax.config.update(flag, before)
        jax.clear_caches()


def test_the_upgrade_flags_are_found():
    assert {"jax_remat3", "jax_custom_vjp3", "jax_scan3"} <= set(UPGRADE_FLAGS)


@pytest.mark.parametrize(
    "flag", [pytest.param(f, marks=() if f == "jax_custom_jvp3" else slow) for f in UPGRADE_FLAGS]
)
def test_the_swap_holds_under_each_of_jaxs_upgrade_flags(flag):
    with flipped(flag):
        relu = jax.nn.relu
        parts = [relu, jax.vmap(relu), *(NAMESAKES[how](relu) for how in ("custom_vjp", "defjvps"))]

        def model(x):
            blocks = (
                hold(chained(fn, step))
                for hold, fn, step in zip(HOLDERS, parts, STEPS, strict=False)
            )
            return STEPS[0](relu(sum(block(x) for block in blocks) - 9))

        assert_unchanged(model)
        # Under `jax_scan3`, JAX has only forward mode.
        scanned = functools.partial(lax.map, chained(jax.nn.leaky_relu, STEPS[0]))
        got, wanted = (
            jax.jit(jax.jvp, static_argnums=0)(f, (X,), (X,)) for f in (swapped(scanned), scanned)
        )
        assert_close(got, wanted)
        assert kinds_in(relu) == kinds_in(jax.vmap(relu)) == ["relu"]
        report = jaxpool.saved_for_backward(swapped(relu), X)
        assert report.nbytes == X.size // 8
