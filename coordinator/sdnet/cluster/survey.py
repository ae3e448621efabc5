"""Measuring workers for the planner."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sdnet.cluster.cost import Device
from sdnet.cluster.demand import module_recipes, stored_weights
from sdnet.cluster.events import Events
from sdnet.cluster.graphs import Recipe, graph_of
from sdnet.cluster.parallel import side_by_side
from sdnet.cluster.timings import Timings
from sdnet.cluster.warm import WarmGraphs
from sdnet.cluster.workload import Workload
from sdnet.remote import CancelToken, WorkerClient, WorkerLost
from sdnet_proto.errors import Cancelled, SdnetError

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
    recipes = module_recipes(workload)
    weights = {module: stored_weights(each) for module, each in recipes.items()}

    def describe(worker: WorkerClient) -> Device:
        device = in_type(measured(worker, events, cancel), dtype, worker.device.kind)
        held = worker.held(digest for stored in weights.values() for digest in stored)
        missing: Mapping[str, int] = {
            module: sum(weight.stored_bytes for digest, weight in stored.items() if digest not in held)
            for module, stored in weights.items()
        }
        keys = set(worker.status().loaded)  # an earlier command may have left its graphs warm

        def is_loaded(each: list[Recipe]) -> bool:
            return warm.has_loaded(worker, each) or bool(keys and keys >= {graph_of(one).key for one in each})

        loaded = frozenset(module for module, each in recipes.items() if is_loaded(each))
        return replace(device, missing_bytes=missing, loaded=loaded, timings=timings.of(worker, dtype))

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
