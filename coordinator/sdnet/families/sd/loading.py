"""Loads a Stable Diffusion model from a single file, a diffusers folder or a file for each network."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sdnet.context import warn
from sdnet.families.binding import Binding, ModelPart, hashed_weights, warn_unexplained
from sdnet.families.interface import FileKind, ModelFiles
from sdnet.families.kinds import expect, is_taesd, kind_of
from sdnet.families.sd import configs, names
from sdnet.families.sd.configs import IGNORED_TENSORS, bind_config
from sdnet.families.sd.model import Calibration, SdModel
from sdnet.families.sd.trials import TrialResult, latents_of
from sdnet.families.sd.unet import UNet, UNetConfig
from sdnet.families.sd.versions import LATENT_SCALES, Version
from sdnet.families.vae import VAE_PREFIXES, vae_config, vae_tensors
from sdnet.files.errors import ModelError, about_option
from sdnet.files.sources import Folder, Name, Source, open_part, other_taesd_half
from sdnet.files.stand_ins import remote_behind
from sdnet.files.tensors import Tensors, under, under_first
from sdnet.networks import Clip, ClipConfig, Taesd, TaesdConfig, Vae, VaeConfig
from sdnet.networks.clip import TOKEN_TABLE

UNET_PREFIXES = ("model.diffusion_model.", "unet.")
# These come from LDM, Stability's later code, stable-diffusion.cpp and ComfyUI. The longer of two alike comes first.
_SECOND_ENCODER_PREFIXES = (
    "conditioner.embedders.1.model.",
    "conditioner.embedders.1.",
    "cond_stage_model.1.",
    "text_encoders.clip_g.",
    "text_encoder_2.",
    "te.1.",
)
_FIRST_ENCODER_PREFIXES = (
    "cond_stage_model.model.",
    "cond_stage_model.",
    "conditioner.embedders.0.model.",
    "conditioner.embedders.0.",
    "text_encoders.clip_l.",
    "text_encoder.",
    "te.",
)


class _Latents(NamedTuple):
    """The models whose latents an autoencoder decodes."""

    label: str
    versions: tuple[Version, ...] = ()


_SD1_LATENTS = _Latents(f"{Version.SD1} and {Version.SD2}", (Version.SD1, Version.SD2))
_SDXL_LATENTS = _Latents(str(Version.SDXL), (Version.SDXL,))
_LATENTS_BY_CHANNELS = {16: _Latents("SD3, FLUX.1 or Z-Image"), 32: _Latents("FLUX.2"), 64: _Latents("Qwen-Image")}
_PUBLISHED_VAE_NAMES = (
    (re.compile(r"sd[-_. ]?xl|xl[-_. ]?vae|vae[-_. ]?xl"), _SDXL_LATENTS),
    (re.compile(r"ft[-_](mse|ema)|kl[-_]f8|taesd_(en|de)coder|/taesd$"), _SD1_LATENTS),
)


@dataclass
class _ModelParts:
    unet: ModelPart
    text_encoders: list[ModelPart]
    autoencoders: dict[FileKind, ModelPart]
    left_over: list[str] = field(default_factory=list)


def load(files: ModelFiles) -> SdModel:
    parts = _parts(files)
    shown = files.source.shown
    version = configs.unet_version(parts.unet)
    files.refuse(f"{shown} is {version}", "llm", "llm_vision")
    if version is not Version.SDXL:
        files.refuse(f"{shown} is {version}", "clip_g")
    unet = configs.unet_config(parts.unet, version)
    if files.clip_l and len(parts.text_encoders) == 2:
        _check_encoder_order(*parts.text_encoders)
    encoders = [configs.clip_config(part, version, index == 1) for index, part in enumerate(parts.text_encoders)]
    unet = _fit_to_text(shown, unet, encoders, version)
    autoencoders = _autoencoders(files, parts.autoencoders, version, unet.out_channels)
    downscale = autoencoders[0][0].downscale
    trained = _training(files, parts.unet, version, unet.in_channels != unet.out_channels, downscale)
    trained = trained.overridden(files.prediction)

    bindings = [bind_config(part, config) for part, config in zip(parts.text_encoders, encoders, strict=True)]
    bindings.append(bind_config(parts.unet, unet))
    bindings = [binding.quantised(files.quantise) for binding in bindings]
    bindings += [binding for _, binding in autoencoders]
    unexplained = (*parts.left_over, *(name for binding in bindings for name in binding.unexplained))
    warn_unexplained(shown, unexplained)

    weights = iter(hashed_weights(bindings))
    text_encoders = tuple(Clip(config, next(weights)) for config in encoders)
    denoiser = UNet(unet, next(weights))
    vae = taesd = None
    for config, _ in autoencoders:
        if isinstance(config, VaeConfig):
            vae = Vae(config, next(weights))
        else:
            taesd = Taesd(config, next(weights))
    calibration = Calibration()
    if not trained.is_stated:
        calibration = Calibration(denoiser, TrialResult("prediction", denoiser.weights, ("epsilon", "v")))
    return SdModel(
        version=version,
        label=files.label,
        text_encoders=text_encoders,
        unet=denoiser,
        vae=vae,
        taesd=taesd,
        prediction=trained.prediction,
        zero_snr=trained.zero_snr,
        betas=trained.betas,
        native_size=trained.size(version),
        unexplained=unexplained,
        calibration=calibration,
    )


def _check_encoder_order(first: ModelPart, second: ModelPart) -> None:
    if first.dim(TOKEN_TABLE, 1) > second.dim(TOKEN_TABLE, 1):
        raise ModelError(
            f"{first.shown} is the larger of SDXL's two",
            field="clip_l",
            remedy="swap the two text encoders",
            usage="give it as --clip_g, and the other as --clip_l",
        )


def _training(
    files: ModelFiles, unet: ModelPart, version: Version, inpainting: bool, downscale: int
) -> configs.TrainingSettings:
    """The UNet's own files decide first, and then those of a model that only supplies its other parts."""

    def stated_by(source: Source | Folder) -> configs.TrainingSettings:
        if isinstance(source, Folder) or source.scheduler:
            return configs.training_from_scheduler(source.shown, source.scheduler, version, inpainting)
        return configs.training_from_checkpoint(source.file, version, inpainting)

    own = files.diffusion_model or files.source
    trained = stated_by(own)
    if not trained.is_stated and own is not files.source:
        lent = stated_by(files.source)
        trained = replace(lent, is_stated=lent.prediction == "v")
    return replace(trained, native_size=_sample_size(unet, downscale) or trained.native_size)


