"""Says which family a file is for, from its tensors' names and shapes. Nothing is hashed."""

from __future__ import annotations

from typing import NamedTuple

from sdnet.families.binding import Part
from sdnet.families.dit.autoencoders import vae_name
from sdnet.families.interface import ModelFiles
from sdnet.families.kinds import Kind, foreign_architecture, kind_of
from sdnet.families.loading import open_whole
from sdnet.families.registry import families
from sdnet.files.errors import ModelError
from sdnet.files.progress import silent
from sdnet.files.sources import Source, open_part

_FOLDERS = {"ControlNet": "controlnet", "VAE": "vae", "text encoder": "text_encoder", "image encoder": "image_encoder"}


class Description(NamedTuple):
    family: str  # empty where a file serves any, or does not show which
    problem: str = ""  # why sdnet cannot use it


def describe(name: str, listed_as: str) -> Description:
    try:
        if listed_as != "model":
            return _of_part(open_part(name, listed_as, _FOLDERS.get(listed_as, ""), silent))
        files = ModelFiles(open_whole(name, (), silent))
        source = files.denoiser("unet") or files.denoiser("transformer")
        return _of_part(source) if source else Description("", "it has no denoiser")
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
    return Description(" or ".join(names), "" if kind else "sdnet does not know its tensors")
