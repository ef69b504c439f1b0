"""Whether two arrays agree to rounding, and by how much they differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._arguments import checks

# By dtype: the default `rtol`, and the default `atol` as a share of a magnitude.
_DEFAULTS: dict[np.dtype, tuple[float, float]] = {
    np.dtype(np.float64): (1e-9, 1e-10),
    np.dtype(np.float32): (1e-4, 1e-5),
    np.dtype(np.float16): (5e-3, 2e-3),
    np.dtype(jnp.bfloat16): (3e-2, 1e-2),
}
# In a result, only elements up to this size loosen the tolerance of the others. Some must: where
# `tanh` saturates, its gradient `1 - y**2` carries the rounding of 1, however small it is.
_ORDINARY = 10
# Elsewhere, a larger element counts for at most this many times the median.
_OUTLIER = 100
_MEDIAN_SAMPLE = 4096
# A port may round this many times as much as torch does.
_MARGIN = 4


def _defaults(dtype: np.dtype) -> tuple[float, float]:
    """Zeros for integers. Without `jax_enable_x64`, no port can do better than float32."""
    return _DEFAULTS.get(jax.dtypes.canonicalize_dtype(dtype), (0, 0))


def _sizes(array: np.ndarray) -> np.ndarray:
    array = array.astype(float)
    return np.where(np.isfinite(array), np.abs(array), 0)


def _median(sizes: np.ndarray) -> float:
    """The median of the distinct sizes above 0, in which a fill value counts only once."""
    positive = sizes[sizes > 0]
    if positive.size > _MEDIAN_SAMPLE:
        positive = np.random.default_rng(0).choice(positive, _MEDIAN_SAMPLE)
    distinct = np.unique(positive)
    return float(distinct[(distinct.size - 1) // 2]) if distinct.size else 0.0


def _distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """0 where both hold the same, NaN included, and inf where only one is finite."""
    is_same = ours == theirs
    ours, theirs = ours.astype(float), theirs.astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        # Large integers can differ, and yet round to one float.
        distance = np.maximum(np.abs(ours - theirs), np.finfo(float).tiny)
    is_same |= np.isnan(ours) & np.isnan(theirs)
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def root_mean_squares(
    ours: np.ndarray, theirs: np.ndarray, like: np.ndarray
) -> tuple[float, float]:
    """Of the difference, and of `theirs`. Outliers in `like`, such as masks, are scaled down."""
    sizes = _sizes(like)
    weights = np.minimum(1, _largest_usual(sizes) / np.maximum(sizes, 1))
    with np.errstate(over="ignore"):
        difference, size = (
            np.sqrt(np.mean((weights * a) ** 2)) for a in (_distance(ours, theirs), _sizes(theirs))
        )
    return float(difference), float(size)


def _largest_usual(sizes: np.ndarray) -> float:
    return max(_OUTLIER * _median(sizes), _ORDINARY)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The root mean square of each difference over its element's size plus the usual size."""
    if ours.shape != theirs.shape:
        return np.inf
    if not theirs.size:
        return 0.0
    sizes = _sizes(theirs)
    usual = np.minimum(sizes, _OUTLIER * _median(sizes)).mean() or 1.0
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean((_distance(ours, theirs) / (sizes + usual)) ** 2)))


class Tolerances(NamedTuple):
    """The user's tolerances. `None` stands for the default of torch's dtype."""

    rtol: float | None
    atol: float | None

    @classmethod
    def parse(cls, rtol: Any, atol: Any) -> "Tolerances":
        for name, value in {"rtol": rtol, "atol": atol}.items():
            if value is not None and not checks.real_number(name, value) >= 0:
                raise ValueError(
                    f"{name} must be 0 or more, got {value}. Pass None for the default."
                )
        return cls(rtol, atol)

    def relative(self, dtype: np.dtype) -> float:
        return _defaults(dtype)[0] if self.rtol is None else self.rtol

    def excess(self, ours: np.ndarray, theirs: np.ndarray, exact: Callable[[], Any]) -> np.ndarray:
        """How far each element of a result is past its tolerance; not positive where it agrees.

        `exact()` gives torch's result in float64, or `None`.
        """
        distance, sizes, share = _distance(ours, theirs), _sizes(theirs), _defaults(theirs.dtype)[1]
        if not share:
            return distance
        relative = self.relative(theirs.dtype) * sizes
        beyond = distance - relative
        if self.atol is not None:
            return beyond - self.atol
        # A small element may be what is left of large terms, and carry their rounding, or may
        # merely lie beside large elements. Values cannot tell which, but torch's own rounding can.
        least = share * sizes.max(initial=0, where=sizes <= _ORDINARY)
        most = share * sizes.max(initial=0)
        if not least < beyond.max(initial=0) <= most:
            return beyond - most
        with np.errstate(invalid="ignore"):
            own = 0 if (wide := exact()) is None else _sizes(theirs - wide)
        return beyond - np.clip(np.max(_MARGIN * own - relative), least, most)

    def match(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        """Whether two intermediate arrays agree. The user's `atol` suits only the outputs."""
        sizes = _sizes(theirs)
        coarser = max(ours.dtype, theirs.dtype, key=_defaults)
        atol = _defaults(coarser)[1] * min(sizes.max(initial=0), _largest_usual(sizes))
        return bool((_distance(ours, theirs) <= atol + self.relative(coarser) * sizes).all())
