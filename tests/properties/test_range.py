"""Every pool of the table, on input that is shifted and scaled across the range of its dtype.

The lengths are no powers of two, whose reciprocals would be exact. LLVM's optimiser is on, as it is
for users: it fuses a product into a sum in one kernel and not in the next.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_equal, weights
from table import FIRST_ROWS, TABLE, Row
from tiers import quick_only, slow

from jaxpool import as_plain_jax
from jaxpool._backends.gpu import GPU
from jaxpool._primitive import operation

_OVERLAPPING = {"window_shape": (3, 3), "strides": 1, "padding": 1}
_LONG = {"window_shape": 19, "strides": 5, "padding": 9, "axes": -2}
_PACKED = {"num_segments": 5, "axis": -2}
# The table's reducer squares its input, and its range is the user's affair. The rest are the ways
# through the rules that the table does not take, and GeM with no floor to hide small input.
ROWS = {name: row for name, row in TABLE.items() if name != "custom"} | {
    "lp 1": Row("lp_pool", p=1, **_OVERLAPPING),
    "lp 3, long": Row("lp_pool", "mask", p=3, **_LONG),
    "lp traced": Row("lp_pool", "p", "mask", **_OVERLAPPING),
    "gem 2": Row("gem_pool", p=2, eps=0, **_OVERLAPPING),
    "gem traced": Row("gem_pool", "p", eps=0, **_OVERLAPPING),
    "gem near 0": Row("gem_pool", p=0.01, window_shape=(3, 3)),
    "global gem traced": Row("global_gem_pool", "p", "mask", eps=0, axes=(-3, -2)),
    "logsumexp traced": Row("logsumexp_pool", "sharpness", **_LONG),
    "median, long": Row("median_pool", window_shape=(5, 7), strides=3, padding=1),
    "quantile, long": Row("quantile_pool", q=0.9, window_shape=(5, 7), strides=3, padding=1),
    "avg weighted, long": Row("avg_pool", "weights", "mask", **_LONG),
    "sliding deviation": Row("stats_pool", window_shape=(4, 5), strides=(1, 2)),
    "sliding deviation, long": Row("stats_pool", "mask", eps=1e-5, correction=1, **_LONG),
    "sliding deviation weighted": Row("stats_pool", "weights", **_LONG),
    "deviation": Row("global_stats_pool", eps=0, axes=(-3, -2)),
    "deviation of rows": Row("global_stats_pool", eps=0, axes=-2),
    "deviation weighted": Row("global_stats_pool", "weights", eps=0, axes=-2),
    "deviation corrected": Row("global_stats_pool", "mask", eps=0, correction=1, axes=-2),
    "global avg scored": Row("global_avg_pool", "scores", axes=-2),
    "segment deviation": Row("segment_stats_pool", eps=0, correction=1, **_PACKED),
    "segment deviation weighted": Row("segment_stats_pool", "weights", eps=0, **_PACKED),
    "segment avg weighted": Row("segment_avg_pool", "weights", **_PACKED),
    "segment gem traced": Row("segment_gem_pool", "p", eps=0, **_PACKED),
}
FLOAT32 = np.finfo(np.float32)
_SCALED = ["deviation of rows", "deviation weighted", "global avg weighted", "gem 2", "gem traced"]
_SCALED += [
    "segment deviation",
    "segment deviation weighted",
    "segment avg weighted",
    "segment avg scored",
    "sliding deviation weighted",
]


def planes(size, noise, dtype):
    """In each channel, another pattern of about this `size`, whose deviation is not subnormal."""
    noise, least = noise / np.abs(noise).max(), 16 * float(jnp.finfo(dtype).tiny) / size
    patterns = [
        noise[..., 0],
        np.full_like(noise[..., 1], 0.6772314),
        np.maximum(noise[..., 2], 0),
        0.9 + max(1e-2, least) * noise[..., 3],
        -0.7 + max(2e-6, least) * noise[..., 4],
        np.sign(noise[..., 5]) * 1e-6 ** np.abs(noise[..., 5]),
    ]
    return size * np.stack(patterns, -1).astype(float)


def stored(values, dtype):
    """Rounded to `dtype`, with no subnormal number, since XLA may take one for 0."""
    with np.errstate(over="ignore"):
        values = np.asarray(values).astype(dtype)
    return np.where(np.abs(values) < jnp.finfo(dtype).tiny, np.zeros((), dtype), values)


def sizes(dtype):
    """Of the input, each with that of the cotangent, and that of any weights."""
    info = jnp.finfo(dtype)
    low, high = float(info.tiny), float(info.max)
    inputs = [
        low * 64,
        *(high**power for power in (-0.8, -0.52, -0.2, 0, 0.13, 0.5, 0.8)),
        high / 2,
    ]
    others = [1, high**0.3, high**-0.3]
    yield from ((size, 1, 1) for size in inputs)
    yield from ((size, others[1 + i % 2], others[2 - i % 3]) for i, size in enumerate(inputs))
    yield from [(high**0.8, high**0.3, low * 16), (high**-0.8, high**-0.3, high / 4)]
    yield from [(1, high / 4096, 1), (1, low * 4096, 1)]


@functools.cache
def cases(name, dtype):
    """The arrays and cotangents, and the results and the input's gradient that they should give."""
    row, found = ROWS[name], []
    usual = row.draw(row.arrays, (1, 7, 11 if "window_shape" in row.options else 50, 6))
    for size, cotangent_size, weight_size in sizes(dtype):
        arrays = usual | {row.input: stored(planes(size, usual[row.input], dtype), dtype)}
        if "weights" in arrays:
            arrays["weights"] = stored(usual["weights"] * float(weight_size), dtype)
        values, indices = row.wanted(**arrays)
        for i in range(len(values)):
            # One result at a time, so that the gradient of a mean cannot hide a deviation's.
            cotangents = [
                stored(weights(y.shape) * float(cotangent_size) * (i == j), dtype)
                for j, y in enumerate(values)
            ]
            if i:
                # A window of a few elements can have a subnormal deviation, which is taken for 0.
                cotangents[i] *= values[i] >= FLOAT32.tiny
            grad = row.wanted_gradient(cotangents, **arrays)
            found.append((arrays, cotangents, values, indices, grad))
    return found


