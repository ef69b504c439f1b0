"""Finding the birth of a NaN or an infinity that spoils a program's results.

A *birth* is an operation that makes such an element from finite ones, or an array or a constant
that brings one in. The *real run* takes the program an operation at a time, and lists the births.
Many are harmless: a mask or a softmax stops them. So *trials* run it again, with numbers in place
of what is born after some point. The first birth that spoils the results is the cause.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxpool._arguments.checks import is_traced
from jaxpool._hosts import jaxprs
from jaxpool._hosts.interpreter import Interpreter, Step, bind, can_unroll
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._hosts.traces import on_host
from jaxpool._sites.zeros import has_gradient

# What takes the place of a mended element. Roots, logarithms and inverse sines all take it.
_HARMLESS = 0.5


class Birth(NamedTuple):
    # It has no step if an array brings it in.
    step: Step | None
    # That array, or the constant that the step reads; `None` if the step makes it.
    brought: Any = None
    # The largest finite magnitude in each of the step's float operands.
    magnitudes: tuple[float, ...] = ()


def _bad(value: Any) -> Any:
    """Where `value` is not finite, or `None` if that is nowhere."""
    if not has_gradient(value) or np.isfinite(on_host(value)).all():
        return None
    return ~(jnp if is_traced(value) else np).isfinite(value)


def _within(mask: Any, other: Any) -> Any:
    """Where two results of `_bad` both hold."""
    if mask is None or other is None:
        return None
    return both if on_host(both := mask & other).any() else None


def _mended(value: Any, bad: Any) -> Any:
    return value if bad is None else jnp.where(bad, _HARMLESS, value)


def _holds_nan(values: Sequence[Any]) -> bool:
    return any(has_gradient(value) and np.isnan(on_host(value)).any() for value in values)


def _largest(value: Any) -> float:
    sizes = np.abs(on_host(value))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _out_of_reach(eqn: Equation, operands: list[Any], bad: list[Any]) -> list[Any]:
    """For each result, the elements that depend on no `bad` element of an operand.

    A NaN among harmless values shows what it reaches. No one value suits every function, so there
    are two tries, and each has a large diagonal, which suits `cholesky` and its kin.
    """

    def probe(offset: float, var: jaxprs.Atom, x: Any, mask: Any) -> Any:
        if isinstance(var, Literal) or not has_gradient(x):
            return x
        harmless = offset + (np.eye(*x.shape[-2:]) / 2 if x.ndim > 1 else 0)
        values = jnp.where(False if mask is None else mask, np.nan, harmless)
        return jnp.zeros_like(x) + values.astype(x.dtype)

    tries = [
        bind(eqn, [probe(o, *each) for each in zip(eqn.invars, operands, bad, strict=True)])
        for o in (0.25, 1.25)
    ]
    return [(a == a) | (b == b) for a, b in zip(*tries, strict=True)]


class Trial(Interpreter):
    """The real run of a program; or, given that, one which keeps only its births up to `last`.

    Each array that could be a birth has a number. A trial takes the real run's branches and as many
    steps of each loop, so it ends, and its numbers are the same.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Any], real: "Trial | None" = None, last: int = 0
    ) -> None:
        self._program, self._inputs, self._real, self._last = program, inputs, real, last
        self._count = 0
        self.births: dict[int, Birth] = {}
        # The steps that make a NaN of operands that hold an infinity, and no NaN.
        self.turning_to_nan: dict[int, Step] = {}
        # What trials take from the real run: its choices, and the results that cannot be had twice.
        self._kept: list[Any] = []
        self._replayed = iter(real._kept if real else ())
        results = self.run(program, list(map(self._brought_in, inputs)))
        self.is_spoiled = any(_bad(result) is not None for result in results)

    def cause(self) -> int:
        """The number of the first birth that spoils the results. The last needs no trial."""
        numbers = list(self.births)
        trial = functools.partial(Trial, self._program, self._inputs, self)
        return numbers[bisect.bisect_left(numbers[:-1], True, key=lambda n: trial(n).is_spoiled)]

    def choice(self, value: Any) -> np.ndarray:
        return self._once(lambda: on_host(value))

    def _once(self, compute: Any) -> Any:
        self._kept.append(next(self._replayed) if self._real else compute())
        return self._kept[-1]

    def _born(self, value: Any, bad: Any, birth: Birth) -> Any:
        """`value`, whose `bad` elements are new. A trial mends them, unless it keeps this birth."""
        self._count += 1
        if self._real is None:
            if bad is not None:
                self.births[self._count] = birth
            return value
        is_kept = self._count <= self._last and self._count in self._real.births
        return value if is_kept else _mended(value, bad)

    def _brought_in(self, value: Any, step: Step | None = None) -> Any:
        if isinstance(value, jax.Ref):
            mended = self._brought_in(contents := value[...])
            return value if mended is contents else jax.new_ref(mended)
        return self._born(value, _bad(value), Birth(step, value))

    def _with_literals(self, step: Step, variables: Sequence[Any], values: list[Any]) -> list[Any]:
        pairs = zip(variables, values, strict=True)
        return [self._brought_in(x, step) if isinstance(var, Literal) else x for var, x in pairs]

    def run(
        self, program: Program, operands: Sequence[Any], around: tuple[Equation, ...] = ()
    ) -> list[Any]:
        part = jaxprs.as_part(program)
        part = part._replace(consts=list(map(self._brought_in, part.consts)))
        results = super().run(part, operands, around)
        if not around:
            return results
        return self._with_literals(Step(around[0], around[1:]), part.outvars, results)

    def at(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn = step.eqn
        if eqn.primitive.name == "shard_map":
            return self.rebuild(step, self._with_literals(step, eqn.invars, operands))
        if can_unroll(eqn) and (not jaxprs.is_one_operation(eqn) or jaxprs.holds(eqn, "shard_map")):
            return self.unroll(step, self._with_literals(step, eqn.invars, operands))
        if jaxprs.uses_a_ref(eqn):
            return bind(eqn, operands)
        # One with no result only prints or logs, as it has done already.
        return self._operation(step, operands) if eqn.outvars else []

    def _operation(self, step: Step, operands: list[Any]) -> list[Any]:
        eqn, may_repeat = step.eqn, jaxprs.is_safe_on_any_values(step.eqn)
        results = bind(eqn, operands) if may_repeat else self._once(lambda: bind(eqn, operands))
        bad = list(map(_bad, results))
        if all(mask is None for mask in bad):
            self._count += len(results)
            return results
        pairs = list(zip(eqn.invars, operands, strict=True))
        constants = [x for var, x in pairs if isinstance(var, Literal) and _bad(x) is not None]
        inherited = [None if isinstance(var, Literal) else _bad(x) for var, x in pairs]
        if any(mask is not None for mask in inherited):
            if self._real is None and _holds_nan(results) and not _holds_nan(operands):
                self.turning_to_nan[self._count] = step
            # What is born here is still bad once the operands are mended.
            again = bind(eqn, list(map(_mended, operands, inherited))) if may_repeat else []
            bad = list(map(_within, bad, map(_bad, again))) or [None] * len(bad)
            # But it may be bad then only because the mended operand is no valid one.
            if not constants and any(mask is not None for mask in bad):
                bad = list(map(_within, bad, _out_of_reach(eqn, operands, inherited)))
        # Only the real run's births are described, and most bad results only pass a NaN on.
        is_listed = self._real is None and any(mask is not None for mask in bad)
        magnitudes = tuple(map(_largest, filter(has_gradient, operands))) if is_listed else ()
        birth = Birth(step, next(iter(constants), None), magnitudes)
        return [self._born(y, mask, birth) for y, mask in zip(results, bad, strict=True)]
