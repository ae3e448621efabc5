"""Runs the device in a child process, and turns that process's crashes and hangs into barred variants."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sdnet_proto.errors import Cancelled, DeviceError, SdnetError
from sdnet_proto.reports import DeviceInfo, LoadOptions, MemoryReport
from sdnet_worker.files import WeightFile
from sdnet_worker.pipe import Pipe, spin_seconds
from sdnet_worker.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from sdnet_proto.chain import Chain, Tensors
    from sdnet_proto.graph import Graph

_TICK_SECONDS = 0.05
_OPEN_SECONDS = 180
_MAX_BARS = 32  # in one call
_CAREFUL_CALLS = 8  # that must pass before a crash which did not come again is let go
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Program:
    """A checked graph, and where its weights lie."""

    handle: bytes
    graph: Graph
    options: LoadOptions
    files: Mapping[str, WeightFile] | None = None  # replaced whole, never changed
    label: str = ""
    part: str = ""  # which part of a module it is, in words


class StaleWeights(SdnetError):
    """A weight's file changed after it was checked."""


class Caller:
    """Whoever a call is for. The methods are called on the calling thread."""

    def progress(self, stage: str, done: int, total: int) -> None:
        pass

    def decision(self, text: str, warning: bool = False) -> None:
        log.log(logging.WARNING if warning else logging.DEBUG, "%s", text)

    def input(self, name: str, seconds: float) -> np.ndarray | None:
        """A job or late input, or None if it has not come within `seconds`."""
        raise NotImplementedError

    def interim(self, outputs: Tensors, seconds: float) -> None:
        """A run of a chain has ended, and the next is under way."""
        raise NotImplementedError

    def send(self, name: str, values: np.ndarray) -> None:
        """An output that leaves during the run."""
        raise NotImplementedError

    def has_left(self) -> bool:
        return False

    def wants_to_stop(self) -> bool:
        return self.has_left()

    def wants_to_pause(self) -> bool:
        return False


class _Crash(Exception):
    def __init__(self, how: str, variant: str | None = None, killed: bool = False) -> None:
        self.how, self.variant, self.killed = how, variant, killed


def device_environment(device: str) -> dict[str, str]:
    """For a process that opens the device. Termux's driver path breaks other programs, so no other gets it."""
    environment = {name: value for name, value in os.environ.items() if name != "SDNET_KEY"}
    if device.partition(":")[0].lower() not in ("cpu", "cuda"):
        from sdnet_kernels.opencl.routes import driver_environment

        environment.update(driver_environment())
    return environment


