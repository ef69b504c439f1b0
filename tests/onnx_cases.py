"""Conversions with the real jax2onnx and onnxruntime.

jax2onnx patches JAX, so `test_onnx.py` runs this file in a process of its own. To run it directly:
`pytest tests/onnx_cases.py`. `JAXPOOL_ONNX_CASES` is the number of random geometries.
"""

import collections
import doctest
import functools
import importlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_equal, normal, tied
from table import EVERY, NOT_LINEAR
from tiers import quick_first, quick_only, slow

import jaxpool
import jaxpool.linen
import jaxpool.nnx
import jaxpool.onnx
from benchmarks import onnx_export
from jaxpool import as_plain_jax, reference
from jaxpool.compat import torch, torch_nn
from jaxpool.onnx import to_onnx

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROOT = Path(__file__).parents[1]
IMAGES = ("B", 8, 8, 2)
X = tied((3, 8, 8, 2))
CUMSUM = jnp.cumsum


def spec(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def runner(model):
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def operators(model):
    return collections.Counter(node.op_type for node in model.graph.node)


def assert_same(got, wanted, **tolerances):
    for a, b in zip(got, jax.tree.leaves(wanted), strict=True):
        assert a.shape == b.shape
        assert_close(a.astype(float), np.asarray(b, float), **tolerances)


def test_no_conversion_changes_a_later_call():
    """This comes first, because jax2onnx does some of its harm only once."""
    x, wanted = normal((2, 6, 6, 1)), functools.partial(reference.lp_pool, window_shape=(2, 2))
    pool = jax.jit(lambda x: jaxpool.lp_pool(x, (2, 2)))
    model = jax.jit(lambda x: jnp.where(x > 9, x, x) * pool(x).sum())
    runner(to_onnx(model, [x.shape]))
    assert jnp.cumsum is CUMSUM
    with pytest.raises(NotImplementedError, match="a derivative through lp_pool"):
        to_onnx(jax.grad(lambda x: model(x).sum()), [x.shape])
    with pytest.raises(NotImplementedError, match=r"lp_pool by itself.*jaxpool\.onnx\.to_onnx"):
        jax2onnx.to_onnx(pool, [x.shape])
    jax2onnx.to_onnx(as_plain_jax(lambda x: jaxpool.lp_pool(x, (2, 2))), [x.shape])
    for fn in (pool, as_plain_jax(pool), lambda x: jaxpool.lp_pool(x, (2, 2))):
        assert_close(fn(x), wanted(x))
    assert_close(model(x), x * wanted(x).sum())


def random_case(seed):
    """A pool's name and options, its input's shape for the converter, and two shapes to run at."""
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    rank = choose(1, 2, 2, 2, 3)
    sizes, strides = rng.integers(1, 5, (2, rank)).tolist()
    dilation = [choose(1, 1, 1, 2, 3) for _ in sizes]
    spans = [d * (k - 1) + 1 for k, d in zip(sizes, dilation, strict=True)]
    pairs = [tuple(rng.integers(0, span, 2).tolist()) for span in spans]
    padding = choose("VALID", "SAME", "SAME", "SAME_LOWER", "CAUSAL", pairs, pairs, pairs)
    before, after = choose(*[(["B"], [3]), (["B", 2], [])] * 3, ([], []), (["B", 2], [1, 2]))
    options = {
        "window_shape": sizes,
        "strides": strides,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": choose(False, True),
        "axes": tuple(range(len(before), len(before) + rank)),
        "pad_mode": choose(*[None] * 12, "reflect", "symmetric", "edge", "wrap"),
    }
    if padding == "VALID":
        options["pad_mode"] = None
    is_symbolic = [choose(True, True, False) for _ in sizes] if seed % 2 else [False] * rank
    name = choose("max_pool", "min_pool", "avg_pool", "avg_pool")
    if not any(is_symbolic):
        name = choose(name, name, "max_pool_with_indices")
    if name == "avg_pool":
        options |= {"count_include_pad": choose(False, True)}
        options |= {"divisor_override": choose(*[None] * 5, 3)}
    first, second = (np.add(spans, rng.integers(0, 6, rank)).tolist() for _ in range(2))
    second = np.where(is_symbolic, second, first).tolist()
    named = ["DHW"[i] if is_symbolic[i] else n for i, n in enumerate(first)]
    shapes = [
        [batch if n == "B" else n for n in (*before, *lengths, *after)]
        for batch, lengths in ((1, first), (2, second))
    ]
    return name, options, choose(False, False, False, True), (*before, *named, *after), shapes


@pytest.mark.parametrize(
    "seed", quick_first(range(int(os.environ.get("JAXPOOL_ONNX_CASES", "40"))), 4)
)
def test_random_geometries_give_the_references_values(seed):
    name, options, is_masked, shape, shapes = random_case(seed)

    def pool(x, library=jaxpool):
        return getattr(library, name)(x, mask=(x < 2) if is_masked else None, **options)

    run = runner(to_onnx(as_plain_jax(pool) if seed % 5 == 4 else pool, [shape]))
    for x in map(tied, shapes):
        assert_same(run(x), pool(x, reference))


POOLS = EVERY | {
    "lp inf": NOT_LINEAR["lp inf"],
    "lp learned": jaxpool.nnx.LpPool((5, 5), 1, 2, p=2.5, learn_p=True, pad_mode="edge"),
    "gem near 0": lambda x: jaxpool.gem_pool(x, (2, 2), p=1e-3),
    "global gem 2.5": lambda x: jaxpool.global_gem_pool(x, (1, 2), p=2.5, mask=x != 0),
    "global max masked": lambda x: jaxpool.global_max_pool(x, (1, 2), mask=x > 1),
    "segments by row": lambda x: jaxpool.segment_avg_pool(x, (x[:, :, 0, 0] > 0) * 1, 2, axis=1),
    "segment indices by row": lambda x: jaxpool.segment_max_pool_with_indices(
        x, jnp.where(x[:, :, 0, 0] > 0, 2, -1), 3, axis=1
    ),
    "long median": lambda x: jaxpool.median_pool(x, (6, 6), 1),
    "long stats": lambda x: jaxpool.stats_pool(x, (19,), 1, "CAUSAL", weights=x * x),
    "long mode": lambda x: jaxpool.mode_pool(jnp.round(x).astype(np.int32), (6, 6), 2),
    "mask": lambda x: jaxpool.pool_mask(x > 1, (3, 3), 2, 1),
    "linen": lambda x: jaxpool.linen.GeMPool((2, 2)).apply({}, x),
    "torch lp": lambda x: torch.lp_pool2d(x * x, 3, 2),
    "torch layer": torch_nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "vmap": jax.vmap(EVERY["unpool"]),
    "fractional": lambda x: torch.fractional_max_pool2d(
        x[:1], 2, (5, 1), _random_samples=np.abs(normal((1, 8, 2))) % 1
    ),
}


@pytest.mark.parametrize("name", quick_only(POOLS, ["unpool"]))
def test_every_pool_gives_jaxs_values(name):
    pool = jax.jit(lambda x: POOLS[name](x))
    run = runner(to_onnx(pool, [IMAGES]))
    for x in (X, normal(X.shape)):
        assert_same(run(x), pool(x))
        assert [y.dtype for y in run(x)] == [y.dtype for y in jax.tree.leaves(pool(x))]


@slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float16", "int64", "float64"])
def test_other_dtypes_convert(dtype):
    def pools(x, library=jaxpool):
        y, indices = library.max_pool_with_indices(x[:, :4, :4], (2, 2))
        return [
            library.min_pool(x, (3, 3), 2, "SAME", mask=x[..., :1] == 0),
            library.avg_pool(x, (2, 2), 1, 1, pad_mode="edge"),
            library.global_max_pool(x, (1, 2)),
            library.segment_max_pool(x, np.array([1, -1, 1, 0], np.int32), 3, axis=1),
            library.max_unpool(y, indices, (4, 4)),
        ]

    x, is_wide = np.abs(tied((2, 4, 7, 2))).astype(dtype), dtype.endswith("64")
    with jax.enable_x64(is_wide):
        model = to_onnx(pools, [spec(x.shape, dtype)])
    assert_same(runner(model)(x), pools(x, reference))


@pytest.mark.parametrize(
    ("pool", "nodes"),
    [
        (torch_nn.MaxPool2d(3, 2, 1, dilation=2, ceil_mode=True), ["MaxPool"]),
        (torch_nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), ["AveragePool"]),
        (lambda x: jaxpool.max_pool(x, 7, 2, "SAME", axes=(2, 3)), ["MaxPool"]),
        (lambda x: jaxpool.min_pool(x, 2, axes=(2, 3)), ["Neg", "MaxPool", "Neg"]),
        (lambda x: jaxpool.sum_pool(x, 3, 2, 1, axes=(2, 3)), ["AveragePool", "Mul"]),
        (torch_nn.AdaptiveAvgPool2d(1), ["GlobalAveragePool"]),
        (torch_nn.AdaptiveMaxPool2d(1), ["GlobalMaxPool"]),
    ],
)
def test_a_pool_that_onnx_has_is_one_node_at_any_size(pool, nodes):
    model = to_onnx(pool, [("B", 2, "H", "W")])
    assert [node.op_type for node in model.graph.node] == nodes
    x = normal((2, 2, 9, 12))
    assert_same(runner(model)(x), pool(x))


