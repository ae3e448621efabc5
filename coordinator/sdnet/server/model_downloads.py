"""Downloads the catalogue's entries for the page, one at a time and beside the drawing.

A client names an entry and a type. Every address and every path comes from the proposal, which stays on the server.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from cachetools import FIFOCache

from sdnet import catalogue
from sdnet.catalogue import CatalogueEntry, Proposal
from sdnet.context import Cancellation, Context, Events
from sdnet.pipeline.pipeline import Pipeline
from sdnet.server.gallery import NotFound
from sdnet.server.messages import BUG
from sdnet.server.settings import Settings
from sdnet_proto.errors import Cancelled, Problem, SdnetError

log = logging.getLogger(__name__)

PROPOSALS_KEPT = 64
_RATE_SAMPLES = 200  # some twenty seconds of reports
_SETTLED_SECONDS = 3.0  # before which a rate says little


class HubActivity(Events):
    """Remembers the latest thing that takes time, such as a file's download or a wait that a hub asked for."""

    def __init__(self) -> None:
        self.text = ""

    def reading(self, task: str, done: int, total: int) -> None:
        self.text = task if done < total else ""

    def decision(self, worker: str, text: str, warning: bool = False) -> None:
        super().decision(worker, text, warning)
        if warning and not worker:
            self.text = text


class ModelDownload(HubActivity):
    """One attempt at a proposal, on a thread of its own. Another attempt goes on where this one stopped."""

    def __init__(self, id: str, proposal: Proposal, cancellation: Cancellation, on_done: Callable[[], None]) -> None:
        super().__init__()
        self.id = id
        self.proposal = proposal
        self.cancellation = cancellation
        self.outcome: Literal["", "done", "cancelled", "failed"] = ""
        self.problem: Problem | None = None
        self.total = sum(file.size for file in proposal.files if not file.is_here)
        self.done = self._bytes_on_disk()
        self.seconds_left: float | None = None
        self._samples: deque[tuple[float, int]] = deque(maxlen=_RATE_SAMPLES)
        self._on_done = on_done
        self.thread = threading.Thread(target=self._run, name="sdnet-download", daemon=True)

    @property
    def state(self) -> str:
        return self.outcome or ("cancelling" if self.cancellation.cancelled else "running")

    def reading(self, task: str, done: int, total: int) -> None:
        super().reading(task, done, total)
        self.done = self._bytes_on_disk()
        now = time.monotonic()
        self._samples.append((now, self.done))
        then, before = self._samples[0]
        is_moving = now - then > _SETTLED_SECONDS and self.done > before
        self.seconds_left = (self.total - self.done) * (now - then) / (self.done - before) if is_moving else None

    def _bytes_on_disk(self) -> int:
        return self.total - sum(file.bytes_left for file in self.proposal.files if not file.path.exists())

    def _run(self) -> None:
        log.info("Downloading %s for the page.", self.proposal.title)
        try:
            with Context(self, self.cancellation).active():
                catalogue.pull(self.proposal)
            self._on_done()
        except Cancelled:
            self._end("cancelled")
        except Exception as error:
            expected = error if isinstance(error, SdnetError) else SdnetError(BUG)
            log.error("cannot get %s: %s", self.proposal.title, error, exc_info=None if error is expected else error)
            self.problem = expected.problem
            self._end("failed")
        else:
            log.info("%s is ready.", self.proposal.title)
            self._end("done")

    def _end(self, outcome: Literal["done", "cancelled", "failed"]) -> None:
        try:
            self.done = self._bytes_on_disk()
        finally:
            self.outcome = outcome


class ModelDownloads:
    """It is thread-safe. The latest download stays until it is dismissed, so that a page that is reloaded finds it."""

    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self.latest: ModelDownload | None = None
        self.proposing = HubActivity()
        self._pipeline = pipeline
        self._settings = settings
        self._proposals: FIFOCache[str, Proposal] = FIFOCache(PROPOSALS_KEPT)
        self._stopping = Cancellation()
        self._lock = threading.Lock()

    def propose(self, entry: CatalogueEntry, quant: str, cancellation: Cancellation) -> tuple[str, Proposal]:
        """Return a proposal and the id that starts it, so that what is downloaded is what a person has seen."""
        settings = self._settings
        self.proposing = HubActivity()
        with self._stopping.attached(cancellation.cancel), Context(self.proposing, cancellation).active():
            proposal = catalogue.propose(entry.name, self._pipeline, settings.library, quant, settings.options)
        id = secrets.token_hex(8)
        with self._lock:
            self._proposals[id] = proposal
        return id, proposal

    def start(self, id: str) -> None:
        """Start or resume a proposal's download. Asking again while it runs changes nothing."""
        with self._lock:
            latest = self.latest
            if latest and latest.id == id and latest.state == "running":
                return
            if latest and not latest.outcome:
                title = latest.proposal.title
                raise SdnetError(f"the server is still downloading {title}", remedy="wait for that, or cancel it")
            proposal = latest.proposal if latest and latest.id == id else self._proposals.get(id)
            if proposal is None:
                raise NotFound("the server no longer knows this choice", remedy="choose the model again")
            self.latest = ModelDownload(id, proposal, self._stopping.child(), self._settings.keep_default_model)
            self.latest.thread.start()

    def cancel(self, id: str) -> None:
        """What has arrived stays on the disk."""
        if (latest := self.latest) and latest.id == id:
            latest.cancellation.cancel()

    def dismiss(self, id: str) -> None:
        with self._lock:
            if self.latest and self.latest.id == id and self.latest.outcome:
                self.latest = None

    def stop(self) -> None:
        self._stopping.cancel()

    def close(self) -> None:
        self.stop()
        if latest := self.latest:
            latest.thread.join()
