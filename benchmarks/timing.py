"""One contender's turn, and its input. Neither JAX nor torch is needed here."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

# Takes a turn, and gives the milliseconds of one call.
Turn = Callable[[], float]

_CALLS, _LONGEST_TURN = 5, 0.25
_QUEUED_CALLS = 20


def activations(shape: tuple[int, ...]) -> np.ndarray:
    """Input that has been through a ReLU. Past 16 million elements, it repeats."""
    size = int(np.prod(shape))
    values = np.random.default_rng(0).standard_normal(min(size, 2**24), np.float32).clip(0)
    return np.resize(values, shape)


def segment_ids(length: int, count: int, is_sorted: bool) -> np.ndarray:
    ids = np.random.default_rng(0).integers(0, count, length, np.int32)
    return np.sort(ids) if is_sorted else ids


def turn(call: Callable[[], Any], wait: Callable[[Any], Any], *, on_cpu: bool) -> Turn:
    """On a CPU, the best of a few calls. Elsewhere, the mean of a queue, which hides launches."""
    queued = 1 if on_cpu else _QUEUED_CALLS

    def take() -> float:
        seconds: list[float] = []
        while len(seconds) < _CALLS and sum(seconds) < _LONGEST_TURN:
            start = time.perf_counter()
            for _ in range(queued):
                result = call()
            wait(result)
            seconds.append(time.perf_counter() - start)
            del result
        return min(seconds) / queued * 1e3

    wait(call())
    return take