@slow
def test_lengths_are_right_after_many_pools():
    def flat(x, library=jaxpool):
        x = library.max_pool(x, (3,), 2, 1, ceil_mode=True)
        for _ in range(3):
            x = library.avg_pool(x, (2,), 1) + library.min_pool(x, (2,), 1)
            x = library.max_pool(x, (3,), 2, ceil_mode=True)
        x = library.avg_pool(x, (2,), 3, "SAME", count_include_pad=False)
        return x.reshape(x.shape[0], x.shape[1] * 2)

    run = runner(to_onnx(flat, [("B", "T", 2)]))
    for x in (normal((2, n, 2)) for n in range(45, 190, 7)):
        assert_same(run(x), flat(x, reference))


@slow
@pytest.mark.parametrize("name", onnx_export.NETWORKS)
def test_a_network_has_no_more_nodes_than_with_flaxs_pools(name):
    ours, flaxs = onnx_export.converted(name, ("B", 16, 16, 3))
    assert operators(ours).total() <= operators(flaxs).total()
    x = normal((2, 16, 16, 3))
    assert_same(runner(ours)(x), runner(flaxs)(x), atol=1e-5)


@slow
def test_a_segnet_converts():
    rngs = nnx.Rngs(0)
    convs = [
        nnx.Conv(*channels, (3, 3), rngs=rngs) for channels in [(2, 4), (4, 4), (4, 4), (4, 3)]
    ]

    def segnet(x):
        places = []
        for conv in convs[:2]:
            lengths = x.shape[1:3]
            x, indices = jaxpool.max_pool_with_indices(nnx.relu(conv(x)), (2, 2), ceil_mode=True)
            places.append((indices, lengths))
        for conv in convs[2:]:
            x = conv(jaxpool.max_unpool(x, *places.pop()))
        return x

    model, x = to_onnx(segnet, [("B", 9, 14, 2)]), normal((3, 9, 14, 2))
    assert operators(model)["MaxPool"] == operators(model)["ScatterElements"] == 2
    assert_same(runner(model)(x), jax.jit(segnet)(x), atol=1e-5)


