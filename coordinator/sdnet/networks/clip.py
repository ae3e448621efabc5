"""CLIP's text encoder and its image encoder, which is a vision transformer (Radford et al. 2021)."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from PIL import Image

from sdnet.networks.layers import Layers, Weights
from sdnet_proto.errors import SdnetError
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder, Value
from sdnet_proto.weights import Weight

TOKEN_TABLE = "embeddings.token_embedding.weight"
POSITION_TABLE = "embeddings.position_embedding.weight"
END_TOKEN = 49407
TOKENS_KEPT = 512

CLASS_TOKEN = "embeddings.class_embedding"
PATCH_FILTERS = "embeddings.patch_embedding.weight"
PROJECTION = "visual_projection.weight"
MOST_ASPECT = 64  # a longer picture loses its ends first, since it would be huge when scaled whole
# These are the statistics of red, green and blue in CLIP's training pictures.
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


@dataclass(frozen=True)
class ClipConfig:
    width: int
    heads: int
    layers: int  # those that are ever run
    hidden: int  # the width inside the feed-forward block
    activation: str = "quick_gelu"
    vocabulary: int = 49408
    positions: int = 77
    pad_token: int = END_TOKEN  # OpenCLIP's encoders are padded with 0
    default_skip: int = 1  # the clip skip that the UNet was trained with
    final_norm: bool = True  # SDXL reads the layer's output as it is
    projection: int = 0  # the width of the pooled output, if the UNet wants it

    def layers_to_run(self, clip_skip: int | None) -> int:
        """The number of layers to run for a clip skip, in which 1 is the last layer and 2 the one before, as in A1111.

        A skip below the model's default means the default.
        """
        default = self.layers - (self.default_skip - 1 if self.projection else 0)
        count = default - max(0, (clip_skip or 0) - self.default_skip)
        if count < 1:
            most = default + self.default_skip - 1
            raise SdnetError(
                f"a clip skip of {clip_skip} leaves no layer of this text encoder",
                field="clip_skip",
                remedy=f"use at most {most}",
            )
        return count


class _TokenRows:
    """Keeps the embeddings of the latest tokens, since the next prompt mostly has the same words."""

    def __init__(self, table: Weight) -> None:
        self._table = table
        self._rows: LRUCache[int, np.ndarray] = LRUCache(TOKENS_KEPT)
        self._lock = threading.Lock()

    def of(self, tokens: Sequence[int]) -> np.ndarray:
        with self._lock:
            rows = {token: self._rows[token] for token in set(tokens) if token in self._rows}
            if new := sorted(set(tokens) - rows.keys()):
                rows.update(zip(new, map(np.copy, evaluate(self._table).take(np.array(new)).floats()), strict=True))
                self._rows.update(rows)
        return np.array([rows[token] for token in tokens])


@dataclass(frozen=True, eq=False)
class Clip:
    config: ClipConfig
    weights: Weights

    def embed(self, tokens: Sequence[int] | np.ndarray, vectors: Mapping[int, np.ndarray] | None = None) -> np.ndarray:
        """One chunk as `clip` takes it, (tokens, 1, width). `vectors` puts textual inversions at some positions."""
        ids = np.asarray(tokens)
        if ids.min() < 0 or ids.max() >= self.config.vocabulary:
            raise SdnetError(
                f"this text encoder knows {self.config.vocabulary} tokens, so it cannot read the prompt", field="prompt"
            )
        rows = self._token_rows.of(ids.tolist())
        for position, vector in (vectors or {}).items():
            rows[position] = vector
        return (rows + self._positions[: len(rows)])[:, None]

    @cached_property
    def _token_rows(self) -> _TokenRows:
        return _TokenRows(self.weights[TOKEN_TABLE])

    @cached_property
    def _positions(self) -> np.ndarray:
        return evaluate(self.weights[POSITION_TABLE]).floats().copy()  # a copy, so that the file is not kept open


class ClipOutput(NamedTuple):
    hidden: Value  # (chunks, tokens, 1, width)
    pooled: Value | None  # (chunks, tokens, 1, projection): the caller takes the row of the first end token


def clip(b: Builder, net: Clip, x: Value, clip_skip: int | None = None) -> ClipOutput:
    """The text encoder. `x` is (chunks, tokens, 1, width), from `Clip.embed`."""
    config = net.config
    layers = Layers(b, net.weights)
    wanted = config.layers_to_run(clip_skip)
    states = [x]
    for index in range(config.layers if config.projection else wanted):
        b.begin_block()
        layer = layers / "encoder.layers" / index
        states.append(encoder_layer(layer, states[-1], config.heads, config.hidden, config.activation, causal=True))

    hidden = layers.layer_norm("final_layer_norm", states[wanted]) if config.final_norm else states[wanted]
    if not config.projection:
        return ClipOutput(hidden, None)
    last = layers.layer_norm("final_layer_norm", states[-1])
    return ClipOutput(hidden, layers.linear("text_projection", last, config.projection, bias=False))


def encoder_layer(layers: Layers, x: Value, heads: int, hidden: int, activation: str, causal: bool = False) -> Value:
    """One layer of the text encoder or of the image encoder."""
    b = layers.builder
    width = x.shape.c
    h = layers.layer_norm("layer_norm1", x)
    q, k, v = (layers.linear(f"self_attn.{name}_proj", h, width) for name in "qkv")
    x = layers.linear("self_attn.out_proj", b.attention(q, k, v, heads, causal), width) + x

    h = layers.linear("mlp.fc1", layers.layer_norm("layer_norm2", x), hidden)
    return layers.linear("mlp.fc2", b.activation(h, activation), width) + x


@dataclass(frozen=True)
class ClipVisionConfig:
    width: int
    heads: int
    layers: int  # those that are run
    hidden: int  # the width inside the feed-forward block
    activation: str = "gelu"
    patch: int = 14  # pixels to a side
    grid: int = 16  # patches to a side
    projection: int = 0  # the width of the picture's embedding, if that is wanted
    states: bool = False  # whether the states of the file's last layer but one are wanted

    @property
    def side(self) -> int:
        return self.patch * self.grid

    @property
    def tokens(self) -> int:
        return 1 + self.grid**2


@dataclass(frozen=True, eq=False)
class ClipVision:
    config: ClipVisionConfig
    weights: Weights

    def fit(self, picture: Image.Image) -> Image.Image:
        """Crops as CLIP's processor does: the short side is scaled to the encoder's, and the middle square is kept."""
        side = self.config.side
        short = min(picture.size)
        picture = _middle(picture, *(min(each, MOST_ASPECT * short) for each in picture.size)).convert("RGB")
        scaled = picture.width * side // short, picture.height * side // short
        return _middle(picture.resize(scaled, Image.Resampling.BICUBIC), side, side)

    def patches(self, picture: Image.Image | None) -> np.ndarray:
        """The patches of a fitted picture, after a blank one for the class token.

        None is a picture of the mean colour.
        """
        patch = self.config.patch
        grid = self.config.grid
        rows = np.zeros((self.config.tokens, 3 * patch**2), np.float32)
        if picture is not None:
            pixels = (np.asarray(picture, np.float32) / 255 - _MEAN) / _DEVIATION
            rows[1:] = pixels.reshape(grid, patch, grid, patch, 3).transpose(0, 2, 4, 1, 3).reshape(grid**2, -1)
        return rows[None, :, None]

    def positions(self) -> np.ndarray:
        """The position embedding of each token. The first also includes the class token."""
        rows = evaluate(self.weights[POSITION_TABLE]).floats().copy()
        rows[0] += evaluate(self.weights[CLASS_TOKEN]).floats()
        return rows[None, :, None]


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def clip_vision(b: Builder, net: ClipVision, patches: Value, positions: Value) -> dict[str, Value]:
    """The "states", (1, tokens, 1, width), and the "embedding", (1, 1, 1, projection), as far as they are wanted."""
    config = net.config
    layers = Layers(b, net.weights)
    filters = layers.weight(PATCH_FILTERS, config.width, 3, config.patch, config.patch)
    x = b.linear(patches, filters.reshape(config.width, patches.shape.c)) + positions
    states = [layers.layer_norm("pre_layrnorm", x)]  # as transformers spells it
    for index in range(config.layers):
        b.begin_block()
        layer = layers / "encoder.layers" / index
        states.append(encoder_layer(layer, states[-1], config.heads, config.hidden, config.activation))
    outputs = {}
    if config.projection:
        class_token = layers.layer_norm("post_layernorm", b.rows(states.pop(), 0, 1))
        outputs["embedding"] = layers.linear("visual_projection", class_token, config.projection, bias=False)
    if config.states:
        outputs["states"] = states[-1]
    return outputs
