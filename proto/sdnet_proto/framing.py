"""Tensors as frames of about a mebibyte, so that no message is large and small tensors share one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sdnet_proto.encoding import MAX_TENSOR_BYTES
from sdnet_proto.failures import ProtocolError
from sdnet_proto.sizes import MIB
from sdnet_proto.wire import FRAME_BYTES, MAX_NAME, Message, messages

_DTYPES = {messages.Frame.F32: np.dtype("<f4"), messages.Frame.F16: np.dtype("<f2"), messages.Frame.U8: np.dtype("u1")}
_TYPES = {dtype: number for number, dtype in _DTYPES.items()}


def keep_frame_memory() -> None:
    """Make glibc reuse the memory of frames, since page faults in fresh memory are slow in a virtual machine.

    glibc returns large blocks to the system at once, until it has seen a larger one freed. Others ignore this.
    """
    bytes(8 * MIB)


def framed(kind: type[Message], tensors: Mapping[str, np.ndarray]) -> Iterator[Message]:
    """One or more Requests or Replies that carry the tensors. Any type but f16 and uint8 becomes f32."""
    message = kind()
    room = FRAME_BYTES
    for name, tensor in tensors.items():
        number = _TYPES.get(tensor.dtype, messages.Frame.F32)
        data = np.ascontiguousarray(tensor, _DTYPES[number]).reshape(-1).view(np.uint8)
        offset = 0
        while offset < len(data):
            if not room:
                yield message
                message = kind()
                room = FRAME_BYTES
            piece = data[offset : offset + room].tobytes()
            message.frames.add(name=name, type=number, offset=offset, data=piece)
            offset += len(piece)
            room -= len(piece)
    yield message


class Assembler:
    """Reassembles tensors of known shapes from their frames. It allocates only for the bytes that have arrived."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._shapes = shapes
        self._whole: set[str] = set()
        self._partial: dict[str, tuple[int, bytearray]] = {}

    @property
    def complete(self) -> bool:
        return len(self._whole) == len(self._shapes)

    def has_had(self, name: str) -> bool:
        """Whether the tensor has arrived whole, even if it has since been taken out of `tensors`."""
        return name in self._whole

    def add(self, frames: Iterable[Message]) -> list[str]:
        """Returns the names of the tensors that these frames complete."""
        completed = []
        for frame in frames:
            name = frame.name
            if name not in self._shapes or name in self._whole:
                raise ProtocolError(f"the tensor {name[:MAX_NAME]!r} was not expected")
            if name not in self._partial:
                self._check_room()
            if frame.type not in _DTYPES:
                raise ProtocolError(f"the tensor {name!r} is of no known type")
            number, data = self._partial.setdefault(name, (frame.type, bytearray()))
            size = math.prod(self._shapes[name]) * _DTYPES[number].itemsize
            piece = frame.data
            if frame.type != number or frame.offset != len(data) or not 0 < len(piece) <= size - len(data):
                raise ProtocolError(f"the frames of {name!r} do not make a tensor of {tuple(self._shapes[name])}")
            data += piece
            if len(data) == size:
                self.tensors[name] = np.frombuffer(data, _DTYPES[number]).reshape(self._shapes[name])
                del self._partial[name]
                self._whole.add(name)
                completed.append(name)
        return completed

    def _check_room(self) -> None:
        """A graph's limits do not bound how much its peers send before the run reads any of it, so this does."""
        whole = sum(tensor.nbytes for tensor in list(self.tensors.values()))
        if whole + sum(len(data) for _, data in self._partial.values()) > 2 * MAX_TENSOR_BYTES:
            raise ProtocolError("more tensors came than the run has read")
