"""What jaxpool's own NNX layers and its torch drop-ins share."""

from flax import nnx
from jax import Array


class Layer(nnx.Module):
    """The gradient tools select these by default."""


def pooling_stream(rngs: nnx.Rngs | None) -> nnx.RngStream | None:
    """A layer's own copy of the `pooling` stream, or of the default one."""
    return None if rngs is None else rngs["pooling"].fork()


def key_for_call(key: Array | None, stream: nnx.RngStream | None) -> Array:
    if key is not None:
        return key
    if stream is None:
        raise ValueError("key is None, and so was rngs. Pass one, such as rngs=nnx.Rngs(0).")
    return stream()
