"""The torch drop-in against torch, on seeded random arguments, good and bad."""

import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_pairs_close, f32, normal, tied, weights
from jax.experimental import checkify
from tiers import quick_only, slow

import jaxpool.compat.torch as drop_in

pytestmark = pytest.mark.usefixtures("quick_compiler")

CASES = int(os.environ.get("JAXPOOL_TORCH_CASES", "10"))
FAMILIES = [
    "max_pool",
    "avg_pool",
    "lp_pool",
    "adaptive_max_pool",
    "adaptive_avg_pool",
    "max_unpool",
]
NAMES = [f"{family}{rank}d" for family in FAMILIES for rank in (1, 2, 3)]
NAMES += ["fractional_max_pool2d", "fractional_max_pool3d"]


def draw_call(name, rng):
    rank = int(name[-2])

    def rarely():
        return rng.random() < 0.04

    def pick(*options):
        return options[rng.integers(len(options))]

    def ints(low, high, *odd):
        if rarely():
            return pick(-1, 0, 1.5, (2,) * (rank + 1), (1,), 9, *odd)
        values = rng.integers(low, high + 1, rank).tolist()
        return pick(values[0], values if rank > 1 else values[0], tuple(values))

    shape = [*rng.integers(1, 3, pick(1, 2, 2)), *rng.integers(3, 9, rank).tolist()]
    if rarely():
        shape = pick(shape[-rank:], [1, 1, *shape])
    if rarely():
        shape[rng.integers(len(shape))] = 0
    x = rng.integers(-2, 3, shape).astype(np.float32)

    window = {"kernel_size": ints(1, 4), "stride": pick(None, ints(1, 3), ints(1, 3))}
    flags = {"ceil_mode": pick(False, True)}
    if name.startswith("max_pool"):
        window |= {"stride": []} if rarely() else {}
        return x, window | flags | {
            "padding": ints(0, 1),
            "dilation": ints(1, 2),
            "return_indices": pick(False, True),
        }
    if name.startswith("avg_pool"):
        flags |= {"divisor_override": pick(None, None, None, 3, -2, 0)} if rank > 1 else {}
        return x, window | flags | {"padding": ints(0, 1), "count_include_pad": pick(False, True)}
    if name.startswith("lp_pool"):
        p = pick(1, 2, 2.0, 3, 1.5, 0.5, 4, -1, -2, np.inf, -np.inf, 0)
        window["kernel_size"] = pick(1, 2, 3) if rank == 1 else window["kernel_size"]
        return pick(x, np.abs(x) + 1), window | flags | {"norm_type": p}
    if name.startswith("adaptive"):
        flags = {"return_indices": pick(False, True)} if "max" in name else {}
        return x, flags | {"output_size": ints(1, 9, (None,) * rank)}
    if name.startswith("max_unpool"):
        # Repeated indices differ on purpose, so these are distinct.
        places = np.argsort(rng.random((*shape[:-rank], np.prod(shape[-rank:], dtype=int))))
        window = {
            "kernel_size": ints(2, 3),
            "stride": pick(None, ints(2, 3)),
            "padding": ints(0, 1),
        }
        size = pick(
            None, None, [2 * n for n in shape[-rank:]], [1, 1, *(2 * n + 1 for n in shape[-rank:])]
        )
        return x, window | {
            "indices": places.reshape(shape) * pick(1, 1, 1, 500),
            "output_size": size,
        }
    samples = rng.random((*(1, 1, *shape[:-rank])[-2:], rank + rarely()), np.float32)
    size = pick({"output_size": ints(1, 3)}, {"output_ratio": (0.5, 0.4, 0.34)[:rank]})
    return x, size | {"kernel_size": ints(1, 2), "_random_samples": samples, "return_indices": True}


OLD_TORCH = "before version 2.13, torch's lp_pool differs at an infinite p"


def is_older_than_the_drop_in(torch):
    return torch.__version__ < "2.13"


