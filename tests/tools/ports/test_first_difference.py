"""A port of a residual network, with one mistake at a time."""

import linecache
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from helpers import normal, tied
from jax import lax
from tiers import quick_first

import jaxpool
from jaxpool import compare_with_torch
from jaxpool._tools.ports import pairing

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((2, 3, 16, 16))


def resnet(torch, fresh=False):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, stride):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, stride, 1, bias=False), nn.BatchNorm2d(4)
            self.conv2, self.relu = nn.Conv2d(4, 4, 3, 1, 1, bias=False), nn.ReLU(inplace=True)
            self.skip = nn.Conv2d(4, 4, 1, stride, bias=False) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.conv2(self.relu(self.bn1(self.conv1(x))))
            y += self.skip(x)
            return self.relu(y)

    torch.manual_seed(0)
    stem = nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
    model = nn.Sequential(*stem, Block(1), Block(2), *head).eval()
    for block in model[3:5] if not fresh else ():
        block.bn1.running_mean.normal_(0, 0.1), block.bn1.running_var.uniform_(0.5, 2)
    return model


def port(model, mistake=None):
    """Each line that can be wrong ends with the names of its mistakes."""
    weights = {name: value.numpy() for name, value in model.state_dict().items()}

    def either(name, wrong, right):
        return wrong if mistake == name else right

    def conv(name, stride, padding):
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        layer = linen.Conv(4, kernel.shape[:2], stride, padding, use_bias=False)
        return layer.bind({"params": {"kernel": kernel}})

    def norm(name, is_training):
        stats = {key: weights[f"{name}.running_{key}"] for key in ("mean", "var")}
        layer = linen.BatchNorm(not is_training, use_bias=False, use_scale=False)
        return layer.bind({"batch_stats": stats}, mutable=True)

    def block(x, n, stride):
        y = conv(f"{n}.conv1", stride, either("conv padding", "SAME", 1))(x)
        y = norm(f"{n}.bn1", either("port trains", n == 4, False))(y)  # torch trains
        y = either("leaky" if n == 4 else "", jax.nn.leaky_relu, jax.nn.relu)(y)
        y = conv(f"{n}.conv2", 1, 1)(y)
        if stride > 1:
            x = conv(f"{n}.skip", stride, 0)(x[:, either("skip", 1, 0) :])
        return jax.nn.relu(either("no residual", y, y + x))

    def network(x):
        x = jax.nn.relu(conv(0, 1, 1)(x))
        pool = either("average", linen.avg_pool, linen.max_pool)
        pads, steps = either("pool padding", "SAME", [(1, 1)] * 2), either("pool stride", 1, 2)
        x = pool(x, (3, 3), (steps, steps), pads)  # average, pool padding, pool stride
        x = jax.jit(block, static_argnums=(1, 2))(block(x, 3, 1), 4, 2)
        y = x.mean((1, 2)) @ weights["7.weight"].T + weights["7.bias"]
        return either("softmax", jax.nn.softmax, lambda y: y)(y)

    return network


def line_of(source):
    file, number = source.rsplit(":", 1)
    return linecache.getline(file, int(number))


@pytest.mark.parametrize(
    ("mistake", "layer", "operation", "advice"),
    quick_first(
        [
            ("conv padding", "4.conv1", "conv2d", "padding"),
            ("pool padding", "2", "max_pool2d", "padding"),
            ("pool stride", "2", "max_pool2d", "stride"),
            ("average", "2", "max_pool2d", "takes a maximum"),
            ("leaky", "4.relu", "relu", "same activation"),
            ("torch trains", "3.bn1", "batch_norm", "call .eval()"),
            ("port trains", "4.bn1", "batch_norm", "use_running_average"),
            ("skip", "4.skip", "conv2d", "stride"),
            ("softmax", "7", "linear", ""),
        ]
    ),
)
@pytest.mark.parametrize("fresh", quick_first([False, True]))
def test_the_layer_and_the_line_of_each_mistake(torch, fresh, mistake, layer, operation, advice):
    model = resnet(torch, fresh).train(mistake == "torch trains")
    result = compare_with_torch(model, port(model, mistake), X, channels_last=True)
    first = result.first_difference
    assert (first.layer, first.operation) == (layer, operation)
    assert mistake in line_of(first.source)
    assert result.message.startswith("The first difference") and advice in result.message
    assert "Lp" not in result.message


def test_a_correct_port_has_no_difference(torch):
    model = resnet(torch)
    result = compare_with_torch(model, port(model), X, channels_last=True)
    assert result and result.first_difference is None


def test_a_plain_function_and_a_step_of_a_scan(torch):
    def theirs(x):
        for _ in range(3):
            x = torch.tanh(2 * x)
        return x

    def step(x, is_wrong):
        x = 2 * x
        return lax.cond(is_wrong, jnp.sin, jnp.tanh, x), None

    result = compare_with_torch(theirs, lambda x: lax.scan(step, x, np.arange(3) == 1)[0], X)
    first = result.first_difference
    assert (first.layer, first.operation) == ("", "tanh") and "cond" in line_of(first.source)


