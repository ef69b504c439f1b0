"""Port a sentence encoder to Flax, compare it with torch from ids and a mask, and find mistakes.

It also pools by the mean, the first token and the last token, with the padding on either side.

It downloads sentence-transformers/all-MiniLM-L6-v2 (91 MB) from huggingface.co, and needs the
`minilm` extra. The exit status is 1 if the right port differs, if the side of the padding changes a
vector, or if a mistake goes unseen.
"""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from torch import nn

import jaxpool

Weights = dict[str, np.ndarray]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH, EPSILON = 6, 12, 384, 1e-12
SENTENCES = [
    "A cat sleeps by the warm window.",
    "The kitten is asleep in the sun, next to the window of the kitchen.",
    "Interest rates rose.",
]
MISTAKES = {
    "a tanh GELU": {"approximate": True},
    "Flax's default epsilon": {"epsilon": 1e-6},
    "a mean that counts the padding": {"masks_the_mean": False},
}
POOLS = {
    "mean": jaxpool.global_avg_pool,
    "first token": jaxpool.global_first_pool,
    "last token": jaxpool.global_last_pool,
}
# Our names for the parts of a block, and the checkpoint's.
PARTS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "first_norm": "attention.output.LayerNorm",
    "widen": "intermediate.dense",
    "narrow": "output.dense",
    "second_norm": "output.LayerNorm",
}


def tokenize(sentences: list[str], side: str = "right") -> tuple[np.ndarray, np.ndarray]:
    """Padded ids and their mask. Unlike the model's own tokenizer, it knows whole words only."""
    words = Path(hf_hub_download(MODEL, "vocab.txt")).read_text("utf-8").split("\n")
    rows = [["[CLS]", *re.findall(r"\w+|\S", text.lower()), "[SEP]"] for text in sentences]
    length = max(map(len, rows))
    padded = [(row, ["[PAD]"] * (length - len(row))) for row in rows]
    rows = [row + pads if side == "right" else pads + row for row, pads in padded]
    ids = np.array([[words.index(word) for word in row] for row in rows])
    return ids, (ids != words.index("[PAD]")).astype(np.int64)


def tables(weights: Weights) -> list[np.ndarray]:
    kinds = ("word", "position", "token_type")
    return [weights[f"embeddings.{kind}_embeddings.weight"] for kind in kinds]


def torch_layer(weights: Weights, name: str) -> nn.Module:
    weight, bias = (torch.tensor(weights[f"{name}.{part}"]) for part in ("weight", "bias"))
    layer = nn.LayerNorm(WIDTH, EPSILON) if weight.ndim == 1 else nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


class TorchBlock(nn.Module):
    def __init__(self, weights: Weights, number: int) -> None:
        super().__init__()
        for name, stored in PARTS.items():
            self.add_module(name, torch_layer(weights, f"encoder.layer.{number}.{stored}"))
        self.gelu = nn.GELU()

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        layers = (self.query, self.key, self.value)
        heads = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in layers)
        attended = nn.functional.scaled_dot_product_attention(*heads, mask.bool()[:, None, None])
        x = self.first_norm(x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.narrow(self.gelu(self.widen(x))))


class TorchMean(nn.Module):
    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class TorchEncoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.words, self.positions, self.types = (
            nn.Embedding.from_pretrained(torch.tensor(table)) for table in tables(weights)
        )
        self.embedding_norm = torch_layer(weights, "embeddings.LayerNorm")
        self.blocks = nn.ModuleList(TorchBlock(weights, number) for number in range(LAYERS))
        self.pool = TorchMean()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = (
            self.words(ids)
            + self.positions((mask.cumsum(1) - 1).clamp(min=0))
            + self.types.weight[0]
        )
        x = self.embedding_norm(x)
        for block in self.blocks:
            x = block(x, mask)
        return nn.functional.normalize(self.pool(x, mask))


def flax_layer(weights: Weights, name: str, epsilon: float) -> nnx.Module:
    weight, bias = (jnp.asarray(weights[f"{name}.{part}"]) for part in ("weight", "bias"))
    if weight.ndim == 1:
        layer = nnx.LayerNorm(WIDTH, epsilon=epsilon, rngs=nnx.Rngs(0))
        layer.scale.set_value(weight)
    else:
        layer = nnx.Linear(*weight.T.shape, kernel_init=lambda *_: weight.T, rngs=nnx.Rngs(0))
    layer.bias.set_value(bias)
    return layer


