"""What the index keeps about a file. It comes from the header and the two ends, so no pixel is decoded."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, PngImagePlugin

from sdnet.context import Context
from sdnet.foreign import comfyui
from sdnet.library.marks import content_id, is_farm_folder
from sdnet.pictures import Metadata, Parameters, PictureError, read_metadata
from sdnet.pictures.metadata import RECORD_KEY
from sdnet.pictures.reading import opened
from sdnet_proto.sizes import KIB, MIB

# The server names its pictures by the date, the time and the seed.
SERVERS_NAME = re.compile(r"(\d{8})-(\d\d)(\d\d)(\d\d)-(\d{6})-\d{1,20}(?:_\d{1,9})?\.png", re.ASCII)
_SHEETS_NAME = re.compile(r"contact-sheet(-\d+)?\.jpg")
_TAIL_BYTES = 16 * KIB
_PNG_TEXT = re.compile(rb"tEXt|iTXt|zTXt")
_JPEG_END = b"\xff\xd9"
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap the sides
_indexing = Context()  # one for all files, so that a warning reaches the log only once


@dataclass
class Facts:
    content: str = ""  # see `content_id`; it is empty if the file cannot be read
    prompt: str = ""
    model: str = ""
    seed: str = ""
    width: int = 0
    height: int = 0
    has_record: bool = False
    is_contact_sheet: bool = False
    damaged: bool = True


def time_of(name: str, status: os.stat_result) -> float:
    """When a picture was made. A name from the server says it, and outlasts a copy that loses the file's own time."""
    if match := SERVERS_NAME.fullmatch(name):
        day, hours, minutes, seconds, microseconds = map(int, match.groups())
        # After the clock has gone back, a name may count on to a 60th second.
        clock = timedelta(hours=hours, minutes=minutes, seconds=seconds, microseconds=microseconds)
        with suppress(ValueError, OverflowError, OSError):
            return (datetime(day // 10_000, day // 100 % 100, day % 100) + clock).timestamp()
    return status.st_mtime


def read_facts(path: str) -> Facts:
    """A damaged file gives as much as can be read of it."""
    facts = Facts()
    with suppress(OSError, PictureError), open(path, "rb") as file:
        facts.content = content_id(file)
        with opened(path, "picture") as picture:
            _describe(facts, picture, _metadata(picture, file))
            facts.is_contact_sheet = _is_contact_sheet(Path(path), picture, facts)
            facts.damaged = not _is_whole(picture, file)
    return facts


def header_metadata(path: str | os.PathLike[str]) -> Metadata:
    """As `read_metadata`, which decodes a PNG to reach the text after its pixels."""
    with opened(path, "picture") as picture, open(path, "rb") as file:
        return _metadata(picture, file)


def _metadata(picture: Image.Image, file: BinaryIO) -> Metadata:
    if picture.format == "PNG":
        if "parameters" not in picture.info and _PNG_TEXT.search(_tail(file)):
            picture.info.update(_png_texts(file))
        # Without these, the pixels would be decoded in search of them.
        picture.info.setdefault("parameters", "")
        picture.info.setdefault("exif", b"")
    with _indexing.active():
        return read_metadata(picture)


def _png_texts(file: BinaryIO) -> dict[str, str]:
    """ImageMagick, for one, moves the text behind the pixels."""
    stream = PngImagePlugin.PngStream(file)
    file.seek(8)
    with suppress(Exception):  # the file's end, or a damaged chunk
        while True:
            kind, start, length = stream.read()
            if _PNG_TEXT.fullmatch(kind):
                stream.call(kind, start, length)
            file.seek(start + length + 4)
    return dict(stream.im_text)


def _describe(facts: Facts, picture: Image.Image, metadata: Metadata) -> None:
    facts.width, facts.height = _upright_size(picture)
    facts.has_record = metadata.record is not None or RECORD_KEY in picture.info
    with suppress(PictureError):
        stated = Parameters.parse(metadata.parameters or "")
        facts.prompt = stated.prompt
        facts.model = stated.settings.get("Model", "")
        facts.seed = stated.settings.get("Seed", "")
    if not metadata.parameters and (workflow := picture.info.get("prompt")):
        with suppress(Exception), _indexing.active():  # a workflow that sdnet cannot follow is found by name and date
            given = comfyui.translate(json.loads(workflow)).given
            facts.prompt = str(given.get("prompt", ""))
            facts.model = os.path.splitext(given.get("diffusion-model") or given.get("model") or "")[0]
            facts.seed = str(given.get("seed", ""))


def _is_contact_sheet(path: Path, picture: Image.Image, facts: Facts) -> bool:
    """A farm marks its sheets with a comment. Those of the first releases have only their names."""
    if picture.format != "JPEG" or facts.has_record:
        return False
    is_marked = picture.info.get("comment", b"").startswith(b"sdnet farm: ")
    return bool(is_marked or (_SHEETS_NAME.fullmatch(path.name) and is_farm_folder(path.parent)))


def _upright_size(picture: Image.Image) -> tuple[int, int]:
    with suppress(Exception):  # damaged EXIF data is common, and viewers ignore it
        if picture.info.get("exif") and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED:
            return picture.height, picture.width
    return picture.size


def _tail(file: BinaryIO) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return file.read()


def _is_whole(picture: Image.Image, file: BinaryIO) -> bool:
    """Whether the file has its end. Pillow does not even open a WebP file that lacks it."""
    if picture.format == "PNG":
        return b"IEND\xaeB`\x82" in _tail(file)
    if picture.format not in ("JPEG", "MPO") or _tail(file).endswith(_JPEG_END):
        return True
    # Phones append a video. The search starts after the header, whose own small picture has an end too.
    file.seek(sum(len(segment) + 4 for _, segment in getattr(picture, "applist", ())))
    last = b""
    while piece := file.read(MIB):
        if _JPEG_END in last + piece:
            return True
        last = piece[-1:]
    return False
