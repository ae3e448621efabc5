"""`sdnet farm` as a process, over two real workers."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from sdnet import Options, Pipeline
from sdnet.cli.main import main
from sdnet.pictures import read_metadata
from support.workers import KEY, Worker, start_workers, wait_until

ROWS = 24
# The signal comes when a picture has its name and the journal does not know it yet, however slow the machine is.
KILLED_AT_THE_SEVENTH = """
import itertools, os, signal
from sdnet.cli.main import main

def replace(source, target, replace=os.replace, count=itertools.count(1)):
    replace(source, target)
    if str(target).endswith(".jpg") and next(count) == 7:
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace
main()
"""


@pytest.fixture(scope="module")
def workers():
    with start_workers(*(Worker(name=name, args=["-t", 1]) for name in "ab")) as started:
        yield started


def start(workers, jobs, *more):
    command = [sys.executable, "-m", "sdnet", "farm", jobs, "-o", jobs.parent / "out", "-m", "demo", "--steps", "2"]
    command += ["-W", "64", "-H", "64", "--json", *more, *(f"--worker={worker.address}" for worker in workers)]
    env = {**os.environ, "SDNET_KEY": KEY}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def pictures(folder):
    """Each file with its identity on the disk, which writing it again would change."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("[0-9]*.png")}


def wait_for_more(folder, count, farm):
    wait_until(lambda: len(pictures(folder)) > count or farm.poll() is not None, 120)


def test_kills_at_any_moment_leave_every_picture_once_and_whole(workers, tmp_path, monkeypatch):
    jobs, out, chance, seen = tmp_path / "jobs.txt", tmp_path / "out", random.Random(7), {}
    jobs.write_text("a red house\n" * ROWS)
    for stop in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        with start(workers, jobs, "--seed", "-1") as farm:
            wait_for_more(out, len(seen), farm)
            time.sleep(chance.uniform(0, 0.05))
            farm.send_signal(stop)
            assert "Traceback" not in farm.communicate()[1]
        assert pictures(out).items() >= seen.items()
        seen = pictures(out)
    assert 3 <= len(seen) < ROWS - 2

    with start(workers, jobs, "--seed", "-1") as farm:
        wait_for_more(out, len(seen), farm)
        workers[0].kill()
        printed, log = farm.communicate()
    workers[0].restart()
    assert farm.returncode == 0, log
    assert (json.loads(printed)["kept"], json.loads(printed)["drawn"]) == (len(seen), ROWS - len(seen))
    assert pictures(out).items() >= seen.items() and len(pictures(out)) == ROWS
    assert not list(out.glob(".*partial"))

    entries = json.loads((out / "manifest.json").read_text())["pictures"]
    assert [entry["line"] for entry in entries] == list(range(1, ROWS + 1))
    monkeypatch.setenv("SDNET_KEY", KEY)
    with Pipeline([workers[1].address], discover=False) as pipeline:
        for entry in entries:
            alone = Options(prompt="a red house", model="demo", steps=2, width=64, height=64, seed=entry["seed"])
            with Image.open(out / entry["file"]) as picture:
                assert picture.tobytes() == pipeline.generate(alone).image.tobytes()


def test_twenty_rejects_of_two_hundred_are_redone_through_a_kill(workers, tmp_path, monkeypatch):
    def delivered():
        return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.glob("S*.jpg")}

    def changed():
        return {name for name, _ in delivered().items() ^ before.items()}

    monkeypatch.setenv("SDNET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SDNET_KEY", KEY)
    jobs, out = tmp_path / "jobs.csv", tmp_path / "out"
    jobs.write_text("sku,prompt\n" + "".join(f"S{row:03},a red house {{sku}}\n" for row in range(200)))
    with start(workers, jobs, "--steps", "1", "--name", "{sku}.jpg") as farm:
        assert json.loads(farm.communicate()[0])["drawn"] == 200
    before = delivered()
    rejects = set(sorted(before)[::10])
    assert main(["pick", str(out), "--reject", *rejects]) == 0

    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SEVENTH, "redo", out])
    first = dict(delivered().items() - before.items())
    assert killed.returncode == -signal.SIGKILL and delivered().keys() == before.keys()
    redo = [sys.executable, "-m", "sdnet", "redo", out, "--json"]
    assert json.loads(subprocess.check_output(redo))["drawn"] == 20 - len(first) == 13

    assert changed() == rejects and delivered().items() > first.items()
    aside = {path.name.replace(".v1", ""): path.read_bytes() for path in out.glob("earlier/*")}
    assert aside == {name: before[name][0] for name in rejects}
    entries = json.loads((out / "manifest.json").read_text())["pictures"]
    assert len(entries) == 200 and {entry["file"] for entry in entries if entry["seed"] != 42} == rejects
    assert all(f"Seed: {entry['seed']}," in read_metadata(out / entry["file"]).parameters for entry in entries)


