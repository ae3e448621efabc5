"""For the benchmarks of splits: workers in network namespaces, on limited links with a 4 ms round trip."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet import Options, Pipeline
from sdnet.runs import Phase, Stage, Workload, graph_of
from support import netns
from support.trials import fresh_home, in_namespaces
from support.workers import Worker


class Seat(NamedTuple):
    megabits: int = 1000
    duty: float = 1
    memory: str = ""
    one_core: bool = True


def on_cables(module: str, function: str, seats: Sequence[Seat], *arguments: object) -> Any:
    """Calls `function(hosts, key, seats, *arguments)` on a host whose link is as fast as the best of theirs."""
    os.environ.setdefault("SDNET_PROBE_SECONDS", "0")  # every case then has the same kernels
    links, rate = [netns.cable(seat.megabits) for seat in seats], f"{max(seat.megabits for seat in seats)}mbit"
    with fresh_home():
        return in_namespaces(module, function, links, seats, *arguments, mtu=netns.JUMBO, own_rate=rate)


def workers_on(hosts: Sequence[netns.Host], key: str, seats: Sequence[Seat], cache: str = "") -> list[Worker]:
    """Named a, b, c and so on. With `cache` they share that folder, so that it is filled once."""
    cores, workers = sorted(os.sched_getaffinity(0)), []
    for index, (host, seat) in enumerate(zip(hosts, seats, strict=True)):
        flags = {"--duty": seat.duty, "--max-memory": seat.memory, "--cache-dir": cache, "-t": int(seat.one_core)}
        words = [word for flag in flags.items() if flag[1] for word in flag]
        own = [cores[index % len(cores)]] if seat.one_core else None
        workers.append(Worker("cpu", chr(ord("a") + index), key, words, host, own))
    return workers


def fill(cache: str, options: Options) -> None:
    """Over loopback, since a slow link would take hours."""
    served = Worker("cpu", args=["--cache-dir", cache])
    with fresh_home(), Pipeline(discover=False) as pipeline, served, served.connect() as client:
        for phase in pipeline.prepare(options).workload.phases:
            for run in phase.runs:
                client.graph(graph_of(run.blueprint)).upload()


def steps_alone(pipeline: Pipeline, options: Options, calls: int) -> tuple[Workload, Phase]:
    """A whole text encoder and VAE would dwarf a denoiser that has few of its blocks."""
    workload = pipeline.prepare(options).workload
    [phase] = (each._replace(calls=calls) for each in workload.phases if each.stage == Stage.SAMPLING)
    return replace(workload, phases=(phase,)), phase
