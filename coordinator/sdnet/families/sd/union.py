"""What xinsir's Union ControlNet adds to an ordinary one, so that one network can take several types of map.

The type enters twice: as a vector that is added to the time embedding, and as a shift of the embedded hint.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sdnet.families.binding import ModelPart
from sdnet.families.sd.unet import UNetConfig, perceptron, sinusoid
from sdnet.files.errors import ModelError
from sdnet.networks.layers import Layers
from sdnet_proto.graph import Value
from sdnet_proto.weights import Weight, from_array

TASKS = "task_embedding"
# The slot that each type was trained in. The first file has six slots, and ProMax has eight.
SLOTS = {
    **{"pose": 0, "depth": 1, "softedge": 2, "canny": 3, "lineart": 3, "normal": 4, "segment": 5},
    **{"tile": 6, "repaint": 7},
}
_NAMES = {6: "Union", 8: "Union ProMax"}
_MIXER = "transformer_layes"  # the published files spell it so


@dataclass(frozen=True)
class UnionConfig:
    slots: int
    flag_width: int = 256  # of the sinusoid that says whether a slot is in use
    blocks: int = 1

    @property
    def name(self) -> str:
        return _NAMES[self.slots]

    @property
    def types(self) -> tuple[str, ...]:
        return tuple(name for name, slot in SLOTS.items() if slot < self.slots)


def union_config(part: ModelPart) -> UnionConfig | None:
    """Return None for an ordinary ControlNet. The shapes decide, since ProMax lies beside the other's config.json."""
    flags = "control_add_embedding.linear_1.weight"
    if TASKS not in part and flags not in part:
        return None
    slots = part.dim(TASKS)
    if slots not in _NAMES:
        raise ModelError(
            f"{part.shown} is a Union with {slots} control types, and sdnet cannot tell which is which",
            remedy="use xinsir's Union, which has 6, or its ProMax, which has 8",
        )
    return UnionConfig(slots, part.dim(flags, 1) // slots, part.count(f"{_MIXER}."))


def embed_type(layers: Layers, config: UnionConfig, unet: UNetConfig, slot: int, one: Value) -> Value:
    """Return what the type adds to the time embedding. `one` is the number 1, of shape (1, 1, 1, 1)."""
    flags = sinusoid([float(each == slot) for each in range(config.slots)], config.flag_width)
    return perceptron(layers / "control_add_embedding", unet, _vector(from_array(np.ravel(flags)), one))


def hint_shift(layers: Layers, config: UnionConfig, slot: int, mean: Value, one: Value) -> Value:
    """Return the vector to add to an embedded hint, from its `mean` over the picture."""
    width = mean.shape.c
    x = mean + _vector(layers.weight(TASKS, config.slots, width).rows(slot, slot + 1), one)
    for index in range(config.blocks):
        x = _mixer_block(layers / _MIXER / index, x)
    return layers.linear("spatial_ch_projs", x, width)


def _mixer_block(layers: Layers, x: Value) -> Value:
    """A transformer block whose attention is reduced to its values.

    The published network attends along the batch, whose items all have the same hint. So every query finds only copies
    of its own token, and the result depends on neither the queries, the keys nor the latent's token.
    """
    b = layers.builder
    width = x.shape.c
    weight = layers.weight("attn.in_proj_weight", 3 * width, width).rows(2 * width, 3 * width)
    bias = layers.weight("attn.in_proj_bias", 3 * width).rows(2 * width, 3 * width)
    values = b.linear(layers.layer_norm("ln_1", x), weight, bias)
    x = layers.linear("attn.out_proj", values, width) + x
    hidden = b.activation(layers.linear("mlp.c_fc", layers.layer_norm("ln_2", x), 4 * width), "quick_gelu")
    return layers.linear("mlp.c_proj", hidden, width) + x


def _vector(weight: Weight, one: Value) -> Value:
    """A graph has no constants, so a weight becomes a value as its product with 1."""
    return one.builder.linear(one, weight.reshape(weight.size, 1))
