"""Turns a graph's operations into the fewer, larger ones that back ends run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sdnet_proto import ops, weights
from sdnet_proto.factoring import factored
from sdnet_proto.fused import FUSED_ACTIVATIONS, FusedAttention, FusedConv, FusedGroupNorm, JoinedSwiGlu
from sdnet_proto.graph import Graph, Node, per_step, sections_of
from sdnet_proto.headroom import is_marked, with_headroom
from sdnet_proto.program import Feed, OutputPart, Program, ProgramWriter
from sdnet_proto.state import STATE, Recall, SlotWrite, Store, slot_name
from sdnet_proto.transformer_ops import Glu

MAX_MERGED_WEIGHTS = 1 << 25  # The limit exists because merging copies the weights on the host.


def fuse(graph: Graph, stretch: int = 0) -> Program:
    """Folds upsampling, shifts, activations and residuals into the convolution or norm beside them.

    `stretch` is the headroom for f16, as `with_headroom` takes it.
    """
    outputs = {}
    for name, position in graph.outputs.items():
        is_only_marked = name in graph.sent or name in graph.pixels
        source = graph.nodes[position].inputs[0] if is_only_marked else position
        outputs[name] = [OutputPart(source, sent=name in graph.sent)]
    program = factored(Program(graph.nodes, outputs).pruned())
    if is_marked(graph):
        program = with_headroom(program, stretch)
    if graph.slots:
        program = _with_slots(program, graph.slots)
    uses = _count_uses(program)
    changes = per_step(program.nodes)
    nodes: list[Node] = []
    for position, node in enumerate(program.nodes):
        # Absorbing a node of the job into one of the step would repeat its work at every step.
        private = [i for i in node.inputs if uses[i] == 1 and changes[i] == changes[position]]
        absorbed = (_absorb(node, nodes[source], source) for source in sorted(private, reverse=True))
        nodes.append(next(filter(None, absorbed), None) or _alone(node, nodes))
    return Program(nodes, program.outputs).pruned()


def _with_slots(program: Program, slots: Mapping[str, Mapping[int, ops.Shape]]) -> Program:
    """Turns each store into a copy to its slot, and each recall into a stack of its state's slots."""
    writer = ProgramWriter()
    moved: list[int] = []
    written: dict[tuple[int, str], int] = {}  # by section and slot
    stacked: dict[int, list[int]] = {}  # the slots of each recall

    def slots_of(op: Recall, module: str) -> Iterator[int]:
        for row, shape in slots[op.name].items():
            slot = slot_name(op.name, row)
            if (op.section, slot) in written:
                yield written[op.section, slot]
            else:
                yield writer.add(Node(Feed(slot, shape, STATE, op.section), (), (), shape, module))

    for position, (node, section) in enumerate(zip(program.nodes, sections_of(program.nodes), strict=True)):
        op = node.op
        inputs = tuple(moved[source] for source in node.inputs)
        if isinstance(op, Store):
            slot = slot_name(op.name, op.row)
            written[section, slot] = len(writer.nodes)
            op = SlotWrite(op.start, op.count, slot)
        elif isinstance(op, Recall):
            stacked[position] = list(slots_of(op, node.module))
            inputs = tuple(stacked[position])
            op = ops.Rows(0, node.shape.h)
        elif isinstance(op, ops.Rows):  # It reads the slots themselves, which saves a copy of all keys.
            inputs = tuple(each for source in node.inputs for each in stacked.get(source, [moved[source]]))
        moved.append(writer.add(replace(node, op=op, inputs=inputs)))
    return Program(writer.nodes, program.outputs_at(moved)).pruned()


def _alone(node: Node, earlier: list[Node]) -> Node:
    """The form that a back end runs of a node which no producer has absorbed."""
    match node.op:
        case ops.Input(name, dims, lifetime, section):
            return replace(node, op=Feed(name, dims, lifetime, section))
        case ops.Conv2d(stride, padding) as conv:
            op = FusedConv(stride, padding, rounding=conv.rounding)
            source = earlier[node.inputs[0]]
            if isinstance(source.op, ops.Upsample) and stride == 1:
                op = replace(op, upsample=(source.op.rows, source.op.columns))
                return replace(node, op=op, inputs=source.inputs)
            return replace(node, op=op)
        case ops.GroupNorm(groups, epsilon):
            return replace(node, op=FusedGroupNorm(groups, epsilon))
        case ops.Attention(heads, causal):
            return replace(node, op=FusedAttention(heads, causal, node.shape.c))
    return node


