"""How a layer's fields become the arguments of its function, in either Flax API."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks


class OfFunction:
    """For a dataclass that is declared with `function=...`, and has fields named as it has."""

    _function: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = staticmethod(function)

    def __post_init__(self) -> None:
        for name, value in _options(self).items():
            # Flax hashes a layer's attributes.
            if not isinstance(value, Array):
                object.__setattr__(self, name, checks.as_hashable(value))
        getattr(super(), "__post_init__", lambda: None)()

    def _learned(self) -> dict[str, Any]:
        """The arguments that are parameters, which take the place of the fields."""
        return {}


def apply(layer: OfFunction, **given: Any) -> Any:
    """Call the layer's function with its fields, and with what is `given` in their place."""
    return layer._function(**_options(layer) | layer._learned() | given)


def _options(layer: Any) -> dict[str, Any]:
    fields = layer.__dataclass_fields__
    return {name: getattr(layer, name) for name in _parameters(layer._function) if name in fields}


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def initial_p(p: ArrayLike) -> Array:
    """The starting value of a learnable exponent."""
    if not checks.holds_tracer(p):
        value = np.asarray(p)
        if value.dtype.kind not in "fiu" or not np.all(np.isfinite(value) & (value > 0)):
            raise ValueError(f"p must be finite and positive to be learned, got {p!r}.")
    return jnp.asarray(p, jnp.float32)
