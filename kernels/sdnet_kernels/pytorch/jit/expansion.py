"""From a quantised matrix to a plain one, in one kernel."""

from __future__ import annotations

import triton
import triton.language as tl

from sdnet_kernels.backend import Launch, Layout, Region, Task
from sdnet_kernels.pytorch.expansion import FilterExpander, quantised_views
from sdnet_kernels.pytorch.jit.calls import Compiler, TritonCall, kernel
from sdnet_kernels.pytorch.views import TORCH_TYPE, view
from sdnet_proto.quants import QUANTS

RUN = 32
RUNS = tl.constexpr(64)  # for one program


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
def _decoded(block: tl.tensor, run: tl.tensor, i: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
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
        values = _decoded(data + run // BLOCK_RUNS * BLOCK_BYTES, run % BLOCK_RUNS, i, TYPE)
    elif TYPE == "f8e4m3":  # by moving its fields into a half's, since Ampere has no conversion
        bits = _byte(data + run * 32 + i)
        moved = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        values = tl.where(bits & 127 == 127, float("nan"), 256 * moved.to(tl.float32))
    else:
        values = tl.load(data + run * 32 + i).to(tl.float32)
    tl.store(out + nth * 32 + i, values * tl.load(scales + run // row_runs), nth < runs)


class TritonExpander(FilterExpander):
    name = "triton-expanded"

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def takes(self, task: Task) -> bool:
        return task.weights[0][1] % RUN == 0

    def bind(
        self, task: Task, source: Region, layout: Layout, target: Region, scratch: Region, pieces: int
    ) -> list[Launch]:
        (rows, depth), dtype = task.weights[0][:2], task.precision.weights
        (data, scales), quant, runs = quantised_views(source, task), QUANTS[dtype], rows * depth // RUN
        data = data.view(TORCH_TYPE[dtype]) if dtype in ("i8", "f8e5m2") else data
        arguments = (data, scales, view(target, layout.dtype, (rows, depth)), runs, depth // RUN)
        constants = {"TYPE": dtype, "BLOCK_RUNS": quant.values // RUN, "BLOCK_BYTES": quant.nbytes}
        return [
            Launch(self._compiler.prepare(TritonCall(expand, (triton.cdiv(runs, RUNS.value),), arguments, constants)))
        ]
