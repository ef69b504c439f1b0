"""Windows as slices, which serve every dtype and geometry, and keep a NaN."""

import dataclasses
import functools
from typing import Any

import numpy as np
from jax import Array, lax

from jaxpool._backends.interface import Monoid
from jaxpool._backends.ordinary import ORDINARY, OrdinaryGridLoops
from jaxpool._hosts.jax2onnx import Graph, Value
from jaxpool._hosts.jaxprs import Equation, array_type
from jaxpool._rules.winners import Extremum
from jaxpool._tools.onnx.nodes import nodes
from jaxpool._tools.plain.extrema import first_winners
from jaxpool._windows.geometry import Slide
from jaxpool._windows.stencils import Grid

_OPERATORS: dict[Any, str] = {lax.max: "Max", lax.min: "Min", lax.add: "Add"}


def extremum(search: Any, x: Array, mask: Array | None, ties: str, with_indices: bool) -> Extremum:
    """As `winners.extremum`, with no derivative."""
    if x.dtype.itemsize == 1:
        # onnxruntime has few kernels for bytes.
        y, indices = extremum(search, x.astype(np.int32), mask, ties, with_indices)
        return Extremum(y.astype(x.dtype), indices)
    if not with_indices:
        return Extremum(search.value(x, mask, ties), None)
    if not search.window.is_segmented:
        return first_winners(search.window, x, mask, largest=search.largest)
    y, saved = search.find(x, mask, "first")
    return Extremum(y, search.indices(saved))


class _GridLoops(OrdinaryGridLoops):
    def reduce(self, x: Array, monoid: Monoid) -> Array:
        if not self.grid.is_symbolic:
            return super().reduce(x, monoid)
        for slide in self.grid.slides:
            if slide.is_symbolic:
                axis = slide.axis - x.ndim
                lowering = functools.partial(_lower_slide, slide, axis, monoid)
                (x,) = nodes(lowering, x, lengths={axis: slide.count})
            else:
                x = OrdinaryGridLoops(Grid((slide,))).reduce(x, monoid)
        return x


def _lower_slide(
    slide: Slide, axis: int, monoid: Monoid, graph: Graph, eqn: Equation, x: Value
) -> Value:
    """For a symbolic length. JAX cannot show that these slices are in bounds."""
    aval = array_type(eqn.invars[0])
    if slide.pads != (0, 0):
        widths: list[Any] = [0] * (2 * aval.ndim)
        widths[axis - aval.ndim], widths[axis] = slide.pads
        x = graph.node("Pad", x, graph.lengths(widths), graph.constant(monoid.identity, aval.dtype))

    def tap(start: int) -> Value:
        # As far from the end as the last tap is from this one.
        stop = start + 1 - slide.span or np.iinfo(np.int64).max
        return graph.node(
            "Slice", x, *(graph.constant([n]) for n in (start, stop, axis, slide.stride))
        )

    taps = map(tap, range(0, slide.span, slide.dilation))
    return functools.reduce(functools.partial(graph.node, _OPERATORS[monoid.merge]), taps)


BACKEND = dataclasses.replace(ORDINARY, loops={**ORDINARY.loops, Grid: _GridLoops})
