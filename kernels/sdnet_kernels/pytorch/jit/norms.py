"""Layer norm in one pass and group norm in two, with SiLU fused."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch.jit.calls import UNIT, TritonCall, TritonVariant, kernel
from sdnet_kernels.pytorch.jit.conv import sigmoid
from sdnet_kernels.pytorch.variant import Views
from sdnet_kernels.pytorch.views import ScratchParts
from sdnet_proto import ops
from sdnet_proto.fused import FusedGroupNorm, Moments

# A program of the group norm takes a span of whole groups, and a chunk of the pixels.
LANES = tl.constexpr(128)  # the widest span
SLOTS = tl.constexpr(32)  # the most groups in a span
ROWS = tl.constexpr(32)  # pixels loaded at once
FEW_CHUNKS = tl.constexpr(32)  # up to this many partial sums are merged again by each program that needs them


@kernel
def layer_norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    units: int,
    epsilon: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    channels = units * 8
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (channel < channels)
    values = tl.load(x + row * channels + channel, mask, 0.0).to(tl.float32)
    gains = tl.load(gain + channel, channel < channels).to(tl.float32)
    biases = tl.load(bias + channel, channel < channels).to(tl.float32)
    centred = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / channels, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / channels + epsilon)
    tl.store(out + row * channels + channel, centred * scale * gains + biases, mask)


@triton.jit
def _span(units: int, span_units: int) -> tuple[tl.tensor, tl.tensor]:
    channel = tl.program_id(1) * span_units * 8 + tl.arange(0, LANES)
    return channel, (tl.arange(0, LANES) < span_units * 8) & (channel < units * 8)


@kernel
def sum_groups(
    x: tl.tensor,
    sums: tl.tensor,  # (batch, chunks, groups, 2)
    pixels: int,
    units: int,
    span_units: int,
    group_width: int,
    chunk_pixels: int,
) -> None:
    """Sums the distances from each group's first value, and their squares. Plain squares would cancel badly."""
    chunk, item, channels = tl.program_id(0), tl.program_id(2), units * 8
    channel, present = _span(units, span_units)
    x += item * pixels * channels
    end = tl.minimum((chunk + 1) * chunk_pixels, pixels)
    pivot = tl.load(x + channel // group_width * group_width, present, 0.0).to(tl.float32)
    total, squares = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    for start in tl.range(chunk * chunk_pixels, end, ROWS, num_stages=4):
        pixel = start + tl.arange(0, ROWS)[:, None]
        mask = (pixel < end) & present[None, :]
        values = tl.load(x + pixel * channels + channel[None, :], mask, 0.0).to(tl.float32)
        distance = tl.where(pixel < end, values - pivot[None, :], 0.0)
        total += distance
        squares += distance * distance
    slot = tl.arange(0, SLOTS)
    member = slot[:, None] == (tl.arange(0, LANES) // group_width)[None, :]
    span_groups, groups = span_units * 8 // group_width, channels // group_width
    group = tl.program_id(1) * span_groups + slot
    sums += ((item * tl.num_programs(0) + chunk) * groups + group) * 2
    wanted = (slot < span_groups) & (group < groups)
    tl.store(sums, tl.sum(tl.where(member, tl.sum(total, 0)[None, :], 0.0), 1), wanted)
    tl.store(sums + 1, tl.sum(tl.where(member, tl.sum(squares, 0)[None, :], 0.0), 1), wanted)


@triton.jit
def _moments(total: tl.tensor, squares: tl.tensor, pivot: tl.tensor, count: int) -> tuple[tl.tensor, tl.tensor]:
    distance = total / count
    return pivot.to(tl.float32) + distance, tl.abs(squares / count - distance * distance)


@kernel
def merge_groups(
    x: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    pixels: int,
    group_width: int,
    chunks: int,
    CHUNKS: tl.constexpr,
) -> None:
    group, groups, item = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    chunk = tl.arange(0, CHUNKS)
    sums += ((item * chunks + chunk) * groups + group) * 2
    total, squares = tl.load(sums, chunk < chunks, 0.0), tl.load(sums + 1, chunk < chunks, 0.0)
    pivot = tl.load(x + (item * pixels * groups + group) * group_width)
    mean, variance = _moments(tl.sum(total), tl.sum(squares), pivot, pixels * group_width)
    tl.store(moments + (item * groups + group) * 2, mean)
    tl.store(moments + (item * groups + group) * 2 + 1, variance)


@kernel
def apply_groups(
    x: tl.tensor,
    sums: tl.tensor,  # or the moments, if there are no chunks
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pixels: int,
    units: int,
    span_units: int,
    group_width: int,
    chunk_pixels: int,
    chunks: int,
    silu: int,
    epsilon: float,
) -> None:
    item, channels = tl.program_id(2), units * 8
    channel, present = _span(units, span_units)
    x += item * pixels * channels
    out += item * pixels * channels
    slot_of_lane = tl.minimum(tl.arange(0, LANES) // group_width, SLOTS - 1)
    groups, stored_chunks = channels // group_width, tl.maximum(chunks, 1)
    group = tl.program_id(1) * span_units * 8 // group_width + tl.arange(0, SLOTS)
    chunk = tl.arange(0, FEW_CHUNKS)[:, None]
    sums += ((item * stored_chunks + chunk) * groups + group[None, :]) * 2
    known = (group < groups)[None, :] & (chunk < stored_chunks)
    pivot = tl.load(x + group * group_width, group < groups, 0.0)
    gains = tl.load(gain + channel, present, 0.0).to(tl.float32)
    biases = tl.load(bias + channel, present, 0.0).to(tl.float32)
    firsts, seconds = tl.load(sums, known, 0.0), tl.load(sums + 1, known, 0.0)
    mean, variance = tl.sum(firsts, 0), tl.sum(seconds, 0)
    if chunks > 0:
        mean, variance = _moments(mean, variance, pivot, pixels * group_width)
    mean, variance = tl.gather(mean, slot_of_lane, 0), tl.gather(variance, slot_of_lane, 0)
    scale = gains * tl.rsqrt(variance + epsilon)
    first = tl.program_id(0) * chunk_pixels
    end = tl.minimum(first + chunk_pixels, pixels)
    for start in tl.range(first, end, ROWS, num_stages=4):
        pixel = start + tl.arange(0, ROWS)[:, None]
        at, mask = pixel * channels + channel[None, :], (pixel < end) & present[None, :]
        y = (tl.load(x + at, mask, 0.0).to(tl.float32) - mean[None, :]) * scale[None, :] + biases[None, :]
        if silu:
            y *= sigmoid(y)
        tl.store(out + at, y, mask)


@kernel
def norm_whole_groups(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    pixels: int,
    group_fours: int,
    silu: int,
    epsilon: float,
    FOURS: tl.constexpr,
) -> None:
    """One program holds a whole group in its registers, in runs of four channels."""
    group, groups, item = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    four = tl.arange(0, FOURS)
    pixel = four // group_fours
    channel = ((group * group_fours + four - pixel * group_fours) * 4)[:, None] + tl.arange(0, 4)[None, :]
    at = ((item * pixels + pixel) * groups * group_fours * 4)[:, None] + channel
    mask, count = (pixel < pixels)[:, None], pixels * group_fours * 4
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    gains, biases = tl.load(gain + channel, mask), tl.load(bias + channel, mask)
    centred = tl.where(mask, values - tl.sum(tl.sum(values, 1)) / count, 0.0)
    scale = tl.rsqrt(tl.sum(tl.sum(centred * centred, 1)) / count + epsilon)
    y = centred * scale * gains.to(tl.float32) + biases.to(tl.float32)
    if silu:
        y *= sigmoid(y)
    tl.store(out + at, y, mask)


class TritonLayerNorm(TritonVariant):
    name = "triton-layer-norm"

    def suits(self, task: KernelTask) -> bool:
        return isinstance(task.op, ops.LayerNorm) and task.output.c % UNIT == 0 and task.output.c <= 2048

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        assert isinstance(task.op, ops.LayerNorm)
        y = task.output
        width = max(512, triton.next_power_of_2(y.c))
        rows = max(1, 2048 // width)
        arguments = (views.inputs[0], *views.weights, views.output, y.n * y.pixels, y.c // UNIT, task.op.epsilon)
        constants = {"ROWS": rows, "WIDTH": width, "num_warps": 2}
        yield TritonCall(layer_norm, (triton.cdiv(y.n * y.pixels, rows),), arguments, constants)


class TritonWholeGroupNorm(TritonVariant):
    """A group norm in one kernel.

    It is for small pictures, where a second launch costs more than idle processors do.
    """

    name = "triton-group-norm-whole"

    def suits(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedGroupNorm) or len(task.inputs) > 1:
            return False
        width = task.output.c // task.op.groups
        return width % 4 == 0 and width * task.output.pixels <= 16384

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        op = task.op
        y = task.output
        assert isinstance(op, FusedGroupNorm)
        group_fours = y.c // op.groups // 4
        fours = max(2048, triton.next_power_of_2(group_fours * y.pixels))
        numbers = (y.pixels, group_fours, int(op.activation == "silu"), op.epsilon)
        arguments = (views.inputs[0], *views.weights, views.output, *numbers)
        yield TritonCall(norm_whole_groups, (op.groups, y.n), arguments, {"FOURS": fours, "num_warps": 32})


class _ChannelSpans(NamedTuple):
    group_width: int
    span: int
    spans: int


class TritonGroupNorm(TritonVariant):
    name = "triton-group-norm"
    MOST_CHUNKS = 1024

    def _cut(self, task: KernelTask) -> _ChannelSpans:
        assert isinstance(task.op, FusedGroupNorm | Moments)
        channels = task.inputs[0].c
        width = channels // task.op.groups
        least = math.lcm(width, UNIT)
        span = min(LANES.value, SLOTS.value * width) // least * least
        return _ChannelSpans(width, span, triton.cdiv(channels, max(span, 1)))

    def suits(self, task: KernelTask) -> bool:
        return (
            isinstance(task.op, FusedGroupNorm | Moments) and task.inputs[0].c % UNIT == 0 and self._cut(task).span > 0
        )

    def _chunks(self, task: KernelTask, most: int) -> tuple[int, int]:
        """The number of chunks of pixels, and the pixels in each."""
        x = task.inputs[0]
        waves = 1 if x.size <= 1 << 24 else 4  # each program's first steps are slow, so small tensors get few
        wanted = max(1, waves * self.compiler.card.processors // (x.n * self._cut(task).spans))
        pixels = triton.cdiv(x.pixels, min(wanted, most) * ROWS.value) * ROWS.value
        return triton.cdiv(x.pixels, pixels), pixels

    def _summed_chunks(self, task: KernelTask) -> tuple[int, int]:
        small = task.inputs[0].size <= 1 << 23
        return self._chunks(task, FEW_CHUNKS.value if small else self.MOST_CHUNKS)

    def scratch(self, task: KernelTask) -> ScratchParts:
        assert isinstance(task.op, FusedGroupNorm | Moments)
        count = 2 * task.output.n * task.op.groups * (len(task.inputs) == 1)
        return {"sums": ("f32", count * self._summed_chunks(task)[0]), "moments": ("f32", count)}

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        op = task.op
        shape = task.inputs[0]
        x = views.inputs[0]
        cut = self._cut(task)
        assert isinstance(op, FusedGroupNorm | Moments)
        sizes = (shape.pixels, shape.c // UNIT, cut.span // UNIT, cut.group_width)
        options = {"num_warps": 8}
        if len(views.inputs) == 2:
            sums = views.inputs[1]
            chunks = 0
        else:
            sums = views.scratch["sums"]
            chunks, pixels = self._summed_chunks(task)
            yield TritonCall(sum_groups, (chunks, cut.spans, shape.n), (x, sums, *sizes, pixels), options)
            if isinstance(op, Moments) or chunks > FEW_CHUNKS.value:
                moments = views.output if isinstance(op, Moments) else views.scratch["moments"]
                merged = (x, sums, moments, shape.pixels, cut.group_width, chunks)
                yield TritonCall(merge_groups, (op.groups, shape.n), merged, {"CHUNKS": self.MOST_CHUNKS})
                sums = moments
                chunks = 0
        if isinstance(op, FusedGroupNorm):
            count, pixels = self._chunks(task, self.MOST_CHUNKS)
            numbers = (*sizes, pixels, chunks, int(op.activation == "silu"), op.epsilon)
            arguments = (x, sums, *views.weights, views.output, *numbers)
            yield TritonCall(apply_groups, (count, cut.spans, shape.n), arguments, options)
