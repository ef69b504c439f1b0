"""Keeping arrays' types in step where they say how the arrays lie on a mesh."""

from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec


def placed_alike(first: Array, *others: Array) -> list[Array]:
    """Arrays of one rank, or scalars, placed so that `first` lies as a result of them all would.

    JAX transposes these moves itself, so the gradient of a shared array is summed over devices.
    """
    arrays = [first, *others]
    types = [jax.typeof(array) for array in arrays]
    # Inside `shard_map`, all must vary over the same axes of the mesh.
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    for i, t in enumerate(types):
        if missing := varying - t.manual_axis_type.varying:
            arrays[i] = lax.pcast(arrays[i], tuple(sorted(missing)), to="varying")
    # On an explicit mesh, `first` is sharded wherever another is, if it has that length there.
    merged = tuple(
        next(
            filter(
                None,
                (t.sharding.spec[axis] for t in types if t.shape[axis : axis + 1] == (length,)),
            ),
            None,
        )
        for axis, length in enumerate(first.shape)
    )
    if merged != tuple(types[0].sharding.spec):
        mesh = next(t.sharding.mesh for t in types if any(t.sharding.spec))
        arrays[0] = jax.sharding.reshard(arrays[0], jax.NamedSharding(mesh, PartitionSpec(*merged)))
    return arrays


def placed_as(grad: Array, primal_type: Any) -> Array:
    """A gradient must be sharded as the array that it belongs to."""
    sharding = primal_type.sharding
    if tuple(jax.typeof(grad).sharding.spec) == tuple(sharding.spec):
        return grad
    if sharding.mesh.empty:
        sharding = sharding.update(mesh=jax.typeof(grad).sharding.mesh)
    return jax.sharding.reshard(grad, sharding)
