"""Products on a quantised matrix: expanded into scratch space first, decoded in registers, or in integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, Operands, Precision
from sdnet_kernels.expanding import Expander
from sdnet_kernels.portable.calls import (
    FLOPS_PER_BYTE,
    Binder,
    ConvWindow,
    KernelCall,
    KernelProgram,
    KernelVariant,
    carve,
    ceil_div,
    even_part,
    program,
    room_for,
    round_up,
    spans,
)
from sdnet_kernels.portable.convolution import epilogue_of, layouts_of, sizes_of
from sdnet_kernels.portable.gemm import Gemm, GemmSizes, MatrixProduct, RegisterGemm
from sdnet_kernels.portable.layouts import PANEL, RUN, block_macros
from sdnet_kernels.portable.traits import Traits
from sdnet_proto.quants import BLOCK_TYPES, ONE_STEP_TYPES

_WAVE, _BUNDLE = 32, 4  # as in the kernels' `places` file


def _program(kernel: str, product: MatrixProduct, columns: int, **macros: int) -> KernelProgram:
    macros |= {"WAVE": _WAVE, "BUNDLE": _BUNDLE, "LANES": 4, "WHOLE": product.epilogue.is_whole(4)}
    macros |= product.macros
    blocks = block_macros(product.precision.weights, columns)
    files = f"window epilogue staged blocks places {kernel}"
    return program(files, None, ACT=product.precision.activations, **macros, **blocks)


def _places(product: MatrixProduct, own_m: int, own_n: int) -> int:
    rows = ceil_div(product.sizes.rows, own_m)
    columns = ceil_div(product.sizes.columns, own_n)
    return round_up(rows, _BUNDLE) * round_up(columns, _WAVE) * product.slices


class PanelExpander(Expander):
    def __init__(self, binder: Binder) -> None:
        self._binder = binder

    def writes(self, layout: Layout) -> bool:
        return layout.name.endswith("panels")

    def layout(self, task: KernelTask) -> Layout:
        return layouts_of(task)[0]

    def bind(
        self,
        task: KernelTask,
        source: BufferRegion,
        layout: Layout,
        target: BufferRegion,
        scratch: BufferRegion,
        pieces: int,
    ) -> list[Launch]:
        columns, depth = task.weights[0][:2]
        lanes = min(8, self._binder.traits.lanes)
        macros = block_macros(task.precision.weights, lanes)
        built = program("staged blocks expand", None, WEIGHT=layout.dtype, LANES=lanes, **macros)
        items = round_up(columns, PANEL) // lanes * ceil_div(depth, RUN)
        return self._binder.bind([KernelCall(built, "expand", items, (source, target, columns, depth), 1)], pieces)


@dataclass(frozen=True)
class DecodingGemm(RegisterGemm):
    """Runs `product_blocks`, which decodes a quantised matrix in registers."""

    @property
    def name(self) -> str:
        return super().name.replace("registers", "blocks")

    @property
    def depth_step(self) -> int:
        return RUN

    def runs_on(self, traits: Traits, precision: Precision) -> bool:
        return precision.weights in BLOCK_TYPES and Gemm.runs_on(self, traits, precision)

    def call(self, traits: Traits, product: MatrixProduct) -> KernelCall:
        reading = {"HALF_MATH": self.half_math, "IMAGES": self.images, "HALF_IMAGES": traits.half_images}
        built = _program("product_blocks", product, self.own_n, OWN_M=self.own_m, **reading)
        items = _places(product, self.own_m, self.own_n)
        return KernelCall(built, "product", items, product.arguments(self.images), product.sizes.flops)


class IntegerProduct(KernelVariant):
    """Runs `product_integer`. It rounds the input to 8 bits, as many rows at a time as fit the scratch space."""

    TILE_M = 64
    TILE_N = 128
    THREADS = 128
    RUN_BYTES = 40
    rounds_input = True

    def __init__(self, binder: Binder, tiled: bool) -> None:
        super().__init__(binder, "8-bit/tiled" if tiled else "8-bit/blocks", "direct")
        self._tiled = tiled

    def suits(self, task: KernelTask) -> bool:
        has_threads = not self._tiled or self.traits.max_group >= self.THREADS
        runs_here = bool(self.traits.dot_prelude) and has_threads
        return runs_here and task.precision.may_round and task.precision.weights in ONE_STEP_TYPES

    def layouts(self, task: KernelTask) -> Sequence[Layout]:
        return layouts_of(task)

    def _part(self, task: KernelTask) -> tuple[int, int]:
        """How many rows are rounded at a time, and the bytes of each."""
        rows, _, depth, _ = sizes_of(task)
        row_bytes = depth // RUN * self.RUN_BYTES
        return even_part(round_up(rows, self.TILE_M), self.room // row_bytes, self.TILE_M), row_bytes

    def scratch_bytes(self, task: KernelTask) -> int:
        return room_for([math.prod(self._part(task))])

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        all_rows, columns, depth, _ = sizes_of(task)
        calls = []
        [rounded] = carve(operands.scratch, [self.scratch_bytes(task)])
        for first, rows in spans(all_rows, self._part(task)[0]):
            epilogue = epilogue_of(task, operands)._replace(first_row=first)
            sizes = GemmSizes(rows, columns, depth)
            product = MatrixProduct(
                rounded, operands.weights[0], epilogue, sizes, task.precision, ConvWindow(depth), depth
            )
            own = {"OWN_M": 8, "OWN_N": 8 if self._tiled else 4, "TILED": self._tiled}
            built = _program("product_integer", product, 4, DOTS=1, **own)
            runs = depth // RUN
            tiles = ceil_div(rows, self.TILE_M) * ceil_div(columns, self.TILE_N)
            count, group = (tiles, self.THREADS) if self._tiled else (_places(product, 8, 4), 0)
            rounding = (operands.inputs[0].region, rounded, first, rows, runs)
            cost = 3 * rows * depth * FLOPS_PER_BYTE
            calls += [
                KernelCall(built, "round_runs", round_up(rows, self.TILE_M) * runs, rounding, cost),
                KernelCall(built, "product", count, product.arguments(), sizes.flops, group),
            ]
        return calls
