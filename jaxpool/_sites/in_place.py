"""Running a model itself, once, with something else at its sites. The tools that wrap use this.

Each operation is seen just before it runs. Most are handed on as they are. One that may be a site,
or hold one, is traced into a small program, which is searched and replayed like any other.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxpool._hosts import activations, interpreter, jaxprs, names, tracebacks, traces
from jaxpool._hosts.jaxprs import Equation
from jaxpool._hosts.traces import Pending
from jaxpool._pools.marks import marking
from jaxpool._sites.constants import Constants
from jaxpool._sites.edits import Edit, OnArrays
from jaxpool._sites.gelus import RunningGelu
from jaxpool._sites.kinds import REDUCTIONS
from jaxpool._sites.models import ModulePaths
from jaxpool._sites.replay import Replay, as_it_was
from jaxpool._sites.search import Found, Position, Site, SiteFinder, out_of_sight


def run_edited(
    edit: Edit,
    kinds: frozenset[str],
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, list[Site]]:
    """The result of `fn(*args, **kwargs)`, and the sites of these `kinds` that it has."""
    finder = SiteFinder(kinds)
    paths = ModulePaths([fn, *args, *kwargs.values()], id(sys._getframe()))
    editor = _Editor(edit, finder, paths, Position(), marking.value)
    # Without `jit`, JAX's activations would have no names.
    with marking(True), jax.disable_jit(False):
        result = traces.run_watched(editor, lambda: fn(*args, **kwargs), owns_state=True)
    return result, finder.sites


class _Editor:
    """Sends each operation of a call, or of a `shard_map` in it, to the edit if it is a site."""

    def __init__(
        self,
        edit: Edit,
        finder: SiteFinder,
        paths: ModulePaths,
        position: Position,
        is_nested: bool,
    ) -> None:
        self._edit, self._finder, self._paths, self._position = edit, finder, paths, position
        # Whether another tool is around this one, and needs the marks on our pools.
        self._is_nested = is_nested
        self._outer_names = len(names.current())
        self._start = source_info_util.current().traceback
        self._constants = Constants()
        self._gelu: RunningGelu | None = None

    def for_shard_map(self) -> Callable[[], "_Editor"]:
        position = self._here(source_info_util.current().traceback).inside("shard_map")
        arguments = self._edit, self._finder, self._paths, position, self._is_nested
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
            if self._finder.may_find_a_site(pending):
                return self._searched(pending, operands, traceback)
            results = pending.proceed(operands)
        self._constants.notice(pending, operands, results)
        return results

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
            found = self._finder.add(kind, self._here(traceback), x_type, [x_type])
            if found and self._edit.choose(found):
                return self._edit.apply(found, operands, pending.proceed)
        return pending.proceed(operands)

    def _searched(self, pending: Pending, operands: list[Any], traceback: Any) -> list[Any]:
        """Trace the operation by itself, and replay that if it has a site to change."""
        # A general `reduce_window` is a pool only if its initial value shows as a number.
        is_general = pending.primitive.name == "reduce_window"
        given = list(map(self._constants.as_number, operands)) if is_general else operands

        def bind() -> Any:
            with source_info_util.user_context(traceback):
                return interpreter.bind(traces.without_compiler_options(pending), given)

        program = jax.make_jaxpr(bind)()
        consts = zip(program.jaxpr.constvars, program.consts, strict=True)
        constants = [id(var) for var, value in consts if value in self._constants]
        block = self._finder.in_program(program, self._here(traceback), constants)
        chosen = {found.site.index: found for found in block.everything if self._edit.choose(found)}
        if not chosen and not jaxprs.marked_kind(pending):
            return pending.proceed(operands)
        if block.sites and len(block.program.eqns) == 1 and jaxprs.jax_function(pending):
            (found,) = block.sites.values()
            if found.site.kind in REDUCTIONS:
                # A replay runs it as separate primitives, in which an outer tool finds no site.
                x, finish = self._surrounded(found, operands[0], operands)
                return finish(pending.proceed([x, *operands[1:]]))

        def at_site(found: Found, operands: list[Any], _: None) -> tuple[list[Any], None]:
            return self._edit.apply(found, operands, functools.partial(as_it_was, found.eqn)), None

        edit = self._edit
        replay = Replay(chosen, at_site, edit.key, edit.hook_programs, edit.notice)
        if not (options := jaxprs.compiler_options(pending)):
            return replay.run(block, [], {})[0]

        def with_options(_: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            return interpreter.bind(eqn, operands, **options if jaxprs.jit_name(eqn) else {})

        return interpreter.run(
            jax.make_jaxpr(lambda: replay.run(block, [], {})[0])(), [], with_options
        )

    def _surrounded(self, found: Found, x: Any, reads: list[Any]) -> tuple[Any, OnArrays]:
        """As `Edit.surround`, for a GELU, `jnp.max` or `jnp.mean`, which a traceback identifies.

        The operations that the edit adds get the traceback of the model's caller. With the current
        one, an outer tool would take them for a part of the site.
        """
        with source_info_util.user_context(self._start):
            x, finish = self._edit.surround(found, x, reads)

        def finish_outside(results: list[Any]) -> list[Any]:
            with source_info_util.user_context(self._start):
                return finish(results)

        return x, finish_outside

    def _is_in_a_gelu(self, traceback: Any) -> bool:
        """False under a `grad` inside the model, which mixes the GELU with its derivative."""
        if "gelu" not in self._finder.outlines or tracebacks.jax_call(traceback) != "gelu":
            return False
        stacks = [*self._position.name_stacks, names.current()[self._outer_names :]]
        return not names.is_differentiated(stacks)

    def _gelu_operation(self, pending: Pending, operands: list[Any], traceback: Any) -> list[Any]:
        # In both of its forms, a GELU starts with an operation whose last operand is the input.
        gelu = self._gelu = self._gelu or self._started_gelu(operands[-1], traceback)
        results = gelu.run(pending, operands)
        self._gelu = None if gelu.has_ended else gelu
        return results

    def _started_gelu(self, x: Any, traceback: Any) -> RunningGelu:
        x_type = jax.typeof(x)
        if not (x_type.ndim == 0 and x in self._constants):
            position = self._here(traceback)
            found = self._finder.add("gelu", position, x_type, [x_type.strip_weak_type()])
            if found and self._edit.choose(found):
                return RunningGelu(*self._surrounded(found, x, [x]))
        return RunningGelu()
