#!/usr/bin/env python3
"""SDXL with FaceID Plus v2 and a ControlNet on a small card: the memory, the time, and the agreement with diffusers.

    faceid.py FOLDER photo.jpg --face-detector yunet.onnx union plain union@4G
    faceid.py FOLDER photo.jpg --face-detector yunet.onnx union --place cpu --shallow -W 256 -H 256 --steps 2

A row is `union` (ProMax) or `plain`, for the ControlNet. With @SIZE, it runs in a cgroup of that size, with cold files,
which needs root. Each row is one `sdnet generate` in f32. FOLDER gets 15 GB of full-size files with random weights.
Linux only.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from agreement import F32_DECIBELS, psnr
from memory import private_bytes_of
from PIL import Image

from sdnet_proto.sizes import MIB, parse_size

PROMPT, NEGATIVE, SEED, GUIDANCE = "a woman in a garden", "blurry", 42, 5
ADAPTER = "ip-adapter-faceid-plusv2_sdxl.bin"
HOST_BYTES = 4e9


def in_own_process(function: Callable[..., None], *arguments: Any) -> None:
    """This process never imports torch, so it takes none of the card's memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def write_files(args: argparse.Namespace) -> None:
    import faceid_files

    faceid_files.write_all(args.folder, ADAPTER, args.shallow, args.device, (args.width, args.height))


