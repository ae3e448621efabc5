"""The denoising UNet of SD 1.x, SD 2.x and SDXL (Rombach et al. 2022; Podell et al. 2023)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from sdnet.networks.layers import Layers, Weights, resnet
from sdnet_proto.graph import Builder, Value
from sdnet_proto.ops import Rounding
from sdnet_proto.weights import Weight, concat

GUIDANCE_LAYER = "time_embedding.cond_proj"
# This marks the layers of the transformer blocks that read the picture. They are nearly all of the work on quantised
# matrices. docs/memory.md has the measurements that chose them.
PICTURE_LAYER = Rounding(eight_bit="coarse")


@dataclass(frozen=True)
class Level:
    """The blocks at one resolution."""

    channels: int
    heads: int
    depths: tuple[int, ...]  # for each residual block, the transformer blocks that follow it


@dataclass(frozen=True)
class UNetConfig:
    down: tuple[Level, ...]
    middle: Level | None  # pruned models have none
    up: tuple[Level, ...]  # empty in a ControlNet
    text_width: int
    in_channels: int = 4  # 9 when inpainting: the latent, the mask, the latent of the masked picture
    out_channels: int = 4
    groups: int = 32
    epsilon: float = 1e-5
    added_width: int = 0  # SDXL: the pooled text, then the sinusoids of six sizes
    size_width: int = 256  # of each of those sinusoids
    guidance_width: int = 0  # a fully distilled LCM is given the guidance, as a sinusoid

    @property
    def time_width(self) -> int:
        return self.down[0].channels


@dataclass(frozen=True, eq=False)
class UNet:
    config: UNetConfig
    weights: Weights

    def time_input(self, timestep: float) -> np.ndarray:
        """The `time` input, of shape (1, 1, 1, time_width). The ControlNets read the same one."""
        return _time_input(timestep, self.config.time_width)

    def guidance_input(self, cfg_scale: float) -> np.ndarray:
        """An LCM's `guidance` input (Luo et al. 2023). It has its sines first, and counts guidance from zero."""
        angles = 1000 * (cfg_scale - 1) * np.geomspace(1, 1e-4, self.config.guidance_width // 2)
        return np.concatenate([np.sin(angles), np.cos(angles)], dtype=np.float32).reshape(1, 1, 1, -1)

    def added_input(self, pooled: np.ndarray, height: int, width: int) -> np.ndarray:
        """SDXL's `added` input, (n, 1, 1, added_width), from (n, projection), for an uncropped picture."""
        sizes = sinusoid([height, width, 0, 0, height, width], self.config.size_width).reshape(1, -1)
        rows = pooled.reshape(-1, pooled.shape[-1]).astype(np.float32)
        return np.concatenate([rows, sizes.repeat(len(rows), 0)], axis=1)[:, None, None]


@lru_cache(1024)
def _time_input(timestep: float, width: int) -> np.ndarray:
    """It is cached, because every picture with the same schedule has the same timesteps."""
    return sinusoid([timestep], width).reshape(1, 1, 1, -1)


def sinusoid(values: Sequence[float], width: int) -> np.ndarray:
    """A row for each value: cosines, then sines."""
    half = width // 2
    angles = np.outer(values, 10000.0 ** (-np.arange(half) / half))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def _by_input(kernel: Weight) -> Weight:
    return kernel.reshape(kernel.shape[0], kernel.size // kernel.shape[0]).transpose()


def input_channels(kernel: Weight, start: int, stop: int) -> Weight:
    """The part of a convolution's kernel that reads these channels."""
    outputs, _, height, width = kernel.shape
    taps = _by_input(kernel).rows(start * height * width, stop * height * width)
    return taps.transpose().reshape(outputs, stop - start, height, width)


def joined_inputs(first: Weight, second: Weight) -> Weight:
    """One kernel that reads the channels of the first and then those of the second."""
    outputs, channels, height, width = first.shape
    taps = concat([_by_input(first), _by_input(second)])
    return taps.transpose().reshape(outputs, channels + second.shape[1], height, width)


class ImageAttention(NamedTuple):
    """An IP-Adapter's second cross-attention, which shares the queries of the text's."""

    weights: Weights
    tokens: Value  # (n, tokens, 1, text_width)
    strength: Value  # (1, 1, 1, 1)


class Conditioning(NamedTuple):
    """The inputs that every block of the UNet reads, besides the picture."""

    time: Value
    text: Value
    images: Sequence[ImageAttention] = ()


def unet(
    b: Builder,
    net: UNet,
    latent: Value,
    time: Value,
    text: Value,
    added: Value | None = None,
    residual: Callable[[int, Value], Value] | None = None,
    images: Sequence[ImageAttention] = (),
) -> Value:
    """The prediction for each item of `text`, which is (n, tokens, 1, text_width).

    `latent` and `time` may be a batch of one. `residual` gives what the ControlNets add to a value. The residuals are
    numbered from the middle block's. Each is asked for only where the up path needs it, so that the large ones have the
    longest time to arrive from another worker.
    """
    config = net.config
    layers = Layers(b, net.weights)
    conditioning = Conditioning(embed_time(layers, config, time, added), text, images)

    skips = down_path(layers, config, layers.conv("conv_in", latent, config.down[0].channels), conditioning)
    x = middle_block(layers, config, skips[-1], conditioning)
    numbers = count()

    def controlled(value: Value) -> Value:
        return value + residual(next(numbers), value) if residual else value

    x = controlled(x)
    for index, level in enumerate(config.up):
        block = layers / "up_blocks" / index
        for position in range(len(level.depths)):
            x = _stage(block, config, level, position, b.concat(x, controlled(skips.pop())), conditioning)
        if skips:
            x = block.conv("upsamplers.0.conv", b.upsample(x, skips[-1].shape.h, skips[-1].shape.w), level.channels)

    x = layers.silu(layers.group_norm("conv_norm_out", x, config.groups, config.epsilon))
    return b.repeat(layers.conv("conv_out", x, config.out_channels), text.shape.n)


def with_guidance(b: Builder, net: UNet, time: Value) -> Value:
    """The `time` for `unet`. For an LCM this adds the input `guidance` to the graph."""
    if not net.config.guidance_width:
        return time
    guidance = b.input("guidance", (1, 1, 1, net.config.guidance_width))
    return time + Layers(b, net.weights).linear(GUIDANCE_LAYER, guidance, net.config.time_width, bias=False)


def perceptron(layers: Layers, config: UNetConfig, x: Value) -> Value:
    """The two layers that turn a vector into a term of the time embedding."""
    width = 4 * config.time_width
    return layers.linear("linear_2", layers.silu(layers.linear("linear_1", x, width)), width)


def embed_time(
    layers: Layers, config: UNetConfig, time: Value, added: Value | None, control_type: Value | None = None
) -> Value:
    """The time embedding after the SiLU that every residual block would otherwise apply to it."""
    embedding = perceptron(layers / "time_embedding", config, time)
    if control_type is not None:
        embedding = embedding + control_type
    if config.added_width:
        if added is None:
            raise ValueError("an SDXL network needs the `added` input")
        embedding = embedding + perceptron(layers / "add_embedding", config, added)
    return layers.silu(embedding)


def down_path(layers: Layers, config: UNetConfig, x: Value, conditioning: Conditioning) -> list[Value]:
    """The skip connections, starting with `x` itself."""
    skips = [x]
    for index, level in enumerate(config.down):
        block = layers / "down_blocks" / index
        for position in range(len(level.depths)):
            skips.append(_stage(block, config, level, position, skips[-1], conditioning))
        if index < len(config.down) - 1:
            skips.append(block.conv("downsamplers.0.conv", skips[-1], level.channels, stride=2))
    return skips


def middle_block(layers: Layers, config: UNetConfig, x: Value, conditioning: Conditioning) -> Value:
    if config.middle is not None:
        for position in range(len(config.middle.depths)):
            x = _stage(layers / "mid_block", config, config.middle, position, x, conditioning)
    return x


def _stage(
    block: Layers, config: UNetConfig, level: Level, position: int, x: Value, conditioning: Conditioning
) -> Value:
    block.builder.begin_block()
    x = resnet(block / "resnets" / position, x, level.channels, config.groups, config.epsilon, conditioning.time)
    if not level.depths[position]:
        return x
    layers = block / "attentions" / position
    h = layers.linear(
        "proj_in", layers.group_norm("norm", x, config.groups, 1e-6), level.channels, rounding=PICTURE_LAYER
    )
    for index in range(level.depths[position]):
        block.builder.begin_block()
        h = _transformer_block(layers / "transformer_blocks" / index, h, conditioning, level.heads)
    x, h = layers.builder.same_batch(x, h)
    return layers.linear("proj_out", h, level.channels, rounding=PICTURE_LAYER) + x


def _transformer_block(layers: Layers, x: Value, conditioning: Conditioning, heads: int) -> Value:
    x = _self_attention(layers / "attn1", layers.layer_norm("norm1", x), heads, x)
    x = _cross_attention(layers / "attn2", layers.layer_norm("norm2", x), conditioning, heads, x)
    h = layers.linear("ff.net.0.proj", layers.layer_norm("norm3", x), 8 * x.shape.c, rounding=PICTURE_LAYER)
    return layers.linear("ff.net.2", layers.builder.geglu(h), x.shape.c, rounding=PICTURE_LAYER) + x


def _self_attention(layers: Layers, x: Value, heads: int, residual: Value) -> Value:
    q, k, v = (layers.linear(f"to_{name}", x, x.shape.c, bias=False, rounding=PICTURE_LAYER) for name in "qkv")
    return _attention_output(layers, layers.builder.attention(q, k, v, heads), residual)


def _cross_attention(layers: Layers, x: Value, conditioning: Conditioning, heads: int, residual: Value) -> Value:
    b = layers.builder
    channels = x.shape.c
    q = layers.linear("to_q", x, channels, bias=False, rounding=PICTURE_LAYER)
    k, v = (layers.linear(name, conditioning.text, channels, bias=False) for name in ("to_k", "to_v"))
    h = b.attention(q, k, v, heads)
    for image in conditioning.images:
        adapter = Layers(b, image.weights, layers.prefix)
        k, v = (adapter.linear(name, image.tokens, channels, bias=False) for name in ("to_k_ip", "to_v_ip"))
        # The strength scales the values rather than the result, because those are computed only once a picture.
        h = h + b.attention(q, k, b.scale(v, image.strength), heads)
    return _attention_output(layers, h, residual)


def _attention_output(layers: Layers, h: Value, residual: Value) -> Value:
    h, residual = layers.builder.same_batch(h, residual)
    return layers.linear("to_out.0", h, h.shape.c, rounding=PICTURE_LAYER) + residual
