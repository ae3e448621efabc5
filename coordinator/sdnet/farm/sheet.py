"""A farm's contact sheets. Entries are streamed, so memory does not grow with the number of pictures."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sdnet.farm.manifest import Entry, is_manifest
from sdnet.farm.ownership import head, is_plain_file, own_name
from sdnet.pictures.lettering import Lettering
from sdnet.pictures.reading import PictureError, opened
from sdnet_proto.storage import write_atomically

PICTURES_A_SHEET = 100
_THUMBNAIL, _GAP = 256, 10
_PROMPT_LINES, _VARIED_LINES = 2, 8
_BACKGROUND = (0x1B, 0x1B, 0x1F)
_PROMPT, _VARIED, _FAINT, _ERROR = "#eeeeee", "#ffd479", "#a8a8b3", "#ee7777"
_FONT = Lettering(12)


def earlier_sheets(folder: Path) -> set[Path]:
    """Call it before `write_manifest`, since the old manifest tells which sheets without a mark are the farm's."""
    return {path for path in folder.glob("*contact-sheet*.jpg") if _is_marked(path)} or _unmarked_sheets(folder)


def write_contact_sheets(folder: Path, entries: Iterable[Entry], earlier: set[Path]) -> list[Path]:
    """Write contact-sheet.jpg, contact-sheet-2.jpg and so on, and remove those left over from a longer run."""
    drawn = (entry for entry in entries if entry.file is not None and not entry.grid)
    paths: list[Path] = []
    while page := list(itertools.islice(drawn, PICTURES_A_SHEET)):
        paths.append(own_name(_sheet_path(folder, len(paths)), earlier.__contains__))
        encoded = io.BytesIO()
        _sheet(folder, page).save(encoded, "JPEG", quality=88, subsampling=0, comment=_mark(paths[-1]))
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
    if not is_manifest(manifest):
        return set()
    with open(manifest, "rb") as lines:
        drawn = sum(b', "file": "' in line[:40] for line in lines)
    for index, first in enumerate(range(0, drawn, PICTURES_A_SHEET)):
        if is_plain_file(path := _sheet_path(folder, index)):
            with suppress(PictureError), opened(path, "sheet") as sheet:
                fits = sheet.size == _unmarked_size(min(drawn - first, PICTURES_A_SHEET)) and not sheet.getexif()
                if fits and np.abs(np.asarray(sheet.convert("RGB").crop((0, 0, 2, 2)), int) - _BACKGROUND).max() < 48:
                    sheets.add(path)
    return sheets


def _unmarked_size(count: int) -> tuple[int, int]:
    columns = math.ceil(math.sqrt(count))
    return columns * 200 + 8, math.ceil(count / columns) * 232 + 8


def _telling_parts(prompts: Sequence[str]) -> list[str]:
    """A prompt that begins as another does is shown from where the two part, which the caption might not reach."""
    ordered = sorted({tuple(prompt.split()) for prompt in prompts})
    shared = dict.fromkeys(ordered, 0)
    for pair in itertools.pairwise(ordered):
        count = sum(1 for _ in itertools.takewhile(lambda words: words[0] == words[1], zip(*pair, strict=False)))
        shared |= {words: max(shared[words], count) for words in pair}
    parts = []
    for words in (tuple(prompt.split()) for prompt in prompts):
        hidden = len(_FONT.wrap(" ".join(words[: shared[words] + 2]), _THUMBNAIL, _PROMPT_LINES + 1)) > _PROMPT_LINES
        parts.append(" ".join(("…", *words[shared[words] - 2 :]) if hidden and shared[words] > 2 else words))
    return parts


def _caption(entry: Entry, prompt: str) -> list[tuple[str, str]]:
    """Its lines, each with a colour."""
    varied = [line for text in entry.differences for line in _FONT.wrap(text, _THUMBNAIL, 2)]
    if len(varied) > _VARIED_LINES:
        varied = _FONT.wrap(", ".join(sorted(entry.differences, key=len)), _THUMBNAIL, _VARIED_LINES)
    return [
        *((line, _PROMPT) for line in _FONT.wrap(prompt, _THUMBNAIL, _PROMPT_LINES)),
        *((line, _VARIED) for line in varied),
        *((_FONT.shortened(text, _THUMBNAIL), _FAINT) for text in (str(entry.file), entry.origin)),
    ]


def _sheet(folder: Path, entries: Sequence[Entry]) -> Image.Image:
    captions = list(map(_caption, entries, _telling_parts([entry.prompt for entry in entries])))
    columns = math.ceil(math.sqrt(len(entries)))
    longest = (max(map(len, captions[first : first + columns])) for first in range(0, len(entries), columns))
    tops = list(
        itertools.accumulate((_THUMBNAIL + lines * _FONT.line_height + 2 * _GAP for lines in longest), initial=_GAP)
    )
    sheet = Image.new("RGB", (columns * (_THUMBNAIL + _GAP) + _GAP, tops[-1]), _BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    for index, (entry, caption) in enumerate(zip(entries, captions, strict=True)):
        left, top = _GAP + index % columns * (_THUMBNAIL + _GAP), tops[index // columns]
        try:
            with opened(folder / str(entry.file), "picture") as picture:
                scale = _THUMBNAIL / max(picture.size)
                size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
                small = picture.convert("RGB").resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
            sheet.paste(small, (left + (_THUMBNAIL - small.width) // 2, top + (_THUMBNAIL - small.height) // 2))
        except PictureError:
            _FONT.draw(pen, left + _GAP, top + _THUMBNAIL // 2, "cannot be read", _ERROR)
        for number, (line, colour) in enumerate(caption):
            _FONT.draw(pen, left, top + _THUMBNAIL + 3 + number * _FONT.line_height, line, colour)
    return sheet
