"""Making one equation of each GELU, `jnp.max` and `jnp.mean`, which a trace holds as several."""

import itertools
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal

from jaxpool._hosts import jaxprs, tracebacks
from jaxpool._hosts.jaxprs import Equation, Part, Program

_REDUCES = {"max": "reduce_max", "mean": "div"}


def outlined(program: Program) -> Part:
    """`program`, with each such run of equations as one, for which `jaxprs.run_name` is true."""
    jaxpr = jaxprs.jaxpr_of(program)
    last_use = {id(var): place for place, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars), len(jaxpr.eqns))
    eqns, stop = [], 0
    for name, run in _runs(jaxpr.eqns):
        stop += len(run)
        if name is None:
            eqns += run
            continue
        made = dict.fromkeys(var for eqn in run for var in eqn.outvars)
        read = (var for eqn in run for var in eqn.invars if not isinstance(var, Literal))
        operands = list(dict.fromkeys(var for var in read if var not in made))
        *others, result = made
        results = [result, *(var for var in others if last_use.get(id(var), 0) >= stop)]
        eqns.append(jaxprs.as_one_equation(name, Part(operands, results, run)))
    consts = getattr(program, "consts", ())
    return Part(jaxpr.invars, jaxpr.outvars, eqns, jaxpr.constvars, consts)


def _runs(eqns: list[Equation]) -> Iterator[tuple[str | None, list[Equation]]]:
    """The equations of one call at a time, with the function's name."""
    calls = [(tracebacks.jax_call(eqn.source_info.traceback), eqn) for eqn in eqns]
    for name, group in itertools.groupby(calls, lambda pair: pair[0].name):
        run: list[Equation] = []
        previous: Any = None
        for call, eqn in group:
            if run and _starts_a_call(call, eqn, previous, run):
                yield name, run
                run = []
            run.append(eqn)
            previous = call
        yield name, run


def _starts_a_call(call: Any, eqn: Equation, previous: Any, run: list[Equation]) -> bool:
    if call.name not in _REDUCES:
        # Within one call of GELU, Python only moves forward. The exact form's code comes after the
        # approximate form's, which ends with the only product of two arrays after its `tanh`.
        is_product = run[-1].primitive.name == "mul" and not any(
            isinstance(var, Literal) for var in run[-1].invars
        )
        is_finished = is_product and any(earlier.primitive.name == "tanh" for earlier in run)
        return is_finished or call.position < previous.position
    if not any(earlier.primitive.name == _REDUCES[call.name] for earlier in run):
        return False
    # All that may follow is to shape the result, bound it by `initial`, and cast it once.
    name, last = eqn.primitive.name, run[-1]
    goes_on = any(var is last.outvars[0] for var in eqn.invars) and name != last.primitive.name
    return not (goes_on and name in (*jaxprs.KEEPING_CONSTANT, "max"))
