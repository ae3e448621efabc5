"""The networks that families share, each as a function that adds its operations to a graph."""

from sdnet.networks.clip import Clip, ClipConfig, ClipOutput, clip
from sdnet.networks.taesd import Taesd, TaesdConfig, taesd_decode, taesd_encode
from sdnet.networks.vae import Vae, VaeConfig, vae_decode, vae_encode

__all__ = [
    "Clip",
    "ClipConfig",
    "ClipOutput",
    "Taesd",
    "TaesdConfig",
    "Vae",
    "VaeConfig",
    "clip",
    "taesd_decode",
    "taesd_encode",
    "vae_decode",
    "vae_encode",
]
