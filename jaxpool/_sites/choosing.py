"""Which sites a tool can reach, and the errors for a choice that cannot be honoured."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from jaxpool._hosts.control_flow import REBUILDERS
from jaxpool._sites.kinds import parse_kinds
from jaxpool._sites.search import Found, Site

SelectSite = Callable[[Site], bool]
"""`select(site)` says whether to take that site."""

WRAP_THE_LOSS = (
    "Wrap the loss, not its gradient: write jax.grad(swap_pools(loss)), not "
    "swap_pools(jax.grad(loss))."
)


def obstacle(found: Found, barred: Collection[str]) -> str | None:
    """What keeps a tool from the site: `"grad"`, or a primitive that is `barred` or unknown."""
    if found.is_differentiated:
        return "grad"
    holders = (name for name, _ in found.position.holders)
    return next((name for name in holders if name in barred or name not in REBUILDERS), None)


def check_reach(argument: str, found: Found, barred: Collection[str] = ()) -> None:
    if holder := obstacle(found, barred):
        mend = f"Leave it out, or wrap the function that {holder} runs."
        raise ValueError(
            f"{argument} chose {found.site}, which cannot be reached inside {holder}. {mend}"
            + f" {WRAP_THE_LOSS}" * (holder == "grad")
        )


def nothing_chosen(argument: str, sites: Sequence[Site], kinds: frozenset[str]) -> ValueError:
    if sites:
        counts = ", ".join(f"{n} {kind}" for kind, n in Counter(s.kind for s in sites).items())
        return ValueError(
            f"{argument} chose none of the sites (found: {counts}). jaxpool.find_sites lists them."
        )
    more = "" if kinds == parse_kinds("all") else ' For more kinds, pass kinds="all".'
    return ValueError(
        "fn has no site to select. Its pools or activations may be inside a custom_vjp or "
        f"custom_jvp, or be written out by hand.{more}"
    )
