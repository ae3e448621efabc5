"""Linear layers on 8-bit tensor cores, for int8 and FP8 matrices. The input is first rounded to their type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sdnet_kernels.backend import Layout, Task
from sdnet_kernels.pytorch.blocks import cdiv
from sdnet_kernels.pytorch.expansion import quantised_layouts, quantised_views
from sdnet_kernels.pytorch.geometry import Geometry
from sdnet_kernels.pytorch.jit.calls import TritonCall, TritonVariant, kernel
from sdnet_kernels.pytorch.jit.conv import finish_call
from sdnet_kernels.pytorch.variant import Action, Views, item_bytes
from sdnet_kernels.pytorch.views import Parts
from sdnet_proto.fused import FusedConv

MOST_DEPTH = 16384  # a row is rounded in registers
ROWS, DEPTH = tl.constexpr(128), tl.constexpr(128)  # of a tile
BAND = tl.constexpr(12)  # tiles down, which share the matrix in the cache


@kernel
def round_rows(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, units: int, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, WIDTH)
    at, present = tl.program_id(0) * units * 16 + channel, channel < units * 16
    values = tl.load(x + at, present, 0.0).to(tl.float32)
    # As integers, sizes keep their order and NaN is the largest.
    peak = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), 1 << 24)
    if codes.dtype.element_ty == tl.int8:
        scale = peak.to(tl.float32, bitcast=True) / 127
        # Adding this leaves the nearest integer in the lowest bits.
        tl.store(codes + at, (values * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), present)
    else:  # a power of two, so that what fits the type is not rounded
        size = peak.to(tl.float32, bitcast=True)
        scale = (tl.maximum(peak, 16 << 23) & 0x7F800000).to(tl.float32, bitcast=True) / 128 + 0 * size
        tl.store(codes + at, (values * (1 / scale)).to(codes.dtype.element_ty), present)
    tl.store(scales + tl.program_id(0), scale)


@kernel
def multiply(
    x: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    rows: int,
    columns: int,
    depth: int,
    COLUMNS: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = min(down - top, BAND)
        row, column = (top + within % height) * ROWS, within // height * COLUMNS
        total = tl.zeros([ROWS, COLUMNS], tl.int32 if x.dtype == tl.int8 else tl.float32)
        for turn in range(tl.cdiv(depth, DEPTH)):
            tiles = x.load([row, turn * DEPTH]), matrix.load([column, turn * DEPTH]).T
            total = tl.dot(tiles[0], tiles[1], total, out_dtype=total.dtype)
        own_rows, own_columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS)
        result = total.to(tl.float32) * tl.load(row_scales + own_rows, own_rows < rows)[:, None]
        result *= tl.load(column_scales + own_columns, own_columns < columns)[None, :]
        out.store([row, column], result.to(out.dtype))


class Rounded(TritonVariant):
    name = "triton-8-bit"
    family = "direct"
    rounds_input = True

    def suits(self, task: Task) -> bool:
        types = ("i8", "f8e4m3") if self.compiler.card.has_fp8 else ("i8",)
        if not (task.precision.may_round and task.precision.weights in types and item_bytes(task) == 2):
            return False
        g = Geometry.of(task)
        return g.pointwise and not g.gated and g.x.c % 16 == g.y.c % 16 == 0 and g.x.c <= MOST_DEPTH

    def layouts(self, task: Task) -> Sequence[Layout]:
        return quantised_layouts(task)

    def scratch(self, task: Task) -> Parts:
        x = task.inputs[0]
        return {"codes": (task.precision.weights, x.size), "scales": ("f32", x.n * x.pixels)}

    def calls(self, task: Task, views: Views) -> Iterator[TritonCall]:
        x, scratch = task.inputs[0], views.scratch
        width = max(triton.next_power_of_2(x.c), 1024)
        arguments = (views.inputs[0], scratch["codes"], scratch["scales"], x.c // 16)
        yield TritonCall(round_rows, (x.n * x.pixels,), arguments, {"WIDTH": width, "num_warps": max(width >> 10, 4)})
        if task.op != FusedConv() or len(task.weights) > 1:
            yield finish_call(task, views, views.output, 1)

    def steps(self, task: Task, views: Views) -> list[Action]:
        rounding, *finishing = super().steps(task, views)
        x, matrix = views.scratch["codes"].view(-1, task.inputs[0].c), views.weights[0].flatten(1)
        scales = views.scratch["scales"], quantised_views(views.weight_regions[0], task)[1]
        return [rounding, self._product(x, matrix, views.output.flatten(0, 2), scales), *finishing]

    def _product(
        self, x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, scales: Sequence[torch.Tensor]
    ) -> Action:
        card, (rows, depth), columns = self.compiler.card, x.shape, len(matrix)
        wide = card.shared_bytes > 220 << 10 and rows >= 2048 and max(columns, depth) >= 8192
        width, warps, stages = (256, 8, 3) if wide else (128, 4, min(5, (card.shared_bytes >> 15) - 1))
        blocks = ([ROWS.value, DEPTH.value], [width, DEPTH.value], [ROWS.value, width])
        tensors = map(TensorDescriptor.from_tensor, (x, matrix, out), blocks)
        grid = (min(card.processors, cdiv(rows, ROWS.value) * cdiv(columns, width)),)
        constants = {"COLUMNS": width, "num_warps": warps, "num_stages": stages}
        return self.compiler.prepare(TritonCall(multiply, grid, (*tensors, *scales, rows, columns, depth), constants))


class RoundedByCublas(Rounded):
    name = "cublas-8-bit"

    def suits(self, task: Task) -> bool:
        return super().suits(task) and task.precision.weights == "f8e4m3"

    def hidden_bytes(self, task: Task) -> int:
        return 1 << 20

    def _product(
        self, x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, scales: Sequence[torch.Tensor]
    ) -> Action:
        operands = x, matrix.T, scales[0].view(-1, 1), scales[1].view(1, -1)
        return partial(torch._scaled_mm, *operands, out_dtype=out.dtype, use_fast_accum=True, out=out)
