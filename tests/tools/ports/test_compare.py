import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_equal, normal, tied
from tiers import slow

import jaxpool
from jaxpool import compare_with_torch

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = tied((2, 3, 8, 8))


def ours(name, *args, **options):
    return lambda x: getattr(jaxpool, name)(x, *args, axes=(-2, -1), **options)


FIRST = {"ties": "first"}
# The cause, torch's layer, a port with that fault, and a correct one.
PORTS = [
    ("ties", ("MaxPool2d", 2), ours("max_pool", 2), ours("max_pool", 2, **FIRST)),
    ("shape", ("MaxPool2d", 2), ours("max_pool", 2, 1), ours("max_pool", 2, 2, **FIRST)),
    (
        "shape",
        ("AvgPool2d", 3, 2, 0, True),
        ours("avg_pool", 3, 2),
        ours("avg_pool", 3, 2, ceil_mode=True),
    ),
    (
        "borders",
        ("AvgPool2d", 3, 2, 1, False, False),
        ours("avg_pool", 3, 2, 1),
        ours("avg_pool", 3, 2, 1, count_include_pad=False),
    ),
    (
        "values",
        ("MaxPool2d", 3, 2, 1),
        ours("max_pool", 3, 2, "SAME", **FIRST),
        ours("max_pool", 3, 2, 1, **FIRST),
    ),
    ("layout", ("AvgPool2d", 2), lambda x: linen.avg_pool(x, (2, 2), (2, 2)), ours("avg_pool", 2)),
    ("layout", ("AvgPool2d", 4), lambda x: jaxpool.avg_pool(x, (4, 4)), ours("avg_pool", 4)),
    (
        "gradients",
        ("MaxPool2d", 2),
        lambda x: ours("max_pool", 2)(jax.lax.stop_gradient(x)),
        ours("max_pool", 2, **FIRST),
    ),
    ("ties", ("ReLU", True), lambda x: jnp.maximum(x, 0), jax.nn.relu),
]


@pytest.mark.parametrize(("cause", "layer", "faulty", "correct"), PORTS)
def test_each_fault_is_named_and_each_correct_port_passes(torch, cause, layer, faulty, correct):
    module = getattr(torch.nn, layer[0])(*layer[1:])
    bad, good = (compare_with_torch(module, port, X) for port in (faulty, correct))
    assert (bad.cause, bool(bad), good.cause, bool(good)) == (cause, False, None, True)


@pytest.mark.parametrize("length", [4, 6, 8])
def test_shifted_windows_are_not_taken_for_borders_where_the_middle_agrees_by_chance(torch, length):
    x = np.float32([[np.arange(length) % 4 == 2]]) + 0.1 * normal((1, 1, length))
    port = functools.partial(jaxpool.max_pool, window_shape=3, strides=2, padding="SAME", axes=-1)
    assert compare_with_torch(torch.nn.MaxPool1d(3, 2, 1), port, x).cause == "values"


def test_a_true_norm_differs_from_torchs_on_negative_input_only(torch):
    def theirs(x):
        return torch.nn.functional.lp_pool2d(x, 1, 2)

    port, x = ours("lp_pool", 2, p=1), np.abs(X) + 1
    assert compare_with_torch(theirs, port, x)
    assert compare_with_torch(theirs, port, -x).cause == "values"
    assert compare_with_torch(theirs, port, normal(X.shape)).cause == "values"


def test_flax_needs_channels_last_and_its_stride(torch):
    def cause(*strides, **options):
        pool = functools.partial(linen.max_pool, window_shape=(2, 2), strides=strides)
        return compare_with_torch(torch.nn.MaxPool2d(2), pool, X, **options).cause

    assert (cause(2, 2, channels_last=True), cause(channels_last=True)) == (None, "shape")
    wrong = compare_with_torch(torch.nn.AvgPool2d(2), ours("avg_pool", 2), X, channels_last=True)
    assert wrong.cause == "layout" and "channels_last=False" in str(wrong)


def test_the_worst_element_is_printed_with_both_values_and_tolerances_count(torch):
    def port(x):
        return x.at[1, 2, 3, 4].add(0.25).at[0, 0, 0, 0].add(0.125)

    message, value = str(compare_with_torch(torch.clone, port, X)), X[1, 2, 3, 4]
    assert re.search(
        rf"2 of 384.*\(1, 2, 3, 4\): JAX gives {value + 0.25:g}, and torch {value:g}", message
    )
    assert compare_with_torch(torch.clone, port, X, atol=0.3)


def test_a_tiny_gradient_that_is_stopped_does_not_pass(torch):
    def port(x):
        return 1e-9 * jax.lax.stop_gradient(x).sum()

    assert compare_with_torch(lambda x: 1e-9 * x.sum(), port, X).cause == "gradients"


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_tensors_and_indices(torch, dtype):
    x, module = (
        torch.tensor(X).to(getattr(torch, dtype)),
        torch.nn.MaxPool2d(2, return_indices=True),
    )
    assert compare_with_torch(module, ours("max_pool_with_indices", 2), x)
    assert (
        compare_with_torch(module, ours("max_pool_with_indices", 2, ties="split"), x).cause
        == "ties"
    )


def test_modules_and_the_input_are_left_as_they_were(torch):
    theirs = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.BatchNorm2d(3))
    port, x = nnx.Sequential(nnx.relu, nnx.BatchNorm(3, rngs=nnx.Rngs(0))), torch.tensor(X)
    assert compare_with_torch(theirs, port, x, channels_last=True)
    assert_equal(x, X)
    assert not theirs[1].running_mean.any() and theirs[1].weight.grad is None
    assert not port.layers[1].mean[...].any()


def test_torch_runs_without_tf32_both_ways_and_gets_its_settings_back(torch, request):
    holders, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), []
    for holder in holders:
        usual = holder.fp32_precision
        request.addfinalizer(functools.partial(setattr, holder, "fp32_precision", usual))
        holder.fp32_precision = "tf32"

    def note(*_):
        seen.extend(holder.fp32_precision for holder in holders)

    def theirs(x):
        note()
        x.register_hook(note)
        return x.sin()

    assert compare_with_torch(theirs, jnp.sin, X)
    note()
    # Two forward passes and one backward.
    assert seen == ["ieee"] * 6 + ["tf32"] * 2


def test_an_error_that_no_layout_mends_is_raised(torch):
    with pytest.raises(ValueError, match=r"^window_shape"):
        compare_with_torch(torch.clone, ours("max_pool", 99), X)


def test_float64_needs_x64(torch):
    call = functools.partial(compare_with_torch, torch.sin, jnp.sin, X.astype(float))
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        call()
    with jax.enable_x64(True):
        assert call()


@pytest.mark.parametrize(
    ("name", "value"),
    [("x", X.astype(complex)), ("x", X[:0]), ("rtol", -1), ("channels_last", "yes")],
)
def test_bad_input_is_named(torch, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        compare_with_torch(torch.sin, jnp.sin, **{"x": X, name: value})


def test_without_torch_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        compare_with_torch(abs, abs, X)
