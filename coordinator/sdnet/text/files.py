"""Finds the files that a prompt can name, which are LoRAs and textual inversions."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from sdnet.files.containers import open_tensors
from sdnet.files.errors import ModelError
from sdnet.options.values import shown
from sdnet.text.syntax import PromptError
from sdnet_proto.errors import Flag

# Where one name comes in several formats, the earliest here is taken.
SUFFIXES = (".safetensors", ".gguf", ".ckpt", ".pt", ".pth", ".bin")

_FOUND: ContextVar[dict[Hashable, Any]] = ContextVar("found")

T = TypeVar("T")


@contextmanager
def listing_once() -> Iterator[None]:
    """Inside this block each folder is listed once, and not again for each tag of each picture's prompt."""
    token = _FOUND.set({})
    try:
        yield
    finally:
        _FOUND.reset(token)


def _remembered(function: Callable[..., T]) -> Callable[..., T]:
    @wraps(function)
    def remembered(*arguments: Hashable) -> T:
        found = _FOUND.get({})
        if (key := (function, arguments)) not in found:
            found[key] = function(*arguments)
        return found[key]

    return remembered


@_remembered
def named_files(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """Index the weight files below `folder` by their relative path without the suffix, the shallowest first."""
    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # people link folders to each other, sometimes in a ring
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]
    files: dict[str, Path] = {}
    for path in sorted(found, key=lambda path: (len(path.parts), SUFFIXES.index(path.suffix.lower()), path)):
        files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
    return files


def existing_folder(folder: str | os.PathLike[str], field: str) -> str | os.PathLike[str]:
    """Check the folder that was given in the option `field`, such as "embd_dir"."""
    if not os.path.isdir(folder):
        raise PromptError(Flag(field), f" {os.fspath(folder)} is not a folder")
    return folder


@_remembered
def find_lora(name: str, *folders: str | os.PathLike[str] | None) -> Path:
    """Find the file for <lora:name>, in any letter case and any subfolder. No name can lead out of `folders`."""
    if not any(folders):
        raise PromptError(
            f"the prompt names the LoRA {shown(name)}",
            field="prompt",
            remedy="put it in a LoRA folder inside the models folder, or take the tag out of the prompt",
            usage="give the folder that holds it as --lora-model-dir, or the one above that as --models-dir",
        )
    listings = [named_files(existing_folder(folder, "lora_model_dir")) for folder in folders if folder]
    files = [entry for listing in listings for entry in listing.items()]
    wanted = name.replace("\\", "/")
    if wanted.lower().endswith(SUFFIXES):
        wanted = wanted.rpartition(".")[0]
    for fold in (str, str.casefold):
        for known, path in files:
            if fold(wanted) in (fold(known), fold(path.stem)):
                return path
    trained = [path for _, path in files if trained_name(path).casefold() == name.casefold()]
    if len(trained) > 1:
        stems = " and ".join(path.stem for path in trained[:4])
        cause = f"the LoRAs {stems} were all trained as {shown(name)}"
        raise PromptError(cause, field="prompt", remedy="write the file's name in the tag")
    if trained:
        return trained[0]
    close = difflib.get_close_matches(wanted[:200], [PurePosixPath(known).name for known, _ in files], n=3)
    hint = f"did you mean {' or '.join(close)}?" if close else "put its file there, or take the tag out of the prompt"
    raise PromptError(f"the LoRA folder has no {shown(name)}", field="prompt", remedy=hint)


def trained_name(path: Path) -> str:
    """Return the name that a LoRA's trainer recorded, which A1111 puts in prompts. It is empty if there is none."""
    try:
        return _trained_name(path, path.stat().st_mtime_ns) if path.suffix.lower() == ".safetensors" else ""
    except (OSError, ModelError):  # one damaged file must not hide the others
        return ""


@lru_cache(maxsize=1 << 14)
def _trained_name(path: Path, modified: int) -> str:
    return open_tensors(path).metadata.get("ss_output_name", "")
