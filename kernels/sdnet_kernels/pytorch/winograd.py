"""3x3 convolution on a processor by Winograd's minimal filtering (Lavin and Gray 2016).

Its filters take more memory, so it is for large pictures alone, whose layers are narrow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from sdnet_kernels.backend import KernelTask, Layout
from sdnet_kernels.pytorch import layouts, onednn
from sdnet_kernels.pytorch.conv import ConvGeometry, ConvViews, filter_layouts
from sdnet_kernels.pytorch.variant import Action, Views, item_bytes, run_all
from sdnet_kernels.pytorch.views import RowBlock, ScratchParts, cdiv, front, length, row_blocks
from sdnet_proto.fused import FusedConv
from sdnet_proto.sizes import MIB

# For the points 0, 1, -1, 2, -2 and infinity, as is the filters' transform in layouts.py.
_INPUT = torch.tensor(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    dtype=torch.float32,
)
_OUTPUT = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], dtype=torch.float32
)
_REACHES_ALL_ALIKE = 7  # the product at the points (1, 1), which therefore takes the bias
# Of one batch item, so that a guidance half gets the same kernels as the whole step.
_LEAST_PIXELS = 1024
_LEAST_PIXELS_FOR_F32_ROWS = 256
_MOST_FILTER_BYTES = 64 * MIB


def _transform(matrix: torch.Tensor, tiles: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """matrix @ tile @ matrix.T over the first two axes of `tiles`, whose memory takes the result."""
    side = len(matrix)
    rest = tiles.shape[2:]
    half = torch.mm(matrix, tiles.view(6, -1), out=front(spare, (side, tiles.numel() // 6))).view(side, 6, -1)
    result = front(tiles.view(-1), (side, side, half.shape[-1]))
    for row in range(side):
        torch.mm(matrix, half[row], out=result[row])
    return result.view(side, side, *rest)


def _is_large_3x3(task: KernelTask, least_channels: int, least_pixels: int = _LEAST_PIXELS) -> bool:
    if not isinstance(task.op, FusedConv) or task.precision.weights != task.precision.activations:
        return False
    g = ConvGeometry.of(task)
    large = g.y.pixels >= least_pixels and min(g.x.c, g.y.c) >= least_channels
    return large and g.kernel == 3 and g.op.stride == 1 and not g.gated


class OneDnnWinograd(onednn.OneDnnVariant):
    """F(4x4, 3x3): a quarter of the multiplications. It amplifies rounding a hundredfold, so it is for f32 alone."""

    name = "onednn-winograd"
    family = "winograd"

    def accepts(self, task: KernelTask) -> bool:
        # With fewer channels the transforms cost all that is saved.
        suits = _is_large_3x3(task, 256) and task.precision.activations == "f32"
        return suits and self.layouts(task)[0].nbytes <= _MOST_FILTER_BYTES

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task, layouts.WINOGRAD + layouts.PACKED)

    def _tiled(self, task: KernelTask) -> tuple[ConvGeometry, list[RowBlock]]:
        """The convolution padded out to whole tiles, and blocks of its rows of tiles."""
        g = ConvGeometry.of(task)
        top, left, bottom, right = g.op.padding
        across = cdiv(g.y.w, 4)
        op = replace(g.op, padding=(top, left, bottom, right + 4 * across - g.y.w))
        blocks = row_blocks(g.y.n, cdiv(g.y.h, 4), 144 * across * max(g.x.c, g.y.c), self.block_bytes)
        return replace(g, op=op, y=g.y._replace(w=4 * across)), blocks

    def scratch(self, task: KernelTask) -> ScratchParts:
        g, blocks = self._tiled(task)
        return dict.fromkeys(("a", "b"), ("f32", 9 * blocks[0].lines * g.y.w * max(g.x.c, g.y.c)))

    def hidden_bytes(self, task: KernelTask) -> int:
        g, blocks = self._tiled(task)
        result = 16 * blocks[0].lines * g.y.w * g.y.c * (g.results - 1)
        return result + self.library_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g, blocks = self._tiled(task)
        a = views.scratch["a"]
        b = views.scratch["b"]
        conv = ConvViews.of(ConvGeometry.of(task), views)

        def compute(window: torch.Tensor, block: RowBlock) -> None:
            patches = window.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
            items, down, across = grid = patches.shape[2:5]
            tiles = _transform(_INPUT, front(b, patches.shape).copy_(patches), a).view(36, 1, -1, 1, g.x.c)
            products = front(a, (*tiles.shape[:-1], g.y.c))
            for index, filters in enumerate(onednn.packed_filters(views.weight_regions[0], tiles[0])):
                bias = conv.bias if index == _REACHES_ALL_ALIKE else None
                onednn.accumulate(products[index].zero_(), tiles[index], filters, bias)
            outputs = _transform(_OUTPUT, products.view(6, 6, *grid, g.y.c), b).permute(2, 3, 0, 4, 1, 5)
            y = front(b, outputs.shape).copy_(outputs).view(items, 4 * down, 4 * across, -1)
            conv.finish(y[:, : length(block.rows), : task.output.w], block)

        for items, tile_rows in blocks:
            rows = slice(4 * tile_rows.start, 4 * tile_rows.stop)
            window, fill = g.window(conv.x, RowBlock(items, rows), a)
            block = RowBlock(items, slice(rows.start, min(rows.stop, g.y.h)))
            yield partial(run_all, [*fill, partial(compute, window, block)])


class RowWinograd(onednn.OneDnnVariant):
    """F(2, 3) down the rows only: four 1x3 convolutions give two rows, for two thirds of the multiplications.

    The transforms are sums of whole rows, so they are cheap, and exact enough for bf16.
    """

    name = "onednn-row-winograd"
    family = "winograd"

    def accepts(self, task: KernelTask) -> bool:
        least_pixels = _LEAST_PIXELS_FOR_F32_ROWS if task.precision.activations == "f32" else _LEAST_PIXELS
        return _is_large_3x3(task, 128, least_pixels) and len(set(ConvGeometry.of(task).op.padding[1::2])) == 1

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task, layouts.ROW_WINOGRAD + layouts.PACKED)

    def _paired(self, task: KernelTask) -> tuple[ConvGeometry, list[RowBlock]]:
        """The convolution without the padding at its sides, which oneDNN does, and blocks of its pairs of rows."""
        g = ConvGeometry.of(task)
        op = replace(g.op, padding=(g.op.padding[0], 0, g.op.padding[2], 0))
        pair_bytes = 2 * g.extent[1] * max(g.x.c, g.y.c) * item_bytes(task)
        return replace(g, op=op), row_blocks(g.y.n, cdiv(g.y.h, 2), pair_bytes, self.block_bytes)

    def scratch(self, task: KernelTask) -> ScratchParts:
        g, blocks = self._paired(task)
        dtype = task.precision.activations
        pairs = blocks[0].lines
        row = g.extent[1] * g.x.c
        window = 2 * (pairs + length(blocks[0].items)) * row
        return {"window": (dtype, window), "mixed": (dtype, pairs * row), "sums": (dtype, 3 * pairs * g.y.w * g.y.c)}

    def hidden_bytes(self, task: KernelTask) -> int:
        g, blocks = self._paired(task)
        return blocks[0].lines * g.y.w * g.y.c * (g.results - 1) * item_bytes(task) + self.library_bytes(task)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        g, blocks = self._paired(task)
        whole = ConvGeometry.of(task)
        conv = ConvViews.of(whole, views)
        top = g.op.padding[0]
        padding = (0, whole.op.padding[1])

        def compute(window: torch.Tensor, items: slice, rows: slice) -> None:
            a, b, c, d = window.unfold(1, 4, 2).unbind(-1)
            mixed = front(views.scratch["mixed"], a.shape)
            even, odd, third = sums = front(views.scratch["sums"], (3, *a.shape[:2], g.y.w, g.y.c))
            filters = onednn.packed_filters(views.weight_regions[0], mixed, padding)
            sums[1:].zero_()
            onednn.accumulate(odd, torch.add(b, c, out=mixed), filters[1], conv.bias, padding)
            onednn.accumulate(third, torch.sub(c, b, out=mixed), filters[2], None, padding)
            onednn.accumulate(torch.add(odd, third, out=even), torch.sub(a, c, out=mixed), filters[0], None, padding)
            onednn.accumulate(odd.sub_(third), torch.sub(b, d, out=mixed), filters[3], None, padding)
            for first, y in enumerate((even, odd), rows.start):
                present = range(first, min(rows.stop, g.y.h), 2)
                conv.finish(y[:, : len(present)], RowBlock(items, slice(first, present.stop, 2)))

        for items, pairs in blocks:
            rows = slice(2 * pairs.start, 2 * pairs.stop)
            if rows.start >= top and rows.stop - top + 2 <= g.x.h and not g.op.upsample:
                yield partial(compute, conv.x[items, rows.start - top : rows.stop - top + 2], items, rows)
            else:
                window, fill = g.window(conv.x, RowBlock(items, rows), views.scratch["window"])
                yield partial(run_all, [*fill, partial(compute, window, items, rows)])
