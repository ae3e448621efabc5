"""Everything about running a program that is known before any memory is allocated."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sdnet_kernels.backend import Layout, Task, Variant, aligned, tensor_bytes
from sdnet_kernels.engine.arena import Arena, Block, plan_arena
from sdnet_proto.graph import per_step
from sdnet_proto.program import Program, value_dtype
from sdnet_proto.reports import LoadReport
from sdnet_proto.weights import Weight

# A streamed weight stays for another use this many nodes on, as the bands of one convolution make.
STREAM_REUSE_DISTANCE = 4


class Entry(NamedTuple):
    """A weight as one variant wants it on the device."""

    weight: Weight
    layout: Layout


@dataclass(frozen=True, eq=False)
class Kernel:
    task: Task
    variant: Variant
    entries: tuple[Entry, ...]
    scratch_bytes: int
    hidden_bytes: int


class Stream(NamedTuple):
    """Where a node finds a streamed weight, and whether it must put it there first."""

    block: int
    stores: bool


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    dtype: str
    kernels: Mapping[int, Kernel]  # by position; the other nodes are inputs
    first_step: int  # the nodes before it run once a job
    arena: Arena  # a node's value is the block with its position
    scratch: Mapping[int, int]  # blocks, by position
    streams: Mapping[tuple[int, Entry], Stream]
    resident: Sequence[Entry]
    prefetches: bool = False  # a step's streamed weights have their places from when those before them are first read
    measures: tuple[str, ...] = ()
    stretch: int = 0  # of its headroom in f16

    @cached_property
    def weight_bytes(self) -> int:
        return entry_bytes(self.resident)

    @cached_property
    def hidden_bytes(self) -> int:
        return max((kernel.hidden_bytes for kernel in self.kernels.values()), default=0)

    @cached_property
    def streamed_bytes(self) -> int:
        """Stored anew in every step."""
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


def entry_bytes(entries: Collection[Entry]) -> int:
    return sum(aligned(entry.layout.nbytes) for entry in entries)


def entries_of(kernels: Mapping[int, Kernel]) -> list[Entry]:
    return list(dict.fromkeys(entry for kernel in kernels.values() for entry in kernel.entries))


def make_plan(
    program: Program,
    dtype: str,
    kernels: Mapping[int, Kernel],
    limit: int,
    streamed: Collection[Entry] = (),
    prefetches: bool = False,
) -> Plan:
    """`program` is scheduled. The `streamed` weights pass through the working memory, and the others stay."""
    nodes, end = program.nodes, len(program.nodes)
    first_step = per_step(nodes).count(False)
    last_use = list(range(end))
    for position, node in enumerate(nodes):
        for source in node.inputs:
            last_use[source] = end if source < first_step <= position else position  # the next step reads it again
    departures = program.departures()
    for name, parts in program.outputs.items():
        for position in (part.position for part in parts):
            last_use[position] = max(last_use[position], departures.get(name, end) if position >= first_step else end)
    blocks = [Block(tensor_bytes(node.shape, value_dtype(node, dtype)), i, last_use[i]) for i, node in enumerate(nodes)]

    scratch: dict[int, int] = {}
    streams: dict[tuple[int, Entry], Stream] = {}
    latest: dict[Entry, int] = {}
    last_store = first_step
    for position, kernel in kernels.items():
        first = min(last_store, position) if prefetches else position
        if position >= first_step and latest and blocks[next(iter(latest.values()))].first < first_step:
            latest.clear()  # a step cannot count on what the job stored
        if kernel.scratch_bytes:
            scratch[position] = len(blocks)
            blocks.append(Block(kernel.scratch_bytes, position, position))
        for entry in dict.fromkeys(entry for entry in kernel.entries if entry in streamed):
            stores = entry not in latest or position - blocks[latest[entry]].last > STREAM_REUSE_DISTANCE
            if stores:
                latest[entry] = len(blocks)
                blocks.append(Block(entry.layout.nbytes, first, position, entry.layout.external))
                last_store = max(position, first_step)
            blocks[latest[entry]] = blocks[latest[entry]]._replace(last=position)
            streams[position, entry] = Stream(latest[entry], stores)
    resident = [entry for entry in entries_of(kernels) if entry not in streamed]
    return Plan(program, dtype, kernels, first_step, plan_arena(blocks, limit), scratch, streams, resident, prefetches)
