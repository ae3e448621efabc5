"""FLUX 3's transformer: picture, references and text have blocks of their own, and then share the rest."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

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
    time_embedding,
)
from sdnet_proto.graph import Builder, Graph, Value

EPSILON = 1e-6

_BLOCK = {
    "qkv attn.to_qkv": "q k v",
    **{f"{name}_proj attn.to_{name}": name for name in "qkv"},
    "norm.query_norm attn.norm_q": "q_norm",
    "norm.key_norm attn.norm_k": "k_norm",
    "attn_out attn.to_out.0": "out",
    "mlp_in ff.linear_in": "gate up",
    "mlp_out ff.linear_out": "down",
}


def _stream_aliases(name: str, embedder: str, blocks: str) -> dict[str, str]:
    three = {"lin linear": "shift scale gate"}
    return {
        embedder: f"{name}.in",
        **within(blocks, f"{name}.blocks.#", _BLOCK),
        **within(f"early_stream_modulations.{name}", f"{name}.early", three),
        **within(f"single_stream_modulations.{name}", f"{name}.single", three),
    }


# Black Forest Labs' names, and diffusers'.
ALIASES = Aliases(
    {
        **_stream_aliases("txt", "txt_in context_embedder", "txt_mode_blocks.#"),
        **_stream_aliases("image", "emb_in.image x_embedders.image", "content_mode_blocks.image.# mode_blocks.image.#"),
        **_stream_aliases(
            "image_cond",
            "emb_in.image_cond x_embedders.image_cond",
            "content_mode_blocks.image_cond.# mode_blocks.image_cond.#",
        ),
        **within("single_blocks.# single_transformer_blocks.#", "single_blocks.#", _BLOCK),
        **within(
            "time_in timestep_embedder", "time_in", {"in_layer linear_1": "in_layer", "out_layer linear_2": "out_layer"}
        ),
        **within(
            "ref_time_in target_timestep_embedder",
            "ref_time_in",
            {"in_layer linear_1": "in_layer", "out_layer linear_2": "out_layer"},
        ),
        "final_layer.image.adaLN_modulation.1": "final_layer.shift final_layer.scale",
        "norm_out.linear": "final_layer.scale final_layer.shift",
        "final_layer.image.linear proj_out": "final_layer.linear",
    }
)


@dataclass(frozen=True)
class Flux3Config:
    width: int = 3072
    hidden: int = 9216
    early_blocks: int = 5
    single_blocks: int = 28
    text_width: int = 20480
    channels: int = 128
    axes: tuple[int, ...] = (32, 32, 32, 32)
    base: float = 10000.0
    distilled: bool = True  # it is told the time that a step leads to, and predicts the mean velocity until then

    @property
    def heads(self) -> int:
        return self.width // sum(self.axes)


def flux3_graph(
    net: Dit[Flux3Config], rows: int, columns: int, batch: int, tokens: int, references: int, uneven: bool
) -> Graph:
    """The sequence is the picture, the references and the text. `uneven` hides the shorter prompt's end."""
    b = Builder(DENOISER)
    config = net.config
    layers = Layers(b, net.weights)
    width = config.width

    def embedded(layer: str, name: str, lifetime: str = "step") -> Value:
        return time_embedding(layers / layer, b.input(name, (1, 1, 1, TIME_WIDTH), lifetime), width)

    times = [embedded("time_in", "time"), embedded("time_in", "zero", "job")]
    if config.distilled:
        target = embedded("ref_time_in", "target")
        times = [time + target for time in times]
    noisy, clean = map(layers.silu, times)
    words, both = (b.input(name, (batch, 1, 1, 2), "job") if uneven else None for name in ("visible_text", "visible"))
    angles = b.input("angles", (1, rows * columns + references + tokens, 1, sum(config.axes)), "job")
    inputs = {"image": as_sequence(b.input("latent", (1, rows, columns, config.channels)))}
    if references:
        inputs["image_cond"] = b.input("references", (1, references, 1, config.channels), "job")
    inputs["txt"] = b.affine(b.input("text", (batch, tokens, 1, config.text_width), "job"), STATE_SCALE)

    streams = {}
    early = {}
    modulations = []
    for name, given in inputs.items():
        own = layers / name
        time = noisy if name == "image" else clean
        rounding = TOKEN_LAYER if name == "txt" else LATENT_LAYER
        streams[name] = b.headroom(linear(own, "in", given, width, rounding), STREAM_HEADROOM)
        early[name] = modulation(own / "early", time)
        modulations.append(modulation(own / "single", time))
    starts = accumulate((x.shape.h for x in streams.values()), initial=0)
    tables = {name: b.rows(angles, start, x.shape.h) for (name, x), start in zip(streams.items(), starts, strict=False)}

    # The streams' own blocks go side by side, so that a cut falls in the same place with and without references.
    for index in range(config.early_blocks):
        b.begin_block()
        for name, x in streams.items():
            own = layers / name / "blocks" / index
            visible = words if name == "txt" else None
            [streams[name]] = _block(own, config, [x], [early[name]], tables[name], visible)
    joint = list(streams.values())
    for index in range(config.single_blocks):
        b.begin_block()
        joint = _block(layers / "single_blocks" / index, config, joint, modulations, angles, both)
    return b.finish(y=as_grid(final_layer(layers / "final_layer", joint[0], noisy, config.channels), columns))


def _block(
    layers: Layers,
    config: Flux3Config,
    streams: list[Value],
    modulations: list[Modulation],
    angles: Value,
    visible: Value | None,
) -> list[Value]:
    b = layers.builder
    h = b.stack(*(mod.normed(x) for x, mod in zip(streams, modulations, strict=True)))
    fed = feed_forward(layers, h, config.hidden)
    attended = b.attention(*query_key_value(layers, h, angles, EPSILON), config.heads, visible=visible)
    y = projected(layers, "out", attended, config.width) + fed
    starts = accumulate((x.shape.h for x in streams), initial=0)
    return [
        b.gated_add(x, b.rows(y, start, x.shape.h), mod.gate)
        for x, mod, start in zip(streams, modulations, starts, strict=False)
    ]
