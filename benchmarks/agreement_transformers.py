#!/usr/bin/env python3
"""How closely FLUX.2 klein 4B or Z-Image matches diffusers: the picture, the encoder's states and the first step.

    agreement_transformers.py klein.gguf qwen3.gguf vae.safetensors cpu@f32 cpu@bf16 opencl@f16

A row is PLACES@TYPE. The reference is diffusers in f32. A half type may be 3 dB below diffusers in that type.
"""

from __future__ import annotations

import argparse
import copy
import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from agreement import psnr
from diffusers_transformers import load_encoder, load_pipeline
from PIL import Image

from sdnet import Options, Pipeline
from sdnet.cluster import Session
from sdnet.families.dit.encoder import STATE_SCALE
from sdnet.runs import Phase, PhaseKind

F32_DECIBELS, HALF_MARGIN = 55, 3
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
PROMPT, SEED = "a lighthouse at dusk", 42


class Drawn(NamedTuple):
    picture: Image.Image
    states: np.ndarray  # (tokens, channels)
    step: np.ndarray  # (cells, channels)

    def decibels(self, exact: Drawn) -> list[float]:
        pairs = ((self.states[: len(exact.states)], exact.states), (self.step, exact.step))
        return [psnr(self.picture, exact.picture), *(20 * np.log10(_norm(b) / _norm(a - b)) for a, b in pairs)]


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


class WideProducts(torch.overrides.TorchFunctionMode):
    """Sums f16 products in f32, as a card does. A processor without f16 arithmetic would take hours."""

    def __torch_function__(self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in ("linear", "conv2d") or args[0].dtype != torch.float16:
            return function(*args, **kwargs or {})
        return function(*(each.float() if torch.is_tensor(each) else each for each in args), **kwargs or {}).half()


def theirs(args: argparse.Namespace, dtypes: list[str]) -> dict[str, Drawn]:
    """The encoder and the rest are held in turn, to fit in 24 GB."""
    pipeline, states, drawn = load_pipeline(args.denoiser, args.vae, args.device), {}, {}
    is_klein, wide = hasattr(pipeline.config, "is_distilled"), WideProducts if args.device == "cpu" else nullcontext
    pipeline.text_encoder = load_encoder(args.llm, args.device)
    for dtype in dtypes:  # f32 comes first, and each half type is rounded from the one before it
        pipeline.text_encoder.to(TYPES[dtype])
        with wide():
            states[dtype] = pipeline.encode_prompt(PROMPT, device=args.device)[0]
    pipeline.text_encoder = None
    for dtype in dtypes:
        own, outputs = copy.deepcopy(pipeline).to(dtype=TYPES[dtype]), []
        own.transformer.register_forward_hook(lambda _, __, result, outputs=outputs: outputs.append(result[0][0]))
        noise = (128, args.size // 16, args.size // 16) if is_klein else (16, args.size // 8, args.size // 8)
        latents = torch.randn((1, *noise), generator=torch.Generator().manual_seed(SEED))  # in f32 for every type
        call = {"width": args.size, "height": args.size, "num_inference_steps": args.steps, "latents": latents}
        with wide():
            picture = own(prompt_embeds=states[dtype], guidance_scale=int(is_klein), **call).images[0]
        step = outputs[0] if is_klein else -outputs[0].flatten(1).T
        drawn[dtype] = Drawn(picture, *(each.float().cpu().numpy() for each in (states[dtype][0], step)))
    return drawn


def ours(args: argparse.Namespace, place: str, dtype: str) -> tuple[Drawn, set[str]]:
    """With the types that the workers used."""
    first: dict[PhaseKind, np.ndarray] = {}
    run = Session.run

    def noting(session: Session, phase: Phase, *arguments: Any) -> Any:
        as_arrays = phase._replace(runs=tuple(each._replace(is_opaque=False) for each in phase.runs))
        outputs = run(session, as_arrays, *arguments)
        [values] = outputs.values()
        first.setdefault(phase.stage, values.reshape(-1, values.shape[-1]).astype(np.float32))
        return outputs

    files = {"diffusion_model": args.denoiser, "llm": args.llm, "vae": args.vae}
    sizes = {"width": args.size, "height": args.size, "steps": args.steps}
    with Pipeline(discover=False) as pipeline, mock.patch.object(Session, "run", noting):
        result = pipeline.generate(Options(prompt=PROMPT, seed=SEED, place=place, type=dtype, **files, **sizes))
    used = {each for worker in result.statistics["workers"].values() for each in worker["types"].values()}
    return Drawn(result.image, first[PhaseKind.TEXT] * STATE_SCALE, first[PhaseKind.SAMPLING]), used


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("denoiser", "llm", "vae"):
        parser.add_argument(name)
    parser.add_argument("rows", nargs="+", metavar="PLACES@TYPE")
    parser.add_argument("--device", default="cpu", help="diffusers'")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--reference", help="a picture from elsewhere, to compare the f32 rows with too")
    args = parser.parse_args()

    rows, passed = [row.rpartition("@")[::2] for row in args.rows], True
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        drawn = theirs(args, [dtype for dtype in ("f32", "f16", "bf16") if dtype in ("f32", *(t for _, t in rows))])
    gc.collect()
    torch.cuda.empty_cache()
    for place, dtype in rows:
        own, used = ours(args, place, dtype)
        got = own.decibels(drawn["f32"])
        peer = None if dtype == "f32" else drawn[dtype].decibels(drawn["f32"])
        ok = used == {dtype} and all(np.array(got) >= (np.array(peer) - HALF_MARGIN if peer else F32_DECIBELS))
        beside = "; diffusers {:.1f}, {:.1f}, {:.1f}".format(*peer) if peer else ""
        figures = "picture {:.1f} dB, states {:.1f}, step {:.1f}".format(*got)
        print(f"{'ok  ' if ok else 'MISS'} {place} in {'+'.join(used)}: {figures}{beside}", flush=True)
        if args.reference and dtype == "f32":
            print(f"     {psnr(own.picture, Image.open(args.reference)):.1f} dB against {args.reference}", flush=True)
        passed &= ok
    return not passed


if __name__ == "__main__":
    sys.exit(main())
