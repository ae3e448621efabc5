"""Reads what a model's files say: each network's configuration, and the noise that the model was trained on.

A configuration follows from the names and shapes of the weights. What those cannot tell, such as heads and groups,
comes from a diffusers configuration, or else from the published models.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from sdnet import networks
from sdnet.context import warn
from sdnet.families.binding import (
    MAX_BLOCKS,
    MAX_LEVELS,
    Binding,
    ModelPart,
    bind_network,
    numbers_after,
    synthetic_weights,
)
from sdnet.families.registry import what_runs
from sdnet.families.sd.unet import GUIDANCE_LAYER, Level, UNet, UNetConfig, unet, with_guidance
from sdnet.families.sd.versions import BETAS, TEXT_WIDTHS, Version
from sdnet.files.errors import ModelError
from sdnet.files.sources import MAX_CONFIG_BYTES, Settings
from sdnet.files.tensors import TensorFile
from sdnet.networks import ClipConfig, TaesdConfig, VaeConfig
from sdnet.networks.clip import END_TOKEN, POSITION_TABLE, TOKEN_TABLE
from sdnet.networks.layers import Layers, Weights
from sdnet.text_files import as_text
from sdnet_proto.graph import Builder, Value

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

Config = ClipConfig | UNetConfig | VaeConfig | TaesdConfig

# Training leaves these tensors in files, and a few are read elsewhere as markers.
IGNORED_TENSORS = re.compile(
    r"(model_ema|loss|denoiser|embedding_manager|scaled_fp8|v_pred|ztsnr|difference|logvar|lvlb_weights|betas"
    r"|vae_scale|vae_shift|logit_scale|scale_factor)(\.|$)"
    r"|(\w*alphas_cumprod\w*|posterior_\w+|ddim_\w+)$|.*\.(position_ids|scale_input|input_scale|comfy_quant)$"
)


PREDICTION_NAMES = {"eps": "epsilon", "epsilon": "epsilon", "v": "v", "v_prediction": "v", "v-prediction": "v"}
_BETA_KEYS = ("linear_start", "linear_end")  # in LDM's YAML files


def unet_version(part: ModelPart) -> Version:
    """Return the version of a UNet or a ControlNet."""
    if "add_embedding.linear_1.weight" in part:
        if text_width(part) == 1024:
            raise part.unsupported("an SD 2 unCLIP model")
        return Version.SDXL
    linear = any(name.endswith("proj_in.weight") and len(tensor.shape) == 2 for name, tensor in part.tensors.items())
    published = TEXT_WIDTHS.get(text_width(part))
    if published in (Version.SD1, Version.SD2):
        return published
    return Version.SD2 if linear else Version.SD1


def text_width(part: ModelPart) -> int:
    name = next((name for name in part.tensors if name.endswith("attn2.to_k.weight")), None)
    return 0 if name is None else part.dim(name, 1)


def unet_config(part: ModelPart, version: Version, like: UNetConfig | None = None) -> UNetConfig:
    """For a ControlNet, `like` is the UNet that it will serve, which supplies what its own file does not say."""
    for key, supported in _FIXED_UNET_SETTINGS.items():
        if part.settings.get(key) is not None and part.settings[key] not in supported:
            raise part.bad_setting(key)
    if "class_embedding.linear_1.weight" in part:
        raise part.unsupported("an SD 2 unCLIP model")
    in_channels = part.dim("conv_in.weight", 1)
    out_channels = like.out_channels if like else part.dim("conv_out.weight")
    if in_channels not in (out_channels, 2 * out_channels + 1):
        raise part.unsupported(_INPUT_CHANNELS.get(in_channels, f"a model with {in_channels} input channels"))

    transformer_blocks = {match.groups() for name in part.tensors if (match := _TRANSFORMER_BLOCK.match(name))}
    depths = Counter(stage for stage, _ in transformer_blocks)
    count = part.count("down_blocks.", MAX_LEVELS)
    if depths.total() + sum(name.endswith(".conv1.weight") for name in part.tensors) > MAX_BLOCKS:
        raise ModelError(f"{part.shown} has more than {MAX_BLOCKS} blocks", remedy=what_runs())

    def level(block: str, index: int) -> Level:
        channels = part.dim(f"{block}.resnets.0.conv1.weight")
        stages = range(part.count(f"{block}.resnets."))
        usual = 8 if version is Version.SD1 else max(1, channels // HEAD_SIZE)
        usual = next((known.heads for known in (like.down if like else ()) if known.channels == channels), usual)
        # For historical reasons diffusers' `attention_head_dim` is the number of heads.
        heads = part.int_setting("num_attention_heads", part.int_setting("attention_head_dim", usual, index), index)
        return Level(channels, heads, tuple(depths[f"{block}.attentions.{stage}"] for stage in stages))

    added_width = part.dim("add_embedding.linear_1.weight", 1) if version is Version.SDXL else 0
    if (added_width, text_width(part)) == (2560, 1280):
        raise part.unsupported("the SDXL refiner")
    guidance = f"{GUIDANCE_LAYER}.weight"
    return UNetConfig(
        down=tuple(level(f"down_blocks.{index}", index) for index in range(max(1, count))),
        middle=level("mid_block", count - 1) if any(name.startswith("mid_block.") for name in part.tensors) else None,
        up=() if like else tuple(level(f"up_blocks.{index}", count - 1 - index) for index in range(count)),
        text_width=text_width(part) or (like.text_width if like else 0),  # small SDXL ControlNets read no text
        in_channels=in_channels,
        out_channels=out_channels,
        groups=part.int_setting("norm_num_groups", like.groups if like else 32),
        epsilon=part.float_setting("norm_eps", 1e-5),
        added_width=added_width,
        guidance_width=part.dim(guidance, 1) if guidance in part and not like else 0,
    )


def clip_config(part: ModelPart, version: Version, second: bool = False) -> ClipConfig:
    """`second` is SDXL's larger encoder."""
    width = part.dim(TOKEN_TABLE, 1)
    hidden = part.dim("encoder.layers.0.mlp.fc1.weight")
    layers = part.count("encoder.layers.")
    if version is Version.SD2 and layers == 24:
        layers = 23  # the UNet reads the last layer but one, and only some files keep the last
    elif version is Version.SDXL and not second and layers > 1 and (width, layers) != (768, 11):
        layers -= 1  # SDXL reads the last layer but one too
    open_clip = version is Version.SD2 or second
    activation = part.settings.get("hidden_act") or ("gelu" if open_clip else "quick_gelu")
    if activation not in ("gelu", "quick_gelu"):
        raise part.bad_setting("hidden_act")
    return ClipConfig(
        width=width,
        heads=part.int_setting("num_attention_heads", max(1, width // HEAD_SIZE)),
        layers=layers,
        hidden=hidden,
        activation=activation,
        vocabulary=part.dim(TOKEN_TABLE),
        positions=part.dim(POSITION_TABLE),
        pad_token=0 if open_clip else END_TOKEN,
        default_skip=1 if version is Version.SD1 else 2,
        final_norm=version is not Version.SDXL,
        projection=part.dim("text_projection.weight") if second else 0,
    )


def taesd_config(part: ModelPart) -> TaesdConfig:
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
            part.dim("decoder.layers.0.weight"), encoder, decoder, part.dim("decoder.layers.0.weight", 1)
        )
    last = f"encoder.layers.{numbers_after(part.tensors, 'encoder.layers.')[-1]}.weight"
    return TaesdConfig(part.dim(last, 1), encoder, decoder, part.dim(last))


@lru_cache(maxsize=16)
def synthetic_weights_for(config: Config, seed: str = "", quantise: str = "") -> Weights:
    return synthetic_weights(partial(_build_network, config), seed, quantise)


def _build_network(config: Config, weights: Weights) -> None:
    """Build the smallest graph that reads every weight, which shows the weights that `config` needs."""
    b = Builder("")

    def blank(channels: int, side: int = 1) -> Value:
        return b.input("", (1, side, side, channels))

    match config:
        case ClipConfig():
            Layers(b, weights).weight(TOKEN_TABLE, config.vocabulary, config.width)
            Layers(b, weights).weight(POSITION_TABLE, config.positions, config.width)
            networks.clip(b, networks.Clip(config, weights), blank(config.width))
        case UNetConfig():
            denoiser = UNet(config, weights)
            latent, time, text = blank(config.in_channels), blank(config.time_width), blank(config.text_width)
            unet(b, denoiser, latent, with_guidance(b, denoiser, time), text, blank(config.added_width or 1))
        case VaeConfig():
            vae = networks.Vae(config, weights)
            networks.vae_decode(b, vae, networks.vae_encode(b, vae, blank(3, config.downscale)))
        case TaesdConfig():
            if config.encoder_blocks:
                networks.taesd_encode(b, networks.Taesd(config, weights), blank(3, config.downscale))
            if config.decoder_blocks:
                networks.taesd_decode(b, networks.Taesd(config, weights), blank(config.latent_channels))


def bind_config(part: ModelPart, config: Config) -> Binding:
    decodes_only = isinstance(config, VaeConfig) and "encoder.conv_in.weight" not in part
    left_out = ("encoder.", "quant_conv.") if decodes_only else ()
    return bind_network(
        part,
        partial(_build_network, config),
        lambda name: IGNORED_TENSORS.match(name) or _never_run(name, config),
        left_out,
    )


def _never_run(name: str, config: Config) -> bool:
    """Whether the tensor is in the end of a text encoder whose output is taken earlier."""
    if not isinstance(config, ClipConfig):
        return False
    return name.startswith((f"encoder.layers.{config.layers}.", "final_layer_norm.", "text_projection."))


@dataclass(frozen=True)
class TrainingSettings:
    prediction: str
    zero_snr: bool = False
    betas: tuple[float, float] = BETAS
    native_size: int | None = None
    is_stated: bool = True  # if not, `prediction` is only the usual one for the version

    def overridden(self, prediction: str | None) -> TrainingSettings:
        if prediction is not None and prediction not in PREDICTION_NAMES:
            raise ModelError(f"a model cannot predict {prediction!r}", field="prediction", remedy="choose eps or v")
        return self if prediction is None else replace(self, prediction=PREDICTION_NAMES[prediction], is_stated=True)

    def size(self, version: Version) -> int:
        if self.native_size:
            return self.native_size
        if version is Version.SDXL:
            return 1024
        return 768 if version is Version.SD2 and self.prediction == "v" else 512


def training_from_scheduler(shown: str, settings: Settings, version: Version, inpainting: bool) -> TrainingSettings:
    if not settings:
        return TrainingSettings(_usual_prediction(version, inpainting), is_stated=False)
    part = ModelPart(f"the scheduler of {shown}", {}, settings)
    if (prediction := PREDICTION_NAMES.get(str(settings.get("prediction_type") or "epsilon"))) is None:
        raise part.bad_setting("prediction_type")
    if part.int_setting("num_train_timesteps", 1000) != 1000:
        raise part.bad_setting("num_train_timesteps")
    betas = BETAS
    if settings.get("beta_schedule", "scaled_linear") == "scaled_linear":
        betas = (part.float_setting("beta_start", betas[0]), part.float_setting("beta_end", betas[1]))
    else:  # people save pipelines with a scheduler's defaults, which no model of these versions was trained on
        warn(f"{part.shown} names an unusual beta schedule; sdnet uses Stable Diffusion's")
    return TrainingSettings(prediction, settings.get("rescale_betas_zero_snr") is True, betas)


def training_from_checkpoint(file: TensorFile, version: Version, inpainting: bool) -> TrainingSettings:
    """A YAML file beside the checkpoint decides first, then its marker tensors, and then its metadata."""
    metadata = file.metadata
    parameters = yaml_parameters(file.path)
    scaling = _nested_value(parameters, "denoiser_config", "params", "scaling_config", "target")
    stated = [
        parameters.get("parameterization"),
        "v" if isinstance(scaling, str) and "VScaling" in scaling else None,
        "v" if "v_pred" in file.tensors else None,
        metadata.get("modelspec.prediction_type") or metadata.get("modelspec.predict_key"),
        {"true": "v", "false": "epsilon"}.get(metadata.get("ss_v_parameterization", "").lower()),
        "v" if metadata.get("modelspec.architecture", "").endswith("-768-v") else None,
        "epsilon" if parameters else None,  # LDM's default
    ]
    known = [PREDICTION_NAMES[value] for value in stated if isinstance(value, str) and value in PREDICTION_NAMES]
    schedule = ModelPart(
        f"the YAML file beside {file.path}", {}, {key: _number(parameters.get(key)) for key in _BETA_KEYS}
    )
    native_size = None
    if resolution := re.fullmatch(r"([1-9][0-9]{2,3})x\1", metadata.get("modelspec.resolution", "")):
        native_size = min(2048, int(resolution[1]) // 64 * 64)
    elif "turbo" in metadata.get("modelspec.architecture", ""):
        native_size = 512
    return TrainingSettings(
        prediction=known[0] if known else _usual_prediction(version, inpainting),
        zero_snr="ztsnr" in file.tensors or metadata.get("ss_zero_terminal_snr", "").lower() == "true",
        betas=(schedule.float_setting(_BETA_KEYS[0], BETAS[0]), schedule.float_setting(_BETA_KEYS[1], BETAS[1])),
        native_size=native_size,
        is_stated=bool(known),
    )


def _number(value: Any) -> float | None:
    """YAML reads 1e-4 as text."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _usual_prediction(version: Version, inpainting: bool) -> str:
    return "unknown" if version is Version.SD2 and not inpainting else "epsilon"


def yaml_parameters(model_file: Path) -> Settings:
    """Return `model.params` from the YAML file that has the checkpoint's name, where A1111 looks for it."""
    path = next((p for suffix in (".yaml", ".yml") if (p := model_file.with_suffix(suffix)).is_file()), None)
    if path is None:
        return {}
    import yaml  # few models have such a file

    try:
        if path.stat().st_size > MAX_CONFIG_BYTES // 16:
            raise ValueError("too large")
        # The base loader builds only text, lists and mappings, whatever tags the file has.
        with open(path, "rb") as file, as_text(file) as text:
            parameters = _nested_value(yaml.load(text, yaml.BaseLoader), "model", "params")
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        warn(f"{path} cannot be read as a model's configuration, so it is ignored")
        return {}
    return parameters if isinstance(parameters, dict) else {}


def _nested_value(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
