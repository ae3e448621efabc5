"""CLIP's image encoder, a vision transformer (Radford et al. 2021)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdnet.networks.clip import POSITION_TABLE, encoder_layer
from sdnet.networks.layers import Layers, Weights
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder, Value

CLASS_TOKEN = "embeddings.class_embedding"
PATCH_FILTERS = "embeddings.patch_embedding.weight"
PROJECTION = "visual_projection.weight"
MOST_ASPECT = 64  # a longer picture loses its ends first, since it would be huge when scaled whole
# Of red, green and blue in CLIP's training pictures.
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


@dataclass(frozen=True)
class ClipVisionConfig:
    width: int
    heads: int
    layers: int  # those that are run
    hidden: int  # the width inside the feed-forward block
    activation: str = "gelu"
    patch: int = 14  # pixels to a side
    grid: int = 16  # patches to a side
    projection: int = 0  # the width of the picture's embedding, if that is wanted and not the states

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
        """As CLIP's processor does: the short side is scaled to the encoder's, and the middle square is kept."""
        side, short = self.config.side, min(picture.size)
        picture = _middle(picture, *(min(each, MOST_ASPECT * short) for each in picture.size)).convert("RGB")
        scaled = picture.width * side // short, picture.height * side // short
        return _middle(picture.resize(scaled, Image.Resampling.BICUBIC), side, side)

    def patches(self, picture: Image.Image | None) -> np.ndarray:
        """Of a fitted picture, after a blank one for the class token. None is a picture of the mean colour."""
        patch, grid = self.config.patch, self.config.grid
        rows = np.zeros((self.config.tokens, 3 * patch**2), np.float32)
        if picture is not None:
            pixels = (np.asarray(picture, np.float32) / 255 - _MEAN) / _DEVIATION
            rows[1:] = pixels.reshape(grid, patch, grid, patch, 3).transpose(0, 2, 4, 1, 3).reshape(grid**2, -1)
        return rows[None, :, None]

    def positions(self) -> np.ndarray:
        """What is added to each token. The first has the class token too."""
        rows = evaluate(self.weights[POSITION_TABLE]).floats().copy()
        rows[0] += evaluate(self.weights[CLASS_TOKEN]).floats()
        return rows[None, :, None]


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def clip_vision(b: Builder, net: ClipVision, patches: Value, positions: Value) -> Value:
    """The states, (1, tokens, 1, width). With a projection, the first token's row is the picture's embedding."""
    config, layers = net.config, Layers(b, net.weights)
    filters = layers.weight(PATCH_FILTERS, config.width, 3, config.patch, config.patch)
    x = b.linear(patches, filters.reshape(config.width, patches.shape.c)) + positions
    x = layers.layer_norm("pre_layrnorm", x)  # as transformers spells it
    for index in range(config.layers):
        b.begin_block()
        x = encoder_layer(layers / "encoder.layers" / index, x, config.heads, config.hidden, config.activation)
    if not config.projection:
        return x
    return layers.linear("visual_projection", layers.layer_norm("post_layernorm", x), config.projection, bias=False)
