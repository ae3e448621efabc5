"""A batch on two workers of unequal speed, beside each of them alone. Needs a quiet machine."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet import Options
from sdnet.farm.batch import run_batch
from sdnet.farm.engine import LocalEngine
from sdnet.farm.jobfile import JobRow
from support.trials import fresh_home
from support.workers import KEY, Worker, start_workers


def rate(workers, count, side):
    """Pictures a second over a whole batch, from its first row to its contact sheet, on warm workers."""
    options = [Options(prompt="a red house", model="demo", width=side, height=side, seed=seed) for seed in range(count)]
    engine = LocalEngine(addresses=[worker.address for worker in workers], discover=False)
    for worker in workers:
        engine.draw(options[0].updated({"place": worker.name, "steps": 2})).result()
    engine.draw(options[0].updated({"steps": 2})).result()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        totals = run_batch(map(JobRow, range(1, count + 1), options), Path(folder), lambda: engine)
        return count / (time.perf_counter() - start), totals.by_worker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=36)
    parser.add_argument("--side", type=int, default=192)
    args = parser.parse_args()
    os.environ.update(SDNET_KEY=KEY, SDNET_INTERFACE="127.0.0.1", SDNET_PROBE_SECONDS="0")
    cores = sorted(os.sched_getaffinity(0))
    fast = Worker(name="fast", args=["-t", 1], cpus=cores[:1])
    slow = Worker(name="slow", args=["-t", 1, "--duty", 0.4], cpus=cores[1:2])
    with start_workers(fast, slow), fresh_home():
        alone = [rate([worker], args.pictures // share, args.side)[0] for worker, share in ((fast, 2), (slow, 5))]
        together, shares = rate([fast, slow], args.pictures, args.side)
    print(f"alone: {alone[0]:.2f} and {alone[1]:.2f} pictures a second")
    print(f"together: {together:.2f}, which is {together / sum(alone):.0%} of their sum; drawn {shares}")


if __name__ == "__main__":
    with fresh_home():  # the workers measure their speed now, not on a busier day
        main()
