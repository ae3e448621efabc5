"""Finds a font for each character: the one that sdnet ships, or else any on this machine."""

from __future__ import annotations

import logging
import os
import re
import unicodedata
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

log = logging.getLogger(__name__)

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
