"""A local worker's control socket, and the count of its commands, from which follows when it ends.

A connection begins with the worker's key and one request:

- `status` is answered with what `sdnet workers` shows.
- `retire` ends the worker once no command uses it, and is answered with their number.
- `use` is answered with `accepted`, and once the device is open with the gRPC `address` or a `failure`. The command
  then sends `files`, which says where some weights are, and `link`, which later commands are told. It uses the worker
  until it sends `leave` or the connection closes, which happens however the command ends.
"""

from __future__ import annotations

import hmac
import logging
import os
import re
import socket
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sdnet_proto.addresses import join_address
from sdnet_worker.settings import KEEP_WARM_SECONDS
from sdnet_worker.warm import ANSWER_SECONDS, SOCKET_FOLDER_PREFIX, ControlSocket, remove_abandoned_sockets

if TYPE_CHECKING:
    from sdnet_worker.worker import Worker

# A socket's path has about 100 bytes at most, and gRPC reads it as part of a URL.
_SOCKET_FOLDER = re.compile(r"[\w./+-]{1,90}", re.ASCII)
_REQUEST_BYTES = 4096
_MAX_COMMANDS = 48  # below the limit on coordinators, at which a command would take the worker for lost


def _unix_listener() -> tuple[socket.socket, Path] | None:
    """A socket in a new folder that only this user can enter. The home will not do, since its path may be too long."""
    if not hasattr(socket, "AF_UNIX"):
        return None
    with suppress(OSError):
        remove_abandoned_sockets()
        folder = Path(tempfile.mkdtemp(prefix=SOCKET_FOLDER_PREFIX))
        if _SOCKET_FOLDER.fullmatch(str(folder)) and folder.stat().st_mode & 0o777 == 0o700:
            with suppress(OSError):
                return socket.create_server(str(folder / "control"), family=socket.AF_UNIX), folder
        folder.rmdir()
    return None


