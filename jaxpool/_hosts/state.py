"""Holding back what a call does to a model's state, so that no tracer is left in the model.

A model of a library cannot exist unless the caller has imported that library.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state, set_current_trace, take_current_trace

from jaxpool._arguments.checks import holds_tracer


class Change(NamedTuple):
    """`write(values)` makes the change, with these values or with others like them."""

    values: Any
    write: Callable[[Any], None]


Changes = Callable[[], list[Change]]


class _Level(NamedTuple):
    """A trace, and the state by which a Linen scope remembers that it was made in it."""

    trace: Any
    state: Any


def _current_level() -> _Level:
    state = get_opaque_trace_state()
    with take_current_trace() as trace:
        return _Level(trace, state)


# Where the tools that are running now were called.
_around: contextvars.ContextVar[tuple[_Level, ...]] = contextvars.ContextVar("levels", default=())


class Outside:
    """The trace in which a tool was called. Make this before the tool starts one of its own."""

    def __init__(self) -> None:
        with jax.core.eval_context():
            eager = _current_level()
        self._levels = (*(_around.get() or [eager]), _current_level())

    @contextlib.contextmanager
    def held_back(self) -> Iterator[Changes]:
        """Keras and Linen models stay as they are. What this gives lists the changes so far."""
        token = _around.set(self._levels)
        try:
            with self._keras() as of_keras, self._linen() as of_linen:
                yield lambda: of_keras() + of_linen()
        finally:
            _around.reset(token)

    def _trace_of(self, scope: Any) -> Any:
        """`None` for a Linen scope that the call itself made."""
        return next((each.trace for each in self._levels if each.state == scope.trace_level), None)

    @contextlib.contextmanager
    def _keras(self) -> Iterator[Changes]:
        keras = sys.modules.get("keras")
        if not hasattr(keras, "StatelessScope"):
            yield list
            return
        scope = _keras_scope(keras)(collect_losses=True)
        scope.__enter__()
        try:
            yield scope.changes
        finally:
            # Leaving initialises the variables of layers that were built meanwhile.
            with set_current_trace(self._levels[-1].trace):
                scope.__exit__()

    @contextlib.contextmanager
    def _linen(self) -> Iterator[Changes]:
        linen: Any = sys.modules.get("flax.linen")
        if linen is None:
            yield list
            return
        variables = _LinenVariables()

        def watch(module: Any) -> Any:
            scope = getattr(module, "scope", None)
            if scope is not None and self._trace_of(scope.root) is not None:
                variables.watch(scope.root)
            return scope

        def intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            scope = watch(context.module)
            if scope is None or context.method_name != "setup" or self._trace_of(scope) is None:
                return proceed(*args, **kwargs)
            # It runs once, and what it computes stays in the module.
            with set_current_trace(self._trace_of(scope)):
                proceed(*args, **kwargs)
            variables.keep(scope.variables())
            return None

        # The call may close over the running module, and use `self.param`.
        watch(linen.module._context.module_stack[-1])
        try:
            with linen.intercept_methods(intercept):
                yield variables.changes
        finally:
            variables.restore()


def changing_nothing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose changes to Keras and Linen models are dropped after each call."""
    outside = Outside()

    def call(*args: Any) -> Any:
        with outside.held_back():
            return fn(*args)

    return call


def _keras_refusal(what: str) -> ValueError:
    return ValueError(
        f"fn {what}, which cannot be carried out of this trace. Wrap the whole model's "
        "stateless_call, which returns its state: model.stateless_call = "
        "swap_pools(model.stateless_call)."
    )


@functools.cache
def _keras_scope(keras: Any) -> Any:
    class Scope(keras.StatelessScope):
        """It sees the values of the scope around it, and remembers which variables it changed."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self._changed: dict[int, Any] = {}

        def add_update(self, update: Any) -> None:
            self._changed[id(update[0])] = update[0]
            super().add_update(update)

        def get_current_value(self, variable: Any) -> Any:
            value = super().get_current_value(variable)
            is_outermost = self.original_scope is None
            if value is not None or is_outermost:
                return value
            return self.original_scope.get_current_value(variable)

        def changes(self) -> list[Change]:
            return [Change([self.state_mapping[key] for key in self._changed], self._write)]

        def _write(self, values: list[Any]) -> None:
            outer, variables = self.original_scope, list(self._changed.values())
            if outer is None and holds_tracer(values):
                raise _keras_refusal(f"changes the Keras variable {variables[0].path}")
            if self.losses and outer is not None and outer.collect_losses:
                if not isinstance(outer, Scope):
                    raise _keras_refusal("adds a loss to a Keras layer")
                outer.losses += self.losses
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    return Scope


class _LinenVariables:
    """Scopes share nested dicts of variables, which are therefore changed back in place."""

    def __init__(self) -> None:
        self._roots: dict[int, Any] = {}
        self._before: dict[tuple[int, str], Any] = {}
        self._kept: set[int] = set()

    def watch(self, root: Any) -> None:
        if id(root) not in self._roots:
            self._roots[id(root)] = root
            self._before |= {(id(d), key): d[key] for d, key in _entries(root._variables)}

    def keep(self, variables: Any) -> None:
        self._kept.update(map(id, jax.tree.leaves(variables)))

    def _changed(self) -> list[tuple[dict[str, Any], str]]:
        return [
            (holder, key)
            for root in self._roots.values()
            for holder, key in _entries(root._variables)
            if holder[key] is not self._before.get((id(holder), key))
            and not self._kept.issuperset(map(id, jax.tree.leaves(holder[key])))
        ]

    def changes(self) -> list[Change]:
        return [Change(d[key], functools.partial(d.__setitem__, key)) for d, key in self._changed()]

    def restore(self) -> None:
        for holder, key in self._changed():
            if (id(holder), key) in self._before:
                holder[key] = self._before[id(holder), key]
            else:
                del holder[key]


def _entries(nested: Any) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _entries(value)
        else:
            yield nested, key
