"""Pipeline parallel, or `--split layers`: cuts a graph between its blocks, so that each worker holds only some weights.

Each weight goes to the range of blocks that reads it. A value that a later range needs is carried there, as an output
of one graph and an input of the other.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

from sdnet.runs import Blueprint, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value
from sdnet_proto.headroom import headroom_of
from sdnet_proto.state import JOB, Recall, Store

MOST_HEADROOM = 256.0  # `with_headroom` absorbs a factor up to this one at no cost.


def carried_name(module: str, position: int) -> str:
    return f"{module}.{position}"


def is_carried(name: str, module: str) -> bool:
    return name.startswith(f"{module}.")


def late_input_name(node: Node) -> str:
    """Return the name of a late input, which another module's run feeds. It is empty for any other node."""
    return node.op.name if isinstance(node.op, ops.Input) and node.op.lifetime == "late" else ""


def _cheap_to_recompute(graph: Graph) -> list[bool]:
    """Inputs, what is only copied or scaled from them, and repeats are computed again wherever they are read."""
    from_inputs: list[bool] = []
    for node in graph.nodes:
        is_light = not node.weights and not graph.node_flops(node) and not isinstance(node.op, Store | Recall)
        from_inputs.append(is_light and all(from_inputs[source] for source in node.inputs))
    return [cheap or isinstance(node.op, ops.Repeat) for cheap, node in zip(from_inputs, graph.nodes, strict=True)]


class BlockAnalysis:
    """Records which block computes each value of a graph, and which blocks read it.

    It is cached under a weak reference to the graph, so it must not refer to the graph itself.
    """

    def __init__(self, graph: Graph) -> None:
        self.count = max(len(graph.blocks), 1)
        self._nodes = graph.nodes
        self._outputs = graph.outputs
        self._home = [bisect(graph.blocks[1:], position) for position in range(len(graph.nodes))]  # each node's block
        self._sections = graph.sections
        self._headroom = headroom_of(graph)
        self._recomputed = _cheap_to_recompute(graph)
        self._readers = self._find_readers()
        self._crossing = [
            (position, self._home[position], readers)
            for position, readers in sorted(self._readers.items())
            if not self._recomputed[position] and max(readers) > self._home[position]
        ]
        late_inputs = (position for position in self._readers if late_input_name(graph.nodes[position]))
        self._fed = {block for position in late_inputs for block in self._readers[position]}

    def _find_readers(self) -> dict[int, set[int]]:
        """Return the blocks that read each value. Values that no output and no state needs are left out."""
        stores = (position for position, node in enumerate(self._nodes) if isinstance(node.op, Store))
        readers = {position: {self._home[position]} for position in (*self._outputs.values(), *stores)}
        for position in reversed(range(len(self._nodes))):
            if position in readers:
                blocks = readers[position] if self._recomputed[position] else {self._home[position]}
                for source in self._nodes[position].inputs:
                    readers.setdefault(source, set()).update(blocks)
        return readers

    def taken(self, start: int, stop: int) -> list[int]:
        """The values that these blocks need from earlier ones."""
        own = set(range(start, stop))
        return [position for position, home, readers in self._crossing if home < start and readers & own]

    def given(self, start: int, stop: int) -> list[int]:
        """The values that later blocks need from these."""
        return [position for position, home, readers in self._crossing if start <= home < stop <= max(readers)]

    def crossing(self) -> list[int]:
        """Return how many elements would cross a cut before each block, and a cut after the last."""
        return [self.elements(self.given(0, stop)) for stop in range(self.count + 1)]

    def results(self, start: int, stop: int) -> dict[str, int]:
        """Return the graph's outputs that these blocks compute."""
        return {name: position for name, position in self._outputs.items() if start <= self._home[position] < stop}

    def is_fed(self, start: int, stop: int) -> bool:
        """Whether these blocks read a late input."""
        return any(start <= block < stop for block in self._fed)

    @cached_property
    def stored(self) -> list[dict[str, int]]:
        """For each block, the size of each of its stored tensors, by digest."""
        found: list[dict[str, int]] = [{} for _ in range(self.count)]
        for position in self._readers:
            leaves = (leaf for weight in self._nodes[position].weights for leaf in weight.leaves())
            found[self._home[position]] |= {leaf.digest: leaf.stored_bytes for leaf in leaves}
        return found

    def elements(self, positions: Sequence[int]) -> int:
        return sum(self._nodes[position].shape.size for position in positions)

    def part(self, module: str, start: int, stop: int) -> Graph:
        """Build the graph of the blocks from `start` up to `stop`."""
        b = Builder("")
        values: dict[int, Value] = {}
        own = set(range(start, stop))
        taken = set(self.taken(start, stop))
        for position, node in enumerate(self._nodes):
            b.module = node.module
            if position in taken:
                values[position] = self._take(b, module, position)
            elif self._is_computed_in(own, position):
                op = node.op
                if isinstance(op, ops.Input) and op.lifetime == "late":
                    # It becomes an ordinary input, since a graph that waited for it would keep its device from others.
                    op = ops.Input(op.name, op.dims)
                values[position] = b.apply(op, *map(values.__getitem__, node.inputs), weights=node.weights)

        outputs = {name: values[position] for name, position in self.results(start, stop).items()}
        for position in self.given(start, stop):
            value = values[position]
            factor = self._factor(position)
            outputs[carried_name(module, position)] = b.affine(value, 1 / factor) if factor > 1 else value
        return b.finish(**outputs)

    def _is_computed_in(self, blocks: set[int], position: int) -> bool:
        if position not in self._readers:
            return False
        if self._recomputed[position]:
            return not blocks.isdisjoint(self._readers[position])
        return self._home[position] in blocks

    def _take(self, b: Builder, module: str, position: int) -> Value:
        section = self._sections[position]
        lifetime = "job" if section == JOB else "step"
        factor = self._factor(position)
        value = b.input(carried_name(module, position), self._nodes[position].shape, lifetime, max(section, 0))
        return b.headroom(b.affine(value, factor), factor) if factor > 1 else value

    def _factor(self, position: int) -> float:
        """A value that is scaled down to fit in f16 also travels scaled down, by this factor."""
        return min(self._headroom[position], MOST_HEADROOM)


_blocks: WeakKeyDictionary[Graph, BlockAnalysis] = WeakKeyDictionary()


def blocks_of(graph: Graph) -> BlockAnalysis:
    if graph not in _blocks:
        _blocks[graph] = BlockAnalysis(graph)
    return _blocks[graph]


def block_range_graph(whole: Blueprint, module: str, start: int, stop: int) -> Graph:
    return blocks_of(graph_of(whole)).part(module, start, stop)
