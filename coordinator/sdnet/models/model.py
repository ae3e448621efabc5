"""A loaded model: configurations and weight expressions. No tensor is held in memory."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from sdnet.files.errors import ModelError
from sdnet.networks import Clip, Taesd, UNet, Vae, taesd_decode, taesd_encode, vae_decode, vae_encode
from sdnet_proto.graph import Builder, Value

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
PREDICTIONS = ("epsilon", "v")


class Family(StrEnum):
    SD1 = "SD 1.x"
    SD2 = "SD 2.x"
    SDXL = "SDXL"


@dataclass(frozen=True)
class LoraReport:
    path: Path
    strength: float
    applied: int  # weights changed
    skipped: tuple[str, ...]  # layers of the LoRA that found no target, each with the reason


@dataclass(frozen=True, eq=False)
class Model:
    family: Family
    label: str  # the file's stem, the hub id or "demo"
    text_encoders: tuple[Clip, ...]  # the UNet reads their outputs side by side
    unet: UNet
    vae: Vae | None  # None only where there is a TAESD
    taesd: Taesd | None = None  # stands in for the VAE in each direction that it has
    prediction: str = "epsilon"  # epsilon, v, or unknown: an SD 2 file that does not say
    zero_snr: bool = False  # trained with no signal left at the last timestep
    betas: tuple[float, float] = (0.00085, 0.012)  # first and last of 1000, spaced evenly in their square roots
    native_size: int = 512  # the side of the pictures it was trained on
    loras: tuple[LoraReport, ...] = ()
    unexplained: tuple[str, ...] = ()  # tensors in its files that sdnet neither uses nor knows to be needless

    @property
    def inpainting(self) -> bool:
        return self.unet.config.in_channels == 2 * self.latent_channels + 1

    @property
    def latent_channels(self) -> int:
        return self.unet.config.out_channels

    @property
    def downscale(self) -> int:
        """Pixels to a side of a latent cell."""
        autoencoder = self.vae or self.taesd
        assert autoencoder is not None
        return autoencoder.config.downscale

    def encode(self, b: Builder, picture: Value) -> Value:
        """From a picture in -1..1 to the latent as the UNet takes it, already scaled."""
        if self.taesd and self.taesd.config.encoder_blocks:
            return taesd_encode(b, self.taesd, picture)
        if self.vae is None or "encoder.conv_in.weight" not in self.vae.weights:
            raise ModelError(f"{self.label} has no VAE encoder, so it cannot start from a picture; add --vae FILE")
        return vae_encode(b, self.vae, picture)

    def decode(self, b: Builder, latent: Value) -> Value:
        """From the UNet's latent to a picture in about -1..1."""
        if self.taesd and self.taesd.config.decoder_blocks:
            return taesd_decode(b, self.taesd, latent)
        assert self.vae is not None
        return vae_decode(b, self.vae, latent)


@dataclass(frozen=True, eq=False)
class Embedding:
    """A textual inversion."""

    name: str
    vectors: tuple[np.ndarray, ...]  # (tokens, width) for each of the model's text encoders

    @property
    def tokens(self) -> int:
        return len(self.vectors[0])
