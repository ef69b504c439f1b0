"""Running a traced program again, with something else at some of its sites."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxpool._hosts import jaxprs
from jaxpool._hosts.jaxprs import Equation, Extras, Program
from jaxpool._pools.marks import marking
from jaxpool._sites.calls import Traced
from jaxpool._sites.kinds import parse_kinds
from jaxpool._sites.search import Block, Found, Site, search

SelectSite = Callable[[Site], bool]
"""`select(site)` says whether to take that site."""

# From a site, its operands and its entry of the extras, to its results and its new entry.
AtSite = Callable[[Found, list[Any], Any], tuple[list[Any], Any]]
# For each jitted body, and each choice of the sites in it, the body that takes its place.
JitCache = weakref.WeakKeyDictionary[Any, dict[tuple[bool, ...], Any]]


def as_it_was(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    # A mark is a new `jit` every time, which would be compiled every time.
    if jaxprs.marked_kind(eqn) and not marking.value:
        return jaxprs.run(jaxprs.bodies(eqn)[0], operands, lambda _, *a: as_it_was(*a))
    return jaxprs.bind(eqn, operands)


def check_chosen(
    name: str, chosen: Sequence[Found], among: Sequence[Found], program: Program = None
) -> None:
    """With `program`, an error says what other kinds of site there are."""
    if not among:
        others = [] if program is None else search(program, parse_kinds("all")).everything
        if kinds := ", ".join(dict.fromkeys(found.site.kind for found in others)):
            raise ValueError(
                f'fn has no site of the kinds that were looked for. Pass kinds="all", which finds '
                f"{len(others)}: {kinds}."
            )
        raise ValueError(
            "fn has no site to select. Its pools or activations may be inside a custom_vjp or "
            "custom_jvp, or be written out by hand. jaxpool.find_sites lists what there is."
        )
    if not chosen:
        kinds = ", ".join(dict.fromkeys(found.site.kind for found in among))
        raise ValueError(
            f"{name} chose none of the {len(among)} sites, whose kinds are {kinds}. "
            "jaxpool.find_sites lists them."
        )


def check_reach(name: str, chosen: Sequence[Found], barred: Collection[str] = ()) -> None:
    """Refuse a site inside a primitive that is `barred`, or unknown."""
    for found in chosen:
        for holder in map(jaxprs.name_of, found.around):
            if holder in barred or holder not in jaxprs.REBUILDERS:
                raise ValueError(
                    f"{name} chose {found.site}, which cannot be reached inside {holder}. Leave it "
                    f"out, or wrap the function that {holder} runs."
                )


class Replay:
    """Calls `at_site` at the `chosen` indices.

    A `jit` that holds one is dissolved. If `at_site` closes over no array and always does the
    same, give a `cache`: then it stays a `jit`, and is compiled once.
    """

    def __init__(
        self, chosen: Collection[int], at_site: AtSite, cache: JitCache | None = None
    ) -> None:
        self._chosen, self._at_site, self._cache = chosen, at_site, cache

    def outputs(self, traced: Traced, block: Block, extras: Extras) -> tuple[list[Any], Extras]:
        if traced.call.shapes:
            raise TypeError(
                f"args hold {traced.call.shapes[0]}, which has no values. Pass an array, or put "
                "jax.eval_shape around this call."
            )
        return self._run(block, [], extras)

    def _run(
        self, block: Block, operands: Sequence[Any], given: Extras
    ) -> tuple[list[Any], Extras]:
        # The entries of sites that do not run, in another branch, come out as they went in.
        extras = dict(given)

        def apply(place: int, eqn: Equation, operands: list[Any]) -> list[Any]:
            if found := block.sites.get(place):
                index = found.site.index
                # What is added around a GELU or a mean must not pass for a part of it.
                traceback = None if jaxprs.run_name(eqn) else found.traceback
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
            if self._cache is not None and eqn.primitive.name == "jit":
                return jaxprs.bind(eqn, operands, jaxpr=self._retraced(bodies[0], self._cache))
            rebuild = jaxprs.REBUILDERS[jaxprs.name_of(eqn)]
            functions: list[Any] = [functools.partial(self._run, body) for body in bodies]
            own = {index: extras[index] for index in inside if index in extras}
            results, own = rebuild(eqn, functions, operands, own)
            extras.update(own)
            return results

        return jaxprs.run(block.program, operands, apply), extras

    def _retraced(self, body: Block, cache: JitCache) -> Any:
        choice = tuple(found.site.index in self._chosen for found in body.everything)
        by_choice = cache.setdefault(body.program, {})
        if choice not in by_choice:
            types = [var.aval for var in jaxprs.jaxpr_of(body.program).invars]
            with marking(True):
                by_choice[choice] = jax.make_jaxpr(lambda *a: self._run(body, a, {})[0])(*types)
        return by_choice[choice]
