"""A static graph of operations, and the builder that networks are written with."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from sdnet_proto import ops, transformer_ops
from sdnet_proto.errors import GraphError
from sdnet_proto.ops import DEFAULT_ROUNDING, WIRE_OPS, Op, Rounding, Shape
from sdnet_proto.state import JOB, Recall, Store
from sdnet_proto.transformer_ops import Receive, Send
from sdnet_proto.weights import Weight

MAX_NODES = 50_000
MAX_INPUTS = 8  # of one node
MAX_SECTIONS = 17
MAX_LOWERED_NODES = 90_000
MAX_BATCH = 256
MAX_SIDE = 1 << 15
MAX_TOKENS = 1 << 16
MAX_CHANNELS = 1 << 16


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[int, ...]  # positions of earlier nodes
    weights: tuple[Weight, ...]
    shape: Shape
    module: str = ""  # the network that it belongs to, such as "vae"; one graph may hold several


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order that they run. Constructing a graph checks every shape in it."""

    nodes: tuple[Node, ...]
    outputs: Mapping[str, int]
    blocks: tuple[int, ...] = ()  # where the network's blocks begin; workers are not told

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_NODES:
            raise GraphError(f"a graph may have {MAX_NODES} nodes, not {len(self.nodes)}")
        for position, node in enumerate(self.nodes):
            self._check(position, node)
        if len(self.inputs) != sum(_is_given(node.op) for node in self.nodes):
            raise GraphError("two inputs have the same name")
        if not self.outputs or not all(0 <= position < len(self.nodes) for position in self.outputs.values()):
            raise GraphError("a graph's outputs must be some of its nodes")
        self._check_state()

    def _check(self, position: int, node: Node) -> None:
        if WIRE_OPS.get(type(node.op).__name__) is not type(node.op):
            raise GraphError(f"{node.op} is not an operation of the protocol")
        if not all(0 <= source < position for source in node.inputs):
            raise GraphError(f"node {position} reads a node that does not come before it")
        if any(isinstance(self.nodes[source].op, Send | Store | ops.Pixels) for source in node.inputs):
            raise GraphError(f"node {position} reads a value that is sent, stored or turned into pixels")
        shape = node.op.shape([self.nodes[i].shape for i in node.inputs], [w.shape for w in node.weights])
        if shape != node.shape:
            raise GraphError(f"node {position} has the shape {tuple(shape)}, not {tuple(node.shape)}")
        side = MAX_TOKENS if shape.w == 1 else MAX_SIDE
        if shape.n > MAX_BATCH or max(shape.h, shape.w) > side or shape.c > MAX_CHANNELS:
            raise GraphError(f"the shape {tuple(shape)} is beyond the protocol's limits")

    def _check_state(self) -> None:
        """No run may read memory that section 0 has not written, or write outside of it."""
        sections = self.sections
        if self.section_count > MAX_SECTIONS:
            raise GraphError(f"a graph may have {MAX_SECTIONS} sections, not {self.section_count}")
        if any(isinstance(self.nodes[position].op, Store) for position in self.outputs.values()):
            raise GraphError("a value that is stored cannot be an output")
        stored: set[tuple[int, str, int]] = set()
        recalled: set[tuple[int, str]] = set()
        lowered = len(self.nodes)  # A worker makes a node of each slot that is recalled.
        for node, section in zip(self.nodes, sections, strict=True):
            op = node.op
            if section > 0 and any(sections[source] not in (JOB, section) for source in node.inputs):
                raise GraphError("a node reads a value of another section")
            if isinstance(op, Store):
                is_repeated = (section, op.name, op.row) in stored or (section, op.name) in recalled
                if section == JOB or is_repeated or self.slots.get(op.name, {}).get(op.row) != node.shape:
                    raise GraphError(f"a store does not suit the state {op.name!r}")
                stored.add((section, op.name, op.row))
            elif isinstance(op, Recall):
                slots = self.slots.get(op.name, {})
                lowered += len(slots)
                if lowered > MAX_LOWERED_NODES:
                    raise GraphError("the graph recalls too many slots", field="patches", remedy="use fewer patches")
                tops = list(accumulate((shape.h for shape in slots.values()), initial=0))
                if tops[:-1] != list(slots) or {shape._replace(h=tops[-1]) for shape in slots.values()} != {node.shape}:
                    raise GraphError(f"section 0 does not store the state {op.name!r} that is recalled")
                recalled.add((section, op.name))

    @cached_property
    def sections(self) -> list[int]:
        return sections_of(self.nodes)

    @cached_property
    def section_count(self) -> int:
        return max([0, *self.sections]) + 1

    @cached_property
    def slots(self) -> dict[str, dict[int, Shape]]:
        """For each state, the shapes of the pieces that it is stored in, by their rising first rows."""
        stores = [
            (node.op.name, node.op.row, node.shape)
            for node, section in zip(self.nodes, self.sections, strict=True)
            if isinstance(node.op, Store) and section == 0
        ]
        slots: dict[str, dict[int, Shape]] = {}
        for name, row, shape in sorted(stores):
            slots.setdefault(name, {})[row] = shape
        return slots

    @cached_property
    def inputs(self) -> dict[str, ops.Input]:
        return {node.op.name: node.op for node in self.nodes if isinstance(node.op, ops.Input) and _is_given(node.op)}

    def inputs_of(self, section: int) -> dict[str, ops.Input]:
        """The inputs of the section, and those of the job."""
        return {name: op for name, op in self.inputs.items() if op.section == section or op.lifetime == "job"}

    def outputs_of(self, section: int) -> list[str]:
        """The outputs that a run of the section gives. Those that the job computes come with section 0."""
        return [name for name, position in self.outputs.items() if max(self.sections[position], 0) == section]

    @cached_property
    def output_shapes(self) -> dict[str, Shape]:
        return {name: self.nodes[position].shape for name, position in self.outputs.items()}

    @cached_property
    def sent(self) -> frozenset[str]:
        """The outputs that leave during the run."""
        return self._outputs_by(Send)

    @cached_property
    def pixels(self) -> frozenset[str]:
        """The outputs that come as bytes."""
        return self._outputs_by(ops.Pixels)

    def _outputs_by(self, kind: type[Op]) -> frozenset[str]:
        return frozenset(name for name, position in self.outputs.items() if isinstance(self.nodes[position].op, kind))

    def with_pixels(self, name: str) -> Graph:
        """The same graph, with this output turned into bytes on the device."""
        source = self.nodes[self.outputs[name]]
        node = Node(ops.Pixels(), (self.outputs[name],), (), source.shape, source.module)
        return Graph((*self.nodes, node), {**self.outputs, name: len(self.nodes)}, self.blocks)

    @cached_property
    def received(self) -> frozenset[str]:
        """The inputs that its peers send during the run."""
        return frozenset(name for name, op in self.inputs.items() if isinstance(op, Receive))

    @cached_property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.module for node in self.nodes))

    @cached_property
    def stored(self) -> dict[str, Weight]:
        """The tensors that a worker must hold, by digest."""
        return {leaf.digest: leaf for node in self.nodes for weight in node.weights for leaf in weight.leaves()}

    @cached_property
    def stored_bytes(self) -> int:
        return sum(weight.stored_bytes for weight in self.stored.values())

    @cached_property
    def weights(self) -> frozenset[Weight]:
        return frozenset(weight for node in self.nodes for weight in node.weights)

    @cached_property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    def node_flops(self, node: Node) -> int:
        return node.op.flops([self.nodes[i].shape for i in node.inputs], [w.shape for w in node.weights], node.shape)

    @cached_property
    def flops(self) -> int:
        return sum(map(self.node_flops, self.nodes))

    @cached_property
    def key(self) -> str:
        """A hash that is equal for graphs that compute the same result from the same weights."""
        nodes = [(node.op, node.inputs, [w.key for w in node.weights], node.module) for node in self.nodes]
        return hashlib.sha256(repr((nodes, sorted(self.outputs.items()))).encode()).hexdigest()


