"""Operations that only map or move values."""

from __future__ import annotations

from collections.abc import Sequence

from sdnet_kernels.backend import BufferRegion, KernelTask, Operands
from sdnet_kernels.portable.calls import (
    FLOPS_PER_BYTE,
    Argument,
    Binder,
    ConvWindow,
    KernelCall,
    KernelVariant,
    ceil_div,
    program,
)
from sdnet_kernels.portable.traits import Traits
from sdnet_proto import ops
from sdnet_proto.transformer_ops import GatedAdd, Glu

_ADD, _MULTIPLY = 1, 2


def activation_code(kind: str) -> int:
    return ("", *ops.ACTIVATIONS).index(kind)


def row_call(
    traits: Traits,
    task: KernelTask,
    kernel: str,
    regions: Sequence[BufferRegion | None],
    rows: int,
    width: int,
    *rest: Argument,
    reads_at: Sequence[int] = (),
    writes_at: Sequence[int] = (),
) -> KernelCall:
    """A kernel of the `elementwise` file that writes `rows` by `width` values.

    `reads_at` and `writes_at` are the offsets and pitches other than `width`. WGSL must know before it compiles whether
    they leave every vector aligned.
    """
    built = program(
        "window elementwise",
        ACT=task.precision.activations,
        LANES=traits.lanes,
        ALIGNED_READS=not any(number % traits.lanes for number in (width, *reads_at)),
        ALIGNED_WRITES=not any(number % traits.lanes for number in (width, *writes_at)),
    )
    cost = 4 * rows * width * FLOPS_PER_BYTE
    return KernelCall(built, kernel, rows * ceil_div(width, traits.lanes), (*regions, width, *rest), cost)


def gather_call(
    traits: Traits,
    task: KernelTask,
    regions: Sequence[BufferRegion],
    rows: int,
    width: int,
    first: int,
    window: ConvWindow,
) -> KernelCall:
    """Writes the taps of `rows` output pixels side by side, from the pixel `first` on."""
    return row_call(traits, task, "gather_taps", regions, rows, width, first, *window, reads_at=[window.channels])


class ElementwiseVariant(KernelVariant):
    def __init__(self, binder: Binder) -> None:
        super().__init__(binder, "elementwise")

    def suits(self, task: KernelTask) -> bool:
        return isinstance(task.op, ops.UnaryOp | ops.BinaryOp | ops.Rows | GatedAdd)

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        regions = [tensor.region for tensor in operands.inputs]
        out = operands.output.region
        x, y = task.inputs[0], task.output
        pixels = y.n * y.pixels

        def copy(rows: int, width: int, *places: int, source: int = 0) -> KernelCall:
            """`places` are the start and the pitch in the source, and then in the output."""
            ends = (regions[source], out)
            return row_call(
                self.traits, task, "copy_rows", ends, rows, width, *places, reads_at=places[:2], writes_at=places[2:]
            )

        def mapped(
            rows: int, factor: float = 1, offset: float = 0, kind: str = "", with_y: int = 0, y_rows: int = 1
        ) -> KernelCall:
            rest = (float(factor), float(offset), activation_code(kind), with_y, y_rows)
            other = regions[1] if with_y else None
            return row_call(self.traits, task, "map", (regions[0], other, out), rows, y.size // rows, *rest)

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
                return [row_call(self.traits, task, "geglu", (*regions, out), pixels, y.c)]
            case Glu(factor, swish):
                return [row_call(self.traits, task, "glu", (*regions, out), 1, y.size, int(swish), float(factor))]
            case GatedAdd():
                return [
                    row_call(self.traits, task, "gated_add", (*regions, out), pixels, y.c, pixels // task.inputs[2].n)
                ]
            case ops.Rearrange((taken, _), _, _, (*dims, width), strides, start):
                unit = taken * x.w * x.c
                numbers = (y.size // width, width, unit, start, *dims, *strides)
                offsets = (unit, start, *strides[:-1])
                return [row_call(self.traits, task, "rearrange", (*regions, out), *numbers, reads_at=offsets)]
            case ops.Upsample():
                window = ConvWindow(x.c, x.h, x.w, 1, y.h, y.w, y.h, y.w)
                return [gather_call(self.traits, task, (*regions, out), pixels, y.c, 0, window)]
            case ops.Slice(start, _):
                return [copy(pixels, y.c, start, x.c, 0, y.c)]
            case ops.Repeat(times):
                return [copy(times, x.size, 0, 0, 0, x.size)]
            case ops.Concat():
                second = y.c - x.c
                return [
                    copy(pixels, x.c, 0, x.c, 0, y.c),
                    copy(pixels, second, 0, second, x.c, y.c, source=1),
                ]
            case ops.Rows(start, count):
                calls = []
                line = y.w * y.c
                top = 0
                for source, part in enumerate(task.inputs):
                    first, end = max(start, top), min(start + count, top + part.h)
                    if first < end:
                        places = ((first - top) * line, part.h * line, (first - start) * line, count * line)
                        calls.append(copy(y.n, (end - first) * line, *places, source=source))
                    top += part.h
                return calls
        raise ValueError(f"{self.name} cannot run {task}")
