"""The base class of the torch variants, which see their operands as tensors and list their work as steps."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, Operands, Variant
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.views import ScratchParts, carve, cdiv, length, parts_bytes, spans, tensor_view, view
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.weights import ITEM_BYTES

Action = Callable[[], object]


@dataclass(frozen=True)
class Views:
    inputs: Sequence[torch.Tensor]
    weights: Sequence[torch.Tensor]
    output: torch.Tensor
    scratch: dict[str, torch.Tensor]
    weight_regions: Sequence[BufferRegion]


def item_bytes(task: KernelTask) -> int:
    return ITEM_BYTES[task.precision.activations]


def thread_bytes(task: KernelTask) -> int:
    """What oneDNN takes for its threads' own use."""
    return min(MIB // 2, 64 * KIB + 4 * task.output.size) * torch.get_num_threads()


def run_all(steps: Iterable[Action]) -> None:
    for step in steps:
        step()


def launches_of(steps: Sequence[Action], pieces: int) -> list[Launch]:
    groups = spans(len(steps), cdiv(len(steps), max(pieces, 1)))
    return [Launch(partial(run_all, steps[group]), length(group) / len(steps)) for group in groups]


class TorchVariant(Variant):
    """A variant whose steps are fixed by the task alone, so its result is the same however they are grouped."""

    def __init__(self, block_bytes: int = 0) -> None:
        self.block_bytes = block_bytes  # about the most that one temporary may take

    @abstractmethod
    def accepts(self, task: KernelTask) -> bool: ...

    @abstractmethod
    def steps(self, task: KernelTask, views: Views) -> Iterable[Action]: ...

    def scratch(self, task: KernelTask) -> ScratchParts:
        return {}

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return [layouts.vector(dims, task.precision) for dims in task.weights]

    def scratch_bytes(self, task: KernelTask) -> int:
        return parts_bytes(self.scratch(task))

    def views(self, task: KernelTask, operands: Operands) -> Views:
        weights = [
            view(region, layout.dtype, layouts.stored_dims(layout.name, dims))
            for region, layout, dims in zip(operands.weights, self.layouts(task), task.weights, strict=True)
        ]
        inputs = [tensor_view(tensor) for tensor in operands.inputs]
        scratch = carve(operands.scratch, self.scratch(task))
        return Views(inputs, weights, tensor_view(operands.output), scratch, operands.weights)

    def bind(self, task: KernelTask, operands: Operands, pieces: int) -> list[Launch]:
        return launches_of(list(self.steps(task, self.views(task, operands))), pieces)
