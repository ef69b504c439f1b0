"""Steering how a CPU's loop over gathers writes its results.

Each result is padded with zeros along a new axis, and reduced again. LLVM removes all that, but
only after XLA has fused and LLVM has chosen what to unroll. After a JAX upgrade, check these with
the benchmark.
"""

import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes


def in_one_rolled_loop(*results: Array) -> tuple[Array, ...]:
    """`results`, of one shape, computed together by a loop that LLVM does not unroll.

    Unrolled, a short loop would not be vectorised. `fusion.in_one_loop` does not serve here, since
    XLA fuses no gather into a broadcast.
    """
    axis = results[0].ndim
    # Adding -0.0 changes no float, not even 0.0.
    zeros = tuple(np.array(-0.0).astype(result.dtype) for result in results)
    # With one zero, the reduction's counter can become a boolean, and LLVM then keeps its loop.
    widths = [(0, 0, 0)] * axis + [(0, 2, 0)]
    padded = tuple(
        lax.pad(result[..., None], zero, widths)
        for result, zero in zip(results, zeros, strict=True)
    )
    return lax.reduce(padded, zeros, lambda a, b: tuple(map(_plus, a, b)), (axis,))


def stored(x: Array) -> Array:
    """`x`, computed once, by a loop of its shape, for several gathers to read.

    Before JAX 0.11.2 a barrier does not hold, but a reduction with several readers is not fused.
    """
    return lax.optimization_barrier(in_one_rolled_loop(x)[0])


def stored_flat(x: Array) -> Array:
    """As `stored`, for elementwise work, which is fastest as one long loop."""
    return stored(x.ravel()).reshape(x.shape)


def _plus(a: Array, b: Array) -> Array:
    """Spelled so that XLA sees no sum, which it would hand to a library kernel."""
    return a - (-b) if dtypes.is_float(a.dtype) else a | b
