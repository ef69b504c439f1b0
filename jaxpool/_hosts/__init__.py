"""All that the tools know of the internals of JAX and of the model libraries."""
