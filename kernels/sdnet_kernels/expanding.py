"""Runs any product on a quantised matrix, by expanding the matrix into scratch space first."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, Operands, Precision, Variant, aligned
from sdnet_proto.quants import row_bytes
from sdnet_proto.weights import Dims

QUANTISED = "quantised"  # the layout: the file's bytes, and at the next aligned offset an f32 multiplier for each row
_FLOPS_PER_VALUE = 200  # about what expanding costs


def code_bytes(dims: Dims, dtype: str) -> int:
    return dims[0] * row_bytes(dtype, dims[1])


def quantised_layout(dims: Dims, dtype: str) -> Layout:
    return Layout(QUANTISED, dtype, aligned(code_bytes(dims, dtype)) + 4 * dims[0])


class Expander(ABC):
    """A back end's way from the quantised layout to its plain ones."""

    name = "expanded"

    def takes(self, task: KernelTask) -> bool:
        return True

    @abstractmethod
    def writes(self, layout: Layout) -> bool: ...

    def layout(self, task: KernelTask) -> Layout:
        """Of the quantised matrix."""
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
        """The task's first weight lies in `source`."""

    def variants(self, task: KernelTask, plain: Callable[[KernelTask], Sequence[Variant]]) -> list[Variant]:
        expanded = _expanded(task)
        inners = plain(expanded) if self.takes(task) else ()
        return [_Expanding(self, inner) for inner in inners if self.writes(inner.layouts(expanded)[0])]


def _expanded(task: KernelTask) -> KernelTask:
    dtype = task.precision.activations
    return replace(task, precision=Precision(dtype, dtype, half_sums=task.precision.half_sums))


class _Expanding(Variant):
    expands = True

    def __init__(self, expander: Expander, inner: Variant) -> None:
        self._expander, self._inner = expander, inner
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
        plain, (buffer, start) = _expanded(task), (operands.scratch.buffer, operands.scratch.offset)
        layout, inner_bytes = self._inner.layouts(plain)[0], self._inner.scratch_bytes(plain)
        matrix, rest = BufferRegion(buffer, start, layout.nbytes), start + aligned(layout.nbytes)
        cost = _FLOPS_PER_VALUE * math.prod(task.weights[0])
        share = cost / (cost + task.flops)
        own = BufferRegion(buffer, rest, self._expander.scratch_bytes(task))
        first = self._expander.bind(task, operands.weights[0], layout, matrix, own, math.ceil(pieces * share))
        scratch = BufferRegion(buffer, rest, inner_bytes) if inner_bytes else None
        then = self._inner.bind(
            plain, replace(operands, weights=[matrix, *operands.weights[1:]], scratch=scratch), pieces
        )
        return [
            Launch(launch.run, launch.share * part)
            for some, part in ((first, share), (then, 1 - share))
            for launch in some
        ]
