"""Expands (dequantises) a quantised matrix, with torch's own operations and no allocation.

Every block type is `codes * step + least`, with a step and a minimum for each run of 16 to 64 values. Where a
type has levels, each code is first replaced by its level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch

from sdnet_kernels.backend import BufferRegion, KernelTask, Launch, Layout, aligned
from sdnet_kernels.expanding import Expander, code_bytes, quantised_layout
from sdnet_kernels.pytorch import layouts
from sdnet_kernels.pytorch.variant import launches_of
from sdnet_kernels.pytorch.views import TORCH_TYPE, ScratchParts, carve, front, length, parts_bytes, spans, view
from sdnet_proto.evaluate import HostTensor
from sdnet_proto.quants import BLOCK_TYPES, QUANTS

Tensor = torch.Tensor


def quantised_parts(region: BufferRegion, weight: HostTensor) -> list[tuple[Tensor, np.ndarray]]:
    """Pairs a quantised matrix's bytes, and then its row multipliers, with their places in the region."""
    data = region.buffer.data[region.offset :]
    start = aligned(weight.data.nbytes)
    parts = ((0, weight.data), (start, weight.row_scales()))
    return [(data[at : at + values.nbytes], values.reshape(-1).view(np.uint8)) for at, values in parts]


def quantised_layouts(task: KernelTask) -> list[Layout]:
    matrix, *bias = task.weights
    return [quantised_layout(matrix, task.precision.weights), *(layouts.vector(each, task.precision) for each in bias)]


