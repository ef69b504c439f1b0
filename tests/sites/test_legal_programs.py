"""Programs that JAX takes, and so the tools must."""

import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import linen
from helpers import assert_close, assert_equal, f32, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from tiers import slow

from jaxpool import find_sites, gradient_report, max_pool, reference, rewrite_gradients, swap_pools

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((4, 6, 2))


def doubling(site):
    return lambda grad, *_: 2 * grad


@pytest.mark.parametrize(
    ("name", "argument", "slope"),
    [
        ("leaky_relu", "negative_slope", 0.1),
        ("elu", "alpha", 0.1 / np.e),
        ("celu", "alpha", np.exp(-10)),
    ],
)
def test_the_input_is_found_among_keywords(name, argument, slope):
    def loss(x, a):
        return getattr(jax.nn, name)(x=x, **{argument: a}).sum()

    x, a = f32([-1, 2]), f32(0.1)
    assert_close(gradient_report(loss, x, a).rows[0].grad_input, [slope, 1])
    assert_close(jax.grad(rewrite_gradients(loss, doubling))(x, a), [2 * slope, 2])


@slow
def test_sites_are_the_same_without_jit():
    def loss(x):
        return lax.map(lambda x: max_pool(jax.nn.silu(jax.nn.relu(x)), (2,)), x).sum()

    wanted = jax.grad(loss)(X)
    with jax.disable_jit():
        assert [site.kind for site in find_sites(loss, X)] == ["relu", "silu", "max_pool"]
        assert_close(jax.grad(rewrite_gradients(loss, doubling))(X), 8 * wanted)
        assert_close(gradient_report(loss, X).rows[0].grad_input, wanted)


@slow
def test_sites_are_the_same_with_the_new_custom_rules():
    tests = ["-q", "-p", "no:cacheprovider", __file__, "-k", "without_jit or keywords"]
    environment = os.environ | {"JAX_CUSTOM_JVP3": "1", "JAX_CUSTOM_VJP3": "1"}
    command = [sys.executable, "-m", "pytest", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_loop_whose_trip_count_differs_by_example():
    def repeated(x, count):
        return lax.fori_loop(0, count, lambda _, x: linen.max_pool(x, (3,), padding="SAME"), x)

    got = swap_pools(jax.vmap(repeated))(X, np.arange(4))
    for count in range(4):
        assert_equal(got[count], reference.max_pool(X[count], (2 * count + 1,), 1, "SAME"))


@slow
@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_float64_inside_the_function(outer):
    def loss(x, pool=max_pool):
        with jax.enable_x64(True):
            # In float32, the first sum would lose x.
            y = pool(jax.nn.relu(x.astype(float) + 1e9), (2,), (2,)) - 1e9
            return y.astype(np.float32).sum()

    swapped = swap_pools(functools.partial(loss, pool=linen.max_pool))
    assert_close(outer(swapped)(X), reference.max_pool(X, (2,)).sum())
    wanted = reference.max_pool.grad(1, X, (2,))
    assert_close(outer(jax.grad(swapped))(X), wanted)
    assert_close(outer(jax.grad(rewrite_gradients(loss, doubling)))(X), 4 * wanted)
    report = outer(functools.partial(gradient_report, loss))(X)
    assert_close(report.rows[0].grad_input, wanted)
    assert "relu" in str(report)


def block(x):
    return max_pool(jax.nn.relu(x), (2,))


def with_shardings(mesh):
    sharding = NamedSharding(mesh, jax.P("d"))
    return jax.jit(block, in_shardings=sharding, out_shardings=NamedSharding(mesh, jax.P()))


ON_A_MESH = {
    "plain": lambda mesh: block,
    "jit": with_shardings,
    "auto_axes": lambda mesh: jax.sharding.auto_axes(block, out_sharding=jax.P("d")),
    "scan": lambda mesh: lambda x: lax.map(block, x[None])[0],
}


@slow
@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("kind", "inside"), [*((AxisType.Explicit, name) for name in ON_A_MESH), (AxisType.Auto, "jit")]
)
def test_reports_and_hooks_on_a_mesh(kind, inside, outer):
    mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    wanted = reference.max_pool.grad(1, np.maximum(X, 0), (2,)) * (X > 0)
    with jax.set_mesh(mesh):
        model, x = ON_A_MESH[inside](mesh), jax.device_put(X, jax.P("d"))

        def loss(x):
            return model(x).sum()

        hooked = outer(jax.grad(rewrite_gradients(loss, doubling)))
        if (kind, inside) == (AxisType.Explicit, "jit") and outer is not jax.jit:
            # JAX cannot differentiate this `jit` eagerly, and a hook leaves it as it is.
            for gradient in (jax.grad(loss), hooked):
                with pytest.raises(ValueError, match="Sharding passed to jit does not match"):
                    gradient(x)
        else:
            assert_close(hooked(x), 4 * wanted)
        report = outer(functools.partial(gradient_report, loss))(x)
        assert_close(np.reshape(np.asarray(report.rows[0].grad_input), X.shape), wanted)
        assert "relu" in str(report)
