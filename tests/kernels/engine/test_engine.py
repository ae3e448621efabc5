"""Graphs on real devices, under limits and budgets."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from sdnet_kernels.backend import Launch, WeightStore
from sdnet_kernels.devices import list_devices, open_backend
from sdnet_kernels.engine import Engine
from sdnet_kernels.engine.budget import HostLedger
from sdnet_kernels.pytorch.native.products import can_build
from sdnet_kernels.pytorch.views import view
from sdnet_kernels.selftest import self_test
from sdnet_proto.errors import Cancelled, DoesNotFit, GraphError
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.graph import Builder, Graph
from sdnet_proto.ops import Rounding
from sdnet_proto.reports import LoadOptions
from sdnet_proto.sizes import KIB, MIB
from sdnet_proto.weights import random
from support.faults import Listener
from support.random_graphs import inputs_for, random_graph, small_unet, weight
from support.torch_oracle import relative_error, run_graph

F32 = LoadOptions("f32")


def assert_right(engine, graph, options=F32, tolerance=1e-4, runs=3):
    """Three runs reach the timed runs and the replay."""
    for seed in range(runs):
        inputs = inputs_for(graph, seed)
        outputs = engine.run(graph, local_bytes, options, inputs, job=seed)
        for name, expected in run_graph(graph, inputs).items():
            assert relative_error(outputs[name], expected) < tolerance


@pytest.mark.parametrize("seed", range(4))
def test_any_graph_matches_torch(backend, seed):
    assert_right(Engine(backend), random_graph(seed), tolerance=1e-3)


def test_a_new_peak_forgets_the_largest_buffer_of_earlier_work(backend):
    engine, earlier = Engine(backend), small_unet(side=20)
    assert_right(engine, earlier, runs=1)
    engine.release(earlier, F32)
    engine.trim()
    assert engine.memory().largest_buffer_bytes > 0
    engine.reset_peak()
    assert engine.memory().largest_buffer_bytes == 0


def test_bands_and_split_weights_give_the_same_result(backend):
    engine, graph = Engine(backend, max_alloc=32 * KIB), small_unet(side=20)
    assert_right(engine, graph)
    assert engine.memory().largest_buffer_bytes <= 32 * KIB
    assert "computed in bands" in " ".join(engine.load(graph, local_bytes, F32).measures)


def test_each_smaller_budget_is_kept_by_a_costlier_measure(backend):
    graph, seen = small_unet(channels=64, blocks=6), []
    full = Engine(backend).load(graph, local_bytes, F32)
    budget = full.weight_bytes + full.working_bytes
    with pytest.raises(DoesNotFit, match=r"the denoiser needs .*, but there is"):
        while True:
            engine = Engine(backend, max_memory=budget + backend.overhead_bytes)
            report = engine.load(graph, local_bytes, F32)
            assert_right(engine, graph, runs=2)
            assert engine.memory().predicted_peak_bytes <= budget + backend.overhead_bytes
            seen += report.measures
            engine.close()
            assert engine.memory().held_bytes == 0
            budget = (report.weight_bytes + report.working_bytes) * 7 // 8
    assert any("in turn" in measure for measure in seen) and any("streamed" in measure for measure in seen)


def with_weights(graph, change):
    return Graph(tuple(replace(node, weights=tuple(map(change, node.weights))) for node in graph.nodes), graph.outputs)


def test_a_streamed_lora_is_merged_once(monkeypatch):
    from sdnet_kernels.engine import streaming

    backend, graph = open_backend("opencl"), with_weights(small_unet(channels=64, side=8), lambda w: w.scale(0.5))
    engine = Engine(backend, max_memory=400 * KIB + backend.overhead_bytes)
    assert engine.load(graph, local_bytes, F32).streamed_bytes
    assert_right(engine, graph, runs=1)
    monkeypatch.setattr(streaming, "evaluate", None)
    assert_right(engine, graph)


class Copier(WeightStore):
    """Each copy lands at the first or at the last moment that a card's could."""

    def __init__(self, nbytes, early):
        self.bytes, self.early, self.pending, self.copies = torch.zeros(nbytes, dtype=torch.uint8), early, [], 0

    def keep(self, start, region):
        self.bytes[start : start + region.nbytes] = view(region, "u8", [region.nbytes])

    def land(self):
        for start, region in self.pending:
            view(region, "u8", [region.nbytes]).copy_(self.bytes[start : start + region.nbytes])
        self.copies, self.pending = self.copies + len(self.pending), []

    def prefetch(self, weights):
        def run():
            self.land()
            self.pending = weights
            if self.early:
                self.land()

        return Launch(run, 0)

    def close(self):
        self.bytes = None


