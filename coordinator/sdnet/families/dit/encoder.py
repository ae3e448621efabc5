"""Loads and runs Qwen3 as a text encoder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from sdnet.families.binding import Binding, ModelPart, bind_network
from sdnet.families.dit.aliases import Aliases, within
from sdnet.families.interface import TEXT_ENCODER
from sdnet.files.sources import Source
from sdnet.files.tensors import renamed
from sdnet.networks.layers import Weights
from sdnet.networks.qwen3 import Qwen3, Qwen3Config, qwen3
from sdnet.runs import Arrays, Blueprint, Run, constant
from sdnet.text import qwen
from sdnet_proto.graph import Builder, Graph, Value
from sdnet_proto.ops import visible_keys

TABLE = "embed_tokens.weight"
STATE_SCALE = 16  # hidden states are sent divided by this, since some values come near f16's limit
# transformers' names, and llama.cpp's.
ALIASES = Aliases(
    {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        **within(
            "layers.# blk.#",
            "layers.#",
            {
                **{f"self_attn.{name}_proj attn_{name}": name for name in "qkv"},
                **{f"self_attn.{name}_norm attn_{name}_norm": f"{name}_norm" for name in "qk"},
                **{f"mlp.{name}_proj ffn_{name}": name for name in ("gate", "up", "down")},
                "self_attn.o_proj attn_output": "out",
                "input_layernorm attn_norm": "input_norm",
                "post_attention_layernorm ffn_norm": "post_norm",
            },
        ),
    }
)
# The published encoders that `sdnet bench` makes up, by width.
PUBLISHED = {
    1024: Qwen3Config(1024, 28, 3072, heads=16),
    2560: Qwen3Config(2560, 36, 9728),
    4096: Qwen3Config(4096, 36, 12288),
}
_PREFIX = re.compile(r"(text_encoders\.\w+\.(transformer\.)?)?(model\.)?(language_model\.(model\.)?)?")
_NEVER_RUN = re.compile(r"(norm|lm_head|output|visual|logit_scale|rope_freqs)(\.|$)")


def encoder_part(source: Source) -> ModelPart:
    tensors = renamed(source.file.tensors, lambda name: _PREFIX.sub("", name, 1))
    settings = source.settings.get("text_config", source.settings)
    settings = settings if isinstance(settings, dict) else {}
    for key in ("rope_scaling", "rope_parameters"):
        settings = settings | (settings[key] if isinstance(settings.get(key), dict) else {})
    return ModelPart(f"the text encoder {source.shown}", ALIASES.renamed(tensors), settings)


def sees_pictures(source: Source) -> bool:
    """Whether the file is Qwen3-VL, which has Qwen3's shapes but other weights and another rotary base."""
    stated = source.file.metadata.get("general.architecture") or source.settings.get("model_type")
    named = any("language_model." in name or "visual." in name for name in source.file.tensors)
    return named or stated in ("qwen3vl", "qwen3_vl", "qwen3_vl_text")


