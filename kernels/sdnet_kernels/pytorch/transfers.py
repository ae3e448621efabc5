"""Copies between the host and a CUDA card, through pinned memory."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import numpy as np
import torch

from sdnet_kernels.backend import Launch, Region, WeightStore
from sdnet_kernels.pytorch.blocks import spans
from sdnet_kernels.pytorch.views import TORCH_TYPE, host_bytes, view
from sdnet_proto.sizes import MIB

STAGE_BYTES = 8 * MIB
THREADED_COPY_BYTES = MIB  # below this, waking torch's threads takes longer than copying


class Staging:
    """A ring of pinned blocks, so that the host reads the next weights while the card still works."""

    def __init__(self, device: torch.device) -> None:
        self._blocks = list(torch.empty(4, STAGE_BYTES, dtype=torch.uint8, pin_memory=True))
        self._free = [torch.cuda.Event() for _ in self._blocks]
        self._landing = torch.empty(STAGE_BYTES, dtype=torch.uint8, device=device)
        self._turn = 0

    def _next_block(self, nbytes: int) -> torch.Tensor:
        self._turn = (self._turn + 1) % len(self._blocks)
        self._free[self._turn].synchronize()
        return self._blocks[self._turn][:nbytes]

    def send(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        """The values on the card. They last until the next call."""
        source = host_bytes(values)
        if len(source) > STAGE_BYTES:
            landed = source.to(self._landing.device)
        else:
            pinned = self._next_block(len(source))
            if len(source) < THREADED_COPY_BYTES:
                pinned.numpy()[:] = source.numpy()
            else:
                pinned.copy_(source)
            landed = self._landing[: len(source)].copy_(pinned, non_blocking=True)
            self._free[self._turn].record()
        return landed.view(TORCH_TYPE[dtype]).view(values.shape)

    def fetch(self, values: torch.Tensor, bf16_as: torch.dtype = torch.float32) -> np.ndarray:
        """A copy of flat values."""
        dtype = bf16_as if values.dtype == torch.bfloat16 else values.dtype
        result = np.empty(len(values), np.float16 if dtype == torch.float16 else np.float32)
        for span in spans(len(values), STAGE_BYTES // result.itemsize):
            part = values[span]
            if part.dtype == torch.bfloat16:
                part = self._landing.view(dtype)[: len(part)].copy_(part)
            result[span] = self._next_block(part.nbytes).view(part.dtype).copy_(part).numpy()
        return result


class SideStream:
    """Copies that run beside the kernels."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._busy = torch.cuda.Stream(device), False

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Later work waits for the copies before these, and these wait for the work so far."""
        self.join()
        if pairs:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
            self._busy = True

    def join(self) -> None:
        """A graph that is being recorded may wait only for what it has started itself."""
        if self._busy:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._busy = False


class PinnedWeights(WeightStore):
    """It pins a mapping of its own, since torch would round the size up to a power of two and never give it back."""

    def __init__(self, nbytes: int, side: SideStream) -> None:
        self._bytes, self._side = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8), side
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), nbytes, 0))

    def keep(self, start: int, region: Region) -> None:
        self._bytes[start : start + region.nbytes].copy_(view(region, "u8", [region.nbytes]), non_blocking=True)

    def prefetch(self, weights: Sequence[tuple[int, Region]]) -> Launch:
        pairs = [(view(to, "u8", [to.nbytes]), self._bytes[start : start + to.nbytes]) for start, to in weights]
        return Launch(lambda: self._side.copy(pairs), 0)

    def close(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())
