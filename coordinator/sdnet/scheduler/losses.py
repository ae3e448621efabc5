"""The workers that were lost and have not returned, and what became of their work."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sdnet.planning.place import Placement, kind_of
from sdnet.planning.splits import workers_of
from sdnet.scheduler.pool import WorkerState
from sdnet.scheduler.tasks import Attempt
from sdnet.words import listed
from sdnet_proto.errors import Cancelled

LOSSES_KEPT = 32
WAITS = "Its work waits for another worker."
_MODULE_WORDS = {
    "clip": "text encoder",
    "unet": "denoiser",
    "vae": "VAE",
    "clip_vision": "image encoder",
    "upscaler": "upscaler tiles",
    "controlnet": "ControlNet",
}


class Notice(NamedTuple):
    """A message for the page, such as that a worker was lost."""

    id: int
    text: str


@dataclass
class _Loss:
    id: int
    state: WorkerState
    fates: dict[int | None, str] = field(default_factory=dict)  # a sentence for each job that the worker had a part in


class Losses:
    """It may be used from any thread. A task may move off a worker before the scheduler hears that it is gone."""

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids = ids
        self._known: dict[str, WorkerState] = {}
        self._lost: dict[str, _Loss] = {}
        self._lock = threading.Lock()

    def update(self, states: Mapping[str, WorkerState], running: Sequence[Attempt]) -> None:
        """`states` are those of the workers that are there now."""
        with self._lock:
            for name in self._known:
                self._loss(name)
            self._known = dict(states)
            for attempt in running if self._lost else ():
                for _, loss in self._among(attempt.placement_ahead):
                    loss.fates.setdefault(attempt.entry.job_id, WAITS)
            absent = [(name, loss) for name, loss in self._lost.items() if not self._is_there(name)]
            self._lost = dict(absent[-LOSSES_KEPT:])

    def moved(self, attempt: Attempt, before: Placement) -> None:
        with self._lock:
            for name, loss in self._among(before):
                modules = [module for module, names in before.items() if name in names]
                if heirs := [each for module in modules for each in attempt.placement[module] if each != name]:
                    parts = listed(_MODULE_WORDS.get(kind_of(module), module) for module in modules)
                    loss.fates[attempt.entry.job_id] = f"Its work ({parts}) went to {listed(heirs)}."

    def ended(self, attempt: Attempt, error: BaseException | None) -> None:
        if attempt.index in attempt.entry.winners:
            fate = "Its job was finished without it."
        elif isinstance(error, Cancelled):
            fate = "Its job was cancelled."
        else:
            fate = "No other worker could take its job."
        with self._lock:
            for name, loss in self._lost.items():
                if name in attempt.workers and loss.fates.get(attempt.entry.job_id) == WAITS:
                    loss.fates[attempt.entry.job_id] = fate

    def states(self) -> list[WorkerState]:
        with self._lock:
            return [loss.state for loss in self._lost.values()]

    def notices(self) -> list[Notice]:
        with self._lock:
            fates = {name: dict.fromkeys(loss.fates.values()) or ["It was idle."] for name, loss in self._lost.items()}
            return [Notice(loss.id, " ".join([f"{name} was lost.", *fates[name]])) for name, loss in self._lost.items()]

    def dismiss(self, id: int) -> None:
        with self._lock:
            for name in [name for name, loss in self._lost.items() if loss.id == id]:
                del self._lost[name]
                self._known.pop(name, None)

    def _is_there(self, name: str) -> bool:
        return name in self._known and self._known[name].worker.alive

    def _loss(self, name: str) -> _Loss | None:
        if name in self._known and name not in self._lost and not self._is_there(name):
            self._lost[name] = _Loss(next(self._ids), self._known[name])
        return self._lost.get(name)

    def _among(self, placement: Placement) -> list[tuple[str, _Loss]]:
        return [(name, loss) for name in workers_of(placement) if (loss := self._loss(name))]
