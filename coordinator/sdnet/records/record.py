"""Writes and reads a picture's record: its settings, and the bare name and fingerprint of each file that it used.

docs/formats.md describes the format.
"""

from __future__ import annotations

import base64
import json
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from PIL.Image import Image

from sdnet import pictures
from sdnet.context import warn
from sdnet.lookup.files import bare_name, is_built_in, is_read, picture_name, with_files
from sdnet.lookup.fingerprints import Fingerprints, is_local
from sdnet.migrations.record import MigratedRecord, migrate_record
from sdnet.options import (
    DEFAULT_MODEL,
    FIELDS,
    PROMPT_FILE_KINDS,
    PROMPT_OPTIONS,
    FieldKind,
    NamedPicture,
    OptionError,
    Options,
    PictureSource,
    Scope,
    field_names,
    flag_of,
    option_name,
    values,
)
from sdnet.options.serialise import to_json
from sdnet.pictures import PictureError
from sdnet.pictures.writing import encode_losslessly
from sdnet.records import kept_inputs
from sdnet.text import wildcards
from sdnet_proto.errors import error_from

# Pillow refuses to open a PNG with more than 64 MiB of text.
MAX_EMBEDDED_BYTES = 60 << 20
PICTURES = tuple(map(flag_of, field_names(FieldKind.PICTURE)))
PROMPTS = tuple(map(flag_of, PROMPT_OPTIONS))
# The folders that model files are looked up in. A recorded prompt has no wildcards left, so their folder is not kept.
MODEL_FOLDERS = tuple(name for name in field_names(FieldKind.FOLDER) if FIELDS[name].file_kind != "wildcards")
_HUB_ID = re.compile(r"[\w.-]+/.+")
_read_text = values.text(values.MAX_PATH)

# The files for `kept_inputs`, by kind and fingerprint. Each function gives a file's bytes.
PrivateFiles = dict[tuple[str, str], Callable[[], bytes]]


def input_pictures(options: Options) -> dict[str, list[PictureSource | None]]:
    """The input pictures by flag. None stands for a ControlNet that has no picture."""
    return _picture_lists(options.to_dict())


