"""Joins the runs that share a worker, such as a denoiser and its ControlNets, into one graph."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import reduce

from sdnet.planning.pipeline_parallel import late_input_name
from sdnet.runs import Blueprint, Run, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Builder, Graph, Node, Value
from sdnet_proto.ops import Shape

_Copy = Iterator[tuple[str, Value]]  # It copies a run's nodes, and pauses after each output.


def join_runs(runs: Sequence[Run], halved: bool, late: Iterable[tuple[str, Shape]] = ()) -> Graph:
    """Build one graph from several runs, or with `halved` from one guidance half of them.

    Runs that feed each other are connected, and the outputs of the rest are summed. `late` has the shapes of what other
    workers feed these runs.
    """
    joiner = _RunJoiner(runs, halved, dict(late))
    return joiner.builder.finish(**joiner.feeding(runs[0].feeds).finished())


def as_one_run(runs: tuple[Run, ...]) -> Run:
    """Return a run of the first one's module that does the work of all."""
    return runs[0]._replace(blueprint=Blueprint(join_runs, (runs, False))) if len(runs) > 1 else runs[0]


def _add(x: Value, term: Value) -> Value:
    """A term that is one vector is added at every position."""
    return x + term if term.shape[1:] == x.shape[1:] else x.builder.shift(x, term)


def _total(terms: Iterable[Value]) -> Value:
    return reduce(_add, sorted(terms, key=lambda term: -term.shape.pixels))


def _computation(node: Node, inputs: Sequence[Value]) -> Hashable:
    return node.op, tuple(value.position for value in inputs), node.weights


class _Feeders:
    """The runs that feed one module. To save memory, each is copied only as far as its outputs are needed yet."""

    def __init__(self, copies: Sequence[tuple[Collection[str], _Copy]]) -> None:
        self._copies = [(names, copy, dict[str, Value]()) for names, copy in copies]
        self._waiting = dict.fromkeys(name for names, _ in copies for name in names)

    def up_to(self, wanted: Collection[str]) -> dict[str, Value]:
        """Copy the runs as far as these outputs. Return the sum of each output that has become complete."""
        for names, copy, made in self._copies:
            while any(name in names and name not in made for name in wanted):
                made.update([next(copy)])
        sums = {}
        for name in list(self._waiting):
            if all(name in made for names, _, made in self._copies if name in names):
                sums[name] = _total(made[name] for _, _, made in self._copies if name in made)
                del self._waiting[name]
        return sums

    def finished(self) -> dict[str, Value]:
        for _, copy, made in self._copies:
            made.update(copy)
        return self.up_to(())


class _RunJoiner:
    def __init__(self, runs: Sequence[Run], halved: bool, late: dict[str, Shape]) -> None:
        self.builder = Builder("")
        self._runs = runs
        self._halved = halved
        self._late = late
        self._inputs: dict[str, Value] = {}
        self._computed: dict[Hashable, tuple[Run, Value]] = {}

    def feeding(self, module: str) -> _Feeders:
        runs = (run for run in self._runs if run.feeds == module)
        return _Feeders([(graph_of(run.blueprint).outputs, self._copy_run(run)) for run in runs])

    def _copy_run(self, run: Run) -> _Copy:
        graph = graph_of(run.blueprint)
        nodes = graph.nodes
        values: dict[int, Value] = {}
        # For each node that adds a late input to a value, this has the position of that value, and the input.
        additions = {
            position: (node.inputs[0], nodes[node.inputs[1]])
            for position, node in enumerate(nodes)
            if isinstance(node.op, ops.Add)
            and late_input_name(nodes[node.inputs[1]])
            and not late_input_name(nodes[node.inputs[0]])
        }
        feeders = self.feeding(run.module)
        local: dict[str, Value] = {}
        added_early: dict[int, Value] = {}
        for position, node in enumerate(nodes):
            if not self._made_by_another(run, node, values):
                for _ in range(graph.blocks.count(position)):
                    self.builder.begin_block()
            if late_input_name(node):
                continue
            if wanted := [name for source in node.inputs if (name := late_input_name(nodes[source]))]:
                sums = feeders.up_to(wanted)
                local |= sums
                for at, (target, fed) in additions.items():  # Adding at once frees the memory of these terms.
                    if target in values and (term := sums.get(late_input_name(fed))):
                        added_early[at] = _add(values[target], term)
            self.builder.module = node.module
            if position in additions:
                target, fed = additions[position]
                terms = self._terms(fed, local)
                if position in added_early:
                    values[position] = reduce(_add, terms[1:], added_early[position])
                else:
                    values[position] = reduce(_add, terms, values[target])
            elif shared := self._made_by_another(run, node, values):
                values[position] = shared
            else:
                inputs = [values.get(i) or _total(self._terms(nodes[i], local)) for i in node.inputs]
                values[position] = self._copy_node(node, inputs)
                self._computed.setdefault(_computation(node, inputs), (run, values[position]))
            yield from ((name, values[position]) for name, at in graph.outputs.items() if at == position)

    def _made_by_another(self, run: Run, node: Node, values: dict[int, Value]) -> Value | None:
        """Return the node's value if another run computes the same, as a transformer's ControlNet repeats its start."""
        if run is self._runs[0] or not all(source in values for source in node.inputs):
            return None
        maker, value = self._computed.get(_computation(node, [values[source] for source in node.inputs]), (run, None))
        return None if maker is run else value

    def _terms(self, fed: Node, local: dict[str, Value]) -> list[Value]:
        """Return the terms of a late input: the value from this graph's runs, and then the one from other workers."""
        name = late_input_name(fed)
        terms = [local[name]] if name in local else []
        if name in self._late:
            terms.append(self._input(name, self._late[name], "late"))
        return terms or [self._copy_node(fed, [])]

    def _input(self, name: str, shape: Shape, lifetime: str) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self.builder.input(name, shape, lifetime)
        return self._inputs[name]

    def _copy_node(self, node: Node, inputs: list[Value]) -> Value:
        b = self.builder
        op = node.op
        if isinstance(op, ops.Input):
            return self._input(op.name, node.shape._replace(n=1) if self._halved else node.shape, op.lifetime)
        if isinstance(op, ops.Repeat):
            return inputs[0] if self._halved else b.repeat(inputs[0], op.times)
        if len(inputs) > 1 and not op.rule([x.shape for x in inputs], [weight.shape for weight in node.weights]):
            inputs = b.same_batch(*inputs)  # Two guidance halves have fed a batch of two where the run expects one.
        return b.apply(op, *inputs, weights=node.weights)
