"""Reads and writes a picture's metadata: A1111's "parameters" text, and sdnet's own record."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from sdnet.context import warn
from sdnet.pictures.reading import MAX_INPUT_PIXELS, PictureError, PictureSource, opened

RECORD_KEY = "sdnet"
RECORD_VERSION = 2
MAX_PARAMETERS = 200_000

_NEGATIVE = "Negative prompt:"
_SETTING = re.compile(r'\s*(\w[\w \-/+.()]{0,80}): ?("(?:\\.|[^\\"])*"(?=\s*(?:,|$))|[^,]*)\s*(?:,|$)')


@dataclass(frozen=True)
class Parameters:
    """`str()` gives the text that A1111 and picture sites read. `settings` is like {"Steps": "20", "Seed": "42"}."""

    prompt: str = ""
    negative_prompt: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)  # None is left out; parsed values are all text
    unread: tuple[str, ...] = field(default=(), compare=False)  # the pieces among the settings that could not be parsed

    def __str__(self) -> str:
        lines = [self.prompt]
        if self.negative_prompt:
            lines.append(f"{_NEGATIVE} {self.negative_prompt}")
        lines.append(", ".join(f"{key}: {_quote(value)}" for key, value in self.settings.items() if value is not None))
        return "\n".join(lines).strip()

    @classmethod
    def parse(cls, text: str) -> Parameters:
        if len(text) > MAX_PARAMETERS:
            raise PictureError(
                f"the picture's parameters have {len(text):,} characters; the limit is {MAX_PARAMETERS:,}"
            )
        lines = text.replace("\r\n", "\n").strip().split("\n")
        row = next((i for i in reversed(range(len(lines))) if re.match(r"Steps: \d", lines[i])), len(lines) - 1)
        # Copying from a page wraps the settings. Dynamic Prompts adds its templates below them.
        below = takewhile(lambda line: not line.startswith(("Template:", "Negative Template:")), lines[row + 1 :])
        settings, unread = _settings(", ".join(line.rstrip(", ") for line in (lines[row], *below)))
        if len(settings) >= 3 or "Steps" in settings:
            lines = lines[:row]
        else:
            settings = {}
            unread = []
        cut = next((i for i, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
        prompt = "\n".join(lines[:cut])
        negative = "\n".join(lines[cut:]).removeprefix(_NEGATIVE)
        return cls(prompt.strip(), negative.strip(), settings, tuple(filter(None, unread)))


def _quote(value: Any) -> str:
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:"\r\n]|^\s|\s$|^$', text) else text


def _settings(line: str) -> tuple[dict[str, str], list[str]]:
    settings = dict[str, str]()
    unread = []
    position = 0
    while position < len(line):
        if match := _SETTING.match(line, position):
            value = match[2].strip()
            position = match.end()
            key = match[1].strip()
            if value.startswith(('"', "[", "{")):
                value, position = _structured(line, match.start(2), value, position)
            # stable-diffusion.cpp repeats this one for each text encoder.
            settings[f"{key} {len(settings)}" if key == "TE" and key in settings else key] = value
        else:
            start = position
            position = line.find(",", position) + 1 or len(line)
            unread.append(line[start:position].strip(", "))
    return settings, unread


def _structured(line: str, start: int, value: str, following: int) -> tuple[str, int]:
    """Parse quoted text, or the unquoted JSON that some tools write. Also return where the next setting starts."""
    with suppress(ValueError, RecursionError):
        decoded, end = json.JSONDecoder().raw_decode(value if value[0] == '"' else line[start:])
        if value[0] == '"':
            return decoded if end == len(value) else value, following
        if line[start + end : start + end + 1] in ("", ","):
            return line[start : start + end], start + end + 1
    return value, following


class Metadata(NamedTuple):
    parameters: str | None  # for `Parameters.parse`
    record: dict[str, Any] | None  # with its "version"; None if absent, damaged or from a newer sdnet


def read_metadata(source: PictureSource, *, max_pixels: int = MAX_INPUT_PIXELS) -> Metadata:
    """Read it from a PNG's text chunks, or from the EXIF data of a JPEG or WebP."""
    with opened(source, "picture", max_pixels) as picture:
        if picture.format == "PNG" and "parameters" not in picture.info:
            picture.load()  # text chunks may follow the pixels
        parameters = picture.info.get("parameters")
        record = picture.info.get(RECORD_KEY)
        with suppress(Exception):  # damaged EXIF data says nothing
            exif = picture.getexif()
            record = record or exif.get(ExifTags.Base.ImageDescription, "").partition(f"{RECORD_KEY}:")[2]
            parameters = parameters or _read_comment(exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment])
    return Metadata(str(parameters) if parameters else None, _read_record(record) if record else None)


def read_texts(source: PictureSource) -> dict[str, str]:
    """Return all the text in a picture, by name. ComfyUI's JPEG and WebP files have it in EXIF, as NAME:TEXT."""
    with opened(source, "picture", MAX_INPUT_PIXELS) as picture:
        texts = {key: each for key, each in getattr(picture, "text", {}).items() if isinstance(each, str)}
        with suppress(Exception):  # damaged EXIF data says nothing
            tagged = (each.partition(":") for each in picture.getexif().values() if isinstance(each, str))
            texts = {name.lower() if text else name: text for name, _, text in tagged} | texts
    return texts


def record_text(record: Mapping[str, Any]) -> str:
    return json.dumps({"version": RECORD_VERSION, **record}, separators=(",", ":"))


def _read_record(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
        record: dict[str, Any] = json.loads(text)
        if record["version"] <= RECORD_VERSION:
            return record
    warn("the picture's sdnet record is damaged or from a newer sdnet, so only its A1111 parameters are read")
    return None


def exif_bytes(parameters: str | None, record: Mapping[str, Any] | None) -> bytes:
    exif = Image.Exif()
    if parameters:
        comment = b"UNICODE\0" + parameters.encode("utf-16-be", "replace")
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: comment}
    if record is not None:
        exif[ExifTags.Base.ImageDescription] = f"{RECORD_KEY}:{record_text(record)}"
    return exif.tobytes()


def _read_comment(comment: bytes | str) -> str:
    if isinstance(comment, str):
        return comment
    code, text = comment[:8], comment[8:]
    if code == b"UNICODE\0":  # in either byte order; the settings are ASCII, so the zeros tell which
        return text.decode("utf-16-be" if text[::2].count(0) >= text[1::2].count(0) else "utf-16-le", "replace")
    return (text if code in (b"ASCII\0\0\0", bytes(8)) else comment).decode(errors="replace").strip("\0")
