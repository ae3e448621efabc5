"""Memory that processes of one user on one machine share, so that a tensor passes between them as an offset.

It is a Linux memfd. That has no name in any file system, so it ends with the last process that maps it, and the size of
/dev/shm does not limit it. Its size is sealed, so no peer can shrink it under a reader. Only pages that have been
touched take memory. Other systems get none, and their tensors travel as bytes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdnet_proto.failures import ProtocolError
from sdnet_proto.sizes import MIB

MAX_BYTES = 256 * MIB
ALIGNMENT = 64
TINY_VALUES = 64  # an input of no more, such as a timestep, is quicker to send than to place
_MAX_ARRAYS = 1024  # each allocation looks at them all
_PREFIX = "sdnet-"

if sys.platform != "win32":
    import fcntl


class MemoryAddress(NamedTuple):
    """How another process finds a shared memory. The name is random."""

    pid: int
    descriptor: int
    name: str


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class SharedMemory(mmap.mmap):
    """Of the processes that map it, only one may allocate. A stretch is in use while an array on it is alive there.

    It is never closed, since its arrays hold it and it ends with the last of them.
    """

    def __new__(cls, descriptor: int, address: MemoryAddress) -> SharedMemory:
        return super().__new__(cls, descriptor, 0)

    def __init__(self, descriptor: int, address: MemoryAddress) -> None:
        self.address = address
        self._start = np.frombuffer(self, np.uint8, 1).ctypes.data
        self._lock = threading.RLock()
        self._serials = itertools.count()
        self._arrays: weakref.WeakValueDictionary[tuple[int, int, int], np.ndarray] = weakref.WeakValueDictionary()

    @classmethod
    def create(cls, size: int, proof: str = "") -> SharedMemory | None:
        """Returns None where the system has none to give. The name begins with `proof`."""
        if not hasattr(os, "memfd_create"):
            return None
        name = proof + secrets.token_hex(16)
        try:
            with contextlib.ExitStack() as undo:
                descriptor = os.memfd_create(_PREFIX + name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                undo.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
                memory = cls(descriptor, MemoryAddress(os.getpid(), descriptor, name))
                weakref.finalize(memory, undo.pop_all().close)
                return memory
        except OSError:
            return None

    @classmethod
    def open(cls, address: MemoryAddress) -> SharedMemory | None:
        """Returns None unless the address leads to a sealed memfd of that name, which this user owns."""
        if not hasattr(os, "memfd_create"):
            return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            # The numbers may come from another machine. O_PATH pins what they lead to here without opening it.
            pinned = os.open(f"/proc/{address.pid:d}/fd/{address.descriptor:d}", os.O_PATH)
            stack.callback(os.close, pinned)
            path = f"/proc/self/fd/{pinned}"
            is_named_so = os.readlink(path).removesuffix(" (deleted)") == f"/memfd:{_PREFIX}{address.name}"
            if not is_named_so or os.fstat(pinned).st_uid != os.geteuid():
                return None
            descriptor = os.open(path, os.O_RDWR)
            stack.callback(os.close, descriptor)
            is_sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if is_sealed and 0 < os.fstat(descriptor).st_size <= MAX_BYTES:
                return cls(descriptor, address)
        return None

    @staticmethod
    def holding(array: np.ndarray) -> SharedMemory | None:
        """The shared memory in which the array lies in one piece, if there is one."""
        base: object = array
        while isinstance(base, np.ndarray):
            base = base.base
        return base if isinstance(base, SharedMemory) and array.flags.c_contiguous else None

    def offset_of(self, array: np.ndarray) -> int:
        return array.ctypes.data - self._start

    def view(self, offset: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """The array at an offset that a peer has named."""
        end = offset + math.prod(shape) * dtype.itemsize
        if offset % dtype.itemsize or not 0 <= offset <= end <= len(self):
            raise ProtocolError("a tensor lies outside the shared memory, or is not aligned")
        array = np.ndarray(shape, dtype, self, offset)  # numpy makes this the base of every view that is taken of it
        with self._lock:
            self._arrays[offset, end, next(self._serials)] = array
        return array

    def allocate(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray | None:
        """Returns None if there is no room. The lowest stretch is taken, since its pages have been faulted in."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if len(self._arrays) < _MAX_ARRAYS:
                for start, end in self._gaps(ALIGNMENT):
                    if size <= end - start:
                        return self.view(start, shape, dtype)
        return None

    def trim(self) -> None:
        """Give the pages that no array uses back to the system."""
        with self._lock, contextlib.suppress(OSError):
            for start, end in self._gaps(mmap.PAGESIZE):
                self.madvise(mmap.MADV_REMOVE, start, end - start)

    def _gaps(self, alignment: int) -> Iterator[tuple[int, int]]:
        free = 0
        for start, end, _ in [*sorted(self._arrays), (len(self), len(self), 0)]:
            start -= start % alignment
            if start > free:
                yield free, start
            free = max(free, aligned(end, alignment))


def empty_in(memory: SharedMemory | None, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array in the shared memory if that has room, and else a private one."""
    array = memory.allocate(shape, dtype) if memory and math.prod(shape) > TINY_VALUES else None
    return np.empty(shape, dtype) if array is None else array
