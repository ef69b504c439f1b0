"""The torch side runs in any mode, and is left as it was."""

import copy
import functools
import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from tiers import slow

from jaxpool import compare_with_torch

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = normal((8, 3))


def port_of(linear):
    weight, bias = (t.detach().numpy().copy() for t in (linear.weight, linear.bias))
    return lambda x: x @ weight.T + bias


def normalized(x):
    return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)


@pytest.mark.parametrize("mode", ["inference_mode", "no_grad"])
def test_a_right_port_agrees_where_gradients_are_turned_off(torch, mode):
    outside = torch.nn.Linear(3, 2)
    with getattr(torch, mode)():
        inside, x = torch.nn.Linear(3, 2), torch.tensor(X)
        assert compare_with_torch(outside, port_of(outside), x)
        assert compare_with_torch(inside, port_of(inside), x)
        assert compare_with_torch(lambda x: inside(x), port_of(inside), x)
        assert not torch.is_grad_enabled()


def test_a_torch_function_that_turns_them_off_itself_is_the_one_blamed(torch):
    result = compare_with_torch(torch.inference_mode()(lambda x: x.sin()), jnp.sin, X)
    assert result.cause == "gradients" and "detach in torch_fn" in result.message


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_a_module_that_cannot_be_copied(torch):
    layer = torch.nn.utils.weight_norm(torch.nn.Linear(3, 2))
    weight, port = layer.weight, port_of(layer)
    assert compare_with_torch(layer, port, X)
    assert compare_with_torch(layer, lambda x: -port(x), X).first_difference.operation == "linear"
    assert layer.weight is weight and layer.weight_v.grad is None


@pytest.mark.parametrize(
    "how", ["closure", "forward", "functional", "partial", "script", "script method", "its closure"]
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
def test_batch_statistics_stay_however_the_layer_is_reached(torch, how):
    norm = torch.nn.BatchNorm1d(3)
    norm = torch.jit.script(norm) if how in ("script", "script method", "its closure") else norm
    statistics = {"running_mean": norm.running_mean, "running_var": norm.running_var}
    functional = functools.partial(torch.nn.functional.batch_norm, **statistics, training=True)
    theirs = {
        "forward": lambda x: norm.forward(x),
        "functional": lambda x: functional(x),
        "partial": functional,
        "script method": norm.forward,
        "its closure": lambda x: norm.forward(x),
    }.get(how, lambda x: norm(x))
    before = copy.deepcopy(norm.state_dict())
    assert compare_with_torch(theirs, normalized, X)
    assert not compare_with_torch(theirs, jnp.sin, X)
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


def test_each_run_starts_from_the_same_state_and_an_error_leaves_it_too(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, []
            self.register_buffer("rebound", torch.ones(()))
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            self.calls, self.rebound, self.last = self.calls + 1, self.rebound + 1, x
            self.seen.append(x)
            return x * self.scale.mul_(3) * self.calls * self.rebound * len(self.seen)

    counter = Counter()
    assert compare_with_torch(lambda x: counter(x), lambda x: 6 * x, X)
    with pytest.raises(IndexError):
        compare_with_torch(lambda x: counter(x)[99], jnp.sin, X)
    assert (counter.calls, counter.seen, counter.rebound, counter.scale) == (0, [], 1, 1)
    assert not hasattr(counter, "last")


@slow
def test_transforms_of_torch_func_still_run(torch):
    layer = torch.nn.Linear(3, 2)
    assert compare_with_torch(torch.vmap(layer), port_of(layer), X)
    assert compare_with_torch(torch.vmap(layer), lambda x: x[:, :2], X).cause == "values"
    slope, scale = torch.func.grad(lambda x: (scale * x.sin()).sum()), torch.tensor(2.0)
    assert compare_with_torch(slope, lambda x: 2 * jnp.cos(x), X)


def test_random_streams_stay_where_they_were(torch):
    own = torch.Generator().manual_seed(1)
    noise = torch.rand(3, generator=torch.Generator().manual_seed(1)).numpy()
    before = torch.get_rng_state(), own.get_state()
    assert compare_with_torch(lambda x: x * torch.rand(3, generator=own), lambda x: x * noise, X)
    assert "call .eval()" in compare_with_torch(torch.nn.Dropout(), lambda x: x + 0, X).message
    for after, wanted in zip((torch.get_rng_state(), own.get_state()), before, strict=True):
        np.testing.assert_array_equal(after, wanted)


@slow
def test_the_precision_is_not_left_pinned_and_a_model_may_set_cudnns_flags(torch):
    """In a new process, since nothing can unpin a setting."""
    script = """
import jax.numpy as jnp, jaxpool, torch
cudnn, x = torch.backends.cudnn, jnp.ones(3)
assert jaxpool.compare_with_torch(torch.sin, jnp.sin, x)
before = cudnn.conv.fp32_precision
torch.backends.fp32_precision = "ieee"
print(before, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
torch.backends.fp32_precision = "none"

def with_flags(x):
    with cudnn.flags(enabled=False):
        return x.sin()

print(*(jaxpool.compare_with_torch(with_flags, port, x).cause for port in (jnp.sin, jnp.cos)))
print(cudnn.allow_tf32, cudnn.fp32_precision)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["tf32 ieee ieee", "None values", "True none"]


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_leaves_no_gradient_in_the_weights(torch, use_reentrant):
    layer, checkpoint = torch.nn.Linear(3, 2), importlib.import_module("torch.utils.checkpoint")
    layer.bias.grad = grad = torch.ones(2)

    def theirs(x):
        return checkpoint.checkpoint(layer, x, use_reentrant=use_reentrant)

    assert compare_with_torch(theirs, port_of(layer), X)
    stopped = compare_with_torch(theirs, lambda x: port_of(layer)(jax.lax.stop_gradient(x)), X)
    assert stopped.cause == "gradients"
    assert layer.weight.grad is None and layer.bias.grad is grad and grad.tolist() == [1, 1]


@pytest.mark.parametrize("read", ["base", "view"])
def test_a_write_to_a_view_that_is_closed_over_is_undone(torch, read):
    state = {"base": torch.zeros(2, 8, 3)}
    view = state["view"] = state["base"][0]

    def theirs(x):
        state["view"] += 2 * x
        return state["base"].sum(0) if read == "base" else state["view"]

    assert compare_with_torch(theirs, lambda x: 2 * x, X)
    assert state["view"] is view and not state["base"].any()
    assert not view.requires_grad and not state["base"].requires_grad


@pytest.mark.parametrize("how", ["module", "method", "closure", "partial", "holder"])
def test_inputs_go_to_the_device_of_the_module(torch, how):
    class Elsewhere(torch.nn.Linear):
        def forward(self, x):
            raise LookupError(x.device)

    class Holder:
        def __call__(self, x):
            return self.layer(x)

    holder = Holder()
    holder.layer = layer = Elsewhere(3, 2, device="meta")
    theirs = {
        "module": layer,
        "method": layer.forward,
        "closure": lambda x: layer(x),
        "partial": functools.partial(Elsewhere.forward, layer),
        "holder": holder,
    }[how]
    with pytest.raises(LookupError, match="meta"):
        compare_with_torch(theirs, jnp.sin, X)
