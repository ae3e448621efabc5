"""Copies between the host and a CUDA card, through pinned memory."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from sdnet_kernels.backend import BufferRegion, DeviceStream, Launch, Tensor, WeightStore
from sdnet_kernels.pytorch.views import TORCH_TYPE, host_bytes, length, spans, tensor_view, view
from sdnet_proto.pixels import HALF_RANGE
from sdnet_proto.sizes import MIB

STAGE_BYTES = 8 * MIB
THREADED_COPY_BYTES = MIB  # a smaller weight is copied sooner than torch's threads could share it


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

    def send(self, values: np.ndarray, dtype: str, is_input: bool = False) -> torch.Tensor:
        """Copies the values to the card. The result is valid until the next call.

        A run's input may be an earlier run's result. That is pinned already, and is sent from where it is. Any other
        input is copied on this thread, since torch's threads sleep between runs and can take 5 ms to wake.
        """
        source = host_bytes(values)
        if len(source) > STAGE_BYTES:
            landed = source.to(self._landing.device)
        elif is_input and source.is_pinned():
            landed = self._landing[: len(source)].copy_(source, non_blocking=True)
        else:
            pinned = self._next_block(len(source))
            if is_input or len(source) < THREADED_COPY_BYTES:
                pinned.numpy()[:] = source.numpy()
            else:
                pinned.copy_(source)
            landed = self._landing[: len(source)].copy_(pinned, non_blocking=True)
            self._free[self._turn].record()
        return landed.view(TORCH_TYPE[dtype]).view(values.shape)

    def fetch(self, values: torch.Tensor, bf16_as: torch.dtype = torch.float32) -> np.ndarray:
        """Copies a flat tensor from the card."""
        dtype = bf16_as if values.dtype == torch.bfloat16 else values.dtype
        result = np.empty(len(values), np.float16 if dtype == torch.float16 else np.float32)
        for span in spans(len(values), STAGE_BYTES // result.itemsize):
            part = values[span]
            if part.dtype == torch.bfloat16:
                part = self._landing.view(dtype)[: len(part)].copy_(part)
            result[span] = self._next_block(part.nbytes).view(part.dtype).copy_(part).numpy()
        return result

    def start_fetching(self, values: torch.Tensor, as_pixels: bool) -> torch.Tensor:
        """Starts to copy a flat tensor into pinned memory of its own, which torch reuses once it is garbage."""
        if not as_pixels and values.dtype != torch.bfloat16:
            return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
        result = torch.empty(len(values), dtype=torch.uint8 if as_pixels else torch.float32, pin_memory=True)
        levels, floats = self._landing[: STAGE_BYTES // 4], self._landing[STAGE_BYTES // 4 :].view(torch.float32)
        for span in spans(len(values), len(floats)):
            part = floats[: length(span)].copy_(values[span])
            if as_pixels:
                part = levels[: len(part)].copy_(part.add_(1).mul_(HALF_RANGE).round_().clamp_(0, 255))
            result[span].copy_(part, non_blocking=True)
        return result


class CudaStream(DeviceStream):
    def __init__(self, device: torch.device, staging: Staging) -> None:
        self._card = device
        self._staging = staging

    def array(self, values: np.ndarray) -> torch.Tensor:
        if not values.shape:  # A number goes to the card too, or torch would divide by multiplying with its inverse.
            return torch.full((), float(values), dtype=torch.float32, device=self._card)
        dtype = torch.float16 if values.dtype == np.float16 else torch.float32
        pinned = torch.empty(values.shape, dtype=dtype, pin_memory=True)
        pinned.numpy()[:] = values
        return pinned.to(self._card, non_blocking=True)

    def copy_of(self, tensor: Tensor) -> torch.Tensor:
        return tensor_view(tensor).to(torch.float32, copy=True)

    def write(self, tensor: Tensor, array: torch.Tensor) -> None:
        tensor_view(tensor).copy_(array)

    def submit(self, work: Callable[[], object]) -> Callable[[], float]:
        start = _event_now()
        work()
        end = _event_now()

        def seconds() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return seconds

    def start_reading(
        self, tensors: Sequence[Tensor], pixels: Collection[Tensor] = ()
    ) -> Callable[[], list[np.ndarray] | None]:
        results = []
        peaks = []
        for tensor in tensors:
            values = tensor_view(tensor).view(-1)
            results.append(self._staging.start_fetching(values, tensor in pixels).view(tensor.shape))
            peak = torch.linalg.vector_norm(values, math.inf)  # NaN if any value is
            peaks.append(torch.empty_like(peak, device="cpu", pin_memory=True).copy_(peak, non_blocking=True))
        copied = _event_now()

        def arrays() -> list[np.ndarray] | None:
            copied.synchronize()
            return [result.numpy() for result in results] if all(map(math.isfinite, peaks)) else None

        return arrays


def _event_now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class SideStream:
    """A second CUDA stream, whose copies run while the kernels do."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._busy = False

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Starts the copies once the work so far is done. Later work waits only for the copies before these."""
        self.join()
        if pairs:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
            self._busy = True

    def join(self) -> None:
        """Makes later work wait for the copies.

        It skips an idle stream, since a recording may wait only for its own work.
        """
        if self._busy:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._busy = False


class PinnedWeights(WeightStore):
    """A weight store in pinned memory.

    It pins a mapping of its own, because torch would round the size up to a power of two and never give it back.
    """

    def __init__(self, nbytes: int, side: SideStream) -> None:
        self._bytes = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
        self._side = side
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), nbytes, 0))

    def keep(self, start: int, region: BufferRegion) -> None:
        self._bytes[start : start + region.nbytes].copy_(view(region, "u8", [region.nbytes]), non_blocking=True)

    def prefetch(self, weights: Sequence[tuple[int, BufferRegion]]) -> Launch:
        pairs = [(view(to, "u8", [to.nbytes]), self._bytes[start : start + to.nbytes]) for start, to in weights]
        return Launch(lambda: self._side.copy(pairs), 0)

    def close(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())
