"""Running a traced program again, with something else at some of its sites."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxpool._hosts import fingerprints, interpreter, jaxprs
from jaxpool._hosts.control_flow import COMPILED_WHOLE, REBUILDERS, Extras
from jaxpool._hosts.jaxprs import Equation, Part, Program
from jaxpool._pools.marks import marking
from jaxpool._sites.search import Block, Found

# From a site, its operands and its entry of the extras, to its results and its new entry.
AtSite = Callable[[Found, list[Any], Any], tuple[list[Any], Any]]

_MOST_VERSIONS_OF_A_BODY = 16
# By the first body of an equation, and then by all else that matters: the rebuilt equation.
_rebuilt: weakref.WeakKeyDictionary[Program, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def as_it_was(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Run `eqn`, without the mark around a pool unless another tool is looking for it."""
    # A mark is a new `jit` every time, which would be compiled every time.
    if jaxprs.marked_kind(eqn) and not marking.value:
        return interpreter.run(jaxprs.bodies(eqn)[0], operands, lambda _, *a: as_it_was(*a))
    return interpreter.bind(eqn, operands)


class Replay:
    """Runs programs, and calls `at_site` for the sites whose indices are `chosen`.

    A `jit`, `scan`, `cond` or `while` around such a site is built again. That is remembered, so
    that JAX need not compile it again at the next call.

    Args:
        key: Equal for two `at_site`s that do the same, apart from any hooks.
        hook_programs: The list to which `at_site` adds each hook that it traces, if it has hooks.
        notice: Called with each equation, its operands and its results, after it has run.
    """

    def __init__(
        self,
        chosen: Collection[int],
        at_site: AtSite,
        key: Hashable,
        hook_programs: list[Program] | None = None,
        notice: Callable[[Equation, list[Any], list[Any]], None] = lambda *_: None,
    ) -> None:
        self._chosen, self._at_site, self._key = chosen, at_site, key
        self._hook_programs, self._notice = hook_programs, notice

    def run(self, block: Block, operands: Sequence[Any], given: Extras) -> tuple[list[Any], Extras]:
        # The entries of sites that do not run, in another branch, come out as they went in.
        extras = dict(given)

        def apply(place: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            if found := block.sites.get(place):
                index = found.site.index
                # What is added around a GELU or a mean must not pass for a part of it.
                traceback = None if jaxprs.outlined_name(eqn) else found.traceback
                with source_info_util.user_context(traceback):
                    if index not in self._chosen:
                        return as_it_was(eqn, operands)
                    results, entry = self._at_site(found, operands, extras.get(index))
                if index in extras:
                    extras[index] = entry
                return results

            bodies = block.bodies.get(place, [])
            inside = [found.site.index for body in bodies for found in body.everything]
            if not any(index in self._chosen for index in inside):
                return as_it_was(eqn, operands)
            functions = [functools.partial(self.run, body) for body in bodies]
            rebuild: Any = functools.partial(REBUILDERS[jaxprs.name_of(eqn)], eqn, functions)
            if eqn.primitive.name in COMPILED_WHOLE:
                rebuild = functools.partial(self._run_remembered, eqn, inside, rebuild)
            results, own = rebuild(operands, {i: extras[i] for i in inside if i in extras})
            extras.update(own)
            return results

        def apply_and_notice(place: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            results = apply(place, eqn, operands)
            self._notice(eqn, operands, results)
            return results

        return interpreter.run(block.program, operands, apply_and_notice), extras

    def _run_remembered(
        self, eqn: Equation, inside: list[int], rebuild: Any, operands: list[Any], extras: Extras
    ) -> tuple[list[Any], Extras]:
        """`rebuild(operands, extras)`, by the very program of an earlier call that was alike."""
        # Extras go in as a list, since one body may hold sites with other numbers the next time.
        arrays, structure = jax.tree.flatten((operands, list(extras.values())))

        def flat(*arrays: Any) -> list[Any]:
            operands, entries = jax.tree.unflatten(structure, arrays)
            results, filled = rebuild(operands, dict(zip(extras, entries, strict=True)))
            return [*results, *jax.tree.leaves([filled[index] for index in extras])]

        choice = tuple(index in self._chosen for index in inside)
        types = tuple(map(jax.typeof, arrays))
        key: Hashable = self._key, marking.value, choice, fingerprints.settings(eqn), types
        versions = _rebuilt.setdefault(jaxprs.bodies(eqn)[0], {})
        if self._hook_programs is None:
            part = _kept(versions, key, versions.get(key) or _traced(flat, arrays))
        else:
            # A hook is Python code that may do something else each time, so it is traced each time.
            start, new = len(self._hook_programs), _traced(flat, arrays)
            hooks = [
                fingerprints.fingerprint(p, with_custom_rules=True)
                for p in self._hook_programs[start:]
            ]
            key = key, *hooks, fingerprints.fingerprint(new, with_custom_rules=False)
            part = _kept(versions, key, new._replace(consts=()))._replace(consts=new.consts)

        def from_this_line(_: int, inner: Equation, operands: list[Any]) -> list[Any]:
            """A remembered equation has the traceback of the call that first made it."""
            traceback = eqn.source_info.traceback if inner.primitive is eqn.primitive else None
            with source_info_util.user_context(traceback):
                return interpreter.bind(inner, operands)

        outputs = interpreter.run(part, arrays, from_this_line)
        results, entries = outputs[: len(eqn.outvars)], outputs[len(eqn.outvars) :]
        filled = jax.tree.unflatten(jax.tree.structure(list(extras.values())), entries)
        return results, dict(zip(extras, filled, strict=True))


def _traced(fn: Callable[..., list[Any]], arrays: list[Any]) -> Part:
    return jaxprs.as_part(jax.make_jaxpr(fn)(*arrays))


def _kept(versions: dict[Hashable, Any], key: Hashable, new: Any) -> Any:
    """The version under `key`, which is `new` if there was none. The longest unused is dropped."""
    versions[key] = versions.pop(key, new)
    if len(versions) > _MOST_VERSIONS_OF_A_BODY:
        del versions[next(iter(versions))]
    return versions[key]
