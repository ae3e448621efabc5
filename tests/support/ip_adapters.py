"""Small IP-Adapters and image encoders with random weights, written without importing torch.

Names and shapes are spelt out here as the published files have them, and owe nothing to sdnet's loader.
"""

import json
from pathlib import Path
from typing import NamedTuple

from support.small_models import draw, save


class Encoder(NamedTuple):
    width: int = 48
    embedding: int = 24
    layers: int = 3
    hidden: int = 96
    heads: int = 3
    activation: str = "gelu"
    side: int = 56
    patch: int = 14

    @property
    def settings(self):
        return {
            "model_type": "clip_vision_model",
            "hidden_size": self.width,
            "projection_dim": self.embedding,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.hidden,
            "num_attention_heads": self.heads,
            "hidden_act": self.activation,
            "image_size": self.side,
            "patch_size": self.patch,
        }


SMALL = Encoder()
VIT_H, VIT_BIG_G = Encoder(1280, 1024, 32, 5120, 16, side=224), Encoder(1664, 1280, 48, 8192, 16, side=224)
# The text's width, and those of the cross-attention layers in the files' order.
UNETS = {
    "demo": (32, [48, 80, 80, 80, 48, 48, 96]),
    "sd1": (32, [32, 32, 32, 64]),
    "sdxl": (80, [64] * 8),
}


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def encoder_shapes(encoder=SMALL):
    width, patch = encoder.width, encoder.patch
    shapes = {
        "embeddings.class_embedding": (width,),
        "embeddings.patch_embedding.weight": (width, 3, patch, patch),
        "embeddings.position_embedding.weight": (1 + (encoder.side // patch) ** 2, width),
        **_layer("pre_layrnorm", width),
        **_layer("post_layernorm", width),
    }
    for at in (f"encoder.layers.{index}" for index in range(encoder.layers)):
        for name in ("q", "k", "v", "out"):
            shapes |= _layer(f"{at}.self_attn.{name}_proj", width, width)
        shapes |= _layer(f"{at}.layer_norm1", width) | _layer(f"{at}.layer_norm2", width)
        shapes |= _layer(f"{at}.mlp.fc1", encoder.hidden, width) | _layer(f"{at}.mlp.fc2", width, encoder.hidden)
    shapes = {f"vision_model.{name}": shape for name, shape in shapes.items()}
    return shapes | {"visual_projection.weight": (encoder.embedding, width)}


def adapter_shapes(text_width, layers, plus=False, encoder=SMALL, *, width=40, heads=2, tokens=6):
    """The last three are the resampler's."""
    shapes = _layer("proj", 4 * text_width, encoder.embedding) | _layer("norm", text_width)
    if plus:
        shapes = {"latents": (1, tokens, width)} | _layer("proj_in", width, encoder.width)
        shapes |= _layer("proj_out", text_width, width) | _layer("norm_out", text_width)
        for at in (f"layers.{index}" for index in range(4)):
            shapes |= _layer(f"{at}.0.norm1", width) | _layer(f"{at}.0.norm2", width) | _layer(f"{at}.1.0", width)
            shapes |= {
                f"{at}.0.to_q.weight": (64 * heads, width),
                f"{at}.0.to_kv.weight": (128 * heads, width),
                f"{at}.0.to_out.weight": (width, 64 * heads),
                f"{at}.1.1.weight": (4 * width, width),
                f"{at}.1.3.weight": (width, 4 * width),
            }
    shapes = {f"image_proj.{name}": shape for name, shape in shapes.items()}
    for index, channels in enumerate(layers):
        shapes |= {f"ip_adapter.{2 * index + 1}.to_{role}_ip.weight": (channels, text_width) for role in "kv"}
    return shapes


def drawn(shapes, seed=0):
    return {name: draw(name, shape, seed) for name, shape in shapes.items()}


def write_encoder(folder, encoder=SMALL, seed=0):
    """A transformers folder."""
    save(Path(folder) / "model.safetensors", drawn(encoder_shapes(encoder), seed), {"format": "pt"})
    (Path(folder) / "config.json").write_text(json.dumps(encoder.settings))
    return Path(folder)


def write_adapter(path, unet="sd1", plus=False, encoder=SMALL, seed=0):
    """`unet` is demo, or a family of `small_models`."""
    return save(path, drawn(adapter_shapes(*UNETS[unet], plus, encoder), seed))


def write_for_demo(folder, plus=False):
    """An adapter's file, and its encoder's folder `image_encoder` beside it."""
    adapter = write_adapter(Path(folder) / f"ip-adapter{'-plus' * plus}_demo.safetensors", "demo", plus)
    return adapter, write_encoder(Path(folder) / "image_encoder")


def nested(path):
    """An adapter's tensors as its .bin file holds them, and as diffusers takes them."""
    from safetensors.torch import load_file

    halves = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in load_file(path).items():
        half, _, rest = name.partition(".")
        halves[half][rest] = tensor
    return halves


def their_processor(encoder=SMALL):
    from transformers import CLIPImageProcessorPil

    return CLIPImageProcessorPil(size=encoder.side, crop_size=encoder.side)
