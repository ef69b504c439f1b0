"""Whether a pool is being called inside `as_plain_jax`.

While it traces, jax2onnx 0.17 replaces `jnp.where` and others with versions that turn a Python int
beside floats into a float64. So a forward pass writes its float constants as `1.0`, never as `1`.
"""

import jax

# Its value is `None` outside `as_plain_jax`. Each thread has its own, and JAX's caches are keyed on
# it, so a trace made in one mode is never reused in the other.
plain_call = jax.make_user_context(None)


def is_plain() -> bool:
    return plain_call.value is not None
