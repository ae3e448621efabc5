"""Finds the files that a prompt can name, which are LoRAs and textual inversions."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar

from sdnet.files.containers import glance_at, open_tensors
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
def named_paths(
    folder: str | os.PathLike[str], skipped: frozenset[str] = frozenset(), suffixes: tuple[str, ...] = SUFFIXES
) -> dict[str, str]:
    """Index the weight files below `folder` by their relative path without the suffix, the shallowest first.

    `skipped` has subfolders of `folder`, in lower case. Paths are text, since a `Path` costs more than finding a file.
    """
    ranks = {suffix[1:]: rank for rank, suffix in enumerate(suffixes)}
    found = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # people link folders to each other, sometimes in a ring
            folders.clear()
            continue
        visited.add(real)
        parts = Path(parent).relative_to(folder).parts
        folders[:] = sorted(name for name in folders if name[0] != "." and (parts or name.lower() not in skipped))
        name_start = "".join(f"{part}/" for part in parts)
        path_start = os.path.join(parent, "")
        for name in names:
            stem, _, suffix = name.rpartition(".")
            if stem and name[0] != "." and (rank := ranks.get(suffix.lower())) is not None:
                found.append((len(parts), rank, parts, name, name_start + stem, path_start + name))
    paths: dict[str, str] = {}
    for _, _, _, _, known, path in sorted(found):
        paths.setdefault(known, path)
    return paths


@_remembered
def named_files(folder: str | os.PathLike[str]) -> dict[str, Path]:
    return {known: Path(path) for known, path in named_paths(folder).items()}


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
    listings = [named_paths(existing_folder(folder, "lora_model_dir")) for folder in folders if folder]
    files = [entry for listing in listings for entry in listing.items()]
    wanted = name.replace("\\", "/")
    if wanted.lower().endswith(SUFFIXES):
        wanted = wanted.rpartition(".")[0]
    for fold in (str, str.casefold):
        folded = fold(wanted)
        for known, path in files:
            if folded in (fold(known), fold(known.rpartition("/")[2])):
                return Path(path)
    trained = [Path(path) for _, path in files if trained_name(path).casefold() == name.casefold() and _opens(path)]
    if len(trained) > 1:
        stems = " and ".join(path.stem for path in trained[:4])
        cause = f"the LoRAs {stems} were all trained as {shown(name)}"
        raise PromptError(cause, field="prompt", remedy="write the file's name in the tag")
    if trained:
        return trained[0]
    close = difflib.get_close_matches(wanted[:200], [known.rpartition("/")[2] for known, _ in files], n=3)
    hint = f"did you mean {' or '.join(close)}?" if close else "put its file there, or take the tag out of the prompt"
    raise PromptError(f"the LoRA folder has no {shown(name)}", field="prompt", remedy=hint)


def _opens(path: str) -> bool:
    """A damaged copy must not hide the whole file."""
    try:
        open_tensors(Path(path))
    except ModelError:
        return False
    return True


def trained_name(path: str | os.PathLike[str]) -> str:
    """Return the name that a LoRA's trainer recorded, which A1111 puts in prompts. It is empty if there is none."""
    name = os.fspath(path)
    try:
        return _trained_name(name, os.stat(name).st_mtime_ns) if name.lower().endswith(".safetensors") else ""
    except OSError:
        return ""


@lru_cache(maxsize=1 << 16)
def _trained_name(path: str, modified: int) -> str:
    header = glance_at(path)
    return header.metadata.get("ss_output_name", "") if header else ""
