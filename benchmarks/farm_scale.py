"""A long job file: how soon it starts, resumes and redoes, whether memory levels off, and the scheduler's ceiling.

`start`, `resume` and `ceiling` want a quiet machine. `memory` does not, and takes minutes.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import psutil

from sdnet import Options
from sdnet.farm.jobfile import read_jobs
from sdnet.jobs import JobQueue
from sdnet_proto.sizes import MIB
from support.painter import farm as paint
from support.simulated import SimulatedPipeline, SimulatedWorker
from support.workers import KEY, Worker, start_workers

ROWS = 10_000


@contextmanager
def long_farm(workers, sides):
    """`sdnet farm` on 10,000 rows. Gives the process, and a function that counts its pictures."""
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        jobs, out = Path(name, "jobs.csv"), Path(name, "out")
        rows = (f"a red house {row},{chance.choice(sides)},{chance.choice(sides)}\n" for row in range(ROWS))
        jobs.write_text("prompt,width,height\n" + "".join(rows))
        command = [sys.executable, "-m", "sdnet", "farm", jobs, "-o", out, "-m", "demo", "--steps", "2"]
        command += [f"--worker={worker.address}" for worker in workers]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as farm:

            def count():
                assert farm.poll() is None, "the farm ended"
                return sum(name.endswith(".png") for name in os.listdir(out)) if out.exists() else 0

            try:
                yield psutil.Process(farm.pid), count
            finally:
                farm.terminate()


def start(workers, _):
    for state in ("that have never seen the model", "that hold the model"):
        with long_farm(workers, [128]) as (_, count):
            began = time.perf_counter()
            while not count():
                time.sleep(0.02)
            seconds = time.perf_counter() - began
            while count() < 8:
                time.sleep(0.1)
        print(f"{ROWS:,} rows on two workers {state}: the first picture is saved after {seconds:.2f} s")


def resume(workers, _):
    """The folder is filled with plain colours, since drawing it would take an hour. The rejects are really drawn."""

    def timed(what, *words):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sdnet", *words], check=True, capture_output=True)
        print(f"{what}: {time.perf_counter() - began:.2f} s", flush=True)

    with tempfile.TemporaryDirectory() as name:
        jobs, out = Path(name, "jobs.csv"), Path(name, "out")
        jobs.write_text("prompt,output\n" + "".join(f"a red house {row},P{row}\n" for row in range(ROWS)))
        paint(out, read_jobs(jobs, Options(model="demo", steps=1, width=64, height=64)))
        flags = ["-m", "demo", "--steps=1", "-W64", "-H64", *(f"--worker={worker.address}" for worker in workers)]
        timed(f"resuming {ROWS:,} finished rows", "farm", jobs, "-o", out, *flags)
        timed("rejecting 20 of them", "pick", out, "--reject", *(f"P{row}" for row in range(0, ROWS, ROWS // 20)))
        timed("redoing those", "redo", out)


def memory(workers, pictures):
    print(
        f"{'pictures':>9}{'coordinator':>13}" + "".join(f"{'worker ' + w.name:>13}" for w in workers), "(MiB resident)"
    )
    with long_farm(workers, range(64, 105, 8)) as (farm, count):  # 36 sizes: more graphs than are kept
        for mark in range(pictures // 10, pictures + 1, pictures // 10):
            while count() < mark:
                time.sleep(0.5)
            groups = [[farm], *(worker.processes() for worker in workers)]
            sizes = [sum(process.memory_info().rss for process in group) / MIB for group in groups]
            print(f"{mark:>9}" + "".join(f"{size:>13.0f}" for size in sizes), flush=True)


def ceiling(pictures):
    """The workers take no time, so this is what checking, scheduling and threads cost."""
    workers = [SimulatedWorker(f"w{index}", 0, claimed=0.01) for index in range(64)]
    room = threading.Semaphore(200)
    with SimulatedPipeline(*workers) as pipeline, JobQueue(pipeline, queue_size=200, bulk=True) as queue:
        queue.submit(Options(model="demo", steps=2)).result()
        began = time.perf_counter()
        for seed in range(pictures):
            room.acquire()
            job = queue.submit(Options(prompt=f"a red house {seed}", model="demo", steps=2, seed=seed))
            job.add_done_callback(lambda _: room.release())
        queue.drain()
        for _ in range(200):
            room.acquire()
        seconds = time.perf_counter() - began
    used = sum(bool(worker.models) for worker in workers)
    print(f"the scheduler's ceiling: {pictures / seconds:,.0f} pictures a second, over {used} simulated workers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="start|resume|ceiling|memory", default=["start", "ceiling"])
    parser.add_argument("--pictures", type=int, default=1000)
    args = parser.parse_args()
    os.environ.update(SDNET_KEY=KEY, SDNET_INTERFACE="127.0.0.1", SDNET_PROBE_SECONDS="0")
    for part in args.parts:
        if part == "ceiling":
            ceiling(3 * args.pictures)
            continue
        with start_workers(*(Worker(name=name, args=["-t", 1]) for name in "ab")) as workers:
            {"start": start, "resume": resume, "memory": memory}[part](workers, args.pictures)


if __name__ == "__main__":
    main()
