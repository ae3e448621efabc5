"""Looks after the server's disks: tries failed writes again, says what is wrong meanwhile, and clears leftovers."""

from __future__ import annotations

import threading
from collections.abc import Callable

from sdnet.server.backlog import Backlog
from sdnet.server.gallery import Gallery
from sdnet.server.notices import Notices
from sdnet.server.store import StoredJob
from sdnet.server.uploads import Uploads
from sdnet_proto.storage import clear_partials

RETRY_SECONDS = 1.0
WRITE_SECONDS = 60.0  # a half-written file that stays the same for this long has no writer


class Upkeep:
    def __init__(
        self,
        gallery: Gallery,
        backlog: Backlog,
        uploads: Uploads,
        notices: Notices,
        jobs: Callable[[], list[StoredJob]],
    ) -> None:
        """`jobs` gives those that are unfinished."""
        self._gallery, self._backlog, self._uploads = gallery, backlog, uploads
        self._notices, self._jobs = notices, jobs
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
            for job in self._jobs():
                job.flush()
        except OSError as problem:
            self.report_queue(problem)
        else:
            self._notices.set_condition("queue", "")

    def _tidy(self) -> None:
        """Clear up what kills and earlier releases have left."""
        folders = [self._gallery.folder, self._uploads.folder, self._uploads.first_folder]
        recent = clear_partials(folders, {})
        self._uploads.migrate(self._closing)
        if recent and not self._closing.wait(WRITE_SECONDS):
            clear_partials(folders, recent)