def agreements(torch, name):
    """For each random call in turn, whether there were values to compare, and not errors."""
    for seed in range(CASES):
        x, arguments = draw_call(name, np.random.default_rng([seed, NAMES.index(name)]))
        if not (is_older_than_the_drop_in(torch) and np.isinf(arguments.get("norm_type", 1))):
            yield agrees(torch, name, x, arguments)


@pytest.mark.parametrize("name", quick_only(NAMES, [n for n in NAMES if n.endswith("2d")]))
def test_a_random_call_agrees_with_torch(torch, name):
    assert any(agreements(torch, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_random_calls_agree_with_torch_errors_included(torch, name):
    compared = list(agreements(torch, name))
    if len(compared) < CASES:
        pytest.skip(f"{len(compared)} calls agree, and the others cannot: {OLD_TORCH}")
    assert sum(compared) >= CASES // 5


def is_nonsense(rank, arguments):
    """torch lets some impossible windows pass in its unpooling and fractional pools."""
    lowest = {"kernel_size": 1, "stride": 1, "padding": 0}
    values = {k: np.asarray(arguments[k]) for k in lowest if arguments.get(k) is not None}
    return any(
        v.shape not in ((), (rank,)) or v.dtype.kind != "i" or v.min() < lowest[k]
        for k, v in values.items()
    )


def agrees(torch, name, x, arguments):
    """Whether there were results to compare; if not, both sides refused."""
    context = f"{name} {x.shape} {arguments}"
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    leaf = torch.tensor(x, requires_grad=True)

    def ours(x):
        y, *indices = jax.tree.leaves(getattr(drop_in, name)(x, **arguments))
        return y, indices

    try:
        y, *indices = jax.tree.leaves(getattr(torch.nn.functional, name)(leaf, **tensors))
        # The input is finite, so -inf marks a window of padding only, which we refuse on purpose.
        is_refused = name.startswith("max_pool") and bool(y.isinf().any())
    except (
        RuntimeError,
        TypeError,
        ValueError,
        IndexError,
        ZeroDivisionError,
        AssertionError,
    ) as error:
        is_refused, context = True, f"{context}: {error}"
    if is_refused or (
        name.startswith(("max_unpool", "fractional")) and is_nonsense(int(name[-2]), arguments)
    ):
        with pytest.raises((ValueError, TypeError)):
            ours(x)
            print(context)
        return False

    @jax.jit
    def both(x):
        got, pullback, got_indices = jax.vjp(ours, x, has_aux=True)
        return got, got_indices, pullback(weights(got.shape))

    got, got_indices, grads = both(x)
    assert_pairs_close(
        [got, *got_indices], [t.detach().numpy() for t in (y, *indices)], err_msg=context
    )
    if y.numel():
        (grad,) = torch.autograd.grad(y, leaf, torch.tensor(weights(y.shape)))
        if name.startswith("lp_pool") and np.isfinite(arguments["norm_type"]):
            # An element in no window has no gradient; torch's can be 0 * inf.
            ones = torch.ones_like(leaf, requires_grad=True)
            sums = getattr(torch.nn.functional, name)(ones, **tensors | {"norm_type": 1})
            grad = grad.where(torch.autograd.grad(sums.sum(), ones)[0] != 0, 0)
        assert_pairs_close(grads, [grad.numpy()], atol=2e-5, err_msg=context)
    return True


def test_every_pooling_function_of_torch_is_here_with_its_arguments(torch):
    functional = torch.nn.functional
    assert drop_in.__all__ == [n for n in dir(functional) if "pool" in n and n[0] != "_"]
    for name in drop_in.__all__:
        theirs = getattr(functional, f"_{name}", getattr(functional, name))
        if inspect.isfunction(theirs):
            ours, theirs = (
                [
                    (p.name, p.default)
                    for p in inspect.signature(fn).parameters.values()
                    if p.name != "key"
                ]
                for fn in (getattr(drop_in, name), theirs)
            )
            assert ours == theirs


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("avg_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool2d", {"kernel_size": 2, "divisor_override": -3}),
        ("lp_pool2d", {"norm_type": 2, "kernel_size": 2}),
    ],
)
def test_integer_averages_truncate_toward_zero(torch, name, arguments):
    x = np.random.default_rng(0).integers(-99, 99, (2, 6, 6))
    wanted = getattr(torch.nn.functional, name)(torch.tensor(x), **arguments).numpy()
    assert_close(getattr(drop_in, name)(x, **arguments), wanted)


