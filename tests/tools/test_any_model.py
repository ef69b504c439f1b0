"""Swapping, rewriting and reporting, inside and under every transformation."""

import functools
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, assert_pairs_close, f32, tied, weights
from jax import lax
from tiers import quick_first, slow

import jaxpool
from jaxpool import find_sites, gradient_report, reference, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = tied((4, 6, 2))
WINDOW = ((3,), (1,), "SAME")


def flax_pool(x):
    return linen.max_pool(x, *WINDOW)


def weighted(y):
    return (y * weights(X.shape)).sum()


def by_loops(ties):
    return reference.max_pool.grad(weights(X.shape), X, *WINDOW, ties=ties)


def sharded(fn):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


def looped(fn):
    return lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, fn(c[1])), (0, x))[1]


def unknown(fn):
    return jax.custom_batching.sequential_vmap(fn)


INSIDE = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "scan": lambda fn: lambda x: lax.map(fn, x),
    "cond": lambda fn: lambda x: lax.cond(x.sum() < 99, fn, jnp.sin, x),
    "platform": lambda fn: lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=fn),
    "checkpoint": jax.checkpoint,
    "checkpoint in vmap": lambda fn: jax.vmap(jax.checkpoint(fn)),
    "checkpoint in scan in jit": lambda fn: jax.jit(lambda x: lax.map(jax.checkpoint(fn), x)),
}


@pytest.mark.parametrize("inside", [*INSIDE, "shard_map"])
def test_swapping_and_rewriting_reach_inside(inside):
    model = (INSIDE | {"shard_map": sharded})[inside](flax_pool)

    def step(x, scale):
        hooked = rewrite_gradients(model, lambda site: lambda grad, *_: scale * grad)
        variants = swap_pools(model), swap_pools(hooked, ties="split")
        return [jax.value_and_grad(lambda x, fn=fn: weighted(fn(x)))(x) for fn in variants]

    lowered = jax.jit(step).lower(X, 3.0)
    assert "select_and_scatter" not in lowered.as_text()
    value = weighted(reference.max_pool(X, *WINDOW))
    wanted = value, by_loops("first"), value, 3 * by_loops("split")
    assert_pairs_close(jax.tree.leaves(lowered.compile()(X, 3.0)), wanted)


@pytest.mark.parametrize("inside", INSIDE)
def test_a_report_reaches_inside(inside):
    report = jax.jit(
        functools.partial(gradient_report, lambda x: weighted(INSIDE[inside](flax_pool)(x)))
    )(X)
    (row,), y = report.rows, reference.max_pool(X, *WINDOW)
    assert_close(report.loss, weighted(y))
    # Flax gives an input with no batch axis one of length 1.
    got = [a.squeeze() for a in (row.input, row.output, row.grad_input, row.grad_output)]
    assert_pairs_close(got, (X, y, by_loops("first"), weights(X.shape)))