def quantised_views(region: BufferRegion, task: KernelTask) -> tuple[Tensor, Tensor]:
    """A stored matrix's rows of bytes, and their multipliers."""
    rows = task.weights[0][0]
    nbytes = code_bytes(task.weights[0], task.precision.weights)
    scales = BufferRegion(region.buffer, region.offset + aligned(nbytes), 4 * rows)
    return view(region, "u8", (rows, nbytes // rows)), view(scales, "f32", (rows, 1))


@cache
def level_table(dtype: str, device: torch.device) -> Tensor:
    """A type's sixteen levels, on the device. They are zeros if it has none."""
    return torch.tensor(QUANTS[dtype].levels or [0] * 16, dtype=torch.float32, device=device)


def _unpack(packed: Tensor, width: int, bits: int, out: Tensor) -> Tensor:
    """Each `width` bytes hold several runs of `width` values, the first in the lowest bits."""
    packed = packed.unflatten(1, (-1, width))
    fields = out.view(len(out), -1, 8 // bits, width)
    for field in range(8 // bits):
        torch.bitwise_right_shift(packed, field * bits, out=fields[:, :, field])
    return out.bitwise_and_((1 << bits) - 1)


class _QuantBlocks:
    """Some blocks of one type, as (count, bytes), and the room to decode them in."""

    def __init__(self, blocks: Tensor, dtype: str, scratch: dict[str, Tensor]) -> None:
        self.bytes = blocks
        self._dtype = dtype
        self._scratch = scratch

    def _room(self, name: str, width: int) -> Tensor:
        return front(self._scratch[name], (len(self.bytes), width))

    def half(self, offset: int, name: str) -> Tensor:
        return self._room(name, 1).copy_(self.bytes[:, offset : offset + 2].view(torch.float16))

    def codes(self, name: str, start: int, count: int, width: int, bits: int) -> Tensor:
        return _unpack(self.bytes[:, start : start + count], width, bits, self._room(name, count * 8 // bits))

    def joined(self, low: tuple[int, int, int, int], high: tuple[int, int, int, int]) -> Tensor:
        return self.codes("codes", *low).add_(self.codes("more", *high), alpha=1 << low[-1])

    def times(self, numbers: Tensor, offset: int, name: str) -> Tensor:
        return self._room(name, numbers.shape[1]).copy_(numbers).mul_(self.half(offset, "half"))

    def six_bit(self, start: int, shift: int, offset: int, name: str) -> Tensor:
        """Q4_K's eight scales or minimums. The last four lie in the others' spare bits and in shared bytes."""
        numbers = self._room("more", 8)
        own = self.bytes[:, start : start + 4]
        torch.bitwise_right_shift(self.bytes[:, 12:16], shift, out=numbers[:, 4:]).bitwise_and_(15)
        numbers[:, 4:].add_(torch.bitwise_right_shift(own, 6, out=self._room("codes", 4)), alpha=16)
        torch.bitwise_and(own, 63, out=numbers[:, :4])
        return self.times(numbers, offset, name)

    def parts(self) -> tuple[Tensor, int, Tensor, Tensor | None]:
        """The codes, the code of zero, the steps and the minimums."""
        match self._dtype:
            case "q4_0":
                return self.codes("codes", 2, 16, 16, 4), 8, self.half(0, "step"), None
            case "q4_1":
                return self.codes("codes", 4, 16, 16, 4), 0, self.half(0, "step"), self.half(2, "least")
            case "q5_0":
                return self.joined((6, 16, 16, 4), (2, 4, 1, 1)), 16, self.half(0, "step"), None
            case "q5_1":
                return self.joined((8, 16, 16, 4), (4, 4, 1, 1)), 0, self.half(0, "step"), self.half(2, "least")
            case "q8_0":
                return self.bytes[:, 2:].view(torch.int8), 0, self.half(0, "step"), None
            case "q2_k":
                numbers = self.codes("more", 0, 16, 16, 4)
                step = self.times(numbers[:, :16], 80, "step")
                least = self.times(numbers[:, 16:], 82, "least")
                return self.codes("codes", 16, 64, 32, 2), 0, step, least.neg_()
            case "q3_k":
                step = self.times(self.joined((96, 8, 8, 4), (104, 4, 4, 2)).view(torch.int8).sub_(32), 108, "step")
                return self.joined((32, 64, 32, 2), (0, 32, 32, 1)), 4, step, None
            case "q6_k":
                step = self.times(self.bytes[:, 192:208].view(torch.int8), 208, "step")
                return self.joined((0, 128, 64, 4), (128, 64, 32, 2)), 32, step, None
            case "nvfp4":
                step = self._room("step", 4).copy_(self.bytes[:, :4].view(torch.float8_e4m3fn))
                return self.codes("codes", 4, 32, 8, 4), 0, step, None
            case "nf4" | "fp4":
                return self.codes("codes", 4, 32, 8, 4), 0, self.bytes[:, :4].view(torch.float32), None
            case "mxfp8":
                step = self._room("step", 2)
                step.view(torch.int32).copy_(self.bytes[:, :2]).bitwise_left_shift_(23)
                return self.bytes[:, 2:].view(torch.float8_e4m3fn), 0, step, None
        step = self.six_bit(4, 0, 0, "step")
        least = self.six_bit(8, 4, 2, "least").neg_()
        if self._dtype == "q4_k":
            return self.codes("codes", 16, 128, 32, 4), 0, step, least
        return self.joined((48, 128, 32, 4), (16, 32, 32, 1)), 0, step, least


def _expand(data: Tensor, dtype: str, levels: Tensor, scales: Tensor, out: Tensor, scratch: dict[str, Tensor]) -> None:
    values = out if out.dtype == torch.float32 else front(scratch["values"], out.shape)
    if dtype in BLOCK_TYPES:
        codes, zero, step, least = _QuantBlocks(data.view(-1, QUANTS[dtype].nbytes), dtype, scratch).parts()
        if QUANTS[dtype].levels:
            indices = front(scratch["indices"], codes.shape).view(torch.int32).copy_(codes)
            torch.index_select(levels, 0, indices.view(-1), out=values.view(-1))
        else:
            values.view(codes.shape).copy_(codes.view(torch.int8).sub_(zero) if zero else codes)
        runs = values.view(*step.shape, -1).mul_(step[..., None])
        if least is not None:
            runs.add_(least[..., None])
    else:
        values.copy_(data.view(TORCH_TYPE[dtype]).view(out.shape))
    values.mul_(scales)
    if values is not out:
        out.copy_(values)


class FilterExpander(Expander):
    def writes(self, layout: Layout) -> bool:
        return layout.name == layouts.FILTERS


class TorchExpander(FilterExpander):
    def __init__(self, block_values: int) -> None:
        self._block_values = block_values  # expanded at a time

    def _spans(self, task: KernelTask) -> list[slice]:
        rows, columns = task.weights[0][:2]
        return spans(rows, self._block_values // columns)

    def _scratch(self, task: KernelTask) -> ScratchParts:
        count = length(self._spans(task)[0]) * task.weights[0][1]
        coded = count * (task.precision.weights in BLOCK_TYPES)
        return {
            "values": ("f32", count * (task.precision.activations != "f32")),
            "indices": ("f32", count * bool(QUANTS[task.precision.weights].levels)),  # viewed as int32
            **dict.fromkeys(("codes", "more"), ("u8", coded)),
            **dict.fromkeys(("step", "least", "half"), ("f32", coded // 16)),
        }

    def scratch_bytes(self, task: KernelTask) -> int:
        return parts_bytes(self._scratch(task))

    def bind(
        self,
        task: KernelTask,
        source: BufferRegion,
        layout: Layout,
        target: BufferRegion,
        scratch: BufferRegion,
        pieces: int,
    ) -> list[Launch]:
        data, scales = quantised_views(source, task)
        dtype = task.precision.weights
        out = view(target, layout.dtype, task.weights[0][:2])
        room = carve(scratch, self._scratch(task))
        levels = level_table(dtype, data.device)
        steps: list[Callable[[], object]] = [
            partial(_expand, data[rows], dtype, levels, scales[rows], out[rows], room) for rows in self._spans(task)
        ]
        return launches_of(steps, pieces)
