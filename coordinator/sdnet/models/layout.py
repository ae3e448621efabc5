"""Which weights a configuration needs. The networks themselves say so, by being built once over made-up weights."""

from __future__ import annotations

from functools import lru_cache

from sdnet import networks
from sdnet.networks import ClipConfig, ControlNetConfig, TaesdConfig, UNetConfig, VaeConfig
from sdnet.networks.clip import POSITION_TABLE, TOKEN_TABLE
from sdnet.networks.layers import MadeUp, Weights
from sdnet_proto.graph import Builder, Value

Config = ClipConfig | UNetConfig | ControlNetConfig | VaeConfig | TaesdConfig


@lru_cache(maxsize=16)
def made_up_weights(config: Config, seed: str = "") -> Weights:
    b, weights = Builder(""), MadeUp(seed)

    def blank(channels: int, side: int = 1) -> Value:
        return b.input("", (1, side, side, channels))

    def unet_inputs(unet: UNetConfig) -> tuple[Value, Value, Value]:
        return blank(unet.in_channels), blank(unet.time_width), blank(unet.text_width)

    match config:
        case ClipConfig():
            weights.invent(TOKEN_TABLE, (config.vocabulary, config.width))
            weights.invent(POSITION_TABLE, (config.positions, config.width))
            networks.clip(b, networks.Clip(config, weights), blank(config.width))
        case UNetConfig():
            networks.unet(b, networks.UNet(config, weights), *unet_inputs(config), blank(config.added_width or 1))
        case ControlNetConfig():
            net, hint = networks.ControlNet(config, weights), blank(config.hint_channels, config.downscale)
            networks.controlnet(b, net, *unet_inputs(config.unet), hint, blank(1), blank(config.unet.added_width or 1))
        case VaeConfig():
            vae = networks.Vae(config, weights)
            networks.vae_decode(b, vae, networks.vae_encode(b, vae, blank(3, config.downscale)))
        case TaesdConfig():
            if config.encoder_blocks:
                networks.taesd_encode(b, networks.Taesd(config, weights), blank(3, config.downscale))
            if config.decoder_blocks:
                networks.taesd_decode(b, networks.Taesd(config, weights), blank(config.latent_channels))
    return dict(weights)
