"""The base class of the CPU and CUDA back ends."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from sdnet_kernels.backend import Backend, KernelTask, Variant
from sdnet_kernels.pytorch.expansion import TorchExpander
from sdnet_kernels.pytorch.variant import TorchVariant
from sdnet_proto.reports import DeviceInfo


def _source_digest() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class TorchBackend(Backend):
    merges_loras = True

    def __init__(self, device: DeviceInfo, threads: int | None, expander: TorchExpander) -> None:
        self.device = device
        self._expander = expander
        self.kernel_version = _source_digest()
        self.all_variants: list[TorchVariant] = []  # the usually fastest first
        if threads:
            torch.set_num_threads(threads)

    def variants(self, task: KernelTask) -> Sequence[Variant]:
        return self.quantised_variants(task) if task.is_quantised else self.plain_variants(task)

    def quantised_variants(self, task: KernelTask) -> Sequence[Variant]:
        return self._expander.variants(task, self.plain_variants)

    def plain_variants(self, task: KernelTask) -> Sequence[TorchVariant]:
        return [variant for variant in self.all_variants if variant.accepts(task)]

    def is_out_of_memory(self, error: Exception) -> bool:
        signs = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "allocation_failed")
        from_torch = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
        return from_torch or super().is_out_of_memory(error)
