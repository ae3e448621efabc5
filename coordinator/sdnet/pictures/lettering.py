"""Writes labels in any script. A line is cut into runs of one font and direction, which is what Pillow draws."""

from __future__ import annotations

import bisect
import itertools
import logging
import os
import re
import unicodedata
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import ImageDraw, ImageFont

log = logging.getLogger(__name__)

_CONJUNCTS = re.compile(
    "[\u0900-\u0dff\u0f00-\u109f\u1780-\u17ff]"
)  # the scripts of India, Tibet, Myanmar and Cambodia
_JOINERS = "\u200c\u200d"
_MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")
_LONGEST = 600  # characters; no label has room for more

# It has Latin, Greek, Cyrillic, Hebrew and Arabic.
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
    """Plain ones first."""
    folders = (Path(os.path.expanduser(os.path.expandvars(folder))) for folder in _FOLDERS)
    files = (path for folder in folders for path in folder.rglob("*") if not _PLACEHOLDERS.search(path.name))
    fonts = {path for path in files if path.suffix.lower() in (".ttf", ".ttc", ".otf", ".otc") and path.is_file()}
    return [str(path) for path in sorted(fonts, key=lambda path: (len(_STYLED.findall(path.name)), path))]


def _has(path: str, character: str) -> bool:
    """FreeType draws the same box for all that a font lacks."""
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
            log.warning(
                "no font on this machine has %s (U+%04X), so labels show such characters by number; "
                "install one that does, such as Noto",
                *(character, ord(character)),
            )
        _failures[block] += 1
    return None


class _Run(NamedTuple):
    text: str
    font: str
    level: int  # odd runs from right to left


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or character in _JOINERS


def _clusters(text: str) -> list[str]:
    """Each letter with the marks that belong to it."""
    clusters: list[str] = []
    for character in text:
        if clusters and _is_mark(character):
            clusters[-1] += character
        else:
            clusters.append(character)
    return clusters


def drawable(text: str) -> str:
    """On one line, with the number of each character that no font has in place of a box."""

    def one(character: str) -> str:
        if character in _JOINERS:
            return character
        if unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f":  # these have no shape
            return ""
        unprintable = unicodedata.category(character) in ("Cc", "Cs")
        return f"[U+{ord(character):04X}]" if unprintable or not font_for(character) else character

    return "".join(map(one, unicodedata.normalize("NFC", " ".join(text.split()))))


def _levels(clusters: list[str]) -> list[int]:
    """Unicode's bidirectional algorithm, without explicit embeddings or paired brackets."""
    kinds = [unicodedata.bidirectional(cluster[0]).replace("AL", "R").replace("AN", "EN") for cluster in clusters]
    base = strong = next((kind for kind in kinds if kind in ("L", "R")), "L")
    sides: list[str | None] = []
    for index, kind in enumerate(kinds):
        if kind in ("CS", "ES") and kinds[index - 1 : index] == kinds[index + 1 : index + 2] == ["EN"]:
            kind = kinds[index] = "EN"
        strong = kind if kind in ("L", "R") else strong
        sides.append(strong if kind in ("L", "R", "EN") else None)
    levels = []
    before = itertools.accumulate(sides, lambda last, side: side or last, initial=base)
    after = list(itertools.accumulate(sides[::-1], lambda last, side: side or last, initial=base))[:0:-1]
    for kind, side, left, right in zip(kinds, sides, before, after, strict=False):
        side = side or (left if left == right else base)
        levels.append((2 if kind == "EN" else 1) if side == "R" else 2 * (base == "R"))
    return levels


def _runs(line: str) -> list[_Run]:
    """From left to right."""
    if line.isascii():
        return [_Run(line, SHIPPED, 0)]
    clusters = _clusters(line)
    fonts = (next((own for each in cluster if (own := _font(each)) != SHIPPED), SHIPPED) for cluster in clusters)
    marked = zip(clusters, fonts, _levels(clusters), strict=True)
    runs = [
        _Run("".join(cluster for cluster, *_ in group), *key)
        for key, group in itertools.groupby(marked, lambda each: each[1:])
    ]
    return _turned(_turned(runs, 2), 1)


