"""The two loops that every pool runs: one forward, and one backward."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec

import numpy as np
from numpy.typing import ArrayLike

Index = tuple[int, ...]


@dataclasses.dataclass
class Window:
    output: Index
    taps: list[Index | None]  # Where each tap is in the input, row-major; None if it is absent.
    padding: int  # How many taps lie in the padding that was asked for.

    @property
    def elements(self) -> list[Index]:
        return [tap for tap in self.taps if tap is not None]


@dataclasses.dataclass
class Layout:
    x: np.ndarray
    axes: list[int]
    shape: tuple[int, ...]  # Of the output.
    windows: list[Window]


# From a window's elements to its value, and the value's slope in each element.
Rule = Callable[[np.ndarray, Window], tuple[Any, np.ndarray]]


def float64(x: ArrayLike) -> np.ndarray:
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


Arguments = ParamSpec("Arguments")
# Where the windows are, and a rule for each result.
Recipe = tuple[Layout, *tuple[Rule, ...]]


class Pool(Generic[Arguments]):
    """A pool, made from a function that gives its recipe."""

    def __init__(self, describe: Callable[Arguments, Recipe]) -> None:
        self._describe = describe
        functools.update_wrapper(self, describe)
        self.__signature__ = inspect.signature(describe).replace(return_annotation=Any)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        layout, *rules = self._describe(*args, **kwargs)
        results = tuple(_forward(layout, rule) for rule in rules)
        return results if len(rules) > 1 else results[0]

    def grad(
        self, grad_output: Any, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> np.ndarray:
        """The gradient of the input. A pool with two results takes a pair of gradients."""
        layout, *rules = self._describe(*args, **kwargs)
        pairs = zip(rules, grad_output if len(rules) > 1 else [grad_output], strict=True)
        return np.sum([_backward(layout, rule, float64(grad)) for rule, grad in pairs], 0)


def _forward(layout: Layout, rule: Rule) -> np.ndarray:
    y = np.zeros(layout.shape, layout.x.dtype)
    for window, (value, _) in visit(layout, rule):
        y[window.output] = value
    return y


def _backward(layout: Layout, rule: Rule, grad_output: np.ndarray) -> np.ndarray:
    grad_output = np.broadcast_to(grad_output, layout.shape)
    grad_input = np.zeros(layout.x.shape, grad_output.dtype)
    for window, (_, slopes) in visit(layout, rule):
        for place, slope in zip(window.elements, slopes, strict=True):
            # `+=`, because an element may lie in several windows.
            grad_input[place] += slope * grad_output[window.output]
    return grad_input


def visit(layout: Layout, rule: Rule) -> Iterator[tuple[Window, tuple[Any, np.ndarray]]]:
    for window in layout.windows:
        if window.elements:  # An empty window gives 0, and has no gradient to pass on.
            yield window, rule(np.array([layout.x[place] for place in window.elements]), window)
