#!/usr/bin/env python3
"""sdnet beside diffusers and stable-diffusion.cpp, in one run.

    peers.py cuda --model sd15.safetensors --json cuda.json
    peers.py cuda --family sdxl --no-compile
    peers.py cuda opencl --family klein z-image sd15 --model sd15.safetensors
    peers.py cpu --model sd15.safetensors --types bf16 f32 --rows step decode first --steps 2
    peers.py cpu --family klein --gguf klein-{}.gguf --llm qwen.gguf --vae vae.safetensors

step      one call of the denoiser, guided for SD and Anima; for sdnet, the worker's time with the device's copies
decode    one untiled VAE decode, measured in the same way
streamed  sdnet's step under --max-memory 1G, beside the time that its streamed bytes need on the bus (CUDA)
picture   a whole warm picture, from the prompt to the pixels; for sdnet, through gRPC (needs --model)
first     `sdnet generate` from start to exit: with empty caches, again, and on a served worker (needs --model)

Each contender has a process of its own. They get ready side by side, and are then timed in turns, so that noise
treats them alike. Only the rows that need --model read weights: the others make them up. Beside OpenCL and WebGPU,
diffusers runs in f32 through CUDA. stable-diffusion.cpp takes part on the CPU if its Python package is installed and
it has files. With the row picture, sdnet's contender holds a second worker, so read sdnet's memory from the
row first.

A contender is NAME:WEIGHTS:TYPE, and for sdnet perhaps :phone (only the phone variants) or :no-triton.
"""

from __future__ import annotations

import argparse
import importlib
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
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.workers import KEY, Worker

ROWS = ("step", "decode", "picture", "first", "streamed")
MODULES = {"sdnet": "peers_sdnet", "diffusers": "peers_diffusers", "sdcpp": "peers_sdcpp"}
PROMPT = "a lighthouse at dusk"
PORTABLE = ("opencl", "webgpu")
TRANSFORMERS = ("klein", "z-image", "krea2", "anima")
TRANSFORMER_CONTENDERS = {
    "cuda": "sdnet:plain:bf16 sdnet:q4_0:bf16 sdnet:q4_k:bf16 sdnet:f8e4m3:auto sdnet:i8:auto sdnet:q4_0:f32:no-triton "
    "diffusers:plain:bf16 diffusers:q4_0:bf16 diffusers:q4_k:bf16",
    "opencl": "sdnet:plain:f16 sdnet:q4_0:f16 sdnet:q4_k:f16 sdnet:q4_0:auto sdnet:q4_k:auto sdnet:q4_0:f16:phone "
    "sdnet:q4_k:f16:phone sdnet:q4_0:auto:phone diffusers:plain:f32",
    "webgpu": "sdnet:q4_0:auto sdnet:q4_0:f16 sdnet:q4_0:auto:phone diffusers:plain:f32",
    "cpu": "sdnet:q4_0:auto sdnet:q4_0:bf16 sdnet:q8_0:auto diffusers:plain:bf16 sdcpp:q4_0:auto sdcpp:q8_0:auto",
}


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

    def __init__(self, name: str, args: argparse.Namespace, stack: ExitStack) -> None:
        self.name = name
        command = [sys.executable, __file__, *sys.argv[1:], "--contender", name, args.device, args.family]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=environment(folder), **pipes))
        self.memory = MemoryWatch(self.process)
        self.samples: dict[str, list[float]] = defaultdict(list)

    def await_ready(self) -> None:
        if not self.samples:
            self.ask()
            print(f"{self.name} is {'ready' if self.samples else 'lost'}", file=sys.stderr, flush=True)

    def ask(self, row: str = "") -> None:
        """One that has failed says why on standard error, and gives nothing."""
        assert self.process.stdin and self.process.stdout
        if row and self.process.poll() is None:
            print(row, file=self.process.stdin, flush=True)
        for figure, value in json.loads(self.process.stdout.readline() or "{}").items():
            self.samples[figure].append(value)

    def figures(self) -> dict[str, Any]:
        medians = {figure: statistics.median(values) for figure, values in self.samples.items()}
        failed = self.process.poll() is not None or not self.samples
        return medians | self.memory.figures() | {"failed": failed, "samples": self.samples}