def _turned(runs: list[_Run], level: int) -> list[_Run]:
    groups = itertools.groupby(runs, lambda run: run.level >= level)
    return [run for deep, group in groups for run in list(group)[:: -1 if deep else 1]]


def _font(character: str) -> str:
    return SHIPPED if character in _JOINERS else font_for(character) or SHIPPED


@cache
def _arabic_forms() -> dict[tuple[str, str], str]:
    """By letter and by <initial>, <medial>, <final> or <isolated>."""
    forms = {}
    for form in map(chr, (*range(0xFB50, 0xFC00), *range(0xFE80, 0xFEFD))):
        tag, *letters = unicodedata.decomposition(form).split() or [""]
        forms["".join(chr(int(letter, 16)) for letter in letters), tag] = form
    return forms


def _unshaped(text: str) -> str:
    """A right-to-left run for a Pillow without FriBiDi, which neither joins Arabic letters nor turns the line."""
    forms, clusters = _arabic_forms(), _clusters(text)
    letters = [cluster[0] for cluster in clusters]
    links = [(one, "<initial>") in forms and (two, "<final>") in forms for one, two in itertools.pairwise(letters)]
    tags = {(False, True): "<initial>", (True, True): "<medial>", (True, False): "<final>"}
    shaped = [
        forms.get((cluster[0], tags.get(linked, "")), cluster[0]) + cluster[1:]
        for cluster, linked in zip(clusters, itertools.pairwise([False, *links, False]), strict=True)
    ]
    return "".join(shaped[::-1]).translate(_MIRRORED)


@cache
def _warn_of_shaping() -> None:
    log.warning("Pillow finds no FriBiDi library, so labels in Indic scripts have their signs unjoined; install it")


class Lettering:
    """`wrap` and `shortened` give the lines that `width` and `draw` take."""

    def __init__(self, size: int) -> None:
        self.size, self.line_height = size, round(size * 1.3)

    def _pieces(self, line: str) -> list[tuple[str, ImageFont.FreeTypeFont, str | None]]:
        pieces: list[tuple[str, ImageFont.FreeTypeFont, str | None]] = []
        for text, path, level in _runs(line):
            face = font(path, self.size)
            if face.layout_engine == ImageFont.Layout.RAQM:
                pieces.append((text, face, "rtl" if level % 2 else "ltr"))
            else:
                if _CONJUNCTS.search(text):
                    _warn_of_shaping()
                pieces.append((_unshaped(text) if level % 2 else text, face, None))
        return pieces

    def width(self, line: str) -> float:
        return sum(face.getlength(text, direction=direction) for text, face, direction in self._pieces(line))

    def draw(self, pen: ImageDraw.ImageDraw, left: float, top: float, line: str, colour: str) -> None:
        for text, face, direction in self._pieces(line):
            pen.text((left, top + self.size), text, colour, face, "ls", direction=direction)
            left += face.getlength(text, direction=direction)

    def _fitting(self, clusters: list[str], width: float, ending: str = "") -> int:
        """How many of them fit."""
        counts = range(1, min(len(clusters), int(4 * width / self.size) + 1) + 1)
        return bisect.bisect_right(counts, width, key=lambda count: self.width("".join(clusters[:count]) + ending))

    def wrap(self, text: str, width: float, most: int) -> list[str]:
        """At most so many lines, broken between words where there are any."""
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
        """One line, cut in the middle, since file names often differ only at their ends."""
        clusters = _clusters(drawable(text[:_LONGEST]))
        if self.width(line := "".join(clusters)) <= width:
            return line
        end = "…" + "".join(clusters[len(clusters) - self._fitting(clusters[::-1], width * 0.45) :])
        return "".join(clusters[: self._fitting(clusters, width, end)]) + end
