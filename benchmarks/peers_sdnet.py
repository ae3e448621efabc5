"""sdnet's side of peers.py: the public Python API, with its local worker."""

from __future__ import annotations

import argparse
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
from model_files import model_files
from peers_cases import Case, Entrant, new_prompts

from sdnet import Options, Pipeline, runs
from sdnet.families import Model, Prompts, families
from sdnet.remote import WorkerClient
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions
from support.as_phone import AS_PHONE
from support.idle_device import IDLE
from support.workers import KEY, Worker


def made_up(family: str, weights: str = "plain") -> Model:
    [found] = (each for each in families() if family in each.synthetic_names)
    return found.synthetic(family, weights.removeprefix("plain"))


def graph_of(row: str, model: Model, size: int) -> Graph:
    cells = model.latent.cells((size, size))
    prompts = Prompts(next(new_prompts()), None if model.defaults.sampling.cfg_scale == 1 else "")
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


class SdnetSide:
    def __init__(self, entrant: Entrant, case: Case, args: argparse.Namespace, stack: ExitStack) -> None:
        self._entrant = entrant
        self._case = case
        self._rows = args.rows
        self._stack = stack
        self._prompts = new_prompts()
        self._graphs: dict[str, LoadedGraph] = {}
        os.environ["SDNET_KEY"] = KEY
        if entrant.has("no-triton"):
            os.environ["SDNET_TRITON"] = "0"
        self._pipeline = stack.enter_context(Pipeline(discover=False, threads=args.threads))
        # A local worker cannot be given another back end, so these are served ones.
        self._backend = IDLE if entrant.device == "idle" else AS_PHONE if entrant.has("phone") else None
        if "picture" in args.rows:
            is_shared = "sdcpp" in args.peers and entrant.device != "cuda"
            files = model_files(
                entrant.family, args.folder, entrant.weights, blocks=args.blocks, overlapping=not is_shared
            )
            self._options = Options(
                **files,
                place="served" if self._backend else entrant.device,
                type=entrant.dtype,
                width=case.size,
                height=case.size,
                preset="turbo" if entrant.family == "qwen-image" else None,
                steps=case.steps,
                cfg_scale=case.guidance,
                sampling_method="euler",
            )
            self._pipeline.prepare(self._options.updated({"prompt": next(self._prompts)}))  # it hashes the files

    def _served(self, name: str, **how: Any) -> WorkerClient:
        device = self._entrant.device.replace("idle", "cpu")
        worker = self._stack.enter_context(Worker(device, name, **how))
        return self._pipeline.cluster.roster.connect(worker.address)

    def load(self) -> None:
        if self._backend:
            self._worker = self._served("served", settings=self._backend)
        else:
            self._worker = self._pipeline.cluster.roster.local(self._entrant.device)
        if "picture" in self._rows:
            for _ in range(1 if self._worker.device.is_cpu else 2):
                self._picture()
        for row in ("step", "decode"):
            if row in self._rows:
                self._graphs[row] = self._loaded(row, self._worker)
        if "streamed" in self._rows and self._entrant.device == "cuda":
            self._graphs["streamed"] = self._loaded("step", self._served("small", args=["--max-memory", "1G"]))

    def _loaded(self, row: str, worker: WorkerClient) -> LoadedGraph:
        model = made_up(self._entrant.family, self._entrant.weights)
        return LoadedGraph(worker, graph_of(row, model, self._case.size), self._entrant.dtype)

    def measure(self, row: str) -> dict[str, Any]:
        if row == "picture":
            return self._picture() | {"device_bytes": self._worker.status().memory.peak_bytes}
        if row not in self._graphs:
            return {}
        graph = self._graphs[row]
        if row == "streamed":
            nbytes = graph.remote.load().streamed_bytes
            return {row: min(graph.seconds()[0] for _ in range(2)), "on the bus": bus_seconds(nbytes)}
        is_card = not self._worker.device.is_cpu
        if is_card:
            graph.seconds()  # wakes the card from idling, as the step before would
        busy = self._busy_seconds()
        on_worker, round_trip = graph.seconds()
        kernels = {f"{row}'s kernels": self._busy_seconds() - busy} if is_card else {}
        peak = {"device_bytes": self._worker.memory.peak_bytes}
        return {row: on_worker, **kernels, f"{row} through gRPC": round_trip, **peak}

    def _busy_seconds(self) -> float:
        return self._worker.status().busy_seconds

    def _picture(self) -> dict[str, Any]:
        options = self._options.updated({"prompt": next(self._prompts)})
        busy = self._busy_seconds()
        began = time.perf_counter()
        result = self._pipeline.generate(options)
        image = result.image
        whole = time.perf_counter() - began
        stages = {"text": "text", "all steps": "sampling", "decoding": "decode"}
        parts = {part: result.stage_seconds.get(stage, 0.0) for part, stage in stages.items()}
        figures: dict[str, Any] = {"picture": whole, **parts, "the rest": whole - sum(parts.values())}
        if not self._worker.device.is_cpu:
            figures["card idle"] = whole - (self._busy_seconds() - busy)
        if "step" not in self._rows:
            figures["step"] = parts["all steps"] / self._case.steps
        workers = result.statistics["workers"].values()
        figures["in"] = "+".join(sorted({each for worker in workers for each in worker["types"].values()}))
        # Either of these would make the time differ from a user's.
        doubts = [each for worker in workers for each in worker["measures"]]
        if self._entrant.device != "idle" and np.ptp(np.asarray(image.convert("L"))) == 0:
            doubts.append("the picture is flat")
        return figures | ({"BUT": "; ".join(doubts)} if doubts else {})


prepare = SdnetSide
