"""Faulty kernels, overflowing weights and lying drivers still give the right result."""

import json
import time

import numpy as np
import pytest

from sdnet_kernels.backend import KernelFailure, Precision, all_finite
from sdnet_kernels.devices import open_backend
from sdnet_kernels.engine import Engine
from sdnet_kernels.engine.records import kind_of
from sdnet_kernels.selftest import self_test
from sdnet_proto.errors import DeviceError, GraphError, SdnetError
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.graph import Builder
from sdnet_proto.reports import LoadOptions
from sdnet_proto.weights import from_array
from support.faults import Listener, Spoiled, limit_memory_late, multiplying, prefer, refuse_to_launch
from support.kernel_cases import cases, draw_limits
from support.random_graphs import inputs_for, small_unet
from support.torch_oracle import apply, relative_error, run_graph


def error_of(engine, graph, dtype="f32", **options):
    inputs = inputs_for(graph)
    output = engine.run(graph, local_bytes, LoadOptions(dtype, **options), inputs)["y"]
    return relative_error(output, run_graph(graph, inputs)["y"])


@pytest.fixture
def probing(monkeypatch):
    monkeypatch.setenv("SDNET_PROBE_SECONDS", "600")


@pytest.mark.parametrize("name", cases(Precision("f32", "f32")))
def test_the_probes_reference_matches_torch(name):
    import torch

    task, rng = cases(Precision("f32", "f32"))[name], np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in task.inputs]
    inputs = [np.abs(values) if values.shape[-1] == 2 else values for values in inputs]  # variances
    if name.startswith("attention-limited"):
        inputs[3] = draw_limits(task, rng)
    weights = [rng.standard_normal(dims, np.float32) for dims in task.weights]
    at = tuple(np.indices(task.output[:3]).reshape(3, -1))
    answer = apply(task.op, [*map(torch.tensor, inputs)], [*map(torch.tensor, weights)]).numpy()
    assert relative_error(task.op.reference(inputs, weights, at), answer[at]) < 1e-5


@pytest.mark.parametrize("factor", [np.nan, 1.1], ids=["nan", "wrong"])
@pytest.mark.parametrize("kind", ["conv 3x3", "attention", "group norm"])
def test_a_miscomputing_kernel_is_disabled_for_good(backend, kind, factor):
    prefer(backend, "faulty", multiplying(backend, factor), kind)
    first, later = Listener(), Listener()
    assert error_of(Engine(backend, first), small_unet()) < 1e-4
    assert [text for text in first.warnings if "faulty is disabled" in text]
    assert error_of(Engine(backend, later), small_unet(side=12)) < 1e-4
    assert not later.warnings


def test_a_kernel_that_is_wrong_only_when_its_operands_share_a_buffer_is_disabled(backend):
    class Aliasing(Spoiled):
        def bind(self, task, operands, pieces):
            shared = operands.inputs[0].region.buffer is operands.output.region.buffer
            return (super() if shared else self.inner).bind(task, operands, pieces)

    real, listener = backend.variants, Listener()
    backend.variants = lambda task: (
        [Aliasing(real(task)[0], "faulty", multiplying(backend, 1.1))] * (kind_of(task) == "conv 3x3")
        + list(real(task))
    )
    assert error_of(Engine(backend, listener), small_unet()) < 1e-4
    assert "faulty is disabled" in listener.warnings[0]


def test_a_kernel_that_is_wrong_at_one_shape_is_caught_by_its_probe(probing):
    backend = open_backend("cpu")
    real = backend.variants

    def variants(task):
        faulty = Spoiled(real(task)[0], "faulty", multiplying(backend, 1.1, lambda t: t.weights[0][:2] == (32, 32)))
        slow = Spoiled(real(task)[0], "slow", lambda *_: time.sleep(0.02))
        return [faulty, slow] if kind_of(task) == "conv 3x3" else real(task)[:1]

    backend.variants = variants
    assert error_of(Engine(backend), small_unet()) < 1e-4


def test_a_kernel_that_gives_nan_at_one_unprobed_shape_is_found_afterwards():
    backend, listener = open_backend("cpu"), Listener()
    prefer(backend, "faulty", multiplying(backend, np.nan, lambda task: task.weights[0][:2] == (32, 32)))
    assert error_of(Engine(backend, listener), small_unet()) < 1e-4
    assert "faulty is disabled" in listener.warnings[0]


