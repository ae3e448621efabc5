"""Outputs that stay in the device process, to be the inputs of later runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from sdnet_proto.failures import LacksKept
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import MIB

KeptKey = tuple[str, int]  # a coordinator's name, which no other coordinator knows, and its number for the tensor

MAX_TENSORS = 1024


def kept_limit(device: DeviceInfo) -> int:
    """A phone's or a processor's kept tensors take the memory that its weights need."""
    return (128 if device.shares_host_memory else 512) * MIB


class KeptTensors:
    """The least recently used go first. Those of the latest run stay whatever their size."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._arrays: dict[KeptKey, np.ndarray] = {}  # in the order of their last use

    def get(self, key: KeptKey) -> np.ndarray:
        if key not in self._arrays:
            raise LacksKept("a tensor that it kept is no longer there")
        self._arrays[key] = self._arrays.pop(key)
        return self._arrays[key]

    def put(self, arrays: Mapping[KeptKey, np.ndarray], in_use: Collection[KeptKey] = ()) -> None:
        """`in_use` are the other tensors that the same run reads or keeps."""
        if not arrays:
            return
        self._arrays.update(arrays)
        size = sum(array.nbytes for array in self._arrays.values())
        for key in [key for key in self._arrays if key not in arrays and key not in in_use]:
            if size <= self._limit and len(self._arrays) <= MAX_TENSORS:
                return
            size -= self._arrays.pop(key).nbytes

    def drop(self, owner: str, numbers: Iterable[int] | None) -> None:
        """With None, all of this coordinator's tensors go."""
        if numbers is None:
            numbers = [number for name, number in self._arrays if name == owner]
        for number in numbers:
            self._arrays.pop((owner, number), None)
