"""diffusers' own pipeline for each family, with the published configurations and no weights yet."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

import diffusers
import transformers
from compare_diffusers import tokenizer as clip_tokenizer
from model_files import NARROW_ENCODER

from support import small_transformers

Parts = dict[str, Any]

KLEIN_4B = {"num_attention_heads": 24, "joint_attention_dim": 7680, "guidance_embeds": False}
ANIMA = {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}
UNETS: dict[str, dict[str, Any]] = {
    "sd15": {"cross_attention_dim": 768, "sample_size": 64},
    "sdxl": {
        "cross_attention_dim": 2048,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}
FLUX1_VAE = VAE | {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
FLUX1_VAE |= {"use_quant_conv": False, "use_post_quant_conv": False}
QWEN3 = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32}
_CLIP_G |= {"hidden_act": "gelu", "projection_dim": 1280}


def qwen_config(size: str, vision: bool = False, narrow: bool = False) -> Any:
    """The vision tower has one block, since a prompt without pictures never runs it."""
    text: dict[str, Any] = QWEN3[size] | {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
    if narrow:
        text |= {"intermediate_size": NARROW_ENCODER, "num_attention_heads": 1, "num_key_value_heads": 1}
    if not vision:
        return transformers.Qwen3Config(**text, rope_theta=1e6)
    text["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_theta": 5e6}
    return transformers.Qwen3VLConfig(text_config=text, vision_config={"depth": 1, "deepstack_visual_indexes": []})


def networks(family: str, blocks: int | None = None) -> Parts:
    """`blocks` makes them shallow, as `model_files` does."""
    narrow = bool(blocks)
    if family in UNETS:
        return _sd_networks(family, blocks)
    if family == "klein":
        depths = {"num_layers": blocks or 5, "num_single_layers": blocks or 20}
        return {
            "transformer": diffusers.Flux2Transformer2DModel(**KLEIN_4B, **depths),
            "text_encoder": transformers.Qwen3ForCausalLM(qwen_config("4B", False, narrow)),
            "vae": diffusers.AutoencoderKLFlux2(),
        }
    if family == "z-image":
        return {
            "transformer": diffusers.ZImageTransformer2DModel(n_layers=blocks or 30),
            "text_encoder": transformers.Qwen3Model(qwen_config("4B", False, narrow)),
            "vae": diffusers.AutoencoderKL(**FLUX1_VAE),
        }
    if family == "flux3":
        depths = {"num_layers": blocks or 5, "num_single_layers": blocks or 28}
        return {
            "transformer": diffusers.Flux3Transformer2DModel(**depths, flow_map=True),
            "text_encoder": transformers.Qwen3VLForConditionalGeneration(qwen_config("4B", True, narrow)),
            "vae": diffusers.AutoencoderKLFlux2(),
        }
    if family == "qwen-image":
        return {
            "transformer": diffusers.QwenImage21Transformer2DModel(num_layers=blocks or 32),
            "text_encoder": transformers.Qwen3VLForConditionalGeneration(qwen_config("8B", True, narrow)),
            "vae": diffusers.AutoencoderKLQwenImage21(),
        }
    if family == "krea2":
        return {
            "transformer": diffusers.Krea2Transformer2DModel(num_layers=blocks or 28),
            "text_encoder": transformers.Qwen3VLModel(qwen_config("4B", True, narrow)),
            "vae": diffusers.AutoencoderKLQwenImage(),
        }
    return {
        "transformer": diffusers.CosmosTransformer3DModel(**ANIMA, num_layers=blocks or 28),
        "text_conditioner": diffusers.AnimaTextConditioner(),
        "text_encoder": transformers.Qwen3Model(qwen_config("0.6B", False, narrow)),
        "vae": diffusers.AutoencoderKLQwenImage(),
    }


def _sd_networks(family: str, blocks: int | None) -> Parts:
    """SDXL's VAE is taken to be one that works in f16, which spares diffusers a decode in f32."""
    depth = {"transformer_layers_per_block": blocks} if blocks else {}
    layers = {"num_hidden_layers": blocks + 1} if blocks else {}
    parts = {
        "unet": diffusers.UNet2DConditionModel(**UNETS[family] | depth),
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP_L | layers)),
        "vae": diffusers.AutoencoderKL(**VAE, force_upcast=False),
    }
    if family == "sdxl":
        config = transformers.CLIPTextConfig(**_CLIP_G | layers)
        parts["text_encoder_2"] = transformers.CLIPTextModelWithProjection(config)
    return parts


def pipeline_of(family: str, parts: Parts, guidance: float) -> tuple[Any, dict[str, Any]]:
    """Return the pipeline and the arguments of its call. Prompts are padded no further than sdnet pads them."""
    flow = diffusers.FlowMatchEulerDiscreteScheduler
    if family in UNETS:
        scheduler = diffusers.EulerDiscreteScheduler(1000, 0.00085, 0.012, "scaled_linear", steps_offset=1)
        parts = parts | {"scheduler": scheduler, "tokenizer": clip_tokenizer("<|endoftext|>")}
        call = {"guidance_scale": guidance, "negative_prompt": ""}
        if family == "sdxl":
            pipeline = diffusers.StableDiffusionXLPipeline(
                **parts, tokenizer_2=clip_tokenizer("!"), add_watermarker=False
            )
            return pipeline, call
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return diffusers.StableDiffusionPipeline(**parts, **unchecked), call
    if family == "flux3":
        steps = diffusers.Flux3DistilledAutoBlocks()
        del steps.sub_blocks["prompt_upsampler"]  # another language model, which rewrites the prompt
        pipeline = steps.init_pipeline()
        pipeline.register_components(**parts, scheduler=flow(shift=6.93), tokenizer=small_transformers._Processor())
        return pipeline, {}
    if family == "qwen-image":
        shifts = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
        scheduler = flow(use_dynamic_shifting=True, **shifts)
        return diffusers.QwenImage21Pipeline(
            **parts, scheduler=scheduler, processor=small_transformers._Processor()
        ), {}
    parts = parts | {"tokenizer": small_transformers.tokenizer()}
    if family == "klein":
        pipeline = diffusers.Flux2KleinPipeline(**parts, scheduler=flow(use_dynamic_shifting=True), is_distilled=True)
        return pipeline, {"guidance_scale": guidance}
    if family == "z-image":
        pipeline = diffusers.ZImagePipeline(**parts, scheduler=flow(shift=3.0))
        return pipeline, {"guidance_scale": guidance - 1, "max_sequence_length": 32}
    if family == "krea2":
        scheduler = flow(use_dynamic_shifting=True, max_image_seq_len=6400)
        pipeline = diffusers.Krea2Pipeline(**parts, scheduler=scheduler, is_distilled=True)
        return pipeline, {"guidance_scale": guidance - 1, "max_sequence_length": 64}
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    parts |= {"t5_tokenizer": small_transformers.t5_tokenizer(), "guider": diffusers.ClassifierFreeGuidance(guidance)}
    pipeline.register_components(**parts, scheduler=flow(shift=3.0))
    return pipeline, {"negative_prompt": ""}
