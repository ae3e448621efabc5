"""The execution plan of a program: its kernels and its memory layout, which are known before anything is allocated.

Values, scratch space, streamed weights and the state are blocks of one arena. Blocks whose lifetimes do not overlap
share space.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sdnet_kernels.backend import KernelTask, Layout, Variant, aligned, tensor_bytes
from sdnet_proto.graph import sections_of
from sdnet_proto.program import Program, slot_of, value_dtype
from sdnet_proto.reports import LoadReport
from sdnet_proto.state import JOB
from sdnet_proto.weights import Weight

# A streamed weight stays if it is used again within this many nodes, as it is by the bands of one convolution.
STREAM_REUSE_DISTANCE = 4


class ArenaBlock(NamedTuple):
    nbytes: int
    first: int  # The block lives from this position to `last`, both included.
    last: int
    group: int = 0  # It shares a chunk only with blocks of the same group.


EXTERNAL, SLOTS = 1, 2  # the groups of weights that a library keeps, and of the state


class ArenaAddress(NamedTuple):
    chunk: int
    offset: int


@dataclass(frozen=True)
class Arena:
    chunks: Sequence[int]  # the size of each buffer
    addresses: Sequence[ArenaAddress]  # the address of each block

    @property
    def nbytes(self) -> int:
        return sum(self.chunks)


def plan_arena(blocks: Sequence[ArenaBlock], limit: int) -> Arena:
    """Gives each block an address, in chunks of at most `limit` bytes.

    The largest blocks are placed first. Each goes into the tightest gap, or else where a chunk has to grow least.
    """
    chunks: list[int] = []
    addresses: dict[int, ArenaAddress] = {}
    for group in sorted({block.group for block in blocks}):
        members = [index for index, block in enumerate(blocks) if block.group == group]
        arena = _packed([blocks[index] for index in members], limit)
        for index, (chunk, offset) in zip(members, arena.addresses, strict=True):
            addresses[index] = ArenaAddress(len(chunks) + chunk, offset)
        chunks += arena.chunks
    return Arena(chunks, [addresses[index] for index in range(len(blocks))])


def _packed(blocks: Sequence[ArenaBlock], limit: int) -> Arena:
    order = sorted(range(len(blocks)), key=lambda index: (-blocks[index].nbytes, blocks[index].first))
    firsts = np.array([blocks[index].first for index in order])
    lasts = np.array([blocks[index].last for index in order])
    chunks: list[int] = []
    placed: list[tuple[int, int, int]] = []  # chunk, start and end, in the order above
    for count, index in enumerate(order):
        nbytes, first, last, _ = blocks[index]
        size = aligned(nbytes)
        if size > limit:
            raise ValueError(f"a block of {size} bytes cannot lie in chunks of {limit}")
        neighbours = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first)).tolist()
        chunk, offset = _best_gap(size, sorted(placed[i] for i in neighbours), chunks, limit)
        if chunk == len(chunks):
            chunks.append(0)
        chunks[chunk] = max(chunks[chunk], offset + size)
        placed.append((chunk, offset, offset + size))
    by_block = dict(zip(order, placed, strict=True))
    return Arena(chunks, [ArenaAddress(*by_block[index][:2]) for index in range(len(blocks))])


def _best_gap(size: int, taken: list[tuple[int, int, int]], chunks: list[int], limit: int) -> ArenaAddress:
    options = [(size, 0, len(chunks), 0)]  # growth, space left over, chunk, offset
    ends = [0] * len(chunks)
    for chunk, start, end in taken:
        if start - ends[chunk] >= size:
            options.append((0, start - ends[chunk] - size, chunk, ends[chunk]))
        ends[chunk] = max(ends[chunk], end)
    for chunk, end in enumerate(ends):
        if end + size <= limit:
            options.append((max(0, end + size - chunks[chunk]), max(0, chunks[chunk] - end - size), chunk, end))
    return ArenaAddress(*min(options)[2:])


class DeviceWeight(NamedTuple):
    """A weight in the layout in which one variant reads it."""

    weight: Weight
    layout: Layout


@dataclass(frozen=True, eq=False)
class PlannedKernel:
    """A task with the variant that was chosen for it, and the memory that the variant needs."""

    task: KernelTask
    variant: Variant
    entries: tuple[DeviceWeight, ...]
    scratch_bytes: int
    hidden_bytes: int


class StreamedWeight(NamedTuple):
    """The block in which a node finds a streamed weight, and whether the node must put it there first."""

    block: int
    stores: bool


@dataclass(frozen=True, eq=False)
class ExecutionPlan:
    program: Program
    dtype: str
    kernels: Mapping[int, PlannedKernel]  # by position; the other nodes are inputs
    first_step: int  # the nodes before it run once a job
    arena: Arena  # a node's value is the block with its position
    scratch: Mapping[int, int]  # blocks, by position
    streams: Mapping[tuple[int, DeviceWeight], StreamedWeight]
    resident: Sequence[DeviceWeight]
    # If it prefetches, a streamed weight's block is reserved from the time when the previous weight is first read.
    prefetches: bool = False
    measures: tuple[str, ...] = ()  # what was done to make it fit, in words for the user
    stretch: int = 0  # its headroom in f16, as `with_headroom` takes it

    @cached_property
    def weight_bytes(self) -> int:
        return entry_bytes(self.resident)

    @cached_property
    def hidden_bytes(self) -> int:
        return max((kernel.hidden_bytes for kernel in self.kernels.values()), default=0)

    @cached_property
    def streamed_bytes(self) -> int:
        """The size of the weights that are stored again in every step."""
        return sum(
            e.layout.nbytes for (at, e), stream in self.streams.items() if stream.stores and at >= self.first_step
        )

    @property
    def working_bytes(self) -> int:
        return self.arena.nbytes + self.hidden_bytes

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.working_bytes

    @property
    def report(self) -> LoadReport:
        return LoadReport(self.dtype, self.weight_bytes, self.working_bytes, self.streamed_bytes, self.measures)


def entry_bytes(entries: Collection[DeviceWeight]) -> int:
    return sum(aligned(entry.layout.nbytes) for entry in entries)


def entries_of(kernels: Mapping[int, PlannedKernel]) -> list[DeviceWeight]:
    return list(dict.fromkeys(entry for kernel in kernels.values() for entry in kernel.entries))


def _last_uses(program: Program, sections: Sequence[int]) -> list[int]:
    """For each node, the position until which its value is needed."""
    end = len(program.nodes)
    first_step = sections.count(JOB)
    section_ends = {section: position for position, section in enumerate(sections)}
    last_use = list(range(end))
    for position, node in enumerate(program.nodes):
        for source in node.inputs:
            # The next step reads a value of the job again.
            last_use[source] = end if source < first_step <= position else position
    departures = program.departures()
    for name, parts in program.outputs.items():
        for part in parts:
            until = departures.get(name, section_ends[sections[part.position]]) if part.position >= first_step else end
            last_use[part.position] = max(last_use[part.position], until)
    return last_use


def make_plan(
    program: Program,
    dtype: str,
    kernels: Mapping[int, PlannedKernel],
    limit: int,
    streamed: Collection[DeviceWeight] = (),
    prefetches: bool = False,
) -> ExecutionPlan:
    """Plans a scheduled program. The `streamed` weights pass through the working memory, and the others stay."""
    sections = sections_of(program.nodes)
    first_step = sections.count(JOB)
    last_use = _last_uses(program, sections)
    blocks = [
        ArenaBlock(tensor_bytes(node.shape, value_dtype(node, dtype)), position, last_use[position])
        for position, node in enumerate(program.nodes)
    ]

    scratch: dict[int, int] = {}
    streams: dict[tuple[int, DeviceWeight], StreamedWeight] = {}
    latest: dict[DeviceWeight, int] = {}  # the block that each streamed weight was last stored in
    last_store = first_step
    section = JOB
    for position, kernel in kernels.items():
        first = min(last_store, position) if prefetches else position
        if sections[position] != section:
            section = sections[position]
            latest.clear()  # A section cannot count on what the job or another section stored.
        if kernel.scratch_bytes:
            scratch[position] = len(blocks)
            blocks.append(ArenaBlock(kernel.scratch_bytes, position, position))
        for entry in dict.fromkeys(entry for entry in kernel.entries if entry in streamed):
            stores = entry not in latest or position - blocks[latest[entry]].last > STREAM_REUSE_DISTANCE
            if stores:
                latest[entry] = len(blocks)
                blocks.append(ArenaBlock(entry.layout.nbytes, first, position, EXTERNAL * entry.layout.external))
                last_store = max(position, first_step)
            blocks[latest[entry]] = blocks[latest[entry]]._replace(last=position)
            streams[position, entry] = StreamedWeight(latest[entry], stores)
    resident = [entry for entry in entries_of(kernels) if entry not in streamed]
    arena = _arena_with_slots(program, blocks, limit)
    return ExecutionPlan(program, dtype, kernels, first_step, arena, scratch, streams, resident, prefetches)


def _arena_with_slots(program: Program, blocks: Sequence[ArenaBlock], limit: int) -> Arena:
    """All the nodes that write or read one slot of the state get one address, which nothing else ever has."""
    slots: dict[tuple[str, int], int] = {}  # with the position of the first such node
    owners = list(range(len(blocks)))
    for position, node in enumerate(program.nodes):
        if slot := slot_of(node.op):
            owners[position] = slots.setdefault(slot, position)
    own = {owner: blocks[owner] for owner in owners}
    own |= {owner: ArenaBlock(blocks[owner].nbytes, 0, len(program.nodes), SLOTS) for owner in slots.values()}
    arena = plan_arena(list(own.values()), limit)
    addresses = dict(zip(own, arena.addresses, strict=True))
    return Arena(arena.chunks, [addresses[owner] for owner in owners])
