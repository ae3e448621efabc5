"""Writes the labels of grids and contact sheets, in any script that some font on this machine has.

Pillow lays the text out: with Raqm where it finds the FriBiDi library, and otherwise with its basic layout, which
neither joins letters nor writes from right to left. It draws one font at a time, so a line is cut into runs by font.
"""

from __future__ import annotations

import bisect
import os
import re
import unicodedata
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageDraw, ImageFont

from sdnet.context import warn

# These are Hebrew, Arabic and their neighbours, and the scripts of India, Tibet, Myanmar and Cambodia.
_NEEDS_RAQM = re.compile("[\u0590-\u0dff\u0f00-\u109f\u1780-\u17ff]")
_JOINERS = "\u200c\u200d"
_LONGEST = 600  # characters; no label has room for more

# The font that sdnet ships has Latin, Greek, Cyrillic, Hebrew and Arabic.
SHIPPED = str(Path(__file__).parents[1] / "data" / "fonts" / "DejaVuSans.ttf")
_FOLDERS = (
    *("$XDG_DATA_HOME/fonts", "~/.local/share/fonts", "~/.fonts", "/usr/share/fonts", "/usr/local/share/fonts"),
    *("/system/fonts", "/product/fonts", "$PREFIX/share/fonts"),  # Android and Termux
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("$WINDIR/Fonts", "$LOCALAPPDATA/Microsoft/Windows/Fonts"),
)
_PLACEHOLDERS = re.compile(r"last.?resort|blank|notdef", re.IGNORECASE)  # these claim every character, and draw none
_STYLED = re.compile(r"bold|italic|oblique|light|thin|black|medium|condensed|mono|(?<!sans)serif", re.IGNORECASE)
_NO_CHARACTER = "\U0010ffff"
_SEARCHES_A_BLOCK = 4  # a search opens every font, and a script that is missing would cost one for each letter

_found: list[str] = []
_failures = Counter[int]()


@lru_cache(64)
def font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@cache
def system_fonts() -> list[str]:
    """List the fonts on this machine, the plain styles first."""
    folders = (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in _FOLDERS)
    files = (path for folder in folders for path in folder.rglob("*") if not _PLACEHOLDERS.search(path.name))
    fonts = {path for path in files if path.suffix.lower() in (".ttf", ".ttc", ".otf", ".otc") and path.is_file()}
    return [str(path) for path in sorted(fonts, key=lambda path: (len(_STYLED.findall(path.name)), path))]


def _has(path: str, character: str) -> bool:
    """Whether a font has a character. FreeType draws the same box for every character that a font lacks."""
    try:
        face = font(path, 16)
        drawn, box = face.getmask(character), face.getmask(_NO_CHARACTER)
    except (OSError, ValueError):  # damaged, or made of bitmaps in other sizes
        return False
    # Before a mark that stands alone, shaping adds a dotted circle, and the box then looks different.
    if unicodedata.category(character)[0] == "M" and drawn.size == face.getmask(f"\u25cc{_NO_CHARACTER}").size:
        return False
    return drawn.getbbox() is not None and (drawn.size, bytes(drawn)) != (box.size, bytes(box))


@lru_cache(1 << 16)
def font_for(character: str) -> str | None:
    """Return the path of a font that has the character, or None if this machine has none."""
    if character.isascii():
        return SHIPPED
    if known := next((path for path in (SHIPPED, *_found) if _has(path, character)), None):
        return known
    block = ord(character) >> 8
    if _failures[block] < _SEARCHES_A_BLOCK:
        if path := next((path for path in system_fonts() if _has(path, character)), None):
            _found.append(path)
            return path
        if not _failures.total():
            warn(
                f"no font on this machine has {character} (U+{ord(character):04X}), so labels show such characters by "
                "number",
                remedy="install one that does, such as Noto",
            )
        _failures[block] += 1
    return None


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or character in _JOINERS


def _clusters(text: str) -> list[str]:
    """Split the text into letters, each with the marks that belong to it."""
    clusters: list[str] = []
    for character in text:
        if clusters and _is_mark(character):
            clusters[-1] += character
        else:
            clusters.append(character)
    return clusters


