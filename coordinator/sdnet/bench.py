"""Measures one worker on a step and a decode. The worker makes up the weights, so nothing is uploaded."""

from __future__ import annotations

import statistics
import time
from dataclasses import asdict
from typing import Any

import numpy as np

import sdnet
from sdnet.context import Context
from sdnet.families import Model, Prompts
from sdnet.remote import WorkerClient
from sdnet.runs import graph_of
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.graph import Graph, per_step
from sdnet_proto.reports import LoadOptions

REPORT_VERSION = 1
# Without a count of runs: enough for a steady median on a card, and no more than a phone's owner will wait for.
_FEWEST_RUNS = 2
_MOST_RUNS = 50
_ENOUGH_SECONDS = 3.0


def measure(
    worker: WorkerClient,
    model: Model,
    size: int,
    options: LoadOptions,
    *,
    runs: int | None = None,
    context: Context,
) -> dict[str, Any]:
    """The report, as `sdnet bench --json` prints it. It holds no name or address, so that it can be shared."""
    cells = size // model.latent.downscale
    speed = worker.speed(context)
    is_guided = model.defaults.sampling.cfg_scale != 1
    text = model.parse(Prompts("", "" if is_guided else None))
    step = model.step(text, cells, cells, {})[0]
    decode = model.latent.decoding(cells, cells)
    graphs = {"step": graph_of(step.blueprint), "decode": graph_of(decode.blueprint)}
    report = {
        "version": REPORT_VERSION,
        "sdnet": sdnet.__version__,
        "worker_sdnet": worker.version,
        "device": asdict(worker.device),
        "duty": worker.duty,
        "model": model.label,
        "size": size,
        "rates": asdict(speed),
        "peak_flops_per_second": max(speed.conv_flops, speed.linear_flops, speed.attention_flops),
    }
    for name, graph in graphs.items():
        try:
            report[name] = _measure_graph(worker, graph, options, runs, context)
        except DoesNotFit as error:
            report[name] = {"error": str(error)}
    return report


def _measure_graph(
    worker: WorkerClient, graph: Graph, options: LoadOptions, runs: int | None, context: Context
) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    job = object()
    inputs = {name: rng.standard_normal(op.dims, np.float32) for name, op in graph.inputs.items()}
    remote = worker.graph(graph, options, "bench")
    on_worker: list[float] = []
    round_trips: list[float] = []
    try:
        start = time.perf_counter()
        worker.reset_peak()
        remote.run(inputs, job, context=context)
        first_seconds = time.perf_counter() - start
        loaded = remote.load(context)  # after a run, since an overflow may have widened the type
        while not _enough(round_trips, runs):
            start = time.perf_counter()
            on_worker.append(remote.run(inputs, job, context=context).seconds)
            round_trips.append(time.perf_counter() - start)
        peak_bytes = worker.status().memory.peak_bytes
        operations = remote.profile(context)
    finally:
        remote.release()
    # What is done once a job, such as the text's keys and values, is neither timed nor counted.
    flops = sum(graph.node_flops(node) for node, each in zip(graph.nodes, per_step(graph.nodes), strict=True) if each)
    seconds = statistics.median(on_worker)
    return {
        "seconds": seconds,
        "round_trip_seconds": statistics.median(round_trips),
        "run_seconds": on_worker,
        "first_seconds": first_seconds,
        "flops": flops,
        "flops_per_second": flops / seconds,
        "peak_bytes": peak_bytes,
        **asdict(loaded),
        "operations": [asdict(timing) for timing in operations],
    }


def _enough(seconds: list[float], runs: int | None) -> bool:
    if runs is not None:
        return len(seconds) >= runs
    return len(seconds) >= _MOST_RUNS or (len(seconds) >= _FEWEST_RUNS and sum(seconds) >= _ENOUGH_SECONDS)