@pytest.mark.parametrize("early", [True, False])
def test_prefetched_weights_overwrite_nothing_and_come_in_time(early, monkeypatch):
    backend, graph, stores = open_backend("cpu"), small_unet(channels=64, side=8), []
    backend.all_variants = [each for each in backend.all_variants if not each.name.startswith("onednn")]
    backend.prefetches, backend.weight_store = True, lambda nbytes: stores.append(Copier(nbytes, early)) or stores[-1]
    engine = Engine(backend, max_memory=1200 * KIB)
    assert engine.load(graph, local_bytes, F32).streamed_bytes
    assert_right(engine, graph, runs=4)
    assert stores[-1].copies
    engine.close()
    assert all(store.bytes is None for store in stores)


@pytest.mark.skipif(not list_devices(["cuda"]), reason="only a CUDA card streams from pinned memory")
def test_a_card_streams_from_pinned_memory():
    backend, graph = open_backend("cuda"), small_unet(channels=1024, side=8)
    try:
        engine = Engine(backend, max_memory=170 * MIB)
        assert engine.load(graph, local_bytes, F32).streamed_bytes
        assert_right(engine, graph, runs=4)
    finally:
        backend.cap(backend.device.memory_bytes)  # the cap is the process's


@pytest.mark.skipif(not can_build(), reason="the C kernels need gcc, Linux and AVX2")
@pytest.mark.parametrize(
    ("quant", "marked", "dtype", "with_lora", "rounded"),
    [
        ("q4_0", "native", "auto", False, True),
        ("q4_0", "coarse", "auto", False, True),
        ("q4_0", "coarse", "auto", True, True),
        ("q4_0", "coarse", "f32", False, False),
        ("q8_0", "native", "auto", False, False),
        ("q4_0", "never", "auto", False, False),
        ("q4_0", "never", "auto", True, False),
    ],
)
def test_inputs_are_rounded_to_8_bits_only_where_the_network_and_the_types_allow(
    quant, marked, dtype, with_lora, rounded
):
    b, listener = Builder("unet"), Listener()
    matrix = random((2048, 2048), 0, 0.02, quant)
    if with_lora:
        matrix = matrix + random((2048, 4), 1, 0.02) @ random((4, 2048), 2, 0.02)
    graph = b.finish(y=b.linear(b.input("x", (1, 8, 1, 2048)), matrix, rounding=Rounding(eight_bit=marked)))
    assert_right(Engine(open_backend("cpu"), listener), graph, LoadOptions(dtype), tolerance=0.012, runs=1)
    assert any("8-bit" in text for text in listener.decisions) == rounded


def test_a_swiglu_may_write_straight_into_its_concatenation():
    backend, b, listener = open_backend("cpu"), Builder("unet"), Listener()
    x, gate, value = (b.input(name, (2, 9, 1, 24)) for name in ("x", "gate", "value"))
    graph, backend.joins_swiglu = b.finish(y=b.concat(x, b.affine(b.swiglu(gate, value), 0.5))), True
    assert_right(engine := Engine(backend, listener), graph)
    assert [each.description for each in engine.profile(graph, local_bytes, F32)] == ["joined swi glu 2x9x1x24"]


