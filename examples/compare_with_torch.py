"""Compare each drop-in with torch, in value and gradient, and then show a faulty port.

To check your own shapes, edit CASES. The exit status is 1 if any drop-in differs.
"""

import argparse
import functools
import sys
from typing import Any

import numpy as np
import torch
from flax import linen

import jaxpool.compat.torch

SIGNAL, IMAGE, VOLUME = (2, 3, 17), (2, 3, 17, 14), (2, 3, 8, 9, 10)
rng = np.random.default_rng(0)

# The name in torch.nn.functional, the shape of the input, and the other arguments.
CASES: list[tuple[str, tuple[int, ...], dict[str, Any]]] = []
for rank, shape in enumerate([SIGNAL, IMAGE, VOLUME], 1):
    places = np.arange(np.prod(shape[2:])).reshape(shape[2:]) * 2 + rng.integers(2, size=shape)
    CASES += [
        (
            f"max_pool{rank}d",
            shape,
            {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        ),
        (f"avg_pool{rank}d", shape, {"kernel_size": 3, "stride": 2, "padding": 1}),
        (f"lp_pool{rank}d", shape, {"norm_type": 3, "kernel_size": 2}),
        (f"adaptive_max_pool{rank}d", shape, {"output_size": 5}),
        (f"adaptive_avg_pool{rank}d", shape, {"output_size": 5}),
        (f"max_unpool{rank}d", shape, {"indices": places, "kernel_size": 2}),
    ]
    if rank > 1:
        samples = rng.random((*shape[:2], rank), np.float32)
        CASES += [
            (
                f"fractional_max_pool{rank}d",
                shape,
                {"kernel_size": 2, "output_size": 5, "_random_samples": samples},
            )
        ]


def compare(name: str, shape: tuple[int, ...], arguments: dict[str, Any]) -> jaxpool.Comparison:
    # Few distinct values, so that there are ties.
    x = rng.integers(0, 8, shape).astype(np.float32) / 8
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    theirs = functools.partial(getattr(torch.nn.functional, name), **tensors)
    ours = functools.partial(getattr(jaxpool.compat.torch, name), **arguments)
    return jaxpool.compare_with_torch(theirs, ours, x, rtol=0, atol=tolerance)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tolerance", type=float, default=1e-5)
tolerance = parser.parse_args().tolerance

mismatches = 0
for case in CASES:
    comparison = compare(*case)
    mismatches += not comparison
    print(f"{case[0]:24}{'agrees' if comparison else f'MISMATCH, {comparison}'}")

print("\nA port of MaxPool2d(2) that forgets that Flax strides by 1:")
port = functools.partial(linen.max_pool, window_shape=(2, 2))
images = rng.random(IMAGE, np.float32)
print(jaxpool.compare_with_torch(torch.nn.MaxPool2d(2), port, images, channels_last=True))
sys.exit(1 if mismatches else 0)