@pytest.mark.parametrize("seconds", ["0", "600"])
def test_the_gtx_16xx_fault_moves_the_module_to_f32(monkeypatch, seconds):
    """Every f16 convolution gives NaN, but at one shape only."""
    monkeypatch.setenv("SDNET_PROBE_SECONDS", seconds)
    backend, listener = open_backend("opencl"), Listener()
    real = backend.variants
    fault = multiplying(backend, np.nan, lambda t: t.precision.activations == "f16" and t.weights[0] == (32, 32, 3, 3))
    backend.variants = lambda task: (
        [Spoiled(real(task)[0], name, fault) for name in "ab"] if kind_of(task) == "conv 3x3" else real(task)[:1]
    )
    assert error_of(Engine(backend, listener), small_unet(), "f16") < 1e-4
    assert "runs in f32" in listener.warnings[-1]


def test_overflowing_activations_widen_and_are_remembered_for_that_model():
    backend, first, later = open_backend("opencl"), Listener(), Listener()
    assert error_of(Engine(backend, first), small_unet(gain=400), "f16") < 1e-3
    assert "not finite in f16, so it now runs in f32" in first.warnings[0]
    engine = Engine(backend, later)
    assert engine.load(small_unet(gain=400, side=12), local_bytes, LoadOptions("f16")).dtype == "f32"
    assert engine.load(small_unet(), local_bytes, LoadOptions("f16")).dtype == "f16"
    assert not later.warnings


def test_attention_scores_beyond_f16_need_no_wider_type():
    b, listener = Builder("unet"), Listener()
    x = b.input("x", (1, 9, 9, 32))
    large = b.affine(x, 256)  # scores of about 370,000, from values that f16 holds
    engine = Engine(open_backend("opencl"), listener)
    assert error_of(engine, b.finish(y=b.attention(large, large, x, 1)), "f16") < 2e-3
    assert not listener.warnings


def test_damaged_weights_are_an_error_and_not_a_black_picture():
    b = Builder("vae")
    graph = b.finish(y=b.linear(b.input("x", (1, 4, 4, 8)), from_array(np.full((8, 8), np.nan))))
    with pytest.raises(GraphError, match="vae gives values that are not finite even in f32"):
        error_of(Engine(open_backend("opencl")), graph, "f16")


def test_a_kernel_that_will_not_launch_is_skipped(backend):
    prefer(backend, "faulty", refuse_to_launch)
    listener = Listener()
    assert error_of(Engine(backend, listener), small_unet()) < 1e-4
    assert len(listener.warnings) == 1 and "out of resources" in listener.warnings[0]


def test_a_fault_that_ruins_the_device_leaves_its_kernel_named():
    backend, listener, named = open_backend("cpu"), Listener(), []
    prefer(backend, "faulty", refuse_to_launch)
    backend.is_fatal = lambda error: True
    listener.attempt = lambda variant, seconds=0: named.append(variant)
    with pytest.raises(KernelFailure):
        error_of(Engine(backend, listener), small_unet())
    assert named[-1] == "faulty"


def test_the_self_test_names_a_faulty_kernel():
    backend = open_backend("cpu")
    prefer(backend, "faulty", multiplying(backend, 1.1))
    assert [name for name, problem in self_test(backend) if problem] == ["faulty"]


def test_a_device_with_no_kernel_left_says_what_to_do():
    backend, graph = open_backend("cpu"), small_unet()
    engine = Engine(backend)
    for name in {v.name for task in cases(Precision("f32", "f32")).values() for v in backend.variants(task)}:
        engine.disable(name, "crashed the driver")
    with pytest.raises(DeviceError, match=r"no working kernel .* crashed the driver.* delete "):
        error_of(engine, graph)


