"""Wan's video VAE, run on a single frame.

Krea 2 and Anima use that of Wan 2.1. Qwen-Image 2.1's is built like Wan 2.2's, with shortcuts around each level, and
has an alpha channel.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdnet.families.binding import ModelPart
from sdnet.families.dit.model import Dit
from sdnet.families.interface import AUTOENCODER, LatentSpace
from sdnet.families.vae import Autoencoder, LatentStatistics
from sdnet.files.tensors import Tensors, renamed
from sdnet.networks.layers import Layers, Weights, packed
from sdnet.pictures.preview import Previewer
from sdnet.runs import Blueprint
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import Rearrange
from sdnet_proto.weights import from_array

# These are the statistics of the published VAEs' latents, which their files do not hold.
_WAN_MEANS = (
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632, -0.1922,
    -0.9497, 0.2503, -0.2921,
)  # fmt: skip
_WAN_DEVIATIONS = (
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253,
    2.8251, 1.916,
)  # fmt: skip
_QWEN_MEANS = (
    0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.651, 0.2732, 0.7562,
    -0.6163, -1.0277, 3.8363, 2.021, 0.0472, 0.932, 2.0087, 2.4954, -0.1391, -1.4249, 1.8464, -0.5236, 1.2826,
    3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342, -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076,
    1.7376, -1.0914, -1.9435, -0.2784, -1.368, 0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.096, -1.326, -2.0211,
    -5.0179, 0.5275, 4.0162, 1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304,
)  # fmt: skip
_QWEN_DEVIATIONS = (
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
    (r"\.upsamplers\.0\.", ".upsampler."),
)


_FLAT_LAYER = re.compile(
    r"(?:en|de)coder\.(up|down)(?:samples|_blocks)\.([0-9]{1,4})\.(?=norm|conv|resample|time_conv)"
)


@dataclass(frozen=True)
class WanVaeConfig:
    encoder_widths: tuple[int, ...]  # each but the last then halves the picture
    decoder_widths: tuple[int, ...]
    statistics: LatentStatistics
    # With shortcuts around the levels, this says whether each halving would halve a video's frames too.
    temporal: tuple[bool, ...] | None = None
    blocks: int = 2
    colours: int = 3

    @property
    def channels(self) -> int:
        return len(self.statistics.means)

    @property
    def downscale(self) -> int:
        return 1 << len(self.decoder_widths) - 1


WAN_2_1 = WanVaeConfig((96, 192, 384, 384), (384, 384, 192, 96), LatentStatistics(_WAN_MEANS, _WAN_DEVIATIONS))
QWEN_IMAGE_2_1 = WanVaeConfig(
    encoder_widths=(96, 192, 384, 768, 768),
    decoder_widths=(1152, 1152, 576, 288, 144),
    statistics=LatentStatistics(_QWEN_MEANS, _QWEN_DEVIATIONS),
    temporal=(False, True, True, True),
    colours=4,
)


def read(part: ModelPart, like: WanVaeConfig) -> tuple[ModelPart, Autoencoder]:
    """`like` is the published VAE, which supplies what the weights do not show."""
    tensors = part.tensors
    for theirs, ours in _WAN_NAMES:
        tensors = renamed(tensors, partial(re.sub, theirs, ours))
    # Time is padded with zeros before the first frame, so that frame meets only the last slice of a kernel.
    tensors = {
        name: each.selected(2, each.shape[2] - 1) if len(each.shape) == 5 else each for name, each in tensors.items()
    }
    part = replace(part, tensors=_in_levels(tensors))
    levels = range(max(1, part.count("decoder.up_blocks.", 8)))
    channels = part.dim("decoder.conv_in.weight", 1)
    widths = tuple(part.dim(f"decoder.up_blocks.{index}.resnets.0.conv1.weight") for index in levels)
    names = [f"encoder.down_blocks.{index}.resnets.0.conv1.weight" for index in levels]
    temporal = tuple(f"decoder.up_blocks.{index}.upsampler.time_conv.weight" in part for index in levels[-2::-1])
    config = WanVaeConfig(
        encoder_widths=tuple(map(part.dim, names)) if names[0] in part else widths[::-1],
        decoder_widths=widths,
        statistics=LatentStatistics(
            part.float_list("latents_mean", like.statistics.means[:channels]),
            part.float_list("latents_std", like.statistics.deviations[:channels]),
        ),
        temporal=temporal if like.temporal else None,
        blocks=part.count("decoder.up_blocks.0.resnets.", 8) - 1,
        colours=part.dim("decoder.conv_out.weight"),
    )
    if config.colours not in (3, 4):
        raise part.unsupported("a video VAE")
    return part, autoencoder(config)


def _in_levels(tensors: Tensors) -> Tensors:
    """Wan 2.1 numbers all the layers of a half in one row, where each resampling layer ends a level."""
    ends = {
        (match[1], int(match[2])) for name in tensors if ".resample." in name and (match := _FLAT_LAYER.match(name))
    }

    def nested(match: re.Match[str]) -> str:
        way, number = match[1], int(match[2])
        earlier = [end for own, end in ends if own == way and end < number]
        layer = f"{way}sampler" if (way, number) in ends else f"resnets.{number - max(earlier, default=-1) - 1}"
        return f"{match[0].partition('.')[0]}.{way}_blocks.{len(earlier)}.{layer}."

    return renamed(tensors, partial(_FLAT_LAYER.sub, nested))


def autoencoder(config: WanVaeConfig) -> Autoencoder:
    def space(weights: Weights) -> LatentSpace:
        net = (Dit(config, weights),)
        encoder = Blueprint(_encoder_graph, net) if "encoder.conv_in.weight" in weights else None
        decoder = Blueprint(_decoder_graph, net)
        previewer = Previewer(config.channels)
        return LatentSpace(config.channels, config.downscale, decoder, encoder, previewer, alpha=config.colours == 4)

    def build(weights: Weights) -> object:
        return [graph(Dit(config, weights), 1, 1) for graph in (_encoder_graph, _decoder_graph)]

    return Autoencoder(config.channels, build, space)


def _encoder_graph(net: Dit[WanVaeConfig], rows: int, columns: int) -> Graph:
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
        is_last = index == len(config.encoder_widths) - 1
        if not is_last:
            x = block.conv("downsampler.resample.1", x, width, stride=2, padding=(0, 0, 1, 1))
        if config.temporal and not is_last:
            x = x + _averaged(packed(skipped, by_channel=True), width, 4, 1 + config.temporal[index])
        elif config.temporal:
            x = x + (skipped if skipped.shape.c == width else _averaged(skipped, width, 1, 1))
    moments = _head(layers, _middle_block(layers / "mid_block", x), 2 * config.channels)
    moments = Layers(b, net.weights).linear("quant_conv", moments, moments.shape.c)
    return b.finish(y=config.statistics.normalised(b.slice(moments, 0, config.channels)))


def _decoder_graph(net: Dit[WanVaeConfig], rows: int, columns: int) -> Graph:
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
        if index == len(config.decoder_widths) - 1:
            break
        if config.temporal:
            skipped = _repeated(skipped, width, 1 + config.temporal[-1 - index])
            x = block.conv("upsampler.resample.1", b.upsample(x), width) + skipped
        else:
            x = block.conv("upsampler.resample.1", b.upsample(x), width // 2)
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
