"""Which activations of a running model keep a bit, and which move behind a max pool."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpool._arguments import dtypes
from jaxpool._hosts import interpreter, jaxprs, traces
from jaxpool._hosts.jaxprs import PrimitiveCall
from jaxpool._rules.activations import keeping_bits
from jaxpool._sites.edits import OnArrays
from jaxpool._sites.search import Found
from jaxpool._tools.swap import costs
from jaxpool._tools.swap.costs import Cost

# These never fall, and pass no gradient at any value that they give for two inputs. So they commute
# with a maximum, ties included. `leaky_relu` can round two inputs to one, and `hard_tanh` has a
# slope of 1 at its kinks.
_MOVABLE = ("relu", "relu6")
_DEFAULT_SLOPE = inspect.signature(jax.nn.leaky_relu).parameters["negative_slope"].default


@dataclasses.dataclass
class _Note:
    cost: Cost
    # If the array is the output of an activation that can move: its kind, and a way to its input.
    source: tuple[str, Callable[[], Any]] | None = None


class Lightener:
    """Follows the arrays of one call. Only a tracer can be differentiated, so only those count."""

    def __init__(self) -> None:
        # By the identity of a tracer, for as long as it lives.
        self._notes: dict[int, tuple[Any, _Note]] = {}

    def activate(self, found: Found, operands: list[Any], run: OnArrays) -> list[Any]:
        """The results of an activation's site."""
        kind, x, slopes = found.site.kind, operands[found.operand], _slopes_at(found, operands)
        if slopes is None or self._note_on(x).cost in (Cost.CONSTANT, Cost.KEPT):
            return run(operands)
        y = keeping_bits(kind, x, *slopes)
        source = (kind, lambda: x) if kind in _MOVABLE else None
        self._remember(y, _Note(Cost.COSTLY, source))
        return [y]

    def max_pool(self, pool: Callable[[Any], Any], x: Any) -> Any:
        """`pool(x)`; or, if `x` has just been activated, the activation of a pool of its input."""
        if (source := self._note_on(x).source) is None:
            return pool(x)
        kind, its_input = source
        return keeping_bits(kind, pool(its_input()))

    def notice(self, eqn: PrimitiveCall, operands: list[Any], results: list[Any]) -> None:
        """Take notes on the results of an operation that has run."""
        if traces.donates(eqn):
            # An input that is remembered may now be used up.
            for _, note in list(self._notes.values()):
                note.source = None
        new = [y for y in results if _is_tracer(y) and id(y) not in self._notes]
        if not new:
            return
        notes = list(map(self._note_on, operands))
        if traces.only_copies(eqn, operands):
            self._remember(new[0], notes[0])
            return
        types = (list(map(jax.typeof, arrays)) for arrays in (operands, results))
        after = costs.after(eqn, [note.cost for note in notes], *types)
        for note, cost in zip(notes, after.operands, strict=False):
            note.cost = cost
        source = None
        # Libraries transpose and reshape between an activation and a pool.
        if len(operands) == len(results) == 1 and notes[0].source and jaxprs.only_rearranges(eqn):
            kind, its_input = notes[0].source
            source = kind, lambda: interpreter.bind(eqn, [its_input()])[0]
        for y, cost in zip(results, after.results, strict=False):
            if id(y) not in self._notes:
                self._remember(y, _Note(cost, source))

    def _note_on(self, value: Any) -> _Note:
        if id(value) in self._notes:
            return self._notes[id(value)][1]
        is_float = _is_tracer(value) and dtypes.is_float(value.dtype)
        return self._remember(value, _Note(Cost.UNKNOWN if is_float else Cost.CONSTANT))

    def _remember(self, value: Any, note: _Note) -> _Note:
        if _is_tracer(value):
            notes, key = self._notes, id(value)
            notes[key] = weakref.ref(value, lambda _: notes.pop(key, None)), note
        return note

    def close(self) -> None:
        """Let go of the remembered inputs, when the call ends."""
        self._notes.clear()


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and isinstance(value, jax.Array)


def _slopes_at(found: Found, operands: list[Any]) -> list[np.ndarray] | None:
    """The slope of a `leaky_relu`, and none for the others; `None` if the site must stay as it is.

    That is so if its slope is not one finite number, or its result could have another type.
    """
    x, y = found.input_type, found.output_type()
    if x.weak_type or (y.shape, y.dtype) != (x.shape, x.dtype):
        return None
    # A `vmap` inside the model may have made it move the batch axis, as it does `hard_tanh`.
    if found.traced_as and jaxprs.holds(found.eqn, "transpose"):
        return None
    if found.site.kind != "leaky_relu":
        return []
    others = [each for place, each in enumerate(operands) if place != found.operand]
    (slope,) = others or [_DEFAULT_SLOPE]
    if isinstance(slope, jax.core.Tracer) or np.ndim(slope):
        return None
    with np.errstate(over="ignore"):
        slope = np.asarray(slope, jax.typeof(slope).dtype).astype(x.dtype)
    return [slope] if np.isfinite(slope) else None
