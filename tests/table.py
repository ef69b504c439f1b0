"""The table of pools. A row puts its pool through every test of a property.

Every row takes input of shape `(..., rows, columns, channels)`, with 7 rows and columns or more.
"""

import copy
import functools
import inspect

import jax
import numpy as np

import jaxpool
from jaxpool import reference

_INPUTS = ("x", "y", "scores")
# The other arguments that may be traced. A pool with a new one adds it here and to `Row.draw`.
_ARRAYS = ("key", "indices", "segment_ids", "mask", "weights", "scores", "p", "sharpness")


class Row:
    """A use of the public `function`, with some of its optional arrays, and static `options`."""

    def __init__(self, function, *optional_arrays, **options):
        self.function, self.options = function, options
        self.parameters = inspect.signature(getattr(jaxpool, function)).parameters
        self.input = next(name for name in _INPUTS if name in self.parameters)
        others = [name for name in _ARRAYS if name in self.parameters and name != self.input]
        # The two exclude each other.
        unused = "weights" if "scores" in optional_arrays else "scores"
        others = [name for name in others if name != unused]
        required = [n for n in others if self.parameters[n].default is inspect.Parameter.empty]
        # The arrays of this use, and all that the function takes with them.
        self.arrays = [self.input, *required, *optional_arrays]
        self.every_array = [self.input, *others]

    def __call__(self, **arrays):
        """A list of the results that are values, and then one of any indices."""
        return self._split(getattr(jaxpool, self.function)(**self.options | arrays))

    def without(self, name):
        row = copy.copy(self)
        row.every_array = [each for each in self.every_array if each != name]
        return row

    def _split(self, results):
        results = list(results) if isinstance(results, tuple) else [results]
        count = len(results) - self.function.endswith("_with_indices")
        return results[:count], results[count:]

    def _for_the_reference(self, arrays):
        arguments = self.options | arrays
        if "key" in arguments:
            *batch, _, _, channels = np.shape(arrays[self.input])
            shape = (*batch, channels, 2)
            arguments["samples"] = jax.random.uniform(arguments.pop("key"), shape, "float32")
        if "ties" in self.parameters:
            arguments.setdefault("ties", self.parameters["ties"].default)
        return arguments

    def wanted(self, **arrays):
        """As a call, by the reference's loops."""
        return self._split(getattr(reference, self.function)(**self._for_the_reference(arrays)))

    def wanted_gradient(self, cotangents, **arrays):
        """In the input, for a list with a cotangent for each result that is a value."""
        loops = getattr(reference, self.function.removesuffix("_with_indices"))
        given = cotangents if len(cotangents) > 1 else cotangents[0]
        return loops.grad(given, **self._for_the_reference(arrays))

    def draw(self, names, shape, seed=0):
        """Random arrays. Each but a key has the batch as its first axis."""
        (batch, rows, columns, channels), rng = shape, np.random.default_rng(seed)

        def floats(low, high, *shape):
            return rng.uniform(low, high, shape).astype(np.float32)

        makers = {
            "key": lambda: jax.random.key(seed),
            "indices": lambda: rng.integers(
                -1, np.prod(self.options["output_shape"]), shape, np.int32
            ),
            "segment_ids": lambda: rng.integers(-1, 4, shape[:-1], np.int32),
            "mask": lambda: rng.random((batch, rows, columns, 1)) < 0.7,
            "weights": lambda: floats(0.1, 2, batch, 1, columns, 1),
            "p": lambda: floats(1.5, 3.5, batch, 1, 1, channels),
            "sharpness": lambda: floats(0.5, 2, batch, 1, 1, channels),
            "scores": lambda: floats(-2, 2, batch, 1, columns, 1),
            self.input: lambda: rng.standard_normal(shape, np.float32),
        }
        return {name: makers[name]() for name in names}

    def of_input(self, x):
        """One array from `x` alone, which has 8 columns and any number of batch axes."""
        columns = np.arange(8).reshape((1,) * (x.ndim - 2) + (8, 1))
        fixed = {
            "key": lambda: jax.random.key(0),
            "segment_ids": lambda: np.array([2, 0, 2, -1, 4, 0, 2, 3]),
            "mask": lambda: columns < 5,
            "weights": lambda: (columns % 3).astype(np.float32),
            "scores": lambda: (columns % 3).astype(np.float32),
            self.input: lambda: x,
        }
        (first, *others), _ = self(**{name: fixed[name]() for name in self.arrays})
        return first + 2 * others[0] if others else first


