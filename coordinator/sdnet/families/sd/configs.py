"""Reads each network's configuration from the names and shapes of its weights.

What weights cannot tell (heads, groups) comes from a diffusers configuration, or else is that of the published models.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from sdnet.families.binding import MAX_BLOCKS, MAX_LEVELS, Part, numbers_after
from sdnet.families.registry import what_runs
from sdnet.families.sd.controlnet import ControlNetConfig
from sdnet.families.sd.unet import GUIDANCE_LAYER, Level, UNetConfig
from sdnet.families.sd.versions import TEXT_WIDTHS, Version
from sdnet.files.errors import ModelError
from sdnet.networks import ClipConfig, TaesdConfig
from sdnet.networks.clip import END_TOKEN, POSITION_TABLE, TOKEN_TABLE

HEAD_SIZE = 64

# Settings that change what a network computes without changing its weights, and the values that sdnet implements.
_FIXED_UNET_SETTINGS: dict[str, tuple[Any, ...]] = {
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "flip_sin_to_cos": (True,),
    "freq_shift": (0,),
    "downsample_padding": (1,),
    "mid_block_scale_factor": (1,),
    "resnet_out_scale_factor": (1,),
    "resnet_time_scale_shift": ("default",),
    "resnet_skip_time_act": (False,),
    "time_embedding_type": ("positional",),
    "time_embedding_act_fn": (),
    "timestep_post_act": (),
    "dual_cross_attention": (False,),
    "controlnet_conditioning_channel_order": ("rgb",),
}
_INPUT_CHANNELS = {5: "a depth-to-image model", 7: "an upscaling model", 8: "an InstructPix2Pix model"}
_TRANSFORMER_BLOCK = re.compile(r"(.+?)\.transformer_blocks\.([0-9]+)\.")


def unet_version(part: Part) -> Version:
    """For a UNet or a ControlNet."""
    if "add_embedding.linear_1.weight" in part:
        if text_width(part) == 1024:
            raise part.lacked("an SD 2 unCLIP model")
        return Version.SDXL
    linear = any(name.endswith("proj_in.weight") and len(tensor.shape) == 2 for name, tensor in part.tensors.items())
    published = TEXT_WIDTHS.get(text_width(part))
    return published if published in (Version.SD1, Version.SD2) else Version.SD2 if linear else Version.SD1


def text_width(part: Part) -> int:
    name = next((name for name in part.tensors if name.endswith("attn2.to_k.weight")), None)
    return 0 if name is None else part.side(name, 1)


def unet_config(part: Part, version: Version, like: UNetConfig | None = None) -> UNetConfig:
    """`like` is the UNet that a ControlNet is to serve. It settles what the ControlNet's file leaves open."""
    for key, supported in _FIXED_UNET_SETTINGS.items():
        if part.settings.get(key) is not None and part.settings[key] not in supported:
            raise part.bad_setting(key)
    if "class_embedding.linear_1.weight" in part:
        raise part.lacked("an SD 2 unCLIP model")
    in_channels = part.side("conv_in.weight", 1)
    out_channels = like.out_channels if like else part.side("conv_out.weight")
    if in_channels not in (out_channels, 2 * out_channels + 1):
        raise part.lacked(_INPUT_CHANNELS.get(in_channels, f"a model with {in_channels} input channels"))

    transformer_blocks = {match.groups() for name in part.tensors if (match := _TRANSFORMER_BLOCK.match(name))}
    depths = Counter(stage for stage, _ in transformer_blocks)
    count = part.count("down_blocks.", MAX_LEVELS)
    if depths.total() + sum(name.endswith(".conv1.weight") for name in part.tensors) > MAX_BLOCKS:
        raise ModelError(f"{part.shown} has more than {MAX_BLOCKS} blocks; {what_runs()}")

    def level(block: str, index: int) -> Level:
        channels = part.side(f"{block}.resnets.0.conv1.weight")
        stages = range(part.count(f"{block}.resnets."))
        usual = 8 if version is Version.SD1 else max(1, channels // HEAD_SIZE)
        usual = next((known.heads for known in (like.down if like else ()) if known.channels == channels), usual)
        # For historical reasons diffusers' `attention_head_dim` is the number of heads.
        heads = part.whole("num_attention_heads", part.whole("attention_head_dim", usual, index), index)
        return Level(channels, heads, tuple(depths[f"{block}.attentions.{stage}"] for stage in stages))

    added_width = part.side("add_embedding.linear_1.weight", 1) if version is Version.SDXL else 0
    if (added_width, text_width(part)) == (2560, 1280):
        raise part.lacked("the SDXL refiner")
    guidance = f"{GUIDANCE_LAYER}.weight"
    return UNetConfig(
        down=tuple(level(f"down_blocks.{index}", index) for index in range(max(1, count))),
        middle=level("mid_block", count - 1) if any(name.startswith("mid_block.") for name in part.tensors) else None,
        up=() if like else tuple(level(f"up_blocks.{index}", count - 1 - index) for index in range(count)),
        text_width=text_width(part) or (like.text_width if like else 0),  # small SDXL ControlNets read no text
        in_channels=in_channels,
        out_channels=out_channels,
        groups=part.whole("norm_num_groups", like.groups if like else 32),
        epsilon=part.fraction("norm_eps", 1e-5),
        added_width=added_width,
        guidance_width=part.side(guidance, 1) if guidance in part and not like else 0,
    )


def controlnet_config(part: Part, version: Version, like: UNetConfig, pooled: bool) -> ControlNetConfig:
    hint = "controlnet_cond_embedding"
    halvings = part.count(f"{hint}.blocks.", 2 * MAX_LEVELS) // 2
    widths = [part.side(f"{hint}.blocks.{2 * index + 1}.weight") for index in range(halvings)]
    first = f"{hint}.conv_in.weight"
    return ControlNetConfig(unet_config(part, version, like), (part.side(first), *widths), part.side(first, 1), pooled)


def clip_config(part: Part, version: Version, second: bool = False) -> ClipConfig:
    """`second` is SDXL's larger encoder."""
    width, hidden = part.side(TOKEN_TABLE, 1), part.side("encoder.layers.0.mlp.fc1.weight")
    layers = part.count("encoder.layers.")
    if version is Version.SD2 and layers == 24:
        layers = 23  # the UNet reads the last layer but one, and only some files keep the last
    elif version is Version.SDXL and not second and layers > 1 and (width, layers) != (768, 11):
        layers -= 1  # likewise
    open_clip = version is Version.SD2 or second
    activation = part.settings.get("hidden_act") or ("gelu" if open_clip else "quick_gelu")
    if activation not in ("gelu", "quick_gelu"):
        raise part.bad_setting("hidden_act")
    return ClipConfig(
        width=width,
        heads=part.whole("num_attention_heads", max(1, width // HEAD_SIZE)),
        layers=layers,
        hidden=hidden,
        activation=activation,
        vocabulary=part.side(TOKEN_TABLE),
        positions=part.side(POSITION_TABLE),
        pad_token=0 if open_clip else END_TOKEN,
        default_skip=1 if version is Version.SD1 else 2,
        final_norm=version is not Version.SDXL,
        projection=part.side("text_projection.weight") if second else 0,
    )


def taesd_config(part: Part) -> TaesdConfig:
    def blocks(half: str) -> tuple[int, ...]:
        """Each convolution but the last starts a resolution."""
        counts: list[int] = []
        for number in numbers_after(part.tensors, f"{half}.layers.")[:-1]:
            if f"{half}.layers.{number}.weight" in part:
                counts.append(0)
            elif counts:
                counts[-1] += 1
        if len(counts) > MAX_LEVELS or sum(counts) > MAX_BLOCKS:
            raise ModelError(f"{part.shown} has more layers than any TAESD")
        return tuple(counts)

    encoder, decoder = blocks("encoder"), blocks("decoder")
    if decoder or not encoder:
        return TaesdConfig(
            part.side("decoder.layers.0.weight"), encoder, decoder, part.side("decoder.layers.0.weight", 1)
        )
    last = f"encoder.layers.{numbers_after(part.tensors, 'encoder.layers.')[-1]}.weight"
    return TaesdConfig(part.side(last, 1), encoder, decoder, part.side(last))
