"""Joining channels in one kernel of wide loads."""

from __future__ import annotations

from collections.abc import Iterator

import triton
import triton.language as tl

from sdnet_kernels.backend import Task
from sdnet_kernels.pytorch.jit.calls import UNIT, TritonCall, TritonVariant, kernel
from sdnet_kernels.pytorch.variant import Views
from sdnet_proto import ops

BLOCK = tl.constexpr(512)  # in units


@kernel
def join(a: tl.tensor, b: tl.tensor, out: tl.tensor, pixels: int, a_units: int, b_units: int) -> None:
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes = tl.arange(0, 8)[None, :]
    pixel = unit // (a_units + b_units)
    within = unit - pixel * (a_units + b_units)
    in_a, inside = within < a_units, pixel < pixels
    from_a = tl.load(a + (pixel * a_units + within) * 8 + lanes, inside & in_a)
    from_b = tl.load(b + (pixel * b_units + within - a_units) * 8 + lanes, inside & ~in_a)
    tl.store(out + unit * 8 + lanes, tl.where(in_a, from_a, from_b), inside)


class Concat(TritonVariant):
    name = "triton-concat"

    def suits(self, task: Task) -> bool:
        return isinstance(task.op, ops.Concat) and all(shape.c % UNIT == 0 for shape in task.inputs)

    def calls(self, task: Task, views: Views) -> Iterator[TritonCall]:
        y = task.output
        arguments = (*views.inputs, views.output, y.n * y.pixels, *(shape.c // UNIT for shape in task.inputs))
        yield TritonCall(join, (triton.cdiv(y.size // UNIT, BLOCK.value),), arguments, {})
