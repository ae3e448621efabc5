"""What the path to a worker adds to a step, and how soon a lost worker is noticed.

The step has the tensors of guided SD 1.5 at 512x512 and next to no arithmetic. The losses need root.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import psutil

from sdnet.context import Context, Traffic
from sdnet.remote import Roster, WorkerClient
from sdnet_proto.graph import Builder
from sdnet_proto.key import Key
from sdnet_proto.reports import LoadOptions
from support import netns
from support.workers import KEY, Worker


def step_overhead(device, steps):
    b = Builder("unet")
    latent, text = b.input("x", (1, 64, 64, 4)), b.input("text", (2, 77, 1, 768), "job")
    graph = b.finish(y=b.repeat(latent, 2))
    inputs = {"x": np.ones(latent.shape, np.float32), "text": np.ones(text.shape, np.float32)}
    began = time.perf_counter()
    with Roster(discover=False) as roster:
        client = roster.local(device)
        print(f"a local {device} worker starts in {time.perf_counter() - began:.2f} s")
        remote, traffic, trips, inside = client.graph(graph, LoadOptions("f32")), Traffic(), [], []
        for _ in range(20):
            remote.run(inputs, "picture")
        service = psutil.Process(client.process.pid)
        processes = [psutil.Process(), service, *service.children()]
        before = [sum(process.cpu_times()[:2]) for process in processes]
        for _ in range(steps):
            began = time.perf_counter()
            inside.append(remote.run(inputs, "picture", context=Context(traffic=traffic)).seconds)
            trips.append(time.perf_counter() - began)
        used = [
            (sum(each.cpu_times()[:2]) - start) / steps * 1e3 for each, start in zip(processes, before, strict=True)
        ]
    trip, behind = (statistics.median(seconds) * 1e3 for seconds in (trips, inside))
    print(f"a step takes {trip:.2f} ms, {behind:.2f} of it in the device's pipe and process")
    print("processor time a step: coordinator {:.2f} ms, service {:.2f} ms, device {:.2f} ms".format(*used))
    print(f"a step moves {(traffic.sent + traffic.received) / steps / 1024:.1f} KiB (target 256)")


def watch(address):
    lost = threading.Event()
    WorkerClient(address, Key.parse(os.environ["SDNET_KEY"])).on_lost(lambda _: lost.set())
    print("connected", flush=True)
    lost.wait()
    print("lost", flush=True)


def losses():
    for fault, target in (("kill", 2), ("freeze", 15), ("partition", 15)):
        with netns.Network() as network:
            desk, phone = network.host(), network.host()
            with Worker(namespace=phone) as worker:
                command = desk.command([sys.executable, __file__, "watch", worker.address])
                with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"SDNET_KEY": KEY}) as watcher:
                    assert watcher.stdout.readline() == b"connected\n"
                    began = time.perf_counter()
                    getattr(phone if fault == "partition" else worker, fault)()
                    assert watcher.stdout.readline() == b"lost\n"
                    print(f"a {fault} is noticed in {time.perf_counter() - began:.2f} s (target {target})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--no-losses", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["SDNET_HOME"] = home
        step_overhead(args.device, args.steps)
        if not args.no_losses and netns.available():
            losses()


if __name__ == "__main__":
    watch(sys.argv[2]) if sys.argv[1:2] == ["watch"] else main()
