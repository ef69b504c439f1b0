"""Seeded random cases. `--hypothesis-profile=thorough` runs ten times as many."""

import dataclasses
import functools
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_pairs_close,
    normal,
    tied,
    value_and_gradient,
    weights,
)
from hypothesis import find, given, settings
from hypothesis import strategies as st
from tiers import slow

import jaxpool
from jaxpool import reference

TIES = st.fixed_dictionaries({"ties": st.sampled_from(["split", "first"])})
OPTIONS = {
    "max_pool": TIES,
    "min_pool": TIES,
    "median_pool": TIES,
    "quantile_pool": st.fixed_dictionaries(
        {
            "q": st.sampled_from([0, 0.1, 1 / 3, 0.75, 1]),
            "ties": st.sampled_from(["split", "first"]),
        }
    ),
    "sum_pool": st.just({}),
    "avg_pool": st.fixed_dictionaries(
        {"count_include_pad": st.booleans(), "divisor_override": st.sampled_from([None, None, 3])}
    ),
    "lp_pool": st.fixed_dictionaries({"p": st.sampled_from([0.7, 1, 1.5, 2, 3, 20, np.inf])}),
    "gem_pool": st.fixed_dictionaries({"p": st.sampled_from([1, 2.5, 3])}),
    "logsumexp_pool": st.fixed_dictionaries({"sharpness": st.sampled_from([0.5, 1, 10])}),
}


@dataclasses.dataclass
class Case:
    x: np.ndarray
    window: dict

    def pool(self, name, **options):
        return functools.partial(getattr(jaxpool, name), **self.window, **options)


