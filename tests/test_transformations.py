"""Every transformation works on every pool, and they agree with each other at ties."""

import functools
import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_pairs_close,
    f32,
    grad_of_sum,
    normal,
    tied,
    value_and_gradient,
    weights,
)
from jax import lax
from jax.experimental import checkify
from table import EVERY, PER_EXAMPLE
from tiers import pairwise, quick_first, quick_only, slow

import jaxpool

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = tied((2, 8, 8, 1))
ORDERS = list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2))


def in_scan(fn):
    return lambda x, *rest: lax.scan(lambda c, x: (c, fn(x, *rest)), None, x[None])[1][0]


@pytest.mark.parametrize("name", quick_only(EVERY, ["max 3/2/1", "avg reflected", "lp"]))
def test_first_derivatives_agree(name):
    pool, tangent = EVERY[name], normal(X.shape)
    y, grad = value_and_gradient(pool, X)
    assert_close(pool(X), y)

    wrappers = [jax.jit, jax.checkpoint, in_scan] + [jax.vmap] * (name in PER_EXAMPLE)
    for wrap in wrappers:
        assert_pairs_close(jax.jit(functools.partial(value_and_gradient, wrap(pool)))(X), (y, grad))

    @jax.jit
    def forward(x):
        pushed = jax.jvp(pool, (x,), (tangent,))[1], jax.linearize(pool, x)[1](tangent)
        return jax.jacfwd(lambda x: (pool(x) * weights(y.shape)).sum())(x), pushed

    jacobian, pushed = forward(X)
    assert_close(jacobian, grad)
    for result in pushed:
        assert_close(np.vdot(result, weights(y.shape)), np.vdot(grad, tangent), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    quick_only(
        [
            "max 2/2",
            "max 3/1 first",
            "avg",
            "median",
            "blur",
            "custom",
            "adaptive max",
            "global max",
            "segment max",
            "segment indices",
            "global median",
            "global last",
            "segment median",
            "segment first",
            "fractional",
            "unpool",
        ],
        ["max 2/2", "avg", "segment max"],
    ),
)
def test_four_hessians_of_a_squared_pool_follow_from_its_gradient(name):
    pool, x = EVERY[name], X[0]
    jacobian = np.asarray(jax.jit(jax.jacrev(pool))(x)).reshape(-1, x.size)
    wanted = 2 * jacobian.T @ jacobian
    if name == "custom":
        # Its windows are means of squares, whose own curvature is on the diagonal.
        wanted += np.diag(
            2
            * np.ravel(pool(x))
            @ np.asarray(jax.jacrev(pool)(np.ones_like(x))).reshape(-1, x.size)
        )
    for outer, inner in ORDERS:
        # JAX 0.10.2 miscompiles, on a CPU, `(a[None] * b[:, None]).sum(-1) * c`, which is what
        # forward-over-forward makes of this reducer. Operation by operation it is right.
        is_miscompiled = name == "custom" and outer is inner is jax.jacfwd
        hessian = outer(inner(lambda x: (pool(x) ** 2).sum()))
        hessian = (hessian if is_miscompiled else jax.jit(hessian))(x)
        assert_close(hessian.reshape(wanted.shape), wanted, atol=1e-5)


@pytest.mark.parametrize(("outer", "inner"), quick_first(ORDERS[::-1]))
@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        (jaxpool.max_pool, [[0.5, 0.5, 0], [0.5, 2.5, 0], [0, 0, 0]]),
        (jaxpool.avg_pool, [[0.5, 0.5, 0], [0.5, 1, 0.5], [0, 0.5, 0.5]]),
        (jaxpool.lp_pool, np.diag([2, 4, 2])),
        (
            lambda x, *_, axes: jaxpool.segment_max_pool(x, [0, 0, 1], 3),
            [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 2]],
        ),
    ],
)
def test_hessians_inside_scans(outer, inner, pool, wanted):
    loss = in_scan(lambda x: (pool(x, 2, 1, axes=0) ** 2).sum())
    for nested in (loss, in_scan(loss)):
        assert_close(jax.jit(outer(inner(nested)))(f32([5, 5, 1])), wanted)


@pytest.mark.parametrize(("outer", "inner"), ORDERS)
def test_a_pool_that_only_the_outer_derivative_reaches_splits_its_ties(outer, inner):
    def loss(scale, x):
        return in_scan(in_scan(lambda x: scale**2 * jaxpool.max_pool(x, 2, 1, axes=0).sum()))(x)

    mixed = functools.partial(outer(inner(loss), 1), 0.5, f32([5, 5, 1]))
    if (outer, inner) == (jax.jacfwd, jax.jacrev) and jax.__version_info__ < (0, 12):
        # The documented limit: JAX 0.10.2 and 0.11.2 raise, and 0.12.1 does not.
        with pytest.raises(TypeError, match="forward-mode"):
            mixed()
    else:
        assert_close(mixed(), [0.5, 1.5, 0])


