"""What the two functions may take and return."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from helpers import normal
from jax import lax

from jaxpool import compare_with_torch

pytestmark = pytest.mark.usefixtures("quick_compiler")

X, TABLE = normal((4, 6)), normal((10, 6))
IDS = np.array([[1, 5, 7], [2, 9, 0]])
MASK = IDS != 0


def masked_mean(x, mask):
    """For both libraries."""
    return (x * mask[..., None]).sum(1) / mask.sum(1)[:, None]


@pytest.mark.parametrize("kind", ["numpy", "jax", "torch"])
def test_token_ids_and_a_mask(torch, kind):
    def theirs(ids, mask):
        # `one_hot` takes only int64, and `masked_fill` only booleans.
        rows = torch.nn.functional.one_hot(ids, 10).float() @ torch.tensor(TABLE)
        return masked_mean(rows.masked_fill(~mask[..., None], 0), mask)

    def port(ids, mask):
        return masked_mean(jnp.asarray(TABLE)[ids], mask)

    inputs = list(
        map({"numpy": np.array, "jax": jnp.array, "torch": torch.tensor}[kind], (IDS, MASK))
    )
    right = compare_with_torch(theirs, port, *inputs)
    assert right and "no gradients were compared" in right.message
    wrong = compare_with_torch(theirs, lambda ids, mask: port(ids, mask | True), *inputs)
    assert wrong.cause == "values" and "leave the padding out" in wrong.message


def test_each_float_input_has_its_gradient_compared_and_the_weights_do_not(torch):
    def theirs(x, ids, y):
        return x[ids] * y

    inputs = (TABLE, IDS, X[0])
    right = compare_with_torch(theirs, theirs, *inputs)
    assert right and "inputs' gradients" in right.message
    assert "weights' gradients were not compared" in right.message
    wrong = compare_with_torch(theirs, lambda x, ids, y: x[ids] * lax.stop_gradient(y), *inputs)
    assert wrong.cause == "gradients" and "gradient in more[1] differs" in wrong.message


def test_a_mask_of_floats_is_not_taken_for_a_stopped_gradient(torch):
    mask = np.float32(X > 0)
    result = compare_with_torch(lambda x, mask: x * mask.bool(), jnp.multiply, X, mask)
    assert result.cause == "gradients" and "pass it as booleans" in result.message


def test_channels_last_moves_every_input_of_three_or_more_axes(torch):
    def theirs(x, mask, scale):
        return x * mask * scale[..., None]

    def port(x, mask, scale):
        return x * mask * scale[:, None]

    inputs = normal((2, 3, 5)), normal((2, 1, 5)) > 0, normal((2, 3))
    assert compare_with_torch(theirs, port, *inputs, channels_last=True)
    assert compare_with_torch(theirs, port, *inputs).cause == "layout"


@pytest.mark.parametrize("length", [5, 3], ids=["oblong", "square"])
def test_tokens_may_come_in_torchs_layout_from_channels_last_input(torch, length):
    def theirs(x):
        return torch.layer_norm(x.transpose(1, 2), [3])

    def port(x):
        return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")

    x = normal((2, 3, length))
    right = compare_with_torch(theirs, port, x, channels_last=True)
    assert right and "output is not channels-last" in right.message
    flat = compare_with_torch(theirs, lambda x: port(x).ravel(), x, channels_last=True)
    assert flat.cause == "shape" and "after torch's layer_norm" in flat.message
    assert "epsilon" not in flat.message


def test_a_python_number_is_an_input(torch):
    assert compare_with_torch(lambda x, a, n: x * a + n, lambda x, a, n: x * a + n, X, 0.1, 3)


@pytest.mark.parametrize("value", [None, {"mask": MASK}, np.array([2**40]), X.astype(float)])
def test_a_bad_further_input_is_named(torch, value):
    with jax.enable_x64(False), pytest.raises(TypeError, match=r"^more\[1\] "):
        compare_with_torch(torch.add, jnp.add, X, X, value)


def test_mappings_pair_by_key(torch):
    def theirs(x):
        return collections.OrderedDict(z=x.sin(), a=x.cos(), unused=None)

    assert compare_with_torch(theirs, jax.jit(lambda x: {"z": jnp.sin(x), "a": jnp.cos(x)}), X)
    swapped = compare_with_torch(theirs, lambda x: {"a": jnp.sin(x), "z": jnp.cos(x)}, X)
    assert swapped.cause == "values" and "output['z'] differs" in swapped.message
    renamed = compare_with_torch(theirs, lambda x: {"a": jnp.cos(x), "y": jnp.sin(x)}, X)
    assert renamed.cause == "shape" and "output['y'], and torch output['z']" in renamed.message


def test_a_named_tuple_pairs_by_name_or_else_by_position(torch):
    def theirs(x):
        return {"top": x.max(1)}

    backwards = collections.namedtuple("Backwards", ["indices", "values"])
    assert compare_with_torch(theirs, lambda x: {"top": (x.max(1), x.argmax(1))}, X)
    assert compare_with_torch(theirs, lambda x: {"top": backwards(x.argmax(1), x.max(1))}, X)
    assert compare_with_torch(lambda x: x.max(1), lambda x: x.max(1), X).cause == "shape"
    wrong = compare_with_torch(lambda x: x.max(1), lambda x: (x.max(1), x.argmin(1)), X)
    assert "output['indices'] differs" in wrong.message
    assert wrong.first_difference.operation == "max"


def test_dataclasses_pair_by_field(torch):
    theirs = dataclasses.make_dataclass("Theirs", ["double", "triple"])

    class Ours(struct.PyTreeNode):
        triple: jax.Array
        double: jax.Array

    assert compare_with_torch(lambda x: theirs(2 * x, 3 * x), lambda x: Ours(3 * x, 2 * x), X)


def test_a_tensor_that_is_returned_twice_gets_both_cotangents(torch):
    assert compare_with_torch(lambda x: (x.sin(),) * 2, lambda x: (jnp.sin(x),) * 2, X)


def test_both_parts_of_a_complex_output_are_compared(torch):
    assert compare_with_torch(torch.fft.rfft, jnp.fft.rfft, X)
    assert compare_with_torch(torch.fft.rfft, lambda x: jnp.fft.rfft(x).conj(), X).cause == "values"


def test_outputs_that_cannot_be_compared_are_refused(torch):
    with pytest.raises(TypeError, match=r"^torch_fn .* output\[1\] is 'label'"):
        compare_with_torch(lambda x: (x, "label"), lambda x: x, X)
    with pytest.raises(ValueError, match=r"^torch_fn returned no elements"):
        compare_with_torch(lambda x: x[:0], lambda x: x[:0], X)
