"""`sdnet serve-worker` as its owner meets it."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from sdnet.cli.main import main
from sdnet.context import Context
from sdnet_proto.key import current_key
from support.faulty_device import FAULTY, SLOW
from support.small_graphs import F32, Recorder, X, affine, assert_close
from support.workers import Worker, has_ended, wait_until


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--duty", value) for value in ("0", "70", "nan")),
        ("--max-memory", "lots"),
        ("--port", "70000"),
        ("--name", "a+b"),
        ("--name", ""),
        ("--max-temperature", "108"),
    ],
)
def test_a_bad_flag_is_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve-worker", flag, value])
    assert f"argument {flag}" in capsys.readouterr().err


def serve(home, *flags):
    command = [sys.executable, "-m", "sdnet", "serve-worker", "--no-announce", *flags]
    return subprocess.run(command, env={**os.environ, "SDNET_HOME": str(home)}, capture_output=True, text=True)


def test_a_taken_port_and_an_absent_device_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = serve(tmp_path, "--device", "opencl", "--port", str(taken.getsockname()[1]))
    assert done.returncode == 2 and "already in use" in done.stderr and "Traceback" not in done.stderr
    done = serve(tmp_path, "--device", "opencl:99", "--port", "0")
    assert done.returncode == 2 and "no device matches" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("delay", [0, 0.03, 0.08, 0.15, 0.3, 0.6])
def test_ctrl_c_while_it_starts_leaves_no_traceback_and_no_process(tmp_path, delay):
    command = [sys.executable, "-m", "sdnet", "serve-worker", "--no-announce", "--device", "opencl", "--port", "0"]
    env = {**os.environ, "SDNET_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        children = wait_until(psutil.Process(process.pid).children)
        time.sleep(delay)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        log = process.communicate(timeout=60)[1]
    assert process.returncode in (0, 130) and "Traceback" not in log, log
    wait_until(lambda: all(map(has_ended, children)))


def test_a_phone_makes_a_key_stays_awake_rests_and_pauses_while_hot(tmp_path, monkeypatch):
    temperature = tmp_path / "temperature"
    scripts = {
        "termux-wake-lock": f"touch {tmp_path}/awake",
        "termux-wake-unlock": f"rm {tmp_path}/awake",
        "termux-battery-status": f"cat {temperature}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    temperature.write_text('{"temperature": 44.5}')
    monkeypatch.setenv("SDNET_HOME", str(tmp_path))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with Worker(key="", args=["--duty", "25%"], env=env, settings=FAULTY) as worker:
        worker.key = re.search(r"sdnet join (\S+)", worker.log())[1]
        assert worker.key == current_key().text
        assert (tmp_path / "awake").exists()
        with worker.connect() as client:
            wait_until(lambda: client.status().paused)
            events, remote = Recorder(), client.graph(affine(SLOW, 1, 10), F32)
            run = remote.start({"x": X}, context=Context(events))
            wait_until(lambda: client.status().queued)
            assert client.status().busy_seconds == 0
            temperature.write_text('{"temperature": 36}')
            assert_close(run.result(), X + 10)
            assert "battery is over 42 C" in events.warnings[0]
            before = client.status().busy_seconds
            seconds = remote.run({"x": X}).seconds
            assert client.duty == 0.25 and 0 < client.status().busy_seconds - before < 0.35 * seconds
        processes = worker.processes()
        worker.process.terminate()
        assert worker.process.wait() == 0
        assert all(map(has_ended, processes)) and not (tmp_path / "awake").exists()


def test_a_new_key_is_kept_out_of_systemds_journal(tmp_path):
    prelude = "import os; log = os.fstat(2); os.environ['JOURNAL_STREAM'] = f'{log.st_dev}:{log.st_ino}'"
    with Worker(key="", env={"SDNET_HOME": str(tmp_path)}, prelude=prelude) as worker:
        assert (tmp_path / "key").read_text().split()[-1] not in worker.log() and "`sdnet key`" in worker.log()
