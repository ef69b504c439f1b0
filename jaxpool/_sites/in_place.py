"""Running a model itself, once, with something else at its sites. The tools that wrap use this.

Each operation is seen just before it runs. Most are handed on as they are. One that may be a site,
or hold one, is traced into a small program, which is searched and replayed like any other.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import source_info_util

from jaxpool._arguments import dtypes
from jaxpool._hosts import activations, jaxprs, names, tracebacks, traces
from jaxpool._hosts.jaxprs import Equation, Program
from jaxpool._hosts.tracebacks import GeluProgress
from jaxpool._hosts.traces import Pending
from jaxpool._pools.marks import marking
from jaxpool._sites.kinds import REDUCTIONS
from jaxpool._sites.models import ModulePaths
from jaxpool._sites.replay import Replay, as_it_was
from jaxpool._sites.search import Found, Position, Search, Site, out_of_sight

Run = Callable[[list[Any]], list[Any]]


class Edit:
    """What a tool does at the sites of one call. It overrides `surround` or `apply`."""

    # As in `Replay`.
    key: Hashable
    hook_programs: list[Program] | None = None

    def choose(self, found: Found) -> bool:
        """Whether to change the site. Each is asked about once, in order, before it runs."""
        raise NotImplementedError

    def surround(self, found: Found, x: Any, reads: list[Any]) -> tuple[Any, Run]:
        """The input to use for `x`, and a function from the site's results to those to use."""
        raise NotImplementedError

    def apply(self, found: Found, operands: list[Any], run: Run) -> list[Any]:
        """The site's results. `run(operands)` gives those that it has when it is left alone."""
        at = found.operand
        x, finish = self.surround(found, operands[at], operands)
        return finish(run([*operands[:at], x, *operands[at + 1 :]]))

    def notice(self, eqn: Equation, operands: list[Any], results: list[Any]) -> None:
        """Called after each operation of the model, and of a body that is built again."""


def run_edited(
    edit: Edit,
    kinds: frozenset[str],
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, list[Site]]:
    """The result of `fn(*args, **kwargs)`, and the sites of these `kinds` that it has."""
    search = Search(kinds)
    paths = ModulePaths([fn, *args, *kwargs.values()], id(sys._getframe()))
    editor = _Editor(edit, search, paths, Position(), marking.value)
    # Without `jit`, JAX's activations would have no names.
    with marking(True), jax.disable_jit(False):
        result = traces.run_watched(editor, lambda: fn(*args, **kwargs), owns_state=True)
    return result, search.sites


@dataclasses.dataclass
class _RunningGelu:
    """A GELU that is under way. It is several operations, of which more than one reads `x`."""

    # What they are to read in place of `x`, if the site was chosen.
    new_x: Any = None
    finish: Run = list
    progress: GeluProgress = dataclasses.field(default_factory=GeluProgress)
    results: list[Any] = dataclasses.field(default_factory=list)

    def operand_for(self, operand: Any) -> Any:
        """JAX may pass `x` as another object each time, so it is known as what is nothing else."""
        is_x = not _is_number(operand) and not any(operand is each for each in self.results)
        return self.new_x if is_x and self.new_x is not None else operand


