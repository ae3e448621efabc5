"""Convolutions and linear layers as one product: directly, or through im2col."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from sdnet_kernels.backend import Layout, Operands, Region, Task
from sdnet_kernels.opencl.calls import (
    FLOPS_PER_BYTE,
    Binder,
    KernelCall,
    KernelVariant,
    Window,
    carve,
    ceil_div,
    even_part,
    room_for,
    round_up,
    spans,
)
from sdnet_kernels.opencl.elementwise import activation_code, row_call
from sdnet_kernels.opencl.layouts import PANEL, panel_layout, vector_layout
from sdnet_kernels.opencl.multipliers import Epilogue, Multiplier, Product, Sizes
from sdnet_kernels.opencl.programs import program
from sdnet_proto.fused import FusedConv
from sdnet_proto.weights import ITEM_BYTES

_NOWHERE = Region(None, 0, 0)


def window_of(task: Task) -> Window:
    op, x, out = cast(FusedConv, task.op), task.inputs[0], task.output
    seen_h, seen_w = op.upsample or (x.h, x.w)
    top, left = op.padding[:2]
    return Window(
        x.c, x.h, x.w, bool(op.upsample), seen_h, seen_w, out.h, out.w, task.weights[0][2], op.stride, top, left
    )


def sizes_of(task: Task) -> Sizes:
    return Sizes(task.output.n * task.output.pixels, task.weights[0][0], math.prod(task.weights[0][1:]))


def epilogue_of(task: Task, operands: Operands | None = None) -> Epilogue:
    op = cast(FusedConv, task.op)
    regions = [_NOWHERE] * 4
    if operands is not None:
        inputs = [tensor.region for tensor in operands.inputs]
        regions = [operands.output.region, operands.weights[-1], inputs[op.shift_start is not None], inputs[-1]]
    return Epilogue(
        regions[0],
        regions[1],
        regions[2],
        regions[3],
        width=task.output.c,
        item_rows=task.output.pixels,
        shift_start=-1 if op.shift_start is None else op.shift_start,
        shift_step=task.inputs[1].c if op.shift_start is not None and task.inputs[1].n > 1 else 0,
        activation=0 if op.activation == "geglu" else activation_code(op.activation),
        has_bias=len(task.weights) > 1,
        has_residual=op.residual,
        gated=op.activation == "geglu",
    )


def layouts_of(task: Task) -> list[Layout]:
    gated, (dims, *bias) = cast(FusedConv, task.op).activation == "geglu", task.weights
    return [panel_layout(dims, task.precision.weights, gated), *(vector_layout(dims[0], gated) for _ in bias)]


class Convolution(KernelVariant):
    def __init__(self, binder: Binder, family: str, multiplier: Multiplier) -> None:
        super().__init__(binder, f"{family}/{multiplier.name}", family)
        self.multiplier = multiplier
        self.half_math = multiplier.half_math

    def layouts(self, task: Task) -> Sequence[Layout]:
        return layouts_of(task)

    def _can_multiply(self, task: Task, x_bytes: int) -> bool:
        multiplier, traits, precision = self.multiplier, self.traits, task.precision
        return (
            multiplier.runs_on(traits, precision)
            and (not multiplier.needs_whole_vectors or epilogue_of(task).is_whole(4))
            and multiplier.can_read(traits, x_bytes, precision.activations)
            and (task.is_quantised or multiplier.can_read(traits, self.layouts(task)[0].nbytes, precision.weights))
        )


class Direct(Convolution):
    """The product gathers its own taps, so nothing is copied."""

    def __init__(self, binder: Binder, multiplier: Multiplier) -> None:
        super().__init__(binder, "direct", multiplier)

    def suits(self, task: Task) -> bool:
        x = task.inputs[0]
        x_bytes = x.size * ITEM_BYTES[task.precision.activations]
        return x.c % self.multiplier.depth_step == 0 and self._can_multiply(task, x_bytes)

    def _slice_depth(self, task: Task) -> int:
        return self.multiplier.slice_depth(self.traits, sizes_of(task), self.room)

    def scratch_bytes(self, task: Task) -> int:
        sizes, slice_depth = sizes_of(task), self._slice_depth(task)
        if not slice_depth:
            return 0
        return room_for([4 * ceil_div(sizes.depth, slice_depth) * sizes.rows * round_up(sizes.columns, PANEL)])

    def calls(self, task: Task, operands: Operands) -> list[KernelCall]:
        sizes, epilogue = sizes_of(task), epilogue_of(task, operands)
        x, w = operands.inputs[0].region, operands.weights[0]
        product = Product(x, w, epilogue, sizes, task.precision, window_of(task), round_up(sizes.depth, PANEL))
        if not self._slice_depth(task):
            return [self.multiplier.call(self.traits, product)]
        [parts] = carve(operands.scratch, [self.scratch_bytes(task)])
        product = replace(product, out=parts, slice_depth=self._slice_depth(task))
        adder = program("epilogue sum_slices", ACT=task.precision.activations, LANES=4, ACTIVATED=1, GATED=1)
        arguments = (parts, product.slices, sizes.rows, sizes.columns, round_up(sizes.columns, PANEL), *epilogue)
        items = sizes.rows * ceil_div(sizes.columns, 4)
        return [
            self.multiplier.call(self.traits, product),
            KernelCall(adder, "sum_slices", items, arguments, parts.nbytes * FLOPS_PER_BYTE),
        ]


class Im2col(Convolution):
    """Copies the taps of some pixels into a matrix. It gives any number of channels to the fastest products."""

    def __init__(self, binder: Binder, multiplier: Multiplier) -> None:
        super().__init__(binder, "im2col", multiplier)

    def suits(self, task: Task) -> bool:
        scratch = self.scratch_bytes(task)
        return scratch <= self.room and self._can_multiply(task, scratch)

    def _block(self, task: Task) -> tuple[int, int]:
        """The matrix's rows and depth."""
        sizes = sizes_of(task)
        depth = round_up(sizes.depth, PANEL)
        return even_part(sizes.rows, self.room // (depth * ITEM_BYTES[task.precision.activations]), 128), depth

    def scratch_bytes(self, task: Task) -> int:
        return room_for([math.prod(self._block(task)) * ITEM_BYTES[task.precision.activations]])

    def calls(self, task: Task, operands: Operands) -> list[KernelCall]:
        sizes, (block_rows, depth) = sizes_of(task), self._block(task)
        [matrix] = carve(operands.scratch, [self.scratch_bytes(task)])
        calls = []
        for first, rows in spans(sizes.rows, block_rows):
            regions = (operands.inputs[0].region, matrix)
            calls.append(row_call(self.traits, task, "gather_taps", regions, rows, depth, first, *window_of(task)))
            epilogue, block = epilogue_of(task, operands)._replace(first_row=first), Sizes(rows, sizes.columns, depth)
            product = Product(matrix, operands.weights[0], epilogue, block, task.precision, Window(depth), depth)
            calls.append(self.multiplier.call(self.traits, product))
        return calls
