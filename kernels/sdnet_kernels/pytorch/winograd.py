"""3x3 convolution by Winograd's F(4x4, 3x3) on a processor (Lavin and Gray 2016): a quarter of the multiplications.

The transforms amplify rounding a hundredfold, so it is for f32 alone. Its filters take four times the memory, so it is
for large pictures alone, whose layers are narrow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from sdnet_kernels.backend import Layout, Precision, Task
from sdnet_kernels.fused import FusedConv
from sdnet_kernels.pytorch import layouts, onednn
from sdnet_kernels.pytorch.blocks import Block, cdiv, length, row_blocks
from sdnet_kernels.pytorch.geometry import ConvViews, Geometry, blocked_filters_size, filter_layouts
from sdnet_kernels.pytorch.variant import Step, TorchVariant, Views, run_all, thread_bytes
from sdnet_kernels.pytorch.views import Parts, front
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
_LEAST_POSITIONS = 2048
_LEAST_CHANNELS = 256  # with fewer, the transforms cost all that is saved
_MOST_FILTER_BYTES = 64 * MIB


def _transform(matrix: torch.Tensor, tiles: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """matrix @ tile @ matrix.T over the first two axes of `tiles`, whose memory takes the result."""
    side, rest = len(matrix), tiles.shape[2:]
    half = torch.mm(matrix, tiles.view(6, -1), out=front(spare, (side, tiles.numel() // 6))).view(side, 6, -1)
    result = front(tiles.view(-1), (side, side, half.shape[-1]))
    for row in range(side):
        torch.mm(matrix, half[row], out=result[row])
    return result.view(side, side, *rest)


class Winograd(TorchVariant):
    name = "onednn-winograd"
    family = "winograd"

    def accepts(self, task: Task) -> bool:
        if not isinstance(task.op, FusedConv) or task.precision != Precision("f32", "f32"):
            return False
        g = Geometry.of(task)
        large = g.y.n * g.y.pixels >= _LEAST_POSITIONS and min(g.x.c, g.y.c) >= _LEAST_CHANNELS
        return (
            large and g.kernel == 3 and g.op.stride == 1 and not g.gated and 144 * g.x.c * g.y.c <= _MOST_FILTER_BYTES
        )

    def layouts(self, task: Task) -> Sequence[Layout]:
        return filter_layouts(task, layouts.WINOGRAD + layouts.PACKED)

    def _tiled(self, task: Task) -> tuple[Geometry, list[Block]]:
        """The convolution padded out to whole tiles, and blocks of its rows of tiles."""
        g = Geometry.of(task)
        (top, left, bottom, right), across = g.op.padding, cdiv(g.y.w, 4)
        op = replace(g.op, padding=(top, left, bottom, right + 4 * across - g.y.w))
        blocks = row_blocks(g.y.n, cdiv(g.y.h, 4), 144 * across * max(g.x.c, g.y.c), self.block_bytes)
        return replace(g, op=op, y=g.y._replace(w=4 * across)), blocks

    def scratch(self, task: Task) -> Parts:
        g, blocks = self._tiled(task)
        return dict.fromkeys(("a", "b"), ("f32", 9 * blocks[0].lines * g.y.w * max(g.x.c, g.y.c)))

    def hidden_bytes(self, task: Task) -> int:
        g, blocks = self._tiled(task)
        result = 16 * blocks[0].lines * g.y.w * g.y.c * (g.results - 1)
        return 4 * 37 * blocked_filters_size(g.y.c, 1, g.x.c) + result + thread_bytes(task)

    def steps(self, task: Task, views: Views) -> Iterator[Step]:
        (g, blocks), a, b = self._tiled(task), views.scratch["a"], views.scratch["b"]
        conv = ConvViews.of(Geometry.of(task), views)

        def compute(window: torch.Tensor, block: Block) -> None:
            patches = window.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
            items, down, across = grid = patches.shape[2:5]
            tiles = _transform(_INPUT, front(b, patches.shape).copy_(patches), a).view(36, 1, -1, 1, g.x.c)
            products = front(a, (*tiles.shape[:-1], g.y.c))
            for index, filters in enumerate(onednn.packed_filters(task, views.weight_regions[0], tiles[0])):
                bias = conv.bias if index == _REACHES_ALL_ALIKE else None
                onednn.accumulate(products[index].zero_(), tiles[index], filters, bias)
            outputs = _transform(_OUTPUT, products.view(6, 6, *grid, g.y.c), b).permute(2, 3, 0, 4, 1, 5)
            y = front(b, outputs.shape).copy_(outputs).view(items, 4 * down, 4 * across, -1)
            conv.finish(y[:, : length(block.rows), : task.output.w], block)

        for items, tile_rows in blocks:
            rows = slice(4 * tile_rows.start, 4 * tile_rows.stop)
            window, fill = g.window(conv.x, Block(items, rows), a)
            block = Block(items, slice(rows.start, min(rows.stop, g.y.h)))
            yield partial(run_all, [*fill, partial(compute, window, block)])
