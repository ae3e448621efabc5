"""Convolutions and products through oneDNN, with the filters packed once and the epilogue fused.

Linear layers run as 1x1 convolutions, because torch's matrix product is up to three times slower on AMD processors.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from cachetools import FIFOCache

from sdnet_kernels.backend import BufferRegion, KernelTask, Layout
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.conv import ConvGeometry, ConvViews, blocked_filters_size, can_fold, filter_layouts
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes, run_all, thread_bytes
from sdnet_kernels.pytorch.views import RowBlock, ScratchParts, channels_last, length, phases, planar, row_blocks, spans
from sdnet_proto.fused import FusedConv
from sdnet_proto.sizes import MIB

_SHAPES_KEPT = 4096


def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_convolution_pointwise_")


class _Heap:
    """Returns freed memory to the system. glibc would keep it, which for a UNet's filters is most of a gigabyte."""

    _freed = 0

    def note_freed(self, nbytes: int) -> None:
        """Trims the heap only now and then, because the next filters can reuse its blocks and fresh pages are slow."""
        self._freed += nbytes
        if self._freed > 192 * MIB:
            self.trim()

    def trim(self) -> None:
        self._freed = 0
        if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            malloc_trim(0)


heap = _Heap()


def pack(filters: torch.Tensor, x: torch.Tensor, padding: Sequence[int] = (0, 0), stride: int = 1) -> torch.Tensor:
    """Packs planar filters into the arrangement that oneDNN wants for inputs like `x`."""
    return torch.ops.mkldnn._reorder_convolution_weight(filters, padding, [stride] * 2, [1, 1], 1, planar(x).shape)


def convolve(
    x: torch.Tensor,
    filters: torch.Tensor,
    bias: torch.Tensor | None = None,
    padding: Sequence[int] = (0, 0),
    stride: int = 1,
    post_op: str = "none",
) -> torch.Tensor:
    approximation = "none" if post_op == "gelu" else ""
    y = torch.ops.mkldnn._convolution_pointwise(
        planar(x), filters, bias, padding, [stride] * 2, [1, 1], 1, post_op, [], approximation
    )
    return channels_last(y)


def accumulate(
    out: torch.Tensor,
    x: torch.Tensor,
    filters: torch.Tensor,
    bias: torch.Tensor | None = None,
    padding: Sequence[int] = (0, 0),
    stride: int = 1,
) -> None:
    """Adds a convolution to `out`. It is the only form that writes to memory of the caller's."""
    torch.ops.mkldnn._convolution_pointwise_.binary(
        planar(out), planar(x), filters, bias, padding, [stride] * 2, [1, 1], 1, "add", 1.0, None, [], None
    )


@dataclass
class PackedFilters:
    """Filters in oneDNN's own memory, which torch cannot lay over the engine's buffers.

    The region that was planned for them stays untouched. Untouched pages take no memory, so the engine's account
    remains true.
    """

    parts: list[torch.Tensor]  # one for each product that the filters take part in
    nbytes: int
    arrangement: bytes = b""  # oneDNN's description of it; none until they are packed

    @staticmethod
    def of(stored: torch.Tensor, layout: Layout) -> PackedFilters:
        return PackedFilters(list(planar(stored).chunk(layouts.parts(layout.name))), layout.nbytes)


# The arrangement that oneDNN wants for the shapes of each call. Only packing the filters reveals it.
_wanted: FIFOCache[tuple[object, ...], bytes] = FIFOCache(_SHAPES_KEPT)


def packed_filters(
    region: BufferRegion, x: torch.Tensor, padding: Sequence[int] = (0, 0), stride: int = 1
) -> list[torch.Tensor]:
    """The region's filters, packed for inputs like `x`. Call it at every run, since a streamed weight is stored again.

    The arrangement depends on the input's batch, rows and columns. Given another, oneDNN converts it in every call, by
    a generic loop that takes up to ten times as long as the convolution.
    """
    entry: PackedFilters = region.buffer.packed[region.offset]
    shapes = (entry.parts[0].shape, x.shape, x.dtype, *padding, stride, torch.get_num_threads())
    if entry.arrangement != _wanted.get(shapes):
        entry.parts = [pack(part.to_dense(), x, padding, stride) for part in entry.parts]
        description = torch.ops.mkldnn._get_mkldnn_serialized_md(entry.parts[0])
        entry.arrangement = _wanted[shapes] = description.numpy().tobytes()
        heap.note_freed(entry.nbytes)
    return entry.parts


