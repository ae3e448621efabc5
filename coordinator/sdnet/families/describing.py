"""Says which family a file is for, from the names and shapes of its tensors, for `sdnet models`. Nothing is hashed."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from sdnet.families.binding import ModelPart
from sdnet.families.dit import encoder
from sdnet.families.dit.family import encoder_name
from sdnet.families.interface import FileKind, ModelFiles
from sdnet.families.kinds import foreign_architecture, foreign_lora_family, kind_of, own_families
from sdnet.families.loading import open_whole, without_progress
from sdnet.families.vae import vae_name
from sdnet.files.errors import ModelError
from sdnet.files.sources import Source, open_part

_FOLDERS = {"ControlNet": "controlnet", "VAE": "vae", "text encoder": "text_encoder", "image encoder": "image_encoder"}
_SHARED_KINDS = {
    FileKind.TEXT_ENCODER: "CLIP",
    FileKind.IMAGE_ENCODER: "CLIP",
    FileKind.VISION: "Qwen3-VL",
    FileKind.UPSCALER: "any",
}


class FileDescription(NamedTuple):
    family: str  # empty where a file does not show it
    problem: str = ""  # why sdnet cannot use it


def describe(name: str, listed_as: str) -> FileDescription:
    try:
        return read_description(name, listed_as)
    except ModelError as error:
        return described_by(error, name)


def described_by(error: ModelError, name: str) -> FileDescription:
    cause = "".join(map(str, error.problem.cause))
    return FileDescription("", cause.removeprefix(name).strip())


@without_progress()
def read_description(name: str, listed_as: str) -> FileDescription:
    """It raises ModelError for a file that cannot be read."""
    if listed_as != "model":
        return _of_part(open_part(name, listed_as, _FOLDERS.get(listed_as, "")))
    files = ModelFiles(open_whole(name, ()))
    source = files.denoiser("unet") or files.denoiser("transformer")
    if not source:
        return FileDescription("", "it has no denoiser")
    kind = kind_of(source.file.tensors)
    foreign = foreign_architecture(source.file.tensors, kind)
    # An unsupported checkpoint may hold a VAE or an encoder that sdnet knows.
    is_foreign_model = foreign and foreign.is_model and kind is not FileKind.LORA
    if kind not in (None, FileKind.MODEL, FileKind.DENOISER) and not is_foreign_model:
        return FileDescription("", f"it is {kind}")
    return _of_part(replace(source, index=files.pipeline.index))


def _of_part(source: Source) -> FileDescription:
    kind = kind_of(source.file.tensors)
    names = own_families(source, kind) if kind else ""
    foreign = foreign_architecture(source.file.tensors, kind)
    if foreign and not (names and kind is FileKind.LORA):
        label = foreign_lora_family(source) if kind is FileKind.LORA else ""
        return FileDescription(label or foreign.label, "sdnet lacks it")
    if kind is FileKind.VAE:
        return FileDescription(vae_name(ModelPart("", source.file.tensors)))
    if kind is FileKind.LLM:
        width = encoder.encoder_part(source).dim(encoder.TABLE, 1)
        return FileDescription(encoder_name(width, encoder.sees_pictures(source)))
    if kind in _SHARED_KINDS:
        return FileDescription(_SHARED_KINDS[kind])
    return FileDescription(names, "" if kind else "sdnet does not know its tensors")
