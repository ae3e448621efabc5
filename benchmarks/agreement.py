#!/usr/bin/env python3
"""How closely `sdnet generate` matches a reference picture, on each placement and type.

    agreement.py sd15.safetensors reference.png cpu@f32 cpu@bf16 unet=opencl,cpu@f32
    agreement.py sd15.safetensors reference.png cpu,controlnet=opencl@f32 --control NET HINT.png REFERENCE.png

A row is PLACES@TYPE. One that places a ControlNet is drawn with it, and is compared with the second reference.
The references come from diffusers in f32, with Euler on the Karras schedule and the settings below.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

F32_DECIBELS, HALF_DECIBELS = 45, 35


def psnr(a: Image.Image, b: Image.Image) -> float:
    error = np.mean((np.asarray(a.convert("RGB"), np.float64) - np.asarray(b.convert("RGB"), np.float64)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def compare(row: str, args: argparse.Namespace) -> tuple[bool, str]:
    place, _, dtype = row.partition("@")
    controlled = "control" in place
    if controlled and not args.control:
        return False, "needs --control"
    reference = Image.open(args.control[2] if controlled else args.reference)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.png")
        words = [args.prompt, "-m", args.model, "-o", output, "--place", place, "--type", dtype or "auto", "--json"]
        words += ["-W", reference.width, "-H", reference.height, "--steps", args.steps, "--seed", args.seed]
        words += ["--cfg-scale", args.cfg, "--sampling-method", "euler", "--scheduler", "karras", "--no-failover"]
        words += ["--control-net", args.control[0], "--control-image", args.control[1]] if controlled else []
        words += ["-t", args.threads] if args.threads else []
        command = [sys.executable, "-m", "sdnet", "generate", *map(str, words)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=args.timeout, check=False)
        except subprocess.TimeoutExpired:
            return False, f"did not finish in {args.timeout:g} s"
        if done.returncode:
            return False, done.stderr[-600:]
        decibels = psnr(Image.open(output), reference)

    report = json.loads(done.stdout)
    types = {name: sorted(set(worker["types"].values())) for name, worker in report["workers"].items()}
    # A device that lacks the type asked for computes in another, so the bar follows what was used.
    wanted = F32_DECIBELS if all(used == ["f32"] for used in types.values()) else HALF_DECIBELS
    used = ", ".join(f"{name} in {'+'.join(used)}" for name, used in types.items())
    return decibels >= wanted, f"{decibels:5.1f} dB (at least {wanted})  {used}  {report['seconds']:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("reference")
    parser.add_argument("rows", nargs="+", metavar="PLACES@TYPE")
    parser.add_argument("--control", nargs=3, metavar=("NET", "HINT", "REFERENCE"))
    parser.add_argument("--prompt", default="a lighthouse at dusk")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cfg", type=float, default=7)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--jobs", type=int, default=1, help="rows drawn at once")
    parser.add_argument("--threads", type=int, help="for each CPU worker")
    parser.add_argument("--timeout", type=float, help="seconds for each row")
    args = parser.parse_args()

    def show(row: str) -> bool:
        passed, text = compare(row, args)
        print(f"{'ok  ' if passed else 'MISS'} {row:<36} {text}", flush=True)
        return passed

    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(show, args.rows))) else 1


if __name__ == "__main__":
    sys.exit(main())
