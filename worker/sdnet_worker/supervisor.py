"""Runs the device in a child process, and disables the kernel variants that crash or hang that process."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sdnet_proto.device_kinds import parse_device
from sdnet_proto.errors import Cancelled, DeviceError, SdnetError
from sdnet_proto.reports import DeviceInfo, LoadOptions, MemoryReport
from sdnet_proto.shared_memory import MAX_BYTES, SharedMemory
from sdnet_proto.sizes import MIB
from sdnet_worker.pipe import MAPPED, Pipe, RunOrder, spin_seconds
from sdnet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    import numpy as np

    from sdnet_proto.chain import Tensors
    from sdnet_proto.graph import Graph
    from sdnet_worker.cache import WeightFile

_TICK_SECONDS = 0.05
# A first run reports each kernel four times. Waking this process for each report would take longer than most kernels.
_GATHER_SECONDS = 0.002
_OPEN_SECONDS = 180
_MAX_DISABLED = 32  # variants that one call may disable
_CAREFUL_CALLS = 8  # after an unexplained crash, this many runs report each kernel before it starts
# Where the device shares the host's memory, a step takes so long that copies hardly count, and the weights need it all.
_SCARCE_SHARED_BYTES = 4 * MIB
_MAX_SHARED_MEMORIES = 16
_RUN_DOCTOR = "`sdnet doctor` tests it"
log = logging.getLogger(__name__)


@dataclass(eq=False)
class DefinedGraph:
    """A graph that a coordinator has defined and the worker has checked, with the files of its weights."""

    handle: bytes
    graph: Graph
    options: LoadOptions
    files: Mapping[str, WeightFile] | None = None  # replaced whole, never changed
    label: str = ""
    part: str = ""  # which part of a module it is, in words


class StaleWeights(SdnetError):
    """A weight's file changed after it was checked."""


class DeviceCaller:
    """Receives the reports of a call on the device, and supplies its inputs, on the thread that made the call."""

    def started(self) -> None:
        """The device process has been given the call, so work that is done now does not delay it."""

    def progress(self, stage: str, done: int, total: int) -> None:
        pass

    def decision(self, text: str, warning: bool = False) -> None:
        log.log(logging.WARNING if warning else logging.DEBUG, "%s", text)

    def input(self, name: str, seconds: float) -> np.ndarray | None:
        """Return a job input or a late input, or None if it has not come within `seconds`."""
        raise NotImplementedError

    def interim(self, outputs: Tensors, seconds: float) -> None:
        """A run of a chain has ended, and the next is under way."""
        raise NotImplementedError

    def send(self, name: str, values: np.ndarray) -> None:
        """Pass on an output that leaves during the run."""
        raise NotImplementedError

    def has_left(self) -> bool:
        return False

    def wants_to_stop(self) -> bool:
        return self.has_left()

    def wants_to_pause(self) -> bool:
        return False


class _DeviceCrash(Exception):
    def __init__(self, how: str, variant: str | None = None, killed: bool = False) -> None:
        self.how = how
        self.variant = variant
        self.killed = killed


def _repeated(crash: _DeviceCrash) -> DeviceError:
    cause = f"the device process {crash.how}, and not for the first time"
    if crash.killed:
        return DeviceError(
            cause, remedy="give the worker a lower memory budget", usage="give the worker a lower --max-memory"
        )
    return DeviceError(cause, usage=_RUN_DOCTOR)


def device_environment(device: str) -> dict[str, str]:
    """The environment of a process that opens the device. Termux's driver path would break any other program."""
    environment = {name: value for name, value in os.environ.items() if name != "SDNET_KEY"}
    named = parse_device(device)
    if named is None or named[0] == "opencl":  # text that names no kind, such as "auto", may mean an OpenCL device
        from sdnet_kernels.opencl.android_driver import driver_environment

        environment.update(driver_environment())
    return environment


