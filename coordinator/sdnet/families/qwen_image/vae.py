"""Qwen-Image 2.1's VAE: Wan's video network on a single frame, with an alpha channel."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdnet.families.binding import ModelPart
from sdnet.families.dit.model import Dit
from sdnet.families.interface import AUTOENCODER, LatentSpace
from sdnet.families.vae import Autoencoder, LatentStatistics
from sdnet.files.tensors import renamed
from sdnet.networks.layers import Layers, Weights, packed
from sdnet.pictures.preview import Previewer
from sdnet.runs import Blueprint
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import Rearrange
from sdnet_proto.weights import from_array

# These are the statistics of the published VAE's latents, which its file does not hold.
_MEANS = (
    0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.651, 0.2732, 0.7562,
    -0.6163, -1.0277, 3.8363, 2.021, 0.0472, 0.932, 2.0087, 2.4954, -0.1391, -1.4249, 1.8464, -0.5236, 1.2826,
    3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342, -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076,
    1.7376, -1.0914, -1.9435, -0.2784, -1.368, 0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.096, -1.326, -2.0211,
    -5.0179, 0.5275, 4.0162, 1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304,
)  # fmt: skip
_DEVIATIONS = (
    3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.791, 3.0785, 3.65, 3.9308, 3.0904, 2.8778, 3.7675,
    3.732, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454, 3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719,
    3.7498, 4.283, 3.5694, 4.2467, 3.9037, 3.2947, 5.077, 3.5075, 3.27, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833,
    3.1286, 4.1819, 3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.055, 5.5614, 4.2963, 4.408, 3.4959,
    3.8747, 3.7608, 3.5735, 3.149, 3.7662, 3.6746, 3.4563, 3.8161,
)  # fmt: skip
# These patterns turn the names of Wan's own code, which ComfyUI uses, into diffusers' names.
_WAN_NAMES = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.\d+\.(?=resample|time_conv)", r".\1_blocks.\2.\1sampler."),
    (r"\.(up|down)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    *(
        (rf"\.residual\.{index}\.", f".{name}.")
        for index, name in ((0, "norm1"), (2, "conv1"), (3, "norm2"), (6, "conv2"))
    ),
    (r"\.shortcut\.", ".conv_shortcut."),
)


@dataclass(frozen=True)
class QwenVaeConfig:
    encoder_widths: tuple[int, ...] = (96, 192, 384, 768, 768)  # each but the last then halves the picture
    decoder_widths: tuple[int, ...] = (1152, 1152, 576, 288, 144)
    temporal: tuple[bool, ...] = (False, True, True, True)  # whether a halving would halve a video's frames too
    blocks: int = 2
    colours: int = 4
    statistics: LatentStatistics = LatentStatistics(_MEANS, _DEVIATIONS)  # noqa: RUF009

    @property
    def channels(self) -> int:
        return len(self.statistics.means)

    @property
    def downscale(self) -> int:
        return 1 << len(self.temporal)


def read(part: ModelPart) -> tuple[ModelPart, Autoencoder]:
    tensors = part.tensors
    for theirs, ours in _WAN_NAMES:
        tensors = renamed(tensors, partial(re.sub, theirs, ours))
    part = replace(part, tensors=tensors)
    levels = range(max(1, part.count("decoder.up_blocks.", 8)))
    channels = part.dim("decoder.conv_in.weight", 1)
    widths = tuple(part.dim(f"decoder.up_blocks.{index}.resnets.0.conv1.weight") for index in levels)
    names = [f"encoder.down_blocks.{index}.resnets.0.conv1.weight" for index in levels]
    config = QwenVaeConfig(
        encoder_widths=tuple(map(part.dim, names)) if names[0] in part else widths[::-1],
        decoder_widths=widths,
        temporal=tuple(f"decoder.up_blocks.{index}.upsampler.time_conv.weight" in part for index in levels[-2::-1]),
        blocks=part.count("decoder.up_blocks.0.resnets.", 8) - 1,
        colours=part.dim("decoder.conv_out.weight"),
        statistics=LatentStatistics(
            part.float_list("latents_mean", _MEANS[:channels]), part.float_list("latents_std", _DEVIATIONS[:channels])
        ),
    )
    if config.colours not in (3, 4):
        raise part.unsupported("a video VAE")
    return part, autoencoder(config)


def autoencoder(config: QwenVaeConfig) -> Autoencoder:
    def space(weights: Weights) -> LatentSpace:
        net = (Dit(config, weights),)
        encoder = Blueprint(_encoder_graph, net) if "encoder.conv_in.weight" in weights else None
        decoder = Blueprint(_decoder_graph, net)
        previewer = Previewer(config.channels)
        return LatentSpace(config.channels, config.downscale, decoder, encoder, previewer, alpha=config.colours == 4)

    def build(weights: Weights) -> object:
        return [graph(Dit(config, weights), 1, 1) for graph in (_encoder_graph, _decoder_graph)]

    return Autoencoder(config.channels, build, space)


def _encoder_graph(net: Dit[QwenVaeConfig], rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    config = net.config
    layers = Layers(b, net.weights) / "encoder"
    x = b.input("x", (1, rows * config.downscale, columns * config.downscale, config.colours))
    x = layers.conv("conv_in", x, config.encoder_widths[0])
    for index, width in enumerate(config.encoder_widths):
        block = layers / "down_blocks" / index
        skipped = x
        for position in range(config.blocks):
            x = _resnet(block / "resnets" / position, x, width)
        if index < len(config.temporal):
            x = block.conv("downsampler.resample.1", x, width, stride=2, padding=(0, 0, 1, 1))
            skipped = _averaged(packed(skipped, by_channel=True), width, 4, 1 + config.temporal[index])
        elif skipped.shape.c != width:
            skipped = _averaged(skipped, width, 1, 1)
        x = x + skipped
    moments = _head(layers, _middle_block(layers / "mid_block", x), 2 * config.channels)
    moments = Layers(b, net.weights).linear("quant_conv", moments, moments.shape.c)
    return b.finish(y=config.statistics.normalised(b.slice(moments, 0, config.channels)))


def _decoder_graph(net: Dit[QwenVaeConfig], rows: int, columns: int) -> Graph:
    b = Builder(AUTOENCODER)
    config = net.config
    layers = Layers(b, net.weights) / "decoder"
    x = config.statistics.restored(b.input("x", (1, rows, columns, config.channels)))
    x = Layers(b, net.weights).linear("post_quant_conv", x, config.channels)
    x = layers.conv("conv_in", x, config.decoder_widths[0])
    x = _middle_block(layers / "mid_block", x)
    for index, width in enumerate(config.decoder_widths):
        block = layers / "up_blocks" / index
        skipped = x
        for position in range(config.blocks + 1):
            x = _resnet(block / "resnets" / position, x, width)
        if index < len(config.temporal):
            skipped = _repeated(skipped, width, 1 + config.temporal[-1 - index])
            x = block.conv("upsampler.resample.1", b.upsample(x), width) + skipped
    return b.finish(y=_head(layers, x, config.colours))


def _averaged(x: Value, width: int, cells: int, frames: int) -> Value:
    """The downward shortcut takes means over groups of (channel, frame, cell). Earlier frames are zeros."""
    group = x.shape.c * frames // width
    means = np.eye(width, dtype=np.float16).repeat(group, 1).reshape(width, -1, frames, cells) / np.float16(group)
    return x.builder.linear(x, from_array(means[:, :, -1].reshape(width, -1)))


def _repeated(x: Value, width: int, frames: int) -> Value:
    """The upward shortcut repeats channels to fill (channel, frame, row, column), and keeps the last frame."""
    _, _, w, c = x.shape
    copies = 4 * frames * width // c
    strides = (2 // copies, c, 1 // copies, 4 * frames // copies)
    return x.builder.apply(Rearrange((1, 2), 2 * w, width, (2, w, 2, width), strides, 4 * (frames - 1) // copies), x)


def _norm(layers: Layers, name: str, x: Value) -> Value:
    return layers.builder.ada_norm(x, 1e-12, gain=layers.weight(f"{name}.gamma", x.shape.c))


def _resnet(layers: Layers, x: Value, width: int) -> Value:
    h = layers.silu(_norm(layers, "norm2", layers.conv("conv1", layers.silu(_norm(layers, "norm1", x)), width)))
    x = x if x.shape.c == width else layers.linear("conv_shortcut", x, width)
    return layers.conv("conv2", h, width) + x


def _middle_block(layers: Layers, x: Value) -> Value:
    b = layers.builder
    width = x.shape.c
    attention = layers / "attentions.0"
    x = _resnet(layers / "resnets.0", x, width)
    joined = attention.linear("to_qkv", _norm(attention, "norm", x), 3 * width)
    q, k, v = (b.slice(joined, index * width, width) for index in range(3))
    return _resnet(layers / "resnets.1", attention.linear("proj", b.attention(q, k, v, heads=1), width) + x, width)


def _head(layers: Layers, x: Value, channels: int) -> Value:
    return layers.conv("conv_out", layers.silu(_norm(layers, "norm_out", x)), channels)
