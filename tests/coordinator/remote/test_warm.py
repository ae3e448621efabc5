"""Local workers that outlast their command. Each start takes a second, so a test follows one worker through much."""

import dataclasses
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdnet_worker
from sdnet.cli.main import main
from sdnet.remote import Roster
from sdnet.remote.local_process import LocalProcess
from sdnet_proto.errors import DeviceError
from sdnet_proto.reports import DeviceInfo
from sdnet_worker.local_setup import setup_hash, worker_variables
from sdnet_worker.warm import LocalWorkerRecord, log_path, may_share_memory, record_path, warm_folder, warm_workers
from support.small_graphs import F32, NO_DEVICE, X, assert_close, projection
from support.workers import Worker, has_ended, wait_until

CARD = DeviceInfo("cuda", 0, "card", "", 1, 1, False, ("f32",), pci_address="0000:01:00.0")


@pytest.fixture(autouse=True)
def stopped_afterwards():
    yield
    for record in warm_workers():
        record.wait_or_kill(0)


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    """Its path is far too long for a socket."""
    home = tmp_path / ("long" * 40)
    monkeypatch.setenv("SDNET_HOME", str(home))
    return home


def command(keep_warm=600, **flags):
    return Roster(discover=False, keep_warm=keep_warm, **flags)


def family(worker):
    process = psutil.Process(worker.process.pid)
    return [process, *process.children(recursive=True)]


def use(device="opencl", **flags):
    """The processes of the worker that a short command gets."""
    with command(**flags) as roster:
        return family(roster.local(device))


def ended(processes):
    return all(map(has_ended, processes))


def test_a_second_generate_finds_the_worker_and_its_graphs(tmp_path, capsys):
    def generate():
        words = ["generate", "a house", "-m", "demo", "-W", "64", "-H", "64", "--steps", "1", "--place", "cpu", "-v"]
        environment = {name: value for name, value in os.environ.items() if name != "SDNET_KEEP_WARM"}
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "sdnet", *words],
            cwd=tmp_path,
            env=environment,
            capture_output=True,  # It would never return if the worker held the pipes.
            text=True,
            check=True,
        )
        return (tmp_path / done.stdout.strip()).read_bytes(), done.stderr

    first, said_first = generate()
    [record] = warm_workers()
    second, said_second = generate()
    assert first == second and warm_workers() == [record]
    assert "stays warm for 10 minutes" in said_first and "sdnet stop" in said_first
    assert "stays warm" not in said_second and "loading on" not in said_second
    assert "cryptography" not in said_second

    processes = [psutil.Process(record.pid), *psutil.Process(record.pid).children()]
    assert {process.cwd() for process in processes} == {"/"}
    assert not [each.path for process in processes for each in process.memory_maps() if "data/demo" in each.path]
    assert main(["stop"]) == main(["stop"]) == 0
    assert capsys.readouterr().out == "Stopped local-cpu.\nNo warm worker is running.\n"
    assert ended(processes) and not Path(record.control).parent.exists()
    assert [path.name for path in warm_folder().iterdir()] == ["start.lock"]


def test_commands_that_start_at_once_share_a_worker_and_the_timer_waits_for_the_last():
    with command(1) as first, command(1) as second:
        with ThreadPoolExecutor(2) as pool:
            one, other = pool.map(lambda roster: roster.local("opencl"), (first, second))
        assert one.instance == other.instance
        processes = family(one)
        first.close()
        time.sleep(1.6)
        assert other.status().coordinators == 1
        assert use(other.device.spec) == processes, "it is the same device under another name"
    wait_until(lambda: ended(processes))
    assert warm_workers() == []


def test_a_changed_file_never_gives_stale_weights(tmp_path):
    path, copy = tmp_path / "model", tmp_path / "copy"

    def check(seed, path):
        graph, expected = projection(seed, path=path)
        os.utime(path, (1, 1))  # as `cp -p` would leave it
        with command() as roster:
            worker = roster.local("opencl")
            was_loaded = graph.key in worker.status().loaded
            assert_close(worker.graph(graph, F32).run({"x": X}), expected)
            return was_loaded

    assert [check(50, path), check(51, path)] == [False, False]
    path.unlink()
    assert check(50, copy), "the same weights are found in another file"

    with command() as roster:
        worker = roster.local("opencl")
        processes = family(worker)
        worker.graph(projection(52, path=path)[0], F32).load()
        path.write_bytes(bytes(100))
    assert ended(processes), "it may have read a file that was being rewritten"


