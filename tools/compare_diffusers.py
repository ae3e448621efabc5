#!/usr/bin/env python3
"""Draw one picture from a full-size single-file checkpoint with sdnet and with diffusers, and compare the two.

    tools/compare_diffusers.py model.safetensors [--size 256] [--steps 4] [--place opencl] [--type f32]

It takes SD 1.x, SD 2.x, SDXL and their inpainting checkpoints, and needs the `dev` extra but no network. diffusers
reads the file with its own converters and runs its own pipeline in f32 on the CPU, which for SDXL takes about 10 GB.
Prints JSON, and exits 1 if a weight is unexplained or the PSNR is below 45 dB in f32 or 35 dB in half precision.
"""

import argparse
import gzip
import json
import math
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.loaders import single_file_utils as convert
from PIL import Image
from safetensors.torch import load_file

import sdnet
from sdnet.families import load_model
from sdnet.families.sd.model import SdModel
from sdnet.families.sd.versions import Version

PROMPT, NEGATIVE, SEED, GUIDANCE = "a lighthouse at dusk", "blurry", 42, 7.0

UNETS: dict[Version, dict[str, Any]] = {
    Version.SD1: {"cross_attention_dim": 768},
    Version.SD2: {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True},
    Version.SDXL: {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}
VAE: dict[str, Any] = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}

State = dict[str, torch.Tensor]


def tokenizer(padding: str) -> Any:
    lines = gzip.decompress((files("sdnet") / "data/clip/merges.txt.gz").read_bytes()).decode().split("\n")
    merges: Any = [tuple(line.split()) for line in lines if line]
    spellings = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    tokens = [*spellings, *(f"{s}</w>" for s in spellings), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=padding, model_max_length=77)


def filled(network: Any, weights: State) -> Any:
    """transformers has saved its text encoders both with and without `text_model.`."""
    bare = {name.removeprefix("text_model."): value for name, value in weights.items()}
    network.load_state_dict(
        {name: bare[name.removeprefix("text_model.")] for name in network.state_dict()}, assign=True
    )
    return network.eval()


def text_encoder(state: State, width: int, layers: int, open_clip_prefix: str = "") -> Any:
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_attention_heads=width // 64,
        num_hidden_layers=layers,
        hidden_act="gelu" if open_clip_prefix else "quick_gelu",
    )
    with init_empty_weights():
        network = (transformers.CLIPTextModelWithProjection if width == 1280 else transformers.CLIPTextModel)(config)
    if open_clip_prefix:
        return filled(network, convert.convert_open_clip_checkpoint(network, state, open_clip_prefix)).float()
    return filled(network, convert.convert_ldm_clip_checkpoint(state)).float()


def their_pipeline(path: Path, model: SdModel) -> Any:
    state, xl = load_file(path), model.version is Version.SDXL
    with init_empty_weights():
        unet: Any = diffusers.UNet2DConditionModel(64, 9 if model.inpainting else 4, **UNETS[model.version])
        vae: Any = diffusers.AutoencoderKL(scaling_factor=0.13025 if xl else 0.18215, **VAE)
    filled(vae, convert.convert_ldm_vae_checkpoint(state, vae.config)).float()
    filled(unet, convert.convert_ldm_unet_checkpoint(state, unet.config))
    # Widening one layer at a time gives the same numbers in half the memory.
    stored = unet.dtype
    for layer in unet.modules():
        if isinstance(layer, torch.nn.GroupNorm | torch.nn.LayerNorm):
            layer.float()
    unet.enable_layerwise_casting(stored, torch.float32, skip_modules_pattern=(), skip_modules_classes=())

    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        use_karras_sigmas=True,
        prediction_type="v_prediction" if model.prediction == "v" else "epsilon",
    )
    parts = {"unet": unet, "vae": vae, "scheduler": scheduler}
    if model.version is Version.SD2:
        prefix = "cond_stage_model.model."
        prefix = prefix if f"{prefix}ln_final.weight" in state else "conditioner.embedders.0.model."
        parts |= {"text_encoder": text_encoder(state, 1024, 23, prefix), "tokenizer": tokenizer("!")}
    else:
        parts |= {"text_encoder": text_encoder(state, 768, 12), "tokenizer": tokenizer("<|endoftext|>")}
    if xl:
        second = text_encoder(state, 1280, 32, "conditioner.embedders.1.model.")
        parts |= {"text_encoder_2": second, "tokenizer_2": tokenizer("!"), "add_watermarker": False}
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return getattr(diffusers, f"StableDiffusion{'XL' * xl}{'Inpaint' * model.inpainting}Pipeline")(**parts)


@torch.no_grad()
def their_picture(
    path: Path, model: SdModel, size: int, steps: int, start: Image.Image, mask: Image.Image
) -> Image.Image:
    pipeline, inpainting = their_pipeline(path, model), {}
    if model.inpainting:
        # sdnet takes the mean of the encoder's distribution, where diffusers would draw from it.
        pixels = pipeline.image_processor.preprocess(start) * (pipeline.mask_processor.preprocess(mask) < 0.5)
        masked = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
        inpainting = {"image": start, "mask_image": mask, "masked_image_latents": masked, "strength": 1.0}
    return pipeline(
        PROMPT,
        negative_prompt=NEGATIVE,
        height=size,
        width=size,
        num_inference_steps=steps,
        guidance_scale=GUIDANCE,
        generator=torch.Generator().manual_seed(SEED),
        **inpainting,
    ).images[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--type", default="f32", choices=("f32", "f16", "bf16"))
    parser.add_argument("--prediction", choices=("eps", "v"), help="for an SD 2 file that does not say; default v")
    args = parser.parse_args()

    model = load_model(args.model, prediction=args.prediction)
    if model.prediction == "unknown":
        model = load_model(args.model, prediction="v")
    ramps = [Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)]
    start, mask = Image.merge("RGB", ramps).resize((args.size,) * 2), Image.new("L", (args.size,) * 2)
    box = (args.size // 4, args.size // 4, args.size, args.size) if model.inpainting else (0, 0, args.size, args.size)
    mask.paste(255, box)

    ours = sdnet.generate(
        PROMPT,
        negative_prompt=NEGATIVE,
        model=args.model,
        prediction=model.prediction,
        width=args.size,
        height=args.size,
        steps=args.steps,
        cfg_scale=GUIDANCE,
        seed=SEED,
        sampling_method="euler",
        scheduler="karras",
        place=args.place,
        type=args.type,
        **({"init_img": start, "mask": mask, "strength": 1} if model.inpainting else {}),
    ).image
    theirs = their_picture(args.model, model, args.size, args.steps, start, mask)

    # Only what was painted counts: outside the mask sdnet copies the original.
    got, expected = (np.asarray(picture.crop(box), np.float64) for picture in (ours, theirs))
    error = float(np.square(got - expected).mean())
    psnr = round(10 * math.log10(255**2 / error), 1) if error else None  # None: identical
    report = {"family": model.version, "prediction": model.prediction, "inpainting": model.inpainting}
    print(
        json.dumps(report | {"unexplained": model.unexplained, "psnr_db": psnr, "deviation": round(expected.std(), 1)})
    )
    return int(bool(model.unexplained) or (psnr or math.inf) < (45 if args.type == "f32" else 35))


if __name__ == "__main__":
    sys.exit(main())
