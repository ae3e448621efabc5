"""The process that owns the device. A driver may crash or hang it; supervisor.py then starts another.

It receives `open` once, and then `define`, `files`, `disable`, `careful`, `drop`, `unmap` and `call`. During a call it
may receive `abort`, `pause` and `input`, and it sends `progress`, `decision`, `attempt`, `alive`, `need`, `send` and
`interim`. A call ends with `done`, `changed` (a weight's file has changed), `failed` (an error meant for the user) or
`broken` (a bug, after which the process is replaced).
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import math
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from sdnet_kernels.observer import Observer
from sdnet_proto.chain import Tensors
from sdnet_proto.errors import Cancelled, GraphError, SdnetError
from sdnet_proto.failures import portable
from sdnet_proto.framing import keep_frame_memory
from sdnet_proto.graph import Graph
from sdnet_proto.reports import LoadOptions
from sdnet_proto.shared_memory import aligned
from sdnet_proto.weights import FileSpan, Weight
from sdnet_worker.cache import WeightFile
from sdnet_worker.kept import KeptTensors, kept_limit
from sdnet_worker.phone import Duty
from sdnet_worker.pipe import MAPPED, Pipe, RunOrder, spin_seconds, take_standard_input
from sdnet_worker.settings import WorkerSettings

_PR_SET_PDEATHSIG = 1


class WeightChanged(SdnetError):
    """A weight's file is gone, or is not what was checked."""


class _PipeObserver(Observer):
    """Passes the engine's reports up the pipe, and obeys what comes down it."""

    def __init__(self, pipe: Pipe, duty: float) -> None:
        self.muted = False
        self._pipe = pipe
        self._duty = Duty(duty)
        self.rests = duty < 1
        self.on_processor = False
        self._processor_time = time.process_time()
        self._last_report = 0.0
        self.begin()

    def begin(self) -> None:
        self.busy_seconds = 0.0
        self._paused = self._attempting = self.has_attempted = False

    def progress(self, stage: str, done: int, total: int) -> None:
        if done in (0, total) or self._due(0.1):
            self._pipe.send("progress", stage, done, total)
        if not self._attempting:
            self._obey(0)

    def decision(self, text: str, warning: bool = False) -> None:
        if not self.muted:
            self._pipe.send("decision", text, warning)

    def attempt(self, variant: str | None, seconds: float = 0) -> None:
        self._attempting = variant is not None
        self.has_attempted = True
        self._pipe.send("attempt", variant, seconds)

    def pace(self, busy_seconds: float) -> None:
        elapsed = busy_seconds
        if self.on_processor:
            before = self._processor_time
            self._processor_time = time.process_time()
            busy_seconds = min(busy_seconds, self._processor_time - before)
        self.busy_seconds += busy_seconds
        now = time.monotonic()
        until = now + self._duty.rest_after(busy_seconds, now, elapsed - busy_seconds)
        if self._attempting:  # a rest here would be taken for a hang; it stays owed
            return
        self._obey(0)
        while True:
            if self._due(1):
                self._pipe.send("alive")
            rest = 0.5 if self._paused else until - time.monotonic()
            if rest < 0.001:
                return
            self._obey(min(rest, 0.5))

    def send(self, name: str, values: np.ndarray) -> None:
        self._pipe.send("send", name, values)

    def fetch(self, name: str) -> np.ndarray:
        self._pipe.send("need", name)
        while (message := self._receive())[0] != "input":
            pass
        return message[1]

    def _due(self, seconds: float) -> bool:
        now = time.monotonic()
        if now - self._last_report < seconds:
            return False
        self._last_report = now
        return True

    def _obey(self, seconds: float) -> None:
        if self._pipe.ready(seconds):
            self._receive()

    def _receive(self) -> tuple[Any, ...]:
        message = self._pipe.receive()
        if message[0] == "abort":
            raise Cancelled
        if message[0] == "pause":
            self._paused = message[1]
        return message


