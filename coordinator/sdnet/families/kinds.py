"""Recognises what a file holds from the names of its tensors, so that an error can say what it was given."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from sdnet.families.interface import FileKind, LoraUse
from sdnet.families.lora_files import OTHER_ADAPTERS, read_layers, usual_width
from sdnet.families.registry import families, what_runs
from sdnet.families.unsupported import ForeignArchitecture, matching
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Settings, Source
from sdnet.files.tensors import TensorFile, Tensors

_USAGES = {
    FileKind.MODEL: "give it with -m",
    FileKind.LORA: "give it with --lora, and a checkpoint with -m",
    FileKind.CONTROLNET: "give it with --control-net",
    FileKind.VAE: "give it with --vae",
    FileKind.TAESD: "give it with --taesd",
    FileKind.TEXT_ENCODER: "give it with --clip_l or --clip_g",
    FileKind.DENOISER: "give it with --diffusion-model",
    FileKind.LLM: "give it with --llm",
    FileKind.VISION: "give it with --llm_vision",
    FileKind.EMBEDDING: "put it in the folder given with --embd-dir, and its name in the prompt",
    FileKind.IP_ADAPTER: "give it with --ip-adapter",
    FileKind.IMAGE_ENCODER: "give it with --clip_vision",
    FileKind.UPSCALER: "give it with --upscale-model",
}
# These are the remedies for the kinds that no family lists.
WHAT_RUNS = {
    FileKind.IP_ADAPTER: "sdnet runs the base, plus and FaceID IP-Adapters of SD 1.5 and SDXL",
    FileKind.IMAGE_ENCODER: "sdnet runs CLIP's image encoders, such as ViT-H and ViT-bigG",
    FileKind.UPSCALER: "sdnet runs ESRGAN, Real-ESRGAN and its compact network",
}
_FOREIGN_PIPELINES = {
    "StableDiffusion3": "SD3",
    "Flux2": "FLUX.2 dev",
    "Flux": "FLUX.1",
    "StableCascade": "Stable Cascade",
    "StableVideo": "Stable Video Diffusion",
}

_LORA = re.compile(r"lora[12]?[._](?:up|down|A|B|linear_layer)\b|\.(?:hada_w1_a|lokr_w1|diff\n)")
_CHECKPOINT_SIGN = "model.diffusion_model.input_blocks."
_FUN_CONTROLNET_SIGN = "control_all_x_embedder."
_TAESD_SIGN = ".conv.4.weight"
_SIGNS = (
    (FileKind.IP_ADAPTER, ("\nip_adapter.", "\nip_adapter_proj_model.")),
    (FileKind.CONTROLNET, ("input_hint_block.", "controlnet_cond_embedding.", f"\n{_FUN_CONTROLNET_SIGN}")),
    (FileKind.MODEL, ("input_blocks.0.0.weight", "time_embedding.linear_1.")),
    (FileKind.VAE, ("decoder.conv_in.weight", "encoder.conv_in.weight", "decoder.head.0.gamma")),
    (FileKind.LLM, ("layers.0.self_attn.q_norm.weight", "\nblk.0.attn_q_norm.weight")),
    (FileKind.VISION, ("\nv.blk.0.", "visual.blocks.0.")),
    (FileKind.TAESD, (_TAESD_SIGN,)),
    (FileKind.TEXT_ENCODER, ("token_embedding.weight",)),
    (FileKind.IMAGE_ENCODER, ("class_embedding\n",)),  # after the text encoder, since a whole CLIP serves as either
    (FileKind.IP_ADAPTER, ("to_k_ip.",)),
    (FileKind.UPSCALER, (".rdb1.conv1.", ".RDB1.conv1.", "body.1.weight\n")),
    (FileKind.EMBEDDING, ("\nstring_to_param.", "\nemb_params\n", "\nclip_l\n", "\nclip_g\n")),
)


def _all_signs() -> Iterator[tuple[FileKind, tuple[str, ...]]]:
    """In the order that they are tried. A checkpoint is known before any other family has been imported."""
    yield FileKind.MODEL, (_CHECKPOINT_SIGN,)
    yield from ((FileKind.DENOISER, family.signs) for family in families())
    yield from _SIGNS


def is_taesd(tensors: Tensors) -> bool:
    """Whether an autoencoder is a TAESD. Most are not, which shows without importing every family."""
    return any(_TAESD_SIGN in name for name in tensors) and kind_of(tensors) is FileKind.TAESD


def kind_of(tensors: Tensors) -> FileKind | None:
    names = "\n".join(["", *tensors, ""])
    kind = next((kind for kind, signs in _all_signs() if any(sign in names for sign in signs)), None)
    may_be_adapter = kind not in (FileKind.MODEL, FileKind.IP_ADAPTER)
    if may_be_adapter and any(sign.search(names) for sign in (_LORA, *OTHER_ADAPTERS.values())):
        return FileKind.LORA
    is_whole = kind in (FileKind.MODEL, FileKind.DENOISER)  # it may hold an unsupported part that is never read
    if any(foreign.is_model or not is_whole for foreign in matching(tensors, only_resembling=True)):
        return None
    if kind is None and len(tensors) == 1 and len(next(iter(tensors.values())).shape) in (1, 2, 3):
        return FileKind.EMBEDDING
    return kind


def expect(shown: str, file: TensorFile, *wanted: FileKind, model: str = "") -> FileKind:
    """Return the file's kind if it is one of `wanted`, and otherwise raise an error that says what the file is.

    `model` describes the model that the file was given for, as in "demo is SD 1.x".
    """
    kind = kind_of(file.tensors)
    foreign = foreign_architecture(file.tensors, kind)
    if foreign and not foreign.is_model:
        remedy = WHAT_RUNS.get(wanted[0], f"give {wanted[0]} instead")
        raise ModelError(f"{shown} is {foreign.label}, an architecture that sdnet lacks", remedy=remedy)
    if foreign and (kind is not FileKind.LORA or kind in wanted):
        label = foreign.label
        subject = f"{kind} for {label}" if kind in (FileKind.LORA, FileKind.CONTROLNET) else f"a model of {label}"
        reason = f"but {model}" if model else "an architecture that sdnet lacks"
        raise ModelError(f"{shown} is {subject}, {reason}", remedy=_supported(wanted[0]))
    if kind is None and {"conv_in.weight", "mid.block_1.conv1.weight", "up.0.block.0.conv1.weight"} <= {*file.tensors}:
        raise ModelError(
            f"{shown} is only the decoder of a VAE, without its encoder and its latent statistics",
            remedy="use the whole VAE, which FLUX.2's makers publish beside it as full_encoder_small_decoder",
        )
    if kind is None:
        found = f"its tensors have names like {quoted(min(file.tensors))}" if file.tensors else "it holds no tensors"
        raise ModelError(f"{shown} is not {wanted[0]} that sdnet knows: {found}", remedy=_supported(wanted[0]))
    if kind not in wanted:
        remedy = "move it to the folder for its kind, and choose another file"
        raise ModelError(f"{shown} is {kind}, not {wanted[0]}", remedy=remedy, usage=_USAGES[kind])
    return kind


def _supported(kind: FileKind) -> str:
    return WHAT_RUNS.get(kind) or what_runs()


def foreign_architecture(tensors: Tensors, kind: FileKind | None) -> ForeignArchitecture | None:
    if kind in (FileKind.DENOISER, FileKind.IP_ADAPTER):
        return None
    if kind is FileKind.CONTROLNET and any(name.startswith(_FUN_CONTROLNET_SIGN) for name in tensors):
        return None  # Z-Image's has the names of Lumina's blocks
    # Merged checkpoints often carry the tensors of some add-on along, and Qwen3 has those of other language models.
    only_models = kind in (FileKind.MODEL, FileKind.LLM)
    return next((foreign for foreign in matching(tensors) if foreign.is_model or not only_models), None)


def lora_family(source: Source) -> str:
    """Name the models that a LoRA was made for, whether sdnet has them or not. It is empty if nothing tells."""
    return own_families(source, FileKind.LORA) or foreign_lora_family(source)


def own_families(source: Source, kind: FileKind) -> str:
    return " or ".join(name for family in families() if (name := family.made_for(source, kind)))


def foreign_lora_family(source: Source) -> str:
    foreign = foreign_architecture(source.file.tensors, FileKind.LORA)
    if foreign is None or not foreign.is_model:
        return ""
    width = usual_width(read_layers(source, {"": ""}, LoraUse(source.shown, 1)))
    return foreign.lora_labels.get(width, foreign.label)


def pipeline_class(index: Settings) -> str:
    name = index.get("_class_name")
    return name if isinstance(name, str) and name.isidentifier() else ""


def foreign_pipeline(index: Settings, folders: Collection[str]) -> str:
    """Return what to call a diffusers pipeline that no family recognises."""
    name = pipeline_class(index)
    for start, label in _FOREIGN_PIPELINES.items():
        if name.startswith(start):
            return label
    if label := name.removesuffix("Pipeline"):
        return label
    if "text_encoder_3" in folders:
        return "SD3"
    return "a diffusion transformer, such as FLUX.1" if "transformer" in folders else "a pipeline with no denoiser"
