"""How much of a link an upload of weights fills, beside a bare TCP stream, and what a second run uploads.

Needs root: the worker and the coordinator run in network namespaces joined by a rate-limited link.
"""

import argparse
import hashlib
import itertools
import json
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from sdnet.remote import WorkerClient
from sdnet_proto.graph import Builder
from sdnet_proto.key import Key
from sdnet_proto.weights import FileSpan, stored
from support.netns import Network
from support.workers import KEY, Worker

RATES = {"100mbit": 100e6 / 8, "1gbit": 1e9 / 8}
CHANNELS = 640


def graph_over(path):
    """Cuts the file into a UNet's mix of large and tiny tensors."""
    b, size = Builder("unet"), path.stat().st_size
    x = b.input("x", (1, 8, 8, CHANNELS))
    with open(path, "rb") as file:

        def take(*shape):
            span = FileSpan(path, file.tell(), stored("0" * 64, "f16", shape).stored_bytes)
            return stored(hashlib.sha256(file.read(span.length)).hexdigest(), "f16", shape, span)

        for side in itertools.cycle((3, 1, 1, 1)):
            if file.tell() + 2 * CHANNELS * (CHANNELS * side * side + 1) > size:
                return b.finish(y=x)
            x = b.conv2d(x, take(CHANNELS, CHANNELS, side, side), take(CHANNELS))


def coordinate(address, path):
    graph, runs = graph_over(Path(path)), []
    for _ in range(2):
        with WorkerClient(address, Key.parse(os.environ["SDNET_KEY"])) as client:
            estimate = client.link().bytes_per_second
            began = time.perf_counter()
            client.graph(graph).upload()
            runs.append((client.traffic.weights_sent, time.perf_counter() - began, estimate))
    print(json.dumps(runs))


def bare_tcp(sender, receiver, size):
    with receiver.entered():
        server = socket.create_server((receiver.ip, 0))
    with sender.entered():
        client = socket.create_connection(server.getsockname())
    with server, client, server.accept()[0] as accepted:
        began, left = time.perf_counter(), size
        threading.Thread(target=client.sendall, args=(bytes(size),)).start()
        while left:
            left -= len(accepted.recv(1 << 20))
        return size / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="of each link's full rate to upload")
    seconds = parser.parse_args().seconds
    for name, rate in RATES.items():
        with Network() as network, tempfile.TemporaryDirectory() as folder:
            os.environ["SDNET_HOME"] = folder
            desk, phone, path = network.host(), network.host(), Path(folder, "weights.bin")
            phone.limit(name)
            with open(path, "wb") as file:
                for _ in range(int(rate * seconds) >> 20):
                    file.write(os.urandom(1 << 20))
            peer = bare_tcp(desk, phone, int(rate * 2))
            with Worker(namespace=phone) as worker:
                done = desk.run([sys.executable, __file__, "coordinate", worker.address, path], {"SDNET_KEY": KEY})
            assert done.returncode == 0, done.stderr
            (sent, took, estimate), (again, _, _) = json.loads(done.stdout)
            print(
                f"{name}: {sent / 1e6:.0f} MB at {sent / took / rate:.1%} of the link (target 85%, bare TCP "
                f"{peer / rate:.1%}, the planner's estimate {estimate / rate:.0%}); a second run sent {again} bytes"
            )


if __name__ == "__main__":
    coordinate(*sys.argv[2:]) if sys.argv[1:2] == ["coordinate"] else main()
