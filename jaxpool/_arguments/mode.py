"""The parts of a pool that `as_plain_jax` and the ONNX export write in another way.

Such a part is a function that is marked `@replaceable`. Each of those tools has a table of
replacements, which holds while it runs a model, so no rule needs to know who is calling.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """For some `@replaceable` functions, what is called in their place."""

    replacements: Mapping[Callable[..., Any], Callable[..., Any]]


# `with in_mode(mode):`, where `None` is the usual one. Each thread has its own, and JAX's caches
# are keyed on it, so a trace made in one mode is never reused in another.
in_mode = jax.make_user_context(None)


def replaceable(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, unless the current `Mode` has a replacement for it."""

    @functools.wraps(fn)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        mode = in_mode.value
        return (fn if mode is None else mode.replacements.get(call, fn))(*args, **kwargs)

    return call


def usual(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The `@replaceable` function `fn` as it is written, for a replacement that builds on it."""
    return fn.__wrapped__  # type: ignore[attr-defined]