def test_an_allocation_that_fails_at_first_use_lowers_the_budget(backend):
    graph, listener = small_unet(channels=64, blocks=6), Listener()
    need = Engine(backend).load(graph, local_bytes, LoadOptions("f32"))
    backend.overhead_bytes = 0  # it would dwarf this small graph
    limit_memory_late(backend, need.weight_bytes * 3 // 4)
    assert error_of(Engine(backend, listener), graph) < 1e-4
    assert "ran out of memory" in listener.warnings[0]


def slow_default(backend):
    calls = []
    real = backend.variants
    backend.variants = lambda task: real(task)[: 1 if kind_of(task) != "conv 3x3" else None]
    prefer(backend, "slow", lambda task, output: (calls.append(task), time.sleep(0.05)))
    return calls


def test_probes_choose_the_faster_kernel_once_and_say_why(probing):
    backend, first, later = open_backend("cpu"), Listener(), Listener()
    calls = slow_default(backend)
    assert error_of(Engine(backend, first), small_unet()) < 1e-4
    chosen = [text for text in first.decisions if "conv 3x3" in text]
    assert chosen and all("(checked; " in text and ": slow (" not in text for text in chosen)
    assert ("probe", 3, 3) in first.stages
    calls.clear()
    assert error_of(Engine(backend, later), small_unet()) < 1e-4
    assert not calls and [text for text in later.decisions if "conv 3x3" in text] == chosen


def test_probing_stops_at_its_allowance_until_more_is_given(monkeypatch):
    backend = open_backend("cpu")
    slow_default(backend)
    for seconds, reason in [("1e-9", "not timed"), ("600", "checked; ")]:
        monkeypatch.setenv("SDNET_PROBE_SECONDS", seconds)
        listener = Listener()
        Engine(backend, listener).load(small_unet(), local_bytes, LoadOptions("f32"))
        assert [reason in text for text in listener.decisions if "conv 3x3" in text] == [True] * 3
    monkeypatch.setenv("SDNET_PROBE_SECONDS", "soon")
    with pytest.raises(SdnetError, match="SDNET_PROBE_SECONDS"):
        Engine(backend)


def test_the_costliest_tasks_are_timed_once_the_device_proves_fast_enough(probing):
    backend, listener, graph = open_backend("cpu"), Listener(), small_unet()
    nodes = graph.nodes
    flops = [n.op.flops([nodes[i].shape for i in n.inputs], [w.shape for w in n.weights], n.shape) for n in nodes]
    slow_default(backend)
    engine = Engine(backend, listener)
    engine._pacer.rate = 4 * max(flops) / 600  # so at first the largest does not seem to fit the allowance
    engine.load(graph, local_bytes, LoadOptions("f32"))
    assert ["checked; " in text for text in listener.decisions if "conv 3x3" in text] == [True] * 3


def test_a_slow_half_type_loses_its_probe(probing, monkeypatch):
    monkeypatch.setattr("sdnet_kernels.engine.probes.PRECISION_FLOPS", (0, 1e12))
    backend = open_backend("opencl")
    backend.preferred_dtypes, real = ("f16", "f32"), backend.variants

    def emulated(task, output):
        time.sleep(0.2 * (task.precision.activations == "f16"))

    backend.variants = lambda task: [Spoiled(real(task)[0], "only", emulated)]
    assert Engine(backend).load(small_unet(), local_bytes).dtype == "f32"


@pytest.mark.parametrize("mode", ["on", "off"])
def test_overrides_choose_the_family_per_module(backend, mode):
    families, real = {}, backend.variants

    def noted(variant):
        return Spoiled(
            variant, variant.name, lambda task, _: families.setdefault(kind_of(task), set()).add(variant.family)
        )

    backend.variants = lambda task: [noted(variant) for variant in real(task)]
    modes = {"": "off" if mode == "on" else "on", "unet": mode}
    assert error_of(Engine(backend), small_unet(), conv_direct=modes, flash_attention=modes) < 1e-4
    assert (families["conv 3x3"] == {"direct"}) == (families["attention"] == {"fused"}) == (mode == "on")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"records": 3}'])
def test_damaged_records_are_measured_again(tmp_path, content):
    backend = open_backend("cpu")
    Engine(backend).load(small_unet(), local_bytes)
    [path] = tmp_path.glob("probes/v1/*.json")
    path.write_bytes(content)
    assert error_of(Engine(backend), small_unet()) < 1e-4
    assert json.loads(path.read_bytes())["version"] == 1


def test_every_half_value_is_judged_finite_as_numpy_does():
    values = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    finite = np.isfinite(values)
    assert all_finite(values[finite])
    assert not any(all_finite(np.array([1, -1, value], np.float16)) for value in values[~finite])
