"""sdnet's side of peers.py: a local worker, reached through gRPC."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np

from sdnet import Options, Pipeline, runs
from sdnet.families import Model, Prompts, families
from sdnet.remote import Roster, WorkerClient
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions
from support.as_phone import AS_PHONE
from support.workers import Worker


def made_up(family: str, weights: str = "plain") -> Model:
    [found] = (each for each in families() if family in each.synthetic_names)
    return found.synthetic(family, weights.removeprefix("plain"))


def graph_of(row: str, model: Model, size: int) -> Graph:
    cells = model.latent.cells((size, size))
    # The sequences of Z-Image and Krea 2 grow with the prompt, and this one makes 128 tokens.
    prompts = Prompts("a " * 110, None) if model.defaults.sampling.cfg_scale == 1 else Prompts("", "")
    run = model.step(model.parse(prompts), *cells, {})[0] if row == "step" else model.latent.decoding(*cells)
    return runs.graph_of(run.blueprint)


class LoadedGraph:
    """A graph that has been loaded and has run, over made-up inputs."""

    def __init__(self, worker: WorkerClient, graph: Graph, dtype: str) -> None:
        rng = np.random.default_rng(0)
        self.inputs = {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}
        self.remote = worker.graph(graph, LoadOptions(dtype))
        for _ in range(1 if worker.device.is_cpu else 5):
            self.seconds()

    def seconds(self) -> tuple[float, float]:
        """On the worker, and there and back."""
        began = time.perf_counter()
        return self.remote.run(self.inputs, "job").seconds, time.perf_counter() - began


def bus_seconds(nbytes: int) -> float:
    """Of one copy from pinned memory to the card."""
    import torch

    source, seconds = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True), []
    target = source.cuda()
    for _ in range(3):
        began = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - began)
    return min(seconds)


@contextmanager
def contender(args: argparse.Namespace) -> Iterator[Callable[[str], dict[str, float]]]:
    with ExitStack() as stack:

        def served(**how: Any) -> WorkerClient:
            return stack.enter_context(stack.enter_context(Worker(args.device, **how)).connect())

        graphs, model = {}, made_up(args.family, args.weights)
        if rows := [row for row in ("step", "decode") if row in args.rows]:
            if "no-triton" in args.limits:
                os.environ["SDNET_TRITON"] = "0"
            if "phone" in args.limits:
                worker = served(settings=AS_PHONE)
            else:
                worker = stack.enter_context(Roster(discover=False, threads=args.threads)).local(args.device)
            graphs = {row: LoadedGraph(worker, graph_of(row, model, args.size), args.dtype) for row in rows}
        if "streamed" in args.rows:
            streamed = LoadedGraph(served(args=["--max-memory", "1G"]), graph_of("step", model, args.size), args.dtype)
        if "picture" in args.rows:
            pipeline = stack.enter_context(Pipeline(discover=False, threads=args.threads))
            settings = {"width": args.size, "height": args.size, "steps": args.steps, "sampling_method": "euler"}
            settings |= {"model": args.model, "place": args.device, "type": args.dtype}
            pipeline.generate(Options(prompt=args.prompt, **settings))

        def measure(row: str) -> dict[str, float]:
            if row == "picture":
                began = time.perf_counter()
                # A new prompt each time, so that the text encoder runs as the peer's does.
                result = pipeline.generate(Options(prompt=f"{args.prompt} {time.time_ns()}", **settings))
                return {"picture": time.perf_counter() - began, "picture's step": float(np.median(result.step_seconds))}
            if row == "streamed":
                nbytes = streamed.remote.load().streamed_bytes
                return {row: min(streamed.seconds()[0] for _ in range(2)), "on the bus": bus_seconds(nbytes)}
            if args.device != "cpu":
                graphs[row].seconds()  # wakes the card from idling, as the step before would
            busy, (on_worker, round_trip) = worker.status().busy_seconds, graphs[row].seconds()
            times = {f"{row}'s kernels": worker.status().busy_seconds - busy} if args.device != "cpu" else {}
            return {
                row: on_worker,
                **times,
                f"{row} through gRPC": round_trip,
                "device_bytes": worker.memory.peak_bytes,
            }

        yield measure
