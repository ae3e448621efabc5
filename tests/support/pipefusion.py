"""PipeFusion as its paper states it, on a network's own graph, and a random transformer to try it on."""

import numpy as np
import torch

from sdnet.networks.layers import as_grid, as_sequence, packed, unpacked
from sdnet.planning.token_rows import TokenRows, row_runs
from sdnet_proto.evaluate import evaluate
from sdnet_proto.graph import Builder
from sdnet_proto.ops import Attention
from support.random_graphs import weight
from support.torch_oracle import apply


def random_dit(seed, width=8):
    """A latent with or without packing, text that is changed or only read, and any batch."""
    rng, b = np.random.default_rng(seed), Builder("unet")
    batch, packs, tokens = int(rng.integers(1, 3)), rng.random() < 0.5, int(rng.integers(1, 9))
    rows, columns = 2 * int(rng.integers(2, 7)), 2 * int(rng.integers(1, 4))

    def linear(x, channels=width):
        return b.linear(x, weight(rng, channels, x.shape.c))

    def block(x, others):
        h = b.ada_norm(x, 1e-6, time)
        k, v = (b.stack(linear(h), *map(linear, others)) for _ in "kv")
        return b.gated_add(x, linear(b.headroom(b.attention(linear(h), k, v, 2), 4)), linear(time))

    latent = b.input("latent", (1, rows, columns, 4))
    x = linear(as_sequence(packed(latent, by_channel=False) if packs else latent))
    count = x.shape.h
    time, text = linear(b.input("time", (1, 1, 1, 4))), linear(b.input("text", (batch, tokens, 1, 4), "job"))
    for _ in range(rng.integers(1, 3)):
        b.begin_block()
        x = block(x, [text])
    x = b.stack(text, x)
    for _ in range(rng.integers(1, 3)):
        b.begin_block()
        x = block(x, [])
    y = as_grid(linear(b.rows(x, tokens, count), 16 if packs else 4), columns // 2 if packs else columns)
    return b.finish(y=unpacked(y, by_channel=False) if packs else y)


class PipeFusion:
    """For each patch it computes the whole graph, but lets only that patch's rows into the keys and values."""

    def __init__(self, graph, patches):
        self._graph, self._patches, self._old = graph, patches, {}
        self._rows = TokenRows(graph, from_inputs=True)

    def exact(self, inputs):
        return self._run(inputs, None)

    def stale(self, inputs):
        results = [self._run(inputs, patch) for patch in range(self._patches)]
        runs = row_runs(self._rows.layout(self._graph.outputs["y"]), [1] * self._patches)
        return np.concatenate([results[patch][:, start:stop] for patch, start, stop in runs], 1)

    def _run(self, inputs, patch):
        values = []
        for position, node in enumerate(self._graph.nodes):
            given = [values[source] for source in node.inputs]
            if isinstance(node.op, Attention):
                given[1:3] = (self._mixed((position, at), node.inputs[at], given[at], patch) for at in (1, 2))
            weights = [torch.tensor(evaluate(each).floats()) for each in node.weights]
            values.append(apply(node.op, given, weights) if given else torch.tensor(inputs[node.op.name]))
        return values[self._graph.outputs["y"]].numpy()

    def _mixed(self, key, source, new, patch):
        if patch is None:
            self._old[key] = new.clone()
        for piece, start, stop in row_runs(self._rows.layout(source), [1] * self._patches):
            if piece == patch:
                self._old[key][:, start:stop] = new[:, start:stop]
        return self._old[key]
