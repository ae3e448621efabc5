"""Full-size model files of every family, with random weights, written in a few seconds."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.families import wan_vae
from sdnet.families.binding import rename, synthetic_weights
from sdnet.families.dit import encoder
from sdnet.families.sd.configs import synthetic_weights_for
from sdnet.families.sd.names import ldm_prefixes
from sdnet.families.sd.synthetic import PUBLISHED
from sdnet.families.vae import FLUX2, QWEN, WAN
from sdnet.networks import ClipConfig, VaeConfig
from sdnet_proto.storage import locked
from support import made_up_files
from support.made_up_files import MadeUpFile

Shapes = dict[str, tuple[int, ...]]

UNETS = ("sd15", "sdxl")
DEPTHS = {
    "klein": ("double_blocks", "single_blocks"),
    "z-image": ("blocks",),
    "flux3": ("early_blocks", "single_blocks"),
    "qwen-image": ("blocks",),
    "krea2": ("blocks",),
    "anima": ("blocks",),
}
NARROW_ENCODER = 128  # with few blocks. An encoder keeps its depth, because the denoisers read its late layers
_LARGE_MATRIX = 1 << 20  # smaller ones are never quantised
_ENCODER_PREFIXES = {
    "sd15": ["cond_stage_model.transformer.text_model."],
    "sdxl": ["conditioner.embedders.0.transformer.text_model.", "conditioner.embedders.1.transformer.text_model."],
}
# stable-diffusion.cpp needs the published names, where sdnet also takes its own.
_LDM_VAE = {
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"down_blocks\.(\d)": r"down.\1",
    r"up_blocks\.(\d)": lambda match: f"up.{3 - int(match[1])}",
    r"(up|down)samplers\.0": r"\1sample",
    r"to_([qkv])\.": r"\1.",
    r"to_out\.0": "proj_out",
    "resnets": "block",
    "group_norm": "norm",
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
}
_QWEN_LAYERS = {
    r"\.([qkv])\.": r".self_attn.\1_proj.",
    r"\.k_norm\.": ".self_attn.k_norm.",
    r"\.out\.": ".self_attn.o_proj.",
    r"\.(gate|up|down)\.": r".mlp.\1_proj.",
    "input_norm": "input_layernorm",
    "post_norm": "post_attention_layernorm",
}
_KLEIN_ENDS = ("double_stream_modulation_txt.lin", "single_stream_modulation.lin", "final_layer.adaLN_modulation.1")
_KLEIN_STREAM = ("attn.qkv", "attn.proj", "attn.norm.query_norm", "attn.norm.key_norm", "mlp.0", "mlp.2")
_KLEIN_BLOCKS = {
    "double_blocks": [f"{stream}_{layer}" for stream in ("img", "txt") for layer in _KLEIN_STREAM],
    "single_blocks": ["linear1", "linear2", "norm.query_norm", "norm.key_norm"],
}


def model_files(
    family: str, folder: Path, weights: str = "plain", *, blocks: int | None = None, overlapping: bool = False
) -> dict[str, str]:
    """Write the files that `folder` lacks, and return the options that name them.

    `weights` is plain, f8e4m3, i8 or a GGUF type such as q4_0, for a transformer and its encoder. `blocks` makes the
    networks shallow. Files that are `overlapping` take a few hundred megabytes each, and only sdnet reads them.
    """
    folder = folder / ("overlapping" if overlapping else "whole") / (f"{blocks}-blocks" if blocks else "full-size")
    folder.mkdir(parents=True, exist_ok=True)

    def written(name: str, shapes: Shapes, **how: Any) -> str:
        path = folder / name
        with locked(folder / f"{name}.lock"):
            if not path.exists():
                file = MadeUpFile(name, shapes, seed=name, **how)
                save = file.save_overlapping if overlapping else file.save
                save(folder / f"{name}.partial").rename(path)
        return str(path)

    def in_chosen_type(stem: str, shapes: Shapes, architecture: str) -> str:
        is_gguf = weights.startswith("q")
        large = [name for name, shape in shapes.items() if len(shape) == 2 and math.prod(shape) >= _LARGE_MATRIX]
        chosen = [name for name in large if weights != "plain" and (is_gguf or "embed" not in name)]
        name = f"{stem}-{weights}.{'gguf' if is_gguf else 'safetensors'}"
        types = dict.fromkeys(chosen, weights)
        return written(name, shapes, architecture=architecture, quant="F16" if is_gguf else "BF16", types=types)

    if family in UNETS:
        return {"model": written(f"{family}.safetensors", _checkpoint_shapes(family, blocks))}
    dit = made_up_files.family_of(family)
    width = dit.published[family].text_width // len(dit.model.states(0))
    series = "qwen3vl" if dit.vision else "qwen3"
    return {
        "diffusion_model": in_chosen_type(family, _denoiser_shapes(family, blocks), "sd"),
        "llm": in_chosen_type(f"{series}-{width}", _encoder_shapes(width, dit.vision, blocks), series),
        "vae": written(re.sub(r"\W+", "-", dit.vae) + ".safetensors", vae_shapes(family)),
    }


def _renamed(shapes: Shapes, patterns: dict[str, Any]) -> Shapes:
    for pattern, replacement in patterns.items():
        shapes = {re.sub(pattern, replacement, name): shape for name, shape in shapes.items()}
    return shapes


def _checkpoint_shapes(family: str, blocks: int | None) -> Shapes:
    _, encoders, unet = PUBLISHED[family]
    prefixes = ldm_prefixes(unet)
    convolutions = ("conv_shortcut", "proj_in", "proj_out") if family == "sd15" else ("conv_shortcut",)
    shapes = {}
    for name, weight in synthetic_weights_for(unet).items():
        block = re.search(r"transformer_blocks\.(\d+)", name)
        if not (blocks and block and int(block[1]) >= blocks):
            is_linear = weight.shape[2:] == (1, 1) and name.split(".")[-2] not in convolutions
            shapes[f"model.diffusion_model.{rename(name, prefixes)}"] = weight.shape[: 2 if is_linear else 4]
    for prefix, config in zip(_ENCODER_PREFIXES[family], encoders, strict=True):
        shapes |= {prefix + name: shape for name, shape in _clip_shapes(config, blocks).items()}
    vae = {name: weight.shape for name, weight in synthetic_weights_for(VaeConfig()).items()}
    return shapes | {f"first_stage_model.{name}": shape for name, shape in _renamed(vae, _LDM_VAE).items()}


def _clip_shapes(config: ClipConfig, blocks: int | None) -> Shapes:
    """Files hold the last layer and norm, even where the model does not read them."""
    whole = replace(config, layers=blocks + 1 if blocks else max(config.layers, 12), final_norm=True)
    return {name: weight.shape[:2] for name, weight in synthetic_weights_for(whole).items()}


def _denoiser_shapes(family: str, blocks: int | None) -> Shapes:
    depths = dict.fromkeys(DEPTHS[family], blocks) if blocks else {}
    shapes = made_up_files.denoiser_shapes(family, **depths)
    if family == "klein":
        klein = made_up_files.family_of(family)
        config = replace(klein.published[family], **depths)
        layers = list(_KLEIN_ENDS)
        for stack, names in _KLEIN_BLOCKS.items():
            layers += [f"{stack}.{index}.{name}" for index in range(getattr(config, stack)) for name in names]
        for layer in layers:
            made_up_files.join_layer(shapes, klein, layer, "scale" if layer.endswith("_norm") else "weight")
    return shapes


def _encoder_shapes(width: int, vision: bool, blocks: int | None) -> Shapes:
    config = encoder.PUBLISHED[width]
    if blocks:
        config = replace(config, hidden=NARROW_ENCODER, heads=1, key_heads=1)
    prefix = "model.language_model." if vision else "model."
    shapes = _renamed(made_up_files.encoder_shapes(config), _QWEN_LAYERS)
    return {prefix + name: shape for name, shape in shapes.items()}


def vae_shapes(family: str) -> Shapes:
    dit = made_up_files.family_of(family)
    if dit.vae == FLUX2:
        return _renamed(made_up_files.flux2_vae_shapes(), _LDM_VAE)
    shapes = {name: weight.shape for name, weight in synthetic_weights(dit.published_autoencoder().build).items()}
    # These layers only work on videos, and sdnet tells the two VAEs and their shortcuts by them.
    if dit.vae == WAN:
        shapes = _renamed(shapes, {r"\.upsampler\.": ".upsamplers.0."})
        shapes["decoder.up_blocks.0.upsamplers.0.time_conv.weight"] = (768, 384, 3, 1, 1)
    elif dit.vae == QWEN:
        for index, width in enumerate(wan_vae.QWEN_IMAGE_2_1.decoder_widths[:3]):
            shapes[f"decoder.up_blocks.{index}.upsampler.time_conv.weight"] = (2 * width, width, 1, 1)
    return shapes
