"""Tells from a file's header what it is and where it belongs, and refuses what sdnet cannot run."""

from __future__ import annotations

from typing import NamedTuple

from sdnet.families.describing import describe
from sdnet.families.interface import FileKind
from sdnet.families.kinds import expect, kind_of
from sdnet.families.registry import what_runs
from sdnet.families.vae import VAE_PREFIXES
from sdnet.files.errors import ModelError
from sdnet.files.sources import open_part

# What `ModelsFolder` calls each kind of file.
_LISTED_AS = {
    FileKind.MODEL: "model",
    FileKind.DENOISER: "model",
    FileKind.LORA: "LoRA",
    FileKind.CONTROLNET: "ControlNet",
    FileKind.VAE: "VAE",
    FileKind.TAESD: "TAESD",
    FileKind.TEXT_ENCODER: "text encoder",
    FileKind.LLM: "text encoder",
    FileKind.VISION: "text encoder",
    FileKind.EMBEDDING: "embedding",
    FileKind.IP_ADAPTER: "IP-Adapter",
    FileKind.IMAGE_ENCODER: "image encoder",
    FileKind.UPSCALER: "upscaler",
}


class Recognised(NamedTuple):
    kind: str  # as `ModelsFolder` names it
    family: str = ""
    model_folder: str = "checkpoints"  # ComfyUI's folder for this sort of model
    includes: frozenset[str] = frozenset()  # the options whose files a denoiser's or an encoder's file has inside it

    @property
    def is_denoiser(self) -> bool:
        return self.model_folder == "diffusion_models"


PIPELINE = Recognised("model", model_folder="diffusers")
_INCLUDED = {"llm": ("text_encoders.",), "vae": VAE_PREFIXES, "llm_vision": ("visual.", "model.visual.")}


def recognise(path: str, shown: str) -> Recognised:
    """`path` is a file or its stand-in, and `shown` is what an error calls it."""
    try:
        file = open_part(path, "file", "").file
    except ModelError as error:
        cause = "".join(map(str, error.problem.cause)).replace(path, shown)
        raise ModelError(cause, remedy=error.problem.remedy) from None
    kind = kind_of(file.tensors)
    if kind is None:
        kind = expect(shown, file, FileKind.MODEL)  # which raises an error that names the architecture, if it can
    family, problem = describe(path, _LISTED_AS[kind])
    if problem:
        expect(shown, file, kind)
        raise ModelError(f"{shown} cannot be used: {problem.replace(path, shown)}", remedy=what_runs())
    includes = (field for field, starts in _INCLUDED.items() if any(name.startswith(starts) for name in file.tensors))
    model_folder = "diffusion_models" if kind is FileKind.DENOISER else "checkpoints"
    return Recognised(_LISTED_AS[kind], family, model_folder, frozenset(includes))
