"""Twins and the tools' results as users store them, and the script that wrote `format_4/`.

That was commit c8ee742, with JAX 0.10.2, Flax 0.12.8, Equinox 0.13.8, Keras 3.16.0 and torch
2.13.0. Never write it again; a new format gets a new directory. In `tests/`, with
`KERAS_BACKEND=jax`: `python -c "from stored.write_twins import write; write('DIRECTORY')"`.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from stored.write_wrapped import NNXModel, half_dead, keras_block, models, tripling

import jaxpool
import jaxpool.nnx

ROWS = np.float32([[[1, 3], [5, 5]], [[0, 8], [2, 4]]])


def is_site_2(site):
    """Under the default kinds of c8ee742, the tanh is site 0, the ReLU 1 and the pool 2."""
    return site.index == 2


def tripling_site_2(site):
    return tripling if is_site_2(site) else None


def wrapped_in_each_way(model):
    swapped = jaxpool.swap_pools(model, ties="split", select=is_site_2)
    return {
        "swap": swapped,
        "rewrite": jaxpool.rewrite_gradients(model, tripling_site_2),
        "both": jaxpool.rewrite_gradients(swapped, tripling_site_2),
        "plain": jaxpool.as_plain_jax(model),
    }


def pools_in_a_scan(x):
    def step(row):
        mean, std = jaxpool.global_stats_pool(row, -1, eps=0)
        return mean + 2 * std + jaxpool.max_pool(row, 2, axes=-1)[:, 0]

    return jax.lax.map(step, x).sum()


def root_of_a_maximum(x):
    """Minus infinity is padding to the maximum. The root of what is left is NaN."""
    return jax.nn.relu(jnp.sqrt(jaxpool.max_pool(x, 2, axes=0))).sum()


def results(torch):
    dead = jaxpool.gradient_report(
        half_dead, np.linspace(-1, 1, 64, dtype="float32").reshape(32, 2)
    )
    scanned = jaxpool.gradient_report(pools_in_a_scan, ROWS)
    not_finite = jaxpool.gradient_report(root_of_a_maximum, np.float32([-np.inf, -4]))
    layers = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.MaxPool1d(2))

    def compared(pool):
        return jaxpool.compare_with_torch(layers, lambda x: pool(jax.nn.relu(x), 2, axes=-1), ROWS)

    return {
        "reports": {"dead": dead, "scanned": scanned, "not finite": not_finite},
        "summary": scanned.summary(),
        "finding": not_finite.findings()[0],
        "comparisons": {"values": compared(jaxpool.avg_pool), "ties": compared(jaxpool.max_pool)},
        "nnx graph": nnx.split(wrapped_in_each_way(NNXModel())["both"]),
        "hooked twin": jaxpool.nnx.with_backward_hook(
            wrapped_in_each_way(NNXModel())["swap"], tripling, select=lambda path, layer: True
        ),
    }


def write(directory):
    import keras
    import torch

    directory = Path(directory).resolve()
    for name, model in (models() | {"keras": keras_block(keras)}).items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(wrapped_in_each_way(model)))
    (directory / "results.pickle").write_bytes(pickle.dumps(results(torch)))
