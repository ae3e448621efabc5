#!/usr/bin/env python3
"""Draws docs/performance.svg from the whole pictures in docs/performance.md, so that the figures stand in one place.

It takes every table whose first five columns are these. Further columns are ignored.

    | Device | Picture | sdnet | Peer | The peer is |
    | --- | --- | --- | --- | --- |
    | CUDA | klein 4B, Q4_0 | 280 ms | 1.42 s | diffusers, compiled |
"""

from __future__ import annotations

import re
from html import escape
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
HEADER = "| Device | Picture | sdnet | Peer | The peer is |"
WIDTH, LEFT, LONGEST, ROW, TOP = 860, 270, 280, 24, 52
AHEAD, BEHIND = "#2f7d5b", "#b5532a"


class Bar(NamedTuple):
    label: str
    speedup: float
    peer: str


def seconds(cell: str) -> float:
    match = re.fullmatch(r"([\d.,]+) (ms|s)", cell)
    if not match:
        raise ValueError(f"{cell!r} is not a time")
    return float(match[1].replace(",", "")) / (1000 if match[2] == "ms" else 1)


def bars_in(page: str) -> list[Bar]:
    bars = []
    for table in page.split(HEADER)[1:]:
        for line in takewhile(bool, table.splitlines()[2:]):
            device, picture, ours, theirs, peer = (cell.strip() for cell in line.split("|")[1:6])
            bars.append(Bar(f"{device}: {picture}", seconds(theirs) / seconds(ours), peer))
    if not bars:
        raise ValueError(f"{PAGE} has no table that starts with {HEADER}")
    return bars


def chart(bars: list[Bar]) -> str:
    bottom = TOP + ROW * len(bars)
    unit = round(LONGEST / max(1, *(bar.speedup for bar in bars)))  # the length of a bar that equals its peer
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="28" font-size="16">How many times as fast as its peer sdnet draws a whole picture</text>',
    ]
    for index, (label, speedup, peer) in enumerate(bars):
        y, length = TOP + ROW * index, round(speedup * unit)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" fill="{AHEAD if speedup >= 1 else BEHIND}"/>',
            f'<text x="{LEFT + max(length, unit) + 6}" y="{y + 14}">{speedup:.2f}x '
            f'<tspan fill="#666">{escape(peer)}</tspan></text>',
        ]
    parts += [
        f'<path d="M{LEFT + unit} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{LEFT + unit}" y="{bottom + 16}" text-anchor="middle">equal</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(bars_in(PAGE.read_text("utf-8"))), "utf-8")
