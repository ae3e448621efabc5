"""TAESD and TAESDXL (Ollin Boer Bohan): a small stand-in for the VAE, over the same latents."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Value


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
    """From a picture in -1..1 to the UNet's latent."""
    config, layers = net.config, Layers(b, net.weights) / "encoder.layers"
    names = map(str, count())  # layers are numbered in the order they run
    x = b.affine(picture, 0.5, 0.5)
    for level, blocks in enumerate(config.encoder_blocks):
        x = layers.conv(next(names), x, config.width, stride=2 if level else 1, bias=not level)
        for _ in range(blocks):
            x = _block(layers / next(names), x)
    return layers.conv(next(names), x, config.latent_channels)


def taesd_decode(b: Builder, net: Taesd, latent: Value) -> Value:
    """From the UNet's latent to a picture in about -1..1."""
    config, layers = net.config, Layers(b, net.weights) / "decoder.layers"
    x = b.affine(b.activation(b.affine(latent, 1 / 3), "tanh"), 3)
    x = b.activation(layers.conv("0", x, config.width), "relu")
    names = map(str, count(2))
    for level, blocks in enumerate(config.decoder_blocks):
        if level:
            next(names)  # the upsampling has a number too
            x = layers.conv(next(names), b.upsample(x), config.width, bias=False)
        for _ in range(blocks):
            x = _block(layers / next(names), x)
    return b.affine(layers.conv(next(names), x, 3), 2, -1)


def _block(layers: Layers, x: Value) -> Value:
    b, width = layers.builder, x.shape.c
    h = b.activation(layers.conv("conv.0", x, width), "relu")
    h = b.activation(layers.conv("conv.2", h, width), "relu")
    return b.activation(layers.conv("conv.4", h, width) + x, "relu")
