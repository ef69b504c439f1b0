"""Checks on the arguments that several pools share."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Ints = SupportsIndex | Sequence[SupportsIndex]
"""One int for every pooled axis, or an int for each: `2`, or `(3, 2)`."""

Padding = str | SupportsIndex | Sequence[Ints]
"""`"VALID"`, `"SAME"`, `"SAME_LOWER"` or `"CAUSAL"`; an int for both ends of every pooled axis; or,
for each axis, an int or a `(low, high)` pair: `[1, (0, 2)]`."""

OutputShape = SupportsIndex | Sequence[SupportsIndex | None]
"""One length for every pooled axis, or one for each, where `None` keeps a length: `(7, None)`."""

Ties = Literal["split", "first"]
"""Who gets the gradient where several elements share a window's maximum: all, or the first."""


_INT32_RANGE = 2**31


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def holds_tracer(tree: Any) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


def is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray | Array):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def as_array(name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be a JAX or NumPy array, got {value!r}.") from error


def numeric_array(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.inexact, jnp.integer, bool)):
        raise TypeError(f"{name} must hold numbers, got dtype {array.dtype}.")
    _check_integers_fit(name, value, array)
    return array


def _check_integers_fit(name: str, given: Any, array: Array) -> None:
    """Without `jax_enable_x64`, JAX cuts NumPy's 64-bit integers down to 32 bits, silently."""
    is_integer = isinstance(given, np.ndarray) and given.dtype.kind in "iu"
    if is_integer and given.dtype != array.dtype and (extent := concrete_range(given)):
        info = jnp.iinfo(array.dtype)
        if extent[0] < info.min or extent[1] > info.max:
            raise ValueError(
                f"{name} runs from {extent[0]} to {extent[1]}, which {array.dtype} cannot hold. "
                "Cast it to a float, or turn on jax_enable_x64."
            )


def real_array(name: str, value: Any) -> Array:
    array = numeric_array(name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(
            f"{name} must be real, got dtype {array.dtype}. Pool its magnitude, or its real and "
            "imaginary parts one at a time."
        )
    return array


def as_hashable(value: Any) -> Any:
    """Sequences and concrete arrays as tuples of Python values, which can be hashed.

    Under `jit`, even an element of a concrete JAX array would be traced.
    """
    if isinstance(value, np.ndarray | np.generic | Array) and not is_traced(value):
        value = value.tolist()
    return tuple(map(as_hashable, value)) if isinstance(value, list | tuple) else value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if is_traced(value):
        raise TypeError(
            f"{name} must be known at trace time, got the traced value {value}. Close over it, "
            "or list it in jit's static_argnames."
        )
    try:
        number = None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} takes whole numbers, got {value!r}. Pass an int.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    if abs(number) >= 2**62:
        raise ValueError(f"{name} must be less than 2**62 in size, got {number}.")
    return number


