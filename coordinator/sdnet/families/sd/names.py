"""Renames the weights of other tools' files to sdnet's names, which are those of diffusers and transformers.

A name that is not known stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count

from sdnet.context import warn
from sdnet.families.binding import numbers_after, rename
from sdnet.families.sd.unet import UNetConfig
from sdnet.files.errors import quoted
from sdnet.files.tensors import StoredTensor, Tensors, by_name, renamed, same_values, under

# The keys are the names in the original latent diffusion code (LDM).
_UNET_ENDS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "time_embed.cond_proj": "time_embedding.cond_proj",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "control_add_embedding.0": "control_add_embedding.linear_1",
    "control_add_embedding.2": "control_add_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    "middle_block_out.0": "controlnet_mid_block",
}
_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_OPEN_CLIP = {
    "token_embedding": "embeddings.token_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_final": "final_layer_norm",
    "transformer.resblocks": "encoder.layers",
}
_OPEN_CLIP_LAYER = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn": "self_attn",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}
_OPEN_CLIP_VISION = {
    "class_embedding": "embeddings.class_embedding",
    "conv1": "embeddings.patch_embedding",
    "ln_pre": "pre_layrnorm",
    "ln_post": "post_layernorm",
}
_CLASS_TOKEN = re.compile(r"(.*?)(embeddings\.)?class_embedding")
_NUMBER = r"([0-9]{1,4})"
_FUSED = re.compile(r"(.*\.self_attn\.)in_proj[._](weight|bias)")


def _renamed(tensors: Tensors, prefixes: Mapping[str, str]) -> Tensors:
    return renamed(tensors, lambda name: rename(name, prefixes))


def _stage(ldm: str, block: str, position: int) -> dict[str, str]:
    return _resnet(f"{ldm}.0", f"{block}.resnets.{position}") | {f"{ldm}.1": f"{block}.attentions.{position}"}


def _resnet(ldm: str, own: str) -> dict[str, str]:
    return {f"{ldm}.{theirs}": f"{own}.{ours}" for theirs, ours in _RESNET.items()}


def _common_prefixes() -> dict[str, str]:
    middle = _resnet("middle_block.0", "mid_block.resnets.0") | _resnet("middle_block.2", "mid_block.resnets.1")
    return _UNET_ENDS | middle | {"middle_block.1": "mid_block.attentions.0"}


def unet_tensors(tensors: Tensors) -> Tensors:
    """Rename a UNet or a ControlNet. LDM numbers its blocks in one sequence, with gaps in some pruned models."""
    if "input_blocks.0.0.weight" not in tensors:
        return tensors
    prefixes = _common_prefixes()
    if "middle_block.1.in_layers.0.weight" in tensors:  # a middle block pruned of its attention
        prefixes |= _resnet("middle_block.1", "mid_block.resnets.1")

    level = position = 0
    for number in numbers_after(tensors, "input_blocks.")[1:]:
        if f"input_blocks.{number}.0.op.weight" in tensors:
            prefixes[f"input_blocks.{number}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
            level = level + 1
            position = 0
        else:
            prefixes |= _stage(f"input_blocks.{number}", f"down_blocks.{level}", position)
            position += 1

    level = position = 0
    for number in numbers_after(tensors, "output_blocks."):
        prefixes |= _stage(f"output_blocks.{number}", f"up_blocks.{level}", position)
        position += 1
        for slot in range(3):
            if f"output_blocks.{number}.{slot}.conv.weight" in tensors:
                prefixes[f"output_blocks.{number}.{slot}.conv"] = f"up_blocks.{level}.upsamplers.0.conv"
                level = level + 1
                position = 0

    hint = numbers_after(tensors, "input_hint_block.")
    inner = (f"blocks.{index}" for index in range(len(hint) - 2))
    for number, name in zip(hint, ("conv_in", *inner, "conv_out"), strict=False):
        prefixes[f"input_hint_block.{number}"] = f"controlnet_cond_embedding.{name}"
    for index, number in enumerate(numbers_after(tensors, "zero_convs.")):
        prefixes[f"zero_convs.{number}.0"] = f"controlnet_down_blocks.{index}"
    return _renamed(tensors, prefixes)


def ldm_prefixes(config: UNetConfig) -> dict[str, str]:
    """Return a table for `rename`, from sdnet's names to those that LDM would give this UNet."""
    prefixes = _common_prefixes()
    numbers = count(1)
    for index, level in enumerate(config.down):
        for position in range(len(level.depths)):
            prefixes |= _stage(f"input_blocks.{next(numbers)}", f"down_blocks.{index}", position)
        prefixes[f"input_blocks.{next(numbers)}.0.op"] = f"down_blocks.{index}.downsamplers.0.conv"
    number = -1
    for index, level in enumerate(config.up):
        for position in range(len(level.depths)):
            number += 1
            prefixes |= _stage(f"output_blocks.{number}", f"up_blocks.{index}", position)
        prefixes[f"output_blocks.{number}.{2 if level.depths[-1] else 1}.conv"] = f"up_blocks.{index}.upsamplers.0.conv"
    return {ours: theirs for theirs, ours in prefixes.items()}


