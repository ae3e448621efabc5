"""The demo model's four networks, and the diffusers folder that holds them."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKL, ControlNetModel, EulerDiscreteScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

SIDE = 128
TEXT_WIDTH = 32


@dataclass
class Networks:
    # diffusers builds its classes dynamically, which hides their attributes from type checkers.
    text_encoder: Any
    vae: Any
    unet: Any
    controlnet: Any


def build_networks() -> Networks:
    """Stable Diffusion 1.5's architecture, narrow enough for a guided step to cost about 1 GFLOP."""
    text = CLIPTextConfig(
        vocab_size=49408,
        hidden_size=TEXT_WIDTH,
        intermediate_size=4 * TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=77,
        hidden_act="quick_gelu",
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=8,
        sample_size=SIDE,
    )
    trunk: dict[str, Any] = {
        "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        "block_out_channels": (48, 80, 96),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "cross_attention_dim": TEXT_WIDTH,
        "attention_head_dim": 2,  # diffusers reads this as the number of heads
    }
    unet = UNet2DConditionModel(
        sample_size=SIDE // 8, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"), **trunk
    )
    controlnet = ControlNetModel(conditioning_embedding_out_channels=(8, 16, 32, 48), **trunk)
    return Networks(CLIPTextModel(text), vae, unet, controlnet)


def build_scheduler() -> Any:
    """Stable Diffusion 1.5's noise schedule. A small network learns velocity much faster than noise."""
    return EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        prediction_type="v_prediction",
    )


def save_folder(networks: Networks, folder: Path) -> None:
    """Write a half-precision diffusers folder. It has no tokenizer: sdnet ships CLIP's merge list once."""
    for name, network in vars(networks).items():
        copy.deepcopy(network).cpu().half().save_pretrained(folder / name)
    build_scheduler().save_pretrained(folder / "scheduler")
    index = {
        "_class_name": "StableDiffusionPipeline",
        "feature_extractor": [None, None],
        "requires_safety_checker": False,
        "safety_checker": [None, None],
        "scheduler": ["diffusers", "EulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": [None, None],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
    }
    (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")
