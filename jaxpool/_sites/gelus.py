"""Editing a GELU of a running model, which arrives as several operations, one at a time."""

import dataclasses
from typing import Any

from jaxpool._hosts.tracebacks import GeluProgress
from jaxpool._hosts.traces import Pending
from jaxpool._sites.constants import is_number
from jaxpool._sites.edits import OnArrays


@dataclasses.dataclass
class RunningGelu:
    """One call of `jax.nn.gelu`. More than one of its operations reads its input."""

    # If the site was chosen, the two results of `Edit.surround`.
    new_input: Any = None
    finish: OnArrays = list
    has_ended: bool = False
    _progress: GeluProgress = dataclasses.field(default_factory=GeluProgress)
    _results: list[Any] = dataclasses.field(default_factory=list)

    def run(self, pending: Pending, operands: list[Any]) -> list[Any]:
        """Run its next operation, with `new_input` in place of the input."""
        if self.new_input is not None:
            operands = [self.new_input if self._is_input(each) else each for each in operands]
        results = pending.proceed(operands)
        self._results += results
        self.has_ended = self._progress.ends_with(pending.primitive_names()[-1])
        return self.finish(results) if self.has_ended else results

    def _is_input(self, operand: Any) -> bool:
        """JAX may wrap the input in a new object for each operation, so its identity is no guide.

        Every other operand is a number, or the result of one of the GELU's earlier operations.
        """
        return not is_number(operand) and not any(operand is each for each in self._results)
