#!/usr/bin/env python3
"""What a quantised transformer takes: on a small device, on the wire, on the worker's disk and on the coordinator.

    memory_transformers.py klein.gguf qwen3.gguf vae.safetensors --max-memory 2800M
    memory_transformers.py z-image.gguf qwen3.gguf vae.safetensors --max-memory 4000M --overflow

The worker is served, starts with an empty cache, and has a 1024M buffer limit. --overflow then scales Z-Image's weights
until f16 overflows, and times that against the plain weights in a graph that scales nothing. Linux only.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from agreement import HALF_DECIBELS, psnr
from memory import mib, private_bytes_of

from sdnet import Events, Options, Pipeline, Result
from sdnet.families import Model, load_model
from sdnet.pipeline.model_cache import ModelCache
from sdnet_proto.graph import Builder
from sdnet_proto.sizes import GIB, MIB, parse_size
from support.workers import KEY, Worker

# As in the published model, the SwiGLU product and both outputs go far beyond f16's 65,504.
OVERFLOWING = {".gate.weight": 2.0**8, ".up.weight": 2.0**8, ".down.weight": 2.0**2, ".out.weight": 2.0**18}


class Warnings(Events, list[str]):
    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        if warning:
            self.append(text)


def say(passed: bool, text: str) -> bool:
    print(f"{'ok  ' if passed else 'MISS'} {text}", flush=True)
    return passed


def on_a_small_device(args: argparse.Namespace) -> bool:
    limits = ["--max-memory", args.max_memory, "--max-alloc", "1024M"]
    files = (args.denoiser, args.llm, args.vae)
    with Worker(args.device, "small", args=limits) as worker, tempfile.TemporaryDirectory() as home:
        words = ["a lighthouse at dusk", "--diffusion-model", args.denoiser, "--llm", args.llm, "--vae", args.vae]
        words += ["-W", args.size, "-H", args.size, "--steps", args.steps, "-o", f"{home}/out.png", "--json"]
        command = [sys.executable, "-m", "sdnet", "generate", *map(str, words), "--place", worker.address]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env={**os.environ, "SDNET_KEY": KEY, "SDNET_HOME": home}
        ) as run:
            own = 0
            while run.poll() is None:
                own = max(own, private_bytes_of(run.pid))
                time.sleep(0.02)
            report = json.loads(run.communicate()[0])
        cached, converted = (sum(file.stat().st_size for file in Path(top).rglob("*")) for top in (worker.cache, home))
    [used] = report["workers"].values()
    size = sum(map(os.path.getsize, files))
    fits = used["peak_bytes"] <= parse_size(args.max_memory) and used["largest_buffer_bytes"] <= GIB
    memory = f"peak {mib(used['peak_bytes'])}, largest buffer {mib(used['largest_buffer_bytes'])}, in {used['types']}"
    shares = report["bytes_sent"] / size, (cached + converted) / size
    return all(
        [
            say(fits and not any("streamed" in each for each in used["measures"]), f"{memory}; {used['measures']}"),
            say(max(shares) <= 1.05, "sent {:.2f}x and cached {:.2f}x the files' sizes (at most 1.05)".format(*shares)),
            say(0 < own <= 500 * MIB, f"the coordinator took {mib(own)} beyond mapped files (at most 500)"),
        ]
    )


def overflowing(args: argparse.Namespace) -> bool:
    plain = load_model(diffusion_model=args.denoiser, llm=args.llm, vae=args.vae)
    weights = {
        name: next((weight.scale(factor) for end, factor in OVERFLOWING.items() if name.endswith(end)), weight)
        for name, weight in plain.denoiser.weights.items()
    }
    large = replace(plain, denoiser=replace(plain.denoiser, weights=weights))
    options = Options(
        prompt="a lighthouse at dusk", width=args.size, height=args.size, steps=args.steps, place=args.device
    )

    warnings = Warnings()

    def draw(model: Model, dtype: str) -> Result:
        with mock.patch.object(ModelCache, "model", lambda *_: model):
            return pipeline.generate(replace(options, type=dtype), warnings)

    with Pipeline(discover=False) as pipeline:
        with mock.patch.object(Builder, "headroom", lambda _, x, factor: x):
            draw(plain, "f16")
        exact, scaled = draw(large, "f32"), draw(large, "f16")
        rounds = [[draw(model, "f16").step_seconds[-1] for model in (plain, large)] for _ in range(3)]
    [used] = scaled.statistics["workers"].values()
    decibels = psnr(scaled.image, exact.image)
    before, after = map(statistics.median, zip(*rounds, strict=True))
    text = f"overflowing weights in {used['types']['unet']}: {decibels:.1f} dB against f32; a step takes "
    text += f"{after * 1e3:.0f} ms against {before * 1e3:.0f} ({after / before:.2f}x; at most 1.15)"
    in_f16 = used["types"]["unet"] == "f16" and not warnings
    return say(in_f16 and decibels >= HALF_DECIBELS and after <= 1.15 * before, "; ".join([text, *warnings]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("denoiser", "llm", "vae"):
        parser.add_argument(name)
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--max-memory", help="without it, only --overflow is run")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--overflow", action="store_true")
    args = parser.parse_args()
    rows = ((on_a_small_device, args.max_memory), (overflowing, args.overflow))
    return not all([row(args) for row, wanted in rows if wanted])  # noqa: C419 (each row is run)


if __name__ == "__main__":
    sys.exit(main())