@pytest.mark.parametrize("constant", [0, 1])
def test_a_match_of_one_value_everywhere_does_not_clear_what_it_was_made_from(torch, constant):
    def theirs(x):
        y = x.sin()
        return y + y.clamp(constant, constant)

    def ours(x):
        y = jnp.cos(x)
        return y + jnp.clip(y, constant, constant)

    first = compare_with_torch(theirs, ours, X).first_difference
    assert first.operation == "sin" and "cos" in line_of(first.source)


def test_a_scalar_zero_does_not_clear_it_either(torch):
    def theirs(x):
        return (y := x.sin()) + (y.sum() - 1e6).relu()

    def ours(x):
        return (y := jnp.cos(x)) + jax.nn.relu(y.sum() - 1e6)

    assert compare_with_torch(theirs, ours, X).first_difference.operation == "sin"


def test_a_mask_that_each_side_prepares_in_its_own_way_is_not_blamed(torch):
    def theirs(x, mask):
        bias = (1 - mask.float()) * -1e9
        return (x.sin() + bias).softmax(-1)

    def ours(x, mask):
        hidden = jnp.where(mask, 0, -jnp.inf)
        return jax.nn.softmax(jnp.cos(x) + hidden)

    first = compare_with_torch(theirs, ours, X[0, 0], np.arange(16) < 9).first_difference
    assert first.operation == "sin" and "cos" in line_of(first.source)


def test_layers_are_named_through_a_closure_or_a_method(torch):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(torch.nn.GELU()))
    for theirs in (lambda x: model(x), model.forward):
        result = compare_with_torch(theirs, lambda x: jax.nn.gelu(jnp.tanh(x)), X)
        assert result.first_difference.layer == "1.0"


WEIGHT = 0.2 * normal((8, 8))


def torch_recurrence(torch, xs):
    state, states = torch.zeros(8), []
    for x in xs:
        state = torch.tanh(state @ torch.tensor(WEIGHT) + x)
        states.append(state)
    return torch.stack(states)


def recurrence(xs, activation=jnp.tanh, reverse=False):
    def step(state, x):
        state = activation(state @ WEIGHT + x)
        return state, state

    return lax.scan(step, jnp.zeros(8, xs.dtype), xs, reverse=reverse)[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_mistake_inside_or_after_a_scan_over_the_input(torch, reverse):
    def theirs(xs):
        axes = [0] * reverse
        return torch_recurrence(torch, xs.flip(axes)).flip(axes).exp()

    xs = normal((5, 8))
    inside = compare_with_torch(theirs, lambda xs: jnp.exp(recurrence(xs, jnp.sin, reverse)), xs)
    assert inside.first_difference.operation == "tanh"
    assert "activation(" in line_of(inside.first_difference.source)
    after = compare_with_torch(theirs, lambda xs: recurrence(xs, jnp.tanh, reverse) + 1, xs)
    assert after.first_difference.operation == "exp"


def unrolled(xs):
    state = jnp.zeros(8)
    for step in range(len(xs)):
        state = jnp.tanh(state @ WEIGHT + xs[step])
    return state[None]


@pytest.mark.parametrize("loop", quick_first([unrolled, recurrence]))
@pytest.mark.parametrize("settles", quick_first([True, False]))
def test_a_recurrent_network_costs_the_same_for_each_step(torch, settles, loop):
    def theirs(xs):
        return torch_recurrence(torch, xs)[-1].exp()

    def tries(length):
        # On a constant input the state settles, and then every step matches every other.
        xs = np.ones((length, 8), np.float32) if settles else normal((length, 8))
        with mock.patch.object(pairing, "_match", wraps=pairing._match) as match:
            result = compare_with_torch(theirs, lambda xs: jnp.sin(loop(xs)[-1]), xs)
        assert result.first_difference.operation == "exp"
        return match.call_count

    # Were every pair of steps tried, n times the steps would take n * n times the tries.
    shortest = tries(30)
    assert 0 < tries(90) < 4 * shortest
    assert 0 < tries(150) < 6 * shortest


def test_a_port_that_cannot_be_traced_is_still_judged(torch):
    result = compare_with_torch(torch.sin, lambda x: jnp.cos(x) if x.sum() else x, X)
    assert (result.cause, result.first_difference) == ("values", None)


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (lambda x: jaxpool.max_pool(x, 2, axes=-1, ties="first"), None),
        (lambda x: jaxpool.max_pool(x, 2, axes=-1), "ties"),
        (lambda x: jaxpool.max_pool(x + lax.stop_gradient(x), 2, axes=-1) / 2, "gradients"),
    ],
    ids=["correct", "split", "half stopped"],
)
def test_rounding_that_flips_ties_and_kinks_is_not_blamed_and_hides_nothing(torch, pool, cause):
    # In exact arithmetic the offsets cancel. Each side rounds them in its own way.
    x, offsets = tied((1, 4, 256)) + np.float32(0.1), normal(256) * (np.arange(256) < 128)

    def theirs(x):
        return torch.max_pool1d((x - 0.1).relu(), 2)

    def ours(x):
        return pool(jax.nn.relu(x + offsets - offsets - 0.1))

    if cause is None:
        leaf = torch.tensor(x, requires_grad=True)
        theirs(leaf).sum().backward()
        assert not np.allclose(jax.grad(lambda x: ours(x).sum())(x), leaf.grad)
    result = compare_with_torch(theirs, ours, x)
    assert (result.cause, result.first_difference) == (cause, None)
