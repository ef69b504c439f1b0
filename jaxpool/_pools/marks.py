"""How each of jaxpool's pools shows as one operation, to profilers and to our own tools."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jaxpool._arguments import checks
from jaxpool._arguments.mode import is_plain

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MARK = "jaxpool."
# The names of all that is marked.
POOL_NAMES: set[str] = set()
# True while a program is traced to find its sites. This is part of the key of JAX's caches, so a
# function that was traced before is traced again, with marks.
marking = jax.make_user_context(False)


def marked(kind: str, pool: Callable[[Array], Result], x: Array) -> Result:
    """`pool(x)`, in a scope named for `kind`. While marking, in a `jit` that takes `x` last."""
    if not marking.value:
        with jax.named_scope(MARK + kind):
            return pool(x)

    def run(x: Array) -> Result:
        with marking(False), jax.named_scope(MARK + kind):
            return pool(x)

    run.__name__ = MARK + kind
    return jax.jit(run)(x)


def site(pool: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark every call of `pool`, whose input is named `x`, `y` or `input`, with its name."""
    POOL_NAMES.add(pool.__name__)
    signature = inspect.signature(pool)
    name = next(name for name in signature.parameters if name in ("x", "y", "input"))

    @functools.wraps(pool)
    def call(*args: Any, **kwargs: Any) -> Result:
        if is_plain():
            # Under newer versions of JAX, jax2onnx cannot convert a `jit`.
            with jax.disable_jit():
                return pool(*args, **kwargs)
        if not marking.value:
            with jax.named_scope(MARK + pool.__name__):
                return pool(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        x = checks.as_array(name, given.pop(name))
        return marked(pool.__name__, lambda x: pool(**given, **{name: x}), x)  # type: ignore[arg-type, call-arg]

    return call
