"""Fused attention with a running softmax (Dao 2023), in 16 bits with f32 scores.

Head sizes such as 80 and 160 are held as two blocks whose widths are powers of two, so little is padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import triton
import triton.language as tl

from sdnet_kernels.backend import KernelTask
from sdnet_kernels.pytorch.attention import (
    CARD_BLOCK_FLOPS,
    AttentionSizes,
    is_aligned,
    limits_of,
    most_queries,
    sizes_of,
)
from sdnet_kernels.pytorch.jit.calls import UNIT, TritonCall, TritonVariant, kernel
from sdnet_kernels.pytorch.variant import Views, item_bytes
from sdnet_kernels.pytorch.views import length, row_blocks
from sdnet_proto.fused import FusedAttention

SHORT_BLOCK = 32  # keys


@triton.jit
def _load(
    rows: tl.tensor, present: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr
) -> tl.tensor:
    lanes = START + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + lanes, present[:, None] & (lanes < HEAD), 0.0)


@kernel
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    limits: tl.tensor,
    out: tl.tensor,
    queries: int,
    keys: int,
    q_units: int,  # from token to token, in eights
    k_units: int,
    v_units: int,
    limit_step: int,  # from query to query: 1, or 0 where an item has one limit
    scale: float,  # includes log2(e)
    HEAD: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,  # the keys may not fill the last block
    LIMITED: tl.constexpr,  # a query sees only as many keys as `limits` says
) -> None:
    head, item = tl.program_id(1), tl.program_id(2)
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    q_rows = q + (item * queries + query) * q_units * 8 + head * HEAD
    k += item * keys * k_units * 8 + head * HEAD
    v += item * keys * v_units * 8 + head * HEAD
    q_main = _load(q_rows, query < queries, 0, MAIN, HEAD)
    q_rest = _load(q_rows, query < queries, MAIN, REST, HEAD) if REST else q_main
    highest = tl.full([QUERIES], float("-inf"), tl.float32)
    divisor = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, MAIN], tl.float32)
    total_rest = tl.zeros([QUERIES, REST if REST else 1], tl.float32)
    visible, fewest, most = tl.full([1], keys, tl.int32), keys, keys
    if LIMITED:
        limits += 2 * tl.where(limit_step != 0, item * queries + tl.minimum(query, queries - 1), item)
        count = 256 * tl.floor(tl.load(limits).to(tl.float32)) + tl.floor(tl.load(limits + 1).to(tl.float32))
        visible = tl.minimum(tl.maximum(count.to(tl.int32), 1), keys)
        fewest, most = tl.min(visible), tl.max(visible)

    # A last partial block is not peeled off the loop: ptxas 12.8 miscompiles its products on Hopper.
    for start in range(0, most, KEYS):
        key = tl.arange(0, KEYS)
        present = start + key < keys if RAGGED else tl.full([KEYS], True, tl.int1)
        k_rows, v_rows = k + start * k_units * 8 + key * k_units * 8, v + start * v_units * 8 + key * v_units * 8
        scores = tl.dot(q_main, _load(k_rows, present, 0, MAIN, HEAD).T)
        if REST:
            scores = tl.dot(q_rest, _load(k_rows, present, MAIN, REST, HEAD).T, scores)
        if RAGGED or LIMITED:  # noqa: SIM102, since this one is decided by the compiler
            if start + KEYS > fewest:
                scores = tl.where((start + key)[None, :] < visible[:, None], scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - new_highest[:, None])
        fade = tl.exp2(highest - new_highest)
        highest, divisor = new_highest, divisor * fade + tl.sum(shares, 1)
        narrow_shares = shares.to(q_main.dtype)
        total *= fade[:, None]
        if REST:
            total_rest *= fade[:, None]
        total = tl.dot(narrow_shares, _load(v_rows, present, 0, MAIN, HEAD), total)
        if REST:
            total_rest = tl.dot(narrow_shares, _load(v_rows, present, MAIN, REST, HEAD), total_rest)

    inverse = (1 / divisor)[:, None]
    out_rows = (out + ((item * queries + query) * tl.num_programs(1) + head) * HEAD)[:, None]
    lanes = tl.arange(0, MAIN)[None, :]
    tl.store(out_rows + lanes, total * inverse, (query < queries)[:, None] & (lanes < HEAD))
    if REST:
        rest_lanes = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out_rows + rest_lanes, total_rest * inverse, (query < queries)[:, None] & (rest_lanes < HEAD))


def _head_blocks(head: int) -> tuple[int, int]:
    main = max(64, 1 << (head.bit_length() - 1))
    rest = max(16, triton.next_power_of_2(head - main)) if head > main else 0
    return (2 * main, 0) if rest == main else (main, rest)


class FlashAttention(TritonVariant):
    name = "triton-flash"
    family = "fused"
    block_flops = CARD_BLOCK_FLOPS

    def suits(self, task: KernelTask) -> bool:
        if not isinstance(task.op, FusedAttention) or task.op.causal:
            return False
        return item_bytes(task) == 2 and is_aligned(task) and sizes_of(task).head <= 160

    def _block(self, sizes: AttentionSizes) -> tuple[int, int, int]:
        """A program's queries, the keys of one turn of its loop, and its warps, as measured on an H100."""
        has_room = sizes.head <= 80 or (sizes.head == 128 and self.compiler.card.shared_bytes > 128 << 10)
        if sizes.keys < 512 or not has_room:
            return 64, SHORT_BLOCK, 4
        if sizes.head in (64, 128):
            return 64, 64, 4
        return 128, 64, 4 if sizes.head < 64 else 8

    def calls(self, task: KernelTask, views: Views) -> Iterator[TritonCall]:
        assert isinstance(task.op, FusedAttention)
        sizes = sizes_of(task)
        main, rest = _head_blocks(sizes.head)
        queries, keys, warps = self._block(sizes)
        constants = {"HEAD": sizes.head, "MAIN": main, "REST": rest, "QUERIES": queries, "KEYS": keys}
        constants |= {"RAGGED": keys == SHORT_BLOCK or sizes.keys % keys > 0, "LIMITED": sizes.limit_rows > 0}
        constants |= {"num_warps": warps, "num_stages": 3}
        q, k, v = (x.flatten(1, 2)[..., start:] for x, start in zip(views.inputs[:3], task.op.starts, strict=True))
        for items, rows in row_blocks(sizes.items, sizes.queries, 1, most_queries(task, self.block_flops)):
            limits = limits_of(task, views, items, rows)
            out = views.output.flatten(1, 2)[items, rows]
            arguments = (
                *(q[items, rows], k[items], v[items], out if limits is None else limits, out),
                *(length(rows), sizes.keys, *(x.c // UNIT for x in task.inputs[:3]), int(sizes.limit_rows > 1)),
                math.log2(math.e) / math.sqrt(sizes.head),
            )
            yield TritonCall(
                attend, (triton.cdiv(length(rows), queries), sizes.heads, length(items)), arguments, constants
            )
