"""Draws a farm's contact sheets. Entries are streamed, so that memory stays flat."""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageDraw

from sdnet.farm.manifest import ManifestEntry, is_manifest
from sdnet.farm.ownership import head, own_name
from sdnet.migrations.journal import unmarked_contact_sheets
from sdnet.pictures.lettering import Lettering
from sdnet.pictures.reading import PictureError, opened
from sdnet_proto.storage import write_atomically

PICTURES_A_SHEET = 100
_THUMBNAIL = 256
_COMMENT_END = 300  # a sheet's JPEG comment lies within these first bytes
_GAP = 10
_PROMPT_LINES = 2
_VARIED_LINES = 8
_COLUMN_LINES = 2
_BACKGROUND = (0x1B, 0x1B, 0x1F)
_BEHIND_CUT_OUTS = "#808084"
_COLUMN = "#9fd0ff"
_PROMPT = "#eeeeee"
_VARIED = "#ffd479"
_FAINT = "#a8a8b3"
_ERROR = "#ee7777"
_FONT = Lettering(12)


def earlier_sheets(folder: Path) -> set[Path]:
    """The sheets that earlier runs wrote. Call it before `write_manifest`, since it may need the old manifest."""
    marked = {path for path in folder.glob("*contact-sheet*.jpg") if _is_marked(path)}
    manifest = folder / "manifest.json"
    if marked or not is_manifest(manifest):
        return marked
    return unmarked_contact_sheets(manifest)


def write_contact_sheets(folder: Path, entries: Iterable[ManifestEntry], earlier: set[Path]) -> list[Path]:
    """Write contact-sheet.jpg, contact-sheet-2.jpg and so on, and remove those left over from a longer run."""
    drawn = (entry for entry in entries if entry.file is not None and not entry.grid)
    paths: list[Path] = []
    while page := list(itertools.islice(drawn, PICTURES_A_SHEET)):
        paths.append(own_name(_sheet_path(folder, len(paths)), earlier.__contains__))
        comment = _mark(paths[-1]) + _fingerprint(folder, page)
        if comment not in head(paths[-1], _COMMENT_END):
            encoded = io.BytesIO()
            _sheet(folder, page).save(encoded, "JPEG", quality=88, subsampling=0, comment=comment)
            write_atomically(paths[-1], encoded.getvalue())
    for old in earlier.difference(paths):
        old.unlink(missing_ok=True)
    return paths


def _sheet_path(folder: Path, index: int) -> Path:
    return folder / (f"contact-sheet-{index + 1}.jpg" if index else "contact-sheet.jpg")


def _mark(path: Path) -> bytes:
    """A sheet's JPEG comment. It names the file, so that a renamed copy counts as the user's."""
    return b"sdnet farm: " + os.fsencode(path.name) + b"\n"


def _is_marked(path: Path) -> bool:
    return _mark(path) in head(path, _COMMENT_END)


def _fingerprint(folder: Path, entries: Sequence[ManifestEntry]) -> bytes:
    """It changes with all that a sheet shows, so that redrawing a few pictures leaves the other sheets alone."""
    digest = hashlib.sha256()
    for entry in entries:
        digest.update(ascii((entry.file, entry.prompt, entry.origin, entry.differences, entry.columns)).encode())
        with suppress(OSError):
            status = (folder / str(entry.file)).stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:32].encode()


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    """How many words the two have in common at their start."""
    for count, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return count
    return min(len(first), len(second))


def _distinctive_parts(prompts: Sequence[str]) -> list[str]:
    """If the caption would not reach the place where a prompt parts from a similar one, it begins near that place."""
    split = [tuple(prompt.split()) for prompt in prompts]
    shared = dict.fromkeys(split, 0)
    for first, second in itertools.pairwise(sorted(shared)):
        count = _common_length(first, second)
        shared[first] = max(shared[first], count)
        shared[second] = count
    parts = []
    for words in split:
        count = shared[words]
        lines = _FONT.wrap(" ".join(words[: count + 2]), _THUMBNAIL, _PROMPT_LINES + 1)
        if count > 2 and len(lines) > _PROMPT_LINES:
            parts.append("… " + " ".join(words[count - 2 :]))
        else:
            parts.append(" ".join(words))
    return parts


def _caption(entry: ManifestEntry, prompt: str) -> list[tuple[str, str]]:
    """The lines under a thumbnail, each with its colour."""
    varied = [line for text in entry.differences for line in _FONT.wrap(text, _THUMBNAIL, 2)]
    if len(varied) > _VARIED_LINES:
        varied = _FONT.wrap(", ".join(sorted(entry.differences, key=len)), _THUMBNAIL, _VARIED_LINES)
    told = f"{prompt} {entry.file}"
    untold = replace(entry, columns={heading: cell for heading, cell in entry.columns.items() if cell not in told})
    return [
        *((line, _PROMPT) for line in _FONT.wrap(prompt, _THUMBNAIL, _PROMPT_LINES)),
        *((line, _VARIED) for line in varied),
        *((_FONT.shortened(text, _THUMBNAIL), _COLUMN) for text in untold.column_captions[:_COLUMN_LINES]),
        *((_FONT.shortened(text, _THUMBNAIL), _FAINT) for text in (str(entry.file), entry.origin)),
    ]


def _thumbnail(path: Path) -> Image.Image:
    with opened(path, "picture") as picture:
        scale = _THUMBNAIL / max(picture.size)
        size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
        picture.draft(None, (2 * size[0], 2 * size[1]))  # A JPEG is then decoded at a fraction of its size.
        mode = "RGBA" if picture.has_transparency_data else "RGB"
        small = picture.convert(mode).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    return Image.alpha_composite(Image.new(mode, size, _BEHIND_CUT_OUTS), small) if mode == "RGBA" else small


def _sheet(folder: Path, entries: Sequence[ManifestEntry]) -> Image.Image:
    prompts = _distinctive_parts([entry.prompt for entry in entries])
    captions = list(map(_caption, entries, prompts))
    columns = math.ceil(math.sqrt(len(entries)))
    tops = [_GAP]
    for first in range(0, len(entries), columns):
        lines = max(map(len, captions[first : first + columns]))
        tops.append(tops[-1] + _THUMBNAIL + lines * _FONT.line_height + 2 * _GAP)
    sheet = Image.new("RGB", (columns * (_THUMBNAIL + _GAP) + _GAP, tops[-1]), _BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    for index, (entry, caption) in enumerate(zip(entries, captions, strict=True)):
        row, column = divmod(index, columns)
        left = _GAP + column * (_THUMBNAIL + _GAP)
        top = tops[row]
        try:
            small = _thumbnail(folder / str(entry.file))
            sheet.paste(small, (left + (_THUMBNAIL - small.width) // 2, top + (_THUMBNAIL - small.height) // 2))
        except PictureError:
            _FONT.draw(pen, left + _GAP, top + _THUMBNAIL // 2, "cannot be read", _ERROR)
        for number, (line, colour) in enumerate(caption):
            _FONT.draw(pen, left, top + _THUMBNAIL + 3 + number * _FONT.line_height, line, colour)
    return sheet
