"""The variants that the C kernels give."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from sdnet_kernels.backend import Launch, Layout, Operands, Region, Task, Variant, aligned
from sdnet_kernels.pytorch.blocks import cdiv, length, spans
from sdnet_kernels.pytorch.expansion import FilterExpander, quantised_layouts, quantised_views
from sdnet_kernels.pytorch.native.building import build, call
from sdnet_kernels.pytorch.variant import Action, launches_of
from sdnet_kernels.pytorch.views import tensor_view, view
from sdnet_proto.fused import FusedConv
from sdnet_proto.quants import BLOCK_TYPES, ONE_STEP_TYPES

LEAST_VALUES = 1 << 20  # in a matrix. A small model's would not repay the compiler's time
_RUN = 32


def _is_worth_building(task: Task) -> bool:
    takes = task.precision.weights in BLOCK_TYPES and task.precision.activations != "f16"
    return takes and math.prod(task.weights[0]) >= LEAST_VALUES


class NativeExpander(FilterExpander):
    name = "c-expanded"

    def takes(self, task: Task) -> bool:
        return _is_worth_building(task)

    def bind(
        self, task: Task, source: Region, layout: Layout, target: Region, scratch: Region, pieces: int
    ) -> list[Launch]:
        dims, library = task.weights[0][:2], build("expand", task.precision)
        return [
            Launch(call(library, "expand", *quantised_views(source, task), view(target, layout.dtype, dims), *dims))
        ]


class NativeProduct(Variant):
    """product.c"""

    family = "direct"
    GROUP, ROW_STEP = 128, 12
    THREAD_BYTES, MOST_ROWS = 1 << 20, 1536
    PACKED_BYTES = 24 << 20

    def __init__(self, integer: bool, target: str = "native") -> None:
        self.name = "c-8-bit" if integer else "c-bf16"
        self.rounds_input = integer
        self._target = target
        self._run_bytes = 40 if integer else 64

    def accepts(self, task: Task) -> bool:
        precision = task.precision
        rounds = precision.may_round and precision.weights in ONE_STEP_TYPES
        is_linear = task.op in (FusedConv(), FusedConv(residual=True))
        in_type = rounds if self.rounds_input else precision.activations == "bf16"
        return is_linear and in_type and _is_worth_building(task)

    def layouts(self, task: Task) -> Sequence[Layout]:
        return quantised_layouts(task)

    def _row_spans(self, task: Task) -> list[slice]:
        fit = self.PACKED_BYTES // (task.inputs[0].c // _RUN * self._run_bytes)
        most = max(min(fit, self.MOST_ROWS) // self.ROW_STEP, 1) * self.ROW_STEP
        return spans(task.output.n * task.output.pixels, most, self.ROW_STEP)

    def _packed_bytes(self, task: Task) -> int:
        rows = cdiv(length(self._row_spans(task)[0]), self.ROW_STEP) * self.ROW_STEP
        return aligned(rows * task.inputs[0].c // _RUN * self._run_bytes)

    def scratch_bytes(self, task: Task) -> int:
        return self._packed_bytes(task) + self.THREAD_BYTES * torch.get_num_threads()

    def bind(self, task: Task, operands: Operands, pieces: int) -> list[Launch]:
        return launches_of(list(self._steps(task, operands, pieces)), pieces)

    def _steps(self, task: Task, operands: Operands, pieces: int) -> Iterator[Action]:
        assert operands.scratch
        sizes = {name: getattr(self, name) for name in ("GROUP", "ROW_STEP", "THREAD_BYTES", "MOST_ROWS")}
        library = build(
            "product", task.precision, self._target, INTEGER=self.rounds_input, RUN_BYTES=self._run_bytes, **sizes
        )
        (columns, depth), row_spans = task.weights[0][:2], self._row_spans(task)
        x, *residual, out = (tensor_view(tensor).flatten(0, 2) for tensor in (*operands.inputs, operands.output))
        bias = view(operands.weights[1], task.precision.activations, [columns]) if operands.weights[1:] else None
        packed = view(operands.scratch, "u8", [self.scratch_bytes(task)])
        weights, rooms = (*quantised_views(operands.weights[0], task), bias), packed[self._packed_bytes(task) :]
        most = cdiv(columns * len(row_spans), pieces)
        for rows in row_spans:
            yield call(library, "pack", x[rows], packed, length(rows), depth)
            tensors = (packed, *weights, residual[0][rows] if residual else None, out[rows], rooms)
            for some in spans(columns, most, self.GROUP * torch.get_num_threads()):
                yield call(library, "multiply", *tensors, length(rows), columns, depth, some.start, some.stop)
