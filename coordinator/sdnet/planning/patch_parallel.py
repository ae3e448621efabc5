"""PipeFusion (Wang et al. 2024), or `--split patches`: rewrites a transformer's graph to run one patch at a time.

A patch is a band of the latent's rows, with its share of the text and of any references. The rewritten graph has state
(see sdnet_proto/state.py). Section 0 is an exact step, which stores all keys and values. Each further section computes
one patch, replaces that patch's keys and values, and attends to the others' as it finds them. The patches run in their
order, so those before it are of this step and those after it are of the last.

The graph keeps its blocks, and `pipeline_parallel` cuts it between them like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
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
from sdnet_proto.state import Recall, Store


def in_patch(name: str, patch: int) -> str:
    """Return the name that an input or an output has in one patch's section."""
    return f"{name}@{patch}"


class PatchAnalysis:
    """Records what a patch computes and what is kept between steps, whatever the number of patches."""

    def __init__(self, graph: Graph) -> None:
        self._rows = rows = TokenRows(graph, from_inputs=True)
        self._outputs = graph.outputs
        self._blocks = graph.blocks
        latents = {each: layout for each, layout in rows.layouts.items() if not graph.nodes[each].inputs}
        # A patch of the result must be the same rows as the patch of the latent that the next step makes of it.
        self._layout, *others = {*latents.values(), *map(rows.layout, graph.outputs.values())}
        is_divided = bool(latents) and not others and all(each in rows.layouts for each in graph.outputs.values())
        wanted = [(position, Extent.OWN) for position in graph.outputs.values()] if is_divided else []
        self._forms = needed_forms(wanted, rows.reads)
        self.worth_cutting = rows.is_worth_cutting(self._forms)
        self._kept = {each for each, extent in self._forms if extent == Extent.ALL and rows.is_exchanged(each)}
        products = [each for each, node in enumerate(graph.nodes) if isinstance(node.op, ops.Conv2d)]
        rounded_flops = sum(rows.flops[each] for each in products if rounds_its_input(graph.nodes[each]))
        # Activations may travel in 8 bits where most products round them to that anyway.
        self.is_packable = 2 * rounded_flops > sum(rows.flops[each] for each in products)

    @property
    def most_patches(self) -> int:
        return self._layout[0].length // self._layout[0].unit

    def latent_rows(self, patches: int) -> list[slice]:
        """Return each patch's rows of the latent and of the result."""
        return [slice(start, stop) for _, start, stop in row_runs(self._layout, [1] * patches)]

    def state_elements(self, start: int, stop: int) -> int:
        """Return how many values these blocks keep between steps."""
        starts = [0, *self._blocks[1:], len(self._rows.nodes)]
        return sum(self._rows.nodes[each].shape.size for each in self._kept if starts[start] <= each < starts[stop])

    def graph(self, patches: int) -> Graph:
        writer = _PatchWriter(self._rows, patches)
        forms = set(self._forms)
        needed = {position for position, _ in forms}
        for position in range(len(self._rows.nodes)):
            for _ in range(self._blocks.count(position)):
                writer.begin_block()
            if position in needed:
                writer.write(position, [extent for extent in Extent if (position, extent) in forms])

        outputs = {}
        for name, position in self._outputs.items():
            outputs[name] = writer.exact[position]
            for patch in range(patches):
                value = writer.read((position, Extent.OWN), patch)
                assert value
                outputs[in_patch(name, patch)] = value
        return writer.builder.finish(**outputs)


class _PatchWriter(PieceWriter):
    """Writes each node of the graph for the exact step and for every patch, so that the blocks stay in one piece."""

    def __init__(self, rows: TokenRows, patches: int) -> None:
        super().__init__(rows, [1] * patches)
        self.exact: dict[int, Value] = {}  # with the job's values, which all sections share
        self._made: dict[tuple[ValueForm, int], Value | None] = {}  # by patch
        self._recalled: dict[tuple[int, int], Value] = {}  # undivided values in this block, by position and patch
        self._block = 0

    def begin_block(self) -> None:
        self.builder.begin_block()
        self._block += 1
        self._recalled = {}

    def write(self, position: int, extents: Sequence[Extent]) -> None:
        rows = self._rows
        node = rows.nodes[position]
        self.builder.module = node.module
        self.exact[position] = self.builder.apply(
            node.op, *map(self.exact.__getitem__, node.inputs), weights=node.weights
        )
        if not rows.changes[position]:
            return
        # What depends on the time alone is the same for all patches, so only the first computes it.
        for patch in range(len(self._shares) if position in rows.layouts else 1):
            for extent in extents:
                self._made[(position, extent), patch] = self._in_patch((position, extent), patch)

    def read(self, form: ValueForm, patch: int) -> Value | None:
        position = form[0]
        if not self._rows.changes[position]:
            return self.exact[position]
        if patch and position not in self._rows.layouts:
            return self._from_first_patch(position, patch)
        return self._made[form, patch]

    def _in_patch(self, form: ValueForm, patch: int) -> Value | None:
        position, extent = form
        node = self._rows.nodes[position]
        if extent == Extent.ALL and self._rows.is_exchanged(position):
            return self._with_old_rows(position, patch)
        if isinstance(node.op, ops.Input):
            rows = sum(stop - start for start, stop in self.spans(self._rows.layout(position), [patch]))
            return self.builder.input(in_patch(node.op.name, patch), node.shape._replace(h=rows), section=patch + 1)
        inputs = [self.read(each, patch) for each in self._rows.reads(form)]
        if extent == Extent.OWN:
            return self.computed(form, [patch], inputs)
        return self.builder.apply(node.op, *filter(None, inputs), weights=node.weights)

    def _with_old_rows(self, position: int, patch: int) -> Value:
        """Store the patch's rows of keys or values, and return all rows."""
        b = self.builder
        name = str(position)
        own = self._made[(position, Extent.OWN), patch]
        done = 0
        for start, stop in self.spans(self._rows.layouts[position], [patch]):
            assert own
            b.apply(Store(name, start, start, stop - start), self.exact[position])
            b.apply(Store(name, start, done, stop - start), own)
            done += stop - start
        return b.apply(Recall(name, tuple(self._rows.nodes[position].shape), section=patch + 1))

    def _from_first_patch(self, position: int, patch: int) -> Value:
        """Each block stores such a value for itself, since the block before it may be on another worker."""
        b = self.builder
        name = f"{position}.{self._block}"
        shape = self._rows.nodes[position].shape
        if not any((position, other) in self._recalled for other in range(len(self._shares))):
            first = self._made[(position, Extent.ALL), 0]
            assert first
            b.apply(Store(name, 0, 0, shape.h), self.exact[position])
            b.apply(Store(name, 0, 0, shape.h), first)
        if (position, patch) not in self._recalled:
            self._recalled[position, patch] = b.apply(Recall(name, tuple(shape), section=patch + 1))
        return self._recalled[position, patch]


_patches: WeakKeyDictionary[Graph, PatchAnalysis] = WeakKeyDictionary()


def patches_of(graph: Graph) -> PatchAnalysis:
    if graph not in _patches:
        _patches[graph] = PatchAnalysis(graph)
    return _patches[graph]


def patched_graph(whole: Blueprint, patches: int) -> Graph:
    return patches_of(graph_of(whole)).graph(patches)