def test_other_flags_and_other_programs_end_an_idle_worker():
    plain = use()
    with command(max_memory=200 << 20) as roster:
        worker = roster.local("opencl")
        limited = family(worker)
        assert ended(plain) and worker.status().memory.budget_bytes <= 200 << 20
        with Roster(discover=False) as program:
            own = program.local("opencl")
            assert worker.status(), "one that is in use is left alone"
            roster.close()
            assert not ended(limited)
            own.graph(projection(53)[0], F32).upload()
            assert ended(limited)
    assert warm_workers() == []


def test_a_served_worker_ends_an_idle_one():
    processes = use()
    with Worker("opencl"):
        assert ended(processes)


def test_a_worker_is_listed_is_private_and_lets_its_command_finish_before_it_stops(capsys, monkeypatch):
    monkeypatch.setattr("sdnet.cli.workers.LISTEN_SECONDS", 0)
    monkeypatch.setattr(Roster, "local_devices", lambda *_: [])
    script = "from sdnet.remote import Roster\nRoster(keep_warm=600).local('opencl')\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killed:
        killed.stdout.readline()
        killed.kill()
    [record] = warm_workers()
    wait_until(lambda: record.status()["seconds_left"])
    assert main(["workers"]) == 0
    assert "idle, and ends in" in capsys.readouterr().out

    for path in (warm_folder(), record_path(record.instance), log_path(record.instance), Path(record.control).parent):
        assert not path.stat().st_mode & 0o077
    assert not psutil.Process(record.pid).net_connections("inet")
    assert record.key not in " ".join(psutil.Process(record.pid).cmdline())
    assert dataclasses.replace(record, key="wrong").status() is None

    with command() as roster:
        worker = roster.local("opencl")
        processes = family(worker)
        with open(f"/proc/{processes[1].pid}/fd/2", "a") as device_errors:
            device_errors.write("the driver complains\n")
        wait_until(lambda: "the driver complains" in capsys.readouterr().err)
        assert main(["stop"]) == 0
        assert "is at work" in capsys.readouterr().out
        graph, expected = projection(54)
        assert_close(worker.graph(graph, F32).run({"x": X}), expected)
    assert processes[0].pid == record.pid and ended(processes)


def test_a_dead_or_frozen_worker_is_replaced_and_keep_warm_0_leaves_none(monkeypatch, caplog):
    dead = use()
    sockets = Path(warm_workers()[0].control).parent
    dead[0].kill()
    wait_until(lambda: ended(dead))
    frozen = use()
    assert not sockets.exists()
    frozen[1].send_signal(signal.SIGSTOP)  # The service still answers, but its device does not.
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr("sdnet.remote.local_process.ANSWER_SECONDS", 0.3)
        assert LocalProcess.join(warm_workers()[0], 600) is None
    assert ended(frozen) and "does not answer" in caplog.text
    last = use()
    assert use(keep_warm=0) == last and ended(last) and warm_workers() == []


def test_without_unix_sockets_it_uses_tls_and_it_ends_with_its_home(own_home, tmp_path, monkeypatch):
    (tmp_path / ("temporary" * 12)).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / ("temporary" * 12)))
    processes = use()
    with command() as roster:
        worker = roster.local("opencl")
        assert worker.address.startswith("127.0.0.1:") and family(worker) == processes
    shutil.rmtree(own_home)
    wait_until(lambda: ended(processes))
    assert not own_home.exists()


def test_a_worker_ends_when_its_code_changes(own_home, tmp_path, monkeypatch):
    shutil.copytree(Path(sdnet_worker.__file__).parent, tmp_path / "code/sdnet_worker")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "code", prepend=os.pathsep)
    processes = use()
    with open("code/sdnet_worker/worker.py", "a") as file:
        file.write("# upgraded\n")
    wait_until(lambda: ended(processes))


def test_in_a_home_that_cannot_be_written_the_worker_ends_with_its_command(own_home):
    own_home.write_text("a file, which even root cannot use as a folder")
    assert ended(use())


def test_a_worker_whose_first_choice_did_not_open_does_not_stay(own_home):
    with command() as roster:
        real = roster.local_devices(["opencl"])[0]
        worker = roster.local([dataclasses.replace(real, index=99), real])
        processes = family(worker)
        assert worker.device.name == real.name
    assert ended(processes)