def taesd_tensors(tensors: Tensors) -> Tensors:
    """The original's decoder starts with a clamp, which diffusers does not count as a layer."""
    bare = "encoder" if "0.weight" in tensors else "decoder"

    def new_name(name: str) -> str:
        if match := re.fullmatch(rf"(?:(?:taesd_)?(encoder|decoder)\.)?{_NUMBER}\.(.+)", name):
            half = match[1] or bare
            return f"{half}.layers.{int(match[2]) - (half == 'decoder')}.{match[3]}"
        return name

    return renamed(tensors, new_name)


def clip_tensors(tensors: Tensors) -> Tensors:
    """Rename a text encoder. Merged checkpoints often have a tensor under two names, and the later one is used."""
    found: Tensors = {}
    differing = []
    for name, tensor in _clip_names(tensors):
        if name in found and not name.endswith("position_ids") and not same_values(found[name], tensor):
            differing.append(name)
        found[name] = tensor
    if differing:
        warn(
            f"{found[differing[0]].path} has two different copies of {len(differing)} of its text encoder's tensors, "
            f"such as {quoted(differing[0])}; the later copy is used"
        )
    return found


def _clip_names(tensors: Tensors) -> Iterator[tuple[str, StoredTensor]]:
    for theirs, tensor in tensors.items():
        name = rename(theirs, _OPEN_CLIP).removeprefix("transformer.").removeprefix("text_model.")
        if match := re.match(rf"encoder\.layers\.{_NUMBER}\.", name):
            name = match[0] + rename(name[match.end() :], _OPEN_CLIP_LAYER)
        if (fused := _FUSED.fullmatch(name)) and tensor.shape and tensor.shape[0] % 3 == 0:
            third = tensor.shape[0] // 3
            for index, letter in enumerate("qkv"):
                yield f"{fused[1]}{letter}_proj.{fused[2]}", tensor.rows(index * third, (index + 1) * third)
        elif name == "text_projection" and len(tensor.shape) == 2:
            # OpenCLIP's is a matrix to multiply by. The one that stable-diffusion.cpp names is a linear layer's weight.
            is_linear = theirs.endswith("text_model.text_projection")
            yield "text_projection.weight", tensor if is_linear else tensor.transposed()
        else:
            yield name, tensor


def clip_vision_tensors(tensors: Tensors) -> Tensors:
    """Return the image encoder's tensors, whatever prefix they have. The result is empty if there is none."""
    prefix = next((match[1] for name in tensors if (match := _CLASS_TOKEN.fullmatch(name))), None)
    if prefix is None:
        return {}
    found = by_name(_clip_names(_renamed(under(tensors, prefix), _OPEN_CLIP_VISION)))
    if matrix := found.pop("proj", None):  # to multiply by, not a linear layer
        return by_name([*found.items(), ("visual_projection.weight", matrix.transposed())])
    if layer := tensors.get(prefix.removesuffix("vision_model.") + "visual_projection.weight"):
        return by_name([*found.items(), ("visual_projection.weight", layer)])
    return found
