"""Which weights a configuration needs. The networks themselves say so, by being built once over made-up weights."""

from __future__ import annotations

import re
from functools import lru_cache, partial

from sdnet import networks
from sdnet.families.binding import Binding, Part, bind_network, made_up
from sdnet.families.sd.controlnet import ControlNet, ControlNetConfig, controlnet
from sdnet.families.sd.unet import UNet, UNetConfig, unet, with_guidance
from sdnet.networks import ClipConfig, TaesdConfig, VaeConfig
from sdnet.networks.clip import POSITION_TABLE, TOKEN_TABLE
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Value

Config = ClipConfig | UNetConfig | ControlNetConfig | VaeConfig | TaesdConfig

# Left in files by training, or read elsewhere as markers.
NEEDLESS = re.compile(
    r"(model_ema|loss|denoiser|embedding_manager|scaled_fp8|v_pred|ztsnr|difference|logvar|lvlb_weights|betas"
    r"|vae_scale|vae_shift|logit_scale|scale_factor)(\.|$)"
    r"|(\w*alphas_cumprod\w*|posterior_\w+|ddim_\w+)$|.*\.(position_ids|scale_input|input_scale|comfy_quant)$"
)


@lru_cache(maxsize=16)
def made_up_weights(config: Config, seed: str = "", quantise: str = "") -> Weights:
    return made_up(partial(_build, config), seed, quantise)


def _build(config: Config, weights: Weights) -> None:
    b = Builder("")

    def blank(channels: int, side: int = 1) -> Value:
        return b.input("", (1, side, side, channels))

    def unet_inputs(unet: UNetConfig) -> tuple[Value, Value, Value]:
        return blank(unet.in_channels), blank(unet.time_width), blank(unet.text_width)

    match config:
        case ClipConfig():
            Layers(b, weights).weight(TOKEN_TABLE, config.vocabulary, config.width)
            Layers(b, weights).weight(POSITION_TABLE, config.positions, config.width)
            networks.clip(b, networks.Clip(config, weights), blank(config.width))
        case UNetConfig():
            denoiser, (latent, time, text) = UNet(config, weights), unet_inputs(config)
            unet(b, denoiser, latent, with_guidance(b, denoiser, time), text, blank(config.added_width or 1))
        case ControlNetConfig():
            net, hint = ControlNet(config, weights), blank(config.hint_channels, config.downscale)
            controlnet(b, net, *unet_inputs(config.unet), hint, blank(1), blank(config.unet.added_width or 1))
        case VaeConfig():
            vae = networks.Vae(config, weights)
            networks.vae_decode(b, vae, networks.vae_encode(b, vae, blank(3, config.downscale)))
        case TaesdConfig():
            if config.encoder_blocks:
                networks.taesd_encode(b, networks.Taesd(config, weights), blank(3, config.downscale))
            if config.decoder_blocks:
                networks.taesd_decode(b, networks.Taesd(config, weights), blank(config.latent_channels))


def bind_config(part: Part, config: Config) -> Binding:
    decodes_only = isinstance(config, VaeConfig) and "encoder.conv_in.weight" not in part
    left_out = ("encoder.", "quant_conv.") if decodes_only else ()
    return bind_network(
        part, partial(_build, config), lambda name: NEEDLESS.match(name) or _never_run(name, config), left_out
    )


def _never_run(name: str, config: Config) -> bool:
    """The end of a text encoder whose output is taken earlier."""
    if not isinstance(config, ClipConfig):
        return False
    return name.startswith((f"encoder.layers.{config.layers}.", "final_layer_norm.", "text_projection."))
