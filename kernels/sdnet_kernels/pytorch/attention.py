"""Attention from torch's fused kernels, or as two products over blocks of queries."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch.variant import Action, TorchVariant, Views, item_bytes
from sdnet_kernels.pytorch.views import RowBlock, ScratchParts, front, length, row_blocks
from sdnet_proto.fused import FusedAttention
from sdnet_proto.sizes import MIB

# A call into torch cannot be stopped, and a query's work grows with the keys while its bytes do not. One call does at
# most this much arithmetic: under a second's worth on a slow device of each kind.
CPU_BLOCK_FLOPS = 4 * 10**10
CARD_BLOCK_FLOPS = 2 * 10**12
_SOFTMAX_FLOPS = 100  # what a score's exponential costs, as arithmetic
_LEAST_QUERIES = 32  # in a block of very long rows; fewer would only multiply the calls


class AttentionSizes(NamedTuple):
    items: int
    heads: int
    queries: int
    keys: int
    head: int
    causal: bool
    limit_rows: int  # 0 if every query sees all keys


def sizes_of(task: KernelTask) -> AttentionSizes:
    op = task.op
    q, k, *_ = task.inputs
    assert isinstance(op, FusedAttention)
    return AttentionSizes(
        q.n, op.heads, q.pixels, k.pixels, op.width // op.heads, op.causal, sum(x.pixels for x in task.inputs[3:])
    )


def split_heads(task: KernelTask, views: Views) -> list[torch.Tensor]:
    """q, k, v and the output, each as (batch, heads, tokens, head size)."""
    op = task.op
    assert isinstance(op, FusedAttention)
    tensors = [x.narrow(-1, start, op.width) for x, start in zip(views.inputs[:3], op.starts, strict=True)]
    return [x.flatten(1, 2).unflatten(-1, (op.heads, -1)).transpose(1, 2) for x in (*tensors, views.output)]


def limits_of(task: KernelTask, views: Views, items: slice, rows: slice) -> torch.Tensor | None:
    """The part of the fourth input that limits some queries, as (batch, 1, 1 or queries, 2)."""
    count = sizes_of(task).limit_rows
    return views.inputs[3].flatten(1, 2)[items, None, rows if count > 1 else slice(None)] if count else None


def key_bias(limits: torch.Tensor, keys: int, dtype: torch.dtype) -> torch.Tensor:
    """The mask to add to the scores. Its rows are aligned, as GPU kernels need."""
    high, low = limits.float().floor().chunk(2, -1)
    hidden = torch.arange(-(-keys // 16) * 16, device=limits.device) >= (256 * high + low).clamp_min(1)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[..., :keys]


def _bias_bytes(task: KernelTask, items: int, queries: int) -> int:
    sizes = sizes_of(task)
    return (5 * items * min(sizes.limit_rows, queries) + 12 * bool(sizes.limit_rows)) * (sizes.keys + 16)


def most_queries(task: KernelTask, flops: int) -> int:
    sizes = sizes_of(task)
    return max(flops // (sizes.keys * sizes.heads * (4 * sizes.head + _SOFTMAX_FLOPS)), 1)


def is_aligned(task: KernelTask) -> bool:
    """Whether every head of every token starts on a multiple of 8 elements, as GPU kernels need."""
    assert isinstance(task.op, FusedAttention)
    return all(number % 8 == 0 for number in (sizes_of(task).head, *task.op.starts, *(x.c for x in task.inputs[:3])))


class Sdpa(TorchVariant):
    """Runs one named kernel of `scaled_dot_product_attention`.

    Left to choose, torch may hold the whole score matrix.
    """

    family = "fused"
    block_flops = CARD_BLOCK_FLOPS

    def __init__(self, block_bytes: int, kernel: SDPBackend) -> None:
        super().__init__(block_bytes)
        self.kernel = kernel
        self.name = "sdpa-" + kernel.name.lower().removesuffix("_attention")

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedAttention)

    def _blocks(self, task: KernelTask) -> list[RowBlock]:
        sizes = sizes_of(task)
        most = min(self.block_bytes // (task.output.c * item_bytes(task)), most_queries(task, self.block_flops))
        if sizes.limit_rows > 1:
            most = min(most, max(self.block_bytes // (4 * sizes.keys), 1))
        if sizes.causal:  # The mask counts from the first query, so the queries cannot be cut.
            most = max(most, sizes.queries)
        return row_blocks(sizes.items, sizes.queries, 1, most)

    def hidden_bytes(self, task: KernelTask) -> int:
        block = self._blocks(task)[0]
        result = block.lines * (task.output.c * item_bytes(task) + 4 * sizes_of(task).heads)
        return result + _bias_bytes(task, *map(length, block))

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        sizes = sizes_of(task)

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, limits: torch.Tensor | None
        ) -> None:
            bias = None if limits is None else key_bias(limits, sizes.keys, q.dtype)
            with sdpa_kernel(self.kernel):
                out.copy_(F.scaled_dot_product_attention(q, k, v, bias, is_causal=sizes.causal))

        q, k, v, out = split_heads(task, views)
        for items, rows in self._blocks(task):
            yield partial(
                attend, q[items, :, rows], k[items], v[items], out[items, :, rows], limits_of(task, views, items, rows)
            )


class CpuSdpa(Sdpa):
    block_flops = CPU_BLOCK_FLOPS

    def __init__(self, block_bytes: int) -> None:
        super().__init__(block_bytes, SDPBackend.FLASH_ATTENTION)

    def hidden_bytes(self, task: KernelTask) -> int:
        sizes = sizes_of(task)
        tiles = min(MIB, 6 * sizes.queries * sizes.keys) + 4 * sizes.head * min(256, sizes.queries)
        repacked = length(self._blocks(task)[0].items) * sizes.keys * task.output.c * 4 * (item_bytes(task) == 2)
        return super().hidden_bytes(task) + torch.get_num_threads() * tiles + repacked


class CudaSdpa(Sdpa):
    def accepts(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedAttention) or not is_aligned(task):
            return False
        if self.kernel == SDPBackend.EFFICIENT_ATTENTION:
            return True
        # The others gain only on long sequences, and cuDNN compiles for half a second at each new shape.
        sizes = sizes_of(task)
        if sizes.limit_rows and self.kernel == SDPBackend.FLASH_ATTENTION:
            return False
        return item_bytes(task) == 2 and sizes.head <= 128 and min(sizes.queries, sizes.keys) >= 1024

    def hidden_bytes(self, task: KernelTask) -> int:
        accumulates_in_memory = sizes_of(task).head > 128 and item_bytes(task) == 2
        splits_keys = self.kernel == SDPBackend.FLASH_ATTENTION  # on small pictures, into f32 partial results
        return super().hidden_bytes(task) * (3 if accumulates_in_memory else 1) + splits_keys * 8 * MIB


class TorchBlockedAttention(TorchVariant):
    """Two products and a softmax over a block of queries, whose scores it holds in f32. It takes any shape."""

    name = "blocked"
    family = "blocked"

    def __init__(self, block_bytes: int, multiplies_halves: bool = False) -> None:
        super().__init__(block_bytes)
        self.multiplies_halves = multiplies_halves  # the device can multiply 16-bit matrices into an f32 result

    def accepts(self, task: KernelTask) -> bool:
        return isinstance(task.op, FusedAttention)

    def _blocks(self, task: KernelTask) -> list[RowBlock]:
        """The blocks, whose items are heads and whose rows are queries."""
        sizes = sizes_of(task)
        row_bytes = 4 * max(sizes.keys, sizes.head)
        least = _LEAST_QUERIES * row_bytes if sizes.keys > 1 << 14 else 0
        return row_blocks(sizes.heads, sizes.queries, row_bytes, max(self.block_bytes, least))

    def scratch(self, task: KernelTask) -> ScratchParts:
        sizes = sizes_of(task)
        block = self._blocks(task)[0]
        dtype = task.precision.activations if self.multiplies_halves else "f32"
        keys = length(block.items) * sizes.keys * sizes.head * (dtype != task.precision.activations)
        return {
            "scores": ("f32", block.lines * sizes.keys),
            "shares": (dtype, block.lines * sizes.keys * (dtype != "f32")),
            "rows": (dtype, block.lines * sizes.head),
            "keys": (dtype, keys),
            "values": (dtype, keys),
        }

    def hidden_bytes(self, task: KernelTask) -> int:
        sizes = sizes_of(task)
        queries = length(self._blocks(task)[0].rows)
        return 2 * queries * sizes.keys * sizes.causal + _bias_bytes(task, 1, queries)

    def steps(self, task: KernelTask, views: Views) -> Iterator[Action]:
        sizes = sizes_of(task)
        scratch = views.scratch

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, item: int, some: slice
        ) -> None:
            rows = front(scratch["rows"], q.shape)
            scores = front(scratch["scores"], (*q.shape[:2], sizes.keys))
            if rows.dtype == torch.float32:
                torch.bmm(rows.copy_(q).mul_(sizes.head**-0.5), k.mT, out=scores)
            else:
                torch.bmm(q, k.mT, torch.float32, out=scores).mul_(sizes.head**-0.5)
            if sizes.causal:
                scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu_(some.start + 1), -torch.inf)
            if (limits := limits_of(task, views, slice(item, item + 1), some)) is not None:
                scores.add_(key_bias(limits, sizes.keys, scores.dtype)[0])
            shares = torch.softmax(scores, -1, out=scores)
            if "shares" in scratch:
                shares = front(scratch["shares"], scores.shape).copy_(scores)
            out.copy_(torch.bmm(shares, v, out=rows))

        for item, (q, k, v, out) in enumerate(zip(*split_heads(task, views), strict=True)):
            for heads, rows in self._blocks(task):
                keys = k[heads]
                values = v[heads]
                if "keys" in scratch:
                    keys, values = front(scratch["keys"], keys.shape), front(scratch["values"], keys.shape)
                    if rows.start == 0:
                        yield partial(keys.copy_, k[heads])
                        yield partial(values.copy_, v[heads])
                yield partial(attend, q[heads, rows], keys, values, out[heads, rows], item, rows)
