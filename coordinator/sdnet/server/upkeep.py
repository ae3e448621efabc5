"""Looks after the server's disks: tries failed writes again, says what is wrong meanwhile, and clears leftovers."""

from __future__ import annotations

import threading

from sdnet.server.gallery import Gallery, GalleryBacklog
from sdnet.server.job_store import JobStore
from sdnet.server.messages import Notices
from sdnet.server.uploads import Uploads
from sdnet_proto.storage import clear_partials

RETRY_SECONDS = 1.0
WRITE_SECONDS = 60.0  # a half-written file that stays the same for this long has no writer


class DiskUpkeep:
    def __init__(
        self, gallery: Gallery, backlog: GalleryBacklog, store: JobStore, uploads: Uploads, notices: Notices
    ) -> None:
        self._gallery = gallery
        self._backlog = backlog
        self._store = store
        self._uploads = uploads
        self._notices = notices
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_retrying, name="sdnet-retry", daemon=True),
            threading.Thread(target=self._tidy, name="sdnet-tidy", daemon=True),
        ]

    def start(self) -> None:
        self._retry()  # now, so that it is known whether jobs have to wait
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def report_gallery(self) -> None:
        problem = self._backlog.problem
        text = (
            f"Pictures cannot be saved in {self._gallery.folder} ({problem}). They are kept, and the page's jobs wait. "
            "Work goes on by itself once that is fixed."
        )
        self._notices.set_condition("gallery", text if problem else "")

    def report_queue(self, problem: OSError) -> None:
        text = f"Jobs cannot be stored in SDNET_HOME ({problem.strerror}). Until they can, a restart would lose them."
        self._notices.set_condition("queue", text)

    def _keep_retrying(self) -> None:
        while not self._closing.wait(RETRY_SECONDS):
            self._retry()

    def _retry(self) -> None:
        self._backlog.flush()
        self.report_gallery()
        try:
            self._store.flush()
        except OSError as problem:
            self.report_queue(problem)
        else:
            self._notices.set_condition("queue", "")

    def _tidy(self) -> None:
        """Delete the half-written files that a kill has left, and migrate the uploads."""
        folders = [self._gallery.folder, self._store.folder, *self._uploads.folders]
        recent = clear_partials(folders, {})
        self._uploads.migrate(self._closing)
        if recent and not self._closing.wait(WRITE_SECONDS):
            clear_partials(folders, recent)
