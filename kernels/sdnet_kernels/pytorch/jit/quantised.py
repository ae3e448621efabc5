"""Triton kernels for quantised matrices: expansion to a plain matrix, and products on 8-bit tensor cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout
from sdnet_kernels.pytorch.conv import ConvGeometry
from sdnet_kernels.pytorch.expansion import FilterExpander, level_table, quantised_layouts, quantised_views
from sdnet_kernels.pytorch.jit.calls import TritonCall, TritonCompiler, TritonVariant, kernel
from sdnet_kernels.pytorch.jit.conv import finish_call
from sdnet_kernels.pytorch.variant import Action, Views, item_bytes
from sdnet_kernels.pytorch.views import TORCH_TYPE, ScratchParts, cdiv, view
from sdnet_proto.fused import FusedConv
from sdnet_proto.quants import QUANTS

RUN = 32
RUNS = tl.constexpr(64)  # for one program

MOST_DEPTH = 16384  # a row is rounded in registers
ROWS, DEPTH = tl.constexpr(128), tl.constexpr(128)  # of a tile
BAND = tl.constexpr(12)  # tiles down, which share the matrix in the cache


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _field(start: tl.tensor, run: tl.tensor, i: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """In the K types, 32 bytes hold one field of several runs: the run picks the bits, and the value the byte."""
    return _byte(start + run // (8 // BITS) * 32 + i) >> run % (8 // BITS) * BITS & (1 << BITS) - 1


@triton.jit
def _six_bits(block: tl.tensor, run: tl.tensor, START: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    own = _byte(block + START + run % 4)
    return tl.where(run < 4, own & 63, _byte(block + 12 + run % 4) >> SHIFT & 15 | own >> 6 << 4)


@triton.jit
def _e4m3(at: tl.tensor) -> tl.tensor:
    """It moves the fields into a half's, since Ampere has no conversion."""
    bits = _byte(at)
    moved = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(bits & 127 == 127, float("nan"), 256 * moved.to(tl.float32))


