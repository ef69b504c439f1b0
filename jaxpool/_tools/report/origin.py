"""Saying where a NaN or an infinity in a loss, or in its gradient, comes from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util

from jaxpool._hosts import jaxprs, names, tracebacks
from jaxpool._hosts.interpreter import Step
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._hosts.traces import on_host
from jaxpool._pools.marks import marking
from jaxpool._sites.zeros import has_gradient
from jaxpool._stored import Stored
from jaxpool._tools.report.births import Birth, Trial

_ONLY_COMPILED = (
    "Run an operation at a time it is finite, so it arises only in compiled code, which may fuse a "
    "product with a sum, or skip a rounding. Look in your jitted functions for a root, a logarithm "
    "or a division of a difference that should be 0."
)


@dataclasses.dataclass(frozen=True)
class Origin(metaclass=Stored):
    source: str | None
    operation: str | None
    sentence: str
    path: str | None = None

    def __str__(self) -> str:
        return self.sentence


def find_origin(
    loss: Callable[[list[Array]], Array],
    inputs: list[Array],
    args: Sequence[Any],
    *,
    of_gradient: bool,
) -> Origin:
    """For `loss(inputs)`, or for its gradient. `args` are the user's, which give the names."""
    # With marks, each of our pools stays one operation.
    with marking(True), jax.disable_jit(False):
        forward = jax.make_jaxpr(loss)(inputs)
        program = jax.make_jaxpr(jax.grad(loss))(inputs) if of_gradient else forward
    real = Trial(program, inputs)
    if not (real.is_spoiled and real.births):
        return Origin(None, None, _ONLY_COMPILED)
    number = real.cause()
    step, brought, magnitudes = real.births[number]
    later = next((each for n, each in real.turning_to_nan.items() if n >= number), None)
    is_infinity = brought is None or not np.isnan(on_host(brought)).any()
    sequel = f" The first NaN after it is made in {_place(later)}." if later and is_infinity else ""

    argument = None if brought is None else _argument_equal_to(on_host(brought), args)
    if argument or step is None:
        name = argument or "an array that loss_fn closes over"
        return Origin(_line(None), name, f"It comes in with {name}.{sequel}")
    if brought is not None:
        is_mask = is_infinity and _name_of(step.eqn) == "where"
        text = f"It comes in as a constant, {brought}, in {_place(step)}.{sequel}"
        text += " Look for a row that the mask hides whole." * is_mask
        return Origin(_line(step), "where" if is_mask else "a constant", text, _path(step))

    is_derivative = of_gradient and _is_in_a_derivative(step, forward, inputs)
    if is_derivative:
        step = step._replace(eqn=_differentiated_equation(step.eqn, forward))
    text = f"It is born in {'the derivative of ' * is_derivative}{_place(step)}"
    if magnitudes:
        sizes = " and ".join(f"{size:.3g}" for size in magnitudes)
        text += f", from operands whose largest finite magnitudes are {sizes}"
    text += f".{sequel}"
    if of_gradient:
        text += " Look there for a 0 or an overflow, also on the unused side of a jnp.where."
    return Origin(_line(step), _name_of(step.eqn), text, _path(step))


def _line(step: Step | None) -> str:
    calls = [eqn.source_info.traceback for eqn in (step.chain if step else ())]
    return tracebacks.line_among(calls, source_info_util.current().traceback)


def _name_stacks(step: Step) -> list[names.NameStack]:
    return [eqn.source_info.name_stack for eqn in reversed(step.chain)]


def _path(step: Step) -> str:
    return names.path(list(map(names.undifferentiated, _name_stacks(step))))


def _place(step: Step) -> str:
    return f"{_name_of(step.eqn)} at {_line(step)}" + f" (in {_path(step)})" * bool(_path(step))


def _is_in_a_derivative(step: Step, forward: Program, inputs: list[Array]) -> bool:
    """A gradient's program also holds the forward pass, whose operations have the same marks."""
    if names.is_in_a_backward_pass(_name_stacks(step)) and not names.is_recomputed(
        _name_stacks(step)
    ):
        return True
    births: list[Birth] = list(Trial(forward, inputs).births.values())
    own = step.eqn.source_info.traceback
    return not any(b.step and b.step.eqn.source_info.traceback is own for b in births)


def _differentiated_equation(eqn: Equation, forward: Program) -> Equation:
    """The equation that `eqn` is a part of the derivative of. The two have one traceback."""
    for other in () if jaxprs.is_one_operation(eqn) else jaxprs.equations(forward):
        is_mate = other.source_info.traceback is eqn.source_info.traceback
        if is_mate and other.primitive.name not in jaxprs.KEEPING_CONSTANT:
            return other
    return eqn


def _name_of(eqn: Equation) -> str:
    name = jaxprs.marked_kind(eqn) or jaxprs.jax_function(eqn) or eqn.primitive.name
    return name.lstrip("_")


def _argument_equal_to(array: np.ndarray, args: Sequence[Any]) -> str | None:
    """By value, since tracing copies NumPy's arrays, and makes constants of Python's floats.

    Such a float may also have been combined with a NumPy array before JAX saw it.
    """
    for path, leaf in jax.tree.leaves_with_path(args):
        if has_gradient(leaf) or isinstance(leaf, float):
            value = np.asarray(leaf[...] if isinstance(leaf, jax.Ref) else leaf).astype(array.dtype)
            wanted = (
                array[~np.isfinite(array)][0] if isinstance(leaf, float | np.generic) else array
            )
            if np.array_equal(value, wanted, equal_nan=True):
                return f"args{jax.tree_util.keystr(path)}"
    return None