class Supervisor:
    """Used by one thread at a time, except for `close`. Construction starts the child without waiting for it."""

    info: DeviceInfo
    memory: MemoryReport  # as of the last call that could change it

    def __init__(self, settings: Settings) -> None:
        self.busy_seconds = 0.0
        self.known: dict[bytes, Mapping[str, WeightFile] | None] = {}  # the graphs that the child has, with their files
        self._settings = settings
        self._environment = device_environment(settings.device)
        self._stall_seconds = settings.stall_seconds
        self._bars: dict[str, str] = {}
        self._careful_calls = 0
        self._closed = self._reset_due = False
        # Linux ends the child when the thread that started it ends, so that thread must outlast every call.
        self._starter = ThreadPoolExecutor(1, "device-starter")
        self._spawn()

    def _spawn(self) -> None:
        python, environment = sys.executable, self._environment
        if sys.platform == "win32":  # a virtual environment's python.exe is a launcher, whose id would get the socket
            python, environment = sys._base_executable, {**environment, "__PYVENV_LAUNCHER__": python}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = self._starter.submit(
                subprocess.Popen,
                [python, "-P", "-m", "sdnet_worker.device_process"],
                stdin=subprocess.PIPE,
                stdout=2,  # drivers print, and standard output may be a private pipe
                bufsize=0,
                env=environment,
                pass_fds=() if sys.platform == "win32" else (theirs.fileno(),),
                # Ctrl-C is for the service, which ends this process in good order.
                process_group=None if sys.platform == "win32" else 0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            ).result()
            assert self._process.stdin
            if sys.platform == "win32":
                self._process.stdin.write(theirs.share(self._process.pid).hex().encode() + b"\n")
            else:
                self._process.stdin.write(b"%d\n" % theirs.fileno())
        self._pipe = Pipe(ours, self._settings.stall_seconds)
        self._opened = False
        self._pipe.send("open", self._settings, self._careful_calls > 0, log.getEffectiveLevel())

    def wait_until_open(self) -> None:
        if self._closed:
            raise Cancelled("the worker is stopping")
        if self._process.poll() is not None and self._opened:
            self._restart()
        if self._opened:
            return
        try:
            self.info = self._await(Caller(), _OPEN_SECONDS)
            self._spin_seconds = spin_seconds(self.info, self._settings.duty)
        except _Crash as crash:
            raise DeviceError(f"the driver {crash.how} while opening the device; `sdnet doctor` tests it") from None
        except SdnetError:
            self._reap()
            raise
        finally:
            self._opened = True
        with contextlib.suppress(EOFError):
            for variant, reason in self._bars.items():
                self._pipe.send("bar", variant, reason)

    def call(
        self,
        kind: str,
        caller: Caller,
        program: Program | None = None,
        inputs: object = None,
        job: object = None,
        chain: Chain | None = None,
    ) -> Any:
        """The result of the engine's method `kind`. The work is tried again for as long as each crash teaches us."""
        unexplained = barred = 0
        self._reset_if_due()
        while True:
            self.wait_until_open()
            try:
                result = self._exchange(kind, caller, program, inputs, job, chain)
            except _Crash as crash:
                if self._closed or caller.wants_to_stop():
                    self._note(crash, Caller(), may_bar=True)
                    raise Cancelled from None
                explained = self._note(crash, caller, may_bar=barred < _MAX_BARS)
                barred, unexplained = barred + explained, unexplained + (not explained)
                if unexplained > 1:
                    remedy = "give the worker a lower --max-memory" if crash.killed else "`sdnet doctor` tests it"
                    raise DeviceError(f"the device process {crash.how}, and not for the first time; {remedy}") from None
                continue
            if self._careful_calls and kind == "run":
                self._careful_calls -= 1
                if not self._careful_calls:
                    with contextlib.suppress(EOFError):
                        self._pipe.send("careful", False)
            return result

    def _note(self, crash: _Crash, caller: Caller, may_bar: bool) -> bool:
        """Bar the variant to blame, if there is one. The system kills for want of memory, whatever is running."""
        if crash.variant is None or crash.killed or crash.variant in self._bars or not may_bar:
            self._careful_calls = _CAREFUL_CALLS
            if not self._closed:
                caller.decision(f"the device process {crash.how}; starting another, which watches each kernel", True)
            return False
        self._bars[crash.variant] = crash.how
        self._careful_calls = 0
        caller.decision(f"the kernel {crash.variant} {crash.how}, so it is barred on this device", True)
        return True

    def release(self, handle: bytes) -> None:
        if handle in self.known:
            del self.known[handle]
            self.ask("release", handle)

    def reset_peak(self) -> None:
        """From any thread. It takes effect before the next call, so that nobody waits for the device."""
        self._reset_due = True

    def _reset_if_due(self) -> None:
        if self._reset_due:
            self._reset_due = False
            self.ask("reset_peak")

    def ask(self, kind: str, handle: bytes = b"") -> None:
        """Housekeeping, which a process that has died no longer needs."""
        self._reset_if_due()
        if self._opened and self._process.poll() is None:
            with contextlib.suppress(_Crash, EOFError, SdnetError):
                self._pipe.send("call", kind, handle, None, None, None)
                self._await(Caller())

    def _exchange(
        self, kind: str, caller: Caller, program: Program | None, inputs: object, job: object, chain: Chain | None
    ) -> Any:
        # If the child has died, _await finds out how.
        with contextlib.suppress(EOFError):
            if program:
                if program.handle not in self.known:
                    self._pipe.send("define", program.handle, program.graph, program.options)
                    self.known[program.handle] = None
                if (files := program.files) is not None and self.known[program.handle] is not files:
                    self._pipe.send("files", program.handle, files)
                    self.known[program.handle] = files
            self._pipe.stay_awake(self._spin_seconds)
            self._pipe.send("call", kind, program.handle if program else b"", inputs, job, chain)
        return self._await(caller)

    def _await(self, caller: Caller, seconds: float = 0) -> Any:
        variant: str | None = None
        needed: str | None = None
        allowed = seconds or self._stall_seconds
        stopping = paused = False
        last = time.monotonic()
        try:
            while True:
                if not stopping and caller.wants_to_stop():
                    stopping, needed = True, None
                    self._tell("abort")
                if caller.wants_to_pause() != paused:
                    paused = not paused
                    self._tell("pause", paused)
                if needed is not None:
                    if (value := caller.input(needed, _TICK_SECONDS)) is not None:
                        needed = None
                        self._tell("input", value)
                    last = time.monotonic()
                if not self._pipe.ready(0 if needed is not None else _TICK_SECONDS):
                    # Time in which this process did not run either, as in a suspend, is not the kernel's fault.
                    now = time.monotonic()
                    allowed, last = allowed - min(now - last, 4 * _TICK_SECONDS), now
                    if allowed < 0:
                        self._reap()
                        raise _Crash("hung", variant)
                    continue
                match self._pipe.receive():
                    case "done", result, memory, busy_seconds:
                        self.memory = memory or self.memory
                        self.busy_seconds += busy_seconds
                        return result
                    case "interim", outputs, run_seconds:
                        caller.interim(outputs, run_seconds)
                    case "send", name, values:
                        caller.send(name, values)
                    case "failed", error:
                        raise error
                    case "changed", text:
                        raise StaleWeights(text)
                    case "broken", trace:
                        log.error("the device process failed:\n%s", trace)
                        self._reap()
                        raise _Crash(f"failed ({trace.strip().splitlines()[-1][:300]})", variant)
                    case "attempt", variant, seconds:
                        # A kernel that may honestly take minutes on its first run may do so again, unnamed.
                        self._stall_seconds = max(self._stall_seconds, seconds)
                        allowed = seconds or self._stall_seconds
                    case "need", name:
                        needed = None if stopping else name
                    case "progress", stage, done, total:
                        caller.progress(stage, done, total)
                    case "decision", text, warning:
                        caller.decision(text, warning)
                if variant is None:
                    allowed = self._stall_seconds
                last = time.monotonic()
        except EOFError:
            raise self._post_mortem(variant) from None
        except (SdnetError, _Crash):
            raise
        except BaseException:
            self._reap()  # it is still in the call, and would take the next one's messages for this one's
            raise

    def _tell(self, *message: object) -> None:
        with contextlib.suppress(EOFError):  # what it sent before it died says which variant was running
            self._pipe.send(*message)

    def _post_mortem(self, variant: str | None) -> _Crash:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        self._reap()
        if code is None:
            return _Crash("hung", variant)
        if sys.platform != "win32" and -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
            return _Crash("was killed by the system", variant, killed=True)
        return _Crash(f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})", variant)

    def _reap(self) -> None:
        self._process.kill()
        self._process.wait()
        self.known.clear()

    def _restart(self) -> None:
        self._reap()
        self._pipe.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._spawn()

    def close(self, *, idle: bool = False) -> None:
        """An idle engine is given a moment to put its affairs in order."""
        self._closed = True
        if idle:
            with contextlib.suppress(EOFError, subprocess.TimeoutExpired):
                self._pipe.send("close")
                self._process.wait(1)
        self._process.kill()
        self._process.wait()