@slow
def test_the_tools_reach_inside_the_new_checkpoint():
    tests = ["-q", "-p", "no:cacheprovider", __file__, "-k", "inside and checkpoint and not new"]
    environment = os.environ | {"JAX_REMAT3": "1"}
    command = [sys.executable, "-m", "pytest", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_swapped_checkpoint_still_saves_only_what_its_policy_says():
    def saved(**policy):
        model = jax.checkpoint(lambda x: jnp.sin(flax_pool(jnp.sin(x))), **policy)
        return jaxpool.saved_for_backward(swap_pools(model), X).nbytes

    assert X.nbytes == saved() < saved(policy=jax.checkpoint_policies.everything_saveable)


def test_swapping_reaches_inside_a_while_loop():
    swapped = swap_pools(looped(flax_pool), ties="split")
    y, tangent = jax.jvp(swapped, (X,), (X + weights(X.shape),))
    assert_equal(y, reference.max_pool(X, *WINDOW))
    assert_close(weighted(tangent), (by_loops("split") * (X + weights(X.shape))).sum())


@pytest.mark.parametrize(
    ("tool", "inside"),
    [
        (lambda fn: swap_pools(fn)(X), unknown),
        (lambda fn: rewrite_gradients(fn, lambda site: print)(X), looped),
        (lambda fn: gradient_report(fn, X, select=bool), looped),
        (lambda fn: gradient_report(fn, X, select=bool), sharded),
    ],
)
def test_a_site_out_of_reach_is_listed_and_refused(tool, inside):
    def loss(x):
        return inside(flax_pool)(x).sum()

    assert len(find_sites(loss, X)) == 1
    with pytest.raises(ValueError, match=r"site 0, the max_pool at .*cannot be reached inside"):
        tool(loss)


@pytest.mark.parametrize(
    ("start", "merge", "window", "is_swapped"),
    [
        (np.inf, lax.min, ((2, 3, 1), (1, 2, 1), "SAME"), True),
        (0.0, lax.add, ((1, 2, 2), (2, 1, 1), "VALID", None, (1, 2, 1)), True),
        (-np.inf, lax.max, ((1, 1, 1), (1, 1, 1), "VALID"), True),
        (-np.inf, lax.max, ((1, 2, 1), (1, 1, 1), [(0, 0), (2, 0), (0, 0)]), False),
        (0.0, lax.add, ((1, 2, 1), (1, 1, 1), [(0, 0), (-1, 0), (0, 0)]), False),
        (0.0, lax.add, ((1, 2, 1), (1, 1, 1), [(0, 0)] * 3, (1, 2, 1)), False),
        (0.0, lax.max, ((1, 2, 1), (1, 1, 1), "VALID"), False),
    ],
    ids=["batch", "dilated", "identity", "only padding", "crop", "base dilation", "floor"],
)
def test_a_bare_reduce_window_keeps_its_results(start, merge, window, is_swapped):
    def pool(x):
        return lax.reduce_window(x, start, merge, *window)

    assert [site.is_jaxpool for site in find_sites(swap_pools(pool), X)] == [is_swapped]
    assert_equal(swap_pools(pool)(X), pool(X))
    if is_swapped:
        assert_close(
            *(jax.grad(lambda x, f=f: (f(x) ** 2).sum())(X) for f in (swap_pools(pool), pool))
        )


def test_select_chooses_among_two_calls_of_one_jitted_function():
    pool = jax.jit(flax_pool)
    swapped = swap_pools(lambda x: (pool(x), pool(x)), ties="split", select=lambda s: s.index == 1)
    for place, ties in enumerate(["first", "split"]):
        assert_close(jax.grad(lambda x, i=place: weighted(swapped(x)[i]))(X), by_loops(ties))


def test_keywords_and_what_is_no_array_pass_through():
    def model(x, name, *, train, fn=None):
        return {"y": flax_pool(x) if train else x, "name": name, "fn": fn, "depth": 3}

    for wrapped in (swap_pools(model), rewrite_gradients(model, lambda site: print)):
        result = wrapped(X, "net", train=True, fn=len)
        assert_equal(result.pop("y"), reference.max_pool(X, *WINDOW))
        assert result == {"name": "net", "fn": len, "depth": 3}
    static = jax.jit(
        swap_pools(lambda x, train: flax_pool(x) if train else x), static_argnames="train"
    )
    assert_equal(static(X, True), reference.max_pool(X, *WINDOW))


def test_a_hook_sees_what_backward_hook_shows_and_indices_pass():
    def hook(grad_input, grad_output, x):
        return grad_input + x * grad_output.repeat(2)

    model = rewrite_gradients(lambda x: jaxpool.max_pool_with_indices(x, 2, axes=0), lambda _: hook)
    y, pullback, indices = jax.vjp(model, f32([1, 5]), has_aux=True)
    assert_equal([y, indices], [[5], [1]])
    assert_equal(pullback(f32([2]))[0], [2, 12])


def test_each_step_of_nested_scans_equals_adding_a_zero_by_hand():
    def loss(x, before, after):
        def inner(x, zeros):
            x = jnp.sin(2 * x)
            return x + flax_pool(x + zeros[0]) + zeros[1], None

        def outer(x, zeros):
            return lax.scan(inner, x, zeros, reverse=True)

        return weighted(lax.scan(outer, x, (before, after))[0])

    zeros = np.zeros((2, 3, *X.shape), np.float32)
    (row,) = jax.jit(functools.partial(gradient_report, loss))(X, zeros, zeros).rows
    wanted = jax.jit(jax.grad(loss, (1, 2)))(X, zeros, zeros)
    assert_pairs_close((row.grad_input, row.grad_output), wanted)
    assert_close(row.input[0, -1], np.sin(2 * X))


def test_reports_keep_examples_apart_under_vmap_and_have_gradients():
    def grad_input(scale):
        return gradient_report(lambda: scale * weighted(flax_pool(X))).rows[0].grad_input

    assert_close(jax.vmap(grad_input)(f32([1, 2])), [by_loops("first"), 2 * by_loops("first")])
    assert_close(jax.grad(lambda scale: grad_input(scale).sum())(1.0), weights(X.shape).sum())


def test_a_report_sees_through_swaps_and_hooks():
    def loss(x):
        return weighted(flax_pool(jax.nn.relu(x + 9) - 9)), "aux"

    doubled = rewrite_gradients(loss, lambda s: (lambda g, *_: 2 * g) if s.index else None)
    report = gradient_report(swap_pools(doubled, ties="split"), X, has_aux=True)
    assert report.aux == "aux"
    assert_close(report.rows[0].grad_output, 2 * by_loops("split"))


def test_the_summary_by_arithmetic():
    def loss(x, flags):
        def step(flag):
            with jax.named_scope("<b>"):
                y = lax.cond(flag, lambda: linen.max_pool(x, (2,), (2,)), lambda: x[:2])
            return lax.cond(flag | True, jnp.sum, lambda y: jax.nn.relu(y).sum(), 3e30 * y)

        return lax.map(step, flags).sum() + jnp.sqrt(jaxpool.avg_pool(x, (2,))[1, 0])

    summary = jax.jit(lambda *args: gradient_report(loss, *args).summary())(
        f32([[1], [1], [2], [0]]), np.array([True, False, True])
    )
    assert {leaf.shape for leaf in jax.tree.leaves(summary)} == {()}
    pool, unused, mean = summary.rows
    got = pool.grad_input_norm, pool.grad_output_norm, pool.zero_share, pool.tie_share
    assert_close(got, [6e30, 6e30, 0.5, 0.5])
    assert (pool.taken, pool.non_finite, mean.tie_share) == (True, 0, None)
    assert (unused.taken, unused.zero_share) == (False, 0)
    lines = str(summary).splitlines()
    assert lines[1].split()[-5:] == ["6e+30", "6e+30", "50%", "0", "50%"]
    assert lines[2].endswith("not taken")
    assert "&lt;b&gt;" in summary._repr_html_() and "<b>" not in summary._repr_html_()


def test_the_summary_counts_what_is_not_finite():
    report = gradient_report(lambda x: jnp.sqrt(jax.nn.relu(x)).sum(), f32([-1, 0, 4]))
    assert report.summary().rows[0].non_finite == 2
    assert report._repr_html_().count("<tr>") == len(str(report.summary()).splitlines()) == 2


@pytest.mark.parametrize(
    ("pool", "share"),
    [
        (lambda x: jaxpool.max_pool(x, 2, axes=0, ties="first"), 2 / 3),
        (lambda x: jaxpool.max_pool(x, 2, axes=0, mask=np.arange(6) > 0), 1 / 3),
        (lambda x: jaxpool.min_pool(x, 3, axes=0), 1 / 2),
        (lambda x: jaxpool.max_pool_with_indices(x, 3, axes=0)[0], 1),
        (lambda x: jax.vmap(lambda x: jaxpool.global_max_pool(x, 0))(x.reshape(3, 2)), 2 / 3),
        (lambda x: lax.reduce_window(x, np.inf, lax.min, (3,), (3,), "VALID"), 1 / 2),
    ],
)
def test_the_share_of_windows_with_a_tie(pool, share):
    summarize = jax.jit(lambda x: gradient_report(lambda: pool(x).sum()).summary())
    x = f32([4, 4, 1, 3, 3, 3])
    assert_close(summarize(x).rows[0].tie_share, share)


def _loss(x):
    return flax_pool(x).sum()


@pytest.mark.parametrize(
    ("start", "call"),
    [
        ("fn must", lambda: swap_pools(3)),
        ("ties must", lambda: swap_pools(_loss, ties="last")),
        ("select must", lambda: swap_pools(_loss, select="max_pool")),
        ("fn has no pool", lambda: swap_pools(jax.nn.relu)(X)),
        ("select chose none.*max_pool", lambda: swap_pools(_loss, select=lambda site: False)(X)),
        ("hook_for chose none", lambda: rewrite_gradients(_loss, lambda site: None)(X)),
        ("hook_for must return", lambda: rewrite_gradients(_loss, lambda site: True)(X)),
        ("select chose none", lambda: gradient_report(_loss, X, select=lambda site: False)),
        ("loss_fn must return one.*Sum", lambda: gradient_report(flax_pool, X)),
        ("loss_fn must return one.*has_aux", lambda: gradient_report(lambda: (_loss(X), 1))),
        ("loss_fn must return a pair", lambda: gradient_report(_loss, X, has_aux=True)),
        ("args hold", lambda: gradient_report(_loss, jax.ShapeDtypeStruct(X.shape, X.dtype))),
    ],
)
def test_bad_input_is_named(start, call):
    with pytest.raises((TypeError, ValueError), match=f"^{start}"):
        call()


def _block(x):
    return jaxpool.avg_pool(flax_pool(jax.nn.gelu(x)), (1,))


def _step(x, _):
    return _block(x), None


EAGER = {
    "jit": jax.jit(_block),
    "plain": _block,
    "scan": lambda x: lax.scan(_step, x, length=2)[0],
    "cond": lambda x: lax.cond(x.sum() < 99, _block, jnp.sin, x),
    "checkpoint": lambda x: jax.checkpoint(lambda x: _block(x))(x),
    "jit in checkpoint": jax.checkpoint(jax.jit(_block)),
    "jit in vmap": jax.vmap(jax.jit(_block)),
}


def _eager_calls(loss):
    """Each makes its wrapper, its hook and the hook's array anew."""

    def hooked():
        scale = f32(2)
        return rewrite_gradients(loss, lambda site: lambda grad, *_: scale * jax.nn.relu(grad))

    return {
        "swap": lambda: swap_pools(loss)(X),
        "hook": lambda: hooked()(X),
        "grad of swap": lambda: jax.grad(swap_pools(loss))(X),
        "grad of both": lambda: jax.grad(swap_pools(hooked()))(X),
        "grad by a report": lambda: str(gradient_report(loss, X)),
    }


@pytest.mark.parametrize("inside", quick_first(list(EAGER)))
def test_a_repeated_eager_call_compiles_no_more_than_the_bare_one(inside, caplog):
    def loss(x):
        return EAGER[inside](x).sum()

    def compiled_anew(call):
        call()
        caplog.clear()
        with jax.log_compiles():
            call()
        return caplog.text.count("Compiling")

    # JAX itself compiles an eager `scan` or `cond` again at some calls.
    forward, backward = compiled_anew(lambda: loss(X)), compiled_anew(lambda: jax.grad(loss)(X))
    assert inside in ("scan", "cond") or forward == backward == 0
    assert compiled_anew(lambda: jax.jit(lambda x: loss(x))(X)) == 1
    for name, call in _eager_calls(loss).items():
        assert compiled_anew(call) <= (backward if "grad" in name else forward), name


@slow
@pytest.mark.parametrize("inside", ["plain", "jit"])
def test_eager_calls_keep_nothing(inside):
    def loss(x):
        return EAGER[inside](x).sum()

    wrapped = swap_pools(loss), rewrite_gradients(loss, lambda site: lambda grad, *_: -grad)

    def objects_after(calls):
        for _ in range(calls):
            find_sites(loss, X), str(gradient_report(loss, X)), [jax.grad(f)(X) for f in wrapped]
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(2)
    # JAX keeps a dead weak reference for each trace.
    assert objects_after(10) - before < 10 * 40
    with jax.checking_leaks():
        jax.eval_shape(lambda x: (gradient_report(loss, x), [jax.grad(f)(x) for f in wrapped]), X)


def test_a_site_with_two_results_shows_and_hooks_both():
    def loss(x):
        mean, std = jax.lax.map(lambda row: jaxpool.global_stats_pool(row, 0, eps=0), x)
        return (3 * mean + 4 * std).sum()

    x = f32([[1, 5]])
    report = gradient_report(loss, x)
    assert_close(report.rows[0].output, [[3], [2]])
    assert_close(report.rows[0].grad_output, [[3], [4]])
    assert_close(report.rows[0].grad_input, [[-0.5, 3.5]])
    assert_close(report.summary().rows[0].grad_output_norm, 5)
    hooked = rewrite_gradients(loss, lambda site: lambda grad, pair, x: grad + pair[1])
    assert_close(jax.grad(hooked)(x), [[3.5, 7.5]])


@slow
@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        (lambda x: jaxpool.segment_max_pool(x, [0, 1, 0, 1], 4), 1 / 4),
        (lambda x: jaxpool.segment_max_pool_with_indices(x, [0, 1, 0, 1], 2)[0], 1 / 2),
        (lambda x: jaxpool.max_pool(x, 2, 2, 1, pad_mode="edge", axes=0), 2 / 3),
    ],
)
def test_ties_are_counted_among_segments_and_copies(pool, wanted):
    summary = gradient_report(lambda x: pool(x).sum(), f32([5, 1, 5, 7])).summary()
    assert_close(summary.rows[0].tie_share, wanted)