def diffusers_parts(args: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    """Return SDXL's networks in f32 with the adapter loaded, as a pipeline's arguments, and the face's embeddings."""
    import diffusers
    import transformers
    from diffusers_pipelines import clip_tokenizer

    from sdnet.vision.detectors import load_detector
    from support import ip_adapters

    folder = args.folder
    photo = Image.open(args.photo).convert("RGB")
    landmarks = max(load_detector(args.face_detector).detect(photo), key=lambda face: face.area).landmarks
    identity = ip_adapters.their_identity(folder / "arcface.onnx", photo, landmarks)
    crop = Image.fromarray(ip_adapters.their_crop(photo, landmarks, 256))
    load = partial(load_part, args)
    parts = {
        "unet": load(diffusers.UNet2DConditionModel, "sdxl/unet"),
        "vae": load(diffusers.AutoencoderKL, "sdxl/vae"),
        "text_encoder": load(transformers.CLIPTextModel, "sdxl/text_encoder"),
        "text_encoder_2": load(transformers.CLIPTextModelWithProjection, "sdxl/text_encoder_2"),
        "tokenizer": clip_tokenizer("<|endoftext|>"),
        "tokenizer_2": clip_tokenizer("!"),
        "scheduler": diffusers.EulerDiscreteScheduler(1000, 0.00085, 0.012, "scaled_linear", use_karras_sigmas=True),
        "image_encoder": load(transformers.CLIPVisionModelWithProjection, "image_encoder"),
        "feature_extractor": ip_adapters.their_processor(ip_adapters.VIT_H),
        "add_watermarker": False,
    }
    adapted = diffusers.StableDiffusionXLPipeline(**parts)
    adapted.load_ip_adapter(str(folder), "", ADAPTER, image_encoder_folder=None)
    return parts, ip_adapters.their_embeddings(adapted, 0, [identity], [crop])


def load_part(args: argparse.Namespace, kind: Any, part: str) -> Any:
    return kind.from_pretrained(args.folder / part).to(args.device).float()


def draw_references(args: argparse.Namespace, nets: list[str]) -> None:
    """Also draws the first without the adapter's attention, to show how much the comparison can see."""
    import diffusers
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    folder = args.folder
    load = partial(load_part, args)
    parts, embeddings = diffusers_parts(args)
    hint = Image.open(folder / "hint.png")

    for net, strength in [*((each, 1) for each in nets), (nets[0], 0)]:
        if net == "union":
            controlnet = load(diffusers.ControlNetUnionModel, net)
            pipeline = diffusers.StableDiffusionXLControlNetUnionPipeline(**parts, controlnet=controlnet)
            control = {"control_image": [hint], "control_mode": [1]}  # depth
        else:
            controlnet = load(diffusers.ControlNetModel, net)
            pipeline = diffusers.StableDiffusionXLControlNetPipeline(**parts, controlnet=controlnet)
            control = {"image": hint}
        pipeline.set_progress_bar_config(disable=True)
        pipeline.set_ip_adapter_scale(strength)
        pipeline(
            PROMPT,
            negative_prompt=NEGATIVE,
            width=args.width,
            height=args.height,
            num_inference_steps=args.steps,
            guidance_scale=GUIDANCE,
            generator=torch.Generator().manual_seed(SEED),
            ip_adapter_image_embeds=[embeddings],
            **control,
        ).images[0].save(folder / f"diffusers-{net}-{strength}.png")
    if args.device == "cuda":
        print(f"diffusers held up to {torch.cuda.max_memory_reserved() / MIB:,.0f} MiB on the card", flush=True)


@contextmanager
def cgroup(size: str, folder: Path) -> Iterator[Path]:
    """The files leave the page cache first, because a page counts for the cgroup that read it."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    group = Path(f"/sys/fs/cgroup/sdnet-benchmark-{os.getpid()}")
    group.mkdir()
    try:
        (group / "memory.max").write_text(str(parse_size(size)))
        yield group
    finally:
        with suppress(OSError):
            group.rmdir()


def host_bytes(root: psutil.Process) -> dict[str, int]:
    """Of a process and all that it has started."""
    totals = dict.fromkeys(("private", "pss", "rss"), 0)
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                totals["private"] += private_bytes_of(process.pid)
                totals["pss"] += memory.pss
                totals["rss"] += memory.rss
    return totals


@contextmanager
def card_samples(device: str) -> Iterator[list[int]]:
    """The list is filled at the end, with the MiB in use on the whole card at every tenth of a second."""
    samples = [0]
    if device != "cuda":
        yield samples
        return
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield samples
        finally:
            watcher.terminate()
            samples += map(int, watcher.communicate()[0].split())


def measure(row: str, args: argparse.Namespace, group: Path | None = None) -> bool:
    folder = args.folder
    net = row.partition("@")[0]
    words = [PROMPT, "-n", NEGATIVE, "-m", folder / "sdxl", "-o", folder / f"sdnet-{row}.png", "--json"]
    words += ["-W", args.width, "-H", args.height, "--steps", args.steps, "--seed", SEED, "--cfg-scale", GUIDANCE]
    words += ["--sampling-method", "euler", "--scheduler", "karras", "--place", args.place, "--no-failover"]
    words += ["--type", "f32", "--max-memory", args.max_memory]
    words += ["--ip-adapter", folder / ADAPTER, "--ip-adapter-image", args.photo]
    words += ["--face-detector", args.face_detector, "--face-encoder", folder / "arcface.onnx"]
    words += ["--control-net", folder / net, "--control-image", folder / "hint.png", "--preprocess", "none"]
    words += ["--control-type", "depth"] if net == "union" else []
    command = [sys.executable, "-m", "sdnet", "generate", *map(str, words)]
    if group:
        command = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs"), *command]

    began = time.perf_counter()
    samples = []
    with card_samples(args.device) as card, (folder / "report.json").open("w") as output:
        process = psutil.Popen(command, stdout=output, env=os.environ | {"SDNET_KEEP_WARM": "0"})
        while process.poll() is None:
            samples.append(host_bytes(process))
            time.sleep(0.1)
    seconds = time.perf_counter() - began
    private, pss, rss = (max(each[kind] for each in samples) for kind in ("private", "pss", "rss"))
    print(f"{row}: host {private / 1e9:.2f} GB anonymous, shared and pinned (at most {HOST_BYTES / 1e9:g})")
    print(f"{row}: with mapped files, PSS {pss / 1e9:.2f} GB and RSS {rss / 1e9:.2f} GB")
    if process.returncode:
        print(f"{row}: sdnet ended with {process.returncode}", flush=True)
        return False

    report = json.loads((folder / "report.json").read_text())
    [worker] = report["workers"].values()
    print(f"{row}: peak {worker['peak_bytes'] / MIB:,.0f} MiB in the worker, {max(card):,} MiB by nvidia-smi")
    print(f"{row}: {'; '.join(worker['measures'])}")
    step = sorted(report["step_seconds"])[args.steps // 2]
    print(f"{row}: {seconds:.1f} s for the command, and {step:.3f} s for the median step", flush=True)
    return private <= HOST_BYTES and worker["peak_bytes"] <= parse_size(args.max_memory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photo", help="of a face")
    parser.add_argument("rows", nargs="+", metavar="union|plain[@SIZE]")
    parser.add_argument("--face-detector", required=True, help="YuNet")
    parser.add_argument("--place", default="cuda")
    parser.add_argument("--max-memory", default="5500M")
    parser.add_argument("-W", "--width", type=int, default=832)
    parser.add_argument("-H", "--height", type=int, default=1216)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--shallow", action="store_true", help="networks with few layers, for a trial run")
    args = parser.parse_args()
    args.device = "cuda" if args.place == "cuda" else "cpu"

    in_own_process(write_files, args)
    passed = True
    for row in args.rows:
        if size := row.partition("@")[2]:
            with cgroup(size, args.folder) as group:
                passed &= measure(row, args, group)
        else:
            passed &= measure(row, args)

    nets = list(dict.fromkeys(row.partition("@")[0] for row in args.rows))
    in_own_process(draw_references, args, nets)
    for row in args.rows:
        paths = (args.folder / f"sdnet-{row}.png", args.folder / f"diffusers-{row.partition('@')[0]}-1.png")
        decibels = psnr(*map(Image.open, paths)) if paths[0].exists() else -math.inf
        print(f"{row}: {decibels:.1f} dB against diffusers in f32 (at least {F32_DECIBELS})")
        passed &= decibels >= F32_DECIBELS
    pictures = (Image.open(args.folder / f"diffusers-{nets[0]}-{strength}.png") for strength in (0, 1))
    print(f"diffusers' picture with the adapter at strength 0 is {psnr(*pictures):.1f} dB from that")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
