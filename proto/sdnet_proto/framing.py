"""Tensors as frames of about a mebibyte, so that no message is large and small tensors share one.

A tensor that lies in memory that both ends of the stream share is one frame with its offset, and no data.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sdnet_proto.eight_bit import PACKED, can_pack, unpack
from sdnet_proto.encoding import MAX_TENSOR_BYTES
from sdnet_proto.failures import ProtocolError
from sdnet_proto.graph import Graph
from sdnet_proto.shared_memory import SharedMemory, aligned, empty_in
from sdnet_proto.sizes import MIB
from sdnet_proto.wire import FRAME_BYTES, MAX_NAME, Message, messages

BYTE = np.dtype("u1")
_F32 = np.dtype("<f4")
_DTYPES: dict[int, np.dtype] = {
    messages.Frame.F32: _F32,
    messages.Frame.F16: np.dtype("<f2"),
    messages.Frame.U8: BYTE,
    messages.Frame.PACKED: PACKED,
}
_TYPES = {dtype: number for number, dtype in _DTYPES.items()}


def keep_frame_memory() -> None:
    """Make glibc reuse the memory of frames, since page faults in fresh memory are slow in a virtual machine.

    glibc returns large blocks to the system at once, until it has seen a larger one freed. Others ignore this.
    """
    bytes(8 * MIB)


def wire_dtype(tensor: np.ndarray) -> np.dtype:
    """Any type but f16, pixels and packed codes travels as f32."""
    return tensor.dtype if tensor.dtype in _TYPES else _F32


def returned_shapes(graph: Graph, call: Message) -> dict[str, Sequence[int]]:
    """The outputs that come back at the end of each of the call's runs."""
    shapes = graph.output_shapes
    names = graph.outputs_of(call.section)
    return {name: shapes[name] for name in names if name not in graph.sent and name not in call.keep}


def room_shape(graph: Graph, call: Message) -> tuple[int, int]:
    """The bytes into which the device process writes a call's outputs. There is a row for each run."""
    shapes = returned_shapes(graph, call)
    sizes = (math.prod(shape) * (1 if name in graph.pixels else 4) for name, shape in shapes.items())
    return len(call.next_runs) + 1, sum(map(aligned, sizes))


def framed(
    kind: type[Message], tensors: Mapping[str, np.ndarray], shared: SharedMemory | None = None
) -> Iterator[Message]:
    """One or more Requests or Replies that carry the tensors. `shared` is the stream's memory."""
    message = kind()
    room = FRAME_BYTES
    for name, tensor in tensors.items():
        tensor = np.ascontiguousarray(tensor, wire_dtype(tensor))
        number = _TYPES[tensor.dtype]
        if shared and SharedMemory.holding(tensor) is shared:
            message.frames.add(name=name, type=number, shared_at=shared.offset_of(tensor))
            continue
        data = tensor.reshape(-1).view(BYTE)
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
    """Reassembles tensors of known shapes from their frames. A tensor takes no memory until its first frame has come.

    `shared` is the stream's memory. Tensors that come as bytes are put into `target`, where that has room. A worker
    `unpacks` the tensors that come in 8 bits, and a coordinator passes them on as they are.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        shared: SharedMemory | None = None,
        target: SharedMemory | None = None,
        unpacks: bool = False,
    ) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._shapes = shapes
        self._shared = shared
        self._target = target
        self._unpacks = unpacks
        self._whole: set[str] = set()
        self._partial: dict[str, tuple[np.ndarray, int]] = {}  # with the bytes that have come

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
            is_ragged = frame.type == messages.Frame.PACKED and not can_pack(math.prod(self._shapes[name]))
            if frame.type not in _DTYPES or is_ragged:
                raise ProtocolError(f"the tensor {name!r} is of no known type")
            tensor = self._view(frame) if frame.HasField("shared_at") else self._append(frame)
            if tensor is not None:
                self.tensors[name] = unpack(tensor) if self._unpacks and tensor.dtype == PACKED else tensor
                self._whole.add(name)
                completed.append(name)
        return completed

    def _view(self, frame: Message) -> np.ndarray:
        if self._shared is None or frame.name in self._partial:
            raise ProtocolError(f"the tensor {frame.name!r} cannot be in shared memory")
        return self._shared.view(frame.shared_at, self._shapes[frame.name], _DTYPES[frame.type])

    def _append(self, frame: Message) -> np.ndarray | None:
        """Returns the tensor if this frame completes it."""
        name = frame.name
        dtype = _DTYPES[frame.type]
        if name not in self._partial:
            self._check_room()
            self._partial[name] = empty_in(self._target, self._shapes[name], dtype), 0
        tensor, start = self._partial.pop(name)
        piece = frame.data
        end = start + len(piece)
        if dtype != tensor.dtype or frame.offset != start or not start < end <= tensor.nbytes:
            raise ProtocolError(f"the frames of {name!r} do not make a tensor of {tensor.shape}")
        tensor.reshape(-1).view(BYTE).data[start:end] = piece
        if end == tensor.nbytes:
            return tensor
        self._partial[name] = tensor, end
        return None

    def _check_room(self) -> None:
        """A graph's limits do not bound how much its peers send before the run reads any of it, so this does."""
        whole = sum(tensor.nbytes for tensor in list(self.tensors.values()))
        if whole + sum(tensor.nbytes for tensor, _ in self._partial.values()) > 2 * MAX_TENSOR_BYTES:
            raise ProtocolError("more tensors came than the run has read")
