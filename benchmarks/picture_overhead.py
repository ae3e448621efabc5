"""What a warm picture costs besides its kernels: the coordinator, gRPC and the worker, on a card that only sleeps.

It needs no GPU. The tensors have their real sizes and travel the real path, in f16.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet import Options, Pipeline
from support.idle_device import IDLE
from support.trials import fresh_home
from support.workers import KEY, Worker


def measure(pipeline, client, options, pictures):
    seconds = defaultdict(list)
    for index in range(pictures):
        busy, began = client.status().busy_seconds, time.perf_counter()
        result = pipeline.generate(options.updated({"prompt": f"a lighthouse at dusk {index}"}))
        whole, steps = time.perf_counter() - began, sum(result.step_seconds)
        seconds["the picture"].append(whole)
        seconds[f"  {options.steps} steps"].append(steps)
        seconds["  the decode"].append(result.decode_seconds)
        seconds["  the text and all else"].append(whole - steps - result.decode_seconds)
        seconds["with the card idle"].append(whole - (client.status().busy_seconds - busy))
    return {part: statistics.median(times) for part, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pictures", type=int, default=100)
    args = parser.parse_args()
    os.environ["SDNET_KEY"] = KEY
    options = Options(model=args.model, place="card", steps=20, sampling_method="euler")
    with Worker("cpu", "card", settings=IDLE) as worker, Pipeline([worker.address], discover=False) as pipeline:
        client = pipeline.cluster.roster.connect(worker.address)
        measure(pipeline, client, options, 5)
        for part, seconds in measure(pipeline, client, options, args.pictures).items():
            print(f"{part:<24}{seconds * 1e3:6.1f} ms")


if __name__ == "__main__":
    with fresh_home():
        main()
