"""Sequence parallel, or `--split tokens`: cuts a transformer's graph along its tokens, with the same result.

A worker computes its own rows, and the workers send each other their keys and values (an all-gather). They may send
each block's input instead, which is half as large, and then every worker computes all keys and values from it. A worker
may also compute its rows in several *chunks*, so that one chunk travels while it works on the next.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sdnet.planning.token_rows import (
    Extent,
    PieceWriter,
    TokenRows,
    ValueForm,
    needed_forms,
    rounds_its_input,
    row_runs,
)
from sdnet.runs import Blueprint, graph_of
from sdnet_proto import ops
from sdnet_proto.graph import Graph, Value
from sdnet_proto.program import OutputPart, Program
from sdnet_proto.transformer_ops import Receive, Send

# Within a round, a worker first completes what it has received, then works towards sending, and then does the rest.
_RECEIVED, _URGENT, _OTHER = range(3)


class ExchangeRound(NamedTuple):
    """The work from one exchange to the next, summed over all workers."""

    repeated_flops: int  # which every worker spends on the values that it has received
    lead_flops: int  # the divided work before the first value can be sent
    flops: int  # all the divided work
    elements: int  # how many are sent
    packable_elements: int  # those of them that may travel in 8 bits


class TokenAnalysis:
    """Records which values of a graph are sent and in what order the rest are computed, whatever the shares are."""

    def __init__(self, graph: Graph, sends_inputs: bool) -> None:
        self._rows = rows = TokenRows(graph)
        self._outputs = graph.outputs
        wanted = [(position, Extent.ALL) for position in graph.outputs.values()]
        plain = needed_forms(wanted, rows.reads)
        self.worth_cutting = rows.is_worth_cutting(plain)
        exchanged = [position for position, extent in plain if extent == Extent.ALL and rows.is_exchanged(position)]

        self._recomputed: set[int] = set()  # from the rows that were received
        self.packable: set[int] = set()
        self._choose_what_travels(exchanged, sends_inputs)
        forms = needed_forms(wanted, self._reads)
        self._sent = list(dict.fromkeys(form[0] for form in forms if self._is_gathered(form)))
        self._order, self._ranks = self._ordered(forms)
        self.rounds = [self._round(list(own)) for _, own in groupby(self._order, lambda form: self._ranks[form][0])]

    def _projection(self, position: int) -> list[int]:
        """Return the nodes from a key or a value back to the product that made it, and then that product's input.

        The list is empty if the value is not made so.
        """
        rows = self._rows
        chain = [position]
        while chain[-1] in rows.layouts and not isinstance(op := rows.nodes[chain[-1]].op, ops.Rows | ops.Attention):
            changing = [source for source in rows.nodes[chain[-1]].inputs if rows.changes[source]]
            if len(changing) != 1:
                break
            chain += changing
            if isinstance(op, ops.Conv2d):
                return chain
        return []

    def _choose_what_travels(self, exchanged: Sequence[int], sends_inputs: bool) -> None:
        nodes = self._rows.nodes
        by_input = defaultdict(list)
        for chain in filter(None, map(self._projection, exchanged)):
            by_input[chain[-1]].append(chain)
        for source, chains in by_input.items():
            rounding = [chain for chain in chains if rounds_its_input(nodes[chain[-2]])]
            is_smaller = nodes[source].shape.size < sum(nodes[chain[0]].shape.size for chain in chains)
            if sends_inputs and is_smaller and source in self._rows.layouts:
                self._recomputed.update(position for chain in chains for position in chain[:-1])
                self.packable.update([source] if rounding == chains else [])
            else:
                self.packable.update(chain[0] for chain in rounding)

    def _is_gathered(self, form: ValueForm) -> bool:
        """Whether the form is put together from the pieces of all workers."""
        position, extent = form
        if position in self._recomputed or extent == Extent.OWN:
            return False
        return extent == Extent.BAND or self._rows.is_exchanged(position)

    def _reads(self, form: ValueForm) -> list[ValueForm]:
        position, extent = form
        if self._is_gathered(form):
            return [(position, Extent.OWN)]
        if extent == Extent.ALL and position in self._recomputed:
            return [(position, Extent.BAND)]
        return self._rows.reads(form)

    def _ordered(self, forms: Sequence[ValueForm]) -> tuple[list[ValueForm], dict[ValueForm, tuple[int, int]]]:
        """Order the values so that sending overlaps computing. Each also gets its round, and its rank within that."""
        levels: dict[ValueForm, int] = {}
        for form in forms:
            levels[form] = max(map(levels.__getitem__, self._reads(form)), default=0) + self._is_gathered(form)
        urgency = {(position, Extent.OWN): index for index, position in enumerate(self._sent)}
        for form in reversed(forms):
            for read in self._reads(form) if form in urgency else ():
                if levels[read] == levels[form]:
                    urgency[read] = min(urgency[form], urgency.get(read, len(forms)))
        ranks = {
            form: (levels[form], _RECEIVED if form[1] == Extent.BAND else _URGENT if form in urgency else _OTHER)
            for form in forms
        }
        places = {form: 0 if form[1] == Extent.BAND else urgency.get(form, 0) for form in forms}
        return sorted(forms, key=lambda form: (ranks[form], places[form])), ranks

    def _round(self, forms: Sequence[ValueForm]) -> ExchangeRound:
        rows = self._rows
        own = [position for position, extent in forms if extent == Extent.OWN]
        done = list(accumulate((rows.flops[position] for position in own), initial=0))
        sent = [position for position in own if position in self._sent]
        repeated = (position for position, extent in forms if extent == Extent.BAND and position in self._recomputed)
        return ExchangeRound(
            repeated_flops=sum(rows.flops[position] for position in repeated),
            lead_flops=done[own.index(sent[-1]) + 1] if sent else done[-1],
            flops=done[-1],
            elements=sum(rows.nodes[position].shape.size for position in sent),
            packable_elements=sum(rows.nodes[position].shape.size for position in sent if position in self.packable),
        )

    def workers(self, shares: Sequence[int], chunks: int = 1) -> list[int]:
        """Return the workers that get any rows. The first always takes part, since it gives the outputs."""
        layouts = {self._rows.layouts[position] for position in self._sent}
        pieces = {piece for layout in layouts for piece, _, _ in row_runs(layout, [*shares] * chunks)}
        return sorted({0, *(piece % len(shares) for piece in pieces)})

    def packable_outputs(self, share: Graph) -> list[str]:
        return [name for name in share.sent if int(name.partition("/")[0]) in self.packable]

    def share(self, shares: Sequence[int], worker: int, chunks: int = 1) -> Graph:
        """Build one worker's graph."""
        writer = _ShareWriter(self._rows, shares, worker, chunks)
        b = writer.builder
        outputs = {}
        for _, group in groupby(self._order, self._ranks.__getitem__):
            forms = list(group)
            for chunk in range(chunks):
                for form in forms:
                    if chunk and form[1] == Extent.ALL:
                        continue
                    b.module = self._rows.nodes[form[0]].module
                    value = writer.made[form, chunk] = self._write(writer, form, chunk)
                    if value and form[1] == Extent.OWN and form[0] in self._sent:
                        outputs[_exchange_name(form[0], writer.own_piece(chunk))] = b.apply(Send(), value)

        if worker == 0:
            for name, position in self._outputs.items():
                value = writer.made[(position, Extent.ALL), 0]
                assert value
                outputs[name] = value
        return _pruned(b.finish(**outputs))

    def _write(self, writer: _ShareWriter, form: ValueForm, chunk: int) -> Value | None:
        position, extent = form
        if self._is_gathered(form):
            return writer.gathered(position, writer.pieces(extent, chunk))
        if extent == Extent.ALL and position in self._recomputed:
            return writer.joined_bands(position)
        inputs = [writer.made[read, 0 if read[1] == Extent.ALL else chunk] for read in self._reads(form)]
        if extent == Extent.ALL:
            node = self._rows.nodes[position]
            return writer.builder.apply(node.op, *filter(None, inputs), weights=node.weights)
        return writer.computed(form, writer.pieces(extent, chunk), inputs)


