"""The memory that one Work stream shares with a worker of the same user on this machine."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import numpy as np

from sdnet_proto.addresses import is_loopback, own_addresses, split_address
from sdnet_proto.failures import ProtocolError
from sdnet_proto.framing import BYTE, wire_dtype
from sdnet_proto.shared_memory import TINY_VALUES, MemoryAddress, SharedMemory
from sdnet_proto.wire import Message


class StreamMemory:
    """The worker creates it, and only this side allocates in it.

    What an exchange has lent to the worker is reused only after that exchange's `done`. An exchange that ends in any
    other way ends its stream, so nothing is ever written over what a cancelled or resumed call still reads.
    """

    def __init__(self, address: str) -> None:
        self.shared: SharedMemory | None = None
        self._address = address
        self._proof = b""
        self._has_asked = False
        self._lent: list[np.ndarray] = []

    def ask(self, request: Message) -> None:
        """Make the stream's first request ask for the memory. The answer comes in time for the second exchange."""
        if not self._has_asked:
            self._has_asked = True
            if self._is_here():
                request.memory_proof = self._proof = secrets.token_bytes(16)

    def _is_here(self) -> bool:
        if self._address.startswith("unix:"):
            return True
        host = split_address(self._address)[0] if self._address else ""
        return is_loopback(host) or host in own_addresses()

    def accept(self, offer: Message) -> None:
        """Only the worker has heard the proof, so a memory whose name begins with it is the worker's."""
        if not self._proof:
            raise ProtocolError("a worker offered memory that was not asked for")
        proof = self._proof.hex()
        self._proof = b""
        # Whoever put a relay or a tunnel in the way meant the traffic to take it.
        is_direct = self._address.startswith("unix:") or offer.port in (0, split_address(self._address)[1])
        if offer.name.startswith(proof) and is_direct:
            self.shared = SharedMemory.open(MemoryAddress(offer.pid, offer.descriptor, offer.name))

    def lend(self, tensor: np.ndarray) -> np.ndarray:
        """The tensor in the shared memory, or else as it was. An earlier run's output may be there already."""
        dtype = wire_dtype(tensor)
        if self.shared is None:
            return tensor
        if SharedMemory.holding(tensor) is not self.shared or tensor.dtype != dtype:
            if tensor.size <= TINY_VALUES:
                return tensor
            copy = self.shared.allocate(tensor.shape, dtype)
            if copy is None:
                return tensor
            copy[...] = tensor
            tensor = copy
        self._lent.append(tensor)
        return tensor

    def lend_room(self, shape: Sequence[int]) -> int | None:
        """The offset of so many bytes for the worker to write, if there is room."""
        if self.shared is None or (room := self.shared.allocate(shape, BYTE)) is None:
            return None
        self._lent.append(room)
        return self.shared.offset_of(room)

    def bytes_among(self, tensors: Sequence[np.ndarray]) -> int:
        return sum(tensor.nbytes for tensor in tensors if self.shared and SharedMemory.holding(tensor) is self.shared)

    def take_back(self) -> None:
        """The exchange is done. Outputs stay where they are for as long as the caller has their arrays."""
        self._lent = []

    def close(self) -> None:
        """An output that the caller still has would otherwise keep all the pages that the stream has touched."""
        if self.shared:
            self.shared.trim()
