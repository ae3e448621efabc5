"""The shapes of a fused convolution, its padded windows and its epilogue, for every variant to share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from sdnet_kernels.backend import Layout, Task
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.blocks import Block, cdiv, length
from sdnet_kernels.pytorch.elementwise import activate, copy_doubled
from sdnet_kernels.pytorch.variant import Action, Views
from sdnet_kernels.pytorch.views import front
from sdnet_proto.fused import FusedConv
from sdnet_proto.ops import Shape


@dataclass(frozen=True)
class Geometry:
    """A linear layer is flattened to one item with a row for each position, so that it is cut into even blocks."""

    op: FusedConv
    x: Shape
    y: Shape
    kernel: int

    @staticmethod
    def of(task: Task) -> Geometry:
        op, x, y, kernel = task.op, task.inputs[0], task.output, task.weights[0][2]
        assert isinstance(op, FusedConv)
        if kernel == 1 and op.stride == 1 and not op.upsample and op.shift_start is None:
            x, y = (Shape(1, shape.n * shape.pixels, 1, shape.c) for shape in (x, y))
        return Geometry(op, x, y, kernel)

    @property
    def gated(self) -> bool:
        return self.op.activation == "geglu"

    @property
    def results(self) -> int:
        """Tensors of the product's size that the epilogue holds at once."""
        return 2 if self.op.activation in ("geglu", "quick_gelu") else 1

    @property
    def pointwise(self) -> bool:
        return self.kernel == 1 and self.op.stride == 1 and not self.op.upsample

    @property
    def depth(self) -> int:
        """Products summed into each output."""
        return self.kernel**2 * self.x.c

    @property
    def extent(self) -> tuple[int, ...]:
        """The rows and columns that the filter slides over, before padding."""
        return self.op.upsample or (self.x.h, self.x.w)

    @property
    def foldable(self) -> bool:
        """Whether `layouts.FOLDED` applies. It does not where padding stands in for the copy of a last pixel."""
        op = self.op
        if not op.upsample or self.kernel != 3 or op.stride != 1 or max(op.padding) > 1 or self.gated:
            return False
        return not any(size % 2 and pad for size, pad in zip(op.upsample, op.padding[2:], strict=True))

    def window_dims(self, block: Block) -> Shape:
        _, left, _, right = self.op.padding
        rows = (length(block.rows) - 1) * self.op.stride + self.kernel
        return Shape(length(block.items), rows, left + self.extent[1] + right, self.x.c)

    def own_padding(self, block: Block) -> tuple[int, int] | None:
        """The even padding with which a library can read the input in place, if there is one."""
        top, left, bottom, right = self.op.padding
        whole = length(block.rows) == self.y.h and (top, left) == (bottom, right) and not self.op.upsample
        return (top, left) if self.pointwise or whole else None

    def window(self, x: torch.Tensor, block: Block, flat: torch.Tensor) -> tuple[torch.Tensor, list[Action]]:
        """All that a block of the output reads, upsampled and padded, and the steps that copy it into `flat`."""
        window = front(flat, self.window_dims(block))
        top, left = self.op.padding[:2]
        first = block.rows.start * self.op.stride - top
        rows = slice(max(first, 0), min(first + window.shape[1], self.extent[0]))
        above, below, after = rows.start - first, rows.stop - first, left + self.extent[1]
        borders = (window[:, :above], window[:, below:], window[:, :, :left], window[:, :, after:])
        steps: list[Action] = [border.zero_ for border in borders if border.numel()]
        inside = window[:, above:below, left:after]
        if self.op.upsample:
            steps += copy_doubled(x[block.items], rows, inside)
        else:
            steps.append(partial(inside.copy_, x[block.items, rows]))
        return window, steps


def filter_layouts(task: Task, name: str = layouts.FILTERS) -> Sequence[Layout]:
    filters, *bias = task.weights
    return [layouts.layout(name, filters, task.precision.weights), *(layouts.vector(b, task.precision) for b in bias)]


def blocked_filters_size(filters: int, taps: int, channels: int) -> int:
    """The most elements that oneDNN's arrangement of filters takes, with its padding."""
    return cdiv(filters, 64) * 64 * taps * cdiv(channels, 16) * 16


def can_fold(task: Task) -> bool:
    """Sums of 16-bit weights would be rounded again, which f32 work must not notice."""
    exact = task.precision.weights == task.precision.activations
    return isinstance(task.op, FusedConv) and exact and Geometry.of(task).foldable


@dataclass(frozen=True)
class ConvViews:
    x: torch.Tensor
    filters: torch.Tensor
    bias: torch.Tensor | None
    shift: torch.Tensor | None  # (batch, 1, 1, out)
    residual: torch.Tensor | None
    out: torch.Tensor
    activation: str

    @staticmethod
    def of(geometry: Geometry, views: Views) -> ConvViews:
        op, y = geometry.op, geometry.y
        shift = None
        if op.shift_start is not None:
            shift = views.inputs[1].narrow(-1, op.shift_start, y.c).expand(y.n, 1, 1, y.c)
        return ConvViews(
            x=views.inputs[0].view(geometry.x),
            filters=views.weights[0],
            bias=views.weights[1] if len(views.weights) == 2 else None,
            shift=shift,
            residual=views.inputs[-1].view(y) if op.residual else None,
            out=views.output.view(y),
            activation=op.activation,
        )

    def finish(self, y: torch.Tensor, block: Block, channels: slice = slice(None)) -> None:
        """Writes the output from the product `y`, which it may change. `y` may be that part of the output itself."""
        where = (*block, slice(None), channels)
        out = self.out[where]
        if self.shift is not None:
            y.add_(self.shift[block.items, :, :, channels])
        if self.activation == "quick_gelu":
            y.mul_(y.mul(1.702).sigmoid_())
        elif self.activation not in ("", "geglu"):
            activate(self.activation, y, y)
        if self.residual is not None:
            torch.add(y, self.residual[where], out=out)
        elif y.data_ptr() != out.data_ptr():
            out.copy_(y)


def halves(geometry: Geometry, channels: slice) -> Iterator[slice]:
    """The filters behind these output channels: one span, or for GEGLU the values' and then the gates'."""
    yield channels
    if geometry.gated:
        yield slice(channels.start + geometry.y.c, channels.stop + geometry.y.c)