def _parts(files: ModelFiles) -> _ModelParts:
    source = files.source
    denoiser = files.denoiser("unet")
    assert denoiser is not None
    expect(denoiser.shown, denoiser.file, FileKind.MODEL)
    tensors = under_first(denoiser.file.tensors, UNET_PREFIXES)
    shown = denoiser.shown if files.diffusion_model else source.shown
    unet = ModelPart(f"the denoiser of {shown}", names.unet_tensors(tensors), denoiser.settings)
    if isinstance(source, Folder):
        parts = _folder_parts(source, unet)
    elif any(name.startswith(UNET_PREFIXES) for name in source.file.tensors):
        parts = _checkpoint_parts(source, unet)
    elif files.diffusion_model or files.clip_l:
        parts = _ModelParts(unet, [], {})
    else:
        raise ModelError(
            f"{source.shown} is a denoiser alone",
            remedy="use a whole checkpoint, or the folder with model_index.json",
            usage="give a whole checkpoint, the folder with model_index.json, or the rest with --clip_l and --vae",
        )
    if files.clip_l:
        with about_option("clip_l"):
            parts.text_encoders[:1] = [_open_encoder(files.clip_l, "text_encoder", _FIRST_ENCODER_PREFIXES)]
    if files.clip_g:
        with about_option("clip_g"):
            parts.text_encoders[1:] = [_open_encoder(files.clip_g, "text_encoder_2", _SECOND_ENCODER_PREFIXES)]
    return parts


def _open_encoder(name: Name, folder: str, prefixes: tuple[str, ...]) -> ModelPart:
    source = open_part(name, "text encoder", folder)
    if kind_of(source.file.tensors) is not FileKind.MODEL:  # a whole checkpoint supplies its own text encoder
        expect(source.shown, source.file, FileKind.TEXT_ENCODER)
    tensors = names.clip_tensors(under_first(source.file.tensors, prefixes))
    return ModelPart(f"the text encoder {source.shown}", tensors, source.settings)


def _folder_parts(folder: Folder, unet: ModelPart) -> _ModelParts:
    encoders = [
        ModelPart(f"the text encoder {source.shown}", names.clip_tensors(source.file.tensors), source.settings)
        for key in ("text_encoder", "text_encoder_2")
        if (source := folder.parts.get(key))
    ]
    vae = folder.parts.get("vae")
    return _ModelParts(
        unet,
        encoders,
        dict([_autoencoder_part(folder.shown, vae.file.tensors, vae.settings)] if vae else []),
    )