def _exchange_name(position: int, piece: int) -> str:
    return f"{position}/{piece}"


class _ShareWriter(PieceWriter):
    """The pieces are numbered chunk by chunk, so that the same chunk of all workers is one band of each sequence."""

    def __init__(self, rows: TokenRows, shares: Sequence[int], worker: int, chunks: int) -> None:
        super().__init__(rows, [*shares] * chunks)
        self.made: dict[tuple[ValueForm, int], Value | None] = {}  # by chunk. It is None where there are no rows.
        self._received: dict[str, Value] = {}
        self._workers = len(shares)
        self._worker = worker

    def own_piece(self, chunk: int) -> int:
        return chunk * self._workers + self._worker

    def pieces(self, extent: Extent, chunk: int) -> range:
        if extent == Extent.OWN:
            return range(self.own_piece(chunk), self.own_piece(chunk) + 1)
        if extent == Extent.BAND:
            return range(chunk * self._workers, (chunk + 1) * self._workers)
        return range(len(self._shares))

    def gathered(self, position: int, pieces: range) -> Value | None:
        """Return these pieces of a value, from this worker's rows and those that it receives from the others."""
        layout = self._rows.layouts[position]
        runs = [(piece, stop - start) for piece, start, stop in self.runs(layout) if piece in pieces]
        counts: Counter[int] = Counter()
        for piece, count in runs:
            counts[piece] += count
        return self._interleaved({piece: self._piece(position, piece, rows) for piece, rows in counts.items()}, runs)

    def _piece(self, position: int, piece: int, rows: int) -> Value | None:
        chunk, worker = divmod(piece, self._workers)
        if worker == self._worker:
            return self.made[(position, Extent.OWN), chunk]
        name = _exchange_name(position, piece)
        if name not in self._received:
            shape = self._rows.nodes[position].shape._replace(h=rows)
            self._received[name] = self.builder.apply(Receive(name, tuple(shape)))
        return self._received[name]

    def joined_bands(self, position: int) -> Value | None:
        runs = [
            (piece // self._workers, stop - start) for piece, start, stop in self.runs(self._rows.layouts[position])
        ]
        merged = [(chunk, sum(count for _, count in own)) for chunk, own in groupby(runs, lambda run: run[0])]
        return self._interleaved({chunk: self.made[(position, Extent.BAND), chunk] for chunk, _ in merged}, merged)

    def _interleaved(self, sources: dict[int, Value | None], runs: Sequence[tuple[int, int]]) -> Value | None:
        """Stack so many of the next rows of a source, for each run."""
        present = [source for source in sources.values() if source]
        if len(present) < 2:
            return next(iter(present), None)
        used = dict.fromkeys(sources, 0)
        parts = []
        for key, count in runs:
            source = sources[key]
            assert source
            parts.append(self.builder.rows(source, used[key], count))
            used[key] += count
        return self.builder.stack(*parts)


def _pruned(graph: Graph) -> Graph:
    """Remove the nodes that no output needs, so that only the first worker is sent what the results depend on."""
    program = Program(graph.nodes, {name: [OutputPart(position)] for name, position in graph.outputs.items()}).pruned()
    return Graph(tuple(program.nodes), {name: part.position for name, [part] in program.outputs.items()})


_tokens: WeakKeyDictionary[Graph, dict[bool, TokenAnalysis]] = WeakKeyDictionary()


def tokens_of(graph: Graph, sends_inputs: bool = False) -> TokenAnalysis:
    known = _tokens.setdefault(graph, {})
    if sends_inputs not in known:
        known[sends_inputs] = TokenAnalysis(graph, sends_inputs)
    return known[sends_inputs]


def token_share_graph(whole: Blueprint, shares: tuple[int, ...], worker: int, sends_inputs: bool, chunks: int) -> Graph:
    return tokens_of(graph_of(whole), sends_inputs).share(shares, worker, chunks)
