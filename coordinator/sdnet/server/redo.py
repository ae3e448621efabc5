"""Runs `sdnet redo` on a farm's folder for the page. It is a child process, since a farm plans its own workers."""

from __future__ import annotations

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sdnet.jobs import Busy
from sdnet.library.folders import Folder
from sdnet.library.library import Filters, Library
from sdnet.library.marks import Verdict
from sdnet_proto.errors import Problem, SdnetError

log = logging.getLogger(__name__)

STOP_SECONDS = 10.0  # for the farm to note what it has finished
# The farm's command may name any folder, so the server's list of its own is not enough. A path with spaces is taken
# to go on while the next words lead to another slash.
_FOLDERS = re.compile(r"(?<![\w.:/\\-])(?:[A-Za-z]:)?[/\\](?:[^/\\\n;:]*[^/\\\s'=][/\\])*")


@dataclass
class _Run:
    folder: Folder
    process: subprocess.Popen[str]
    rejects: list[str]  # their keys, which go as the pictures are replaced
    running: bool = True
    stopped: bool = False
    failed: bool = False
    done: int = 0
    message: str = ""


class Redoer:
    """It is thread-safe, and runs one redo at a time. `for_page` words a problem without the server's folders."""

    def __init__(self, library: Library, for_page: Callable[[Problem], str]) -> None:
        self._library = library
        self._for_page = for_page
        self._run: _Run | None = None
        self._waiter: threading.Thread | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self, folder: Folder) -> None:
        with self._lock:
            if self._is_closed:
                raise Busy("the server is stopping")
            if self._run and self._run.running:
                raise Busy(f"the rejects of “{self._run.folder.name}” are still being redrawn")
            if not (rejects := self._library.keys(Filters(folder=folder.id, verdict=Verdict.REJECTED))):
                raise SdnetError(f"no picture in “{folder.name}” is rejected")
            process = subprocess.Popen(
                [sys.executable, "-m", "sdnet", "redo", folder.path, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                env={name: value for name, value in os.environ.items() if name != "SDNET_API_AUTH"},
                start_new_session=True,  # Ctrl-C reaches it once, from the server
            )
            self._run = _Run(folder, process, rejects)
            self._waiter = threading.Thread(target=self._wait, args=(self._run,), name="sdnet-redo", daemon=True)
            self._waiter.start()

    def stop(self, folder_id: str | None = None) -> None:
        """Stop the redo, if it is of that folder. What it has drawn stays, and the next redo draws the rest."""
        with self._lock:
            run, waiter = self._run, self._waiter
            if not run or not waiter or folder_id not in (None, run.folder.id):
                return
            if not run.stopped:
                run.stopped = True
                run.process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            run.process.wait(STOP_SECONDS)
        run.process.kill()
        waiter.join(STOP_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        self.stop()

    def is_running(self) -> bool:
        return bool(self._run and self._run.running)

    def describe(self) -> dict[str, Any] | None:
        if not (run := self._run):
            return None
        outcome = {"running": run.running, "failed": run.failed, "message": run.message}
        return {"folder": run.folder.id, "done": self._done(run), "total": len(run.rejects)} | outcome

    def _done(self, run: _Run) -> int:
        if run.running:
            run.done = len(run.rejects) - len(self._library.files(run.rejects))
        return run.done

    def _wait(self, run: _Run) -> None:
        try:
            _, said = run.process.communicate()
            if run.process.returncode < 0:  # such as by the system, for its memory
                said += f"\nerror: the redo was ended by signal {-run.process.returncode}"
            self._library.follower.catch_up(run.folder.path)
            drawn = f"{self._done(run):,} of {len(run.rejects):,} redrawn."
            run.message = f"Stopped, with {drawn}" if run.stopped else drawn
            if not run.stopped and (run.process.returncode or run.done < len(run.rejects)):
                log.error("the redo of %s failed: %s", run.folder.path, said.strip())
                run.failed = True
                run.message += " " + self._for_page(Problem.of(_FOLDERS.sub("", _cause(said))))
        finally:
            run.running = False


def _cause(said: str) -> str:
    """A reject that no row asks for any more is only warned of."""
    causes = re.findall(r"^error: (.+)", said, re.MULTILINE) or re.findall(r"^warning: (.+)", said, re.MULTILINE)
    return str(causes[-1]) if causes else "the server's log says what failed"
