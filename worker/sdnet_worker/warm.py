"""Finds, asks and ends this user's warm workers: the local workers that outlast the command that started them.

Each has a record in SDNET_HOME, and ends when that is removed. local_service.py answers the requests made here.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from errno import ECONNREFUSED
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sdnet_proto.addresses import split_address
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import PRIVATE_FILE, write_atomically

if TYPE_CHECKING:
    import psutil

VERSION = 1
ANSWER_SECONDS = 5.0  # a worker that is silent for this long has hung
ENDING_SECONDS = 3.0  # after which a worker that was to end is killed
SOCKET_FOLDER_PREFIX = "sdnet-local-"
log = logging.getLogger(__name__)


class ControlSocket:
    """A connection between a local worker and one of its user's processes, with a JSON object on each line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")

    def send(self, **message: object) -> None:
        with suppress(OSError):  # the next `receive` finds that the other side has gone
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float | None = None, most_bytes: int = -1) -> dict[str, Any]:
        """The next message, which is empty if the other side has gone. Raises TimeoutError after `seconds`."""
        try:
            self.socket.settimeout(seconds)
            message = json.loads(self._lines.readline(most_bytes))
        except TimeoutError:
            raise
        except (OSError, ValueError, RecursionError):
            return {}
        return message if isinstance(message, dict) else {}

    def close(self) -> None:
        with suppress(OSError):  # This wakes a thread that waits in `receive`, and a forked process cannot prevent it.
            self.socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def local_name(device: DeviceInfo) -> str:
    return f"local-{device.kind}:{device.index}" if device.index else f"local-{device.kind}"


@dataclass(frozen=True)
class LocalWorkerRecord:
    """How to reach a local worker, and what it was started for. Only a warm worker's record is stored."""

    instance: str  # random, and part of its command line
    pid: int
    control: str  # the path of its control socket, or IP:PORT
    key: str = field(repr=False)
    setup: str  # see local_setup.py
    spec: str  # the text that asked for its device, such as "auto"
    device: DeviceInfo | None  # until it is open, the one that it tries first, if that is known

    @property
    def name(self) -> str:
        return local_name(self.device) if self.device else f"local-{self.spec}"

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(self.to_json()).encode(), mode=PRIVATE_FILE)

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, stored: Any) -> LocalWorkerRecord | None:
        match stored:
            case {"version": version, "instance": str(instance), "pid": int(pid), "control": str(control)}:
                if version == VERSION and instance.isalnum() and pid > 0:
                    with suppress(KeyError, TypeError):
                        device = DeviceInfo.from_json(stored["device"]) if stored["device"] else None
                        return cls(instance, pid, control, stored["key"], stored["setup"], stored["spec"], device)
        return None

    def connect(self, request: str, **details: object) -> ControlSocket | None:
        """Make a request. If the worker has gone, as after a reboot, its files are removed and the result is None."""
        try:
            control = ControlSocket(self._open_socket())
        except (OSError, ValueError):
            self.remove_files()
            return None
        control.send(key=self.key, request=request, **details)
        return control

    def _open_socket(self) -> socket.socket:
        """Once a worker has gone, another user could take its port or its folder's name. So the owner is checked."""
        if not os.path.isabs(self.control):
            if not self._process():
                raise ProcessLookupError
            return socket.create_connection(split_address(self.control), ANSWER_SECONDS)
        path = Path(self.control)
        if not _is_private_folder(path.parent):
            raise PermissionError
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(ANSWER_SECONDS)
            connection.connect(os.fspath(path))
        except OSError:
            connection.close()
            raise
        return connection

    def _process(self) -> psutil.Process | None:
        """None once it has ended, even if another process now has its id."""
        import psutil  # imported late, since a command that finds its worker needs none

        with suppress(psutil.Error, OverflowError):
            process = psutil.Process(self.pid)
            if process.cmdline()[-1:] == [self.instance]:
                return process
        return None

    def wait_or_kill(self, seconds: float) -> None:
        """Return once it has ended and its device's memory is free. It is killed if that takes `seconds`."""
        import psutil

        if process := self._process():
            family = [process]
            with suppress(psutil.Error):
                family += process.children(recursive=True)
            if not _wait_for_end(family, seconds):
                for member in family:
                    with suppress(psutil.Error):
                        member.kill()
                _wait_for_end(family, ENDING_SECONDS)
        self.remove_files()

    def remove_files(self) -> None:
        for path in (record_path(self.instance), log_path(self.instance)):
            with suppress(OSError):
                path.unlink()
        if os.path.isabs(self.control):
            _remove_sockets(Path(self.control).parent)

    def retire(self, *, only_if_idle: bool = False) -> int | None:
        """End the worker, at once or else when the commands that use it have left.

        Returns how many commands use it, or None if it had gone already.
        """
        control = self.connect("retire", only_if_idle=only_if_idle)
        if control is None:
            return None
        with control:
            try:
                commands = int(control.receive(ANSWER_SECONDS).get("commands", 0))
            except TimeoutError:
                self.wait_or_kill(0)
                return 0
        if not commands:
            self.wait_or_kill(ENDING_SECONDS)
        return commands

    def status(self) -> dict[str, Any] | None:
        """What `sdnet workers` shows of it, or None if it has gone. Asking does not prolong its life."""
        control = self.connect("status")
        if control is None:
            return None
        with control:
            try:
                answer = control.receive(ANSWER_SECONDS)
            except TimeoutError:
                answer = {"answers": False}
        device = self.device.name if self.device else ""
        return {"name": self.name, "pid": self.pid, "device": device, **answer} if answer else None


