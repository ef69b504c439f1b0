"""What several test files share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxpool
from jaxpool import reference

assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)
assert_equal = np.testing.assert_array_equal


def f32(values):
    return jnp.asarray(values, jnp.float32)


def tied(shape, seed=0):
    """Small whole numbers, so that most windows hold ties."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weights(shape):
    """A cotangent that tells outputs apart, and is exact in every float dtype."""
    return np.random.default_rng(1).integers(1, 9, shape).astype(np.float32)


def grad_of_sum(fn, x):
    return jax.grad(lambda x: fn(x).sum())(x)


def value_and_gradient(fn, x):
    y, pullback = jax.vjp(fn, x)
    return y, pullback(jnp.asarray(weights(y.shape), y.dtype))[0]


def torch_value_and_gradient(torch, fn, x):
    x = torch.tensor(np.asarray(x), requires_grad=True)
    y = fn(x)
    (grad,) = torch.autograd.grad(y, x, torch.tensor(weights(y.shape), dtype=y.dtype))
    return y.detach().numpy(), grad.numpy()


def assert_pairs_close(got, wanted, **tolerances):
    for a, b in zip(got, wanted, strict=True):
        assert a.shape == b.shape
        assert_close(np.asarray(a, float), b, **tolerances)


def assert_matches_reference(name, x, *args, **kwargs):
    fn, loops = getattr(jaxpool, name), getattr(reference, name)
    got = jax.jit(functools.partial(value_and_gradient, lambda x: fn(x, *args, **kwargs)))(x)
    y = loops(x, *args, **kwargs)
    assert_pairs_close(got, (y, loops.grad(weights(y.shape), x, *args, **kwargs)))
