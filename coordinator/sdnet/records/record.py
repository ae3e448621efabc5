"""Writes a picture's record: its settings, and the bare name and fingerprint of each file that it was drawn from.

docs/formats.md describes the format, and `recorded.py` reads it.
"""

from __future__ import annotations

import base64
import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from PIL.Image import Image

from sdnet import pictures
from sdnet.lookup.files import bare_name, is_built_in, is_read, with_files
from sdnet.lookup.fingerprints import Fingerprints, is_local
from sdnet.option_parts import NamedPicture, flag_of
from sdnet.options import PROMPT_OPTIONS, Options, PictureSource, option_name
from sdnet.pictures.writing import encode_losslessly
from sdnet.records import kept_inputs
from sdnet.text import wildcards

log = logging.getLogger(__name__)

# Pillow refuses to open a PNG with more than 64 MiB of text.
MAX_EMBEDDED_BYTES = 60 << 20
PICTURES = ("init-img", "mask", "control-image", "ref-image", "ip-adapter-image")
PROMPTS = tuple(map(flag_of, PROMPT_OPTIONS))  # recorded as they were drawn, so nothing in them is a wildcard
FOLDERS = ("models-dir", "lora-model-dir", "embd-dir")
# These belong to one run. They are not written, and a picture from elsewhere may not set them.
UNRECORDED = (
    *("output", "place", "split", "failover", "no_failover", "batch_count", "disable_image_metadata", "embed_inputs"),
    *("vary", "wildcards_dir", "upscalers_dir", "prompt_files"),
)

PrivateFiles = dict[tuple[str, str], Callable[[], bytes]]


def input_pictures(options: Options) -> dict[str, list[PictureSource | None]]:
    """By flag. A ControlNet may have none."""
    found: dict[str, list[PictureSource | None]] = {
        "init-img": [options.init_img],
        "mask": [options.mask],
        "control-image": [unit.image for unit in options.controls],
        "ref-image": list(options.ref_image),
        "ip-adapter-image": list(options.ip_adapter_image),
    }
    return {flag: each for flag, each in found.items() if any(picture is not None for picture in each)}


class Record:
    """Of a batch. It is worked out when first needed, and once. Thread-safe.

    `options` are as they were settled, with each picture as a Pillow image or a file's bytes. `asked` has their names.
    """

    def __init__(self, options: Options, asked: Options) -> None:
        self._options, self._asked = options, asked
        self._content: dict[str, Any] = {}
        self._private: PrivateFiles = {}
        self._lock = threading.Lock()

    def of(self, seed: int, subseed: int = 0) -> dict[str, Any]:
        self.work_out()
        settings = self._content["options"] | {"seed": seed}
        if "subseed-strength" in settings:
            settings["subseed"] = subseed
        return self._content | {"options": dict(sorted(settings.items()))}

    def private_files(self) -> PrivateFiles:
        """What belongs in `kept_inputs`."""
        self.work_out()
        return self._private

    def keep_inputs(self) -> None:
        files = self.private_files()
        with self._lock:
            kept_inputs.keep(files)

    def work_out(self) -> None:
        """The first call for a new model file reads all of it."""
        with self._lock:
            if not self._content:
                self._content = self._with_files() | self._with_pictures()

    def _with_files(self) -> dict[str, Any]:
        options, fingerprints = self._options, Fingerprints(self._options)
        files: dict[str, list[dict[str, Any] | None]] = {}
        paths: dict[str, str] = {}

        def listed(flag: str, name: str) -> str:
            if not is_read(options, flag):
                return bare_name(name)
            entry = None if is_built_in(name) else _file_entry(name, fingerprints.of(flag, name))
            files.setdefault(flag, []).append(entry)
            if entry and is_local(name):
                paths[entry["fingerprint"] or entry["name"]] = os.path.abspath(name)
            return entry["name"] if entry else name

        bare = replace(with_files(options, listed), seed=0)
        given = bare.to_dict() | {"model": bare.model}  # also where it is the default, which a release may change
        for kind in dict.fromkeys(each.kind for each in options.prompt_files if each.path):
            names = [each.name for each in options.prompt_files if each.kind == kind and each.path]
            files[kind] = [(entry or {}) | {"called": name} for entry, name in zip(files[kind], names, strict=True)]
        given |= {flag: wildcards.literal(str(given[flag])) for flag in PROMPTS if flag in given}
        folders = {flag: os.path.abspath(given[flag]) for flag in FOLDERS if flag in given}
        settings = {
            flag: value
            for flag, value in given.items()
            if flag not in (*PICTURES, *FOLDERS) and option_name(flag) not in UNRECORDED and is_read(options, flag)
        }
        content: dict[str, Any] = {"options": settings, "files": {flag: own for flag, own in files.items() if any(own)}}
        if paths or folders:
            locations = json.dumps({"files": paths, "folders": folders}, sort_keys=True).encode()
            content["locations"] = kept_inputs.fingerprint(locations)
            self._private[kept_inputs.LOCATIONS, content["locations"]] = lambda: locations
        return content

    def _with_pictures(self) -> dict[str, Any]:
        asked = input_pictures(self._asked)
        found = {
            flag: [
                picture and self._picture_entry(picture, source)
                for picture, source in zip(own, asked[flag], strict=True)
            ]
            for flag, own in input_pictures(self._options).items()
        }
        entries = [entry for own in found.values() for entry in own if entry]
        if sum(len(entry.get("data", "")) for entry in entries) > MAX_EMBEDDED_BYTES:
            log.warning("the input pictures are too large to embed, so they are only kept on this machine")
            for entry in entries:
                del entry["data"]
        return {"pictures": found}

    def _picture_entry(self, picture: Any, source: PictureSource | None) -> dict[str, Any]:
        if isinstance(picture, Image):
            fingerprint = kept_inputs.fingerprint(f"{picture.mode} {picture.size}".encode(), picture.tobytes())
            self._private[kept_inputs.PICTURES, fingerprint] = partial(pictures.encode_picture, picture)
        else:
            fingerprint = kept_inputs.fingerprint(picture)
            self._private[kept_inputs.PICTURES, fingerprint] = lambda: picture
        entry = {"name": _picture_name(source), "fingerprint": fingerprint}
        if self._options.embed_inputs:  # a file is encoded again, which leaves its EXIF data behind
            entry["data"] = base64.b64encode(encode_losslessly(pictures.read_raster(picture))).decode()
        return entry


def _file_entry(name: str, fingerprint: str | None) -> dict[str, Any]:
    if fingerprint and not is_local(name):
        return {"name": name, "commit": fingerprint}
    entry: dict[str, Any] = {"name": bare_name(name), "fingerprint": fingerprint}
    with suppress(OSError):  # it may be gone by now
        entry |= {"bytes": os.path.getsize(name)} if os.path.isfile(name) else {}
    return entry


def _picture_name(source: PictureSource | None) -> str:
    name = source.name if isinstance(source, NamedPicture) else source
    return bare_name(name) if name and isinstance(name, str) else ""
