"""The loops for any short window, written once over a way to read its taps and its covers.

A *cover* of an element is a window that holds it. Going back, each element reads its few covers.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpool._arguments import dtypes
from jaxpool._backends import bits as winner_bits
from jaxpool._backends.barriers import SearchingStoredInput
from jaxpool._backends.interface import SUM, Monoid, Term, Weighing, extreme


class Cover(NamedTuple):
    """For every element, one of the windows that may cover it."""

    # The bit of the tap that the element is in that window; 0 if the window misses it.
    bit: Any
    # Whether there is such a window. If not, `outputs` are 0.
    exists: Callable[[], Any]
    inputs: Sequence[Array]
    outputs: Sequence[Array]


Visit = Callable[[Cover], Array]


class TapLoops(SearchingStoredInput, abc.ABC):
    """See `Loops`."""

    size: int

    @abc.abstractmethod
    def taps(self, x: Array, fill: Any) -> list[Array]:
        """What each tap reads from `x`; `fill` where it is not a real element."""

    @abc.abstractmethod
    def real_bits(self, ndim: int) -> Array | None:
        """Per window, the bits of the taps that are real elements; `None` if all are."""

    @abc.abstractmethod
    def merge_covers(
        self,
        visit: Visit,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid,
        dtype: np.dtype,
    ) -> Array:
        """Per element, merge `visit(cover)` over its covers, and give the result as `dtype`."""

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        return functools.reduce(monoid.merge, self.taps(x, monoid.identity))

    def add_up(self, x: Array) -> Array:
        return self.reduce(x, SUM)

    def spread_evenly(self, grad: Array) -> Array:
        def visit(cover: Cover) -> Array:
            return jnp.where(cover.bit != 0, cover.outputs[0], 0)

        return self.merge_covers(visit, [], [grad], SUM, grad.dtype)

    def search(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        monoid = extreme(x.dtype, largest=largest)
        if present is not None:
            x = jnp.where(present, x, monoid.identity)
        y = self.reduce(x, monoid)
        bits = winner_bits.winners(self.taps(x, monoid.identity), y)
        return y, winner_bits.as_saved(self.only_present(bits, present), y, self.size, first=first)

    def only_present(self, bits: Array, present: Array | None) -> Array:
        """Padding and masked elements equal the maximum of a window of -inf, but do not win."""
        if present is not None:
            return bits & winner_bits.pack(self.taps(present, False))
        real = self.real_bits(bits.ndim)
        return bits if real is None else bits & real

    def count_winners(self, bits: Array) -> Array:
        return winner_bits.count(bits)

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        return winner_bits.sum_of_winners(bits, self.taps(x, 0))

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        grad = dtypes.widened(grad)
        outputs = [bits, self.share(bits, grad) if split else grad]
        return self.merge_covers(
            lambda cover: winner_bits.if_won(cover.bit, *cover.outputs), [], outputs, SUM, dtype
        )

    def share(self, bits: Array, grad: Array) -> Array:
        return winner_bits.share(bits, grad)

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        taps = zip(*(self.taps(x, 0) for x in inputs), strict=True)
        terms = [term(*values, *outputs) for values in taps]
        real = self.real_bits(inputs[0].ndim)
        if real is not None:
            terms = [winner_bits.if_won(np.uint32(1 << j), real, t) for j, t in enumerate(terms)]
        return functools.reduce(lax.add, terms)

    def peak_and_total(
        self, weighing: Weighing, inputs: Sequence[Array]
    ) -> tuple[Array, Array] | None:
        return None

    def spread(
        self,
        term: Term,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid = SUM,
        dtype: np.dtype | None = None,
    ) -> Array:
        def visit(cover: Cover) -> Array:
            value = term(*cover.inputs, *cover.outputs)
            counts = (cover.bit != 0) & cover.exists()
            return jnp.where(counts, value, np.array(monoid.identity, value.dtype))

        return self.merge_covers(
            visit, inputs, outputs, monoid, outputs[0].dtype if dtype is None else dtype
        )
