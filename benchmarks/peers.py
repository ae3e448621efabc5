#!/usr/bin/env python3
"""sdnet beside diffusers and stable-diffusion.cpp, in one run.

    peers.py cuda --model sd15.safetensors --json cuda.json
    peers.py cuda --family sdxl --no-compile
    peers.py opencl             on an NVIDIA card, beside diffusers in f32 through CUDA
    peers.py cpu --model sd15.safetensors --types bf16 f32 --rows step decode first --steps 2

step     one guided UNet call; for sdnet, the worker's time with the copies to and from the device
decode   one untiled VAE decode, measured in the same way
picture  a whole warm picture, from the prompt to the pixels; for sdnet, through gRPC (needs --model)
first    `sdnet generate` with empty caches, from start to exit, and the memory of all its processes (needs --model)

Each contender has a process of its own. They get ready side by side, and are then timed in turns, so that noise
treats them alike. Only the rows that need --model read weights: the others make them up. stable-diffusion.cpp takes
part on the CPU if its Python package is installed and there is a --model. With the row picture, sdnet's contender holds
a second worker, so read sdnet's memory from the row first.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

ROWS = ("step", "decode", "picture", "first")
MODULES = {"sdnet": "peers_sdnet", "diffusers": "peers_diffusers", "sdcpp": "peers_sdcpp"}
PROMPT = "a lighthouse at dusk"


def environment(folder: str) -> dict[str, str]:
    """Every cache starts empty."""
    names = ("SDNET_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    return os.environ | {name: str(Path(folder, name)) for name in names} | {"SDNET_INTERFACE": "127.0.0.1"}


class MemoryWatch(threading.Thread):
    """The peak over a process and all that it starts. `private` leaves out mapped files, which the system can drop."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        super().__init__(daemon=True)
        self.process, self.resident, self.private = process, 0, 0
        self.start()

    def run(self) -> None:
        family: list[psutil.Process] = []
        for turn in itertools.count():
            if self.process.poll() is not None:
                return
            with suppress(psutil.Error):
                if turn % 10 == 0:  # listing processes is slow enough to disturb the timings
                    family = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
                samples = [process.memory_info() for process in family]
                self.resident = max(self.resident, sum(sample.rss for sample in samples))
                self.private = max(self.private, sum(sample.rss - getattr(sample, "shared", 0) for sample in samples))
            time.sleep(0.1)

    def figures(self) -> dict[str, int]:
        return {"resident_bytes": self.resident, "private_bytes": self.private}


class Contender:
    """The parent's end of one contender's process. It asks for a row by name, and gets figures as JSON."""

    def __init__(self, name: str, dtype: str, stack: ExitStack) -> None:
        self.name = name
        command = [sys.executable, __file__, *sys.argv[1:], "--contender", name, dtype]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=environment(folder), **pipes))
        self.memory = MemoryWatch(self.process)
        self.samples: dict[str, list[float]] = defaultdict(list)

    def ask(self, row: str = "") -> None:
        """With no row, waits until it is ready. One that has failed says why on standard error, and gives nothing."""
        assert self.process.stdin and self.process.stdout
        if row and self.process.poll() is None:
            print(row, file=self.process.stdin, flush=True)
        for figure, value in json.loads(self.process.stdout.readline() or "{}").items():
            self.samples[figure].append(value)

    def figures(self) -> dict[str, Any]:
        medians = {figure: statistics.median(values) for figure, values in self.samples.items()}
        return medians | self.memory.figures() | {"failed": self.process.poll() is not None, "samples": self.samples}