class _PipedInputs(Mapping[str, np.ndarray]):
    """New inputs come with the call. Late ones, and a job's from earlier calls, cross the pipe when they are read."""

    def __init__(self, graph: Graph, given: dict[str, np.ndarray], observer: _PipeObserver) -> None:
        self._names = graph.inputs
        self._received = graph.received
        self._values = given
        self._observer = observer

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._received:
            return self._observer.fetch(name)
        if name not in self._values and name in self._names:
            self._values[name] = self._observer.fetch(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _DeviceGraph:
    def __init__(self, graph: Graph, options: LoadOptions) -> None:
        self.graph = graph
        self.options = options
        self.files: dict[str, WeightFile] = {}

    def source(self, weight: Weight) -> memoryview:
        file = self.files[weight.digest]
        # Reading a mapped file that has shrunk would kill the process.
        if file.unchanged():
            with contextlib.suppress(FileNotFoundError):
                return FileSpan(Path(file.path), file.offset, file.length).map()
        raise WeightChanged(f"the file of the weight {weight.digest[:12]} has changed")


class _DeviceServer:
    def __init__(self, pipe: Pipe, settings: WorkerSettings, careful: bool) -> None:
        from sdnet_kernels.engine import Engine

        self._pipe = pipe
        self._observer = _PipeObserver(pipe, 1.0 if settings.is_tab else settings.duty)
        self._graphs: dict[bytes, _DeviceGraph] = {}
        backend = pkgutil.resolve_name(settings.backend)(settings.device, settings.threads)
        self._engine = Engine(
            backend, self._observer, max_memory=settings.max_memory, max_alloc=settings.max_alloc, careful=careful
        )
        self._observer.on_processor = backend.device.is_cpu and not settings.is_tab
        self._kept = KeptTensors(kept_limit(backend.device))
        self._spin_seconds = spin_seconds(backend.device, settings)
        if not backend.device.shares_host_memory:  # where it does, what is kept would come out of the budget
            keep_frame_memory()
        gc.freeze()  # or else each full collection would scan all of torch, in the middle of a step
        gc.enable()
        pipe.send("done", backend.device, self._engine.memory(), 0.0)

    def serve(self) -> None:
        while True:
            match self._pipe.receive():
                case "define", handle, graph, options:
                    self._graphs[handle] = _DeviceGraph(graph, options)
                case "files", handle, files:
                    self._graphs[handle].files = files
                case "disable", variant, reason:
                    self._observer.muted = True  # the supervisor has told the user, and repeats this at each start
                    self._engine.disable(variant, reason)
                    self._observer.muted = False
                case "careful", careful:
                    self._engine.careful = careful
                case "drop", owner, numbers:
                    self._kept.drop(owner, numbers)
                case "unmap", address:
                    MAPPED.forget(address)
                case "call", kind, handle, inputs, order:
                    self._call(kind, handle, inputs, order or RunOrder())
                    del inputs, order  # their arrays would keep a memory mapped
                case ("close",):
                    self._engine.close()
                    return
                # Anything else was meant for a call that had just ended.

    def _call(self, kind: str, handle: bytes, inputs: Any, order: RunOrder) -> None:
        self._observer.begin()
        try:
            result = self._perform(kind, handle, inputs, order)
        except WeightChanged as error:
            self._pipe.send("changed", str(error))
        except SdnetError as error:
            self._pipe.send("failed", portable(error))
        else:
            # A run that only replays allocates nothing, and asking the system about its memory would slow it.
            repeated = kind == "run" and not self._observer.has_attempted
            self._pipe.stay_awake(self._spin_seconds)
            self._pipe.send("done", result, None if repeated else self._engine.memory(), self._observer.busy_seconds)

    def _perform(self, kind: str, handle: bytes, inputs: Any, order: RunOrder) -> object:
        """`inputs` are a run's arrays, or the one argument of any other kind of call."""
        if kind == "map":
            return MAPPED.find(inputs) is not None
        if kind == "fetch":
            return self._kept.get(inputs)
        if kind == "forecast":
            return self._engine.forecast(inputs)
        if kind == "speed":
            return self._engine.speed(wide=inputs)
        if kind in ("trim", "reset_peak", "memory"):
            return getattr(self._engine, kind)()
        if kind == "release":
            gone = self._graphs.pop(handle)
            self._engine.release(gone.graph, gone.options)
            return None
        defined = self._graphs[handle]
        if kind == "run":
            return self._run(defined, inputs, order)
        if kind == "load":
            return self._engine.load(defined.graph, defined.source, defined.options)
        return self._engine.profile(defined.graph, defined.source, defined.options)

    def _run(self, defined: _DeviceGraph, arrays: dict[str, np.ndarray], order: RunOrder) -> Tensors:
        graph = defined.graph
        began = time.perf_counter()
        for name, key in order.kept_inputs.items():
            arrays[name] = _reshaped(self._kept.get(key), name, graph)
        inputs = _PipedInputs(graph, arrays, self._observer)
        in_use = {*order.kept_inputs.values(), *order.keep.values()}
        self._kept.put(
            {key: inputs[name].copy() for name, key in order.keep.items() if name not in graph.outputs}, in_use
        )

        # A chain that goes on after a crash must leave the rows of its finished runs as they are.
        rows = iter(() if order.room is None else order.room[len(order.chain.finished) if order.chain else 0 :])

        def report(outputs: Tensors) -> None:
            nonlocal began
            seconds = time.perf_counter() - began
            began += seconds
            self._pipe.send("interim", _placed(outputs, next(rows, None)), seconds)

        if order.chain:
            outputs = self._engine.follow(
                graph, defined.source, defined.options, inputs, order.job, order.chain, report
            )
        else:
            outputs = self._engine.run(graph, defined.source, defined.options, inputs, order.job, order.turn)
        self._kept.put({key: outputs[name] for name, key in order.keep.items() if name in outputs}, in_use)
        returned = {name: tensor for name, tensor in outputs.items() if name not in order.keep}
        if order.half:
            returned = {name: _halved(tensor) for name, tensor in returned.items()}
        return _placed(returned, next(rows, None))


def _placed(outputs: Tensors, row: np.ndarray | None) -> Tensors:
    """Copies of the outputs in a row of shared bytes, if there is one."""
    if row is None:
        return outputs
    copies = {}
    start = 0
    for name, tensor in outputs.items():
        copies[name] = row[start : start + tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)
        copies[name][...] = tensor
        start += aligned(tensor.nbytes)
    return copies


def _reshaped(kept: np.ndarray, name: str, graph: Graph) -> np.ndarray:
    dims = tuple(graph.inputs[name].dims)
    if kept.size != math.prod(dims):
        raise GraphError(f"the input {name!r} has the shape {kept.shape}, not {dims}")
    return kept if kept.shape == dims else kept.reshape(dims)


def _halved(tensor: np.ndarray) -> np.ndarray:
    fits = tensor.dtype == np.float32 and max(tensor.max(), -tensor.min()) <= np.finfo(np.float16).max
    return tensor.astype(np.float16) if fits else tensor


def _end_with_parent(lifeline: TextIO) -> None:
    """End this process when its parent ends, even if a driver has hung it and it never reads the closed pipe."""
    if sys.platform in ("linux", "android"):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return

    def watch() -> None:
        lifeline.read()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _connect(line: str) -> socket.socket:
    if sys.platform == "win32":
        return socket.fromshare(bytes.fromhex(line))
    import resource

    # Each mapped weight holds a descriptor. A core file of this process would fill a phone's disk.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return socket.socket(fileno=int(line))


def main() -> None:
    gc.disable()  # until the device is open, since it would take a sixth of the time of importing torch
    if hasattr(signal, "SIGTTOU"):  # it logs to the terminal from outside the foreground group
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    lifeline = take_standard_input()
    if not (line := lifeline.readline()):
        return
    connection = _connect(line)
    connection.set_inheritable(False)
    _end_with_parent(lifeline)
    pipe = Pipe(connection)
    with contextlib.suppress(EOFError):
        _, settings, careful, log_level = pipe.receive()
        logging.basicConfig(format="%(message)s")
        logging.getLogger("sdnet_kernels").setLevel(log_level)
        try:
            _DeviceServer(pipe, settings, careful).serve()
        except SdnetError as error:
            pipe.send("failed", portable(error))
        except Exception:
            pipe.send("broken", traceback.format_exc())
    sys.stderr.flush()
    os._exit(0)  # drivers are known to hang or crash in their exit handlers


if __name__ == "__main__":
    main()
