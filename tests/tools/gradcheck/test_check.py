import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, tied
from jax import lax
from table import EVERY
from tiers import quick_first, quick_only, slow

import jaxpool
from jaxpool import backward_hook, check_gradient, max_pool

pytestmark = pytest.mark.usefixtures("quick_compiler")

POOL = functools.partial(max_pool, window_shape=3, strides=1, axes=0)
INPUTS = {
    "ties": tied(40),
    "equal": np.ones(40, np.float32),
    "distinct": normal(40),
    "tiny": 1e-9 * normal(40),
}


@slow
@pytest.mark.parametrize("name", quick_only(EVERY))
def test_correct_pools_pass_on_input_full_of_ties(name):
    assert check_gradient(jax.jit(EVERY[name]), tied((1, 8, 8, 2))) is None


@pytest.mark.parametrize(
    "x", [*INPUTS.values(), 100 + tied(40), np.zeros(9, np.float32), -np.ones(9, np.float32)]
)
def test_a_correct_pool_passes_at_any_scale_and_behind_a_relu(x):
    assert check_gradient(POOL, x) is None
    assert check_gradient(lambda x: POOL(jax.nn.relu(x)), x) is None


def overwriting(grad_input, grad_output, x):
    winners = jnp.stack([x[:-2], x[1:-1], x[2:]]).argmax(0) + jnp.arange(len(x) - 2)
    return jnp.zeros_like(x).at[winners].set(grad_output)


@pytest.mark.parametrize("x", quick_first(INPUTS))
@pytest.mark.parametrize(
    ("broken", "diagnosis"),
    [
        (lambda x: POOL(lax.stop_gradient(x)), "zero everywhere"),
        (lambda x: POOL(x.astype(int)).astype(x.dtype), "zero everywhere"),
        (lambda x: POOL(x.astype(int)), "no floats"),
        (backward_hook(POOL, overwriting), r"element \(\d+,\): autodiff gives"),
        (backward_hook(POOL, lambda grad, *_: 1.05 * grad), "autodiff gives"),
        (backward_hook(POOL, lambda grad, *_: jnp.roll(grad, 1)), "autodiff gives"),
        (lambda x: POOL(jnp.sqrt(x - x) + x), r"is NaN at element \(0,\)"),
    ],
    ids=["stopped", "cast", "integer", "overwriting", "scale", "shifted", "nan"],
)
def test_broken_pools_are_diagnosed(broken, diagnosis, x):
    with pytest.raises(AssertionError, match=diagnosis):
        check_gradient(jax.jit(broken), INPUTS[x])


def test_giving_every_tie_the_whole_gradient_is_caught():
    pool = backward_hook(lambda x: x.max(), lambda _, grad, x: grad * (x == x.max()))
    with pytest.raises(AssertionError, match="Tied elements"):
        check_gradient(pool, tied(20))


def test_the_worst_element_is_named_with_both_values():
    broken = backward_hook(
        lambda x: x, lambda grad, *_: grad.at[1, 2].multiply(-1).at[0, 0].multiply(1.1)
    )
    with pytest.raises(
        AssertionError, match=r"2 of 12.*\(1, 2\): autodiff gives -(\d\.\d).* give \1"
    ):
        check_gradient(broken, normal((3, 4)))


@pytest.mark.parametrize("x", [np.arange(4), np.ones(4, complex), np.ones(0, np.float32)])
def test_unusable_input_is_refused(x):
    with pytest.raises((TypeError, ValueError), match=r"^x "):
        check_gradient(POOL, x)


def uniform(shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(0).random(shape), dtype)


def with_gradient_times(factors, pool):
    return backward_hook(pool, lambda grad, *_: grad * jnp.asarray(factors, grad.dtype))


GRID_POOLS = {
    "global avg": lambda x: jaxpool.global_avg_pool(x, (0, 1)),
    "global gem": lambda x: jaxpool.global_gem_pool(x, (0, 1)),
    "global max": lambda x: jaxpool.global_max_pool(x, (0, 1)),
    "max": lambda x: max_pool(x, 2, axes=(0, 1)),
    "lp": lambda x: jaxpool.lp_pool(x, 2, 1, axes=(0, 1)),
}


@pytest.mark.parametrize("dtype", quick_first(["bfloat16", "float32"]))
@pytest.mark.parametrize(
    ("name", "side"),
    quick_first(
        [(name, side) for name in GRID_POOLS for side in (28, 2)]
        + [("global avg", 64), ("global avg", 512), ("global gem", 500), ("max", 500)],
        count=2,
    ),
)
def test_correct_pools_pass_and_broken_ones_fail_at_any_size(name, side, dtype, request):
    if side > 100:
        request.getfixturevalue("fast_code")
    pool, x = GRID_POOLS[name], uniform((side, side), dtype)
    assert check_gradient(pool, x) is None
    for factors in (1.3, np.resize([2, 0], x.shape)):
        with pytest.raises(AssertionError, match=r"autodiff gives|sums to|zero everywhere"):
            check_gradient(with_gradient_times(factors, pool), x)


