"""The workers that were lost and have not returned, and what became of their work."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sdnet.families.interface import AUTOENCODER, DENOISER, IMAGE_ENCODER, TEXT_ENCODER, UPSCALER
from sdnet.farm.monitor import WorkerState
from sdnet.planning.place import kind_of

LOSSES_KEPT = 32
_WORDS = {
    TEXT_ENCODER: "text encoder",
    DENOISER: "denoiser",
    AUTOENCODER: "VAE",
    IMAGE_ENCODER: "image encoder",
    UPSCALER: "upscaler tiles",
    "controlnet": "ControlNet",
}

Work = Mapping[str, tuple[str, ...]]  # worker names by module


class Notice(NamedTuple):
    id: int
    text: str


@dataclass
class _Loss:
    id: int
    state: WorkerState
    fates: dict[int, str] = field(default_factory=dict)  # a sentence for each job that it worked on
    waiting: set[int] = field(default_factory=set)  # those of the jobs whose work has found no other worker yet


def listed(words: Iterable[str]) -> str:
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} and {last}" if others else last


class Losses:
    """Thread-safe. A job may move off a worker before the scheduler hears that it is gone, so each call checks."""

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids, self._lock = ids, threading.Lock()
        self._known: dict[str, WorkerState] = {}
        self._lost: dict[str, _Loss] = {}

    def update(self, states: Mapping[str, WorkerState], running: Mapping[int, Work]) -> None:
        """With the workers that are there now, and the work of each running job."""
        with self._lock:
            for name in list(self._known):
                self._loss(name)
            self._known = dict(states)
            for job, work in running.items():
                for name, loss in self._among(work):
                    if job not in loss.fates:
                        self._strand(job, name, loss, work.get(UPSCALER, ()))
            absent = [(name, loss) for name, loss in self._lost.items() if not self._is_there(name)]
            self._lost = dict(absent[-LOSSES_KEPT:])

    def moved(self, job: int, before: Work, after: Work) -> None:
        with self._lock:
            for name, loss in self._among(before):
                modules = [module for module, seats in before.items() if name in seats]
                heirs = [each for module in modules for each in after.get(module, ()) if each != name]
                if heirs:
                    parts = listed(_WORDS.get(kind_of(module), module) for module in modules)
                    loss.fates[job] = f"Its work ({parts}) went to {listed(heirs)}."
                    loss.waiting.discard(job)

    def requeued(self, job: int, work: Work) -> None:
        with self._lock:
            for _, loss in self._among(work):
                loss.fates[job] = "Its job went back to the queue."
                loss.waiting.add(job)

    def restarted(self, job: int, workers: Iterable[str]) -> None:
        self._settle(job, f"Its job began again on {listed(workers)}.")

    def ended(self, job: int, state: str) -> None:
        fates = {"done": "Its job was finished without it.", "failed": "No other worker could take its job."}
        self._settle(job, fates.get(state, "Its job was cancelled."))

    def states(self) -> list[WorkerState]:
        with self._lock:
            return [loss.state for loss in self._lost.values()]

    def notices(self) -> list[Notice]:
        with self._lock:
            return [
                Notice(
                    loss.id, " ".join([f"{name} was lost.", *dict.fromkeys(loss.fates.values() or ["It was idle."])])
                )
                for name, loss in self._lost.items()
            ]

    def dismiss(self, id: int) -> None:
        with self._lock:
            for name in [name for name, loss in self._lost.items() if loss.id == id]:
                del self._lost[name]
                self._known.pop(name, None)

    def _strand(self, job: int, name: str, loss: _Loss, tilers: tuple[str, ...]) -> None:
        """Tiles need no new plan: whoever is free takes the next."""
        heirs = list(filter(self._is_there, tilers)) or list(filter(self._is_there, self._known))
        if name in tilers and heirs:
            loss.fates[job] = f"Its work ({_WORDS[UPSCALER]}) went to {listed(heirs)}."
        else:
            loss.fates[job] = "Its work waits for another worker."
            loss.waiting.add(job)

    def _is_there(self, name: str) -> bool:
        return name in self._known and self._known[name].worker.alive

    def _loss(self, name: str) -> _Loss | None:
        if name in self._known and name not in self._lost and not self._is_there(name):
            self._lost[name] = _Loss(next(self._ids), self._known[name])
        return self._lost.get(name)

    def _among(self, work: Work) -> list[tuple[str, _Loss]]:
        names = {name for seats in work.values() for name in seats}
        return [(name, loss) for name in names if (loss := self._loss(name))]

    def _settle(self, job: int, fate: str) -> None:
        with self._lock:
            for loss in self._lost.values():
                if job in loss.waiting:
                    loss.waiting.remove(job)
                    loss.fates[job] = fate