@slow
def test_gradients_and_hessians_under_the_new_checkpoint():
    pools = "3/2/1 or avg or lp or stats or gem or (max and (global or segment))"
    tests = f"(first_derivatives and ({pools})) or hessians_inside_scans"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        tests,
    ]
    result = subprocess.run(
        command, env=os.environ | {"JAX_REMAT3": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", quick_only(EVERY))
def test_checkify_finds_no_fault_in_a_gradient(name):
    both = functools.partial(value_and_gradient, EVERY[name])
    error, results = jax.jit(checkify.checkify(both, checkify.all_checks))(X)
    assert error.get() is None
    assert_pairs_close(results, both(X))


@slow
@pairwise(name=["lp_pool", "gem_pool", "logsumexp_pool"], order=ORDERS, scanned=[False, True])
def test_second_derivatives_with_a_traced_exponent_and_a_mask(name, order, scanned):
    argument = "sharpness" if name == "logsumexp_pool" else "p"
    mask = np.array([[1, 1, 0], [1, 1, 1]], bool)
    point = np.array([1, 2, 7, 2, 0.5, 1.5, 2.5])

    def loss(module, z):
        options = {"mask": mask, "axes": (0, 1), argument: z[6]}
        return (getattr(module, name)(z[:6].reshape(2, 3), 2, 1, **options) ** 2).sum()

    steps, loops = 1e-4 * np.eye(7), functools.partial(loss, jaxpool.reference)
    wanted = [
        [
            (
                loops(point + a + b)
                - loops(point + a - b)
                - loops(point - a + b)
                + loops(point - a - b)
            )
            / 4e-8
            for a in steps
        ]
        for b in steps
    ]
    ours, (outer, inner) = functools.partial(loss, jaxpool), order
    hessian = jax.jit(outer(inner(in_scan(ours) if scanned else ours)))(f32(point))
    assert_close(hessian, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", quick_only(EVERY, ["max 3/2/1", "global stats"]))
def test_jaxs_debugging_modes_find_no_nan_infinity_leak_or_reused_key(name):
    x = X[:1] * np.float32(1e6)
    x[:, :4] = 0
    # Without jit, every single operation is checked.
    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.checking_leaks(),
        jax.debug_key_reuse(True),
        jax.disable_jit(),
    ):
        assert all(np.isfinite(result).all() for result in value_and_gradient(EVERY[name], x))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("mode", "x", "found"),
    [(jax.debug_nans, [np.inf, -np.inf], "nan"), (jax.debug_infs, [3e38, 3e38], "inf")],
)
def test_a_bad_float_that_a_pool_makes_is_reported(mode, x, found, wrap):
    x, sums = f32(x), wrap(lambda x: jaxpool.avg_pool(x, 2, axes=0, divisor_override=1))
    with mode(True), pytest.raises(FloatingPointError, match=rf"\({found}\).*jaxpool"):
        sums(x)


@slow
@pytest.mark.parametrize("name", ["max 3/2/1", "gem"])
def test_no_tracer_leaks_from_a_compiled_gradient(name):
    # A shape of its own, so that no trace comes from a cache. Lowering traces the back end's loops.
    x = jax.ShapeDtypeStruct((3, 8, 8, 1), np.float32)
    with jax.checking_leaks():
        lowered = jax.jit(functools.partial(value_and_gradient, EVERY[name])).lower(x)
    assert lowered.out_info[1].shape == x.shape


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.parametrize("name", quick_only(EVERY))
def test_strict_promotion_rules_are_met(name, dtype):
    x = jnp.asarray(X, dtype)
    fn = EVERY[name] if dtype == "int32" else functools.partial(value_and_gradient, EVERY[name])
    usual = jax.eval_shape(fn, x)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(fn, x) == usual
    if dtype != "int32":
        assert [result.dtype for result in usual] == [x.dtype] * 2


def test_vmap_over_masks_and_exponents():
    x, masks, ps = tied(6), tied((3, 6), 1) >= 0, f32([1.5, 2, 3])

    def gradients(mask, p):
        return grad_of_sum(
            lambda x: (
                jaxpool.lp_pool(x, 3, 1, mask=mask, p=p, axes=0)
                + jaxpool.max_pool(x, 3, 1, mask=mask, axes=0)
            ),
            x,
        )

    for got, mask, p in zip(jax.vmap(gradients)(masks, ps), masks, ps, strict=True):
        options = {"mask": mask, "axes": 0}
        wanted = jaxpool.reference.lp_pool.grad(1, x, 3, 1, p=p, **options)
        assert_close(got, wanted + jaxpool.reference.max_pool.grad(1, x, 3, 1, **options))


def test_eager_calls_do_not_compile_again(caplog):
    pools = [EVERY[name] for name in ("max 3/2/1", "avg", "lp 2.5")]
    for pool in pools:
        value_and_gradient(pool, X)
    with jax.log_compiles():
        for pool in pools:
            value_and_gradient(pool, X)
        assert "Compiling" not in caplog.text
        pools[0](X[:, :7])
        assert "Compiling" in caplog.text
