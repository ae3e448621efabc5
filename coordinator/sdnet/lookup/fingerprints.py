"""Tells whether a model's file, folder or hub id still holds what a picture was drawn with."""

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
from sdnet.files.errors import ModelError
from sdnet.files.fingerprints import remembered_sha256
from sdnet.files.sources import DEMO, Folder, Settings, open_part, other_taesd_half
from sdnet.options import FileName, Options

# Where a diffusers pipeline has the part that a flag takes from it.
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
    """False for a hub id, and for the built-in model even where a folder has its name."""
    return name != DEMO and os.path.exists(name)


def file_version(name: FileName | None) -> Hashable:
    """Changes when the file does, or a file of the diffusers folder, as a LoRA's does while it is trained."""
    if name is None or not is_local(name):
        return str(name)
    path, stamps = Path(name).absolute(), []
    for file in sorted([*path.glob("*.*"), *path.glob("*/*.*")]) if path.is_dir() else [path]:
        with suppress(OSError):
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(stamps)


class _Contents(NamedTuple):
    files: tuple[Path, ...]
    settings: list[Settings]


class Fingerprints:
    """A file's fingerprint is its SHA-256. A folder's covers the weights and settings that are read from it, and a hub
    id's is the commit that was downloaded."""

    def __init__(self, options: Options) -> None:
        replaced = {
            "unet": options.diffusion_model,
            "transformer": options.diffusion_model,
            "text_encoder": options.llm,
        }
        self._unread = tuple(folder for folder, given in replaced.items() if given)

    def of(self, flag: str, name: str) -> str | None:
        """None if it is not here, or cannot be read. Nothing is downloaded."""
        if not is_local(name):
            reference = hub.Reference.parse(name)
            return hub.cached_commit(reference) if reference else None
        with suppress(ModelError, OSError):
            files, settings = _contents(flag, name, self._unread, file_version(name))
            if os.path.isfile(name):
                files += tuple(filter(os.path.isfile, map(Path(name).with_suffix, (".yaml", ".yml"))))
            digests = [remembered_sha256(file) for file in files]
            if len(digests) == 1 and not settings:
                return digests[0]
            return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()
        return None


def at_commit(name: str, commit: str) -> str:
    """The hub id that gives the files of this commit, whatever the repository holds now."""
    reference = hub.Reference.parse(name)
    if reference is None or hub.cached_commit(reference) == commit:
        return name
    return f"{reference.repository}@{commit}" + (f":{reference.file}" if reference.file else "")


@lru_cache(maxsize=256)
def _contents(flag: str, name: str, unread: tuple[str, ...], _version: Hashable) -> _Contents:
    if flag == "model":
        opened = open_whole(name, unread)
    else:
        opened = open_part(name, "file", _SUBFOLDERS.get(flag, ""))
    if isinstance(opened, Folder):
        sources = list(opened.parts.values())
    else:
        sources = list(filter(None, [opened, other_taesd_half(opened) if flag == "taesd" else None]))
    files = {tensor.path for source in sources for tensor in source.file.tensors.values()}
    settings = [opened.scheduler, opened.index, *(source.settings for source in sources)]
    # These say where and by what a folder was saved.
    meaningful = [
        {key: value for key, value in each.items() if not key.endswith(("_version", "_name_or_path"))}
        for each in settings
    ]
    return _Contents(tuple(sorted(files)), list(filter(None, meaningful)))
