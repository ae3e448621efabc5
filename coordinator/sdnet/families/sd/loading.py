"""Loads a whole model, from a single file, a diffusers folder or a file for each network."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field, replace

from sdnet.families.binding import ModelPart, hashed_weights, warn_unexplained
from sdnet.families.interface import FileKind, ModelFiles
from sdnet.families.kinds import expect, kind_of
from sdnet.families.sd import configs, names
from sdnet.families.sd.configs import IGNORED_TENSORS, Config, bind_config
from sdnet.families.sd.model import Calibration, SdModel
from sdnet.families.sd.trials import TrialResult, latents_of
from sdnet.families.sd.unet import UNet, UNetConfig
from sdnet.families.sd.versions import LATENT_SCALES, Version
from sdnet.families.vae import VAE_PREFIXES, vae_config, vae_tensors
from sdnet.files.errors import ModelError
from sdnet.files.sources import Folder, Name, Source, open_part, other_taesd_half
from sdnet.files.tensors import Tensors, under
from sdnet.networks import Clip, ClipConfig, Taesd, TaesdConfig, Vae
from sdnet.networks.clip import TOKEN_TABLE

_UNET_PREFIXES = ("model.diffusion_model.", "unet.")
# As LDM, Stability's later code, stable-diffusion.cpp and ComfyUI name them. A prefix comes before any that starts it.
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

log = logging.getLogger(__name__)

_SD1_AND_SD2 = f"{Version.SD1} and {Version.SD2}"  # they have the same latents
_PUBLISHED_VAE_NAMES = (
    (re.compile(r"sd[-_. ]?xl|xl[-_. ]?vae|vae[-_. ]?xl"), str(Version.SDXL)),
    (re.compile(r"ft[-_](mse|ema)|kl[-_]f8|taesd_(en|de)coder|/taesd$"), _SD1_AND_SD2),
)


@dataclass
class _ModelParts:
    unet: ModelPart
    text_encoders: list[ModelPart]
    autoencoders: dict[FileKind, ModelPart]
    left_over: list[str] = field(default_factory=list)


def load(files: ModelFiles) -> SdModel:
    """`files.prediction` (eps, epsilon or v) overrides what the files say."""
    source, vae, taesd, prediction = files[:4]
    parts = _parts(files)
    version = configs.unet_version(parts.unet)
    files.refuse(
        f"{source.shown} is {version}", "llm", "llm_vision", *(["clip_g"] if version is not Version.SDXL else [])
    )
    unet = configs.unet_config(parts.unet, version)
    if files.clip_l and len(parts.text_encoders) == 2:
        first, second = parts.text_encoders
        if first.dim(TOKEN_TABLE, 1) > second.dim(TOKEN_TABLE, 1):
            raise ModelError(
                f"{first.shown} is the larger of SDXL's two; give it as --clip_g, and the other as --clip_l"
            )
    encoders = [configs.clip_config(part, version, index == 1) for index, part in enumerate(parts.text_encoders)]
    unet = _fit_to_text(source.shown, unet, encoders, version)

    own = parts.autoencoders.get(FileKind.VAE) or ModelPart("", {})
    for asked, given in ((FileKind.VAE, vae), (FileKind.TAESD, taesd)):
        if given is not None:
            parts.autoencoders |= open_autoencoder(given, asked, files.label, version, own)
    vae_part, taesd_part = parts.autoencoders.get(FileKind.VAE), parts.autoencoders.get(FileKind.TAESD)
    # The scale belongs to the UNet's training, so it stays when the VAE is swapped.
    scale = own.float_setting("scaling_factor", LATENT_SCALES[version], below=100)
    vae_net = vae_config(vae_part, scale, own) if vae_part else None
    taesd_net = configs.taesd_config(taesd_part) if taesd_part else None
    if not vae_net and not (taesd_net and taesd_net.decoder_blocks):
        raise ModelError(f"{source.shown} has no VAE; add one with --vae FILE or --taesd FILE")
    downscale = next(config.downscale for config in (vae_net, taesd_net) if config)
    for part, config in ((vae_part, vae_net), (taesd_part, taesd_net)):
        if part and config and (config.latent_channels, config.downscale) != (unet.out_channels, downscale):
            raise ModelError(
                f"{part.shown} is for another family than {files.label} ({version}): its latents have "
                f"{config.latent_channels} channels at 1/{config.downscale}, not {unet.out_channels} at 1/{downscale}"
            )

    trained = _training(files, parts.unet, version, unet.in_channels != unet.out_channels, downscale)
    trained = trained.overridden(prediction)

    networks: list[tuple[ModelPart | None, Config | None]] = [*zip(parts.text_encoders, encoders, strict=True)]
    networks += [(parts.unet, unet), (vae_part, vae_net), (taesd_part, taesd_net)]
    bindings = [bind_config(part, config) for part, config in networks if part and config]
    bindings[: len(encoders) + 1] = [binding.quantised(files.quantise) for binding in bindings[: len(encoders) + 1]]
    unexplained = (*parts.left_over, *(name for binding in bindings for name in binding.unexplained))
    warn_unexplained(source.shown, unexplained)
    weights = iter(hashed_weights(bindings))
    text_encoders = tuple(Clip(config, next(weights)) for config in encoders)
    denoiser, calibration = UNet(unet, next(weights)), Calibration()
    if not trained.is_stated:
        calibration = Calibration(denoiser, TrialResult("prediction", denoiser.weights, ("epsilon", "v")))
    return SdModel(
        version=version,
        label=files.label,
        text_encoders=text_encoders,
        unet=denoiser,
        vae=Vae(vae_net, next(weights)) if vae_net else None,
        taesd=Taesd(taesd_net, next(weights)) if taesd_net else None,
        prediction=trained.prediction,
        zero_snr=trained.zero_snr,
        betas=trained.betas,
        native_size=trained.size(version),
        unexplained=unexplained,
        calibration=calibration,
    )


def _training(
    files: ModelFiles, unet: ModelPart, version: Version, inpainting: bool, downscale: int
) -> configs.TrainingSettings:
    """What is said of the UNet itself counts before what is said of a model that only lends it other parts."""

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
    source, denoiser = files.source, files.denoiser("unet")
    assert denoiser is not None
    expect(denoiser.shown, denoiser.file, FileKind.MODEL)
    tensors = denoiser.file.tensors
    tensors = next(filter(None, (under(tensors, prefix) for prefix in _UNET_PREFIXES)), tensors)
    shown = denoiser.shown if files.diffusion_model else source.shown
    unet = ModelPart(f"the UNet of {shown}", names.unet_tensors(tensors), denoiser.settings)
    if isinstance(source, Folder):
        parts = _folder_parts(source, unet)
    elif any(name.startswith(_UNET_PREFIXES) for name in source.file.tensors):
        parts = _checkpoint_parts(source, unet)
    elif files.diffusion_model or files.clip_l:
        parts = _ModelParts(unet, [], {})
    else:
        raise ModelError(
            f"{source.shown} is a UNet alone; give a whole checkpoint, the folder with model_index.json, "
            "or the rest with --clip_l and --vae"
        )
    if files.clip_l:
        parts.text_encoders[:1] = [_open_encoder(files.clip_l, "text_encoder")]
    if files.clip_g:
        parts.text_encoders[1:] = [_open_encoder(files.clip_g, "text_encoder_2")]
    return parts


def _open_encoder(name: Name, folder: str) -> ModelPart:
    source = open_part(name, "text encoder", folder)
    tensors = source.file.tensors
    if kind_of(tensors) is not FileKind.MODEL:  # which lends its own
        expect(source.shown, source.file, FileKind.TEXT_ENCODER)
    prefixes = _FIRST_ENCODER_PREFIXES if folder == "text_encoder" else _SECOND_ENCODER_PREFIXES
    tensors = next(filter(None, (under(tensors, prefix) for prefix in prefixes)), tensors)
    return ModelPart(f"the text encoder {source.shown}", names.clip_tensors(tensors), source.settings)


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
        dict([autoencoder_part(folder.shown, vae.file.tensors, vae.settings)] if vae else []),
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

    take(_UNET_PREFIXES)
    widths = (configs.text_width(unet), 768 if "add_embedding.linear_1.weight" in unet else 0)
    second = text_encoder(_SECOND_ENCODER_PREFIXES, "the second text encoder")
    first = text_encoder(_FIRST_ENCODER_PREFIXES, "the text encoder")
    encoders = first + second if first and configs.unet_version(unet) is Version.SDXL else first
    if source.file.path.suffix.lower() == ".gguf":
        # stable-diffusion.cpp's converter adds a --vae beside the checkpoint's own, and reads it over that one.
        vaes = [{name: each for group in take(VAE_PREFIXES) for name, each in vae_tensors(group).items()}]
    else:
        vaes = take(VAE_PREFIXES[:1]) or take(VAE_PREFIXES)
    autoencoders = dict(autoencoder_part(source.shown, group, {}) for group in vaes if group)
    return _ModelParts(unet, encoders, autoencoders, [name for name in left if not IGNORED_TENSORS.match(name)])


def _fit_to_text(shown: str, unet: UNetConfig, encoders: list[ClipConfig], version: Version) -> UNetConfig:
    if len(encoders) != (2 if version is Version.SDXL else 1):
        count = "no text encoder" if not encoders else "one text encoder" if len(encoders) == 1 else "two text encoders"
        flags = "--clip_l and --clip_g" if version is Version.SDXL else "--clip_l"
        raise ModelError(f"{shown} has the UNet of {version} but {count}; use the model's full checkpoint, or {flags}")
    if (width := sum(config.width for config in encoders)) != unet.text_width:
        raise ModelError(f"{shown} mixes families: its UNet reads text {unet.text_width} wide, but is given {width}")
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


def autoencoder_part(shown: str, tensors: Tensors, settings: dict[str, object]) -> tuple[FileKind, ModelPart]:
    if kind_of(tensors) is FileKind.TAESD:
        return FileKind.TAESD, ModelPart(f"the TAESD of {shown}", names.taesd_tensors(tensors), settings)
    return FileKind.VAE, ModelPart(f"the VAE of {shown}", vae_tensors(tensors), settings)


def open_autoencoder(
    name: Name, asked: FileKind, label: str, version: Version, own: ModelPart
) -> dict[FileKind, ModelPart]:
    """Either kind is taken under either flag. A whole checkpoint lends its VAE.

    One that a trial shows to be of another family gives way to the model's `own` VAE, and the result is then empty.
    """
    source = open_part(name, asked.removeprefix("a "), "vae")
    tensors = next(filter(None, (under(source.file.tensors, prefix) for prefix in VAE_PREFIXES)), source.file.tensors)
    lender = tensors is not source.file.tensors and kind_of(source.file.tensors) is FileKind.MODEL
    if not lender:
        expect(source.shown, source.file, asked, FileKind.VAE, FileKind.TAESD)
    kind, part = autoencoder_part(source.shown, tensors, source.settings)
    if kind is FileKind.TAESD and (other := other_taesd_half(source)):
        part = ModelPart(part.shown, names.taesd_tensors(other.file.tensors) | part.tensors)

    tried = _tried_version(kind, part, own)
    if tried:
        made_for, evidence = tried, ", by a trial run"
    else:
        made_for, evidence = _lender_version(source) if lender else _stated_version(source, part)
    if not made_for or version in made_for:
        return {kind: part}
    problem = f"{source.shown} is {kind} for {made_for}{evidence}, but {label} is {version}"
    if not (tried and own.tensors):
        raise ModelError(f"{problem}; use one for {version}")
    log.warning("%s; it would give wrong colours, so the model's own VAE is used", problem)
    return {}


def _tried_version(kind: FileKind, part: ModelPart, own: ModelPart) -> str:
    """Empty if the trial is not sure, or cannot run."""
    try:
        config = (
            configs.taesd_config(part) if kind is FileKind.TAESD else vae_config(part, LATENT_SCALES[Version.SD1], own)
        )
        binding = bind_config(part, config)
    except ModelError:  # loading says what is wrong with it
        return ""
    if config.latent_channels != 4 or (isinstance(config, TaesdConfig) and not config.decoder_blocks):
        return ""
    [weights] = hashed_weights([binding])
    found = latents_of(Taesd(config, weights) if isinstance(config, TaesdConfig) else Vae(config, weights))
    return {Version.SD1: _SD1_AND_SD2, None: ""}.get(found, str(found))


def _lender_version(source: Source) -> tuple[str, str]:
    return str(Version.SDXL) if any(".label_emb." in name for name in source.file.tensors) else _SD1_AND_SD2, ""


def _stated_version(source: Source, part: ModelPart) -> tuple[str, str]:
    """The autoencoders of SD 1.x and SDXL have the same shapes, so this goes by what is said about one."""
    first = part.tensors.get("decoder.conv_in.weight") or part.tensors.get("decoder.layers.0.weight")
    if first is not None and first.shape[1:2] in ((16,), (32,), (64,)):
        return {16: "SD3, FLUX.1 or Z-Image", 32: "FLUX.2", 64: "Qwen-Image"}[first.shape[1]], ""
    scale = source.settings.get("scaling_factor")
    if scale in LATENT_SCALES.values():
        return str(Version.SDXL) if scale == LATENT_SCALES[Version.SDXL] else _SD1_AND_SD2, ", by its scaling_factor"
    architecture = source.file.metadata.get("modelspec.architecture", "")
    if architecture.startswith(("stable-diffusion-xl", "stable-diffusion-v1", "stable-diffusion-v2")):
        return str(Version.SDXL) if "-xl" in architecture else _SD1_AND_SD2, ", by its metadata"
    for pattern, made_for in _PUBLISHED_VAE_NAMES:
        if pattern.search(source.label.lower()):
            return made_for, ", by its name"
    return "", ""
