"""The manual's line for networks with normalisation: the same step, with no convolution twice."""

import jax
import pytest
from flax import linen, nnx
from helpers import assert_close, normal
from tiers import quick_first

import jaxpool

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((4, 8, 8, 3))
POLICY = jax.checkpoint_policies.dots_saveable


def pooled_mean(y):
    return linen.max_pool(y, (2, 2), (2, 2)).mean()


def in_linen(wrap):
    """A loss of the parameters, which also returns the batch statistics; and those parameters."""
    block = [linen.Conv(8, (3, 3), use_bias=False), linen.BatchNorm(False), linen.relu]
    model = linen.Sequential([*block, linen.Conv(8, (3, 3)), linen.relu, pooled_mean])
    variables = jax.jit(model.init)(jax.random.key(0), X)

    def loss(params):
        return model.apply(variables | {"params": params}, X, mutable="batch_stats")

    return wrap(jax.checkpoint, loss), variables["params"]


def in_nnx(wrap):
    rngs = nnx.Rngs(0)
    block = [
        nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        nnx.relu,
    ]
    graph, params, rest = nnx.split(
        nnx.Sequential(*block, nnx.Conv(8, 8, (3, 3), rngs=rngs), nnx.relu), nnx.Param, ...
    )

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        value = wrap(nnx.remat, lambda model, x: pooled_mean(model(x)))(model, X)
        return value, nnx.state(model, nnx.BatchStat)

    return loss, params


@pytest.mark.parametrize("library", quick_first([in_linen, in_nnx]))
def test_it_keeps_less_and_repeats_no_convolution(library):
    def step(wrap):
        loss, params = library(wrap)
        lowered = jax.jit(jax.grad(loss, has_aux=True)).lower(params)
        kept = jaxpool.saved_for_backward(lambda params: loss(params)[0], params).nbytes
        return lowered.compile()(params), lowered.as_text().count("stablehlo.convolution"), kept

    def lighter(checkpoint, loss):
        return checkpoint(jaxpool.swap_pools(loss), policy=POLICY)

    (got, ours, kept), (wanted, bare, before) = step(lighter), step(lambda _, loss: loss)
    jax.tree.map(assert_close, got, wanted)
    assert ours == bare == 5 and kept < 0.7 * before
