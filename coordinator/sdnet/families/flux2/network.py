"""FLUX.2's transformer: blocks with a stream each for text and picture, and then blocks with one for both."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.families.dit.model import Dit
from sdnet.families.interface import DENOISER
from sdnet.networks.layers import Layers, as_grid, as_sequence
from sdnet.networks.transformer import (
    LATENT_LAYER,
    STREAM_HEADROOM,
    TIME_WIDTH,
    TOKEN_LAYER,
    Modulation,
    feed_forward,
    final_layer,
    linear,
    modulation,
    projected,
    query_key_value,
    swiglu,
    time_embedding,
)
from sdnet_proto.graph import Builder, Graph, Value

EPSILON = 1e-6
_TWICE = "first.shift first.scale first.gate second.shift second.scale second.gate"

# Black Forest Labs' names, and diffusers'.
ALIASES = Aliases(
    {
        "img_in x_embedder": "img_in",
        "txt_in context_embedder": "txt_in",
        "time_in.in_layer time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
        "time_in.out_layer time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
        **within("double_stream_modulation_img", "modulation.img", {"lin linear": _TWICE}),
        **within("double_stream_modulation_txt", "modulation.txt", {"lin linear": _TWICE}),
        **within("single_stream_modulation", "modulation.single", {"lin linear": "shift scale gate"}),
        "final_layer.adaLN_modulation.1": "final_layer.shift final_layer.scale",
        "norm_out.linear": "final_layer.scale final_layer.shift",
        "final_layer.linear proj_out": "final_layer.linear",
        **within(
            "double_blocks.# transformer_blocks.#",
            "double_blocks.#.img",
            {
                "img_attn.qkv attn.to_qkv attn.qkv": "q k v",
                **{f"attn.to_{name}": name for name in "qkv"},
                "img_attn.norm.query_norm attn.norm_q": "q_norm",
                "img_attn.norm.key_norm attn.norm_k": "k_norm",
                "img_attn.proj attn.to_out.0": "out",
                "img_mlp.0 ff.linear_in": "gate up",
                "img_mlp.2 ff.linear_out": "down",
            },
        ),
        **within(
            "double_blocks.# transformer_blocks.#",
            "double_blocks.#.txt",
            {
                "txt_attn.qkv attn.to_added_qkv attn.added_qkv": "q k v",
                **{f"attn.add_{name}_proj": name for name in "qkv"},
                "txt_attn.norm.query_norm attn.norm_added_q": "q_norm",
                "txt_attn.norm.key_norm attn.norm_added_k": "k_norm",
                "txt_attn.proj attn.to_add_out": "out",
                "txt_mlp.0 ff_context.linear_in": "gate up",
                "txt_mlp.2 ff_context.linear_out": "down",
            },
        ),
        **within(
            "single_blocks.# single_transformer_blocks.#",
            "single_blocks.#",
            {
                "linear1 attn.to_qkv_mlp_proj": "q k v gate up",
                "linear1_qkv": "q k v",
                "linear2 attn.to_out": "out",
                "norm.query_norm attn.norm_q": "q_norm",
                "norm.key_norm attn.norm_k": "k_norm",
            },
        ),
    }
)


@dataclass(frozen=True)
class KleinConfig:
    width: int = 3072
    hidden: int = 9216
    double_blocks: int = 5
    single_blocks: int = 20
    text_width: int = 7680
    channels: int = 128
    axes: tuple[int, ...] = (32, 32, 32, 32)
    base: float = 2000.0

    @property
    def heads(self) -> int:
        return self.width // sum(self.axes)


class _KleinStream(NamedTuple):
    name: str
    x: Value
    angles: Value
    first: Modulation
    second: Modulation


# The keys and values of klein KV's references in one block, or nothing.
_Cached = tuple[Value, ...]


def klein_graph(
    net: Dit[KleinConfig], rows: int, columns: int, batch: int, tokens: int, references: int, kv: bool = False
) -> Graph:
    """The sequence is the text, the picture and then the references.

    With `kv` the references go through the blocks apart, on job inputs alone, so they are computed once a picture.
    """
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width
    image = as_sequence(b.input("latent", (1, rows, columns, config.channels)))
    given = b.input("references", (1, references, 1, config.channels), "job") if references else None
    if given and not kv:
        image = b.stack(image, given)
    text = b.affine(b.input("text", (batch, tokens, 1, config.text_width), "job"), STATE_SCALE)
    angles = b.input("angles", (1, tokens + rows * columns + references, 1, sum(config.axes)), "job")

    def embedded(name: str, lifetime: str) -> Value:
        waves = b.input(name, (1, 1, 1, TIME_WIDTH), lifetime)
        return layers.silu(time_embedding(layers / "time_in", waves, width))

    def stream(name: str, x: Value, start: int, time: Value) -> _KleinStream:
        first, second = (modulation(layers / "modulation" / name / each, time) for each in ("first", "second"))
        rounding = TOKEN_LAYER if name == "txt" else LATENT_LAYER
        x = b.headroom(linear(layers, f"{name}_in", x, width, rounding), STREAM_HEADROOM)
        return _KleinStream(name, x, b.rows(angles, start, x.shape.h), first, second)

    time = embedded("time", "step")
    length = tokens + image.shape.h
    streams = [stream("txt", text, 0, time), stream("img", image, tokens, time)]
    apart = None  # the references' own stream, with `kv`
    if given and kv:
        zero = embedded("zero", "job")
        apart = stream("img", given, length, zero)
    cached: _Cached = ()
    for index in range(config.double_blocks):
        b.begin_block()
        block = layers / "double_blocks" / index
        if apart:
            [apart], cached = _double_block(block, config, [apart])
        streams, _ = _double_block(block, config, streams, cached)

    x = b.stack(*(each.x for each in streams))
    shared = modulation(layers / "modulation.single", time)
    if apart:
        apart = apart._replace(first=modulation(layers / "modulation.single", zero))
        angles = b.rows(angles, 0, length)
    for index in range(config.single_blocks):
        b.begin_block()
        block = layers / "single_blocks" / index
        if apart:
            advanced, cached = _single_block(block, config, apart.x, apart.angles, apart.first)
            apart = apart._replace(x=advanced)
        x, _ = _single_block(block, config, x, angles, shared, cached)
    y = final_layer(layers / "final_layer", b.rows(x, tokens, rows * columns), time, config.channels)
    return b.finish(y=as_grid(y, columns))


def _attention(config: KleinConfig, q: Value, k: Value, v: Value, cached: _Cached) -> Value:
    b = q.builder
    if cached:
        k = b.stack(k, cached[0])
        v = b.stack(v, cached[1])
    return b.attention(q, k, v, config.heads)


def _double_block(
    layers: Layers, config: KleinConfig, streams: list[_KleinStream], cached: _Cached = ()
) -> tuple[list[_KleinStream], _Cached]:
    b = layers.builder
    start = 0
    results = []
    parts = [query_key_value(layers / each.name, each.first.normed(each.x), each.angles, EPSILON) for each in streams]
    q, k, v = (b.stack(*each) for each in zip(*parts, strict=True))
    attended = _attention(config, q, k, v, cached)
    for stream in streams:
        own = layers / stream.name
        x = stream.x
        x = b.gated_add(x, projected(own, "out", b.rows(attended, start, x.shape.h), config.width), stream.first.gate)
        x = b.gated_add(x, feed_forward(own, stream.second.normed(x), config.hidden), stream.second.gate)
        results.append(stream._replace(x=x))
        start += x.shape.h
    return results, (k, v)


def _single_block(
    layers: Layers, config: KleinConfig, x: Value, angles: Value, mod: Modulation, cached: _Cached = ()
) -> tuple[Value, _Cached]:
    b = layers.builder
    h = mod.normed(x)
    activated = b.headroom(swiglu(layers, h, config.hidden), 1)
    q, k, v = query_key_value(layers, h, angles, EPSILON)
    attended = _attention(config, q, k, v, cached)
    return b.gated_add(x, linear(layers, "out", b.concat(attended, activated), config.width), mod.gate), (k, v)