def _wait_for_end(processes: list[psutil.Process], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(map(_is_running, processes)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)
    return True


def _is_running(process: psutil.Process) -> bool:
    """A zombie has ended. In a container there may be no process that ever collects it."""
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_private_folder(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    if sys.platform == "win32":  # where a folder takes its parent's access list
        return True
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _remove_sockets(folder: Path) -> None:
    if _is_private_folder(folder):
        with suppress(OSError):
            for path in filter(Path.is_socket, list(folder.iterdir())):
                path.unlink()
            folder.rmdir()


def remove_abandoned_sockets() -> None:
    """A worker that is killed together with its coordinator, as Ray does it, leaves its sockets' folder behind."""
    for grpc_socket in Path(tempfile.gettempdir()).glob(f"{SOCKET_FOLDER_PREFIX}*/grpc"):
        folder = grpc_socket.parent
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            if _is_private_folder(folder) and connection.connect_ex(os.fspath(folder / "control")) == ECONNREFUSED:
                _remove_sockets(folder)


def warm_folder() -> Path:
    return home(make=False).absolute() / "warm"


def record_path(instance: str) -> Path:
    return warm_folder() / f"{instance}.json"


def log_path(instance: str) -> Path:
    return warm_folder() / f"{instance}.log"


def warm_workers() -> list[LocalWorkerRecord]:
    """The records in this home. Some may be of workers that have gone."""
    records = []
    if _is_private_folder(warm_folder()):
        for path in sorted(warm_folder().glob("*.json")):
            with suppress(OSError, ValueError, RecursionError):
                records.append(LocalWorkerRecord.from_json(json.loads(path.read_bytes())))
    return list(filter(None, records))


def remove_orphaned_logs() -> None:
    """On Windows a worker cannot delete its log, which it has open. Call this only while no worker is starting."""
    for path in warm_folder().glob("*.log"):
        if not record_path(path.stem).exists():
            with suppress(OSError):
                path.unlink()


def may_share_memory(one: DeviceInfo | None, other: DeviceInfo | None) -> bool:
    """Whether one device's memory may be the other's too. None is a device that is not known yet."""
    if one is None or other is None:
        return True
    if one.shares_host_memory or other.shares_host_memory:
        return one.shares_host_memory and other.shares_host_memory
    # An index says nothing, since it depends on the driver and on variables such as CUDA_VISIBLE_DEVICES.
    return not (one.pci_address and other.pci_address) or one.pci_address == other.pci_address


def end_idle_workers(
    device: DeviceInfo | None = None, spare: Callable[[LocalWorkerRecord], bool] = lambda record: False
) -> None:
    """End the idle warm workers that may hold memory of this device, or with None of any device."""
    for record in warm_workers():
        is_rival = record.pid != os.getpid() and may_share_memory(device, record.device) and not spare(record)
        if is_rival and record.retire(only_if_idle=True) == 0:
            log.debug("the idle warm worker %s was ended, to free its memory", record.name)
