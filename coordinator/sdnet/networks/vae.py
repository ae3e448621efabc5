"""The autoencoders between pictures and latents.

They are the KL autoencoder (Rombach et al. 2022), and TAESD and TAESDXL (Ollin Boer Bohan), which are small stand-ins
for it over the same latents.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from sdnet.networks.layers import Layers, Weights, resnet
from sdnet_proto.graph import Builder, Value

EPSILON = 1e-6


@dataclass(frozen=True)
class VaeConfig:
    widths: tuple[int, ...] = (128, 256, 512, 512)  # each after the first halves the picture
    blocks: int = 2  # at each level of the encoder; the decoder has one more
    latent_channels: int = 4
    latent_scale: float = 0.18215  # brings latents to the variance that the denoiser was trained on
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
    """Turns a picture in -1..1 into the mean of its latent, scaled for the denoiser."""
    config = net.config
    root = Layers(b, net.weights)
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
    """Turns the denoiser's latent into a picture in about -1..1."""
    config = net.config
    root = Layers(b, net.weights)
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


@dataclass(frozen=True)
class TaesdConfig:
    width: int = 64
    encoder_blocks: tuple[int, ...] = (1, 3, 3, 3)  # at each resolution; empty where the file lacks that half
    decoder_blocks: tuple[int, ...] = (3, 3, 3, 1)
    latent_channels: int = 4

    @property
    def downscale(self) -> int:
        return 1 << (len(self.decoder_blocks or self.encoder_blocks) - 1)


@dataclass(frozen=True, eq=False)
class Taesd:
    config: TaesdConfig
    weights: Weights


def taesd_encode(b: Builder, net: Taesd, picture: Value) -> Value:
    """Turns a picture in -1..1 into the denoiser's latent."""
    config = net.config
    layers = Layers(b, net.weights) / "encoder.layers"
    names = map(str, count())  # layers are numbered in the order they run
    x = b.affine(picture, 0.5, 0.5)
    for level, blocks in enumerate(config.encoder_blocks):
        x = layers.conv(next(names), x, config.width, stride=2 if level else 1, bias=not level)
        for _ in range(blocks):
            x = _taesd_block(layers / next(names), x)
    return layers.conv(next(names), x, config.latent_channels)


def taesd_decode(b: Builder, net: Taesd, latent: Value) -> Value:
    """Turns the denoiser's latent into a picture in about -1..1."""
    config = net.config
    layers = Layers(b, net.weights) / "decoder.layers"
    x = b.affine(b.activation(b.affine(latent, 1 / 3), "tanh"), 3)
    x = b.activation(layers.conv("0", x, config.width), "relu")
    names = map(str, count(2))
    for level, blocks in enumerate(config.decoder_blocks):
        if level:
            next(names)  # the upsampling has a number too
            x = layers.conv(next(names), b.upsample(x), config.width, bias=False)
        for _ in range(blocks):
            x = _taesd_block(layers / next(names), x)
    return b.affine(layers.conv(next(names), x, 3), 2, -1)


def _taesd_block(layers: Layers, x: Value) -> Value:
    b = layers.builder
    width = x.shape.c
    h = b.activation(layers.conv("conv.0", x, width), "relu")
    h = b.activation(layers.conv("conv.2", h, width), "relu")
    return b.activation(layers.conv("conv.4", h, width) + x, "relu")
