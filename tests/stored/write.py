"""The layers behind the stored files, and the script that wrote those.

`format_1/` was written by commit d5208f6, with JAX 0.10.2 and Flax 0.12.8. Never write it again; a
new format gets a new directory: `python tests/stored/write.py DIRECTORY`.
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import linen, nnx, serialization

import jaxpool.linen
import jaxpool.nnx

X = (np.arange(120, dtype=np.float32) * 37 % 23 / 8 - 1).reshape(1, 8, 5, 3)
LEARNED = {"LpPool": np.float32(2.75), "GeMPool": np.float32([1.5, 2.5, 4]), "GlobalGeMPool": 3.5}
ARGUMENTS = {
    "AdaptiveAvgPool": [(3, 2)],
    "AdaptiveMaxPool": [(3, 2)],
    "AdaptiveMaxPoolWithIndices": [(3, 2)],
    "AvgPool": [(3, 3), 2, 1],
    "BlurPool": [(3, 3)],
    "FractionalMaxPool": [(2, 2), (5, 3)],
    "GeMPool": [(2, 2)],
    "GlobalAvgPool": [(1, 2)],
    "GlobalGeMPool": [(1, 2)],
    "GlobalMaxPool": [(1, 2)],
    "LogSumExpPool": [(2, 2)],
    "LpPool": [(2, 2)],
    "MaxPool": [(3, 3), 2, "SAME"],
    "MaxPoolWithIndices": [(2, 2)],
    "MaxUnpool": [],
    "MedianPool": [(2, 2)],
    "MinPool": [(2, 2)],
    "Pool": [functools.partial(jnp.einsum, "...i,...i->..."), (2, 2)],
}


def layer(api, name, seed=0):
    """As it is before training."""
    options = {}
    if name in LEARNED:
        options = {"p": np.ones_like(LEARNED[name], np.float32), "learn_p": True}
    if name == "FractionalMaxPool" and api is jaxpool.nnx:
        options = {"rngs": nnx.Rngs(seed)}
    return getattr(api, name)(*ARGUMENTS[name], **options)


def nnx_model(seed):
    """Every NNX layer that has state."""
    return nnx.Dict({n: layer(jaxpool.nnx, n, seed) for n in [*LEARNED, "FractionalMaxPool"]})


class LinenModel(linen.Module):
    """Every Linen layer that has state, under the name that Linen gives it."""

    @linen.compact
    def __call__(self, x):
        return {name: layer(jaxpool.linen, name)(x) for name in LEARNED}


def output(name, layer):
    args = (X, np.arange(X.size).reshape(X.shape) // 3, (9, 5)) if name == "MaxUnpool" else (X,)
    if isinstance(layer, linen.Module):
        variables = {"params": {"p": jnp.asarray(LEARNED[name])}} if name in LEARNED else {}
        return np.asarray(layer.apply(variables, *args, rngs={"pooling": jax.random.key(1)}))
    return np.asarray(layer(*args))


def write(directory):
    model, variables = nnx_model(seed=7), LinenModel().init(jax.random.key(0), X)
    for name, p in LEARNED.items():
        model[name].p[...] = variables["params"][f"{name}_0"]["p"] = jnp.asarray(p)
    # Move the random stream on.
    model["FractionalMaxPool"](X)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "nnx", nnx.state(model))
        checkpointer.save(directory / "linen", variables)
    (directory / "linen.msgpack").write_bytes(serialization.to_bytes(variables))

    outputs = {f"linen model/{n}": y for n, y in LinenModel().apply(variables, X).items()}
    for key, api in {"nnx": jaxpool.nnx, "linen": jaxpool.linen}.items():
        layers = {name: layer(api, name) for name in ARGUMENTS}
        if api is jaxpool.nnx:
            layers |= dict(model)
        (directory / f"{key}.pickle").write_bytes(pickle.dumps(layers))
        outputs |= {f"{key}/{name}": output(name, each) for name, each in layers.items()}
    np.savez_compressed(directory / "outputs.npz", **outputs)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
