"""Convolutions through torch's own kernel and as matrix products (im2col). Both take any task on any device.

Every other variant of convolution also uses the geometry and the epilogue that are here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from sdnet_kernels.backend import KernelFailure, KernelTask, Layout
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.elementwise import activate, copy_doubled
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes, run_all, thread_bytes
from sdnet_kernels.pytorch.views import (
    RowBlock,
    ScratchParts,
    cdiv,
    channels_last,
    front,
    length,
    planar,
    row_blocks,
    spans,
)
from sdnet_proto.fused import FusedConv
from sdnet_proto.ops import Shape
from sdnet_proto.sizes import MIB, format_size


@dataclass(frozen=True)
class ConvGeometry:
    """The shapes of a fused convolution.

    A linear layer is flattened to one item with a row for each position, so that it can be cut into even blocks.
    """

    op: FusedConv
    x: Shape
    y: Shape
    kernel: int

    @staticmethod
    def of(task: KernelTask) -> ConvGeometry:
        op = task.op
        x = task.inputs[0]
        y = task.output
        kernel = task.weights[0][2]
        assert isinstance(op, FusedConv)
        if kernel == 1 and op.stride == 1 and not op.upsample and op.shift_start is None:
            x, y = (Shape(1, shape.n * shape.pixels, 1, shape.c) for shape in (x, y))
        return ConvGeometry(op, x, y, kernel)

    @property
    def gated(self) -> bool:
        return self.op.activation == "geglu"

    @property
    def results(self) -> int:
        """How many tensors of the product's size the epilogue holds at once."""
        return 2 if self.op.activation in ("geglu", "quick_gelu") else 1

    @property
    def pointwise(self) -> bool:
        return self.kernel == 1 and self.op.stride == 1 and not self.op.upsample

    @property
    def depth(self) -> int:
        """How many products are summed into each output."""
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

    def window_dims(self, block: RowBlock) -> Shape:
        _, left, _, right = self.op.padding
        rows = (length(block.rows) - 1) * self.op.stride + self.kernel
        return Shape(length(block.items), rows, left + self.extent[1] + right, self.x.c)

    def own_padding(self, block: RowBlock) -> tuple[int, int] | None:
        """The even padding with which a library can read the input in place, if there is one."""
        top, left, bottom, right = self.op.padding
        whole = length(block.rows) == self.y.h and (top, left) == (bottom, right) and not self.op.upsample
        return (top, left) if self.pointwise or whole else None

    def window(self, x: torch.Tensor, block: RowBlock, flat: torch.Tensor) -> tuple[torch.Tensor, list[Action]]:
        """All that a block of the output reads, upsampled and padded, and the steps that copy it into `flat`."""
        window = front(flat, self.window_dims(block))
        top, left = self.op.padding[:2]
        first = block.rows.start * self.op.stride - top
        rows = slice(max(first, 0), min(first + window.shape[1], self.extent[0]))
        above = rows.start - first
        below = rows.stop - first
        after = left + self.extent[1]
        borders = (window[:, :above], window[:, below:], window[:, :, :left], window[:, :, after:])
        steps: list[Action] = [border.zero_ for border in borders if border.numel()]
        inside = window[:, above:below, left:after]
        if self.op.upsample:
            steps += copy_doubled(x[block.items], rows, inside)
        else:
            steps.append(partial(inside.copy_, x[block.items, rows]))
        return window, steps


def filter_layouts(task: KernelTask, name: str = layouts.FILTERS) -> Sequence[Layout]:
    filters, *bias = task.weights
    return [layouts.layout(name, filters, task.precision.weights), *(layouts.vector(b, task.precision) for b in bias)]


def blocked_filters_size(filters: int, taps: int, channels: int) -> int:
    """The most elements that oneDNN's arrangement of filters takes, with its padding."""
    return cdiv(filters, 64) * 64 * taps * cdiv(channels, 16) * 16


def can_fold(task: KernelTask) -> bool:
    """Whether the upsampling can be folded into the filters.

    Folding rounds sums of 16-bit weights again, so it is not done for f32 work on such weights.
    """
    exact = task.precision.weights == task.precision.activations
    return isinstance(task.op, FusedConv) and exact and ConvGeometry.of(task).foldable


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
    def of(geometry: ConvGeometry, views: Views) -> ConvViews:
        op = geometry.op
        y = geometry.y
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

    def finish(self, y: torch.Tensor, block: RowBlock, channels: slice = slice(None)) -> None:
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


def halves(geometry: ConvGeometry, channels: slice) -> Iterator[slice]:
    """The filters behind these output channels: one span, or for GEGLU the values' and then the gates'."""
    yield channels
    if geometry.gated:
        yield slice(channels.start + geometry.y.c, channels.stop + geometry.y.c)


