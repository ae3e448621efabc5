"""For the benchmarks of splits: workers in network namespaces, on limited links with a delay."""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet import Options, Pipeline
from sdnet.runs import Phase, PhaseKind, Workload, graph_of
from support import netns
from support.trials import fresh_home, in_namespaces
from support.workers import Worker


class CabledWorker(NamedTuple):
    """How to set up one worker and its link."""

    megabits: int = 1000
    duty: float = 1
    memory: str = ""
    one_core: bool = True
    round_trip: float = 0.004
    shared: bool = False  # with all other such links, as on Wi-Fi


def parser_for(description: str | None, clusters: Collection[str], side: int) -> argparse.ArgumentParser:
    """Return a parser of the model's files, the clusters to time and the picture's size."""
    parser = argparse.ArgumentParser(description=description)
    for name in ("denoiser", "llm", "vae"):
        parser.add_argument(name)
    parser.add_argument("--clusters", nargs="+", default=list(clusters), choices=clusters)
    parser.add_argument("--side", type=int, default=side)
    parser.add_argument("--cache", help="a folder to keep the workers' weights in")
    return parser


def options_of(args: argparse.Namespace) -> Options:
    return Options(diffusion_model=args.denoiser, llm=args.llm, vae=args.vae, width=args.side, height=args.side)


def on_cables(module: str, function: str, cabled: Sequence[CabledWorker], *arguments: object) -> Any:
    """Calls `function(hosts, key, cabled, *arguments)` on a host whose link is as fast as the best of theirs."""
    os.environ.setdefault("SDNET_PROBE_SECONDS", "0")  # every case then has the same kernels
    links = [netns.Wifi(worker.round_trip, 0, 1e6 * worker.megabits, shared=worker.shared) for worker in cabled]
    rate = f"{max(worker.megabits for worker in cabled)}mbit"
    with fresh_home():
        return in_namespaces(module, function, links, cabled, *arguments, mtu=netns.JUMBO, own_rate=rate)


def workers_on(hosts: Sequence[netns.Host], key: str, cabled: Sequence[CabledWorker], cache: str = "") -> list[Worker]:
    """The workers are named a, b, c and so on. With `cache` they share that folder, so that it is filled once."""
    cores = sorted(os.sched_getaffinity(0))
    workers = []
    for index, (host, worker) in enumerate(zip(hosts, cabled, strict=True)):
        words = ["--duty", worker.duty]
        if worker.memory:
            words += ["--max-memory", worker.memory]
        if cache:
            words += ["--cache-dir", cache]
        if worker.one_core:
            words += ["-t", 1]
        own = [cores[index % len(cores)]] if worker.one_core else None
        workers.append(Worker("cpu", chr(ord("a") + index), key, words, host, own))
    return workers


def fill(cache: str, options: Options) -> None:
    """Upload the model's weights to a cache folder over loopback, since a slow link would take hours."""
    served = Worker("cpu", args=["--cache-dir", cache])
    with fresh_home(), Pipeline(discover=False) as pipeline, served, served.connect() as client:
        for phase in pipeline.prepare(options).tasks[0].workload.phases:
            for run in phase.runs:
                client.graph(graph_of(run.blueprint)).upload()


def steps_alone(pipeline: Pipeline, options: Options, calls: int) -> tuple[Workload, Phase]:
    """Return the sampling phase alone, since the text encoder and the VAE would dwarf a denoiser of few blocks."""
    workload = pipeline.prepare(options).tasks[0].workload
    [phase] = (each._replace(calls=calls) for each in workload.phases if each.stage == PhaseKind.SAMPLING)
    return replace(workload, phases=(phase,)), phase
