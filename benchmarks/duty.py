"""The share of the time that a device is busy under --duty.

Three readings: the worker's own count, the slowdown beside an unthrottled worker, and, for a processor limited to one
thread, the processor time that the system charged to the device's process.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np

from sdnet_proto.graph import Builder
from sdnet_proto.weights import random
from support.workers import Worker


def convolutions():
    b = Builder("unet")
    x = b.input("x", (2, 32, 32, 128))
    for seed in range(24):
        x = b.activation(b.conv2d(x, random((128, 128, 3, 3), seed, 0.03)), "silu")
    return b.finish(y=x)


def measure(device, duty, seconds):
    graph, inputs = convolutions(), {"x": np.ones((2, 32, 32, 128), np.float32)}
    with Worker(device, args=["--duty", duty, "--threads", 1]) as worker, worker.connect() as client:
        remote, process = client.graph(graph), worker.processes()[1]
        for _ in range(3):
            remote.run(inputs)
        busy, charged = client.status().busy_seconds, sum(process.cpu_times()[:2])
        began, runs = time.perf_counter(), 0
        while (wall := time.perf_counter() - began) < seconds:
            remote.run(inputs)
            runs += 1
        busy, charged = client.status().busy_seconds - busy, sum(process.cpu_times()[:2]) - charged
        return busy / wall, charged / wall if client.device.is_cpu else None, wall / runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["opencl", "cpu"])
    parser.add_argument("--duty", type=float, default=0.5)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(SDNET_HOME=home, SDNET_PROBE_SECONDS="0")
        for device in args.device:
            full_busy, _, full_step = measure(device, 1, args.seconds / 2)
            busy, charged, step = measure(device, args.duty, args.seconds)
            by_system = "" if charged is None else f", {charged:.1%} by the system's"
            print(
                f"{device} at --duty {args.duty:g}: busy {busy:.1%} by the worker's count{by_system}, "
                f"{full_busy * full_step / step:.1%} by its slowdown ({full_step * 1e3:.0f} to {step * 1e3:.0f} ms)"
            )


if __name__ == "__main__":
    main()