@slow
def test_the_ported_resnet_gives_torchs_logits(torch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    port = importlib.import_module("port_resnet")
    try:
        weights = port.load_file(port.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    model = to_onnx(port.flax_resnet(weights), [("B", 64, 75, 3)])
    assert operators(model)["MaxPool"] == operators(model)["GlobalAveragePool"] == 1
    x = normal((2, 64, 75, 3))
    wanted = port.torch_resnet(weights, torch.tensor(x).permute(0, 3, 1, 2)).numpy()
    assert_same(runner(model)(x), wanted, atol=1e-4)


def test_bad_ids_and_indices_spoil_their_row_and_a_repeated_index_keeps_the_last():
    inputs = [("B", 3), spec(("B", 3), "int32")]
    x = np.float32([[1, 2, 4]] * 3)
    places = np.int32([[1, 1, -1], [0, 2, 1], [0, -2, 1]])
    nan = [np.nan] * 2
    unpool = runner(to_onnx(lambda y, at: jaxpool.max_unpool(y, at, 2, axes=1), inputs))
    assert_equal(unpool(x, places)[0], [[0, 2], nan, nan])
    mean = runner(to_onnx(lambda x, ids: jaxpool.segment_avg_pool(x, ids, 2, axis=1), inputs))
    assert_equal(mean(x, places)[0], [[0, 1.5], nan, [1, 4]])


@slow
def test_a_long_segment_of_any_length_is_summed_accurately():
    inputs = [("N",), spec(("N",), "int32")]
    run = runner(to_onnx(lambda x, ids: jaxpool.segment_avg_pool(x, ids, 2), inputs))
    assert_close(run(np.full(10**6, 0.1, np.float32), np.ones(10**6, np.int32))[0], [0, 0.1])


@slow
@pytest.mark.parametrize("convert", [to_onnx, jax2onnx.to_onnx])
@pytest.mark.parametrize("shape", [(1, 4, 4, 1), ("B", "H", "W", 1)])
def test_as_plain_jax_keeps_a_nan_and_an_infinity(convert, shape):
    def pools(x, library=jaxpool):
        return library.max_pool(x, (2, 2)), library.global_max_pool(x, (1, 2))

    x = normal((1, 4, 4, 1))
    x[0, 0, 0] = x[0, 1, 3] = np.nan
    x[0, 2:, 2:] = -np.inf
    assert_same(runner(convert(as_plain_jax(pools), [shape]))(x), pools(x, reference))


@slow
def test_the_converters_options_are_passed_on(tmp_path):
    options = {"return_mode": "file", "output_path": tmp_path / "pool.onnx", "opset": 21}
    path = to_onnx(EVERY["avg"], [IMAGES], inputs_as_nchw=[0], input_names=["image"], **options)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"image": X.transpose(0, 3, 1, 2)})
    assert_close(y, reference.avg_pool(X, (3, 3), 2, 1, count_include_pad=False))


