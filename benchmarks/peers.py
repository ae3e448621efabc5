#!/usr/bin/env python3
"""sdnet beside diffusers and stable-diffusion.cpp, in one run, on full-size models with random weights.

    peers.py cuda --family all --json cuda.json
    peers.py cuda --family sd15 --rows command
    peers.py cuda --family sd15 klein --peers --folder /tmp/kept     # sdnet alone, and quicker the second time
    peers.py cuda --family krea2 --contenders sdnet sdnet:f8e4m3 diffusers::bf16 --rows picture step
    peers.py opencl webgpu --family sd15 klein --sdcpp sd-server
    peers.py cpu --rows step decode
    peers.py idle --family sd15 klein      # sdnet's own share, on a card that only sleeps

picture   a whole warm picture, from a new prompt to a PIL image; for sdnet, through Pipeline and its local worker
step      one call of the denoiser, guided for SD and Anima; for sdnet, the worker's time with the device's copies
decode    one untiled VAE decode, measured in the same way
streamed  sdnet's step under --max-memory 1G, beside the time that its streamed bytes need on the bus (CUDA)
command   `sdnet generate -m FILE PROMPT` from start to exit: first with empty caches, and then repeated

Each contender has a process of its own. They get ready side by side, and are then timed in turns, so that noise
treats them alike. Beside OpenCL and WebGPU, stable-diffusion.cpp runs on Vulkan. It reports its own times.

A contender is NAME:WEIGHTS:SETTING+SETTING, and only the name is needed. Weights are plain, f8e4m3, i8 or a GGUF type
such as q4_0. A setting is a type to compute in, or else phone (only the phone variants) or no-triton for sdnet, and
no-tensor-cores or direct (the UNet's convolutions) for sdcpp.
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
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from model_files import model_files
from peers_cases import CASES, DEVICES, UNETS, Entrant, entrants, new_prompts
from peers_race import Results, environment, note, race

ROWS = ("picture", "step", "decode", "streamed", "command")
REPEATED_COMMANDS = 5


def serve(entrant: Entrant, args: argparse.Namespace) -> None:
    """A contender's process. Libraries print what they like, so the replies get the real standard output alone."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    case = CASES[entrant.family]
    size = args.size or (512 if entrant.device == "cpu" and entrant.family != "sdxl" else case.size)
    case = case._replace(size=size, steps=args.steps or case.steps)
    with ExitStack() as stack:
        began = time.perf_counter()
        side = importlib.import_module(f"peers_{entrant.name}").prepare(entrant, case, args, stack)
        print(json.dumps({"preparing": time.perf_counter() - began}), file=replies, flush=True)
        for request in map(str.strip, sys.stdin):
            began = time.perf_counter()
            if request == "load":
                side.load()
                figures = {"loading": time.perf_counter() - began}
            else:
                figures = side.measure(request)
            print(json.dumps(figures), file=replies, flush=True)


def time_command(family: str, device: str, args: argparse.Namespace) -> Results:
    """It gets only the flags that it needs. On CUDA, which sdnet chooses by itself, those are the files."""
    weights = "plain" if family in UNETS else "q4_0"
    options: dict[str, Any] = model_files(family, args.folder, weights, blocks=args.blocks)
    options |= {"place": device != "cuda" and device, "threads": args.threads}
    options |= {"steps": args.steps, "width": args.size, "height": args.size}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    with tempfile.TemporaryDirectory() as folder:
        own = environment(Path(folder, "home"), Path(folder))

        def run(*words: str) -> tuple[float, bool]:
            began = time.perf_counter()
            command = [sys.executable, "-m", "sdnet", *words]
            status = subprocess.run(command, env=own, cwd=folder, stdout=sys.stderr, check=False).returncode
            return time.perf_counter() - began, status != 0

        try:
            prompts = itertools.islice(new_prompts(), 1 + (args.turns or REPEATED_COMMANDS))
            seconds, failures = zip(*(run("generate", *flags, prompt) for prompt in prompts), strict=True)
        finally:
            stopping, is_left_running = run("stop")
    figures = {"first": seconds[0], "second": seconds[1], "repeated": statistics.median(seconds[1:]), "stop": stopping}
    figures |= {"failed": any(failures) or is_left_running, "samples": {"command": seconds}}
    return {Entrant(family, device, "command", weights, ""): figures}


