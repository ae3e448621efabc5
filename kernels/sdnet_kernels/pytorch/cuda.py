"""A CUDA card as a device."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from sdnet_kernels.backend import Launch, Layout, OutOfMemory, Region, Tensor
from sdnet_kernels.pytorch import attention, conv, layouts, norms
from sdnet_kernels.pytorch.base import TorchBackend
from sdnet_kernels.pytorch.blocks import spans
from sdnet_kernels.pytorch.elementwise import Elementwise
from sdnet_kernels.pytorch.views import MIB, TORCH_TYPE, Buffer, host_bytes, tensor_view, view
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.reports import DeviceInfo

log = logging.getLogger(__name__)
STAGE_BYTES = 8 * MIB
CUDNN_WORKSPACE_BYTES = 16 * MIB


def list_cards() -> list[DeviceInfo]:
    with warnings.catch_warnings(action="ignore"):  # a CUDA build on a machine with no driver warns
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    return [
        DeviceInfo(
            kind="cuda",
            index=index,
            name=card.name,
            driver=f"torch {torch.__version__}, CUDA {torch.version.cuda}",
            memory_bytes=card.total_memory,
            max_alloc_bytes=card.total_memory,
            shares_host_memory=bool(card.is_integrated),
            dtypes=("f16", "bf16", "f32") if card.major >= 8 else ("f16", "f32"),
        )
        for index, card in enumerate(cards)
    ]


def _configure_libraries() -> None:
    """Bounded workspaces, sums in f32, no TF32, and the same result at every run."""
    os.environ["CUDNN_CONV_WSCAP_DBG"] = str(CUDNN_WORKSPACE_BYTES // MIB)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:2"
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


@cache
def _stream(index: int) -> torch.cuda.Stream:
    """The default stream cannot be captured, and each further stream would get a cuBLAS workspace of its own."""
    return torch.cuda.Stream(index)


class _Uploader:
    """A ring of pinned blocks, so that the host reads the next weights while the card still works."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = torch.empty(4, STAGE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._free = [torch.cuda.Event() for _ in self._pinned]
        self._landing = torch.empty(STAGE_BYTES, dtype=torch.uint8, device=device)
        self._turn = 0

    def send(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        """The values on the card. They last until the next call."""
        source = host_bytes(values)
        if len(source) > STAGE_BYTES:
            landed = source.to(self._landing.device)
        else:
            self._turn = (self._turn + 1) % len(self._free)
            self._free[self._turn].synchronize()
            pinned = self._pinned[self._turn, : len(source)].copy_(source)
            landed = self._landing[: len(source)].copy_(pinned, non_blocking=True)
            self._free[self._turn].record()
        return landed.view(TORCH_TYPE[dtype]).view(values.shape)


class CudaBackend(TorchBackend):
    probe_seconds = 1.0
    widens_weights_freely = True
    # The upload block and cuBLAS's workspace share one 20 MiB segment of torch's allocator. The rest is its rounding.
    overhead_bytes = 44 * MIB

    def __init__(self, device: DeviceInfo, threads: int | None) -> None:
        super().__init__(device, threads)
        _configure_libraries()
        self.preferred_dtypes = device.dtypes
        self._card = torch.device("cuda", device.index)
        self._enter()
        self._uploader = _Uploader(self._card)
        self._pool = torch.cuda.graph_pool_handle()
        has_bf16 = "bf16" in device.dtypes
        self.all_variants += [
            *(conv.Im2col(24 * MIB), conv.Direct(12 * MIB, CUDNN_WORKSPACE_BYTES)),
            attention.CudaSdpa(16 * MIB, SDPBackend.EFFICIENT_ATTENTION),
            attention.Blocked(32 * MIB, multiplies_halves=has_bf16),
            *(norms.WholeGroupNorm(8 * MIB), norms.BlockedGroupNorm(128 * MIB), norms.LayerNorm(16 * MIB)),
            Elementwise(),
        ]

    def _enter(self) -> None:
        """The current card and stream belong to a thread, and the one that opened the device may not be its user."""
        torch.cuda.set_device(self._card)
        torch.cuda.set_stream(_stream(self.device.index))

    def allocate(self, nbytes: int) -> Buffer:
        self._enter()
        try:
            return Buffer(torch.empty(nbytes, dtype=torch.uint8, device=self._card))
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(f"{self.device.name} refused {nbytes} bytes") from error

    def release(self, buffer: Buffer) -> None:
        buffer.data.untyped_storage().resize_(0)  # frees it even while a forgotten launch holds a view
        torch.cuda.empty_cache()

    def store(self, region: Region, layout: Layout, weight: HostTensor) -> None:
        stored = view(region, layout.dtype, layouts.stored_dims(layout.name, weight.data.shape))
        most = STAGE_BYTES // 8 if layout.name == layouts.FOLDED else STAGE_BYTES  # folding makes wide temporaries
        for span in spans(len(weight.data), most // weight.data[:1].nbytes):
            layouts.arrange(layout.name, self._uploader.send(weight.data[span], weight.dtype), stored, span.start)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        target, flat = tensor_view(tensor).view(-1), values.reshape(-1)
        for span in spans(flat.size, STAGE_BYTES // flat.itemsize):
            target[span].copy_(self._uploader.send(flat[span], "f16" if flat.itemsize == 2 else "f32"))

    def synchronize(self) -> None:
        _stream(self.device.index).synchronize()

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self._card) - torch.cuda.memory_allocated(self._card)
        return torch.cuda.mem_get_info(self._card)[0] + cached

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._card)

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._card)

    def record(self, launches: Sequence[Launch]) -> Callable[[], object]:
        self._enter()
        torch.cuda.empty_cache()  # the graph's temporaries come from its own pool, so ordinary runs' ones would idle
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for launch in launches:
                launch.run()
        finally:
            graph.capture_end()
        return graph.replay