def drawable(text: str) -> str:
    """Put the text on one line, and write the number of each character that no font has, in place of a box."""

    def one(character: str) -> str:
        if character in _JOINERS:
            return character
        if unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f":  # these have no shape
            return ""
        unprintable = unicodedata.category(character) in ("Cc", "Cs")
        return f"[U+{ord(character):04X}]" if unprintable or not font_for(character) else character

    return "".join(map(one, unicodedata.normalize("NFC", " ".join(text.split()))))


def _font_runs(line: str) -> list[tuple[str, str]]:
    """Cut a line into runs of text, each with the path of its font."""
    if line.isascii():
        return [(line, SHIPPED)]
    runs: list[tuple[str, str]] = []
    for cluster in _clusters(line):
        fonts = (font_for(character) for character in cluster if character not in _JOINERS)
        path = next((path for path in fonts if path and path != SHIPPED), SHIPPED)
        if runs and (path == runs[-1][1] or cluster == " "):
            runs[-1] = (runs[-1][0] + cluster, runs[-1][1])
        else:
            runs.append((cluster, path))
    return runs


def _starts_right_to_left(line: str) -> bool:
    directions = (unicodedata.bidirectional(character) for character in line)
    return next((each for each in directions if each in ("L", "R", "AL")), "L") != "L"


@cache
def _warn_of_basic_layout() -> None:
    warn(
        "Pillow finds no FriBiDi library, so labels in Arabic, Hebrew and Indic scripts are unjoined and run from "
        "left to right",
        remedy="install FriBiDi on the machine that runs sdnet",
    )


class Lettering:
    """Text of one size. `wrap` and `shortened` give the lines that `width` and `draw` take."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.line_height = round(size * 1.3)

    def _pieces(self, line: str) -> list[tuple[str, ImageFont.FreeTypeFont, str | None]]:
        """Return the runs from left to right, each with its font and with the direction to pass to Pillow."""
        runs = [(text, font(path, self.size)) for text, path in _font_runs(line)]
        if font(SHIPPED, self.size).layout_engine != ImageFont.Layout.RAQM:
            return [(text, face, None) for text, face in runs]
        if _starts_right_to_left(line):
            return [(text, face, "rtl") for text, face in reversed(runs)]
        return [(text, face, "ltr") for text, face in runs]

    def width(self, line: str) -> float:
        return sum(face.getlength(text, direction=direction) for text, face, direction in self._pieces(line))

    def draw(self, pen: ImageDraw.ImageDraw, left: float, top: float, line: str, colour: str) -> None:
        if font(SHIPPED, self.size).layout_engine != ImageFont.Layout.RAQM and _NEEDS_RAQM.search(line):
            _warn_of_basic_layout()
        for text, face, direction in self._pieces(line):
            pen.text((left, top + self.size), text, colour, face, "ls", direction=direction)
            left += face.getlength(text, direction=direction)

    def _fitting(self, clusters: list[str], width: float, ending: str = "") -> int:
        """Return how many of the clusters fit in `width`, together with `ending`."""
        counts = range(1, min(len(clusters), int(4 * width / self.size) + 1) + 1)
        return bisect.bisect_right(counts, width, key=lambda count: self.width("".join(clusters[:count]) + ending))

    def wrap(self, text: str, width: float, most: int) -> list[str]:
        """Break the text into `most` lines or fewer, between words where there are any."""
        lines: list[str] = []
        rest = _clusters(drawable(text[:_LONGEST]))
        while rest:
            count = max(self._fitting(rest, width), 1)
            if count < len(rest) and len(lines) == most - 1:
                return [*lines, "".join(rest[: self._fitting(rest, width, "…")]).rstrip() + "…"]
            if count < len(rest):
                breaks = (at for at in range(count, count // 3, -1) if rest[at] == " " or rest[at - 1] in "-_/")
                count = next(breaks, count)
            lines.append("".join(rest[:count]).rstrip())
            rest = rest[count + (rest[count : count + 1] == [" "]) :]
        return lines

    def shortened(self, text: str, width: float) -> str:
        """Shorten the text to one line by cutting its middle, since file names often differ only at their ends."""
        clusters = _clusters(drawable(text[:_LONGEST]))
        if self.width(line := "".join(clusters)) <= width:
            return line
        end = "…" + "".join(clusters[len(clusters) - self._fitting(clusters[::-1], width * 0.45) :])
        return "".join(clusters[: self._fitting(clusters, width, end)]) + end