def module_title(module: str) -> str:
    """What a message calls a module. Every family's denoiser is the module `unet`, even where it is a transformer."""
    return "denoiser" if module == "unet" else module


def _is_given(op: Op) -> bool:
    return isinstance(op, ops.Input) and not isinstance(op, Recall)


def sections_of(nodes: Sequence[Node]) -> list[int]:
    """For each node, the section that computes it. That is JOB for a node that runs once a job."""
    sections: list[int] = []
    for node in nodes:
        if isinstance(node.op, ops.Input):
            sections.append(JOB if node.op.lifetime == "job" else node.op.section)
        else:
            sections.append(max((sections[source] for source in node.inputs), default=JOB))
    return sections


def per_step(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether it changes from step to step. The others run once a job."""
    return [section != JOB for section in sections_of(nodes)]


@dataclass(frozen=True)
class Value:
    position: int
    shape: Shape
    builder: Builder = field(repr=False)

    def __add__(self, other: Value) -> Value:
        return self.builder.apply(ops.Add(), *self.builder.same_batch(self, other))


class Builder:
    """Builds a graph node by node.

    Where a batch of one meets a larger batch it is repeated, so the work before that point is done only once.
    """

    def __init__(self, module: str) -> None:
        self.module = module  # of the nodes that are added next
        self._nodes: list[Node] = []
        self._repeats: dict[tuple[int, int], Value] = {}
        self._blocks: list[int] = []

    def begin_block(self) -> None:
        """Marks a place where the network may be cut between two workers.

        The nodes before the first mark belong to the first block.
        """
        self._blocks.append(len(self._nodes))

    def apply(self, op: Op, *inputs: Value, weights: Sequence[Weight] = ()) -> Value:
        shape = op.shape([value.shape for value in inputs], [weight.shape for weight in weights])
        self._nodes.append(Node(op, tuple(value.position for value in inputs), tuple(weights), shape, self.module))
        return Value(len(self._nodes) - 1, shape, self)

    def finish(self, **outputs: Value) -> Graph:
        positions = {name: value.position for name, value in outputs.items()}
        return Graph(tuple(self._nodes), positions, tuple(self._blocks))

    def input(self, name: str, shape: Sequence[int], lifetime: str = "step", section: int = 0) -> Value:
        return self.apply(ops.Input(name, tuple(shape), lifetime, section))

    def repeat(self, x: Value, batch: int) -> Value:
        if x.shape.n == batch:
            return x
        if (x.position, batch) not in self._repeats:
            self._repeats[x.position, batch] = self.apply(ops.Repeat(batch), x)
        return self._repeats[x.position, batch]

    def same_batch(self, *values: Value) -> list[Value]:
        batch = max(value.shape.n for value in values)
        return [self.repeat(value, batch) for value in values]

    def conv2d(
        self,
        x: Value,
        weight: Weight,
        bias: Weight | None = None,
        stride: int = 1,
        padding: Sequence[int] = (),
        rounding: Rounding = DEFAULT_ROUNDING,
    ) -> Value:
        """The input is padded by half the kernel, unless `padding` gives the top, left, bottom and right."""
        op = ops.Conv2d(stride, tuple(padding) or (weight.shape[-1] // 2,) * 4, *rounding)
        return self.apply(op, x, weights=[weight] if bias is None else [weight, bias])

    def linear(
        self, x: Value, weight: Weight, bias: Weight | None = None, rounding: Rounding = DEFAULT_ROUNDING
    ) -> Value:
        """The weight is (out, in) or (out, in, 1, 1)."""
        return self.conv2d(x, weight.reshape(*weight.shape[:2], 1, 1), bias, rounding=rounding)

    def group_norm(self, x: Value, gain: Weight, bias: Weight, groups: int, epsilon: float) -> Value:
        return self.apply(ops.GroupNorm(groups, epsilon), x, weights=[gain, bias])

    def layer_norm(self, x: Value, gain: Weight, bias: Weight, epsilon: float = 1e-5) -> Value:
        return self.apply(ops.LayerNorm(epsilon), x, weights=[gain, bias])

    def attention(
        self, q: Value, k: Value, v: Value, heads: int, causal: bool = False, visible: Value | None = None
    ) -> Value:
        """`visible` limits the keys that are seen. Its values come from `ops.visible_keys`."""
        inputs = [q, k, v] if visible is None else [q, k, v, visible]
        return self.apply(ops.Attention(heads, causal, visible is not None), *self.same_batch(*inputs))

    def activation(self, x: Value, kind: str) -> Value:
        return self.apply(ops.Activation(kind), x)

    def geglu(self, x: Value) -> Value:
        return self.apply(ops.Geglu(), x)

    def affine(self, x: Value, factor: float, offset: float = 0.0) -> Value:
        return self.apply(ops.Affine(float(factor), float(offset)), x)

    def slice(self, x: Value, start: int, count: int) -> Value:
        return self.apply(ops.Slice(start, count), x)

    def upsample(self, x: Value, rows: int | None = None, columns: int | None = None) -> Value:
        return self.apply(ops.Upsample(rows or 2 * x.shape.h, columns or 2 * x.shape.w), x)

    def shift(self, x: Value, vector: Value) -> Value:
        return self.apply(ops.Shift(), self.repeat(x, max(x.shape.n, vector.shape.n)), vector)

    def scale(self, x: Value, factor: Value) -> Value:
        return self.apply(ops.Scale(), x, factor)

    def concat(self, a: Value, b: Value) -> Value:
        return self.apply(ops.Concat(), *self.same_batch(a, b))

    def rows(self, x: Value, start: int, count: int) -> Value:
        return x if (start, count) == (0, x.shape.h) else self.apply(ops.Rows(start, count), x)

    def stack(self, *parts: Value) -> Value:
        """Joins the parts along their rows, which in a sequence are its tokens."""
        if len(parts) > MAX_INPUTS:
            return self.stack(self.stack(*parts[:MAX_INPUTS]), *parts[MAX_INPUTS:])
        op = ops.Rows(0, sum(part.shape.h for part in parts))
        return self.apply(op, *self.same_batch(*parts)) if len(parts) > 1 else parts[0]

    def _first_repeated(self, x: Value, *others: Value) -> list[Value]:
        """Repeats only x, for an operation whose other inputs may keep a batch of one."""
        return [self.repeat(x, max(value.shape.n for value in (x, *others))), *others]

    def ada_norm(
        self, x: Value, epsilon: float, *modulation: Value, centred: bool = False, gain: Weight | None = None
    ) -> Value:
        """`modulation` is the scale, and then the shift."""
        op = transformer_ops.AdaNorm(epsilon, centred)
        return self.apply(op, *self._first_repeated(x, *modulation), weights=[gain] if gain else [])

    def rotary(self, x: Value, table: Value, gain: Weight | None, epsilon: float, halves: bool = False) -> Value:
        op = transformer_ops.Rotary(epsilon, halves)
        return self.apply(op, *self._first_repeated(x, table), weights=[gain] if gain else [])

    def swiglu(self, gate: Value, value: Value) -> Value:
        return self.apply(transformer_ops.Glu(), gate, value)

    def glu(self, gate: Value, value: Value) -> Value:
        return self.apply(transformer_ops.Glu(swish=False), gate, value)

    def gated_add(self, x: Value, y: Value, gate: Value) -> Value:
        return self.apply(transformer_ops.GatedAdd(), *self.same_batch(self._first_repeated(x, gate)[0], y), gate)

    def headroom(self, x: Value, factor: float) -> Value:
        return self.apply(transformer_ops.Headroom(float(factor)), x)
