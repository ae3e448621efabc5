"""Cuts a graph between its blocks. A weight goes to the part that reads it, and later parts get what they need."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

from sdnet.runs import Blueprint, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Value, per_step
from sdnet_proto.headroom import headroom_of

MOST_HEADROOM = 256.0  # that `with_headroom` takes up for free


def carried_name(module: str, position: int) -> str:
    return f"{module}.{position}"


def is_carried(name: str, module: str) -> bool:
    return name.startswith(f"{module}.")


class Blocks:
    """Which block computes each value of a graph, and which read it. It must not keep the graph alive."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = graph.nodes, graph.outputs
        self.count = max(len(graph.blocks), 1)
        self._home = [bisect(graph.blocks[1:], position) for position in range(len(graph.nodes))]
        self._changes, self._headroom = per_step(graph.nodes), headroom_of(graph)

        # Inputs, and what is only copied or scaled from them, are made again wherever they are read.
        of_inputs: list[bool] = []
        for node in graph.nodes:
            light = not node.weights and not graph.node_flops(node)
            of_inputs.append(light and all(of_inputs[source] for source in node.inputs))
        self._remade = [
            each or isinstance(node.op, ops.Repeat) for each, node in zip(of_inputs, graph.nodes, strict=True)
        ]

        self._readers: dict[int, set[int]] = {position: {self._home[position]} for position in graph.outputs.values()}
        for position in reversed(range(len(graph.nodes))):
            if position in self._readers:
                blocks = self._readers[position] if self._remade[position] else {self._home[position]}
                for source in graph.nodes[position].inputs:
                    self._readers.setdefault(source, set()).update(blocks)
        self._crossing = [
            (position, self._home[position], readers)
            for position, readers in sorted(self._readers.items())
            if not self._remade[position] and max(readers) > self._home[position]
        ]
        late = (at for at in self._readers if isinstance(op := graph.nodes[at].op, ops.Input) and op.lifetime == "late")
        self._fed = {block for position in late for block in self._readers[position]}

    def taken(self, start: int, stop: int) -> list[int]:
        """The values that these blocks need from earlier ones."""
        own = set(range(start, stop))
        return [position for position, home, readers in self._crossing if home < start and readers & own]

    def given(self, start: int, stop: int) -> list[int]:
        """The values that later blocks need from these."""
        return [position for position, home, readers in self._crossing if start <= home < stop <= max(readers)]

    def crossing(self) -> list[int]:
        """How many elements would travel, for a cut before each block and after the last."""
        return [self.elements(self.given(0, stop)) for stop in range(self.count + 1)]

    def results(self, start: int, stop: int) -> dict[str, int]:
        return {name: position for name, position in self._outputs.items() if start <= self._home[position] < stop}

    def is_fed(self, start: int, stop: int) -> bool:
        """Whether these blocks read a late input."""
        return any(start <= block < stop for block in self._fed)

    @cached_property
    def stored(self) -> list[dict[str, int]]:
        """For each block, the bytes of its tensors by digest."""
        found: list[dict[str, int]] = [{} for _ in range(self.count)]
        for position in self._readers:
            leaves = (leaf for weight in self._nodes[position].weights for leaf in weight.leaves())
            found[self._home[position]] |= {leaf.digest: leaf.stored_bytes for leaf in leaves}
        return found

    def elements(self, positions: Sequence[int]) -> int:
        return sum(self._nodes[position].shape.size for position in positions)

    def part(self, module: str, start: int, stop: int) -> Graph:
        b, values, own = Builder(""), dict[int, Value](), set(range(start, stop))
        taken, given = set(self.taken(start, stop)), self.given(start, stop)
        for position, node in enumerate(self._nodes):
            b.module = node.module
            if position in taken:
                values[position] = self._take(b, module, position)
            elif position not in self._readers:
                continue
            elif self._readers[position] & own if self._remade[position] else self._home[position] in own:
                op = node.op
                if isinstance(op, ops.Input) and op.lifetime == "late":  # a part that waited would hold its device
                    op = ops.Input(op.name, op.dims)
                values[position] = b.apply(op, *map(values.__getitem__, node.inputs), weights=node.weights)

        outputs = {name: values[position] for name, position in self.results(start, stop).items()}
        for position in given:
            value, factor = values[position], self._factor(position)
            outputs[carried_name(module, position)] = b.affine(value, 1 / factor) if factor > 1 else value
        return b.finish(**outputs)

    def _take(self, b: Builder, module: str, position: int) -> Value:
        lifetime, factor = "step" if self._changes[position] else "job", self._factor(position)
        value = b.input(carried_name(module, position), self._nodes[position].shape, lifetime)
        return b.headroom(b.affine(value, factor), factor) if factor > 1 else value

    def _factor(self, position: int) -> float:
        """A value that is held scaled down in f16 travels so too."""
        return min(self._headroom[position], MOST_HEADROOM)


_blocks: WeakKeyDictionary[Graph, Blocks] = WeakKeyDictionary()


def blocks_of(graph: Graph) -> Blocks:
    if graph not in _blocks:
        _blocks[graph] = Blocks(graph)
    return _blocks[graph]


def layer_part(whole: Blueprint, module: str, start: int, stop: int) -> Graph:
    return blocks_of(graph_of(whole)).part(module, start, stop)
