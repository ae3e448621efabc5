"""Aligned columns of text."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from other machines, and must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
