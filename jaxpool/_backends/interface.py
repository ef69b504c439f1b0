"""What every back end does. A rule reaches a platform's code through these operations alone.

Back ends differ in speed only: they save the same bits, and give the same values to rounding.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpool._arguments import dtypes
from jaxpool._backends.barriers import between_barriers
from jaxpool._backends.flags import FlagLoops
from jaxpool._windows.plan import Pass, Plan, plan_for
from jaxpool._windows.stencils import Grid
from jaxpool._windows.window import Window

Term = Callable[..., Array]


class Monoid(NamedTuple):
    """How terms are merged, and the value that stands in for an absent one."""

    merge: Callable[[Array, Array], Array]
    identity: Any
    # If not, a maximum may pass over NaN, which can be faster.
    keeps_nan: bool = True


SUM = Monoid(lax.add, 0)


def extreme(dtype: DTypeLike, *, largest: bool) -> Monoid:
    """The maximum or the minimum. A NaN wins."""
    return Monoid(lax.max if largest else lax.min, dtypes.bound(dtype, upper=not largest))


class Weighing(NamedTuple):
    """A sum whose terms are relative to their window's *peak*: its largest magnitude."""

    # From the inputs at a tap.
    magnitude: Term
    # The lowest magnitude, which has no weight.
    absent: float
    # From a magnitude and the peak.
    weight: Callable[[Array, Array], Array]
    # Whether a weight takes no more than multiplications.
    is_cheap: bool