@st.composite
def slides(draw, longest, symmetric):
    """One pooled axis: its length, and its window's size, stride, padding and dilation."""
    size = draw(st.integers(1, 3) | st.integers(1, longest))
    stride, dilation = draw(st.integers(1, 4)), draw(st.sampled_from([1, 1, 2, 3]))
    span = dilation * (size - 1) + 1
    low = draw(st.integers(0, span - 1))
    high = low if symmetric else draw(st.integers(0, span - 1))
    if symmetric:
        length = span + stride * draw(st.integers(0, 3)) - 2 * low
        length += stride * max(0, -((length - dilation) // stride))
    else:
        length = max(dilation, span - low - high + draw(st.integers(0, longest + 1)))
    return length, size, stride, (low, high), dilation


@st.composite
def cases(draw, symmetric=False):
    """Hypothesis draws the geometry, so that it can shrink it. Only the values come from a seed."""
    rank = draw(st.integers(1, 3))
    along = [draw(slides({1: 40, 2: 6, 3: 3}[rank], symmetric)) for _ in range(rank)]
    lengths, sizes, strides, padding, dilation = map(list, zip(*along, strict=True))
    shape = np.array([0] * rank + draw(st.lists(st.integers(1, 2), max_size=2)))
    order = draw(st.permutations(range(len(shape))))
    shape[:rank] = lengths
    shape = shape[np.argsort(order)]
    if not symmetric:
        padding = draw(st.sampled_from([padding] * 7 + ["SAME", "SAME_LOWER", "CAUSAL"]))
    mask_shape = [draw(st.sampled_from([n, n, 1])) for n in shape] if draw(st.booleans()) else None

    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    window = {
        "window_shape": sizes,
        "strides": strides,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": draw(st.booleans()),
        "axes": order[:rank],
        "mask": None if mask_shape is None else rng.random(mask_shape) < 0.6,
        "pad_mode": draw(st.sampled_from([None] * 8 + ["reflect", "symmetric", "edge", "wrap"])),
    }
    return Case(rng.integers(-2, 3, shape).astype(np.float32), window)


@slow
def test_a_failing_case_shrinks_to_the_smallest():
    case = find(
        cases(),
        lambda case: max(case.window["strides"]) > 2 and case.x.size > 3,
        settings=settings(max_examples=500),
    )
    assert case.x.size == 4 and max(case.window["strides"]) == 3 and case.window["mask"] is None


@slow
@pytest.mark.parametrize("name", ["max_pool", "min_pool", "avg_pool", "lp_pool"])
@given(case=cases(), data=st.data())
def test_each_rule_equals_the_reference_on_each_back_end(backend, name, case, data):
    check_against_reference(name, case, data)


@pytest.mark.parametrize(
    "name", ["median_pool", "quantile_pool", "sum_pool", "gem_pool", "logsumexp_pool"]
)
@given(case=cases(), data=st.data())
def test_the_pools_built_on_those_rules_equal_the_reference(name, case, data):
    check_against_reference(name, case, data)


def check_against_reference(name, case, data):
    options = data.draw(OPTIONS[name]) | case.window
    dtype = data.draw(st.sampled_from(["float32", "float32", "bfloat16", "float16", "int8"]))
    x, pool, loops = (
        case.x,
        functools.partial(getattr(jaxpool, name), **options),
        getattr(reference, name),
    )
    if dtype != "int8":
        if name in ("max_pool", "min_pool") and data.draw(st.booleans()):
            x = np.select([x == 2, x == -2, x == 1], [np.nan, -np.inf, np.inf], x)
        if options["mask"] is not None:
            x = np.where(options["mask"], x, np.nan)
    x, y = jnp.asarray(x, dtype), loops(x, **options)
    # A half-precision result is the exact one, rounded once.
    tolerance = {"rtol": float(jnp.finfo(dtype).eps)} if dtype.endswith("16") else {}
    if dtype == "int8":
        assert_pairs_close([pool(x)], [y])
        return

    def results(x):
        return pool(x), *value_and_gradient(pool, x)

    wanted = y, y, loops.grad(weights(y.shape), x, **options)
    run = results if data.draw(st.booleans(), label="eager") else jax.jit(results)
    assert_pairs_close(run(x), wanted, **tolerance)


@given(case=cases(), data=st.data())
def test_statistics_equal_the_reference(backend, case, data):
    x, options = 1e4 + case.x, {"eps": data.draw(st.sampled_from([0, 0.5]))}
    if data.draw(st.booleans(), label="weighted"):
        options["weights"] = np.abs(tied([data.draw(st.sampled_from([n, 1])) for n in x.shape]))
    else:
        options["correction"] = data.draw(st.sampled_from([0, 1]))
    if case.window["mask"] is not None:
        x = np.where(case.window["mask"], x, np.nan)
    wanted = reference.stats_pool(x, **case.window, **options)
    cotangents = weights(wanted[0].shape), normal(wanted[0].shape)
    grad = reference.stats_pool.grad(cotangents, x, **case.window, **options)

    @jax.jit
    def results(x):
        pair, pullback = jax.vjp(case.pool("stats_pool", **options), x)
        return pair, *pullback(cotangents)

    pair, got = results(x)
    assert_pairs_close(pair, wanted)
    # It is a sum of terms that may cancel.
    assert_close(got, grad, atol=2e-6 * np.abs(grad).max())


@given(case=cases())
def test_modes_equal_the_reference(case):
    labels = case.x.astype(np.int32)
    assert_equal(case.pool("mode_pool")(labels), reference.mode_pool(labels, **case.window))


@given(case=cases())
def test_indices_and_masks_equal_the_reference(backend, case):
    wanted = reference.max_pool_with_indices(case.x, **case.window)
    assert_equal(jax.jit(case.pool("max_pool_with_indices"))(case.x), wanted)
    mask = case.window.pop("mask")
    mask = np.broadcast_to(True if mask is None else mask, case.x.shape)
    assert_equal(case.pool("pool_mask")(mask), wanted[1] >= 0)


@given(cases(), TIES)
def test_max_passes_on_the_whole_gradient_of_every_window_that_is_not_empty(case, ties):
    y, grad = jax.jit(functools.partial(value_and_gradient, case.pool("max_pool", **ties)))(case.x)
    is_full = reference.max_pool(np.ones_like(case.x), **case.window)
    assert_close(np.sum(grad, dtype=np.float32), (weights(y.shape) * is_full).sum())


@given(cases(), st.sampled_from(list(OPTIONS)), st.data())
def test_forward_and_reverse_mode_are_adjoint(case, name, data):
    pool, tangent = case.pool(name, **data.draw(OPTIONS[name])), normal(case.x.shape)
    pushed, (y, grad) = jax.jit(
        lambda x: (jax.jvp(pool, (x,), (tangent,))[1], value_and_gradient(pool, x))
    )(case.x)
    terms = np.asarray(grad, float) * tangent
    assert_close(
        np.vdot(np.asarray(pushed, float), weights(y.shape)),
        terms.sum(),
        atol=2e-6 * np.abs(terms).sum(),
    )


@given(cases(symmetric=True))
def test_split_commutes_with_flipping(case):
    flip, mask = functools.partial(np.flip, axis=case.window["axes"]), case.window.pop("mask")

    @jax.jit
    def gradient(x, mask):
        return jax.grad(lambda x: jnp.exp(case.pool("max_pool")(x, mask=mask)).sum())(x)

    flipped = gradient(flip(case.x), None if mask is None else flip(mask))
    assert_close(flip(flipped), gradient(case.x, mask))


SMALL = st.integers(1, 4)
ATOMS = st.one_of(
    st.integers(-3, 9),
    st.sampled_from(
        [None, True, 2.5, np.nan, "same", "x", 2**31, 2**40, 2**70, 1j, {}, np.ones(2)]
    ),
)
ANYTHING = st.one_of(
    SMALL,
    st.tuples(SMALL, SMALL),
    st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3), max_leaves=4),
)
MASKS = st.lists(st.sampled_from([1, 2, 5]), max_size=5).map(lambda shape: np.ones(shape, bool))
LIKELY = {"mask": MASKS, "weights": MASKS.map(np.float32), "pad_mode": st.just("reflect")}
SLIDES = ["window_shape", "strides", "padding", "dilation", "ceil_mode", "axes", "mask", "pad_mode"]
ARGUMENTS = {
    "max_pool": [*SLIDES, "ties"],
    "max_pool_with_indices": SLIDES,
    "avg_pool": [*SLIDES, "count_include_pad", "divisor_override", "weights"],
    "sum_pool": SLIDES,
    "stats_pool": [*SLIDES, "weights", "eps", "correction"],
    "area_pool": ["output_shape", "axes"],
    "lp_pool": [*SLIDES, "p"],
    "gem_pool": [*SLIDES, "p", "eps"],
    "logsumexp_pool": [*SLIDES, "sharpness"],
    "median_pool": SLIDES,
    "blur_pool": ["window_shape", "strides", "pad_mode", "axes", "padding"],
    "adaptive_avg_pool": ["output_shape", "axes"],
    "adaptive_max_pool": ["output_shape", "axes", "ties"],
    "global_gem_pool": ["axes", "mask", "keepdims", "p"],
    "global_stats_pool": ["axes", "mask", "keepdims", "weights", "eps"],
    "segment_max_pool": ["segment_ids", "num_segments", "axis", "mask", "ties"],
}


@settings(max_examples=15 * settings.default.max_examples)
@given(
    st.sampled_from(list(ARGUMENTS)),
    st.sampled_from([(2, 5, 5, 2)] * 4 + [(), (5,), (0, 1, 5, 1), (2, 0, 5)]),
    st.data(),
)
def test_any_arguments_work_or_raise_our_own_error(name, shape, data):
    arguments = {ARGUMENTS[name][0]: (1, 2)} | ({"num_segments": 3} if "segment" in name else {})
    for argument in data.draw(st.lists(st.sampled_from(ARGUMENTS[name]), max_size=3)):
        arguments[argument] = data.draw(LIKELY.get(argument, st.nothing()) | ANYTHING)
    pool = jax.jit(lambda x: jax.tree.leaves(getattr(jaxpool, name)(x, **arguments))[0])
    try:
        lowered = pool.lower(np.ones(shape, np.float32))
    except (ValueError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        assert Path(frame.filename).is_relative_to(Path(jaxpool.__file__).parent), error
        assert frame.line.startswith("raise"), error
        assert str(error).startswith(("x", *ARGUMENTS[name])), error
    else:
        assert 0 not in lowered.compile().out_info.shape or 0 in shape
