"""What each pool declares, and how it shows as one operation to profilers and to our tools."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._arguments import checks
from jaxpool._arguments.mode import replaceable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Declaration(NamedTuple):
    """All that the tools know of a kind of site. None of them tests a pool's name."""

    # How many of its results are values. Any after those are indices.
    values: int = 1
    # Which elements win, if it picks winners.
    picks: Literal["max", "min"] | None = None
    # Whether a ReLU may move behind it, with no change to a value or a derivative. One never moves
    # behind a call that gives indices, which would name another winner.
    relu_may_move: bool = False


# By the name of each public pool.
DECLARED: dict[str, Declaration] = {}

MARK = "jaxpool."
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


def site(
    **declaration: Any,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Declare a public pool, with the fields of a `Declaration`, and mark every call of it."""

    def declare(pool: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        DECLARED[pool.__name__] = Declaration(**declaration)
        return site_of_its_name(pool)

    return declare


def site_of_its_name(pool: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark every call of `pool` as one of the declared pool that has its name, as a drop-in's are.

    Its input is its first argument that is named `x`, `y`, `input` or `scores`.
    """
    signature = inspect.signature(pool)
    name = next(name for name in signature.parameters if name in ("x", "y", "input", "scores"))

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
