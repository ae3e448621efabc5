"""sdnet's side of peers.py: a local worker, reached through gRPC."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from sdnet import Options, Pipeline, runs
from sdnet.families import Model, Prompts
from sdnet.families.sd.synthetic import synthetic_model
from sdnet.remote import Roster, WorkerClient
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions


def graph_of(row: str, model: Model, size: int) -> Graph:
    cells = model.latent.cells((size, size))
    run = model.step(model.parse(Prompts("", "")), *cells, {})[0] if row == "step" else model.latent.decoding(*cells)
    return runs.graph_of(run.blueprint)


class WarmGraph:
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


@contextmanager
def contender(args: argparse.Namespace) -> Iterator[Callable[[str], dict[str, float]]]:
    with ExitStack() as stack:
        graphs = {}
        if rows := [row for row in ("step", "decode") if row in args.rows]:
            worker = stack.enter_context(Roster(discover=False, threads=args.threads)).local(args.device)
            model = synthetic_model(args.family)
            graphs = {row: WarmGraph(worker, graph_of(row, model, args.size), args.dtype) for row in rows}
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
            if args.device != "cpu":
                graphs[row].seconds()  # wakes the card from idling, as the step before would
            on_worker, round_trip = graphs[row].seconds()
            return {row: on_worker, f"{row} through gRPC": round_trip, "device_bytes": worker.memory.peak_bytes}

        yield measure
