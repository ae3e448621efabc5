"""The Triton variants of convolution and linear layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from sdnet_kernels.backend import Layout, Task
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.blocks import cdiv
from sdnet_kernels.pytorch.geometry import Geometry, can_fold, filter_layouts
from sdnet_kernels.pytorch.jit import conv_kernels
from sdnet_kernels.pytorch.jit.calls import MOST_ELEMENTS, UNIT, Compiler, TritonCall, TritonVariant
from sdnet_kernels.pytorch.variant import Action, Views, item_bytes
from sdnet_kernels.pytorch.views import Parts
from sdnet_proto.fused import FusedConv

_SPLIT_COST, _PARTIAL_COST = 2.5, 1.3e-6  # for the second kernel, and for each partial sum
_MOST_SPLITS = 16


@dataclass(frozen=True)
class Tile:
    positions: int
    filters: int
    more_filters: int
    warps: int
    stages: int
    turn_cost: float  # microseconds on an H100, fitted over the layers of SD 1.5. Only their ratios matter.
    tile_cost: float
    depth: int = 64
    gated: bool = False
    in_unit: int = 64  # what the channels of the input must be a multiple of
    out_unit: int = UNIT

    @property
    def width(self) -> int:
        return self.filters if self.gated else self.filters + self.more_filters

    @property
    def stage_bytes(self) -> int:
        return 2 * self.depth * (self.positions + self.filters + self.more_filters)


def _shift_numbers(task: Task) -> tuple[int, int]:
    """Where the shift starts, and its stride from item to item."""
    assert isinstance(task.op, FusedConv)
    if task.op.shift_start is None:
        return 0, 0
    return task.op.shift_start, task.inputs[1].c * (task.inputs[1].n > 1)


def finish_call(task: Task, views: Views, partials: torch.Tensor, splits: int) -> TritonCall:
    op, y, out = task.op, task.output, views.output
    assert isinstance(op, FusedConv)
    start, stride = _shift_numbers(task)
    unit = 1 if y.c % UNIT or start % UNIT or stride % UNIT else UNIT
    has_bias, has_shift = len(views.weights) == 2, op.shift_start is not None
    operands = (views.weights[1] if has_bias else out, views.inputs[has_shift], views.inputs[-1], out)
    numbers = (y.n * y.pixels, y.pixels, y.c // unit, splits, int(has_bias), int(has_shift), start // unit)
    more_numbers = (stride // unit, conv_kernels.ACTIVATION_CODES.index(op.activation), int(op.residual))
    constants = {"UNIT": unit, "BLOCK": 128, "num_warps": 4, "num_stages": 1}
    return TritonCall(
        conv_kernels.finish, (cdiv(y.size // unit, 128),), (partials, *operands, *numbers, *more_numbers), constants
    )


class ImplicitGemm(TritonVariant):
    family = "direct"

    def __init__(self, compiler: Compiler, tile: Tile) -> None:
        super().__init__(compiler)
        self.tile = tile
        kind = "geglu" if tile.gated else "conv"
        self.name = f"triton-{kind}-{tile.positions}x{tile.width}x{tile.depth}"

    def suits(self, task: Task) -> bool:
        if not isinstance(task.op, FusedConv) or item_bytes(task) != 2:
            return False
        g, tile = Geometry.of(task), self.tile
        if g.kernel > 3 or (g.op.upsample and not can_fold(task)) or g.gated != tile.gated:
            return False
        if math.prod(task.weights[0]) >= MOST_ELEMENTS // 2 or (tile.out_unit < UNIT) != bool(g.y.c % UNIT):
            return False
        return not (g.x.c % tile.in_unit or (g.gated and g.op.residual))

    def layouts(self, task: Task) -> Sequence[Layout]:
        return filter_layouts(task, layouts.FOLDED if can_fold(task) else layouts.FILTERS)

    def tiles_and_turns(self, task: Task) -> tuple[int, int]:
        """Tiles of the output, and turns of each one's loop over the depth."""
        g, tile = Geometry.of(task), self.tile
        grid, phases, taps = (g.x, 4, 4) if g.op.upsample else (g.y, 1, g.kernel**2)
        tiles = phases * cdiv(grid.n * grid.pixels, tile.positions) * cdiv(g.y.c, tile.width)
        return tiles, taps * cdiv(g.x.c, tile.depth)

    def cost_and_splits(self, task: Task) -> tuple[float, int]:
        """A small picture has too few tiles to fill the card, so the depth is shared out too."""
        (tiles, turns), tile, processors = self.tiles_and_turns(task), self.tile, self.compiler.card.processors

        def cost(splits: int) -> float:
            products = cdiv(tiles * splits, processors) * (cdiv(turns, splits) * tile.turn_cost + tile.tile_cost)
            return products + (splits > 1) * (_SPLIT_COST + _PARTIAL_COST * splits * task.output.size)

        most = 1 if tile.gated or tile.out_unit < UNIT else min(2 * processors // tiles, turns // 4, _MOST_SPLITS)
        return min((cost(splits), splits) for splits in range(1, max(most, 1) + 1))

    def scratch(self, task: Task) -> Parts:
        _, splits = self.cost_and_splits(task)
        return {"partials": ("f32", splits * task.output.size if splits > 1 else 0)}

    def calls(self, task: Task, views: Views) -> Iterator[TritonCall]:
        g, tile, (_, splits), out = Geometry.of(task), self.tile, self.cost_and_splits(task), views.output
        op, x, y = g.op, g.x, g.y
        start, item_stride = _shift_numbers(task)
        has_shift = op.shift_start is not None
        # The kernel's own epilogue adds a bias and one aligned tensor. All else is left to a second kernel.
        awkward_shift = has_shift and (op.residual or start % UNIT or item_stride % UNIT or g.gated)
        finishes_later = splits > 1 or op.activation not in ("", "geglu") or awkward_shift
        has_bias = len(views.weights) == 2 and not finishes_later
        addend = views.inputs[1].flatten()[start:] if has_shift and not finishes_later else views.inputs[-1]
        partials = views.scratch.get("partials", out.flatten()[:0].view(torch.float32))

        folded = int(bool(op.upsample))
        grid = x if folded else y
        tiles, _ = self.tiles_and_turns(task)
        arguments = (
            *(views.inputs[0], views.weights[0], views.weights[1] if has_bias else out, addend, out, partials),
            *(grid.n * grid.pixels, grid.h, grid.w, x.h, x.w, x.c // tile.in_unit, y.h, y.w, y.c // tile.out_unit),
            *(g.kernel - folded, op.stride, *op.padding[:2], folded, splits),
            *(int(has_bias), int((has_shift or op.residual) and not finishes_later)),
            *(item_stride // tile.out_unit, 0 if has_shift else y.c // tile.out_unit),
        )
        constants = {
            "POSITIONS": tile.positions,
            "FILTERS": tile.filters,
            "MORE_FILTERS": tile.more_filters,
            "DEPTH": tile.depth,
            "GATED": tile.gated,
            "POINTWISE": g.pointwise and not has_shift,
            "IN_UNIT": tile.in_unit,
            "OUT_UNIT": tile.out_unit,
            "num_warps": tile.warps,
            "num_stages": min(tile.stages, self.compiler.card.shared_bytes // tile.stage_bytes),
        }
        phases = 4 if folded else 1
        yield TritonCall(conv_kernels.convolve, (tiles // phases, splits, phases), arguments, constants)
        if finishes_later:
            yield finish_call(task, views, partials if splits > 1 else out, splits)


class CublasThenFinish(TritonVariant):
    """A linear layer's product by cuBLAS, which is the better at short ones, and its epilogue in one more kernel."""

    name = "cublas-triton"
    family = "im2col"

    def suits(self, task: Task) -> bool:
        if not isinstance(task.op, FusedConv) or item_bytes(task) != 2:
            return False
        g = Geometry.of(task)
        return g.pointwise and not g.gated and g.op != FusedConv() and g.x.c % UNIT == g.y.c % UNIT == 0

    def layouts(self, task: Task) -> Sequence[Layout]:
        return filter_layouts(task)

    def calls(self, task: Task, views: Views) -> Iterator[TritonCall]:
        yield finish_call(task, views, views.output, 1)

    def steps(self, task: Task, views: Views) -> list[Action]:
        x, filters, out = views.inputs[0].flatten(0, 2), views.weights[0].flatten(1), views.output.flatten(0, 2)
        return [partial(torch.mm, x, filters.T, out=out), *super().steps(task, views)]
