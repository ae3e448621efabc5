"""A coordinator that is frozen while its share of the tokens holds a worker's device."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from support.small_graphs import F32, X, affine, assert_close
from support.workers import KEY, Worker, wait_until

# Its peer never answers, so the run waits on the device.
COORDINATOR = """
import sys
from sdnet.remote import ShareRun, WorkerClient
from sdnet.context import Context
from sdnet_proto.transformer_ops import Receive, Send
from sdnet_proto.graph import Builder
from sdnet_proto.key import Key
from support.small_graphs import F32, SHAPE, X

b = Builder("unet")
x = b.input("x", SHAPE)
graph = b.finish(own=b.apply(Send(), x + x), y=x + b.apply(Receive("theirs", SHAPE)))
client = WorkerClient(sys.argv[1], Key.parse(sys.argv[2]))
ShareRun(client.graph(graph, F32), {"x": X}, None, (), Context()).result(lambda _: print("sent", flush=True))
"""


def test_it_is_dropped_after_the_workers_own_limit_and_not_after_a_minute():
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with Worker(settings={"silent_seconds": 4}) as worker, worker.connect() as client:
        command = [sys.executable, "-c", COORDINATOR, worker.address, KEY]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as frozen:
            try:
                assert frozen.stdout.readline() == b"sent\n"
                frozen.send_signal(signal.SIGSTOP)
                assert client.status().queued == 1
                wait_until(lambda: not client.status().queued, 45, "the frozen coordinator to be dropped")
                assert_close(client.graph(affine(2), F32).run({"x": X}), 2 * X)
            finally:
                frozen.kill()
