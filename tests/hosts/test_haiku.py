"""Haiku under the tools, with each way of holding state that its documentation gives."""

import sys

import jax
import jax.numpy as jnp
import pytest
from harmless import LOOKS, MODES, X, assert_harmless, assert_same, crossed
from tiers import quick_first

from jaxpool import find_sites

pytestmark = pytest.mark.usefixtures("quick_compiler")

KEY = jax.random.key(0)


def block_class(hk):
    class Block(hk.Module):
        """Parameters, batch statistics, a counter and a random stream."""

        def __call__(self, x):
            count = hk.get_state("count", (), init=jnp.zeros)
            hk.set_state("count", count + 1)
            x = hk.BatchNorm(True, True, 0.9)(hk.Linear(3)(x), is_training=True)
            x = jax.nn.relu(hk.dropout(hk.next_rng_key(), 0.5, x))
            return hk.avg_pool(hk.max_pool(x, 3, 1, "SAME"), 3, 1, "SAME")

    return Block


def uses(hk):
    def scanned(block, x):
        return hk.scan(lambda x, _: (block(x), None), block(x), None, length=2)[0]

    return {
        "shared": lambda block, x: block(block(x)),
        "scan": scanned,
        "remat": lambda block, x: hk.remat(block)(x),
        "cond": lambda block, x: hk.cond(x.sum() < 99, block, jnp.sin, block(x)),
    }


@crossed(
    [("shared", "module", "grad")],
    use=["shared", "scan", "remat", "cond"],
    place=["apply", "forward", "module"],
    mode=MODES,
)
def test_a_wrapped_model_is_the_bare_one(haiku, use, place, mode):
    def scenario(wrap):
        def at(name, fn):
            return wrap(fn) if name == place else fn

        def forward(x):
            return uses(haiku)[use](at("module", block_class(haiku)()), x)

        model = haiku.transform_with_state(at("forward", forward))

        def loss(params, state):
            y, state = at("apply", model.apply)(params, state, KEY, X)
            return jnp.sin(y).sum(), state

        call = {"eager": loss, "jit": jax.jit(loss), "grad": jax.grad(loss, has_aux=True)}[mode]
        params, state = model.init(KEY, X)
        for _ in range(2):
            result, state = call(params, state)
            yield params, result, state

    assert_harmless(scenario)


@pytest.mark.parametrize("look", quick_first(list(LOOKS)))
def test_a_look_inside_a_transform_changes_nothing(haiku, look):
    def results(looks):
        def forward(x):
            def loss(x):
                return block_class(haiku)()(x).sum()

            for _ in range(looks):
                LOOKS[look](loss, x)
            return loss(x)

        model = haiku.transform_with_state(forward)
        params, state = model.init(KEY, X)
        return params, model.apply(params, state, KEY, X)

    assert_same(results(True), results(False))


def test_sites_have_the_modules_path_and_the_users_line(haiku):
    model = haiku.transform_with_state(lambda x: block_class(haiku)()(x))
    sites = find_sites(model.apply, *jax.eval_shape(model.init, KEY, X), KEY, X)
    assert [site.kind for site in sites] == ["relu", "max_pool", "sum_pool"]
    assert all(site.path == "block" and site.source.startswith(__file__) for site in sites)


def test_haiku_still_has_what_the_tools_rely_on(haiku):
    base, stateful = sys.modules["haiku._src.base"], sys.modules["haiku._src.stateful"]

    def forward():
        with stateful.temporary_internal_state(stateful.internal_state()):
            haiku.set_state("dropped", len(base.frame_stack))

    assert not base.frame_stack and haiku.transform_with_state(forward).init(KEY) == ({}, {})
