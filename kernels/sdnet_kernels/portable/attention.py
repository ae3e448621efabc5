"""Attention, either fused into one kernel or in blocks through the GEMM kernels. Neither holds all the scores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

from sdnet_kernels.backend import ALIGNMENT, BufferRegion, KernelTask, Operands, Precision
from sdnet_kernels.portable.calls import (
    FLOPS_PER_BYTE,
    Argument,
    Binder,
    ConvWindow,
    KernelCall,
    KernelVariant,
    carve,
    ceil_div,
    even_part,
    program,
    room_for,
    round_up,
    spans,
)
from sdnet_kernels.portable.gemm import Gemm, GemmSizes, MatrixProduct
from sdnet_kernels.portable.layouts import PANEL
from sdnet_kernels.portable.norms import team_macros
from sdnet_proto.fused import FusedAttention
from sdnet_proto.weights import ITEM_BYTES


class Heads(NamedTuple):
    """The arguments that describe an attention to its kernels, in the order of the kernels' `heads` file."""

    heads: int
    size: int
    queries: int
    keys: int
    causal: bool
    scale: float  # it includes log2(e), because the kernels use exp2
    q_pitch: int
    q_start: int
    k_pitch: int
    k_start: int
    v_pitch: int
    v_start: int
    limit_rows: int  # 0 if every query sees all keys

    def starts_on(self, multiple: int) -> bool:
        """Whether every head of every token starts on a multiple of so many values."""
        numbers = (self.size, self.q_pitch, self.q_start, self.k_pitch, self.k_start, self.v_pitch, self.v_start)
        return not any(number % multiple for number in numbers)


def heads_of(task: KernelTask) -> Heads:
    op = cast(FusedAttention, task.op)
    q, k, v, *limits = task.inputs
    size = op.width // op.heads
    places = (q.c, op.starts[0], k.c, op.starts[1], v.c, op.starts[2], sum(each.pixels for each in limits))
    return Heads(op.heads, size, q.pixels, k.pixels, op.causal, math.log2(math.e) / math.sqrt(size), *places)


def attention_arguments(task: KernelTask, operands: Operands) -> tuple[Argument, ...]:
    q, k, v, *limits = (tensor.region for tensor in operands.inputs)
    return (q, k, v, limits[0] if limits else None, operands.output.region, *heads_of(task))


