"""Qwen3-VL's vision tower, through which the text encoder sees reference pictures."""

from __future__ import annotations

import math
import re
import threading
from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdnet.families.binding import Binding, ModelPart, bind_network, hashed_weights, numbers_after, warn_unexplained
from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.model import Dit
from sdnet.families.interface import TEXT_ENCODER, FileKind, ModelFiles
from sdnet.families.kinds import expect
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Source, open_part
from sdnet.files.tensors import Tensors, by_name
from sdnet.networks.layers import Layers, regrouped
from sdnet.networks.transformer import TOKEN_LAYER, axial_table, grid
from sdnet.pictures import flattened, to_array
from sdnet.runs import Blueprint, Phase, PhaseKind, Run, Runner
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.halves import widened

PATCH, EPSILON = 16, 1e-6
_PLACES = "pos_embed.weight"
_PUBLISHED_TAPS = {24: (5, 11, 17), 27: (8, 16, 24)}  # by depth
_PREFIX = re.compile(r"(.*\.)?visual\.|v\.|(?=mm\.)")
# transformers' names, and those of llama.cpp's mmproj files.
_ALIASES = Aliases(
    {
        "patch_embed.proj patch_embd": "patches",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        "merger.linear_fc1 mm.0": "merger.fc1",
        "merger.linear_fc2 mm.2": "merger.fc2",
        **within(
            "deepstack_merger_list.# deepstack.#",
            "deepstack.#",
            {"norm": "norm", "linear_fc1 fc1": "fc1", "linear_fc2 fc2": "fc2"},
        ),
        **within(
            "blocks.# blk.#",
            "blocks.#",
            {
                "attn.qkv attn_qkv": "q k v",
                "attn.proj attn_out": "out",
                "norm1 ln1": "norm1",
                "norm2 ln2": "norm2",
                "mlp.linear_fc1 ffn_up": "up",
                "mlp.linear_fc2 ffn_down": "down",
            },
        ),
    }
)


@dataclass(frozen=True)
class VisionConfig:
    width: int
    hidden: int
    blocks: int
    heads: int
    text_width: int
    taps: tuple[tuple[int, int], ...]  # each block whose output goes into the encoder, with its merger's number


