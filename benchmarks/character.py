#!/usr/bin/env python3
"""Times SDXL with FaceID Plus v2 and the ProMax ControlNet beside diffusers, without and with the repair of one face.

    character.py FOLDER photo.jpg --face-detector yunet.onnx
    character.py FOLDER photo.jpg --face-detector yunet.onnx --device cpu --shallow -W 128 -H 128 --steps 4 --turns 1

FOLDER gets the files of faceid.py. A timed picture runs from a new prompt and a ready map to a PIL image. diffusers
runs eagerly with the adapter's LoRA fused. It is given the face's embeddings and the box to repair, and sdnet is not.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from faceid import ADAPTER, GUIDANCE, NEGATIVE, diffusers_parts, load_part, write_files
from PIL import Image
from taking_turns import race

from sdnet import Control, Options, Pipeline
from support.onnx_faces import write_fixed_yolo

FACE = (26, 8, 38, 20)  # in 64ths of the picture's longer side
REPAIR_STRENGTH = 0.4


def diffusers_contenders(args: argparse.Namespace, hint: Image.Image) -> dict[str, Callable[[str], Any]]:
    parts, embeddings = diffusers_parts(args)
    controlnet = load_part(args, diffusers.ControlNetUnionModel, "union")
    drawing = diffusers.StableDiffusionXLControlNetUnionPipeline(**parts, controlnet=controlnet)
    drawing.unet.fuse_lora()
    drawing.unet.unload_lora()
    dtype = torch.float16 if args.device == "cuda" else torch.float32
    drawing.to(dtype=dtype)
    drawing.vae.register_to_config(force_upcast=False)  # as with the usual f16 VAE
    projector = drawing.unet.encoder_hid_proj.image_projection_layers[0]
    projector.clip_embeds = projector.clip_embeds.to(dtype)
    repairing = diffusers.StableDiffusionXLInpaintPipeline(**parts)
    for pipeline in (drawing, repairing):
        pipeline.set_progress_bar_config(disable=True)
    shared = {"negative_prompt": NEGATIVE, "num_inference_steps": args.steps, "guidance_scale": GUIDANCE}
    shared["ip_adapter_image_embeds"] = [embeddings.to(dtype)]
    mask = Image.new("L", hint.size)
    mask.paste(255, [side * max(hint.size) // 64 for side in FACE])

    def draw(prompt: str) -> Image.Image:
        size = {"width": hint.width, "height": hint.height}
        return drawing(prompt, control_image=[hint], control_mode=[1], **size, **shared).images[0]

    def draw_and_repair(prompt: str) -> Image.Image:
        region = {"width": args.face_side, "height": args.face_side, "padding_mask_crop": 32}
        strength = REPAIR_STRENGTH + 1 / args.steps  # sdnet, like A1111, makes one step more than diffusers
        return repairing(prompt, image=draw(prompt), mask_image=mask, strength=strength, **region, **shared).images[0]

    return {"diffusers": draw, "diffusers with the repair": draw_and_repair}


def sdnet_contenders(
    args: argparse.Namespace, hint: Image.Image, pipeline: Pipeline
) -> dict[str, Callable[[str], Any]]:
    folder = args.folder
    plain = Options(
        model=folder / "sdxl",
        negative_prompt=NEGATIVE,
        steps=args.steps,
        cfg_scale=GUIDANCE,
        place=args.device,
        controls=(Control(folder / "union", hint, preprocess="none", type="depth"),),
        ip_adapter=folder / ADAPTER,
        ip_adapter_image=args.photo,
        face_detector=args.face_detector,
        face_encoder=folder / "arcface.onnx",
    )
    repair = {"denoising_strength": REPAIR_STRENGTH, "inpaint_width": args.face_side}
    repaired = plain.updated({"ad_model": write_fixed_yolo(folder / "face.onnx", [FACE]), "extra_ad_args": repair})

    def draw(options: Options, prompt: str) -> Any:
        return pipeline.generate(options.updated({"prompt": prompt}))

    return {"sdnet": partial(draw, plain), "sdnet with the repair": partial(draw, repaired)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", help="of a face")
    parser.add_argument("--face-detector", required=True, help="YuNet")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
    parser.add_argument("-W", "--width", type=int, default=832)
    parser.add_argument("-H", "--height", type=int, default=1216)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--shallow", action="store_true", help="networks with few layers, for a trial run")
    args = parser.parse_args()
    args.face_side = min(1024, max(args.width, args.height))

    write_files(args)
    hint = Image.open(args.folder / "hint.png").convert("RGB")
    with torch.no_grad():
        theirs = diffusers_contenders(args, hint)
        torch.cuda.empty_cache()
        with Pipeline(discover=False) as pipeline:
            race(sdnet_contenders(args, hint, pipeline) | theirs, args.turns)


if __name__ == "__main__":
    main()