def encoder_config(part: ModelPart, base: float) -> Qwen3Config:
    width = part.dim(TABLE, 1)
    head_norms = "layers.0.q_norm.weight" in part
    head = part.dim("layers.0.q_norm.weight") if head_norms else width // part.int_setting("num_attention_heads", 1)
    return Qwen3Config(
        width=width,
        layers=part.count("layers."),
        hidden=part.dim("layers.0.gate.weight"),
        heads=max(1, part.dim("layers.0.q.weight") // head),
        key_heads=max(1, part.dim("layers.0.k.weight") // head),
        head=head,
        base=part.float_setting("rope_theta", base, below=1e12),
        epsilon=part.float_setting("rms_norm_eps", 1e-6),
        head_norms=head_norms,
        sections=part.int_list("mrope_section", Qwen3Config.sections),
    )


def bind_encoder(part: ModelPart, config: Qwen3Config) -> Binding:
    def ignored(name: str) -> bool:
        later = re.match(r"layers\.([0-9]{1,4})\.", name)
        return name == TABLE or bool(_NEVER_RUN.match(name) or (later and int(later[1]) >= config.layers))

    def build(weights: Weights) -> Graph:
        return text_graph(Qwen3(config, weights), (config.layers,), 1, 1, 0)

    return bind_network(part, build, ignored)


def hidden_states(
    b: Builder, net: Qwen3, batch: int, tokens: int, additions: int = 0, cuts: Sequence[int] = ()
) -> list[Value]:
    """Add the encoder to a graph, with the inputs that `word_inputs` or `text_inputs` gives for the same `cuts`."""
    width = net.config.width
    pieces = [b.input(name, (batch, stop - start, 1, width)) for name, start, stop in _pieces(tokens, cuts)]
    angles = b.input("angles", (batch, tokens, 1, net.config.head))
    added = [b.input(f"addition{index}", (1, tokens, 1, width)) for index in range(additions)]
    return qwen3(b, net, b.stack(*pieces), angles, b.input("visible", (batch, tokens, 1, 2)), added)


def _pieces(tokens: int, cuts: Sequence[int]) -> list[tuple[str, int, int]]:
    """The name of each input that holds embeddings, with its first token and its end."""
    return [(f"embeddings{start or ''}", start, stop) for start, stop in pairwise((0, *cuts, tokens))]


def joined_states(found: Sequence[Value], states: Sequence[int]) -> Value:
    """The states that a denoiser reads, joined by channel and divided by STATE_SCALE."""
    b = found[0].builder
    return b.affine(reduce(b.concat, [found[index] for index in states]), 1 / STATE_SCALE)


def text_graph(
    net: Qwen3, states: Sequence[int], batch: int, tokens: int, additions: int = 0, cuts: Sequence[int] = ()
) -> Graph:
    b = Builder(TEXT_ENCODER)
    return b.finish(text=joined_states(hidden_states(b, net, batch, tokens, additions, cuts), states))


def text_run(blueprint: Blueprint) -> Run:
    """For a graph whose output `text` is exactly the denoiser's input of that name.

    The prompts' own lengths must be inputs, so that one graph serves many prompts.
    """
    return Run(TEXT_ENCODER, blueprint, is_opaque=True)


def text_inputs(net: Qwen3, lengths: Sequence[int], embeddings: np.ndarray, places: np.ndarray) -> Arrays:
    """`places` holds the positions, as (batch, tokens, 3)."""
    return {
        "embeddings": embeddings,
        "angles": np.concatenate([net.angles(each) for each in places]),
        "visible": _visible(lengths, embeddings.shape[1]),
    }


def word_inputs(net: Qwen3, tokens: Sequence[Sequence[int]], places: np.ndarray, cuts: Sequence[int] = ()) -> Arrays:
    """For prompts without pictures, which are padded to the length of `places`, which is (batch, tokens).

    The embeddings are cut into pieces at `cuts`. A piece that holds only padding is the same for every prompt.
    """
    batch, rows = places.shape
    lengths = [len(each) for each in tokens]
    padded = np.array([[*each, *[qwen.PAD] * (rows - len(each))] for each in tokens])
    inputs = {"angles": _word_angles(net, rows).view(np.ndarray)[0, places], "visible": _visible(lengths, rows)}
    for name, start, stop in _pieces(rows, cuts):
        if start < max(lengths):
            inputs[name] = net.embed(padded[:, start:stop].ravel()).reshape(batch, stop - start, 1, -1)
        else:
            inputs[name] = _padding(net, batch, stop - start)
    return inputs


def _visible(lengths: Sequence[int], rows: int) -> np.ndarray:
    """A token attends to itself and to those before it, and none attends to the padding."""
    return visible_keys(np.minimum.outer(lengths, np.arange(rows) + 1))


@constant
def _word_angles(net: Qwen3, rows: int) -> np.ndarray:
    return net.angles(np.arange(rows)[:, None].repeat(3, 1))


@constant
def _padding(net: Qwen3, batch: int, rows: int) -> np.ndarray:
    return np.broadcast_to(net.embed([qwen.PAD]), (batch, rows, 1, net.config.width))
