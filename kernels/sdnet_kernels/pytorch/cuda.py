"""The back end for a CUDA card."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, OutOfMemory, Tensor, Variant, WeightStore
from sdnet_kernels.expanding import QUANTISED
from sdnet_kernels.host_memory import host_memory
from sdnet_kernels.pytorch import attention, conv, layouts, norms
from sdnet_kernels.pytorch.base import TorchBackend
from sdnet_kernels.pytorch.cards import is_ampere_or_later, require_kernels, triton_obstacle
from sdnet_kernels.pytorch.copies import STAGE_BYTES, CudaStream, PinnedWeights, SideStream, Staging
from sdnet_kernels.pytorch.elementwise import TorchElementwise
from sdnet_kernels.pytorch.expansion import TorchExpander, quantised_parts
from sdnet_kernels.pytorch.norms import TorchTransformerOps
from sdnet_kernels.pytorch.variant import TorchVariant
from sdnet_kernels.pytorch.views import TorchBuffer, spans, tensor_view, view
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.fused import FusedAttention, FusedConv
from sdnet_proto.home import home
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB, MIB

if TYPE_CHECKING:
    from sdnet_kernels.pytorch.jit.choice import TritonVariants

log = logging.getLogger(__name__)
# The landing block and cuBLAS's workspaces, in the 20 MiB segments of torch's allocator. The rest of the overhead is
# that allocator's rounding of each buffer to 2 MiB.
FIXED_BYTES = 44 * MIB
PINNED_SHARE = 0.5  # Streamed weights may pin at most this share of the host's free memory.


def _configure_libraries() -> None:
    """Sets torch up for bounded workspaces, sums in f32, no TF32, and the same result at every run."""
    os.environ["CUDNN_CONV_WSCAP_DBG"] = str(conv.Cudnn.WORKSPACE_BYTES // MIB)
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


def _triton_variants(index: int) -> TritonVariants | None:
    if obstacle := triton_obstacle(index):
        log.info("not using Triton: %s", obstacle)
        return None
    os.environ.setdefault("TRITON_CACHE_DIR", str(home() / "triton"))
    try:
        from sdnet_kernels.pytorch.jit.calls import CardLimits, TritonCompiler
        from sdnet_kernels.pytorch.jit.choice import TritonVariants
    except ImportError as error:
        log.info("not using Triton: %s", error)
        return None
    card = torch.cuda.get_device_properties(index)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    has_fp8 = (card.major, card.minor) >= (8, 9)
    variants = TritonVariants(TritonCompiler(CardLimits(index, card.multi_processor_count, shared_bytes, has_fp8)))
    variants.start_compiling()
    return variants


@contextmanager
def _garbage_left_alone() -> Iterator[None]:
    """Freeing an earlier result's pinned memory records an event, which must not fall into a capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _is_plain_product(task: KernelTask) -> bool:
    """Whether cuBLAS finishes the task in a single kernel, which then beats Triton's."""
    op = task.op
    return isinstance(op, FusedConv) and task.weights[0][2] == 1 and op == FusedConv()


