"""Every pool of the table, under each transformation of each subset of its array arguments."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, weights
from jax import lax
from jax.sharding import AxisType
from table import FIRST_ROWS, SCORED_ROWS, UNWEIGHTED_ROWS
from tiers import slow

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROWS = FIRST_ROWS | SCORED_ROWS | UNWEIGHTED_ROWS
SHAPE = (2, 7, 7, 3)
QUICK = {("global_avg_pool", ("x",)), ("max_unpool", ("y",))}


def subsets(names):
    return [each for n in range(len(names)) for each in itertools.combinations(names, n + 1)]


each_subset = pytest.mark.parametrize(
    ("function", "subset"),
    [
        pytest.param(
            function,
            subset,
            id=f"{function}-{'+'.join(subset)}",
            marks=() if (function, subset) in QUICK else slow,
        )
        for function, row in ROWS.items()
        for subset in subsets(row.every_array)
        if function not in SCORED_ROWS or "scores" in subset
    ],
)


def floats_of(arrays):
    return {name: a for name, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}


@functools.cache
def example(function, redrawn=()):
    """The function's arrays, some with other values; its results; and their gradients."""
    row = ROWS[function]
    arrays = row.draw(row.every_array, SHAPE) | row.draw(redrawn, SHAPE, seed=1)
    values, indices = row.wanted(**arrays)

    def differences(name):
        """No example in the batch depends on another, so one step serves them all."""
        start, slopes = arrays[name].astype(float), np.zeros(arrays[name].shape)
        for place in np.ndindex(start.shape[1:]):
            step = np.zeros(start.shape[1:])
            step[place] = 1e-6
            higher, lower = (row.wanted(**arrays | {name: start + h})[0] for h in (step, -step))
            change = sum((a - b) * weights(a.shape) for a, b in zip(higher, lower, strict=True))
            slopes[:, *place] = change.reshape(len(start), -1).sum(1) / 2e-6
        return slopes

    grads = {name: differences(name) for name in floats_of(arrays) if name != row.input}
    grads[row.input] = row.wanted_gradient([weights(y.shape) for y in values], **arrays)
    return arrays, (values, indices), grads


def results_and_gradients(pool, arrays, moving=None, extra_axes=0):
    """Of `pool(**arrays)`, in the floats that are `moving`, or in all."""

    def total(floats):
        results = pool(**arrays | floats)
        return sum((y * weights(y.shape[extra_axes:])).sum() for y in results[0]), results

    grads, results = jax.grad(total, has_aux=True)(floats_of(arrays if moving is None else moving))
    return results, grads


def assert_right(got, wanted):
    ((values, indices), grads), ((wanted_values, wanted_indices), wanted_grads) = got, wanted
    assert_equal(indices, wanted_indices)
    assert_close(values, wanted_values)
    for name, grad in grads.items():
        assert grad.shape == wanted_grads[name].shape
        # It is a sum of terms that may cancel.
        assert_close(grad, wanted_grads[name], atol=2e-6 * np.abs(wanted_grads[name]).max())


@each_subset
def test_any_arguments_may_be_traced_and_differentiated_in_either_mode(function, subset):
    row, (arrays, *wanted) = ROWS[function], example(function)
    tangents = floats_of(row.draw(subset, SHAPE, seed=2))

    @jax.jit
    def both_modes(traced):
        given = arrays | traced
        moved = jax.jvp(lambda floats: row(**given | floats)[0], (floats_of(traced),), (tangents,))
        return results_and_gradients(row, given, traced), moved[1]

    got, moves = both_modes({name: arrays[name] for name in subset})
    assert_right(got, wanted)
    terms = [wanted[1][name] * tangent for name, tangent in tangents.items()]
    assert_close(
        sum(np.vdot(np.asarray(move, float), weights(move.shape)) for move in moves),
        sum(map(np.sum, terms)),
        atol=2e-6 * sum(np.abs(term).sum() for term in terms),
    )


def two_examples(function, subset):
    """They differ in `subset`, whose arrays are stacked; and what each of them should give."""
    (first, *wanted), (second, *also_wanted) = example(function), example(function, subset)
    stacked = {name: jnp.stack([first[name], second[name]]) for name in subset}
    return first | stacked, jax.tree.map(lambda *pair: np.stack(pair), wanted, also_wanted)


def parted(arrays, subset):
    return ({k: a for k, a in arrays.items() if (k in subset) is side} for side in (True, False))


@each_subset
def test_gradients_per_example_where_the_other_arguments_are_shared(function, subset):
    arrays, wanted = two_examples(function, subset)
    each = jax.vmap(lambda a, b: results_and_gradients(ROWS[function], a | b), (0, None))
    assert_right(jax.jit(each)(*parted(arrays, subset)), wanted)


def mesh_of_two():
    return jax.make_mesh((2,), ("d",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])


def by_scan(fn, own, shared):
    return lax.map(jax.checkpoint(lambda own: fn(own, shared)), own)


def by_shard_map(fn, own, shared):
    def on_one_device(own, shared):
        return jax.tree.map(lambda y: y[None], fn(jax.tree.map(lambda a: a[0], own), shared))

    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    return jax.shard_map(on_one_device, **specs)(own, shared)


def by_vmap(fn, own, shared):
    return jax.vmap(fn, (0, None))(own, shared)


@each_subset
@pytest.mark.parametrize("mapped", [by_vmap, by_scan, by_shard_map])
def test_a_shared_argument_collects_the_gradient_of_every_example(function, subset, mapped):
    """`mapped` calls `fn(own, shared)` on every example. But for a scan's, each has its device."""
    arrays, (results, grads) = two_examples(function, subset)

    def pool(**arrays):
        return mapped(lambda a, b: ROWS[function](**a, **b), *parted(arrays, subset))

    step = jax.jit(lambda arrays: results_and_gradients(pool, arrays, extra_axes=1))
    got = step(arrays) if mapped is by_scan else on_a_mesh(step, arrays, subset)
    assert_right(got, (results, {k: g if k in subset else g.sum(0) for k, g in grads.items()}))


def on_a_mesh(step, arrays, sharded):
    with jax.set_mesh(mesh_of_two()):
        specs = {k: jax.P("d") if k in sharded and a.ndim else jax.P() for k, a in arrays.items()}
        return step(jax.device_put(arrays, specs))


@each_subset
def test_any_arguments_may_have_a_sharded_batch(function, subset):
    arrays, *wanted = example(function)
    step = jax.jit(functools.partial(results_and_gradients, ROWS[function]))
    assert_right(on_a_mesh(step, arrays, subset), wanted)