def entries(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One entry per pooled axis, from a sequence or from one value for them all."""
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} {value!r} has {len(value)} entries for {rank} pooled axes. Give one entry "
            "per pooled axis, or a single int."
        )
    return tuple(as_hashable(value))


def sizes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    return tuple(integer(name, entry, 1) for entry in entries(name, value, rank))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, known at trace time, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")
    return value


def tie_rule(ties: Any) -> str:
    return choice("ties", ties, ("split", "first"))


def small_offset(name: str, value: Any, usual: float) -> float:
    number = real_number(name, value)
    if not 0 <= number < np.inf:
        raise ValueError(
            f"{name} must be finite and not negative, got {number}. The usual one is {usual:g}."
        )
    return number


def real_number(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | Array) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number known at trace time, got {value!r}.")
    return float(value)


def named_axes(
    shape: tuple[int, ...], axes: Any, *, may_be_symbolic: bool = False
) -> tuple[int, ...]:
    """`axes` as distinct, non-negative numbers, in the order given."""
    given = [integer("axes", axis) for axis in (as_hashable(axes) if is_sequence(axes) else [axes])]
    if not given or not all(-len(shape) <= axis < len(shape) for axis in given):
        raise ValueError(
            f"axes {axes!r} must name one or more axes of an input of shape {shape}, "
            f"from {-len(shape)} to {len(shape) - 1}."
        )
    resolved = tuple(axis % len(shape) for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"axes {axes!r} repeats an axis of shape {shape}. Name each axis once.")
    for axis in resolved:
        if not may_be_symbolic and not isinstance(shape[axis], int):
            raise TypeError(
                f"axes {axes!r} pools the symbolic length {shape[axis]} of shape {shape}. Fix "
                "that length; only max_pool, min_pool, sum_pool, avg_pool without weights, an "
                "adaptive pool to a size of 1, and the global and segment pools take one."
            )
        if shape[axis] == 0:
            raise ValueError(
                f"axes {axes!r} pools an empty axis of shape {shape}. Only the axes that are "
                "not pooled may be empty."
            )
    return resolved


def _ways_to_name_axes(size: int, shape: tuple[int, ...]) -> str:
    if len(shape) < 2:
        return "Pass axes=0."
    # Taking the first axis for a batch, unless that leaves none to pool.
    rank = max(1, len(shape) - 2)
    return (
        f"If the input, of shape {shape}, is channels-last, pass an entry per axis, such as "
        f"{(size,) * rank}. If it is channels-first, pass axes, such as "
        f"axes={tuple(range(-rank, 0))}."
    )


def pooled_axes(
    shape: tuple[int, ...], axes: Any, name: str, per_axis: Any, *, may_be_symbolic: bool = False
) -> tuple[int, ...]:
    """The pooled axes: `axes`, or else one before the last for each entry of `per_axis`."""
    if axes is not None:
        return named_axes(shape, axes, may_be_symbolic=may_be_symbolic)
    if not is_sequence(per_axis):
        size = integer(name, per_axis, 1)
        raise ValueError(
            f"{name}={size} does not say how many axes to pool. {_ways_to_name_axes(size, shape)}"
        )
    if not 0 < len(per_axis) < len(shape):
        raise ValueError(
            f"{name} {per_axis!r} needs at least one entry, and an input with an axis per entry "
            f"and then a channel axis; got shape {shape}. Pass axes if there is no channel axis."
        )
    return named_axes(shape, tuple(range(-1 - len(per_axis), -1)), may_be_symbolic=may_be_symbolic)


def checked_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    mask = as_array("mask", mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean, and True where an element counts; got dtype {mask.dtype}. For "
            "a mask of ones and zeros, pass mask == 1. For an additive mask of 0 and a large "
            "negative number, pass mask == 0. For weights, the averages and statistics take "
            "weights=."
        )
    return _broadcastable("mask", mask, shape)


def checked_weights(given: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    weights = real_numbers("weights", given)
    if (extent := concrete_range(given)) and extent[0] < 0:
        raise ValueError(
            f"weights must not be negative, got {extent[0]:g}. If they are logits or an additive "
            "mask, pass them as scores."
        )
    return _broadcastable("weights", weights, shape)


def checked_scores(given: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    return None if given is None else _broadcastable("scores", real_numbers("scores", given), shape)


def real_numbers(name: str, given: ArrayLike) -> Array:
    """Floats or integers."""
    array = as_array(name, given)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(
            f"{name} must be real numbers, got dtype {array.dtype}. Pass booleans as mask."
        )
    _check_integers_fit(name, given, array)
    return array


def _broadcastable(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    problem = f"{name} of shape {array.shape} must have the rank of the input, of shape {shape}"
    if array.ndim != len(shape):
        mend = f"Add axes of length 1, as in {name}[..., None]."
        mend = mend if array.ndim < len(shape) else "Drop its extra axes, or add them to the input."
        raise ValueError(f"{problem}, and broadcast to it. {mend}")
    clashes = [axis for axis, n in enumerate(shape) if array.shape[axis] not in (1, n)]
    if any(shape[axis] != 1 for axis in clashes):
        mend = f"Give it the input's length, or 1, along axes {clashes}."
    elif clashes:
        both = jnp.broadcast_shapes(array.shape, shape)
        mend = f"It is the input that needs broadcasting: pass jnp.broadcast_to(x, {both})."
    else:
        return array
    raise ValueError(f"{problem}, and broadcast to it. {mend}")


def concrete_range(given: Any) -> tuple[Any, Any] | None:
    """The least and greatest entry that is not NaN, or `None` if `given` is traced or empty.

    A NumPy array is read as it is, since JAX may cut it down to 32 bits.
    """
    if holds_tracer(given):
        return None
    array = given if isinstance(given, Array) else np.asarray(given)
    if not array.size:
        return None
    if isinstance(array, np.ndarray):
        return np.fmin.reduce(array, None).item(), np.fmax.reduce(array, None).item()
    with jax.core.eval_context():
        return jnp.nanmin(array).item(), jnp.nanmax(array).item()


def check_indexable(name: str, lengths: Sequence[int]) -> None:
    size = math.prod(lengths)
    if not jax.export.is_symbolic_dim(size) and size > _INT32_RANGE:
        raise ValueError(
            f"{name} has pooled axes of lengths {tuple(lengths)}: more than the 2**31 positions "
            "that int32 indices can name. Pool it in parts."
        )