def _widens(task: KernelTask) -> bool:
    return task.precision.weights != task.precision.activations


def _widened(filters: torch.Tensor, scratch: dict[str, torch.Tensor]) -> torch.Tensor:
    return front(scratch["filters"], filters.shape).copy_(filters) if "filters" in scratch else filters


class TorchDirectConv(TorchVariant):
    """Calls `conv2d`, which uses whichever library torch was built with."""

    name = "direct"
    family = "direct"

    copies_filters = True  # as oneDNN does

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedConv)

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task)

    def _cuts(self, task: KernelTask) -> tuple[list[RowBlock], list[slice]]:
        g = ConvGeometry.of(task)
        size = item_bytes(task)
        copied = _widens(task) or self.copies_filters
        channels = spans(g.y.c, self.block_bytes // (g.depth * size), 16) if copied else [slice(0, g.y.c)]
        row = max(g.y.w * length(channels[0]), g.extent[1] * g.x.c * g.op.stride)
        return row_blocks(g.y.n, g.y.h, row * size, self.block_bytes), channels

    def scratch(self, task: KernelTask) -> ScratchParts:
        g = ConvGeometry.of(task)
        dtype = task.precision.activations
        blocks, channels = self._cuts(task)
        return {
            "window": (dtype, 0 if g.own_padding(blocks[0]) else g.window_dims(blocks[0]).size),
            "filters": (dtype, length(channels[0]) * g.depth * _widens(task)),
        }

    def _block_bytes(self, task: KernelTask) -> tuple[int, int, int]:
        """The sizes of the input, the filters and the result of one call."""
        g = ConvGeometry.of(task)
        size = item_bytes(task)
        blocks, channels = self._cuts(task)
        width = length(channels[0])
        return g.window_dims(blocks[0]).size * size, width * g.depth * size, blocks[0].lines * g.y.w * width * size

    def workspace_bytes(self, task: KernelTask) -> int:
        g = ConvGeometry.of(task)
        window, _, result = self._block_bytes(task)
        filters = blocked_filters_size(length(self._cuts(task)[1][0]), g.kernel**2, g.x.c) * item_bytes(task)
        # torch unfolds small pictures rather than call oneDNN.
        unfolds = window <= MIB // 4 or not torch.backends.mkldnn.is_available()
        return filters + result + (g.kernel**2 + 1) * window * unfolds + thread_bytes(task)

    def hidden_bytes(self, task: KernelTask) -> int:
        return self._block_bytes(task)[2] * ConvGeometry.of(task).results + self.workspace_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g = ConvGeometry.of(task)
        blocks, channel_spans = self._cuts(task)
        conv = ConvViews.of(g, views)

        def convolve(x: torch.Tensor, padding: tuple[int, int], some: slice) -> torch.Tensor:
            filters = planar(_widened(conv.filters[some], views.scratch))
            bias = None if conv.bias is None else conv.bias[some]
            return channels_last(F.conv2d(planar(x), filters, bias, g.op.stride, padding))

        def compute(x: torch.Tensor, padding: tuple[int, int], block: RowBlock, channels: slice) -> None:
            y, *gate = (convolve(x, padding, some) for some in halves(g, channels))
            conv.finish(y.mul_(torch.ops.aten.gelu_(gate[0])) if gate else y, block, channels)

        for block in blocks:
            if padding := g.own_padding(block):
                x = conv.x[block] if g.pointwise else conv.x[block.items]
            else:
                x, fill = g.window(conv.x, block, views.scratch["window"])
                yield partial(run_all, fill)
            for channels in channel_spans:
                yield partial(compute, x, padding or (0, 0), block, channels)


class Cudnn(TorchDirectConv):
    name = "cudnn"
    copies_filters = False
    WORKSPACE_BYTES = 16 * MIB

    def accepts(self, task: KernelTask) -> bool:
        """For a deeper linear layer, cuDNN takes more workspace than it is allowed."""
        return super().accepts(task) and task.inputs[0].c <= 8192

    def workspace_bytes(self, task: KernelTask) -> int:
        reorders = item_bytes(task) == 4 or task.inputs[0].c % 8 or task.output.c % 8  # to planar, or to padded
        return max(self.WORKSPACE_BYTES, sum(self._block_bytes(task)) if reorders else 0)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        """torch lets cuDNN take any workspace, so a first run that takes more than was promised disqualifies it."""
        promised = (self.hidden_bytes(task) + 2 * MIB) * (1 + ConvGeometry.of(task).gated)
        checked: set[Action] = set()

        def allocated() -> int:
            return torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]["allocated"]

        def run(step: Action) -> None:
            before = None if step in checked else allocated()
            step()
            if before is not None and (taken := allocated() - before) > promised:
                raise KernelFailure(f"cuDNN took {format_size(taken)}, which the memory plan does not allow for")
            checked.add(step)

        return (partial(run, step) for step in super().steps(task, views))


