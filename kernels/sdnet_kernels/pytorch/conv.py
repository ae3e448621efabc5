"""Convolution through torch's own, and as matrix products. Both take any task on any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from sdnet_kernels.backend import KernelFailure, Layout, Task
from sdnet_kernels.pytorch.blocks import Block, length, row_blocks, spans
from sdnet_kernels.pytorch.geometry import ConvViews, Geometry, blocked_filters_size, filter_layouts, halves
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes, run_all, thread_bytes
from sdnet_kernels.pytorch.views import Parts, channels_last, front, planar
from sdnet_proto.fused import FusedConv
from sdnet_proto.sizes import MIB, format_size


def _widens(task: Task) -> bool:
    return task.precision.weights != task.precision.activations


def _widened(filters: torch.Tensor, scratch: dict[str, torch.Tensor]) -> torch.Tensor:
    return front(scratch["filters"], filters.shape).copy_(filters) if "filters" in scratch else filters


class Direct(TorchVariant):
    """Whichever library torch was built with."""

    name = "direct"
    family = "direct"

    copies_filters = True  # as oneDNN does

    def accepts(self, task: Task) -> bool:
        return isinstance(task.op, FusedConv)

    def layouts(self, task: Task) -> Sequence[Layout]:
        return filter_layouts(task)

    def _cuts(self, task: Task) -> tuple[list[Block], list[slice]]:
        g, size = Geometry.of(task), item_bytes(task)
        copied = _widens(task) or self.copies_filters
        channels = spans(g.y.c, self.block_bytes // (g.depth * size), 16) if copied else [slice(0, g.y.c)]
        row = max(g.y.w * length(channels[0]), g.extent[1] * g.x.c * g.op.stride)
        return row_blocks(g.y.n, g.y.h, row * size, self.block_bytes), channels

    def scratch(self, task: Task) -> Parts:
        g, dtype, (blocks, channels) = Geometry.of(task), task.precision.activations, self._cuts(task)
        return {
            "window": (dtype, 0 if g.own_padding(blocks[0]) else g.window_dims(blocks[0]).size),
            "filters": (dtype, length(channels[0]) * g.depth * _widens(task)),
        }

    def _block_bytes(self, task: Task) -> tuple[int, int, int]:
        """The input, the filters and the result of one call."""
        g, size, (blocks, channels) = Geometry.of(task), item_bytes(task), self._cuts(task)
        width = length(channels[0])
        return g.window_dims(blocks[0]).size * size, width * g.depth * size, blocks[0].lines * g.y.w * width * size

    def workspace_bytes(self, task: Task) -> int:
        g, (window, _, result) = Geometry.of(task), self._block_bytes(task)
        filters = blocked_filters_size(length(self._cuts(task)[1][0]), g.kernel**2, g.x.c) * item_bytes(task)
        # torch unfolds small pictures rather than call oneDNN.
        unfolds = window <= MIB // 4 or not torch.backends.mkldnn.is_available()
        return filters + result + (g.kernel**2 + 1) * window * unfolds + thread_bytes(task)

    def hidden_bytes(self, task: Task) -> int:
        return self._block_bytes(task)[2] * Geometry.of(task).results + self.workspace_bytes(task)

    def steps(self, task: Task, views: Views) -> Iterator[Action]:
        g, (blocks, channel_spans) = Geometry.of(task), self._cuts(task)
        conv = ConvViews.of(g, views)

        def convolve(x: torch.Tensor, padding: tuple[int, int], some: slice) -> torch.Tensor:
            filters = planar(_widened(conv.filters[some], views.scratch))
            bias = None if conv.bias is None else conv.bias[some]
            return channels_last(F.conv2d(planar(x), filters, bias, g.op.stride, padding))

        def compute(x: torch.Tensor, padding: tuple[int, int], block: Block, channels: slice) -> None:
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


class Cudnn(Direct):
    name = "cudnn"
    copies_filters = False
    WORKSPACE_BYTES = 16 * MIB

    def accepts(self, task: Task) -> bool:
        """For a linear layer this deep it takes more workspace than it is allowed."""
        return super().accepts(task) and task.inputs[0].c <= 8192

    def workspace_bytes(self, task: Task) -> int:
        reorders = item_bytes(task) == 4 or task.inputs[0].c % 8 or task.output.c % 8  # to planar, or to padded
        return max(self.WORKSPACE_BYTES, sum(self._block_bytes(task)) if reorders else 0)

    def steps(self, task: Task, views: Views) -> Iterator[Action]:
        """torch lets cuDNN take any workspace, so a first run that takes more than was promised disqualifies it."""
        promised = (self.hidden_bytes(task) + 2 * MIB) * (1 + Geometry.of(task).gated)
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


class Im2col(TorchVariant):
    """Matrix products written straight into the output, over a copy of each block's patches.

    In f32 the filter's taps may be taken a few at a time, which keeps the products large and the copies small.
    In 16 bits that would round every partial sum.
    """

    name = "im2col"
    family = "im2col"

    def accepts(self, task: Task) -> bool:
        return isinstance(task.op, FusedConv)

    def layouts(self, task: Task) -> Sequence[Layout]:
        return filter_layouts(task)

    def _cuts(self, task: Task) -> tuple[list[Block], list[slice], tuple[int, int]]:
        """Blocks of the output, spans of its channels, and the rows and columns of taps in one product."""
        g, size = Geometry.of(task), item_bytes(task)
        tap_bytes = max(g.y.n * g.y.pixels, g.y.c * _widens(task)) * g.x.c * size
        choices = [(g.kernel, g.kernel), (1, g.kernel), (1, 1)][: 3 if size == 4 else 1]
        taps = next((t for t in choices if t[0] * t[1] * tap_bytes <= self.block_bytes), choices[-1])
        depth = taps[0] * taps[1] * g.x.c
        channels = spans(g.y.c, self.block_bytes // (depth * size), 16) if _widens(task) else [slice(0, g.y.c)]
        row = g.y.w * max(0 if g.pointwise else depth, length(channels[0]) * (g.results - 1), 1)
        return row_blocks(g.y.n, g.y.h, row * size, self.block_bytes), channels, taps

    def scratch(self, task: Task) -> Parts:
        g, dtype, (blocks, channels, taps) = Geometry.of(task), task.precision.activations, self._cuts(task)
        depth, positions = taps[0] * taps[1] * g.x.c, blocks[0].lines * g.y.w
        return {
            "window": (dtype, 0 if g.pointwise else g.window_dims(blocks[0]).size),
            "patches": (dtype, 0 if g.pointwise else positions * depth),
            "filters": (dtype, length(channels[0]) * depth * _widens(task)),
            "gates": (dtype, positions * length(channels[0]) * g.gated),
        }

    def hidden_bytes(self, task: Task) -> int:
        g = Geometry.of(task)
        result = self._cuts(task)[0][0].lines * g.y.w * g.y.c * item_bytes(task)
        return result * (g.op.activation == "quick_gelu")

    def steps(self, task: Task, views: Views) -> Iterator[Action]:
        g, (blocks, channel_spans, taps), scratch = Geometry.of(task), self._cuts(task), views.scratch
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

        def compute(patches: torch.Tensor, block: Block, channels: slice) -> None:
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


class CpuIm2col(Im2col):
    def hidden_bytes(self, task: Task) -> int:
        """In 16 bits oneDNN does the product, through copies of the result and of panels of the operands."""
        g, block = Geometry.of(task), self._cuts(task)[0][0]
        copies = 4 * block.lines * g.y.w * g.y.c + 256 * g.depth * torch.get_num_threads() + thread_bytes(task)
        return super().hidden_bytes(task) + copies * (item_bytes(task) == 2)
