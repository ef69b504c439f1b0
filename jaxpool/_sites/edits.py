"""What a tool that wraps a model must say about each of its sites."""

from collections.abc import Callable, Hashable
from typing import Any

from jaxpool._hosts.jaxprs import PrimitiveCall, Program
from jaxpool._sites.search import Found

# From a list of arrays to another, as from an operation's operands to its results.
OnArrays = Callable[[list[Any]], list[Any]]


class Edit:
    """What a tool does at the sites of one call. It overrides `surround` or `apply`."""

    # As in `Replay`.
    key: Hashable
    hook_programs: list[Program] | None = None

    def choose(self, found: Found) -> bool:
        """Whether to change the site. Each is asked about once, in order, before it runs."""
        raise NotImplementedError

    def surround(self, found: Found, x: Any, reads: list[Any]) -> tuple[Any, OnArrays]:
        """The input to use for `x`, and a function from the site's results to those to use."""
        raise NotImplementedError

    def apply(self, found: Found, operands: list[Any], run: OnArrays) -> list[Any]:
        """The site's results. `run(operands)` gives those that it has when it is left alone."""
        at = found.operand
        x, finish = self.surround(found, operands[at], operands)
        return finish(run([*operands[:at], x, *operands[at + 1 :]]))

    def notice(self, call: PrimitiveCall, operands: list[Any], results: list[Any]) -> None:
        """Called after each operation of the model, and of a body that is built again."""