class Supervisor:
    """Starts the device process without waiting for it, and replaces it whenever it crashes or hangs.

    Only one thread at a time may use it, except for `close`.
    """

    info: DeviceInfo
    memory: MemoryReport  # as of the last call that could change it

    def __init__(self, settings: WorkerSettings, disabled: Mapping[str, str] | None = None) -> None:
        self.busy_seconds = 0.0
        self.known: dict[bytes, Mapping[str, WeightFile] | None] = {}  # the graphs that the child has, with their files
        self.shared: SharedMemory | None = None  # with the device process; only the service allocates in it
        self._memories: weakref.WeakSet[SharedMemory] = weakref.WeakSet()
        self._settings = settings
        self._environment = device_environment(settings.device)
        self._stall_seconds = settings.stall_seconds
        self._disabled = dict(disabled or {})  # the reason, by variant
        self._careful_calls = 0
        self._untold: deque[tuple[object, ...]] = deque()
        self._closed = self._reset_due = False
        # Linux ends the child when the thread that started it ends, so that thread must outlast every call.
        self._starter = ThreadPoolExecutor(1, "device-starter")
        self._spawn()

    def _spawn(self) -> None:
        python = sys.executable
        environment = self._environment
        if sys.platform == "win32":  # a virtual environment's python.exe is a launcher, whose id would get the socket
            python = sys._base_executable
            environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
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
            self.info = self._await(DeviceCaller(), _OPEN_SECONDS)
            self._spin_seconds = spin_seconds(self.info, self._settings)
            self._share_memory()
        except _DeviceCrash as crash:
            raise DeviceError(f"the driver {crash.how} while opening the device", usage=_RUN_DOCTOR) from None
        except SdnetError:
            self._reap()
            raise
        finally:
            self._opened = True
        with contextlib.suppress(EOFError):
            for variant, reason in self._disabled.items():
                self._pipe.send("disable", variant, reason)

    def _share_memory(self) -> None:
        """A system may give the memory and still forbid the child to open it. Then none is ever shared."""
        if self.shared is None and (memory := self._create_memory("")):
            self._tell("call", "map", b"", memory.address, None)
            self.shared = memory if self._await(DeviceCaller()) else None

    def stream_memory(self, proof: str) -> SharedMemory | None:
        """Any thread may call this. It gives a new memory for a coordinator to share with the device process."""
        return self._create_memory(proof) if self.shared and len(self._memories) < _MAX_SHARED_MEMORIES else None

    def _create_memory(self, proof: str) -> SharedMemory | None:
        memory = SharedMemory.create(_SCARCE_SHARED_BYTES if self.info.shares_host_memory else MAX_BYTES, proof)
        if memory:
            MAPPED.note(memory)
            self._memories.add(memory)
            weakref.finalize(memory, self._untold.append, ("unmap", memory.address))
        return memory

    def call(
        self,
        kind: str,
        caller: DeviceCaller,
        defined: DefinedGraph | None = None,
        inputs: object = None,
        order: RunOrder | None = None,
    ) -> Any:
        """Call the engine's method `kind`. After a crash it is tried again, until a second crash has no known cause."""
        unexplained = disabled = 0
        self._reset_if_due()
        while True:
            self.wait_until_open()
            try:
                result = self._exchange(kind, caller, defined, inputs, order)
            except _DeviceCrash as crash:
                if self._closed or caller.wants_to_stop():
                    self._blame(crash, DeviceCaller(), may_disable=True)
                    raise Cancelled from None
                if self._blame(crash, caller, may_disable=disabled < _MAX_DISABLED):
                    disabled += 1
                else:
                    unexplained += 1
                if unexplained > 1:
                    raise _repeated(crash) from None
                continue
            if self._careful_calls and kind == "run":
                self._careful_calls -= 1
                if not self._careful_calls:
                    with contextlib.suppress(EOFError):
                        self._pipe.send("careful", False)
            return result

    def _blame(self, crash: _DeviceCrash, caller: DeviceCaller, may_disable: bool) -> bool:
        """Disable the variant that caused the crash, and return whether there was one.

        The system kills a process for lack of memory whatever it is running, so a kill is no variant's fault.
        """
        if crash.variant is None or crash.killed or crash.variant in self._disabled or not may_disable:
            self._careful_calls = _CAREFUL_CALLS
            if not self._closed:
                caller.decision(f"the device process {crash.how}; starting another, which watches each kernel", True)
            return False
        self._disabled[crash.variant] = crash.how
        self._careful_calls = 0
        caller.decision(f"the kernel {crash.variant} {crash.how}, so it is disabled on this device", True)
        return True

    def release(self, handle: bytes) -> None:
        if handle in self.known:
            del self.known[handle]
            self.ask("release", handle)

    def reset_peak(self) -> None:
        """Any thread may call this. It takes effect before the next call, so that nobody waits for the device."""
        self._reset_due = True

    def _reset_if_due(self) -> None:
        if self._reset_due:
            self._reset_due = False
            self.ask("reset_peak")

    def tell_later(self, *message: object) -> None:
        """Any thread may call this. The message is sent before the next call."""
        self._untold.append(message)

    @property
    def has_untold(self) -> bool:
        return bool(self._untold)

    def _tell_untold(self) -> None:
        while self._untold:
            self._pipe.send(*self._untold.popleft())

    def ask(self, kind: str, handle: bytes = b"") -> None:
        """Make a housekeeping call. A process that has died no longer needs it, so it is not restarted."""
        if kind == "trim" and self.shared:
            self.shared.trim()
        self._reset_if_due()
        if self._opened and self._process.poll() is None:
            with contextlib.suppress(_DeviceCrash, EOFError, SdnetError):
                self._tell_untold()
                self._pipe.send("call", kind, handle, None, None)
                self._await(DeviceCaller())

    def _exchange(
        self,
        kind: str,
        caller: DeviceCaller,
        defined: DefinedGraph | None,
        inputs: object,
        order: RunOrder | None,
    ) -> Any:
        # If the child has died, _await finds out how.
        with contextlib.suppress(EOFError):
            self._tell_untold()
            if defined:
                if defined.handle not in self.known:
                    self._pipe.send("define", defined.handle, defined.graph, defined.options)
                    self.known[defined.handle] = None
                if (files := defined.files) is not None and self.known[defined.handle] is not files:
                    self._pipe.send("files", defined.handle, files)
                    self.known[defined.handle] = files
            self._pipe.stay_awake(self._spin_seconds)
            self._pipe.send("call", kind, defined.handle if defined else b"", inputs, order)
        caller.started()
        return self._await(caller)

    def _await(self, caller: DeviceCaller, seconds: float = 0) -> Any:
        variant: str | None = None
        needed: str | None = None
        allowed = seconds or self._stall_seconds
        stopping = paused = False
        last = time.monotonic()
        try:
            while True:
                if not stopping and caller.wants_to_stop():
                    stopping = True
                    needed = None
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
                    allowed -= min(now - last, 4 * _TICK_SECONDS)
                    last = now
                    if allowed < 0:
                        self._reap()
                        raise _DeviceCrash("hung", variant)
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
                        raise _DeviceCrash(f"failed ({trace.strip().splitlines()[-1][:300]})", variant)
                    case "attempt", variant, seconds:
                        # A kernel that may honestly take minutes on its first run may do so again, unnamed.
                        self._stall_seconds = max(self._stall_seconds, seconds)
                        allowed = seconds or self._stall_seconds
                        if not self._pipe.ready(0):
                            time.sleep(_GATHER_SECONDS)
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
        except (SdnetError, _DeviceCrash):
            raise
        except BaseException:
            self._reap()  # it is still in the call, and would take the next one's messages for this one's
            raise

    def _tell(self, *message: object) -> None:
        with contextlib.suppress(EOFError):  # what it sent before it died says which variant was running
            self._pipe.send(*message)

    def _post_mortem(self, variant: str | None) -> _DeviceCrash:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        self._reap()
        if code is None:
            return _DeviceCrash("hung", variant)
        if sys.platform != "win32" and -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
            return _DeviceCrash("was killed by the system", variant, killed=True)
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return _DeviceCrash(f"crashed ({ending})", variant)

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
        """End the device process. An idle one is given a second to close its engine."""
        self._closed = True
        if idle:
            with contextlib.suppress(EOFError, subprocess.TimeoutExpired):
                self._pipe.send("close")
                self._process.wait(1)
        self._process.kill()
        self._process.wait()
