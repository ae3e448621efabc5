"""A driver that crashes or hangs costs one variant."""

import signal
from pathlib import Path

import pytest

from sdnet.context import Context
from sdnet_proto.errors import DeviceError
from sdnet_worker.settings import WorkerSettings
from sdnet_worker.supervisor import DeviceCaller, Supervisor
from support import faulty_device
from support.faulty_device import trigger
from support.small_graphs import F32, Recorder, X, affine, assert_close, sum_of_lifetimes
from support.workers import has_ended


@pytest.mark.parametrize(
    ("factor", "how"), [(faulty_device.CRASHES_COMPILING, "crashed (Segm"), (faulty_device.HANGS_COMPILING, "hung")]
)
def test_a_compiler_that_fails_costs_one_variant(worker, client, factor, how):
    events, device = Recorder(), worker.processes()[1]
    assert_close(client.graph(affine(factor), F32).run({"x": X}, context=Context(events)), factor * X)
    assert any(f"faulty-{factor:g} {how}" in text for text in events.warnings)
    assert has_ended(device)
    # The variant stays disabled in the next process too.
    worker.processes()[1].kill()
    events = Recorder()
    assert_close(client.graph(affine(factor, 1), F32).run({"x": X}, context=Context(events)), factor * X + 1)
    assert not any("faulty" in text for text in events.warnings)


def test_a_crash_in_an_ordinary_run_is_traced_to_its_kernel(client):
    factor, events = faulty_device.CRASHES_RUNNING, Recorder()
    remote = client.graph(affine(factor), F32)
    for _ in range(10):  # the first runs, and those after any earlier crash, name each kernel anyway
        remote.run({"x": X})
    trigger("crash").touch()
    assert_close(remote.run({"x": X}, context=Context(events)), factor * X)
    assert "watches each kernel" in events.warnings[0]
    assert f"faulty-{factor:g} crashed" in events.warnings[1]


def test_a_kill_by_the_system_disables_nothing_and_loses_no_job(client):
    factor, events = faulty_device.IS_KILLED_ONCE, Recorder()
    earlier, inputs = client.graph(sum_of_lifetimes(), F32), {"x": X, "job": X, "late": X}
    earlier.run(inputs, "job")
    trigger("kill").touch()
    remote = client.graph(affine(factor), F32)
    assert_close(remote.run({"x": X}, context=Context(events)), factor * X)
    assert "killed by the system" in events.warnings[0]
    assert [timing.variant for timing in remote.profile()] == [f"faulty-{factor:g}"]
    assert_close(earlier.run({**inputs, "job": 0 * X}, "job"), 3 * X)


def test_a_silent_device_is_replaced_and_a_crash_that_nothing_explains_fails_the_call(tmp_path, monkeypatch):
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    device = Supervisor(WorkerSettings("opencl", stall_seconds=2, **faulty_device.FAULTY))
    try:
        device.wait_until_open()
        device._process.send_signal(signal.SIGSTOP)
        assert device.call("memory", DeviceCaller()).held_bytes == 0
        trigger("reset").touch()
        with pytest.raises(DeviceError, match=r"crashed \(Abort.*not for the first time"):
            device.call("reset_peak", DeviceCaller())
    finally:
        device.close()
