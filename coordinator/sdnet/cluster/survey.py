"""Measuring workers for the planner."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from sdnet.cluster.loading import PlacedGraphs
from sdnet.cluster.shared_links import with_shared_links
from sdnet.cluster.timings import Timings
from sdnet.context import Context
from sdnet.planning.cost import cost_of
from sdnet.planning.device import DeviceProfile
from sdnet.planning.parts import main_run
from sdnet.planning.pipeline_parallel import blocks_of
from sdnet.remote import WorkerClient, WorkerLost
from sdnet.runs import Workload, graph_of
from sdnet.threads import side_by_side
from sdnet_proto.device_kinds import device_kind
from sdnet_proto.errors import Cancelled, SdnetError
from sdnet_proto.graph import Graph
from sdnet_worker.device_lists import usual_listing

log = logging.getLogger("sdnet.cluster")

_PAUSED_SHARE = 0.05


def kernels_of(worker: WorkerClient) -> str:
    return f"{worker.device.kind}/{worker.device.name}/{worker.device.driver}/{worker.version}"


def processor_of(worker: WorkerClient) -> str:
    """The same card may be reached through CUDA and through OpenCL, and the same cores through torch and PoCL."""
    device = worker.device
    if device.is_cpu:
        return f"{worker.host}/cpu"
    if worker.same_host:
        device = usual_listing(device)
    return f"{worker.host}/{device.name}/{device.index}"


def compete(a: WorkerClient, b: WorkerClient) -> bool:
    """Whether two workers slow each other."""
    return (
        a is not b and processor_of(a) == processor_of(b) and not (a.device.is_cpu and set(a.cores).isdisjoint(b.cores))
    )


def in_type(device: DeviceProfile, dtype: str, kind: str) -> DeviceProfile:
    """Workers are timed in their own type, so their rates are lowered where f32 is forced.

    No product rounds its input when any type is forced.
    """
    if dtype == "auto":
        return device
    speed = device.speed
    speed = replace(
        speed, rounded_flops=speed.quantised_flops, rounded_weights_per_second=speed.quantised_weights_per_second
    )
    if dtype == "f32" and speed.dtype != "f32":
        slowdown = device_kind(kind).f32_slowdown
        rates = {name: rate / slowdown for name, rate in vars(speed).items() if name.endswith("_flops")}
        speed = replace(speed, dtype="f32", **rates)
    return replace(device, speed=speed)


def _held_blocks(workload: Workload, module: str, held: set[str]) -> frozenset[int]:
    """Those that it has most of, so that a new LoRA moves nothing."""
    blocks = blocks_of(graph_of(main_run(workload, module)[1].blueprint))
    return frozenset(
        index
        for index, stored in enumerate(blocks.stored)
        if 2 * sum(size for digest, size in stored.items() if digest in held) > sum(stored.values())
    )


class Survey:
    """The one source of what the planner and the scheduler know of each worker."""

    def __init__(self, graphs: PlacedGraphs) -> None:
        self.timings = Timings()
        self._graphs = graphs
        self._processors: dict[str, threading.Lock] = {}

    def measure(self, worker: WorkerClient, context: Context, wide: bool = False) -> DeviceProfile:
        """The worker as it is now, as if it held no weights. Only the first call for a worker is slow.

        So is the first with `wide`, which adds the rates at a transformer's widths.
        """
        # Workers on one processor would slow each other's measurement, so they take turns.
        with context.cancellation.holding(self._processors.setdefault(processor_of(worker), threading.Lock())):
            speed = worker.speed(context, wide)
            link = worker.link()
        status = worker.status()
        busy_with_others = min(status.queued, max(status.coordinators - 1, 0))
        return DeviceProfile(
            worker.name,
            speed,
            status.memory.budget_bytes,
            link.bytes_per_second,
            link.round_trip_seconds,
            share=_PAUSED_SHARE if status.paused else 1 / (1 + busy_with_others),
            processor=processor_of(worker),
            cores=frozenset(worker.cores if worker.device.is_cpu else ()),
            threads=worker.threads or len(worker.cores),
            duty=worker.duty,
            kernels=kernels_of(worker),
            runs_ahead=not worker.device.is_cpu and not worker.is_tab,  # each step of a chain would cross its link
            cache_bytes=math.inf if worker.is_local else status.cache_limit_bytes,
            streams_from_storage=worker.device.shares_host_memory or worker.is_tab,
        )

    def describe(
        self, workers: Sequence[WorkerClient], workload: Workload, dtype: str, context: Context
    ) -> list[DeviceProfile]:
        """The workers that answer, each with what it holds of this workload and what its earlier runs took."""
        graphs = {
            module: [graph_of(run.blueprint) for _, run in workload.runs_of(module)] for module in workload.modules
        }
        weights = {
            module: {digest: weight for graph in own for digest, weight in graph.stored.items()}
            for module, own in graphs.items()
        }
        wide = any(
            cost_of(graph_of(run.blueprint), phase.stage).work.is_wide
            for phase in workload.phases
            for run in phase.runs
        )

        def describe(worker: WorkerClient) -> DeviceProfile:
            device = in_type(self.measure(worker, context, wide), dtype, worker.device.kind)
            held = worker.held(digest for stored in weights.values() for digest in stored)
            missing = {
                module: sum(weight.stored_bytes for digest, weight in stored.items() if digest not in held)
                for module, stored in weights.items()
            }
            partly_held = [name for name, stored in weights.items() if missing[name] and not held.isdisjoint(stored)]
            return replace(
                device,
                missing_bytes=missing,
                held_blocks={module: _held_blocks(workload, module, held) for module in partly_held},
                loaded=self._loaded_modules(worker, graphs),
                timings=self.timings.of(worker, dtype),
            )

        def answer_of(worker: WorkerClient) -> DeviceProfile | None:
            try:
                return describe(worker)
            except Cancelled:
                raise
            except WorkerLost as loss:
                log.debug("%s", loss)
            except SdnetError as error:
                context.events.decision(worker.name, f"left out, since it cannot be measured: {error}", True)
            return None

        devices = {device.name: device for device in side_by_side(answer_of, workers) if device}
        remote = [worker for worker in workers if worker.name in devices and worker.is_over_network]
        if len(devices) > 1:  # A lone worker's traffic goes one way at a time.
            with suppress(WorkerLost):  # the picture meets the loss too
                devices |= {device.name: device for device in with_shared_links(remote, devices)}
        return list(devices.values())

    def _loaded_modules(self, worker: WorkerClient, graphs: Mapping[str, Sequence[Graph]]) -> frozenset[str]:
        keys = set(worker.status().loaded)  # an earlier command may have left its graphs loaded
        return frozenset(
            module
            for module, own in graphs.items()
            if all(self._graphs.has_loaded(worker, graph) or (keys and graph.key in keys) for graph in own)
        )