def _mean_of_squares(values, valid):
    total = (values**2).sum(-1)
    return total / valid.sum(-1).astype(total.dtype)


def _sliding(function, window_shape, strides=None, padding="VALID", *arrays, **options):
    return Row(
        function, *arrays, window_shape=window_shape, strides=strides, padding=padding, **options
    )


_IMAGE, _PACKED = {"axes": (-3, -2)}, {"num_segments": 5, "axis": -2}

_SLIDING = {
    "max 2/2": _sliding("max_pool", (2, 2)),
    "max 3/2/1": _sliding("max_pool", (3, 3), 2, 1),
    "max 3/1 first": _sliding("max_pool", (3, 3), 1, "SAME", ties="first"),
    "max masked": _sliding("max_pool", (2, 3), 1, "VALID", "mask"),
    "max with indices": _sliding("max_pool_with_indices", (2, 2)),
    "max wrapped": _sliding("max_pool", (3, 3), None, 1, "mask", pad_mode="wrap"),
    "avg reflected": _sliding("avg_pool", (3, 3), 2, (2, 1), pad_mode="reflect"),
    "min": _sliding("min_pool", (2, 2), 1, dilation=2),
    "avg": _sliding("avg_pool", (3, 3), 2, 1, count_include_pad=False),
    "avg masked": _sliding("avg_pool", (3, 2), 1, 1, "mask"),
    "avg weighted": _sliding("avg_pool", (3, 2), 2, 1, "weights"),
    "sum": _sliding("sum_pool", (3, 2), 2, 1),
    "stats": _sliding("stats_pool", (2, 3), 2, 1),
    "lp": _sliding("lp_pool", (2, 2), 1),
    "lp 2.5": _sliding("lp_pool", (2, 2), p=2.5),
    "lp 2.5, overlapping": _sliding("lp_pool", (2, 2), 1, p=2.5),
    "gem": _sliding("gem_pool", (2, 2)),
    "logsumexp": _sliding("logsumexp_pool", (2, 2), 1, "VALID", "mask"),
    "median": _sliding("median_pool", (2, 2), 2, 1),
    "quantile": _sliding("quantile_pool", (2, 3), 2, 1, "mask", q=0.3),
    "blur": Row("blur_pool", window_shape=(3, 3)),
    "custom": _sliding("pool", (2, 3), 2, "SAME", reducer=_mean_of_squares),
}
TABLE = _SLIDING | {
    "adaptive avg": Row("adaptive_avg_pool", output_shape=(3, 5)),
    "adaptive max": Row("adaptive_max_pool", output_shape=(3, 4)),
    "adaptive indices": Row("adaptive_max_pool_with_indices", output_shape=(3, 4)),
    "area": Row("area_pool", output_shape=(3, 10)),
    "global avg": Row("global_avg_pool", **_IMAGE),
    "global max": Row("global_max_pool", **_IMAGE),
    "global gem": Row("global_gem_pool", **_IMAGE),
    "global avg weighted": Row("global_avg_pool", "weights", **_IMAGE),
    "global stats": Row("global_stats_pool", "mask", **_IMAGE),
    "global stats scored": Row("global_stats_pool", "scores", **_IMAGE),
    "global sum": Row("global_sum_pool", **_IMAGE),
    "global min": Row("global_min_pool", "mask", **_IMAGE),
    "global logsumexp": Row("global_logsumexp_pool", **_IMAGE),
    "global median": Row("global_median_pool", "mask", **_IMAGE),
    "global first": Row("global_first_pool", **_IMAGE),
    "global last": Row("global_last_pool", "mask", **_IMAGE),
    "segment max": Row("segment_max_pool", "mask", **_PACKED),
    "segment indices": Row("segment_max_pool_with_indices", **_PACKED),
    "segment avg": Row("segment_avg_pool", **_PACKED),
    "segment avg scored": Row("segment_avg_pool", "scores", **_PACKED),
    "segment sum": Row("segment_sum_pool", **_PACKED),
    "segment min": Row("segment_min_pool", **_PACKED),
    "segment stats": Row("segment_stats_pool", **_PACKED),
    "segment logsumexp": Row("segment_logsumexp_pool", **_PACKED),
    "segment gem": Row("segment_gem_pool", "mask", **_PACKED),
    "segment median": Row("segment_median_pool", **_PACKED),
    "segment first": Row("segment_first_pool", "mask", **_PACKED),
    "segment last": Row("segment_last_pool", **_PACKED),
    "segment softmax": Row("segment_softmax", **_PACKED),
    "fractional": Row("fractional_max_pool", window_shape=(2, 2), output_shape=(5, 6)),
    "unpool": Row("max_unpool", output_shape=(9, 11)),
}
# By function, its first row.
FIRST_ROWS = {row.function: row for row in reversed(TABLE.values())}
# Those take weights, where they can. These take scores in their place.
SCORED_ROWS = {
    f"{name}, scored": Row(name, "scores", **row.options)
    for name, row in FIRST_ROWS.items()
    if {"weights", "scores"} <= set(row.parameters)
}
# Without weights, these take another way through their rules.
UNWEIGHTED_ROWS = {
    f"{name}, unweighted": FIRST_ROWS[name].without("weights")
    for name in ("avg_pool", "stats_pool")
}
# It takes no floats, and so has no derivative to test.
MODE = _sliding("mode_pool", (3, 2), 2, 1)


