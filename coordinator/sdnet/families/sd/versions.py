"""The three versions of Stable Diffusion, their constants, and the error for a file that is for another one."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NoReturn

from sdnet.families.interface import FileKind
from sdnet.families.sd.unet import UNet
from sdnet.files.errors import ModelError
from sdnet.networks import Clip


class Version(StrEnum):
    SD1 = "SD 1.x"
    SD2 = "SD 2.x"
    SDXL = "SDXL"


TEXT_WIDTHS = {768: Version.SD1, 1024: Version.SD2, 2048: Version.SDXL}
LATENT_SCALES = {Version.SD1: 0.18215, Version.SD2: 0.18215, Version.SDXL: 0.13025}
# The crop that FaceID Plus is shown. 224 is from its authors' example, and 256 from ComfyUI's IPAdapter nodes.
FACE_SIDES = {Version.SD1: 224, Version.SD2: 224, Version.SDXL: 256}
BETAS = (0.00085, 0.012)  # the first and last of 1000, spaced evenly in their square roots

# Align Your Steps (Sabour et al. 2024, table 3).
_SD_SIGMAS = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_SDXL_SIGMAS = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)
TUNED_SIGMAS = {Version.SD1: _SD_SIGMAS, Version.SD2: _SD_SIGMAS, Version.SDXL: _SDXL_SIGMAS}

# For previews: the RGB of each latent channel, and last the offset. These fits are in common use for the two VAEs.
_SD_COLOURS = ((0.35, 0.23, 0.32), (0.33, 0.50, 0.24), (-0.28, 0.18, 0.27), (-0.21, -0.26, -0.72), (0, 0, 0))
_SDXL_COLOURS = ((0.37, 0.42, 0.43), (-0.25, 0, 0.11), (0.11, 0.11, -0.04), (-0.32, -0.25, -0.22), (0.11, -0.02, 0))
COLOURS = {Version.SD1: _SD_COLOURS, Version.SD2: _SD_COLOURS, Version.SDXL: _SDXL_COLOURS}


@dataclass(frozen=True, eq=False)
class SdNetworks:
    """The part of a loaded model that a LoRA, a ControlNet, an IP-Adapter or a textual inversion has to match."""

    version: Version
    label: str
    text_encoders: tuple[Clip, ...]  # the UNet reads their outputs side by side
    unet: UNet

    @property
    def inpainting(self) -> bool:
        return self.unet.config.in_channels == 2 * self.unet.config.out_channels + 1


def refuse_version(shown: str, kind: FileKind, version: str | None, model: SdNetworks, detail: str) -> NoReturn:
    """Refuse a file that was made for another model. `detail` says what differs where the version is the same."""
    if version and version != model.version:
        raise ModelError(
            f"{shown} is {kind} for {version}, but {model.label} is {model.version}",
            remedy=f"use one for {model.version}",
        )
    made_for = f"an {version} model of another shape" if version else "another model"
    raise ModelError(f"{shown} is {kind} for {made_for}, not for {model.label} ({model.version}): {detail}")
