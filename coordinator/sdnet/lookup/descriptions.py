"""Describes every file of a models folder, which may hold thousands, without reading what is known already.

Files that have the same tensors, as a trainer's LoRAs do, are described once. Descriptions are also kept on disk,
until the file, a configuration beside it or sdnet's own code changes.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from sdnet.families.describing import FileDescription, describe, described_by, read_description
from sdnet.families.registry import families_from_outside
from sdnet.files import quantisation
from sdnet.files.containers import glance_at
from sdnet.files.errors import ModelError
from sdnet.files.integrity import lasting_stamp, read_record, write_record
from sdnet.files.onnx_files import check_onnx, is_onnx
from sdnet.files.sources import has_standard_name, settings_files_near
from sdnet.lookup.detectors import option_for
from sdnet.lookup.models_folder import DETECTOR
from sdnet.options import flag_of
from sdnet_proto.home import home

VERSION = 1
FILES_KEPT = 100_000
# Trainers write down each run under these prefixes, and only two of those keys tell a file's family.
_TRAINERS_KEYS = ("ss_", "sshs_", "modelspec.", "training_info", "software")
_TELLING_KEYS = ("ss_base_model_version", "modelspec.architecture")


class Descriptions:
    """It serves one listing. Call `save` afterwards."""

    def __init__(self) -> None:
        self._file = home() / "hashes" / f"v{VERSION}" / "descriptions.json"
        self._code = _code_version()
        self._kept: dict[str, object] = {}  # by kind and path: a hash of the stamps, the family and the problem
        match read_record(self._file):
            case {"code": self._code, "files": dict(files)}:
                self._kept = files
        self._has_news = False
        self._by_layout: dict[Hashable, FileDescription] = {}
        self._surroundings: dict[str, str | None] = {}  # by folder

    def of(self, path: str, kind: str) -> FileDescription:
        """`kind` is the one that the file is listed as."""
        if kind == DETECTOR:
            return _describe_detector(path)
        if not os.path.isfile(path) or has_standard_name(os.path.basename(path)):
            return describe(path, kind)  # it is a folder, or one of several files that are read together
        key = f"{kind} {path}"
        folder = os.path.dirname(path)
        if folder not in self._surroundings:
            self._surroundings[folder] = _surroundings_of(folder)
        surroundings = self._surroundings[folder]
        if surroundings is None:
            return describe(path, kind)
        stamp = _stamp_of(path)
        version = _short_hash(f"{stamp} {surroundings}")
        match self._kept.get(key):
            case [kept_version, str(family), str(problem)] if kept_version == version:
                return FileDescription(family, problem)
        try:
            description = self._like_its_twins(path, kind, surroundings)
        except ModelError as error:  # it is not kept, since it may pass, and it may name the file
            return described_by(error, path)
        if stamp:
            self._kept[key] = [version, description.family, description.problem]
            self._has_news = True
        return description

    def save(self) -> None:
        if self._has_news:
            write_record(self._file, {"code": self._code, "files": dict(list(self._kept.items())[-FILES_KEPT:])})

    def _like_its_twins(self, path: str, kind: str, surroundings: str) -> FileDescription:
        header = glance_at(path)
        if header is None:
            return read_description(path, kind)
        telling = [(key, value) for key, value in header.metadata.items() if _may_tell(key)]
        layout = kind, surroundings, header.data_bytes, _short_hash(header.table), _short_hash(repr(telling))
        if layout in self._by_layout:
            return self._by_layout[layout]
        description = read_description(path, kind)
        reads_values = any(sign in header.table for sign in quantisation.SIGNS)  # which a twin need not share
        if not reads_values:
            self._by_layout[layout] = description
        return description


def _describe_detector(path: str) -> FileDescription:
    """A detector has no family, so the option that takes it is given."""
    if not is_onnx(path):
        return FileDescription("", "export it with `yolo export model=FILE format=onnx`")
    try:
        check_onnx(Path(path))
    except ModelError as error:
        return described_by(error, path)
    if option := option_for(path):
        return FileDescription(f"for --{flag_of(option)}")
    return FileDescription("", "sdnet has no use for it")


def _may_tell(key: str) -> bool:
    return key in _TELLING_KEYS or not key.startswith(_TRAINERS_KEYS)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _stamp_of(path: str | Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        return lasting_stamp(os.stat(path))
    return None


def _surroundings_of(folder: str) -> str | None:
    """The stamps of all else that a description of a file in this folder reads. It is None if one is too new."""
    settings = settings_files_near(Path(folder))
    # Whether a configuration applies depends on the other names in the folder.
    stamps = [_stamp_of(path) for path in (*settings, Path(folder))] if settings else []
    return None if None in stamps else repr(stamps)


def _code_version() -> str:
    package = Path(__file__).parents[1]
    sources = sorted(path for folder in ("families", "files", "networks") for path in (package / folder).rglob("*.py"))
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, sources)]
    return _short_hash(repr((stamps, [family.names for family in families_from_outside()])))
