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
_MOST_CANDIDATES = 40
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


def _start_picture(library: Library, file: PictureFile, entry: Mapping[str, Any]) -> PictureFile | None:
    index = library.index
    fingerprint = entry["fingerprint"]
    kept = kept_inputs.read(kept_inputs.PICTURES, fingerprint) or base64.b64decode(entry.get("data", ""))
    # An upscale repeats the seed and the prompt of its source, which finds one that was renamed.
    candidates = library.select(lambda scope: index.named(scope, entry["name"]))
    candidates += library.select(lambda scope: index.drawn_with(scope, file.row.seed, file.row.prompt))
    if not kept:
        return next((each for each in _likeliest(file, candidates) if fingerprint in _traces(each).fingerprints), None)
    start = pictures.read_picture(kept, alpha=True)
    candidates += library.select(lambda scope: index.latest_of_size(scope, start.size, file.row.time, _MOST_BY_SIZE))
    fitting = {each.row.key: each for each in candidates if (each.row.width, each.row.height) == start.size}
    named_first = sorted(_likeliest(file, list(fitting.values())), key=lambda each: each.row.name != entry["name"])
    pixels = _digest(start)
    return next((each for each in named_first if pixels in _traces(each).pixels), None)


class _Traces(NamedTuple):
    """What a picture would have left as an input: with its transparency or laid on white, as a file or as pixels."""

    pixels: frozenset[bytes] = frozenset()
    fingerprints: frozenset[str] = frozenset()


def _traces(file: PictureFile) -> _Traces:
    return _traces_of(file.path, file.row.key)


@lru_cache(maxsize=4096)
def _traces_of(path: Path, _key: str) -> _Traces:
    with suppress(OSError, PictureError):
        data = path.read_bytes()
        picture = pictures.read_picture(data, alpha=True)
        forms = [picture, pictures.flattened(picture)] if picture.mode == "RGBA" else [picture]
        fingerprints = [kept_inputs.fingerprint(data), *(kept_inputs.fingerprint(*_parts(form)) for form in forms)]
        return _Traces(frozenset(map(_digest, forms)), frozenset(fingerprints))
    return _Traces()


def _parts(picture: Image.Image) -> tuple[bytes, bytes]:
    return f"{picture.mode} {picture.size}".encode(), picture.tobytes()


def _digest(picture: Image.Image) -> bytes:
    return hashlib.sha256(b"".join(_parts(picture))).digest()
