"""The one frozen value that a pool's arguments are parsed into."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpool._arguments import checks
from jaxpool._windows.geometry import Bins, SegmentAxis, Slide, WholeAxis, ceil_div, is_long_enough

_PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")
_LONGEST_AXIS = _MOST_OUTPUTS = 2**31
# Uneven windows are listed in a table while tracing, which at this length takes gigabytes.
_LONGEST_TABLE = 2**27


AlongAxis = Slide | Bins | WholeAxis | SegmentAxis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The windows along each pooled axis, in the order of `axes`.

    It knows nothing of the other axes, so their lengths may be symbolic. It is a pytree whose
    only leaf is `ids`. Without those it can be hashed, and be a static argument too.
    """

    slides: tuple[AlongAxis, ...] = dataclasses.field(metadata={"static": True})
    # For a `SegmentAxis`: each element's segment, as int32 of the input's rank, with length 1 after
    # the axis. Padding is `count`, and an id past the last segment is `count + 1`.
    ids: Any = None

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(slide.axis for slide in self.slides)

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(slide.length for slide in self.slides)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(slide.count for slide in self.slides)

    @property
    def size(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def is_symbolic(self) -> bool:
        return any(slide.is_symbolic for slide in self.slides)

    @property
    def is_segmented(self) -> bool:
        return isinstance(self.slides[0], SegmentAxis)

    @property
    def is_grouped(self) -> bool:
        """Whether the windows are *groups*: whole axes, or segments."""
        return isinstance(self.slides[0], WholeAxis | SegmentAxis)

    def without_ids(self) -> "Window":
        return self if self.ids is None else Window(self.slides)

    def members(self, mask: Array | None) -> Array | None:
        """`mask`, less the elements that are in no segment."""
        if not self.is_segmented:
            return mask
        is_kept = self.ids < self.counts[0]
        return is_kept if mask is None else is_kept & mask

    def has_id_past_the_end(self) -> Array:
        """For each row, with length 1 along the axis."""
        return (self.ids > self.counts[0]).any(self.axes, keepdims=True)

    def pooled(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the result, for an input of `shape`."""
        counts = dict(zip(self.axes, self.counts, strict=True))
        return tuple(counts.get(axis, n) for axis, n in enumerate(shape))

    def shifted(self) -> "Window":
        """The same windows, without ids, in an array with one more axis in front."""
        return Window(tuple(dataclasses.replace(s, axis=s.axis + 1) for s in self.slides))

    def global_if_possible(self) -> "Window":
        """As a global pool's window, if it is one in all but name."""
        if all(slide.is_global for slide in self.slides):
            return Window(tuple(WholeAxis(s.axis, s.length) for s in self.slides))
        return self

    def at_full_length(self, mask: Array) -> Array:
        """Broadcast `mask` along the pooled axes only."""
        lengths = dict(zip(self.axes, self.lengths, strict=True))
        return jnp.broadcast_to(mask, [lengths.get(axis, n) for axis, n in enumerate(mask.shape)])

    @classmethod
    def shared(cls, slides: Iterable[AlongAxis]) -> "Window":
        """One object for equal windows: `jit` can keep every static argument that it is shown."""
        return _first_seen(cls(tuple(slides)))

    @classmethod
    def parse(
        cls,
        shape: tuple[int, ...],
        window_shape: Any,
        strides: Any = None,
        padding: Any = "VALID",
        dilation: Any = 1,
        ceil_mode: Any = False,
        axes: Any = None,
        *,
        padding_is_real: bool = False,
        may_be_symbolic: bool = False,
    ) -> "Window":
        """Sliding windows, from the arguments that `max_pool` documents.

        If the padding is real, it will hold values, and so a window of nothing else is fine.
        """
        hint = ", or, if it is channels-first, pass axes" if axes is None else ""
        axes = checks.pooled_axes(
            shape, axes, "window_shape", window_shape, may_be_symbolic=may_be_symbolic
        )
        lengths = tuple(shape[axis] for axis in axes)
        sizes = checks.sizes("window_shape", window_shape, len(axes))
        strides = sizes if strides is None else checks.sizes("strides", strides, len(axes))
        dilations = checks.sizes("dilation", dilation, len(axes))
        ceil_mode = checks.flag("ceil_mode", ceil_mode)
        spans = [d * (k - 1) + 1 for k, d in zip(sizes, dilations, strict=True)]
        pads = pads_for(padding, lengths, spans, strides)

        slides = []
        for i, (axis, (low, high)) in enumerate(zip(axes, pads, strict=True)):
            length, stride = lengths[i], strides[i]
            count = output_length(length, spans[i], stride, low, high, ceil_mode)
            if padding_is_real and ceil_mode:
                fitting = output_length(length, spans[i], stride, low, high, False)
                count = jax.core.max_dim(count, fitting)
            is_symbolic = not isinstance(length, int)
            if is_symbolic and covers_evenly(padding, ceil_mode):
                # The same number, in a form that JAX can show to be positive.
                count = (length - 1) // stride + 1
            if is_symbolic and not is_long_enough(count, 1):
                raise TypeError(
                    f"window_shape {sizes} may be larger than the symbolic length {length} of "
                    f"shape {shape}. Give jax.export.symbolic_shape a constraint, such as "
                    f"'{length} >= {spans[i]}', or fix that length."
                )
            if is_symbolic:
                # This changes only a count that was taken on trust, and shows JAX its sign.
                count = jax.core.max_dim(count, 1)
            if count < 1:
                dilated = f" at dilation {dilations}" if max(dilations) > 1 else ""
                raise ValueError(
                    f"window_shape {sizes}{dilated} is larger than the pooled axes {lengths} of "
                    f"an input of shape {shape}, with padding {padding!r}. Pad the input{hint}."
                )
            if not is_symbolic and (low or high) and low + length + high >= _LONGEST_AXIS:
                raise ValueError(
                    f"padding {padding!r} makes axis {axis} of shape {shape} {low + length + high} "
                    "long; the limit is 2**31 - 1. Use a smaller window or less padding."
                )
            # One window never strides, and one tap is never dilated, however large the argument.
            stride = 1 if count == 1 else stride
            step = dilations[i] if sizes[i] > 1 else 1
            slide = Slide(axis, length, count, sizes[i], stride, step, low, high)
            if not padding_is_real and slide.has_empty_window():
                raise ValueError(
                    f"padding {padding!r} leaves a window that holds only padding, along axis "
                    f"{axis} of shape {shape} with window_shape {sizes} and dilation {dilations}. "
                    "Use less padding."
                )
            slides.append(slide)
        return cls.shared(slides)

    @classmethod
    def adaptive(
        cls, shape: tuple[int, ...], output_shape: Any, axes: Any, *, may_be_symbolic: bool = False
    ) -> "Window":
        """Windows that give the pooled axes the lengths `output_shape`.

        Lengths that may be symbolic must each be kept, or be pooled down to 1.
        """
        pooled = checks.pooled_axes(shape, axes, "output_shape", output_shape, may_be_symbolic=True)
        counts = tuple(output_lengths(shape, pooled, output_shape))
        if may_be_symbolic and any(not isinstance(shape[axis], int) for axis in pooled):
            shrunk = {a: n for a, n in zip(pooled, counts, strict=True) if n != shape[a]}
            if set(shrunk.values()) == {1}:
                return cls.global_(shape, tuple(shrunk))
        axes = checks.pooled_axes(shape, axes, "output_shape", output_shape)
        if math.prod(counts) > max(_MOST_OUTPUTS, math.prod(shape[axis] for axis in axes)):
            raise ValueError(
                f"output_shape {counts} enlarges an input of shape {shape} to more than the limit "
                "of 2**31 positions. Ask for fewer."
            )
        slides: list[Slide | Bins] = []
        for axis, count in zip(axes, counts, strict=True):
            stride, rest = divmod(shape[axis], count)
            # With no element left over, or one, the windows are evenly spaced.
            if rest <= 1 and stride:
                slides.append(Slide(axis, shape[axis], count, stride + rest, stride))
            elif max(shape[axis], count) <= _LONGEST_TABLE:
                slides.append(Bins(axis, shape[axis], count))
            else:
                raise ValueError(
                    f"output_shape {counts} cuts axis {axis} of shape {shape} into uneven windows, "
                    "where the limit on both lengths is 2**27. Ask for a length that divides the "
                    "axis, or pool it in parts."
                )
        return cls.shared(slides)

    @classmethod
    def global_(cls, shape: tuple[int, ...], axes: Any) -> "Window":
        """One window over all of `axes`."""
        axes = checks.named_axes(shape, axes, may_be_symbolic=True)
        return cls.shared(WholeAxis(axis, shape[axis]) for axis in axes)


@functools.lru_cache(maxsize=1024)
def _first_seen(window: Window) -> Window:
    return window


def covers_evenly(padding: Any, ceil_mode: bool) -> bool:
    """Whether `padding` gives any length `n` exactly `ceil(n / stride)` windows, which all fit."""
    mode = padding.upper() if isinstance(padding, str) else "VALID"
    return mode != "VALID" and not (mode == "CAUSAL" and ceil_mode)


def output_length(length: int, span: int, stride: int, low: int, high: int, ceil_mode: bool) -> int:
    room = length + low + high - span
    if not ceil_mode:
        return room // stride + 1
    if not isinstance(length, int):
        # As below, in a form that JAX can still reason about after several pools.
        return (length + low - 1 + jax.core.min_dim(high - span + stride, 0)) // stride + 1
    last = ceil_div(room, stride)
    return last if last * stride >= length + low else last + 1


def output_lengths(shape: tuple[int, ...], axes: Sequence[int], output_shape: Any) -> list[int]:
    """`output_shape`, checked; `None` keeps an axis's length."""
    counts = checks.entries("output_shape", output_shape, len(axes))
    return [
        shape[axis] if count is None else checks.integer("output_shape", count, 1)
        for axis, count in zip(axes, counts, strict=True)
    ]


def pads_for(
    padding: Any, lengths: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [_pad_pair(entry) for entry in checks.entries("padding", padding, len(lengths))]
    mode = padding.upper()
    checks.choice("padding", mode if mode in _PADDINGS else padding, _PADDINGS)
    pads = []
    for length, span, stride in zip(lengths, spans, strides, strict=True):
        total = jax.core.max_dim(0, (ceil_div(length, stride) - 1) * stride + span - length)
        less, more = total // 2, total - total // 2
        by_mode = {"SAME": (less, more), "SAME_LOWER": (more, less), "CAUSAL": (span - 1, 0)}
        pads.append(by_mode.get(mode, (0, 0)))
    return pads


def _pad_pair(entry: Any) -> tuple[int, int]:
    pair = entry if checks.is_sequence(entry) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding takes an int or a (low, high) pair per axis, got {entry!r}.")
    return checks.integer("padding", pair[0], 0), checks.integer("padding", pair[1], 0)