def serve(args: argparse.Namespace) -> None:
    """A contender's process. Libraries print what they like, so the replies get the real standard output alone."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    name, args.weights, args.dtype, *args.limits = args.contender[0].split(":")
    if args.device in PORTABLE and name == "diffusers":  # it has no such path, so torch's f32 kernels stand in
        args.device, args.dtype, args.no_compile = "cuda", "f32", True
    args.prompt, began = PROMPT, time.perf_counter()
    with importlib.import_module(MODULES[name]).contender(args) as measure:
        print(json.dumps({"ready": time.perf_counter() - began}), file=replies, flush=True)
        for row in sys.stdin:
            print(json.dumps(measure(row.strip())), file=replies, flush=True)


def first_picture(args: argparse.Namespace, dtype: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        program, threads = [sys.executable, "-m", "sdnet"], ["-t", args.threads] if args.threads else []
        model = model_flags(args, "q4_0") if args.family in TRANSFORMERS else ["-m", args.model, "--steps", args.steps]
        command = [*program, "generate", PROMPT, *model, "--type", dtype, *threads]
        command += ["-W", args.size, "-H", args.size, "-o", Path(folder, "out.png")]

        def draw(*flags: object, key: str = "") -> dict[str, Any]:
            began, own = time.perf_counter(), environment(folder) | {"SDNET_KEY": key}
            process = subprocess.Popen(list(map(str, [*command, *flags])), env=own, stdout=sys.stderr, text=True)
            memory = MemoryWatch(process)
            return {"failed": process.wait() != 0, "first": time.perf_counter() - began, **memory.figures()}

        runs = [draw("--place", args.device) for _ in range(2)]
        with Worker(args.device, "served", args=threads) as served:
            runs += [draw("--worker", served.address, "--place", "served", key=KEY) for _ in range(2)]
    return runs[0] | {
        "failed": any(run["failed"] for run in runs),
        "second": runs[1]["first"],
        "served": runs[3]["first"],
    }


def model_flags(args: argparse.Namespace, weights: str) -> list[str]:
    return ["--diffusion-model", args.gguf.format(weights.upper()), "--llm", args.llm, "--vae", args.vae]


def race(args: argparse.Namespace, dtype: str, names: list[str]) -> dict[str, dict[str, Any]]:
    rows = [row for row in args.rows if row != "first"]
    with ExitStack() as stack:
        contenders = []
        for name in names if rows else ():
            contenders.append(Contender(name, args, stack))
            if args.device in PORTABLE:  # its probes need the device to themselves
                contenders[-1].await_ready()
        for contender in contenders:
            contender.await_ready()
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.2)
        for row in rows:
            for turn in range(args.turns):
                # stable-diffusion.cpp takes minutes, and one picture gives all its figures.
                for contender in contenders:
                    if not contender.name.startswith("sdcpp") or (turn == 0 and row == rows[0]):
                        contender.ask(row)
        results = {contender.name: contender.figures() for contender in contenders}
    if "first" in args.rows:
        results["sdnet generate"] = first_picture(args, dtype)
    return results


def show(title: str, results: dict[str, dict[str, Any]]) -> None:
    print(title)
    own = next(iter(results.values()))
    for name, figures in results.items():
        cells = ["FAILED"] if figures["failed"] else []
        for figure, value in figures.items():
            if figure.endswith("_bytes"):
                cells.append(f"{figure.removesuffix('_bytes')} {value / 2**20:,.0f} MiB")
            elif isinstance(value, float):
                ratio = f" ({value / own[figure]:.2f}x the first's)" if figures is not own and figure in own else ""
                cells.append(f"{figure} " + (f"{value:.2f} s" if value >= 1 else f"{value * 1000:.2f} ms") + ratio)
        print(f"  {name:26} {', '.join(cells)}", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("devices", nargs="+", choices=("cuda", "opencl", "webgpu", "cpu"))
    add("--model", help="an SD 1.5 checkpoint")
    add("--family", dest="families", nargs="+", choices=("sd15", "sdxl", *TRANSFORMERS), default=["sd15"])
    add("--gguf", help="a transformer's files, with {} for Q4_0 or Q8_0; for stable-diffusion.cpp and the row first")
    add("--llm", help="their text encoder")
    add("--vae", help="their VAE")
    add("--contenders", nargs="+", help="for a transformer, in place of the usual ones")
    add("--size", type=int, help="default: 512 for sd15 and on the CPU, and otherwise 1024")
    add("--types", nargs="+", choices=("f16", "bf16", "f32"), help="for SD (default: f16, or bf16 and f32 on the CPU)")
    add("--rows", nargs="+", choices=ROWS, help="default: all that can be run")
    add("--peers", nargs="*", choices=("diffusers", "sdcpp"), help="default: all that can be run")
    add("--steps", type=int, default=20, help="of a whole picture")
    add("--turns", type=int, help="timings of each row (default: 15 on a card, 3 on the CPU)")
    add("--threads", type=int)
    add("--no-compile", action="store_true", help="replay diffusers as a CUDA graph, which saves minutes")
    add("--wait-for", type=Path, metavar="FILE", help="get ready at once, but time nothing until this file exists")
    add("--json", type=Path, metavar="FILE")
    add("--contender", nargs=3, help=argparse.SUPPRESS)
    return parser.parse_args()


def settled(given: argparse.Namespace, device: str, family: str) -> argparse.Namespace:
    """With the defaults of one device and family, and without the rows that it lacks the files for."""
    args = argparse.Namespace(**vars(given), device=device, family=family)
    card = device != "cpu"
    whole = bool(args.model) and family == "sd15"
    args.size = args.size or (1024 if family == "sdxl" or (card and family != "sd15") else 512)
    args.turns = args.turns or (15 if card else 3)
    if family in TRANSFORMERS:
        args.types = ["auto"]
        possible = ["step", "first"] if args.gguf and card else ["step"]
    else:
        args.types = args.types or (["f16"] if card else ["bf16", "f32"])
        possible = ["step", "decode"]
        if whole:
            possible += ["picture", "first"]
        if device == "cuda":
            possible.append("streamed")
    args.rows = [row for row in possible if row in (args.rows or ROWS)]
    if args.peers is None:
        has_files = whole or (family in TRANSFORMERS and args.gguf)
        args.peers = ["diffusers"]
        if has_files and not card and find_spec("stable_diffusion_cpp"):
            args.peers.append("sdcpp")
    return args


def contenders(args: argparse.Namespace, dtype: str) -> list[str]:
    if args.family in TRANSFORMERS:
        usual = TRANSFORMER_CONTENDERS[args.device].split()
        return args.contenders or [name for name in usual if name.split(":")[0] in ("sdnet", *args.peers)]
    # stable-diffusion.cpp chooses its own types, so it runs once.
    return [f"{name}:plain:{dtype}" for name in ("sdnet", *args.peers) if name != "sdcpp" or dtype == args.types[0]]


def main() -> int:
    given = parse()
    if given.contender:
        serve(settled(given, *given.contender[1:]))
        return 0
    report = {}
    for args in itertools.starmap(partial(settled, given), itertools.product(given.devices, given.families)):
        for dtype in args.types if args.rows else ():
            title = f"{args.family} at {args.size}x{args.size} on {args.device}"
            if args.family not in TRANSFORMERS:
                title += f" in {dtype}"
            report[title] = race(args, dtype, contenders(args, dtype))
            show(title, report[title])
            if args.json:
                args.json.write_text(json.dumps({"settings": vars(given), "results": report}, default=str))
    return not report or any(figures["failed"] for results in report.values() for figures in results.values())


if __name__ == "__main__":
    sys.exit(main())
