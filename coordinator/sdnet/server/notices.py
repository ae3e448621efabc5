"""What the server has to tell that no request waits to hear."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from pathlib import Path

from sdnet.farm import Notice
from sdnet.options import UPSCALE, Options
from sdnet.server.store import remove_job

log = logging.getLogger(__name__)

_PROMPT_SHOWN = 60


def title_of(options: Options) -> str:
    """What a notice calls a job."""
    prompt = "".join(letter for letter in " ".join(options.prompt.split()) if letter.isprintable())
    if options.mode == UPSCALE or not prompt:
        return "an upscale" if options.mode == UPSCALE else "an empty prompt"
    return f'"{prompt[:_PROMPT_SHOWN]}{"..." if len(prompt) > _PROMPT_SHOWN else ""}"'


class Notices:
    """Thread-safe. Each also goes to the log."""

    def __init__(self, ids: Iterator[int]) -> None:
        self._ids, self._lock = ids, threading.Lock()
        self._texts: dict[int, str] = {}
        self._jobs: dict[int, Path] = {}
        self._conditions: dict[str, tuple[str, int]] = {}  # by topic, the text and its notice
        self._conditions_lock = threading.Lock()

    def add(self, text: str, job: Path | None = None) -> int:
        """Dismissing it deletes the stored `job`."""
        with self._lock:
            if same := [id for id, known in self._texts.items() if known == text and not job]:
                return same[0]
            self._texts[id := next(self._ids)] = text
            if job:
                self._jobs[id] = job
        log.warning("%s", text)
        return id

    def set_condition(self, topic: str, text: str) -> None:
        """For a fault that lasts. It is told once however often it is set, and an empty `text` withdraws it."""
        with self._conditions_lock:
            known, id = self._conditions.get(topic, ("", 0))
            if text != known:
                self.withdraw(id)
                self._conditions[topic] = text, self.add(text) if text else 0

    def all(self) -> list[Notice]:
        with self._lock:
            return [Notice(*each) for each in self._texts.items()]

    def withdraw(self, id: int) -> Path | None:
        """Its cause has gone. Gives its job, if it was still shown."""
        with self._lock:
            self._texts.pop(id, None)
            return self._jobs.pop(id, None)

    def dismiss(self, id: int) -> None:
        if job := self.withdraw(id):
            remove_job(job)
