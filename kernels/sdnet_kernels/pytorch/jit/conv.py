"""Convolutions and linear layers in Triton, as an implicit GEMM whose rows are positions and columns are filters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl

from sdnet_kernels.backend import KernelTask, Layout
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.conv import ConvGeometry, can_fold, filter_layouts
from sdnet_kernels.pytorch.jit.calls import MOST_ELEMENTS, UNIT, TritonCall, TritonCompiler, TritonVariant, kernel
from sdnet_kernels.pytorch.variant import Action, Views, item_bytes
from sdnet_kernels.pytorch.views import ScratchParts, cdiv
from sdnet_proto.fused import FusedConv

ACTIVATION_CODES = ("", "silu", "gelu", "quick_gelu", "relu", "tanh")

_SPLIT_COST, _PARTIAL_COST = 2.5, 1.3e-6  # for the second kernel, and for each partial sum
_MOST_SPLITS = 16


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """GELU by Abramowitz and Stegun's formula 7.1.26 for erf, which is good to 2e-7 and has no branch."""
    size = tl.abs(x)
    t = tl.fdiv(1.0, 1 + 0.23164189 * size)
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    return 0.5 * (x + size) - size * series * tl.exp2(-0.72134752 * x * x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(-1.44269504 * x))


@triton.jit
def _with_bias(total: tl.tensor, bias: tl.tensor, columns: tl.tensor, bias_count: int) -> tl.tensor:
    return total + tl.load(bias + columns, columns < bias_count, 0.0).to(tl.float32)[None, :]


@triton.jit
def _write(
    total: tl.tensor,
    columns: tl.tensor,
    channels: int,
    out_rows: tl.tensor,
    inside: tl.tensor,
    addend_rows: tl.tensor,
    has_addend: int,
) -> None:
    mask = inside[:, None] & (columns < channels)[None, :]
    total += tl.load(addend_rows[:, None] + columns[None, :], mask & (has_addend != 0), 0.0).to(tl.float32)
    tl.store(out_rows[:, None] + columns[None, :], total, mask)


