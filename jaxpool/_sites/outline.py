"""Making one equation of each GELU, `jnp.max` and `jnp.mean`, which a trace holds as several."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

from jaxpool._hosts import jaxprs, names, tracebacks
from jaxpool._hosts.jaxprs import Equation, Part, Program
from jaxpool._hosts.tracebacks import GeluProgress
from jaxpool._sites.zeros import has_gradient

# For each function, the primitives of which a call of it holds exactly one.
CORES = {"gelu": tuple(GeluProgress.CORES), "max": ("reduce_max",), "mean": ("reduce_sum",)}
_LAST_ARITHMETIC = {"max": "reduce_max", "mean": "div"}

# Equations that follow each other, and the function whose one call they make up, if any.
_Stretch = tuple[str | None, list[Equation]]


def outlined(program: Program, functions: Iterable[str], *, is_differentiated: bool) -> Program:
    """`program`, with one equation for each call of `functions`. Its first operand is the input.

    `jaxprs.outlined_name` gives the function's name for such an equation.
    """
    jaxpr, cores = jaxprs.as_part(program), {name: CORES[name] for name in functions}
    if not any(eqn.primitive.name in each for eqn in jaxpr.eqns for each in cores.values()):
        return program
    last_use = {id(var): place for place, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars), len(jaxpr.eqns))
    eqns, stop = [], 0
    for name, stretch in _stretches(jaxpr.eqns, cores, is_differentiated):
        stop += len(stretch)
        if name is None:
            eqns += stretch
            continue
        made = dict.fromkeys(var for eqn in stretch for var in eqn.outvars)
        read = (var for eqn in stretch for var in eqn.invars if not isinstance(var, Literal))
        reads = collections.Counter(var for var in read if var not in made)
        # A reduction may read its mask before its input, and a GELU a constant.
        operands = sorted(reads, key=lambda var: (not has_gradient(var.aval), -reads[var]))
        *others, result = made
        results = [result, *(var for var in others if last_use.get(id(var), 0) >= stop)]
        eqns.append(jaxprs.as_one_equation(name, Part(operands, results, stretch)))
    return jaxprs.as_part(program)._replace(eqns=eqns)


def _stretches(
    eqns: Sequence[Equation], cores: dict[str, Any], is_differentiated: bool
) -> Iterator[_Stretch]:
    def caller(eqn: Equation) -> tuple[str | None, bool]:
        name = tracebacks.jax_call(eqn.source_info.traceback)
        is_derivative = is_differentiated or names.is_differentiated([eqn.source_info.name_stack])
        return (name, is_derivative) if name in cores else (None, False)

    for (name, is_derivative), members in itertools.groupby(eqns, caller):
        group = list(members)
        if name is None:
            yield None, group
        elif is_derivative:
            # The call is mixed with its derivative. It can only be listed, and its core will do.
            yield from ((name if e.primitive.name in cores[name] else None, [e]) for e in group)
        else:
            yield from _gelu_calls(group) if name == "gelu" else _reduction_calls(name, group)


def _gelu_calls(eqns: Iterable[Equation]) -> Iterator[_Stretch]:
    stretch: list[Equation] = []
    progress = GeluProgress()
    for eqn in eqns:
        stretch.append(eqn)
        # The exact form copies its result, which is no part of the formula.
        is_copy = len(stretch) == 1 and eqn.primitive.name == "copy"
        if is_copy or progress.ends_with(eqn.primitive.name):
            yield None if is_copy else "gelu", stretch
            stretch, progress = [], GeluProgress()
    yield None, stretch


def _reduction_calls(name: str, eqns: Iterable[Equation]) -> Iterator[_Stretch]:
    stretch: list[Equation] = []
    for eqn in eqns:
        is_reduced = any(earlier.primitive.name == _LAST_ARITHMETIC[name] for earlier in stretch)
        if is_reduced and not _finishes(eqn, stretch[-1]):
            yield name, stretch
            stretch = []
        stretch.append(eqn)
    yield name, stretch


def _finishes(eqn: Equation, last: Equation) -> bool:
    """Whether `eqn` shapes the result of `last`, bounds it by `initial`, or casts it."""
    name = eqn.primitive.name
    goes_on = any(var is last.outvars[0] for var in eqn.invars) and name != last.primitive.name
    return goes_on and name in (*jaxprs.KEEPING_CONSTANT, "max")
