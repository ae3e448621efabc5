"""Opens a model's files, and gives them to the family that recognises them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from sdnet.context import Context, active_context
from sdnet.families.interface import Family, FileKind, Model, ModelFiles
from sdnet.families.kinds import expect, foreign_pipeline
from sdnet.families.registry import families, what_runs
from sdnet.files.addresses import HubReference
from sdnet.files.errors import ModelError, about_option
from sdnet.files.listings import Listing, RemoteFile
from sdnet.files.sources import (
    Folder,
    Name,
    Settings,
    Source,
    UnsuitableFolder,
    files_to_download,
    is_cached,
    open_model,
    open_part,
)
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
    """Load a model, or raise ModelError. Each name is a file, a folder or a hub id, and `name` may be "demo".

    With a `diffusion_model`, `name` only supplies the parts that are not given, and the default model supplies none.
    """
    with about_option("diffusion_model"):
        denoiser = None if diffusion_model is None else open_part(diffusion_model, "denoiser", "transformer unet")
    given = {"unet": denoiser, "transformer": denoiser, "text_encoder": llm}
    skipped = [folder for folder, each in given.items() if each]
    with about_option("model"):
        source = denoiser if denoiser and os.fspath(name) == DEFAULT_MODEL else open_whole(name, skipped)
    files = ModelFiles(source, vae, taesd, prediction, denoiser, llm, llm_vision, clip_l, clip_g, quantise)
    with about_option("diffusion_model" if denoiser else "model"):
        for family in families():
            if family.recognises(files):
                return family.load(files)
        if unknown := files.denoiser("transformer"):  # `expect` raises an error that says what else the file is
            expect(unknown.shown, unknown.file, FileKind.DENOISER if denoiser else FileKind.MODEL)
        raise ModelError(f"{source.shown} is not a model that sdnet knows", remedy=what_runs())


@contextmanager
def without_progress() -> Iterator[None]:
    """Look through files that the user did not ask for, without progress bars or warnings on the request."""
    with Context(cancellation=active_context().cancellation).active():
        yield


def _family_with_companions(files: ModelFiles) -> Family | None:
    family = next((family for family in families() if family.recognises(files)), None)
    return family if family and family.signs else None


@without_progress()
def takes_companions(name: Name) -> bool:
    """Whether the file is of a family whose denoisers may come without their encoder and VAE."""
    return _family_with_companions(ModelFiles(open_whole(name, ()))) is not None


@without_progress()
def find_companions(name: Name, offered: Iterable[Name]) -> dict[str, str]:
    """Pick the encoder and the VAE that a lone denoiser needs from `offered`, as arguments of `load_model`."""
    if not os.path.isfile(name):
        return {}
    files = ModelFiles(open_whole(name, ()))
    sources = []
    family = _family_with_companions(files)
    if family is None:
        return {}
    for each in offered:
        with suppress(ModelError):
            sources.append(open_part(each, "file", ""))
    return {field: source.shown for field, source in family.companions(files, sources).items()}


@without_progress()
def image_encoder_for(adapter: Name, offered: Iterable[Name]) -> str | None:
    """Return the first of `offered` that suits an IP-Adapter. An unsupported adapter raises ModelError."""
    source = open_part(adapter, "IP-Adapter", "")
    sources = []
    for each in offered:
        with suppress(ModelError):
            sources.append(open_part(each, "image encoder", "image_encoder"))
    found = next(filter(None, (family.image_encoder_for(source, sources) for family in families())), None)
    return found.shown if found else None


def open_whole(name: Name, skipped: Collection[str]) -> Source | Folder:
    """Open a checkpoint, or a diffusers pipeline without its `skipped` folders."""
    try:
        return open_model(name, partial(_folder_parts, skipped))
    except ModelError as error:
        if os.fspath(name) != DEFAULT_MODEL:
            raise
        problem = error.problem
        remedies = [problem.remedy, "choose another model, such as the built-in demo"]
        usages = [
            problem.usage or problem.remedy,
            "give a model that you have with -m FILE, or try the built-in one with -m demo",
        ]
        raise ModelError(
            "the default model cannot be had: ",
            *problem.cause,
            field="model",
            remedy=", or ".join(filter(None, remedies)),
            usage=", or ".join(filter(None, usages)),
        ) from None


def is_downloaded(name: str) -> bool:
    """Whether a hub id's model would load without the network."""
    reference = HubReference.parse(name)
    return reference is not None and is_cached(reference, partial(_folder_parts, ()))


def files_of_model(listing: Listing) -> list[RemoteFile]:
    """Return the files that a repository's id downloads when it is given as the model, or raise ModelError."""
    return files_to_download(listing, partial(_folder_parts, ()))


def _folder_parts(skipped: Collection[str], folders: Collection[str], index: Settings | None) -> Mapping[str, bool]:
    parts = next(filter(None, (family.folder_parts(folders, index) for family in families())), {})
    if not parts and index is not None:
        label = foreign_pipeline(index, folders)
        raise UnsuitableFolder(f"is {label}, an architecture that sdnet lacks", remedy=what_runs())
    return {folder: needed for folder, needed in parts.items() if folder not in skipped} or parts