class VisionTower:
    """Its weights are hashed only when a picture first has references."""

    def __init__(self, config: VisionConfig, part: ModelPart, binding: Binding) -> None:
        self.config = config
        self._places = part.tensors[_PLACES]
        self._binding = binding
        self._net: Dit[VisionConfig] | None = None
        self._lock = threading.Lock()

    def load(self) -> Dit[VisionConfig]:
        with self._lock:
            self._net = self._net or Dit(self.config, hashed_weights([self._binding])[0])
            return self._net

    def run(self, picture: Image.Image) -> Run:
        return Run(TEXT_ENCODER, Blueprint(vision_graph, (self.load(), picture.width * picture.height // PATCH**2)))

    def features(self, picture: Image.Image, run: Runner) -> list[np.ndarray]:
        """Return the tokens that stand for the picture, and then what each tap adds to them."""
        rows, columns = picture.height // PATCH, picture.width // PATCH
        squares = grid(range(0, rows, 2), range(0, columns, 2), (0, 1), (0, 1))  # four patches make a token
        places = squares[:, :2] + squares[:, 2:]
        y, x = places.T
        pixels = to_array(flattened(picture)).reshape(rows, PATCH, columns, PATCH, 3).transpose(0, 2, 4, 1, 3)
        side = math.isqrt(self._places.shape[0])
        # The learnt square of positions is stretched over the picture, corner to corner.
        down, across = (
            np.maximum(1 - abs(np.linspace(0, side - 1, n)[:, None] - np.arange(side)), 0) for n in (rows, columns)
        )
        learnt = self._places.floats()[: side**2].reshape(side, -1)
        stretched = across.astype(np.float32) @ (down.astype(np.float32) @ learnt).reshape(rows, side, -1)
        inputs = {
            "patches": pixels[y, x].reshape(1, len(y), 1, -1),
            "places": stretched[y, x][None, :, None],
            "angles": axial_table(places, [self.config.width // self.config.heads // 2] * 2, 10000),
        }
        outputs = run(Phase(PhaseKind.TEXT, (self.run(picture),)), inputs)
        return [widened(outputs[name]) for name in ("tokens", *(f"tap{block}" for block, _ in self.config.taps))]


@about_option("llm_vision")
def open_vision(files: ModelFiles, llm: Source, text_width: int) -> VisionTower | None:
    source = llm if files.llm_vision is None else open_part(files.llm_vision, "vision tower", "text_encoder")
    tensors = by_name(
        (name[match.end() :], each) for name, each in source.file.tensors.items() if (match := _PREFIX.match(name))
    )
    if not tensors:
        if source is not llm:
            expect(source.shown, source.file, FileKind.VISION)
        return None
    settings = source.settings.get("vision_config")
    part = ModelPart(
        f"the vision tower of {source.shown}",
        _by_frame(_ALIASES.renamed(tensors)),
        settings if isinstance(settings, dict) else {},
    )
    blocks = part.count("blocks.")
    mergers = numbers_after(part.tensors, "deepstack.")
    if blocks in _PUBLISHED_TAPS and not mergers:  # its other tensors are those of Qwen3-VL's
        raise ModelError(
            f"{source.shown} is Qwen3.5's vision tower, not Qwen3-VL's", remedy="use Qwen3-VL's mmproj file"
        )
    by_block = mergers != list(range(len(mergers)))  # as llama.cpp numbers them
    taps = (
        mergers if by_block else part.int_list("deepstack_visual_indexes", _PUBLISHED_TAPS.get(blocks, tuple(mergers)))
    )
    config = VisionConfig(
        width=part.dim(_PLACES, 1),
        hidden=part.dim("blocks.0.up.weight"),
        blocks=blocks,
        heads=part.int_setting("num_heads", 16),
        text_width=part.dim("merger.fc2.weight"),
        taps=tuple(zip(taps, mergers, strict=False)),
    )
    if config.text_width != text_width:
        raise ModelError(
            f"{part.shown} is for an encoder of width {config.text_width}, but {llm.shown} has {text_width}"
        )
    binding = bind_network(part, lambda weights: vision_graph(Dit(config, weights), 4), _PLACES.__eq__)
    warn_unexplained(source.shown, binding.unexplained)
    return VisionTower(config, part, binding.quantised(files.quantise))


def _by_frame(tensors: Tensors) -> Tensors:
    """The first layer has a filter for each of two frames, which llama.cpp stores apart."""
    first, second = tensors.pop("patches.weight", None), tensors.pop("patch_embd.weight.1", None)
    if first and len(first.shape) == 5 and first.shape[2] == 2:
        first, second = (first.selected(2, frame) for frame in range(2))
    return tensors | ({"patches.first": first, "patches.second": second} if first and second else {})


def vision_graph(net: Dit[VisionConfig], patches: int) -> Graph:
    b = Builder(TEXT_ENCODER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width
    outputs = {}
    # A still picture fills both frames, so their filters are added.
    first = layers.weight("patches.first", width, 3, PATCH, PATCH)
    filters = first + layers.weight("patches.second", width, 3, PATCH, PATCH)
    x = b.input("patches", (1, patches, 1, 3 * PATCH**2))
    x = b.linear(x, filters.reshape(width, x.shape.c), layers.weight("patches.bias", width))
    x = x + b.input("places", (1, patches, 1, width))
    angles = b.input("angles", (1, patches, 1, width // config.heads))
    for index in range(config.blocks):
        b.begin_block()
        x = _block(layers / "blocks" / index, config, x, angles)
        if (number := dict(config.taps).get(index)) is not None:
            merger = layers / "deepstack" / number
            outputs[f"tap{index}"] = _merged(merger, config, merger.layer_norm("norm", regrouped(x, 4, 1, 1), EPSILON))
    x = regrouped(layers.layer_norm("merger.norm", x, EPSILON), 4, 1, 1)
    return b.finish(tokens=_merged(layers / "merger", config, x), **outputs)


def _block(layers: Layers, config: VisionConfig, x: Value, angles: Value) -> Value:
    b = layers.builder
    h = layers.layer_norm("norm1", x, EPSILON)
    q, k = (b.rotary(layers.linear(name, h, config.width), angles, None, EPSILON, halves=True) for name in "qk")
    x = layers.linear("out", b.attention(q, k, layers.linear("v", h, config.width), config.heads), config.width) + x
    h = b.activation(layers.linear("up", layers.layer_norm("norm2", x, EPSILON), config.hidden), "gelu_tanh")
    return layers.linear("down", b.headroom(h, 1), config.width) + x


def _merged(layers: Layers, config: VisionConfig, x: Value) -> Value:
    x = layers.builder.activation(layers.linear("fc1", x, x.shape.c, rounding=TOKEN_LAYER), "gelu")
    return layers.linear("fc2", x, config.text_width, rounding=TOKEN_LAYER)
