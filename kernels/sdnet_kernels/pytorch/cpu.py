"""The back end for the processor."""

from __future__ import annotations

import contextlib
import mmap
import platform
import sys
from collections.abc import Sequence

import numpy as np
import psutil
import torch

from sdnet_kernels.backend import BufferRegion, KernelTask, Layout, OutOfMemory, Tensor, Variant
from sdnet_kernels.expanding import QUANTISED
from sdnet_kernels.pytorch import attention, conv, layouts, norms, onednn
from sdnet_kernels.pytorch.base import TorchBackend
from sdnet_kernels.pytorch.elementwise import TorchElementwise
from sdnet_kernels.pytorch.expansion import TorchExpander, quantised_parts
from sdnet_kernels.pytorch.native.products import NativeExpander, NativeProduct, can_build
from sdnet_kernels.pytorch.norms import TorchTransformerOps
from sdnet_kernels.pytorch.onednn_attention import OneDnnAttention
from sdnet_kernels.pytorch.variant import TorchVariant
from sdnet_kernels.pytorch.views import TORCH_TYPE, TorchBuffer, host_bytes, spans, tensor_view, view
from sdnet_kernels.pytorch.winograd import OneDnnWinograd, RowWinograd
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import MIB

_DEEP_CHANNELS = 4096


def _processor_name() -> str:
    with contextlib.suppress(AttributeError, KeyError):
        if name := torch.cpu.get_capabilities()["cpu_name"]:
            return str(name)
    return platform.processor() or platform.machine()


def _has_bf16_arithmetic() -> bool:
    """oneDNN also offers bf16 where it must emulate it, which is slower than f32."""
    if not onednn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return platform.machine().lower() in ("aarch64", "arm64") or torch.cpu._is_avx512_bf16_supported()


def describe_processor() -> DeviceInfo:
    memory = psutil.virtual_memory().total
    return DeviceInfo(
        kind="cpu",
        index=0,
        name=_processor_name(),
        driver=f"torch {torch.__version__}",
        memory_bytes=memory,
        max_alloc_bytes=memory,
        shares_host_memory=True,
        dtypes=("bf16", "f32") if _has_bf16_arithmetic() else ("f32",),
        is_cpu=True,
    )


class CpuBackend(TorchBackend):
    probe_seconds = 5.0

    def __init__(self, device: DeviceInfo, threads: int | None) -> None:
        super().__init__(device, threads, TorchExpander(1 << 19))
        self.preferred_dtypes = device.dtypes
        self._held = self._peak = 0
        self._has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        self._has_native = can_build()
        self._products = [NativeProduct(integer=True)]
        if "bf16" in device.dtypes:
            self._products.append(NativeProduct(integer=False))
        cached = MIB * max(2, min(torch.get_num_threads(), 8))  # about what the cores' own caches hold
        if onednn.is_available():
            self.all_variants += [onednn.OneDnnFolded(16 * MIB), OneDnnWinograd(12 * MIB), RowWinograd(2 * cached)]
            self.all_variants += [onednn.OneDnn(8 * MIB), OneDnnAttention(2 * cached)]
        self.all_variants += [
            conv.TorchDirectConv(8 * MIB),
            conv.CpuIm2colConv(8 * MIB),
            attention.CpuSdpa(8 * MIB),
            attention.TorchBlockedAttention(cached),
            norms.BlockedGroupNorm(cached),
            norms.TorchWholeGroupNorm(8 * MIB),
            norms.TorchLayerNorm(cached // 2),
            TorchTransformerOps(cached // 2),
            TorchElementwise(),
        ]

    def quantised_variants(self, task: KernelTask) -> Sequence[Variant]:
        by_torch = super().quantised_variants(task)
        if not self._has_native or not (expanded := NativeExpander().variants(task, self.plain_variants)):
            return by_torch
        return [*(product for product in self._products if product.accepts(task)), *expanded, *by_torch[:1]]

    def plain_variants(self, task: KernelTask) -> Sequence[TorchVariant]:
        return sorted(super().plain_variants(task), key=lambda variant: variant.name != self._favourite(task))

    def _favourite(self, task: KernelTask) -> str | None:
        """The name of the variant to put first, if the usual order does not suit this processor.

        That order is for AVX-512. With AVX2 these variants are twice as quick, and take too long to be probed.
        """
        if self._has_avx512:
            return None
        if isinstance(task.op, FusedAttention):
            return "sdpa-flash"
        is_deep = isinstance(task.op, FusedConv) and task.weights[0][2] == 1 and task.inputs[0].c >= _DEEP_CHANNELS
        return "im2col" if is_deep else None

    def allocate(self, nbytes: int) -> TorchBuffer:
        # A mapping of its own goes back to the system when released, and its untouched pages cost nothing.
        try:
            if sys.platform == "win32":
                pages = mmap.mmap(-1, max(nbytes, 1))
            else:
                pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemory(f"the system refused {nbytes} bytes: {error}") from error
        buffer = TorchBuffer(torch.frombuffer(pages, dtype=torch.uint8))
        self._held += len(buffer.data)
        self._peak = max(self._peak, self._held)
        return buffer

    def release(self, buffer: TorchBuffer) -> None:
        self._held -= len(buffer.data)
        buffer.data = torch.empty(0, dtype=torch.uint8)
        if buffer.packed:
            buffer.packed.clear()
            onednn.heap.trim()

    def store(self, region: BufferRegion, layout: Layout, weight: HostTensor) -> None:
        packed = region.buffer.packed
        end = region.offset + layout.nbytes
        for offset in [start for start, old in packed.items() if start < end and region.offset < start + old.nbytes]:
            del packed[offset]
        if layout.name == QUANTISED:
            for target, values in quantised_parts(region, weight):
                target.copy_(host_bytes(values))
            return
        dims = layouts.stored_dims(layout.name, weight.data.shape)
        if layout.external:
            stored = torch.empty(dims, dtype=TORCH_TYPE[layout.dtype])
            packed[region.offset] = onednn.PackedFilters.of(stored, layout)
        else:
            stored = view(region, layout.dtype, dims)
        for span in spans(len(weight.data), MIB // weight.data[:1].nbytes):
            part = np.require(weight.data[span], requirements="A")
            source = host_bytes(part).view(TORCH_TYPE[weight.dtype]).view(part.shape)
            if weight.change:
                up, down = map(torch.from_numpy, weight.change)
                source = layouts.changed(source, up[span], down)
            if source.dtype != stored.dtype:
                source = source.float()  # torch vectorises conversions only from and to f32, and not while permuting
                source = source.to(stored.dtype) if layout.name.startswith(layouts.FILTERS) else source
            layouts.arrange(layout.name, source, stored, span.start)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        source = host_bytes(np.require(values, requirements="A"))
        tensor_view(tensor).view(-1).copy_(source.view(torch.float16 if values.itemsize == 2 else torch.float32))

    def read(self, tensor: Tensor) -> np.ndarray:
        return tensor_view(tensor).to(torch.float16 if tensor.dtype == "f16" else torch.float32, copy=True).numpy()

    def read_half(self, tensor: Tensor) -> np.ndarray:
        return tensor_view(tensor).half().numpy() if tensor.dtype == "bf16" else self.read(tensor)

    def synchronize(self) -> None:
        """Every launch has finished when it returns."""

    def free_bytes(self) -> None:
        return None

    def peak_bytes(self) -> int:
        """The peak of the buffers alone, because torch does not count its temporaries on a processor."""
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self._held