@dataclass(frozen=True)
class AttentionTile:
    """A work-group of `down` by `across` threads, each of which has `own_q` queries and `own_k` keys."""

    down: int
    across: int
    own_q: int
    own_k: int
    half_math: bool = False  # needs denormals, or the many small probabilities would be lost

    def local_bytes(self, head_size: int) -> int:
        queries = self.down * self.own_q
        keys = self.across * self.own_k
        quartets = head_size // 4
        lines = keys // (1 + self.half_math) + self.across
        return 16 * (queries * quartets + keys * (quartets | 1) + lines * (queries // 4 + 2))


class TiledAttention(KernelVariant):
    """Runs `attention_tiled`. It is compiled for each head size, because its sums must lie in registers."""

    def __init__(self, binder: Binder, tile: AttentionTile) -> None:
        name = f"fused/tiled-{tile.down * tile.own_q}x{tile.across * tile.own_k}-{tile.own_q}x{tile.own_k}"
        super().__init__(binder, f"{name}-half" if tile.half_math else name, "fused")
        self.tile = tile
        self.half_math = tile.half_math

    def suits(self, task: KernelTask) -> bool:
        heads = heads_of(task)
        tile = self.tile
        return (
            heads.starts_on(4)
            and (not tile.half_math or (task.precision.activations == "f16" and self.traits.half_denormals))
            and heads.size % tile.across == 0
            and tile.own_q * heads.size // tile.across <= 80  # more sums would spill
            and tile.local_bytes(heads.size) <= self.traits.local_bytes
            and tile.down * tile.across <= self.traits.max_group
        )

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        heads = heads_of(task)
        tile = self.tile
        shape = {"DOWN": tile.down, "ACROSS": tile.across, "OWN_Q": tile.own_q, "OWN_K": tile.own_k, "HEAD": heads.size}
        shape |= {"HALF_MATH": tile.half_math, "LIMITED": heads.limit_rows > 0}
        built = program("heads attention_tiled", None, ACT=task.precision.activations, LANES=4, WHOLE=1, **shape)
        groups = task.output.n * heads.heads * ceil_div(heads.queries, tile.down * tile.own_q)
        return [
            KernelCall(
                built, "attention", groups, attention_arguments(task, operands), task.flops, tile.down * tile.across
            )
        ]


class WideAttention(KernelVariant):
    """Runs `attention_wide`, on as many heads at a time as fit the scratch space."""

    HEAD = 128
    QUERIES = 64
    KEYS = 128
    THREADS = 128
    half_math = True

    def __init__(self, binder: Binder) -> None:
        super().__init__(binder, "fused/wide-half", "fused")

    def _head_bytes(self, heads: Heads) -> int:
        return 2 * self.HEAD * (round_up(heads.queries, self.QUERIES) + 2 * round_up(heads.keys, self.KEYS))

    def _heads_at_once(self, task: KernelTask) -> int:
        heads = heads_of(task)
        return even_part(task.output.n * heads.heads, self.room // self._head_bytes(heads))

    def suits(self, task: KernelTask) -> bool:
        heads = heads_of(task)
        traits = self.traits
        takes = heads.size == self.HEAD and not heads.causal and heads.starts_on(4)
        fits = traits.local_bytes >= 32768 and traits.max_group >= self.THREADS and self._head_bytes(heads) <= self.room
        return takes and fits and task.precision.activations == "f16" and traits.half_denormals

    def scratch_bytes(self, task: KernelTask) -> int:
        return room_for([self._heads_at_once(task) * self._head_bytes(heads_of(task))])

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        heads = heads_of(task)
        calls = []
        macros = {"LANES": 4, "WHOLE": 1, "HALF_MATH": 1, "LIMITED": heads.limit_rows > 0}
        built = program("heads attention_wide", None, ACT="f16", **macros)
        all_heads = task.output.n * heads.heads
        [tiles] = carve(operands.scratch, [self.scratch_bytes(task)])
        for first, count in spans(all_heads, self._heads_at_once(task)):
            arguments = (tiles, first, *attention_arguments(task, operands))
            nbytes = count * self._head_bytes(heads)
            groups = count * ceil_div(heads.queries, self.QUERIES)
            flops = task.flops * count / all_heads
            calls += [
                KernelCall(built, "pack_tiles", nbytes // 16, arguments, 2 * nbytes * FLOPS_PER_BYTE),
                KernelCall(built, "attention", groups, arguments, flops, self.THREADS),
            ]
        return calls


class ProcessorAttention(KernelVariant):
    """Runs attention_cpu.cl, which holds several queries in the lanes of a processor's vectors."""

    MAX_HEAD = 512

    def __init__(self, binder: Binder) -> None:
        super().__init__(binder, "fused/lanes", "fused")

    def suits(self, task: KernelTask) -> bool:
        return heads_of(task).size <= self.MAX_HEAD

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        heads = heads_of(task)
        vectors = 4 if self.traits.float_lanes >= 16 else 1
        macros = {"LANES": 16, "VECTORS": vectors, "MAX_HEAD": self.MAX_HEAD, "LIMITED": heads.limit_rows > 0}
        built = program("heads attention_cpu", None, ACT=task.precision.activations, **macros)
        items = task.output.n * heads.heads * ceil_div(heads.queries, 16 * vectors)
        return [KernelCall(built, "attention", items, attention_arguments(task, operands), task.flops, heavy=True)]


class _AttentionBlocks(NamedTuple):
    """How many heads, queries and keys one block has, and the scratch space that it needs."""

    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    slice_depth: int
    found_bytes: int  # for each block of keys
    sums_bytes: int
    sizes: tuple[int, ...]


class BlockedAttention(KernelVariant):
    """Two products with a softmax between, on as many heads, queries and keys as fit the scratch space."""

    def __init__(self, binder: Binder, gemm: Gemm) -> None:
        super().__init__(binder, f"blocked/{gemm.name}", "blocked")
        self.gemm = gemm
        self.half_math = gemm.half_math

    def _blocks(self, task: KernelTask) -> _AttentionBlocks:
        heads = heads_of(task)
        item = ITEM_BYTES[task.precision.activations]
        depth = round_up(heads.size, max(self.gemm.depth_step, 4))
        width = round_up(heads.size, PANEL)
        most_keys = min(self.room // 4 // ((depth + width) * item), self.room >> 11)
        keys = even_part(round_up(heads.keys, PANEL), most_keys, PANEL)
        parts = ceil_div(heads.keys, keys)
        panels = keys * (depth + width) * item
        per_query = depth * item + keys * (4 + item) + parts * (4 * width + 8)
        room = self.room - self.room // 8  # the rest is for a split product and for alignment
        queries = even_part(heads.queries, (room - panels) // per_query, 64)
        together = even_part(task.output.n * heads.heads, room // (panels + queries * per_query))
        slice_depth = 0
        if together == 1:
            slice_depth = self.gemm.slice_depth(
                self.traits, GemmSizes(queries, heads.size, keys), self.room // 8 // parts
            )
        rows = together * queries
        slices = ceil_div(keys, slice_depth) if slice_depth else 1
        found = round_up(8 * rows, ALIGNMENT)
        sums = round_up(4 * slices * rows * width, ALIGNMENT)
        packed = (rows * depth * item, together * keys * depth * item, together * keys * width * item)
        sizes = (*packed, 4 * rows * keys, rows * keys * item, parts * found, parts * sums)
        return _AttentionBlocks(together, queries, keys, depth, width, slice_depth, found, sums, sizes)

    def suits(self, task: KernelTask) -> bool:
        dtype = task.precision.activations
        sizes = self._blocks(task).sizes
        readable = self.gemm.can_read(self.traits, max(*sizes[:3], sizes[4]), dtype)
        return readable and self.gemm.runs_on(self.traits, Precision(dtype, dtype))

    def scratch_bytes(self, task: KernelTask) -> int:
        return room_for(self._blocks(task).sizes)

    def calls(self, task: KernelTask, operands: Operands) -> list[KernelCall]:
        heads = heads_of(task)
        blocks = self._blocks(task)
        return [
            call
            for head_span in spans(task.output.n * heads.heads, blocks.heads)
            for query_span in spans(heads.queries, blocks.queries)
            for call in self._block_calls(task, operands, blocks, head_span, query_span)
        ]

    def _block_calls(
        self,
        task: KernelTask,
        operands: Operands,
        blocks: _AttentionBlocks,
        head_span: tuple[int, int],
        query_span: tuple[int, int],
    ) -> list[KernelCall]:
        head, together = head_span
        query, queries = query_span
        heads = heads_of(task)
        traits = self.traits
        dtype = task.precision.activations
        packed, key_panels, value_panels, scores, probabilities, found, sums = carve(operands.scratch, blocks.sizes)
        keys = blocks.keys
        depth = blocks.depth
        width = blocks.width
        rows = together * queries
        macros = team_macros(traits, 32)
        precision = Precision(dtype, dtype)
        tensors = attention_arguments(task, operands)
        macros |= {"LIMITED": heads.limit_rows > 0, "ALIGNED_HEADS": heads.starts_on(4)}
        built = program("team heads attention_blocked", None, ACT=dtype, **macros)
        parts = ceil_div(heads.keys, keys)

        def block(part: int) -> tuple[int, ...]:
            return head, query, queries, part * keys, keys, depth, width

        def moving(kernel: str, lines: int, length: int, *arguments: Argument) -> KernelCall:
            items = lines * ceil_div(length, traits.lanes)
            return KernelCall(built, kernel, items, (*arguments, *tensors), 6 * lines * length * FLOPS_PER_BYTE)

        def multiply(
            x: BufferRegion, w: BufferRegion, out: BufferRegion, columns: int, inner: int, split: int = 0
        ) -> KernelCall:
            steps = (queries * inner, inner * round_up(columns, PANEL)) if together > 1 else (0, 0)
            sizes = GemmSizes(queries, columns, inner, together)
            return self.gemm.call(
                traits, MatrixProduct(x, w, out, sizes, precision, ConvWindow(inner), inner, split, *steps)
            )

        calls = [moving("pack_queries", rows, depth, packed, *block(0))]
        for part in range(parts):
            if query == 0 or parts > 1:
                calls.append(moving("pack_keys", together * keys, width, key_panels, value_panels, *block(part)))
            part_found = _nth(found, part, blocks.found_bytes)
            part_sums = _nth(sums, part, blocks.sums_bytes)
            softmax: tuple[Argument, ...] = (scores, probabilities, part_found, rows, *block(part), *tensors)
            work_groups = ceil_div(rows * macros["TEAM"], traits.reduction_threads)
            calls += [
                multiply(packed, key_panels, scores, keys, depth),
                KernelCall(
                    built, "softmax", work_groups, softmax, 10 * rows * keys * FLOPS_PER_BYTE, traits.reduction_threads
                ),
                multiply(
                    probabilities, value_panels, part_sums, round_up(heads.size, traits.lanes), keys, blocks.slice_depth
                ),
            ]
        slices = ceil_div(keys, blocks.slice_depth) if blocks.slice_depth else 1
        steps = (blocks.sums_bytes // 4, blocks.found_bytes // 8)
        return [*calls, moving("join_blocks", rows, heads.size, sums, found, rows, parts, slices, *steps, *block(0))]


def _nth(region: BufferRegion, index: int, nbytes: int) -> BufferRegion:
    return BufferRegion(region.buffer, region.offset + index * nbytes, nbytes)
