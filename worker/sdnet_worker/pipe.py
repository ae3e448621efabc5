"""The private connection between a worker and its device process. Nothing else can reach it, so it carries pickles."""

from __future__ import annotations

import os
import pickle
import select
import socket
import struct
from typing import Any, TextIO

_LENGTH = struct.Struct("<Q")


def take_standard_input() -> TextIO:
    """On Windows, loading a library hangs while another thread waits on standard input, so move it out of the way."""
    taken = os.fdopen(os.dup(0), encoding="utf-8")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken


class Pipe:
    """Every method raises EOFError once the other process has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # select() fails on descriptors above 1023, but Windows has nothing else.
        self._poll = select.poll() if hasattr(select, "poll") else None
        if self._poll:
            self._poll.register(connection, select.POLLIN)

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message, protocol=5)
        try:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)
        except OSError as error:
            raise EOFError from error

    def ready(self, seconds: float) -> bool:
        if self._poll:
            return bool(self._poll.poll(seconds * 1000))
        return bool(select.select([self._socket], [], [], seconds)[0])

    def receive(self) -> tuple[Any, ...]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except OSError as error:
                raise EOFError from error
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def close(self) -> None:
        self._socket.close()
