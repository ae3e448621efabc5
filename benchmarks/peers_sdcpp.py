"""stable-diffusion.cpp's side of peers.py, through its Python package and with its default settings."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
from stable_diffusion_cpp import StableDiffusion


@contextmanager
def contender(args: argparse.Namespace) -> Iterator[Callable[[str], dict[str, float]]]:
    threads = args.threads or psutil.cpu_count(logical=False)
    files, guidance = {"model_path": args.model}, 7.0
    if args.family != "sd15":
        files = {"diffusion_model_path": args.gguf.format(args.weights.upper()), "llm_path": args.llm}
        files, guidance = files | {"vae_path": args.vae}, 1.0
    model = StableDiffusion(**files, n_threads=threads, vae_decode_only=True, verbose=False)

    def measure(_: str) -> dict[str, float]:
        """It draws only whole pictures, so its step is as it reports it, and its decode is all that follows."""
        steps = args.steps if "picture" in args.rows else 1
        reports: list[tuple[float, float]] = []
        began = time.perf_counter()
        model.generate_image(
            args.prompt,
            width=args.size,
            height=args.size,
            cfg_scale=guidance,
            sample_method="euler",
            sample_steps=steps,
            progress_callback=lambda _step, _steps, seconds: reports.append((seconds, time.perf_counter())),
        )
        ended, (step_seconds, last_step_ended) = time.perf_counter(), reports[-1]
        whole = {"picture": ended - began} if "picture" in args.rows else {}
        return {"step": step_seconds, "decode": ended - last_step_ended, **whole}

    yield measure
