"""A local worker's process, for as long as this coordinator uses it. sdnet_worker/local.py is the other end."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sdnet.remote.errors import changed_file
from sdnet_proto.errors import DeviceError, error_from
from sdnet_proto.failures import problem_in
from sdnet_proto.key import Key
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.storage import PRIVATE_FILE
from sdnet_proto.weights import FileSpan, Weight
from sdnet_proto.wire import messages
from sdnet_worker.device_lists import LOCAL_COMMAND
from sdnet_worker.local_setup import worker_variables
from sdnet_worker.warm import ANSWER_SECONDS, ENDING_SECONDS, ControlSocket, LocalWorkerRecord, log_path

_RELAY_SECONDS = 0.1
log = logging.getLogger(__name__)


class LogRelay:
    """Copies to standard error what a warm worker and its driver write from now on.

    They write to a file, since whoever reads a command's output waits until every process has closed it.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._file.seek(0, os.SEEK_END)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="worker-log", daemon=True).start()

    def _follow(self) -> None:
        while not self._closed.wait(_RELAY_SECONDS):
            self._copy()

    def _copy(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if (text := self._decoder.decode(self._file.readall())) and sys.stderr:
                sys.stderr.write(text.replace("\r\n", "\n"))
                sys.stderr.flush()

    def close(self) -> None:
        self._closed.set()
        self._copy()
        with self._lock:
            self._file.close()


def _ended_as_it_started() -> DeviceError:
    return DeviceError("the local worker ended as it started", usage="`sdnet doctor` may say why")


def _spawn(instance: str, is_warm: bool) -> subprocess.Popen[bytes]:
    # A session of its own: Ctrl-C is for the coordinator, which then stops the work in good order.
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    with contextlib.ExitStack() as stack:
        detached: dict[str, Any] = {}
        if is_warm:  # It must hold nothing of the command's: no output, no console and no working directory.
            flags |= getattr(subprocess, "CREATE_NO_WINDOW", 0)
            detached["stderr"] = stack.enter_context(open(log_path(instance), "ab"))
            detached["cwd"] = Path(sys.executable).anchor
        environment = os.environ | worker_variables()
        environment.pop("SDNET_KEY", None)
        return subprocess.Popen(
            [*LOCAL_COMMAND, instance],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            creationflags=flags,
            **detached,
        )


def _await_record(child: subprocess.Popen[bytes], start: Mapping[str, object]) -> LocalWorkerRecord:
    assert child.stdin and child.stdout
    with child.stdout, contextlib.suppress(OSError):
        child.stdin.write(json.dumps(start).encode() + b"\n")
        child.stdin.flush()
        for line in child.stdout:
            if line.startswith(b'{"record"') and (record := LocalWorkerRecord.from_json(json.loads(line)["record"])):
                return record
    raise _ended_as_it_started()


class LocalProcess:
    """Holds a connection to the worker's control socket. However this process ends, the worker sees it close."""

    def __init__(self, record: LocalWorkerRecord, control: ControlSocket, relay: LogRelay | None) -> None:
        """Only a warm worker has a `relay`. Any other writes to this process's standard error itself."""
        self.pid = record.pid
        self.key = Key(record.key)
        self.stays_warm = False  # known once it is open
        self.link: tuple[float, float] | None = None  # as an earlier command measured it
        self._record = record
        self._control = control
        self._relay = relay
        self._child: subprocess.Popen[bytes] | None = None  # if this process started it
        self._is_open = False
        self._lock = threading.Lock()
        self._stamps: dict[tuple[str, FileSpan], tuple[int, int]] = {}

    @classmethod
    def start(
        cls,
        settings: Mapping[str, object],
        candidates: Sequence[DeviceInfo] = (),
        keep_warm: float = 0,
        setup: str = "",
    ) -> LocalProcess:
        """Returns once other commands can find the worker, which is before its device is open."""
        instance = secrets.token_hex(8)
        start = {
            "key": Key.generate().text,
            "settings": settings,
            "candidates": [dataclasses.asdict(device) for device in candidates],
            "keep_warm": keep_warm,
            "setup": setup,
            "log_level": log.getEffectiveLevel(),
        }
        with contextlib.ExitStack() as undo:
            relay = None
            if keep_warm:
                log_path(instance).touch(PRIVATE_FILE)
                undo.callback(log_path(instance).unlink, missing_ok=True)
                relay = LogRelay(log_path(instance))
                undo.callback(relay.close)
            child = _spawn(instance, bool(keep_warm))
            assert child.stdin
            undo.callback(child.wait)
            undo.callback(child.kill)
            with contextlib.suppress(BrokenPipeError), child.stdin:  # if it closes before the request, the worker ends
                record = _await_record(child, start)
                undo.callback(record.remove_files)
                if control := cls._ask_to_use(record, keep_warm, None):
                    undo.pop_all()
                    process = cls(record, control, relay)
                    process._child = child
                    return process
            raise _ended_as_it_started()

    @classmethod
    def join(cls, record: LocalWorkerRecord, keep_warm: float) -> LocalProcess | None:
        """Use a warm worker. The result is None if it has gone, is about to end, or has hung and was killed."""
        try:
            relay = LogRelay(log_path(record.instance))
        except OSError:
            record.retire()
            return None
        with contextlib.ExitStack() as undo:
            undo.callback(relay.close)
            try:
                if control := cls._ask_to_use(record, keep_warm, ANSWER_SECONDS):
                    undo.pop_all()
                    return cls(record, control, relay)
            except TimeoutError:
                log.warning("the warm worker %s does not answer, so another takes its place", record.name)
                record.wait_or_kill(0)
        return None

    @staticmethod
    def _ask_to_use(record: LocalWorkerRecord, keep_warm: float, seconds: float | None) -> ControlSocket | None:
        control = record.connect("use", keep_warm=keep_warm, log_level=log.getEffectiveLevel())
        if control is None:
            return None
        with contextlib.ExitStack() as undo:
            undo.callback(control.close)
            answer = control.receive(seconds)
            if answer.get("accepted"):
                undo.pop_all()
                return control
        if not answer.get("commands"):
            record.wait_or_kill(ENDING_SECONDS)
        return None

    @property
    def is_new(self) -> bool:
        return self._child is not None

    def wait_for_address(self) -> str:
        answer = self._control.receive()
        if "address" in answer:
            self._is_open = True
            self.stays_warm = self._relay is not None and answer["stays"]
            self.link = tuple(answer["link"]) if answer["link"] else None
            return answer["address"]
        self.leave()
        if "failure" in answer:
            failure = messages.Failure.FromString(bytes.fromhex(answer["failure"]))
            raise error_from(DeviceError, problem_in(failure))
        raise _ended_as_it_started()

    def share(self, weights: Iterable[Weight]) -> bool:
        """Tell the worker where these weights are in their files. Returns whether it is still running."""
        files: dict[Path, dict[str, Any]] = {}
        for weight in weights:
            if isinstance(span := weight.location, FileSpan):
                if span.path not in files:
                    files[span.path] = {"stamp": _stamp(span.path), "weights": {}}
                file = files[span.path]
                stamp = file["stamp"]
                # The worker trusts these bytes unchecked, so a file that has changed since it was shared is hashed.
                known = self._stamps.get((weight.digest, span), stamp)
                if span.offset + span.length > stamp[0] or (known != stamp and not _matches(span, weight.digest)):
                    raise changed_file(span.path)
                self._stamps[weight.digest, span] = stamp
                file["weights"][weight.digest] = (span.offset, span.length)
        with self._lock:
            self._control.send(files={os.path.abspath(path): file for path, file in files.items()})
            return "shared" in self._control.receive()

    def remember_link(self, bytes_per_second: float, round_trip_seconds: float) -> None:
        with self._lock:
            self._control.send(link=(bytes_per_second, round_trip_seconds))

    def leave(self) -> None:
        """Stop using the worker. If it ends for that reason, this waits until it has."""
        answer = {}
        if self._is_open and self._lock.acquire(timeout=1):
            with contextlib.suppress(TimeoutError):
                self._control.send(leave=True)
                answer = self._control.receive(ANSWER_SECONDS)
            self._lock.release()
        if answer.get("ends"):
            self._close(ENDING_SECONDS)
        else:
            self._close(None if self._relay else 0)

    def kill(self) -> None:
        self._close(0)

    def _close(self, seconds: float | None) -> None:
        """The worker is killed unless it ends in `seconds`. With None it is left to run."""
        self._control.close()
        if seconds is not None:
            self._record.wait_or_kill(seconds)
        if self._child and seconds is not None:
            self._child.kill()
            self._child.wait()
        elif self._child:  # A long-lived program would otherwise be left with a zombie.
            with contextlib.suppress(RuntimeError):  # Python may refuse threads at exit
                threading.Thread(target=self._child.wait, name="worker-reaper", daemon=True).start()
        if self._relay:
            self._relay.close()


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        raise changed_file(path) from None
    return status.st_size, status.st_mtime_ns


def _matches(span: FileSpan, digest: str) -> bool:
    return hashlib.sha256(span.map()).hexdigest() == digest
