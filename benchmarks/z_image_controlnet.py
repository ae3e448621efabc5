#!/usr/bin/env python3
"""Z-Image Turbo with its Fun Union 2.1 beside diffusers, at full size with random weights: agreement, and then time.

    z_image_controlnet.py cuda     # it needs an 80 GB card, and 30 GB of disk
    z_image_controlnet.py cpu --blocks 2 --size 128 --steps 2 --turns 1

The reference is diffusers in f32, at half the size. A timed picture runs from a new prompt and a map to a PIL image.
diffusers runs eagerly, because torch.compile compiles each of its ControlNet's blocks anew, up to its limit.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from agreement import psnr
from diffusers_pipelines import networks
from PIL import Image
from safetensors.torch import save_file
from taking_turns import race, say

from sdnet import Control, Options, Pipeline
from support.pixels import blotches
from support.small_transformers import tokenizer

PROMPT, SEED, STRENGTH = "a lighthouse at dusk", 42, 0.75
CONTROLNET = "union.safetensors"


def _randomised(module: Any, device: str) -> Any:
    """The values are those of bf16, and keep activations near 1."""
    state = {}
    for name, weight in module.state_dict().items():
        noise = torch.randn(weight.shape, device=device)
        if weight.ndim == 1:
            noise = 0.05 * noise + (not name.endswith("bias"))
        elif "embed_tokens" not in name and "pad_token" not in name:
            noise *= weight[0].numel() ** -0.5
        state[name] = noise.bfloat16()
    module.load_state_dict(state, assign=True)
    return torch.nn.Module.to(module.eval(), device)


def write_files(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Return diffusers' networks, which hold the same values."""
    with init_empty_weights():
        parts = networks("z-image", args.blocks)
        base = parts["transformer"].config
        layout = list(range(0, base.n_layers, 2)), [0, 1], 33, "control_noise_refiner"
        sizes = {name: base[name] for name in ("dim", "n_heads", "n_kv_heads")}
        parts["controlnet"] = diffusers.ZImageControlNetModel(*layout, **sizes)
    parts = {name: _randomised(part, args.device) for name, part in parts.items()}

    def write(name: str) -> None:
        path = folder / CONTROLNET
        if name != "controlnet":
            is_encoder = name == "text_encoder"
            parts[name].config.save_pretrained(folder / name) if is_encoder else parts[name].save_config(folder / name)
            path = folder / name / ("model.safetensors" if is_encoder else "diffusion_pytorch_model.safetensors")
        save_file({key: values.cpu() for key, values in parts[name].state_dict().items()}, path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, parts))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "ZImagePipeline"}))
    return parts


def theirs(pipeline: Any, size: int, steps: int, prompt: str) -> Image.Image:
    latents = torch.randn((1, 16, size // 8, size // 8), generator=torch.Generator().manual_seed(SEED))
    call = {"width": size, "height": size, "num_inference_steps": steps, "guidance_scale": 0, "latents": latents}
    return pipeline(prompt, control_image=_map(size, 1), controlnet_conditioning_scale=STRENGTH, **call).images[0]


def ours(pipeline: Pipeline, base: Options, size: int, steps: int, prompt: str, map_seed: int | None = 1) -> Any:
    path = Path(str(base.model), CONTROLNET)
    controls = [Control(path, _map(size, map_seed), STRENGTH, preprocess="none")] if map_seed else []
    changes = {"prompt": prompt, "width": size, "height": size, "steps": steps, "controls": controls}
    return pipeline.generate(base.updated(changes))


@cache
def _map(size: int, seed: int) -> Image.Image:
    return blotches(seed, (size, size))


def compare_in_f32(args: argparse.Namespace, base: Options, exact: Image.Image) -> None:
    with Pipeline(discover=False, max_memory=args.f32_memory << 30) as pipeline:
        draw = partial(ours, pipeline, base.updated({"type": "f32"}), exact.width, args.steps, PROMPT)
        say(f"sdnet in f32: {psnr(draw().image, exact):.1f} dB")


def measure(args: argparse.Namespace, folder: Path) -> None:
    parts = write_files(args, folder)
    say("the files are written")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    peer = diffusers.ZImageControlNetPipeline(**parts, scheduler=scheduler, tokenizer=tokenizer())
    peer.set_progress_bar_config(disable=True)
    small = args.size // 2
    rounded = theirs(peer, small, args.steps, PROMPT)
    exact = theirs(peer.to(dtype=torch.float32), small, args.steps, PROMPT)
    say(f"diffusers in bf16: {psnr(rounded, exact):.1f} dB")
    peer.to(dtype=torch.bfloat16)
    torch.cuda.empty_cache()

    base = Options(model=folder, place=args.device, seed=SEED, rng="cpu", preset="turbo", type="bf16")
    with Pipeline(discover=False) as pipeline:
        draw = partial(ours, pipeline, base)
        for label, seed in (("sdnet in bf16", 1), ("with another map", 2), ("with no ControlNet", None)):
            say(f"{label}: {psnr(draw(small, args.steps, PROMPT, seed).image, exact):.1f} dB")
        contenders: dict[str, Callable[[str], Any]] = {"sdnet": partial(draw, args.size, args.steps)}
        peer_draw = partial(theirs, peer, args.size, args.steps)
        plain = partial(draw, args.size, args.steps, map_seed=None)
        race(contenders | {"sdnet with no ControlNet": plain, "diffusers": peer_draw}, args.turns)
    compare_in_f32(args, base, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--blocks", type=int, help="of the denoiser, with a narrow encoder, for a quick check")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--f32-memory", type=int, default=40, metavar="GIB", help="sdnet's, beside diffusers'")
    parser.add_argument("--folder", type=Path, help="keep the files here (default: a temporary folder)")
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        measure(args, args.folder or Path(folder))


if __name__ == "__main__":
    main()
