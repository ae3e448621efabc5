"""ControlNet (Zhang et al. 2023): the UNet's first half, told a picture, with a 1x1 convolution on each output."""

from __future__ import annotations

from dataclasses import dataclass

from sdnet.families.sd.unet import Conditioning, UNetConfig, down_path, embed_time, middle_block
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.graph import Builder, Value


@dataclass(frozen=True)
class ControlNetConfig:
    unet: UNetConfig
    hint_widths: tuple[int, ...] = (16, 32, 96, 256)  # each after the first halves the picture
    hint_channels: int = 3
    pooled: bool = False  # Shuffle: each residual is averaged over the picture

    @property
    def downscale(self) -> int:
        return 1 << (len(self.hint_widths) - 1)


@dataclass(frozen=True, eq=False)
class ControlNet:
    config: ControlNetConfig
    weights: Weights
    label: str = ""


def controlnet(
    b: Builder,
    net: ControlNet,
    latent: Value,
    time: Value,
    text: Value,
    hint: Value,
    strength: Value,
    added: Value | None = None,
) -> list[Value]:
    """A residual for each skip connection, then one for the middle block. Those before the text keep a batch of one.

    `hint` is the control picture in 0..1 and `strength` is (1, 1, 1, 1). The other inputs are the UNet's.
    """
    config, layers = net.config.unet, Layers(b, net.weights)
    told = Conditioning(embed_time(layers, config, time, added), text)
    guide = _embed_hint(layers / "controlnet_cond_embedding", net.config, hint)

    skips = down_path(layers, config, layers.conv("conv_in", latent, config.down[0].channels) + guide, told)
    outputs = {f"controlnet_down_blocks.{index}": skip for index, skip in enumerate(skips)}
    outputs["controlnet_mid_block"] = middle_block(layers, config, skips[-1], told)
    if net.config.pooled:
        outputs = {name: _mean(x, told.time) for name, x in outputs.items()}
    return [b.scale(layers.linear(name, x, x.shape.c), strength) for name, x in outputs.items()]


def _embed_hint(layers: Layers, config: ControlNetConfig, hint: Value) -> Value:
    x = layers.silu(layers.conv("conv_in", hint, config.hint_widths[0]))
    for index, width in enumerate(config.hint_widths[1:]):
        x = layers.silu(layers.conv(f"blocks.{2 * index}", x, x.shape.c))
        x = layers.silu(layers.conv(f"blocks.{2 * index + 1}", x, width, stride=2))
    return layers.conv("conv_out", x, config.unet.down[0].channels)


def _mean(x: Value, vector: Value) -> Value:
    """A query of zeros attends to all positions alike, so workers need no operation of their own for this."""
    b, channels = x.builder, x.shape.c
    zeros = b.affine(b.slice(vector, 0, channels), 0)
    return b.attention(zeros, x, x, heads=channels // 64 if channels % 64 == 0 else 1)
