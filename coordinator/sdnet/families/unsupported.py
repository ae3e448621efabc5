"""The table of the architectures that sdnet lacks, so that an error can call a file by its name.

A sign is a part of a tensor's name, with underscores for dots so that LoRAs match too. A ^ marks the name's start.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sdnet.files.tensors import Tensors


class ForeignArchitecture(NamedTuple):
    """An architecture that sdnet lacks, and can only name in an error."""

    label: str
    signs: str  # any one of them is enough
    is_model: bool = True  # otherwise it is an add-on or a part of a model, and `label` has an article
    resembles_ours: bool = False  # it also has the tensors by which sdnet knows a file that it can use
    lora_labels: Mapping[int, str] = {}  # other models whose LoRAs have these names, by their widths
    lookalike: tuple[str, int, str] | None = None  # a layer, its inputs, and the model that then has these names


def _rows(signs: Mapping[str, str], is_model: bool, resembles_ours: bool = False) -> list[ForeignArchitecture]:
    return [ForeignArchitecture(label, each, is_model, resembles_ours) for label, each in signs.items()]


OLD_QWEN = "Qwen-Image before 2.1"
_ADD_ONS = {
    "a Control-LoRA": "^lora_controlnet",
    "a ControlNet-LLLite": "lllite_unet lllite_dit",
    "a ControlNet-XS": "base_to_ctrl enc_zero_convs_in",
    "FLUX.2 dev's Fun ControlNet": "^control_transformer_blocks_",
    "a transformer's ControlNet": "^controlnet_blocks_ ^control_blocks_",
    "a T2I-Adapter": "body_0_block1_ body_0_resnets_0_block1_ ^style_embedding",
    "an AnimateDiff motion module": "motion_modules_",
}
_BUILT_ON_OURS = {
    "SeFi-Image": "dual_time_embed_",
    "HiDream-O1": "x_embedder_proj1_",
    "Z-Image for pixels (Zeta-Chroma)": "dec_net_cond_embed_",
    "Ming-Image": "__ming_image__",
    "SenseNova": "q_proj_mot_gen_",
    "ACE-Step": "lyric_encoder_",
    "CogVideoX": "transformer_blocks_0_norm2_norm_",
}
_MODELS = {
    "Stable Video Diffusion": "time_stack_ temporal_transformer_blocks_",
    "Stable Cascade": "clip_txt_pooled_mapper clip_txt_mapper effnet_mapper",
    "Kolors, Kandinsky or DeepFloyd IF": "encoder_hid_proj_",
    "Playground v2.5": "^edm_mean",
    "CosXL": "^edm_vpred_",
    "PiD": "lq_proj_latent_proj_",
    "PixelDiT": "core_pixel_embedder_",
    "MOSS-Image": "layers_0_proj_ffn_up_gate",
    "Ideogram 4": "embed_image_indicator_",
    "MiniT2I": "img_embedder_proj1_",
    "Ovis-Image": "double_blocks_0_img_mlp_gate_proj_ context_embedder_norm_",
    "Boogu-Image": "img_instruct_attn_",
    "ERNIE-Image": "_adaLN_sa_ln_",
    "MiniMax-H3": "video_patch_proj_ ^token_refiner_refiner_blocks_",
    "LingBot-Video": "patch_embedder_weight",
    "Lens": "transformer_blocks_0_img_mlp_w1_",
    "Hunyuan Video or HunyuanImage": "individual_token_refiner context_embedder_token_refiner_",
    "Hunyuan-DiT": "mlp_t5_0_",
    "Chroma": "distilled_guidance_layer",
    "HiDream": "double_stream_blocks_",
    "AuraFlow": "double_layers_0_ joint_transformer_blocks_",
    "FIBO": "^perceiver_layers_ ^caption_projection_0_linear_",
    "GLM-Image": "glyph_projector_",
    "CogView": "time_condition_embed_",
    "JoyAI-Image": "double_blocks_0_attn_img_attn_",
    "Nucleus-Image": "transformer_blocks_0_encoder_proj_",
    "Kandinsky 5 or 6": "visual_transformer_blocks_",
    "Mochi": "^pos_frequencies t5_yproj_",
    "Motif-Video": "^context_embedder_linear_1_",
    "SeedVR2": "_mlp_vid_proj_ _mlp_all_proj_",
    "PAN 2": "^context_type_embedding_",
    "PRX": "blocks_0_attention_img_qkv_proj_",
    "OmniGen2 or Lumina": "time_caption_embed_",
    "Sana": "_ff_conv_depth_ _mlp_depth_conv_",
    "LTX-Video": "patchify_proj_ ^time_embed_emb_timestep_embedder_",
    "PixArt or Allegro": "adaln_single_ ^t_block_1_ _t_block_1_",
}
# Other models have these names too, so they are tried last.
_COMMON_LAYOUTS = (
    ForeignArchitecture("Cosmos", "adaln_modulation_self_attn_ _self_attn_output_proj blocks_0_cross_attn_k_proj"),
    ForeignArchitecture(
        "FLUX.1",
        "double_blocks_ single_blocks_ single_transformer_blocks_",
        lora_labels={6144: "FLUX.2 dev"},
        lookalike=(r"(txt_in|context_embedder)\.weight", 3584, "LongCat-Image"),
    ),
    ForeignArchitecture(OLD_QWEN, "_img_mlp_net_ _img_mod_1_", lookalike=(r"img_in\.weight", 128, "Mage-Flow")),
    ForeignArchitecture("SD3", "joint_blocks_ _attn_add_q_proj", lora_labels={3072: OLD_QWEN}),
    ForeignArchitecture(
        "Lumina", "cap_embedder_ noise_refiner_", lookalike=(r"layers\.0\.feed_forward\.w1\.weight", 3840, "Ming-Image")
    ),
    ForeignArchitecture("Wan", "blocks_0_self_attn_norm_q blocks_0_cross_attn_k_ ^condition_embedder_"),
    ForeignArchitecture(
        "SD3, FLUX or another transformer",
        "^transformer_transformer_blocks_ ^lora_transformer_",
        lora_labels={3072: f"FLUX.1 or {OLD_QWEN}"},
    ),
)
_PARTS_LIKE_OURS = {
    "a Qwen3.5 language model": "_linear_attn_in_proj_qkv_ ^blk_0_ssm_",
    "a language model with a mixture of experts": "layers_0_mlp_experts_ ^blk_0_ffn_gate_exps_",
    "a Qwen2.5-VL encoder": "visual_merger_ln_q_ ^v_blk_0_ffn_gate_",
    "a Gemma language model": "layers_0_pre_feedforward_layernorm_ ^blk_0_post_ffw_norm_",
    "a Mistral language model": "^tekken_model multi_modal_projector_patch_merger_",
    "a video VAE": "decoder_conv_in_conv_ decoder_block_in_ decoder_mid_block_convs_ decoder_temp_conv_in_ "
    "decoder_time_conv_out_",
    "a VAE with a transformer as its decoder": "decoder_transformer_blocks_0_",
    "Sana's DC-AE": "decoder_up_blocks_0_0_",
    "Kandinsky's KVAE": "decoder_norm_out_conv_y_",
    "an asymmetric VAE": "decoder_condition_encoder_",
    "a VQGAN, such as CodeFormer": "^quantize_embedding_ params_ema_quantize_embedding_",
}
_PARTS = {
    "a SigLIP encoder": "vision_model_head_probe",
    "a SwinIR or HAT upscaler": "_residual_group_blocks_",
    "a DAT upscaler": "before_RG_",
    "an ATD upscaler": "_attn_atd_",
    "a DRCT upscaler": "layers_0_swin1_",
    "an FDAT upscaler": "groups_0_blocks_0_n1_",
    "a SPAN upscaler": "block_1_c1_r_",
    "an OmniSR upscaler": "residual_layer_0_residual_layer_",
    "a Real-CUGAN upscaler": "unet1_conv1_conv_",
    "a PLKSR upscaler": "feats_1_channel_mixer_",
    "an RCAN upscaler": "body_0_body_0_body_0_",
    "a MoSR upscaler": "gblocks_1_fc1_",
    "a SAFMN upscaler": "_safm_aggr_",
    "an AuraSR upscaler": "final_res_block_block1_proj_weights",
    "a SCUNet or DRUNet denoising filter": "^m_tail_",
    "a GFPGAN face restorer": "stylegan_decoder_style_mlp_",
    "a T5 text encoder": "^encoder_block_0_layer_0_ ^enc_blk_0_",
    "a language model other than Qwen3": "^blk_0_attn_ ^model_layers_0_self_attn_ ^h_0_attn_ ^transformer_h_0_",
}
_FOREIGN = (
    *_rows(_ADD_ONS, is_model=False),
    *_rows(_BUILT_ON_OURS, is_model=True, resembles_ours=True),
    *_rows(_MODELS, is_model=True),
    *_COMMON_LAYOUTS,
    *_rows(_PARTS_LIKE_OURS, is_model=False, resembles_ours=True),
    *_rows(_PARTS, is_model=False),
)
_RESEMBLING = tuple(foreign for foreign in _FOREIGN if foreign.resembles_ours)


def matching(tensors: Tensors, only_resembling: bool = False) -> Iterator[ForeignArchitecture]:
    """Yield the architectures whose signs the tensors have, the likeliest first."""
    names = "^".join(["", *tensors]).replace(".", "_")
    for foreign in _RESEMBLING if only_resembling else _FOREIGN:
        if any(sign in names for sign in foreign.signs.split()):
            yield _told_from_lookalike(foreign, tensors)


def _told_from_lookalike(foreign: ForeignArchitecture, tensors: Tensors) -> ForeignArchitecture:
    if foreign.lookalike:
        layer, inputs, label = foreign.lookalike
        if any(tensor.shape[1:] == (inputs,) and re.search(f"{layer}$", name) for name, tensor in tensors.items()):
            return ForeignArchitecture(label, foreign.signs)
    return foreign
