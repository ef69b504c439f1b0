import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    assert_pairs_close,
    f32,
    grad_of_sum,
    normal,
    value_and_gradient,
    weights,
)
from jax import lax
from jax.sharding import PartitionSpec
from tiers import quick_first, slow

from jaxpool import backward_hook, max_pool, max_pool_with_indices

pytestmark = pytest.mark.usefixtures("quick_compiler")

POOL = functools.partial(max_pool, window_shape=2, axes=-1)
X, SCALES = normal((4, 6)), f32([1, 2, 3, 4])


def test_a_watching_hook_sees_both_shapes_and_changes_nothing():
    seen, x = [], normal((40, 1, 13))

    def watch(grad_input, grad_output, x):
        jax.debug.callback(lambda *arrays: seen.append(arrays), grad_input, grad_output, x)

    y, grad = jax.jit(functools.partial(value_and_gradient, backward_hook(POOL, watch)))(x)
    jax.effects_barrier()
    ((grad_input, grad_output, seen_x),) = seen
    assert (grad_input.shape, grad_output.shape) == ((40, 1, 13), (40, 1, 6))
    assert_pairs_close((y, grad), value_and_gradient(POOL, x))
    assert_pairs_close((grad_input, grad_output, seen_x), (grad, weights(y.shape), x))


def loss(x, scale):
    """`fn` and `hook` both close over `scale`; the hook is not linear, and reaches the losers."""

    def hook(grad_input, grad_output, x):
        return grad_input + scale * grad_output.repeat(2, -1) ** 2

    return (backward_hook(lambda x: scale * POOL(x), hook)(x) ** 2).sum() / 2


def by_hand(x, scale):
    top = x.reshape(-1, 2).max(-1)
    grad_output = (scale * top).repeat(2)
    return scale * grad_output * (x == top.repeat(2)) + scale * grad_output**2, scale * (
        top**2
    ).sum()


@slow
@pytest.mark.parametrize(
    "total",
    [
        lambda x, s: sum(loss(x[i], s[i]) for i in range(4)),
        lambda x, s: jax.vmap(loss)(x, s).sum(),
        lambda x, s: jax.vmap(jax.jit(loss))(x, s).sum(),
        lambda x, s: jax.vmap(jax.checkpoint(loss))(x, s).sum(),
        lambda x, s: lax.scan(lambda c, row: (c, loss(*row)), None, (x, s))[1].sum(),
        lambda x, s: lax.map(lambda row: jax.checkpoint(loss)(*row), (x, s)).sum(),
    ],
    ids=["loop", "vmap", "jit", "checkpoint", "scan", "checkpoint in scan"],
)
@pytest.mark.parametrize("outer", quick_first([lambda fn: fn, jax.jit]), ids=["eager", "jit"])
def test_hooks_and_parameters_work_under_transforms(total, outer):
    wanted = [np.array(part) for part in zip(*map(by_hand, X, SCALES), strict=True)]
    assert_pairs_close(outer(jax.grad(total, (0, 1)))(X, SCALES), wanted)


def test_examples_stay_apart_when_only_the_parameters_are_batched():
    grad = jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, SCALES).sum())(X[0])
    assert_close(grad, sum(by_hand(X[0], scale)[0] for scale in SCALES))


def test_hooks_work_per_example_and_in_shard_map():
    wanted = np.array([by_hand(x, 2.0)[0] for x in X])
    assert_close(jax.vmap(jax.grad(loss), (0, None))(X, 2.0), wanted)
    spec = PartitionSpec("d")
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        x = jax.device_put(X, spec)
        mapped = jax.shard_map(lambda x: loss(x, 2.0)[None], in_specs=spec, out_specs=spec)
        assert_close(jax.jit(lambda x: grad_of_sum(mapped, x))(x), wanted)
        assert_close(jax.jit(jax.grad(loss))(x, 2.0), wanted)


def test_a_hook_runs_only_when_the_input_is_differentiated():
    ran = []

    def total(x, scale):
        def hook(*_):
            jax.debug.callback(lambda scale: ran.append(scale), scale)

        return backward_hook(lambda x: scale * POOL(x), hook)(x).sum()

    total(X, 2.0), jax.grad(total, 1)(X, 2.0)
    jax.effects_barrier()
    assert not ran
    jax.grad(total, 0)(X, 2.0)
    jax.effects_barrier()
    assert ran == [2]


def test_extra_arguments_and_integer_outputs_pass_through():
    hooked = backward_hook(max_pool_with_indices, lambda grad, grads, x: grad + grads[0].sum())
    call = functools.partial(hooked, axes=0, mask=np.array([True, False]))
    assert call(f32([1, 9]), 2)[1] == 0
    assert_equal(grad_of_sum(lambda x: call(x, 2)[0], f32([1, 9])), [2, 1])
    assert call(np.array([1, 9]), 2)[0] == 1


def test_a_result_of_the_wrong_shape_shows_both_shapes():
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(4, 6\)"):
        grad_of_sum(backward_hook(POOL, lambda grad_input, grad_output, x: grad_output), X)


def test_the_gradient_keeps_the_inputs_dtype():
    hooked = backward_hook(POOL, lambda grad_input, *_: jnp.ones(grad_input.shape, jnp.float32))
    assert grad_of_sum(hooked, jnp.asarray(X, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "transform",
    [lambda fn: fn, jax.jit, lambda fn: lambda s: jax.vjp(fn, s)[0]],
    ids=["eager", "jit", "vjp"],
)
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda s: s * jnp.ones(2, "bfloat16"), 2.0),
        (lambda s: 3 * s, 2.0),
        (lambda s: s * jnp.ones(2, "complex64"), 2j),
        (lambda s: (s, -s), np.complex64(0)),
        (lambda s: (s, -s), np.float16(0)),
    ],
)
def test_a_hook_that_returns_none_changes_no_type_and_no_sign(transform, fn, x):
    got, wanted = (jax.tree.leaves(transform(f)(x)) for f in (backward_hook(fn, print), fn))
    assert list(map(jax.typeof, got)) == list(map(jax.typeof, wanted))
    assert [np.asarray(y).tobytes() for y in got] == [np.asarray(y).tobytes() for y in wanted]