@slow
def test_a_jit_converts_and_a_scan_stays_a_loop():
    pool = jax.jit(lambda x: jaxpool.max_pool(x, (2, 2), 1, "SAME"))

    def model(x):
        return pool(jax.lax.scan(lambda x, _: (pool(x) - 1, None), pool(x), length=3)[0])

    converted = to_onnx(model, [X.shape])
    assert operators(converted)["Loop"] == 1
    assert_same(runner(converted)(X), reference.max_pool(X, (6, 6), 1, [(0, 5)] * 2) - 3)


@slow
def test_a_model_with_swapped_pools_or_hooks_converts_but_its_gradient_does_not():
    def model(x):
        return nnx.relu(linen.avg_pool(x, window_shape=(2, 2), strides=(2, 2)))

    hooked = jaxpool.rewrite_gradients(model, lambda site: lambda grad, *_: 5 * grad)
    for fn in (jaxpool.swap_pools(model), hooked):
        assert_same(runner(to_onnx(fn, [IMAGES]))(X), reference.avg_pool(X, (2, 2)).clip(0))
    for tool, wrap in {
        "swap_pools": jaxpool.swap_pools,
        "rewrite_gradients": functools.partial(jaxpool.rewrite_gradients, hook_for=print),
    }.items():
        with pytest.raises(NotImplementedError, match=f"a derivative through {tool}"):
            to_onnx(jax.grad(wrap(lambda x: (x * x).sum())), [IMAGES])


def _dilated_input(x):
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, (2,), (1,), [(0, 0)], (2,))


def _two_operands(x):
    def merge(a, b):
        return jnp.maximum(a[0], b[0]), a[1] + b[1]

    return jax.lax.reduce_window((x, x), (-np.inf, 0.0), merge, (2,), (1,), "VALID")


def _product(x):
    return jax.lax.reduce_window(x, 1.0, jax.lax.mul, (2,), (1,), "VALID")


