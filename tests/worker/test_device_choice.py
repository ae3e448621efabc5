"""A GPU's driver that fails gives way to the next. PoCL plays both drivers, in real device processes."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from sdnet.cluster.resolver import PlaceResolver
from sdnet.remote import Roster
from sdnet_proto.errors import DeviceError
from sdnet_proto.reports import DeviceInfo
from sdnet_proto.sizes import GIB
from sdnet_worker import device_choice, device_lists
from sdnet_worker.device_choice import DeviceOpener, DriverRecord, gpus_to_try
from sdnet_worker.settings import WorkerSettings
from sdnet_worker.supervisor import Supervisor
from support.idle_device import IDLE

TESTS = Path(__file__).parents[1]
BACKEND = "support.sick_device:with_bad_webgpu"


@pytest.fixture(scope="module")
def pocl():
    return device_lists.local_devices(["opencl"])[0]


@pytest.fixture
def gpu(pocl, monkeypatch, request):
    """One GPU with two drivers, of which the bad one comes first."""
    good = replace(pocl, is_cpu=False, driver=f"rusticl {request.node.name}")
    bad = replace(good, kind="webgpu", driver=f"Vulkan {request.node.name}")
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setattr(device_lists, "_of_kind", lambda kind: [each for each in (bad, good) if each.kind == kind.name])
    return bad, good


def opened_kind(spec, candidates):
    device = DeviceOpener(WorkerSettings(spec, backend=BACKEND), candidates).wait()
    try:
        device.wait_until_open()
        return device.info.kind
    finally:
        device.close()


@pytest.mark.parametrize(("fault", "cause"), [("crashing", "the driver crashed"), ("wrong", "wrong answer")])
def test_a_bad_driver_gives_way_and_is_tried_last_for_a_while(gpu, monkeypatch, caplog, fault, cause):
    bad, good = gpu
    monkeypatch.setenv("BAD_DRIVER", fault)
    assert gpus_to_try("gpu") == [bad, good]
    assert opened_kind("gpu", [bad, good]) == "opencl"
    assert "does not work through webgpu" in caplog.text and cause in caplog.text
    assert gpus_to_try("gpu") == [good, bad]
    later = time.time() + device_choice.FIRST_FAILURE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert gpus_to_try("gpu") == [bad, good]


def test_a_sound_driver_is_kept(gpu):
    bad, good = gpu
    assert opened_kind("gpu", [good, bad]) == "opencl"
    assert DriverRecord.of(good).works and DriverRecord.of(bad) == DriverRecord()


def test_the_last_drivers_error_is_raised_unless_the_processor_may_stand_in(gpu, monkeypatch):
    bad, _ = gpu
    monkeypatch.setenv("BAD_DRIVER", "absent")
    with pytest.raises(DeviceError, match="the card is gone"):
        opened_kind("gpu", [bad])
    assert opened_kind("auto", [bad]) == "opencl"
    assert DriverRecord.of(bad).avoid_until > time.time() + device_choice.FIRST_FAILURE_SECONDS


def test_a_coordinator_gets_one_worker_for_the_gpu(gpu, monkeypatch):
    monkeypatch.setenv("BAD_DRIVER", "absent")
    with Roster(discover=False) as roster:
        roster._local._settings["backend"] = BACKEND
        [worker] = PlaceResolver(roster).everyone()
        assert worker.name == "local-opencl"
        assert roster.local(list(gpu)) is roster.local("gpu") is worker


def test_a_damaged_record_counts_as_none(gpu):
    bad, _ = gpu
    DriverRecord(works=True).save(bad)
    DriverRecord._path(bad).write_text('{"works": true, "flops": "many"}')
    assert DriverRecord.of(bad) == DriverRecord()


def test_an_earlier_releases_device_list_still_opens():
    kept = json.loads((TESTS / "releases/f0e39ad/home/devices/opencl.v2.json").read_text())
    [device] = map(DeviceInfo.from_json, kept["devices"])
    assert (device.kind, device.pci_address) == ("opencl", "")


@pytest.mark.parametrize(("index", "opened"), [(0, ["cuda:0"]), (1, ["cuda:0", "cuda:1"])])
def test_the_likely_gpu_is_opened_while_the_devices_are_listed(monkeypatch, index, opened):
    started = []

    def list_after_the_start(kinds):
        assert started
        return [DeviceInfo("cuda", index, "idle card", "none", GIB, GIB, False, ("f32",))]

    def start(settings):
        started.append(settings.device)
        return Supervisor(settings)

    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setattr(device_choice, "likely_gpu", lambda: "cuda:0")
    monkeypatch.setattr(device_choice, "is_slow_to_list", lambda: True)
    monkeypatch.setattr(device_choice, "local_devices", list_after_the_start)
    monkeypatch.setattr(device_choice, "Supervisor", start)
    DeviceOpener(WorkerSettings("auto", **IDLE), []).wait().close()
    assert started == opened