@pytest.mark.parametrize(
    ("x", "p", "wanted"),
    [
        ([3, -4], 1, [-1]),
        ([3, -4], 3, [np.nan]),
        ([3, 4, 5], 2, [5, 7.07107]),
        ([10, 9], 50, [10.00103]),
        ([10, -9], 51, [9.99909]),
        ([3e38, 1], 3, [3e38]),
        ([1e-3, 1], -51, [1e-3]),
    ],
)
def test_lp_follows_torchs_formula_without_its_overflow(x, p, wanted):
    assert_close(drop_in.lp_pool1d(f32([x]), p, 2, ceil_mode=True)[0], wanted)


def test_fractional_pools_take_a_key():
    x = normal((2, 3, 12, 12))
    first, again, other = (
        drop_in.fractional_max_pool2d(x, 2, output_ratio=0.6, key=jax.random.key(seed))
        for seed in (0, 0, 1)
    )
    assert first.shape == (2, 3, 7, 7)
    assert (first == again).all() and (first != other).any()
    with pytest.raises(ValueError, match="key or _random_samples"):
        drop_in.fractional_max_pool2d(x, 2, 7)


@slow
@pytest.mark.parametrize(
    "name", [name for name in drop_in.__all__ if name.endswith("_with_indices")]
)
def test_the_with_indices_names_always_return_them(torch, name):
    rank = int(name.removesuffix("d_with_indices")[-1])
    x = tied((1, 2, *(6,) * rank))
    extra = [3, None, False, np.full((1, 2, rank), 0.3, np.float32)] if "fractional" in name else []
    tensors = [torch.tensor(a) if isinstance(a, np.ndarray) else a for a in (x, 2, *extra)]
    wanted = getattr(torch.nn.functional, name)(*tensors)
    assert_pairs_close(getattr(drop_in, name)(x, 2, *extra), [t.numpy() for t in wanted])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel_size": (1, 2)},
        {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False},
        {"kernel_size": 200},
        {"kernel_size": 2, "divisor_override": 10**8},
    ],
)
def test_integer_averages_do_not_wrap(torch, arguments, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    x = rng.integers(info.min, info.max, (3, 200, 200), endpoint=True)
    x[0], x[1] = info.max, info.min
    wanted = torch.nn.functional.avg_pool2d(torch.tensor(x), **arguments).numpy()
    assert_equal(
        drop_in.avg_pool2d(x.astype(dtype), **arguments), wanted.astype(dtype), strict=True
    )


@pytest.mark.parametrize(
    ("dtype", "window", "divisor", "wanted"),
    [
        ("uint8", [200] * 4, 1, 800),
        ("uint8", [200] * 4, -3, -266),
        ("int8", [-128] * 4, -4, 128),
        ("int32", [2**31 - 1, 2**31 - 1, -(2**31), 1], 1, 2**31 - 1),
        ("int32", [-(2**31), -(2**31), -1, 0], 2, -(2**31)),
        ("uint32", [2**31, 2**31 - 1, 0, 0], 1, 2**32 - 1),
    ],
)
def test_an_integer_average_may_be_larger_than_its_input(dtype, window, divisor, wanted):
    x = np.array(window, dtype).reshape(1, 2, 2)
    assert drop_in.avg_pool2d(x, 2, divisor_override=divisor).item() == wanted


@pytest.mark.parametrize(
    ("dtype", "element", "pool"),
    [
        ("int32", 2**29, lambda x: drop_in.avg_pool2d(x, 2, divisor_override=1)),
        ("int32", -(2**31), lambda x: drop_in.avg_pool2d(x, 2, divisor_override=-4)),
        ("int8", -128, lambda x: drop_in.lp_pool2d(x, np.inf, 2)),
    ],
)
def test_an_integer_result_that_does_not_fit_is_refused_or_reported(dtype, element, pool):
    x = np.full((1, 2, 2), element, dtype)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=rf"^(divisor_override|norm_type)=.*{dtype} cannot"):
            pool(x)
        checked = jax.jit(checkify.checkify(pool, checkify.index_checks))
        error, y = checked(x)
        assert error.get() is not None and y.item() == np.iinfo(dtype).min
        error, y = checked(x // 2)
    assert error.get() is None and y.item() == (2**30 if dtype == "int32" else 64)


def test_numpy_integers_that_need_64_bits_are_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"^input runs from 1 to 4294967"):
        drop_in.max_pool1d(np.array([[1, 2**32]]), 2)


