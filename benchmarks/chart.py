#!/usr/bin/env python3
"""Draws docs/performance.svg from the table of peers in docs/performance.md, so that the figures stand in one place."""

from __future__ import annotations

import re
from html import escape
from itertools import takewhile
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
WIDTH, LEFT, ROW, TOP, UNIT = 760, 270, 24, 52, 100  # UNIT is the length of a bar that equals its peer
AHEAD, BEHIND = "#2f7d5b", "#b5532a"


def seconds(cell: str) -> float:
    match = re.fullmatch(r"([\d.]+) (ms|s)", cell)
    if not match:
        raise ValueError(f"{cell!r} is not a time")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def speedups(page: str) -> list[tuple[str, float]]:
    table = takewhile(bool, page[page.index("| Device | Work |") :].splitlines()[2:])
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in table]
    return [(f"{device}: {work}", seconds(peer) / seconds(ours)) for device, work, ours, peer in rows]


def chart(rows: list[tuple[str, float]]) -> str:
    bottom = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="28" font-size="16">How many times faster sdnet is than diffusers on the same device</text>',
    ]
    for index, (label, ratio) in enumerate(rows):
        y, length = TOP + ROW * index, round(ratio * UNIT)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" fill="{AHEAD if ratio >= 1 else BEHIND}"/>',
            f'<text x="{LEFT + max(length, UNIT) + 6}" y="{y + 14}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">equal</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(speedups(PAGE.read_text("utf-8"))), "utf-8")
