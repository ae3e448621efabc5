"""The norms, rotations and gates of transformers, and the concatenation of channels. Each is one pass of wide loads."""

from __future__ import annotations

from collections.abc import Iterator

import triton
import triton.language as tl

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch.jit.calls import UNIT, TritonCall, TritonVariant, kernel
from sdnet_kernels.pytorch.jit.conv import sigmoid
from sdnet_kernels.pytorch.variant import Views
from sdnet_proto import ops
from sdnet_proto.fused import JoinedSwiGlu
from sdnet_proto.transformer_ops import AdaNorm, GatedAdd, Glu, Rotary

BLOCK = tl.constexpr(256)  # in units
MOST_CHANNELS = 8192
NORM_BLOCK = 2048  # values that one program norms; a VAE's rows are narrow, so it takes several
HEADS_AT_ONCE = tl.constexpr(16)

JOIN_BLOCK = tl.constexpr(512)  # in units


@kernel
def ada_norm(
    x: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    rows: int,
    units: int,
    item_rows: int,
    has_gain: int,
    scale_units: int,  # from item to item; below 0 if there is none
    shift_units: int,
    centred: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel, channels = tl.arange(0, WIDTH)[None, :], units * 8
    item, present = row // item_rows, (channel < channels) & (row < rows)
    values = tl.load(x + row * channels + channel, present, 0.0).to(tl.float32)
    if centred:
        values = tl.where(present, values - tl.sum(values, 1, keep_dims=True) / channels, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / channels + epsilon)
    values *= tl.load(gain + channel, (channel < channels) & (has_gain != 0), 1.0).to(tl.float32)
    values *= 1 + tl.load(scale + item * scale_units * 8 + channel, present & (scale_units >= 0), 0.0).to(tl.float32)
    values += tl.load(shift + item * shift_units * 8 + channel, present & (shift_units >= 0), 0.0).to(tl.float32)
    tl.store(out + row * channels + channel, values, present)


@kernel
def rotary(
    x: tl.tensor,
    table: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    count: int,  # of all the heads
    heads: int,  # to a position
    table_rows: int,
    has_gain: int,
    epsilon: float,
    HEAD: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    head = tl.program_id(0) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    channel, pair, present = tl.arange(0, HEAD)[None, :], tl.arange(0, HEAD // 2)[None, :], head < count
    values = tl.load(x + head * HEAD + channel, present, 0.0).to(tl.float32)
    angles = table + head // heads % table_rows * HEAD + pair
    cos, sin = tl.load(angles).to(tl.float32), tl.load(angles + HEAD // 2).to(tl.float32)
    if has_gain:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD + epsilon)
        values *= tl.load(gain + channel).to(tl.float32)
    if HALVES:
        a, b = values.reshape(HEADS_AT_ONCE, 2, HEAD // 2).permute(0, 2, 1).split()
        tl.store(out + head * HEAD + pair, a * cos - b * sin, present)
        tl.store(out + head * HEAD + HEAD // 2 + pair, b * cos + a * sin, present)
    else:
        a, b = values.reshape(HEADS_AT_ONCE, HEAD // 2, 2).split()
        tl.store(out + head * HEAD + channel, tl.interleave(a * cos - b * sin, b * cos + a * sin), present)


@triton.jit
def _units(count: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    return unit, tl.arange(0, 8)[None, :], unit < count


@kernel
def glu(
    gate: tl.tensor,
    value: tl.tensor,
    front: tl.tensor,
    out: tl.tensor,
    count: int,
    units: int,
    front_units: int,
    swish: int,
    factor: float,
) -> None:
    """Each row of the result starts with `front_units` of `front`."""
    unit, lanes, present = _units(count)
    row, within = unit // units, unit % units
    in_front, at = within < front_units, (unit - (row + 1) * front_units) * 8 + lanes
    gates = tl.load(gate + at, present & ~in_front).to(tl.float32)
    values = tl.load(value + at, present & ~in_front).to(tl.float32)
    copied = tl.load(front + (row * front_units + within) * 8 + lanes, present & in_front).to(tl.float32)
    opening = sigmoid(gates) * tl.where(swish != 0, gates, 1.0)
    tl.store(out + unit * 8 + lanes, tl.where(in_front, copied, opening * values * factor), present)


@kernel
def gated_add(
    x: tl.tensor, y: tl.tensor, gate: tl.tensor, out: tl.tensor, count: int, units: int, gate_units: int
) -> None:
    """Each `gate_units` share a row of the gate."""
    unit, lanes, present = _units(count)
    gates = tl.load(gate + (unit // gate_units * units + unit % units) * 8 + lanes, present).to(tl.float32)
    added = tl.load(y + unit * 8 + lanes, present).to(tl.float32) * gates
    tl.store(out + unit * 8 + lanes, tl.load(x + unit * 8 + lanes, present).to(tl.float32) + added, present)


class TritonTransformerOps(TritonVariant):
    name = "triton-transformer"

    def suits(self, task: KernelTask) -> bool:
        if isinstance(task.op, Rotary):
            return task.inputs[1].c in (64, 128)
        aligned = all(x.c % UNIT == 0 for x in task.inputs)
        narrow = not isinstance(task.op, AdaNorm) or task.output.c <= MOST_CHANNELS
        return isinstance(task.op, AdaNorm | Glu | JoinedSwiGlu | GatedAdd) and aligned and narrow

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        y = task.output
        out = views.output
        inputs = views.inputs
        units = y.c // UNIT
        count = y.size // UNIT
        gain = (*views.weights, out)[0]
        grid = (triton.cdiv(count, BLOCK.value),)
        has_gain = len(views.weights)
        match task.op:
            case AdaNorm(epsilon, centred):
                absent = 3 - len(inputs)  # Any tensor may stand in for an absent scale or shift.
                vectors = [*inputs[1:], *[out] * absent]
                steps = [units if x.n > 1 else 0 for x in task.inputs[1:]] + [-1] * absent
                rows = y.n * y.pixels
                arguments = (inputs[0], gain, *vectors, out, rows, units, y.pixels, has_gain, *steps, int(centred))
                width = max(triton.next_power_of_2(y.c), 128)
                at_once = max(NORM_BLOCK // width, 1)
                constants = {"WIDTH": width, "ROWS": at_once, "num_warps": 4}
                yield TritonCall(ada_norm, (triton.cdiv(rows, at_once),), (*arguments, epsilon), constants)
            case Rotary(epsilon, halves):
                table = task.inputs[1]
                sizes = (y.size // table.c, y.c // table.c, table.n * table.pixels, has_gain, epsilon)
                grid = (triton.cdiv(sizes[0], HEADS_AT_ONCE.value),)
                yield TritonCall(rotary, grid, (*inputs, gain, out, *sizes), {"HEAD": table.c, "HALVES": halves})
            case Glu(factor) | JoinedSwiGlu(factor):
                numbers = (count, units, units - task.inputs[0].c // UNIT, int(task.op.swish), float(factor))
                yield TritonCall(glu, grid, (*inputs[:2], inputs[-1], out, *numbers), {})
            case GatedAdd():
                yield TritonCall(gated_add, grid, (*inputs, out, count, units, count // task.inputs[2].n), {})


@kernel
def join(a: tl.tensor, b: tl.tensor, out: tl.tensor, pixels: int, a_units: int, b_units: int) -> None:
    unit = tl.program_id(0) * JOIN_BLOCK + tl.arange(0, JOIN_BLOCK)[:, None]
    lanes = tl.arange(0, 8)[None, :]
    pixel = unit // (a_units + b_units)
    within = unit - pixel * (a_units + b_units)
    in_a, inside = within < a_units, pixel < pixels
    from_a = tl.load(a + (pixel * a_units + within) * 8 + lanes, inside & in_a)
    from_b = tl.load(b + (pixel * b_units + within - a_units) * 8 + lanes, inside & ~in_a)
    tl.store(out + unit * 8 + lanes, tl.where(in_a, from_a, from_b), inside)


class TritonConcat(TritonVariant):
    name = "triton-concat"

    def suits(self, task: KernelTask) -> bool:
        return isinstance(task.op, ops.Concat) and all(shape.c % UNIT == 0 for shape in task.inputs)

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        y = task.output
        arguments = (*views.inputs, views.output, y.n * y.pixels, *(shape.c // UNIT for shape in task.inputs))
        yield TritonCall(join, (triton.cdiv(y.size // UNIT, JOIN_BLOCK.value),), arguments, {})