def test_idle_graphs_are_evicted_and_come_back(backend):
    first, second = small_unet(), with_weights(small_unet(), lambda w: w.scale(0.5))
    need = Engine(backend).load(second, local_bytes, F32)
    listener, budget = Listener(), (need.weight_bytes + need.working_bytes) * 11 // 10 + backend.overhead_bytes
    engine = Engine(backend, listener, max_memory=budget)
    for graph in (first, second, first):
        assert_right(engine, graph, runs=1)
        assert not engine.load(graph, local_bytes, F32).measures
    assert engine.memory().predicted_peak_bytes <= budget
    assert any("evicted" in text for text in listener.decisions)


def test_weights_serve_every_size_and_outlast_their_graph():
    engine, asked = Engine(open_backend("opencl")), []

    def source(leaf):
        asked.append(leaf)
        return local_bytes(leaf)

    engine.load(small_unet(side=16), source, F32)
    engine.release(small_unet(side=16), F32)
    count = len(asked)
    engine.load(small_unet(side=18), source, F32)
    assert len(asked) == count
    engine.release(small_unet(side=18), F32)
    engine.trim()
    assert engine.memory().held_bytes == 0


def test_memory_levels_off_over_many_sizes():
    engine, held = Engine(open_backend("cpu")), []
    for index in range(60):
        b = Builder("vae")
        engine.load(b.finish(y=b.affine(b.input("x", (1, 64, 64, 4)), index)), local_bytes, F32)
        held.append(engine.memory().held_bytes)
    assert held[30] == held[59]


def test_the_graphs_of_one_picture_do_not_push_each_other_out(monkeypatch):
    monkeypatch.setattr("sdnet_kernels.engine.residency.MAX_IDLE_WORKING_BYTES", 0)
    engine, held = Engine(open_backend("cpu")), []
    for index in range(30):
        b = Builder("vae")
        engine.load(b.finish(y=b.affine(b.input("x", (1, 64, 64, 4)), index + 2)), local_bytes, F32)
        held.append(engine.memory().held_bytes)
    assert held[9] == 10 * held[0]
    assert held[29] == 12 * held[0]


def test_memory_levels_off_over_many_loras(monkeypatch):
    monkeypatch.setattr("sdnet_kernels.engine.residency.MAX_IDLE_WEIGHTS", 4)
    engine, held = Engine(open_backend("cpu")), []
    for strength in range(10):
        b = Builder("unet")
        graph = b.finish(y=b.conv2d(b.input("x", (1, 4, 4, 8)), random((8, 8, 1, 1), 0, 1).scale(strength)))
        engine.load(graph, local_bytes, F32)
        engine.release(graph, F32)
        held.append(engine.memory().held_bytes)
    assert held[0] < held[5] == held[9]


class Watched(dict):
    def __init__(self, values, log):
        super().__init__(values)
        self.log = log

    def __getitem__(self, name):
        self.log.append(name)
        return super().__getitem__(name)


def test_job_inputs_are_read_once_and_late_ones_after_the_early_work(backend):
    rng, b, listener = np.random.default_rng(0), Builder("unet"), Listener()
    late, job, x = (b.input(name, (1, 4, 4, 8), name) for name in ("late", "job", "step"))
    early = b.activation(b.linear(x, weight(rng, 8, 8)) + b.linear(job, weight(rng, 8, 8)), "tanh")
    graph, engine = b.finish(y=early + late), Engine(backend, listener)
    inputs = inputs_for(graph)
    engine.run(graph, local_bytes, F32, inputs, job=1)
    for job, names in [(1, ["step", "work", "late", "work"]), (2, ["job", "work", "step", "work", "late", "work"])]:
        log = []
        listener.pace = lambda seconds, log=log: log[-1] == "work" or log.append("work")
        output = engine.run(graph, local_bytes, F32, Watched(inputs, log), job)["y"]
        assert log == names
        assert relative_error(output, run_graph(graph, inputs)["y"]) < 1e-5


def test_wrong_inputs_are_named():
    engine, graph = Engine(open_backend("cpu")), small_unet()
    inputs = inputs_for(graph)
    for changed, message in [
        ({"x": inputs["x"]}, "'text' was not given"),
        (inputs | {"x": inputs["x"][:1]}, "'x' has the shape"),
        (inputs | {"x": inputs["x"] * np.nan}, "not finite, in its input 'x'"),
    ]:
        with pytest.raises(GraphError, match=message):
            engine.run(graph, local_bytes, F32, changed)


