"""Measuring workers for the planner."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sdnet.cluster.events import Events
from sdnet.cluster.parallel import side_by_side
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import WarmGraphs
from sdnet.planning.device import Device
from sdnet.remote import CancelToken, WorkerClient, WorkerLost
from sdnet.runs import Workload, graph_of
from sdnet_proto import features
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.graph import Graph

log = logging.getLogger("sdnet.cluster")

# Workers are timed in their own type. These say roughly how much slower their products are when f32 is forced.
_F32_SLOWDOWN = {"cuda": 7.0, "cpu": 2.0, "opencl": 2.0}
_PAUSED_SHARE = 0.05


def kernels_of(worker: WorkerClient) -> str:
    return f"{worker.device.kind}/{worker.device.name}/{worker.device.driver}/{worker.version}"


def processor_of(worker: WorkerClient) -> str:
    """The same card may be reached through CUDA and through OpenCL, and the same cores through torch and PoCL."""
    device = worker.device
    return f"{worker.host}/cpu" if device.is_cpu else f"{worker.host}/{device.name}/{device.index}"


def compete(a: WorkerClient, b: WorkerClient) -> bool:
    """Whether two workers slow each other."""
    return (
        a is not b and processor_of(a) == processor_of(b) and not (a.device.is_cpu and set(a.cores).isdisjoint(b.cores))
    )


def in_type(device: Device, dtype: str, kind: str) -> Device:
    speed = device.speed
    if dtype != "f32" or speed.dtype == "f32":
        return device
    rates = {
        rate: getattr(speed, rate) / _F32_SLOWDOWN[kind] for rate in ("conv_flops", "linear_flops", "attention_flops")
    }
    return replace(device, speed=replace(speed, dtype="f32", **rates))


def measured(worker: WorkerClient, events: Events, cancel: CancelToken | None = None) -> Device:
    """The worker as it is now, holding no weights. Only the first call is slow."""
    speed, link, status = worker.speed(events, cancel), worker.link(), worker.status()
    busy_with_others = min(status.queued, max(status.coordinators - 1, 0))
    return Device(
        worker.name,
        speed,
        status.memory.budget_bytes,
        link.bytes_per_second,
        link.round_trip_seconds,
        share=_PAUSED_SHARE if status.paused else 1 / (1 + busy_with_others),
        processor=processor_of(worker),
        cores=frozenset(worker.cores if worker.device.is_cpu else ()),
        threads=worker.threads or len(worker.cores),
        kernels=kernels_of(worker),
        runs_ahead=not worker.device.is_cpu,
    )


def _graphs_by_module(workload: Workload) -> dict[str, list[Graph]]:
    return {module: [graph_of(run.blueprint) for _, run in workload.runs_of(module)] for module in workload.modules}


def shortfalls(worker: WorkerClient, workload: Workload) -> dict[str, frozenset[str]]:
    """For each module that the worker is too old to run, the features that it lacks."""
    if worker.features >= features.of_graphs():
        return {}
    each = {
        module: frozenset().union(*map(worker.lacks, graphs)) for module, graphs in _graphs_by_module(workload).items()
    }
    return {module: lacking for module, lacking in each.items() if lacking}


def too_old(worker: WorkerClient, workload: Workload, events: Events) -> dict[str, frozenset[str]]:
    """Its shortfalls, which the user is told of."""
    lacks = shortfalls(worker, workload)
    for module, lacking in lacks.items():
        events.decision(worker.name, f"left out of {module}, since it {features.upgrade_advice(lacking)}", True)
    return lacks


def survey(
    workers: Sequence[WorkerClient],
    workload: Workload,
    dtype: str,
    warm: WarmGraphs,
    timings: Timings,
    events: Events,
    cancel: CancelToken | None,
) -> list[Device]:
    """Those that answer, with what each lacks for this workload."""
    graphs = _graphs_by_module(workload)
    weights = {module: {k: w for graph in each for k, w in graph.stored.items()} for module, each in graphs.items()}

    def describe(worker: WorkerClient) -> Device:
        device = in_type(measured(worker, events, cancel), dtype, worker.device.kind)
        held = worker.held(digest for stored in weights.values() for digest in stored)
        missing: Mapping[str, int] = {
            module: sum(weight.stored_bytes for digest, weight in stored.items() if digest not in held)
            for module, stored in weights.items()
        }
        keys = set(worker.status().loaded)  # an earlier command may have left its graphs warm
        loaded = frozenset(
            module
            for module, each in graphs.items()
            if all(warm.has_loaded(worker, graph) or (keys and graph.key in keys) for graph in each)
        )
        lacks = too_old(worker, workload, events)
        return replace(device, missing_bytes=missing, loaded=loaded, timings=timings.of(worker, dtype), lacks=lacks)

    def in_turn(group: list[WorkerClient]) -> list[Device]:
        devices = []
        for worker in group:
            try:
                devices.append(describe(worker))
            except Cancelled:
                raise
            except WorkerLost as loss:
                log.debug("%s", loss)
            except SdnetError as error:
                events.decision(worker.name, f"left out, since it cannot be measured: {error}", True)
        return devices

    # Workers on one chip would slow each other's measurement.
    groups: dict[str, list[WorkerClient]] = {}
    for worker in workers:
        groups.setdefault(processor_of(worker), []).append(worker)
    return [device for devices in side_by_side(in_turn, groups.values()) for device in devices]