class CudaBackend(TorchBackend):
    widens_weights_freely = joins_swiglu = prefetches = True
    overhead_bytes = FIXED_BYTES + 32 * MIB

    def __init__(self, device: DeviceInfo, threads: int | None) -> None:
        require_kernels(device.index)
        super().__init__(device, threads, TorchExpander(1 << 23))
        _configure_libraries()
        self.preferred_dtypes = device.dtypes
        self._card = torch.device("cuda", device.index)
        self._enter()
        self._staging = Staging(self._card)
        self.stream: CudaStream = CudaStream(self._card, self._staging)
        self._side = SideStream(self._card)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._triton = _triton_variants(device.index)
        # With Triton the defaults are close to the best, and its compilation has made the first picture wait already.
        self.probe_seconds = 0.5 if self._triton else 4.0
        ampere = is_ampere_or_later(torch.cuda.get_device_properties(device.index))
        self._cudnn_attention = attention.CudaSdpa(32 * MIB, SDPBackend.CUDNN_ATTENTION)
        self._im2col = conv.TorchIm2colConv(24 * MIB)
        self._blocked = attention.TorchBlockedAttention(32 * MIB, multiplies_halves=ampere)
        self.all_variants += [conv.Cudnn(12 * MIB), self._im2col]
        if ampere:
            self.all_variants.append(self._cudnn_attention)
        if ampere and torch.backends.cuda.is_flash_attention_available():
            self.all_variants.append(attention.CudaSdpa(16 * MIB, SDPBackend.FLASH_ATTENTION))
        self.all_variants += [
            attention.CudaSdpa(16 * MIB, SDPBackend.EFFICIENT_ATTENTION),
            self._blocked,
            norms.TorchWholeGroupNorm(8 * MIB),
            norms.BlockedGroupNorm(128 * MIB),
            norms.TorchLayerNorm(16 * MIB),
            TorchTransformerOps(16 * MIB),
            TorchElementwise(),
        ]

    def quantised_variants(self, task: KernelTask) -> Sequence[Variant]:
        compiled = self._triton.quantised(task, self.plain_variants) if self._triton else []
        return [*compiled, *super().quantised_variants(task)[: 1 if compiled else None]]

    def plain_variants(self, task: KernelTask) -> Sequence[TorchVariant]:
        compiled = self._triton.ranked(task) if self._triton else []
        favourite = self._favourite(task, bool(compiled))
        return sorted([*compiled, *super().plain_variants(task)], key=lambda variant: variant is not favourite)

    def _favourite(self, task: KernelTask, has_triton_kernel: bool) -> TorchVariant | None:
        """The variant that goes before the usual order, as measured on an H100."""
        if isinstance(task.op, FusedConv):
            suits_cudnn = task.precision.activations != "f32" and task.weights[0][2] > 1 and task.inputs[0].c % 8 == 0
            return self._im2col if _is_plain_product(task) or not (has_triton_kernel or suits_cudnn) else None
        if isinstance(task.op, FusedAttention) and self._blocked.multiplies_halves:
            sizes = attention.sizes_of(task)
            if sizes.head > 256:
                return self._blocked
            # cuDNN takes a limit as a bias for every score, which slows it by half.
            if sizes.head == 128 and not (sizes.limit_rows and has_triton_kernel):
                return self._cudnn_attention
        return None

    def _enter(self) -> None:
        """The current card and stream belong to a thread, and the one that opened the device may not be its user."""
        torch.cuda.set_device(self._card)
        torch.cuda.set_stream(_stream(self.device.index))

    def allocate(self, nbytes: int) -> TorchBuffer:
        self._enter()
        try:
            return TorchBuffer(torch.empty(nbytes, dtype=torch.uint8, device=self._card))
        except torch.OutOfMemoryError as error:
            raise OutOfMemory(f"{self.device.name} refused {nbytes} bytes") from error

    def release(self, buffer: TorchBuffer) -> None:
        buffer.data.untyped_storage().resize_(0)  # frees it even while a forgotten launch holds a view
        torch.cuda.empty_cache()

    def store(self, region: BufferRegion, layout: Layout, weight: HostTensor) -> None:
        if layout.name == QUANTISED:
            for target, values in quantised_parts(region, weight):
                for span in spans(len(values), STAGE_BYTES):
                    target[span].copy_(self._staging.send(values[span], "u8"))
            return
        stored = view(region, layout.dtype, layouts.stored_dims(layout.name, weight.data.shape))
        most = STAGE_BYTES // 8 if layout.name == layouts.FOLDED else STAGE_BYTES  # folding makes wide temporaries
        if weight.change:
            most = min(most, STAGE_BYTES // 4)  # and so does merging
            up, down = (torch.from_numpy(factor).to(self._card) for factor in weight.change)
        for span in spans(len(weight.data), most // weight.data[:1].nbytes):
            source = self._staging.send(weight.data[span], weight.dtype)
            if weight.change:
                source = layouts.changed(source, up[span], down)
            layouts.arrange(layout.name, source, stored, span.start)

    def write(self, tensor: Tensor, values: np.ndarray) -> None:
        target = tensor_view(tensor).view(-1)
        flat = values.reshape(-1)
        dtype = "f16" if flat.itemsize == 2 else "f32"
        for span in spans(flat.size, STAGE_BYTES // flat.itemsize):
            target[span].copy_(self._staging.send(flat[span], dtype, is_input=True))

    def read(self, tensor: Tensor) -> np.ndarray:
        return self._staging.fetch(tensor_view(tensor).view(-1)).reshape(tensor.shape)

    def read_results(self, tensors: Sequence[Tensor], pixels: Collection[Tensor] = ()) -> list[np.ndarray] | None:
        return self.stream.start_reading(tensors, pixels)()

    def read_half(self, tensor: Tensor) -> np.ndarray:
        return self._staging.fetch(tensor_view(tensor).view(-1), torch.float16).reshape(tensor.shape)

    def synchronize(self) -> None:
        _stream(self.device.index).synchronize()

    def weight_store(self, nbytes: int) -> WeightStore | None:
        if self.device.shares_host_memory or nbytes > PINNED_SHARE * host_memory()[0]:
            return None
        try:
            return PinnedWeights(nbytes, self._side)
        except (OSError, torch.cuda.CudaError) as error:
            log.info("streamed weights are not pinned: %s", error)
            return None

    def cap(self, nbytes: int) -> None:
        """At the limit the allocator first drops what it has cached, and only then refuses."""
        torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / self.device.memory_bytes), self._card)
        # A full budget is mostly 64 MiB buffers of weights. Few models fill more than 6 GiB.
        self.overhead_bytes = FIXED_BYTES + min(nbytes, 6 * GIB) // 32

    def is_fatal(self, error: Exception) -> bool:
        """After a fault such as an illegal address every later call fails too, and only a new process helps."""
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self._card) - torch.cuda.memory_allocated(self._card)
        return torch.cuda.mem_get_info(self._card)[0] + cached

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._card)

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._card)

    @_garbage_left_alone()
    def record(self, launches: Sequence[Launch]) -> Callable[[], object]:
        self._enter()
        torch.cuda.empty_cache()  # the graph's temporaries come from its own pool, so ordinary runs' ones would idle
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._graphs), None)  # all graphs share one pool, which ends with the last of them
        graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
        try:
            for launch in launches:
                launch.run()
        finally:
            self._side.join()
            graph.capture_end()
        self._graphs.add(graph)
        return graph.replay