@triton.jit
def _level(block: tl.tensor, sixteenth: tl.tensor, i: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """In the 4-bit float types, each 8 bytes hold 16 values."""
    return tl.load(levels + (_byte(block + 4 + 8 * sixteenth + i % 8) >> i // 8 % 2 * 4 & 15))


@triton.jit
def _decoded(block: tl.tensor, run: tl.tensor, i: tl.tensor, levels: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    sixteenth = 2 * run + i // 16
    if TYPE == "q4_0":
        values = _half(block) * ((_byte(block + 2 + i % 16) >> i // 16 * 4 & 15) - 8)
    elif TYPE == "q4_1":
        values = _half(block) * (_byte(block + 4 + i % 16) >> i // 16 * 4 & 15) + _half(block + 2)
    elif TYPE == "q5_0":
        codes = _byte(block + 6 + i % 16) >> i // 16 * 4 & 15 | (_byte(block + 2 + i // 8) >> i % 8 & 1) << 4
        values = _half(block) * (codes - 16)
    elif TYPE == "q5_1":
        codes = _byte(block + 8 + i % 16) >> i // 16 * 4 & 15 | (_byte(block + 4 + i // 8) >> i % 8 & 1) << 4
        values = _half(block) * codes + _half(block + 2)
    elif TYPE == "q8_0":
        values = _half(block) * tl.load(block + 2 + i).to(tl.int8)
    elif TYPE == "q2_k":
        numbers = _byte(block + sixteenth)
        values = _half(block + 80) * (numbers & 15) * _field(block + 16, run, i, 2) - _half(block + 82) * (numbers >> 4)
    elif TYPE == "q3_k":
        low, high = (
            _byte(block + 96 + sixteenth % 8) >> run // 4 * 4,
            _byte(block + 104 + sixteenth % 4) >> run // 2 * 2,
        )
        codes = _field(block + 32, run, i, 2) | _field(block, run, i, 1) << 2
        values = _half(block + 108) * ((low & 15 | (high & 3) << 4) - 32) * (codes - 4)
    elif TYPE == "q6_k":
        low = _byte(block + run // 4 * 64 + run % 2 * 32 + i) >> run // 2 % 2 * 4 & 15
        step = _half(block + 208) * tl.load(block + 192 + sixteenth).to(tl.int8)
        values = step * ((low | _field(block + 128, run, i, 2) << 4) - 32)
    elif TYPE == "nvfp4":
        values = _e4m3(block + sixteenth) * _level(block, sixteenth, i, levels)
    elif TYPE == "nf4" or TYPE == "fp4":
        values = tl.load(block.to(tl.pointer_type(tl.float32))) * _level(block, sixteenth, i, levels)
    elif TYPE == "mxfp8":
        values = (_byte(block + run) << 23).to(tl.float32, bitcast=True) * _e4m3(block + 2 + run * 32 + i)
    else:
        if TYPE == "q4_k":
            codes = _field(block + 16, run, i, 4)
        else:
            codes = _field(block + 48, run, i, 4) | _field(block + 16, run, i, 1) << 4
        values = _half(block) * _six_bits(block, run, 4, 0) * codes - _half(block + 2) * _six_bits(block, run, 8, 4)
    return values


@kernel
def expand(
    data: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    runs: int,
    row_runs: int,
    TYPE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,  # 0 for a type without blocks
    BLOCK_BYTES: tl.constexpr,
) -> None:
    nth, i = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None], tl.arange(0, 32)[None, :]
    run = tl.minimum(nth, runs - 1)
    if BLOCK_RUNS:
        values = _decoded(data + run // BLOCK_RUNS * BLOCK_BYTES, run % BLOCK_RUNS, i, levels, TYPE)
    elif TYPE == "f8e4m3":
        values = _e4m3(data + run * 32 + i)
    else:
        values = tl.load(data + run * 32 + i).to(tl.float32)
    tl.store(out + nth * 32 + i, values * tl.load(scales + run // row_runs), nth < runs)


class TritonExpander(FilterExpander):
    name = "triton-expanded"

    def __init__(self, compiler: TritonCompiler) -> None:
        self._compiler = compiler

    def takes(self, task: KernelTask) -> bool:
        return task.weights[0][1] % RUN == 0

    def bind(
        self,
        task: KernelTask,
        source: BufferRegion,
        layout: Layout,
        target: BufferRegion,
        scratch: BufferRegion,
        pieces: int,
    ) -> list[Launch]:
        rows, depth = task.weights[0][:2]
        dtype = task.precision.weights
        data, scales = quantised_views(source, task)
        quant = QUANTS[dtype]
        runs = rows * depth // RUN
        data = data.view(TORCH_TYPE[dtype]) if dtype in ("i8", "f8e5m2") else data
        out = view(target, layout.dtype, (rows, depth))
        arguments = (data, level_table(dtype, data.device), scales, out, runs, depth // RUN)
        constants = {"TYPE": dtype, "BLOCK_RUNS": quant.values // RUN, "BLOCK_BYTES": quant.nbytes}
        return [
            Launch(self._compiler.prepare(TritonCall(expand, (triton.cdiv(runs, RUNS.value),), arguments, constants)))
        ]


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


class EightBitProduct(TritonVariant):
    """A linear layer on an int8 or FP8 matrix.

    The input is first rounded to the same type, with a scale for each row.
    """

    name = "triton-8-bit"
    family = "direct"
    rounds_input = True

    def suits(self, task: KernelTask) -> bool:
        types = ("i8", "f8e4m3") if self.compiler.card.has_fp8 else ("i8",)
        if not (task.precision.may_round and task.precision.weights in types and item_bytes(task) == 2):
            return False
        g = ConvGeometry.of(task)
        return g.pointwise and not g.gated and g.x.c % 16 == g.y.c % 16 == 0 and g.x.c <= MOST_DEPTH

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return quantised_layouts(task)

    def scratch(self, task: KernelTask) -> ScratchParts:
        x = task.inputs[0]
        return {"codes": (task.precision.weights, x.size), "scales": ("f32", x.n * x.pixels)}

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        x = task.inputs[0]
        scratch = views.scratch
        width = max(triton.next_power_of_2(x.c), 1024)
        arguments = (views.inputs[0], scratch["codes"], scratch["scales"], x.c // 16)
        yield TritonCall(round_rows, (x.n * x.pixels,), arguments, {"WIDTH": width, "num_warps": max(width >> 10, 4)})
        if task.op != FusedConv() or len(task.weights) > 1:
            yield finish_call(task, views, views.output, 1)

    def steps(self, task: KernelTask, views: Views) -> list[Action]:
        rounding, *finishing = super().steps(task, views)
        x = views.scratch["codes"].view(-1, task.inputs[0].c)
        matrix = views.weights[0].flatten(1)
        scales = views.scratch["scales"], quantised_views(views.weight_regions[0], task)[1]
        return [rounding, self._product(x, matrix, views.output.flatten(0, 2), scales), *finishing]

    def _product(
        self, x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, scales: Sequence[torch.Tensor]
    ) -> Action:
        card = self.compiler.card
        rows, depth = x.shape
        columns = len(matrix)
        wide = card.shared_bytes > 220 << 10 and rows >= 2048 and max(columns, depth) >= 8192
        width, warps, stages = (256, 8, 3) if wide else (128, 4, min(5, (card.shared_bytes >> 15) - 1))
        blocks = ([ROWS.value, DEPTH.value], [width, DEPTH.value], [ROWS.value, width])
        tensors = map(TensorDescriptor.from_tensor, (x, matrix, out), blocks)
        grid = (min(card.processors, cdiv(rows, ROWS.value) * cdiv(columns, width)),)
        constants = {"COLUMNS": width, "num_warps": warps, "num_stages": stages}
        return self.compiler.prepare(TritonCall(multiply, grid, (*tensors, *scales, rows, columns, depth), constants))


class CublasEightBitProduct(EightBitProduct):
    name = "cublas-8-bit"

    def suits(self, task: KernelTask) -> bool:
        return super().suits(task) and task.precision.weights == "f8e4m3"

    def hidden_bytes(self, task: KernelTask) -> int:
        return 1 << 20

    def _product(
        self, x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor, scales: Sequence[torch.Tensor]
    ) -> Action:
        operands = x, matrix.T, scales[0].view(-1, 1), scales[1].view(1, -1)
        return partial(torch._scaled_mm, *operands, out_dtype=out.dtype, use_fast_accum=True, out=out)
