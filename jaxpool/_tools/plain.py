"""Pools as JAX's ordinary operations, for tools that read a traced program."""

from collections.abc import Callable
from typing import Any

import jax

from jaxpool._arguments import checks
from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.mode import plain_call
from jaxpool._sites.wrapping import wrapped
from jaxpool._stored import stored


def as_plain_jax(fn: Callable[..., Any]) -> Any:
    """`fn`, with every pool written in JAX's ordinary operations.

    jaxpool's pools are primitives of their own, which an ONNX converter, `jax.experimental.jet` and
    `checkify` cannot see into. The values stay the same, to rounding. It is for inference, export
    and analysis: a derivative is then JAX's own, so the tie rules do not apply, and
    [`jaxpool.swap_pools`][] and [`jaxpool.rewrite_gradients`][] just call their function.

    Args:
        fn: A function or a model from any library.

    Returns:
        The kind of thing that `fn` is, as from [`jaxpool.swap_pools`][].

    Examples:
        >>> plain = as_plain_jax(lambda x: jaxpool.max_pool(x, 2, axes=0))
        >>> plain(jnp.array([1.0, 3.0, 4.0, 2.0]))
        Array([3., 4.], dtype=float32)
        >>> "jaxpool" in str(jax.make_jaxpr(plain)(jnp.ones(4)))
        False
    """
    check_callable(fn=fn)
    return wrapped(fn, call_plainly)


@stored
def call_plainly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A converter may patch JAX while it traces. Under a key of its own, nothing that is traced
    # then is ever taken from a cache again.
    is_traced = checks.holds_tracer(jax.tree.leaves((args, kwargs)))
    with plain_call(object() if is_traced else plain_call.value or True):
        return fn(*args, **kwargs)
