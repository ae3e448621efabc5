"""The private connection between a worker and its device process. Nothing else can reach it, so it carries pickles.

An array that lies in shared memory is pickled as its offset. The sender keeps it alive while the other side uses it.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import select
import socket
import struct
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from sdnet_proto.reports import DeviceInfo
from sdnet_proto.shared_memory import MemoryAddress, SharedMemory
from sdnet_proto.sizes import MIB
from sdnet_proto.state import FIRST_SECTION, Turn
from sdnet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from sdnet_proto.chain import Chain
    from sdnet_worker.kept import KeptKey

_HEADER = struct.Struct("<QQ")  # the pickle's length, and how many arrays follow it
_LENGTH = struct.Struct("<Q")
_APART_BYTES = MIB // 4
_SPIN_SECONDS = 0.015
_CORES_TO_SPIN = 6


@dataclass
class RunOrder:
    """What the device process is told about a run, besides its graph and the arrays of its inputs."""

    job: Hashable = None
    chain: Chain | None = None
    turn: Turn = FIRST_SECTION
    half: bool = False  # outputs that fit f16 are returned in it
    kept_inputs: dict[str, KeptKey] = field(default_factory=dict)
    keep: dict[str, KeptKey] = field(default_factory=dict)  # the outputs and inputs that stay in that process
    room: np.ndarray | None = None  # shared bytes for the outputs, with a row for each run


class MappedMemories:
    """The shared memories that this process knows. The service creates them, and the device process opens them."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[MemoryAddress, SharedMemory] = weakref.WeakValueDictionary()
        self._opened: dict[MemoryAddress, SharedMemory] = {}

    def note(self, memory: SharedMemory) -> None:
        self._known[memory.address] = memory

    def find(self, address: MemoryAddress) -> SharedMemory | None:
        memory = self._known.get(address)
        if memory is None and (memory := SharedMemory.open(address)):
            self._known[address] = self._opened[address] = memory
        return memory

    def forget(self, address: MemoryAddress) -> None:
        self._opened.pop(address, None)


MAPPED = MappedMemories()


def _shared_array(address: tuple[int, int, str], offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    memory = MAPPED.find(MemoryAddress(*address))
    if memory is None:
        raise OSError("the worker's shared memory cannot be mapped")
    return memory.view(offset, shape, np.dtype(dtype))


class _OffsetPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and (memory := SharedMemory.holding(value)):
            return _shared_array, (tuple(memory.address), memory.offset_of(value), value.shape, value.dtype.str)
        return NotImplemented


def take_standard_input() -> TextIO:
    """On Windows, loading a library hangs while another thread waits on standard input, so move it out of the way."""
    taken = os.fdopen(os.dup(0), encoding="utf-8")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def spin_seconds(device: DeviceInfo, settings: WorkerSettings) -> float:
    """Waking a sleeping core can cost a tenth of a fast card's step. Only a desktop with cores to spare stays awake."""
    is_card = not device.is_cpu and not device.shares_host_memory and not settings.is_tab
    spare = is_card and settings.duty == 1 and len(usable_cores()) >= _CORES_TO_SPIN
    return _SPIN_SECONDS if spare else 0.0


class Pipe:
    """Every method raises EOFError once the other process has gone, or has kept a message waiting for `patience`."""

    def __init__(self, connection: socket.socket, patience: float | None = None) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # a whole picture at once, if the system allows
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self._socket = connection
        self._patience = patience
        self._spin_until = 0.0

    def stay_awake(self, seconds: float) -> None:
        """For this long, wait by polling in a busy loop instead of sleeping."""
        self._spin_until = time.perf_counter() + seconds

    def send(self, *message: Any) -> None:
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            """A picture goes straight from its array, since each copy of it would fault in fresh pages."""
            if (raw := buffer.raw()).nbytes < _APART_BYTES:
                return True
            large.append(raw)
            return False

        pickled = io.BytesIO()
        _OffsetPickler(pickled, protocol=5, buffer_callback=stays_inside).dump(message)
        data = pickled.getvalue()
        self._transfer(memoryview(_HEADER.pack(len(data), len(large)) + data), writing=True)
        for raw in large:
            self._transfer(memoryview(_LENGTH.pack(raw.nbytes)), writing=True)
            self._transfer(raw, writing=True)

    def ready(self, seconds: float) -> bool:
        return self._wait(False, seconds)

    def receive(self) -> tuple[Any, ...]:
        length, count = _HEADER.unpack(self._read(_HEADER.size))
        data = self._read(length)
        large = [self._read(*_LENGTH.unpack(self._read(_LENGTH.size))) for _ in range(count)]
        return pickle.loads(data, buffers=large)

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        self._transfer(memoryview(data), writing=False)
        return data

    def _transfer(self, rest: memoryview, writing: bool) -> None:
        while rest:
            try:
                count = self._socket.send(rest) if writing else self._socket.recv_into(rest)
            except BlockingIOError:
                if self._wait(writing, self._patience):
                    continue
                raise EOFError from None
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            rest = rest[count:]

    def _wait(self, writing: bool, seconds: float | None) -> bool:
        while seconds != 0 and time.perf_counter() < self._spin_until:
            if self._poll(writing, 0):
                return True
        return self._poll(writing, seconds)

    def _poll(self, writing: bool, seconds: float | None) -> bool:
        # select() fails on descriptors above 1023, but Windows has nothing else.
        if not hasattr(select, "poll"):
            if writing:
                return any(select.select([], [self._socket], [], seconds))
            return any(select.select([self._socket], [], [], seconds))
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT if writing else select.POLLIN)
        return bool(poll.poll(None if seconds is None else seconds * 1000))

    def close(self) -> None:
        self._socket.close()