def test_bad_rows_are_told_by_line_and_the_rest_go_on(workers, tmp_path):
    jobs = tmp_path / "jobs.csv"
    jobs.write_text(
        "prompt,steps,batch-count,sampler\na boat,,2,\na tree,many,,\na house,,,nonesuch\na tree,1,,euler\n"
    )
    with start(workers, jobs) as farm:
        printed, log = farm.communicate()
    assert farm.returncode == 1, log
    assert "jobs.csv line 3: --steps" in log and "jobs.csv line 4:" in log
    assert (json.loads(printed)["drawn"], json.loads(printed)["failed"]) == (3, 2)
    assert list((tmp_path / "out").glob("contact-sheet*"))


def farm_beside(full, workers, tmp_path):
    jobs = tmp_path / "jobs.txt"
    jobs.write_text("".join(f"--prompt house --seed {seed} --width {64 + seed % 3 * 8}\n" for seed in range(30)))
    with start([full, *workers], jobs) as farm:
        printed, log = farm.communicate()
    assert json.loads(printed)["drawn"] == 30 and json.loads(printed)["workers"].get("full", 0) <= 2
    assert log.count("unet moves") <= 2 and log.count("warning") <= 6, log
    return log


def test_a_worker_whose_disk_is_full_is_asked_once(workers, tmp_path):
    no_room = "import shutil; usage = shutil.disk_usage; shutil.disk_usage = lambda path: usage(path)._replace(free=0)"
    with Worker(name="full", prelude=no_room) as full:
        log = farm_beside(full, workers, tmp_path)
    assert "unet moves" in log and "disk is full" in log, log


def test_a_worker_whose_cache_is_too_small_is_passed_over(workers, tmp_path):
    # Its limit is known once it is measured, so only a first picture that begins before that can reach it.
    with Worker(name="full", args=["--cache-size", "100K"]) as full:
        farm_beside(full, workers, tmp_path)


def test_hostile_rows_fail_alone_and_cannot_drive_the_terminal(workers, tmp_path):
    names = ["\x1b[2J\x07\r\x9b\u202e.png", "two\nerror: lines", "half\ud83d", "caf\udce9", "x" * 4000, "~nobody/x"]
    os.mkfifo(tmp_path / "pipe")
    names.append("pipe")
    options = ("model", "vae", "lora", "init-img", "embd-dir")
    rows = [{"prompt": "a boat", option: name} for name in names for option in options]
    lines = [*map(json.dumps, rows), "x" * (2 << 20), json.dumps({"prompt": "a tree\x1b[2J"})]
    (jobs := tmp_path / "jobs.jsonl").write_text("\n".join(lines))
    with start(workers, jobs) as farm:
        printed, log = farm.communicate()
    assert farm.returncode == 1 and "Traceback" not in log, log
    assert (json.loads(printed)["drawn"], json.loads(printed)["failed"]) == (1, len(rows) + 1)
    assert all(line.isprintable() and not line.startswith("error: lines") for line in log.split("\n"))
    assert r"\x1b[2J" in log and "-v shows where" not in log, log


def test_a_missing_job_file_leaves_no_folder(tmp_path):
    with start([], tmp_path / "absent.txt") as farm:
        log = farm.communicate()[1]
    assert farm.returncode == 2 and "absent.txt" in log and not (tmp_path / "out").exists()
