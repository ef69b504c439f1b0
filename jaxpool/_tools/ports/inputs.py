"""The inputs of a comparison, as NumPy arrays in torch's layout."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._arguments import checks, dtypes

Inputs = Sequence[np.ndarray]


def is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def input_name(position: int) -> str:
    return f"more[{position - 1}]" if position else "x"


def parse_inputs(given: Sequence[Any]) -> Inputs:
    inputs = [_parse(input_name(position), value) for position, value in enumerate(given)]
    if not inputs[0].size:
        raise ValueError(
            f"x of shape {inputs[0].shape} is empty, so any two would agree. Pass real data."
        )
    return inputs


def _parse(name: str, value: Any) -> np.ndarray:
    if checks.is_traced(value):
        raise TypeError(f"{name} must be concrete, got {value}. Jit jax_fn, not the comparison.")
    array = from_tensor(value) if is_tensor(value) else np.array(value)
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"{name} must be an array, got {value!r}. Pass each array on its own, and give the two "
            "functions any other argument with functools.partial."
        )
    is_float = dtypes.is_float(array.dtype) and array.dtype.itemsize in (2, 4, 8)
    if not is_float and array.dtype.kind not in "biu":
        raise TypeError(
            f"{name} must hold integers, booleans or floats of 16 to 64 bits, got dtype "
            f"{array.dtype}. Pass it as float32, or a complex array as its two parts."
        )
    in_jax = jax.dtypes.canonicalize_dtype(array.dtype)
    if type(value) is float:
        return array.astype(in_jax)
    if in_jax != array.dtype and (is_float or (array.astype(in_jax) != array).any()):
        mend = f"Pass {name}.astype('float32'), or call" if is_float else "Call"
        raise TypeError(
            f"{name} is {array.dtype}, and JAX would change its values to fit {in_jax}. {mend} "
            "jax.config.update('jax_enable_x64', True)."
        )
    # JAX's usual integer becomes torch's, which is the only one that `one_hot` or a loss takes.
    is_usual_integer = isinstance(value, jax.Array) and array.dtype == jnp.result_type(int)
    return array.astype(np.int64) if is_usual_integer else array


def float_positions(inputs: Inputs) -> list[int]:
    """Which inputs have a gradient."""
    return [position for position, x in enumerate(inputs) if dtypes.is_float(x.dtype)]


def data_positions(inputs: Inputs) -> list[int]:
    """Which inputs are floats other than masks. A mask comes after `x`, and holds only 0 and 1."""
    return [i for i in float_positions(inputs) if i == 0 or not np.isin(inputs[i], (0, 1)).all()]


def widened(inputs: Inputs) -> Inputs:
    """`inputs` with float32 in place of half floats."""
    return [x.astype(dtypes.sum_dtype(x.dtype)) if dtypes.is_float(x.dtype) else x for x in inputs]


def jittered(inputs: Inputs, rng: np.random.Generator, *, shuffle: bool = False) -> Inputs:
    """Raise each element of the data by its own amount, up to a quarter of the mean magnitude."""
    result = list(inputs)
    for position in data_positions(inputs):
        x = inputs[position]
        if shuffle:
            x = rng.permutation(x.ravel()).reshape(x.shape)
        sizes = np.abs(x[np.isfinite(x)].astype(float))
        scale = sizes.mean() if sizes.any() else 1.0
        shares = (rng.permutation(x.size).reshape(x.shape) + 1) / x.size
        result[position] = np.asarray(x.astype(float) + 0.25 * scale * shares, x.dtype)
    return result
