"""No two live blocks overlap and no buffer passes the limit, for any graph and limit."""

import re
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdnet.families import Prompts
from sdnet.families.sd.synthetic import synthetic_model
from sdnet.runs import graph_of
from sdnet_kernels.backend import ALIGNMENT, tensor_bytes
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine.fitting import Fitter
from sdnet_kernels.engine.plan import ArenaBlock, plan_arena
from sdnet_proto.errors import DoesNotFit
from sdnet_proto.fusion import fuse
from sdnet_proto.program import value_dtype
from sdnet_proto.sizes import GIB, MIB
from support.random_graphs import random_graph


@pytest.fixture(scope="module")
def opencl():
    return open_backend("opencl")


def fitter(backend, graph, dtype, limit):
    return Fitter(fuse(graph), "graph", dtype, limit, lambda task, module: list(backend.variants(task)))


@given(
    st.lists(st.tuples(st.integers(1, 4096), st.integers(0, 30), st.integers(0, 10)), max_size=40), st.integers(16, 64)
)
def test_live_blocks_never_overlap(drawn, units):
    blocks = [ArenaBlock(size, first, first + span) for size, first, span in drawn]
    arena = plan_arena(blocks, units * ALIGNMENT)
    assert all(size <= units * ALIGNMENT for size in arena.chunks)
    placed = list(zip(blocks, arena.addresses, strict=True))
    assert all(at.offset % ALIGNMENT == 0 and at.offset + b.nbytes <= arena.chunks[at.chunk] for b, at in placed)
    for (a, at_a), (b, at_b) in combinations(placed, 2):
        if at_a.chunk == at_b.chunk and a.first <= b.last and b.first <= a.last:
            assert at_a.offset + a.nbytes <= at_b.offset or at_b.offset + b.nbytes <= at_a.offset


def replay(plan):
    """Run a job and two steps on paper: every read must find what was last written there for it."""
    written = {}

    def write(block, nbytes, content):
        chunk, start = plan.arena.addresses[block]
        assert start + nbytes <= plan.arena.chunks[chunk]
        for other, (c, s, e, _) in list(written.items()):
            if c == chunk and s < start + nbytes and start < e:
                del written[other]
        written[block] = chunk, start, start + nbytes, content

    nodes = plan.program.nodes
    steps = range(plan.first_step, len(nodes))
    for phase in (range(plan.first_step), steps, steps):
        for position in phase:
            node, kernel = nodes[position], plan.kernels.get(position)
            streams = {entry: plan.streams.get((position, entry)) for entry in kernel.entries} if kernel else {}
            for entry, stream in streams.items():
                assert bool(stream) != (entry in plan.resident)
                if stream and stream.stores:
                    write(stream.block, entry.layout.nbytes, entry)
            if position in plan.scratch:
                write(plan.scratch[position], kernel.scratch_bytes, "scratch")
            write(position, tensor_bytes(node.shape, value_dtype(node, plan.dtype)), "value")
            assert all(source in written for source in node.inputs)
            assert all(written[stream.block][3] == entry for entry, stream in streams.items() if stream)
            assert position not in plan.scratch or plan.scratch[position] in written
    assert all(position in written for position in plan.program.results)


@given(st.integers(0, 10**6), st.integers(5, 12), st.floats(0.3, 1.0), st.sampled_from(["f16", "f32"]))
def test_any_graph_fits_any_limit_or_is_refused(opencl, seed, limit_bits, share, dtype):
    graph, limit = random_graph(seed, length=6), ALIGNMENT << limit_bits
    budget = int(share * fitter(opencl, graph, dtype, GIB).fit(GIB).nbytes)
    try:
        plan = fitter(opencl, graph, dtype, limit).fit(budget)
    except DoesNotFit as refusal:
        assert refusal.needed > refusal.available
    else:
        assert plan.nbytes <= budget
        assert max([*plan.arena.chunks, *(entry.layout.nbytes for entry in plan.resident)]) <= limit
        replay(plan)


def decoder(side):
    return graph_of(synthetic_model().latent.decoding(side // 8, side // 8).blueprint)


def test_the_full_size_decode_is_planned_in_400_mib(opencl):
    plan = fitter(opencl, decoder(512), "f16", GIB).fit(4 * GIB)
    assert plan.working_bytes <= 400 * MIB and not plan.measures


@pytest.mark.parametrize(("side", "dtype", "limit"), [(512, "f32", 64 * MIB), (2048, "f16", GIB)])
def test_large_decodes_are_planned_in_bands(opencl, side, dtype, limit):
    plan = fitter(opencl, decoder(side), dtype, limit).fit(16 * GIB)
    assert max(plan.arena.chunks) <= limit and "bands" in plan.measures[0]
    replay(plan)


@pytest.mark.parametrize("quant", ["q4_0", "q8_0", "f8e4m3", "i8"])
def test_stable_diffusion_rounds_to_8_bits_only_in_the_transformer_blocks_of_a_coarse_unet(opencl, quant):
    model = synthetic_model("sd15", quant)
    [run] = model.step(model.parse(Prompts("", "")), 16, 16, {})
    plan = replace(fitter(opencl, graph_of(run.blueprint), "f16", GIB), rounds=True).fit(16 * GIB)
    names = {weight: name for name, weight in model.unet.weights.items()}
    kernels = [kernel for kernel in plan.kernels.values() if kernel.task.precision.may_round]
    rounded = {names[term] for kernel in kernels for term in kernel.entries[0].weight.walk() if term in names}
    in_blocks = r"attentions.*(attn1\.to_|attn2\.to_(q|out)|\.ff\.|proj_in|proj_out).*weight"
    assert rounded == {name for name in model.unet.weights if quant == "q4_0" and re.search(in_blocks, name)}