class TorchIm2colConv(TorchVariant):
    """Matrix products written straight into the output, over a copy of each block's patches.

    In f32 the filter's taps may be taken a few at a time, which keeps the products large and the copies small.
    In 16 bits that would round every partial sum.
    """

    name = "im2col"
    family = "im2col"

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedConv)

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task)

    def _cuts(self, task: KernelTask) -> tuple[list[RowBlock], list[slice], tuple[int, int]]:
        """Blocks of the output, spans of its channels, and the rows and columns of taps in one product."""
        g = ConvGeometry.of(task)
        size = item_bytes(task)
        tap_bytes = max(g.y.n * g.y.pixels, g.y.c * _widens(task)) * g.x.c * size
        choices = [(g.kernel, g.kernel), (1, g.kernel), (1, 1)][: 3 if size == 4 else 1]
        taps = next((t for t in choices if t[0] * t[1] * tap_bytes <= self.block_bytes), choices[-1])
        depth = taps[0] * taps[1] * g.x.c
        channels = spans(g.y.c, self.block_bytes // (depth * size), 16) if _widens(task) else [slice(0, g.y.c)]
        row = g.y.w * max(0 if g.pointwise else depth, length(channels[0]) * (g.results - 1), 1)
        return row_blocks(g.y.n, g.y.h, row * size, self.block_bytes), channels, taps

    def scratch(self, task: KernelTask) -> ScratchParts:
        g = ConvGeometry.of(task)
        dtype = task.precision.activations
        blocks, channels, taps = self._cuts(task)
        depth = taps[0] * taps[1] * g.x.c
        positions = blocks[0].lines * g.y.w
        return {
            "window": (dtype, 0 if g.pointwise else g.window_dims(blocks[0]).size),
            "patches": (dtype, 0 if g.pointwise else positions * depth),
            "filters": (dtype, length(channels[0]) * depth * _widens(task)),
            "gates": (dtype, positions * length(channels[0]) * g.gated),
        }

    def hidden_bytes(self, task: KernelTask) -> int:
        g = ConvGeometry.of(task)
        result = self._cuts(task)[0][0].lines * g.y.w * g.y.c * item_bytes(task)
        return result * (g.op.activation == "quick_gelu")

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g = ConvGeometry.of(task)
        blocks, channel_spans, taps = self._cuts(task)
        scratch = views.scratch
        conv = ConvViews.of(g, views)
        tap_groups = [(rows, columns) for rows in spans(g.kernel, taps[0]) for columns in spans(g.kernel, taps[1])]

        def multiply(patches: torch.Tensor, some: slice, out: torch.Tensor) -> None:
            for index, (rows, columns) in enumerate(tap_groups):
                x = patches[:, :, :, rows, columns]
                x = (x if g.pointwise else front(scratch["patches"], x.shape).copy_(x)).view(len(out), -1)
                filters = _widened(conv.filters[some, rows, columns], scratch).flatten(1).T
                if index:
                    out.addmm_(x, filters)
                elif conv.bias is None:
                    torch.mm(x, filters, out=out)
                else:
                    torch.addmm(conv.bias[some], x, filters, out=out)

        def compute(patches: torch.Tensor, block: RowBlock, channels: slice) -> None:
            y = conv.out[block].flatten(0, 2)[:, channels]
            values, *gates = halves(g, channels)
            multiply(patches, values, y)
            if gates:
                gate = front(scratch["gates"], y.shape)
                multiply(patches, gates[0], gate)
                y.mul_(torch.ops.aten.gelu_(gate))
            conv.finish(conv.out[block][..., channels], block, channels)

        for block in blocks:
            if g.pointwise:
                window = conv.x[block]
            else:
                window, fill = g.window(conv.x, block, scratch["window"])
                yield partial(run_all, fill)
            patches = window.unfold(1, g.kernel, g.op.stride).unfold(2, g.kernel, g.op.stride).movedim(3, -1)
            for channels in channel_spans:
                yield partial(compute, patches, block, channels)


class CpuIm2colConv(TorchIm2colConv):
    def hidden_bytes(self, task: KernelTask) -> int:
        """In 16 bits oneDNN does the product, through copies of the result and of panels of the operands."""
        g = ConvGeometry.of(task)
        block = self._cuts(task)[0][0]
        copies = 4 * block.lines * g.y.w * g.y.c + 256 * g.depth * torch.get_num_threads() + thread_bytes(task)
        return super().hidden_bytes(task) + copies * (item_bytes(task) == 2)