class OneDnnVariant(TorchVariant):
    family = "direct"

    def library_bytes(self, task: KernelTask) -> int:
        """Packing holds a second copy of the filters, and a third of the part in hand."""
        name = self.layouts(task)[0].name
        parts = layouts.parts(name)
        filters, rows, columns, channels = layouts.stored_dims(name, task.weights[0])
        part = blocked_filters_size(filters // parts, rows * columns, channels) * item_bytes(task)
        return (parts + 1) * part + thread_bytes(task)


class OneDnn(OneDnnVariant):
    name = "onednn"

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedConv) and task.precision.weights == task.precision.activations

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        halved = layouts.HALVED if ConvGeometry.of(task).gated else ""
        return filter_layouts(task, layouts.FILTERS + halved + layouts.PACKED)

    def _blocks(self, task: KernelTask) -> list[RowBlock]:
        g = ConvGeometry.of(task)
        row = max(g.y.w * g.y.c, g.extent[1] * g.x.c * g.op.stride)
        return row_blocks(g.y.n, g.y.h, row * item_bytes(task), self.block_bytes)

    def scratch(self, task: KernelTask) -> ScratchParts:
        g = ConvGeometry.of(task)
        block = self._blocks(task)[0]
        return {"window": (task.precision.activations, 0 if g.own_padding(block) else g.window_dims(block).size)}

    def hidden_bytes(self, task: KernelTask) -> int:
        g = ConvGeometry.of(task)
        result = self._blocks(task)[0].lines * g.y.w * g.y.c * item_bytes(task)
        return result * (bool(g.op.activation) + (g.op.activation == "quick_gelu")) + self.library_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g = ConvGeometry.of(task)
        region = views.weight_regions[0]
        conv = ConvViews.of(g, views)
        stride = g.op.stride
        biases = [None, None] if conv.bias is None else conv.bias.chunk(1 + g.gated)

        def plain(x: torch.Tensor, padding: tuple[int, int], block: RowBlock) -> None:
            out = conv.out[block]
            if conv.shift is not None and conv.residual is not None:
                torch.add(conv.residual[block], conv.shift[block.items], out=out)
            elif conv.shift is not None:
                out.copy_(conv.shift[block.items])
            elif conv.residual is not None:
                out.copy_(conv.residual[block])
            else:
                out.zero_()
            accumulate(out, x, packed_filters(region, x, padding, stride)[0], conv.bias, padding, stride)

        def gated(x: torch.Tensor, padding: tuple[int, int], block: RowBlock) -> None:
            out = conv.out[block]
            values, gates = packed_filters(region, x, padding, stride)
            accumulate(out.zero_(), x, values, biases[0], padding, stride)
            conv.finish(out.mul_(convolve(x, gates, biases[1], padding, stride, "gelu")), block)

        def activated(x: torch.Tensor, padding: tuple[int, int], block: RowBlock) -> None:
            conv.finish(convolve(x, packed_filters(region, x, padding, stride)[0], conv.bias, padding, stride), block)

        compute = {"": plain, "geglu": gated}.get(g.op.activation, activated)
        for block in self._blocks(task):
            if padding := g.own_padding(block):
                yield partial(compute, conv.x[block] if g.pointwise else conv.x[block.items], padding, block)
            else:
                window, fill = g.window(conv.x, block, views.scratch["window"])
                yield partial(run_all, [*fill, partial(compute, window, (0, 0), block)])


class OneDnnFolded(OneDnnVariant):
    """Upsampling and a 3x3 convolution as one 2x2 convolution of the small picture, to four times the channels."""

    name = "onednn-folded"

    def accepts(self, task: KernelTask) -> bool:
        return can_fold(task)

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task, layouts.FOLDED + layouts.PACKED)

    def _spans(self, task: KernelTask) -> list[slice]:
        """Of the 2x2 convolution's rows, each of which gives up to two of the output."""
        x, y = task.inputs[0], task.output
        return spans(x.h + 1, self.block_bytes // ((x.w + 1) * max(4 * y.c, x.c) * item_bytes(task)))

    def scratch(self, task: KernelTask) -> ScratchParts:
        x = task.inputs[0]
        return {"window": (task.precision.activations, (length(self._spans(task)[0]) + 1) * (x.w + 2) * x.c)}

    def hidden_bytes(self, task: KernelTask) -> int:
        result = length(self._spans(task)[0]) * (task.inputs[0].w + 1) * 4 * task.output.c * item_bytes(task)
        return result * ConvGeometry.of(task).results + self.library_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g = ConvGeometry.of(task)
        region = views.weight_regions[0]
        conv = ConvViews.of(g, views)
        top, left = g.op.padding[:2]
        small = ConvGeometry(FusedConv(padding=(1, 1, 1, 1)), g.x, g.x._replace(h=g.x.h + 1, w=g.x.w + 1), 2)

        def compute(window: torch.Tensor, block: RowBlock, first: int) -> None:
            bias = None if conv.bias is None else conv.bias.repeat(4)
            y = convolve(window, packed_filters(region, window)[0], bias).unflatten(-1, (2, 2, -1))
            out = conv.out[block]
            # With padding 1, output position p is at (p + 1) // 2 in the result of the filter for p's parity.
            for row_phase, to_rows, rows in phases(block.rows, 2 - top - 2 * first):
                for column_phase, to_columns, columns in phases(slice(0, g.y.w), 2 - left):
                    out[:, to_rows, to_columns] = y[:, rows, columns, 1 - row_phase, 1 - column_phase]
            conv.finish(out, block)

        for item in spans(g.x.n, 1):
            for span in self._spans(task):
                rows = slice(max(2 * span.start - 2 + top, 0), min(2 * span.stop - 2 + top, g.y.h))
                if length(rows) > 0:
                    window, fill = small.window(conv.x, RowBlock(item, span), views.scratch["window"])
                    yield partial(run_all, [*fill, partial(compute, window, RowBlock(item, rows), span.start)])
