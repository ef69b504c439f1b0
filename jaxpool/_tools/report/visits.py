"""A report's rows, as what each site saw at each step of the scans around it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpool._sites.search import Site
from jaxpool._tools.report.summary import Row, gradients_passed_on


@dataclasses.dataclass(frozen=True, eq=False)
class Visit:
    """A site, at one step of the scans around it. The axes of a `vmap` count as examples."""

    site: Site
    step: tuple[int, ...]
    input: np.ndarray
    output: np.ndarray
    grad_input: np.ndarray
    grad_output: np.ndarray
    # As from `gradients_passed_on`.
    passed_on: np.ndarray

    @functools.cached_property
    def norm(self) -> float:
        """The Euclidean norm of `grad_output`."""
        sizes = np.abs(self.grad_output.astype(float))
        peak = sizes.max(initial=0)
        return float(peak * np.linalg.norm(sizes / peak) if 0 < peak < np.inf else peak)

    def __str__(self) -> str:
        return f"{self.site}{in_steps([self])}"


def in_steps(visits: Sequence[Visit]) -> str:
    steps = [".".join(map(str, visit.step)) for visit in visits if visit.step]
    listed = ", ".join(steps[:8] + ["..."] * (len(steps) > 8))
    return f" (step{'s' * (len(steps) > 1)} {listed} of its scan)" if steps else ""


def visits_in_order(rows: Sequence[Row]) -> list[Visit]:
    """The visits in the order of the forward pass, in which the sites of one scan take turns."""
    timed = []
    rows = jax.device_get(rows)
    for row, passed_on in zip(rows, gradients_passed_on(rows), strict=True):
        examples = row.taken.ndim - len(row.loops)
        for step in np.ndindex(row.taken.shape[examples:]):
            at = (slice(None),) * examples + step
            if row.taken[at].any():
                arrays = (row.input, row.output, row.grad_input, row.grad_output, passed_on)
                time = [
                    (first_site, -i if runs_backwards else i)
                    for (first_site, runs_backwards), i in zip(row.loops, step, strict=True)
                ]
                visit = Visit(row.site, step, *(_part(array, at) for array in arrays))
                timed.append(([*time, (row.site.index, 0)], visit))
    return [visit for _, visit in sorted(timed, key=lambda pair: pair[0])]


def _part(array: Any, at: tuple[Any, ...]) -> np.ndarray:
    part = (
        np.stack([each[at] for each in array])
        if isinstance(array, tuple)
        else np.asarray(array)[at]
    )
    return np.asarray(part, np.promote_types(part.dtype, np.float32))
