#!/usr/bin/env python3
"""From nothing to a picture in three invented households: `sdnet pull klein`, and then `sdnet generate -m klein`.

    households.py --device cuda,opencl,webgpu      the card's, the phones' and the tab's device
    households.py --plan-only klein krea2 anima    only what each household would choose
    households.py --depth 0.2 --size 256           fewer blocks, and budgets in proportion

A hub on loopback serves full-size files of random weights at the catalogue's addresses. The workers are real, with the
budgets of the devices that they stand for, and start with empty caches. The tab is a WebGPU worker with a tab's limits.
It needs about 50 GB of disk with the households side by side, and 25 GB with --in-turn.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.families.dit import encoder
from sdnet_proto.sizes import format_size
from support import made_up_files
from support.hub import LocalHub
from support.workers import KEY, Worker, start_workers

ENCODER_WIDTHS = {"klein": 2560, "krea2": 2560, "anima": 1024}


class HouseholdDevice(NamedTuple):
    name: str
    role: str  # card, phone, tab or processor
    mebibytes: int  # its budget, which is what the system and other programs leave
    largest_buffer: str = ""


HOUSEHOLDS = {
    "one 6 GB card": [HouseholdDevice("card", "card", 5400)],
    "three 4 GB phones": [HouseholdDevice(f"phone{number}", "phone", 2000, "1024M") for number in (1, 2, 3)],
    "a 16 GB laptop with a tab": [
        HouseholdDevice("laptop", "processor", 11000),
        HouseholdDevice("tab", "tab", 4096, "1024M"),
    ],
}


def publish(hub: LocalHub, name: str, args: argparse.Namespace) -> None:
    changes = {}
    if args.depth < 1:
        changes = {"double_blocks": max(1, round(5 * args.depth)), "single_blocks": max(1, round(20 * args.depth))}
    text = encoder.PUBLISHED[ENCODER_WIDTHS[name]]
    text = replace(text, hidden=max(256, round(text.hidden * args.depth / 256) * 256))
    if args.depth < 1:  # klein reads the encoder's 27th layer, so the encoder gets narrower and not shallower
        text = replace(text, heads=8)
    vae = made_up_files.flux2_vae_shapes() if name == "klein" else wan_vae_shapes()
    denoiser = made_up_files.denoiser_shapes(name, **changes)
    repositories = made_up_files.repositories_of(name, denoiser, made_up_files.encoder_shapes(text), vae)
    files = made_up_files.publish(hub, repositories)
    if args.plan_only:  # nothing is downloaded, so the hashes need not be true
        for file_name, file in files.items():
            file.sha256 = hashlib.sha256(file_name.encode()).hexdigest()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda file: file.sha256, files.values()))


def wan_vae_shapes() -> dict[str, tuple[int, ...]]:
    import diffusers
    import torch

    with torch.device("meta"):
        return {name: tuple(value.shape) for name, value in diffusers.AutoencoderKLQwenImage().state_dict().items()}


def worker_for(device: HouseholdDevice, args: argparse.Namespace) -> Worker:
    kinds = dict(zip(("card", "phone", "tab"), (args.device.split(",") * 3)[:3], strict=True), processor="cpu")
    limits = ["--max-memory", f"{round(device.mebibytes * args.depth)}M"]
    limits += ["--max-alloc", device.largest_buffer] if device.largest_buffer else []
    limits += ["-t", str(min(8, os.cpu_count() or 1))] if device.role == "processor" else []
    return Worker(kinds[device.role], device.name, args=limits)


def household(title: str, hub: LocalHub, args: argparse.Namespace) -> bool:
    workers = [worker_for(device, args) for device in HOUSEHOLDS[title]]
    with start_workers(*workers), tempfile.TemporaryDirectory() as home:
        env = {**os.environ, **hub.environment(), "SDNET_KEY": KEY, "SDNET_HOME": home, "HF_HOME": f"{home}/hf"}
        env |= {"SDNET_INTERFACE": "127.0.0.1", "HF_HUB_OFFLINE": "", "HF_TOKEN": ""}

        def sdnet(*words: str) -> tuple[dict[str, Any], float]:
            command = [sys.executable, "-m", "sdnet", *words, "--json"]
            command += ["--worker", ",".join(worker.address for worker in workers)]
            command += ["-W", args.size, "-H", args.size] if args.size else []
            began = time.perf_counter()
            done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"sdnet {' '.join(words)} failed:\n{done.stderr[-2000:]}")
            return json.loads(done.stdout), time.perf_counter() - began

        passed = True
        for name in args.plan_only or ["klein"]:
            lines = []
            try:
                pulled, seconds = sdnet("pull", name, *(["--dry-run"] if args.plan_only else []))
                lines += [f"pull {name}: {pulled['quant']}, {format_size(pulled['bytes'])}, in {seconds:.0f} s"]
                lines += pulled["reasons"]
                is_right = bool(args.plan_only) or pulled["fits"]
                if not args.plan_only:
                    report, seconds = sdnet("generate", "a lighthouse at dusk", "-m", name)
                    lines.append(f"generate: {report['plan']}, in {seconds:.0f} s")
                    for worker, used in report["workers"].items():
                        memory = f"{format_size(used['peak_bytes'])} of {format_size(used['budget_bytes'])}"
                        lines.append(f"{worker}: peak {memory}, in {used['types']}; {used['measures']}")
                        is_right &= not any("stream" in measure for measure in used["measures"])
                        is_right &= used["peak_bytes"] <= used["budget_bytes"]
            except RuntimeError as error:
                lines.append(str(error))
                is_right = False
            print("\n     ".join([f"{'ok  ' if is_right else 'MISS'} {title}", *lines]), flush=True)
            passed &= is_right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="opencl", help="one for all, or the card's, the phones' and the tab's")
    parser.add_argument("--plan-only", nargs="+", choices=ENCODER_WIDTHS, metavar="NAME")
    parser.add_argument("--depth", type=float, default=1, help="the share of klein's blocks, and of each budget")
    parser.add_argument("--size", help="the picture's side (default: 1024)")
    parser.add_argument("--only", default="", help="a word of one household's title")
    parser.add_argument("--in-turn", action="store_true", help="run one household at a time")
    args = parser.parse_args()
    hub = LocalHub()
    for name in args.plan_only or ["klein"]:
        publish(hub, name, args)
    titles = [title for title in HOUSEHOLDS if args.only in title]
    with ThreadPoolExecutor(1 if args.in_turn else len(titles)) as pool:
        results = list(pool.map(lambda title: household(title, hub, args), titles))
    hub.close()
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
