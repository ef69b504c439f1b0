"""The arguments that every sliding pool has."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpool._arguments import checks
from jaxpool._rules import copies
from jaxpool._windows import borders
from jaxpool._windows.window import Window, covers_evenly

_with_copies = jax.jit(copies.with_copies, static_argnames=("window", "mode"))
_indices_of_sources = jax.jit(copies.indices_of_sources, static_argnames=("window", "mode"))


class Sliding(NamedTuple):
    """What a rule is applied to. Under a `pad_mode`, `x` and `mask` already hold their padding."""

    window: Window
    x: Array
    mask: Array | None
    # Under a `pad_mode`: the windows as they lie in the caller's input, and the mode.
    border: tuple[Window, str] | None = None

    def in_callers_input(self, indices: Array) -> Array:
        return indices if self.border is None else _indices_of_sources(*self.border, indices)

    def padded(self, weights: Array) -> Array:
        """An array that broadcasts to the caller's input, with the copies that `x` holds."""
        if self.border is None:
            return weights
        return _with_copies(*self.border, self.border[0].at_full_length(weights), None)[0]


def parse_sliding(
    x: Array,
    window_shape: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    mask: ArrayLike | None,
    axes: Any,
    pad_mode: Any,
    *,
    may_be_symbolic: bool = False,
) -> Sliding:
    """Check the arguments that `max_pool` documents."""
    mode = None if pad_mode is None else borders.checked_mode(pad_mode)
    if mode is not None and isinstance(padding, str) and padding.upper() == "VALID":
        raise ValueError(
            f"pad_mode {pad_mode!r} has no padding to fill, since padding is {padding!r}. Pass "
            "padding, such as 'SAME', or leave pad_mode out."
        )
    geometry = (window_shape, strides, padding, dilation, ceil_mode, axes)
    window = Window.parse(
        x.shape, *geometry, padding_is_real=mode is not None, may_be_symbolic=may_be_symbolic
    )
    checked = checks.checked_mask(mask, x.shape)
    if mode is None:
        return Sliding(window, x, checked)
    if covers_evenly(padding, ceil_mode):
        window = borders.padded_just_enough(window)
    x, checked = _with_copies(window, mode, x, checked)
    return Sliding(borders.over_padded_input(window), x, checked, (window, mode))