def serve(args: argparse.Namespace) -> None:
    """A contender's process. Libraries print what they like, so the replies get the real standard output alone."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    name, args.dtype = args.contender
    if args.device == "opencl" and name == "diffusers":  # it has no OpenCL path, so torch's f32 kernels stand in
        args.device, args.dtype, args.no_compile = "cuda", "f32", True
    args.prompt, began = PROMPT, time.perf_counter()
    with importlib.import_module(MODULES[name]).contender(args) as measure:
        print(json.dumps({"ready": time.perf_counter() - began}), file=replies, flush=True)
        for row in sys.stdin:
            print(json.dumps(measure(row.strip())), file=replies, flush=True)


def first_picture(args: argparse.Namespace, dtype: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sdnet", "generate", PROMPT, "-m", args.model, "--place", args.device]
        command += ["--type", dtype, "--steps", args.steps, "-W", args.size, "-H", args.size]
        command += ["-o", Path(folder, "out.png"), *(["-t", args.threads] if args.threads else [])]
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment(folder), stdout=sys.stderr, text=True)
        memory = MemoryWatch(process)
        return {"failed": process.wait() != 0, "first": time.perf_counter() - began, **memory.figures()}


def race(args: argparse.Namespace, dtype: str, names: list[str]) -> dict[str, dict[str, Any]]:
    rows = [row for row in args.rows if row != "first"]
    with ExitStack() as stack:
        contenders = [Contender(name, dtype, stack) for name in names] if rows else []
        for contender in contenders:
            contender.ask()
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.2)
        for row in rows:
            for turn in range(args.turns):
                # stable-diffusion.cpp takes minutes, and one picture gives all its figures.
                for contender in contenders:
                    if contender.name != "sdcpp" or (turn == 0 and row == rows[0]):
                        contender.ask(row)
        results = {contender.name: contender.figures() for contender in contenders}
    if "first" in args.rows:
        results["sdnet generate"] = first_picture(args, dtype)
    return results


def show(title: str, results: dict[str, dict[str, Any]]) -> None:
    print(title)
    own = results.get("sdnet", {})
    for name, figures in results.items():
        cells = ["FAILED"] * figures["failed"]
        for figure, value in figures.items():
            if figure.endswith("_bytes"):
                cells.append(f"{figure.removesuffix('_bytes')} {value / 2**20:,.0f} MiB")
            elif isinstance(value, float):
                ratio = f" ({value / own[figure]:.2f}x sdnet's)" if name != "sdnet" and figure in own else ""
                cells.append(f"{figure} " + (f"{value:.2f} s" if value >= 1 else f"{value * 1000:.2f} ms") + ratio)
        print(f"  {name:15} {', '.join(cells)}", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("device", choices=("cuda", "opencl", "cpu"))
    add("--model", help="an SD 1.5 checkpoint")
    add("--family", choices=("sd15", "sdxl"), default="sd15", help="sdxl has the rows step and decode")
    add("--size", type=int, help="default: 512, or 1024 for sdxl")
    add("--types", nargs="+", choices=("f16", "bf16", "f32"), help="default: f16 on a card, bf16 and f32 on the CPU")
    add("--rows", nargs="+", choices=ROWS, help="default: all that can be run")
    add("--peers", nargs="*", choices=("diffusers", "sdcpp"), help="default: all that can be run")
    add("--steps", type=int, default=20, help="of a whole picture")
    add("--turns", type=int, help="timings of each row (default: 15 on a card, 3 on the CPU)")
    add("--threads", type=int)
    add("--no-compile", action="store_true", help="replay diffusers as a CUDA graph, which saves minutes")
    add("--wait-for", type=Path, metavar="FILE", help="get ready at once, but time nothing until this file exists")
    add("--json", type=Path, metavar="FILE")
    add("--contender", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    cuda, whole = args.device != "cpu", bool(args.model) and args.family == "sd15"
    args.size = args.size or (1024 if args.family == "sdxl" else 512)
    args.types = args.types or (["f16"] if cuda else ["bf16", "f32"])
    args.rows = args.rows or list(ROWS if whole else ROWS[:2])
    args.turns = args.turns or (15 if cuda else 3)
    if args.peers is None:
        has_sdcpp = whole and not cuda and importlib.util.find_spec("stable_diffusion_cpp")
        args.peers = ["diffusers", "sdcpp"] if has_sdcpp else ["diffusers"]
    if not whole and {"picture", "first", "sdcpp"} & {*args.rows, *args.peers}:
        parser.error("picture, first and sdcpp need an SD 1.5 --model")
    return args


def main() -> int:
    args = parse()
    if args.contender:
        serve(args)
        return 0
    report = {}
    for dtype in args.types:
        # stable-diffusion.cpp chooses its own types, so it runs once.
        peers = [name for name in args.peers if name != "sdcpp" or dtype == args.types[0]]
        report[dtype] = race(args, dtype, ["sdnet", *peers])
        show(f"{args.family} at {args.size}x{args.size} on {args.device} in {dtype}", report[dtype])
        if args.json:
            args.json.write_text(json.dumps({"version": 1, "settings": vars(args), "results": report}, default=str))
    return any(figures["failed"] for results in report.values() for figures in results.values())


if __name__ == "__main__":
    sys.exit(main())