def _picture_lists(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    lists = {}
    for flag in PICTURES:
        value = given.get(flag)
        own = value if isinstance(value, list) else [value]
        if any(picture is not None for picture in own):
            lists[flag] = own
    return lists


class Record:
    """The record of a batch. It is worked out once, when it is first needed, and may be used from any thread.

    `options` are the settled ones, in which each picture is a Pillow image or a file's bytes. `asked` has their names.
    """

    def __init__(self, options: Options, asked: Options) -> None:
        self._options = options
        self._asked = asked
        self._content: dict[str, Any] = {}
        self._private: PrivateFiles = {}
        self._lock = threading.Lock()

    def of(self, seed: int, subseed: int = 0, exact_at: Sequence[int] = ()) -> dict[str, Any]:
        """The JSON for one picture of the batch."""
        self.work_out()
        settings = self._content["options"] | {"seed": seed}
        if "subseed-strength" in settings:
            settings["subseed"] = subseed
        if exact_at and "patches" in settings:
            settings["exact-at"] = list(exact_at)
        return self._content | {"options": dict(sorted(settings.items()))}

    def private_files(self) -> PrivateFiles:
        """The input pictures and the paths, which stay on this machine."""
        self.work_out()
        return self._private

    def keep_inputs(self) -> None:
        files = self.private_files()
        with self._lock:
            kept_inputs.keep(files)

    def work_out(self) -> None:
        """This is slow for a model file that has not been fingerprinted yet, since all of it is read."""
        with self._lock:
            if not self._content:
                self._content = self._worked_out()

    def _worked_out(self) -> dict[str, Any]:
        bare, files, paths = self._list_files()
        given = to_json(bare, scopes=[Scope.PICTURE], store_picture=self._store_picture)
        given["model"] = bare.model  # it is stated even if it is the default, which a release may change
        if bare.controls:  # a record without this is from a release that made no maps
            given["preprocess"] = [unit.preprocess for unit in bare.controls]
        settings = {flag: value for flag, value in given.items() if flag not in PICTURES and is_read(bare, flag)}
        for flag in PROMPTS:
            if flag in settings:
                settings[flag] = wildcards.literal(settings[flag])  # a prompt is recorded as it was drawn
        content: dict[str, Any] = {"options": settings, "files": files}
        if locations := self._store_locations(paths):
            content["locations"] = locations
        return content | {"pictures": self._list_pictures(given)}

    def _list_files(self) -> tuple[Options, dict[str, Any], dict[str, str]]:
        """Return the options with bare names, the files' entries by flag, and the files' paths by fingerprint."""
        options = self._options
        fingerprints = Fingerprints(options)
        files: dict[str, list[dict[str, Any] | None]] = {}
        paths: dict[str, str] = {}

        def add(flag: str, name: str) -> str:
            if not is_read(options, flag):
                return name if name == DEFAULT_MODEL else bare_name(name)  # by that name, it is not read
            if is_built_in(name):
                files.setdefault(flag, []).append(None)
                return name
            entry = _file_entry(name, fingerprints.of(flag, name))
            files.setdefault(flag, []).append(entry)
            if is_local(name):
                paths[entry["fingerprint"] or entry["name"]] = os.path.abspath(name)
            return str(entry["name"])

        bare = with_files(options, add)
        for kind in files.keys() & PROMPT_FILE_KINDS:
            names = [each.name for each in options.prompt_files if each.kind == kind and each.path]
            files[kind] = [(entry or {}) | {"called": name} for entry, name in zip(files[kind], names, strict=True)]
        return bare, {flag: entries for flag, entries in files.items() if any(entries)}, paths

    def _store_locations(self, paths: Mapping[str, str]) -> str | None:
        """Return the fingerprint of the private file that says where the model files and their folders are."""
        folders = {}
        for name in MODEL_FOLDERS:
            if folder := getattr(self._options, name):
                folders[flag_of(name)] = os.path.abspath(folder)
        if not paths and not folders:
            return None
        data = json.dumps({"files": paths, "folders": folders}, sort_keys=True).encode()
        fingerprint = kept_inputs.fingerprint(data)
        self._private[kept_inputs.LOCATIONS, fingerprint] = lambda: data
        return fingerprint

    def _store_picture(self, _field_name: str, picture: Any) -> dict[str, Any]:
        if isinstance(picture, Image):
            fingerprint = kept_inputs.image_fingerprint(picture)
            self._private[kept_inputs.PICTURES, fingerprint] = partial(pictures.encode_picture, picture)
        else:
            fingerprint = kept_inputs.fingerprint(picture)
            self._private[kept_inputs.PICTURES, fingerprint] = lambda: picture
        entry = {"name": "", "fingerprint": fingerprint}
        if self._options.embed_inputs:  # a file is encoded again, so that its EXIF data is left out
            entry["data"] = base64.b64encode(encode_losslessly(pictures.read_raster(picture))).decode()
        return entry

    def _list_pictures(self, given: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Take the pictures' entries from the serialised options, and give each the name that the user knows."""
        lists = _picture_lists(given)
        asked = input_pictures(self._asked)
        entries = []
        for flag, own in lists.items():
            # A lone picture may serve several IP-Adapters, each of which has fitted it in its own way.
            sources = [*asked[flag]] * len(own) if len(asked[flag]) == 1 else asked[flag]
            for entry, source in zip(own, sources, strict=True):
                if entry:
                    entry["name"] = picture_name(source)
                    entries.append(entry)
        if sum(len(entry.get("data", "")) for entry in entries) > MAX_EMBEDDED_BYTES:
            warn("the input pictures are too large to embed, so they are only kept on this machine")
            for entry in entries:
                del entry["data"]
        return lists


def _file_entry(name: str, fingerprint: str | None) -> dict[str, Any]:
    if fingerprint and not is_local(name):
        return {"name": name, "commit": fingerprint}
    entry: dict[str, Any] = {"name": bare_name(name), "fingerprint": fingerprint}
    with suppress(OSError):  # the file may be gone by now
        if os.path.isfile(name):
            entry["bytes"] = os.path.getsize(name)
    return entry


class RecordedFile(NamedTuple):
    """A model file that a picture was drawn with."""

    name: str  # a bare name or a hub id
    fingerprint: str | None = None
    size: int | None = None
    path: str | None = None  # where it was, if this machine knows
    is_hub_id: bool = False
    called: str = ""  # its name in the prompt, for a LoRA tag or a textual inversion

    @classmethod
    def unlisted(cls, name: str) -> RecordedFile:
        """A file that the record names in its options, and has no entry for."""
        if _HUB_ID.fullmatch(name):
            return cls(name, is_hub_id=True)
        return cls(PureWindowsPath(name).name, path=name)


class MissingPicture(NamedTuple):
    """An input picture that is neither in the record nor kept on this machine."""

    name: str


@dataclass
class RecordContents:
    """What a record says, with what this machine has kept for it. Every mapping is keyed by flag."""

    settings: dict[str, Any]  # without pictures and folders
    inputs: dict[str, list[NamedPicture | MissingPicture | None]]  # None is for a ControlNet that has no picture
    files: dict[str, list[RecordedFile | None]]  # in the order of the options; None is for a built-in one
    folders: Mapping[str, str]
    lists_embeddings: bool  # if so, no other textual inversion took part in the picture
    lists_tags: bool  # if so, the LoRA tags in the prompts need no folder


def read_record(record: Mapping[str, Any], picture: PictureSource | None, name: str) -> RecordContents:
    """`picture` holds the record, and messages call it `name`. Pass None if the user gives another init image."""
    try:
        return _contents(migrate_record(record, picture, name))
    except OptionError as error:
        raise error_from(PictureError, error.problem, f"{name} is from a newer sdnet: ") from None
    except (KeyError, TypeError, AttributeError, ValueError):
        raise PictureError(f"the record of how {name} was drawn is damaged") from None


def _contents(migrated: MigratedRecord) -> RecordContents:
    record = migrated.content
    settings = {flag: value for flag, value in record["options"].items() if _may_be_set(flag)}
    locations = json.loads(kept_inputs.read(kept_inputs.LOCATIONS, record.get("locations")) or "{}")
    paths = locations.get("files", {})
    files = {}
    for flag, entries in record["files"].items():
        files[flag] = [_read_file(entry, flag, paths) if entry else None for entry in entries]
    inputs = {}
    for flag in PICTURES:
        if entries := record["pictures"].get(flag):
            inputs[flag] = [_read_picture(entry) if entry else None for entry in entries]
    folders = locations.get("folders", migrated.folders)
    return RecordContents(settings, inputs, files, folders, migrated.lists_embeddings, migrated.lists_tags)


def _may_be_set(flag: str) -> bool:
    """A picture may come from anybody, so it cannot set a folder, an input picture's path or an option of the run."""
    field = FIELDS.get(option_name(flag))
    return (
        field is not None and field.scope is Scope.PICTURE and field.kind not in (FieldKind.PICTURE, FieldKind.FOLDER)
    )


def _read_file(entry: Mapping[str, Any], flag: str, paths: Mapping[str, str]) -> RecordedFile:
    name = _read_text(entry["name"])
    called = _read_text(entry["called"]) if flag in PROMPT_FILE_KINDS else ""
    fingerprint = entry.get("commit") or entry.get("fingerprint")
    fingerprint = _read_text(fingerprint) if fingerprint else None
    if "commit" in entry and _HUB_ID.fullmatch(name):
        return RecordedFile(name, fingerprint, is_hub_id=True, called=called)
    path = paths.get(fingerprint or name)
    return RecordedFile(PureWindowsPath(name).name, fingerprint, entry.get("bytes"), path, called=called)


def _read_picture(entry: Mapping[str, Any]) -> NamedPicture | MissingPicture:
    name = _read_text(entry["name"])
    data = kept_inputs.read(kept_inputs.PICTURES, entry["fingerprint"]) or base64.b64decode(entry.get("data", ""))
    return NamedPicture(data, name) if data else MissingPicture(name)
