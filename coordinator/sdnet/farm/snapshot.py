"""The scheduler's state at one moment, for progress lines and the web page."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from sdnet.farm.job import Attempt, Job
from sdnet.farm.monitor import WorkerState
from sdnet.planning.splits import parts_in_words


@dataclass(frozen=True)
class WorkerView:
    name: str
    kind: str
    device: str
    online: bool
    memory_bytes: int
    budget_bytes: int
    flops: float | None  # a second, once measured
    step_seconds: float | None  # of its latest step
    modules: tuple[str, ...]  # of the jobs that it has now, or else of its last one
    parts: Mapping[str, str]  # in words, of those modules that it has only a part of
    job: int | None
    pictures: int  # finished with the denoiser here


@dataclass(frozen=True)
class Snapshot:
    workers: tuple[WorkerView, ...]
    jobs: tuple[Job, ...]  # unfinished, oldest first


def view_of(state: WorkerState, running: Mapping[Attempt, Job]) -> WorkerView:
    worker, memory = state.worker, state.status.memory if state.status else None
    here = [each for each in running if worker.alive and any(worker.name in seats for seats in each.work.values())]
    placements = [attempt.work for attempt in here] or [state.placement]
    held = {module: seats for each in placements for module, seats in each.items() if worker.name in seats}
    steps = (attempt.latest.seconds for attempt in here if attempt.latest and worker.name in attempt.stepping)
    return WorkerView(
        name=worker.name,
        kind=worker.device.kind,
        device=worker.device.name,
        online=worker.alive,
        memory_bytes=memory.held_bytes if memory else 0,
        budget_bytes=memory.budget_bytes if memory else 0,
        flops=state.device.speed.conv_flops if state.device else None,
        step_seconds=next(steps, state.step_seconds),
        modules=tuple(held),
        parts={module: parts_in_words(seats)[worker.name] for module, seats in held.items() if len(seats) > 1},
        job=running[here[0]].id if here else None,
        pictures=state.pictures,
    )
