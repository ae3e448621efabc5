"""Lays out the pictures of a grid (`--vary`), labelled with the values that they were drawn with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw

from sdnet.pictures.lettering import Lettering
from sdnet.pictures.reading import flattened
from sdnet.pictures.regions import Size

MAX_SIDE = 8192
MAX_PIXELS = 4096 * 4096
LONGEST_ROW = 6  # a single axis with more values is wrapped
_NARROWEST = 128  # a cell keeps room for its label, however small the pictures
_LINES = 4  # of one label
_PAPER, _INK, _BAND = "#ffffff", "#18181b", "#e9e9ed"


class _GridLayout:
    """Places panels of equal cells. Each panel has a title, and headings for its columns and rows."""

    def __init__(self, headings: Sequence[Sequence[str]], largest: Size, scale: float) -> None:
        if len(headings) == 1 and len(headings[0]) > LONGEST_ROW:
            headings = [[""], [""], *headings]
        columns, rows, *others = headings if len(headings) > 1 else [*headings, [""]]
        titles = ["\n".join(each[::-1]) for each in itertools.product(*others[::-1])]
        width = max(round(max(largest[0], _NARROWEST) * scale), 1)
        self.cell = width, max(round(largest[1] * scale), 1)
        self.font = Lettering(max(min(max(width // 18, 13), width // 6, 96), 6))
        self.gap = max(width // 48, 2)
        line = self.font.line_height
        self.step = width + self.gap, self.cell[1] + self.gap
        self.margin = max(2 * self.gap, line // 2)

        self.columns = [self._lines(text, width, _LINES) for text in columns]
        self.rows = [self._lines(text, max(width, 9 * line), min(self.step[1] // line, _LINES) or 1) for text in rows]
        widest = max((self.font.width(text) for lines in self.rows for text in lines), default=0)
        self.left = math.ceil(widest) + self.margin if widest else 0
        inner = len(columns) * self.step[0] - self.gap
        self.titles = [self._lines(text, inner, _LINES) for text in titles]
        self.title_height, heading_height = (max(map(len, each)) * line for each in (self.titles, self.columns))
        self.top = self.title_height + heading_height + self.gap * (2 if self.title_height and heading_height else 1)
        self.panel = self.left + inner + self.margin, self.top + len(rows) * self.step[1] - self.gap + self.margin
        self.across = min(range(1, len(titles) + 1), key=self._shape_penalty)
        self.size = self._size(self.across)

    def _lines(self, text: str, width: float, most: int) -> list[str]:
        parts = text.splitlines()
        return [line for part in parts for line in self.font.wrap(part, width, max(most // len(parts), 1))]

    def _size(self, across: int) -> Size:
        return across * self.panel[0] + self.margin, math.ceil(len(self.titles) / across) * self.panel[1] + self.margin

    def _shape_penalty(self, across: int) -> float:
        """The penalty is least for a grid that is a little wider than it is high, and has few empty places."""
        width, height = self._size(across)
        return abs(math.log(width / height / 1.3)) + 3 * (-len(self.titles) % across) / len(self.titles)

    def corner(self, panel: int) -> Size:
        return self.margin + panel % self.across * self.panel[0], self.margin + panel // self.across * self.panel[1]

    def place(self, index: int) -> Size:
        panel, within = divmod(index, len(self.columns) * len(self.rows))
        left, top = self.corner(panel)
        row, column = divmod(within, len(self.columns))
        return left + self.left + column * self.step[0], top + self.top + row * self.step[1]

    def centre(self, pen: ImageDraw.ImageDraw, lines: Sequence[str], x: float, y: float) -> None:
        """Write lines centred on a point."""
        for number, line in enumerate(lines):
            top = y + (number - len(lines) / 2) * self.font.line_height
            self.font.draw(pen, x - self.font.width(line) / 2, top, line, _INK)

    def label(self, pen: ImageDraw.ImageDraw) -> None:
        for panel, title in enumerate(self.titles):
            left, top = self.corner(panel)
            first = panel * len(self.columns) * len(self.rows)
            if title and self.columns[0]:  # a band shows how far the title holds
                pen.rectangle((left, top, left + self.panel[0] - self.margin - 1, top + self.title_height), _BAND)
            self.centre(pen, title, left + (self.left + self.panel[0] - self.margin) / 2, top + self.title_height / 2)
            for column, lines in enumerate(self.columns):
                x, y = self.place(first + column)
                self.centre(pen, lines, x + self.cell[0] / 2, y - self.gap - len(lines) * self.font.line_height / 2)
            for row, lines in enumerate(self.rows):
                y = self.place(first + row * len(self.columns))[1]
                self.centre(pen, lines, left + (self.left - self.margin) / 2, y + self.cell[1] / 2)


def _scaled(picture: Image.Image, size: Size, scale: float) -> Image.Image:
    wanted = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
    return picture.resize(wanted, Image.Resampling.LANCZOS, reducing_gap=3)


def labelled_grid(images: Iterable[Image.Image], headings: Sequence[Sequence[str]]) -> Image.Image:
    """`headings` are those of the columns, of the rows, and of any further axes, which make panels.

    The pictures come in reading order, one at a time, and all are scaled alike so that their sizes can be compared.
    """
    count = math.prod(map(len, headings))
    kept, sizes = [], []
    for image in images:
        share = math.sqrt(MAX_PIXELS / count / (image.width * image.height))
        kept.append(_scaled(flattened(image), image.size, min(share, 1)))
        sizes.append(image.size)
    largest = (max(width for width, _ in sizes), max(height for _, height in sizes))
    scale = 1.0
    while True:
        layout = _GridLayout(headings, largest, scale)
        room = min(MAX_SIDE / max(layout.size), math.sqrt(MAX_PIXELS / math.prod(layout.size)))
        if room >= 1 or max(layout.cell) <= 2:
            break
        scale *= min(room, 0.98)

    grid = Image.new("RGB", layout.size, _PAPER)
    pen = ImageDraw.Draw(grid)
    width, height = layout.cell
    layout.label(pen)
    for index, image, size in zip(range(count), kept, sizes, strict=True):
        left, top = layout.place(index)
        small = _scaled(image, size, scale)
        grid.paste(small, (left + (width - small.width) // 2, top + (height - small.height) // 2))
    return grid if room >= 1 else _scaled(grid, grid.size, room * 0.999)  # the labels alone were too large
