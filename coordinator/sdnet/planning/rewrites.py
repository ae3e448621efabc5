"""Builds one graph from several runs, or from one guidance half of them. No network has to know that it is cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from sdnet.runs import Run, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value
from sdnet_proto.ops import Shape


def joined(runs: Sequence[Run], halved: bool, late: Iterable[tuple[str, Shape]] = ()) -> Graph:
    """Runs that feed each other are connected, and the outputs of the rest are summed.

    `late` has the shapes of what other workers feed these runs.
    """
    joiner = _Joiner(runs, halved, dict(late))
    return joiner.builder.finish(**joiner.outputs_for(runs[0].feeds))


def _add(x: Value, term: Value) -> Value:
    """A term that is one vector is added at every position."""
    return x + term if term.shape[1:] == x.shape[1:] else x.builder.shift(x, term)


def _total(terms: Iterable[Value]) -> Value:
    return reduce(_add, sorted(terms, key=lambda term: -term.shape.pixels))


def _late_name(node: Node) -> str | None:
    return node.op.name if isinstance(node.op, ops.Input) and node.op.lifetime == "late" else None


class _Joiner:
    def __init__(self, runs: Sequence[Run], halved: bool, late: dict[str, Shape]) -> None:
        self.builder = Builder("")
        self._runs, self._halved, self._late = runs, halved, late
        self._inputs: dict[str, Value] = {}

    def outputs_for(self, module: str) -> dict[str, Value]:
        """Copies the runs that feed `module`, and sums their outputs by name."""
        terms: dict[str, list[Value]] = {}
        for run in self._runs:
            if run.feeds == module:
                for name, value in self._copy_run(run).items():
                    terms.setdefault(name, []).append(value)
        return {name: _total(each) for name, each in terms.items()}

    def _copy_run(self, run: Run) -> dict[str, Value]:
        graph, values = graph_of(run.blueprint), dict[int, Value]()
        nodes = graph.nodes
        # Where a late input is added to a value: the position of that value, and the input.
        additions = {
            position: (node.inputs[0], nodes[node.inputs[1]])
            for position, node in enumerate(nodes)
            if isinstance(node.op, ops.Add)
            and _late_name(nodes[node.inputs[1]])
            and not _late_name(nodes[node.inputs[0]])
        }
        local: dict[str, Value] | None = None
        added_early: dict[int, Value] = {}
        for position, node in enumerate(nodes):
            for _ in range(graph.blocks.count(position)):
                self.builder.begin_block()
            if _late_name(node):
                continue
            if local is None and any(_late_name(nodes[source]) for source in node.inputs):
                # The feeding runs come as late as they can, and what they give is added at once, which frees it.
                local = self.outputs_for(run.module)
                for at, (target, fed) in additions.items():
                    if target in values and (term := local.get(_late_name(fed) or "")):
                        added_early[at] = _add(values[target], term)
            self.builder.module = node.module
            if position in additions:
                target, fed = additions[position]
                terms = self._terms(fed, local or {})
                start, terms = (
                    (added_early[position], terms[1:]) if position in added_early else (values[target], terms)
                )
                values[position] = reduce(_add, terms, start)
            else:
                inputs = [values.get(i) or _total(self._terms(nodes[i], local or {})) for i in node.inputs]
                values[position] = self._copy_node(node, inputs)
        return {name: values[position] for name, position in graph.outputs.items()}

    def _terms(self, fed: Node, local: dict[str, Value]) -> list[Value]:
        """What a late input is the sum of: the value from this graph's runs, then that from other workers."""
        name = _late_name(fed) or ""
        terms = [local[name]] if name in local else []
        if name in self._late:
            terms.append(self._input(name, self._late[name], "late"))
        return terms or [self._copy_node(fed, [])]

    def _input(self, name: str, shape: Shape, lifetime: str) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self.builder.input(name, shape, lifetime)
        return self._inputs[name]

    def _copy_node(self, node: Node, inputs: list[Value]) -> Value:
        b, op = self.builder, node.op
        if isinstance(op, ops.Input):
            return self._input(op.name, node.shape._replace(n=1) if self._halved else node.shape, op.lifetime)
        if isinstance(op, ops.Repeat):
            return inputs[0] if self._halved else b.repeat(inputs[0], op.times)
        if len(inputs) > 1 and not op.rule([x.shape for x in inputs], [weight.shape for weight in node.weights]):
            inputs = b.same_batch(*inputs)  # the halves have fed a batch of two where the run expects one
        return b.apply(op, *inputs, weights=node.weights)
