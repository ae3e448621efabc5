"""The KL autoencoder between pictures and latents (Rombach et al. 2022)."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet.networks.layers import Layers, Weights, resnet
from sdnet_proto.graph import Builder, Value

EPSILON = 1e-6


@dataclass(frozen=True)
class VaeConfig:
    widths: tuple[int, ...] = (128, 256, 512, 512)  # each after the first halves the picture
    blocks: int = 2  # at each level of the encoder; the decoder has one more
    latent_channels: int = 4
    latent_scale: float = 0.18215  # brings latents to the variance that the UNet was trained on
    groups: int = 32
    attention: bool = True
    quant_convs: bool = True
    latent_shift: float = 0.0  # the mean that is taken off before scaling
    encoder_widths: tuple[int, ...] = ()  # where they are not the decoder's

    @property
    def downscale(self) -> int:
        return 1 << (len(self.widths) - 1)


@dataclass(frozen=True, eq=False)
class Vae:
    config: VaeConfig
    weights: Weights


def vae_encode(b: Builder, net: Vae, picture: Value) -> Value:
    """From a picture in -1..1 to the mean of its latent, scaled for the UNet."""
    config, root = net.config, Layers(b, net.weights)
    layers = root / "encoder"
    widths = config.encoder_widths or config.widths
    x = layers.conv("conv_in", picture, widths[0])
    for index, width in enumerate(widths):
        block = layers / "down_blocks" / index
        for position in range(config.blocks):
            x = resnet(block / "resnets" / position, x, width, config.groups, EPSILON)
        if index < len(config.widths) - 1:
            x = block.conv("downsamplers.0.conv", x, width, stride=2, padding=(0, 0, 1, 1))
    x = _middle_block(layers / "mid_block", config, x)
    moments = _head(layers, config, x, 2 * config.latent_channels)
    if config.quant_convs:
        moments = root.linear("quant_conv", moments, moments.shape.c)
    offset = 0.0 - config.latent_shift * config.latent_scale
    return b.affine(b.slice(moments, 0, config.latent_channels), config.latent_scale, offset)


def vae_decode(b: Builder, net: Vae, latent: Value) -> Value:
    """From the UNet's latent to a picture in about -1..1."""
    config, root = net.config, Layers(b, net.weights)
    layers = root / "decoder"
    x = b.affine(latent, 1 / config.latent_scale, config.latent_shift)
    if config.quant_convs:
        x = root.linear("post_quant_conv", x, config.latent_channels)
    x = _middle_block(layers / "mid_block", config, layers.conv("conv_in", x, config.widths[-1]))
    for index, width in enumerate(reversed(config.widths)):
        block = layers / "up_blocks" / index
        for position in range(config.blocks + 1):
            x = resnet(block / "resnets" / position, x, width, config.groups, EPSILON)
        if index < len(config.widths) - 1:
            x = block.conv("upsamplers.0.conv", b.upsample(x), width)
    return _head(layers, config, x, 3)


def _middle_block(layers: Layers, config: VaeConfig, x: Value) -> Value:
    width = x.shape.c
    x = resnet(layers / "resnets.0", x, width, config.groups, EPSILON)
    if config.attention:
        attention = layers / "attentions.0"
        h = attention.group_norm("group_norm", x, config.groups, EPSILON)
        q, k, v = (attention.linear(f"to_{name}", h, width) for name in "qkv")
        x = attention.linear("to_out.0", layers.builder.attention(q, k, v, heads=1), width) + x
    return resnet(layers / "resnets.1", x, width, config.groups, EPSILON)


def _head(layers: Layers, config: VaeConfig, x: Value, channels: int) -> Value:
    return layers.conv("conv_out", layers.silu(layers.group_norm("conv_norm_out", x, config.groups, EPSILON)), channels)