def _absorb(node: Node, producer: Node, source: int) -> Node | None:
    """The node that does the work of both `producer` and `node`, if there is one. `producer` is at `source`."""
    op: ops.Op
    match node.op, producer.op:
        case ops.Activation("silu"), FusedGroupNorm(activation="") as norm:
            op = replace(norm, activation="silu")
        case ops.Shift(), FusedConv(shift_start=None, activation="", residual=False) as conv:
            if node.inputs[0] != source:
                return None
            op = replace(conv, shift_start=0)
        case ops.Activation(kind), FusedConv(activation="", residual=False) as conv if kind in FUSED_ACTIVATIONS:
            op = replace(conv, activation=kind)
        case ops.Affine(factor, 0.0), Glu(own, swish):
            op = Glu(own * factor, swish)
        case ops.Geglu(), FusedConv(shift_start=None, activation="", residual=False) as conv if _is_linear(producer):
            op = replace(conv, activation="geglu")
        case ops.Add(), FusedConv(residual=False) as conv if conv.activation != "geglu":
            op = replace(conv, residual=True)
        case _:
            return None
    others = tuple(i for i in node.inputs if i != source)
    return replace(producer, op=op, inputs=producer.inputs + others, shape=node.shape)


def _is_linear(node: Node) -> bool:
    op = node.op
    return isinstance(op, FusedConv) and node.weights[0].shape[-1] == op.stride == 1 and not op.upsample


def join_swiglu(program: Program) -> Program:
    """Makes each SwiGLU write straight into the concatenation that it ends. Its inputs are then held for longer."""
    nodes = list(program.nodes)
    changes = per_step(program.nodes)
    uses = _count_uses(program)
    for position, node in enumerate(program.nodes):
        if not isinstance(node.op, ops.Concat):
            continue
        front, back = node.inputs
        op = nodes[back].op
        if isinstance(op, Glu) and op.swish and uses[back] == 1 and changes[back]:
            nodes[position] = replace(node, op=JoinedSwiGlu(op.factor), inputs=(*nodes[back].inputs, front))
    return Program(nodes, program.outputs).pruned()


def _count_uses(program: Program) -> Counter[int]:
    """For each position, how many nodes and outputs read it."""
    return Counter([*program.results, *(source for node in program.nodes for source in node.inputs)])


def merge_siblings(program: Program, max_elements: int) -> Program:
    """Merges linear layers that read the same value, such as query, key and value, or all the time projections."""
    groups = {group[0]: group for group in _sibling_groups(program, max_elements)}
    writer = ProgramWriter()
    moved: dict[int, int] = {}
    starts: dict[int, int] = {}
    for position, node in enumerate(program.nodes):
        if position in moved:
            continue
        inputs = tuple(moved[source] for source in node.inputs)
        if position in groups:
            members = [program.nodes[member] for member in groups[position]]
            joined = [weights.concat(list(parts)) for parts in zip(*(m.weights for m in members), strict=True)]
            merged = writer.apply(node.op, inputs, node.module, joined)
            start = 0
            for member in groups[position]:
                moved[member] = merged
                starts[member] = start
                start += program.nodes[member].shape.c
            continue
        op = node.op
        if isinstance(op, FusedAttention):
            op = replace(op, starts=tuple(starts.get(source, 0) for source in node.inputs[:3]))
        elif isinstance(op, FusedConv) and op.shift_start is not None:
            op = replace(op, shift_start=starts.get(node.inputs[1], 0))
        moved[position] = writer.add(replace(node, op=op, inputs=inputs))
    return Program(writer.nodes, program.outputs_at(moved))


def _sibling_groups(program: Program, max_elements: int) -> Iterator[list[int]]:
    """The positions of the linear layers that can be merged. Their readers must be able to read a range of channels."""
    read_whole = program.results
    for node in program.nodes:
        sliced = _inputs_read_from_any_channel(node)
        read_whole.update(source for slot, source in enumerate(node.inputs) if slot not in sliced)
    siblings = defaultdict(list)
    for position, (node, changes) in enumerate(zip(program.nodes, per_step(program.nodes), strict=True)):
        if not changes or position in read_whole or not isinstance(node.op, FusedConv):
            continue
        if node.op == FusedConv() and _is_linear(node):
            alike = node.inputs[0], len(node.weights), node.module, node.weights[0].quant, node.op.rounding
            siblings[alike].append(position)
    for group in siblings.values():
        members = [program.nodes[position] for position in group]
        values = sum(member.shape.size for member in members)
        parameters = sum(member.weights[0].size for member in members)
        # A formula may have only so many terms, and each LoRA adds a few to every member.
        terms = sum(weight.terms for member in members for weight in member.weights)
        fits = values <= max_elements and parameters <= min(max_elements, MAX_MERGED_WEIGHTS)
        if len(group) > 1 and fits and terms < weights.MAX_TERMS // 2:
            yield group


def _inputs_read_from_any_channel(node: Node) -> tuple[int, ...]:
    if isinstance(node.op, FusedAttention):
        return 0, 1, 2
    if isinstance(node.op, FusedConv) and node.op.shift_start is not None:
        return (1,)
    return ()
