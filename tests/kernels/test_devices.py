"""Tests that a new kind of device needs only a row in the registry and its back end."""

import sys
from dataclasses import replace
from types import ModuleType

import pytest

from sdnet_kernels import devices
from sdnet_kernels.engine import Engine
from sdnet_kernels.engine.pacing import Pacer
from sdnet_kernels.observer import Observer
from sdnet_proto.device_kinds import DEVICE_KINDS, DeviceKind
from sdnet_proto.errors import DeviceError
from sdnet_proto.evaluate import local_bytes
from sdnet_proto.reports import LoadOptions
from support.random_graphs import inputs_for, small_unet
from support.torch_oracle import relative_error, run_graph

ABACUS = DeviceKind("abacus", "abacus_backend", "abacus_backend", "Buy an abacus.", assumed_flops=7e9)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(DEVICE_KINDS, "abacus", ABACUS)


@pytest.fixture
def abacus(registered, monkeypatch):
    """The one device of the new kind. Its back end borrows the processor's kernels."""
    [processor] = devices.list_devices(["cpu"])
    info = replace(
        processor, kind="abacus", name="Soroban 9", is_cpu=False, shares_host_memory=False, memory_bytes=1 << 50
    )

    def open_device(device, threads):
        backend = devices.open_backend("cpu", threads)
        backend.device = device
        return backend

    module = ModuleType(ABACUS.backend)
    module.list_devices = lambda kind: [info]
    module.open_device = open_device
    monkeypatch.setitem(sys.modules, ABACUS.backend, module)
    return info


@pytest.mark.parametrize("spec", ["abacus", "ABACUS:0", "soroban"])
def test_a_new_kind_is_found_in_every_way(abacus, spec):
    assert abacus in devices.list_devices()
    assert devices.find_device(spec) == abacus


@pytest.mark.parametrize("spec", ["gpu", "auto"])
def test_a_new_kind_is_chosen_where_it_has_the_only_gpu(abacus, spec, monkeypatch):
    listed = devices._of_kind
    monkeypatch.setattr(
        devices, "_of_kind", lambda kind: [each for each in listed(kind) if each.is_cpu or each == abacus]
    )
    assert devices.find_device(spec) == abacus


def test_a_new_kind_runs_a_graph_and_is_paced_by_its_row(abacus):
    backend, graph = devices.open_backend("abacus"), small_unet()
    inputs = inputs_for(graph)
    assert backend.device == abacus
    assert Pacer(backend, Observer()).rate == ABACUS.assumed_flops
    output = Engine(backend).run(graph, local_bytes, LoadOptions("f32"), inputs)["y"]
    assert relative_error(output, run_graph(graph, inputs)["y"]) < 1e-4


def test_a_kind_whose_library_is_missing_has_no_devices_and_gives_its_remedy(registered, caplog):
    with pytest.raises(DeviceError, match=r"no device matches 'abacus'.*cpu:0.*Buy an abacus"):
        devices.find_device("abacus")
    assert not caplog.records


def test_a_missing_index_lists_the_devices_without_the_remedy(abacus):
    with pytest.raises(DeviceError, match=r"abacus:0 \(Soroban 9\)$"):
        devices.find_device("abacus:1")
