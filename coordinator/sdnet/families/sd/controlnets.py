"""Loads a ControlNet for a model."""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from sdnet.families.binding import Part, warn_unexplained, weigh
from sdnet.families.kinds import Kind, expect
from sdnet.families.naming import ParsedName
from sdnet.families.sd import configs, names
from sdnet.families.sd.controlnet import ControlNet, ControlNetConfig
from sdnet.families.sd.layout import bind_config
from sdnet.families.sd.training import yaml_parameters
from sdnet.families.sd.unet import UNetConfig, input_channels
from sdnet.families.sd.versions import refuse_version
from sdnet.files.errors import ModelError, unreadable
from sdnet.files.sources import Name, Source, open_part
from sdnet.files.tensors import under
from sdnet.networks.layers import Weights
from sdnet_proto.sizes import KIB, MIB

if TYPE_CHECKING:
    from sdnet.families.sd.model import SdModel

log = logging.getLogger(__name__)

CONTROLNET_PREFIXES = ("control_model.", "controlnet.")
_SHUFFLE_HASHES = ("526bfdae", "04a71f87")  # control_v11e_sd15_shuffle.pth, and its copy in fp16 safetensors


def load_controlnet(name: Name, model: SdModel) -> ControlNet:
    """`name` is a file, a folder, a hub id or "demo". One that does not suit `model` raises ModelError."""
    source = open_part(name, "ControlNet", "controlnet")
    tensors = next(
        filter(None, (under(source.file.tensors, prefix) for prefix in CONTROLNET_PREFIXES)), source.file.tensors
    )
    # The first ControlNets were published inside whole checkpoints.
    if "model.diffusion_model.input_blocks.0.0.weight" not in source.file.tensors or tensors is source.file.tensors:
        expect(source.shown, source.file, Kind.CONTROLNET, model=f"{model.label} is {model.version}")

    part = Part(f"the ControlNet {source.shown}", names.unet_tensors(tensors), source.settings)
    version = configs.unet_version(part)
    if version is not model.version:
        refuse_version(source.shown, Kind.CONTROLNET, version, model, "")
    config = configs.controlnet_config(part, version, model.unet.config, _pools(source))
    if misfit := _misfit(config, model):
        refuse_version(source.shown, Kind.CONTROLNET, version, model, misfit)
    if config.hint_channels != 3:
        raise ModelError(f"{source.shown} takes a control picture of {config.hint_channels} channels; sdnet gives it 3")

    binding = bind_config(part, config)
    warn_unexplained(source.shown, binding.unexplained)
    (weights,) = weigh([binding])
    if "difference" in source.file.tensors or "difference" in source.file.metadata:
        weights = _plus_base(weights, model.unet.weights)
    return ControlNet(config, weights, source.label)


def _pools(source: Source) -> bool:
    """Nothing in the weights of ControlNet Shuffle says that it averages, so its published files are known by hash."""
    if "global_pool_conditions" in source.settings:
        return source.settings["global_pool_conditions"] is True
    stated = yaml_parameters(source.file.path).get("global_average_pooling")
    if isinstance(stated, str):
        return stated.lower() == "true"
    if _short_hash(source.file.path) in _SHUFFLE_HASHES:
        return True
    is_named = ParsedName(source.label).says("shuffle")
    if is_named:
        log.info(
            "%s is named like ControlNet Shuffle, so sdnet averages its output; "
            "global_average_pooling in a YAML file beside it overrides this",
            source.shown,
        )
    return is_named


def _short_hash(path: Path) -> str:
    """The one that A1111 shows after a ControlNet's name. It covers 64 KiB, from 1 MiB on."""
    try:
        with open(path, "rb") as file:
            file.seek(MIB)
            return hashlib.sha256(file.read(64 * KIB)).hexdigest()[:8]
    except OSError as problem:
        raise unreadable(path, problem) from None


def _misfit(config: ControlNetConfig, model: SdModel) -> str | None:
    def residuals(unet: UNetConfig) -> list[tuple[int, int]]:
        return [(level.channels, len(level.depths)) for level in unet.down]

    ours, theirs = model.unet.config, config.unet
    if residuals(ours) != residuals(theirs):
        return f"its levels have (channels, blocks) {residuals(theirs)}, and the UNet's {residuals(ours)}"
    if (theirs.text_width, theirs.added_width) != (ours.text_width, ours.added_width):
        return f"it reads text {theirs.text_width} wide, and the UNet {ours.text_width}"
    if theirs.in_channels > ours.in_channels:
        return "it needs an inpainting checkpoint"
    if config.downscale != model.latent.downscale:
        return f"it shrinks its picture {config.downscale} times, and the VAE {model.latent.downscale} times"
    return None


def _plus_base(difference: Weights, base: Weights) -> Weights:
    """Such a file holds what training added to the UNet's weights, so that it carries over to other checkpoints."""
    weights = dict(difference)
    for name in weights.keys() & base.keys():
        own, inherited = weights[name], base[name]
        if name == "conv_in.weight" and inherited.shape[1] > own.shape[1]:  # an inpainting UNet: the latent's part
            inherited = input_channels(inherited, 0, own.shape[1])
        weights[name] = inherited + own
    return weights
