"""Which weights a configuration needs. The networks themselves say so, by being built once over made-up weights."""

from __future__ import annotations

import re
from functools import lru_cache

from sdnet import networks
from sdnet.families.binding import Binding, Part, bind
from sdnet.families.sd.controlnet import ControlNet, ControlNetConfig, controlnet
from sdnet.families.sd.unet import UNet, UNetConfig, unet
from sdnet.files.errors import ModelError
from sdnet.networks import ClipConfig, TaesdConfig, VaeConfig
from sdnet.networks.clip import POSITION_TABLE, TOKEN_TABLE
from sdnet.networks.layers import MadeUp, Weights
from sdnet_proto.errors import GraphError
from sdnet_proto.graph import Builder, Value

Config = ClipConfig | UNetConfig | ControlNetConfig | VaeConfig | TaesdConfig

# Left in files by training, or read elsewhere as markers.
NEEDLESS = re.compile(
    r"(model_ema|loss|denoiser|embedding_manager|scaled_fp8|v_pred|ztsnr|difference|logvar|lvlb_weights|betas"
    r"|vae_scale|vae_shift|logit_scale|scale_factor)(\.|$)"
    r"|(\w*alphas_cumprod\w*|posterior_\w+|ddim_\w+)$|.*\.(position_ids|scale_input|input_scale|comfy_quant)$"
)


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
            unet(b, UNet(config, weights), *unet_inputs(config), blank(config.added_width or 1))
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
    return dict(weights)


def bind_config(part: Part, config: Config) -> Binding:
    try:
        layout = {name: weight.shape for name, weight in made_up_weights(config).items()}
    except (GraphError, ValueError, IndexError):
        raise ModelError(f"{part.shown} is not one that sdnet knows: its layers do not fit together") from None
    if isinstance(config, VaeConfig) and "encoder.conv_in.weight" not in part:  # some are saved for decoding alone
        layout = {name: shape for name, shape in layout.items() if not name.startswith(("encoder.", "quant_conv."))}
    return bind(part, layout, lambda name: NEEDLESS.match(name) or _never_run(name, config))


def _never_run(name: str, config: Config) -> bool:
    """The end of a text encoder whose output is taken earlier."""
    if not isinstance(config, ClipConfig):
        return False
    return name.startswith((f"encoder.layers.{config.layers}.", "final_layer_norm.", "text_projection."))
