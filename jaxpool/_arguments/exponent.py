"""The parsed `p` or `sharpness` of a smooth pool."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._arguments import checks

# These powers are taken by multiplication; any other takes logarithms.
SMALL_POWERS = (1, 2, 3, 4)
# Below this, dividing by an exponent magnifies rounding enough to show.
_NEAR_ZERO = 1 / 16
# Any lower exponent is refused, as 0 is.
SMALLEST = float(np.finfo(np.float32).tiny)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exponent:
    """The value is an argument of the compiled pool; what is known about it picks the code."""

    value: Any
    is_traced: bool = dataclasses.field(metadata={"static": True})
    has_inf: bool = dataclasses.field(default=False, metadata={"static": True})
    has_near_zero: bool = dataclasses.field(default=False, metadata={"static": True})
    small_power: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def parse(cls, name: str, p: Any, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Exponent":
        is_traced = checks.holds_tracer(p)
        value = checks.as_array(name, p) if is_traced else _concrete(name, p)
        if not jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(
            value.dtype, jnp.integer
        ):
            raise TypeError(f"{name} must be a real number or an array of them, got {p!r}.")
        check_broadcasts(name, value.shape, shape, axes)
        if is_traced:
            return cls(value, True)

        with np.errstate(over="ignore"):
            value = np.asarray(value, jnp.result_type(float))
            single = value.astype(np.float32)
        if not np.all(single >= SMALLEST):
            raise ValueError(f"{name} must be positive, or inf, got {p!r}.")
        small_power = int(value) if value.ndim == 0 and value in SMALL_POWERS else None
        return cls(
            np.where(np.isinf(single), single, value),
            False,
            bool(np.isinf(single).any()),
            bool((single < _NEAR_ZERO).any()),
            small_power,
        )


def check_broadcasts(
    name: str, given: tuple[int, ...], shape: tuple[int, ...], axes: tuple[int, ...]
) -> None:
    """An exponent of shape `given` must be the same throughout each window."""
    fits = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    lengths = zip(given[::-1], fits[::-1], strict=False)
    if len(given) > len(fits) or any(m not in (1, n) for m, n in lengths):
        raise ValueError(
            f"{name} of shape {given} must broadcast to {fits}: the shape of the input, with "
            "length 1 on the pooled axes."
        )


def _concrete(name: str, p: Any) -> np.ndarray:
    try:
        return np.asarray(p)
    except ValueError as error:
        raise TypeError(f"{name} must be a real number or an array of them, got {p!r}.") from error
