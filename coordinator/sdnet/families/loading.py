"""Opens a model's files, and gives them to the family that recognises them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial

from sdnet.families.interface import FileKind, Model, ModelFiles
from sdnet.families.kinds import expect, foreign_pipeline
from sdnet.families.registry import families, what_runs
from sdnet.files.errors import ModelError
from sdnet.files.sources import Folder, Name, Settings, Source, UnsuitableFolder, open_model, open_part
from sdnet.options import DEFAULT_MODEL


def load_model(
    name: Name = DEFAULT_MODEL,
    *,
    vae: Name | None = None,
    taesd: Name | None = None,
    prediction: str | None = None,
    diffusion_model: Name | None = None,
    llm: Name | None = None,
    llm_vision: Name | None = None,
    clip_l: Name | None = None,
    clip_g: Name | None = None,
    quantise: str = "",
) -> Model:
    """Each name is a file, a folder or a hub id, and `name` may be "demo". Raises ModelError.

    With a `diffusion_model`, `name` only lends the parts that are not given, and the default model lends none.
    """
    denoiser = None if diffusion_model is None else open_part(diffusion_model, "denoiser", "transformer unet")
    given = {"unet": denoiser, "transformer": denoiser, "text_encoder": llm}
    skipped = [folder for folder, each in given.items() if each]
    source = denoiser if denoiser and os.fspath(name) == DEFAULT_MODEL else open_whole(name, skipped)
    files = ModelFiles(source, vae, taesd, prediction, denoiser, llm, llm_vision, clip_l, clip_g, quantise)
    for family in families():
        if family.recognises(files):
            return family.load(files)
    if unknown := files.denoiser("transformer"):
        expect(
            unknown.shown, unknown.file, FileKind.DENOISER if denoiser else FileKind.MODEL
        )  # says what else the file is
    raise ModelError(f"{source.shown} is not a model that sdnet knows; {what_runs()}")


def find_companions(name: Name, offered: Iterable[Name]) -> dict[str, str]:
    """Those of the `offered` files that a denoiser's file needs beside it, as arguments of `load_model`."""
    if not os.path.isfile(name):
        return {}
    files, sources = ModelFiles(open_whole(name, ())), []
    family = next((family for family in families() if family.recognises(files)), None)
    if family is None or not family.signs:
        return {}
    for each in offered:
        with suppress(ModelError):
            sources.append(open_part(each, "file", ""))
    return {field: source.shown for field, source in family.companions(files, sources).items()}


def image_encoder_for(adapter: Name, offered: Iterable[Name]) -> str | None:
    """The first of the `offered` files and folders that suits an IP-Adapter. One that cannot run raises ModelError."""
    source, sources = open_part(adapter, "IP-Adapter", ""), []
    for each in offered:
        with suppress(ModelError):
            sources.append(open_part(each, "image encoder", "image_encoder"))
    found = next(filter(None, (family.image_encoder_for(source, sources) for family in families())), None)
    return found.shown if found else None


def open_whole(name: Name, skipped: Collection[str]) -> Source | Folder:
    try:
        return open_model(name, partial(_folder_parts, skipped))
    except ModelError as problem:
        if os.fspath(name) != DEFAULT_MODEL:
            raise
        raise ModelError(
            f"the default model cannot be had: {problem}. "
            "Give a model that you have with -m FILE, or try the built-in one with -m demo"
        ) from None


def _folder_parts(skipped: Collection[str], folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
    parts = next(filter(None, (family.folder_parts(folders, index) for family in families())), {})
    if not parts and index is not None:
        raise UnsuitableFolder(
            f"is {foreign_pipeline(index, folders)}, an architecture that sdnet lacks; {what_runs()}"
        )
    return {folder: needed for folder, needed in parts.items() if folder not in skipped} or parts