@kernel
def convolve(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,  # the residual or the shift
    out: tl.tensor,
    partials: tl.tensor,
    positions: int,  # of one phase
    rows: int,
    columns: int,
    in_rows: int,
    in_columns: int,
    in_units: int,
    out_rows: int,
    out_columns: int,
    out_units: int,
    side: int,  # of a filter, at most 3
    stride: int,
    top: int,
    left: int,
    folded: int,  # 1 for the four phases of `layouts.FOLDED`
    splits: int,  # above 1, each program sums a part of the depth into `partials`
    has_bias: int,
    has_addend: int,
    addend_item_units: int,
    addend_pixel_units: int,
    POSITIONS: tl.constexpr,
    FILTERS: tl.constexpr,
    MORE_FILTERS: tl.constexpr,  # a second block, since widths like 160 are no power of two; or GEGLU's gates
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    POINTWISE: tl.constexpr,
    IN_UNIT: tl.constexpr,
    OUT_UNIT: tl.constexpr,
) -> None:
    in_channels, channels = in_units * IN_UNIT, out_units * OUT_UNIT
    WIDTH: tl.constexpr = FILTERS if GATED else FILTERS + MORE_FILTERS
    column_tiles = tl.cdiv(channels, WIDTH)
    position = tl.program_id(0) // column_tiles * POSITIONS + tl.arange(0, POSITIONS)
    first_channel = tl.program_id(0) % column_tiles * WIDTH
    split, phase = tl.program_id(1), tl.program_id(2)

    blocks = tl.cdiv(in_channels, DEPTH)
    if POINTWISE:
        depth, turns = in_channels, blocks
        x_rows = x + position * in_channels
    else:
        depth, turns = side * side * in_channels, side * side * blocks
        line = position // columns
        item = line // rows
        row, column = line - item * rows, position - line * columns
        in_row = row * stride - tl.where(folded != 0, 1 - phase // 2, top)
        in_column = column * stride - tl.where(folded != 0, 1 - phase % 2, left)
        x_rows = x + ((item * in_rows + in_row) * in_columns + in_column) * in_channels
        # A bit for each row of taps that falls inside the picture, and one for each column.
        usable = tl.zeros([POSITIONS], tl.int32)
        for tap in tl.static_range(3):
            usable |= tl.where((in_row + tap >= 0) & (in_row + tap < in_rows) & (position < positions), 1 << tap, 0)
            usable |= tl.where((in_column + tap >= 0) & (in_column + tap < in_columns), 8 << tap, 0)

    # Surplus lanes are masked. Pointing them all at the last valid address instead swamps one line of the cache.
    lanes = tl.arange(0, DEPTH)
    channel = first_channel + tl.arange(0, FILTERS)
    filters += phase * channels * depth
    filter_columns = filters + (channel * depth)[None, :] + lanes[:, None]
    present = (channel < channels)[None, :]
    total = tl.zeros([POSITIONS, FILTERS], tl.float32)
    if MORE_FILTERS:
        more_channel = first_channel + tl.arange(0, MORE_FILTERS) + (channels if GATED else FILTERS)
        more_present = (more_channel < (2 * channels if GATED else channels))[None, :]
        more_columns = filters + (more_channel * depth)[None, :] + lanes[:, None]
        more_total = tl.zeros([POSITIONS, MORE_FILTERS], tl.float32)

    first_turn, last_turn = turns * split // splits, turns * (split + 1) // splits
    block, tap_row, tap_column = first_turn % blocks, first_turn // blocks // side, first_turn // blocks % side
    for turn in range(first_turn, last_turn):
        if POINTWISE:
            start = turn * DEPTH
            x_start, filter_start = start, start
            x_mask = (position < positions)[:, None]
        else:
            start = block * DEPTH
            x_start = (tap_row * in_columns + tap_column) * in_channels + start
            filter_start = (tap_row * side + tap_column) * in_channels + start
            needed = (1 << tap_row) | (8 << tap_column)
            x_mask = (usable & needed == needed)[:, None]
            next_tap = block == blocks - 1
            next_row = next_tap & (tap_column == side - 1)
            block = tl.where(next_tap, 0, block + 1)
            tap_column = tl.where(next_row, 0, tap_column + next_tap.to(tl.int32))
            tap_row += next_row.to(tl.int32)
        within = lanes < in_channels - start if IN_UNIT % DEPTH else tl.full([DEPTH], True, tl.int1)
        patch = tl.load(x_rows[:, None] + lanes[None, :] + x_start, x_mask & within[None, :], 0.0)
        total = tl.dot(patch, tl.load(filter_columns + filter_start, within[:, None] & present, 0.0), total)
        if MORE_FILTERS:
            more_filters = tl.load(more_columns + filter_start, within[:, None] & more_present, 0.0)
            more_total = tl.dot(patch, more_filters, more_total)

    inside = position < positions
    if POINTWISE:
        pixel, pixels = position, positions
        addend_rows = addend + position * channels
    else:
        out_row = (row << folded) + folded * (phase // 2 - 1 + top)
        out_column = (column << folded) + folded * (phase % 2 - 1 + left)
        inside &= (out_row >= 0) & (out_row < out_rows) & (out_column >= 0) & (out_column < out_columns)
        pixel = (item * out_rows + out_row) * out_columns + out_column
        pixels = positions // (rows * columns) * out_rows * out_columns
        addend_rows = addend + (item * addend_item_units + pixel * addend_pixel_units) * OUT_UNIT
    bias_count = has_bias * channels
    if GATED:
        gates = gelu(_with_bias(more_total, bias, more_channel, 2 * bias_count))
        total = _with_bias(total, bias, channel, bias_count) * gates
        tl.store(out + (pixel * channels)[:, None] + channel[None, :], total, inside[:, None] & present)
    elif splits > 1:
        partial_rows = (partials + (split * pixels + pixel) * channels)[:, None]
        tl.store(partial_rows + channel[None, :], total, inside[:, None] & present)
        if MORE_FILTERS:
            tl.store(partial_rows + more_channel[None, :], more_total, inside[:, None] & more_present)
    else:
        to_rows = out + pixel * channels
        total = _with_bias(total, bias, channel, bias_count)
        _write(total, channel, channels, to_rows, inside, addend_rows, has_addend)
        if MORE_FILTERS:
            more_total = _with_bias(more_total, bias, more_channel, bias_count)
            _write(more_total, more_channel, channels, to_rows, inside, addend_rows, has_addend)


@kernel
def finish(
    partials: tl.tensor,  # may be `out` itself
    bias: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: int,
    item_pixels: int,
    units: int,
    splits: int,
    has_bias: int,
    has_shift: int,
    shift_start_units: int,
    shift_item_units: int,
    activation: int,  # an index into ACTIVATION_CODES
    has_residual: int,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,  # in units
) -> None:
    """Sums the parts of a product in a fixed order, and applies the whole epilogue."""
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lanes = tl.arange(0, UNIT)[None, :]
    pixel = unit // units
    at, channel = (unit * UNIT)[:, None] + lanes, ((unit - pixel * units) * UNIT)[:, None] + lanes
    mask = (pixel < pixels)[:, None]
    shift += ((pixel // item_pixels * shift_item_units + shift_start_units) * UNIT)[:, None]
    kept = tl.load(residual + at, mask & (has_residual != 0), 0.0)
    y = tl.load(bias + channel, mask & (has_bias != 0), 0.0).to(tl.float32)
    y += tl.load(shift + channel, mask & (has_shift != 0), 0.0).to(tl.float32)
    for first in range(0, splits, 4):
        for step in tl.static_range(4):
            part = partials + (first + step) * pixels * units * UNIT
            y += tl.load(part + at, mask & (first + step < splits), 0.0).to(tl.float32)
    if activation == 1:
        y *= sigmoid(y)
    elif activation == 2:
        y = gelu(y)
    elif activation == 3:
        y *= sigmoid(1.702 * y)
    elif activation == 4:
        y = tl.where(y < 0, 0.0, y)  # a maximum would hide NaN
    elif activation == 5:
        y = 2 * sigmoid(2 * y) - 1
    tl.store(out + at, y + kept.to(tl.float32), mask)


@kernel
def geglu(
    both: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int, units: int, has_bias: int, BLOCK: tl.constexpr
) -> None:
    """Each row of `both` holds `units` of values and then as many of gates, without their bias."""
    unit, lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 8)[None, :]
    present, row = unit < count, unit // units
    at, channel = (unit + row * units) * 8 + lanes, (unit - row * units) * 8 + lanes
    values = tl.load(both + at, present).to(tl.float32)
    gates = tl.load(both + at + units * 8, present).to(tl.float32)
    values += tl.load(bias + channel, present & (has_bias != 0), 0.0).to(tl.float32)
    gates += tl.load(bias + channel + units * 8, present & (has_bias != 0), 0.0).to(tl.float32)
    tl.store(out + unit * 8 + lanes, values * gelu(gates), present)


@dataclass(frozen=True)
class GemmTile:
    positions: int
    filters: int
    more_filters: int
    warps: int
    stages: int
    turn_cost: float  # microseconds on an H100, fitted over SD 1.5, SDXL and the VAE. Only their ratios matter.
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


def _shift_numbers(task: KernelTask) -> tuple[int, int]:
    """Where the shift starts, and its stride from item to item."""
    assert isinstance(task.op, FusedConv)
    if task.op.shift_start is None:
        return 0, 0
    return task.op.shift_start, task.inputs[1].c * (task.inputs[1].n > 1)


def finish_call(task: KernelTask, views: Views, partials: torch.Tensor, splits: int) -> TritonCall:
    op = task.op
    y = task.output
    out = views.output
    assert isinstance(op, FusedConv)
    start, stride = _shift_numbers(task)
    unit = 1 if y.c % UNIT or start % UNIT or stride % UNIT else UNIT
    has_bias = len(views.weights) == 2
    has_shift = op.shift_start is not None
    operands = (views.weights[1] if has_bias else out, views.inputs[has_shift], views.inputs[-1], out)
    numbers = (y.n * y.pixels, y.pixels, y.c // unit, splits, int(has_bias), int(has_shift), start // unit)
    more_numbers = (stride // unit, ACTIVATION_CODES.index(op.activation), int(op.residual))
    constants = {"UNIT": unit, "BLOCK": 128, "num_warps": 4, "num_stages": 1}
    return TritonCall(finish, (cdiv(y.size // unit, 128),), (partials, *operands, *numbers, *more_numbers), constants)


class ImplicitGemm(TritonVariant):
    family = "direct"

    def __init__(self, compiler: TritonCompiler, tile: GemmTile) -> None:
        super().__init__(compiler)
        self.tile = tile
        kind = "geglu" if tile.gated else "conv"
        self.name = f"triton-{kind}-{tile.positions}x{tile.width}x{tile.depth}"

    def suits(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedConv) or item_bytes(task) != 2:
            return False
        g = ConvGeometry.of(task)
        tile = self.tile
        if g.kernel > 3 or (g.op.upsample and not can_fold(task)) or g.gated != tile.gated:
            return False
        if math.prod(task.weights[0]) >= MOST_ELEMENTS // 2 or (tile.out_unit < UNIT) != bool(g.y.c % UNIT):
            return False
        return not (g.x.c % tile.in_unit or (g.gated and g.op.residual))

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task, layouts.FOLDED if can_fold(task) else layouts.FILTERS)

    def tiles_and_turns(self, task: KernelTask) -> tuple[int, int]:
        """The number of output tiles, and the number of turns of each one's loop over the depth."""
        g = ConvGeometry.of(task)
        tile = self.tile
        grid, phases, taps = (g.x, 4, 4) if g.op.upsample else (g.y, 1, g.kernel**2)
        tiles = phases * cdiv(grid.n * grid.pixels, tile.positions) * cdiv(g.y.c, tile.width)
        return tiles, taps * cdiv(g.x.c, tile.depth)

    def cost_and_splits(self, task: KernelTask) -> tuple[float, int]:
        """The estimated time, and the number of parts that the depth is split into (split-K).

        A small picture has too few tiles to fill the card without that.
        """
        tiles, turns = self.tiles_and_turns(task)
        tile = self.tile
        processors = self.compiler.card.processors

        def cost(splits: int) -> float:
            products = cdiv(tiles * splits, processors) * (cdiv(turns, splits) * tile.turn_cost + tile.tile_cost)
            return products + (splits > 1) * (_SPLIT_COST + _PARTIAL_COST * splits * task.output.size)

        most = 1 if tile.gated or tile.out_unit < UNIT else min(2 * processors // tiles, turns // 4, _MOST_SPLITS)
        return min((cost(splits), splits) for splits in range(1, max(most, 1) + 1))

    def scratch(self, task: KernelTask) -> ScratchParts:
        _, splits = self.cost_and_splits(task)
        return {"partials": ("f32", splits * task.output.size if splits > 1 else 0)}

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        g = ConvGeometry.of(task)
        tile = self.tile
        _, splits = self.cost_and_splits(task)
        out = views.output
        op = g.op
        x = g.x
        y = g.y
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
        yield TritonCall(convolve, (tiles // phases, splits, phases), arguments, constants)
        if finishes_later:
            yield finish_call(task, views, partials if splits > 1 else out, splits)


class CublasThenFinish(TritonVariant):
    """A linear layer's product by cuBLAS, which is the better at short ones, and its epilogue in one more kernel."""

    name = "cublas-triton"
    family = "im2col"

    def suits(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedConv) or item_bytes(task) != 2:
            return False
        g = ConvGeometry.of(task)
        if g.gated and (g.op != FusedConv(activation="geglu") or g.y.size >= MOST_ELEMENTS // 2):
            return False
        return g.pointwise and g.op != FusedConv() and g.x.c % UNIT == g.y.c % UNIT == 0

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return filter_layouts(task)

    def scratch(self, task: KernelTask) -> ScratchParts:
        return {"both": (task.precision.activations, 2 * task.output.size * ConvGeometry.of(task).gated)}

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        if "both" not in views.scratch:
            yield finish_call(task, views, views.output, 1)
            return
        count = task.output.size // UNIT
        has_bias = len(views.weights) == 2
        tensors = (views.scratch["both"], views.weights[-1], views.output)
        arguments = (*tensors, count, task.output.c // UNIT, int(has_bias))
        yield TritonCall(geglu, (cdiv(count, 256),), arguments, {"BLOCK": 256})

    def steps(self, task: KernelTask, views: Views) -> list[Action]:
        x = views.inputs[0].flatten(0, 2)
        filters = views.weights[0].flatten(1)
        out = views.scratch.get("both", views.output).view(len(x), -1)
        return [partial(torch.mm, x, filters.T, out=out), *super().steps(task, views)]
