"""diffusers' FLUX.2 klein 4B and Z-Image Turbo from the three files that sdnet takes, expanded exactly."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import diffusers
import gguf
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders import single_file_utils as single_file
from peers_diffusers import KLEIN_4B
from safetensors.torch import load_file

from support.small_transformers import tokenizer

State = dict[str, torch.Tensor]
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
FLUX1_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    **{"layers_per_block": 2, "latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159},
    **{"use_quant_conv": False, "use_post_quant_conv": False},
}


def read(path: str, device: str) -> State:
    if not path.endswith(".gguf"):
        return {name: value.float() for name, value in load_file(path, device).items()}

    def expanded(tensor: Any) -> tuple[str, torch.Tensor]:
        return tensor.name, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), device=device)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(pool.map(expanded, gguf.GGUFReader(path).tensors))


def _holding(make: Callable[[], Any], state: Callable[[Any], State]) -> Any:
    with init_empty_weights():
        module = make()
    module.load_state_dict(state(module), assign=True)
    return module.eval()


def load_encoder(path: str, device: str) -> Any:
    """From llama.cpp's names."""
    state, names = read(path, device), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 36)
    return _holding(
        lambda: transformers.Qwen3Model(transformers.Qwen3Config(**QWEN3_4B, rope_theta=1e6)),
        lambda model: {name: state[names.get_name(f"model.{name}", (".weight",))] for name in model.state_dict()},
    ).to(device)


def load_pipeline(denoiser: str, vae: str, device: str) -> Any:
    """In f32, and without its encoder. The VAE has diffusers' names for klein, and the single file's for Z-Image."""
    state, autoencoder = read(denoiser, device), read(vae, device)
    shared = {"text_encoder": None, "tokenizer": tokenizer()}

    def depth(stack: str) -> int:
        return 1 + max((int(name.split(".")[1]) for name in state if name.startswith(f"{stack}.")), default=-1)

    if depth("single_blocks"):
        depths = {"num_layers": depth("double_blocks"), "num_single_layers": depth("single_blocks")}
        pipeline = diffusers.Flux2KleinPipeline(
            transformer=_holding(
                lambda: diffusers.Flux2Transformer2DModel(**KLEIN_4B, **depths),
                lambda _: single_file.convert_flux2_transformer_checkpoint_to_diffusers(state),
            ),
            vae=_holding(diffusers.AutoencoderKLFlux2, lambda _: autoencoder),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            is_distilled=True,
            **shared,
        )
    else:
        depths = {"n_layers": depth("layers"), "n_refiner_layers": depth("noise_refiner")}
        pipeline = diffusers.ZImagePipeline(
            transformer=_holding(
                lambda: diffusers.ZImageTransformer2DModel(**depths),
                lambda _: single_file.convert_z_image_transformer_checkpoint_to_diffusers(state),
            ),
            vae=_holding(
                lambda: diffusers.AutoencoderKL(**FLUX1_VAE),
                lambda made: single_file.convert_ldm_vae_checkpoint(autoencoder, made.config),
            ),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            **shared,
        )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)