def _file_state(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class LocalService:
    """Listens from construction, so that commands can join while the device is still being opened.

    Without Unix sockets it listens on loopback, and `grpc_socket` is None. gRPC then needs TLS.
    """

    def __init__(self, key: str) -> None:
        self.ended = threading.Event()
        self._key = key
        self._folder: Path | None
        self._listener, self._folder = _unix_listener() or (socket.create_server(("127.0.0.1", 0)), None)
        self.address = f"{self._folder}/control" if self._folder else join_address(*self._listener.getsockname())
        self.grpc_socket = f"{self._folder}/grpc" if self._folder else None
        self._lock = threading.Lock()
        self._commands = 0
        self._awaits_starter = True  # until the first command has connected
        self._retiring = False
        self._ends_at: float | None = None  # by time.monotonic, while no command uses it
        self._worker: Worker | None = None
        self._failure = ""
        self._link: list[float] | None = None
        self._opened = threading.Event()
        threading.Thread(target=self._accept, name="control", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._worker is not None

    def serve(self, worker: Worker) -> None:
        self._worker = worker
        self._opened.set()

    def fail(self, failure: str) -> None:
        """Tell the commands why there is no worker. `failure` is a Failure message in hexadecimal."""
        self._failure = failure
        self.retire()
        self._opened.set()

    def retire(self, only_if_idle: bool = False) -> int:
        """Accept no more commands, and end when the last has left. Returns how many there are."""
        with self._lock:
            commands = self._commands or int(self._awaits_starter)
            if not (commands and only_if_idle):
                self._retiring = True
            if not commands:
                self.ended.set()
            return commands

    def starter_has_left(self) -> None:
        """The process that started this one no longer needs it, unless it has connected by now."""
        with self._lock:
            if self._awaits_starter:
                self._awaits_starter = False
                self._retiring = True
                self.ended.set()

    def end_if_due(self) -> None:
        with self._lock:
            if self._ends_at is not None and self._ends_at <= time.monotonic():
                self._retiring = True
                self.ended.set()
        if self._folder and not all(map(Path.exists, self._sockets(self._folder))):  # the folder was cleaned up
            self.retire()

    def _sockets(self, folder: Path) -> list[Path]:
        return [folder / "control", folder / "grpc"] if self._worker else [folder / "control"]

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                control = ControlSocket(self._listener.accept()[0])
                threading.Thread(target=self._answer, args=(control,), name="command", daemon=True).start()

    def _answer(self, control: ControlSocket) -> None:
        with control, suppress(TimeoutError):
            message = control.receive(ANSWER_SECONDS, _REQUEST_BYTES)
            if not hmac.compare_digest(ascii(message.get("key")), ascii(self._key)):
                return
            match message["request"]:
                case "status":
                    control.send(**self._status())
                case "retire":
                    control.send(commands=self.retire(message["only_if_idle"]))
                case "use":
                    self._serve_command(control, message["keep_warm"], message["log_level"])

    def _status(self) -> dict[str, Any]:
        ends_at = self._ends_at
        return {
            "answers": True,
            "commands": self._commands,
            "seconds_left": None if ends_at is None else max(round(ends_at - time.monotonic()), 0),
            "held_bytes": self._worker.resources.device.memory.held_bytes if self._worker else 0,
        }

    def _serve_command(self, control: ControlSocket, keep_warm: float, log_level: int) -> None:
        with self._lock:
            if (self._retiring and not self._awaits_starter) or self._commands >= _MAX_COMMANDS:
                control.send(accepted=False, commands=self._commands)
                return
            self._awaits_starter = False
            is_alone = not self._commands
            self._commands += 1
            self._ends_at = None
        shared: dict[str, tuple[int, ...] | None] = {}
        try:
            if is_alone and self._worker:
                logging.getLogger("sdnet_worker").setLevel(log_level)
                self._begin_afresh(self._worker, keep_warm)
            control.send(accepted=True)
            threading.Thread(target=self._say_when_open, args=(control,), name="opening", daemon=True).start()
            while (message := control.receive()) and "leave" not in message:
                if "link" in message:
                    self._link = message["link"]
                else:
                    self._take_files(message["files"], shared)
                    control.send(shared=True)
        finally:
            # A file that was rewritten while it was read may have left wrong bytes on the device, under a sound hash.
            is_tainted = any(_file_state(path) != state for path, state in shared.items())
            control.send(ends=self._leave(keep_warm, is_tainted))

    @staticmethod
    def _begin_afresh(worker: Worker, keep_warm: float) -> None:
        """If the device process has hung, so does this. The command then replaces the worker."""
        resources = worker.resources
        resources.registry.keep_warm_seconds = max(keep_warm, KEEP_WARM_SECONDS)
        with resources.device_queue.take("a new command"):
            resources.device.ask("reset_peak")

    def _say_when_open(self, control: ControlSocket) -> None:
        self._opened.wait()
        if self._worker:
            control.send(address=self._worker.addresses[0], link=self._link, stays=not self._retiring)
        else:
            control.send(failure=self._failure)

    def _take_files(self, files: dict[str, Any], shared: dict[str, tuple[int, ...] | None]) -> None:
        from sdnet_worker.cache import WeightFile  # imported late, so that the socket is there early

        assert self._worker
        known = self._worker.resources.shared_files
        for path, file in files.items():
            shared.setdefault(path, _file_state(path))
            size, modified = file["stamp"]
            for digest, (offset, length) in file["weights"].items():
                known[digest] = WeightFile(path, offset, length, (size, modified))

    def _leave(self, keep_warm: float, is_tainted: bool) -> bool:
        """Start the timer if this was the last command. Returns whether the worker ends now."""
        with self._lock:
            self._commands -= 1
            self._retiring |= is_tainted
            if self._commands:
                return False
            if self._retiring or not keep_warm or not self._worker:
                self._retiring = True
                self.ended.set()
                return True
            self._ends_at = time.monotonic() + keep_warm
            self._worker.resources.shared_files.clear()  # each command says where its own files are
            return False
