"""3x3 convolutions by Winograd's F(4x4, 3x3).

The filters are transformed at every run, a block at a time. That costs little beside the products that it saves, and
keeping them would take four times the weights' memory.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from sdnet_kernels.backend import ALIGNMENT, Operands, Precision, Task
from sdnet_kernels.opencl.calls import (
    FLOPS_PER_BYTE,
    Argument,
    Binder,
    KernelCall,
    Window,
    carve,
    ceil_div,
    even_part,
    room_for,
    spans,
)
from sdnet_kernels.opencl.convolution import Convolution, epilogue_of, window_of
from sdnet_kernels.opencl.layouts import PANEL
from sdnet_kernels.opencl.multipliers import Multiplier, Product, Sizes
from sdnet_kernels.opencl.programs import program
from sdnet_proto.weights import ITEM_BYTES

POINTS = 36
_STAGGER = 64  # values between the 36 sets of filters, which would otherwise all fall in one set of a cache
_LAUNCH_BYTES = 4 << 20  # the traffic that takes as long as one more small launch


class Blocks(NamedTuple):
    tiles: int
    columns: int
    sizes: tuple[int, int, int]  # the bytes of the transformed filters, the transformed inputs and the sums


def tile_count(task: Task) -> int:
    return task.output.n * ceil_div(task.output.h, 4) * ceil_div(task.output.w, 4)


@lru_cache(maxsize=1024)
def _plan(tiles: int, channels: int, columns: int, item_bytes: int, room: int) -> Blocks | None:
    """The blocks that fit the scratch space with the least repeated work."""
    options = []
    for block_columns in {even_part(columns, most, 2 * PANEL) for most in range(2 * PANEL, columns + 2 * PANEL, PANEL)}:
        filters = POINTS * (channels * block_columns + _STAGGER) * item_bytes
        per_tile = (POINTS * channels * item_bytes, POINTS * block_columns * 4)
        block_tiles = even_part(tiles, (room - 3 * ALIGNMENT - filters) // sum(per_tile), 64)
        blocks = Blocks(block_tiles, block_columns, (filters, block_tiles * per_tile[0], block_tiles * per_tile[1]))
        if room_for(blocks.sizes) <= room:
            across, down = ceil_div(columns, block_columns), ceil_div(tiles, block_tiles)
            repeated = (across - 1) * tiles * per_tile[0] * (2 if down > 1 else 0.5) + (down - 1) * across * filters / 2
            options.append((repeated + 3 * across * down * _LAUNCH_BYTES, blocks))
    return min(options)[1] if options else None


class Winograd(Convolution):
    """Its multiplier computes in f32, because the last transform magnifies rounding errors."""

    def __init__(self, binder: Binder, multiplier: Multiplier) -> None:
        super().__init__(binder, "winograd", multiplier)
        self.lanes = 16 if self.traits.on_cpu else 2  # a thread holds 36 vectors

    def _blocks(self, task: Task) -> Blocks | None:
        item_bytes = ITEM_BYTES[task.precision.activations]
        return _plan(tile_count(task), task.inputs[0].c, task.output.c, item_bytes, self.room)

    def block_sizes(self, task: Task) -> Sizes:
        """Of the products in one block."""
        blocks = self._blocks(task)
        return Sizes(blocks.tiles if blocks else 1, blocks.columns if blocks else 1, task.inputs[0].c, POINTS)

    def suits(self, task: Task) -> bool:
        window, epilogue, dtype = window_of(task), epilogue_of(task), task.precision.activations
        if (window.size, window.stride) != (3, 1) or window.channels % PANEL or task.output.c % PANEL or epilogue.gated:
            return False
        blocks = self._blocks(task)
        return (
            blocks is not None
            and epilogue.is_whole(self.lanes)
            and self.multiplier.runs_on(self.traits, Precision(dtype, dtype))
            and self.multiplier.can_read(self.traits, max(blocks.sizes[:2]), dtype)
        )

    def scratch_bytes(self, task: Task) -> int:
        blocks = self._blocks(task)
        return room_for(blocks.sizes) if blocks else 0

    def calls(self, task: Task, operands: Operands) -> list[KernelCall]:
        blocks = self._blocks(task)
        if blocks is None:
            raise ValueError(f"{self.name} cannot run {task}")
        filters, inputs, sums = carve(operands.scratch, blocks.sizes)
        window, epilogue, dtype = window_of(task), epilogue_of(task, operands), task.precision.activations
        channels, tile_spans = window.channels, spans(tile_count(task), blocks.tiles)
        activated = self.traits.on_cpu or bool(epilogue.activation)
        macros = {"LANES": self.lanes, "WHOLE": 1, "ACTIVATED": activated, "GATED": 0}
        transforms = program("window epilogue winograd", task.precision, **macros)

        def transform(kernel: str, values: int, *arguments: Argument) -> KernelCall:
            cost = POINTS * values * 4 * FLOPS_PER_BYTE
            return KernelCall(transforms, f"winograd_{kernel}", values // self.lanes, arguments, cost)

        calls = []
        for column, columns in spans(task.output.c, blocks.columns):
            w_step = channels * columns + _STAGGER
            place: tuple[int, ...] = (channels, column // PANEL, w_step)
            calls.append(transform("filters", channels * columns, operands.weights[0], filters, *place))
            for tile, tiles in tile_spans:
                x_step, out_step = tiles * channels, tiles * columns
                if column == 0 or len(tile_spans) > 1:
                    calls.append(transform("inputs", x_step, operands.inputs[0].region, inputs, tile, x_step, *window))
                sizes, precision = Sizes(tiles, columns, channels, POINTS), Precision(dtype, dtype)
                product = Product(
                    inputs, filters, sums, sizes, precision, Window(channels), channels, 0, x_step, w_step
                )
                calls.append(self.multiplier.call(self.traits, product))
                place = (tile, out_step, column, columns, window.out_h, window.out_w)
                calls.append(transform("outputs", out_step, sums, *place, *epilogue))
        return calls