def test_the_average_of_two_large_integers():
    assert drop_in.avg_pool2d(np.full((1, 1, 2), 2**30, np.int32), (1, 2)).item() == 2**30


@pytest.mark.parametrize("p", [1, 2, np.int64(3)])
def test_powers_of_integers_do_not_wrap(torch, p):
    x = np.array([[1, 2, 46340, 46340, 50000, 3, 10**6, 10**6]])
    assert_close(drop_in.lp_pool1d(x, p, 2), torch.nn.functional.lp_pool1d(torch.tensor(x), p, 2))


def test_the_gradient_in_p():
    grad = jax.grad(lambda p: drop_in.lp_pool1d(f32([[3, 4]]), p, 2).sum())(2.0)
    assert_close(grad, 5 * ((9 * np.log(3) + 16 * np.log(4)) / 50 - np.log(25) / 4))


@slow
@pytest.mark.parametrize("p", [2.0, -1.5, [2.5], [[1.0], [3.0]]])
def test_p_may_be_an_array_with_a_gradient(torch, p):
    x, p = np.abs(tied((3, 2, 7))) + (np.min(p) < 0), np.float32(p)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, p)]
    y = torch.nn.functional.lp_pool1d(*leaves, 2, ceil_mode=True)
    wanted = y, *torch.autograd.grad(y, leaves, torch.tensor(weights(y.shape)))
    got, pullback = jax.vjp(lambda x, p: drop_in.lp_pool1d(x, p, 2, ceil_mode=True), x, p)
    wanted = [t.detach().numpy() for t in wanted]
    assert_pairs_close((got, *pullback(weights(y.shape))), wanted)
    assert_close(drop_in.lp_pool1d(x, p, 2, ceil_mode=True), wanted[0])


@pytest.mark.parametrize("p", [np.ones(4), np.zeros((2, 1))])
def test_an_array_of_unusable_exponents_is_refused(p):
    with pytest.raises(ValueError, match=r"^norm_type "):
        drop_in.lp_pool1d(np.ones((2, 4)), p, 2)


@pytest.mark.parametrize(
    ("name", "x", "arguments"),
    [
        ("max_pool2d", tied((2, 6, 6)), [np.array([3]), (np.array([2]), np.array(1))]),
        ("avg_pool1d", tied((2, 6)), [np.array([3])]),
        ("adaptive_max_pool2d", tied((2, 6, 6)), [np.array([4, 2])]),
        ("adaptive_max_pool1d", tied((0, 6)), [2]),
        ("adaptive_avg_pool2d", tied((6, 6)), [1]),
        ("adaptive_avg_pool2d", tied((2, 1, 2, 6, 6)), [(1, 1)]),
        ("adaptive_avg_pool1d", tied((2, 6)) * np.complex64(1 + 2j), [1]),
        ("lp_pool1d", tied((2, 6)) * np.complex64(3 + 4j), [np.inf, 2]),
    ],
)
def test_rarer_arguments_that_torch_takes(torch, name, x, arguments):
    if name == "lp_pool1d" and is_older_than_the_drop_in(torch):
        pytest.skip(OLD_TORCH)

    def arrays_as(convert):
        return jax.tree.map(lambda a: convert(a) if isinstance(a, np.ndarray) else a, arguments)

    wanted = getattr(torch.nn.functional, name)(torch.tensor(x), *arrays_as(torch.tensor))
    concrete = arrays_as(jnp.asarray)
    assert_close(jax.jit(lambda x: getattr(drop_in, name)(x, *concrete))(x), wanted)