def _checkpoint_parts(source: Source, unet: ModelPart) -> _ModelParts:
    left = dict(source.file.tensors)

    def take(prefixes: tuple[str, ...]) -> list[Tensors]:
        groups = []
        for prefix in prefixes:
            if group := under(left, prefix):
                groups.append(group)
                for name in group:
                    del left[prefix + name]
        return groups

    def text_encoder(prefixes: tuple[str, ...], shown: str) -> list[ModelPart]:
        """A merge of two versions' files may hold a text encoder of each. The UNet's width picks one."""
        found = [ModelPart(f"{shown} of {source.shown}", names.clip_tensors(group)) for group in take(prefixes)]
        found.sort(key=lambda part: TOKEN_TABLE not in part or part.dim(TOKEN_TABLE, 1) not in widths)
        return found[:1]

    take(UNET_PREFIXES)
    widths = (configs.text_width(unet), 768 if "add_embedding.linear_1.weight" in unet else 0)
    second = text_encoder(_SECOND_ENCODER_PREFIXES, "the second text encoder")
    first = text_encoder(_FIRST_ENCODER_PREFIXES, "the text encoder")
    encoders = first + second if first and configs.unet_version(unet) is Version.SDXL else first
    if source.file.path.suffix.lower() == ".gguf":
        # stable-diffusion.cpp's converter adds a --vae beside the checkpoint's own, and reads it over that one.
        vaes = [{name: each for group in take(VAE_PREFIXES) for name, each in vae_tensors(group).items()}]
    else:
        vaes = take(VAE_PREFIXES[:1]) or take(VAE_PREFIXES)
    autoencoders = dict(_autoencoder_part(source.shown, group, {}) for group in vaes if group)
    return _ModelParts(unet, encoders, autoencoders, [name for name in left if not IGNORED_TENSORS.match(name)])


def _fit_to_text(shown: str, unet: UNetConfig, encoders: list[ClipConfig], version: Version) -> UNetConfig:
    if len(encoders) != (2 if version is Version.SDXL else 1):
        count = ("no text encoder", "one text encoder", "two text encoders")[len(encoders)]
        flags = "--clip_l and --clip_g" if version is Version.SDXL else "--clip_l"
        raise ModelError(
            f"{shown} has the denoiser of {version} but {count}",
            remedy="use the model's full checkpoint",
            usage=f"use the model's full checkpoint, or {flags}",
        )
    if (width := sum(config.width for config in encoders)) != unet.text_width:
        raise ModelError(f"{shown} mixes families: it reads text {unet.text_width} wide, but is given {width}")
    if version is not Version.SDXL:
        return unet
    size_width, rest = divmod(unet.added_width - encoders[-1].projection, 6)
    if rest or size_width < 2 or size_width % 2:
        raise ModelError(f"{shown} is conditioned on something other than SDXL's pooled text and six sizes")
    return replace(unet, size_width=size_width)


def _sample_size(unet: ModelPart, downscale: int) -> int | None:
    size = unet.settings.get("sample_size")
    if type(size) is not int or not 64 <= size * downscale <= 2048:
        return None
    # Early conversions of SD 1.x wrote 32 by mistake, which diffusers corrects too.
    return max(size * downscale, 512) if unet.dim("conv_in.weight") >= 320 else size * downscale


def _autoencoder_part(shown: str, tensors: Tensors, settings: dict[str, object]) -> tuple[FileKind, ModelPart]:
    if is_taesd(tensors):
        return FileKind.TAESD, ModelPart(f"the TAESD of {shown}", names.taesd_tensors(tensors), settings)
    return FileKind.VAE, ModelPart(f"the VAE of {shown}", vae_tensors(tensors), settings)


def _autoencoders(
    files: ModelFiles, built_in: dict[FileKind, ModelPart], version: Version, channels: int
) -> list[tuple[VaeConfig | TaesdConfig, Binding]]:
    """Check the VAE and the TAESD, in that order. Those that were given replace the model's own."""
    own = built_in.get(FileKind.VAE) or ModelPart("", {})
    parts = dict(built_in)
    options: dict[FileKind, str] = {}  # the option that each one was given in
    for option, asked, name in (("vae", FileKind.VAE, files.vae), ("taesd", FileKind.TAESD, files.taesd)):
        if name is not None:
            with about_option(option):
                opened = _open_autoencoder(name, asked, option, files.label, version, own)
            parts |= opened
            options |= dict.fromkeys(opened, option)

    # The scale belongs to the UNet's training, so it stays when the VAE is swapped.
    scale = own.float_setting("scaling_factor", LATENT_SCALES[version], below=100)
    found: list[tuple[VaeConfig | TaesdConfig, Binding]] = []
    for kind in (FileKind.VAE, FileKind.TAESD):
        if kind not in parts:
            continue
        with about_option(options.get(kind, "")):
            config = _autoencoder_config(kind, parts[kind], scale, own)
            downscale = found[0][0].downscale if found else config.downscale
            if (config.latent_channels, config.downscale) != (channels, downscale):
                raise ModelError(
                    f"{parts[kind].shown} is for another family than {files.label} ({version}): its latents have "
                    f"{config.latent_channels} channels at 1/{config.downscale}, not {channels} at 1/{downscale}"
                )
            found.append((config, bind_config(parts[kind], config)))
    if not any(_decodes(config) for config, _ in found):
        usage = "add one with --vae FILE or --taesd FILE"
        raise ModelError(f"{files.source.shown} has no VAE", field="vae", remedy="choose one", usage=usage)
    return found


