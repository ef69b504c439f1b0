"""How each of jaxpool's pools shows as one operation, to profilers and to our own tools."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._arguments import checks
from jaxpool._arguments.mode import replaceable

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


def is_converting() -> bool:
    """Whether jax2onnx is tracing a model. Meanwhile, it puts its own functions into `jnp`."""
    return jnp.where.__module__.startswith("jax2onnx")


@replaceable
def as_one_pool(name: str, call: Callable[[], Result]) -> Result:
    """`call()`, which is all that the public function `name` does."""
    if is_converting():
        # Were it traced now, JAX would keep the converter's functions in it for later calls.
        raise NotImplementedError(
            f"jax2onnx.to_onnx cannot convert jaxpool's {name} by itself. Call "
            "jaxpool.onnx.to_onnx, which takes the same arguments."
        )
    return call()


def site(pool: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark every call of `pool`, whose input is named `x`, `y` or `input`, with its name."""
    POOL_NAMES.add(pool.__name__)
    signature = inspect.signature(pool)
    name = next(name for name in signature.parameters if name in ("x", "y", "input"))

    def run(*args: Any, **kwargs: Any) -> Result:
        return as_one_pool(pool.__name__, functools.partial(pool, *args, **kwargs))

    @functools.wraps(pool)
    def call(*args: Any, **kwargs: Any) -> Result:
        if not marking.value:
            with jax.named_scope(MARK + pool.__name__):
                return run(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        x = checks.as_array(name, given.pop(name))
        return marked(pool.__name__, lambda x: run(**given, **{name: x}), x)

    return call
