"""Results as Markdown tables and a chart."""

import math
import statistics
from typing import Any

Row = dict[str, Any]


def size_name(shape: tuple[int, ...], window: tuple[int, ...] = ()) -> str:
    return ", ".join(filter(None, ["x".join(map(str, shape)), "/".join(map(str, window))]))


def against(case: str, ms: dict[str, float]) -> Row:
    return {"case": case, "ms": ms["ours"]} | {
        f"vs {k}": t / ms["ours"] for k, t in ms.items() if k != "ours"
    }


def with_mean(rows: list[Row], *, start: int = 0) -> list[Row]:
    """The rows, and then the geometric mean of each ratio from row `start` on."""
    ratios = [column for column in rows[0] if "vs " in column]
    means = {c: math.exp(statistics.fmean(math.log(r[c]) for r in rows[start:])) for c in ratios}
    return [*rows, {"case": "geometric mean", **means}]


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "n/a" if math.isnan(value) else f"{value:.{2 if value < 10 else 1}f}"


def table(rows: list[Row]) -> str:
    columns = list(rows[0])
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)]]
    lines += [[_cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(maxima: list[Row], averages: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    for axes, peer in zip(figure.subplots(1, 2, sharey=True), ("torch", "Flax"), strict=True):
        series = {
            f"max, {t}": [row[f"{t} vs {peer}"] for row in maxima] for t in ("split", "first")
        }
        series["average"] = [row[f"vs {peer}"] for row in averages]
        for i, (label, ratios) in enumerate(series.items()):
            bars = axes.barh(
                [n + 0.27 * (i - 1) for n in range(len(ratios))], ratios, 0.27, label=label
            )
            axes.bar_label(bars, fmt="%.1f", size=7, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel=f"times as fast as {peer}, forward plus backward", xmargin=0.1)
        axes.set_yticks(range(len(maxima)), [row["case"] for row in maxima])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)