class FlaxBlock(nnx.Module):
    def __init__(self, layer: Callable[[str], nnx.Module], number: int, approximate: bool) -> None:
        for name, stored in PARTS.items():
            setattr(self, name, layer(f"encoder.layer.{number}.{stored}"))
        self.approximate = approximate

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        layers = (self.query, self.key, self.value)
        heads = (layer(x).reshape(*mask.shape, HEADS, -1) for layer in layers)
        attended = nnx.dot_product_attention(*heads, mask=mask[:, None, None])
        x = self.first_norm(x + self.mix(attended.reshape(x.shape)))
        hidden = nnx.gelu(self.widen(x), approximate=self.approximate)
        return self.second_norm(x + self.narrow(hidden))


class FlaxEncoder(nnx.Module):
    """The defaults are right. Each of `MISTAKES` changes one."""

    def __init__(
        self,
        weights: Weights,
        *,
        approximate: bool = False,
        epsilon: float = EPSILON,
        masks_the_mean: bool = True,
    ) -> None:
        layer = functools.partial(flax_layer, weights, epsilon=epsilon)
        self.words, self.positions, self.types = (
            nnx.Param(jnp.asarray(t)) for t in tables(weights)
        )
        self.embedding_norm = layer("embeddings.LayerNorm")
        self.blocks = nnx.List(FlaxBlock(layer, number, approximate) for number in range(LAYERS))
        self.masks_the_mean = masks_the_mean

    def tokens(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """A vector for each token. Positions count from the first token that is not padding."""
        x = self.words[ids] + self.positions[jnp.maximum(mask.cumsum(1) - 1, 0)] + self.types[0]
        x = self.embedding_norm(x)
        for block in self.blocks:
            x = block(x, mask)
        return x

    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        mask = mask.astype(bool)
        x = self.tokens(ids, mask)
        x = jaxpool.global_avg_pool(x, 1, mask=mask[..., None] if self.masks_the_mean else None)
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def compare_sides(port: FlaxEncoder) -> bool:
    """Whether each pool gives every sentence the vector that it has alone, with no padding."""
    encode = nnx.jit(FlaxEncoder.tokens)

    def tokens(sentences: list[str], side: str = "right") -> tuple[jax.Array, np.ndarray]:
        ids, mask = tokenize(sentences, side)
        return encode(port, ids, mask == 1), mask[..., None] == 1

    alone = [tokens([sentence])[0][0] for sentence in SENTENCES]
    wanted = [[x.mean(0) for x in alone], [x[0] for x in alone], [x[-1] for x in alone]]
    errors = []
    for side in ("right", "left"):
        x, mask = tokens(SENTENCES, side)
        for (name, pool), vectors in zip(POOLS.items(), wanted, strict=True):
            errors.append(jnp.abs(pool(x, 1, mask=mask) - jnp.stack(vectors)).max())
            print(f"  {name}, padded on the {side}: differs by {errors[-1]:.1e}")
    return all(error < 1e-4 for error in errors)


def main() -> None:
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    ids, mask = tokenize(SENTENCES)
    original, port = TorchEncoder(weights), FlaxEncoder(weights)

    right = jaxpool.compare_with_torch(original, port, ids, mask)
    print(f"The right port:\n  {right}")
    vectors = port(jnp.asarray(ids), jnp.asarray(mask))
    for sentence, similarity in zip(SENTENCES, vectors @ vectors[0], strict=True):
        print(f"  similarity {similarity:5.2f}: {sentence}")

    print("Each pool of a padded batch, against each sentence alone:")
    sides_agree = compare_sides(port)

    unseen = 0
    for name, options in MISTAKES.items():
        result = jaxpool.compare_with_torch(original, FlaxEncoder(weights, **options), ids, mask)
        unseen += bool(result)
        print(f"With {name}:\n  {result}")
    sys.exit(0 if right and sides_agree and not unseen else 1)


if __name__ == "__main__":
    main()
