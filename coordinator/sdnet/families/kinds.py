"""Tells what a file is from the names of its tensors, so that a refusal can say what it was given."""

from __future__ import annotations

import re
from collections.abc import Collection

from sdnet.families.interface import FileKind
from sdnet.families.registry import families, what_runs
from sdnet.files.errors import ModelError, quoted
from sdnet.files.sources import Settings
from sdnet.files.tensors import TensorFile, Tensors

_REMEDIES = {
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
# How a refusal ends for the kinds that are no part of a model.
WHAT_RUNS = {
    FileKind.IP_ADAPTER: "sdnet runs the base and plus IP-Adapters of SD 1.5 and SDXL",
    FileKind.IMAGE_ENCODER: "sdnet runs CLIP's image encoders, such as ViT-H and ViT-bigG",
    FileKind.UPSCALER: "sdnet runs ESRGAN, Real-ESRGAN and its compact network",
}

# Each is known by parts of names, with dots as underscores so that its LoRAs match too. The first match counts.
_FOREIGN = (
    ("a Control-LoRA", ("\nlora_controlnet",)),
    ("a ControlNet-LLLite", ("lllite_unet",)),
    ("a ControlNet Union", ("\ntask_embedding", "control_add_embedding")),
    ("a ControlNet-XS", ("base_to_ctrl", "enc_zero_convs_in")),
    ("a T2I-Adapter", ("body_0_block1_", "body_0_resnets_0_block1_", "\nstyle_embedding")),
    ("a SigLIP encoder", ("vision_model_head_probe",)),
    ("an AnimateDiff motion module", ("motion_modules_",)),
    ("Stable Video Diffusion", ("time_stack_", "temporal_transformer_blocks_")),
    ("PiD", ("lq_proj_latent_proj_",)),
    ("Ideogram 4", ("embed_image_indicator_",)),
    ("HiDream-O1", ("x_embedder_proj1_",)),
    ("MiniT2I", ("img_embedder_proj1_",)),
    ("SeFi-Image", ("dual_time_embed_",)),
    ("Ovis-Image", ("double_blocks_0_img_mlp_gate_proj_",)),
    ("Boogu-Image", ("img_instruct_attn_",)),
    ("ERNIE-Image", ("_adaLN_sa_ln_",)),
    ("MiniMax-H3", ("video_patch_proj_",)),
    ("LingBot-Video", ("patch_embedder_weight",)),
    ("Lens", ("transformer_blocks_0_img_mlp_w1_",)),
    ("Hunyuan Video", ("individual_token_refiner",)),
    ("Chroma", ("distilled_guidance_layer",)),
    ("HiDream", ("double_stream_blocks_",)),
    ("AuraFlow", ("double_layers_0_", "joint_transformer_blocks_")),
    ("Krea 2", ("txtfusion_", "text_fusion_")),
    ("Anima", ("llm_adapter_",)),
    ("Cosmos or Anima", ("adaln_modulation_self_attn_",)),
    ("FLUX.1", ("double_blocks_", "single_blocks_", "single_transformer_blocks_")),
    ("Qwen-Image before 2.1", ("_img_mlp_net_", "_img_mod_1_")),
    ("SD3", ("joint_blocks_", "_attn_add_q_proj", "context_embedder_")),
    ("Lumina", ("cap_embedder_", "noise_refiner_")),
    ("Wan", ("blocks_0_self_attn_norm_q", "blocks_0_cross_attn_k_", "condition_embedder_")),
    ("LTX-Video", ("patchify_proj_",)),
    ("PixArt or Sana", ("adaln_single_", "\nt_block_1_", "_t_block_1_")),
    ("SD3, FLUX or another transformer", ("\ntransformer_transformer_blocks_", "\nlora_transformer_")),
    ("Stable Cascade", ("clip_txt_pooled_mapper", "clip_txt_mapper", "effnet_mapper")),
    ("Kolors, Kandinsky or DeepFloyd IF", ("encoder_hid_proj_",)),
    ("Playground v2.5", ("\nedm_mean",)),
    ("CosXL", ("\nedm_vpred_",)),
    ("a SwinIR or HAT upscaler", ("_residual_group_blocks_",)),
    ("a DAT upscaler", ("before_RG_",)),
    ("a SPAN upscaler", ("block_1_c1_r_",)),
    ("an OmniSR upscaler", ("residual_layer_0_residual_layer_",)),
    ("a Real-CUGAN upscaler", ("unet1_conv1_conv_",)),
    ("a PLKSR upscaler", ("feats_1_channel_mixer_",)),
    ("a T5 text encoder", ("\nencoder_block_0_layer_0_", "\nenc_blk_0_")),
    (
        "a language model other than Qwen3",
        ("\nblk_0_attn_", "\nmodel_layers_0_self_attn_", "\nh_0_attn_", "\ntransformer_h_0_"),
    ),
)
# These have another model's names, and are told from it by the inputs of one layer.
_LOOKALIKES = {
    "FLUX.1": ("txt_in.weight", 3584, "LongCat-Image"),
    "Qwen-Image before 2.1": ("img_in.weight", 128, "Mage-Flow"),
}
_SAME_LORA_NAMES = {"FLUX.1": "FLUX", "Lumina": "Lumina or Z-Image"}
_FOREIGN_PIPELINES = {
    "StableDiffusion3": "SD3",
    "Flux2": "FLUX.2 dev",
    "Flux": "FLUX.1",
    "Krea2": "Krea 2",
    "StableCascade": "Stable Cascade",
    "StableVideo": "Stable Video Diffusion",
}

_LORA = re.compile(r"lora[._](?:up|down|A|B|linear_layer)\b|\.(?:hada_w1_a|lokr_w1|oft_blocks|oft_diag|diff\n)")
_SIGNS = (
    (FileKind.MODEL, ("model.diffusion_model.input_blocks.",)),
    (FileKind.IP_ADAPTER, ("\nip_adapter.", "\nip_adapter_proj_model.")),
    (FileKind.CONTROLNET, ("input_hint_block.", "controlnet_cond_embedding.")),
    (FileKind.MODEL, ("input_blocks.0.0.weight", "time_embedding.linear_1.")),
    (FileKind.VAE, ("decoder.conv_in.weight", "encoder.conv_in.weight", "decoder.head.0.gamma")),
    (FileKind.LLM, ("layers.0.self_attn.q_norm.weight", "\nblk.0.attn_q_norm.weight")),
    (FileKind.VISION, ("\nv.blk.0.", "visual.blocks.0.")),
    (FileKind.TAESD, (".conv.4.weight",)),
    (FileKind.TEXT_ENCODER, ("token_embedding.weight",)),
    (FileKind.IMAGE_ENCODER, ("class_embedding\n",)),  # after the text encoder, since a whole CLIP serves as either
    (FileKind.IP_ADAPTER, ("to_k_ip.",)),
    (FileKind.UPSCALER, (".rdb1.conv1.", ".RDB1.conv1.", "body.1.weight\n")),
    (FileKind.EMBEDDING, ("\nstring_to_param.", "\nemb_params\n", "\nclip_l\n", "\nclip_g\n")),
)


def kind_of(tensors: Tensors) -> FileKind | None:
    names = "\n".join(["", *tensors, ""])
    if "dual_time_embed." in names or "x_embedder.proj1." in names:  # foreign, but built on FLUX.2 and on Qwen3
        return None
    known = [*((FileKind.DENOISER, family.signs) for family in families()), *_SIGNS]
    kind = next((kind for kind, signs in known if any(sign in names for sign in signs)), None)
    if kind not in (FileKind.MODEL, FileKind.IP_ADAPTER) and _LORA.search(names):
        return FileKind.LORA
    if kind is None and len(tensors) == 1 and len(next(iter(tensors.values())).shape) in (1, 2, 3):
        return FileKind.EMBEDDING
    return kind


def expect(shown: str, file: TensorFile, *wanted: FileKind, model: str = "") -> FileKind:
    """The file's kind, if it is one of `wanted`. `model` says what it is to go with, as in "demo is SD 1.x"."""
    kind, runs = kind_of(file.tensors), WHAT_RUNS.get(wanted[0]) or what_runs()
    if foreign := foreign_architecture(file.tensors, kind):
        if foreign.startswith(("a ", "an ")):
            remedy = WHAT_RUNS.get(wanted[0], f"give {wanted[0]} instead")
            raise ModelError(f"{shown} is {foreign}, an architecture that sdnet lacks; {remedy}")
        foreign = _SAME_LORA_NAMES.get(foreign, foreign) if kind is FileKind.LORA else foreign
        subject = f"{kind} for {foreign}" if kind in (FileKind.LORA, FileKind.CONTROLNET) else f"a model of {foreign}"
        ours = f", but {model}" if model else ", an architecture that sdnet lacks"
        raise ModelError(f"{shown} is {subject}{ours}; {runs}")
    if kind is None:
        found = f"its tensors have names like {quoted(min(file.tensors))}" if file.tensors else "it holds no tensors"
        raise ModelError(f"{shown} is not {wanted[0]} that sdnet knows: {found}; {runs}")
    if kind not in wanted:
        raise ModelError(f"{shown} is {kind}, not {wanted[0]}; {_REMEDIES[kind]}")
    return kind


def foreign_architecture(tensors: Tensors, kind: FileKind | None) -> str | None:
    if kind in (FileKind.DENOISER, FileKind.LLM, FileKind.IP_ADAPTER):
        return None
    names = "\n".join(["", *tensors]).replace(".", "_")
    # A checkpoint may carry some other network's tensors along, as merges often do.
    stowaways = kind is FileKind.MODEL
    found = next(
        (
            label
            for label, signs in _FOREIGN
            if not (stowaways and label.startswith(("a ", "an "))) and any(sign in names for sign in signs)
        ),
        None,
    )
    layer, inputs, other = _LOOKALIKES.get(found or "", ("", 0, ""))
    is_other = other and any(name.endswith(layer) and each.shape[1:] == (inputs,) for name, each in tensors.items())
    return other if is_other else found


def pipeline_class(index: Settings) -> str:
    name = index.get("_class_name")
    return name if isinstance(name, str) and name.isidentifier() else ""


def foreign_pipeline(index: Settings, folders: Collection[str]) -> str:
    """What to call a diffusers pipeline that no family claims."""
    name = pipeline_class(index)
    label = next((label for start, label in _FOREIGN_PIPELINES.items() if name.startswith(start)), None)
    label = label or name.removesuffix("Pipeline") or ("SD3" if "text_encoder_3" in folders else "")
    return label or (
        "a diffusion transformer, such as FLUX.1" if "transformer" in folders else "a pipeline with no UNet"
    )


Kind = FileKind  # MOVED
