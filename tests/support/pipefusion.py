"""PipeFusion as its paper states it, on a network's own graph, beside sdnet's rewrite of that graph."""

from itertools import count, pairwise

import numpy as np
import torch

from sdnet.networks.layers import as_grid, as_sequence, packed, unpacked
from sdnet.planning.parts import blueprint_of, cut, in_patches
from sdnet.planning.patch_parallel import in_patch, patches_of
from sdnet.planning.splits import PATCHES, ModuleSplit
from sdnet.planning.token_rows import TokenRows, row_runs
from sdnet.runs import Phase, PhaseKind, Run, graph_of
from sdnet_proto.encoding import decode_graph, encode_graph
from sdnet_proto.evaluate import evaluate, local_bytes
from sdnet_proto.graph import Builder
from sdnet_proto.ops import Attention, visible_keys
from sdnet_proto.state import Turn
from support.random_graphs import inputs_for, weight
from support.small_graphs import F32
from support.torch_oracle import apply, relative_error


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
    cells = x.shape.h
    time, text = linear(b.input("time", (1, 1, 1, 4))), linear(b.input("text", (batch, tokens, 1, 4), "job"))
    for _ in range(rng.integers(1, 3)):
        b.begin_block()
        x = block(x, [text])
    x = b.stack(text, x)
    for _ in range(rng.integers(1, 3)):
        b.begin_block()
        x = block(x, [])
    y = as_grid(linear(b.rows(x, tokens, cells), 16 if packs else 4), columns // 2 if packs else columns)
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


class InPatches:
    """Runs the parts in turn on one engine, as their workers would."""

    def __init__(self, engine, blueprint, patches, shares=(1,)):
        phase = in_patches(Phase(PhaseKind.SAMPLING, (Run("unet", blueprint),)), patches)
        parts = cut(phase, {"unet": ModuleSplit("abc"[: len(shares)], PATCHES, shares)})
        self.graphs = [graph_of(blueprint_of(part)) for part in parts]
        self.rows = patches_of(graph_of(blueprint)).latent_rows(phase.patches)
        self.engine, self.turns, self.values = engine, pairwise(count()), {}

    def run(self, section, inputs, job="job"):
        follows, number = next(self.turns)
        self.values |= inputs
        for graph in self.graphs:
            self.values |= self.engine.run(graph, local_bytes, F32, self.values, job, Turn(section, number, follows))
        return self.values[in_patch("y", section - 1) if section else "y"]

    def patch(self, patch, inputs):
        own = inputs | {"latent": inputs["latent"][:, self.rows[patch]]}
        return self.run(patch + 1, {in_patch(name, patch): value for name, value in own.items()})

    def stale(self, inputs):
        return np.concatenate([self.patch(patch, inputs) for patch in range(len(self.rows))], 1)


def assert_is_pipefusion(engine, blueprint, patches, shares=(1,), steps=3, tolerance=1e-4):
    """Three steps reach the timed runs and the replay."""
    graph = graph_of(blueprint)
    ours = InPatches(engine, blueprint, patches, shares)
    paper = PipeFusion(graph, len(ours.rows))
    assert all(decode_graph(encode_graph(each, F32))[0].key == each.key for each in ours.graphs)
    job = {name: value for name, value in inputs_for(graph).items() if graph.inputs[name].lifetime == "job"}
    job |= {name: visible_keys(np.full(value.shape[:2], 20)) for name, value in job.items() if "visible" in name}
    first = inputs_for(graph) | job
    assert relative_error(ours.run(0, first), paper.exact(first)) < tolerance
    for step in range(steps):
        inputs = inputs_for(graph, step + 1) | job
        result = ours.stale(inputs)
        assert relative_error(result, paper.stale(inputs)) < tolerance
    assert relative_error(result, PipeFusion(graph, 1).exact(inputs)) > 10 * tolerance
