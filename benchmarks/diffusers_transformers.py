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
from diffusers_pipelines import FLUX1_VAE, KLEIN_4B, qwen_config
from safetensors.torch import load_file

from support.small_transformers import tokenizer

State = dict[str, torch.Tensor]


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
        lambda: transformers.Qwen3Model(qwen_config("4B")),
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