class Loops(Protocol):
    """The operations on one pass.

    All arrays have the same rank, and broadcast along the axes that are not pooled. `inputs` have
    the shape that the pass reads, and `outputs` the shape that it writes. Only segments scatter, so
    all other results are deterministic on every platform.

    *Bits* say which taps won: an integer per window whose bit `j` stands for tap `j` or, for a
    group, an int8 of 0 or 1 per element. Under `first`, a segment has its winner's index, or -1.
    """

    def reduce(self, x: Array, monoid: Monoid) -> Array:
        """Merge the taps of each window, with `lax.reduce_window`."""

    def add_up(self, x: Array) -> Array:
        """Sum each window on the way to a gradient, by whatever means is fastest."""

    def spread_evenly(self, grad: Array) -> Array:
        """The transpose of a sum: each element adds up the windows that cover it."""

    def find_winners(
        self, x: Array, present: Array | None, *, largest: bool, first: bool
    ) -> tuple[Array, Array]:
        """Each window's extremum among the elements that are `present`, and its bits.

        With `first`, one bit is set: the first winner's or, among NaNs, the last's, as in torch.
        An empty window has no bit set, and the value that any element would beat.
        """

    def count_winners(self, bits: Array) -> Array:
        """How many taps of each window won, as uint32."""

    def collect_from_winners(self, bits: Array, x: Array) -> Array:
        """Per window, the sum of `x` at the winners."""

    def spread_to_winners(self, bits: Array, grad: Array, dtype: np.dtype, *, split: bool) -> Array:
        """The transpose of collecting, summed in at least 32 bits and returned as `dtype`.

        With `split`, each window's gradient is first divided by its number of winners.
        """

    def collect(self, term: Term, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        """Per window, the sum of `term(*inputs at the tap, *outputs)` over its real taps.

        `term` may also be shown zeros for taps that are not real; those results are dropped.
        """

    def peak_and_total(
        self, weighing: Weighing, inputs: Sequence[Array]
    ) -> tuple[Array, Array] | None:
        """Each window's peak, which may pass over a NaN, and the sum of its weights.

        `None` where these loops know no faster way than `reduce` and then `collect`.
        """

    def spread(
        self,
        term: Term,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        monoid: Monoid = SUM,
        dtype: np.dtype | None = None,
    ) -> Array:
        """Per element, merge `term(*inputs, *outputs of the window)` over its windows.

        `inputs` may also broadcast along the pooled axes. `term` may be shown other windows, or
        zeros; those results are dropped. The result is rounded to `dtype`, if one is given.
        """


class SlidingLoops(Loops, Protocol):
    """The loops on a `Grid`, whose taps are slices of one padded array."""

    def padded(self, x: Array, fill: Any) -> Array:
        """`x`, with `fill` wherever a window reaches past it."""

    def slices(self, padded: Array) -> list[Array]:
        """What each tap reads from the result of `padded`."""


class GroupLoops(Loops, Protocol):
    """The loops on whole axes or on segments, where no element is in two windows."""

    def as_saved(self, won: Array, y: Array, *, first: bool) -> Array:
        """The bits for the elements that `won`, by holding the value `y` of their group."""


class PowerShortCut(Protocol):
    """A faster way to a window's sum of powers than scaling each term by the window's peak.

    `x` and `peak` already have the pool's floor and mask applied. Each method is given the rule's
    own way to its result, `scaled`, to call for input that the short cut cannot take.
    """

    def __init__(
        self, backend: "Backend", window: Window, x: Array, p: Array, peak: Array
    ) -> None: ...

    @staticmethod
    def pays(window: Window) -> bool:
        """Whether it is faster for these windows."""

    def total(self, scaled: Callable[[], Array]) -> Array:
        """Each window's sum of `(abs(x) / peak) ** p`."""

    def slope_in_p(self, total: Array, scaled: Callable[[], Array]) -> Array:
        """The derivative of `total` in `p`."""

    def spread(self, share: Array, scaled: Callable[[], Array]) -> Array:
        """Per element, the sum over its windows of `share * sign(x) * (abs(x)/peak) ** (p - 1)`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """One platform's loops for each shape of pass."""

    loops: Mapping[type, Callable[[Any], Loops]]
    sums_at_once: Callable[[Window], bool]
    # `isolate(fn, *arrays)` calls `fn` on arrays that are in memory, and stores its results.
    isolate: Callable[..., Any] = between_barriers
    # The same, for speed alone, where XLA would otherwise redo `fn` for each tap that reads it.
    store: Callable[..., Any] = lambda fn, *arrays: fn(*arrays)
    # Whether a gather at constant places along a pooled axis costs no more than a slice.
    gathers_quickly: bool = False
    # Whether a scatter or a costly formula is best given one long row. That rules out sharding.
    flattens: bool = False
    # Whether a branch on the values of an array is cheap: nothing waits for another device.
    branches_on_data: bool = False
    # The identity, applied to a sum that the compiler must not fuse with the arithmetic after it.
    after_sum: Callable[[Array], Array] = lambda total: total
    # The identity, for a sum of slices. A convolution's gradient may read a transposed copy of it,
    # and fused into that copy, the slices would be read an element at a time.
    for_a_convolution: Callable[[Array], Array] = lambda y: y
    power_short_cut: type[PowerShortCut] | None = None
    # How an activation keeps its bit per element.
    flags: type[FlagLoops] = FlagLoops

    def on(self, pass_: Pass) -> Loops:
        return self.loops[type(pass_.stencil)](pass_.stencil)

    def on_grid(self, grid: Grid) -> SlidingLoops:
        return cast(SlidingLoops, self.loops[Grid](grid))

    def on_group(self, window: Window) -> GroupLoops:
        (pass_,) = plan_for(window).passes
        return cast(GroupLoops, self.on(pass_))

    def plan_for_sums(self, window: Window) -> Plan:
        """A sum saves nothing, so each platform may cut its windows up differently."""
        window = window.global_if_possible()
        return plan_for(window, at_once=self.sums_at_once(window))

    def reduce(self, plan: Plan, x: Array, monoid: Monoid) -> dict[int, Array]:
        """Every level of `plan`."""
        return plan.forward(x, lambda pass_, x: self.on(pass_).reduce(x, monoid), monoid.merge)
