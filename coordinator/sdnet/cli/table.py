"""Aligned columns of text."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet.cli.streams import on_one_line


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[on_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
