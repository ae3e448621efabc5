"""Opens a model's files, and gives them to the family that recognises them."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

from sdnet.families.interface import Model, ModelFiles
from sdnet.families.kinds import Kind, expect, foreign_pipeline
from sdnet.families.registry import families, what_runs
from sdnet.files.errors import ModelError
from sdnet.files.progress import Progress, silent
from sdnet.files.sources import Folder, Name, Settings, Source, Unsuitable, open_model
from sdnet.options import DEFAULT_MODEL


def load_model(
    name: Name = DEFAULT_MODEL,
    *,
    vae: Name | None = None,
    taesd: Name | None = None,
    prediction: str | None = None,
    progress: Progress = silent,
) -> Model:
    """Each name is a file, a folder or a hub id, and `name` may be "demo". Raises ModelError."""
    files = ModelFiles(source := _open(name, progress), vae, taesd, prediction)
    for family in families():
        if family.recognises(files):
            return family.load(files, progress)
    if isinstance(source, Source):
        expect(source.shown, source.file, Kind.MODEL)  # says what else the file is
    raise ModelError(f"{source.shown} is not a model that sdnet knows; {what_runs()}")


def _open(name: Name, progress: Progress) -> Source | Folder:
    try:
        return open_model(name, _folder_parts, progress)
    except ModelError as problem:
        if os.fspath(name) != DEFAULT_MODEL:
            raise
        raise ModelError(
            f"the default model cannot be had: {problem}. "
            "Give a model that you have with -m FILE, or try the built-in one with -m demo"
        ) from None


def _folder_parts(folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
    parts = next(filter(None, (family.folder_parts(folders, index) for family in families())), {})
    if not parts and index is not None:
        raise Unsuitable(f"is {foreign_pipeline(index, folders)}, an architecture that sdnet lacks; {what_runs()}")
    return parts
