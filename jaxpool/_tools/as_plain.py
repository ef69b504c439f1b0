"""Pools as JAX's ordinary operations, for tools that read a traced program."""

from collections.abc import Callable
from typing import Any

from jaxpool._arguments.callables import check_callable
from jaxpool._arguments.mode import in_mode
from jaxpool._pools.marks import is_converting
from jaxpool._sites.wrapping import wrapped
from jaxpool._stored import stored
from jaxpool._tools.onnx.replacements import for_one_conversion
from jaxpool._tools.plain.replacements import PLAIN


def as_plain_jax(fn: Callable[..., Any]) -> Any:
    """`fn`, with every pool written in JAX's ordinary operations.

    jaxpool's pools are primitives of their own, which an ONNX converter, `jax.experimental.jet` and
    `checkify` cannot see into. Values and derivatives stay the same, to rounding: tie rules and
    hooks hold. The savings in time and memory do not. For ONNX, see [`jaxpool.onnx.to_onnx`][].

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
    with in_mode(for_one_conversion(with_onnx_pools=False) if is_converting() else PLAIN):
        return fn(*args, **kwargs)
