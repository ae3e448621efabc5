"""Krea 2's transformer: one stream of picture and text, and a small transformer that fuses the encoder's states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence, packed, regrouped, unpacked
from sdnet.networks.transformer import (
    LATENT_LAYER,
    MODULATION_LAYER,
    STREAM_HEADROOM,
    TIME_WIDTH,
    TOKEN_LAYER,
    feed_forward,
    grouped_attention,
    heads_normed,
    linear,
    projected,
)
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import DEFAULT_ROUNDING, Rearrange
from sdnet_proto.weights import Weight, from_array

EPSILON = 1e-5
TOKENS_AT_ONCE = 16  # so many tokens share one attention among their states; more would exceed a value's channels
_MODULATIONS = "attention_scale attention_shift attention_gate ffn_scale ffn_shift ffn_gate"

_BLOCK = {
    **{f"attn.w{name} attn.to_{name}": name for name in "qkv"},
    **{f"attn.qknorm.{name}norm attn.norm_{name}": f"{name}_norm" for name in "qk"},
    "attn.gate attn.to_gate": "attention_opening",
    "attn.wo attn.to_out.0": "out",
    **{f"mlp.{name} ff.{name}": name for name in ("gate", "up", "down")},
    "prenorm norm1": "attention_norm",
    "postnorm norm2": "ffn_norm",
}
_TABLES = "mod mod.lin modulation.lin scale_shift_table"  # a LoRA's difference has the tensor's own name
# The single file's names, and diffusers'.
ALIASES = Aliases(
    {
        "first img_in": "img_in",
        "tmlp.0 time_embed.linear_1": "time.in_layer",
        "tmlp.2 time_embed.linear_2": "time.out_layer",
        "tproj.1 time_mod_proj": " ".join(f"time.{name}" for name in _MODULATIONS.split()),
        "txtmlp.0 txt_in.norm": "txt_in.norm",
        "txtmlp.1 txt_in.linear_1": "txt_in.in_layer",
        "txtmlp.3 txt_in.linear_2": "txt_in.out_layer",
        "txtfusion.projector text_fusion.projector": "projector",
        **within("txtfusion.layerwise_blocks.# text_fusion.layerwise_blocks.#", "layerwise_blocks.#", _BLOCK),
        **within("txtfusion.refiner_blocks.# text_fusion.refiner_blocks.#", "refiner_blocks.#", _BLOCK),
        **within("blocks.# transformer_blocks.#", "blocks.#", _BLOCK | {_TABLES: _MODULATIONS}),
        **within("last final_layer", "last", {"linear": "linear", "norm": "norm", _TABLES: "scale shift"}),
    }
)


@dataclass(frozen=True)
class FusionConfig:
    width: int = 2560
    hidden: int = 6912
    states: int = 12
    head: int = 128
    layerwise_blocks: int = 2
    refiner_blocks: int = 2


@dataclass(frozen=True)
class Krea2Config:
    width: int = 6144
    key_width: int = 1536
    hidden: int = 16384
    blocks: int = 28
    channels: int = 16
    axes: tuple[int, ...] = (32, 48, 48)
    base: float = 1000.0
    fusion: FusionConfig = FusionConfig()

    @property
    def text_width(self) -> int:
        return self.fusion.width * self.fusion.states


def _gain(layers: Layers, name: str, channels: int) -> Weight:
    """The file stores each gain as an offset from 1."""
    return layers.weight(f"{name}.weight", channels) + from_array(np.ones(1))


def _norm(layers: Layers, name: str, x: Value, *modulation: Value) -> Value:
    return layers.builder.ada_norm(x, EPSILON, *modulation, gain=_gain(layers, name, x.shape.c))


def _gated_output(layers: Layers, x: Value, attended: Value) -> Value:
    opened = layers.builder.glu(linear(layers, "attention_opening", x, x.shape.c), attended)
    return projected(layers, "out", opened, x.shape.c)


def fused_text(b: Builder, net: Dit[Krea2Config], states: Sequence[Value], visible: Value) -> Value:
    """Turn the encoder's states into the denoiser's text tokens. Neither the picture nor the time has a part in it."""
    config = net.config.fusion
    layers = Layers(b, net.weights)
    x = regrouped(b.headroom(reduce(b.concat, states), 1), 1, 1, config.states)  # each state is a column
    for index in range(config.layerwise_blocks):
        b.begin_block()
        x = _fusion_block(layers / "layerwise_blocks" / index, config, x, None)
    states_last = Rearrange(
        (1, 1), config.width, config.states, (1, 1, config.width, config.states), (0, 0, 1, config.width)
    )
    x = regrouped(linear(layers, "projector", b.apply(states_last, x), 1, LATENT_LAYER), 1, 1, 1)
    for index in range(config.refiner_blocks):
        b.begin_block()
        x = _fusion_block(layers / "refiner_blocks" / index, config, x, visible)
    x = layers.linear("txt_in.in_layer", _norm(layers, "txt_in.norm", x), net.config.width, rounding=TOKEN_LAYER)
    x = b.headroom(b.activation(x, "gelu_tanh"), STREAM_HEADROOM)
    return layers.linear("txt_in.out_layer", x, net.config.width, rounding=TOKEN_LAYER)


def _fusion_block(layers: Layers, config: FusionConfig, x: Value, visible: Value | None) -> Value:
    """With `visible` the tokens attend to each other. Without it, the states of each token do."""
    h = _norm(layers, "attention_norm", x)
    q, k, v = (linear(layers, name, h, config.width) for name in "qkv")
    q = heads_normed(q, _gain(layers, "q_norm", config.head), EPSILON)
    k = heads_normed(k, _gain(layers, "k_norm", config.head), EPSILON)
    heads = config.width // config.head
    attended = layers.builder.attention(q, k, v, heads, visible=visible) if visible else _within_rows(q, k, v, heads)
    x = _gated_output(layers, h, attended) + x
    return feed_forward(layers, _norm(layers, "ffn_norm", x), config.hidden) + x


def _within_rows(q: Value, k: Value, v: Value, heads: int) -> Value:
    """Attention among the columns of each row. Several rows are laid side by side, where they count as more heads."""
    b = q.builder
    _, rows, columns, width = q.shape
    count = TOKENS_AT_ONCE
    side_by_side = Rearrange(
        (count, columns), 1, count * width, (1, columns, count, width), (0, width, columns * width, 1)
    )
    back = Rearrange((columns, count), columns, width, (1, count, columns, width), (0, width, count * width, 1))
    laid = [b.apply(side_by_side, each) for each in (q, k, v)]
    groups = ([b.rows(each, group * columns, columns) for each in laid] for group in range(rows // count))
    return b.apply(back, b.stack(*(b.attention(q, k, v, count * heads) for q, k, v in groups)))


def krea2_graph(net: Dit[Krea2Config], rows: int, columns: int, batch: int, tokens: int) -> Graph:
    """The sequence is the picture and then the text, whose padding no token sees."""
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width
    patches = rows * columns // 4
    time = layers.linear("time.in_layer", b.input("time", (1, 1, 1, TIME_WIDTH)), width)
    time = layers.linear("time.out_layer", b.activation(time, "gelu_tanh"), width, rounding=MODULATION_LAYER)
    activated = b.activation(time, "gelu_tanh")
    shared = {
        name: layers.linear(f"time.{name}", activated, width, rounding=MODULATION_LAYER)
        for name in _MODULATIONS.split()
    }
    one = b.input("one", (1, 1, 1, 1), "job")

    def with_offset(own: Layers, name: str, vector: Value) -> Value:
        """All blocks share the time's modulation, and each adds a learnt vector to it."""
        return vector + linear(own, name, one, width, LATENT_LAYER)

    latent = as_sequence(packed(b.input("latent", (1, rows, columns, config.channels)), by_channel=True))
    image = b.headroom(layers.linear("img_in", latent, width, rounding=LATENT_LAYER), STREAM_HEADROOM)
    text = b.affine(b.input("text", (batch, tokens, 1, width), "job"), STREAM_HEADROOM)
    x = b.stack(image, text)
    angles = b.input("angles", (1, patches + tokens, 1, sum(config.axes)), "job")
    visible = b.input("visible", (batch, 1, 1, 2), "job")
    for index in range(config.blocks):
        b.begin_block()
        block = layers / "blocks" / index
        modulation = {name: with_offset(block, name, vector) for name, vector in shared.items()}
        x = _block(block, config, x, modulation, angles, visible)
    last = layers / "last"
    normed = _norm(last, "norm", b.rows(x, 0, patches), *(with_offset(last, name, time) for name in ("scale", "shift")))
    y = last.linear("linear", normed, 4 * config.channels, rounding=LATENT_LAYER)
    return b.finish(y=unpacked(as_grid(y, columns // 2), by_channel=True))


def _block(
    layers: Layers, config: Krea2Config, x: Value, modulation: dict[str, Value], angles: Value, visible: Value
) -> Value:
    b = layers.builder
    head = angles.shape.c

    def normed(name: str, x: Value) -> Value:
        return _norm(layers, f"{name}_norm", x, modulation[f"{name}_scale"], modulation[f"{name}_shift"])

    # Four query heads share each key and value, so these two layers are little work and are not rounded to 8 bits.
    h = normed("attention", x)
    k, v = (linear(layers, name, h, config.key_width, DEFAULT_ROUNDING) for name in "kv")
    k = b.rotary(k, angles, _gain(layers, "k_norm", head), EPSILON)
    q = b.rotary(linear(layers, "q", h, config.width), angles, _gain(layers, "q_norm", head), EPSILON)
    attended = grouped_attention(q, k, v, head, visible)
    x = b.gated_add(x, _gated_output(layers, h, attended), modulation["attention_gate"])
    return b.gated_add(x, feed_forward(layers, normed("ffn", x), config.hidden), modulation["ffn_gate"])
