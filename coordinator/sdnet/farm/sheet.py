"""What a farm run leaves beside its pictures: contact sheets, and a manifest as JSON and as a web page.

Entries are streamed, so memory does not grow with the number of pictures.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

from PIL import Image, ImageDraw, ImageFont

from sdnet_proto.storage import write_atomically

MANIFEST_VERSION = 1
PICTURES_A_SHEET = 100
_THUMBNAIL, _CAPTION, _GAP = 192, 32, 8
_SHEET_NAME = re.compile(r"contact-sheet(-\d+)?\.jpg")
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="script-src 'none'; object-src 'none'; base-uri 'none'">
<title>sdnet farm</title>
<style>
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
body { display: grid; gap: 16px; grid-template-columns: repeat(auto-fill, minmax(min(220px, 42vw), 1fr)); margin: 16px }
figure { margin: 0; overflow-wrap: anywhere; content-visibility: auto; contain-intrinsic-size: auto 280px }
img { width: 100%; aspect-ratio: 1; object-fit: contain; border-radius: 6px; background: #8882 }
small { display: block; opacity: .7 }
.error { padding: 12px; border: 1px solid #d44; border-radius: 6px }
</style>
"""


@dataclass(frozen=True)
class Entry:
    """One picture, or one row that failed."""

    line: int
    file: str | None  # relative to the folder
    prompt: str
    seed: int | None
    workers: tuple[str, ...] = ()
    seconds: float | None = None
    error: str | None = None


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "w", encoding="utf-8", errors="replace", newline="\n") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_manifest(folder: Path, entries: Iterable[Entry]) -> Path:
    """Write manifest.json and index.html, and return the first."""
    path = folder / "manifest.json"
    with _replacing(path) as manifest, _replacing(folder / "index.html") as page:
        manifest.write(f'{{"version": {MANIFEST_VERSION}, "pictures": [')
        page.write(_PAGE)
        for index, entry in enumerate(entries):
            manifest.write((",\n" if index else "\n") + json.dumps(asdict(entry), ensure_ascii=False))
            page.write(_figure(entry))
        manifest.write("\n]}\n")
    return path


def _details(entry: Entry) -> str:
    return f"line {entry.line}" + ("" if entry.seed is None else f", seed {entry.seed}")


def _figure(entry: Entry) -> str:
    details = [_details(entry), *entry.workers, *([] if entry.seconds is None else [f"{entry.seconds:.1f} s"])]
    if entry.file is None:
        picture = f'<p class="error">{escape(entry.error or "not drawn")}</p>'
    else:
        link = "./" + quote(entry.file, errors="replace")
        picture = f'<a href="{link}"><img src="{link}" loading="lazy" alt="{escape(entry.prompt[:200])}"></a>'
    caption = f"{escape(entry.prompt)}<small>{escape(', '.join(details))}</small>"
    return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>\n"


def write_contact_sheets(folder: Path, entries: Iterable[Entry]) -> list[Path]:
    """Write contact-sheet.jpg, contact-sheet-2.jpg and so on, and remove those left over from a longer run."""
    drawn = (entry for entry in entries if entry.file is not None)
    paths: list[Path] = []
    while page := list(itertools.islice(drawn, PICTURES_A_SHEET)):
        paths.append(folder / (f"contact-sheet-{len(paths) + 1}.jpg" if paths else "contact-sheet.jpg"))
        encoded = io.BytesIO()
        _sheet(folder, page).save(encoded, "JPEG", quality=88)
        write_atomically(paths[-1], encoded.getvalue())
    for old in folder.glob("contact-sheet*.jpg"):
        if _SHEET_NAME.fullmatch(old.name) and old not in paths:
            old.unlink()
    return paths


def _sheet(folder: Path, entries: Sequence[Entry]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(entries)))
    width, height = _THUMBNAIL + _GAP, _THUMBNAIL + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(entries) / columns) * height + _GAP), "#1b1b1f")
    font = ImageFont.load_default(12)
    for index, entry in enumerate(entries):
        # A cell of its own clips a long caption.
        cell = Image.new("RGB", (_THUMBNAIL, _THUMBNAIL + _CAPTION), "#1b1b1f")
        pen = ImageDraw.Draw(cell)
        try:
            with Image.open(folder / str(entry.file)) as picture:
                scale = _THUMBNAIL / max(picture.size)
                size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
                small = picture.convert("RGB").resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
            cell.paste(small, ((_THUMBNAIL - small.width) // 2, (_THUMBNAIL - small.height) // 2))
        except (OSError, SyntaxError):  # Pillow reports some broken PNGs as SyntaxError
            pen.text((8, _THUMBNAIL // 2), "cannot be read", "#ee7777", font)
        pen.text((0, _THUMBNAIL + 2), " ".join(entry.prompt[:48].split()), "#eeeeee", font)
        pen.text((0, _THUMBNAIL + 17), _details(entry), "#9999a4", font)
        sheet.paste(cell, (_GAP + index % columns * width, _GAP + index // columns * height))
    return sheet
