"""Finds the picture that another was made from. It is worked out from the two files, so it needs no record of its own.

Names only suggest candidates, since many files are called output.png. A start picture must have the very pixels that
the record refers to, and the original of a variation must have all of its other settings.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from sdnet import pictures
from sdnet.library.facts import header_metadata
from sdnet.library.library import Library, PictureFile
from sdnet.migrations.record import migrate_record
from sdnet.options import ADETAILER, UPSCALE
from sdnet.pictures import Metadata, Parameters, PictureError
from sdnet.records import kept_inputs
from sdnet_proto.errors import SdnetError

# Each candidate is decoded, so only the likeliest are tried.
_MOST_CANDIDATES = 20
_MOST_BY_SIZE = 6
# A variation has the first two, and a later release may word the others in another way.
_NOT_COMPARED = ("Variation seed", "Variation seed strength", "Version", "Prompt syntax")


class Source(NamedTuple):
    file: PictureFile
    relation: str  # what the other picture is of this one: variation, upscale, cut-out, repair, inpaint, img2img, edit


def may_have_source(record: Mapping[str, Any] | None) -> bool:
    """It decodes nothing, unlike `source_of`."""
    with suppress(KeyError, TypeError):
        return record is not None and bool(record["pictures"] or "subseed-strength" in record["options"])
    return False


def source_of(library: Library, file: PictureFile) -> Source | None:
    with suppress(SdnetError, KeyError, TypeError, AttributeError, ValueError):  # a record may come from anybody
        metadata = header_metadata(file.path)
        if metadata.record is None:
            return None
        if metadata.record["options"].get("subseed-strength") and (original := _original(library, file, metadata)):
            return Source(original, "variation")
        record = migrate_record(metadata.record, file.path, file.name).content
        inputs = record["pictures"].get("init-img") or record["pictures"].get("ref-image")
        if inputs and (start := _start_picture(library, file, inputs[0])):
            return Source(start, _relation(record))
    return None


def _relation(record: Mapping[str, Any]) -> str:
    options = record["options"]
    if "init-img" not in record["pictures"]:
        return "edit"
    if options.get("mode") == UPSCALE:
        return "cut-out" if options.get("remove-background") and not options.get("upscale-model") else "upscale"
    if options.get("mode") == ADETAILER:
        return "repair"
    return "inpaint" if "mask" in record["pictures"] else "img2img"


def _likeliest(file: PictureFile, candidates: list[PictureFile]) -> Iterator[PictureFile]:
    def rank(other: PictureFile) -> tuple[bool, bool, bool, bool, float]:
        age = file.row.time - other.row.time
        is_elsewhere = other.directory is not file.directory
        return other.row.deleted, other.row.prompt != file.row.prompt, is_elsewhere, age < 0, abs(age)

    others = [each for each in candidates if each.row.content != file.row.content and not each.row.damaged]
    return filter(PictureFile.is_current, sorted(others, key=rank)[:_MOST_CANDIDATES])


def _original(library: Library, file: PictureFile, metadata: Metadata) -> PictureFile | None:
    twins = library.select(lambda scope: library.index.drawn_with(scope, file.row.seed, file.row.prompt))
    # They are many if the picture has many variations, and reading a header is cheap, so all are tried.
    for twin in sorted(twins, key=lambda twin: (twin.row.deleted, twin.directory is not file.directory, twin.row.time)):
        with suppress(PictureError, KeyError, TypeError, AttributeError):
            if twin.is_current() and _is_varied(header_metadata(twin.path), metadata):
                return twin
    return None


def _is_varied(original: Metadata, variation: Metadata) -> bool:
    if original.record is None or variation.record is None or original.record["options"].get("subseed-strength"):
        return False
    if original.record["version"] == variation.record["version"]:
        has_same_files = _fingerprints(original.record) == _fingerprints(variation.record)
    else:  # the first version has no fingerprints to compare
        has_same_files = not original.record["pictures"] and not variation.record["pictures"]
    return has_same_files and _settings(original) == _settings(variation)


def _settings(metadata: Metadata) -> Parameters:
    stated = Parameters.parse(metadata.parameters or "")
    settings = {key: value for key, value in stated.settings.items() if key not in _NOT_COMPARED}
    return Parameters(stated.prompt, stated.negative_prompt, settings)


def _fingerprints(record: Mapping[str, Any]) -> Any:
    """Of the model files and the input pictures, without their names. The first version holds the pictures instead."""
    if record["version"] == 1:
        return record["pictures"]
    listed = record["files"] | record["pictures"]
    return {flag: [entry and entry.get("fingerprint") for entry in entries] for flag, entries in listed.items()}


class _Start(NamedTuple):
    """What is known of a start picture, which the record has as it was fitted to the size that was drawn."""

    size: tuple[int, int]
    fingerprint: str | None
    pixels: bytes | None = None  # their digest, if the picture was kept on this machine or in the record


def _start_picture(library: Library, file: PictureFile, entry: Mapping[str, Any]) -> PictureFile | None:
    index = library.index
    row = file.row
    start = _Start((row.width, row.height), entry["fingerprint"])
    if kept := kept_inputs.read(kept_inputs.PICTURES, start.fingerprint) or base64.b64decode(entry.get("data", "")):
        picture = pictures.read_picture(kept, alpha=True)
        start = _Start(picture.size, start.fingerprint, _digest(picture))
    # The last two find a source that was renamed. An upscale repeats its seed and its prompt.
    for query in (
        lambda scope: index.named(scope, entry["name"]),
        lambda scope: index.drawn_with(scope, row.seed, row.prompt),
        lambda scope: index.latest_of_size(scope, start.size, row.time, _MOST_BY_SIZE),
    ):
        for candidate in _likeliest(file, library.select(query)):
            if _was_start(candidate.path, candidate.row.key, start):
                return candidate
    return None


@lru_cache(maxsize=4096)
def _was_start(path: Path, _key: str, start: _Start) -> bool:
    """The key keeps the cache from answering for a file that has been replaced."""
    with suppress(OSError, PictureError):
        data = path.read_bytes()
        if kept_inputs.fingerprint(data) == start.fingerprint:
            return True
        forms = _as_inputs(pictures.read_picture(data, alpha=True), start.size)
        if start.pixels:
            return start.pixels in map(_digest, forms)
        return any(kept_inputs.image_fingerprint(form) == start.fingerprint for form in forms)
    return False


def _as_inputs(picture: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """The forms that a picture may have in a record."""
    for form in (picture, pictures.flattened(picture)) if picture.mode == "RGBA" else (picture,):
        yield form
        if form.size != size:
            yield from (pictures.resize_picture(form, size, fit) for fit in ("crop", "stretch"))


def _digest(picture: Image.Image) -> bytes:
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()
