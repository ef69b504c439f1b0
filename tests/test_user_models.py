"""Three models as a user would write them: trained, saved with Orbax, restored and trained on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from tiers import slow

import jaxpool
import jaxpool.nnx as pools

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((8, 11, 9, 2)).astype(np.float32)
TOKENS = RNG.integers(1, 20, (8, 12)) * (np.arange(12) < RNG.integers(1, 13, (8, 1)))


class SegNet(nnx.Module):
    def __init__(self, rngs):
        self.encode, self.decode = (
            nnx.Conv(2, 8, (3, 3), rngs=rngs),
            nnx.Conv(8, 2, (3, 3), rngs=rngs),
        )
        self.pool, self.unpool = pools.MaxPoolWithIndices((2, 2), ceil_mode=True), pools.MaxUnpool()

    def loss(self):
        y, indices = self.pool(nnx.relu(self.encode(IMAGES)))
        return ((self.decode(self.unpool(y, indices, IMAGES.shape[1:3])) - IMAGES) ** 2).mean()


class TextCNN(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.conv = nnx.Embed(20, 8, rngs=rngs), nnx.Conv(8, 2, 3, rngs=rngs)
        self.pool, self.summary = pools.MaxPool((2,), ceil_mode=True), pools.GlobalMaxPool(1)

    def __call__(self, tokens):
        mask = (tokens != 0)[..., None]
        x = self.conv(self.pool(self.embed(tokens), mask=mask))
        return self.summary(x, mask=jaxpool.pool_mask(mask, (2,), ceil_mode=True))

    def loss(self):
        return optax.softmax_cross_entropy_with_integer_labels(
            self(TOKENS), np.arange(8) % 2
        ).mean()


class Retrieval(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.gem = (
            nnx.Conv(2, 8, (3, 3), rngs=rngs),
            pools.GlobalGeMPool((1, 2), learn_p=True),
        )

    def loss(self):
        views = (self.gem(nnx.relu(self.conv(view))) for view in (IMAGES[:, :-1], IMAGES[:, 1:]))
        a, b = (v / jnp.linalg.norm(v, axis=-1, keepdims=True) for v in views)
        return optax.softmax_cross_entropy_with_integer_labels(20 * a @ b.T, np.arange(8)).mean()


@nnx.jit
def step(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: model.loss())(model)
    optimizer.update(model, grads)
    return loss


@slow
@pytest.mark.parametrize("cls", [SegNet, TextCNN, Retrieval])
def test_a_restored_model_trains_on_as_the_original_does(cls, tmp_path):
    adam = optax.adam(0.02)

    def build():
        model = cls(nnx.Rngs(0))
        return model, nnx.Optimizer(model, adam, wrt=nnx.Param)

    original = build()
    before = [step(*original) for _ in range(10)]
    graph, abstract = nnx.split(nnx.eval_shape(build))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(original))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    after, wanted = ([step(*run) for _ in range(10)] for run in (restored, original))
    np.testing.assert_allclose(after, wanted, rtol=1e-6)
    assert after[-1] < before[-1] < before[0]
    assert cls is not Retrieval or restored[0].gem.p[...] != 3


@slow
def test_a_texts_result_does_not_depend_on_its_batch():
    model = jax.jit(TextCNN(nnx.Rngs(0)).__call__)
    alone = [model(row[row != 0][None])[0] for row in TOKENS[:3]]
    np.testing.assert_allclose(model(TOKENS)[:3], alone, rtol=1e-5, atol=1e-6)
