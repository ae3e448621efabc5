"""Runs any product on a quantised matrix, by expanding the matrix into scratch space first."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, Operands, Precision, Variant, aligned
from sdnet_proto.quants import QUANTS, row_bytes
from sdnet_proto.weights import Dims

# This layout has the file's bytes, and then at the next aligned offset an f32 multiplier for each row.
QUANTISED = "quantised"
_FLOPS_PER_VALUE = 200  # about what expanding costs


def code_bytes(dims: Dims, dtype: str) -> int:
    return dims[0] * row_bytes(dtype, dims[1])


def quantised_layout(dims: Dims, dtype: str) -> Layout:
    return Layout(QUANTISED, dtype, aligned(code_bytes(dims, dtype)) + 4 * dims[0])


def level_literals(dtype: str) -> str:
    """A type's levels as f32 literals with commas between, which C, OpenCL C and WGSL all read."""
    return ",".join(f"{level!r}f" for level in QUANTS[dtype].levels)


class Expander(ABC):
    """Converts a back end's quantised matrices to its plain layouts."""

    name = "expanded"

    def takes(self, task: KernelTask) -> bool:
        return True

    @abstractmethod
    def writes(self, layout: Layout) -> bool: ...

    def layout(self, task: KernelTask) -> Layout:
        """The layout of the quantised matrix."""
        return quantised_layout(task.weights[0], task.precision.weights)

    def scratch_bytes(self, task: KernelTask) -> int:
        return 0

    @abstractmethod
    def bind(
        self,
        task: KernelTask,
        source: BufferRegion,
        layout: Layout,
        target: BufferRegion,
        scratch: BufferRegion,
        pieces: int,
    ) -> list[Launch]:
        """The launches that expand the task's first weight from `source` into `target`."""

    def variants(self, task: KernelTask, plain: Callable[[KernelTask], Sequence[Variant]]) -> list[Variant]:
        """A variant for each plain one that reads a layout which this expander writes."""
        expanded = _expanded(task)
        inners = plain(expanded) if self.takes(task) else ()
        return [_Expanding(self, inner) for inner in inners if self.writes(inner.layouts(expanded)[0])]


def _expanded(task: KernelTask) -> KernelTask:
    dtype = task.precision.activations
    return replace(task, precision=Precision(dtype, dtype, half_sums=task.precision.half_sums))


class _Expanding(Variant):
    expands = True

    def __init__(self, expander: Expander, inner: Variant) -> None:
        self._expander = expander
        self._inner = inner
        self.name = f"{expander.name}/{inner.name}"
        self.family = inner.family
        self.half_math = inner.half_math

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return [self._expander.layout(task), *self._inner.layouts(_expanded(task))[1:]]

    def scratch_bytes(self, task: KernelTask) -> int:
        plain = _expanded(task)
        in_turn = max(self._expander.scratch_bytes(task), self._inner.scratch_bytes(plain))
        return aligned(self._inner.layouts(plain)[0].nbytes) + in_turn

    def hidden_bytes(self, task: KernelTask) -> int:
        return self._inner.hidden_bytes(_expanded(task))

    def bind(self, task: KernelTask, operands: Operands, pieces: int) -> list[Launch]:
        assert operands.scratch is not None
        plain = _expanded(task)
        layout = self._inner.layouts(plain)[0]
        buffer = operands.scratch.buffer
        matrix = BufferRegion(buffer, operands.scratch.offset, layout.nbytes)
        rest = matrix.offset + aligned(layout.nbytes)  # The two stages use the rest of the scratch space in turn.
        cost = _FLOPS_PER_VALUE * math.prod(task.weights[0])
        share = cost / (cost + task.flops)

        own = BufferRegion(buffer, rest, self._expander.scratch_bytes(task))
        expanding = self._expander.bind(task, operands.weights[0], layout, matrix, own, math.ceil(pieces * share))

        inner_bytes = self._inner.scratch_bytes(plain)
        scratch = BufferRegion(buffer, rest, inner_bytes) if inner_bytes else None
        inner_operands = replace(operands, weights=[matrix, *operands.weights[1:]], scratch=scratch)
        multiplying = self._inner.bind(plain, inner_operands, pieces)

        launches = [Launch(launch.run, launch.share * share) for launch in expanding]
        return launches + [Launch(launch.run, launch.share * (1 - share)) for launch in multiplying]
