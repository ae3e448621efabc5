"""Asks workers what memory a plan would take. They answer with the code that would load it, so nothing is imitated."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from sdnet.planning import Plan
from sdnet.planning.device import DeviceProfile, MemoryFit
from sdnet.planning.parts import PhasePart, blueprints_to_try, parts_of
from sdnet.planning.splits import in_flight
from sdnet.remote import WorkerClient
from sdnet.runs import Workload, graph_of
from sdnet.threads import side_by_side
from sdnet_proto.errors import DoesNotFit, SdnetError
from sdnet_proto.reports import LoadOptions, LoadReport

log = logging.getLogger("sdnet.cluster")

TIGHT = 0.5  # the share of its budget above which a rough figure may be wrong about whether a worker streams


def with_forecasts(
    devices: list[DeviceProfile],
    workers: Sequence[WorkerClient],
    workload: Workload,
    plan: Plan,
    options: LoadOptions,
    *,
    always: bool,
) -> list[DeviceProfile]:
    """The devices, with the answers of those in the plan. One that was not asked, or gave none, is the same object."""
    clients, placed = (
        {worker.name: worker for worker in workers},
        parts_of(workload, in_flight(workload, plan.placement)),
    )

    def informed(device: DeviceProfile) -> DeviceProfile:
        worker, parts = clients[device.name], {part.key: part for _, part in placed if part.worker == device.name}
        if not parts or frozenset(parts) in device.peaks:
            return device
        if not always and plan.memory[device.name] < TIGHT * device.budget_bytes:
            return device
        try:
            fits, peak = _ask(worker, list(parts.values()), options)
        except SdnetError as error:  # loading meets the same problem, and moves the module or reports it
            log.debug("%s gave no forecast of its memory: %s", worker.name, error)
            return device
        answers = {**device.fits, **dict(zip(parts, fits, strict=True))}
        return replace(device, fits=answers, peaks={**device.peaks, frozenset(parts): peak})

    return side_by_side(informed, devices)


def _ask(worker: WorkerClient, parts: Sequence[PhasePart], options: LoadOptions) -> tuple[list[MemoryFit], int]:
    """A part that does not fit is asked about again in smaller tiles, as a session would try it."""
    tries, chosen = [blueprints_to_try(part) for part in parts], [0] * len(parts)
    while True:
        graphs = [graph_of(each[index]) for each, index in zip(tries, chosen, strict=True)]
        answers, peak = worker.forecast(graphs, options)
        smaller = [
            index + (isinstance(answer, DoesNotFit) and index + 1 < len(each))
            for answer, each, index in zip(answers, tries, chosen, strict=True)
        ]
        if smaller == chosen:
            fits = [_fit(answer, tiled=index > 0) for answer, index in zip(answers, chosen, strict=True)]
            return fits, max(peak, *(fit.peak_bytes for fit in fits))
        chosen = smaller


def _fit(answer: LoadReport | SdnetError, tiled: bool) -> MemoryFit:
    if isinstance(answer, LoadReport):
        return MemoryFit(answer.weight_bytes, answer.working_bytes, answer.streamed_bytes, tiled)
    if isinstance(answer, DoesNotFit):
        return MemoryFit(0, answer.needed, fits=False)
    raise answer
