#!/usr/bin/env python3
"""Krea 2 and Anima at full size on a CUDA card, with random Q4_0 weights that diffusers holds exactly.

    krea_and_anima.py krea2 FOLDER --rows agreement pool

agreement  the picture against diffusers' in f32, for each PLACES@TYPE in --against
pool       1024x1024 on three served workers of 3500M, which must stream nothing

The files are written into FOLDER. Krea 2 needs about 75 GB on the card for diffusers in f32.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gguf
import torch
from diffusers_pipelines import networks
from memory_transformers import say
from safetensors.torch import save_file

from sdnet import Options, Pipeline
from support import small_transformers
from support.pixels import psnr
from support.workers import KEY, Worker, start_workers

PROMPT, SEED = "a lighthouse at dusk", 42
F32_DECIBELS, HALF_DECIBELS = 55, 35
SAMPLING = {"krea2": (8, 1), "anima": (30, 4)}  # steps and guidance

Parts = dict[str, Any]


def randomise(name: str, value: torch.Tensor) -> torch.Tensor | None:
    """Fill a tensor with values that bf16 holds exactly. For a large matrix, return the same values as Q4_0 blocks."""
    if value.squeeze().ndim == 1 or "table" in name:
        is_gain = bool((value == 1).all())  # as the class made it. Krea's gains are offsets from 1, and start at 0.
        value.copy_((is_gain + 0.05 * torch.randn_like(value)).bfloat16())
        return None
    deviation = 1.0 if name.endswith((".embed.weight", "embed_tokens.weight")) else value[0].numel() ** -0.5
    if value.ndim != 2 or value.numel() < 1 << 20:
        value.copy_((deviation * torch.randn_like(value)).bfloat16())
        return None
    step = 2.0 ** round(torch.tensor(deviation / 4.3).log2().item())
    levels = torch.randint(1, 16, (value.numel() // 32, 32), dtype=torch.uint8, device=value.device)
    value.copy_(levels.view_as(value)).sub_(8).mul_(step)
    scales = torch.full((len(levels), 1), step, dtype=torch.float16, device=value.device).view(torch.uint8)
    return torch.cat([scales, levels[:, :16] | levels[:, 16:] << 4], 1).view(len(value), -1)


def write_gguf(path: Path, state: dict[str, torch.Tensor]) -> Path:
    writer = gguf.GGUFWriter(path, "sd")
    for name, value in state.items():
        if (blocks := randomise(name, value)) is None:
            writer.add_tensor(name, value.cpu().numpy())
        else:
            writer.add_tensor(name, blocks.cpu().numpy(), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def made_up(family: str, folder: Path) -> tuple[Parts, Options]:
    """diffusers' parts in f32, and the options that name the same weights in files."""
    torch.manual_seed(SEED)
    with torch.device("cuda"):
        parts = {name: each.eval() for name, each in networks(family).items()}
    denoiser = parts["transformer"].state_dict()
    if family == "anima":
        denoiser |= parts["text_conditioner"].state_dict(prefix="llm_adapter.")
    encoder = {name: each for name, each in parts["text_encoder"].state_dict().items() if "visual." not in name}
    for name, value in parts["vae"].state_dict().items():
        randomise(name, value)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(parts["vae"].state_dict(), folder / "wan.safetensors")
    steps, guidance = SAMPLING[family]
    options = Options(
        diffusion_model=write_gguf(folder / f"{family}.gguf", denoiser),
        llm=write_gguf(folder / f"{family}-llm.gguf", encoder),
        vae=folder / "wan.safetensors",
        prompt=PROMPT,
        seed=SEED,
        rng="cpu",
        steps=steps,
        cfg_scale=guidance,
    )
    return parts, options


def theirs(family: str, parts: Parts, options: Options, noise: torch.Tensor | None = None) -> Any:
    call = {"width": options.width, "height": options.height, "num_inference_steps": options.steps}
    call |= {"max_sequence_length": 64} if family == "krea2" else {}  # as sdnet pads it, and not to 512 tokens
    if noise is not None and family == "krea2":
        call["latents"] = torch.pixel_unshuffle(noise, 2).flatten(2).mT
    return small_transformers.reference(
        family, options.prompt, seed=SEED, guidance=options.cfg_scale, replaced=parts, **call
    )


def agreement(options: Options, expected: Any, row: str) -> bool:
    place, _, dtype = row.rpartition("@")
    with Pipeline(discover=False) as pipeline:
        result = pipeline.generate(replace(options, place=place, type=dtype))
        other = pipeline.generate(replace(options, place=place, type=dtype, prompt="a boat"))
    used = {each for worker in result.statistics["workers"].values() for each in worker["types"].values()}
    decibels = psnr(result.image, expected)
    text = f"{place} in {'+'.join(used)}: {decibels:.1f} dB; another prompt gives {psnr(other.image, expected):.1f}"
    return say(used == {dtype} and decibels >= (F32_DECIBELS if dtype == "f32" else HALF_DECIBELS), text)


def pool(options: Options, device: str) -> bool:
    options = replace(options, place="a+b+c")
    os.environ["SDNET_KEY"] = KEY
    limits = ["--max-memory", "3500M", "--max-alloc", "1024M"]
    with (
        start_workers(*(Worker(device, name, args=limits) for name in "abc")) as workers,
        Pipeline([worker.address for worker in workers], discover=False) as pipeline,
    ):
        for _ in range(2):
            result, seconds = timed(partial(pipeline.generate, replace(options, prompt=f"{PROMPT} {time.time()}")))
    report = result.statistics
    print(f"     {report['plan']}; {report['splits']}; the second picture took {seconds:.2f} s")
    passed = True
    for name, used in report["workers"].items():
        text = f"{name}: peak {used['peak_bytes'] >> 20} MiB, in {used['types']}; {used['measures']}"
        passed &= say(not any("streamed" in each for each in used["measures"]), text)
    return passed


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=SAMPLING)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="*", choices=("agreement", "pool"), default=["agreement"])
    parser.add_argument("--against", nargs="+", default=["cuda@f32", "cuda@f16"], metavar="PLACES@TYPE")
    parser.add_argument("--pool-device", default="cuda")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    parts, options = made_up(args.family, args.folder)
    small, large = replace(options, width=512, height=512, steps=4), replace(options, width=1024, height=1024)
    noise = torch.randn((1, 16, 64, 64), generator=torch.Generator().manual_seed(SEED))  # in f32 for every type
    expected = theirs(args.family, parts, small, noise)
    parts = {name: torch.nn.Module.to(each, torch.bfloat16) for name, each in parts.items()}
    gc.collect()
    torch.cuda.empty_cache()
    if "agreement" in args.rows:
        print(f"     diffusers in bf16: {psnr(theirs(args.family, parts, small, noise), expected):.1f} dB", flush=True)
    passed = [agreement(small, expected, row) for row in args.against if "agreement" in args.rows]
    if "pool" in args.rows:
        passed.append(pool(large, args.pool_device))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