@pytest.mark.parametrize("name", quick_first(GRID_POOLS))
def test_rounding_the_output_hides_no_error(name):
    def pool(x):
        return GRID_POOLS[name](x).astype(jnp.bfloat16)

    assert check_gradient(pool, uniform((28, 28))) is None
    with pytest.raises(AssertionError, match="autodiff gives"):
        check_gradient(with_gradient_times(1.3, pool), uniform((28, 28)))


def test_one_wrong_element_among_250_000_is_found():
    factors = np.ones((500, 500))
    factors[321, 123] = 0.5
    with pytest.raises(AssertionError, match=r"1 of 256.*\(321, 123\)"):
        check_gradient(with_gradient_times(factors, GRID_POOLS["global avg"]), uniform((500, 500)))


def test_one_mishandled_tie_among_many_windows_is_found():
    def every_tie_takes_all(_, grad, x):
        return grad.repeat(2) * (x == x.reshape(-1, 2).max(1).repeat(2))

    x = normal(4000)
    x[2000] = x[2001]
    with pytest.raises(AssertionError, match="the 2 elements that equal"):
        check_gradient(backward_hook(lambda x: max_pool(x, 2, axes=0), every_tie_takes_all), x)


def _through_loops(x):
    total = lax.scan(lambda total, row: (total + row**2, None), jnp.zeros_like(x[0]), x)[0]
    total = lax.cond(x[0, 0] > -1, jnp.sqrt, jnp.log, total)
    return jax.ops.segment_sum(total, np.arange(len(total)) % 2, 2).sum()


@pytest.mark.parametrize("dtype", quick_first(["float32", "bfloat16", "float16"]))
@pytest.mark.parametrize(
    "pool",
    quick_first(
        [
            lambda x: max_pool(0.3 * x + 1, 2, axes=(0, 1)),
            lambda x: jaxpool.median_pool(x, 3, 1, axes=(0, 1)),
            lambda x: jax.nn.relu(x @ jnp.asarray(normal((28, 5)), x.dtype)),
            lambda x: x.std() * jax.random.uniform(jax.random.key(0)),
            _through_loops,
        ],
        2,
    ),
    ids=["ties made by rounding", "median", "layer", "random", "loops"],
)
def test_other_programs_are_judged_too(pool, dtype):
    x = uniform((28, 28), dtype)
    assert check_gradient(pool, x) is None
    with pytest.raises(AssertionError, match="autodiff gives"):
        check_gradient(with_gradient_times(1.3, pool), x)


def network(x, precision=None):
    """A convolution, a ReLU and a pool. It rounds its factors to bfloat16 where a TPU would."""
    kernel = jnp.asarray(normal((3, 3, 4, 4), 1))
    if (precision or jax.config.jax_default_matmul_precision) != "highest":
        x, kernel = (lax.reduce_precision(a, 8, 7) for a in (x, kernel))
    layout = ("NHWC", "HWIO", "NHWC")
    x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, precision=precision)
    return max_pool(jax.nn.relu(x), (2, 2))


@slow
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_products_that_an_accelerator_rounds_are_not_blamed(precision):
    fn, x = jax.jit(functools.partial(network, precision=precision)), normal((1, 16, 16, 4))
    with jax.default_matmul_precision(None):
        assert check_gradient(fn, x) is None
        with pytest.raises(AssertionError, match="autodiff gives"):
            check_gradient(with_gradient_times(1.3, fn), x)


def test_data_far_from_zero_hides_no_error():
    with pytest.raises(AssertionError, match="autodiff gives"):
        check_gradient(with_gradient_times(0.7, POOL), 1e5 + normal(40))


def untraceable(pool):
    pool = jax.jit(pool)
    return lambda x: pool(x) if x.ravel()[0] < 99 else x


def test_a_function_that_reads_its_values_is_judged_in_its_own_precision():
    assert check_gradient(untraceable(POOL), normal(40)) is None
    with pytest.raises(AssertionError, match="autodiff gives"):
        check_gradient(untraceable(with_gradient_times(1.05, POOL)), normal(40))


@pytest.mark.parametrize("factor", [1, 1.05])
@pytest.mark.parametrize("side", quick_first([4, 28]))
def test_what_rounding_hides_is_neither_passed_nor_blamed(side, factor):
    pool = untraceable(with_gradient_times(factor, GRID_POOLS["global gem"]))
    with pytest.raises(ValueError, match=r"Cannot judge.*rounding in bfloat16.*jax.jit"):
        check_gradient(pool, uniform((side, side), "bfloat16"))
