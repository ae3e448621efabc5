"""Which devices `auto` and `gpu` mean, on invented machines."""

from types import SimpleNamespace

import pytest

from sdnet.cluster.resolver import PlaceResolver
from sdnet_kernels import devices
from sdnet_proto.device_kinds import AMD, NVIDIA
from sdnet_proto.errors import DeviceError, SdnetError
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB


def device(spec, name, driver, gib, vendor=0, shared=False, is_cpu=False):
    kind, index = spec.split(":")
    return DeviceInfo(kind, int(index), name, driver, gib * GIB, GIB, shared, ("f32",), is_cpu, vendor)


CPU = device("cpu:0", "Ryzen", "torch 2.11", 64, shared=True, is_cpu=True)
POCL = device("opencl:3", "pthread-znver3", "Portable Computing Language 3.1", 64, AMD, True, True)
IRIS = device("opencl:0", "Intel(R) Iris(R) Xe Graphics", "Intel(R) OpenCL Graphics 23", 26, 0x8086, True)
T4 = device("opencl:1", "Tesla T4", "NVIDIA CUDA 550", 15, NVIDIA)
T4_CUDA = device("cuda:0", "Tesla T4", "torch 2.11, CUDA 12.8", 15, NVIDIA)
RADEON = device("opencl:1", "gfx1030", "AMD Accelerated Parallel Processing 3602", 16, AMD)
RADEON_MESA = device("opencl:2", "AMD Radeon RX 6800 (radeonsi)", "rusticl 24.0", 2, AMD)
MACHINES = {
    "a card whose name lacks its maker's": ([T4, T4_CUDA, CPU], [T4_CUDA]),
    "an integrated GPU listed first": ([IRIS, T4, T4_CUDA, CPU], [T4_CUDA, IRIS]),
    "the same without CUDA": ([IRIS, T4, CPU], [T4, IRIS]),
    "WSL2, where the card has no OpenCL": ([IRIS, T4_CUDA, CPU], [T4_CUDA, IRIS]),
    "one card under two drivers": ([IRIS, RADEON, RADEON_MESA, POCL], [RADEON, IRIS]),
}


class LocalRoster:
    """Starts nothing, and chooses devices as a local worker does."""

    may_grow = False

    def __init__(self, broken=None):
        self._started, self._broken = {}, broken

    def workers(self):
        return list(self._started.values())

    def local(self, wanted):
        found = devices.find_device(wanted) if isinstance(wanted, str) else wanted
        if found == self._broken:
            raise DeviceError("the driver crashed")
        worker = type("Worker", (SimpleNamespace,), {"__hash__": object.__hash__})
        traits = {"name": repr(found), "address": "", "same_host": True, "is_local": True}
        return self._started.setdefault(found, worker(device=found, **traits))

    settle, local_devices, problems = workers, staticmethod(devices.list_devices), dict

    def wait_for(self, wanted, seconds):
        return None


@pytest.fixture
def machine(monkeypatch):
    def install(listed):
        monkeypatch.setattr(devices, "_of_kind", lambda kind: [each for each in listed if each.kind == kind])
        monkeypatch.setattr(devices, "torch_has_gpu_support", lambda: any(each.kind == "cuda" for each in listed))

    return install


@pytest.mark.parametrize(("listed", "gpus"), MACHINES.values(), ids=MACHINES)
def test_the_best_gpu_is_served_and_each_is_offered_once(machine, listed, gpus):
    machine(listed)
    assert devices.find_device("auto") == devices.find_device("GPU") == gpus[0]
    assert [worker.device for worker in PlaceResolver(LocalRoster()).everyone()] == gpus
    assert [worker.device for worker in PlaceResolver(LocalRoster()).resolve("gpu")] == gpus


def test_a_kind_means_its_best_device_and_a_broken_gpu_costs_only_itself(machine, caplog):
    machine([IRIS, T4, T4_CUDA, CPU])
    assert devices.find_device("opencl") == T4
    assert [worker.device for worker in PlaceResolver(LocalRoster(broken=IRIS)).everyone()] == [T4_CUDA]
    assert "Iris(R) Xe Graphics is left out: the driver crashed" in caplog.text


def test_without_a_gpu_auto_takes_torch_and_gpu_is_refused(machine):
    machine([POCL, CPU])
    assert devices.find_device("auto") == CPU
    with pytest.raises(SdnetError, match=r"no place 'gpu'.*This machine has: opencl:3"):
        PlaceResolver(LocalRoster()).resolve("gpu")


def test_a_phone_is_spared_the_import_of_torch(monkeypatch):
    asked = []
    monkeypatch.setattr(devices, "_of_kind", lambda kind: asked.append(kind) or [IRIS])
    monkeypatch.setattr(devices, "torch_has_gpu_support", lambda: False)
    assert devices.find_device("auto") == IRIS and asked == ["opencl"]