ANY_HEIGHT = ("B", "H", 8, 2)
REFUSALS = {
    "random": (EVERY["fractional"], IMAGES, 23, "fractional_max_pool cannot be .* random numbers"),
    "median": (EVERY["median"], ANY_HEIGHT, 23, "median_pool cannot be .* symbolic length H"),
    "adaptive": (EVERY["adaptive avg"], ANY_HEIGHT, 23, "adaptive_avg_pool cannot be .* symbolic"),
    "bfloat16": (
        EVERY["max 2/2"],
        spec(X.shape, "bfloat16"),
        23,
        "max_pool .* bfloat16. Cast to float32",
    ),
    "int16": (EVERY["avg"], spec(X.shape, "int16"), 23, "avg_pool .* int16. Cast to int32"),
    "integer mean": (
        torch_nn.AvgPool2d(2),
        spec(X.shape, "int32"),
        23,
        "avg_pool .* Cast the input to a float",
    ),
    "atanh": (POOLS["gem near 0"], spec(X.shape, "float64"), 23, "gem_pool .* Pool float32"),
    "opset": (EVERY["max 2/2"], IMAGES, 12, "max_pool .* Pass opset=13"),
    "scatter": (EVERY["segment max"], IMAGES, 17, "segment_max_pool .* Pass opset=18"),
    "dilated mean": (
        lambda x: jaxpool.avg_pool(x, (2, 2), dilation=2),
        IMAGES,
        18,
        "avg_pool .* Pass opset=19",
    ),
    "ceil_mode": (
        lambda x: jaxpool.max_pool(x, (2, 3), (2, 2), 1, ceil_mode=True),
        ("B", 5, 8, 2),
        21,
        "max_pool .* ceil_mode .* Pass opset=22",
    ),
    "base dilation": (_dilated_input, (8,), 23, "reduce_window cannot be .* base_dilation"),
    "two operands": (_two_operands, (8,), 23, "reduce_window cannot be .* several operands"),
    "product": (_product, ("T",), 23, "reduce_window cannot be .* Fix the lengths"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_converted_is_refused_by_name(name):
    pool, shape, opset, message = REFUSALS[name]
    with (
        jax.enable_x64(name == "atanh"),
        pytest.raises((NotImplementedError, TypeError), match=message),
    ):
        to_onnx(pool, [shape], opset=opset)


@pytest.mark.parametrize("opset", quick_first([14, 13, 17, 21]))
def test_an_older_opset_gives_a_valid_model(opset):
    def pools(x, library=jaxpool):
        return (
            library.max_pool(x[0, ..., 0], 2, axes=(0, 1)),
            library.avg_pool(x, (3, 3), 2, ceil_mode=True),
            library.global_max_pool(x, (1, 2)),
        )

    assert_same(runner(to_onnx(pools, [X.shape], opset=opset))(X), pools(X, reference))


def test_an_average_of_ones_is_one_at_the_edges_under_ceil_mode():
    """onnxruntime 1.24 to 1.28 give 0.5 and 0.25 there."""
    run = runner(to_onnx(torch_nn.AvgPool2d(2, ceil_mode=True), [(1, 1, 3, 3)]))
    assert_equal(run(np.ones((1, 1, 3, 3), np.float32))[0], np.ones((1, 1, 2, 2)))


@slow
@pytest.mark.parametrize("name", [name for name in jaxpool.__all__ if name.startswith("segment_")])
def test_the_number_of_segments_may_be_symbolic(name):
    def pool(x, ids, like, library=jaxpool):
        return getattr(library, name)(x, ids, like.shape[0])

    run = runner(to_onnx(pool, [("E", 2), spec(("E",), "int32"), ("N",)]))
    for ids, count in [([1, 0, 1, -1, 1], 3), ([0, 0], 1)]:
        arrays = normal((len(ids), 2)), np.int32(ids), normal(count)
        assert_same(run(*arrays), pool(*arrays, reference))


def test_the_docstrings_example_runs():
    assert doctest.testmod(jaxpool.onnx, extraglobs={"jaxpool": jaxpool}) == (0, 4)
