"""The arguments in which a report differentiates the loss, and what it finds in those gradients."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpool._arguments import checks
from jaxpool._hosts import equinox, nnx
from jaxpool._sites.calls import Holder
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored
from jaxpool._tools.report.origin import Origin

Result = TypeVar("Result")

_MOST_NAMES_PRINTED = 3


class Float(NamedTuple):
    """An array of floats in the arguments."""

    name: str
    holder: Holder
    value: Array
    # Whether it is a Python float in a container, which the loss may need as a concrete number.
    may_be_a_setting: bool = False


def parse_argnums(argnums: Any, count: int) -> list[int]:
    given = argnums if checks.is_sequence(argnums) else [argnums]
    numbers = [checks.integer("argnums", number) for number in given]
    if count == 0 and numbers == [0]:
        return []
    if not all(-count <= number < count for number in numbers):
        raise ValueError(
            f"argnums must name some of the {count} arguments that follow loss_fn, got "
            f"{argnums!r}. Count from 0, or pass () to check none."
        )
    return [number % count for number in numbers]


def floats_in(args: Sequence[Any], argnums: Sequence[int]) -> list[Float]:
    """Each leaf by its place, as in `jax.grad`. An NNX variable counts once, wherever it shows."""

    def leaves(number: int) -> Iterator[tuple[str, Holder, Any, bool]]:
        # As in `equinox.filter_grad`, a Python float in such a model is a setting.
        has_settings = any(map(equinox.is_module, jax.tree.leaves(args[number], equinox.is_module)))
        for place, (path, leaf) in enumerate(
            jax.tree.leaves_with_path(args[number], nnx.has_state)
        ):
            name = f"args[{number}]{jax.tree_util.keystr(path)}"
            if nnx.has_state(leaf):
                for keys, param in nnx.parameters(leaf):
                    yield ".".join(map(str, [name, *keys])), id(param), nnx.value_of(param), False
            elif type(leaf) is float and not has_settings:
                yield name, (number, place), jnp.asarray(leaf), bool(path)
            else:
                yield name, (number, place), leaf, False

    found: dict[Holder, Float] = {}
    for name, holder, value, may_be_a_setting in (
        leaf for n in sorted(argnums) for leaf in leaves(n)
    ):
        if isinstance(value, Array | np.ndarray | np.generic) and has_gradient(value):
            found.setdefault(holder, Float(name, holder, jnp.asarray(value), may_be_a_setting))
    return list(found.values())


def shaped_as(argument: Any, number: int, grads: dict[Holder, Array]) -> Any:
    """The gradient in one argument, with `None` for each leaf that has none."""
    leaves, structure = jax.tree.flatten(argument, nnx.has_state)
    own = [
        nnx.state_of_gradients(leaf, grads) if nnx.has_state(leaf) else grads.get((number, place))
        for place, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, own)


def differentiated_where_possible(
    differentiate: Callable[[list[int]], Result], count: int
) -> tuple[Result, list[int]]:
    """`differentiate(indices)`, for all of the `count` inputs for which JAX can; and those indices.

    JAX cannot go back through a `while_loop` or a callback, say.
    """
    refusals = (ValueError, NotImplementedError)

    def possible(indices: list[int]) -> list[int]:
        try:
            jax.eval_shape(lambda: (differentiate(indices), None)[1])
        except refusals:
            half = len(indices) // 2
            return possible(indices[:half]) + possible(indices[half:]) if half else []
        return indices

    everything = list(range(count))
    try:
        return differentiate(everything), everything
    except refusals:
        pass
    # If the fault lies in no argument, this raises it.
    jax.eval_shape(lambda: (differentiate([]), None)[1])
    indices = possible(everything)
    return differentiate(indices), indices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GradientChecks(metaclass=Stored):
    """What is known of the gradients in the arguments."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    # For each name.
    is_finite: list[Array]
    # As in `Recorded`.
    underflows: list[Array]
    origin: Origin | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, names: tuple[str, ...], grads: list[Array], underflows: list[Array]) -> Any:
        return cls(names, list(map(_is_finite, grads)), underflows, None)

    @property
    def are_finite(self) -> bool:
        return all(map(np.all, self.is_finite))

    def not_finite(self) -> str:
        """The names of the gradients that are not finite, as a phrase."""
        pairs = zip(self.names, self.is_finite, strict=True)
        names = [name for name, flag in pairs if not np.all(flag)]
        more = len(names) - _MOST_NAMES_PRINTED
        return ", ".join(names[:_MOST_NAMES_PRINTED]) + f" and {more} more" * (more > 0)


@jax.jit
def _is_finite(grad: Array) -> Array:
    return jnp.isfinite(grad).all()
