"""A hook on the backward pass of one pure function."""

from collections.abc import Callable
from typing import Any

from jaxpool._arguments.callables import check_callable
from jaxpool._sites.hooks import Hook, call_with_hook, dry_run


def backward_hook(fn: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """Wrap `fn` so that `hook` sees, and may rewrite, the gradient of its first argument.

    Hooks are for reverse mode, and run only when that argument is differentiated. They are traced,
    so a hook watches with `jax.debug.print` or `jax.debug.callback`.

    Args:
        fn: A pure function or layer, `fn(x, *args, **kwargs)`. It may close over traced values,
            and the parameters in it get their gradients as before.
        hook: `hook(grad_input, grad_output, x)` returns a new `grad_input`, or `None` to keep it.
            `grad_input` has the shape of `x`, losing positions included, and `grad_output` has the
            shape of the result.

    Returns:
        A function that is called as `fn` is, and gives the same result.

    Examples:
        >>> def leak(grad_input, grad_output, x):
        ...     return jnp.where(grad_input == 0, 0.1 * grad_output.repeat(2), grad_input)
        >>> leaky = backward_hook(lambda x: max_pool(x, 2, axes=0), leak)
        >>> jax.grad(lambda x: leaky(x).sum())(jnp.array([1.0, 5.0, 4.0, 2.0]))
        Array([0.1, 1. , 1. , 0.1], dtype=float32)
    """
    check_callable(fn=fn, hook=hook)

    def hooked(x: Any, *args: Any, **kwargs: Any) -> Any:
        def call(x: Any) -> Any:
            return fn(x, *args, **kwargs)

        return call_with_hook(call, x, hook, lambda: dry_run(lambda: call(x)))

    return hooked