def _unpooled(x):
    return jaxpool.max_unpool(*jaxpool.max_pool_with_indices(x, (3, 3), 2, 1), x.shape[-3:-1])


def _times_the_mode(x):
    mode = jaxpool.mode_pool(jax.numpy.round(x).astype(np.int32), (2, 2), 1, "SAME")
    return mode.astype(x.dtype) * x


# Each row as a function of its input, of shape (..., 8, 8, channels).
EVERY = {name: row.of_input for name, row in TABLE.items()}
EVERY |= {"unpool": _unpooled, "mode": _times_the_mode}
SLIDING = {name: EVERY[name] for name in _SLIDING}
# Its random numbers follow the shape, so a part of the batch does not pool as in the whole.
PER_EXAMPLE = [name for name in EVERY if name != "fractional"]

# The same pools with a single window along each axis: all of one axis, and most of the other.
_ONCE = {"window_shape": (8, 6), "strides": (8, 5)}
ONE_WINDOW = {
    f"one window, {name}": functools.partial(getattr(jaxpool, f"{name}_pool"), **_ONCE)
    for name in ("max", "min", "avg", "lp", "gem", "logsumexp", "median")
} | {
    "one window, indices": lambda x: jaxpool.max_pool_with_indices(x, **_ONCE)[1] * x[:, :1, :1],
    "one window, masked": Row("avg_pool", "mask", **_ONCE).of_input,
    "one window, weighted": Row("avg_pool", "weights", **_ONCE).of_input,
    "one window, stats": Row("stats_pool", **_ONCE).of_input,
    "one window, mode": lambda x: jaxpool.mode_pool(x.astype(int), **_ONCE) * x[:, :1, :1],
    "one window, area": lambda x: jaxpool.area_pool(x, (1, 3)),
    "one window, custom": lambda x: jaxpool.pool(x, _mean_of_squares, **_ONCE),
    "one window, blur": lambda x: jaxpool.blur_pool(x, (3, 4), 16),
    "one window, adaptive": lambda x: jaxpool.adaptive_max_pool(x, (1, 3)),
    "one window, fractional": lambda x: jaxpool.fractional_max_pool(
        jax.random.key(0), x, (8, 6), 1
    ),
}

# Going back, a pass of these drops elements: it is all padding at one end, or a single tap.
CROPPING = {
    "avg 17/1/16": lambda x: jaxpool.avg_pool(x, (17, 17), 1, 16),
    "avg, long and strided": lambda x: jaxpool.avg_pool(x, (19, 23), (3, 1), [(18, 4), (9, 22)]),
    "max 17/1/16": lambda x: jaxpool.max_pool(x, (17,), 1, 16),
    "lp 17/1/16": lambda x: jaxpool.lp_pool(x, (17,), 1, 16),
}

# A use of each rule whose gradient depends on the input's values.
NOT_LINEAR = {
    name: EVERY[name]
    for name in ("max 2/2", "lp", "gem", "logsumexp", "median", "custom", "segment max")
} | {
    "lp inf": lambda x: jaxpool.lp_pool(x, (2, 2), p=np.inf),
    "global gem": EVERY["global gem"],
    "sliding deviation": lambda x: jaxpool.stats_pool(x, (2, 2), 1)[1],
    "deviation": lambda x: jaxpool.global_stats_pool(x, -2, eps=0)[1],
}
