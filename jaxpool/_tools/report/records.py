"""Differentiating a traced loss so that each site leaves a record of its values and gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import unmapped_aval

from jaxpool._hosts import jaxprs
from jaxpool._sites.replay import Replay, as_it_was
from jaxpool._sites.search import Block, Found
from jaxpool._sites.zeros import add_to, zero_like_batch, zeros_of
from jaxpool._tools.float64 import float_dtypes
from jaxpool._tools.report.flow import Setting
from jaxpool._tools.report.rows import Row, has_units
from jaxpool._tools.report.ties import can_count_ties, tie_share

# As in loss scaling: a gradient that is zero, and is not once the loss is this much larger, has
# underflowed. The larger scale may overflow instead, and then shows nothing.
_LOSS_SCALES = (2.0**12, 2.0**24)
# Below this, an activation counts as having no slope.
_LEAST_SLOPE = 1e-3


class _Record(NamedTuple):
    """What a site reports. It goes in as zeros, and comes back with the site's values.

    The first two zeros are added to the input and the output, so their gradients are the site's.
    """

    input: Array
    output: Any
    taken: Array
    tie_share: Array | None
    slope: Array | None


class Recorded(NamedTuple):
    outputs: list[Any]
    rows: tuple[Row, ...]
    # The loss's gradient in each input that was differentiated.
    input_grads: list[Array]
    # For each row's `grad_output`, and then each of `input_grads`: whether it mostly underflowed.
    # It is empty unless the program uses a dtype of short range.
    underflows: list[Array]


def record(
    block: Block,
    chosen: Sequence[Found],
    settings: dict[int, Setting],
    inputs: Sequence[Any],
    differentiated: Sequence[int],
    loss_among: Callable[[list[Any]], Array],
) -> Recorded:
    """Run a program, and differentiate `loss_among(its outputs)` at sites and in some inputs."""

    def loss(zeros: dict[int, _Record], moving: list[Array]) -> tuple[Array, Any]:
        given = dict(zip(differentiated, moving, strict=True))
        operands = [given.get(*pair) for pair in enumerate(inputs)]
        outputs, records = Replay(zeros, _record, key="report").run(block, operands, zeros)
        return loss_among(outputs), (outputs, records)

    types = {found.site.index: _record_type(found) for found in chosen}
    zeros = zeros_of(types, zero_like_batch(jaxprs.as_part(block.program).consts, inputs))
    moving = [inputs[i] for i in differentiated]
    value, pullback, (outputs, records) = jax.vjp(loss, zeros, moving, has_aux=True)
    grads, input_grads = pullback(jnp.ones_like(value))

    loops, rows = _loops(block), []
    for site in (found.site for found in chosen):
        (x, y, taken, ties, slope), grad = records[site.index], grads[site.index]
        has_slope = None if slope is None else ~(abs(slope) < _LEAST_SLOPE)
        arrays = x, y, grad.input, grad.output, taken != 0, ties
        rows.append(Row(site, *arrays, loops[site.index], has_slope, *settings[site.index]))

    def watched(grads: dict[int, _Record], input_grads: list[Array]) -> list[Any]:
        return [*(grads[found.site.index].output for found in chosen), *input_grads]

    underflows = []
    if _has_a_dtype_of_short_range(block):
        scales = (min(scale, float(jnp.finfo(value.dtype).max) / 2) for scale in _LOSS_SCALES)
        scaled = [watched(*pullback(jnp.full_like(value, scale))) for scale in scales]
        underflows = list(map(_mostly_underflows, watched(grads, input_grads), *scaled))
    return Recorded(outputs, tuple(rows), input_grads, underflows)


def _has_a_dtype_of_short_range(block: Block) -> bool:
    """Such as float16, whose smallest number is 6e-8. bfloat16 has the range of float32."""
    floats = set(float_dtypes(block.program))
    return any(jnp.finfo(dtype).minexp > jnp.finfo(np.float32).minexp for dtype in floats)


@jax.jit
def _mostly_underflows(grad: Any, *scaled: Any) -> Array:
    """Whether over half of a scaled gradient's total size lies where `grad` is zero."""

    def is_lost(larger: Any) -> Array:
        sizes = jnp.abs(jnp.asarray(larger)).astype(np.float32)
        sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
        return 2 * jnp.where(jnp.asarray(grad) == 0, sizes, 0).sum() > sizes.sum()

    return functools.reduce(jnp.logical_or, map(is_lost, scaled))


def _loops(block: Block, around: tuple[Any, ...] = ()) -> dict[int, tuple[Any, ...]]:
    """The scans around each site, outermost first."""
    loops = {found.site.index: around for found in block.sites.values()}
    for place, bodies in block.bodies.items():
        eqn = jaxprs.as_part(block.program).eqns[place]
        for body in bodies:
            is_scan = jaxprs.scan_length(eqn) is not None
            own = [(body.everything[0].site.index, jaxprs.runs_backwards(eqn))] if is_scan else []
            loops |= _loops(body, (*around, *own))
    return loops


def _record_type(found: Found) -> _Record:
    scalar = jax.core.ShapedArray((), np.float32)
    ties = scalar if can_count_ties(found) else None
    slope = found.input_type if has_units(found.site) else None
    types: Any = [found.input_type, found.output_type(), scalar, ties, slope]
    types = jax.tree.map(functools.partial(_on_mesh, jax.sharding.get_abstract_mesh()), types)
    for _, length in reversed(found.position.holders):
        if length is not None:
            types = jax.tree.map(functools.partial(unmapped_aval, length, 0), types)
    return _Record(*types)


def _on_mesh(mesh: Any, aval: Any) -> Any:
    """Inside `auto_axes`, a site has another mesh than the report. Its record is replicated."""
    if mesh.empty or aval.sharding.mesh.empty or aval.sharding.mesh == mesh:
        return aval
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P()))


def _moved_to(mesh: Any, record: _Record) -> _Record:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(lambda a: jax.sharding.reshard(a, jax.P()), record)


def _record(found: Found, operands: list[Any], zeros: _Record) -> tuple[list[Any], _Record]:
    outer, own = jax.typeof(zeros.input).sharding.mesh, jax.sharding.get_abstract_mesh()
    is_moved = not (outer.empty or own.empty or outer == own)
    zeros = _moved_to(own, zeros) if is_moved else zeros
    x = operands[found.operand] = operands[found.operand] + zeros.input
    y, indices = found.split(as_it_was(found.eqn, operands))
    ties = None if zeros.tie_share is None else zeros.tie_share + tie_share(found, operands)
    y = add_to(y, zeros.output)
    slope = None if zeros.slope is None else zeros.slope + _slope(found, operands)
    record = _Record(x, y, zeros.taken + 1, ties, slope)
    return [*jax.tree.leaves(y), *indices], _moved_to(outer, record) if is_moved else record


def _slope(found: Found, operands: list[Any]) -> Array:
    """An activation's derivative at each element, whether or not a gradient arrives there."""
    at, operands = found.operand, jax.lax.stop_gradient(operands)

    def activation(x: Array) -> Array:
        return as_it_was(found.eqn, [*operands[:at], x, *operands[at + 1 :]])[0]

    y, pullback = jax.vjp(activation, operands[at])
    return pullback(jnp.ones_like(y))[0]