def per_channel(reduce, array):
    return reduce(np.asarray(array, float).reshape(-1, array.shape[-1]), axis=0)


def assert_accurate(got, wanted, atol, dtype, what, may_overflow=False):
    """To a few roundings of `wanted`, or to `atol`. What does not fit the dtype is infinite."""
    info, got = jnp.finfo(dtype), np.asarray(got, float)
    rtol = max(float(info.eps), 2e-5)
    is_right = np.abs(got - wanted) <= rtol * np.abs(wanted) + atol + 4 * float(info.tiny)
    is_too_large = np.abs(wanted) * (1 + rtol) > float(info.max)
    is_right |= is_too_large & (got == np.copysign(np.inf, wanted))
    wrong = np.argwhere(~(is_right | may_overflow & ~np.isfinite(got)))
    assert not wrong.size, (
        f"{what}: {len(wrong)} wrong in channels {set(wrong[:, -1].tolist())}; "
        f"at {wrong[0]}, {got[*wrong[0]]} for {wanted[*wrong[0]]}"
    )


def check(name, dtype, wrap=lambda pool: pool):
    row = ROWS[name]

    @jax.jit
    def step(arrays, cotangents):
        pool = wrap(lambda x: row(**arrays | {row.input: x}))
        values, pullback, indices = jax.vjp(pool, arrays[row.input], has_aux=True)
        return values, indices, *pullback(cotangents)

    forward = jax.jit(wrap(lambda arrays: row(**arrays)[0]))
    for arrays, cotangents, values, indices, grad in cases(name, dtype):
        x, largest_cotangent = arrays[row.input], np.float64(np.max(cotangents))
        what = f"for input of {np.abs(x).max():.0e} and a cotangent of {largest_cotangent:.0e}"
        got_values, got_indices, got_grad = step(arrays, cotangents)
        assert_equal(got_indices, indices)

        # Terms of this size may cancel. A logarithm near 0 is the difference of two near 1.
        atol = 2e-6 * (per_channel(np.ptp, x) + ("sharpness" in row.parameters))
        atol = 0 if row.input == "scores" else atol
        # As in `jnp.mean`, a plain sum must fit the float that it is taken in.
        is_weighted = bool({"weights", "scores"} & set(arrays))
        is_a_sum = row.function.endswith(("avg_pool", "sum_pool")) and not is_weighted
        may_overflow = is_a_sum & (per_channel(np.sum, abs(x)) > FLOAT32.max)
        for got, wanted in zip([*got_values, *forward(arrays)], values * 2, strict=True):
            assert_accurate(got, wanted, atol, dtype, f"The value {what}", may_overflow)

        # A slope that is subnormal is 0.
        atol = 2e-6 * per_channel(np.max, abs(grad)) + FLOAT32.tiny * largest_cotangent
        assert_accurate(got_grad, grad, atol, dtype, f"The gradient {what}")


@pytest.mark.parametrize("name", quick_only(ROWS, ["deviation of rows", "gem 2"]))
@pytest.mark.parametrize("is_plain", [False, True], ids=["usual", "plain"])
def test_values_and_gradients_are_accurate_across_the_range(name, is_plain):
    check(name, "float32", *[as_plain_jax] * is_plain)


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "name", [n for n, row in ROWS.items() if n in _SCALED or row in FIRST_ROWS.values()]
)
def test_half_floats_are_rounded_once_across_their_range(name, dtype):
    check(name, dtype)


@slow
@pytest.mark.parametrize("name", _SCALED)
def test_the_loops_for_a_gpu_are_accurate_across_the_range(name, backend_for_gpus):
    check(name, "float32")


@pytest.fixture
def backend_for_gpus(monkeypatch):
    """It always takes a scale, where one CPU first tries without."""
    monkeypatch.setattr(operation, "backend_for", lambda platform, devices: GPU)
    jax.clear_caches()
    yield
    jax.clear_caches()