@pytest.mark.parametrize("submissions", [0, 3, 10, 25])
def test_work_can_be_cancelled_between_any_submissions(backend, submissions):
    listener, graph, left = Listener(), small_unet(), iter(range(submissions))

    def pace(seconds):
        if next(left, None) is None:
            raise Cancelled

    listener.pace = pace
    engine = Engine(backend, listener)
    with pytest.raises(Cancelled):
        engine.run(graph, local_bytes, F32, inputs_for(graph), job=0)
    listener.pace = lambda seconds: None
    assert_right(engine, graph)
    engine.close()
    assert engine.memory().held_bytes == 0


def test_long_work_is_cut_into_submissions_with_the_same_result(monkeypatch):
    graph = small_unet(side=32)
    whole = Engine(open_backend("opencl")).run(graph, local_bytes, F32, inputs_for(graph))["y"]
    monkeypatch.setattr("sdnet_kernels.engine.pacing.CPU_SLICE_SECONDS", 1e-5)
    monkeypatch.setattr("sdnet_kernels.engine.pacing.GPU_SLICE_SECONDS", 1e-6)
    listener = Listener()
    engine = Engine(open_backend("opencl"), listener)
    for _ in range(3):
        listener.busy.clear()
        assert np.array_equal(engine.run(graph, local_bytes, F32, inputs_for(graph))["y"], whole)
        assert len(listener.busy) > len(graph.nodes)


def test_workers_on_a_host_see_the_claims_of_the_living(tmp_path):
    mine, other = HostLedger(tmp_path), HostLedger(tmp_path)
    claim = f"from pathlib import Path; from {HostLedger.__module__} import *; HostLedger(Path(r'{tmp_path}')).claim(7)"
    subprocess.run([sys.executable, "-c", claim], check=True)
    mine.claim(100)
    other.claim(2000)
    assert (mine.claimed_by_others(), other.claimed_by_others()) == (2000, 100)
    other.claim(0)
    assert mine.claimed_by_others() == 0


def test_a_loaded_graph_lowers_a_neighbours_budget(monkeypatch, tmp_path):
    monkeypatch.setattr("sdnet_kernels.engine.budget.host_memory", lambda: (2 << 30, 4 << 30))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, second = Engine(open_backend("cpu")), Engine(open_backend("cpu"))
    before = second.memory().budget_bytes
    report = first.load(small_unet(), local_bytes, F32)
    assert 0 < before - second.memory().budget_bytes <= report.working_bytes


def test_wide_rates_are_measured_only_when_asked_for_and_within_the_buffer_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.setattr("sdnet_kernels.engine.speed.WIDTHS", (1024, 256))
    cramped = Engine(open_backend("cpu"), max_alloc=64 << 10)
    narrow = cramped.speed()
    assert not narrow.wide_flops and cramped.speed(wide=True) == narrow
    engine = Engine(open_backend("cpu"), max_alloc=1 << 20)
    assert engine.speed() == narrow
    wide = engine.speed(wide=True)
    assert all(vars(wide).values()) and wide.conv_flops == narrow.conv_flops
    assert engine.memory().largest_buffer_bytes <= 1 << 20
    assert Engine(open_backend("cpu")).speed() == wide


def test_speed_is_measured_once_and_the_profile_covers_the_step(backend):
    speed = Engine(backend).speed()
    assert min(speed.conv_flops, speed.linear_flops, speed.attention_flops, speed.bytes_per_second) > 0
    assert Engine(backend).speed() == speed
    graph = small_unet()
    rows = Engine(backend).profile(graph, local_bytes, F32)
    text_flops = sum(graph.node_flops(node) for node in graph.nodes if node.shape.h == 7)
    assert sum(row.flops for row in rows) == graph.flops - text_flops
    assert all(row.seconds > 0 for row in rows)


def test_the_self_test_passes():
    results = dict(self_test(open_backend("cpu")))
    assert len(results) > 3 and not any(results.values())
