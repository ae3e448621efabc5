"""Workers that a coordinator starts for itself."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sdnet.context import Context, Traffic
from sdnet.remote import Roster, WorkerLost
from sdnet.remote.local_process import LocalProcess
from sdnet_proto.errors import Cancelled, DeviceError, SdnetError
from sdnet_proto.key import key_path
from support.small_graphs import F32, NO_DEVICE, X, assert_close, projection
from support.workers import has_ended, wait_until


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


@pytest.fixture(scope="module")
def roster():
    with Roster(discover=False) as roster:
        yield roster


def test_one_worker_serves_a_device_however_it_is_named(roster):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(roster.local, ["opencl", "OpenCL"])
    assert first is second is roster.local(first.device)
    assert roster.workers() == [first]
    assert first.is_local and first.name.startswith("local-opencl") and first.address.startswith("unix:")
    assert not key_path().exists()
    assert len(family(first.process.pid)) == 2


def test_files_are_mapped_in_place_and_small_weights_travel(roster, tmp_path, shared_home):
    client = roster.local("opencl")
    for path, sent in ((tmp_path / "mödel", 0), (None, 256)):
        (graph, expected), traffic = projection(40 + sent, path=path), Traffic()
        assert_close(client.graph(graph, F32).run({"x": X}, context=Context(traffic=traffic)), expected)
        assert traffic.weights_sent == sent
        assert len(list(shared_home.glob(f"weights/*/{next(iter(graph.stored))}"))) == bool(sent)


def test_a_file_that_changes_is_named_but_one_that_is_only_touched_is_not(roster, tmp_path):
    client = roster.local("opencl")
    (changed, _), (touched, expected) = projection(42, path=tmp_path / "a"), projection(43, path=tmp_path / "b")
    changed, touched = client.graph(changed, F32), client.graph(touched, F32)
    changed.upload(), touched.upload()
    (tmp_path / "a").write_bytes(bytes(262))
    for name in "ab":
        os.utime(tmp_path / name, (1, 1))
    with pytest.raises(SdnetError, match="a was changed"):
        changed.run({"x": X})
    assert_close(touched.run({"x": X}), expected)


def test_devices_are_listed_once(roster, monkeypatch):
    listed = roster.local_devices(["opencl"])
    assert roster.local("opencl").device.name in [device.name for device in listed]
    monkeypatch.setattr("sdnet_worker.device_lists._ask", lambda kind: [])
    assert roster.local_devices(["opencl"]) == listed
    monkeypatch.setenv("OCL_ICD_VENDORS", "/elsewhere")
    assert roster.local_devices(["opencl"]) == []


def test_a_device_that_will_not_open_keeps_its_cause_and_advice(monkeypatch):
    """The error crosses the device process's pipe, and then the local worker's."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    process = LocalProcess.start({"device": "opencl", "backend": "support.small_graphs:no_device"})
    with pytest.raises(DeviceError) as refusal:
        process.wait_for_address()
    assert refusal.value.problem == NO_DEVICE.problem


def test_a_dead_local_worker_takes_its_device_process_along_and_is_replaced(roster):
    client = roster.local("opencl")
    service, device = family(client.process.pid)
    device.suspend()  # as if a driver had hung it
    service.kill()
    with pytest.raises(WorkerLost, match=client.name):
        client.graph(projection(44)[0], F32).load()
    wait_until(lambda: has_ended(device))
    successor = roster.local("opencl")
    assert successor.alive and successor.name == client.name
    processes = family(successor.process.pid)
    roster.close()
    assert all(map(has_ended, processes))


def test_no_worker_outlives_a_killed_coordinator():
    script = """
import sys
from sdnet.remote import Roster
Roster().local("opencl")
print(sorted({"torch", "zeroconf", "sdnet_kernels"} & set(sys.modules)), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as coordinator:
        assert coordinator.stdout.readline().strip() == b"[]", "a machine with no key does not browse"
        processes = family(coordinator.pid)
        coordinator.kill()
    assert len(processes) == 3
    wait_until(lambda: all(map(has_ended, processes)))


def test_devices_are_listed_once_and_never_after_the_roster_has_closed(monkeypatch):
    """An exiting process can start no thread, so a listing after Ctrl-C would end in a traceback."""
    listings = []

    def close_meanwhile(kinds):
        listings.append(kinds)
        roster.close()
        return []

    monkeypatch.setattr("sdnet_worker.device_choice.local_devices", close_meanwhile)
    roster = Roster(discover=False)
    for _ in range(2):
        with pytest.raises(Cancelled):
            roster.local("auto")
    assert len(listings) == 1
