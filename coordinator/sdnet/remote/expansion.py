"""For workers too old to keep GGUF's types. They are sent such weights in f16, as their own coordinator would."""

from __future__ import annotations

from dataclasses import replace

from sdnet.files.digests import to_weights
from sdnet.files.tensors import Encoding, Tensor
from sdnet_proto.graph import Graph
from sdnet_proto.quants import BLOCK_TYPES, QUANTS
from sdnet_proto.weights import FileSpan, Weight

EXPANDABLE = frozenset(f"dtype:{name}" for name in BLOCK_TYPES)


def expanded(graph: Graph) -> Graph:
    tensors = {}
    for leaf in {leaf for weight in graph.weights for leaf in weight.leaves() if leaf.dtype in BLOCK_TYPES}:
        assert isinstance(leaf.location, FileSpan)
        encoding = Encoding(leaf.dtype.upper(), QUANTS[leaf.dtype].nbytes, QUANTS[leaf.dtype].values)
        tensors[leaf] = Tensor(leaf.location.path, encoding, leaf.shape, leaf.location.offset, target="f16")
    made = to_weights(tensors)

    def rebuilt(weight: Weight) -> Weight:
        if weight not in made:
            dtype = "" if weight.dtype in BLOCK_TYPES else weight.dtype  # of a random one
            made[weight] = replace(weight, dtype=dtype, operands=tuple(map(rebuilt, weight.operands)))
        return made[weight]

    return Graph(tuple(replace(node, weights=tuple(map(rebuilt, node.weights))) for node in graph.nodes), graph.outputs)
