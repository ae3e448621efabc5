"""Full-size models with random weights that the workers generate, to measure and plan with no file or upload."""

from __future__ import annotations

from dataclasses import replace

from sdnet.families.sd.configs import synthetic_weights_for
from sdnet.families.sd.controlnet import ControlNet, ControlNetConfig, synthetic_controlnet_weights
from sdnet.families.sd.model import SdModel
from sdnet.families.sd.unet import Level, UNet, UNetConfig
from sdnet.families.sd.versions import LATENT_SCALES, Version
from sdnet.files.errors import ModelError
from sdnet.networks import Clip, ClipConfig, Vae, VaeConfig


def _unet(levels: list[tuple[int, int, int]], middle_depth: int, text_width: int, added_width: int = 0) -> UNetConfig:
    """`levels` holds channels, heads and transformer depth."""
    return UNetConfig(
        down=tuple(Level(channels, heads, (depth,) * 2) for channels, heads, depth in levels),
        middle=Level(*levels[-1][:2], (middle_depth, 0)),
        up=tuple(Level(channels, heads, (depth,) * 3) for channels, heads, depth in reversed(levels)),
        text_width=text_width,
        added_width=added_width,
    )


PUBLISHED = {
    "sd15": (
        Version.SD1,
        [ClipConfig(768, 12, 12, 3072)],
        _unet([(320, 8, 1), (640, 8, 1), (1280, 8, 1), (1280, 8, 0)], 1, 768),
    ),
    "sd2": (
        Version.SD2,
        [ClipConfig(1024, 16, 23, 4096, "gelu", pad_token=0, default_skip=2)],
        _unet([(320, 5, 1), (640, 10, 1), (1280, 20, 1), (1280, 20, 0)], 1, 1024),
    ),
    "sdxl": (
        Version.SDXL,
        [
            ClipConfig(768, 12, 11, 3072, default_skip=2, final_norm=False),
            ClipConfig(1280, 20, 32, 5120, "gelu", pad_token=0, default_skip=2, final_norm=False, projection=1280),
        ],
        _unet([(320, 5, 0), (640, 10, 2), (1280, 20, 10)], 10, 2048, 2816),
    ),
}


def synthetic_model(version: str = "sd15", quantise: str = "") -> SdModel:
    """`version` is sd15, sd2 or sdxl."""
    if version not in PUBLISHED:
        raise ModelError(f"there is no synthetic model {version!r}", remedy=f"choose from {', '.join(PUBLISHED)}")
    kind, encoders, unet = PUBLISHED[version]
    vae = VaeConfig(latent_scale=LATENT_SCALES[kind])
    return SdModel(
        version=kind,
        label=f"synthetic {version}",
        text_encoders=tuple(Clip(config, synthetic_weights_for(config, "clip")) for config in encoders),
        unet=UNet(unet, synthetic_weights_for(unet, "unet", quantise)),
        vae=Vae(vae, synthetic_weights_for(vae, "vae")),
        native_size=1024 if kind is Version.SDXL else 512,
    )


def synthetic_controlnet(model: SdModel | str = "sd15", seed: int = 0) -> ControlNet:
    """Return a ControlNet for a model or a version's name. Each seed gives other weights."""
    model = synthetic_model(model) if isinstance(model, str) else model
    unet = replace(model.unet.config, up=(), in_channels=model.latent.channels)
    config = ControlNetConfig(unet, ControlNetConfig.hint_widths[: model.latent.downscale.bit_length()])
    weights = synthetic_controlnet_weights(config, f"controlnet {seed}")
    return ControlNet(config, weights, f"synthetic ControlNet {seed}")