class _Editor:
    """Watches the operations of a call, or of the body of a `shard_map` in it."""

    def __init__(
        self, edit: Edit, search: Search, paths: ModulePaths, position: Position, is_nested: bool
    ) -> None:
        self._edit, self._search, self._paths, self._position = edit, search, paths, position
        # Whether another tool is around this one, and needs the marks on our pools.
        self._is_nested = is_nested
        self._outer_names = len(names.current())
        self._start = source_info_util.current().traceback
        self._constants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By identity, each scalar among those, with its value.
        self._scalars: dict[int, tuple[Any, np.ndarray]] = {}
        self._gelu: _RunningGelu | None = None

    def for_shard_map(self) -> Callable[[], "_Editor"]:
        position = self._here(source_info_util.current().traceback).inside("shard_map")
        arguments = self._edit, self._search, self._paths, position, self._is_nested
        return lambda: _Editor(*arguments)

    def on_operation(self, pending: Pending, operands: list[Any]) -> list[Any]:
        results = self._edited(pending, operands)
        self._edit.notice(pending, operands, results)
        return results

    def _edited(self, pending: Pending, operands: list[Any]) -> list[Any]:
        traceback = source_info_util.current().traceback
        with marking(self._is_nested):
            # A copy before or after a GELU's formula is no part of it.
            if self._is_in_a_gelu(traceback) and (
                self._gelu or not traces.only_copies(pending, operands)
            ):
                return self._gelu_operation(pending, operands, traceback)
            self._gelu = None
            if pending.custom_function is not None:
                return self._custom_rule(pending, operands, traceback)
            if self._search.may_find_a_site(pending):
                return self._searched(pending, operands, traceback)
            results = pending.proceed(operands)
        if all(map(self._is_constant, operands)) and _keeps_constant(pending):
            self._note_constants(operands, [y for y in results if isinstance(y, Array)])
        return results

    def _note_constants(self, operands: list[Any], results: list[Array]) -> None:
        self._constants |= {id(y): y for y in results}
        if len(operands) == len(results) == 1 and _is_number(number := self._as_number(*operands)):
            self._scalars |= {
                id(y): (y, np.asarray(number).astype(y.dtype))
                for y in results
                if y.shape == () and dtypes.is_float(y.dtype)
            }

    def _as_number(self, value: Any) -> Any:
        """`value`, as NumPy's if it is a scalar that was made here from a number."""
        return self._scalars.get(id(value), (None, value))[1]

    def _is_constant(self, value: Any) -> bool:
        """Whether `value` is a Python or NumPy number, or was made here by broadcasting one."""
        return id(value) in self._constants or _is_number(value)

    def _here(self, traceback: Any) -> Position:
        stack = names.current()[self._outer_names :]
        if path := self._paths.running():
            stack = stack.extend(path)
        return self._position.at(stack, traceback)

    def _custom_rule(self, pending: Pending, operands: list[Any], traceback: Any) -> list[Any]:
        """What is inside a custom rule is no site, but `relu` and `relu6` have one themselves."""
        if traces.calls_an_export_that_pools(pending):
            raise out_of_sight()
        if kind := activations.verified_name_of_rule(pending, operands):
            x_type = jax.typeof(operands[0])
            found = self._search.add(kind, self._here(traceback), x_type, [x_type])
            if found and self._edit.choose(found):
                return self._edit.apply(found, operands, pending.proceed)
        return pending.proceed(operands)

    def _searched(self, pending: Pending, operands: list[Any], traceback: Any) -> list[Any]:
        """Trace the operation by itself, and replay that if it has a site to change."""
        # A general `reduce_window` is a pool only if it is seen to start from the identity.
        is_general = pending.primitive.name == "reduce_window"
        given = list(map(self._as_number, operands)) if is_general else operands

        def bind() -> Any:
            with source_info_util.user_context(traceback):
                return jaxprs.bind(traces.without_compiler_options(pending), given)

        program = jax.make_jaxpr(bind)()
        consts = zip(program.jaxpr.constvars, program.consts, strict=True)
        constants = [id(var) for var, value in consts if self._is_constant(value)]
        block = self._search.in_program(program, self._here(traceback), constants)
        chosen = {found.site.index: found for found in block.everything if self._edit.choose(found)}
        if not chosen and not jaxprs.marked_kind(pending):
            return pending.proceed(operands)
        if block.sites and len(block.program.eqns) == 1 and jaxprs.jax_function(pending):
            (found,) = block.sites.values()
            if found.site.kind in REDUCTIONS:
                # The program has it in pieces, which a tool around this one would not recognise.
                x, finish = self._surrounded(found, operands[0], operands)
                return finish(pending.proceed([x, *operands[1:]]))

        def at_site(found: Found, operands: list[Any], _: None) -> tuple[list[Any], None]:
            return self._edit.apply(found, operands, functools.partial(as_it_was, found.eqn)), None

        edit = self._edit
        replay = Replay(chosen, at_site, edit.key, edit.hook_programs, edit.notice)
        if not (options := jaxprs.compiler_options(pending)):
            return replay.run(block, [], {})[0]

        def with_options(_: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            return jaxprs.bind(eqn, operands, **options if jaxprs.jit_name(eqn) else {})

        return jaxprs.run(jax.make_jaxpr(lambda: replay.run(block, [], {})[0])(), [], with_options)

    def _surrounded(self, found: Found, x: Any, reads: list[Any]) -> tuple[Any, Run]:
        """As `Edit.surround`, for a site that is known by a frame on the Python stack.

        What the edit adds is made under that frame too, so it is given another traceback. A tool
        around this one would otherwise take it for a part of the site.
        """
        with source_info_util.user_context(self._start):
            x, finish = self._edit.surround(found, x, reads)

        def finish_outside(results: list[Any]) -> list[Any]:
            with source_info_util.user_context(self._start):
                return finish(results)

        return x, finish_outside

    def _is_in_a_gelu(self, traceback: Any) -> bool:
        """Under an inner `grad` it is not: its operations are then searched one by one."""
        if "gelu" not in self._search.outlines or tracebacks.jax_call(traceback) != "gelu":
            return False
        stacks = [*self._position.name_stacks, names.current()[self._outer_names :]]
        return not names.is_differentiated(stacks)

    def _gelu_operation(self, pending: Pending, operands: list[Any], traceback: Any) -> list[Any]:
        # In both of its forms, a GELU starts with an operation whose last operand is the input.
        gelu = self._gelu = self._gelu or self._started_gelu(operands[-1], traceback)
        results = pending.proceed(list(map(gelu.operand_for, operands)))
        gelu.results += results
        if not gelu.progress.ends_with(_primitive_names(pending)[-1]):
            return results
        self._gelu = None
        return gelu.finish(results)

    def _started_gelu(self, x: Any, traceback: Any) -> _RunningGelu:
        x_type = jax.typeof(x)
        if not (x_type.ndim == 0 and self._is_constant(x)):
            position = self._here(traceback)
            found = self._search.add("gelu", position, x_type, [x_type.strip_weak_type()])
            if found and self._edit.choose(found):
                return _RunningGelu(*self._surrounded(found, x, [x]))
        return _RunningGelu()


def _is_number(value: Any) -> bool:
    return not isinstance(value, Array) and getattr(jax.typeof(value), "shape", None) == ()


def _primitive_names(pending: Pending) -> list[str]:
    """The operation's primitive; or, for a `jit`, as most of `jax.numpy` is, those in its body."""
    if not jaxprs.jit_name(pending):
        return [pending.primitive.name]
    return [eqn.primitive.name for eqn in jaxprs.bodies(pending)[0].eqns] or ["copy"]


def _keeps_constant(pending: Pending) -> bool:
    return jaxprs.KEEPING_CONSTANT.issuperset(_primitive_names(pending))
