"""Each network as a function that adds its operations to a graph. Every value is (batch, rows, columns, channels)."""

from sdnet.networks.clip import Clip, ClipConfig, ClipOutput, clip
from sdnet.networks.controlnet import ControlNet, ControlNetConfig, controlnet
from sdnet.networks.taesd import Taesd, TaesdConfig, taesd_decode, taesd_encode
from sdnet.networks.unet import Level, UNet, UNetConfig, sinusoid, sum_residuals, unet
from sdnet.networks.vae import Vae, VaeConfig, vae_decode, vae_encode

__all__ = [
    "Clip",
    "ClipConfig",
    "ClipOutput",
    "ControlNet",
    "ControlNetConfig",
    "Level",
    "Taesd",
    "TaesdConfig",
    "UNet",
    "UNetConfig",
    "Vae",
    "VaeConfig",
    "clip",
    "controlnet",
    "sinusoid",
    "sum_residuals",
    "taesd_decode",
    "taesd_encode",
    "unet",
    "vae_decode",
    "vae_encode",
]
