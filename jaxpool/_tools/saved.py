"""A report of the arrays that a function keeps for its backward pass."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxpool._arguments.callables import check_callable
from jaxpool._hosts import jaxprs, tracebacks
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._sites.calls import changing_nothing
from jaxpool._stored import Stored
from jaxpool._tools import tables

_MOST_ENTRIES_PRINTED = 23


@dataclasses.dataclass(frozen=True)
class SavedArray(metaclass=Stored):
    """One array that is kept for the backward pass.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        nbytes: Its size in bytes.
        source: The operation and the line that made it, or which argument it is.
        is_argument: Whether it is an argument, which the caller holds anyway.
        line: `"file:line"` of the user's code that made it; or `"arguments"`, `"closed over"` or
            `"constant"`.
        is_offloaded: Whether it is kept in the host's memory, as a checkpoint's policy may ask.
    """

    shape: tuple[int, ...]
    dtype: Any
    nbytes: int
    source: str
    is_argument: bool
    line: str
    is_offloaded: bool


@dataclasses.dataclass(frozen=True, repr=False)
class SavedReport(metaclass=Stored):
    """What `saved_for_backward` returns. It prints as a table; a long one, by source line.

    Attributes:
        entries: The arrays that are kept.
    """

    entries: tuple[SavedArray, ...]

    @property
    def nbytes(self) -> int:
        """The total size in bytes of those that stay on the device."""
        return sum(entry.nbytes for entry in self.entries if not entry.is_offloaded)

    @property
    def offloaded_nbytes(self) -> int:
        """The total size in bytes of those that go to the host."""
        return sum(entry.nbytes for entry in self.entries if entry.is_offloaded)

    def _offloaded_line(self) -> str:
        size = self.offloaded_nbytes
        return f"\nThe total leaves out {size:,} bytes that are offloaded to the host." * bool(size)

    def table(self) -> str:
        """Every entry, the largest first, and their total."""
        rows = [("shape", "dtype", "bytes", "source")]
        entries = sorted(self.entries, key=lambda entry: -entry.nbytes)
        for entry in entries:
            source = entry.source + " (offloaded)" * entry.is_offloaded
            rows.append((str(entry.shape), str(entry.dtype), f"{entry.nbytes:,}", source))
        rows += [("total", "", f"{self.nbytes:,}", "")]
        return tables.as_text(rows, "<<><") + self._offloaded_line()

    def __repr__(self) -> str:
        if len(self.entries) <= _MOST_ENTRIES_PRINTED:
            return self.table()
        by_line: dict[str, list[int]] = {}
        on_device = [entry for entry in self.entries if not entry.is_offloaded]
        for entry in on_device:
            by_line.setdefault(entry.line or entry.source, []).append(entry.nbytes)
        ranked = sorted(by_line.items(), key=lambda pair: -sum(pair[1]))
        groups = [(os.path.basename(line), sizes) for line, sizes in ranked[:10]]
        if rest := [size for _, sizes in ranked[10:] for size in sizes]:
            groups.append((f"{len(ranked) - 10} other lines", rest))
        groups.append(("total", [entry.nbytes for entry in on_device]))
        rows = [("source", "arrays", "bytes", "share")] + [
            (name, str(len(sizes)), f"{sum(sizes):,}", f"{sum(sizes) / (self.nbytes or 1):.0%}")
            for name, sizes in groups
        ]
        text = tables.as_text(rows, "<>>>") + self._offloaded_line()
        return text + "\n.table() and .entries list every array."


class _Kept(NamedTuple):
    """An array that has to be stored, and the equations that made it, from the inside out."""

    var: Any
    eqns: tuple[Equation, ...] = ()
    is_constant: bool = False


def _kept_for(program: Program, operands: list[_Kept], around: tuple[Equation, ...]) -> list[_Kept]:
    """What is stored for each result. For a broadcast, `jit` stores only the operand."""
    jaxpr = jaxprs.as_part(program)
    known = {var: _Kept(var, around) for var in jaxpr.constvars}
    known |= zip(jaxpr.invars, operands, strict=True)

    def read(var: Any) -> _Kept:
        return _Kept(var, around, True) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        given, chain = list(map(read, eqn.invars)), (eqn, *around)
        is_moved = eqn.primitive.name in jaxprs.KEEPING_CONSTANT
        if jaxprs.jit_name(eqn):
            results = _kept_for(jaxprs.bodies(eqn)[0], given, chain)
        elif is_moved and given[0].is_constant:
            results = [_Kept(eqn.outvars[0], chain, True)]
        elif is_moved and jaxprs.array_type(eqn.outvars[0]).size > given[0].var.aval.size:
            results = given[:1]
        else:
            results = [_Kept(var, chain) for var in eqn.outvars]
        known |= zip(eqn.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _operation(kept: _Kept) -> str:
    names = (
        name
        for eqn in reversed(kept.eqns)
        for name in (jaxprs.scopes(eqn), jaxprs.jit_name(eqn) or eqn.primitive.name)
    )
    is_made = kept.eqns and kept.var in kept.eqns[0].outvars
    return "/".join(filter(None, [*names, "" if is_made else "constant"]))


def _entry(kept: _Kept, argument: str | None, caller: Any) -> SavedArray:
    aval, calls = kept.var.aval, [eqn.source_info.traceback for eqn in kept.eqns]
    if argument is not None:
        source, line = f"argument {argument}", "arguments"
    elif not kept.eqns:
        source = line = "constant" if kept.is_constant else "closed over"
    else:
        source, line = _operation(kept), tracebacks.line_among(calls, caller)
        if outermost := tracebacks.line_in_trace(calls[-1]):
            source += f" at {os.path.basename(outermost)}"
    nbytes = math.prod(aval.shape) * aval.dtype.itemsize
    is_argument, is_offloaded = argument is not None, aval.memory_space == jax.memory.Space.Host
    return SavedArray(aval.shape, aval.dtype, nbytes, source, is_argument, line, is_offloaded)


def saved_for_backward(fn: Callable[..., Any], *args: Any) -> SavedReport:
    """List the arrays that `jax.vjp(fn, *args)` keeps for the backward pass, computing nothing.

    This is what JAX hands from the forward pass to the backward one, less what `jit` never
    stores: a broadcast counts as its operand, and a broadcast constant as nothing. When both passes
    are compiled together, XLA may recompute more of it.

    Args:
        fn: Any function that can be traced.
        args: Arrays, `jax.ShapeDtypeStruct`s, or pytrees of them, such as parameters. Every float
            is differentiated; other Python values are passed as they are.

    Returns:
        A report that prints as a table. `.nbytes` is the total of its `.entries` on the device.

    Examples:
        >>> x = jax.ShapeDtypeStruct((64, 224, 224, 20), "float32")
        >>> report = saved_for_backward(lambda x: max_pool(x, (2, 2)), x)
        >>> largest = max(report.entries, key=lambda entry: entry.nbytes)
        >>> largest.shape, largest.dtype.name
        ((64, 112, 112, 20), 'uint8')
    """
    check_callable(fn=fn)
    paths, structure = jax.tree.flatten_with_path(args)
    leaves = [leaf for _, leaf in paths]
    kinds = jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | float
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)]

    guarded = changing_nothing(fn)

    def call(*arrays: Any) -> Any:
        given = dict(zip(traced, arrays, strict=True))
        return guarded(
            *jax.tree.unflatten(structure, [given.get(*pair) for pair in enumerate(leaves)])
        )

    def residuals(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(jax.vjp(call, *arrays)[1])

    program = jax.make_jaxpr(residuals)(*(leaves[i] for i in traced))
    variables, caller = program.jaxpr.invars, source_info_util.current().traceback
    names = {
        id(v): jax.tree_util.keystr(paths[i][0]) for v, i in zip(variables, traced, strict=True)
    }
    # A jitted function that is called twice has one variable for two arrays.
    unique = {
        (id(kept.var), *map(id, kept.eqns)): kept
        for kept in _kept_for(program, list(map(_Kept, variables)), ())
        if not (kept.is_constant and kept.var.aval.size > 1)
    }
    return SavedReport(tuple(_entry(k, names.get(id(k.var)), caller) for k in unique.values()))