def cell(figure: str, value: Any) -> str:
    if figure.endswith("_bytes"):
        return f"{figure.removesuffix('_bytes')} {value / 2**20:,.0f} MiB"
    if isinstance(value, str):
        return f"{figure} {value}"
    return f"{figure} {value:.2f} s" if value >= 10 else f"{figure} {value * 1000:.{1 if value > 0.02 else 2}f} ms"


def ratios(entrant: Entrant, results: Results) -> dict[str, float]:
    """sdnet's times over its peers'. A peer may have a second figure for a row, such as "picture with ..."."""
    own = results[entrant]
    return {
        f"{figure} of {peer}": own[row] / value
        for peer, figures in results.items()
        if peer.is_peer_of(entrant)
        for figure, value in figures.items()
        if (row := figure.partition(" with ")[0]) in ROWS and row in own and value
    }


def show(results: Results) -> None:
    print(next(iter(results)).family)
    for entrant, figures in results.items():
        in_order = sorted(figures.items(), key=lambda item: item[0] in ("preparing", "loading"))
        cells = [cell(figure, value) for figure, value in in_order if figure not in ("failed", "samples")]
        print(f"  {entrant}: {'FAILED, ' if figures['failed'] else ''}{', '.join(cells)}")
        for against, ratio in ratios(entrant, results).items():
            print(f"      {ratio:.2f}x the {against}")
    sys.stdout.flush()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("devices", nargs="+", choices=DEVICES)
    add("--family", dest="families", nargs="+", choices=(*CASES, "all"), default=["sd15"])
    add("--rows", nargs="+", choices=ROWS, default=["picture"])
    add("--peers", nargs="*", choices=("diffusers", "sdcpp"), help="default: all that can be run")
    add("--contenders", nargs="+", help="in place of the usual ones")
    add("--sdcpp", metavar="PROGRAM", help="stable-diffusion.cpp's sd-server, built for Vulkan or for the processor")
    add("--size", type=int, help="default: 512 for sd15, and for transformers on the CPU; otherwise 1024")
    add("--steps", type=int, help="of a whole picture (default: the family's)")
    add("--blocks", type=int, help="so many blocks of each kind, and a narrow encoder, for a quick check")
    add("--turns", type=int, help="timings of each row (default: 3, and up to 15 where they are quick)")
    add("--threads", type=int)
    add("--no-compile", action="store_true", help="leave diffusers eager, with UNets as CUDA graphs, to save minutes")
    add("--patience", type=float, metavar="SECONDS", help="before one is late (default: 180, or an hour on the CPU)")
    add("--folder", type=Path, help="keep model files and caches here for the next run (default: a temporary one)")
    add("--wait-for", type=Path, metavar="FILE", help="get ready at once, but time nothing until this file exists")
    add("--json", type=Path, metavar="FILE")
    add("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.families = list(CASES) if "all" in args.families else args.families
    args.patience = args.patience or (3600 if "cpu" in args.devices else 180)
    if args.peers is None:
        args.peers = ["diffusers", "sdcpp"] if args.sdcpp else ["diffusers"]
    if "sdcpp" in args.peers and not args.sdcpp:
        parser.error("stable-diffusion.cpp needs --sdcpp")
    if "command" in args.rows and "idle" in args.devices:
        parser.error("the row command needs a real device")
    try:
        pairs = itertools.product(args.families, args.devices)
        named = dict.fromkeys(each for pair in pairs for each in entrants(*pair, args.contenders))
    except ValueError as problem:
        parser.error(str(problem))
    args.entrants = [each for each in named if each.name in ("sdnet", *args.peers)]
    return args


def all_results(args: argparse.Namespace) -> Iterator[Results]:
    if rows := [row for row in args.rows if row != "command"]:
        yield from race(args.entrants, rows, args)
    if "command" in args.rows:
        for family, device in itertools.product(args.families, args.devices):
            yield time_command(family, device, args)


def main() -> int:
    args = parse()
    if args.contender:
        serve(Entrant(*json.loads(args.contender)), args)
        return 0
    report: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        args.folder = (args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        for results in stack.enter_context(closing(all_results(args))):
            show(results)
            for entrant, figures in results.items():
                report.setdefault(entrant.family, {})[str(entrant)] = figures | {"ratios": ratios(entrant, results)}
            if args.json:
                args.json.write_text(json.dumps({"version": 2, "settings": vars(args), "results": report}, default=str))
    note("done")
    return not report or any(figures["failed"] for results in report.values() for figures in results.values())


if __name__ == "__main__":
    sys.exit(main())