def test_a_worker_whose_device_will_not_open_leaves_nothing(own_home, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    warm_folder().mkdir(0o700, parents=True)
    process = LocalProcess.start({"device": "opencl", "backend": "support.small_graphs:no_device"}, keep_warm=600)
    with pytest.raises(DeviceError) as refusal:
        process.wait_for_address()
    assert refusal.value.problem == NO_DEVICE.problem
    wait_until(lambda: not list(warm_folder().iterdir()))


def test_a_record_from_before_a_reboot_harms_no_process_and_tells_no_stranger_its_key(own_home, tmp_path, capsys):
    warm_folder().mkdir(0o700, parents=True)
    with socket.create_server(("127.0.0.1", 0)) as successor, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        addresses = {"port": f"127.0.0.1:{successor.getsockname()[1]}", "path": str(tmp_path / "gone/control")}
        for instance, address in addresses.items():
            LocalWorkerRecord(instance, other.pid, address, "key", "", "auto", None).save(record_path(instance))
        warm_workers()[0].wait_or_kill(0)
        assert main(["stop"]) == 0
        assert other.poll() is None
        successor.setblocking(False)
        with pytest.raises(BlockingIOError):
            successor.accept()
    assert capsys.readouterr().out == "No warm worker is running.\n" and not list(warm_folder().iterdir())


@given(st.sampled_from([field.name for field in dataclasses.fields(LocalWorkerRecord)]), st.data())
def test_a_damaged_record_is_ignored_or_usable(name, data):
    stored = json.loads(json.dumps(LocalWorkerRecord("a1", 7, "/x/control", "key", "", "auto", CARD).to_json()))
    stored[name] = data.draw(st.sampled_from([None, -1, 1 << 80, "", "../x", "x:y", [], {"kind": 1}]))
    if record := LocalWorkerRecord.from_json(stored):
        assert record.name and record_path(record.instance).parent == warm_folder()
        assert record.status() is None


def test_the_setup_follows_what_can_change_a_worker_and_nothing_else(monkeypatch, tmp_path):
    plain = setup_hash({})
    for name in ("PWD", "SSH_TTY", "TERM", "SDNET_KEEP_WARM", "SDNET_WORKERS"):
        monkeypatch.setenv(name, "other")
    assert setup_hash({}) == plain
    seen = {plain, setup_hash({"threads": 1})}
    for name in ("CUDA_VISIBLE_DEVICES", "SDNET_TRITON", "OCL_ICD_VENDORS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "other")
        seen.add(setup_hash({}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {99})
    seen.add(setup_hash({}))
    monkeypatch.setattr(sys, "prefix", "/another/environment")
    seen.add(setup_hash({}))
    assert len(seen) == 8
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    variables = worker_variables()
    assert (variables["OCL_ICD_VENDORS"], variables["SDNET_TRITON"]) == (str(tmp_path / "other"), "other")


def test_only_devices_that_may_share_memory_are_rivals():
    processor = dataclasses.replace(CARD, kind="cpu", shares_host_memory=True, pci_address="")
    assert may_share_memory(CARD, dataclasses.replace(CARD, kind="opencl", index=1))
    assert may_share_memory(CARD, dataclasses.replace(CARD, pci_address=""))
    assert may_share_memory(processor, dataclasses.replace(processor, kind="opencl"))
    assert not may_share_memory(CARD, dataclasses.replace(CARD, pci_address="0000:02:00.0"))
    assert not may_share_memory(CARD, processor)


def test_the_flag_beats_the_saved_default_which_beats_the_variable(own_home, monkeypatch, capsys):
    seconds = []
    monkeypatch.setattr("sdnet.cli.flags.start_discovery", lambda: None)
    monkeypatch.setattr(
        "sdnet.pipeline.pipeline.Roster", lambda *_, keep_warm, **__: sys.exit(seconds.append(keep_warm))
    )

    def plan(*words):
        with pytest.raises(SystemExit):
            main(["plan", "-m", "demo", *words])

    monkeypatch.setenv("SDNET_KEEP_WARM", "soon")
    assert main(["plan", "-m", "demo"]) == 2 and "SDNET_KEEP_WARM" in capsys.readouterr().err
    monkeypatch.setenv("SDNET_KEEP_WARM", "5")
    plan()
    (own_home / "defaults.toml").write_text("keep-warm = 60")
    plan()
    plan("--keep-warm", "0")
    plan("--keep-warm", "-1")
    assert seconds == [5, 60, 0] and "--keep-warm" in capsys.readouterr().err


def test_a_new_worker_clears_the_sockets_of_killed_ones_and_of_no_others():
    with command(keep_warm=None) as first, command(keep_warm=None) as second, command(keep_warm=None) as third:
        killed, living = first.local("opencl"), second.local("opencl")
        left, in_use = (Path(worker.address.removeprefix("unix:")).parent for worker in (killed, living))
        # As if its coordinator had been killed too.
        with mock.patch.object(LocalWorkerRecord, "remove_files"):
            processes = family(killed)
            processes[0].kill()
            wait_until(lambda: ended(processes), 30, "the worker to end")
            third.local("opencl")
            assert not left.exists()
        assert (in_use / "control").exists()
        assert living.status()
