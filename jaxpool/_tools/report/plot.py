"""A picture of a gradient report."""

import importlib
from typing import Any

import numpy as np

from jaxpool._tools.report.findings import Marked
from jaxpool._tools.report.visits import Visit


def plot_norms(visits: list[Visit], findings: list[Marked], ax: Any) -> Any:
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError(
            "plot needs Matplotlib, which jaxpool does not install. Run: pip install matplotlib"
        ) from error
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    # A log scale has no place for the others, which leave gaps.
    norms = [visit.norm if 0 < visit.norm < np.inf else np.nan for visit in visits]
    ax.set(yscale="log", ylabel="norm of grad_output", xlabel="depth: sites, and steps of a scan")
    ax.plot(norms, marker="o", markersize=4)
    ax.xaxis.set_major_locator(pyplot.MaxNLocator(integer=True))
    depths = {visit: depth for depth, visit in enumerate(visits)}
    # A finding that shows at no site is marked at the loss's end.
    marks = [(finding.kind, depths[visit] if visit else len(visits)) for finding, visit in findings]
    kinds = list(dict.fromkeys(kind for kind, _ in marks))
    for colour, kind in enumerate(kinds, 1):
        for i, depth in enumerate(depth for its_kind, depth in marks if its_kind == kind):
            ax.axvline(depth, color=f"C{colour}", ls="--", label=None if i else kind)
    if findings:
        ax.legend()
    return ax
