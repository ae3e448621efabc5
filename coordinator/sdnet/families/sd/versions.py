"""The three versions of Stable Diffusion, and the constants that differ between them."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, NoReturn

from sdnet.files.errors import ModelError

if TYPE_CHECKING:
    from sdnet.families.sd.model import SdModel


class Version(StrEnum):
    SD1 = "SD 1.x"
    SD2 = "SD 2.x"
    SDXL = "SDXL"


TEXT_WIDTHS = {768: Version.SD1, 1024: Version.SD2, 2048: Version.SDXL}
LATENT_SCALES = {Version.SD1: 0.18215, Version.SD2: 0.18215, Version.SDXL: 0.13025}
BETAS = (0.00085, 0.012)  # the first and last of 1000, spaced evenly in their square roots

# Align Your Steps (Sabour et al. 2024, table 3).
_SD_SIGMAS = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_SDXL_SIGMAS = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)
TUNED_SIGMAS = {Version.SD1: _SD_SIGMAS, Version.SD2: _SD_SIGMAS, Version.SDXL: _SDXL_SIGMAS}

# For previews: the RGB of each latent channel, and last the offset. These fits are in common use for the two VAEs.
_SD_COLOURS = ((0.35, 0.23, 0.32), (0.33, 0.50, 0.24), (-0.28, 0.18, 0.27), (-0.21, -0.26, -0.72), (0, 0, 0))
_SDXL_COLOURS = ((0.37, 0.42, 0.43), (-0.25, 0, 0.11), (0.11, 0.11, -0.04), (-0.32, -0.25, -0.22), (0.11, -0.02, 0))
COLOURS = {Version.SD1: _SD_COLOURS, Version.SD2: _SD_COLOURS, Version.SDXL: _SDXL_COLOURS}


def refuse_version(shown: str, kind: str, version: str | None, model: SdModel, detail: str) -> NoReturn:
    """`detail` says what does not fit, for when the versions' names do not."""
    if version and version != model.version:
        raise ModelError(
            f"{shown} is {kind} for {version}, but {model.label} is {model.version}; use one for {model.version}"
        )
    made_for = f"an {version} model of another shape" if version else "another model"
    raise ModelError(f"{shown} is {kind} for {made_for}, not for {model.label} ({model.version}): {detail}")
