"""Says which family a file is for, from its tensors' names and shapes. Nothing is hashed."""

from __future__ import annotations

from typing import NamedTuple

from sdnet.families.binding import Part
from sdnet.families.dit import encoder
from sdnet.families.dit.autoencoders import vae_name
from sdnet.families.dit.family import encoder_name
from sdnet.families.interface import ModelFiles
from sdnet.families.kinds import Kind, foreign_architecture, kind_of
from sdnet.families.loading import open_whole
from sdnet.families.registry import families
from sdnet.files.errors import ModelError
from sdnet.files.sources import Source, open_part

_FOLDERS = {"ControlNet": "controlnet", "VAE": "vae", "text encoder": "text_encoder", "image encoder": "image_encoder"}
_SHARED_KINDS = {Kind.TEXT_ENCODER: "CLIP", Kind.IMAGE_ENCODER: "CLIP", Kind.VISION: "Qwen3-VL", Kind.UPSCALER: "any"}


class Description(NamedTuple):
    family: str  # empty where a file does not show it
    problem: str = ""  # why sdnet cannot use it


def describe(name: str, listed_as: str) -> Description:
    try:
        if listed_as != "model":
            return _of_part(open_part(name, listed_as, _FOLDERS.get(listed_as, "")))
        files = ModelFiles(open_whole(name, ()))
        source = files.denoiser("unet") or files.denoiser("transformer")
        kind = source and kind_of(source.file.tensors)
        if not source or kind not in (None, Kind.MODEL, Kind.DENOISER):
            return Description("", f"it is {kind}" if kind else "it has no denoiser")
        return _of_part(source)
    except ModelError as problem:
        return Description("", str(problem).removeprefix(name).strip().partition(";")[0])


def _of_part(source: Source) -> Description:
    kind = kind_of(source.file.tensors)
    names = [name for family in families() if kind and (name := family.made_for(source, kind))]
    foreign = foreign_architecture(source.file.tensors, kind)
    if foreign and not (names and kind is Kind.LORA):
        return Description(foreign, "sdnet lacks it")
    if kind is Kind.VAE:
        return Description(vae_name(Part("", source.file.tensors)))
    if kind is Kind.LLM:
        return Description(
            encoder_name(encoder.encoder_part(source).side(encoder.TABLE, 1), encoder.sees_pictures(source))
        )
    if kind in _SHARED_KINDS:
        return Description(_SHARED_KINDS[kind])
    return Description(" or ".join(names), "" if kind else "sdnet does not know its tensors")