def _autoencoder_config(kind: FileKind, part: ModelPart, scale: float, own: ModelPart) -> VaeConfig | TaesdConfig:
    return configs.taesd_config(part) if kind is FileKind.TAESD else vae_config(part, scale, own)


def _decodes(config: VaeConfig | TaesdConfig) -> bool:
    return isinstance(config, VaeConfig) or bool(config.decoder_blocks)


def _open_autoencoder(
    name: Name, asked: FileKind, option: str, label: str, version: Version, own: ModelPart
) -> dict[FileKind, ModelPart]:
    """Open a VAE or a TAESD, whichever option it was given in. A whole checkpoint supplies its VAE.

    The result is empty if a trial shows that it is for another family, and the model has its `own` VAE to use.
    """
    source = open_part(name, asked.noun, "vae")
    tensors = under_first(source.file.tensors, VAE_PREFIXES)
    is_checkpoint = tensors is not source.file.tensors and kind_of(source.file.tensors) is FileKind.MODEL
    if not is_checkpoint:
        expect(source.shown, source.file, asked, FileKind.VAE, FileKind.TAESD)
    kind, part = _autoencoder_part(source.shown, tensors, source.settings)
    if kind is FileKind.TAESD and (other := other_taesd_half(source)):
        part = ModelPart(part.shown, names.taesd_tensors(other.file.tensors) | part.tensors)

    latents = tried = _latents_by_trial(kind, part, own)
    if tried:
        evidence = ", by a trial run"
    elif is_checkpoint:
        is_sdxl = any(".label_emb." in name for name in source.file.tensors)
        latents = _SDXL_LATENTS if is_sdxl else _SD1_LATENTS
        evidence = ""
    else:
        latents, evidence = _stated_latents(source, part)
    if not latents or version in latents.versions:
        return {kind: part}
    cause = f"{source.shown} is {kind} for {latents.label}{evidence}, but {label} is {version}"
    if not (tried and own.tensors):
        raise ModelError(cause, remedy=f"use one for {version}")
    warn(cause, "; it would give wrong colours, so the model's own VAE is used", field=option)
    return {}


def _latents_by_trial(kind: FileKind, part: ModelPart, own: ModelPart) -> _Latents | None:
    """Return None if the trial is not sure, or cannot run."""
    try:
        config = _autoencoder_config(kind, part, LATENT_SCALES[Version.SD1], own)
        binding = bind_config(part, config)
    except ModelError:  # it is raised again when the autoencoder is loaded
        return None
    if config.latent_channels != 4 or not _decodes(config):
        return None
    if any(remote_behind(path) for path in {tensor.path for tensor in binding.tensors.values()}):
        return None  # only its header is here
    [weights] = hashed_weights([binding])
    version = latents_of(Taesd(config, weights) if isinstance(config, TaesdConfig) else Vae(config, weights))
    if version is None:
        return None
    return _SDXL_LATENTS if version is Version.SDXL else _SD1_LATENTS


def _stated_latents(source: Source, part: ModelPart) -> tuple[_Latents | None, str]:
    """Return what the file says about its latents, and where. SD 1.x's and SDXL's VAEs have the same shapes."""
    first = part.tensors.get("decoder.conv_in.weight") or part.tensors.get("decoder.layers.0.weight")
    if first is not None and len(first.shape) > 1 and first.shape[1] in _LATENTS_BY_CHANNELS:
        return _LATENTS_BY_CHANNELS[first.shape[1]], ""
    scale = source.settings.get("scaling_factor")
    if scale in LATENT_SCALES.values():
        return _SDXL_LATENTS if scale == LATENT_SCALES[Version.SDXL] else _SD1_LATENTS, ", by its scaling_factor"
    architecture = source.file.metadata.get("modelspec.architecture", "")
    if architecture.startswith(("stable-diffusion-xl", "stable-diffusion-v1", "stable-diffusion-v2")):
        return _SDXL_LATENTS if "-xl" in architecture else _SD1_LATENTS, ", by its metadata"
    for pattern, latents in _PUBLISHED_VAE_NAMES:
        if pattern.search(source.label.lower()):
            return latents, ", by its name"
    return None, ""
