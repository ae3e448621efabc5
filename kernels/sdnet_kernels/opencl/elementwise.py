"""Operations that only map or move values."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet_kernels.backend import BufferRegion, KernelTask, Operands
from sdnet_kernels.opencl.calls import FLOPS_PER_BYTE, Argument, Binder, ConvWindow, KernelCall, KernelVariant, ceil_div
from sdnet_kernels.opencl.programs import program
from sdnet_kernels.opencl.traits import Traits
from sdnet_proto import ops
from sdnet_proto.transformer_ops import GatedAdd, SwiGlu

_ADD, _MULTIPLY = 1, 2


def activation_code(kind: str) -> int:
    return ("", *ops.ACTIVATIONS).index(kind)


def row_call(
    traits: Traits,
    task: KernelTask,
    kernel: str,
    regions: Sequence[BufferRegion],
    rows: int,
    width: int,
    *rest: Argument,
) -> KernelCall:
    """A kernel of elementwise.cl that writes `rows` by `width` values."""
    built = program("window elementwise", ACT=task.precision.activations, LANES=traits.lanes)
    cost = 4 * rows * width * FLOPS_PER_BYTE
    return KernelCall(built, kernel, rows * ceil_div(width, traits.lanes), (*regions, width, *rest), cost)


class OpenClElementwise(KernelVariant):
    def __init__(self, binder: Binder) -> None:
        super().__init__(binder, "elementwise")

    def suits(self, task: KernelTask) -> bool:
        return isinstance(task.op, ops.UnaryOp | ops.BinaryOp | ops.Rows | GatedAdd)

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        regions = [tensor.region for tensor in operands.inputs]
        out = operands.output.region
        x, y = task.inputs[0], task.output
        pixels = y.n * y.pixels

        def call(kernel: str, rows: int, width: int, *rest: Argument, source: int = 0) -> KernelCall:
            return row_call(self.traits, task, kernel, (regions[source], out), rows, width, *rest)

        def mapped(
            rows: int, factor: float = 1, offset: float = 0, kind: str = "", with_y: int = 0, y_rows: int = 1
        ) -> KernelCall:
            rest = (float(factor), float(offset), activation_code(kind), with_y, y_rows)
            return row_call(self.traits, task, "map", (regions[0], regions[-1], out), rows, y.size // rows, *rest)

        match task.op:
            case ops.Activation(kind):
                return [mapped(1, kind=kind)]
            case ops.Affine(factor, offset):
                return [mapped(1, factor, offset)]
            case ops.Add():
                return [mapped(1, with_y=_ADD)]
            case ops.Scale():
                return [mapped(1, with_y=_MULTIPLY)]
            case ops.Shift():
                return [mapped(pixels, with_y=_ADD, y_rows=pixels // task.inputs[1].n)]
            case ops.Geglu():
                return [call("geglu", pixels, y.c)]
            case SwiGlu(factor):
                return [row_call(self.traits, task, "swiglu", (*regions, out), 1, y.size, float(factor))]
            case GatedAdd():
                return [
                    row_call(self.traits, task, "gated_add", (*regions, out), pixels, y.c, pixels // task.inputs[2].n)
                ]
            case ops.Rearrange((taken, _), _, _, (*dims, width), strides, start):
                return [call("rearrange", y.size // width, width, taken * x.w * x.c, start, *dims, *strides)]
            case ops.Upsample():
                return [call("gather_taps", pixels, y.c, 0, *ConvWindow(x.c, x.h, x.w, 1, y.h, y.w, y.h, y.w))]
            case ops.Slice(start, _):
                return [call("copy_rows", pixels, y.c, start, x.c, 0, y.c)]
            case ops.Repeat(times):
                return [call("copy_rows", times, x.size, 0, 0, 0, x.size)]
            case ops.Concat():
                second = y.c - x.c
                return [
                    call("copy_rows", pixels, x.c, 0, x.c, 0, y.c),
                    call("copy_rows", pixels, second, 0, second, x.c, y.c, source=1),
                ]
            case ops.Rows(start, count):
                calls = []
                line = y.w * y.c
                top = 0
                for source, part in enumerate(task.inputs):
                    first, end = max(start, top), min(start + count, top + part.h)
                    if first < end:
                        places = ((first - top) * line, part.h * line, (first - start) * line, count * line)
                        calls.append(call("copy_rows", y.n, (end - first) * line, *places, source=source))
                    top += part.h
                return calls
        raise ValueError(f"{self.name} cannot run {task}")
