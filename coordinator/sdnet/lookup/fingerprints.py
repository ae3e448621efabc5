"""Tells whether a model's file, folder or hub id has changed: quickly by its times, or surely by its fingerprint."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sdnet.families.loading import open_whole
from sdnet.files import hub
from sdnet.files.addresses import HubReference
from sdnet.files.errors import ModelError
from sdnet.files.integrity import remembered_sha256
from sdnet.files.onnx_files import is_onnx
from sdnet.files.sources import DEMO, Folder, Settings, open_part, other_taesd_half
from sdnet.options import FileName, Options, flag_of

# The subfolders of a diffusers pipeline in which each flag's part is looked for.
_SUBFOLDERS = {
    "diffusion-model": "transformer unet",
    "llm": "text_encoder",
    "llm-vision": "text_encoder",
    "clip-l": "text_encoder",
    "clip-g": "text_encoder_2",
    "vae": "vae",
    "taesd": "vae",
    "control-net": "controlnet",
    "clip-vision": "image_encoder models/image_encoder sdxl_models/image_encoder",
}


def is_local(name: FileName) -> bool:
    """Whether the name is a path on this machine. The demo model is not, even if a folder has its name."""
    return name != DEMO and os.path.exists(name)


def file_version(name: FileName | None) -> Hashable:
    """A cache key that changes whenever the file, or a file in the diffusers folder, is written or replaced."""
    if name is None or not is_local(name):
        return str(name)
    path = Path(name).absolute()
    files = sorted([*path.glob("*.*"), *path.glob("*/*.*")]) if path.is_dir() else [path]
    stamps = []
    for file in files:
        with suppress(OSError):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(stamps)


class _FilesAndSettings(NamedTuple):
    files: tuple[Path, ...]
    settings: list[Settings]


class Fingerprints:
    """The fingerprints of the model files of one set of options.

    A file's fingerprint is its SHA-256. A folder's covers the weights and settings that are read from it, and a hub
    id's is the commit that was downloaded.
    """

    def __init__(self, options: Options) -> None:
        # These parts of a diffusers folder are not read if another option replaces them.
        replaced = {
            "unet": options.diffusion_model,
            "transformer": options.diffusion_model,
            "text_encoder": options.llm,
        }
        self._unread = tuple(folder for folder, given in replaced.items() if given)

    def of(self, flag: str, name: str) -> str | None:
        """The result is None if the file is not here or cannot be read. Nothing is downloaded."""
        if not is_local(name):
            reference = HubReference.parse(name)
            return hub.cached_commit(reference) if reference else None
        with suppress(ModelError, OSError):
            if is_onnx(name):
                return remembered_sha256(Path(name))
            files, settings = _contents(flag_of(flag), name, self._unread, file_version(name))
            if os.path.isfile(name):
                configs = (Path(name).with_suffix(suffix) for suffix in (".yaml", ".yml"))
                files += tuple(filter(os.path.isfile, configs))
            digests = [remembered_sha256(file) for file in files]
            if len(digests) == 1 and not settings:
                return digests[0]
            return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()
        return None


def at_commit(name: str, commit: str) -> str:
    """The hub id that gives the files of this commit, whatever the repository holds now."""
    reference = HubReference.parse(name)
    if reference is None or hub.cached_commit(reference) == commit:
        return name
    return f"{reference.repository}@{commit}" + (f":{reference.file}" if reference.file else "")


@lru_cache(maxsize=256)
def _contents(flag: str, name: str, unread: tuple[str, ...], _version: Hashable) -> _FilesAndSettings:
    subfolders = _SUBFOLDERS.get(flag, "")
    opened = open_whole(name, unread) if flag == "model" else open_part(name, "file", subfolders)
    if isinstance(opened, Folder):
        sources = list(opened.parts.values())
    else:
        sources = [opened]
        if flag == "taesd" and (other_half := other_taesd_half(opened)):
            sources.append(other_half)
    files = {tensor.path for source in sources for tensor in source.file.tensors.values()}
    stated = [opened.scheduler, opened.index, *(source.settings for source in sources)]
    settings = [each for each in map(_without_provenance, stated) if each]
    return _FilesAndSettings(tuple(sorted(files)), settings)


def _without_provenance(settings: Settings) -> Settings:
    """Leave out the keys that only say where a folder was saved, and by which version of a library."""
    return {key: value for key, value in settings.items() if not key.endswith(("_version", "_name_or_path"))}
