"""Rows of text as a table. The first row holds the headings."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(rows: Rows, alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (zip(row, alignments, widths, strict=True) for row in rows)
    return "\n".join("  ".join(f"{c:{a}{w}}" for c, a, w in line).rstrip() for line in lines)


def as_html(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
