"""Every site is found once, in order, at the user's own line."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import normal
from jax import lax
from table import EVERY
from tiers import slow

import jaxpool
import jaxpool.compat.flax
import jaxpool.compat.torch
from jaxpool import find_sites, gradient_report, rewrite_gradients, swap_pools

X = normal((2, 8, 3))
relu = jax.nn.relu


def kinds(fn, *args):
    """A tool that wraps must meet the same sites."""
    sites, met = find_sites(fn, *args), []
    hooked = rewrite_gradients(fn, met.append, allow_empty=True)
    find_sites(lambda *args: (hooked(*args), None)[1], *args)
    assert [(s.kind, s.input_shape) for s in met] == [(s.kind, s.input_shape) for s in sites]
    return [site.kind for site in sites]


def line_of(site):
    file, number = site.source.rsplit(":", 1)
    return linecache.getline(file, int(number)).strip()


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, bias):
        x = linen.relu(x) + linen.silu(bias)
        return linen.max_pool(x, (3,), padding="SAME"), None


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x, _ = linen.scan(linen.remat(Block), in_axes=linen.broadcast, length=3)(name="deep")(x, x)
        x = linen.avg_pool(x, (2,), (2,), "SAME", count_include_pad=False)
        return jaxpool.global_max_pool(x, 1)


def test_a_linen_model_counted_by_hand():
    sites = find_sites(Net().apply, {}, X)
    assert [(s.index, s.kind, s.is_jaxpool, s.input_shape, s.output_shape) for s in sites] == [
        (0, "relu", False, (2, 8, 3), (2, 8, 3)),
        (1, "silu", False, (2, 8, 3), (2, 8, 3)),
        (2, "max_pool", False, (2, 8, 3), (2, 8, 3)),
        (3, "sum_pool", False, (2, 8, 3), (2, 4, 3)),
        (4, "global_max_pool", True, (2, 4, 3), (2, 3)),
    ]
    for site, call in zip(
        sites, ["relu", "silu", "max_pool", "avg_pool", "global_max"], strict=True
    ):
        assert site.source.startswith(__file__) and call in line_of(site)
    assert [site.path for site in sites] == ["Net/deep"] * 3 + ["Net"] * 2
    assert len(set(sites)) == 5


@slow
def test_wrapping_changes_no_site_but_that_swapped_pools_are_ours():
    apply = jax.jit(Net().apply)
    apply({}, X)
    before = find_sites(apply, {}, X)
    assert find_sites(rewrite_gradients(apply, lambda site: print), {}, X) == before
    swapped = find_sites(swap_pools(swap_pools(apply)), {}, X)
    assert [site.is_jaxpool for site in swapped] == [False, False, True, True, True]
    assert [(s.kind, s.path, s.source) for s in swapped] == [
        (s.kind, s.path, s.source) for s in before
    ]
    assert [row.site for row in gradient_report(lambda: apply({}, X).sum()).rows] == before


@pytest.mark.parametrize("pool", [linen.max_pool, jaxpool.max_pool])
def test_a_cached_trace_does_not_lend_its_first_callers_line(pool):
    jitted = jax.jit(pool, static_argnums=1)

    def twice(x):
        first = jitted(x, (1,))
        return jitted(first, (1,))

    assert [line_of(site)[:6] for site in find_sites(twice, X)] == ["first ", "return"]


def test_a_model_with_no_line_of_the_users_takes_the_callers():
    (site,) = find_sites(linen.Sequential([linen.relu]).apply, {}, X)
    assert line_of(site).startswith("(site,) = find_sites")


def test_each_of_our_pools_is_one_site_under_its_own_name():
    wanted = {"custom": "pool", "max with indices": "max_pool_with_indices"}
    wanted["adaptive indices"] = "adaptive_max_pool_with_indices"
    wanted["segment indices"] = "segment_max_pool_with_indices"
    wanted["segment softmax"] = "segment_softmax"
    x = jax.ShapeDtypeStruct((2, 8, 8, 3), "float32")
    for name, pool in EVERY.items():
        words = name.split()[: 1 + name.startswith(("adaptive", "global", "segment"))]
        usual = {
            # Like any pool of integers, it has no gradient to see.
            "mode": [],
            "fractional": ["fractional_max_pool"],
            "unpool": ["max_pool_with_indices", "max_unpool"],
        }
        assert kinds(pool, x) == usual.get(name, [wanted.get(name, "_".join([*words, "pool"]))])


def test_the_drop_ins_are_sites_too():
    def model(x):
        x = jaxpool.compat.torch.lp_pool1d(jaxpool.compat.torch.avg_pool1d(x, 1), 3, 1)
        return jaxpool.compat.flax.min_pool(jaxpool.compat.torch.max_pool1d(x, 1), (2,))

    assert kinds(model, X) == ["avg_pool", "lp_pool", "max_pool", "min_pool"]


def test_every_activation_is_a_site_and_softmax_is_none():
    names = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu
    relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
    for name in [*names.split(), "softmax"]:
        activation = getattr(jax.nn, name)
        for fn in (activation, jax.vmap(activation)):
            assert kinds(fn, np.ones((2, 2), "float32")) == [name] * (name != "softmax")


def test_what_is_no_site():
    @jax.jit
    def relu(x):
        return x

    own = jax.custom_jvp(lambda x: jaxpool.max_pool(linen.max_pool(x, (2,)), (2,)))
    own.defjvp(lambda primals, tangents: (own(*primals), own(*tangents)))

    def model(x):
        counts = jax.jit(lambda ones: linen.avg_pool(ones, (2,)))(jnp.ones_like(x))
        whole = jax.nn.relu(jaxpool.max_pool(x.astype(int), (2,)))
        return relu(x), own(x), counts, whole, jaxpool.pool_mask(x > 0, (2,)), x.mean(1)

    assert kinds(model, X) == []


def test_shapes_hold_the_axes_of_an_inner_vmap():
    (site,) = find_sites(jax.vmap(lambda x: jaxpool.max_pool(x, 2, axes=0)), X)
    assert (site.input_shape, site.output_shape) == ((2, 8, 3), (2, 4, 3))


@pytest.mark.parametrize("merge", [jnp.maximum, lambda a, b: lax.max(b, a)])
def test_a_reduce_window_with_a_general_reducer(merge):
    def pool(x, merge):
        return lax.reduce_window(x, -jnp.inf, merge, (1, 2, 1), (1, 1, 1), "VALID")

    assert kinds(pool, X, merge) == ["max_pool"]
    assert find_sites(swap_pools(pool), X, merge)[0].is_jaxpool
    assert kinds(pool, X, lambda a, b: lax.max(a, a)) == kinds(pool, X, lax.mul) == []


@pytest.mark.parametrize(
    "layer", [relu, lambda x: linen.max_pool(x, (2,)), lambda x: jaxpool.avg_pool(x, (2,))]
)
def test_a_gradient_is_refused(layer):
    with pytest.raises(ValueError, match="Wrap the loss, not its gradient"):
        find_sites(jax.jit(jax.grad(lambda x: layer(x).sum())), X)


def test_a_pool_in_a_finished_program_is_an_error_not_a_missing_site():
    exported = jax.export.export(jax.jit(lambda x: linen.max_pool(x, (2,))))(X)
    traced = jax.make_jaxpr(lambda x: jaxpool.max_pool(x, (2,)))(X)
    for fn in (exported.call, jax.extend.core.jaxpr_as_fun(traced)):
        with pytest.raises(ValueError, match="cannot be reached"):
            find_sites(fn, X)
        with pytest.raises(ValueError, match="cannot be reached"):
            swap_pools(fn)(X)
