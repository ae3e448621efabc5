"""The networks that families share, each as a function that adds its operations to a graph."""

from sdnet.networks.clip import Clip, ClipConfig, ClipOutput, clip
from sdnet.networks.vae import Taesd, TaesdConfig, Vae, VaeConfig, taesd_decode, taesd_encode, vae_decode, vae_encode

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
