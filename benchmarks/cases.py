"""The shapes that are timed: NHWC input, and the window, stride and padding."""

import numpy as np

Case = tuple[tuple[int, ...], tuple[int, int, int]]

# The cases are sized for a CPU. An accelerator needs more to be kept busy.
ACCELERATOR_BATCHES = 16

CASES: dict[str, Case] = {
    "VGG": ((8, 112, 112, 64), (2, 2, 0)),
    "ResNet stem": ((8, 112, 112, 64), (3, 2, 1)),
    "Inception": ((16, 28, 28, 256), (3, 1, 1)),
    "YOLO SPPF": ((16, 20, 20, 256), (5, 1, 2)),
    "YOLO SPP": ((16, 20, 20, 256), (13, 1, 6)),
    "Few channels": ((8, 220, 220, 20), (2, 2, 0)),
    "AlexNet": ((16, 55, 55, 96), (3, 2, 0)),
    "Inception v3 stem": ((4, 147, 147, 64), (3, 2, 0)),
    "Odd size": ((8, 75, 75, 128), (2, 2, 0)),
    "Patches": ((8, 96, 96, 48), (4, 4, 0)),
    "LeNet": ((256, 24, 24, 6), (2, 2, 0)),
    "MNIST": ((128, 28, 28, 32), (2, 2, 0)),
    "IMPALA": ((64, 64, 64, 16), (3, 2, 1)),
    "RGB": ((16, 224, 224, 3), (2, 2, 0)),
    "Heat map": ((8, 128, 128, 80), (3, 1, 1)),
    "One image": ((1, 224, 224, 64), (3, 2, 1)),
}
# One of each kind of window, for the smaller tables.
FEW_CASES = dict(list(CASES.items())[:6])


def random_cases(count: int, seed: int) -> list[Case]:
    """1 to 10 million elements, 1 to 512 channels, and any padding that torch takes."""
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        size, stride = int(rng.integers(2, 8)), int(rng.integers(1, 4))
        pad, channels = int(rng.integers(0, size // 2 + 1)), round(2 ** rng.uniform(0, 9))
        image = (*rng.integers(12, 200, 2).tolist(), channels)
        if shape := _batched(rng, image):
            cases.append((shape, (size, stride, pad)))
    return cases


def random_volumes(count: int, seed: int) -> list[Case]:
    """1 to 10 million elements, 4 to 256 channels, and windows of 2 or 3 that leave no gaps."""
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        size = int(rng.integers(2, 4))
        window = (size, int(rng.integers(1, size + 1)), int(rng.integers(0, 2)))
        volume = (*rng.integers(8, 57, 3).tolist(), round(2 ** rng.uniform(2, 8)))
        if shape := _batched(rng, volume):
            cases.append((shape, window))
    return cases


def _batched(rng: np.random.Generator, example: tuple[int, ...]) -> tuple[int, ...] | None:
    shape = (round(10 ** rng.uniform(6, 7) / np.prod(example)), *example)
    return shape if 1e6 <= np.prod(shape) <= 1e7 else None


def between(rng: np.random.Generator, low: float, high: float) -> int:
    """A random size, uniform in its logarithm."""
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))