def test_the_summary_of_an_empty_batch_is_zeros():
    def loss(x):
        return jaxpool.max_pool(jax.nn.relu(x), (2,)).sum()

    _, pool = jaxpool.gradient_report(loss, jnp.ones((0, 4, 1))).summary().rows
    assert (pool.grad_input_norm, pool.zero_share, pool.non_finite, pool.tie_share) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("inside", "holder"),
    [(looped, "while"), (sharded, "shard_map"), (lambda f: jax.grad(lambda x: f(x).sum()), "grad")],
)
def test_a_report_leaves_out_what_it_cannot_reach_and_says_so(inside, holder):
    def loss(x):
        return (
            lax.stop_gradient(inside(jnp.tanh)(lax.stop_gradient(x))).sum() + jax.nn.relu(x).sum()
        )

    report = gradient_report(loss, X)
    assert [(row.site.index, row.site.kind) for row in report.rows] == [(1, "relu")]
    assert [(site.kind, why) for site, why in report.unreached] == [("tanh", holder)]
    for text in (str(report), report._repr_html_()):
        assert "Left out: site 0, the tanh" in text and f"inside {holder}." in text
    with pytest.raises(ValueError, match=f"cannot be reached inside {holder}"):
        gradient_report(loss, X, select=lambda site: True)
