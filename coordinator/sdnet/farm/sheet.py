"""What a farm run leaves beside its pictures: contact sheets, and a manifest as JSON and as a web page.

Entries are streamed, so memory does not grow with the number of pictures.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sdnet.farm.ownership import head, is_plain_file, own_name
from sdnet.pictures.reading import PictureError, opened
from sdnet_proto.storage import partial_beside, write_atomically

MANIFEST_VERSION = 1
PICTURES_A_SHEET = 100
_THUMBNAIL, _CAPTION, _GAP = 192, 32, 8
_CELL = (_THUMBNAIL + _GAP, _THUMBNAIL + _CAPTION + _GAP)
_BACKGROUND = (0x1B, 0x1B, 0x1F)
_MANIFEST_START = f'{{"version": {MANIFEST_VERSION}, "pictures": ['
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
    partial = partial_beside(path)
    try:
        with open(partial, "x", encoding="utf-8", errors="replace", newline="\n") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _is_manifest(path: Path) -> bool:
    return head(path, 100).startswith(tuple(f"{_MANIFEST_START}\n{rest}".encode() for rest in ('{"line": ', "]}")))


def _is_page(path: Path) -> bool:
    return head(path).startswith(_PAGE.partition("<style>")[0].encode())


def write_manifest(folder: Path, entries: Iterable[Entry]) -> Path:
    """Write manifest.json and index.html, or other names where those are the user's, and return the first."""
    path = own_name(folder / "manifest.json", _is_manifest)
    with _replacing(path) as manifest, _replacing(own_name(folder / "index.html", _is_page)) as page:
        manifest.write(_MANIFEST_START)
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
    """Write contact-sheet.jpg, contact-sheet-2.jpg and so on, and remove those left over from a longer run.

    Call it before `write_manifest`, since the old manifest tells which sheets without a mark are the farm's.
    """
    earlier = {path for path in folder.glob("*contact-sheet*.jpg") if _is_marked(path)} or _unmarked_sheets(folder)
    drawn = (entry for entry in entries if entry.file is not None)
    paths: list[Path] = []
    while page := list(itertools.islice(drawn, PICTURES_A_SHEET)):
        paths.append(own_name(_sheet_path(folder, len(paths)), earlier.__contains__))
        encoded = io.BytesIO()
        _sheet(folder, page).save(encoded, "JPEG", quality=88, comment=_mark(paths[-1]))
        write_atomically(paths[-1], encoded.getvalue())
    for old in earlier.difference(paths):
        old.unlink(missing_ok=True)
    return paths


def _sheet_path(folder: Path, index: int) -> Path:
    return folder / (f"contact-sheet-{index + 1}.jpg" if index else "contact-sheet.jpg")


def _mark(path: Path) -> bytes:
    """It names the file, so that a copy which the user keeps is theirs."""
    return b"sdnet farm: " + os.fsencode(path.name) + b"\n"


def _is_marked(path: Path) -> bool:
    return _mark(path) in head(path, 300)


def _unmarked_sheets(folder: Path) -> set[Path]:
    """Those of the first release: as many as its manifest calls for, each of the right size and background."""
    manifest, sheets = folder / "manifest.json", set()
    if not _is_manifest(manifest):
        return set()
    with open(manifest, "rb") as lines:
        drawn = sum(b', "file": "' in line[:40] for line in lines)
    for index, first in enumerate(range(0, drawn, PICTURES_A_SHEET)):
        if is_plain_file(path := _sheet_path(folder, index)):
            with suppress(PictureError), opened(path, "sheet") as sheet:
                fits = sheet.size == _grid(min(drawn - first, PICTURES_A_SHEET))[1] and not sheet.getexif()
                if fits and np.abs(np.asarray(sheet.convert("RGB").crop((0, 0, 2, 2)), int) - _BACKGROUND).max() < 48:
                    sheets.add(path)
    return sheets


def _grid(count: int) -> tuple[int, tuple[int, int]]:
    """A sheet's columns, and its size."""
    columns = math.ceil(math.sqrt(count))
    return columns, (columns * _CELL[0] + _GAP, math.ceil(count / columns) * _CELL[1] + _GAP)


def _sheet(folder: Path, entries: Sequence[Entry]) -> Image.Image:
    (columns, whole), (width, height) = _grid(len(entries)), _CELL
    sheet = Image.new("RGB", whole, _BACKGROUND)
    font = ImageFont.load_default(12)
    for index, entry in enumerate(entries):
        # A cell of its own clips a long caption.
        cell = Image.new("RGB", (_THUMBNAIL, _THUMBNAIL + _CAPTION), _BACKGROUND)
        pen = ImageDraw.Draw(cell)
        try:
            with opened(folder / str(entry.file), "picture") as picture:
                scale = _THUMBNAIL / max(picture.size)
                size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
                small = picture.convert("RGB").resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
            cell.paste(small, ((_THUMBNAIL - small.width) // 2, (_THUMBNAIL - small.height) // 2))
        except PictureError:
            pen.text((8, _THUMBNAIL // 2), "cannot be read", "#ee7777", font)
        pen.text((0, _THUMBNAIL + 2), " ".join(entry.prompt[:48].split()), "#eeeeee", font)
        pen.text((0, _THUMBNAIL + 17), _details(entry), "#9999a4", font)
        sheet.paste(cell, (_GAP + index % columns * width, _GAP + index // columns * height))
    return sheet
